//! Windows, teams and the host's half of NVIDIA's device API, answered as NCCL answers where the
//! hardware has no symmetric memory: every window is null, and every rank is a team of its own.

use crate::ffi::registry::Comm;
use crate::ffi::result::{catch, guard, report};
use crate::ffi::{RawDataType, collrsComm_t, collrsResult_t, collrsStream_t};
use crate::ffi::{group, memory, required};
use crate::{Error, Result};
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

/// A pointer to a buffer or struct that the call would read.
type In = *const c_void;
/// A pointer to a buffer or struct that the call would write.
type Out = *mut c_void;
type Window = *mut c_void;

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

/// `ncclDevResourceRequirements_t`, which asks for nothing when it is all zeros.
type Requirement = [usize; 7];

/// Every `NCCL_WIN_` flag.
const WINDOW_FLAGS: c_int = 0xf;

twins!(ncclCommWindowRegister(
    comm: collrsComm_t, buff: Out, size: usize, win: *mut Window, flags: c_int
) -> collrsResult_t {
    group::guard("ncclCommWindowRegister", || {
        Comm::ready(comm)?;
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(win, "win")?.write(null_mut()) };
        required(buff, "buff")?;
        if size == 0 {
            return Err(Error::argument("size is zero"));
        }
        if flags & !WINDOW_FLAGS != 0 {
            return Err(Error::argument(format!("winFlags {flags:#x} has an unknown bit")));
        }
        Ok(())
    })
});

twins!(ncclCommWindowDeregister(comm: collrsComm_t, win: Window) -> collrsResult_t {
    guard("ncclCommWindowDeregister", || memory::deregister(comm, win, "win"))
});

twins!(ncclWinGetUserPtr(comm: collrsComm_t, _: Window, out: *mut Out) -> collrsResult_t {
    guard("ncclWinGetUserPtr", || {
        Comm::ready(comm)?;
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(out, "outUserPtr")?.write(null_mut()) };
        Ok(())
    })
});

/// Defines functions that fail with `$error` and touch none of their arguments.
macro_rules! refuse {
    ($guard:path, $error:path, $reason:literal => $($name:ident($($type:ty),*);)*) => {$(
        twins!($name($(_: $type),*) -> collrsResult_t {
            $guard(stringify!($name), || Err($error(concat!("not supported by collrs: ", $reason))))
        });
    )*};
}

refuse! { group::guard, Error::usage, "it belongs to NVIDIA's device API" =>
    ncclDevCommCreate(collrsComm_t, In, Out);
}

refuse! { guard, Error::argument, "no device communicator can have been made" =>
    ncclDevCommDestroy(collrsComm_t, In);
}

refuse! { guard, Error::argument, "there is no symmetric memory, so every window is null" =>
    ncclGetLsaDevicePointer(Window, usize, c_int, *mut Out);
    ncclGetLsaMultimemDevicePointer(Window, usize, *mut Out);
    ncclGetMultimemDevicePointer(Window, usize, Multimem, *mut Out);
    ncclGetPeerDevicePointer(Window, usize, c_int, *mut Out);
    ncclGetCftDeviceLeInfo(Window, usize, c_int, Team, *mut u32, *mut usize);
    ncclGetMultimemDeviceLeInfo(Window, usize, *mut u32, *mut usize);
    ncclGetPeerDeviceLeInfo(Window, usize, c_int, *mut u32, *mut usize);
}

refuse! { group::guard, Error::argument, "one-sided calls are absent; use ncclSend and ncclRecv" =>
    ncclPutSignal(
        In, usize, RawDataType, c_int, Window, usize, c_int, c_int, c_uint, collrsComm_t,
        collrsStream_t
    );
    ncclSignal(c_int, c_int, c_int, c_uint, collrsComm_t, collrsStream_t);
    ncclWaitSignal(c_int, Out, collrsComm_t, collrsStream_t);
}

/// Defines functions that describe a resource for `ncclDevCommCreate`. They succeed on any
/// hardware, and it is that call which tells a program to do without.
macro_rules! requirements {
    ($($name:ident($($type:ty),*);)*) => {$(
        twins!($name($(_: $type,)* _: Out, out: *mut Requirement) -> collrsResult_t {
            // SAFETY: the caller's pointer is valid if it is not null.
            guard(stringify!($name), || required(out, "outReq").map(|out| unsafe { out.write([0; 7]) }))
        });
    )*};
}

requirements! {
    ncclLsaBarrierCreateRequirement(Team, c_int);
    ncclGinBarrierCreateRequirement(collrsComm_t, Team, c_int);
    ncclGinInboxA2ACreateRequirement(Team, c_int, c_int);
    ncclGinOutboxCreateRequirement(c_int, c_int);
    ncclLLA2ACreateRequirement(c_int, c_int);
}

// An element takes a slot for each 8 bytes.
twins!(ncclLLA2ACalcSlots(elements: c_int, size: c_int) -> c_int {
    elements.wrapping_mul(size.wrapping_add(7) / 8)
});

/// Answers from the communicator's world team, or sets the last error and gives `failure`.
fn ask<T>(name: &str, comm: collrsComm_t, failure: T, answer: impl FnOnce(Team) -> T) -> T {
    let world = || -> Result<Team> {
        let comm = &Comm::ready(comm)?.inner;
        Ok(Team { size: comm.size() as c_int, rank: comm.rank() as c_int, stride: 1 })
    };
    catch(world).inspect_err(|error| _ = report(name, error)).map_or(failure, answer)
}

const NO_TEAM: Team = Team { size: 0, rank: 0, stride: 0 };
const ALONE: Team = Team { size: 1, rank: 0, stride: 1 };

/// How far `rank` of `team` lies from this rank.
fn distance(team: &Team, rank: c_int) -> c_int {
    rank.wrapping_sub(team.rank).wrapping_mul(team.stride)
}

twins!(ncclTeamWorld(comm: collrsComm_t) -> Team {
    ask("ncclTeamWorld", comm, NO_TEAM, |world| world)
});
twins!(ncclTeamRail(comm: collrsComm_t) -> Team {
    ask("ncclTeamRail", comm, NO_TEAM, |world| world)
});
twins!(ncclTeamLsa(comm: collrsComm_t) -> Team { ask("ncclTeamLsa", comm, NO_TEAM, |_| ALONE) });
twins!(ncclTeamCft(comm: collrsComm_t, _: c_int) -> Team {
    ask("ncclTeamCft", comm, NO_TEAM, |_| ALONE)
});
twins!(ncclTeamCftMultimem(comm: collrsComm_t) -> Team {
    ask("ncclTeamCftMultimem", comm, NO_TEAM, |_| ALONE)
});
twins!(ncclTeamRankToWorld(comm: collrsComm_t, team: Team, rank: c_int) -> c_int {
    ask("ncclTeamRankToWorld", comm, -1, |world| world.rank.wrapping_add(distance(&team, rank)))
});
twins!(ncclTeamRankToLsa(comm: collrsComm_t, team: Team, rank: c_int) -> c_int {
    ask("ncclTeamRankToLsa", comm, -1, |_| distance(&team, rank))
});
