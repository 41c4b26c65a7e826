//! Checks one case, then times it. Every rank makes the same calls, and gets the same answer.

use super::case::Case;
use super::data;
use super::library::{Buffers, Communicator};
use collrs::ReduceOp;
use std::time::{Duration, Instant};

/// A sample is the mean of enough calls to last this long, which hides the cost of the clock.
const SAMPLE_SECONDS: f64 = 100e-6;
const SAMPLES: (usize, usize) = (3, 100_000);

pub struct Measured {
    /// The slowest rank's median time for one call.
    pub seconds: f64,
    /// How many calls were timed.
    pub calls: usize,
    /// Wrong elements in the checked call, over all ranks.
    pub wrong: u64,
}

/// Times `case` for about `budget`. Without a `root`, each rank takes its turn.
pub fn measure(
    comm: &mut Communicator,
    case: &Case,
    buffers: &mut Buffers,
    root: Option<usize>,
    budget: Duration,
) -> Result<Measured, String> {
    let (rank, budget) = (comm.rank(), budget.as_secs_f64());
    let checked_root = root.unwrap_or(case.ranks - 1);
    buffers.output(case, rank).fill(0xa5);
    data::fill(case, rank, buffers.input(case, rank));
    comm.call(case, buffers, checked_root)?;
    let wrong = data::count_wrong(case, rank, checked_root, buffers.output(case, rank));
    let wrong = comm.combine(wrong as f64, ReduceOp::Sum)? as u64;

    let roots = match root {
        None if case.operation.is_rooted() => 0..case.ranks,
        _ => checked_root..checked_root + 1,
    };
    // This rank's mean time for a call, over `turns` calls from each root.
    let mut batch = |comm: &mut Communicator, turns: usize| {
        let start = Instant::now();
        for _ in 0..turns {
            roots.clone().try_for_each(|root| comm.call(case, buffers, root))?;
        }
        Ok::<_, String>(start.elapsed().as_secs_f64() / (turns * roots.len()) as f64)
    };

    // The warm-up doubles until it takes a fair part of the budget, and so learns the pace.
    let (mut turns, mut turn_seconds) = (1, f64::MAX);
    loop {
        let seconds = batch(comm, turns)? * roots.len() as f64;
        turn_seconds = turn_seconds.min(comm.combine(seconds, ReduceOp::Max)?.max(1e-9));
        if turn_seconds * turns as f64 >= budget / 8.0 && (turns > 1 || turn_seconds > budget) {
            break;
        }
        turns *= 2;
    }
    let turns = (SAMPLE_SECONDS / turn_seconds).ceil() as usize;
    let count = ((budget / (turn_seconds * turns as f64)) as usize).clamp(SAMPLES.0, SAMPLES.1);
    let mut samples = (0..count).map(|_| batch(comm, turns)).collect::<Result<Vec<_>, _>>()?;
    samples.sort_by(f64::total_cmp);
    let seconds = comm.combine(samples[count / 2], ReduceOp::Max)?;
    Ok(Measured { seconds, calls: count * turns * roots.len(), wrong })
}
