//! The calls whose lengths only the sender knows, and the object that holds their results.

use super::collectives::submit;
use super::handle::{MOST_HANDLES, Table, Use};
use super::registry::Comm;
use super::result::guard;
use super::{array, collrsComm_t, collrsResult_t, collrsStream_t, required};
use crate::comm::{Bytes, Sink};
use crate::{Blobs, Call, Error, Result};
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

/// What a result's handle points to, as far as C knows.
pub struct collrsBlobs {}

/// The byte strings that a call received, valid until `collrsBlobsFree`, even if the communicator
/// is gone. They lie back to back, from an address that is aligned as `malloc`'s are.
///
/// A call sets its `*result` to NULL at once, and to a new object when it succeeds. In a group,
/// `result` must stay valid as long as the buffers. If a rank cannot allocate its result, it gets
/// `collrsSystemError`, and the communicator fails on every rank.
pub type collrsBlobs_t = *mut collrsBlobs;

static RESULTS: Table<Blobs, MOST_HANDLES> = Table::new();

fn unknown(handle: collrsBlobs_t) -> Error {
    Error::argument(format!("blobs {handle:p} is null, was freed, or is not a result"))
}

fn find(handle: collrsBlobs_t) -> Result<Use<'static, Blobs, MOST_HANDLES>> {
    RESULTS.get(handle.addr() as u64).ok_or_else(|| unknown(handle))
}

/// Clears `*result`, and gives what will fill it.
///
/// # Safety
/// `result` is null, or valid until the call has finished.
unsafe fn sink(result: *mut collrsBlobs_t) -> Result<Sink> {
    let place = required(result, "result")?;
    // SAFETY: the caller promises it, for any thread.
    unsafe {
        place.write(ptr::null_mut());
        Ok(Sink::new(move |blobs| {
            let held = RESULTS.insert(blobs).ok_or_else(|| {
                Error::usage("this process has no room for another result; free some")
            })?;
            place.write(ptr::without_provenance_mut(held.handle() as usize));
            Ok(())
        }))
    }
}

/// Gives every rank the root's `bytes` bytes, as the one blob of `*result`. Other ranks' `sendbuff`
/// and `bytes` are unused. A root that wants no copy passes NULL for `result`. An allreduce of 40
/// bytes goes before the payload.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsBroadcastBytes(
    sendbuff: *const c_void,
    bytes: usize,
    result: *mut collrsBlobs_t,
    root: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller keeps `result` valid until the call, or its group, has ended.
    let sink = unsafe { sink(result) };
    let describe = |_: &Comm| {
        let data = Bytes { start: sendbuff.cast(), len: bytes };
        // SAFETY: so too the buffer.
        Ok(unsafe { Call::raw_broadcast_bytes(data, root, sink.ok()) })
    };
    // SAFETY: the caller's stream is valid, and its buffers stay so until that has passed the call.
    unsafe { submit("collrsBroadcastBytes", comm, stream, describe) }
}

/// Gives every rank a `*result` whose blob `i` is rank `i`'s `bytes` bytes. The lengths may differ,
/// and may be zero. An allgather of 16 bytes a rank goes before the payload.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsAllGatherBytes(
    sendbuff: *const c_void,
    bytes: usize,
    result: *mut collrsBlobs_t,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller keeps `result` valid until the call, or its group, has ended.
    let sink = unsafe { sink(result) };
    let describe = |_: &Comm| {
        let data = Bytes { start: sendbuff.cast(), len: bytes };
        // SAFETY: so too the buffer.
        Ok(unsafe { Call::raw_all_gather_bytes(data, sink?) })
    };
    // SAFETY: the caller's stream is valid, and its buffers stay so until that has passed the call.
    unsafe { submit("collrsAllGatherBytes", comm, stream, describe) }
}

