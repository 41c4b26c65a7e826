//! Cuts a call into segments, and says where a segment's blocks lie. All sizes are in elements.
//!
//! An allreduce, broadcast or reduce is cut into stretches, and each stretch into blocks. The other
//! collectives have their blocks fixed by the caller, and a segment is a slice of each.

use super::lower::Plan;
use super::varying::{Extent, Varying};
use crate::cost::Machine;
use crate::schedule::{Buffer, Span};
use crate::types::Collective;

/// The settings that size a segment. They are equal on all ranks.
#[derive(Clone, Copy)]
pub struct Limits {
    pub scratch_bytes: usize,
    pub depth: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Layout {
    /// Whether segments are stretches.
    stretches: bool,
    count: usize,
    blocks: usize,
    /// The most that a block has in one segment.
    pub slice: usize,
    pub segments: usize,
}

/// A span within one segment: `pieces` runs of `count` elements, `stride` apart.
#[derive(Clone, Copy)]
pub struct Cut {
    pub offset: usize,
    pub count: usize,
    pub pieces: usize,
    pub stride: usize,
    /// The count that the message's header shows.
    pub declared: usize,
}

impl Layout {
    /// `width` is the size of a partial's element. For a varying call, `count` is the largest.
    #[inline]
    pub fn new(
        plan: &Plan,
        collective: Collective,
        count: usize,
        width: usize,
        limits: &Limits,
        machine: &Machine,
    ) -> Self {
        let stretches = !collective.input_per_rank() && !collective.output_per_rank();
        let block = if stretches && plan.blocks > 1 { count.div_ceil(plan.blocks) } else { count };
        let whole = Self { stretches, count, blocks: plan.blocks, slice: block, segments: 1 };
        // Links stream a single round by themselves.
        if plan.rounds.len() <= 1 && plan.scratch_bound == 0 {
            return whole;
        }
        let bytes = block.saturating_mul(width);
        let chunk = machine.chunk_for(bytes);
        if bytes <= chunk
            && bytes.saturating_mul(plan.scratch_bound * limits.depth) <= limits.scratch_bytes
        {
            return whole;
        }
        let share = limits
            .scratch_bytes
            .checked_div(plan.scratch_bound * limits.depth)
            .unwrap_or(usize::MAX);
        let slice = match chunk.min(share) / width {
            few @ ..64 => few.max(1),
            many => many / 64 * 64,
        };
        match count.div_ceil(if stretches { slice * plan.blocks } else { slice }) {
            ..=1 => whole,
            segments => Self { slice, segments, ..whole },
        }
    }

    /// One segment, in which every block has `block` elements.
    pub fn even(block: usize) -> Self {
        Self { stretches: false, count: block, blocks: 1, slice: block, segments: 1 }
    }

    /// The same call in one segment. Its plan must need no scratch.
    pub fn uncut(self) -> Self {
        Self { slice: self.count, segments: 1, ..self }
    }

    /// Gives segments of `slice` to a plan of one round that has none. Each link still carries the
    /// same bytes in the same order, so a rank may do this alone.
    pub fn in_steps(self, plan: &Plan, slice: usize) -> Self {
        if self.segments > 1
            || self.count <= slice
            || (self.stretches && self.blocks > 1)
            || !plan.is_one_stream_a_link()
        {
            return self;
        }
        Self { slice, segments: self.count.div_ceil(slice), ..self }
    }

    /// How far one segment takes the call, within a buffer or within each of the caller's blocks.
    #[inline]
    pub fn advance(&self) -> usize {
        self.slice * if self.stretches { self.blocks } else { 1 }
    }

    /// Segments in which no block has more than `most` elements.
    pub fn at_most(plan: &Plan, collective: Collective, count: usize, most: usize) -> Self {
        let stretches = !collective.input_per_rank() && !collective.output_per_rank();
        let block = if stretches { count.div_ceil(plan.blocks) } else { count };
        let (slice, segments) = (block.min(most), block.div_ceil(most).max(1));
        Self { stretches, count, blocks: plan.blocks, slice, segments }
    }

    #[inline(always)]
    pub fn cut(&self, plan: &Plan, varying: Option<&Varying>, span: Span, segment: usize) -> Cut {
        let Extent { offset, count } = match (varying, span.buffer) {
            _ if self.segments > 1 || self.stretches => {
                return self.cut_any(plan, varying, span, segment);
            }
            (Some(varying), Buffer::Input) => varying.input[span.start],
            (Some(varying), Buffer::Output) => varying.output[span.start],
            _ => return self.cut_any(plan, varying, span, segment),
        };
        Cut { offset, count: count * span.len, pieces: 1, stride: 0, declared: count }
    }

    #[inline(never)]
    fn cut_any(&self, plan: &Plan, varying: Option<&Varying>, span: Span, segment: usize) -> Cut {
        let (like, own) = match span.buffer {
            Buffer::Input | Buffer::Output => (span.start, false),
            Buffer::Scratch => (plan.scratch[span.start], true),
            Buffer::Partial => (plan.partial[span.start], true),
        };
        let single =
            |offset, count, declared| Cut { offset, count, pieces: 1, stride: 0, declared };
        let before = segment * self.slice;
        if self.stretches {
            let (start, stretch, block) = if self.segments == 1 {
                (0, self.count, self.slice)
            } else {
                let start = before * self.blocks;
                let stretch = (self.count - start).min(self.slice * self.blocks);
                (start, stretch, stretch.div_ceil(self.blocks))
            };
            let (from, to) =
                ((like * block).min(stretch), ((like + span.len) * block).min(stretch));
            return single(
                if own { span.start * block } else { start + from },
                to - from,
                self.count,
            );
        }
        let extent = match varying {
            None => Extent { offset: like * self.count, count: self.count },
            Some(varying) => match varying.packed(plan, span, before, self.slice) {
                Some([offset, count, declared]) => return single(offset, count, declared),
                None => varying.extent(span.buffer, like),
            },
        };
        let count = extent.count.saturating_sub(before).min(self.slice);
        let (offset, stride) = if own {
            (span.start * self.slice, self.slice)
        } else {
            (extent.offset + before, self.count)
        };
        if self.segments == 1 {
            return single(offset, count * span.len, extent.count);
        }
        Cut { offset, count, pieces: span.len, stride, declared: extent.count }
    }
}
