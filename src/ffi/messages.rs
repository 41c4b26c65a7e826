//! Sends and receives.

use super::collectives::{submit, submit_call};
use super::group::{self, Progress};
use super::registry::Comm;
use super::thread::Thread;
use super::{RawDataType, collrsComm_t, collrsResult_t, collrsStream_t, datatype};
use crate::comm::FlaggedMessage;
use crate::engine::{MessageOptions, Transfer};
use crate::{Call, Error, Result, Stream};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// The `peer` of a `collrsRecvTagged` that takes a message from any rank.
pub const COLLRS_ANY_SOURCE: c_int = -1;

/// NCCL's messages have no tag.
const NO_TAG: i32 = 0;

/// [`submit`] for a send or a receive. Only the calls that are `TAGGED` take any source. Under NCCL's
/// names the others match on bytes alone.
///
/// # Safety
/// As there.
#[inline(always)]
unsafe fn message<const IS_SEND: bool, const TAGGED: bool>(
    name: &str,
    (data, count, datatype): (*const c_void, usize, RawDataType),
    (peer, tag, source): (c_int, c_int, *mut c_int),
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    group::guard_call(
        name,
        #[inline(always)]
        move || {
            let (thread, comm) = (Thread::current(), Comm::ready(comm)?);
            let (data, tag, source) =
                if TAGGED { (data.cast(), tag, source) } else { (data.cast(), NO_TAG, null_mut()) };
            let element = (datatype::parse(datatype)?, !TAGGED && thread.in_nccl_call.get());
            let is_any_source = TAGGED && !IS_SEND && peer == COLLRS_ANY_SOURCE;
            // SAFETY: promised by the caller.
            unsafe {
                if let Some(host) = comm.inner.on_host()
                    && host.is_other(peer)
                    && !is_any_source
                {
                    let checked = host.check_message(
                        IS_SEND,
                        (data, count),
                        element,
                        (peer, tag),
                        Stream(stream),
                    );
                    let transfer = Transfer { source, ..checked? };
                    if group::is_open_on(thread) {
                        group::admit(thread, comm.blocking)?;
                        thread.with_calls(
                            #[inline(always)]
                            |calls| calls.add_message(host, IS_SEND, transfer),
                        );
                    } else {
                        host.run_message(IS_SEND, transfer)?;
                    }
                } else {
                    let from = (!is_any_source).then_some(peer);
                    let mut call = match IS_SEND {
                        true => Call::raw_send(data, count, element.0, peer, tag),
                        false => {
                            Call::raw_recv(data.cast_mut(), count, element.0, from, tag, source)
                        }
                    };
                    call.matches_any_type = element.1;
                    submit_call(&comm, call, stream)?;
                }
            }
            Ok(Progress::Done)
        },
    )
}

/// Sends `count` elements to `peer`, whose `collrsRecv` must give the same count and type. Messages
/// to one peer keep their order. It may block until the peer receives, so put sends and receives
/// that depend on each other in one group. A send to self needs its receive in the same group. An
/// empty message counts as one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSend(
    sendbuff: *const c_void,
    count: usize,
    datatype: RawDataType,
    peer: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller keeps the stream and all that the call points to valid until it has ended.
    unsafe {
        message::<true, false>(
            "collrsSend",
            (sendbuff, count, datatype),
            (peer, NO_TAG, null_mut()),
            comm,
            stream,
        )
    }
}

/// Receives the next message from `peer`, which must be `count` elements of `datatype`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsRecv(
    recvbuff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    peer: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller keeps the stream and all that the call points to valid until it has ended.
    unsafe {
        message::<false, false>(
            "collrsRecv",
            (recvbuff, count, datatype),
            (peer, NO_TAG, null_mut()),
            comm,
            stream,
        )
    }
}

/// `collrsSend` with a `tag` of 0 or more, which only a receive with the same tag takes. The tag of
/// `collrsSend` and `collrsRecv` is 0. Messages with one tag from one rank keep their order.
///
/// A send of up to 64 KiB does not wait for its receive while the link has room, and the receiver
/// keeps such messages that it has to read past. A larger send waits, because keeping every message
/// would take unbounded memory. So start it in a group or in the background if its receiver takes
/// another tag first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSendTagged(
    sendbuff: *const c_void,
    count: usize,
    datatype: RawDataType,
    peer: c_int,
    tag: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller keeps the stream and all that the call points to valid until it has ended.
    unsafe {
        message::<true, true>(
            "collrsSendTagged",
            (sendbuff, count, datatype),
            (peer, tag, null_mut()),
            comm,
            stream,
        )
    }
}

