//! The NCCL calls that collrs does not provide. Each sets the last error, cancels an open group,
//! and touches none of its arguments.

use crate::Error;
use crate::ffi::{RawDataType, RawRedOp, collrsConfig_t, collrsResult_t, collrsUniqueId, group};
use crate::ffi::{collrsComm_t as Comm, collrsStream_t as Stream};
use std::ffi::{c_char, c_int, c_uint, c_void};

/// A pointer to a buffer or struct that the call would read.
type In = *const c_void;
/// A pointer to a buffer or struct that the call would write.
type Out = *mut c_void;
type Window = *mut c_void;
type Parameter = *mut c_void;

/// `ncclTeam_t`.
#[repr(C)]
struct Team {
    size: c_int,
    rank: c_int,
    stride: c_int,
}

/// `ncclMultimemHandle_t`.
#[repr(C)]
struct Multimem(*mut c_void);

const NO_TEAM: Team = Team { size: 0, rank: -1, stride: 1 };

const DEVICE_API: &str = "it belongs to NVIDIA's device API";
const SETTINGS: &str = "collrs reads its settings from the environment alone";

fn refuse(name: &str, reason: &str) -> collrsResult_t {
    group::guard(name, || Err(Error::usage(format!("not supported by collrs: {reason}"))))
}

/// Defines functions that refuse for one reason. Those that do not return a result code name their
/// type, and the value that stands for failure.
macro_rules! refuse {
    ($reason:expr => $($name:ident($($type:ty),*);)*) => {$(
        twins!($name($(_: $type),*) -> collrsResult_t { refuse(stringify!($name), $reason) });
    )*};
    ($reason:expr, $result:ty = $failure:expr => $($name:ident($($type:ty),*);)*) => {$(
        twins!($name($(_: $type),*) -> $result {
            refuse(stringify!($name), $reason);
            $failure
        });
    )*};
}

refuse! { "use the call without Config" =>
    ncclAllReduceConfig(In, Out, usize, RawDataType, RawRedOp, Comm, Stream, In);
    ncclBroadcastConfig(In, Out, usize, RawDataType, c_int, Comm, Stream, In);
    ncclReduceConfig(In, Out, usize, RawDataType, RawRedOp, c_int, Comm, Stream, In);
    ncclAllGatherConfig(In, Out, usize, RawDataType, Comm, Stream, In);
    ncclReduceScatterConfig(In, Out, usize, RawDataType, RawRedOp, Comm, Stream, In);
    ncclAlltoAllConfig(In, Out, usize, RawDataType, Comm, Stream, In);
    ncclGatherConfig(In, Out, usize, RawDataType, c_int, Comm, Stream, In);
    ncclScatterConfig(In, Out, usize, RawDataType, c_int, Comm, Stream, In);
}

refuse! { "use ncclCommInitRankConfig" =>
    ncclCommInitRankScalable(
        *mut Comm, c_int, c_int, c_int, *mut collrsUniqueId, *mut collrsConfig_t
    );
}

refuse! { "buffers are ordinary host memory, and need no registration" =>
    ncclMemAlloc(*mut Out, usize);
    ncclMemFree(Out);
    ncclCommRegister(Comm, Out, usize, *mut Out);
    ncclCommDeregister(Comm, Out);
    ncclCommWindowRegister(Comm, Out, usize, *mut Window, c_int);
    ncclCommWindowDeregister(Comm, Window);
    ncclWinGetUserPtr(Comm, Window, *mut Out);
}

refuse! { "a communicator has no GPU" =>
    ncclCommCuDevice(Comm, *mut c_int);
    ncclCommQueryProperties(Comm, Out);
    ncclCommMemStats(Comm, c_int, *mut u64);
    ncclCommSuspend(Comm, c_int);
    ncclCommResume(Comm);
}

refuse! { "there is no one-sided communication; use ncclSend and ncclRecv" =>
    ncclPutSignal(In, usize, RawDataType, c_int, Window, usize, c_int, c_int, c_uint, Comm, Stream);
    ncclSignal(c_int, c_int, c_int, c_uint, Comm, Stream);
    ncclWaitSignal(c_int, Out, Comm, Stream);
}

refuse! { "traffic is never encrypted" =>
    ncclSetEncryption(In);
}

refuse! { SETTINGS =>
    ncclParamBind(*mut Parameter, *const c_char);
    ncclParamGetI8(Parameter, *mut i8);
    ncclParamGetI16(Parameter, *mut i16);
    ncclParamGetI32(Parameter, *mut i32);
    ncclParamGetI64(Parameter, *mut i64);
    ncclParamGetU8(Parameter, *mut u8);
    ncclParamGetU16(Parameter, *mut u16);
    ncclParamGetU32(Parameter, *mut u32);
    ncclParamGetU64(Parameter, *mut u64);
    ncclParamGetStr(Parameter, *mut *const c_char);
    ncclParamGet(Parameter, Out, c_int, *mut c_int);
    ncclParamGetParameter(*const c_char, *mut *const c_char, *mut c_int);
    ncclParamGetAllParameterKeys(*mut *mut *const c_char, *mut c_int);
}

refuse! { DEVICE_API =>
    ncclDevCommCreate(Comm, In, Out);
    ncclDevCommDestroy(Comm, In);
    ncclGetLsaDevicePointer(Window, usize, c_int, *mut Out);
    ncclGetLsaMultimemDevicePointer(Window, usize, *mut Out);
    ncclGetMultimemDevicePointer(Window, usize, Multimem, *mut Out);
    ncclGetPeerDevicePointer(Window, usize, c_int, *mut Out);
    ncclGetCftDeviceLeInfo(Window, usize, c_int, Team, *mut u32, *mut usize);
    ncclGetMultimemDeviceLeInfo(Window, usize, *mut u32, *mut usize);
    ncclGetPeerDeviceLeInfo(Window, usize, c_int, *mut u32, *mut usize);
    ncclLsaBarrierCreateRequirement(Team, c_int, Out, Out);
    ncclGinBarrierCreateRequirement(Comm, Team, c_int, Out, Out);
    ncclGinInboxA2ACreateRequirement(Team, c_int, c_int, Out, Out);
    ncclGinOutboxCreateRequirement(c_int, c_int, Out, Out);
    ncclLLA2ACreateRequirement(c_int, c_int, Out, Out);
}

refuse! { DEVICE_API, Team = NO_TEAM =>
    ncclTeamWorld(Comm);
    ncclTeamLsa(Comm);
    ncclTeamRail(Comm);
    ncclTeamCft(Comm, c_int);
    ncclTeamCftMultimem(Comm);
}

refuse! { DEVICE_API, c_int = -1 =>
    ncclTeamRankToWorld(Comm, Team, c_int);
    ncclTeamRankToLsa(Comm, Team, c_int);
    ncclLLA2ACalcSlots(c_int, c_int);
}

twins!(ncclParamDumpAll() -> () { refuse("ncclParamDumpAll", SETTINGS); });
twins!(ncclResetDebugInit() -> () { refuse("ncclResetDebugInit", SETTINGS); });

/// The one name that has no twin.
#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {
    refuse("ncclResetDebugInitInternal", SETTINGS);
}

// It stands in for `ncclGroupEnd`, so it closes the group that it cancels.
twins!(ncclGroupSimulateEnd(_: Out) -> collrsResult_t {
    let code = refuse("ncclGroupSimulateEnd", "a group's time is not estimated");
    if group::is_open() {
        group::collrsGroupEnd();
    }
    code
});
