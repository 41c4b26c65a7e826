//! The streams of one endpoint, and the jobs that they belong to.

mod ending;
mod receive;
mod send;

use super::endpoint::Endpoint;
use super::message::{Contact, Prefix, RankId, StreamId, Token};
use super::pool::Class;
use super::queues::{Event, Peer, Queues};
use super::stream::{Owner, Stream};
use crate::error::Result;
use crate::transport::ControlPlane;
use crate::wire::Name;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How many closed jobs are remembered.
const MOST_RETIRED: usize = 64;

/// What the control plane knows of the rank at a stream's other end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Present,
    Left,
    Died,
}

pub struct Protocol {
    pub queues: Queues,
    /// This process's, with no token.
    contact: Contact,
    /// The tokens of the open jobs, and those of closed ones, which serve only to say goodbye.
    jobs: Vec<(Name, Token)>,
    retired: VecDeque<Token>,
    streams: BTreeMap<StreamId, Stream>,
    /// The ranks that have closed, also in the order in which they did.
    closed: (BTreeSet<RankId>, VecDeque<RankId>),
    /// The ranks that wait for a block or for a backlog, and those that sleep.
    starved: BTreeMap<RankId, Arc<dyn ControlPlane>>,
    pub sleepers: BTreeSet<RankId>,
    spares: Vec<Vec<u8>>,
    pub polls: u64,
    /// How many messages have been dropped for lack of a token.
    pub strays: u64,
    /// Why the endpoint is of no more use. It is not called again.
    pub failure: Option<String>,

    is_closing: bool,
    is_over_sockets: bool,
}

impl Protocol {
    pub fn new(process: Name, endpoint: Endpoint) -> Result<Self> {
        let contact = Contact {
            process,
            address: endpoint.address.clone(),
            token: Token::default(),
            provider: endpoint.device().provider.clone(),
            protocol: endpoint.protocol,
        };
        let is_over_sockets = endpoint.device().is_software();
        let (jobs, retired, streams, closed, starved, sleepers, spares) = Default::default();
        let (queues, (polls, strays, failure, is_closing)) =
            (Queues::new(endpoint)?, Default::default());
        Ok(Self {
            queues,
            contact,
            jobs,
            retired,
            streams,
            closed,
            starved,
            sleepers,
            spares,
            polls,
            strays,
            failure,
            is_closing,
            is_over_sockets,
        })
    }

    /// Sends this process a message of each class. verbs pins most of its memory only then.
    pub fn test(&mut self, limit: Duration) -> Result<()> {
        let (own, zeros) = (self.contact.clone(), vec![0; self.queues.payload(Class::Large)]);
        let outcome = self.queues.peer(&own, own.token).map(drop).and_then(|()| {
            for class in Class::ALL {
                let (data, frame) =
                    ((zeros.as_ptr(), self.queues.payload(class)), Some(Default::default()));
                // SAFETY: the vector is readable.
                unsafe {
                    self.queues.send(own.process, frame, data, false, |_, _| Prefix::default())
                };
            }
            let (start, mut awaited) = (Instant::now(), 2 * Class::ALL.len());
            while awaited > 0 {
                if start.elapsed() > limit {
                    return Err(format!("it has not arrived in {} s", limit.as_secs()));
                } else if !self.queues.poll()? {
                    std::thread::sleep(start.elapsed() / 16);
                }
                while let Some(event) = self.queues.events.pop_front() {
                    match event {
                        Event::Arrived(block, _) => self.queues.give_back(block),
                        Event::Sent(_, result) => result?,
                        Event::Room => continue,
                    }
                    awaited = awaited.saturating_sub(1);
                }
            }
            Ok(())
        });
        outcome.map_err(|why| self.queues.endpoint.error("send a message to itself", &why))
    }

