//! The algorithms of calls whose blocks differ in size, and lie where the caller says.
//!
//! A rank can pass a block on only if it knows the block's size. So an algorithm that forwards serves
//! allgather and reduce-scatter alone, where every rank is given every count.
//!
//! A message of several blocks must be contiguous, and the caller's blocks need not be. An algorithm
//! with such messages therefore works in scratch, where the blocks are packed end to end. One more
//! round copies them in or out, which costs `mβ` within a rank.

use super::{Algorithm, ring};
use crate::schedule::{Buffer, Builder, Operand, Place, Schedule, Span, Step};
use crate::types::Collective::{self, AllGather, AllToAll, ReduceScatter};

/// Whether every rank knows the size of every block.
pub fn all_know_the_sizes(collective: Collective) -> bool {
    matches!(collective, AllGather | ReduceScatter)
}

/// Whether `algorithm`, which is one of `collective`'s, can run on such blocks.
pub fn allows(collective: Collective, algorithm: Algorithm, premultiplied: bool) -> bool {
    match (collective, algorithm) {
        (_, Algorithm::Direct) | (AllToAll, Algorithm::Pairwise) => true,
        _ => all_know_the_sizes(collective) && !premultiplied,
    }
}

/// One rank's schedule, for an algorithm that [`allows`] it.
pub fn build(collective: Collective, algorithm: Algorithm, place: Place) -> Schedule {
    use Algorithm::{Binomial, Bruck, Flat, Halving, Ring};
    let even = || super::build(collective, algorithm, place);
    match (collective, algorithm) {
        _ if place.size == 1 => even(),
        (ReduceScatter, Ring) => {
            let mut builder = Builder::new(place, place.size);
            ring::reduce_scatter_varying(&mut builder, Span::output(0));
            builder.finish()
        }
        (AllGather, Flat | Bruck) => packed(even(), Buffer::Output),
        (ReduceScatter, Flat | Halving | Binomial) => packed(even(), Buffer::Input),
        _ => even(),
    }
}

/// `schedule`, with new scratch blocks in the place of the caller's `buffer`.
fn packed(mut schedule: Schedule, buffer: Buffer) -> Schedule {
    let (first, blocks) = (schedule.scratch.len(), schedule.blocks);
    schedule.scratch.extend(0..blocks);
    schedule.scratch_bound += blocks;
    let moved = |span: Span| match span.buffer == buffer {
        true => Span { buffer: Buffer::Scratch, start: first + span.start, ..span },
        false => span,
    };
    for step in schedule.rounds.iter_mut().flatten() {
        let (span, operands) = match step {
            Step::Send { span, .. } => (span, &mut [][..]),
            Step::Copy { into, from } => (into, std::slice::from_mut(from)),
            Step::Fold { into, operands } => (into, &mut operands[..]),
        };
        *span = moved(*span);
        for operand in operands {
            if let Operand::Local(span) = operand {
                *span = moved(*span);
            }
        }
    }
    let callers = (0..blocks).map(|block| Span::new(buffer, block..block + 1));
    let copy = |into, from| Step::Copy { into, from: Operand::Local(from) };
    match buffer {
        Buffer::Input => schedule.rounds.insert(0, callers.map(|it| copy(moved(it), it)).collect()),
        _ => schedule.rounds.push(callers.map(|it| copy(it, moved(it))).collect()),
    }
    schedule
}
