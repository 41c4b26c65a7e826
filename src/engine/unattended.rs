//! The communicator on which this thread last left a request without waking its progress thread.
//!
//! A peer may need that request before it can answer on another communicator. So the progress thread
//! is woken as soon as this thread waits, or leaves a request, anywhere else.

use super::idle;
use super::shared::SharedState;
use crate::os::fork::ForkCount;
use std::cell::Cell;
use std::sync::{Arc, Weak};

thread_local! {
    static LEFT: Cell<Option<(Weak<SharedState>, ForkCount)>> = const { Cell::new(None) };
}

/// This thread turns to `shared`, and `leaves` a request there or not.
pub fn turn_to(shared: &Arc<SharedState>, leaves: bool) {
    let _ = LEFT.try_with(|slot| {
        let mut left = slot.take().filter(|(_, fork_count)| !fork_count.is_inherited());
        let other = left.take_if(|(left, _)| left.as_ptr() != Arc::as_ptr(shared));
        if let Some(other) = other.and_then(|(other, _)| other.upgrade()) {
            other.delegate();
            idle::yield_soon();
        }
        slot.set(left.or_else(|| leaves.then(|| (Arc::downgrade(shared), ForkCount::now()))));
    });
}
