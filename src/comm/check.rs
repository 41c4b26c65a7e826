//! Checks a call's arguments, and makes work of it. A refused call leaves no trace.

use super::call::{Call, Kind, Site, Size};
use super::state::Formed;
use crate::engine::{MatchQueue, Operation, Transfer, Work};
use crate::error::{Error, Result};
use crate::types::{Collective, DataType};
use crate::wire::Fingerprint;
use std::fmt::Arguments;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

#[cold]
pub(super) fn refuse(call: &str, why: Arguments) -> Error {
    Error::argument(format!("{call}: {why}"))
}

#[inline(always)]
pub(super) fn rank_below(size: usize, value: i64, call: &str, argument: &str) -> Result<usize> {
    #[cold]
    fn refusal(size: usize, value: i64, call: &str, argument: &str) -> Error {
        refuse(call, format_args!("{argument} is {value}; expected a rank from 0 to {}", size - 1))
    }
    if (value as u64) < size as u64 {
        Ok(value as usize)
    } else {
        Err(refusal(size, value, call, argument))
    }
}

/// The size of a buffer of `blocks` blocks, which must be there unless it is empty.
#[inline(always)]
pub(super) fn buffer_bytes(
    start: *const u8,
    count: usize,
    width: usize,
    blocks: usize,
    call: &str,
    argument: &str,
) -> Result<usize> {
    #[cold]
    fn refusal(is_missing: bool, count: usize, call: &str, argument: &str) -> Error {
        match is_missing {
            true => refuse(call, format_args!("{argument} is NULL, and count is {count}")),
            false => refuse(
                call,
                format_args!("count is {count}, so the size of {argument} in bytes overflows"),
            ),
        }
    }
    let bytes = count.checked_mul(width).and_then(|block| block.checked_mul(blocks));
    match bytes.filter(|bytes| {
        isize::try_from(*bytes).is_ok() && start.addr().checked_add(*bytes).is_some()
    }) {
        None => Err(refusal(false, count, call, argument)),
        Some(1..) if start.is_null() => Err(refusal(true, count, call, argument)),
        Some(bytes) => Ok(bytes),
    }
}

impl Call<'_> {
    pub(super) fn check(self, formed: &Formed) -> Result<Work> {
        let (rank, ranks) = (formed.rank, formed.size);
        let Self { input, output, dtype, matches_any_type, .. } = self;
        let element = (dtype, matches_any_type);
        match self.kind {
            Kind::Send { count, peer, tag } => {
                transfer(names(true), (input, count), element, (Some(peer), tag), ranks)
                    .map(Work::Send)
            }
            Kind::Receive { count, peer, tag, source } => {
                let transfer =
                    transfer(names(false), (output, count), element, (peer, tag), ranks)?;
                // Where there is no other rank, any is this one.
                let peer = transfer.peer.or((ranks == 1).then_some(rank));
                Ok(Work::Receive(Transfer { peer, source, ..transfer }))
            }
            Kind::Boxed(call) => {
                call.prepare(Site { rank, ranks, length_limit: formed.length_limit.load(Relaxed) })
            }
            Kind::Collective { collective, size, op, root } => {
                let mut operation = Operation::new(collective, input, output, dtype, op);
                self::collective(&mut operation, (size, root), matches_any_type, formed)?;
                Ok(Work::Collective(operation))
            }
        }
    }
}

/// Checks a collective, and fills in its root and its count.
#[inline(always)]
pub(super) fn collective(
    operation: &mut Operation,
    (size, root): (Size, i64),
    matches_any_type: bool,
    formed: &Formed,
) -> Result<()> {
    let name = operation.collective.name();
    if operation.collective.is_rooted() {
        operation.root = rank_below(formed.size, root, name, "root")?;
    }
    if let Some(op) = &operation.op {
        op.check(operation.dtype).map_err(|error| error.context(name))?;
    }
    measure(operation, size, formed.rank, formed.size)?;
    into_bytes(operation, matches_any_type);
    Ok(())
}

/// The names of a send or a receive, and of its buffer.
#[inline(always)]
pub(super) fn names(is_send: bool) -> [&'static str; 2] {
    if is_send { ["send", "sendbuff"] } else { ["recv", "recvbuff"] }
}

/// Checks a send or a receive with these [`names`].
#[inline(always)]
pub(super) fn transfer(
    [call, buffer]: [&str; 2],
    (data, count): (*const u8, usize),
    (dtype, matches_any_type): (DataType, bool),
    (peer, tag): (Option<i64>, i64),
    ranks: usize,
) -> Result<Transfer> {
    let peer = match peer {
        Some(peer) => Some(rank_below(ranks, peer, call, "peer")?),
        None => None,
    };
    let Ok(tag) = tag.try_into() else {
        return Err(refuse(call, format_args!("tag is {}; expected 0 or more", { tag })));
    };
    let bytes = buffer_bytes(data, count, dtype.size(), 1, call, buffer)?;
    let (data, source, dtype) =
        (data.cast_mut(), ptr::null_mut(), (!matches_any_type).then_some(dtype));
    Ok(Transfer { data, bytes, dtype, peer, tag, source, options: None, progress_flags: None })
}

/// Turns a call that only moves data into one of bytes, so that it runs alike for every type.
#[inline(always)]
fn into_bytes(operation: &mut Operation, matches_any_type: bool) {
    if !operation.collective.reduces() && operation.collective != Collective::Barrier {
        let dtype = std::mem::replace(&mut operation.dtype, DataType::U8);
        operation.count *= dtype.size();
        operation.moved_type = Some(Fingerprint::moved_type((!matches_any_type).then_some(dtype)));
    }
}

