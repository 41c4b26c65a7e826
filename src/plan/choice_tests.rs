//! The cost model's choices, over the real transports.

use crate::algorithms::{Algorithm, build};
use crate::config::Transport;
use crate::cost::*;
use crate::schedule::{Place, Step, Topology};
use crate::transport::capabilities;
use crate::types::Collective;
use std::collections::HashSet;
use {Algorithm::*, Collective::*};

/// `hosts` hosts with `ranks` consecutive ranks and `cores` cores each.
fn machine(hosts: usize, ranks: usize, cores: usize) -> Machine {
    Machine {
        topology: Topology::new((0..hosts * ranks).map(|rank| rank / ranks)),
        cores: vec![cores; hosts],
        paths: capabilities(Transport::Auto),
        network_bytes_per_second: None,
        chunk: None,
    }
}

fn query(collective: Collective, bytes: usize) -> Query {
    Query { collective, bytes, widening: 1, any_order: false }
}

fn chosen(machine: &Machine, collective: Collective, bytes: usize) -> Algorithm {
    choose(machine, &query(collective, bytes))
}

fn sizes() -> impl Iterator<Item = usize> {
    (0..=30).step_by(2).map(|shift| 1 << shift).chain([0, usize::MAX])
}

#[test]
fn one_or_two_ranks_take_a_single_round() {
    let tcp = Machine { paths: capabilities(Transport::Tcp), ..machine(1, 2, 2) };
    for machine in [machine(1, 1, 1), machine(1, 2, 2), machine(1, 2, 1), machine(2, 1, 2), tcp] {
        for (&collective, bytes) in
            Collective::ALL.iter().flat_map(|c| sizes().map(move |b| (c, b)))
        {
            let choice = choose(&machine, &Query { any_order: true, ..query(collective, bytes) });
            let first = Algorithm::of(collective).next();
            assert_eq!(Some(choice), first, "{collective} of {bytes} on {machine:?}");
        }
    }
}

#[test]
fn one_host() {
    assert_eq!(chosen(&machine(1, 4, 4), AllReduce, 32), OneShot);
    for machine in [machine(1, 8, 8), machine(1, 8, 2)] {
        assert_eq!(chosen(&machine, AllReduce, 4 << 20), TwoShot);
        assert_eq!(chosen(&machine, AllGather, 4 << 20), Direct);
        sizes().for_each(|bytes| assert_eq!(chosen(&machine, Broadcast, bytes), WriteOnce));
    }
}

#[test]
fn crowded_ranks_send_few_messages() {
    for ranks in [8, 64, 256] {
        assert_eq!(chosen(&machine(1, ranks, 2), AllReduce, 32), Flat);
        assert_eq!(chosen(&machine(1, ranks, 2), Barrier, 0), Flat);
    }
    assert_eq!(chosen(&machine(1, 256, 2), AllGather, 8), Flat);
}

#[test]
fn slow_links_get_algorithms_that_spare_them() {
    let machine = Machine { network_bytes_per_second: Some(1_250_000_000), ..machine(8, 1, 2) };
    assert_eq!(chosen(&machine, Broadcast, 64), Binomial);
    assert_eq!(chosen(&machine, Broadcast, 64 << 10), ScatterAllgather);
    assert_eq!(chosen(&machine, Broadcast, 64 << 20), Ring);
    assert_eq!(chosen(&machine, AllReduce, 64), RecursiveDoubling);
    assert_eq!(chosen(&machine, AllReduce, 64 << 20), HalvingDoubling);
    assert_eq!(chosen(&machine, AllToAll, 64), Bruck);
    assert_ne!(chosen(&machine, AllToAll, 8 << 10), Bruck);
}

