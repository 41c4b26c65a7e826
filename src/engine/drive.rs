//! Polls engines until their work is done. Between polls it spins, then yields, then sleeps.

use super::executor::Engine;
use super::idle::{Idle, Next};
use super::shared::Stop;
use super::unattended;
use crate::error::Error;
use crate::os::interrupt;
use crate::transport::shm::doorbell;
use std::any::Any;
use std::ops::DerefMut;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

/// A wait that an idle hook keeps awake arms its links once it has lasted this long.
const ARM_AFTER: Duration = Duration::from_millis(50);

/// Runs `action`; a panic in it fails the communicator, on every rank.
#[inline(always)]
pub fn guarded(engine: &mut Engine, action: impl FnOnce(&mut Engine)) {
    engine.endpoints.links.recheck_sandbox();
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| action(engine))) {
        break_down(engine, panic);
    }
}

/// A second panic must not unwind: the caller would free buffers that this engine, another of its
/// group, or a peer is still using.
#[cold]
fn break_down(engine: &mut Engine, panic: Box<dyn Any + Send>) {
    let error = Error::from_panic(&*panic);
    if catch_unwind(AssertUnwindSafe(|| engine.break_down(error))).is_err() {
        std::process::abort();
    }
    // The program chose the payload, and so its destructor.
    catch_unwind(AssertUnwindSafe(|| drop(panic))).unwrap_or_else(std::mem::forget);
}

/// Who drives.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// A blocked caller.
    Caller,
    /// The progress thread.
    Background,
    /// A thread that waits for a request. It leaves when it would sleep, or at this time.
    Helper(Option<Instant>),
}

/// Polls until the work is `done`, or a helper leaves.
#[inline(never)]
pub fn drive(engine: &mut Engine, role: Role, done: impl Fn(&Engine) -> bool) {
    let mut polls = 0;
    while !done(engine) {
        if is_due(role) {
            return;
        } else if engine.poll() {
            polls = 0;
        } else if polls < engine.endpoints.spins {
            polls += 1;
            engine.endpoints.spin();
        } else if wait(engine, role) {
            engine.end_wait();
            polls = 0;
        } else {
            return;
        }
    }
    // A helper that left may have noted a wait for this work.
    engine.end_wait();
}

#[inline]
fn is_due(role: Role) -> bool {
    matches!(role, Role::Helper(Some(deadline)) if Instant::now() >= deadline)
}

/// Waits until something moves. False if a helper leaves first.
#[inline(never)]
fn wait(engine: &mut Engine, role: Role) -> bool {
    unattended::turn_to(&engine.shared, false);
    let mut idle = Idle::new(&engine.endpoints, role != Role::Background);
    while !is_due(role) {
        interrupt::idle();
        let moved = match idle.pause(&mut engine.endpoints) {
            Next::Poll => false,
            Next::Inspect(since) => rest(engine, since, Duration::ZERO),
            Next::Sleep(_) if matches!(role, Role::Helper(_)) => break,
            Next::Sleep(since) => rest(engine, since, Duration::MAX),
        };
        if moved {
            return true;
        }
        idle.stopwatch.lap(std::iter::once(&*engine));
        if engine.poll() {
            return true;
        }
    }
    // The helper's wait goes on elsewhere, and is noted when it ends.
    std::mem::forget(idle);
    false
}

/// Drives the callers' own work on several engines, and lets go of each as soon as it is done.
pub fn drive_all<E: DerefMut<Target = Engine>>(mut engines: Vec<E>, mut finished: impl FnMut(E)) {
    let (mut polls, mut idle) = (0, None);
    loop {
        engines.extract_if(.., |engine| engine.own == 0).for_each(&mut finished);
        let mut moved = false;
        if let [engine] = &mut engines[..] {
            guarded(engine, |engine| drive(engine, Role::Caller, |engine| engine.own == 0));
            continue;
        }
        // A busy engine gets longer turns among many, or each of its steps would poll them all.
        let turn = engines.len().div_ceil(8);
        for engine in &mut engines {
            guarded(engine, |engine| {
                moved |= (0..turn).take_while(|_| engine.own > 0 && engine.poll()).count() > 0;
            });
        }
        let [first, ..] = &mut engines[..] else { return };
        if !moved && polls >= first.endpoints.spins as usize {
            unattended::turn_to(&first.shared, false);
            let idle = idle.get_or_insert_with(|| Idle::new(&first.endpoints, true));
            let next = idle.pause(&mut first.endpoints);
            if let Next::Inspect(since) | Next::Sleep(since) = next {
                // A thread can sleep on one doorbell. It looks at the others less often as time
                // goes on.
                let nap = (since.elapsed() / 8).min(Duration::from_millis(20));
                for (index, engine) in engines.iter_mut().enumerate().rev() {
                    let sleeps = index == 0 && !moved && matches!(next, Next::Sleep(_));
                    let limit = if sleeps { nap } else { Duration::ZERO };
                    guarded(engine, |engine| moved |= rest(engine, since, limit));
                }
            }
            idle.stopwatch.lap(engines.iter().map(|engine| &**engine).filter(|_| !moved));
        }
        polls += engines.len();
        if moved {
            engines.iter_mut().filter(|_| idle.is_some()).for_each(|engine| engine.end_wait());
            (polls, idle) = (0, None);
        }
    }
}

/// Looks into a wait that began at `since`, and sleeps for at most `limit`. True if work moved.
#[cold]
fn rest(engine: &mut Engine, since: Instant, limit: Duration) -> bool {
    let shared = engine.shared.clone();
    let doorbell = shared.member.status_block().doorbell();
    if !limit.is_zero() && interrupt::poll(since) {
        shared.post(Stop::Interrupt);
    }
    let verdict = engine.inspect(since);
    let waits = &engine.endpoints.waits;
    let reasons = waits.iter().fold(doorbell::EVENTS, |all, wait| {
        all | if wait.reading { doorbell::DATA } else { doorbell::ROOM }
    });
    doorbell.arm(reasons);
    // A verdict counts only if nothing had come by the time that it was reached. This poll may also
    // bring events, which must be inspected first.
    let seen = engine.seen;
    let mut moved = engine.poll();
    match verdict {
        _ if moved || seen != engine.seen => {}
        Err(error) => {
            engine.fail_wait(error);
            moved = true;
        }
        Ok(_) if limit.is_zero() => {}
        Ok(next) => {
            let next = interrupt::due(since).map_or(next, |due| due.min(next));
            let limit = limit.min(next.saturating_duration_since(Instant::now()));
            // A network looks into a silent link only when it is armed.
            if !limit.is_zero() || since.elapsed() > ARM_AFTER {
                engine.endpoints.links.arm(&engine.endpoints.waits);
            }
            if !limit.is_zero() {
                doorbell.sleep(reasons, limit);
            } else {
                // An idle hook is busy, and the process that it works with may need this core.
                std::thread::yield_now();
            }
        }
    }
    doorbell.disarm();
    moved
}
