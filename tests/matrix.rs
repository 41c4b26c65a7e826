//! Every algorithm, through the Rust API, gives the bits of the fixed tree: at any size and offset,
//! in place or not, over either transport and on any layout of hosts.

use collrs::{Communicator, Element, ReduceOp, Reduction};
use half::bf16;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// `collrs explain` lists these; a bare name is forced on every collective that has it.
fn algorithms() -> Vec<String> {
    let output = Command::new(env!("CARGO_BIN_EXE_collrs"))
        .args(["explain", "--ranks", "2"])
        .env("COLLRS_ALGO", "?")
        .output()
        .unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    let names: Vec<String> = text
        .trim()
        .rsplit_once("valid ones are ")
        .unwrap()
        .1
        .split(", ")
        .map(String::from)
        .collect();
    assert!(names.len() > 10 && names.contains(&"two-shot".into()), "{text}");
    names
}

trait Sample: Element + PartialEq + Default {
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
}

impl Sample for f32 {
    fn narrow(value: f32) -> Self {
        value
    }

    fn widen(self) -> f32 {
        self
    }
}

impl Sample for bf16 {
    fn narrow(value: f32) -> Self {
        bf16::from_f32(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }
}

/// Magnitudes differ so much that the order of a sum shows, unless `exact`.
fn value<T: Sample>(rank: usize, index: usize, exact: bool) -> T {
    let hash =
        ((rank as u64) << 32 | index as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = (hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let scale = if exact { 1.0 } else { 1.7f32.powi((hash >> 20) as i32 & 31) };
    T::narrow(((hash >> 56) as f32 - 127.0) * scale)
}

fn tree(leaves: &[f32]) -> f32 {
    if let [leaf] = leaves {
        return *leaf;
    }
    let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
    tree(left) + tree(right)
}

fn check_reductions<T: Sample>(
    comm: &Communicator,
    count: usize,
    root: usize,
    premultiply: bool,
    exact: bool,
) {
    let (rank, size) = (comm.rank(), comm.size());
    let scalar = |rank: usize| if premultiply { 0.75 + rank as f32 } else { 1.0 };
    let op = || {
        if premultiply {
            Reduction::premultiplied_sum(T::narrow(scalar(rank)))
        } else {
            ReduceOp::Sum.into()
        }
    };
    let leaves = |index| {
        (0..size)
            .map(|rank| value::<T>(rank, index, exact).widen() * scalar(rank))
            .collect::<Vec<_>>()
    };
    let sums: Vec<T> = (0..count * size).map(|index| T::narrow(tree(&leaves(index)))).collect();
    let input: Vec<T> = (0..count * size).map(|index| value(rank, index, exact)).collect();
    let own = rank * count..(rank + 1) * count;
    let what = format!("{} x {count}, premultiply {premultiply}", T::TYPE);

    let odd = (count % 3).min(input.len());
    let mut output = vec![T::default(); input.len() - odd];
    comm.all_reduce(&input[odd..], &mut output, op()).unwrap();
    assert!(output == sums[odd..], "allreduce of {what}");
    let mut buffer = input.clone();
    comm.all_reduce_in_place(&mut buffer, op()).unwrap();
    assert!(buffer == sums, "allreduce in place of {what}");

    let mut output = vec![T::default(); count];
    comm.reduce_scatter(&input, &mut output, op()).unwrap();
    assert!(output == sums[own.clone()], "reduce-scatter of {what}");
    let mut buffer = input.clone();
    comm.reduce_scatter_in_place(&mut buffer, op()).unwrap();
    assert!(buffer[own.clone()] == sums[own], "reduce-scatter in place of {what}");

    let mut output = vec![T::default(); if rank == root { count } else { 0 }];
    comm.reduce(&input[..count], &mut output, op(), root).unwrap();
    assert!(output == sums[..output.len()], "reduce of {what}");
    let mut buffer = input.clone();
    comm.reduce_in_place(&mut buffer, op(), root).unwrap();
    assert!(buffer == if rank == root { sums } else { input }, "reduce in place of {what}");
}

fn check_movements(comm: &Communicator, count: usize, root: usize) {
    let (rank, size) = (comm.rank(), comm.size());
    let block = |from: usize, to: usize| {
        (0..count).map(move |index| (index * 4096 + from * 64 + to) as u32)
    };
    let row = |from: usize| (0..size).flat_map(|to| block(from, to)).collect::<Vec<_>>();
    let column = |to: usize| (0..size).flat_map(|from| block(from, to)).collect::<Vec<_>>();
    let input = row(rank);

    let mut buffer = input.clone();
    comm.broadcast(&mut buffer[count / 2..], root).unwrap();
    assert!(buffer[count / 2..] == row(root)[count / 2..], "broadcast of {count}");
    comm.all_to_all(&input, &mut buffer).unwrap();
    assert!(buffer == column(rank), "all-to-all of {count}");
    comm.all_gather(&input[..count], &mut buffer).unwrap();
    assert!(buffer == column(0), "allgather of {count}");
    buffer.fill(0);
    buffer[rank * count..][..count].copy_from_slice(&input[..count]);
    comm.all_gather_in_place(&mut buffer).unwrap();
    assert!(buffer == column(0), "allgather in place of {count}");
    buffer.fill(0);
    comm.gather(&input[..count], &mut buffer, root).unwrap();
    assert!(rank != root || buffer == column(0), "gather of {count}");
    comm.scatter(&input, &mut buffer[..count], root).unwrap();
    assert!(buffer[..count].iter().copied().eq(block(root, rank)), "scatter of {count}");
    comm.barrier().unwrap();
}

/// One rank of a job that `run` has started. Outside one, it checks local mode.
#[test]
fn rank() {
    let comm = Communicator::from_env().unwrap();
    // A ring cannot follow the tree, so it gets sums that are exact in any order.
    let exact = std::env::var("COLLRS_ALGO").is_ok_and(|name| name == "ring");
    let largest = std::env::var("LARGEST").map_or(5000, |count| count.parse().unwrap());
    for (turn, count) in [0, 1, 3, 65, 1031, largest].into_iter().enumerate() {
        let root = turn * 2 % comm.size();
        check_movements(&comm, count, root);
        check_reductions::<f32>(&comm, count, root, false, exact);
        check_reductions::<bf16>(&comm, count, root, turn % 2 == 1, exact);
    }
}

/// Starts a process for each letter of `hosts`, which names its host.
fn run(hosts: &str, variables: &[(&str, &str)]) {
    let job = format!("matrix {} {hosts} {variables:?}", std::process::id());
    let start = |(rank, host): (usize, char)| {
        Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "rank", "--nocapture"])
            .envs(variables.iter().copied())
            .envs([
                ("COLLRS_RANK", rank.to_string()),
                ("COLLRS_WORLD_SIZE", hosts.len().to_string()),
            ])
            .envs([
                ("COLLRS_JOB", job.clone()),
                ("COLLRS_HOSTID", host.into()),
                ("COLLRS_INIT_TIMEOUT", "60".into()),
            ])
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    let mut ranks: Vec<_> = hosts.chars().enumerate().map(start).collect();
    let deadline = Instant::now() + Duration::from_secs(120);
    while Instant::now() < deadline
        && ranks.iter_mut().any(|rank| rank.try_wait().unwrap().is_none())
    {
        std::thread::sleep(Duration::from_millis(5));
    }
    let ends = ranks.iter_mut().map(|rank| rank.kill().and_then(|()| rank.wait()).unwrap());
    let ends: Vec<_> = ends.collect();
    assert!(ends.iter().all(|end| end.success()), "{job}: {ends:?}");
}

/// Tiny segments and staging, so that small calls go round every ring and pipeline many times.
fn every_algorithm(hosts: &str, transport: &str, depth: &str) {
    for algorithm in algorithms() {
        let small = [
            ("COLLRS_CHUNK_SIZE", "3000"),
            ("COLLRS_STAGING_SIZE", "128K"),
            ("COLLRS_PIPELINE_DEPTH", depth),
        ];
        run(
            hosts,
            &[&small[..], &[("COLLRS_ALGO", &algorithm), ("COLLRS_TRANSPORT", transport)]].concat(),
        );
    }
}

#[test]
fn every_algorithm_over_shared_memory() {
    every_algorithm("aa", "shm", "1");
    every_algorithm("aaaaa", "shm", "3");
}

#[test]
fn every_algorithm_over_tcp() {
    every_algorithm("aaa", "tcp", "2");
    every_algorithm("abcd", "auto", "8");
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn every_algorithm_over_rdma() {
    every_algorithm("aaa", "rdma", "2");
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn the_default_choice_over_rdma() {
    run("aab", &[("COLLRS_TRANSPORT", "rdma"), ("LARGEST", "300001")]);
}

#[test]
fn every_algorithm_on_uneven_and_interleaved_hosts() {
    every_algorithm("aaaabbb", "auto", "2");
    every_algorithm("abcaba", "auto", "4");
}

#[test]
fn the_default_choice_at_large_sizes() {
    for hosts in ["aa", "ab", "aaa", "aabab"] {
        run(hosts, &[("LARGEST", "300001")]);
    }
}
