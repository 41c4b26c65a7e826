//! One rank's work in progress: its collectives in order, and its messages beside them.

mod failure;
mod waiting;

use super::endpoints::{Endpoints, Spin};
use super::explain;
use super::failure_detector::FailureDetector;
use super::messages::Messages;
use super::order::{Batch, Order};
use super::request::Ticket;
use super::run::Run;
use super::shared::SharedState;
use super::work::{Chain, Operation, PlanKey, Work};
use crate::error::{Error, ErrorKind, Result};
use crate::transport::shm::StatusBlock;
use crate::wire::Fingerprint;
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

/// A collective of several operations that is running.
struct Stages {
    chain: Box<dyn Chain>,
    call: Fingerprint,
    /// How many have finished, and their size.
    finished: u8,
    bytes: u64,
}

pub struct Engine {
    pub shared: Arc<SharedState>,
    pub endpoints: Endpoints,
    pub detector: FailureDetector,
    run: Run,
    messages: Messages,
    order: Order,
    /// Whom the collective that is running is for.
    current: Option<Ticket>,
    stages: Option<Stages>,
    waiting: VecDeque<(Work, Ticket)>,
    /// Tells this communicator's frames from those of any other.
    epoch: u16,
    /// The number of the last collective that was finished.
    completed: u64,
    /// Since when the current collective has not moved, if that has been looked into.
    stalled_since: Option<Instant>,
    /// The version of the events that was last looked at.
    pub seen: u32,
    /// The driver's own work that is not finished, and the first error in it.
    pub own: usize,
    own_error: Option<Error>,
    failed: bool,
    /// These save a small call the way through `shared`, which keeps the block mapped.
    status_block: NonNull<StatusBlock>,
    is_tracing: bool,
}

// SAFETY: the pointer stands for a shared reference to something that is `Sync`.
unsafe impl Send for Engine {}

impl Engine {
    pub fn new(
        shared: Arc<SharedState>,
        endpoints: Endpoints,
        run: Run,
        detector: FailureDetector,
    ) -> Self {
        let (epoch, rank_table) = ((shared.member.context >> 48) as u16, &shared.member.rank_table);
        let messages = Messages::new(
            rank_table.rank,
            rank_table.members.len(),
            epoch,
            shared.counters.clone(),
        );
        Self {
            status_block: shared.member.status_block().into(),
            is_tracing: shared.counters.is_tracing(),
            shared,
            endpoints,
            detector,
            run,
            messages,
            order: Order::default(),
            current: None,
            waiting: VecDeque::new(),
            epoch,
            completed: 0,
            stalled_since: None,
            stages: None,
            seen: 0,
            own: 0,
            own_error: None,
            failed: false,
        }
    }

    #[inline(always)]
    fn status_block(&self) -> &StatusBlock {
        // SAFETY: it lives as long as `shared`.
        unsafe { self.status_block.as_ref() }
    }

    /// The collective in progress.
    pub fn call(&self) -> Option<Fingerprint> {
        self.current.map(|_| self.stages.as_ref().map_or(self.run.call(), |stages| stages.call))
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.own == 0 && self.order.is_idle()
    }

    /// Takes a collective for the thread that will now drive the engine, which has no other work.
    #[inline(always)]
    pub fn submit_one(&mut self, operation: &mut Operation, key: PlanKey) {
        self.attend();
        self.own = 1;
        if self.failed {
            return self.give_up();
        }
        self.begin(operation, key, Ticket::Driver, Spin::Long);
        self.endpoints.links.progress();
    }

    /// Takes work for the thread that will now drive the engine. That thread `spins` for a moment on
    /// work that could then end, unless it has other engines to see to.
    #[inline(always)]
    pub fn submit(&mut self, works: &mut [Work], spins: bool) {
        self.attend();
        self.own += works.len();
        self.accept(works, Ticket::Driver, spins);
        self.endpoints.links.progress();
    }

    /// Takes a batch that has been counted as queued.
    pub fn enqueue(&mut self, batch: Batch) {
        self.attend();
        self.order.add(batch, self.shared.ranks());
        if self.failed {
            self.give_up();
        }
    }

    /// An empty list for a later batch, which may have memory.
    pub fn spare_list(&mut self) -> Vec<Work> {
        std::mem::take(&mut self.order.spare_works)
    }

    /// How the driver's work ended.
    #[inline]
    pub fn take_result(&mut self) -> Result<()> {
        self.own_error.take().map_or(Ok(()), Err)
    }

