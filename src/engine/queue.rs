//! A communicator's one queue of work, and who drives it.
//!
//! A blocking call drives the engine itself if the engine is free and nothing is queued. All other
//! work is queued, for whoever holds the engine: a blocked caller, or the progress thread.
//!
//! Handing a request to another thread would cost more than most requests take. So the thread that
//! starts one gives it a few polls, and the thread that waits for it drives it. The progress thread
//! only looks in now and then, and takes over what has been left; it is woken at once for heavy work,
//! for a callback, and when a waiter goes to sleep.

use super::drive::{Role, drive, drive_all, guarded};
use super::executor::Engine;
use super::failure_detector::known_failure;
use super::idle::{NAP, NAPS, note_wait};
use super::order::Batch;
use super::request::{Callback, Completion};
use super::setup::Setup;
use super::shared::{Inbox, SharedState, Stop};
use super::sync::{Mutex, MutexGuard, spawn, this_thread};
use super::unattended;
use super::work::{Operation, PlanKey, Work};
use crate::control::Membership;
use crate::error::{Error, Result};
use crate::os::interrupt;
use crate::stats::Counters;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// How many polls a request gets, while it moves, from a thread that does not wait for it.
const POLLS: usize = 8;

/// Work that has been queued.
#[derive(Clone)]
pub struct Started {
    completion: Arc<Completion>,
    /// Its communicator, unless it has several. Their progress threads have then been woken.
    executor: Option<(Weak<SharedState>, Weak<Mutex<Engine>>)>,
}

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
    pub unsafe fn run(&self, mut work: Work) -> Result<()> {
        // SAFETY: promised by the caller.
        unsafe {
            match &mut work {
                Work::Collective(operation) => self.run_collective(operation.key(), operation),
                _ => self.run_together(std::slice::from_mut(&mut work)),
            }
        }
    }

    /// [`run`](Self::run) for an operation with this `key`.
    ///
    /// # Safety
    /// As there.
    #[inline(never)]
    pub unsafe fn run_collective(&self, key: PlanKey, operation: &mut Operation) -> Result<()> {
        match self.claim() {
            Some(engine) => Self::drive_own(
                engine,
                #[inline(always)]
                |engine| engine.submit_one(operation, key),
            ),
            // SAFETY: promised by the caller.
            None => unsafe { self.queue_and_wait(&mut [Work::Collective(operation.clone())]) },
        }
    }

    /// [`run`](Self::run) for several pieces of work, which are spent afterwards.
    ///
    /// # Safety
    /// As there.
    #[inline(never)]
    pub unsafe fn run_together(&self, works: &mut [Work]) -> Result<()> {
        match self.claim() {
            Some(engine) => Self::drive_own(
                engine,
                #[inline(always)]
                |engine| engine.submit(works, true),
            ),
            // SAFETY: promised by the caller.
            None => unsafe { self.queue_and_wait(works) },
        }
    }

    #[inline(always)]
    fn drive_own(engine: MutexGuard<Engine>, submit: impl FnOnce(&mut Engine)) -> Result<()> {
        let mut engine = Driver::new(engine);
        guarded(
            &mut engine,
            #[inline(always)]
            |engine| {
                submit(engine);
                if engine.own > 0 {
                    drive(engine, Role::Caller, |engine| engine.own == 0);
                }
            },
        );
        engine.take_result()
    }

    #[cold]
    unsafe fn queue_and_wait(&self, works: &mut [Work]) -> Result<()> {
        // SAFETY: promised to the caller.
        unsafe { Self::wait_for(vec![(self, works.iter_mut().map(Work::take).collect())]) }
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
        for (engine, (_, mut works)) in engines.iter_mut().zip(batches) {
            guarded(engine, |engine| engine.submit(&mut works, false));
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
        let (started, since) = (unsafe { Self::start_all(batches) }?, Instant::now());
        loop {
            let limit = interrupt::due(since).map(|due| due - Instant::now());
            if let Some(result) = started.wait(limit) {
                return result;
            }
            if limit == Some(Duration::ZERO) {
                // An idle hook is busy, and the progress thread may need this core.
                std::thread::yield_now();
            }
            if interrupt::poll(since) {
                executors.iter().for_each(|executor| executor.shared.post(Stop::Interrupt));
            }
        }
    }

    /// Queues work that is not empty for each communicator. After an error, none was queued.
    ///
    /// # Safety
    /// As for [`run`](Self::run), until the work has its result.
    pub unsafe fn start_all(mut batches: Vec<(&Self, Vec<Work>)>) -> Result<Started> {
        if let [(executor, works)] = &mut batches[..] {
            // SAFETY: promised by the caller.
            return unsafe { executor.start(works) };
        }
        batches.iter().try_for_each(|(executor, _)| executor.open_inbox().map(drop))?;
        let completion = Completion::new(batches.len());
        for (Self { shared, .. }, works) in batches {
            post(shared, &mut shared.inbox.lock(), Batch { works, completion: completion.clone() });
            shared.delegate();
        }
        Ok(Started { completion, executor: None })
    }

    /// [`start_all`](Self::start_all) for one communicator. It leaves `works` empty.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn start(&self, works: &mut Vec<Work>) -> Result<Started> {
        let (shared, list) = (&self.shared, std::mem::take(works));
        let is_heavy = list.iter().any(|work| work.is_heavy(shared.ranks()));
        let engine = if is_heavy { None } else { self.engine.try_lock() };
        let mut inbox = self.open_inbox()?;
        let completion = inbox.completions.take();
        let batch = Batch { works: list, completion: completion.clone() };
        inbox.has_new_batch = true;
        let is_napping = inbox.is_napping;
        match engine.filter(|_| !inbox.is_delegated) {
            Some(engine) => {
                shared.queued.fetch_add(1, Relaxed);
                drop(inbox);
                guarded(&mut Driver::new(engine), |engine| {
                    engine.enqueue(batch);
                    poll_briefly(engine);
                    *works = engine.spare_list();
                });
            }
            None => {
                post(shared, &mut inbox, batch);
                drop(inbox);
            }
        }
        if is_heavy {
            shared.delegate();
        } else if shared.queued.load(Relaxed) > 0 {
            unattended::turn_to(shared, true);
            if !is_napping {
                shared.posted.notify_one();
            }
        }
        let executor = Some((Arc::downgrade(shared), Arc::downgrade(&self.engine)));
        Ok(Started { completion, executor })
    }

    /// Locks the inbox, once there is a progress thread.
    fn open_inbox(&self) -> Result<MutexGuard<'_, Inbox>> {
        let mut inbox = self.shared.inbox.lock();
        if inbox.thread.is_none() {
            let (shared, engine) = (self.shared.clone(), self.engine.clone());
            inbox.thread = Some(spawn("collrs-progress", move || progress(&shared, &engine))?);
        }
        Ok(inbox)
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
        if self.shared.queued.load(Acquire) > 0 {
            self.shared.inquiry.draining(|| {
                self.hold().iter_mut().for_each(|engine| finish_queued(engine, Role::Caller))
            });
        }
    }

    /// Finishes the queued work, and tells the peers that no more will come.
    pub fn finalize(&self) {
        self.finish_requests();
        let Some(mut engine) = self.hold() else { return };
        finish_queued(&mut engine, Role::Caller);
        self.shared.member.status_block().depart(false);
        engine.endpoints.links.close();
    }
}

