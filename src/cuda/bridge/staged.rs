//! Which bytes of the device's memory a piece of work reads and writes, and their stand-ins.

use super::pool::ALIGNMENT;
use crate::engine::{Operation, Transfer, Work};
use crate::error::Result;
use crate::plan::Extent;
use crate::reduce::Operator;
use crate::types::Collective;
use std::ops::Range;

/// Addresses.
pub type Span = Range<usize>;

/// One piece of work's memory on the device. What is on the host is left out, and used as it is.
#[derive(Clone, Default)]
pub struct StagedBuffers {
    /// The blocks that are not empty, as progress flags count them.
    pub input: Vec<Span>,
    pub output: Vec<Span>,
    pub scalar: Option<Span>,
    /// Whether the output is a block of the input, and does not change.
    pub keeps_output: bool,
}

fn blocks(operation: &Operation, writes: bool, ranks: usize) -> Vec<Span> {
    let Operation { collective, count, .. } = *operation;
    let (start, per_rank) = match writes {
        true => (operation.output.addr(), collective.output_per_rank()),
        false => (operation.input.addr(), collective.input_per_rank()),
    };
    let width = operation.element_size();
    let span = |Extent { offset, count }| start + offset * width..start + (offset + count) * width;
    match operation.varying.as_deref() {
        _ if start == 0 => Vec::new(),
        Some(varying) if writes => varying.output.iter().copied().map(span).collect(),
        Some(varying) => varying.input.iter().copied().map(span).collect(),
        None => (0..if per_rank { ranks } else { 1 })
            .map(|block| span(Extent { offset: block * count, count }))
            .collect(),
    }
}

/// From the first to the last byte of `blocks`.
fn hull(blocks: &[Span]) -> Option<Span> {
    blocks.iter().cloned().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

impl StagedBuffers {
    pub fn of(
        work: &Work,
        ranks: usize,
        is_on_host: impl Fn(usize) -> Result<bool>,
    ) -> Result<Self> {
        let side = |mut blocks: Vec<Span>| {
            blocks.retain(|block| !block.is_empty());
            if blocks.first().map_or(Ok(false), |first| is_on_host(first.start))? {
                blocks.clear();
            }
            Result::Ok(blocks)
        };
        let span = |start: usize, bytes: usize| Vec::from_iter(Some(start..start + bytes));
        let whole = |transfer: &Transfer| side(span(transfer.data.addr(), transfer.bytes));
        let mut staged = Self::default();
        match work {
            Work::Collective(operation) => {
                staged.input = side(blocks(operation, false, ranks))?;
                staged.output = side(blocks(operation, true, ranks))?;
                if let Some(Operator::PreMulSumAt { dtype, address }) = operation.op {
                    staged.scalar = side(span(address, dtype.size()))?.pop();
                }
                staged.keeps_output =
                    matches!(operation.collective, Collective::Broadcast | Collective::Scatter)
                        && staged.output.iter().all(|block| staged.input.contains(block));
            }
            Work::Send(send) => staged.input = whole(send)?,
            Work::Receive(receive) => staged.output = whole(receive)?,
            Work::Local(send, receive) => {
                (staged.input, staged.output) = (whole(send)?, whole(receive)?)
            }
            Work::Chain(_) => unreachable!("a chain is refused before it is staged"),
        }
        Ok(staged)
    }

    /// The blocks that must be copied back.
    pub fn results(&self) -> &[Span] {
        if self.keeps_output { &[] } else { &self.output }
    }

    fn buffers(&self) -> impl Iterator<Item = Span> {
        [hull(&self.input), hull(&self.output)].into_iter().flatten()
    }

    /// Points `work` at the stand-ins.
    pub fn redirect(&self, work: &mut Work, mirror: &Mirror) {
        let moved = |start: usize, blocks: &[Span]| {
            let shift = blocks.first().map_or(0, |block| mirror.shift(block.start));
            std::ptr::with_exposed_provenance_mut::<u8>(start.wrapping_add(shift))
        };
        let redirect = |transfer: &mut Transfer, blocks| {
            transfer.data = moved(transfer.data.expose_provenance(), blocks);
        };
        match work {
            Work::Collective(operation) => {
                operation.input = moved(operation.input.expose_provenance(), &self.input);
                operation.output = moved(operation.output.expose_provenance(), &self.output);
                if let Some(Operator::PreMulSumAt { address, .. }) = &mut operation.op {
                    *address = moved(*address, self.scalar.as_slice()).addr();
                }
            }
            Work::Send(send) => redirect(send, &self.input),
            Work::Receive(receive) => redirect(receive, &self.output),
            Work::Local(send, receive) => {
                redirect(send, &self.input);
                redirect(receive, &self.output);
            }
            Work::Chain(_) => {}
        }
    }
}

/// Sorts `spans`, and joins those that overlap. With `touching`, so too those that only meet, which
/// is right only within one buffer: a copy may not cross from one allocation into the next.
pub fn merged(mut spans: Vec<Span>, touching: bool) -> Vec<Span> {
    spans.sort_unstable_by_key(|span| span.start);
    spans.dedup_by(|next, last| {
        let joins = next.start < last.end + usize::from(touching);
        if joins {
            last.end = last.end.max(next.end);
        }
        joins
    });
    spans
}

/// Stand-ins for a batch's buffers. They overlap just as the buffers do, so a call in place stays
/// so, and a collective sees what an earlier one of its group wrote.
pub struct Mirror {
    regions: Vec<Span>,
    /// For each region, where it starts in the pool, and how many pieces of work have a buffer in it.
    places: Vec<usize>,
    users: Vec<usize>,
}

impl Mirror {
    /// `place` finds aligned room for each of some sizes.
    pub fn new(
        staged_buffers: &[StagedBuffers],
        place: impl FnOnce(&[usize]) -> Result<Vec<usize>>,
    ) -> Result<Self> {
        let spans =
            staged_buffers.iter().flat_map(|staged| staged.buffers().chain(staged.scalar.clone()));
        let regions = merged(spans.collect(), false);
        let lead = |region: &Span| region.start % ALIGNMENT;
        let size = |region: &Span| (lead(region) + region.len()).next_multiple_of(ALIGNMENT);
        let rooms = place(&regions.iter().map(size).collect::<Vec<_>>())?;
        let places = rooms.iter().zip(&regions).map(|(room, region)| room + lead(region)).collect();
        let mut mirror = Self { users: vec![0; regions.len()], regions, places };
        for staged in staged_buffers {
            let mut used: Vec<_> = staged.buffers().map(|span| mirror.region(span.start)).collect();
            used.dedup();
            used.into_iter().for_each(|region| mirror.users[region] += 1);
        }
        Ok(mirror)
    }

    fn region(&self, address: usize) -> usize {
        self.regions.partition_point(|region| region.end <= address)
    }

    /// What to add to `address`, wrapping, to reach its stand-in.
    pub fn shift(&self, address: usize) -> usize {
        let region = self.region(address);
        self.places[region].wrapping_sub(self.regions[region].start)
    }

    /// Whether other work uses the same memory as `staged`.
    pub fn is_shared(&self, staged: &StagedBuffers) -> bool {
        staged.buffers().any(|span| self.users[self.region(span.start)] > 1)
    }
}