    /// Sends go first, since peers wait for them, and copies within this rank keep their place among those.
    #[inline(always)]
    fn accept(&mut self, works: &mut [Work], ticket: Ticket, mut spins: bool) {
        if self.failed {
            return self.give_up();
        }
        if self.detector.notified && !works.iter().all(Work::is_collective) {
            return self.fail_by_event();
        }
        for work in &*works {
            match work {
                Work::Send(send) if self.messages.send(send, ticket, &mut self.endpoints) => {
                    self.finish(ticket, None)
                }
                Work::Send(_) => spins = false,
                Work::Local(send, receive) => {
                    self.messages.copy(send, receive);
                    self.finish(ticket, None);
                }
                _ => {}
            }
        }
        for work in works {
            let spin = |own| if own == 1 { Spin::Long } else { Spin::Brief }.only_if(spins);
            match work {
                Work::Send(_) | Work::Local(..) => {}
                Work::Receive(receive) => {
                    let spin = spin(self.own);
                    match self.messages.receive(receive, ticket, spin, &mut self.endpoints) {
                        Ok(true) => self.finish(ticket, None),
                        Ok(false) => spins = false,
                        Err(mismatch) => return self.mismatch(&mismatch),
                    }
                }
                other => {
                    self.accept_collective(other, ticket, spin(self.own));
                    spins &= self.current.is_none();
                    if self.failed {
                        return;
                    }
                }
            }
        }
    }

    #[inline(never)]
    fn accept_collective(&mut self, work: &mut Work, ticket: Ticket, spin: Spin) {
        if self.current.is_none() && self.waiting.is_empty() {
            self.begin_work(work, ticket, spin);
        } else {
            self.waiting.push_back((work.take(), ticket));
        }
    }

    #[inline(never)]
    fn begin_work(&mut self, work: &mut Work, ticket: Ticket, spin: Spin) {
        if let Work::Collective(operation) = work {
            let key = operation.key();
            self.begin(operation, key, ticket, spin);
        } else if let Work::Chain(chain) = work.take() {
            let call = chain.fingerprint().numbered(self.epoch, self.completed + 1);
            self.stages = Some(Stages { chain, call, finished: 0, bytes: 0 });
            self.enter(call, ticket);
            self.continue_chain();
        }
    }

    /// Makes `call` the one that is running. False if it is known that it cannot finish.
    #[inline(always)]
    fn enter(&mut self, call: Fingerprint, ticket: Ticket) -> bool {
        self.status_block().begin(call);
        (self.current, self.stalled_since) = (Some(ticket), None);
        if self.is_tracing {
            self.shared.counters.begin(call.routine_name(), call.sequence());
        }
        if self.completed + 1 >= self.detector.doomed_from {
            self.fail_by_event();
            return false;
        }
        true
    }

    /// Starts a collective, and takes it as far as it goes without waiting.
    #[inline(always)]
    fn begin(&mut self, operation: &mut Operation, key: PlanKey, ticket: Ticket, spin: Spin) {
        if operation.is_empty() {
            return self.skip(operation, ticket);
        }
        let is_plain =
            self.run.bind((operation, key), (self.epoch, self.completed + 1), &self.endpoints);
        if self.enter(self.run.call(), ticket)
            && (is_plain || self.begin_other(operation, ticket, spin))
            && self.run.open(&mut self.endpoints, spin)
        {
            self.end_run(ticket);
        }
    }

    /// Sets up a collective that is not plain. True if it is even, and has yet to be opened.
    #[inline(never)]
    fn begin_other(&mut self, operation: &mut Operation, ticket: Ticket, spin: Spin) -> bool {
        let is_set_up = self.set_up(operation);
        if is_set_up && !self.run.is_even() {
            self.endpoints.begin_pass();
            self.advance(ticket, spin);
            self.endpoints.moved = true;
            return false;
        }
        is_set_up
    }

    #[inline(always)]
    fn end_run(&mut self, ticket: Ticket) {
        self.run.count_call(&self.shared.counters);
        self.run.finish(&self.endpoints);
        self.end(ticket, None);
    }

    /// An empty call takes a number, and moves nothing.
    #[inline(never)]
    fn skip(&mut self, operation: &Operation, ticket: Ticket) {
        let call = operation.fingerprint().numbered(self.epoch, self.completed + 1);
        self.run.set_call(call);
        if self.enter(call, ticket) {
            self.shared.counters.record(operation.routine, |entry| entry.call = Some(0));
            self.end(ticket, None);
        }
    }

    /// Sets up the operation that has just been bound, and lets peers see how it runs. False if that
    /// has failed the communicator.
    #[inline(never)]
    fn set_up(&mut self, operation: &mut Operation) -> bool {
        let (stage, progress_flags) = match &self.stages {
            Some(it) => {
                ((it.call.with_count(operation.count), it.finished), it.chain.progress_flags())
            }
            None => ((self.run.call(), 0), None),
        };
        if let Err(error) = self.run.set_up(operation, stage, progress_flags, &self.endpoints) {
            self.break_down(error);
            return false;
        }
        let call = self.run.call();
        self.status_block().amend(call);
        self.stages.iter_mut().for_each(|stages| stages.call = stages.call.planned(call.plan()));
        true
    }

