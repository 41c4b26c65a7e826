//! One rank's work in progress: its collectives in order, and its messages beside them.

mod failure;

use super::endpoints::Endpoints;
use super::explain;
use super::failure_detector::FailureDetector;
use super::messages::Messages;
use super::order::Order;
use super::request::Ticket;
use super::run::Run;
use super::shared::SharedState;
use super::work::{Chain, Operation, Repeat, Work};
use crate::error::{Error, ErrorKind, Result};
use crate::transport::shm::StatusBlock;
use crate::wire::Fingerprint;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

/// The collective that is running.
struct Current {
    call: Fingerprint,
    ticket: Ticket,
    chain: Option<Box<dyn Chain>>,
}

pub struct Engine {
    pub shared: Arc<SharedState>,
    pub endpoints: Endpoints,
    pub detector: FailureDetector,
    run: Run,
    messages: Messages,
    order: Order,
    current: Option<Current>,
    waiting: VecDeque<(Work, Ticket)>,
    /// Tells this communicator's frames from those of any other.
    epoch: u16,
    /// The number of the last collective that was finished.
    completed: u64,
    /// Since when the current collective has not moved, if that has been looked into.
    stalled_since: Option<Instant>,
    /// The size of the stages that the current chain has finished.
    chain_bytes: u64,
    /// The version of the events that was last looked at.
    pub seen: u32,
    /// The driver's own work that is not finished, and the first error in it.
    pub own: usize,
    own_error: Option<Error>,
    failed: bool,
}

impl Engine {
    pub fn new(
        shared: Arc<SharedState>,
        endpoints: Endpoints,
        run: Run,
        detector: FailureDetector,
    ) -> Self {
        let (epoch, rank_table) = ((shared.member.context >> 48) as u16, &shared.member.rank_table);
        let messages = Messages::new(rank_table.rank, rank_table.members.len(), epoch);
        Self {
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
            chain_bytes: 0,
            seen: 0,
            own: 0,
            own_error: None,
            failed: false,
        }
    }

    #[inline]
    fn status_block(&self) -> &StatusBlock {
        self.shared.member.status_block()
    }

    /// The collective in progress.
    pub fn call(&self) -> Option<Fingerprint> {
        self.current.as_ref().map(|current| current.call)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.own == 0 && self.order.is_idle()
    }

    /// Takes work for the thread that will now drive the engine.
    #[inline]
    pub fn submit(&mut self, work: Work) {
        self.attend();
        self.own += 1;
        self.accept(work, Ticket::Driver);
    }

    /// As [`submit`](Self::submit), on an engine that has no work. The operation is not moved.
    #[inline(always)]
    pub fn submit_first(&mut self, operation: &mut Operation) {
        self.attend();
        self.own += 1;
        if self.failed { self.give_up() } else { self.begin(operation, Ticket::Driver) }
    }

    /// Whether an engine that has no work can take the [`fast_path`](Self::fast_path) for this.
    #[inline(always)]
    pub fn fits_fast_path(&self, repeat: &Repeat) -> bool {
        self.run.fits_fast_path(&repeat.key)
            && self.shared.member.version() == self.seen
            && self.detector.doomed_from == u64::MAX
            && !self.failed
            && !self.shared.counters.is_tracing()
    }

    /// As [`submit_first`](Self::submit_first), and with luck the work is then done.
    #[inline(always)]
    pub fn fast_path(&mut self, repeat: &Repeat) {
        let call = self.run.repeated(&repeat.key).numbered(self.epoch, self.completed + 1);
        let status_block = self.shared.member.status_block();
        status_block.begin(call);
        self.own = 1;
        if self.run.fast_path(repeat, call, &mut self.endpoints.links, self.detector.spins > 0) {
            self.run.count_call(&self.shared.counters);
            (self.own, self.completed) = (0, self.completed + 1);
            status_block.complete(self.completed);
            self.endpoints.links.progress_whole();
        } else {
            self.current = Some(Current { call, ticket: Ticket::Driver, chain: None });
            self.stalled_since = None;
        }
    }

    /// How the driver's work ended.
    #[inline]
    pub fn take_result(&mut self) -> Result<()> {
        self.own_error.take().map_or(Ok(()), Err)
    }

    #[inline]
    fn accept(&mut self, work: Work, ticket: Ticket) {
        if self.failed {
            return self.give_up();
        }
        match work {
            Work::Collective(mut operation)
                if self.current.is_none() && self.waiting.is_empty() =>
            {
                self.begin(&mut operation, ticket)
            }
            other => self.accept_other(other, ticket),
        }
    }

    fn accept_other(&mut self, work: Work, ticket: Ticket) {
        let posted = self.shared.counters.now();
        match work {
            Work::Collective(_) | Work::Chain(_) => self.waiting.push_back((work, ticket)),
            _ if self.detector.notified => self.fail_by_event(),
            Work::Send(send) => self.messages.send(send, ticket, posted),
            Work::Receive(receive) => {
                if let Err(mismatch) = self.messages.receive(receive, ticket, posted) {
                    self.mismatch(&mismatch);
                }
            }
            Work::Local(send, receive) => {
                if send.bytes > 0 {
                    // SAFETY: both buffers have that many bytes.
                    unsafe { receive.data.copy_from(send.data, send.bytes) };
                }
                // SAFETY: the receive has not finished.
                unsafe { receive.matched(self.shared.member.rank_table.rank) };
                self.messages.copied(send.bytes, ticket, posted);
            }
        }
    }

