//! The collectives of one size.

use super::config::typed_by_name;
use super::registry::Comm;
use super::result::{catch_in_callers_mode, report};
use super::{RawDataType, RawRedOp, collrsComm_t, collrsResult_t, datatype, group};
use crate::reduce::Operator;
use crate::types::Collective::{self, *};
use crate::{Call, DataType, ReduceOp, Result, Stream};
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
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
    group::guard(name, || {
        let comm = Comm::ready(comm)?;
        let call = describe(&comm)?;
        let stream = Some(Stream(stream));
        // SAFETY: promised by the caller.
        unsafe {
            if group::is_open() {
                group::add_call(&comm, call, stream)
            } else {
                comm.inner.run_on(call, stream)
            }
        }
    })
}

/// What C passes to a collective of one size. The functions that take this are unsafe: their caller
/// keeps the buffers and the stream valid until the call, or its group, has ended.
#[derive(Clone, Copy)]
struct Arguments {
    send: *const c_void,
    recv: *mut c_void,
    count: usize,
    datatype: RawDataType,
    op: Option<RawRedOp>,
    root: c_int,
}

impl Arguments {
    #[inline(always)]
    unsafe fn call(self, kind: Collective, dtype: DataType, op: Option<Operator>) -> Call<'static> {
        // SAFETY: the C caller's promise.
        let call = unsafe {
            Call::raw(kind, self.send.cast(), self.recv.cast(), self.count, dtype, op, self.root)
        };
        if kind.reduces() || kind == Barrier { call } else { typed_by_name(call) }
    }
}

/// Most calls are like an earlier one, and need few of the checks. `KIND` is the collective's code:
/// as a constant, it folds most of the rest away.
#[inline(always)]
unsafe fn collective<const KIND: i32>(
    name: &str,
    arguments: Arguments,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    let kind = || const { Collective::from_code(KIND).unwrap() };
    // SAFETY: promised by the caller.
    match catch_in_callers_mode(|| unsafe { repeat(kind(), &arguments, comm, stream) }.transpose())
    {
        Ok(Some(())) => collrsResult_t::collrsSuccess,
        // SAFETY: as above.
        Ok(None) => unsafe { first_time(name, kind(), &arguments, comm, stream) },
        Err(error) => report(name, &error),
    }
}

#[inline(always)]
unsafe fn repeat(
    kind: Collective,
    arguments: &Arguments,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> Option<Result<()>> {
    let comm = Comm::get(comm).filter(|comm| comm.is_ready() && !group::is_open())?;
    let op = match arguments.op.filter(|_| kind.reduces()) {
        Some(op) => Some(Operator::Builtin(ReduceOp::from_code(op)?)),
        None => None,
    };
    // SAFETY: promised by the caller.
    let call = unsafe { arguments.call(kind, DataType::from_code(arguments.datatype)?, op) };
    // SAFETY: as above.
    unsafe { comm.inner.repeat(&ManuallyDrop::new(call), Some(Stream(stream))) }
}

#[inline(never)]
unsafe fn first_time(
    name: &str,
    kind: Collective,
    arguments: &Arguments,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    let describe = |comm: &Comm| {
        let dtype = datatype::parse(arguments.datatype)?;
        let op = arguments.op.map(|op| comm.operators.get(op)).transpose()?;
        // SAFETY: promised by the caller.
        Ok(unsafe { arguments.call(kind, dtype, op) })
    };
    // SAFETY: the caller's stream is valid, and its buffers stay so until that has passed the call.
    unsafe { submit(name, comm, stream, describe) }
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
    let arguments =
        Arguments { send: sendbuff, recv: recvbuff, count, datatype, op: Some(op), root: 0 };
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe { collective::<{ AllReduce.code() }>("collrsAllReduce", arguments, comm, stream) }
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
    let arguments = Arguments { send: sendbuff, recv: recvbuff, count, datatype, op: None, root };
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe { collective::<{ Broadcast.code() }>("collrsBroadcast", arguments, comm, stream) }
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
    let arguments = Arguments { send: buff, recv: buff, count, datatype, op: None, root };
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe { collective::<{ Broadcast.code() }>("collrsBcast", arguments, comm, stream) }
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
    let arguments =
        Arguments { send: sendbuff, recv: recvbuff, count, datatype, op: Some(op), root };
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe { collective::<{ Reduce.code() }>("collrsReduce", arguments, comm, stream) }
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
    let arguments =
        Arguments { send: sendbuff, recv: recvbuff, count: sendcount, datatype, op: None, root: 0 };
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe { collective::<{ AllGather.code() }>("collrsAllGather", arguments, comm, stream) }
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
    let arguments = Arguments {
        send: sendbuff,
        recv: recvbuff,
        count: recvcount,
        datatype,
        op: Some(op),
        root: 0,
    };
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe {
        collective::<{ ReduceScatter.code() }>("collrsReduceScatter", arguments, comm, stream)
    }
}

/// Both buffers hold a block of `count` elements for each rank. Block `j` of rank `i`'s `sendbuff`
/// becomes block `i` of rank `j`'s `recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsAlltoAll(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: RawDataType,
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    let arguments =
        Arguments { send: sendbuff, recv: recvbuff, count, datatype, op: None, root: 0 };
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe { collective::<{ AllToAll.code() }>("collrsAlltoAll", arguments, comm, stream) }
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
    let arguments = Arguments { send: sendbuff, recv: recvbuff, count, datatype, op: None, root };
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe { collective::<{ Gather.code() }>("collrsGather", arguments, comm, stream) }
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
    let arguments = Arguments { send: sendbuff, recv: recvbuff, count, datatype, op: None, root };
    // SAFETY: the caller answers for its buffers and its stream.
    unsafe { collective::<{ Scatter.code() }>("collrsScatter", arguments, comm, stream) }
}

/// Returns once every rank has called it. Given a CUDA stream, it holds that back instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsBarrier(
    comm: collrsComm_t,
    stream: collrsStream_t,
) -> collrsResult_t {
    let (send, recv, datatype) = (null(), null_mut(), DataType::U8.code());
    let arguments = Arguments { send, recv, count: 0, datatype, op: None, root: 0 };
    // SAFETY: there is no buffer, and the caller answers for its stream.
    unsafe { collective::<{ Barrier.code() }>("collrsBarrier", arguments, comm, stream) }
}
