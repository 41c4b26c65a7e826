//! The word by which a rank says that it has left a communicator's shared memory for good.
//!
//! Peers read and write a rank's slot, so its owner can use it again only when all of them have
//! left, however late they are. Each says so in its own slot, by starting a new generation there.

use super::sync::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Counts the communicators that have had a slot. Only the slot's owner writes it.
#[derive(Default)]
#[repr(transparent)]
pub struct Generation(AtomicU32);

impl Generation {
    pub fn current(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// The owner will not touch any slot of this communicator again.
    pub fn end(&self) {
        // Released to `has_ended`. A later generation ends later still, so it covers this one.
        self.0.store(self.current().wrapping_add(1), Release);
    }

    pub fn has_ended(&self, generation: u32) -> bool {
        self.0.load(Acquire) != generation
    }
}
