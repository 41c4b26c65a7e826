//! Collectives whose blocks differ in size, and lie where the caller says.

use super::call::{Call, Prepare, Reduction, Site, index};
use super::check::{rank_below, refuse};
use crate::engine::{Operation, Work};
use crate::error::Result;
use crate::plan::{Extent, Varying};
use crate::reduce::Operator;
use crate::types::{Collective, DataType, Element, Routine};
use std::ops::Range;

/// One of a call's two buffers.
#[derive(Clone)]
pub(crate) struct Side {
    start: *const u8,
    /// The items of a slice, which its blocks count too. Without it, they count elements.
    items: Option<usize>,
    /// A block that ends before it starts has a count that wraps.
    blocks: Vec<Extent>,
    /// Whether `blocks` are those of the other buffer, and this is this rank's among them.
    is_own_block: bool,
}

// SAFETY: a side stands for a slice of elements, which are `Send` and `Sync`.
unsafe impl Send for Side {}

struct Uneven {
    routine: Routine,
    collective: Collective,
    input: Side,
    output: Side,
    dtype: DataType,
    op: Option<Operator>,
    root: i64,
}

impl Side {
    pub fn raw(start: *const u8, blocks: Vec<Extent>) -> Self {
        Self { start, items: None, blocks, is_own_block: false }
    }

    pub fn raw_whole(start: *const u8, count: usize) -> Self {
        Self::raw(start, vec![Extent { offset: 0, count }])
    }

    fn read<T>(slice: &[T]) -> Self {
        Self { items: Some(slice.len()), ..Self::raw_whole(slice.as_ptr().cast(), slice.len()) }
    }

    fn written<T>(slice: &mut [T]) -> Self {
        let whole = Self::read(slice);
        Self { start: slice.as_mut_ptr().cast(), ..whole }
    }

    fn cut(mut self, blocks: &[Range<usize>]) -> Self {
        let extent =
            |it: &Range<usize>| Extent { offset: it.start, count: it.end.wrapping_sub(it.start) };
        self.blocks.splice(.., blocks.iter().map(extent));
        self
    }

    fn own_block(&self) -> Self {
        Self { is_own_block: true, ..self.clone() }
    }

    /// Checks that the blocks lie within the buffer, and turns them into elements of `width` bytes.
    /// Gives the addresses from the first of their bytes to the last, and whether they ascend.
    fn measure(
        &mut self,
        (item, width): (usize, usize),
        (call, name): (&str, &str),
    ) -> Result<(Range<usize>, bool)> {
        let (unit, start) = (if self.items.is_some() { item } else { width }, self.start.addr());
        let (mut low, mut high, mut ascends) = (usize::MAX, 0, true);
        for (number, extent) in self.blocks.iter_mut().enumerate() {
            let block = extent.offset..extent.offset.wrapping_add(extent.count);
            let bad = |why: &str| {
                Err(refuse(call, format_args!("block {number} of {name} is {block:?}, {why}")))
            };
            let fits =
                |end: usize| isize::try_from(end).is_ok() && start.checked_add(end).is_some();
            match self.items {
                _ if block.start > block.end => return bad("which ends before it starts"),
                Some(items) if block.end > items => {
                    return bad(&format!("but it has {items} items"));
                }
                _ if block.is_empty() => {
                    *extent = Extent::default();
                    continue;
                }
                _ if !block.end.checked_mul(unit).is_some_and(fits) => {
                    return bad("so its end in bytes overflows");
                }
                _ if start == 0 => return bad(&format!("but {name} is NULL")),
                _ => {}
            }
            let (first, end) = (block.start * unit, block.end * unit);
            if unit != width {
                if first % width != 0 || end % width != 0 {
                    return bad(&format!("which cuts an element of {width} bytes"));
                }
                *extent = Extent { offset: first / width, count: (end - first) / width };
            }
            ascends &= start + first >= high;
            (low, high) = (low.min(start + first), high.max(start + end));
        }
        Ok((low..high, ascends))
    }

    /// The addresses of each measured block that is not empty, with its number.
    fn spans(&self, width: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
        self.blocks.iter().enumerate().filter_map(move |(number, block)| {
            let start = self.start.addr() + block.offset * width;
            (block.count > 0).then_some((start..start + block.count * width, number))
        })
    }
}

