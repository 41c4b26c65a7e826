//! Where the ranks of one context leave their calls. Whoever completes a set launches it.

use super::launch;
use crate::control::RankTable;
use crate::cuda::context::Context;
use crate::cuda::kernels::{Copies, Kernels};
use crate::cuda::stream::{Event, EventScope, Stream};
use crate::engine::{Operation, Transfer, Work};
use crate::error::{Error, Fault, Result};
use crate::os::sync::{Condvar, Mutex};
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

/// A point in a stream.
pub struct Mark {
    stream: Stream,
    event: Arc<Event>,
    capture: Option<u64>,
}

/// A call that has been launched.
#[derive(Clone)]
pub struct Launched {
    pub end: Arc<Mark>,
    /// For a message, the rank at its other end.
    pub peer: usize,
}

/// Set once the call is launched or refused. Calls that disagree are neither: they fail the
/// communicator.
pub type Outcome = Arc<OnceLock<Result<Launched>>>;

/// One rank's call, which waits for the others'.
pub struct Posting<T> {
    pub rank: usize,
    pub call: T,
    /// Where the rank's stream was when it called.
    pub ready: Arc<Mark>,
    /// The collective before it in the same group, which that stream does not wait for yet.
    pub after: Option<Outcome>,
    pub outcome: Outcome,
}

pub struct Agenda {
    collectives: Vec<VecDeque<Posting<Operation>>>,
    /// In the order of their posting.
    sends: Vec<Posting<Transfer>>,
    receives: Vec<Posting<Transfer>>,
    /// The ranks that have stopped, and post no more.
    stopped: Vec<bool>,
}

// SAFETY: the pointers are only passed to kernels.
unsafe impl Send for Agenda {}

pub struct Matcher {
    context: Arc<Context>,
    kernels: Kernels,
    /// An event is free while only this list has it.
    events: Mutex<Vec<Arc<Event>>>,
    pub agenda: Mutex<Agenda>,
    /// Rung when an outcome is set, or a rank stops.
    pub changed: Condvar,
}

impl Mark {
    /// Puts `stream`'s later work after this point.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        if stream.handle == self.stream.handle && !stream.is_default() {
            return Ok(());
        }
        stream.wait(&self.event, EventScope::Ordinary)
    }
}

impl Agenda {
    /// Takes back all that `rank` has posted, so that no kernel will touch those buffers.
    pub fn withdraw(&mut self, rank: usize) {
        self.stopped[rank] = true;
        self.collectives[rank].clear();
        self.sends.retain(|posting| posting.rank != rank);
        self.receives.retain(|posting| posting.rank != rank);
    }

    pub fn has_stopped(&self, rank: usize) -> bool {
        self.stopped[rank]
    }
}

fn fits(send: &Posting<Transfer>, receive: &Posting<Transfer>) -> bool {
    send.call.peer == Some(receive.rank)
        && receive.call.peer.is_none_or(|peer| peer == send.rank)
        && send.call.tag == receive.call.tag
}

impl Matcher {
    pub fn new(context: &Arc<Context>, kernels: Kernels, ranks: usize) -> Self {
        let agenda = Agenda {
            collectives: (0..ranks).map(|_| VecDeque::new()).collect(),
            sends: Vec::new(),
            receives: Vec::new(),
            stopped: vec![false; ranks],
        };
        let (context, agenda) = (context.clone(), Mutex::new(agenda));
        Self { context, kernels, events: Mutex::default(), agenda, changed: Condvar::default() }
    }

    /// The point that `stream` has come to.
    pub fn mark(&self, stream: Stream) -> Result<Arc<Mark>> {
        let mut events = self.events.lock();
        let event = match events.iter().find(|event| Arc::strong_count(event) == 1) {
            Some(free) => free.clone(),
            None => {
                Event::new(&self.context).map(Arc::new).inspect(|new| events.push(new.clone()))?
            }
        };
        drop(events);
        let capture = stream.capture()?.map(|capture| capture.id);
        stream.record(&event, EventScope::Ordinary)?;
        Ok(Arc::new(Mark { stream, event, capture }))
    }

