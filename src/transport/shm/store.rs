//! Finds out which kind of store a link should fill its staging with.
//!
//! Cached stores win when the two cores share a last-level cache. When they do not, each line must
//! first be taken from the reader's cache, and stores that bypass the caches are several times
//! faster. A hypervisor can change which is true at any moment, and tells nobody. So the writer
//! keeps timing how long it takes to fetch a line that the reader has just written.
//!
//! Intel's processors always get cached stores. On a Xeon whose cores look far apart, bypassing the
//! caches took twice as long while the reader still had the line, and never won. On Zen 5, nearly
//! every frame goes by a string move instead, whatever is chosen here.
//!
//! Timing the two kinds of store themselves does not work: what a store costs depends on how the
//! line was written a lap earlier, so a short trial of the other kind misleads.

use crate::os;
use crate::os::processor::{Processor, processor};
use crate::reduce::Store;

/// Smaller frames always use cached stores, and take no timing.
pub const SMALLEST_STREAMED: usize = 896;
/// A sample costs both ends a cache miss. One is taken for this many bytes, a frame counting as
/// some more than it has. A new link takes its first ones sooner.
const SAMPLE_EVERY: usize = 128 << 10;
const FRAME_WEIGHT: usize = 2048;
/// A line that takes longer, about 80 ns, comes no faster than it would from memory.
const FAR_TICKS: u64 = 220;
/// The votes saturate here, so that a few agreeing samples change the choice and one does not.
const MOST_VOTES: i8 = 3;

/// Whether such a store gains by a line that has left the reader's cache. On Intel's processors and
/// Zen 5, a small circle of staging gains as much by staying in the caches.
#[inline]
pub fn wants_cold_lines(store: Store) -> bool {
    store == Store::Cached && processor() == Processor::Other
}

#[derive(Default)]
pub struct StoreChoice {
    unsampled: usize,
    interval: usize,
    /// The reader's word at the last sample.
    echo: u32,
    /// Positive if the reader is far.
    votes: i8,
}

impl StoreChoice {
    /// The store for a frame of `bytes`. `fetch` reads a word that the reader changes with each such
    /// frame.
    #[inline(always)]
    pub fn choose(&mut self, bytes: usize, fetch: impl Fn() -> u32) -> Store {
        if bytes < SMALLEST_STREAMED {
            return Store::Cached;
        }
        self.unsampled += bytes + FRAME_WEIGHT;
        if self.unsampled >= self.interval {
            self.interval = (self.interval + self.unsampled / 2).min(SAMPLE_EVERY);
            self.unsampled = 0;
            self.sample(fetch);
        }
        if self.votes > 0 { Store::Streaming } else { Store::Cached }
    }

    #[inline(never)]
    fn sample(&mut self, fetch: impl Fn() -> u32) {
        if processor() == Processor::Intel {
            return self.interval = usize::MAX;
        }
        let start = os::ordered_ticks();
        let echo = fetch();
        let middle = os::ordered_ticks();
        // The line is here now, so this times the timing.
        let again = fetch();
        let overhead = os::ordered_ticks().wrapping_sub(middle);
        if std::mem::replace(&mut self.echo, again) != echo && echo == again {
            self.vote(middle.wrapping_sub(start).saturating_sub(overhead));
        }
    }

    fn vote(&mut self, ticks: u64) {
        self.votes =
            (self.votes + if ticks > FAR_TICKS { 1 } else { -1 }).clamp(-MOST_VOTES, MOST_VOTES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_choice_follows_the_distance_and_ignores_a_stray_sample() {
        let mut choice = StoreChoice::default();
        let mut after = |samples: &[u64]| {
            samples.iter().for_each(|ticks| choice.vote(*ticks));
            (choice.choose(32 << 10, || 0), choice.choose(256, || 0))
        };
        assert_eq!(after(&[90, 90, 90, 50_000, 90]), (Store::Cached, Store::Cached));
        assert_eq!(after(&[330; 4]), (Store::Streaming, Store::Cached));
        assert_eq!(after(&[330, 330, 0]), (Store::Streaming, Store::Cached));
        assert_eq!(after(&[90; 3]), (Store::Cached, Store::Cached));
    }
}
