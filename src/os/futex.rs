//! Sleeping on a word.

use rustix::thread::futex::{self, Flags, Timespec};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// So many looks at a word cost less than sleeping on it.
pub const SPINS: usize = 100;

/// Sleeps while `word` holds `expected`, for at most `limit`. It may return early for no reason.
pub fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let _ = futex::wait(word, Flags::empty(), expected, Timespec::try_from(limit).ok().as_ref());
}

pub fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), 1);
}

/// [`wait`], for a word that no other process shares.
pub fn wait_private(word: &AtomicU32, expected: u32, limit: Option<Duration>) {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    let _ = futex::wait(word, Flags::PRIVATE, expected, limit.as_ref());
}

pub fn wake_private(word: &AtomicU32, threads: u32) {
    let _ = futex::wake(word, Flags::PRIVATE, threads);
}