    /// Leaves a call of this thread's rank, and launches it if the others have left theirs. An
    /// error is a message whose ends disagree; for collectives, their control-only calls find that.
    ///
    /// # Safety
    /// The buffers stay valid until the rank withdraws, or its stream has passed the outcome's end.
    pub unsafe fn post(&self, rank_table: &RankTable, posting: Posting<Work>) -> Result<()> {
        let Posting { rank, call, ready, after, outcome } = posting;
        let (stream, agenda) = (ready.stream, &mut *self.agenda.lock());
        if agenda.stopped[rank] {
            return Ok(());
        }
        let half = |call| Posting {
            rank,
            call,
            ready: ready.clone(),
            after: None,
            outcome: outcome.clone(),
        };
        let (send, receive) = match call {
            Work::Collective(call) => {
                let queues = &mut agenda.collectives;
                queues[rank].push_back(Posting { rank, call, ready, after, outcome });
                if queues.iter().all(|queue| !queue.is_empty()) {
                    let postings = Vec::from_iter(queues.iter_mut().flat_map(VecDeque::pop_front));
                    // SAFETY: each rank has made the caller's promise.
                    unsafe { self.start_collective(stream, &postings) };
                }
                return Ok(());
            }
            Work::Local(send, receive) => (half(send), half(receive)),
            Work::Send(send) => {
                let send = half(send);
                match agenda.receives.iter().position(|receive| fits(&send, receive)) {
                    Some(index) => (send, agenda.receives.remove(index)),
                    None => {
                        agenda.sends.push(send);
                        return Ok(());
                    }
                }
            }
            Work::Receive(receive) => {
                let receive = half(receive);
                match agenda.sends.iter().position(|send| fits(send, &receive)) {
                    Some(index) => (agenda.sends.remove(index), receive),
                    None => {
                        agenda.receives.push(receive);
                        return Ok(());
                    }
                }
            }
            Work::Chain(_) => unreachable!("no kernel does a chain"),
        };
        // SAFETY: both ranks have made the caller's promise.
        unsafe { self.start_message(rank_table, stream, &send, &receive) }?;
        self.changed.notify_all();
        Ok(())
    }

    unsafe fn start_collective(&self, stream: Stream, postings: &[Posting<Operation>]) {
        let calls = Vec::from_iter(postings.iter().map(|posting| &posting.call));
        if !launch::agree(&calls) {
            return;
        }
        let postings = Vec::from_iter(postings);
        // SAFETY: the calls agree, and the caller answers for their buffers.
        let launch = || unsafe { launch::collective(&self.kernels, stream, &calls) };
        let end = self.start(stream, &postings, launch);
        for Posting { rank, outcome, .. } in postings {
            let _ = outcome.set(end.clone().map(|end| Launched { end, peer: *rank }));
        }
    }

    unsafe fn start_message(
        &self,
        rank_table: &RankTable,
        stream: Stream,
        send: &Posting<Transfer>,
        receive: &Posting<Transfer>,
    ) -> Result<()> {
        let (from, into) = (&send.call, &receive.call);
        if !from.content().matches(into.content()) {
            let [sent, expected] = [from, into].map(|end| end.content());
            let (who, rank, tag) = (rank_table.describe(send.rank), receive.rank, from.tag);
            let text = format!("{who} sent {sent} with tag {tag}, rank {rank} expected {expected}");
            let ranks = vec![send.rank.min(rank), send.rank.max(rank)];
            return Err(Error::usage(text).with_fault(Fault::Mismatch, ranks));
        }
        let mut copies = Copies::default();
        copies.add(from.data.addr() as u64, [into.data.addr() as u64], from.bytes);
        // SAFETY: the caller answers for the buffers.
        let launch = || unsafe { self.kernels.copy(stream, &copies) };
        let end = self.start(stream, &[send, receive], launch);
        for (own, peer) in [(send, receive.rank), (receive, send.rank)] {
            let _ = own.outcome.set(end.clone().map(|end| Launched { end, peer }));
        }
        Ok(())
    }

    /// Has `stream` wait for the streams of all `postings`, and run the kernels. Gives their end.
    fn start<T>(
        &self,
        stream: Stream,
        postings: &[&Posting<T>],
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<Arc<Mark>> {
        let first = postings[0];
        if let Some(other) = postings.iter().find(|it| it.ready.capture != first.ready.capture) {
            return Err(Error::usage(format!(
                "ranks {} and {} share a CUDA context, and cannot be captured separately: their \
                 streams must be in one capture, or in none",
                first.rank, other.rank
            )));
        }
        for posting in postings {
            posting.ready.precede(stream)?;
            if let Some(Ok(earlier)) = posting.after.as_ref().and_then(|outcome| outcome.get()) {
                earlier.end.precede(stream)?;
            }
        }
        launch()?;
        self.mark(stream)
    }
}
