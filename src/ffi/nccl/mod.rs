//! NCCL's names. Every one is defined, so that none can bind to NVIDIA's library and be given one
//! of our handles.

use super::config::as_nccl;
use super::result::{catch, guard};
use super::*;
use crate::cuda::Driver;
use crate::logging;
use std::ffi::{c_char, c_int, c_void};

/// Defines a function under NCCL's name, and under that name with a `p` before it.
macro_rules! twins {
    ($name:ident($($parameter:tt: $type:ty),*) -> $result:ty $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> $result $body

        const _: () = {
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn twin($($parameter: $type),*) -> $result $body
        };
    };
}

/// Defines NCCL's functions as ours, each inside a call of `$around`.
macro_rules! forward {
    (within $around:expr; $($name:ident = $ours:ident($($parameter:ident: $type:ty),*);)*) => {$(
        twins!($name($($parameter: $type),*) -> collrsResult_t {
            let ours: unsafe extern "C" fn($($type),*) -> collrsResult_t = $ours;
            // SAFETY: both names have the same contract.
            $around(|| unsafe { ours($($parameter),*) })
        });
    )*};
    ($($functions:tt)*) => {
        forward!(within directly; $($functions)*);
    };
}

mod device;
mod encryption;
mod parameters;
mod refused;

/// The NCCL release whose behaviour the `nccl` names follow. From 2.31 on, clients would pass CUDA
/// events to the per-collective `Config` calls.
const NCCL_VERSION: c_int = 23007;

twins!(ncclGetVersion(version: *mut c_int) -> collrsResult_t {
    guard("ncclGetVersion", || {
        let code = crate::config::nccl_version(&crate::config::environment)?;
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(version, "version")?.write(code.unwrap_or(NCCL_VERSION)) };
        Ok(())
    })
});
twins!(ncclGetErrorString(result: RawResult) -> *const c_char { collrsGetErrorString(result) });
twins!(ncclGetLastError(comm: collrsComm_t) -> *const c_char { collrsGetLastError(comm) });

#[inline(always)]
fn directly(call: impl FnOnce() -> collrsResult_t) -> collrsResult_t {
    call()
}

forward! {
    within as_nccl;
    ncclBroadcast = collrsBroadcast(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        root: c_int, comm: collrsComm_t, stream: collrsStream_t
    );
    ncclBcast = collrsBcast(
        buff: *mut c_void, count: usize, datatype: RawDataType, root: c_int, comm: collrsComm_t,
        stream: collrsStream_t
    );
    ncclAllGather = collrsAllGather(
        sendbuff: *const c_void, recvbuff: *mut c_void, sendcount: usize, datatype: RawDataType,
        comm: collrsComm_t, stream: collrsStream_t
    );
    ncclAlltoAll = collrsAlltoAll(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        comm: collrsComm_t, stream: collrsStream_t
    );
    ncclGather = collrsGather(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        root: c_int, comm: collrsComm_t, stream: collrsStream_t
    );
    ncclScatter = collrsScatter(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        root: c_int, comm: collrsComm_t, stream: collrsStream_t
    );
    ncclSend = collrsSend(
        sendbuff: *const c_void, count: usize, datatype: RawDataType, peer: c_int,
        comm: collrsComm_t, stream: collrsStream_t
    );
    ncclRecv = collrsRecv(
        recvbuff: *mut c_void, count: usize, datatype: RawDataType, peer: c_int, comm: collrsComm_t,
        stream: collrsStream_t
    );
    ncclBroadcastConfig = collrsBroadcastConfig(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        root: c_int, comm: collrsComm_t, stream: collrsStream_t, config: *const collrsCollConfig_t
    );
    ncclAllGatherConfig = collrsAllGatherConfig(
        sendbuff: *const c_void, recvbuff: *mut c_void, sendcount: usize, datatype: RawDataType,
        comm: collrsComm_t, stream: collrsStream_t, config: *const collrsCollConfig_t
    );
    ncclAlltoAllConfig = collrsAlltoAllConfig(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        comm: collrsComm_t, stream: collrsStream_t, config: *const collrsCollConfig_t
    );
    ncclGatherConfig = collrsGatherConfig(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        root: c_int, comm: collrsComm_t, stream: collrsStream_t, config: *const collrsCollConfig_t
    );
    ncclScatterConfig = collrsScatterConfig(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        root: c_int, comm: collrsComm_t, stream: collrsStream_t, config: *const collrsCollConfig_t
    );
    ncclCommSplit = collrsCommSplit(
        comm: collrsComm_t, color: c_int, key: c_int, newcomm: *mut collrsComm_t,
        config: *const collrsConfig_t
    );
    ncclCommShrink = collrsCommShrink(
        comm: collrsComm_t, excludeRanksList: *const c_int, excludeRanksCount: c_int,
        newcomm: *mut collrsComm_t, config: *const collrsConfig_t, shrinkFlags: c_int
    );
}

