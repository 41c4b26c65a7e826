//! What programs do between and around their calls. `benches/peers/cells.py` gives the sizes, and a
//! step takes its size in elements of f32.
//!
//! The input is written just before each call. A pattern's computing displaces the caches, takes the
//! same time on each rank, and is not counted, except where the table says so.
//!
//! | Pattern | What is timed | The size is that of |
//! |---|---|---|
//! | `first-allreduces` | A new job's first 1,000 allreduces | The buffer |
//! | `first-exchanges` | A new job's first 200 exchanges | A message |
//! | `exchange` | A receive and a send, in one group | A message |
//! | `ping-pong` | Half a round trip of blocking messages | A message |
//! | `late` | An allreduce for which the ranks take turns to be 2 ms late, less the 2 ms | The buffer |
//! | `changing` | An allreduce whose size changes each time | The largest |
//! | `split` | A split, one allreduce and a destroy | The buffer |
//! | `cg` | Conjugate gradients: a halo exchange and two dot products | A face |
//! | `cg-pipelined` | Dot products in the background of a halo exchange; the computing counts | A face |
//! | `gmres` | 1 to 30 dot products, and a norm | The work between |
//! | `halo-1d`, `halo-2d`, `halo-3d` | A group of 2, 4 or 26 receives and as many sends | A face |
//! | `multigrid` | A V-cycle: six faces at each level, and a norm | The largest face |
//! | `transpose` | An all-to-all between passes of an FFT | The buffer |
//! | `panels` | LU: a search for the pivot, and a broadcast that shrinks and changes its root | The first panel |
//! | `particles` | A count, a message of that size, and an allgatherv | All positions |
//! | `first-steps` | A new job's first 20 steps of `fsdp` | A layer |
//! | `buckets` | DDP: five buckets in place, and the loss | A full bucket |
//! | `overlap` | Four buckets in the background of a backward pass; the computing counts | A bucket |
//! | `tensors` | A layer's ten gradients, one by one | The largest |
//! | `coalesced` | 16 allreduces in one group | Each |
//! | `fsdp` | Four layers, each gathered twice and reduce-scattered once | A layer |
//! | `uneven-shards` | A reduce-scatterv and an allgatherv | All shards |
//! | `decode` | A token: 16 allreduces between weights, an allgather of logits and a broadcast | The activations |
//! | `batching` | A broadcast and four allreduces, for a batch that changes from 1 to 32 | One request |
//! | `moe` | An all-to-all of counts, and an all-to-allv each way | A rank's tokens |
//! | `kv-pages`, `burst` | 32 or 64 blocking sends, and one reply | A message |
//! | `burst-grouped` | A group of 64 receives and 64 sends | A message |
//! | `moving` | An allreduce that is somewhere else in 32 MiB each time | The buffer |
//! | `fresh` | An allreduce on buffers that have just been allocated | The buffer |
//! | `any-size` | An allreduce of a random size from each octave | The largest |
//! | `alternating` | Eight different collectives in turn | The larger buffer |
//! | `communicators` | Allreduces on eight communicators in turn | The buffer |
//! | `cold` | An allreduce after a sweep of 8 MiB | The buffer |
//! | `jitter` | An allreduce for which a rank is up to 200 µs late, less that | The buffer |

use super::program::{Message, Program};
use crate::runner::timing::Result;
use collrs::ReduceOp::{Max, Sum};

pub struct Pattern {
    pub name: &'static str,
    pub step: fn(&mut Program, usize) -> Result,
    /// With this, the job's first steps are timed, once, and nothing warms up.
    pub first_steps: Option<usize>,
}

const fn steady(name: &'static str, step: fn(&mut Program, usize) -> Result) -> Pattern {
    Pattern { name, step, first_steps: None }
}

const fn first(
    name: &'static str,
    steps: usize,
    step: fn(&mut Program, usize) -> Result,
) -> Pattern {
    Pattern { name, step, first_steps: Some(steps) }
}

