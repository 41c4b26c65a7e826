//! Finds out which kind of store a link should fill its staging with.
//!
//! Cached stores win when the two cores share a last-level cache. When they do not, each line must
//! first be taken from the reader's cache, and stores that bypass the caches win. A hypervisor can
//! change which is true at any moment, so the writer times both, and keeps checking.

use crate::os;
use crate::reduce::{self, Store};

/// Smaller frames are not timed, and always use cached stores.
const SMALLEST_TIMED: usize = 4096;
/// Of this many frames, the last `TRIAL` use the other kind of store.
const PERIOD: u32 = 256;
const TRIAL: u32 = 3;
/// The ticks that a KiB costs the reader more when it must come from memory, which the writer
/// cannot see: about 100 ns.
const READER_PENALTY: u64 = 256;

pub struct StoreChoice {
    best: Store,
    frames: u32,
    /// Recent ticks for a KiB: cached, then streaming.
    cost: [u64; 2],
}

impl Default for StoreChoice {
    fn default() -> Self {
        Self { best: Store::Cached, frames: 0, cost: [0; 2] }
    }
}

impl StoreChoice {
    /// # Safety
    /// As for [`reduce::copy`].
    #[inline]
    pub unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize) {
        if bytes < SMALLEST_TIMED {
            // SAFETY: the caller's promise.
            return unsafe { reduce::copy(to, from, bytes, Store::Cached) };
        }
        let store = self.next();
        let start = os::ticks();
        // SAFETY: the caller's promise.
        unsafe { reduce::copy(to, from, bytes, store) };
        self.record(store, os::ticks().wrapping_sub(start).saturating_mul(1024) / bytes as u64);
    }

    fn next(&mut self) -> Store {
        self.frames = (self.frames + 1) % PERIOD;
        match (self.frames >= PERIOD - TRIAL, self.best) {
            (false, best) => best,
            (true, Store::Cached) => Store::Streaming,
            (true, Store::Streaming) => Store::Cached,
        }
    }

    fn record(&mut self, store: Store, cost: u64) {
        let known = &mut self.cost[usize::from(store == Store::Streaming)];
        // An interrupt or a page fault only ever adds time, so believe a fall at once.
        let fresh = *known == 0 || self.frames == PERIOD - TRIAL;
        *known = if fresh { cost } else { cost.min(*known + *known / 8) };
        if self.frames < PERIOD - TRIAL || self.frames == PERIOD - 1 {
            let [cached, streaming] = self.cost;
            let far = streaming != 0 && cached > streaming + READER_PENALTY;
            self.best = if far { Store::Streaming } else { Store::Cached };
        }
    }
}
