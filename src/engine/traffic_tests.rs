//! Counts what each rank of a host with many cores copies, writes and polls. Timing on a few cores
//! would hide it. One thread gives the real executors a pass each in turn, so the counts repeat.
//!
//! `make bench-counts` prints the tables.
//!
//! The tests fail if a cache line has two writers, if a large call moves 1% more bytes than the
//! least, or if a rank in a small call polls more than `2 lg n` cells, and more than 8.

use super::endpoints::{Endpoints, Spin};
use super::run::Run;
use super::work::Operation;
use crate::algorithms::Forced;
use crate::cost::Machine;
use crate::plan::{Limits, Planner};
use crate::reduce::Operator;
use crate::schedule::Topology;
use crate::tally::{self, Tally};
use crate::transport::shm::{Neighbour, Segment, Shm};
use crate::transport::{self, Links};
use crate::types::Collective::{self, *};
use crate::types::{DataType, ReduceOp};
use std::collections::{HashMap, HashSet};
use std::ops::Range;

const BUDGET: usize = 4 << 20;
const LINE: usize = 64;
const RANK_COUNTS: [usize; 7] = [2, 3, 4, 8, 16, 32, 64];
const COLLECTIVES: [Collective; 5] = [AllReduce, Broadcast, AllGather, ReduceScatter, AllToAll];
/// Bytes in the larger buffer of a large call. Every rank count divides it into whole lines.
const LARGE: usize = 3 << 19;

/// What one rank did in one call.
#[derive(Clone, Copy, Default)]
struct Count {
    /// Written by copies and folds, anywhere.
    bytes: usize,
    /// Lines written in the segment: frames, their cells, and the marks of having read them.
    lines: usize,
    /// Distinct cells that it looked at.
    cells: usize,
}

struct Rank {
    run: Run,
    endpoints: Endpoints,
    input: Vec<u32>,
    output: Vec<u32>,
    tally: Tally,
    done: bool,
}

fn lines(range: &Range<usize>) -> Range<usize> {
    range.start / LINE..range.end.div_ceil(LINE) * usize::from(!range.is_empty())
}

fn start(
    segment: &Segment,
    ranks: usize,
    rank: usize,
    in_place: bool,
    shape: (Collective, usize),
) -> Rank {
    let (collective, count) = shape;
    let local_ranks: Vec<_> = (0..ranks).map(Some).collect();
    let mut links = Shm::new(segment.clone(), &local_ranks, rank, BUDGET, std::sync::Arc::new(()));
    (0..ranks).filter(|_| in_place).for_each(|peer| links.introduce(peer, Neighbour::Thread));
    let endpoints = Endpoints::new(Links::new(links, None), ranks);
    let machine = Machine {
        topology: Topology::single_host(ranks),
        cores: vec![ranks],
        paths: transport::capabilities(crate::config::Transport::Auto),
        network_bytes_per_second: None,
        chunk: None,
    };
    let planner = Planner::new(machine, rank, Forced::default());
    let mut run = Run::new(planner, Limits { scratch_bytes: BUDGET, depth: 2 }, rank, ranks, true);
    let length = |per_rank: bool| count * if per_rank { ranks } else { 1 };
    let input = vec![rank as u32 + 1; length(collective.input_per_rank())];
    let mut output = vec![0u32; length(collective.output_per_rank())];
    let mut operation = Operation {
        input: input.as_ptr().cast(),
        output: output.as_mut_ptr().cast(),
        count,
        // Integers would let the ring in, which floats do not get.
        dtype: DataType::F32,
        op: collective.reduces().then_some(Operator::Builtin(ReduceOp::Sum)),
        ..Operation::bytes(collective)
    };
    let key = operation.key();
    run.bind((&mut operation, key), (1, 1), &endpoints);
    run.set_up(&mut operation, (run.call(), 0), None, &endpoints).unwrap();
    Rank { run, endpoints, input, output, tally: Tally::default(), done: false }
}