/// Elements in a KiB and in a MiB.
const KIB: usize = 256;
const MIB: usize = 1024 * KIB;

pub const ALL: &[Pattern] = &[
    first("first-allreduces", 1000, |program, size| program.all_reduce(size)),
    first("first-exchanges", 200, exchange),
    first("first-steps", 20, training_step),
    steady("exchange", exchange),
    steady("ping-pong", ping_pong),
    steady("late", |program, size| in_turn_late(program, size, |_| 2e-3)),
    steady("changing", changing),
    steady("split", split),
    // Solvers.
    steady("cg", conjugate_gradients),
    steady("cg-pipelined", pipelined_dot_product),
    steady("gmres", gmres),
    steady("halo-1d", |program, size| halo(program, &[(2, size)])),
    steady("halo-2d", |program, size| halo(program, &[(4, size)])),
    steady("halo-3d", |program, size| halo(program, &[(6, size), (12, size.isqrt()), (8, 1)])),
    steady("multigrid", multigrid),
    steady("transpose", transpose),
    steady("panels", panels),
    steady("particles", particles),
    // Training.
    steady("buckets", buckets),
    steady("overlap", overlap),
    steady("tensors", tensors),
    steady("coalesced", |program, size| program.grouped_all_reduces(16, size)),
    steady("fsdp", training_step),
    steady("uneven-shards", uneven_shards),
    // Inference.
    steady("decode", decode),
    steady("batching", batching),
    steady("moe", mixture_of_experts),
    steady("kv-pages", |program, size| program.round_trip((32, size), (1, 1))),
    // What any program may do.
    steady("moving", moving),
    steady("fresh", fresh),
    steady("any-size", any_size),
    steady("alternating", alternating),
    steady("communicators", communicators),
    steady("cold", cold),
    steady("burst", |program, size| program.round_trip((64, size), (1, 1))),
    steady("burst-grouped", |program, count| program.exchange(&[Message { shift: 1, count }; 64])),
    steady("jitter", |program, size| {
        in_turn_late(program, size, |it| 1e-6 * it.random(0..200) as f64)
    }),
];

fn exchange(program: &mut Program, count: usize) -> Result {
    program.exchange(&[Message { shift: 1, count }])
}

/// Half a round trip.
fn ping_pong(program: &mut Program, size: usize) -> Result {
    program.parts = 2;
    program.round_trip((1, size), (1, size))
}

/// If one rank were always the late one, the others' waking would hide in its next delay.
fn in_turn_late(program: &mut Program, size: usize, delay: fn(&mut Program) -> f64) -> Result {
    program.parts = program.ranks;
    (0..program.ranks).try_for_each(|rank| {
        let seconds = delay(program);
        program.delay(rank, seconds);
        // The early ranks write their input during the delay, which is left out already.
        let left_out = program.watch.left_out;
        program.all_reduce(size).map(|()| program.watch.left_out = left_out)
    })
}

fn changing(program: &mut Program, size: usize) -> Result {
    let count = program.random(1..size + 1);
    program.all_reduce(count)
}

fn split(program: &mut Program, size: usize) -> Result {
    program.splits.push(program.comm().split()?);
    program.all_reduce(size)?;
    program.splits.drain(..).try_for_each(|split| split.destroy())
}

/// Exchanges some messages of each size, half with the next rank and half with the one before. The
/// program then sweeps a domain of 16 faces.
fn halo(program: &mut Program, kinds: &[(usize, usize)]) -> Result {
    let (mut messages, mut used) = ([Message { shift: 1, count: 0 }; 26], 0);
    for &(number, count) in kinds {
        for message in 0..number {
            messages[used] = Message { shift: [1, program.ranks - 1][message % 2], count };
            used += 1;
        }
    }
    program.exchange(&messages[..used])?;
    program.compute(16 * kinds[0].1);
    Ok(())
}

