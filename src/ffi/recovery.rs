//! The calls that say what is wrong with a communicator, and that go on after it.

use super::formation::{Source, Succession, Verdict};
use super::init::{by_id, init, succeed};
use super::registry::Comm;
use super::result::guard;
use super::{collrsComm_t, collrsConfig_t, collrsResult_t, collrsUniqueId, group, required};
use super::{store, store_ranks};
use crate::{Error, ExitPolicy, Fault, Result};
use std::ffi::{c_int, c_ulonglong};
use std::time::Duration;

/// The only flag of `collrsCommRevoke`.
pub const COLLRS_REVOKE_DEFAULT: c_int = 0;
/// A flag of `collrsCommShrink`: the parent is left as it is.
pub const COLLRS_SHRINK_DEFAULT: c_int = 0;
/// A flag of `collrsCommShrink`: the parent is revoked first.
pub const COLLRS_SHRINK_ABORT: c_int = 1;

/// Why a communicator has stopped working. Later versions may add values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum collrsFault_t {
    /// It has not stopped.
    collrsFaultNone = 0,
    /// Ranks made different calls.
    collrsFaultMismatch = 1,
    /// A rank's process ended without a word, or its host cannot be reached.
    collrsFaultDied = 2,
    /// A rank destroyed its communicator, or exited, while others still needed it.
    collrsFaultLeft = 3,
    /// A rank aborted the communicator.
    collrsFaultAborted = 4,
    /// A rank revoked the communicator.
    collrsFaultRevoked = 5,
    /// Ranks were absent for longer than the timeout.
    collrsFaultTimeout = 6,
    /// A rank ran out of a resource, or met a bug in collrs.
    collrsFaultBroken = 7,
}

pub(super) fn fault_code(fault: Option<Fault>) -> collrsFault_t {
    use collrsFault_t::*;
    match fault {
        None => collrsFaultNone,
        Some(Fault::Mismatch) => collrsFaultMismatch,
        Some(Fault::Died) => collrsFaultDied,
        Some(Fault::Left) => collrsFaultLeft,
        Some(Fault::Aborted) => collrsFaultAborted,
        Some(Fault::Revoked) => collrsFaultRevoked,
        Some(Fault::Timeout) => collrsFaultTimeout,
        Some(Fault::Broken) => collrsFaultBroken,
    }
}

/// Says what this rank knows of the communicator's trouble: why it has stopped, the ranks that this
/// is about together with any others that have died, and the ranks that a wait is held up by, or
/// was when it timed out. Both arrays need room for every rank, and are filled in ascending order.
/// Any output may be NULL. Any thread may call this. While another waits in a call, finding the
/// absent ranks takes about a third of a second.
///
/// The ranks that a fault is about are those that died, left, aborted, revoked or broke, or the two
/// that disagree. A timeout has only absent ranks. After any other fault, the absent ranks are
/// those that hold up a recovery.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommGetFault(
    comm: collrsComm_t,
    fault: *mut collrsFault_t,
    failedRanks: *mut c_int,
    failedCount: *mut c_int,
    absentRanks: *mut c_int,
    absentCount: *mut c_int,
) -> collrsResult_t {
    guard("collrsCommGetFault", || {
        let inner = &Comm::find(comm)?.inner;
        let wants_absent = !absentRanks.is_null() || !absentCount.is_null();
        let diagnosis = if wants_absent { inner.diagnose() } else { inner.diagnose_at_once() }?;
        // SAFETY: the caller's pointers are valid if they are not null, and no list repeats a rank.
        unsafe {
            store(fault, fault_code(diagnosis.fault));
            store_ranks(failedRanks, &diagnosis.failed);
            store(failedCount, diagnosis.failed.len() as c_int);
            store_ranks(absentRanks, &diagnosis.absent);
            store(absentCount, diagnosis.absent.len() as c_int);
        }
        Ok(())
    })
}

/// Stores how many collectives this rank has completed on `comm`, which is also the number of the
/// last. Empty ones count, and so does each split and grow; sends and receives do not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommGetCompleted(
    comm: collrsComm_t,
    completed: *mut c_ulonglong,
) -> collrsResult_t {
    guard("collrsCommGetCompleted", || {
        let count = Comm::find(comm)?.inner.completed();
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(completed, "completed")?.write(count) };
        Ok(())
    })
}

/// Sets how long a call of this rank may wait for a peer before it gives `collrsTimeout`, in place
/// of `COLLRS_TIMEOUT`. Zero is for ever. Any thread may call this. It reaches a collective or a
/// message that is waiting already, and the communicators that are made from `comm` afterwards.
/// When it expires in a collective, ranks that have no timeout get `collrsRemoteError`.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommSetTimeout(comm: collrsComm_t, seconds: f64) -> collrsResult_t {
    guard("collrsCommSetTimeout", || {
        let timeout = Duration::try_from_secs_f64(seconds).map_err(|_| {
            Error::argument(format!("seconds is {seconds}; expected a time, or 0 for no timeout"))
        })?;
        Comm::find(comm)?.inner.set_timeout(timeout)
    })
}

