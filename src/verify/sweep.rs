//! Puts every algorithm through the checker.
//!
//! It covers 1 to 64 ranks, and 129, 255 and 1,024, on several layouts and roots: in place and not,
//! and with pre-multiplied sums. Up to 12 ranks, and for a few larger counts, schedules also run in
//! segments over links of one slot.

use super::{Ranks, hosts, interleaved, sizes};
use crate::algorithms::{Algorithm, varying};
use crate::schedule::{Place, Topology};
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
fn varying_schedules_suit_blocks_of_any_size() {
    use Collective::*;
    let mut checked = 0;
    for collective in [AllGather, ReduceScatter, AllToAll, Gather, Scatter] {
        for topology in &Vec::from_iter((1..=13).chain([16, 33]).flat_map(layouts)) {
            let (size, rooted) = (topology.size(), collective.is_rooted());
            let root = if rooted { size / 2 } else { 0 };
            for algorithm in
                Algorithm::of(collective).filter(|&it| varying::allows(collective, it, false))
            {
                let build = |rank| {
                    varying::build(collective, algorithm, Place { rank, size, root, topology })
                };
                let schedules = (0..size).map(build).collect();
                let job = Ranks { schedules, ..Ranks::new(collective, algorithm, topology, root) };
                let scales = collective.reduces() && varying::allows(collective, algorithm, true);
                for job in scales.then(|| job.clone().premultiplied()).iter().chain([&job]) {
                    let verdict = job.check().and_then(|()| job.check_pipelined(3, 2));
                    if let Err(why) = verdict.and_then(|()| sizes::check(job)) {
                        panic!("{collective}:{algorithm}, {:?}: {why}", topology.hosts());
                    }
                }
                checked += usize::from(size == 33);
            }
        }
    }
    assert_eq!(checked, 6 * (5 + 6 + 2 + 1 + 1));
}

#[test]
fn schedules_for_even_blocks_are_refused_for_varying_ones() {
    for (collective, algorithm, fault) in [
        (Collective::AllGather, Algorithm::Bruck, "may lie apart"),
        (Collective::ReduceScatter, Algorithm::Ring, "other sizes"),
        (Collective::Gather, Algorithm::Binomial, "size it is not given"),
    ] {
        let why = sizes::check(&Ranks::new(collective, algorithm, &Topology::single_host(5), 0));
        assert!(why.as_ref().is_err_and(|why| why.contains(fault)), "{algorithm}: {why:?}");
    }
}
