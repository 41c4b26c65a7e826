//! The streams of one endpoint, and what each message does to them.

use super::endpoint::Endpoint;
use super::message::{self, Contact, Kind, Prefix, RankId, StreamId, Token};
use super::pool::{Block, Class, SMALL_PAYLOAD};
use super::queues::{Dispatch, Event, Peer, Queues};
use super::stream::{Arrived, Owner, Storage, Stream};
use crate::error::Result;
use crate::transport::{ControlPlane, Frame, LinkState};
use crate::wire::{self, Header, Name};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A smaller frame is copied sooner than its receiver is told that it is settled.
const SMALLEST_MAPPED: usize = 64 << 10;
/// A stream that stays stuck is asked about after this long, and then ever less often.
const QUERY_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(16)];
/// How long the last frames of a rank that has gone may take. No provider reports the end of a peer.
/// If it has left and its process lives, they may be queued behind others, so that is asked first.
const AFTER_THE_END: Duration = Duration::from_millis(40);
const AFTER_LEAVING: Duration = Duration::from_secs(1);
/// A frame that is missing for this long after its send completed was lost with a connection.
const LOSS_LIMIT: Duration = Duration::from_secs(5);
/// How many closed ranks and closed jobs are remembered, and how many buffers of small frames.
const MOST_CLOSED: usize = 1 << 14;
const MOST_RETIRED: usize = 64;
const MOST_SPARES: usize = 32;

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