/// Receives the next message with `tag` from `peer`, which may be `COLLRS_ANY_SOURCE`. Unless
/// `source` is NULL it gets the sender's rank. It is host memory, and stays valid as long as the buffer.
///
/// There is no wildcard tag. If the count or the type differs from the message's, the communicator
/// fails. A receive from any source fails once every other rank has left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsRecvTagged(
    recvbuff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    peer: c_int,
    tag: c_int,
    source: *mut c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller keeps the stream and all that the call points to valid until it has ended.
    unsafe {
        message::<false, true>(
            "collrsRecvTagged",
            (recvbuff, count, datatype),
            (peer, tag, source),
            comm,
            stream,
        )
    }
}

/// The receive takes any message of at most its size, and leaves the rest of its buffer alone.
pub const COLLRS_MESSAGE_UP_TO: c_int = 1;
/// If the peer has gone or failed, this call alone fails, and the communicator goes on. An abort
/// drops it without failing the peers. It does not wait for earlier work on the same memory. Use it
/// with `collrsExitFailsDependents`, or a death still fails the communicator.
pub const COLLRS_MESSAGE_INDEPENDENT: c_int = 2;
/// The communicator's timeout does not run while only such calls are waiting.
pub const COLLRS_MESSAGE_NO_TIMEOUT: c_int = 4;

fn options(flags: c_int, allowed: c_int, length: *mut usize) -> Result<MessageOptions> {
    if flags & !(allowed | COLLRS_MESSAGE_INDEPENDENT | COLLRS_MESSAGE_NO_TIMEOUT) != 0 {
        return Err(Error::argument(format!("flags is {flags}, with one that this call lacks")));
    }
    Ok(MessageOptions {
        up_to: flags & COLLRS_MESSAGE_UP_TO != 0,
        independent: flags & COLLRS_MESSAGE_INDEPENDENT != 0,
        untimed: flags & COLLRS_MESSAGE_NO_TIMEOUT != 0,
        length,
    })
}

/// `collrsSendTagged` of `bytes` bytes of host memory to another rank, whose receive may give any
/// type. `flags` is 0, or some of `COLLRS_MESSAGE_INDEPENDENT` and `COLLRS_MESSAGE_NO_TIMEOUT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSendFlags(
    sendbuff: *const c_void,
    bytes: usize,
    peer: c_int,
    tag: c_int,
    flags: c_int,
    comm: collrsComm_t,
) -> collrsResult_t {
    let describe = |_: &_| {
        let (data, options) = (sendbuff.cast_mut().cast(), options(flags, 0, null_mut())?);
        let (peer, source) = (Some(peer), null_mut());
        let send = FlaggedMessage { is_send: true, data, bytes, peer, tag, source, options };
        // SAFETY: the caller keeps the buffer valid until the call, or its group, has ended.
        Ok(unsafe { send.into_call() })
    };
    // SAFETY: as above.
    unsafe { submit("collrsSendFlags", comm, null_mut(), describe) }
}

/// `collrsRecvTagged` of `bytes` bytes into host memory from another rank, whose send may give any
/// type. `flags` is 0, or some of the `COLLRS_MESSAGE_` flags. Unless `length` is NULL it gets the
/// message's size in bytes, and like `source` it stays valid as long as the buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsRecvFlags(
    recvbuff: *mut c_void,
    bytes: usize,
    peer: c_int,
    tag: c_int,
    flags: c_int,
    source: *mut c_int,
    length: *mut usize,
    comm: collrsComm_t,
) -> collrsResult_t {
    let describe = |_: &_| {
        let (data, options) = (recvbuff.cast(), options(flags, COLLRS_MESSAGE_UP_TO, length)?);
        let peer = (peer != COLLRS_ANY_SOURCE).then_some(peer);
        let receive = FlaggedMessage { is_send: false, data, bytes, peer, tag, source, options };
        // SAFETY: the caller keeps all three places valid until the call, or its group, has ended.
        Ok(unsafe { receive.into_call() })
    };
    // SAFETY: as above.
    unsafe { submit("collrsRecvFlags", comm, null_mut(), describe) }
}