#[test]
fn hosts_with_several_ranks_get_hierarchical_forms() {
    let uneven = Machine { topology: Topology::new((0..15).map(|r| r < 7)), ..machine(2, 8, 8) };
    assert_eq!(chosen(&uneven, AllReduce, 64 << 20), HierarchicalTwoShot);
    assert_eq!(chosen(&uneven, AllReduce, 64), Hierarchical);
    let machine = machine(8, 8, 8);
    assert_eq!(chosen(&machine, AllReduce, 64), Hierarchical);
    assert_eq!(chosen(&machine, Broadcast, 1 << 10), Hierarchical);
    assert_eq!(chosen(&machine, ReduceScatter, 1 << 20), Hierarchical);
}

#[test]
fn a_ring_reduces_only_when_the_order_is_free() {
    let interleaved =
        Machine { topology: Topology::new((0..16).map(|r| r % 2)), ..machine(2, 8, 8) };
    for collective in [AllReduce, Reduce, ReduceScatter] {
        let free = Query { any_order: true, ..query(collective, 64 << 20) };
        assert_eq!(choose(&interleaved, &free), Ring);
        sizes().for_each(|bytes| assert_ne!(chosen(&interleaved, collective, bytes), Ring));
    }
}

#[test]
fn wide_partials_favour_algorithms_that_send_none() {
    let bf16 = Query { widening: 2, ..query(AllReduce, 64 << 20) };
    assert_eq!(choose(&machine(8, 1, 2), &bf16), TwoShot);
}

#[test]
fn small_calls_over_tcp_touch_few_peers() {
    for size in [8usize, 17, 33, 100, 256] {
        let loopback = Machine { paths: capabilities(Transport::Tcp), ..machine(1, size, 2) };
        for machine in [&loopback, &machine(size, 1, 2)] {
            let topology = &machine.topology;
            for &collective in Collective::ALL {
                let algorithm = chosen(machine, collective, 32);
                for rank in [0, size / 2, size - 1] {
                    let place = Place { rank, size, root: 0, topology };
                    let steps = build(collective, algorithm, place).rounds.concat();
                    let peers: HashSet<_> = steps.iter().flat_map(peers).collect();
                    let most = 2 * size.next_power_of_two().ilog2() as usize + 2;
                    assert!(peers.len() <= most, "{collective}:{algorithm} on {size}: {peers:?}");
                }
            }
        }
    }
}

fn peers(step: &Step) -> Vec<usize> {
    step.origins().map(|(peer, _)| peer).chain(step.destinations().iter().copied()).collect()
}

#[test]
fn every_estimate_is_a_time_that_grows_with_the_size() {
    let uneven = Topology::new((0..15).map(|rank| rank < 7));
    let uneven =
        Machine { topology: uneven, network_bytes_per_second: Some(0), ..machine(2, 1, 0) };
    for machine in [uneven, machine(1, 3, 8), machine(5, 1, 1), machine(16, 64, 32)] {
        for &collective in Collective::ALL {
            let at =
                |bytes| estimates(&machine, &Query { any_order: true, ..query(collective, bytes) });
            for bytes in sizes().filter(|&bytes| bytes < usize::MAX) {
                for ((algorithm, small), (_, large)) in at(bytes).into_iter().zip(at(bytes * 4)) {
                    if let (Ok(small), Ok(large)) = (small, large) {
                        assert!(
                            0.0 < small && small <= large,
                            "{collective}:{algorithm} of {bytes}"
                        );
                        assert!(large.is_finite());
                    }
                }
            }
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn estimates_have_the_same_bits_in_every_float_mode() {
    use crate::float_mode::register;
    for mode in register::OTHER_MODES {
        for machine in [machine(2, 2, 2), machine(3, 5, 2), machine(8, 1, 1)] {
            for (&collective, bytes) in Collective::ALL.iter().zip(sizes().step_by(2)) {
                let query = query(collective, bytes);
                register::write(mode);
                let mode = register::read();
                let got = (estimates(&machine, &query), choose(&machine, &query));
                let after = register::read() & register::CONTROL;
                register::write(register::DEFAULT);
                assert_eq!(got, (estimates(&machine, &query), choose(&machine, &query)));
                assert_eq!(after, mode);
            }
        }
    }
}
