//! How the end of work is made known.

use super::sync::{Condvar, Mutex, MutexGuard, spawn, this_thread};
use crate::error::{Error, Result};
use crate::os::fork::PerProcess;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Whom a piece of work is done for.
#[derive(Clone, Copy)]
pub enum Ticket {
    /// The thread that drives the engine.
    Driver,
    /// The queued batch with this number.
    Batch(u64),
}

pub type Callback = Box<dyn FnOnce(Result<()>) + Send>;

struct State {
    /// The batches that are not finished, one for each communicator.
    parts: usize,
    error: Option<Error>,
    callbacks: Vec<Callback>,
    /// The threads that sleep until the end, and for how many more looks a test counts as a wait.
    sleepers: u32,
    tested: u8,
    /// The last thread that went to sleep.
    sleeper: u64,
}

/// The end of a group that was started without waiting.
pub struct Completion {
    state: Mutex<State>,
    finished: Condvar,
}

impl State {
    fn result(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }
}

impl Completion {
    pub(super) fn new(parts: usize) -> Arc<Self> {
        Arc::new(Self::with_parts(parts))
    }

    fn with_parts(parts: usize) -> Self {
        let state =
            State { parts, error: None, callbacks: Vec::new(), sleepers: 0, tested: 0, sleeper: 0 };
        Self { state: Mutex::new(state), finished: Condvar::default() }
    }

    pub(super) fn finish_part(&self, error: Option<Error>) {
        let mut state = self.state.lock();
        state.error = state.error.take().or(error);
        state.parts -= 1;
        if state.parts == 0 {
            self.finished.notify_all();
            let result = state.result();
            state
                .callbacks
                .drain(..)
                .for_each(|callback| CALLER.get().call(callback, result.clone()));
        }
    }

    pub fn is_done(&self) -> bool {
        self.state.lock().parts == 0
    }

    /// The result, once no buffer is in use any more; `None` if `limit` passes first.
    pub fn wait(&self, limit: Option<Duration>) -> Option<Result<()>> {
        let mut state = self.state.lock();
        let unfinished = |state: &mut State| state.parts > 0;
        let deadline = |limit| Instant::now().checked_add(limit);
        if state.parts == 0 || limit == Some(Duration::ZERO) {
            state.tested = 3;
            return (state.parts == 0).then(|| state.result());
        }
        (state.sleepers, state.sleeper) = (state.sleepers + 1, this_thread());
        match limit.and_then(deadline) {
            Some(deadline) => self.finished.wait_while_until(&mut state, unfinished, deadline),
            None => self.finished.wait_while(&mut state, unfinished),
        }
        (state.sleepers, state.tested) = (state.sleepers - 1, 3);
        (state.parts == 0).then(|| state.result())
    }

    /// Whether a thread waits for it, or has tested it since one of the last few of these looks.
    pub(super) fn is_awaited(&self) -> bool {
        let mut state = self.state.lock();
        let was_tested = state.tested > 0;
        state.tested = state.tested.saturating_sub(1);
        was_tested || state.sleepers > 0
    }

    /// A thread that sleeps until the end.
    pub(super) fn sleeper(&self) -> Option<u64> {
        let state = self.state.lock();
        (state.sleepers > 0).then_some(state.sleeper)
    }

    /// Runs `callback` at the end. Callbacks run one at a time on a thread of their own, which
    /// holds no lock, so they may make any call.
    pub fn then(&self, callback: Callback) -> Result<()> {
        let caller = CALLER.get();
        caller.expect_one()?;
        let mut state = self.state.lock();
        if state.parts == 0 {
            caller.call(callback, state.result());
        } else {
            state.callbacks.push(callback);
        }
        Ok(())
    }
}

/// A communicator's latest completions. One that nobody else holds any more is used again.
#[derive(Default)]
pub struct Completions(VecDeque<Arc<Completion>>);

impl Completions {
    const KEPT: usize = 64;

    /// One with one part.
    pub fn take(&mut self) -> Arc<Completion> {
        let free = self.0.front_mut().and_then(Arc::get_mut);
        let is_renewed = free.map(|free| *free = Completion::with_parts(1)).is_some();
        let oldest = (is_renewed || self.0.len() == Self::KEPT).then(|| self.0.pop_front());
        let completion =
            oldest.flatten().filter(|_| is_renewed).unwrap_or_else(|| Completion::new(1));
        self.0.push_back(completion.clone());
        completion
    }
}

/// The thread that runs callbacks. It lives while any is expected, and a moment longer.
#[derive(Default)]
struct Caller {
    agenda: Mutex<Agenda>,
    due: Condvar,
}

#[derive(Default)]
struct Agenda {
    running: bool,
    expected: usize,
    due: VecDeque<(Callback, Result<()>)>,
}

static CALLER: PerProcess<Caller> = PerProcess::new();
const KEEP_ALIVE: Duration = Duration::from_millis(100);

impl Caller {
    fn expect_one(&'static self) -> Result<()> {
        let mut agenda = self.agenda.lock();
        if !agenda.running {
            spawn("collrs-callback", || self.run())?;
            agenda.running = true;
        }
        agenda.expected += 1;
        Ok(())
    }

    fn call(&self, callback: Callback, result: Result<()>) {
        self.agenda.lock().due.push_back((callback, result));
        self.due.notify_one();
    }

    fn run(&self) {
        let mut agenda = self.agenda.lock();
        loop {
            if let Some((callback, result)) = agenda.due.pop_front() {
                agenda.expected -= 1;
                // The panic hook has reported a callback that panics; the others must still run.
                MutexGuard::unlocked(&mut agenda, || {
                    drop(catch_unwind(AssertUnwindSafe(|| callback(result))))
                });
            } else if agenda.expected > 0 {
                self.due.wait(&mut agenda);
            } else if self.due.wait_for(&mut agenda, KEEP_ALIVE).timed_out() && agenda.expected == 0
            {
                agenda.running = false;
                return;
            }
        }
    }
}
