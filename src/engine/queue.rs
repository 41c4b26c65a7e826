//! A communicator's one queue of work, and who drives it.
//!
//! A blocking call drives the engine itself if the engine is free and nothing is queued. All other
//! work is queued, for whoever holds the engine: a blocked caller, or the progress thread.

use super::drive::{drive, drive_all, guarded};
use super::executor::Engine;
use super::failure_detector::known_failure;
use super::order::Batch;
use super::request::Completion;
use super::setup::Setup;
use super::shared::{SharedState, Stop};
use super::sync::{Mutex, MutexGuard, spawn, this_thread};
use super::work::{Repeat, Work};
use crate::control::Membership;
use crate::error::{Error, Result};
use crate::os::interrupt;
use crate::stats::Counters;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

pub struct Executor {
    shared: Arc<SharedState>,
    engine: Arc<Mutex<Engine>>,
    /// Whether dropping this ends the progress thread.
    is_owner: bool,
}

/// A hold on an engine during which the program's own code may run: an operator, an interrupt check
/// or a logger. If that code calls the communicator, it must not wait for this hold.
struct Driver<'a>(MutexGuard<'a, Engine>);

impl<'a> Driver<'a> {
    #[inline]
    fn new(engine: MutexGuard<'a, Engine>) -> Self {
        engine.shared.driver.store(this_thread(), Relaxed);
        Self(engine)
    }
}

impl Deref for Driver<'_> {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl DerefMut for Driver<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.0
    }
}

impl Drop for Driver<'_> {
    #[inline]
    fn drop(&mut self) {
        self.shared.driver.store(0, Relaxed);
    }
}

impl Executor {
    pub fn new(member: Membership, setup: Setup) -> Self {
        let engine = setup.engine(member);
        Self { shared: engine.shared.clone(), engine: Arc::new(Mutex::new(engine)), is_owner: true }
    }

    /// The same executor, for a thread that ends before this is dropped.
    pub fn share(&self) -> Self {
        Self { shared: self.shared.clone(), engine: self.engine.clone(), is_owner: false }
    }

    pub fn member(&self) -> &Membership {
        &self.shared.member
    }

    pub(super) fn shared(&self) -> &Arc<SharedState> {
        &self.shared
    }

    pub fn name(&self) -> &str {
        &self.shared.name
    }

    pub fn counters(&self) -> &Arc<Counters> {
        &self.shared.counters
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.shared.inbox.lock().timeout = timeout;
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.shared.timeout()
    }

    /// The ranks that hold up the wait that another thread is in, if one is.
    pub fn absent(&self) -> Vec<usize> {
        let status_block = self.shared.member.status_block();
        let completed = status_block.completed();
        let is_idle = || !self.engine.is_locked() && self.shared.queued.load(Relaxed) == 0;
        self.shared.inquiry.ask(|| is_idle() || status_block.completed() != completed)
    }

    /// Why the communicator has stopped working, or is about to.
    pub fn status(&self) -> Result<()> {
        self.shared
            .failure()
            .cloned()
            .or_else(|| known_failure(&self.shared, None))
            .map_or(Ok(()), Err)
    }

    /// The error that has stopped this rank, and that all its calls now give.
    pub fn check_failure(&self) -> Result<()> {
        self.shared.failure().cloned().map_or(Ok(()), Err)
    }

    /// Fails the communicator on every rank, for a cause in this process.
    pub fn break_down(&self, error: Error) {
        self.shared.member.cannot_go_on(error);
        if let Some(mut engine) = self.hold() {
            guarded(&mut engine, Engine::attend);
        }
    }

    fn is_driven_here(&self) -> bool {
        self.shared.driver.load(Relaxed) == this_thread()
    }