    /// How the ranks of `job` reach this process. `fresh` becomes its token, unless it has one.
    pub fn open_job(&mut self, job: Name, fresh: Token) -> Contact {
        let known = self.jobs.iter().find(|it| it.0 == job).map(|it| it.1);
        self.jobs.extend(known.is_none().then_some((job, fresh)));
        Contact { token: known.unwrap_or(fresh), ..self.contact.clone() }
    }

    pub fn close_job(&mut self, job: Name) {
        let Some((_, token)) = self.jobs.extract_if(.., |it| it.0 == job).next() else { return };
        self.retired.push_front(token);
        self.retired.truncate(MOST_RETIRED);
        // Frames may have come for a rank that never formed.
        let is_orphan =
            |(id, stream): &(&StreamId, &Stream)| id.own.token == token && stream.owner.is_none();
        for id in Vec::from_iter(self.streams.iter().filter(is_orphan).map(|(id, _)| *id)) {
            self.remove(id);
        }
    }

    /// Makes a stream ready for its own rank, which shares the job with `contact`.
    pub fn open(
        &mut self,
        id: StreamId,
        contact: Result<Contact>,
        control: Arc<dyn ControlPlane>,
        window: usize,
    ) {
        let stream = self.streams.entry(id).or_default();
        let known = contact.map_err(|error| error.to_string()).and_then(|contact| {
            self.failure.clone().map_or(Ok(()), Err)?;
            self.queues.peer(&contact, id.own.token)?.streams += 1;
            Ok(Owner { control, window, peer: contact.process, token: contact.token })
        });
        match known {
            Ok(owner) => stream.owner = Some(owner),
            Err(why) => stream.lost = Some(why),
        }
    }

    /// Makes progress. False if nothing completed.
    pub fn poll(&mut self) -> bool {
        if self.failure.is_some() {
            return false;
        }
        self.polls += 1;
        let outcome = self.queues.poll();
        self.handle_events();
        outcome.unwrap_or_else(|why| {
            self.fail(format!("{} has failed: {why}", self.queues.endpoint.title()));
            false
        })
    }

    /// Polls for a stream that is stuck, unless a poll has happened since it was last found so. A pass
    /// over many stuck links then polls once. True if it did.
    fn poll_for(&mut self, id: StreamId) -> bool {
        let Some(stream) = self.streams.get_mut(&id) else { return false };
        let is_due = stream.polls == self.polls;
        stream.polls = self.polls + u64::from(is_due);
        is_due && self.poll()
    }

    pub fn fail(&mut self, why: String) {
        let why = self.failure.get_or_insert(why);
        for stream in self.streams.values_mut() {
            stream.lost.get_or_insert_with(|| why.clone());
            stream.owner.iter().for_each(|owner| owner.control.wake());
        }
    }

    fn peer_of(&mut self, id: StreamId) -> Option<&mut Peer> {
        self.queues.peers.get_mut(&self.streams.get(&id)?.owner.as_ref()?.peer)
    }

    fn wake(&mut self, id: StreamId) {
        if let Some(owner) = self.streams.get(&id).and_then(|stream| stream.owner.as_ref()) {
            self.sleepers.remove(&id.own);
            owner.control.wake();
        }
    }

    fn handle_events(&mut self) {
        while let Some(event) = self.queues.events.pop_front() {
            match event {
                Event::Arrived(block, len) => {
                    if !self.receive(block, len) {
                        self.queues.give_back(block);
                    }
                }
                Event::Sent((id, sequence), result) => {
                    let Some(stream) = self.streams.get_mut(&id) else { continue };
                    match result {
                        Ok(()) if stream.sending.complete(sequence) => self.send_status(id),
                        Ok(()) => {}
                        Err(why) => {
                            _ = stream
                                .lost
                                .get_or_insert(format!("a send on the fabric failed: {why}"))
                        }
                    }
                    self.wake(id);
                }
                Event::Room => {
                    while let Some((rank, control)) = self.starved.pop_first() {
                        self.sleepers.remove(&rank);
                        control.wake();
                    }
                }
            }
        }
    }
}