fn of_rank(own: RankId) -> std::ops::RangeInclusive<StreamId> {
    StreamId { own, other: 0, lane: 0 }..=StreamId { own, other: u16::MAX, lane: u8::MAX }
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

    /// Acts on a message. True if a stream has taken care of its block.
    fn receive(&mut self, block: Block, len: usize) -> bool {
        // SAFETY: the provider has finished with the block, and nothing reuses it before this returns.
        let message = unsafe { &*self.queues.message(block, len) };
        let is_known = |(prefix, kind, _): &(Prefix, Kind, &[u8])| {
            let is_its = |token: &Token| message::is_same(token, &prefix.token);
            let needs_a_job = matches!(kind, Kind::Frame { .. } | Kind::Status);
            self.jobs.iter().any(|job| is_its(&job.1))
                || (!needs_a_job && self.retired.iter().any(is_its))
        };
        let Some((prefix, kind, rest)) = Prefix::parse(message).filter(is_known) else {
            self.strays += 1;
            return false;
        };
        let id = prefix.stream();
        let is_closed = !self.streams.contains_key(&id) && self.closed.0.contains(&id.own);
        match kind {
            Kind::Frame { .. } | Kind::Status if is_closed => {}
            Kind::Frame { is_last, is_mapped } => {
                let (storage, data) = self.keep(block, rest);
                let is_held = matches!(storage, Storage::Block(_));
                let frame = Arrived {
                    header: prefix.header,
                    is_last,
                    is_mapped,
                    storage,
                    data,
                    len: rest.len(),
                };
                let stream = self.streams.entry(id).or_default();
                stream.sending.credit(prefix.credit);
                stream.quiet_since = None;
                if let Some(peer) =
                    stream.owner.as_ref().and_then(|it| self.queues.peers.get_mut(&it.peer))
                {
                    peer.silence = None;
                }
                if let Err(frame) = stream.receiving.insert(&prefix, frame) {
                    stream.lost = Some("it has sent a frame out of turn".into());
                    self.recycle(frame.storage);
                }
                self.wake(id);
                return is_held;
            }
            Kind::Status => {
                let stream = self.streams.entry(id).or_default();
                stream.sending.credit(prefix.credit);
                stream.receiving.settle(prefix.sequence);
                self.peer_of(id).into_iter().for_each(|peer| peer.silence = None);
                self.wake(id);
            }
            Kind::Closed => {
                self.streams.get_mut(&id).into_iter().for_each(|stream| stream.is_closed = true);
                self.peer_of(id).into_iter().for_each(|peer| peer.silence = None);
                self.wake(id);
            }
            Kind::Query { .. } | Kind::Goodbye | Kind::Farewell => {
                if let Ok(sender) = wire::decode(rest) {
                    self.answer(kind, id, &sender, is_closed);
                }
            }
        }
        false
    }

    /// Acts on a notice that names its sender.
    fn answer(&mut self, kind: Kind, id: StreamId, sender: &Contact, is_closed: bool) {
        let Ok(peer) = self.queues.meet(sender, id.own.token) else { return };
        // A job that the two do not share cannot speak for the peer.
        let is_its_own = peer.common.contains(&id.own.token);
        match kind {
            Kind::Query { is_stuck } => {
                if is_stuck {
                    self.queues.replace_receives(Class::Large);
                }
                if self.peer_of(id).is_some() {
                    return self.send_status(id);
                }
                // A stream that its rank has yet to use has sent nothing, and freed nothing.
                let kind = if is_closed { Kind::Closed } else { Kind::Status };
                self.queues.notify(sender.process, &Prefix::new(kind, id, sender.token), &[]);
            }
            Kind::Goodbye => {
                peer.has_ended |= is_its_own;
                peer.seems_dead |= peer.common.is_empty();
                self.greet(sender.process, Kind::Farewell, [sender.token, id.own.token]);
            }
            _ => peer.is_owed &= !is_its_own,
        }
    }

    /// Sends a goodbye or a farewell.
    fn greet(&mut self, name: Name, kind: Kind, [theirs, token]: [Token; 2]) {
        let contact = wire::encode(&Contact { token, ..self.contact.clone() });
        self.queues.notify(name, &Prefix::new(kind, StreamId::default(), theirs), &contact);
    }

    fn keep(&mut self, block: Block, bytes: &[u8]) -> (Storage, *const u8) {
        if self.queues.hold(block) {
            return (Storage::Block(block), bytes.as_ptr());
        }
        // A short frame in a long buffer would take more memory than it costs in credit.
        let fits =
            |spare: &mut Vec<u8>| (bytes.len()..=2 * bytes.len() + 128).contains(&spare.capacity());
        let mut copy = self
            .spares
            .pop()
            .and_then(|mut spare| fits(&mut spare).then_some(spare))
            .unwrap_or_default();
        copy.clear();
        copy.extend(bytes);
        let data = copy.as_ptr();
        (Storage::Copy(copy), data)
    }

    fn recycle(&mut self, storage: Storage) {
        match storage {
            Storage::Block(block) => self.queues.release(block),
            Storage::Copy(copy)
                if copy.capacity() <= SMALL_PAYLOAD && self.spares.len() < MOST_SPARES =>
            {
                self.spares.push(copy)
            }
            Storage::Copy(_) => {}
        }
    }

    fn send_status(&mut self, id: StreamId) {
        if let Some(Stream { owner: Some(owner), sending, receiving, lost: None, .. }) =
            self.streams.get_mut(&id)
        {
            let mut status = Prefix::new(Kind::Status, id, owner.token);
            (status.sequence, status.credit) = (sending.settled(), receiving.credit());
            receiving.note_told();
            self.queues.notify(owner.peer, &status, &[]);
        }
    }

    /// As [`Transport::send`](crate::transport::Transport::send), or its `send_zero_copy` if `may_map`.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn send(
        &mut self,
        id: StreamId,
        header: &Header,
        (data, len): (*const u8, usize),
        may_map: bool,
    ) -> Option<usize> {
        let mut has_polled = false;
        loop {
            let stream = self
                .streams
                .get_mut(&id)
                .filter(|it| it.lost.is_none() && !it.sending.is_cancelled)?;
            let Stream { owner: Some(owner), sending, receiving, .. } = stream else { return None };
            let (offset, mut lacks_room) = (sending.unreported.unwrap_or(0), false);
            let has_more = sending.unreported.is_none() || offset < len;
            let wanted = len.saturating_sub(offset).min(self.queues.payload(Class::Large));
            let mut dispatch = None;
            if let Some(allowed) = sending.allowance(owner.window, wanted).filter(|_| has_more) {
                let prefix = |taken, is_mapped| {
                    let kind = Kind::Frame { is_last: offset + taken == len, is_mapped };
                    let mut prefix = Prefix::new(kind, id, owner.token);
                    (prefix.header, prefix.sequence, prefix.credit) =
                        (*header, sending.sequence, receiving.credit());
                    prefix
                };
                let (frame, rest) =
                    (Some((id, sending.sequence)), (data.wrapping_add(offset), allowed));
                // SAFETY: the caller's promise.
                dispatch = unsafe {
                    self.queues.send(
                        owner.peer,
                        frame,
                        rest,
                        may_map && allowed >= SMALLEST_MAPPED,
                        prefix,
                    )
                };
                match dispatch {
                    Some(Dispatch::Injected) => sending.add(allowed, None),
                    Some(Dispatch::Posted(taken, is_mapped)) => sending.add(taken, Some(is_mapped)),
                    None => lacks_room = true,
                }
                if !lacks_room {
                    receiving.note_told();
                    stream.query = None;
                }
            }
            let has_backlog = self.queues.peers[&owner.peer].has_backlog();
            // If this process ended now, that credit would make its kernel drop what it has yet to send.
            let must_wait = self.is_over_sockets
                && sending.unreported == Some(len)
                && sending.expects_credit(owner.window);
            let taken = if must_wait { None } else { sending.report(header, len, has_backlog) };
            if taken.is_none() && (lacks_room || has_backlog) {
                self.starved.entry(id.own).or_insert_with(|| owner.control.clone());
            }
            let has_more = sending.unreported.is_some_and(|posted| posted < len);
            self.handle_events();
            if taken.is_some() {
                return taken;
            } else if dispatch.is_some() && has_more {
                continue;
            }
            // A send that has just been posted may be complete already.
            if std::mem::replace(&mut has_polled, true)
                || !if dispatch.is_some() { self.poll() } else { self.poll_for(id) }
            {
                return None;
            }
        }
    }

    pub fn lease(&mut self, id: StreamId) -> Option<Frame> {
        let front = |it: &Self| {
            let Arrived { header, data, len, .. } = *it.streams.get(&id)?.receiving.front()?;
            Some(Frame { header, data, len })
        };
        front(self).or_else(|| self.poll_for(id).then(|| front(self))?)
    }

    pub fn release(&mut self, id: StreamId, bytes: usize) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let storage = stream.receiving.advance(bytes);
        (stream.query, stream.quiet_since) = (None, None);
        if stream.owner.as_ref().is_some_and(|owner| stream.receiving.owes_credit(owner.window)) {
            self.send_status(id);
            self.handle_events();
        }
        storage.into_iter().for_each(|storage| self.recycle(storage));
    }

    /// Asks the other end about a stream that stays stuck. That repairs a lost status, and shows a lost
    /// frame or a rank that has closed.
    pub fn query(&mut self, id: StreamId, is_urgent: bool) {
        let Some(Stream { owner: Some(owner), sending, receiving, query, lost: None, .. }) =
            self.streams.get_mut(&id)
        else {
            return;
        };
        let (now, [first, longest]) = (Instant::now(), QUERY_PAUSES);
        let (due, pause) = *query.get_or_insert((now + first, first));
        if (is_urgent || now >= due)
            && let Some(peer @ Peer { has_ended: false, .. }) =
                self.queues.peers.get_mut(&owner.peer)
        {
            peer.silence.get_or_insert((now, 0)).1 += 1;
            self.queues.replace_receives(Class::Small);
            if receiving.is_missing() {
                self.queues.replace_receives(Class::Large);
            }
            *query = Some((now + longest.min(2 * pause), longest.min(2 * pause)));
            let prefix =
                Prefix::new(Kind::Query { is_stuck: sending.is_in_flight() }, id, owner.token);
            let contact = Contact { token: id.own.token, ..self.contact.clone() };
            self.queues.notify(owner.peer, &prefix, &wire::encode(&contact));
            self.handle_events();
        }
    }

    /// Whether a stream has ever carried a frame.
    pub fn is_used(&self, id: StreamId) -> bool {
        self.streams.get(&id).is_some_and(|it| it.sending.is_used || it.receiving.credit() != 0)
    }

    /// `silence_limit` is how long a peer may leave queries unanswered, or `None` if it may be stopped.
    pub fn state(
        &mut self,
        id: StreamId,
        reading: bool,
        fate: Fate,
        silence_limit: Option<Duration>,
    ) -> LinkState {
        // This process may have been stopped, so time alone shows nothing.
        (0..1024).all(|_| self.poll());
        let Some(stream) = self.streams.get_mut(&id) else { return LinkState::Idle };
        let peer = stream.owner.as_ref().and_then(|owner| self.queues.peers.get_mut(&owner.peer));
        let mut has_ended = false;
        if let Some(peer) = peer {
            peer.seems_dead |= fate == Fate::Died;
            (has_ended, peer.silence) =
                (peer.has_ended, peer.silence.filter(|_| silence_limit.is_some()));
            // Time alone would count a stop of this process.
            if let (Some((since, 3..)), Some(limit)) = (peer.silence, silence_limit)
                && stream.query.is_some()
                && since.elapsed() > limit
            {
                let cause =
                    self.queues.last_error.as_ref().map_or(String::new(), |it| format!(": {it}"));
                let why =
                    format!("it has not answered on the fabric for {} s{cause}", limit.as_secs());
                stream.lost.get_or_insert(why);
            }
        }
        let limit = match fate {
            _ if reading && stream.receiving.front().is_some() => return LinkState::Open,
            _ if stream.lost.is_some() && !reading => Duration::ZERO,
            _ if stream.lost.is_some() || stream.is_closed || has_ended => AFTER_THE_END,
            Fate::Died => AFTER_THE_END,
            Fate::Left => AFTER_LEAVING,
            _ if reading && stream.receiving.is_missing() => LOSS_LIMIT,
            _ => return LinkState::Open,
        };
        if stream.quiet_since.get_or_insert_with(Instant::now).elapsed() < limit {
            return LinkState::Open;
        }
        LinkState::Ended(match &stream.lost {
            Some(why) => why.clone(),
            None if limit == LOSS_LIMIT => "the fabric has lost a frame from it".into(),
            None => "it has closed the communicator".into(),
        })
    }

    /// The last message that was sent whole, and the last that has come whole.
    pub fn last_frames(&self, id: StreamId) -> [Option<Header>; 2] {
        self.streams.get(&id).map_or([None; 2], |it| [it.sending.last, it.receiving.last_whole()])
    }

    pub fn cancel(&mut self, own: RankId) {
        for (id, stream) in self.streams.range_mut(of_rank(own)) {
            stream.sending.is_cancelled = true;
            stream.owner.iter().for_each(|owner| self.queues.withdraw(owner.peer, *id));
        }
        self.handle_events();
    }

    /// Drops a rank's streams, and whatever still comes for them. `fates` has the ranks that have gone.
    pub fn close(&mut self, own: RankId, fates: &BTreeMap<u16, Fate>) {
        let ids = Vec::from_iter(self.streams.range(of_rank(own)).map(|(id, _)| *id));
        for id in &ids {
            match (fates.get(&id.other), self.peer_of(*id)) {
                (None, _) => self.note_debt(*id),
                (Some(Fate::Died), Some(peer)) => peer.seems_dead = true,
                _ => {}
            }
        }
        self.cancel(own);
        ids.into_iter().for_each(|id| self.remove(id));
        self.starved.remove(&own);
        self.sleepers.remove(&own);
        self.queues.forget_ended();

        let (set, order) = &mut self.closed;
        order.extend(set.insert(own).then_some(own));
        if order.len() > MOST_CLOSED {
            order.pop_front().map(|oldest| set.remove(&oldest));
        }
    }

    fn note_debt(&mut self, id: StreamId) {
        if let Some(Stream { owner: Some(owner), sending, lost: None, is_closed: false, .. }) =
            self.streams.get(&id)
            && let Some(peer) = self.queues.peers.get_mut(&owner.peer)
        {
            // An abort waits for nothing.
            peer.is_owed |= sending.is_used && !sending.is_cancelled;
        }
    }

    fn remove(&mut self, id: StreamId) {
        let Some(stream) = self.streams.remove(&id) else { return };
        if let Some(peer) = stream.owner.and_then(|owner| self.queues.peers.get_mut(&owner.peer)) {
            peer.streams -= 1;
        }
        stream.receiving.into_storage().for_each(|storage| self.recycle(storage));
    }

    /// Tells the peers that the endpoint is closing, each after its last frames. True while some peer
    /// may still lack frames, which a provider would drop.
    pub fn say_goodbye(&mut self) -> bool {
        let own = self.contact.process;
        if !std::mem::replace(&mut self.is_closing, true) {
            Vec::from_iter(self.streams.keys().copied())
                .into_iter()
                .for_each(|id| self.note_debt(id));
        }
        let (mut due, mut is_owing) = (Vec::new(), false);
        for (name, peer) in &mut self.queues.peers {
            if *name == own
                || peer.has_ended
                || peer.seems_dead
                || !peer.is_reached
                || self.failure.is_some()
            {
                continue;
            }
            is_owing |= peer.is_owed;
            let has_frames_left = peer.is_owed && peer.is_sending();
            if !has_frames_left && !std::mem::replace(&mut peer.is_told, true) {
                due.push((*name, peer.tokens));
            }
        }
        due.into_iter().for_each(|(name, tokens)| self.greet(name, Kind::Goodbye, tokens));
        is_owing
    }
}
