//! Enters a finished operation in the statistics.

use super::Run;
use crate::algorithms::Algorithm;
use crate::engine::program::Program;
use crate::plan::{Layout, Varying};
use crate::stats::{Counters, Entry};

impl Run {
    /// Counts the operation that has just finished, which was a whole call. The messages of an even
    /// one are in proportion to its blocks, so one series counts calls of every size.
    #[inline(always)]
    pub fn count_call(&mut self, counters: &Counters) {
        let program = &self.cache.programs[self.program];
        match &program.series {
            Some(series) if program.series_count == 0 && self.is_even() => {
                series.add(self.binding.block as u64)
            }
            _ => self.count_uneven(counters),
        }
    }

    #[inline(never)]
    fn count_uneven(&mut self, counters: &Counters) {
        let routine = self.call().routine().expect("this rank made the fingerprint");
        if self.binding.varying.is_some() || counters.is_tracing() {
            return counters.record(routine, |entry| entry.call = Some(self.describe(entry)));
        }
        let (count, scale) = match self.ticks {
            None => (0, self.binding.block as u64),
            Some(_) => (self.call().count() as usize, 1),
        };
        let program = &mut self.cache.programs[self.program];
        let mut series = program.series.take().unwrap_or_else(|| counters.series());
        if std::mem::replace(&mut program.series_count, count) != count {
            counters.describe(&mut series, routine, |entry| {
                entry.call = Some(self.describe(entry));
                entry.divide(scale.max(1));
            });
        }
        series.add(scale);
        self.cache.programs[self.program].series = Some(series);
    }

    /// Counts a stage of a chain, and gives its size.
    pub fn count_stage(&self, counters: &Counters) -> u64 {
        let routine = self.call().routine().expect("this rank made the fingerprint");
        counters.record(routine, |entry| _ = self.describe(entry));
        self.payload_bytes()
    }

    fn payload_bytes(&self) -> u64 {
        let Program { key, widths, .. } = &self.cache.programs[self.program];
        let varying = self.binding.varying.as_deref();
        let count = varying.map_or(self.call().count() as usize, Varying::largest_side);
        (count * widths[0]) as u64 * u64::from(key.has_payload())
    }

    /// Fills in the algorithm and the messages, and gives the size.
    fn describe(&self, entry: &mut Entry) -> u64 {
        let Program { key, plan, widths, .. } = &self.cache.programs[self.program];
        let bytes = self.payload_bytes();
        if key.has_payload() {
            let layout = match self.ticks {
                None => Layout::even(self.binding.block),
                Some(_) => self.binding.layout,
            };
            entry.algorithm = Some((plan.algorithm.unwrap_or(Algorithm::Direct).name(), bytes));
            layout.messages(plan, self.binding.varying.as_deref(), *widths, &mut entry.messages);
        }
        bytes
    }
}