/// One call with blocks of `count` elements. It checks the result, and that no line has two writers.
fn count_call(collective: Collective, ranks: usize, count: usize, in_place: bool) -> Vec<Count> {
    let segments = Segment::in_one_process(ranks, BUDGET);
    let shared = segments[0].inspect(0, 1).0;
    let mut job: Vec<_> = (0..ranks)
        .map(|rank| start(&segments[rank], ranks, rank, in_place, (collective, count)))
        .collect();
    let mut passes = 0..100_000;
    while job.iter().any(|rank| !rank.done) {
        assert!(passes.next().is_some(), "the call does not end");
        for Rank { run, endpoints, tally, done, .. } in job.iter_mut().filter(|rank| !rank.done) {
            endpoints.begin_pass();
            *done = tally::during(tally, || {
                let done = run.advance(endpoints, Spin::No).ok().expect("the calls match");
                endpoints.links.progress();
                done
            });
        }
    }
    let mut writers = HashMap::new();
    let count_of = |(number, rank): (usize, &Rank)| {
        // The inputs are tiny floats, whose sum is the sum of their bits.
        let expected = |index: usize| match collective {
            Broadcast => 1,
            AllGather | AllToAll => index / count + 1,
            _ => ranks * (ranks + 1) / 2,
        };
        assert!(rank.output.iter().enumerate().all(|(at, value)| *value as usize == expected(at)));
        assert!(rank.input.iter().all(|value| *value as usize == number + 1));
        let written = rank.tally.written.iter().filter(|range| shared.contains(&range.start));
        let written: Vec<_> = written.flat_map(lines).collect();
        for line in &written {
            assert_eq!(*writers.entry(*line).or_insert(number), number, "a line has two writers");
        }
        let cells = rank.tally.polled.iter().collect::<HashSet<_>>().len();
        Count { bytes: rank.tally.bytes, lines: written.len(), cells }
    };
    job.iter().enumerate().map(count_of).collect()
}

fn most(counts: &[Count], figure: fn(&Count) -> usize) -> usize {
    counts.iter().map(figure).max().unwrap_or(0)
}

fn print_header(title: &str) {
    let columns = RANK_COUNTS.map(|ranks| format!(" {ranks} |")).concat();
    println!("\n{title}\n\n| Ranks |{columns}\n|---|{}", "---|".repeat(RANK_COUNTS.len()));
}

/// The least that the busiest rank of a large call can do: the bytes of its output, and if it must
/// stage, the bytes that others need of it, written once.
fn floor(collective: Collective, ranks: usize) -> (usize, usize) {
    let block = LARGE / ranks;
    match collective {
        AllGather => (LARGE, block),
        ReduceScatter => (block, LARGE - block),
        AllToAll => (LARGE, LARGE - block),
        _ => (LARGE, LARGE),
    }
}

#[test]
fn a_large_call_moves_no_more_than_it_must() {
    print_header(
        "1.5 MiB. Over the least: bytes moved when staged / when read in place / shared lines written",
    );
    for collective in COLLECTIVES {
        let cells = RANK_COUNTS.map(|ranks| {
            let per_rank = collective.input_per_rank() || collective.output_per_rank();
            let count = LARGE / 4 / if per_rank { ranks } else { 1 };
            let [staged, in_place] =
                [false, true].map(|in_place| count_call(collective, ranks, count, in_place));
            let (output, needed) = floor(collective, ranks);
            let over = |counts, figure, least: usize| most(counts, figure) as f64 / least as f64;
            let bytes = over(&staged, |count| count.bytes, output + needed);
            let in_place_bytes = over(&in_place, |count| count.bytes, output);
            let lines = over(&staged, |count| count.lines, needed / LINE);
            let case = format!("{collective} on {ranks}: {bytes}, {in_place_bytes}, {lines}");
            assert!(
                [bytes, in_place_bytes].iter().all(|ratio| (1.0..1.01).contains(ratio)),
                "{case}"
            );
            // A frame costs a cell for each reader, and two lines of that reader's, however short it is.
            assert!((1.0..1.5).contains(&lines), "{case}");
            assert!(most(&in_place, |count| count.lines) <= 12 * ranks, "{case}");
            format!(" {bytes:.2} / {in_place_bytes:.2} / {lines:.2} |")
        });
        println!("| {collective} |{}", cells.concat());
    }
}

#[test]
fn a_small_call_polls_as_the_logarithm_of_the_ranks() {
    print_header("Blocks of 32 bytes. The busiest rank's shared lines written / cells polled");
    for collective in COLLECTIVES.into_iter().chain([Barrier]) {
        let cells = RANK_COUNTS.map(|ranks| {
            let counts =
                count_call(collective, ranks, 8 * usize::from(collective != Barrier), false);
            let polled = most(&counts, |count| count.cells);
            let allowed = 8.max(2 * ranks.ilog2() as usize);
            assert!((1..=allowed).contains(&polled), "{collective} on {ranks} polls {polled}");
            format!(" {} / {polled} |", most(&counts, |count| count.lines))
        });
        println!("| {collective} |{}", cells.concat());
    }
}
