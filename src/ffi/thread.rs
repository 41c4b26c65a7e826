//! What the C ABI keeps for each thread. A call finds all of it with one look-up.

use crate::Group;
use crate::os::fork::ForkCount;
use std::cell::Cell;
use std::mem::ManuallyDrop;

pub(super) type Calls = Box<Group<'static>>;

/// It has no destructor, so groups still work in `atexit` handlers and C++ static destructors.
pub(super) struct Thread {
    /// Whether the current call came in by NCCL's name.
    pub in_nccl_call: Cell<bool>,
    /// How many groups are open, and in which process the first was opened.
    pub depth: Cell<usize>,
    pub opener: Cell<Option<ForkCount>>,
    /// Whether the group's communicators so far are blocking.
    pub blocking: Cell<Option<bool>>,
    /// Whether the group holds more than `calls`.
    pub has_more: Cell<bool>,
    calls: Cell<ManuallyDrop<Option<Calls>>>,
    /// Whether a [`Destructor`] will free the memory that `calls` keeps between groups.
    has_destructor: Cell<bool>,
}

struct Destructor;

thread_local! {
    static THREAD: Thread = const {
        Thread {
            in_nccl_call: Cell::new(false),
            depth: Cell::new(0),
            opener: Cell::new(None),
            blocking: Cell::new(None),
            has_more: Cell::new(false),
            calls: Cell::new(ManuallyDrop::new(None)),
            has_destructor: Cell::new(false),
        }
    };
    static DESTRUCTOR: Destructor = const { Destructor };
}

#[cold]
fn new_calls() -> Calls {
    Calls::default()
}

impl Thread {
    #[inline(always)]
    pub fn current() -> &'static Self {
        // SAFETY: it lasts as long as its thread, which the reference cannot leave: it is not `Sync`.
        THREAD.with(|thread| unsafe { &*std::ptr::from_ref(thread) })
    }

    /// The open group's calls, or else an empty group. It is to be [put back](Self::put_back), so that
    /// the next group has its memory.
    #[inline(always)]
    pub fn take_calls(&self) -> Calls {
        ManuallyDrop::into_inner(self.calls.take()).unwrap_or_else(new_calls)
    }

    /// Adds to the open group's calls.
    #[inline(always)]
    pub fn with_calls<T>(&self, add: impl FnOnce(&mut Group<'static>) -> T) -> T {
        let mut calls = ManuallyDrop::new(self.take_calls());
        let result = add(&mut calls);
        self.calls.set(ManuallyDrop::new(Some(ManuallyDrop::into_inner(calls))));
        result
    }

    /// Keeps a group that has been emptied, unless an operator that it ran has left another.
    #[inline(always)]
    pub fn put_back(&self, emptied: Calls) {
        if self.has_destructor.get() || self.register_destructor() {
            let other = ManuallyDrop::into_inner(self.calls.take());
            self.calls.set(ManuallyDrop::new(if other.is_some() { other } else { Some(emptied) }));
        }
    }

    #[cold]
    fn register_destructor(&self) -> bool {
        self.has_destructor.set(DESTRUCTOR.try_with(|_| ()).is_ok());
        self.has_destructor.get()
    }
}

impl Drop for Destructor {
    fn drop(&mut self) {
        let thread = Thread::current();
        thread.has_destructor.set(false);
        if thread.depth.get() == 0 {
            drop(ManuallyDrop::into_inner(thread.calls.take()));
        }
    }
}
