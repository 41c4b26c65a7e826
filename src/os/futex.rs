//! Sleeping on a word that other processes may share.

use rustix::thread::futex::{self, Flags, Timespec};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// Sleeps while `word` holds `expected`, for at most `limit`. It may return early for no reason.
pub fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let _ = futex::wait(word, Flags::empty(), expected, Timespec::try_from(limit).ok().as_ref());
}

pub fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), 1);
}