/// Stops the communicator on every rank, and keeps the handle. Any thread may call this, and it
/// waits for no peer. Calls that cannot finish fail, and later ones give `collrsInvalidUsage`.
/// Shrink, recover, destroy and abort remain valid, and split once all ranks have revoked; a
/// finalize or a second revoke is refused. It acts at once, even in a group. NULL is accepted.
///
/// Such a split fails if another rank recovers instead. On a rank that has revoked,
/// `collrsCommGetAsyncError` gives success, which is how an NCCL program learns that the revoke is
/// over; `collrsCommGetFault` still gives the fault.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommRevoke(comm: collrsComm_t, revokeFlags: c_int) -> collrsResult_t {
    group::guard("collrsCommRevoke", || {
        if comm.is_null() {
            return Ok(());
        }
        if revokeFlags != COLLRS_REVOKE_DEFAULT {
            return Err(Error::argument(format!("revokeFlags is {revokeFlags}, not 0")));
        }
        Comm::ready(comm)?.inner.revoke()
    })
}

/// Makes a communicator of all ranks of `comm` but the listed ones, in their order. Only the ranks
/// that stay call, with the same list in any order; the excluded may be alive, stopped or dead, and
/// `comm` may have failed. The list must not be empty or name the caller. Either all callers that
/// survive get the communicator, or none does. `config` and `newcomm` are as in `collrsCommSplit`.
///
/// Callers can differ only if one times out or aborts in the last step. If a rank that should stay
/// has gone, the shrink fails and names it, and another list can be tried. It asks for no quorum.
///
/// Ranks that would wait for each other, because their lists differ or some of them recover, get
/// `collrsInvalidUsage` and can try again. So does a rank that waits for one which has shrunk a
/// failed `comm` without it. A healthy `comm` may be shrunk several times with different lists, so
/// there such a rank counts as late.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommShrink(
    comm: collrsComm_t,
    excludeRanksList: *const c_int,
    excludeRanksCount: c_int,
    newcomm: *mut collrsComm_t,
    config: *const collrsConfig_t,
    shrinkFlags: c_int,
) -> collrsResult_t {
    let succession = |parent: &Comm| {
        if ![COLLRS_SHRINK_DEFAULT, COLLRS_SHRINK_ABORT].contains(&shrinkFlags) {
            return Err(Error::argument(format!("shrinkFlags is {shrinkFlags}, not 0 or 1")));
        }
        if excludeRanksCount < 1 {
            let text = format!("excludeRanksCount {excludeRanksCount} is not positive");
            return Err(Error::argument(text));
        }
        let list = required(excludeRanksList.cast_mut(), "excludeRanksList")?;
        // SAFETY: the caller's list has that many entries.
        let list = unsafe { std::slice::from_raw_parts(list.as_ptr(), excludeRanksCount as usize) };
        let negative = |rank| Error::argument(format!("excludeRanksList has {rank}"));
        let excluded = list.iter().map(|&rank| usize::try_from(rank).map_err(|_| negative(rank)));
        let ranks = parent.inner.all_but(&excluded.collect::<Result<Vec<_>>>()?)?;
        Ok(Succession::Shrink { ranks, revoke: shrinkFlags == COLLRS_SHRINK_ABORT })
    };
    // SAFETY: the caller's pointers are valid if they are not null.
    unsafe { succeed("collrsCommShrink", comm, newcomm, config, succession) }
}

/// A shrink that needs no list. It revokes `comm`, and makes a communicator of the ranks that are
/// left, in their order. A rank is left out if its process has ended, its host was given up, or it
/// has aborted, finalized or destroyed `comm`; every other rank must call. Both ends of a
/// connection that was reset stay in. After a split of the network, the ranks without a quorum get
/// `collrsRemoteError`.
///
/// All get the same answers: `members`, which needs room for every rank of `comm`, gets each new
/// rank's old number, and `*completed` the number of the last collective on `comm` that all of them
/// completed. Both may be NULL, and stay valid as long as `newcomm`. `config` and `newcomm` are as
/// in `collrsCommSplit`.
///
/// Any rank may die during the call. So the new communicator can have lost a rank already; it then
/// fails, and is recovered in its turn.
///
/// A stopped or late rank is waited for, with a warning. With a timeout the call gives
/// `collrsTimeout`, and `collrsCommGetFault` lists the absent ranks. Then call again to go on
/// waiting, kill them and call again, or have all the others shrink without them. A cut path takes
/// up to 7 s to show, so a shorter timeout may expire first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommRecover(
    comm: collrsComm_t,
    newcomm: *mut collrsComm_t,
    config: *const collrsConfig_t,
    members: *mut c_int,
    completed: *mut c_ulonglong,
) -> collrsResult_t {
    // SAFETY: the caller's pointers are valid if they are not null, until the recovery has ended.
    unsafe {
        let succession = |_: &Comm| Ok(Succession::Recover(Verdict::new(members, completed)));
        succeed("collrsCommRecover", comm, newcomm, config, succession)
    }
}

