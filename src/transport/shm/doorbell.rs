//! How a rank sleeps, and how others wake it.
//!
//! The sleeper arms its doorbell, fences, and looks for work once more. A waker publishes its work,
//! fences, and reads the doorbell. The two fences are ordered, so one of them sees the other.

use super::sync::{AtomicU32, fence, futex};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// A reason to wake: a frame has arrived.
pub const DATA: u32 = 1;
/// A reason to wake: a reader has made room.
pub const ROOM: u32 = 2;
/// A reason to wake: another thread of the sleeper's process has something to say.
pub const EVENTS: u32 = 4;

/// The reasons for which a rank wants waking; zero while it is awake.
#[derive(Default)]
#[repr(transparent)]
pub struct Doorbell(AtomicU32);

/// Comes between publishing work and [`Doorbell::ring`]. One serves any number of doorbells.
#[inline]
pub fn before_ringing() {
    fence(SeqCst);
}

impl Doorbell {
    /// After this, look for work once more; then [`sleep`](Self::sleep) if there is none.
    pub fn arm(&self, reasons: u32) {
        self.0.store(reasons, Relaxed);
        fence(SeqCst);
    }

    pub fn sleep(&self, reasons: u32, limit: Duration) {
        futex::wait(&self.0, reasons, limit);
    }

    /// Maps the doorbell's page as a write does, and changes nothing.
    pub fn touch(&self) {
        let _ = self.0.compare_exchange(0, 0, Relaxed, Relaxed);
    }

    pub fn disarm(&self) {
        self.0.store(0, Relaxed);
    }

    #[inline]
    pub fn ring(&self, reasons: u32) {
        if self.0.load(Relaxed) & reasons != 0 && self.0.swap(0, Relaxed) != 0 {
            futex::wake(&self.0);
        }
    }
}