/// Sends `counts[i]` messages to `destinations[i]`, and receives all that `sources` send this rank.
/// `messages` and `lengths` describe the first destination's messages, then the second's, and so on.
/// `*result` has a blob for each message received: in the order of `sources`, and each rank's in
/// the order sent. The arrays are read before the call returns, even in a group.
///
/// All ranks make the call. A rank lists another as a source exactly if the other lists it as a
/// destination, with or without messages; otherwise all get `collrsInvalidUsage`, with a text that
/// names such a pair, and the communicator stays usable. A rank may list itself.
///
/// A peer that is out of range or listed twice is refused. An allreduce of 40 bytes and two rounds
/// among neighbours go before the payload. Apart from that allreduce, time and memory follow a
/// rank's neighbours and messages, and not the size of the job. For that, the lists are compared by
/// a 64-bit checksum, which misses a disagreement once in 2^64.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSparseAlltoAll(
    destinations: *const c_int,
    ndestinations: usize,
    counts: *const usize,
    messages: *const *const c_void,
    lengths: *const usize,
    sources: *const c_int,
    nsources: usize,
    result: *mut collrsBlobs_t,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller keeps `result` valid until the call, or its group, has ended.
    let sink = unsafe { sink(result) };
    let describe = |_: &Comm| {
        // SAFETY: the caller's arrays are valid now, and its messages until the call has ended.
        unsafe {
            let destinations = array(destinations, ndestinations, "destinations")?;
            let counts = array(counts, ndestinations, "counts")?;
            let total = counts.iter().copied().fold(0, usize::saturating_add);
            let messages = array(messages, total, "messages")?.iter();
            let messages = messages.zip(array(lengths, total, "lengths")?);
            Ok(Call::raw_sparse_all_to_all(
                destinations.iter().zip(counts).map(|(&to, &count)| (to.into(), count)).collect(),
                messages.map(|(start, &len)| Bytes { start: start.cast(), len }).collect(),
                array(sources, nsources, "sources")?.iter().map(|&from| from.into()).collect(),
                sink?,
            ))
        }
    };
    // SAFETY: the caller's stream is valid, and its buffers stay so until that has passed the call.
    unsafe { submit("collrsSparseAlltoAll", comm, stream, describe) }
}

/// Stores the number of blobs, empty ones too, in `*count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsBlobsCount(
    blobs: collrsBlobs_t,
    count: *mut usize,
) -> collrsResult_t {
    guard("collrsBlobsCount", || {
        let len = find(blobs)?.len();
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(count, "count")?.write(len) };
        Ok(())
    })
}

/// Stores the address, the length and the sender of blob `index`. Any of the three pointers may be
/// NULL. The address is never NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsBlobsGet(
    blobs: collrsBlobs_t,
    index: usize,
    data: *mut *const c_void,
    bytes: *mut usize,
    source: *mut c_int,
) -> collrsResult_t {
    guard("collrsBlobsGet", || {
        let blobs = find(blobs)?;
        let (sender, blob) = blobs.get(index).ok_or_else(|| {
            Error::argument(format!("index is {index}, and there are {} blobs", blobs.len()))
        })?;
        // SAFETY: the caller's pointers are valid if they are not null.
        unsafe {
            NonNull::new(data).inspect(|data| data.write(blob.as_ptr().cast()));
            NonNull::new(bytes).inspect(|bytes| bytes.write(blob.len()));
            NonNull::new(source).inspect(|source| source.write(sender as c_int));
        }
        Ok(())
    })
}

/// Frees a result and its bytes. NULL is accepted.
#[unsafe(no_mangle)]
pub extern "C" fn collrsBlobsFree(blobs: collrsBlobs_t) -> collrsResult_t {
    guard("collrsBlobsFree", || {
        if blobs.is_null() || find(blobs)?.close() { Ok(()) } else { Err(unknown(blobs)) }
    })
}

/// Sets the most bytes in one blob or message of this rank's later `collrsBroadcastBytes`,
/// `collrsAllGatherBytes` and `collrsSparseAlltoAll`. It is 1 GiB at first, and a split inherits
/// it. A length above the least of the ranks' limits gives `collrsInvalidArgument` on every rank,
/// before memory is allocated for it, and the communicator stays usable. The limit is on each
/// length, and not on their sum.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommSetLengthLimit(comm: collrsComm_t, bytes: usize) -> collrsResult_t {
    guard("collrsCommSetLengthLimit", || {
        Comm::ready(comm)?.inner.set_length_limit(bytes);
        Ok(())
    })
}

/// Stores this rank's length limit in `*bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommGetLengthLimit(
    comm: collrsComm_t,
    bytes: *mut usize,
) -> collrsResult_t {
    guard("collrsCommGetLengthLimit", || {
        let limit = Comm::ready(comm)?.inner.length_limit();
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(bytes, "bytes")?.write(limit) };
        Ok(())
    })
}