    /// Waits for the engine. `None` if this thread is driving it, and so reads the events soon.
    fn hold(&self) -> Option<Driver<'_>> {
        (!self.is_driven_here()).then(|| Driver::new(self.engine.lock()))
    }

    /// The engine, if the caller may drive it without overtaking queued work. It then has no work.
    #[inline(always)]
    fn claim(&self) -> Option<MutexGuard<'_, Engine>> {
        // The lock comes first: until it is held, another driver may start a batch and leave.
        self.engine.try_lock().filter(|_| self.shared.queued.load(Relaxed) == 0)
    }

    /// Does one piece of work, and returns when it is finished.
    ///
    /// # Safety
    /// Until then, all that the work points to is valid for what it does, and is left to it.
    #[inline(always)]
    pub unsafe fn run(&self, mut work: Work) -> Result<()> {
        if let Work::Collective(operation) = &mut work
            && let Some(engine) = self.claim()
        {
            return Self::drive_own(engine, |engine| engine.submit_first(operation));
        }
        // SAFETY: promised by the caller.
        unsafe { self.run_other(work) }
    }

    /// Does a small operation like one that was done before, in the fewest steps. `None` if it is
    /// not one, or the engine has other things to see to.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    pub unsafe fn repeat(&self, repeat: &Repeat) -> Option<Result<()>> {
        let mut engine = self.claim().filter(|engine| engine.fits_fast_path(repeat))?;
        guarded(&mut engine, |engine| engine.fast_path(repeat));
        Some(if engine.own == 0 { engine.take_result() } else { Self::drive_own(engine, |_| {}) })
    }

    unsafe fn run_other(&self, work: Work) -> Result<()> {
        match self.claim() {
            Some(engine) => Self::drive_own(engine, |engine| engine.submit(work)),
            // SAFETY: promised to `run`.
            None => unsafe { Self::wait_for(vec![(self, vec![work])]) },
        }
    }

    #[inline(never)]
    fn drive_own(engine: MutexGuard<Engine>, submit: impl FnOnce(&mut Engine)) -> Result<()> {
        let mut engine = Driver::new(engine);
        guarded(&mut engine, |engine| {
            submit(engine);
            drive(engine, |engine| engine.own == 0);
        });
        engine.take_result()
    }

    /// Does the work of several communicators together, and returns when all of it is finished.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn run_all(batches: Vec<(&Self, Vec<Work>)>) -> Result<()> {
        let Some(mut engines) = batches
            .iter()
            .map(|(executor, _)| executor.claim().map(Driver::new))
            .collect::<Option<Vec<_>>>()
        else {
            // SAFETY: promised by the caller.
            return unsafe { Self::wait_for(batches) };
        };
        for (engine, (_, works)) in engines.iter_mut().zip(batches) {
            works.into_iter().for_each(|work| guarded(engine, |engine| engine.submit(work)));
        }
        let mut result = Ok(());
        drive_all(engines, |mut engine| result = result.clone().and(engine.take_result()));
        result
    }

    #[cold]
    unsafe fn wait_for(batches: Vec<(&Self, Vec<Work>)>) -> Result<()> {
        let executors: Vec<&Self> = batches.iter().map(|batch| batch.0).collect();
        if executors.iter().any(|executor| executor.is_driven_here()) {
            return Err(Error::usage(
                "a custom operator, an interrupt check or a logger cannot make a blocking call on \
                 the communicator that is running it",
            ));
        }
        // SAFETY: promised to `run` or `run_all`, and this returns only when the work is finished.
        let (completion, since) = (unsafe { Self::start_all(batches) }?, Instant::now());
        loop {
            let limit = interrupt::due(since).map(|due| due - Instant::now());
            if let Some(result) = completion.wait(limit) {
                return result;
            }
            if interrupt::poll(since) {
                executors.iter().for_each(|executor| executor.shared.post(Stop::Interrupt));
            }
        }
    }

    /// Queues work that is not empty for each communicator. After an error, none was queued.
    ///
    /// # Safety
    /// As for [`run`](Self::run), until the completion has its result.
    pub unsafe fn start_all(batches: Vec<(&Self, Vec<Work>)>) -> Result<Arc<Completion>> {
        batches.iter().try_for_each(|(executor, _)| executor.start_thread())?;
        let completion = Completion::new(batches.len());
        for (Self { shared, .. }, works) in batches {
            let mut inbox = shared.inbox.lock();
            shared.queued.fetch_add(1, Relaxed);
            inbox.batches.push(Batch { works, completion: completion.clone() });
            shared.member.alert();
            shared.posted.notify_one();
        }
        Ok(completion)
    }

    fn start_thread(&self) -> Result<()> {
        let mut inbox = self.shared.inbox.lock();
        if inbox.thread.is_none() {
            let (shared, engine) = (self.shared.clone(), self.engine.clone());
            inbox.thread = Some(spawn("collrs-progress", move || progress(&shared, &engine))?);
        }
        Ok(())
    }

    /// Ends all work with an error, and returns when no buffer is in use any more.
    pub fn stop(&self, stop: Stop) {
        self.shared.post(stop);
        let Some(mut engine) = self.hold() else { return };
        guarded(&mut engine, Engine::attend);
        if stop == Stop::Abort {
            self.shared.member.status_block().depart(true);
        }
        engine.endpoints.links.close();
    }

    /// Returns when the work that has been queued is finished.
    pub fn finish_requests(&self) {
        // Acquires the release in `SharedState::batch_done`.
        if self.shared.queued.load(Acquire) > 0
            && let Some(mut engine) = self.hold()
        {
            finish_queued(&mut engine);
        }
    }

    /// Finishes the queued work, and tells the peers that no more will come.
    pub fn finalize(&self) {
        let Some(mut engine) = self.hold() else { return };
        finish_queued(&mut engine);
        self.shared.member.status_block().depart(false);
        engine.endpoints.links.close();
    }
}

fn finish_queued(engine: &mut Engine) {
    guarded(engine, |engine| {
        engine.attend();
        drive(engine, Engine::is_idle);
    });
}

fn progress(shared: &SharedState, engine: &Mutex<Engine>) {
    loop {
        let mut inbox = shared.inbox.lock();
        // A caller may finish the queued work at any moment, so an empty queue alone is no reason
        // to end.
        while shared.queued.load(Relaxed) == 0 {
            if inbox.closing {
                return;
            }
            shared.posted.wait(&mut inbox);
        }
        drop(inbox);
        finish_queued(&mut Driver::new(engine.lock()));
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        if !self.is_owner {
            return;
        }
        let thread = {
            let mut inbox = self.shared.inbox.lock();
            inbox.closing = true;
            inbox.thread.take()
        };
        self.shared.posted.notify_one();
        // An operator may drop its own communicator. The progress thread then ends by itself.
        if let Some(thread) = thread.filter(|_| !self.is_driven_here()) {
            let _ = thread.join();
        }
    }
}
