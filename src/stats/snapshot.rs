//! Statistics by name, as they stood at one moment.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A series of values: how many, their sum and the greatest. Sums stop at `u64::MAX`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statistic {
    /// How many values there were.
    pub count: u64,
    /// Their sum.
    pub value: u64,
    /// The greatest of them.
    pub max: u64,
}

impl Statistic {
    pub(super) fn add(&mut self, value: u64, times: u64) {
        if times > 0 {
            self.merge(Self { count: times, value: value.saturating_mul(times), max: value });
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.value = self.value.saturating_add(other.value);
        self.max = self.max.max(other.max);
    }
}

/// A copy of a communicator's statistics.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Statistics(pub(super) BTreeMap<String, Statistic>);

impl Statistics {
    pub(super) fn merge_one(&mut self, name: String, statistic: Statistic) {
        self.0.entry(name).or_default().merge(statistic);
    }
}