impl Uneven {
    /// [Measures](Side::measure) one side. It is left with no blocks if this rank does not use it.
    fn measure(
        &mut self,
        writes: bool,
        (site, root): (Site, usize),
        width: usize,
    ) -> Result<(Range<usize>, bool)> {
        let Self { collective, input, output, .. } = self;
        let (side, name, per_rank) = if writes {
            (output, "recvbuff", collective.output_per_rank())
        } else {
            (input, "sendbuff", collective.input_per_rank())
        };
        let call = self.routine.name();
        if per_rank && collective.is_rooted() && site.rank != root {
            side.blocks.clear();
        } else if (per_rank || side.is_own_block) && side.blocks.len() != site.ranks {
            let (given, ranks) = (side.blocks.len(), site.ranks);
            let why =
                format_args!("{given} blocks are given; expected one for each of {ranks} ranks");
            return Err(refuse(call, why));
        }
        let reach = side.measure((self.dtype.size(), width), (call, name))?;
        if side.is_own_block {
            side.blocks.swap(0, site.rank);
            side.blocks.truncate(1);
        }
        Ok(reach)
    }

    /// A block that is written shares no byte with another block, unless the call is in place.
    fn check_overlap(&self, rank: usize, width: usize) -> Result<()> {
        let call = self.routine.name();
        let mut written = Vec::with_capacity(self.output.blocks.len());
        written.extend(self.output.spans(width));
        written.sort_unstable_by_key(|(span, number)| (span.start, *number));
        if let Some([(_, a), (_, b)]) = written.windows(2).find(|two| two[0].0.end > two[1].0.start)
        {
            return Err(refuse(call, format_args!("blocks {a} and {b} of recvbuff overlap")));
        }
        let owner = |number: usize, per_rank: bool| if per_rank { number } else { rank };
        for (read, from) in self.input.spans(width) {
            let next = written.get(written.partition_point(|(span, _)| span.end <= read.start));
            let Some((span, into)) = next.filter(|(span, _)| span.start < read.end) else {
                continue;
            };
            let partners = owner(from, self.collective.input_per_rank())
                == owner(*into, self.collective.output_per_rank());
            if !partners || *span != read {
                let why = format_args!(
                    "block {from} of sendbuff overlaps block {into} of recvbuff; in place, a \
                     rank's block is the same memory in both"
                );
                return Err(refuse(call, why));
            }
        }
        Ok(())
    }
}

impl Prepare for Uneven {
    fn prepare(mut self: Box<Self>, site: Site) -> Result<Work> {
        let Self { routine, collective, dtype, .. } = *self;
        let call = routine.name();
        let root = rank_below(site.ranks, self.root, call, "root")?;
        if let Some(op) = &self.op {
            op.check(dtype).map_err(|error| error.context(call))?;
        }
        let (input, output) = (self.input.start, self.output.start.cast_mut());
        let op = self.op.take();
        let mut operation =
            Operation { routine, input, output, dtype, op, root, ..Operation::bytes(collective) };
        let width = operation.element_size();
        let (read, _) = self.measure(false, (site, root), width)?;
        let (written, ascends) = self.measure(true, (site, root), width)?;
        let own = |extents: &[Extent], per_rank: bool| {
            extents.get(if per_rank { site.rank } else { 0 }).map(|block| block.count)
        };
        if let Some(sent) = own(&self.input.blocks, collective.input_per_rank())
            && let Some(received) = own(&self.output.blocks, collective.output_per_rank())
            && sent != received
        {
            let why = format_args!(
                "this rank's own block has {sent} elements in sendbuff, and {received} in recvbuff"
            );
            return Err(refuse(call, why));
        }
        let may_overlap = !ascends || read.start.max(written.start) < read.end.min(written.end);
        // In place, a scatter's root writes nothing.
        let is_own = |(span, number)| number == site.rank && span == written;
        if may_overlap
            && !(collective == Collective::Scatter && self.input.spans(width).any(is_own))
        {
            self.check_overlap(site.rank, width)?;
        }
        operation.varying =
            Some(Box::new(Varying::new(self.input.blocks, self.output.blocks, None)));
        Ok(Work::Collective(operation))
    }
}