fn conjugate_gradients(program: &mut Program, size: usize) -> Result {
    halo(program, &[(2, size)])?;
    (0..2).try_for_each(|_| {
        program.scalars(1, Sum)?;
        program.compute(16 * size);
        Ok(())
    })
}

/// The dot products run beside a halo exchange and the work, and all of it is on the clock.
fn pipelined_dot_product(program: &mut Program, count: usize) -> Result {
    program.reserve(16 + 2 * count);
    // SAFETY: there is room for the exchange, which uses other elements.
    let products = unsafe { program.start_all_reduce(4)? };
    program.at = 16;
    program.exchange(&[1, program.ranks - 1].map(|shift| Message { shift, count }))?;
    program.compute_timed(16 * count);
    program.wait(products)
}

/// Each iteration of a cycle takes one more dot product than the last, and then a norm.
fn gmres(program: &mut Program, size: usize) -> Result {
    program.parts = 30;
    (1..=30).try_for_each(|iteration| {
        program.compute(size);
        program.scalars(iteration, Sum)?;
        program.scalars(1, Sum)
    })
}

/// A V-cycle in three dimensions.
fn multigrid(program: &mut Program, size: usize) -> Result {
    let levels = 0..size.ilog(4) + 1;
    for level in levels.clone().chain(levels.rev()) {
        halo(program, &[(6, size >> (2 * level))])?;
    }
    program.scalars(1, Sum)
}

fn transpose(program: &mut Program, size: usize) -> Result {
    program.compute(size);
    program.all_to_all(size)
}

/// An LU factorisation: a search for the pivot, then an ever shorter panel from the next owner.
fn panels(program: &mut Program, size: usize) -> Result {
    program.parts = 16;
    (0..16).try_for_each(|panel| {
        program.scalars(2, Max)?;
        program.broadcast(size - size * panel / 16, panel % program.ranks)?;
        program.compute(size);
        Ok(())
    })
}

