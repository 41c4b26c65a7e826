//! Estimates how soon each connection would deliver a chunk, from how fast its backlog has drained.
//!
//! An interface's nominal speed says nothing of the path behind it, so only measurement keeps data off
//! a slow one. The arithmetic is in integers, because the caller may have floating-point traps on.

use std::time::{Duration, Instant};

/// A smaller chunk is not worth a choice. A smaller backlog may only await a delayed acknowledgement.
pub const LEAST_BYTES: usize = 8 << 10;
/// The busy time that the estimate remembers, in nanoseconds.
const MEMORY: u64 = 32_000_000;
/// Before any measurement: 20 Gbit/s, with the weight of 0.2 ms.
const GUESS: (u64, u64) = (500_000, 200_000);

pub struct Meter {
    /// The last sample: its time, the bytes acknowledged by then, and those that were not.
    at: Instant,
    acknowledged: u64,
    pub backlog: u64,
    /// The estimate: so many bytes in so many nanoseconds.
    rate: (u64, u64),
    /// When the connection last had a backlog.
    used: Instant,
}

impl Meter {
    pub fn new(now: Instant) -> Self {
        Self { at: now, acknowledged: 0, backlog: 0, rate: GUESS, used: now }
    }

    /// `written` counts all the bytes that were given to the connection.
    pub fn sample(&mut self, now: Instant, written: u64, backlog: u64) {
        let acknowledged = written.saturating_sub(backlog);
        let drained = acknowledged.saturating_sub(self.acknowledged);
        let time = now.duration_since(self.at).as_nanos() as u64;
        // A connection that ran dry in between could have done more.
        let was_busy = self.backlog >= drained + LEAST_BYTES as u64;
        if was_busy || time < self.time_for(drained) {
            self.rate = (self.rate.0 + drained, self.rate.1 + time);
            while self.rate.1 > MEMORY {
                self.rate = (self.rate.0 / 2 + 1, self.rate.1 / 2);
            }
        }
        if drained + backlog > 0 {
            self.used = now;
        }
        (self.at, self.acknowledged, self.backlog) = (now, acknowledged, backlog);
    }

    fn time_for(&self, bytes: u64) -> u64 {
        (u128::from(bytes) * u128::from(self.rate.1) / u128::from(self.rate.0)) as u64
    }

    /// Whether the path, and not a core, seems to hold the connection back: it moves under 10.5 Gbit/s,
    /// or has 2 ms of backlog. Only then can another connection on the same route help.
    pub fn is_held_back(&self) -> bool {
        self.time_for(1 << 20) > 800_000 || self.time_for(self.backlog) > 2_000_000
    }

    /// The nanoseconds until `len` more bytes would have arrived. A connection that has been passed
    /// over for long gets a fresh start, so rarely that trying it costs about a hundredth of the time.
    pub fn delay(&mut self, now: Instant, len: usize) -> u64 {
        let trial = Duration::from_nanos(self.time_for(256 << 10));
        if now.duration_since(self.used)
            > (100 * trial).clamp(Duration::from_secs(1), Duration::from_secs(60))
        {
            (self.rate, self.used) = (GUESS, now);
        }
        self.time_for(self.backlog + len as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The microseconds for 64 MiB over links of these speeds, in bytes a microsecond, if no more than
    /// `window` bytes may be beyond the oldest that has not arrived.
    fn transfer(speeds: &[u64], window: u64) -> u64 {
        const CHUNK: u64 = 16 << 10;
        let start = Instant::now();
        let mut links: Vec<_> = speeds.iter().map(|_| (Meter::new(start), 0, 0u64)).collect();
        let (mut flying, mut left) = (std::collections::VecDeque::new(), (64 << 20) / CHUNK);
        for micros in (0..).step_by(20) {
            let now = start + Duration::from_micros(micros);
            for ((meter, written, backlog), speed) in links.iter_mut().zip(speeds) {
                *backlog = backlog.saturating_sub(20 * speed);
                meter.sample(now, *written, *backlog);
            }
            let has_arrived = |&(link, end): &(usize, u64)| links[link].1 - links[link].2 >= end;
            while flying.front().is_some_and(has_arrived) {
                flying.pop_front();
            }
            while left > 0 && (flying.len() as u64) < window / CHUNK {
                let best =
                    (0..links.len()).min_by_key(|&link| links[link].0.delay(now, CHUNK as usize));
                let (meter, written, backlog) = &mut links[best.unwrap()];
                // A socket's buffer starts small, and grows with what has been acknowledged.
                if *backlog > (64 << 10) + (*written - *backlog) {
                    break;
                }
                (*written, *backlog, left) = (*written + CHUNK, *backlog + CHUNK, left - 1);
                meter.sample(now, *written, *backlog);
                flying.push_back((best.unwrap(), *written));
            }
            if flying.is_empty() {
                return micros;
            }
        }
        unreachable!()
    }

    #[test]
    fn equal_links_add_up_and_a_slow_one_does_no_harm() {
        for window in [128 << 10, 4 << 20] {
            let one = transfer(&[125], window);
            assert!(transfer(&[125, 125], window) * 19 < one * 10);
            assert!(transfer(&[125, 60], window) * 13 < one * 10);
            assert!(transfer(&[12, 125], window) < one * 11 / 10);
        }
    }
}
