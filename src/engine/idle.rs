//! How long a driver spins and yields before it sleeps.

use super::stopwatch::Stopwatch;
use std::time::{Duration, Instant};

/// Polls before the first yield, if every rank has a core. Otherwise spinning keeps the very rank
/// that is waited for off its core, and the first wait yields.
const SPINS: u32 = 64;
/// A wait yields at least this often and this long before it sleeps. A wake-up costs tens of
/// microseconds, and on a crowded host one yield can outlast the time.
const YIELDS: u32 = 16;
const YIELD_TIME: Duration = Duration::from_micros(500);

/// How long a driver has seen nothing move.
#[derive(Default)]
pub struct Idle {
    pub polls: u32,
    since: Option<Instant>,
    pub stopwatch: Stopwatch,
}

impl Idle {
    /// Waits a little. Once it is time to sleep instead, says since when nothing has moved.
    #[inline]
    pub fn pause(&mut self, spins: u32) -> Option<Instant> {
        self.polls = self.polls.saturating_add(1);
        if self.polls <= spins {
            return None;
        }
        if self.polls == spins + 1 {
            self.stopwatch.start();
        }
        if self.polls > spins + YIELDS {
            let since = *self.since.get_or_insert_with(Instant::now);
            if since.elapsed() >= YIELD_TIME {
                return Some(since);
            }
        }
        std::thread::yield_now();
        None
    }
}

/// How long to spin. A slow poll is a system call already.
pub fn spins(crowded: bool, polls_slowly: bool) -> u32 {
    match (crowded, polls_slowly) {
        (true, _) => 0,
        (false, true) => SPINS / 4,
        (false, false) => SPINS,
    }
}
