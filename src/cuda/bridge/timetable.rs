//! When each byte of a batch is copied.
//!
//! Large buffers go in *chunks*: the same stretch of each block. The stream counts the chunks that
//! it has copied to the host, and the host those that may be copied back, so both copies overlap
//! the transfer. All else is copied before the work starts, or after it has ended.
//!
//! A block of 1 MiB or more goes in up to 16 chunks; `COLLRS_CHUNK_SIZE` replaces the least chunk,
//! of 512 KiB. The output returns on a second stream, except in a graph, whose branches CUDA may
//! run in any order.

use super::pool::ALIGNMENT;
use super::staged::{Mirror, Span, StagedBuffers, merged};
use crate::cuda::stream::Stream;
use crate::error::Result;
use std::ops::Range;

/// The first chunk in and the last one out overlap nothing. But a full launch queue would block
/// the caller, so a call has few chunks, and a batch few copies each way.
const MOST_CHUNKS: usize = 16;
const MOST_COPIES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub device: usize,
    pub host: usize,
    pub bytes: usize,
}

/// The chunks of one piece of work, as places in the timetable's lists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pace {
    pub chunk_bytes: usize,
    pub inbound: Range<usize>,
    pub outbound: Range<usize>,
    /// The length of the longest block that is copied back.
    pub output_bytes: usize,
}

#[derive(Default)]
pub struct Timetable {
    pub before: Vec<Piece>,
    pub inbound: Vec<Vec<Piece>>,
    pub outbound: Vec<Vec<Piece>>,
    pub after: Vec<Piece>,
    /// For each piece of work, unless it is copied whole.
    pub paces: Vec<Option<Pace>>,
}

fn longest(blocks: &[Span]) -> usize {
    blocks.iter().map(Span::len).max().unwrap_or(0)
}

impl Timetable {
    /// `staged_buffers` come with whether their work can follow progress flags. No chunk is below
    /// `least` bytes.
    pub fn new(
        staged_buffers: &[StagedBuffers],
        gated: &[bool],
        mirror: &Mirror,
        least: usize,
    ) -> Self {
        let piece = |span: Span| Piece {
            device: span.start,
            host: span.start.wrapping_add(mirror.shift(span.start)),
            bytes: span.len(),
        };
        let length = |staged: &StagedBuffers| longest(&staged.input).max(longest(staged.results()));
        let is_large = |(staged, gated): (&StagedBuffers, &bool)| {
            *gated && length(staged) >= 2 * least && !mirror.is_shared(staged)
        };
        let large: Vec<bool> = staged_buffers.iter().zip(gated).map(is_large).collect();
        let share = MOST_COPIES / large.iter().filter(|large| **large).count().max(1);

        let (mut table, mut before, mut after) = (Self::default(), Vec::new(), Vec::new());
        for (staged, large) in staged_buffers.iter().zip(large) {
            before.extend(staged.scalar.clone());
            let blocks = staged.input.len().max(staged.results().len()).max(1);
            let chunks = (length(staged) / least).min(share / blocks).min(MOST_CHUNKS);
            if !large || chunks < 2 {
                before.extend(merged(staged.input.clone(), true));
                after.extend(merged(staged.results().to_vec(), true));
                table.paces.push(None);
                continue;
            }
            let chunk_bytes = length(staged).div_ceil(chunks).next_multiple_of(ALIGNMENT);
            let cut = |blocks: &[Span], list: &mut Vec<Vec<Piece>>| {
                let first = list.len();
                for offset in (0..longest(blocks)).step_by(chunk_bytes) {
                    let rest = blocks.iter().map(|block| block.start + offset..block.end);
                    let rest = rest.filter(|rest| !rest.is_empty());
                    let chunk = rest.map(|rest| rest.start..rest.end.min(rest.start + chunk_bytes));
                    list.push(chunk.map(piece).collect());
                }
                first..list.len()
            };
            let inbound = cut(&staged.input, &mut table.inbound);
            let outbound = cut(staged.results(), &mut table.outbound);
            let output_bytes = longest(staged.results());
            table.paces.push(Some(Pace { chunk_bytes, inbound, outbound, output_bytes }));
        }
        table.before = merged(before, false).into_iter().map(piece).collect();
        table.after = merged(after, false).into_iter().map(piece).collect();
        table
    }

    /// What the host signals when the work has ended.
    pub fn finish(&self) -> u32 {
        self.outbound.len() as u32 + 1
    }
}

/// # Safety
/// Both ends of each piece stay valid until the stream has passed it.
pub unsafe fn copy(stream: Stream, pieces: &[Piece], to_host: bool) -> Result<()> {
    pieces.iter().try_for_each(|&Piece { device, host, bytes }| {
        let (into, from) = if to_host { (host, device) } else { (device, host) };
        // SAFETY: promised by the caller.
        unsafe { stream.copy(into as u64, from as u64, bytes) }
    })
}
