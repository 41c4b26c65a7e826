//! Which ranks share a host.

use std::collections::HashMap;
use std::hash::Hash;

/// Ranks grouped by host. Hosts are numbered in the order of their lowest ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    host_of: Vec<usize>,
    hosts: Vec<Vec<usize>>,
}

impl Topology {
    /// From one label for each rank; ranks with equal labels share a host.
    pub fn new<L: Eq + Hash>(labels: impl IntoIterator<Item = L>) -> Self {
        let mut numbers = HashMap::new();
        let mut topology = Self { host_of: Vec::new(), hosts: Vec::new() };
        for (rank, label) in labels.into_iter().enumerate() {
            let host = *numbers.entry(label).or_insert(topology.hosts.len());
            if host == topology.hosts.len() {
                topology.hosts.push(Vec::new());
            }
            topology.hosts[host].push(rank);
            topology.host_of.push(host);
        }
        topology
    }

    pub fn single_host(size: usize) -> Self {
        Self::new((0..size).map(|_| 0))
    }

    pub fn size(&self) -> usize {
        self.host_of.len()
    }

    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// Each host's ranks, ascending.
    pub fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }
}
