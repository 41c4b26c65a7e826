//! Globals that are safe from a fork.

use crate::os::atomic::AtomicPtr;
use crate::os::fork::ForkCount;
use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A global that a forked child makes anew, leaving the parent's untouched.
pub struct PerProcess<T>(AtomicPtr<Generation<T>>, std::marker::PhantomData<Cell<T>>);

struct Generation<T> {
    fork_count: ForkCount,
    value: T,
    /// Keeps a leak checker from reporting what the child inherited.
    _parent: *mut Self,
}

// SAFETY: it hands out only shared references to a value that any thread may have made.
unsafe impl<T: Send + Sync> Sync for PerProcess<T> {}

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), std::marker::PhantomData)
    }

    /// The value, if this process has made it.
    pub fn existing(&self) -> Option<&T> {
        // SAFETY: a published value is never freed.
        let current = unsafe { self.0.load(Acquire).as_ref() }?;
        (!current.fork_count.is_inherited()).then_some(&current.value)
    }

    pub fn get(&self) -> &T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: a published value is never freed.
            match unsafe { current.as_ref() } {
                Some(Generation { fork_count, value, .. }) if !fork_count.is_inherited() => {
                    return value;
                }
                _ => {}
            }
            let fresh =
                Generation { fork_count: ForkCount::now(), value: T::default(), _parent: current };
            let fresh = Box::into_raw(Box::new(fresh));
            if self.0.compare_exchange(current, fresh, Release, Relaxed).is_err() {
                // SAFETY: `fresh` was not published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
