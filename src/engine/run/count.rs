//! Enters a finished operation in the statistics.

use super::{PROGRAMS, Run};
use crate::algorithms::Algorithm;
use crate::engine::program::Shape;
use crate::engine::work::PAYLOAD;
use crate::plan::Varying;
use crate::stats::Counters;

impl Run {
    /// Counts the operation that has just finished, which was a whole call. Out of line, so that a
    /// profiler can show what counting costs.
    #[inline(never)]
    pub fn count_call(&self, counters: &Counters) {
        if self.programs[self.current % PROGRAMS].shape.varying.is_some()
            || !counters.repeat(&self.key)
        {
            self.record(counters, true);
        }
    }

    /// Counts a stage of a chain, and gives its size.
    pub fn count_stage(&self, counters: &Counters) -> u64 {
        self.record(counters, false)
    }

    #[cold]
    #[inline(never)]
    fn record(&self, counters: &Counters, whole: bool) -> u64 {
        let Shape { plan, layout, varying, widths, .. } = &self.programs[self.current].shape;
        let (varying, payload) = (varying.as_deref(), self.key[2] & PAYLOAD != 0);
        let count_of = |varying: &Varying| varying.largest_side() as u64;
        let bytes =
            varying.map_or(self.call.count(), count_of) * widths[0] as u64 * u64::from(payload);
        let routine = self.call.routine().expect("this rank made the fingerprint");
        counters.record((whole && varying.is_none()).then_some(self.key), routine, |entry| {
            entry.call = whole.then_some(bytes);
            if payload {
                entry.algorithm = Some((plan.algorithm.unwrap_or(Algorithm::Direct).name(), bytes));
                layout.messages(plan, varying, *widths, &mut entry.messages);
            }
        });
        bytes
    }
}
