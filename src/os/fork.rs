//! Keeps a forked child apart from its parent's communicators, and the library's descriptors apart
//! from the program's.
//!
//! The child closes every descriptor of ours at once. Otherwise a child that outlives its parent
//! would hold the parent's sockets open, and peers would not see the death.
//!
//! A child has one thread, so a lock that another thread held stays held, and a `OnceLock` that
//! another was filling never fills. So every static that can block is a [`PerProcess`], or is used
//! only inside [`without_fork`].

mod memory;
mod per_process;
mod stdio;

pub use per_process::PerProcess;

use super::sync::{Mutex, MutexGuard};
use memory::Memory;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use rustix::io::Errno;
use std::cell::Cell;
use std::collections::HashSet;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
use stdio::Placeholders;

/// A longer call may be waiting for the very thread that forks.
const FOREIGN_CALL_LIMIT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_micros(100);

thread_local! {
    static IN_FOREIGN_CALL: Cell<bool> = const { Cell::new(false) };
}

static FORKS: AtomicU32 = AtomicU32::new(0);
/// The thread that is forking, or zero. It holds the lock of [`RESOURCES`].
static FORKER: AtomicU64 = AtomicU64::new(0);
static RESOURCES: Mutex<Resources> = Mutex::new(Resources {
    descriptors: HashSet::with_hasher(BuildHasherDefault::new()),
    placeholders: Placeholders::NONE,
    memory: Memory::NONE,
    foreign_calls: 0,
    waiting_forks: 0,
});

/// What a child must see to.
struct Resources {
    /// A child can empty this without calling the allocator.
    descriptors: HashSet<RawFd, BuildHasherDefault<DefaultHasher>>,
    placeholders: Placeholders,
    memory: Memory,
    /// The threads that are in [`above_stdio`], and those that wait for them in order to fork.
    foreign_calls: usize,
    waiting_forks: usize,
}

/// Threads that race here may each install the handlers, as none may wait for another. So the
/// handlers act once for each fork, however often they run.
fn install_handlers() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(Acquire) {
        // SAFETY: the handlers are plain functions that are safe to run around a fork.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        INSTALLED.store(true, Release);
    }
}

fn with_resources<T>(action: impl FnOnce(&mut Resources) -> T) -> T {
    install_handlers();
    action(&mut RESOURCES.lock())
}

/// A number that is not zero, and that no other living thread has. It is the same in a forked child.
#[inline]
pub fn this_thread() -> u64 {
    // SAFETY: the call has no requirements.
    unsafe { libc::pthread_self() as u64 }
}

extern "C" fn before_fork() {
    if FORKER.load(Relaxed) != this_thread() {
        let mut resources = RESOURCES.lock();
        let deadline = Instant::now() + FOREIGN_CALL_LIMIT;
        resources.waiting_forks += 1;
        while resources.foreign_calls > usize::from(IN_FOREIGN_CALL.get())
            && Instant::now() < deadline
        {
            MutexGuard::unlocked(&mut resources, || std::thread::sleep(PAUSE));
        }
        resources.waiting_forks -= 1;
        resources.memory.before_fork();
        FORKER.store(this_thread(), Relaxed);
        std::mem::forget(resources);
    }
}

fn after_fork(action: impl FnOnce(&mut Resources)) {
    if FORKER.compare_exchange(this_thread(), 0, Relaxed, Relaxed).is_ok() {
        // SAFETY: `before_fork` took the lock on this thread, and forgot its guard.
        action(&mut *unsafe { RESOURCES.make_guard_unchecked() });
    }
}

extern "C" fn in_parent() {
    after_fork(|resources| resources.memory.in_parent());
}

extern "C" fn in_child() {
    after_fork(|Resources { descriptors, placeholders, memory, foreign_calls, waiting_forks }| {
        FORKS.fetch_add(1, Relaxed);
        (*foreign_calls, *waiting_forks) = (IN_FOREIGN_CALL.get().into(), 0);
        memory.in_child();
        placeholders.clear();
        for fd in descriptors.drain() {
            // SAFETY: its owner sees the new count of forks, and neither uses nor closes it.
            unsafe { libc::close(fd) };
        }
    });
}

/// Runs `action` while no thread forks. A child then never inherits a lock that it takes. It must
/// not block, log or open a descriptor.
pub fn without_fork<T>(action: impl FnOnce() -> T) -> T {
    with_resources(|_| action())
}

/// Runs `action` on the list of the memory that a child keeps.
pub(super) fn with_memory<T>(action: impl FnOnce(&mut Memory) -> T) -> T {
    with_resources(|resources| action(&mut resources.memory))
}

/// Runs its action when it is dropped, also by a panic.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn with_placeholders<T>(action: impl FnOnce() -> T) -> T {
    with_resources(|resources| resources.placeholders.acquire());
    let _release = Finally(|| with_resources(|resources| resources.placeholders.release()));
    action()
}

/// Runs a call into another library, which may block. No descriptor that it opens is 0, 1 or 2.
///
/// A fork waits for it, up to [`FOREIGN_CALL_LIMIT`]: a child that is forked in the middle of
/// `dlopen` or `getaddrinfo` can crash or hang in its own.
pub fn above_stdio<T>(action: impl FnOnce() -> T) -> T {
    if IN_FOREIGN_CALL.replace(true) {
        return action();
    }
    let enter = |resources: &mut Resources| {
        resources.foreign_calls += usize::from(resources.waiting_forks == 0);
        resources.waiting_forks == 0
    };
    while !with_resources(enter) {
        std::thread::sleep(PAUSE);
    }
    let _leave = Finally(|| {
        with_resources(|resources| resources.foreign_calls -= 1);
        IN_FOREIGN_CALL.set(false);
    });
    with_placeholders(action)
}

/// Identifies the process that made something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForkCount(u32);

impl ForkCount {
    pub fn now() -> Self {
        install_handlers();
        Self(FORKS.load(Relaxed))
    }

    /// Whether this is a forked child of the process that made it.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// A descriptor that a forked child does not keep, and that is not 0, 1 or 2.
#[derive(Debug)]
pub struct Private<T: AsFd> {
    inner: ManuallyDrop<T>,
    fork_count: ForkCount,
}

impl<T: AsFd + From<OwnedFd>> Private<T> {
    /// No fork can happen while `open` runs, so it must not block.
    pub fn open<E: From<Errno>>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        with_resources(|resources| {
            resources.placeholders.acquire();
            let inner = open().and_then(|inner| Ok(stdio::move_above(inner)?));
            resources.placeholders.release();
            let inner = inner?;
            resources.descriptors.insert(inner.as_fd().as_raw_fd());
            Ok(Self { inner: ManuallyDrop::new(inner), fork_count: ForkCount::now() })
        })
    }
}

/// Opens a file. That may block, so a child that is forked meanwhile may keep it until it execs.
pub(super) fn open_file(
    open: impl FnOnce() -> std::io::Result<std::fs::File>,
) -> std::io::Result<std::fs::File> {
    with_placeholders(|| Ok(stdio::move_above(open()?)?))
}

impl<T: AsFd> Private<T> {
    /// Whether this is a forked child, which has closed it.
    pub fn is_inherited(&self) -> bool {
        self.fork_count.is_inherited()
    }
}

impl<T: AsFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        if !self.fork_count.is_inherited() {
            with_resources(|resources| {
                resources.descriptors.remove(&self.inner.as_fd().as_raw_fd());
                // SAFETY: this is the one drop of `inner`.
                unsafe { ManuallyDrop::drop(&mut self.inner) };
            });
        }
    }
}
