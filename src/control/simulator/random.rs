//! SplitMix64.

use std::ops::Range;
use std::time::Duration;

pub struct Random(pub u64);

pub fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.0)
    }

    pub fn pick(&mut self, range: Range<usize>) -> usize {
        range.start + (self.next() % range.len() as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.pick(0..count) == 0
    }

    pub fn millis(&mut self, range: Range<usize>) -> Duration {
        Duration::from_micros(self.pick(range.start * 1000..range.end * 1000) as u64)
    }
}
