//! What one rank does in a collective, as data.
//!
//! A *block* is the unit that a schedule counts in; a call's layout gives it a size, so one
//! schedule serves every count. A *segment* is the same slice of every block: a large call runs its
//! schedule once for each segment. A *round* is a set of steps that may run at the same time.
//!
//! The rules, which the checker enforces:
//! - Every rank has the same number of rounds; a round may be empty.
//! - A message is sent and received in the same round. Between two ranks, the sends of a round
//!   pair up with its receives in the order listed. No step names its own rank, or a peer twice.
//! - Steps of one round do not touch what another step of it writes, even when the call is in
//!   place. Two exceptions: a step may write exactly the blocks of one of its own operands, and it
//!   may write exactly the blocks that one earlier-listed send reads. The peers get the old value,
//!   because the write trails the send. A copy onto itself writes nothing.
//! - The input is never written, nor is the output of a rank that gets no result.

mod builder;
mod display;
mod pipeline;
mod premultiply;
mod topology;

pub use builder::Builder;
pub use pipeline::Pipeline;
pub use topology::Topology;

use crate::types::Collective;

/// Where blocks live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// The caller's send buffer.
    Input,
    /// The caller's receive buffer.
    Output,
    /// Library memory that holds elements of the call's type.
    Scratch,
    /// Library memory that holds unfinished reductions, in the accumulator's type.
    Partial,
}

/// Consecutive blocks of one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    pub buffer: Buffer,
    pub start: usize,
    pub len: usize,
}

/// Where a step gets a value. It has as many blocks as the step's destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Local(Span),
    /// The next message from `rank`; `partial` says that it was sent from [`Buffer::Partial`].
    Peer {
        rank: usize,
        partial: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Sends `span` to each of `peers`. A link may write it once for all of them, so the send may
    /// move at the pace of the slowest, and after the rank's earlier sends to several peers.
    Send { span: Span, peers: Vec<usize> },
    /// Moves bytes unchanged. Both ends are partial, or neither is.
    Copy { into: Span, from: Operand },
    /// Reduces `operands` by the fixed tree over their list: the left side is the largest power of
    /// two below their number. An operand that is not partial is one rank's contribution. Unless
    /// `into` is partial the result is final: divided, for an average, and rounded.
    Fold { into: Span, operands: Vec<Operand> },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// For allreduce, broadcast and reduce: how many blocks the input and the output are cut into.
    /// Each has `ceil(count / blocks)` elements until the elements run out, so the last ones may be
    /// short or empty. For the others: the rank count, and a buffer that is not per rank has one
    /// block. A barrier's blocks are empty. The same on every rank.
    pub blocks: usize,
    /// For each scratch block, the index below `blocks` of the block whose size it has. Where
    /// blocks can differ in size, these are consecutive within a span.
    pub scratch: Vec<usize>,
    /// The same for each partial block.
    pub partial: Vec<usize>,
    /// At least `scratch.len() + partial.len()` of every rank, and the same on every rank, so that
    /// all cut a call into the same segments.
    pub scratch_bound: usize,
    pub rounds: Vec<Vec<Step>>,
}

/// What an algorithm is told.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub rank: usize,
    pub size: usize,
    /// Zero for a collective that has none.
    pub root: usize,
    pub topology: &'a Topology,
}

impl Span {
    /// The blocks that this span occupies when `rank` makes the call in place: the smaller of the
    /// caller's buffers is then a part of the larger.
    pub fn in_place(self, collective: Collective, rank: usize) -> Span {
        match (self.buffer, collective.input_per_rank(), collective.output_per_rank()) {
            (Buffer::Output, true, false) => Span { buffer: Buffer::Input, start: rank, ..self },
            (Buffer::Input, true, false) => self,
            (Buffer::Input, false, true) => Span { buffer: Buffer::Output, start: rank, ..self },
            (Buffer::Input, ..) => Span { buffer: Buffer::Output, ..self },
            _ => self,
        }
    }
}
