//! The copies into staging and out of it.
//!
//! A copy that goes through memory leaves most of a core idle. So a second stream runs beside it:
//! another copy of the same call, or the frame's other half.

use crate::reduce::{self, Ends, Store};

/// Below this, a second stream costs more to set up than it saves.
const SMALLEST_PAIRED: usize = 4096;
pub const SMALLEST_HALVED: usize = 16 << 10;

/// A copy that sends make along with their own, as far as those go.
pub struct SideCopy {
    pub ends: Ends,
    pub left: usize,
}

impl SideCopy {
    pub const NONE: Self = Self { ends: (std::ptr::null_mut(), std::ptr::null()), left: 0 };

    /// Copies `len` bytes into staging, and as much of this copy.
    ///
    /// # Safety
    /// As for [`reduce::copy_two`], with `len` bytes of the one and `left` of the other.
    #[inline(always)]
    pub unsafe fn fill(&mut self, (to, from): Ends, len: usize, store: Store) {
        let both = len.min(self.left);
        // SAFETY: the caller's promise.
        unsafe {
            if both < SMALLEST_PAIRED {
                return reduce::copy(to, from, len, store);
            }
            reduce::copy_two((to, from), self.ends, both, store);
            reduce::copy(to.add(both), from.add(both), len - both, store);
            (self.ends, self.left) =
                ((self.ends.0.add(both), self.ends.1.add(both)), self.left - both);
        }
    }
}

/// Copies a frame that its sender has written past the caches.
///
/// # Safety
/// As for [`reduce::copy`].
#[inline(never)]
pub unsafe fn read_in_halves((to, from): Ends, len: usize) {
    let half = len / 2;
    // SAFETY: the caller's promise.
    unsafe {
        reduce::copy_two((to, from), (to.add(half), from.add(half)), half, Store::Cached);
        reduce::copy(to.add(2 * half), from.add(2 * half), len % 2, Store::Cached);
    }
}
