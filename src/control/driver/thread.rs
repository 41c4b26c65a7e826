//! The process's control thread, and how callers get at the state that it serves.
//!
//! One lock guards the driver, and nothing blocks while holding it. A caller acts on the driver
//! itself; the thread only answers sockets and timers. Both exist only while some job does.

use super::state::Driver;
use crate::control::protocol::Group;
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::os::Poller;
use crate::os::sync::{Condvar, Mutex, MutexGuard};
use crate::os::{self, fork::PerProcess};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// After two panics in a row, the work that is left waits this long.
const PAUSE_AFTER_PANIC: Duration = Duration::from_millis(100);

struct Running {
    driver: Driver,
    thread: JoinHandle<()>,
    /// When the thread will wake by itself.
    alarm: Option<Instant>,
    /// How many callers are in [`wait`].
    waiters: usize,
}

#[derive(Default)]
struct Shared {
    running: Mutex<Option<Running>>,
    changed: Condvar,
}

static SHARED: PerProcess<Shared> = PerProcess::new();

/// Runs `action` on the driver, starting one if there is none. It stops again unless a job is left.
pub fn start<T>(action: impl FnOnce(&mut Driver) -> Result<T>) -> Result<T> {
    os::at_exit(say_goodbye);
    let mut guard = SHARED.get().running.lock();
    if guard.is_none() {
        let driver = Driver::new()?;
        let poller = driver.poller.clone();
        let thread = os::spawn("collrs-control", move || run(&poller))?;
        *guard = Some(Running { driver, thread, alarm: None, waiters: 0 });
    }
    act(guard, action).expect("it has been started")
}

/// Runs `action` on the driver, which the caller's job keeps alive.
pub fn with<T>(action: impl FnOnce(&mut Driver) -> T) -> T {
    if_running(action).expect("a job keeps the driver alive")
}

pub fn if_running<T>(action: impl FnOnce(&mut Driver) -> T) -> Option<T> {
    act(SHARED.get().running.lock(), action)
}

/// Reads the driver's state.
pub fn read<T>(look: impl FnOnce(&Driver) -> Option<T>) -> Option<T> {
    look(&SHARED.get().running.lock().as_ref()?.driver)
}

fn act<T>(
    mut guard: MutexGuard<Option<Running>>,
    action: impl FnOnce(&mut Driver) -> T,
) -> Option<T> {
    let running = guard.as_mut()?;
    running.driver.protocol.peers.now = Instant::now();
    let result = action(&mut running.driver);
    let alarm = running.settle();
    if running.driver.jobs.is_empty()
        || alarm.is_some_and(|at| running.alarm.is_none_or(|planned| at < planned))
    {
        running.alarm = alarm;
        running.driver.poller.nudge();
    }
    let stopped = stop_if_done(&mut guard);
    drop(guard);
    stopped.map(JoinHandle::join);
    Some(result)
}

impl Running {
    /// Does the work that an action left behind, and gives the next alarm.
    fn settle(&mut self) -> Option<Instant> {
        self.driver.settle();
        if self.waiters > 0 {
            SHARED.get().changed.notify_all();
        }
        self.driver.alarm()
    }
}

fn stop_if_done(running: &mut Option<Running>) -> Option<JoinHandle<()>> {
    let Running { mut driver, thread, .. } = running.take_if(|it| it.driver.jobs.is_empty())?;
    driver.protocol.peers.say_goodbye();
    driver.settle();
    Some(thread)
}

/// Waits until `ready`, which must leave no work behind, gives something, or until `deadline`.
pub fn wait<T>(deadline: Instant, mut ready: impl FnMut(&mut Driver) -> Option<T>) -> Option<T> {
    let shared = SHARED.get();
    let mut guard = shared.running.lock();
    loop {
        let running = guard.as_mut().expect("a job keeps the driver alive");
        let found = ready(&mut running.driver);
        if found.is_some() || Instant::now() >= deadline {
            return found;
        }
        running.waiters += 1;
        let since = os::interrupt::last();
        match os::interrupt::due(since).filter(|due| *due < deadline) {
            Some(due) if Instant::now() >= due => MutexGuard::unlocked(&mut guard, || {
                os::interrupt::poll(since);
                // Under a busy idle hook, this wait must not keep the lock or the core from the driver.
                std::thread::yield_now();
            }),
            due => _ = shared.changed.wait_until(&mut guard, due.unwrap_or(deadline)),
        }
        guard.iter_mut().for_each(|running| running.waiters -= 1);
    }
}

/// Makes every [`wait`] look again, after an abort.
pub fn interrupt() {
    if_running(|_| ());
}

extern "C" fn say_goodbye() {
    // `exit` may be called from a signal handler that interrupted the lock's holder.
    let Some(mut guard) = SHARED.get().running.try_lock_for(Duration::from_millis(200)) else {
        return;
    };
    let Some(Running { driver, .. }) = guard.as_mut() else { return };
    for id in driver.protocol.ranks() {
        let Some(rank) = driver.ranks.get(&(id.context, id.rank)) else { continue };
        for peer in rank
            .rank_table
            .adjacent()
            .into_iter()
            .filter(|peer| rank.status_block_of(*peer).is_none())
        {
            driver.protocol.with(id, |_, scope| Group::report(scope, id.rank, peer as u32));
        }
    }
    driver.protocol.peers.say_goodbye();
    driver.settle();
}

fn run(poller: &Arc<Poller>) {
    let mut alarm = None;
    loop {
        let ready = poller.wait(alarm);
        let mut guard = SHARED.get().running.lock();
        let Some(running) = guard.as_mut().filter(|it| Arc::ptr_eq(&it.driver.poller, poller))
        else {
            return;
        };
        running.driver.protocol.peers.now = Instant::now();
        let turn = catch_unwind(AssertUnwindSafe(|| {
            running.driver.serve(ready);
            running.settle()
        }));
        alarm = turn.unwrap_or_else(|panic| {
            let error = Error::from_panic(&*panic);
            emit!(Error, "the control thread failed: {error}");
            let failing = catch_unwind(AssertUnwindSafe(|| {
                running.driver.protocol.fail_everything(&error);
                running.settle()
            }));
            failing.unwrap_or_else(|_| Some(Instant::now() + PAUSE_AFTER_PANIC))
        });
        running.alarm = alarm;
        if stop_if_done(&mut guard).is_some() {
            return;
        }
    }
}