impl Started {
    /// The result, once no buffer is in use any more; `None` if `limit` passes first.
    pub fn wait(&self, limit: Option<Duration>) -> Option<Result<()>> {
        let result = || self.completion.wait(Some(Duration::ZERO));
        if let Some(result) = result() {
            return Some(result);
        }
        let is_test = limit == Some(Duration::ZERO);
        let since = (!is_test).then(Instant::now);
        let deadline = since.zip(limit).and_then(|(since, limit)| since.checked_add(limit));
        // Heavy work could keep this thread beyond its limit.
        let may_drive = |engine: &MutexGuard<Engine>| {
            limit.is_none() || !engine.shared.inbox.lock().is_delegated
        };
        if let Some(engine) = self.executor.as_ref().and_then(|executor| executor.1.upgrade())
            && let Some(engine) = engine.try_lock().filter(may_drive)
        {
            guarded(&mut Driver::new(engine), |engine| match is_test {
                true => poll_briefly(engine),
                false => drive(engine, Role::Helper(deadline), |_| self.completion.is_done()),
            });
        }
        if is_test || self.completion.is_done() {
            return result();
        }
        self.delegate();
        let result = self.completion.wait(deadline.map(|deadline| deadline - Instant::now()));
        since.inspect(|since| note_wait(since.elapsed()));
        result
    }

    /// Runs `callback` at the end, on a thread that holds no lock.
    pub fn then(&self, callback: Callback) -> Result<()> {
        self.completion.then(callback)?;
        if !self.completion.is_done() {
            self.delegate();
        }
        Ok(())
    }

    fn delegate(&self) {
        if let Some(shared) = self.executor.as_ref().and_then(|executor| executor.0.upgrade()) {
            unattended::turn_to(&shared, false);
            shared.delegate();
        }
    }
}

/// Queues a batch for whoever holds the engine, now or next.
fn post(shared: &SharedState, inbox: &mut Inbox, batch: Batch) {
    shared.queued.fetch_add(1, Relaxed);
    inbox.batches.push(batch);
    shared.member.alert();
}

fn poll_briefly(engine: &mut Engine) {
    (0..POLLS).all(|_| engine.poll() && !engine.is_idle());
}

fn finish_queued(engine: &mut Engine, role: Role) {
    guarded(engine, |engine| {
        engine.attend();
        drive(engine, role, Engine::is_idle);
    });
}

fn progress(shared: &SharedState, engine: &Mutex<Engine>) {
    let mut inbox = shared.inbox.lock();
    // How many naps in a row have ended with no new batch, and with some batch unfinished.
    let (mut quiet, mut busy) = (0, 0);
    loop {
        let has_work = shared.queued.load(Relaxed) > 0;
        quiet = if std::mem::take(&mut inbox.has_new_batch) { 0 } else { quiet + 1 };
        busy = if has_work { busy + 1 } else { 0 };
        inbox.is_delegated &= has_work;
        inbox.is_napping = has_work || quiet <= NAPS;
        if has_work && (inbox.is_delegated || inbox.closing || quiet > 0 || busy > NAPS) {
            MutexGuard::unlocked(&mut inbox, || {
                finish_queued(&mut Driver::new(engine.lock()), Role::Background)
            });
            busy = 0;
        } else if inbox.closing {
            return;
        } else if inbox.is_napping {
            shared.posted.wait_for(&mut inbox, NAP);
        } else {
            shared.posted.wait(&mut inbox);
        }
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
