//! The collectives whose blocks differ in size.

use super::collectives::submit;
use super::registry::Comm;
use super::{RawDataType, RawRedOp, array, collrsComm_t, collrsResult_t, collrsStream_t, datatype};
use crate::comm::Side;
use crate::plan::Extent;
use crate::types::Collective;
use crate::{Call, Error, Result};
use std::ffi::{c_int, c_void};

/// A buffer with a block for each rank. `name` begins its parameters' names.
///
/// # Safety
/// Each array is null, or has an entry for each rank.
unsafe fn blocks(
    buffer: *const c_void,
    (counts, offsets): (*const usize, *const usize),
    comm: &Comm,
    name: &str,
) -> Result<Side> {
    let ranks = comm.inner.size();
    // SAFETY: the caller promises it.
    let (counts, offsets) = unsafe {
        (
            array(counts, ranks, format_args!("{name}counts"))?,
            (!offsets.is_null()).then(|| std::slice::from_raw_parts(offsets, ranks)),
        )
    };
    let (mut blocks, mut end) = (Vec::with_capacity(ranks), 0_usize);
    for (rank, &count) in counts.iter().enumerate() {
        let offset = offsets.map_or(end, |offsets| offsets[rank]);
        end = offset.checked_add(count).ok_or_else(|| {
            Error::argument(format!(
                "{name}counts[{rank}] is {count}, which overflows from {offset}"
            ))
        })?;
        blocks.push(Extent { offset, count });
    }
    Ok(Side::raw(buffer.cast(), blocks))
}

/// # Safety
/// As for [`blocks`], on the root.
unsafe fn root_blocks(
    buffer: *const c_void,
    arrays: (*const usize, *const usize),
    comm: &Comm,
    name: &str,
    root: c_int,
) -> Result<Side> {
    if usize::try_from(root) != Ok(comm.inner.rank()) {
        return Ok(Side::raw(std::ptr::null(), Vec::new()));
    }
    // SAFETY: the caller promises it.
    unsafe { blocks(buffer, arrays, comm, name) }
}

/// Puts rank `i`'s `sendcount` elements, which must be `recvcounts[i]`, at element `recvoffsets[i]`
/// of every rank's `recvbuff`. In place when `sendbuff == recvbuff + recvoffsets[rank]`.
///
/// In every call whose name ends in V, the arrays have an entry for each rank, and are read before
/// the call returns, even in a group. NULL offsets put the blocks back to back. Blocks may be empty,
/// leave gaps and lie in any order, but those that are written may not overlap.
///
/// Sizes that overflow are refused, and so are different counts for this rank's own block in its
/// two buffers. If two ranks disagree on the count of a block between them, the communicator fails
/// with an error that names both. A rank that only sent may see that in a later call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsAllGatherV(
    sendbuff: *const c_void,
    sendcount: usize,
    recvbuff: *mut c_void,
    recvcounts: *const usize,
    recvoffsets: *const usize,
    datatype: RawDataType,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    let describe = |comm: &Comm| {
        let dtype = datatype::parse(datatype)?;
        let send = Side::raw_whole(sendbuff.cast(), sendcount);
        // SAFETY: the caller's arrays are valid now, and its buffers until the call has ended.
        unsafe {
            let recv = blocks(recvbuff, (recvcounts, recvoffsets), comm, "recv")?;
            Ok(Call::raw_varying(Collective::AllGather, (send, recv), dtype, None, 0))
        }
    };
    // SAFETY: the caller's stream is valid, and its buffers stay so until that has passed the call.
    unsafe { submit("collrsAllGatherV", comm, stream, describe) }
}

