//! Whether a communicator takes calls, and if not, why.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    Finalized,
    Revoked,
}

/// It is one word, so that no thread sees a revoke half done and takes it for a finalize.
#[derive(Default)]
pub(super) struct SharedPhase(AtomicU8);

impl SharedPhase {
    #[inline(always)]
    pub fn get(&self) -> Phase {
        match self.0.load(Relaxed) {
            0 => Phase::Open,
            1 => Phase::Finalized,
            _ => Phase::Revoked,
        }
    }

    /// Moves on to `phase`, unless a later one has been reached. True if it was open.
    pub fn close(&self, phase: Phase) -> bool {
        self.0.fetch_max(phase as u8, Relaxed) == Phase::Open as u8
    }
}