    /// Starts the current chain's next operation, or ends the call.
    fn continue_chain(&mut self) {
        (self.endpoints.moved, self.stalled_since) = (true, None);
        while let (Some(Stages { chain, call, .. }), Some(ticket)) =
            (&mut self.stages, self.current)
        {
            let call = *call;
            let error = match chain.next() {
                Ok(Some(operation)) if operation.is_empty() => continue,
                Ok(Some(mut operation)) => {
                    let key = operation.key();
                    self.run.bind(
                        (&mut operation, key),
                        (self.epoch, call.sequence()),
                        &self.endpoints,
                    );
                    self.set_up(&mut operation);
                    return;
                }
                Ok(None) => None,
                Err(error) if error.kind() == ErrorKind::System => return self.break_down(error),
                Err(error) => match explain::during(&self.shared, Some(call), error) {
                    error if error.fault().is_some() => return self.fail(error),
                    error => Some(error),
                },
            };
            let routine = call.routine().expect("this rank made the fingerprint");
            if let Some(Stages { chain, bytes, .. }) = self.stages.take() {
                self.shared.counters.record(routine, |entry| {
                    entry.call = Some(bytes);
                    chain.describe(entry);
                });
            }
            self.end(ticket, error);
        }
    }

    #[inline(always)]
    fn end(&mut self, ticket: Ticket, error: Option<Error>) {
        (self.current, self.completed) = (None, self.completed + 1);
        self.status_block().complete(self.completed);
        self.finish(ticket, error);
    }

    #[inline(always)]
    fn finish(&mut self, ticket: Ticket, error: Option<Error>) {
        self.endpoints.moved = true;
        match ticket {
            Ticket::Driver => {
                self.own -= 1;
                if error.is_some() && self.own_error.is_none() {
                    self.own_error = error;
                }
            }
            Ticket::Batch(number) => self.finish_in_batch(number, error),
        }
    }

    fn finish_in_batch(&mut self, number: u64, error: Option<Error>) {
        if let Some((completion, error)) = self.order.finish(number, error) {
            // The caller may exit as soon as it hears.
            self.endpoints.links.progress();
            self.shared.batch_done();
            completion.finish_part(error);
        }
    }

    /// One pass over all the work. True if anything moved.
    #[inline(never)]
    pub fn poll(&mut self) -> bool {
        self.endpoints.begin_pass();
        self.attend();
        if let Some(ticket) = self.current {
            self.advance(ticket, Spin::No);
        }
        if self.own > usize::from(self.current.is_some()) || !self.order.is_idle() {
            self.poll_the_rest();
        }
        self.endpoints.links.progress();
        self.endpoints.moved
    }

    /// Gives the collective that is running its part of a pass.
    #[inline(always)]
    fn advance(&mut self, ticket: Ticket, spin: Spin) {
        let outcome = self.run.advance(&mut self.endpoints, spin);
        if self.endpoints.moved {
            self.stalled_since = None;
        }
        match (outcome, &mut self.stages) {
            (Ok(true), Some(stages)) => {
                stages.bytes += self.run.count_stage(&self.shared.counters);
                stages.finished = stages.finished.saturating_add(1);
                self.run.finish(&self.endpoints);
                self.continue_chain();
            }
            (Ok(true), None) => self.end_run(ticket),
            (Ok(false), _) => {}
            (Err(mismatch), _) => self.mismatch(&mismatch),
        }
    }

    #[inline(never)]
    fn poll_the_rest(&mut self) {
        if self.messages.is_active()
            && let Err(mismatch) = self.messages.advance(&mut self.endpoints)
        {
            self.mismatch(&mismatch);
        }
        while let Some(ticket) = self.messages.finished.pop() {
            self.finish(ticket, None);
        }
        while let Some((number, mut works)) = self.order.release() {
            self.endpoints.moved = true;
            self.accept(&mut works, Ticket::Batch(number), false);
            self.order.recycle(works);
        }
        if self.current.is_none()
            && let Some((mut work, ticket)) = self.waiting.pop_front()
        {
            self.endpoints.moved = true;
            self.begin_work(&mut work, ticket, Spin::No);
        }
    }

    /// Acts on what other threads have said, if they have.
    #[inline(always)]
    pub fn attend(&mut self) {
        let version = self.shared.member.version();
        if version != self.seen {
            self.seen = version;
            self.read_events();
        }
    }

    #[cold]
    fn read_events(&mut self) {
        let shared = self.shared.clone();
        let ranks = shared.ranks();
        shared.take_batches().into_iter().for_each(|batch| self.order.add(batch, ranks));
        if self.failed {
            return self.give_up();
        }
        let (trouble, gone) = {
            let mut events = shared.member.events();
            let links = &mut self.endpoints.links;
            events.deliveries.drain(..).for_each(|delivery| links.deliver(delivery));
            self.detector.learn(&shared, &events);
            (events.trouble.take(), Vec::from_iter(events.gone.iter().map(|gone| gone.0)))
        };
        gone.into_iter().for_each(|peer| self.endpoints.links.peer_gone(peer));
        if let Some(stop) = shared.stop() {
            self.stop(stop);
        } else if let Some(error) = trouble {
            self.break_down(error);
        } else if self.call().is_some_and(|call| call.sequence() >= self.detector.doomed_from)
            || (self.messages.is_active() && self.detector.notified)
        {
            self.fail_by_event();
        }
    }
}