/// Gives rank `i`, whose `recvcount` must be `sendcounts[i]`, the reduction of every rank's
/// `sendcounts[i]` elements from `sendoffsets[i]` on. In place when
/// `recvbuff == sendbuff + sendoffsets[rank]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsReduceScatterV(
    sendbuff: *const c_void,
    sendcounts: *const usize,
    sendoffsets: *const usize,
    recvbuff: *mut c_void,
    recvcount: usize,
    datatype: RawDataType,
    op: RawRedOp,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    let describe = |comm: &Comm| {
        let (dtype, op) = (datatype::parse(datatype)?, Some(comm.operators.get(op)?));
        let recv = Side::raw_whole(recvbuff.cast(), recvcount);
        // SAFETY: the caller's arrays are valid now, and its buffers until the call has ended.
        unsafe {
            let send = blocks(sendbuff, (sendcounts, sendoffsets), comm, "send")?;
            Ok(Call::raw_varying(Collective::ReduceScatter, (send, recv), dtype, op, 0))
        }
    };
    // SAFETY: the caller's stream is valid, and its buffers stay so until that has passed the call.
    unsafe { submit("collrsReduceScatterV", comm, stream, describe) }
}

/// Puts rank `i`'s `sendcount` elements, which must be `recvcounts[i]`, at element `recvoffsets[i]`
/// of the root's `recvbuff`. Other ranks' `recvbuff` and arrays are unused. In place when
/// `sendbuff == recvbuff + recvoffsets[root]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsGatherV(
    sendbuff: *const c_void,
    sendcount: usize,
    recvbuff: *mut c_void,
    recvcounts: *const usize,
    recvoffsets: *const usize,
    datatype: RawDataType,
    root: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    let describe = |comm: &Comm| {
        let dtype = datatype::parse(datatype)?;
        let send = Side::raw_whole(sendbuff.cast(), sendcount);
        // SAFETY: the caller's arrays are valid now, and its buffers until the call has ended.
        unsafe {
            let recv = root_blocks(recvbuff, (recvcounts, recvoffsets), comm, "recv", root)?;
            Ok(Call::raw_varying(Collective::Gather, (send, recv), dtype, None, root.into()))
        }
    };
    // SAFETY: the caller's stream is valid, and its buffers stay so until that has passed the call.
    unsafe { submit("collrsGatherV", comm, stream, describe) }
}

/// Gives rank `i`, whose `recvcount` must be `sendcounts[i]`, the elements from `sendoffsets[i]` on
/// of the root's `sendbuff`. Other ranks' `sendbuff` and arrays are unused. In place when
/// `recvbuff == sendbuff + sendoffsets[root]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsScatterV(
    sendbuff: *const c_void,
    sendcounts: *const usize,
    sendoffsets: *const usize,
    recvbuff: *mut c_void,
    recvcount: usize,
    datatype: RawDataType,
    root: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    let describe = |comm: &Comm| {
        let dtype = datatype::parse(datatype)?;
        let recv = Side::raw_whole(recvbuff.cast(), recvcount);
        // SAFETY: the caller's arrays are valid now, and its buffers until the call has ended.
        unsafe {
            let send = root_blocks(sendbuff, (sendcounts, sendoffsets), comm, "send", root)?;
            Ok(Call::raw_varying(Collective::Scatter, (send, recv), dtype, None, root.into()))
        }
    };
    // SAFETY: the caller's stream is valid, and its buffers stay so until that has passed the call.
    unsafe { submit("collrsScatterV", comm, stream, describe) }
}

/// Block `j` of rank `i`'s `sendbuff` becomes block `i` of rank `j`'s `recvbuff`, and the two must
/// have the same count. A block is in place if it is the same memory in both buffers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsAlltoAllV(
    sendbuff: *const c_void,
    sendcounts: *const usize,
    sendoffsets: *const usize,
    recvbuff: *mut c_void,
    recvcounts: *const usize,
    recvoffsets: *const usize,
    datatype: RawDataType,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    let describe = |comm: &Comm| {
        let dtype = datatype::parse(datatype)?;
        // SAFETY: the caller's arrays are valid now, and its buffers until the call has ended.
        unsafe {
            let send = blocks(sendbuff, (sendcounts, sendoffsets), comm, "send")?;
            let recv = blocks(recvbuff, (recvcounts, recvoffsets), comm, "recv")?;
            Ok(Call::raw_varying(Collective::AllToAll, (send, recv), dtype, None, 0))
        }
    };
    // SAFETY: the caller's stream is valid, and its buffers stay so until that has passed the call.
    unsafe { submit("collrsAlltoAllV", comm, stream, describe) }
}