/// A size between a half and one and a half times `mean`, for each `index` and `salt`.
fn spread(mean: usize, salt: usize, index: usize) -> usize {
    let mixed = ((salt + index) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
    mean / 2 + mean * mixed as usize / 256
}

/// Particles move to a neighbour, after their number; then all ranks learn all positions.
fn particles(program: &mut Program, size: usize) -> Result {
    let (salt, ranks) = (program.random(0..1 << 20), program.ranks);
    exchange(program, 1)?;
    exchange(program, spread(size / 16, salt, ranks))?;
    program.all_gather_v(|rank| spread(size / ranks, salt, rank))?;
    program.compute(4 * size);
    Ok(())
}

/// DDP's gradients: a small first bucket, full ones, and a ragged last one, each in its own memory.
fn buckets(program: &mut Program, size: usize) -> Result {
    for count in [size / 16, size, size, size, size * 5 / 13] {
        program.compute(count);
        program.all_reduce_in_place(count)?;
        program.at += count;
    }
    program.scalars(1, Sum)
}

/// Buckets are reduced beside the rest of the backward pass, and all of it is on the clock.
fn overlap(program: &mut Program, size: usize) -> Result {
    program.reserve(4 * size);
    let start = |bucket| {
        program.compute_timed(size);
        program.at = bucket * size;
        // SAFETY: there is room for all four buckets, which are apart.
        unsafe { program.start_all_reduce(size) }
    };
    let started = (0..4).map(start).collect::<Result<Vec<_>>>()?;
    started.into_iter().try_for_each(|bucket| program.wait(bucket))
}

/// The gradients of a transformer's layer, one by one: weights, biases and norms.
fn tensors(program: &mut Program, size: usize) -> Result {
    let (square, width) = (size / 4, (size / 4).isqrt());
    for count in [width, size, 4 * width, size, width, width, width, square, 3 * width, 3 * square]
    {
        program.all_reduce_in_place(count)?;
        program.at += count;
    }
    Ok(())
}

/// FSDP on four layers: each is gathered going forward, and again going back, where its gradient is
/// also reduced and scattered. The gradient's norm ends the step.
fn training_step(program: &mut Program, size: usize) -> Result {
    program.reserve(4 * size);
    for (backward, layer) in (0..4).map(|it| (false, it)).chain((0..4).rev().map(|it| (true, it))) {
        program.at = layer * size;
        program.all_gather(size)?;
        program.compute(size);
        if backward {
            program.reduce_scatter(size)?;
        }
    }
    program.scalars(1, Sum)
}

fn uneven_shards(program: &mut Program, size: usize) -> Result {
    let mean = size / program.ranks;
    program.reduce_scatter_v(|rank| spread(mean, 1, rank))?;
    program.compute(mean);
    program.all_gather_v(|rank| spread(mean, 1, rank))
}

/// A token from eight tensor-parallel layers: two allreduces each, between weights that fill the
/// core's caches. Then the logits are gathered, and the chosen token is broadcast.
fn decode(program: &mut Program, size: usize) -> Result {
    for _ in 0..16 {
        program.compute(MIB);
        program.all_reduce_in_place(size)?;
    }
    program.all_gather(8 * size)?;
    program.broadcast(2, 0)
}

/// A server's batch of up to 32 requests changes with each token, and its scheduler announces it.
fn batching(program: &mut Program, size: usize) -> Result {
    program.parts = 8;
    (0..8).try_for_each(|_| {
        let batch = program.random(1..33);
        program.broadcast(4 * batch, 0)?;
        (0..4).try_for_each(|_| {
            program.compute(256 * KIB);
            program.all_reduce_in_place(batch * size)
        })
    })
}

/// Ranks swap their counts, send tokens to the experts, and get them back.
fn mixture_of_experts(program: &mut Program, size: usize) -> Result {
    let (salt, ranks) = (program.random(0..1 << 20), program.ranks);
    let count = |from: usize, to: usize| spread(size / ranks, salt, from * ranks + to);
    program.all_to_all(8 * ranks)?;
    program.all_to_all_v(count)?;
    program.compute(size);
    program.all_to_all_v(|from, to| count(to, from))
}

/// Each call is somewhere else in 32 MiB, and aligned only for its elements.
fn moving(program: &mut Program, size: usize) -> Result {
    program.reserve(size.max(32 * MIB));
    program.at = program.random(0..(32 * MIB).saturating_sub(size) + 1);
    program.all_reduce(size)
}

fn fresh(program: &mut Program, size: usize) -> Result {
    program.reallocate(size);
    program.all_reduce(size)
}

/// One call from each octave of sizes, in which it is anywhere.
fn any_size(program: &mut Program, size: usize) -> Result {
    (0..=size.ilog2()).try_for_each(|octave| {
        let count = program.random(size >> (octave + 1)..size >> octave);
        program.all_reduce(count + 1)
    })
}

fn alternating(program: &mut Program, size: usize) -> Result {
    let root = program.random(0..program.ranks);
    program.parts = 8;
    program.all_reduce(size)?;
    program.broadcast(size, root)?;
    program.all_gather(size)?;
    program.scalars(1, Max)?;
    program.reduce_scatter(size)?;
    program.reduce(size, root)?;
    program.all_to_all(size)?;
    program.comm().barrier()
}

/// Calls take turns on eight communicators.
fn communicators(program: &mut Program, size: usize) -> Result {
    while program.splits.len() < 8 {
        program.splits.push(program.comm().split()?);
    }
    program.splits.rotate_left(1);
    program.all_reduce(size)
}

/// The program sweeps 8 MiB, which leaves nothing of the library in the core's own caches.
fn cold(program: &mut Program, size: usize) -> Result {
    program.compute(8 * MIB);
    program.all_reduce(size)
}
