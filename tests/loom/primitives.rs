//! Locks, threads and a futex that loom schedules. A wait with no deadline ends only by a wake-up, so
//! a lost one is a deadlock, which loom reports.

use loom::sync::atomic::AtomicBool;
use loom::thread::{self, Thread};
use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

pub use crate::atomics::AtomicUsize;
pub use loom::thread::JoinHandle;

/// A fault to plant, which shows that the models would find one like it.
#[derive(Clone, Copy, PartialEq)]
pub enum Bug {
    NoNotifyOne,
    NoNotifyAll,
    AlertWithoutFence,
}

// All of a model's threads run on the thread of its test.
thread_local! {
    pub static BUG: Cell<Option<Bug>> = const { Cell::new(None) };
}

pub fn spawn<T: Send + 'static>(
    _name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> crate::error::Result<JoinHandle<T>> {
    Ok(thread::Builder::new().stack_size(1 << 14).spawn(body).unwrap())
}

pub fn this_thread() -> u64 {
    loom::thread_local!(static PLACE: u8 = 0);
    PLACE.with(|place| std::ptr::from_ref(place).addr() as u64)
}

/// Parked threads. Loom switches threads only at its own operations, so these steps are atomic.
#[derive(Default)]
struct Sleepers(std::sync::Mutex<Vec<Thread>>);

impl Sleepers {
    fn join(&self) {
        self.0.lock().unwrap().push(thread::current());
    }

    fn leave(&self) {
        self.0.lock().unwrap().retain(|sleeper| sleeper.id() != thread::current().id());
    }

    fn sleep(&self) {
        let own = thread::current().id();
        while self.0.lock().unwrap().iter().any(|sleeper| sleeper.id() == own) {
            thread::park();
        }
    }

    fn wake(&self, most: usize) {
        let mut sleepers = self.0.lock().unwrap();
        let count = most.min(sleepers.len());
        sleepers.drain(..count).for_each(|sleeper| sleeper.unpark());
    }
}

/// Loom's own mutex would block a thread that only tries to lock it.
#[derive(Default)]
pub struct Mutex<T> {
    held: AtomicBool,
    sleepers: Sleepers,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that set `held` touches the value.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub struct MutexGuard<'a, T>(&'a Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self { held: AtomicBool::new(false), sleepers: Sleepers::default(), value: value.into() }
    }

    fn acquire(&self) {
        while self.held.swap(true, Acquire) {
            self.sleepers.join();
            self.sleepers.sleep();
        }
    }

    fn release(&self) {
        self.held.swap(false, Release);
        self.sleepers.wake(usize::MAX);
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.acquire();
        MutexGuard(self)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        (!self.held.swap(true, Acquire)).then(|| MutexGuard(self))
    }

    pub fn is_locked(&self) -> bool {
        self.held.load(Relaxed)
    }
}

impl<T> MutexGuard<'_, T> {
    pub fn unlocked<R>(guard: &mut Self, action: impl FnOnce() -> R) -> R {
        guard.0.release();
        let result = action();
        guard.0.acquire();
        result
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    fn drop(&mut self) {
        // A model that has failed cannot be scheduled any more.
        if !std::thread::panicking() {
            self.0.release();
        }
    }
}

#[derive(Default)]
pub struct Condvar(Sleepers);

pub struct TimedOut;

impl TimedOut {
    pub fn timed_out(self) -> bool {
        true
    }
}

impl Condvar {
    pub fn notify_one(&self) {
        self.0.wake(usize::from(BUG.get() != Some(Bug::NoNotifyOne)));
    }

    pub fn notify_all(&self) {
        self.0.wake(if BUG.get() == Some(Bug::NoNotifyAll) { 0 } else { usize::MAX });
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<T>) {
        self.0.join();
        MutexGuard::unlocked(guard, || self.0.sleep());
    }

    pub fn wait_while<T>(&self, guard: &mut MutexGuard<T>, mut holds: impl FnMut(&mut T) -> bool) {
        while holds(guard) {
            self.wait(guard);
        }
    }

    /// The time runs out at once, though other threads may run first, and their notices are spent.
    pub fn wait_for<T>(&self, guard: &mut MutexGuard<T>, _: Duration) -> TimedOut {
        self.0.join();
        MutexGuard::unlocked(guard, || self.0.leave());
        TimedOut
    }

    pub fn wait_while_until<T>(
        &self,
        guard: &mut MutexGuard<T>,
        mut holds: impl FnMut(&mut T) -> bool,
        _: Instant,
    ) {
        if holds(guard) {
            self.wait_for(guard, Duration::ZERO);
        }
    }
}

pub mod futex {
    use super::Sleepers;
    use crate::atomics::AtomicU32;
    use loom::sync::{Condvar, Mutex};
    use std::collections::BTreeMap;
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::Duration;

    /// A wait that is shorter is a nap, which ends by itself.
    pub const FOR_EVER: Duration = Duration::from_secs(1 << 30);

    loom::lazy_static! {
        static ref QUEUE: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
    }

    /// Loom orders a static's first use before the others; do that before any thread starts.
    pub fn prepare() {
        drop(QUEUE.0.lock());
    }

    pub fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
        if limit < FOR_EVER {
            return loom::thread::yield_now();
        }
        let queue = QUEUE.0.lock().unwrap();
        if word.load(Relaxed) == expected {
            drop(QUEUE.1.wait(queue));
        }
    }

    pub fn wake(_: &AtomicU32) {
        let _queue = QUEUE.0.lock().unwrap();
        QUEUE.1.notify_all();
    }

    pub const SPINS: usize = 1;

    fn sleepers(word: &AtomicU32) -> Arc<Sleepers> {
        thread_local!(static ALL: std::cell::RefCell<BTreeMap<usize, Arc<Sleepers>>> = Default::default());
        ALL.with_borrow_mut(|all| all.entry(std::ptr::from_ref(word).addr()).or_default().clone())
    }

    /// Unlike [`wait`], it takes no lock, which would order what the locks under test must.
    pub fn wait_private(word: &AtomicU32, expected: u32, _: Option<Duration>) {
        // An update reads the latest value, as the kernel does.
        if word.fetch_add(0, Relaxed) == expected {
            sleepers(word).join();
            sleepers(word).sleep();
        }
    }

    pub fn wake_private(word: &AtomicU32, threads: u32) {
        sleepers(word).wake(threads as usize);
    }
}
