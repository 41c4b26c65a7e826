//! Checks a call's arguments, and makes work of it. A refused call leaves no trace.

use super::call::{Call, Kind, Site, Size};
use super::state::Formed;
use crate::engine::{MatchQueue, Operation, Repeat, Transfer, Work};
use crate::error::{Error, Result};
use crate::reduce::Operator;
use crate::types::{Collective, DataType};
use crate::wire::Fingerprint;
use std::fmt::Arguments;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

#[cold]
pub(super) fn refuse(call: &str, why: Arguments) -> Error {
    Error::argument(format!("{call}: {why}"))
}

#[inline(always)]
pub(super) fn rank_below(size: usize, value: i64, call: &str, argument: &str) -> Result<usize> {
    let rank = usize::try_from(value).ok().filter(|rank| *rank < size);
    rank.ok_or_else(|| {
        refuse(call, format_args!("{argument} is {value}; expected a rank from 0 to {}", size - 1))
    })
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
    let bytes = count.checked_mul(width).and_then(|block| block.checked_mul(blocks));
    match bytes.filter(|bytes| {
        isize::try_from(*bytes).is_ok() && start.addr().checked_add(*bytes).is_some()
    }) {
        None => Err(refuse(
            call,
            format_args!("count is {count}, so the size of {argument} in bytes overflows"),
        )),
        Some(1..) if start.is_null() => {
            Err(refuse(call, format_args!("{argument} is NULL, and count is {count}")))
        }
        Some(bytes) => Ok(bytes),
    }
}

#[inline(always)]
fn unmeasured(
    collective: Collective,
    input: *const u8,
    output: *mut u8,
    dtype: DataType,
    op: Option<Operator>,
    root: usize,
) -> Operation {
    let routine = collective.routine();
    Operation {
        routine,
        collective,
        input,
        output,
        count: 0,
        dtype,
        moved_type: None,
        op,
        root,
        varying: None,
        payload: true,
    }
}

impl Call<'_> {
    /// The call as a possible repeat, if it is a plain collective whose buffers are in order.
    #[inline(always)]
    pub(super) fn as_repeat(&self, formed: &Formed) -> Option<Repeat> {
        let Kind::Collective { collective, size, ref op, root } = self.kind else { return None };
        let op = match op {
            None => None,
            Some(Operator::Builtin(op)) => Some(Operator::Builtin(*op)),
            Some(_) => return None,
        };
        let root = if collective.is_rooted() { root as usize } else { 0 };
        let mut operation = ManuallyDrop::new(unmeasured(
            collective,
            self.input,
            self.output,
            self.dtype,
            op,
            root,
        ));
        if root >= formed.size || measure(&mut operation, size, formed.rank, formed.size).is_err() {
            return None;
        }
        into_bytes(&mut operation, self.matches_any_type);
        let Operation { input, output, .. } = *operation;
        Some(Repeat { key: operation.key(formed.rank), input, output })
    }

    #[inline(always)]
    pub(super) fn check(self, formed: &Formed) -> Result<Work> {
        let (rank, ranks) = (formed.rank, formed.size);
        let Self { input, output, dtype, matches_any_type, .. } = self;
        let transfer = |name, data: *const u8, argument, count, peer: Option<i64>, tag: i64| {
            let peer = peer.map(|peer| rank_below(ranks, peer, name, "peer")).transpose()?;
            let tag = tag
                .try_into()
                .map_err(|_| refuse(name, format_args!("tag is {tag}; expected 0 or more")))?;
            let bytes = buffer_bytes(data, count, dtype.size(), 1, name, argument)?;
            let (data, source) = (data.cast_mut(), ptr::null_mut());
            let dtype = (!matches_any_type).then_some(dtype);
            Ok(Transfer {
                data,
                bytes,
                dtype,
                peer,
                tag,
                source,
                options: None,
                progress_flags: None,
            })
        };
        match self.kind {
            Kind::Send { count, peer, tag } => {
                transfer("send", input, "sendbuff", count, Some(peer), tag).map(Work::Send)
            }
            Kind::Receive { count, peer, tag, source } => {
                let transfer = transfer("recv", output, "recvbuff", count, peer, tag)?;
                // Where there is no other rank, any is this one.
                let peer = transfer.peer.or((ranks == 1).then_some(rank));
                Ok(Work::Receive(Transfer { peer, source, ..transfer }))
            }
            Kind::Boxed(call) => {
                call.prepare(Site { rank, ranks, length_limit: formed.length_limit.load(Relaxed) })
            }
            Kind::Collective { collective, size, op, root } => {
                let name = collective.name();
                let root =
                    if collective.is_rooted() { rank_below(ranks, root, name, "root")? } else { 0 };
                if let Some(op) = &op {
                    op.check(dtype).map_err(|error| error.context(name))?;
                }
                let mut operation = unmeasured(collective, input, output, dtype, op, root);
                measure(&mut operation, size, rank, ranks)?;
                into_bytes(&mut operation, matches_any_type);
                Ok(Work::Collective(operation))
            }
        }
    }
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

/// Joins each of a rank's sends to itself with its receive, which the same group must hold.
pub(super) fn pair_with_self(works: Vec<Work>, rank: usize) -> Result<Vec<Work>> {
    let is_own = |work: &Work| matches!(work, Work::Send(transfer) | Work::Receive(transfer) if transfer.peer == Some(rank));
    if !works.iter().any(is_own) {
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
