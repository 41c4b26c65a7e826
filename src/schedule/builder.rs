//! Writes one rank's schedule, a round at a time.

use super::{Buffer, Operand, Place, Schedule, Span, Step};
use std::ops::Range;

impl Span {
    pub fn new(buffer: Buffer, blocks: Range<usize>) -> Self {
        Self { buffer, start: blocks.start, len: blocks.len() }
    }

    /// One block of the input.
    pub const fn input(block: usize) -> Self {
        Self { buffer: Buffer::Input, start: block, len: 1 }
    }

    /// One block of the output.
    pub const fn output(block: usize) -> Self {
        Self { buffer: Buffer::Output, start: block, len: 1 }
    }

    pub fn blocks(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// `len` of this span's blocks, after the first `skip`.
    pub fn part(self, skip: usize, len: usize) -> Self {
        debug_assert!(skip + len <= self.len);
        Self { start: self.start + skip, len, ..self }
    }

    pub fn is_partial(self) -> bool {
        self.buffer == Buffer::Partial
    }
}

/// Every rank must make the same calls of [`cut`](Self::cut), [`round`](Self::round) and
/// [`reserve`](Self::reserve), whether or not it has anything to do.
pub struct Builder<'a> {
    pub place: Place<'a>,
    schedule: Schedule,
}

impl<'a> Builder<'a> {
    pub fn new(place: Place<'a>, blocks: usize) -> Self {
        Self { place, schedule: Schedule { blocks, ..Schedule::default() } }
    }

    pub fn finish(self) -> Schedule {
        self.schedule
    }

    /// Sets [`Schedule::blocks`].
    pub fn cut(&mut self, blocks: usize) {
        self.schedule.blocks = blocks;
    }

    /// Opens the next round.
    pub fn round(&mut self) {
        self.schedule.rounds.push(Vec::new());
    }

    /// Lets each rank take `blocks` more scratch or partial blocks.
    pub fn reserve(&mut self, blocks: usize) {
        self.schedule.scratch_bound += blocks;
    }

    /// New scratch blocks with the sizes of the blocks `like`.
    pub fn scratch(&mut self, like: Range<usize>) -> Span {
        take(Buffer::Scratch, &mut self.schedule.scratch, like)
    }

    /// New partial blocks with the sizes of the blocks `like`.
    pub fn partial(&mut self, like: Range<usize>) -> Span {
        take(Buffer::Partial, &mut self.schedule.partial, like)
    }

    /// Where to go on reducing `value`: there if it is partial, and in new blocks if it is input.
    pub fn accumulator(&mut self, value: Span) -> Span {
        if value.is_partial() { value } else { self.partial(value.blocks()) }
    }

    /// This rank's index in `group`, if it is a member.
    pub fn position(&self, group: &[usize]) -> Option<usize> {
        group.iter().position(|&rank| rank == self.place.rank)
    }

    /// The other ranks, starting after this one so that all do not turn to the same peer first.
    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.place.rank + 1..self.place.size).chain(0..self.place.rank)
    }

    pub fn send(&mut self, span: Span, peer: usize) {
        self.push(Step::Send { span, peers: vec![peer] });
    }

    /// One send to every rank of `ranks` but this one.
    pub fn send_all(&mut self, span: Span, ranks: impl IntoIterator<Item = usize>) {
        let peers: Vec<_> = ranks.into_iter().filter(|&rank| rank != self.place.rank).collect();
        if !peers.is_empty() {
            self.push(Step::Send { span, peers });
        }
    }

    pub fn receive(&mut self, into: Span, rank: usize) {
        self.push(Step::Copy { into, from: Operand::Peer { rank, partial: into.is_partial() } });
    }

    /// A local copy, unless the blocks are there already.
    pub fn copy(&mut self, into: Span, from: Span) {
        if into != from {
            self.push(Step::Copy { into, from: Operand::Local(from) });
        }
    }

    pub fn fold(&mut self, into: Span, operands: impl IntoIterator<Item = Operand>) {
        self.push(Step::Fold { into, operands: operands.into_iter().collect() });
    }

    /// Folds one value from each of `ranks`: `own` for this rank, and its like from the others.
    pub fn fold_ranks(&mut self, into: Span, own: Span, ranks: impl IntoIterator<Item = usize>) {
        let (me, partial) = (self.place.rank, own.is_partial());
        let operand =
            |rank| if rank == me { Operand::Local(own) } else { Operand::Peer { rank, partial } };
        self.fold(into, ranks.into_iter().map(operand));
    }

    fn push(&mut self, step: Step) {
        self.schedule.rounds.last_mut().expect("a round is open").push(step);
    }
}

fn take(buffer: Buffer, sizes: &mut Vec<usize>, like: Range<usize>) -> Span {
    let start = sizes.len();
    sizes.extend(like);
    Span::new(buffer, start..sizes.len())
}