/// Checks a collective's buffers, and sets its count.
#[inline(always)]
fn measure(operation: &mut Operation, size: Size, rank: usize, ranks: usize) -> Result<()> {
    use Collective::{Broadcast, Gather, Reduce, Scatter};
    let Operation { collective, root, mut input, mut output, dtype, .. } = *operation;
    let (name, width) = (collective.name(), operation.element_size());
    // The blocks of each buffer; none where this rank does not use it.
    let blocks = |per_rank: bool, root_only: bool| match (root_only && rank != root, per_rank) {
        (true, _) => 0,
        (false, true) => ranks,
        (false, false) => 1,
    };
    let inputs = blocks(collective.input_per_rank(), matches!(collective, Broadcast | Scatter));
    let outputs = blocks(collective.output_per_rank(), matches!(collective, Reduce | Gather));
    let count = match size {
        Size::Count(count) => count,
        Size::Slices(input, output) => count_of(
            name,
            ranks,
            &[(input, inputs, "input"), (output, outputs, "output")],
            dtype.size(),
            width,
        )?,
        Size::InPlace(len) => {
            count_of(name, ranks, &[(len, inputs.max(outputs), "buffer")], dtype.size(), width)?
        }
    };
    let input_bytes = buffer_bytes(input, count, width, inputs, name, "sendbuff")?;
    let output_bytes = buffer_bytes(output, count, width, outputs, name, "recvbuff")?;
    // In place, the smaller buffer is this rank's block of the larger.
    let own = |smaller: usize, larger: usize| if smaller < larger { rank * smaller } else { 0 };
    let (input_shift, output_shift) =
        (own(input_bytes, output_bytes), own(output_bytes, input_bytes));
    if let Size::InPlace(_) = size {
        (input, output) = (input.wrapping_add(input_shift), output.wrapping_add(output_shift));
    }
    let (from, to) = (input.addr(), output.addr());
    if from.max(to) < (from + input_bytes).min(to + output_bytes)
        && from + output_shift != to + input_shift
    {
        let rule = match inputs.cmp(&outputs) {
            std::cmp::Ordering::Less => "sendbuff is this rank's block of recvbuff",
            std::cmp::Ordering::Equal => "they are equal",
            std::cmp::Ordering::Greater => "recvbuff is this rank's block of sendbuff",
        };
        return Err(refuse(
            name,
            format_args!("sendbuff and recvbuff partly overlap; in place, {rule}"),
        ));
    }
    operation.count = count;
    operation.input = if inputs == 0 { ptr::null() } else { input };
    operation.output = if outputs == 0 { ptr::null_mut() } else { output };
    Ok(())
}

/// The count that fits slices given as (length, blocks, name), whose items have `item` bytes.
fn count_of(
    call: &str,
    ranks: usize,
    slices: &[(usize, usize, &str)],
    item: usize,
    width: usize,
) -> Result<usize> {
    let mut used = slices.iter().copied().filter(|slice| slice.1 > 0);
    let Some((len, blocks, name)) = used.next() else { return Ok(0) };
    let count = len * item / blocks / width;
    // An element need not be a whole number of items, but a block must be.
    if count * blocks * width != len * item || len % blocks != 0 {
        return Err(refuse(
            call,
            format_args!(
                "{name} has {len} items, which do not make {blocks} equal blocks of whole elements"
            ),
        ));
    }
    match used
        .next()
        .map(|(other, others, name)| (other, (len / blocks).saturating_mul(others), name))
    {
        Some((other, expected, other_name)) if other != expected => Err(refuse(
            call,
            format_args!(
                "{other_name} has {other} items; with {len} in {name} and {ranks} ranks, it needs {expected}"
            ),
        )),
        _ => Ok(count),
    }
}

#[inline(always)]
pub(super) fn is_with_self(work: &Work, rank: usize) -> bool {
    matches!(work, Work::Send(transfer) | Work::Receive(transfer) if transfer.peer == Some(rank))
}

/// Joins each of a rank's sends to itself with its receive, which the same group must hold.
pub(super) fn pair_with_self(works: Vec<Work>, rank: usize) -> Result<Vec<Work>> {
    if !works.iter().any(|work| is_with_self(work, rank)) {
        return Ok(works);
    }
    let (mut sends, mut others) = (MatchQueue::default(), Vec::new());
    for work in works {
        match work {
            Work::Send(send) if send.peer == Some(rank) => sends.push(send.tag.into(), None, send),
            other => others.push(other),
        }
    }
    let alone = |call: &str, other: &str| {
        Error::usage(format!(
            "{call}: peer is this rank ({rank}), so the same group must hold the matching {other}"
        ))
    };
    let pair = |work: Work| match work {
        Work::Receive(receive) if receive.peer.is_none_or(|peer| peer == rank) => {
            match sends.take(receive.tag.into(), None) {
                Some(send) if send.content().matches(receive.content()) => {
                    Ok(Work::Local(send, receive))
                }
                Some(send) => Err(Error::usage(format!(
                    "rank {rank} sends itself {}, and receives {}",
                    send.content(),
                    receive.content()
                ))),
                None if receive.peer.is_none() => Ok(Work::Receive(receive)),
                None => Err(alone("recv", "send")),
            }
        }
        other => Ok(other),
    };
    let works = others.into_iter().map(pair).collect::<Result<_>>()?;
    if sends.is_empty() { Ok(works) } else { Err(alone("send", "recv")) }
}
