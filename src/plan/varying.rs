//! The blocks of a call whose ranks pass different counts. All sizes are in elements.

use super::lower::Plan;
use crate::algorithms::varying::all_know_the_sizes;
use crate::schedule::{Buffer, Schedule, Span};
use crate::types::Collective;

/// Marks the count that a message of several blocks shows: a hash of all their counts.
pub const SEVERAL_COUNTS: usize = 1 << (usize::BITS - 1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub offset: usize,
    pub count: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Varying {
    pub input: Vec<Extent>,
    pub output: Vec<Extent>,
    /// What to run over these blocks, if not one of the collective's algorithms.
    pub schedule: Option<Box<Schedule>>,
    /// Where each scratch block and each partial block starts in the first segment, once they have
    /// been [packed](Self::pack).
    starts: Option<Box<[Vec<usize>; 2]>>,
    largest_block: usize,
    largest_side: usize,
}

impl Varying {
    #[inline]
    pub fn new(input: Vec<Extent>, output: Vec<Extent>, schedule: Option<Schedule>) -> Self {
        let (mut largest_block, mut largest_side) = (0, 0);
        for side in [&input, &output] {
            let mut total = 0_usize;
            for Extent { count, .. } in side {
                (largest_block, total) = (largest_block.max(*count), total.saturating_add(*count));
            }
            largest_side = largest_side.max(total);
        }
        let schedule = schedule.map(Box::new);
        Self { input, output, schedule, starts: None, largest_block, largest_side }
    }

    pub fn largest_block(&self) -> usize {
        self.largest_block
    }

    /// The same if it is equal on all ranks, and otherwise zero.
    pub fn largest_known_block(&self, collective: Collective) -> usize {
        if all_know_the_sizes(collective) { self.largest_block() } else { 0 }
    }

    /// The elements of the input or of the output, whichever has more.
    pub fn largest_side(&self) -> usize {
        self.largest_side
    }

    /// The block that block `like` of `buffer` is, or has the size of.
    pub(super) fn extent(&self, buffer: Buffer, like: usize) -> Extent {
        match buffer {
            Buffer::Input => self.input[like],
            Buffer::Scratch | Buffer::Partial if self.input.len() > 1 => self.input[like],
            _ => self.output[like],
        }
    }

    /// Puts the library's own blocks end to end, so that a span of them is contiguous. No block has
    /// more than `slice` in a segment.
    pub fn pack(&mut self, plan: &Plan, slice: usize) {
        let starts = |sizes: &Vec<usize>| {
            let counts =
                sizes.iter().map(|&like| self.extent(Buffer::Scratch, like).count.min(slice));
            counts.scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect()
        };
        self.starts = Some(Box::new([&plan.scratch, &plan.partial].map(starts)));
    }

    /// If `span` is packed: its offset and its count in the segment that takes `slice` of each block
    /// after the first `before`, and the count that its message shows.
    pub(super) fn packed(
        &self,
        plan: &Plan,
        span: Span,
        before: usize,
        slice: usize,
    ) -> Option<[usize; 3]> {
        let (starts, sizes) = match (span.buffer, self.starts.as_deref()) {
            (Buffer::Scratch, Some([starts, _])) => (starts, &plan.scratch),
            (Buffer::Partial, Some([_, starts])) => (starts, &plan.partial),
            _ => return None,
        };
        let whole = |like: &usize| self.extent(span.buffer, *like).count;
        let total = |sizes: &[usize]| {
            sizes.iter().map(|it| whole(it).saturating_sub(before).min(slice)).sum()
        };
        let offset = if before == 0 { starts[span.start] } else { total(&sizes[..span.start]) };
        let mix = |hash: usize, count: usize| {
            (hash.rotate_left(29) ^ count).wrapping_mul(0x9e37_79b9_7f4a_7c15_u64 as usize)
                | SEVERAL_COUNTS
        };
        let own = &sizes[span.blocks()];
        Some([offset, total(own), own.iter().map(whole).reduce(mix)?])
    }
}
