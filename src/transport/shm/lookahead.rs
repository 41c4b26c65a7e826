//! Fetches the cache lines of small frames before they are needed. A wrong guess costs only time.
//!
//! A line takes as long to come from another core as all the rest of a small call, and a reader that
//! follows a cell to its bytes waits for two in a row. But a frame mostly lies just after the one
//! before, so the reader fetches its bytes while it polls its cell.
//!
//! While frames go one way, the writer takes the lines of the frame after the next. The reader does
//! not look that far: it would take them back before they are written.

use super::staging::stride;
use crate::os::prefetch;

/// With more lines, a reader that polls takes them from the writer again and again.
const LARGEST_POLLED: usize = 640;
/// The processor fetches ahead by itself within a longer frame.
const MOST_CLAIMED: usize = 1024;

/// A reader's guess at the next frame.
#[derive(Clone, Copy)]
pub struct Guess {
    start: *const u8,
    /// Zero if it is not expected to be staged.
    pub len: usize,
}

impl Guess {
    pub const NONE: Self = Self { start: std::ptr::null(), len: 0 };

    /// A frame like this one, from a sender with that `share` of staging.
    #[inline(always)]
    pub fn after(frame: *const u8, len: usize, share: usize) -> Self {
        Self { start: frame.wrapping_add(stride(len, share)), len }
    }

    /// Comes before a look at the frame's cell.
    #[inline(always)]
    pub fn poll(self) {
        if self.len <= LARGEST_POLLED {
            prefetch::lines(self.start, self.len, prefetch::for_reading);
        }
    }
}

/// For a writer that has just staged this frame.
#[inline(always)]
pub fn claim_ahead(frame: *const u8, len: usize, share: usize) {
    let start = frame.wrapping_add(2 * stride(len, share));
    prefetch::lines(start, len.min(MOST_CLAIMED), prefetch::for_writing);
}
