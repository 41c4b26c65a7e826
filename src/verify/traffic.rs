//! What the schedules send, and between whom.

use super::{Ranks, hosts, interleaved};
use crate::algorithms::Algorithm::{self, *};
use crate::schedule::{Span, Topology};
use crate::types::Collective::{self, *};

/// A message size that every block count here divides.
const M: usize = 8 * 15 * 1000;

/// Every message of a job, as `(from, to, span)`.
fn messages(job: &Ranks) -> impl Iterator<Item = (usize, usize, Span)> {
    job.schedules.iter().enumerate().flat_map(|(from, schedule)| {
        let steps = schedule.rounds.iter().flatten();
        steps.flat_map(move |step| {
            step.destinations().iter().map(move |&to| (from, to, step.span()))
        })
    })
}

/// The bytes that cross hosts when the larger buffer has `M`, and partials are `widening` as wide.
fn crossing(job: &Ranks, topology: &Topology, widening: usize) -> usize {
    let block = M / job.schedules[0].blocks;
    messages(job)
        .filter(|&(from, to, _)| topology.host_of(from) != topology.host_of(to))
        .map(|(.., span)| span.len * block * if span.is_partial() { widening } else { 1 })
        .sum()
}

fn bytes(collective: Collective, algorithm: Algorithm, topology: &Topology, root: usize) -> usize {
    crossing(&Ranks::new(collective, algorithm, topology, root), topology, 1)
}

#[test]
fn a_broadcast_crosses_to_each_host_once() {
    for topology in [hosts(&[4, 4]), hosts(&[7, 8]), interleaved(8, 2), interleaved(15, 4)] {
        let once = (topology.hosts().len() - 1) * M;
        for root in 0..topology.size() {
            for algorithm in [Hierarchical, HierarchicalRing, Ring] {
                assert_eq!(bytes(Broadcast, algorithm, &topology, root), once);
            }
        }
        assert_eq!(bytes(AllGather, Hierarchical, &topology, 0), once);
    }
    assert_eq!(bytes(Broadcast, Flat, &hosts(&[7, 8]), 0), 8 * M);
}

#[test]
fn four_and_four_send_one_partial_a_host() {
    let topology = hosts(&[4, 4]);
    (0..8).for_each(|root| assert_eq!(bytes(Reduce, Hierarchical, &topology, root), M));
    assert_eq!(bytes(ReduceScatter, Hierarchical, &topology, 0), M);
    assert_eq!(bytes(AllReduce, Hierarchical, &topology, 0), 2 * M);
    assert_eq!(bytes(AllReduce, HierarchicalTwoShot, &topology, 0), 2 * M);
    assert_eq!(bytes(AllReduce, TwoShot, &topology, 0), 8 * M);
    // bf16: partials cross as f32, and the result at its own width.
    let job = Ranks::new(AllReduce, HierarchicalTwoShot, &topology, 0);
    assert_eq!(crossing(&job, &topology, 2), 3 * M);
}

/// The first host holds the subtrees 0..4, 4..6 and 6; the second holds 7 and 8..15.
#[test]
fn seven_and_eight_send_one_partial_a_subtree() {
    let topology = hosts(&[7, 8]);
    for root in 0..15 {
        let most = if root < 7 { 2 * M } else { 3 * M };
        assert_eq!(bytes(Reduce, Hierarchical, &topology, root), most);
        assert_eq!(bytes(Reduce, Binomial, &topology, root), most);
    }
    let to_owners = (7 * 2 + 8 * 3) * M / 15;
    assert_eq!(bytes(ReduceScatter, Hierarchical, &topology, 0), to_owners);
    assert_eq!(bytes(AllReduce, HierarchicalTwoShot, &topology, 0), to_owners + M);
    assert_eq!(bytes(AllReduce, Hierarchical, &topology, 0), 2 * M + M);
}

/// Every rank is a subtree by itself, so only a ring can do better.
#[test]
fn interleaved_ranks_send_each_contribution_once() {
    let topology = interleaved(8, 2);
    (0..8).for_each(|root| assert_eq!(bytes(Reduce, Hierarchical, &topology, root), 4 * M));
    assert_eq!(bytes(ReduceScatter, Hierarchical, &topology, 0), 4 * M);
    assert_eq!(bytes(AllReduce, HierarchicalTwoShot, &topology, 0), 4 * M + M);
    assert_eq!(bytes(AllReduce, Ring, &topology, 0), 2 * (2 * 7 * M / 8));
    assert_eq!(bytes(Reduce, Ring, &topology, 3), M);
}

#[test]
fn logarithmic_algorithms_have_few_rounds_and_peers_at_any_count() {
    for size in [2usize, 3, 31, 32, 33, 100, 257] {
        let (topology, log) = (Topology::new(0..size), size.next_power_of_two().ilog2() as usize);
        for (collective, algorithm) in [
            (AllReduce, RecursiveDoubling),
            (AllGather, Bruck),
            (Broadcast, Binomial),
            (Reduce, Binomial),
            (Gather, Binomial),
            (Scatter, Binomial),
            (Barrier, Dissemination),
        ] {
            let job = Ranks::new(collective, algorithm, &topology, 0);
            assert_eq!(job.rounds(), log);
            assert!(most_peers(&job) <= 2 * log, "{collective}:{algorithm} on {size}");
        }
    }
}

fn most_peers(job: &Ranks) -> usize {
    let mut peers = vec![std::collections::BTreeSet::new(); job.size()];
    for (from, to, _) in messages(job) {
        peers[from].insert(to);
        peers[to].insert(from);
    }
    peers.iter().map(|peers| peers.len()).max().unwrap_or(0)
}
