//! Waiting for a device, which rings no doorbell.

use std::time::{Duration, Instant};

const YIELD_TIME: Duration = Duration::from_micros(500);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// One wait. It yields at first, then naps for a small share of the time that it has lasted.
#[derive(Default)]
pub struct Backoff {
    since: Option<Instant>,
}

impl Backoff {
    /// How long to sleep before the next look; `None` while a yield is enough.
    pub fn nap(&mut self) -> Option<Duration> {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        (waited > YIELD_TIME).then(|| LONGEST_NAP.min(waited / 64))
    }

    pub fn pause(&mut self) {
        self.nap().map_or_else(std::thread::yield_now, std::thread::sleep);
    }
}
