//! Orders of ranks that keep traffic within hosts.

use crate::schedule::Place;

/// Every rank, host by host, starting with the root and the rest of its host.
pub fn by_host(place: Place) -> Vec<usize> {
    let (hosts, home) = (place.topology.hosts(), place.topology.host_of(place.root));
    let ranks = hosts[home..].iter().chain(&hosts[..home]).flatten().copied();
    std::iter::once(place.root).chain(ranks.filter(|&rank| rank != place.root)).collect()
}

/// One rank of each host, starting with the root.
pub fn leaders(place: Place) -> Vec<usize> {
    let mut leaders = by_host(place);
    leaders.dedup_by_key(|rank| place.topology.host_of(*rank));
    leaders
}

/// The ranks of this rank's host, with the one of [`leaders`] first.
pub fn neighbours(place: Place) -> Vec<usize> {
    let mut ranks = place.topology.hosts()[place.topology.host_of(place.rank)].clone();
    ranks.sort_by_key(|&rank| rank != place.root);
    ranks
}
