//! A check that a blocked thread runs now and then, and that can end its wait. A language runtime
//! handles its signals there, as the library has no handler of its own. A thread may also have an idle
//! hook, which does another library's work during a wait, and says how long the thread may sleep.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::time::{Duration, Instant};

/// How long a wait lasts before the first check, and between two.
pub const PERIOD: Duration = Duration::from_millis(50);

/// A function and its argument.
pub type Check = (unsafe extern "C" fn(*mut c_void) -> c_int, *mut c_void);

/// An idle hook and its argument.
pub type Hook = (unsafe extern "C" fn(*mut c_void) -> c_uint, *mut c_void);

thread_local! {
    static HOOK: Cell<Option<Hook>> = const { Cell::new(None) };
    /// When the hook last ran, and the sleep that it allowed.
    static HOOK_RAN: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
    static CHECK: Cell<Option<Check>> = const { Cell::new(None) };
    static LAST: Cell<Option<Instant>> = const { Cell::new(None) };
    static RAISED: Cell<bool> = const { Cell::new(false) };
}

/// Sets this thread's check.
///
/// # Safety
/// It can be called on this thread until it is replaced.
pub unsafe fn set(check: Option<Check>) {
    CHECK.set(check);
}

/// Sets this thread's idle hook.
///
/// # Safety
/// It can be called on this thread until it is replaced.
pub unsafe fn set_hook(hook: Option<Hook>) {
    HOOK.set(hook);
}

/// Runs this thread's idle hook, if it has one.
pub fn idle() {
    // Waits inside the hook do not run it.
    let Some((hook, context)) = HOOK.take() else { return };
    // SAFETY: promised to `set_hook`.
    let microseconds = unsafe { hook(context) };
    HOOK.set(Some((hook, context)));
    HOOK_RAN.set(Some((Instant::now(), Duration::from_micros(microseconds.into()))));
}

/// Until when this thread may sleep between two calls of [`poll`], in a wait that began at `since`.
pub fn due(since: Instant) -> Option<Instant> {
    // What the hook allowed in an earlier wait does not hold for this one.
    let in_this_wait = || HOOK_RAN.get().filter(|(ran, _)| *ran >= since);
    let hook_due = HOOK.get().map(|_| in_this_wait().map_or(since, |(ran, sleep)| ran + sleep));
    hook_due.into_iter().chain(check_due(since)).min()
}

fn check_due(since: Instant) -> Option<Instant> {
    CHECK.get().map(|_| LAST.get().map_or(since, |last| last.max(since)) + PERIOD)
}

/// Runs the idle hook, and the check if it is due. True if that says to stop.
pub fn poll(since: Instant) -> bool {
    idle();
    if check_due(since).is_none_or(|due| Instant::now() < due) {
        return false;
    }
    // Waits inside the check are not checked.
    let Some((check, context)) = CHECK.take() else { return false };
    // SAFETY: promised to `set`.
    let stop = unsafe { check(context) } != 0;
    CHECK.set(Some((check, context)));
    LAST.set(Some(Instant::now()));
    RAISED.set(stop);
    stop
}

/// Whether the latest check since [`reset`] said to stop.
pub fn is_raised() -> bool {
    RAISED.get()
}

/// Begins a wait that is made of many short ones.
pub fn reset() {
    RAISED.set(false);
    LAST.set(Some(Instant::now()));
}

/// The latest check or [`reset`].
pub fn last() -> Instant {
    LAST.get().unwrap_or_else(Instant::now)
}