forward! {
    ncclGetUniqueId = collrsGetUniqueId(uniqueId: *mut collrsUniqueId);
    ncclCommRevoke = collrsCommRevoke(comm: collrsComm_t, revokeFlags: c_int);
    ncclCommGetUniqueId = collrsCommGetUniqueId(comm: collrsComm_t, uniqueId: *mut collrsUniqueId);
    ncclCommCount = collrsCommCount(comm: collrsComm_t, count: *mut c_int);
    ncclCommUserRank = collrsCommUserRank(comm: collrsComm_t, rank: *mut c_int);
    ncclCommGetAsyncError = collrsCommGetAsyncError(
        comm: collrsComm_t, asyncError: *mut collrsResult_t
    );
    ncclCommFinalize = collrsCommFinalize(comm: collrsComm_t);
    ncclCommDestroy = collrsCommDestroy(comm: collrsComm_t);
    ncclCommAbort = collrsCommAbort(comm: collrsComm_t);
    ncclRedOpCreatePreMulSum = collrsRedOpCreatePreMulSum(
        op: *mut RawRedOp, scalar: *const c_void, datatype: RawDataType,
        residence: RawScalarResidence, comm: collrsComm_t
    );
    ncclRedOpDestroy = collrsRedOpDestroy(op: RawRedOp, comm: collrsComm_t);
    ncclGroupStart = collrsGroupStart();
    ncclGroupEnd = collrsGroupEnd();
    ncclAllReduce = collrsAllReduce(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        op: RawRedOp, comm: collrsComm_t, stream: collrsStream_t
    );
    ncclReduce = collrsReduce(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        op: RawRedOp, root: c_int, comm: collrsComm_t, stream: collrsStream_t
    );
    ncclReduceScatter = collrsReduceScatter(
        sendbuff: *const c_void, recvbuff: *mut c_void, recvcount: usize, datatype: RawDataType,
        op: RawRedOp, comm: collrsComm_t, stream: collrsStream_t
    );
}

forward! {
    ncclAllReduceConfig = collrsAllReduceConfig(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        op: RawRedOp, comm: collrsComm_t, stream: collrsStream_t, config: *const collrsCollConfig_t
    );
    ncclReduceConfig = collrsReduceConfig(
        sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: RawDataType,
        op: RawRedOp, root: c_int, comm: collrsComm_t, stream: collrsStream_t,
        config: *const collrsCollConfig_t
    );
    ncclReduceScatterConfig = collrsReduceScatterConfig(
        sendbuff: *const c_void, recvbuff: *mut c_void, recvcount: usize, datatype: RawDataType,
        op: RawRedOp, comm: collrsComm_t, stream: collrsStream_t, config: *const collrsCollConfig_t
    );
    ncclCommCuDevice = collrsCommCuDevice(comm: collrsComm_t, device: *mut c_int);
    ncclCommQueryProperties = collrsCommQueryProperties(
        comm: collrsComm_t, props: *mut collrsCommProperties_t
    );
    ncclMemFree = collrsMemFree(ptr: *mut c_void);
    ncclCommRegister = collrsCommRegister(
        comm: collrsComm_t, buff: *mut c_void, size: usize, handle: *mut *mut c_void
    );
    ncclCommDeregister = collrsCommDeregister(comm: collrsComm_t, handle: *mut c_void);
    ncclCommSuspend = collrsCommSuspend(comm: collrsComm_t, flags: c_int);
    ncclCommResume = collrsCommResume(comm: collrsComm_t);
    ncclCommMemStats = collrsCommMemStats(comm: collrsComm_t, stat: RawMemStat, value: *mut u64);
}

/// NCCL starts CUDA by itself, so its programs may first do so after these calls.
fn with_cuda(call: impl FnOnce() -> collrsResult_t) -> collrsResult_t {
    if let Err(why) = catch(Driver::initialise) {
        logging::init();
        logging::emit!(Info, "buffers must be host memory, as there is no CUDA: {why}");
    }
    as_nccl(call)
}

forward! {
    within with_cuda;
    ncclCommInitRank = collrsCommInitRank(
        comm: *mut collrsComm_t, nranks: c_int, commId: collrsUniqueId, rank: c_int
    );
    ncclCommInitRankConfig = collrsCommInitRankConfig(
        comm: *mut collrsComm_t, nranks: c_int, commId: collrsUniqueId, rank: c_int,
        config: *const collrsConfig_t
    );
    ncclCommInitRankScalable = collrsCommInitRankScalable(
        newcomm: *mut collrsComm_t, nranks: c_int, myrank: c_int, nId: c_int,
        commIds: *const collrsUniqueId, config: *const collrsConfig_t
    );
    ncclCommInitAll = collrsCommInitAll(
        comms: *mut collrsComm_t, ndev: c_int, devlist: *const c_int
    );
    ncclCommGrow = collrsCommGrow(
        comm: collrsComm_t, nRanks: c_int, uniqueId: *const collrsUniqueId, rank: c_int,
        newcomm: *mut collrsComm_t, config: *const collrsConfig_t
    );
    ncclMemAlloc = collrsMemAlloc(ptr: *mut *mut c_void, size: usize);
}
