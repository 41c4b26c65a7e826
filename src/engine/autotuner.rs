//! Finds out whether a shape of call is faster with zero-copy reads or staged.
//!
//! No rule can say. A zero-copy read saves a copy, but a line that the sender has just written comes
//! from its cache, and must be taken back from the reader's before the next write. Between cores that
//! share no cache, that costs more than two copies through memory. So each shape of call is timed
//! as the program makes it. The *usual* way reads mapped memory in place and stages the rest, and the
//! unusual way is tried now and then. The bits are the same either way.
//!
//! A host's first rank runs the autotuner, and the others follow it. Left to themselves they would
//! never stage, since the sender saves the copy and the reader loses the time.
//!
//! The unusual way gets a turn of up to four calls after 8 calls and 4 MiB, and then every few
//! hundred calls. A way is judged by the best of its last three times, because a late peer only
//! adds time, and must win by a tenth to displace the usual one. A receiver does the same for each
//! peer's messages of over 64 KiB, by their power of two.

use super::work::PlanKey;

/// Calls in a turn of the way that is behind. The first only settles the caches, and a later
/// one that takes twice as long as the other way ends the turn.
const TURN: u32 = 4;
/// Calls between such turns: of the unusual way, and of the usual way once that has lost.
const UNUSUAL_EVERY: u32 = 512;
const USUAL_EVERY: u32 = 128;
/// The first turn waits for this many calls and bytes, so that no page is new any more.
const FIRST_CALLS: usize = 8;
const FIRST_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Default)]
pub struct Autotuner {
    /// What is tried. All zero, nothing is.
    pub key: PlanKey,
    /// The last times of the usual way and of the other, newest first.
    times: [[u64; 3]; 2],
    unusual: bool,
    /// Calls made in the current way, and calls before the other has a turn.
    streak: u32,
    countdown: u32,
}

impl Autotuner {
    /// For calls that send `bytes`, which are more than none.
    pub fn new(key: PlanKey, bytes: usize) -> Self {
        let countdown = FIRST_CALLS.max(FIRST_BYTES / bytes) as u32;
        Self { key, times: [[u64::MAX; 3]; 2], unusual: false, streak: 0, countdown }
    }

    /// The way of the next call.
    pub fn is_unusual(&self) -> bool {
        self.unusual
    }

    /// A late peer only ever adds time, so a way is judged by its best.
    fn best(&self, unusual: bool) -> u64 {
        self.times[usize::from(unusual)].into_iter().fold(u64::MAX, u64::min)
    }

    /// Takes the time of a call, in any unit.
    pub fn record(&mut self, time: u64) {
        let times = &mut self.times[usize::from(self.unusual)];
        if self.streak > 0 {
            *times = [time, times[0], times[1]];
        }
        (self.streak, self.countdown) = (self.streak.saturating_add(1), self.countdown - 1);
        let is_hopeless = self.streak > 1 && time / 2 > self.best(!self.unusual);
        let unusual = match self.countdown {
            0 => !self.unusual,
            _ if self.streak < TURN && !is_hopeless => self.unusual,
            // Where waiting swamps the call, the two are close, and the usual way stays.
            _ => self.best(true) < self.best(false) - self.best(false) / 10,
        };
        if unusual != self.unusual {
            let every = if unusual { USUAL_EVERY } else { UNUSUAL_EVERY };
            (self.unusual, self.streak, self.countdown) = (unusual, 0, every);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 10,000 calls that go the unusual way, in percent, given the time of each.
    fn unusual_share(autotuner: &mut Autotuner, time: impl Fn(bool, u64) -> u64) -> usize {
        let call = |number: &u64| {
            let unusual = autotuner.is_unusual();
            autotuner.record(time(unusual, *number));
            unusual
        };
        (0..10_000).filter(call).count() / 100
    }

    #[test]
    fn the_faster_way_gets_nearly_every_call_and_a_change_is_followed() {
        let mut autotuner = Autotuner::new(PlanKey::default(), 1 << 20);
        for winner in [true, false, true, false] {
            let share =
                unusual_share(&mut autotuner, |way, _| if way == winner { 70 } else { 100 });
            assert!(if winner { share >= 90 } else { share <= 2 }, "{share}");
        }
    }

    #[test]
    fn a_way_that_turns_slow_is_left_at_once() {
        let mut autotuner = Autotuner::new(PlanKey::default(), 1 << 20);
        (0..20).for_each(|_| autotuner.record(if autotuner.is_unusual() { 70 } else { 100 }));
        assert!(autotuner.is_unusual());
        (0..3).for_each(|_| autotuner.record(200));
        assert!(!autotuner.is_unusual());
    }

    #[test]
    fn a_late_peer_does_not_decide() {
        let mut autotuner = Autotuner::new(PlanKey::default(), 1 << 20);
        let time = |unusual| if unusual { 300 } else { 100 };
        assert!(unusual_share(&mut autotuner, |way, call| time(way) + call % 2 * 50_000) <= 1);
        let always_late = |way, call| time(way) + 50_000 + call * 7919 % 3000;
        assert!(unusual_share(&mut autotuner, always_late) <= 1);
    }
}
