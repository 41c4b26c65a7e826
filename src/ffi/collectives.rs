//! The collectives of one size.

use super::group::Progress;
use super::registry::Comm;
use super::thread::Thread;
use super::{RawDataType, RawRedOp, collrsComm_t, collrsResult_t, datatype, group};
use crate::comm::Size;
use crate::types::Collective::{self, *};
use crate::{Call, DataType, ReduceOp, Result, Stream};
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

/// A `cudaStream_t` or `CUstream`. A call on device, managed or pinned memory runs in its order, and
/// returns at once; see `collrsCommUsesCuda`. A call on ordinary host memory ignores it. With such a
/// buffer, or pinned ones and NULL, the result is there when the call or outermost group end returns.
pub type collrsStream_t = *mut c_void;

/// Runs the call that `describe` makes, or queues it in the open group.
///
/// # Safety
/// As for `Communicator::run_on`.
pub(super) unsafe fn submit(
    name: &str,
    comm: collrsComm_t,
    stream: collrsStream_t,
    describe: impl FnOnce(&Comm) -> Result<Call<'static>>,
) -> collrsResult_t {
    group::guard_call(name, || {
        let comm = Comm::ready(comm)?;
        // SAFETY: promised by the caller.
        unsafe { submit_call(&comm, describe(&comm)?, stream) }.map(|()| Progress::Done)
    })
}

/// # Safety
/// As for [`submit`].
#[inline(never)]
pub(super) unsafe fn submit_call(
    comm: &Comm,
    call: Call<'static>,
    stream: collrsStream_t,
) -> Result<()> {
    let stream = Some(Stream(stream));
    // SAFETY: promised by the caller.
    unsafe {
        if group::is_open() {
            group::add_call(comm, call, stream)
        } else {
            comm.inner.run_on(call, stream)
        }
    }
}

/// [`submit`] for a collective of one size. `KIND` is its code, which as a constant folds most of the
/// checks away.
///
/// # Safety
/// As there.
#[inline(always)]
unsafe fn collective<const KIND: i32>(
    name: &str,
    (send, recv, count): (*const c_void, *mut c_void, usize),
    (datatype, op, root): (RawDataType, RawRedOp, c_int),
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    group::guard_call(
        name,
        #[inline(always)]
        move || {
            let kind = const { Collective::from_code(KIND).unwrap() };
            let (thread, comm) = (Thread::current(), Comm::ready(comm)?);
            let (dtype, any_type) =
                (datatype::parse(datatype)?, !kind.reduces() && thread.in_nccl_call.get());
            let builtin = if kind.reduces() { ReduceOp::from_code(op) } else { None };
            let (send, recv) = (send.cast(), recv.cast());
            // SAFETY: promised by the caller.
            unsafe {
                if let Some(host) = comm.inner.on_host()
                    && builtin.is_some() == kind.reduces()
                    && thread.depth.get() == 0
                {
                    let (buffers, stream) =
                        ((send, recv, Size::Count(count)), Some(Stream(stream)));
                    host.run_collective(
                        kind,
                        buffers,
                        (dtype, any_type),
                        (builtin, root.into()),
                        stream,
                    )?;
                } else {
                    let op = if kind.reduces() { Some(comm.operators.get(op)?) } else { None };
                    let mut call = Call::raw(kind, send, recv, count, dtype, op, root);
                    call.matches_any_type = any_type;
                    submit_call(&comm, call, stream)?;
                }
            }
            Ok(Progress::Done)
        },
    )
}

/// Reduces every rank's `count` elements into every rank's `recvbuff`; all get the same bits.
/// In place when `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsAllReduce(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    op: RawRedOp,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe {
        collective::<{ AllReduce.code() }>(
            "collrsAllReduce",
            (sendbuff, recvbuff, count),
            (datatype, op, 0),
            comm,
            stream,
        )
    }
}

/// Copies `count` elements from the root's `sendbuff` to every rank's `recvbuff`. Other ranks'
/// `sendbuff` is unused. In place when `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsBroadcast(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    root: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe {
        collective::<{ Broadcast.code() }>(
            "collrsBroadcast",
            (sendbuff, recvbuff, count),
            (datatype, 0, root),
            comm,
            stream,
        )
    }
}

/// `collrsBroadcast` in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsBcast(
    buff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    root: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe {
        collective::<{ Broadcast.code() }>(
            "collrsBcast",
            (buff, buff, count),
            (datatype, 0, root),
            comm,
            stream,
        )
    }
}

/// Reduces every rank's `count` elements into the root's `recvbuff`. Other ranks' `recvbuff` is
/// unused. In place when `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsReduce(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    op: RawRedOp,
    root: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe {
        collective::<{ Reduce.code() }>(
            "collrsReduce",
            (sendbuff, recvbuff, count),
            (datatype, op, root),
            comm,
            stream,
        )
    }
}

/// Puts rank `i`'s `sendcount` elements at element `i * sendcount` of every rank's `recvbuff`.
/// In place when `sendbuff == recvbuff + rank * sendcount`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsAllGather(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    sendcount: usize,
    datatype: RawDataType,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe {
        collective::<{ AllGather.code() }>(
            "collrsAllGather",
            (sendbuff, recvbuff, sendcount),
            (datatype, 0, 0),
            comm,
            stream,
        )
    }
}

/// Reduces every rank's `nranks * recvcount` elements, and gives rank `i` the `recvcount` results
/// from element `i * recvcount` on. In place when `recvbuff == sendbuff + rank * recvcount`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsReduceScatter(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    recvcount: usize,
    datatype: RawDataType,
    op: RawRedOp,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe {
        collective::<{ ReduceScatter.code() }>(
            "collrsReduceScatter",
            (sendbuff, recvbuff, recvcount),
            (datatype, op, 0),
            comm,
            stream,
        )
    }
}

/// Both buffers hold a block of `count` elements for each rank. Block `j` of rank `i`'s `sendbuff`
/// becomes block `i` of rank `j`'s `recvbuff`. In place when `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsAlltoAll(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe {
        collective::<{ AllToAll.code() }>(
            "collrsAlltoAll",
            (sendbuff, recvbuff, count),
            (datatype, 0, 0),
            comm,
            stream,
        )
    }
}

/// Puts rank `i`'s `count` elements at element `i * count` of the root's `recvbuff`. Other ranks'
/// `recvbuff` is unused. In place when `sendbuff == recvbuff + root * count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsGather(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    root: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe {
        collective::<{ Gather.code() }>(
            "collrsGather",
            (sendbuff, recvbuff, count),
            (datatype, 0, root),
            comm,
            stream,
        )
    }
}

/// Gives rank `i` the `count` elements from element `i * count` on of the root's `sendbuff`. Other
/// ranks' `sendbuff` is unused. In place when `recvbuff == sendbuff + root * count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsScatter(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    root: c_int,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe {
        collective::<{ Scatter.code() }>(
            "collrsScatter",
            (sendbuff, recvbuff, count),
            (datatype, 0, root),
            comm,
            stream,
        )
    }
}

/// Returns once every rank has called it. Given a CUDA stream, it holds that back instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsBarrier(
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    let (send, recv, datatype) = (null(), null_mut(), DataType::U8.code());
    // SAFETY: there is no buffer, and the caller answers for its stream.
    unsafe {
        collective::<{ Barrier.code() }>(
            "collrsBarrier",
            (send, recv, 0),
            (datatype, 0, 0),
            comm,
            stream,
        )
    }
}
