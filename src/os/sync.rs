//! Locks that work in a forked child.
//!
//! parking_lot's own locks queue their waiters in one table for the process. A child inherits that
//! table with the entries of threads that it does not have, and then loses wake-ups on locks of its
//! own. These have parking_lot's interface, and leave the queues to the kernel.

use super::atomic::AtomicU32;
use super::futex::{self, SPINS};
use parking_lot::lock_api::{self, GuardSend, RawMutex, RawMutexTimed};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

pub type Mutex<T> = lock_api::Mutex<FutexLock, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, FutexLock, T>;

const FREE: u32 = 0;
const HELD: u32 = 1;
/// Held, and a thread may be asleep on it.
const CONTENDED: u32 = 2;

/// Sleeps while `word` holds `expected`. It may return early. False if `deadline` has passed.
fn sleep(word: &AtomicU32, expected: u32, deadline: Option<Instant>) -> bool {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    if left == Some(Duration::ZERO) {
        return false;
    }
    futex::wait_private(word, expected, left);
    true
}

pub struct FutexLock(AtomicU32);

impl FutexLock {
    #[cold]
    fn lock_contended(&self, deadline: Option<Instant>) -> bool {
        for _ in 0..SPINS {
            match self.0.load(Relaxed) {
                FREE if self.try_lock() => return true,
                CONTENDED => break,
                _ => std::hint::spin_loop(),
            }
        }
        while self.0.swap(CONTENDED, Acquire) != FREE {
            if !sleep(&self.0, CONTENDED, deadline) {
                return false;
            }
        }
        true
    }
}

// SAFETY: only the thread that changes the word from `FREE` holds the lock.
unsafe impl RawMutex for FutexLock {
    const INIT: Self = Self(AtomicU32::new(FREE));
    type GuardMarker = GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended(None);
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.swap(FREE, Release) == CONTENDED {
            futex::wake_private(&self.0, 1);
        }
    }

    #[inline]
    fn is_locked(&self) -> bool {
        self.0.load(Relaxed) != FREE
    }
}

// SAFETY: as above.
unsafe impl RawMutexTimed for FutexLock {
    type Duration = Duration;
    type Instant = Instant;

    fn try_lock_for(&self, limit: Duration) -> bool {
        self.try_lock() || self.lock_contended(Instant::now().checked_add(limit))
    }

    fn try_lock_until(&self, deadline: Instant) -> bool {
        self.try_lock() || self.lock_contended(Some(deadline))
    }
}

/// A condition variable. A wait may end early, so callers check their condition again.
#[derive(Debug, Default)]
pub struct Condvar {
    notices: AtomicU32,
    /// Saves the system call when nobody waits. It rises under the callers' mutex, so a thread that
    /// changed the condition under that mutex sees every waiter that missed the change.
    waiters: AtomicU32,
}

#[derive(Clone, Copy, Debug)]
pub struct WaitTimeoutResult(bool);

impl WaitTimeoutResult {
    pub fn timed_out(self) -> bool {
        self.0
    }
}

impl Condvar {
    pub fn notify_one(&self) {
        self.notify(1);
    }

    pub fn notify_all(&self) {
        self.notify(i32::MAX as u32);
    }

    #[inline]
    fn notify(&self, threads: u32) {
        if self.waiters.load(Relaxed) != 0 {
            self.notices.fetch_add(1, Relaxed);
            futex::wake_private(&self.notices, threads);
        }
    }

    fn sleep<T>(&self, guard: &mut MutexGuard<T>, deadline: Option<Instant>) -> WaitTimeoutResult {
        self.waiters.fetch_add(1, Relaxed);
        let seen = self.notices.load(Relaxed);
        let is_unchanged = || self.notices.load(Relaxed) == seen;
        MutexGuard::unlocked(guard, || {
            while is_unchanged() && sleep(&self.notices, seen, deadline) {}
            self.waiters.fetch_sub(1, Relaxed);
        });
        WaitTimeoutResult(is_unchanged())
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<T>) {
        self.sleep(guard, None);
    }

    pub fn wait_until<T>(&self, guard: &mut MutexGuard<T>, deadline: Instant) -> WaitTimeoutResult {
        self.sleep(guard, Some(deadline))
    }

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<T>, limit: Duration) -> WaitTimeoutResult {
        self.sleep(guard, Instant::now().checked_add(limit))
    }

    pub fn wait_while<T>(&self, guard: &mut MutexGuard<T>, mut holds: impl FnMut(&mut T) -> bool) {
        while holds(guard) {
            self.wait(guard);
        }
    }

    /// Waits while `holds` is true, until `deadline` at the latest.
    pub fn wait_while_until<T>(
        &self,
        guard: &mut MutexGuard<T>,
        mut holds: impl FnMut(&mut T) -> bool,
        deadline: Instant,
    ) {
        while holds(guard) && !self.wait_until(guard, deadline).timed_out() {}
    }
}
