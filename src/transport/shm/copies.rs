//! The copies into staging and out of it.
//!
//! A copy that goes through memory leaves most of a core idle. So a second stream runs beside it:
//! another copy of the same call, or the frame's other half.
//!
//! A cached store into staging must first take its line from the reader. Stores do that a few at a
//! time, so the writer asks for the lines a little ahead.

use super::store::SMALLEST_STREAMED;
use crate::os::prefetch;
use crate::reduce::{self, Ends, Store};
use crate::tally;

/// Below this, a second stream costs more to set up than it saves.
const SMALLEST_PAIRED: usize = 4096;
/// A writer takes this many bytes of lines while it fills those before.
const CLAIMED: usize = 2048;
pub const SMALLEST_HALVED: usize = 16 << 10;

/// A copy that sends make along with their own, as far as those go.
pub struct SideCopy {
    pub ends: Ends,
    pub left: usize,
}

impl SideCopy {
    pub const NONE: Self = Self { ends: (std::ptr::null_mut(), std::ptr::null()), left: 0 };

    /// Copies `len` bytes into staging, and as much of this copy. Gives the kind of store that it has used,
    /// or `None` for a string move.
    ///
    /// # Safety
    /// As for [`reduce::copy_two`], with `len` bytes of the one and `left` of the other.
    #[inline(always)]
    pub unsafe fn fill(&mut self, (to, from): Ends, len: usize, store: Store) -> Option<Store> {
        let both = len.min(self.left);
        // SAFETY: the caller's promise.
        unsafe {
            if len >= SMALLEST_STREAMED && reduce::prefers_string_move((to, from)) {
                tally::moved(to, len);
                reduce::string_move((to, from), len);
                return None;
            }
            if both < SMALLEST_PAIRED {
                fill((to, from), len, store);
                return Some(store);
            }
            reduce::copy_two((to, from), self.ends, both, store);
            fill((to.add(both), from.add(both)), len - both, store);
            (self.ends, self.left) =
                ((self.ends.0.add(both), self.ends.1.add(both)), self.left - both);
        }
        Some(store)
    }
}

/// Copies into staging.
///
/// # Safety
/// As for [`reduce::copy`].
#[inline(always)]
unsafe fn fill((to, from): Ends, len: usize, store: Store) {
    #[inline(never)]
    unsafe fn claiming_ahead((to, from): Ends, len: usize) {
        prefetch::lines(to, CLAIMED, prefetch::for_writing);
        for at in (0..len).step_by(CLAIMED) {
            let end = len.min(at + CLAIMED);
            prefetch::lines(to.wrapping_add(end), CLAIMED.min(len - end), prefetch::for_writing);
            // SAFETY: the caller's promise, for a part of the frame.
            unsafe { reduce::copy(to.add(at), from.add(at), end - at, Store::Cached) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        if len >= 2 * CLAIMED && store == Store::Cached {
            claiming_ahead((to, from), len)
        } else {
            reduce::copy(to, from, len, store)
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