    /// Gives a collective its number, unless it is known that it cannot finish.
    #[inline(always)]
    fn enter(
        &mut self,
        call: Fingerprint,
        ticket: Ticket,
        chain: Option<Box<dyn Chain>>,
    ) -> Option<Fingerprint> {
        let call = call.numbered(self.epoch, self.completed + 1);
        self.status_block().begin(call);
        if self.shared.counters.is_tracing() {
            self.shared.counters.begin(call.routine_name(), call.sequence());
        }
        self.current = Some(Current { call, ticket, chain });
        self.run.stage = 0;
        if call.sequence() >= self.detector.doomed_from {
            self.fail_by_event();
            return None;
        }
        Some(call)
    }

    #[inline(always)]
    fn begin(&mut self, operation: &mut Operation, ticket: Ticket) {
        match self.enter(operation.fingerprint(), ticket, None) {
            Some(call) if operation.is_empty() => self.end_without_run(call, None),
            Some(call) => self.start(operation, call),
            None => {}
        }
    }

    #[inline(always)]
    fn start(&mut self, operation: &mut Operation, call: Fingerprint) {
        let started = self.run.start(operation, call, &self.endpoints);
        self.show_plan(started);
    }

    /// Lets peers see how the operation that has just started runs.
    #[inline(always)]
    fn show_plan(&mut self, started: Result<()>) {
        match (started, &mut self.current) {
            (Err(error), _) => self.break_down(error),
            (Ok(()), Some(Current { call, .. })) => {
                self.stalled_since = None;
                *call = call.planned(self.run.plan_code());
                self.shared.member.status_block().amend(*call);
            }
            (Ok(()), None) => {}
        }
    }

    /// Starts the current chain's next operation, or ends the call.
    fn continue_chain(&mut self) {
        self.endpoints.moved = true;
        while let Some(Current { call, chain: Some(chain), .. }) = &mut self.current {
            let call = *call;
            match chain.next() {
                Ok(Some(operation)) if operation.is_empty() => {}
                Ok(Some(mut operation)) => {
                    let stage = call.with_count(operation.count);
                    let Some(progress_flags) = chain.progress_flags() else {
                        return self.start(&mut operation, stage);
                    };
                    let started = self.run.start_paced(
                        &mut operation,
                        stage,
                        &self.endpoints.links,
                        progress_flags,
                    );
                    return self.show_plan(started);
                }
                Ok(None) => return self.end_without_run(call, None),
                Err(error) if error.kind() == ErrorKind::System => return self.break_down(error),
                Err(error) if error.fault().is_some() => {
                    return self.fail(explain::during(&self.shared, Some(call), error));
                }
                Err(error) => {
                    let error = explain::during(&self.shared, Some(call), error);
                    return self.end_without_run(call, Some(error));
                }
            }
        }
    }

    /// Ends a call that was empty or a chain, and counts it.
    fn end_without_run(&mut self, call: Fingerprint, error: Option<Error>) {
        let bytes = std::mem::take(&mut self.chain_bytes);
        let routine = call.routine().expect("this rank made the fingerprint");
        let chain = self.current.as_ref().and_then(|current| current.chain.as_deref());
        self.shared.counters.record(None, routine, |entry| {
            entry.call = Some(bytes);
            chain.inspect(|chain| chain.describe(entry));
        });
        self.end(error);
    }

    #[inline(always)]
    fn end(&mut self, error: Option<Error>) {
        let Some(current) = self.current.take() else { return };
        self.completed += 1;
        self.status_block().complete(self.completed);
        self.finish(current.ticket, error);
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
    #[inline]
    pub fn poll(&mut self) -> bool {
        self.endpoints.begin_pass();
        self.attend();
        if self.current.is_some() {
            match self.run.advance(&mut self.endpoints) {
                Ok(false) if self.endpoints.moved => self.stalled_since = None,
                Ok(false) => {}
                Ok(true)
                    if self.current.as_ref().is_some_and(|current| current.chain.is_some()) =>
                {
                    self.chain_bytes += self.run.count_stage(&self.shared.counters);
                    self.run.stage = self.run.stage.saturating_add(1);
                    self.continue_chain()
                }
                Ok(true) => {
                    self.run.count_call(&self.shared.counters);
                    self.end(None)
                }
                Err(mismatch) => self.mismatch(&mismatch),
            }
        }
        if self.own > usize::from(self.current.is_some()) || !self.order.is_idle() {
            self.poll_the_rest();
        }
        self.endpoints.links.progress();
        self.endpoints.moved
    }

    #[inline(never)]
    fn poll_the_rest(&mut self) {
        if self.messages.is_active()
            && let Err(mismatch) = self.messages.advance(&mut self.endpoints)
        {
            self.mismatch(&mismatch);
        }
        while let Some(finished) = self.messages.finished.pop() {
            finished.count(&self.shared.counters);
            self.finish(finished.ticket, None);
        }
        while let Some((number, works)) = self.order.release() {
            self.endpoints.moved = true;
            works.into_iter().for_each(|work| self.accept(work, Ticket::Batch(number)));
        }
        if self.current.is_none()
            && let Some((work, ticket)) = self.waiting.pop_front()
        {
            self.endpoints.moved = true;
            match work {
                Work::Collective(mut operation) => self.begin(&mut operation, ticket),
                Work::Chain(chain) => {
                    self.enter(chain.fingerprint(), ticket, Some(chain));
                    self.continue_chain();
                }
                _ => unreachable!("only collectives wait their turn"),
            }
        }
    }

    /// Acts on what other threads have said, if they have.
    #[inline]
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
        let ranks = shared.member.rank_table.members.len();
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
