//! Copies, at the best width for their size.

use super::{Level, Store};
use crate::tally;

/// Copies `bytes` bytes, at any alignment.
///
/// # Safety
/// `from` is readable and `to` writable for `bytes`, and they do not overlap.
#[inline(always)]
pub unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize, store: Store) {
    /// Covers `width..=2 * width` bytes with two moves of a constant size.
    #[inline(always)]
    unsafe fn both_ends(to: *mut u8, from: *const u8, bytes: usize, width: usize) {
        // SAFETY: `width <= bytes`, so both moves stay inside the buffers.
        unsafe {
            to.copy_from_nonoverlapping(from, width);
            to.add(bytes - width).copy_from_nonoverlapping(from.add(bytes - width), width);
        }
    }
    tally::moved(to, bytes);
    // SAFETY: the caller's promise; each arm's width is at most `bytes`.
    unsafe {
        match bytes {
            // The C library would use `rep movsb`, which reads another core's lines at half the speed.
            256.. => {
                Level::best().copy()(to, from, from, bytes, store);
                store.fence();
            }
            65.. => to.copy_from_nonoverlapping(from, bytes),
            33.. => both_ends(to, from, bytes, 32),
            16.. => both_ends(to, from, bytes, 16),
            8.. => both_ends(to, from, bytes, 8),
            4.. => both_ends(to, from, bytes, 4),
            2.. => both_ends(to, from, bytes, 2),
            1 => to.copy_from_nonoverlapping(from, 1),
            0 => {}
        }
    }
}
