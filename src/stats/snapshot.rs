//! Statistics by name, as they stood at one moment.

use super::names::Name;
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
    /// Adds `unit` times each of `factors`.
    pub(super) fn add(&mut self, unit: u64, factors: Self) {
        let [value, max] = [factors.value, factors.max].map(|factor| factor.saturating_mul(unit));
        self.merge(Self { count: factors.count, value, max });
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.value = self.value.saturating_add(other.value);
        self.max = self.max.max(other.max);
    }
}

/// The built-in statistics, over all operations and peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Finished calls, and their sizes in bytes.
    pub calls: Statistic,
    /// Messages sent, and their payload bytes.
    pub sent: Statistic,
    /// Messages received, and their payload bytes.
    pub received: Statistic,
    /// The part of `sent` that went through shared memory.
    pub shm_sent: Statistic,
    /// The part of `received` that came through shared memory.
    pub shm_received: Statistic,
    /// The part of `sent` that went over TCP.
    pub tcp_sent: Statistic,
    /// The part of `received` that came over TCP.
    pub tcp_received: Statistic,
    /// The part of `sent` that went from device to device.
    pub device_sent: Statistic,
    /// The part of `received` that came from device to device.
    pub device_received: Statistic,
    /// Waits for peers, and their nanoseconds.
    pub wait: Statistic,
}

/// A copy of a communicator's statistics. It displays as a report with units.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Statistics(pub(super) BTreeMap<String, Statistic>);

impl Statistics {
    /// The statistic called `name`, such as `allreduce-payload-send`.
    pub fn get(&self, name: &str) -> Option<Statistic> {
        self.0.get(name).copied()
    }

    /// Every statistic, in the order of the names' bytes.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Statistic)> {
        self.0.iter().map(|(name, statistic)| (name.as_str(), *statistic))
    }

    /// Adds the counts and values of `other`, and keeps the larger max. The names may differ.
    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|(name, statistic)| self.merge_one(name.into(), statistic));
    }

    /// The sums over all operations and peers.
    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for (name, statistic) in self.built_in() {
            let total = match name {
                Name::Calls(_) => &mut totals.calls,
                Name::Payload(_, false) => &mut totals.sent,
                Name::Payload(_, true) => &mut totals.received,
                Name::Transport("shm", false) => &mut totals.shm_sent,
                Name::Transport("shm", true) => &mut totals.shm_received,
                Name::Transport("tcp", false) => &mut totals.tcp_sent,
                Name::Transport("tcp", true) => &mut totals.tcp_received,
                Name::Transport(..) => continue,
                Name::Device(false) => &mut totals.device_sent,
                Name::Device(true) => &mut totals.device_received,
                Name::Wait => &mut totals.wait,
                Name::Algorithm(..) | Name::Peer(..) | Name::PeerWait(_) => continue,
            };
            total.merge(statistic);
        }
        totals
    }

    /// `{"version": 1, "statistics": {NAME: {"count", "value", "max"}}}`, with exact integers.
    pub fn to_json(&self) -> String {
        self.to_file(None, &[])
    }

    /// What one rank gives to a merge: all but the idle peers, whose names every rank has.
    pub(crate) fn to_share(&self) -> Vec<(&str, Statistic)> {
        let of_peer = |name| matches!(Name::parse(name), Some(Name::Peer(..) | Name::PeerWait(_)));
        self.iter().filter(|(name, statistic)| statistic.count > 0 || !of_peer(name)).collect()
    }

    pub(crate) fn merge_one(&mut self, name: String, statistic: Statistic) {
        self.0.entry(name).or_default().merge(statistic);
    }

    pub(super) fn built_in(&self) -> impl Iterator<Item = (Name<'_>, Statistic)> {
        self.iter().filter_map(|(name, statistic)| Some((Name::parse(name)?, statistic)))
    }

    /// Zero if there is none.
    pub(super) fn of(&self, name: Name) -> Statistic {
        self.get(&name.to_string()).unwrap_or_default()
    }
}
