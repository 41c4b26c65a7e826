//! Sizes that one thread adds without a lock, and any thread reads.

use super::snapshot::Statistic;
use crate::os::atomic::{AtomicU64, fence, yield_now};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Counts pieces of work that differ only by a factor on all their sizes.
pub struct Series {
    pub(super) cells: Arc<Cells>,
    /// Its place among those of its counters.
    pub(super) index: usize,
}

/// A sequence lock. The count and the sum never go back, so a reader writes neither.
#[derive(Default)]
pub(super) struct Cells {
    /// Twice the count, and one more while a value is being added.
    sequence: AtomicU64,
    sum: AtomicU64,
    max: AtomicU64,
}

impl Series {
    /// Only the holder of the engine calls this.
    #[inline(always)]
    pub fn add(&self, factor: u64) {
        let Cells { sequence, sum, max } = &*self.cells;
        let before = sequence.load(Relaxed);
        sequence.store(before + 1, Relaxed);
        // Released to the fence in `read`: who sees the new sum also sees the odd number.
        fence(Release);
        sum.store(sum.load(Relaxed).wrapping_add(factor), Relaxed);
        if factor > max.load(Relaxed) {
            max.store(factor, Relaxed);
        }
        sequence.store(before + 2, Release);
    }
}

impl Cells {
    /// All that was ever added, with the greatest since [`forget_max`](Self::forget_max).
    pub fn read(&self) -> Statistic {
        loop {
            let sequence = self.sequence.load(Acquire);
            let (value, max) = (self.sum.load(Relaxed), self.max.load(Relaxed));
            fence(Acquire);
            if sequence.is_multiple_of(2) && self.sequence.load(Relaxed) == sequence {
                return Statistic { count: sequence / 2, value, max };
            }
            yield_now();
        }
    }

    pub fn forget_max(&self) {
        self.max.store(0, Relaxed);
    }
}