/// The forms whose blocks differ in size. Each takes a range of the buffer for each rank, in rank
/// order. Ranges may be empty, leave gaps, and lie in any order; those that are written may not
/// overlap. The two ends of each block must agree on its length.
impl<'a> Call<'a> {
    /// # Safety
    /// The blocks that the call needs on this rank are valid until it has finished.
    pub(crate) unsafe fn raw_varying(
        collective: Collective,
        (input, output): (Side, Side),
        dtype: DataType,
        op: Option<Operator>,
        root: i64,
    ) -> Self {
        let routine = match collective {
            Collective::AllGather => Routine::AllGatherV,
            Collective::ReduceScatter => Routine::ReduceScatterV,
            Collective::Gather => Routine::GatherV,
            Collective::Scatter => Routine::ScatterV,
            Collective::AllToAll => Routine::AllToAllV,
            _ => unreachable!("{collective} has no blocks"),
        };
        Self::boxed(Uneven { routine, collective, input, output, dtype, op, root })
    }

    /// The sides are made of slices that are borrowed for `'a`.
    fn varying<T: Element>(
        collective: Collective,
        sides: (Side, Side),
        op: Option<Reduction>,
        root: usize,
    ) -> Self {
        // SAFETY: the check keeps every block within its slice.
        unsafe { Self::raw_varying(collective, sides, T::TYPE, op.map(|op| op.0), index(root)) }
    }

    /// `blocks[i]` of every rank's `output` gets rank `i`'s `input`.
    pub fn all_gather_v<T: Element>(
        input: &'a [T],
        output: &'a mut [T],
        blocks: &[Range<usize>],
    ) -> Self {
        let sides = (Side::read(input), Side::written(output).cut(blocks));
        Self::varying::<T>(Collective::AllGather, sides, None, 0)
    }

    /// `blocks[i]` of every rank's `buffer` gets `blocks[i]` of rank `i`'s.
    pub fn all_gather_v_in_place<T: Element>(buffer: &'a mut [T], blocks: &[Range<usize>]) -> Self {
        let side = Side::written(buffer).cut(blocks);
        Self::varying::<T>(Collective::AllGather, (side.own_block(), side), None, 0)
    }

    /// Rank `i`'s `output` gets the reduction of `blocks[i]` of all ranks' `input`.
    pub fn reduce_scatter_v<T: Element>(
        input: &'a [T],
        blocks: &[Range<usize>],
        output: &'a mut [T],
        op: impl Into<Reduction>,
    ) -> Self {
        let sides = (Side::read(input).cut(blocks), Side::written(output));
        Self::varying::<T>(Collective::ReduceScatter, sides, Some(op.into()), 0)
    }

    /// `blocks[i]` of rank `i`'s `buffer` is replaced by the reduction of all ranks' `blocks[i]`.
    pub fn reduce_scatter_v_in_place<T: Element>(
        buffer: &'a mut [T],
        blocks: &[Range<usize>],
        op: impl Into<Reduction>,
    ) -> Self {
        let side = Side::written(buffer).cut(blocks);
        let own = side.own_block();
        Self::varying::<T>(Collective::ReduceScatter, (side, own), Some(op.into()), 0)
    }

    /// `blocks[i]` of the root's `output` gets rank `i`'s `input`. Elsewhere both may be empty.
    pub fn gather_v<T: Element>(
        input: &'a [T],
        output: &'a mut [T],
        blocks: &[Range<usize>],
        root: usize,
    ) -> Self {
        let sides = (Side::read(input), Side::written(output).cut(blocks));
        Self::varying::<T>(Collective::Gather, sides, None, root)
    }

    /// Rank `i`'s `output` gets `blocks[i]` of the root's `input`. Elsewhere both may be empty.
    pub fn scatter_v<T: Element>(
        input: &'a [T],
        blocks: &[Range<usize>],
        output: &'a mut [T],
        root: usize,
    ) -> Self {
        let sides = (Side::read(input).cut(blocks), Side::written(output));
        Self::varying::<T>(Collective::Scatter, sides, None, root)
    }

    /// `received[j]` of rank `i`'s `output` gets `sent[i]` of rank `j`'s `input`.
    pub fn all_to_all_v<T: Element>(
        input: &'a [T],
        sent: &[Range<usize>],
        output: &'a mut [T],
        received: &[Range<usize>],
    ) -> Self {
        let sides = (Side::read(input).cut(sent), Side::written(output).cut(received));
        Self::varying::<T>(Collective::AllToAll, sides, None, 0)
    }

    /// `blocks[j]` of rank `i`'s `buffer` changes places with `blocks[i]` of rank `j`'s.
    pub fn all_to_all_v_in_place<T: Element>(buffer: &'a mut [T], blocks: &[Range<usize>]) -> Self {
        let side = Side::written(buffer).cut(blocks);
        Self::varying::<T>(Collective::AllToAll, (side.clone(), side), None, 0)
    }
}
