//! Puts every algorithm through the checker.

use super::{Ranks, hosts, interleaved};
use crate::algorithms::{self, Algorithm};
use crate::schedule::{Step, Topology};
use crate::types::Collective;

/// Runs of ranks on a few hosts, of lengths that depend on `size` alone.
fn ragged(size: usize) -> Topology {
    let (mut state, mut host) = (size as u64, 0);
    Topology::new((0..size).map(|_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        if state >> 62 == 0 {
            host = (state >> 32) % 5;
        }
        host
    }))
}

fn layouts(size: usize) -> [Topology; 6] {
    [
        Topology::single_host(size),
        Topology::new((0..size).map(|rank| rank / 4)),
        ragged(size),
        hosts(&[size / 2, size.div_ceil(2)]),
        interleaved(size, 2 + size % 2),
        Topology::new(0..size),
    ]
}

/// Checks the algorithms of `collective` on each layout and root, in `pipelines` of
/// `(segments, depth)` too.
fn check(collective: Collective, cases: &[(&Topology, usize)], pipelines: &[(usize, usize)]) {
    for algorithm in Algorithm::of(collective) {
        let mut previous = None;
        for &(topology, root) in cases {
            let root = if collective.is_rooted() { root } else { 0 };
            let job = Ranks::new(collective, algorithm, topology, root);
            if previous.as_ref() == Some(&job) {
                continue;
            }
            let premultiplied = collective.reduces().then(|| job.clone().premultiplied());
            for job in premultiplied.iter().chain([&job]) {
                let piped = |&(segments, depth)| job.check_pipelined(segments, depth);
                if let Err(why) = job.check().and_then(|()| pipelines.iter().try_for_each(piped)) {
                    let (hosts, scaled) = (topology.hosts(), job.premultiplied);
                    panic!(
                        "{collective}:{algorithm}, {hosts:?}, root {root}, scaled {scaled}: {why}"
                    );
                }
            }
            previous = Some(job);
        }
    }
}

fn sweep(collective: Collective) {
    for size in 1..=64 {
        let layouts = layouts(size);
        let mut cases = Vec::new();
        for (index, layout) in layouts.iter().enumerate() {
            match size {
                ..=9 => cases.extend((0..size).map(|root| (layout, root))),
                // Larger jobs take turns with the layouts.
                17.. if index % 3 != size % 3 => {}
                _ => cases.push((layout, [0, size - 1, size / 2, size / 3][(index + size) % 4])),
            }
        }
        let pipelines: &[_] = match size {
            ..=12 => &[(1, 1), (3, 2), (5, 4)],
            15..=17 | 33 => &[(4, 3)],
            _ => &[],
        };
        check(collective, &cases, pipelines);
    }
    check(collective, &[(&ragged(129), 77)], &[]);
    check(collective, &[(&hosts(&[100, 99, 56]), 254)], &[]);
    check(collective, &[(&hosts(&[64; 16]), 1000)], &[]);
}

macro_rules! sweeps {
    ($($name:ident: $collective:ident,)*) => {$(
        #[test]
        fn $name() {
            sweep(Collective::$collective);
        }
    )*};
}

sweeps! {
    allreduce: AllReduce,
    broadcast: Broadcast,
    reduce: Reduce,
    allgather: AllGather,
    reduce_scatter: ReduceScatter,
    all_to_all: AllToAll,
    gather: Gather,
    scatter: Scatter,
    barrier: Barrier,
}

#[test]
fn direct_schedules_suit_blocks_of_any_size() {
    use Collective::*;
    for collective in [AllGather, ReduceScatter, AllToAll, Gather, Scatter] {
        for topology in [1, 2, 7].into_iter().flat_map(layouts) {
            let root = if collective.is_rooted() { topology.size() / 2 } else { 0 };
            let job = Ranks::new(collective, algorithms::direct(collective), &topology, root);
            for schedule in job.schedules {
                assert_eq!((schedule.rounds.len(), schedule.scratch_bound), (1, 0));
                assert!(schedule.rounds[0].iter().map(Step::span).all(|span| span.len == 1));
            }
        }
    }
}