/// Makes the id for one `collrsCommGrow` of `comm`. One member calls this, and hands `*uniqueId` to
/// the newcomers. It is good until that member frees `comm`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommGetUniqueId(
    comm: collrsComm_t,
    uniqueId: *mut collrsUniqueId,
) -> collrsResult_t {
    guard("collrsCommGetUniqueId", || {
        let (comm, out) = (Comm::ready(comm)?, required(uniqueId, "uniqueId")?);
        let internal = bytemuck::cast(comm.inner.unique_id()?.to_bytes());
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { out.write(collrsUniqueId { internal }) };
        Ok(())
    })
}

/// Makes a communicator of `nRanks` ranks: the members of `comm`, which keep their numbers, and
/// newcomers. Members pass `comm` and a `rank` of -1; the one that made `uniqueId` passes it, and
/// the others may pass NULL. Newcomers pass a NULL `comm`, the id, and a `rank` above the members'.
/// Either all members that survive get the new communicator, or none does; `comm` stays usable
/// unless one of its own ranks failed. `*newcomm` is set as by `collrsCommInitRankConfig`, and a
/// member's NULL `config` inherits from `comm`.
///
/// `comm` must be healthy, and its members call this as they would a collective. A newcomer that
/// never comes is waited for until `COLLRS_INIT_TIMEOUT`, or the timeout of `comm`. If the members
/// give up just as a newcomer finishes, its first collective fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommGrow(
    comm: collrsComm_t,
    nRanks: c_int,
    uniqueId: *const collrsUniqueId,
    rank: c_int,
    newcomm: *mut collrsComm_t,
    config: *const collrsConfig_t,
) -> collrsResult_t {
    // SAFETY: the caller's pointer is valid if it is not null.
    let id = unsafe { uniqueId.as_ref() };
    let source = || {
        if comm.is_null() {
            let missing = || Error::argument("uniqueId is null, and so is comm");
            return by_id(id.ok_or_else(missing)?, rank, nRanks);
        }
        let parent = Comm::ready(comm)?;
        if rank != -1 {
            return Err(Error::argument(format!("rank is {rank}; a member of comm passes -1")));
        }
        let size = usize::try_from(nRanks)
            .map_err(|_| Error::argument(format!("nRanks {nRanks} is negative")))?;
        parent.inner.check_growth(size)?;
        Ok(Source::Grow { parent, id: id.map(collrsUniqueId::parse).transpose()?, size })
    };
    // SAFETY: the caller's pointers are valid if they are not null.
    unsafe { init("collrsCommGrow", newcomm, config, source) }
}

/// Which calls fail when a peer dies, aborts, or exits without saying goodbye.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum collrsExitPolicy_t {
    /// The communicator fails within a second, also while it is idle. This is the default.
    collrsExitFailsAll = 0,
    /// It fails only once a call needs that peer, or a rank that has failed for want of it. Every
    /// collective that the peer had not finished may count as such a call. This is the default
    /// under NCCL's names.
    collrsExitFailsDependents = 1,
}

/// A [`collrsExitPolicy_t`] as C passes it: any integer.
pub type RawExitPolicy = c_int;

/// Sets this rank's policy, on `comm` and on the communicators that are made from it afterwards. A
/// mismatch, a timeout or a revoke stops the communicator under either policy.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommSetExitPolicy(
    comm: collrsComm_t,
    policy: RawExitPolicy,
) -> collrsResult_t {
    guard("collrsCommSetExitPolicy", || {
        let policy = match policy {
            0 => ExitPolicy::FailsAll,
            1 => ExitPolicy::FailsDependents,
            _ => {
                return Err(Error::argument(format!(
                    "policy {policy} is not a collrsExitPolicy_t"
                )));
            }
        };
        Comm::ready(comm)?.inner.set_exit_policy(policy)
    })
}

/// Tells the peers that this rank will complete no more collectives, so that those which need it
/// fail. Under `collrsExitFailsDependents`, sends and receives go on. It suits a rank that stays only
/// to deliver its sends.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommEndCollectives(comm: collrsComm_t) -> collrsResult_t {
    guard("collrsCommEndCollectives", || Comm::ready(comm)?.inner.end_collectives())
}
