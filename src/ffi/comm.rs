//! A communicator's queries, and its end.

use super::registry::{Comm, Ending, collrsComm_t};
use super::result::{guard, report};
use super::{collrsResult_t, group, required};
use std::ffi::c_int;

fn end(ending: Ending, name: &str, handle: collrsComm_t) -> collrsResult_t {
    group::guard(name, || {
        if handle.is_null() {
            return Ok(());
        }
        let comm = Comm::find(handle)?;
        if group::is_open() { group::add_ending(ending, comm) } else { ending.run(comm) }
    })
}

/// Stores the number of ranks in `*count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommCount(comm: collrsComm_t, count: *mut c_int) -> collrsResult_t {
    guard("collrsCommCount", || {
        let size = Comm::ready(comm)?.inner.size();
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(count, "count")?.write(size as c_int) };
        Ok(())
    })
}

/// Stores this handle's rank in `*rank`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommUserRank(
    comm: collrsComm_t,
    rank: *mut c_int,
) -> collrsResult_t {
    guard("collrsCommUserRank", || {
        let own = Comm::ready(comm)?.inner.rank();
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(rank, "rank")?.write(own as c_int) };
        Ok(())
    })
}

/// Stores the communicator's state in `*asyncError`: `collrsSuccess`, `collrsInProgress` during an
/// init or a non-blocking split, or the error that stopped it, whose text becomes the last error.
/// An error stays until this rank revokes the communicator. Any thread may call this, also while
/// another is blocked in a call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommGetAsyncError(
    comm: collrsComm_t,
    asyncError: *mut collrsResult_t,
) -> collrsResult_t {
    const NAME: &str = "collrsCommGetAsyncError";
    guard(NAME, || {
        let comm = Comm::find(comm)?;
        let out = required(asyncError, "asyncError")?;
        let state = if comm.in_progress() {
            collrsResult_t::collrsInProgress
        } else if let Some(error) = comm.failure.get() {
            report(NAME, error)
        } else if comm.inner.is_revoked() {
            collrsResult_t::collrsSuccess
        } else {
            guard(NAME, || comm.inner.status())
        };
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { out.write(state) };
        Ok(())
    })
}

/// Completes this rank's work and refuses any more. The handle must still be destroyed. Calling
/// this is optional, and calling it twice is an error. NULL is accepted.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommFinalize(comm: collrsComm_t) -> collrsResult_t {
    end(Ending::Finalize, "collrsCommFinalize", comm)
}

/// Completes this rank's work and frees the communicator, failed or not. It does not wait for other
/// ranks, which can still finish the calls that this one took part in. It and
/// `collrsCommFinalize` give `collrsInvalidUsage` for a mismatch in the last calls that no rank has
/// noticed; the handle is freed all the same. NULL is accepted.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommDestroy(comm: collrsComm_t) -> collrsResult_t {
    end(Ending::Destroy, "collrsCommDestroy", comm)
}

/// Stops and frees the communicator, from any thread, in any state, with no help from other ranks.
/// Calls that are blocked on it fail, and once this returns their buffers are no longer touched.
/// Calls on CUDA streams drain, leaving garbage in their outputs; it does not wait for that. It acts
/// at once, even in a group. NULL is accepted.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommAbort(comm: collrsComm_t) -> collrsResult_t {
    group::guard("collrsCommAbort", || {
        if comm.is_null() {
            return Ok(());
        }
        let comm = Comm::find(comm)?;
        *comm.aborted.lock() = true;
        comm.inner.abort();
        // The aborted call may have closed the handle in the meantime, which serves as well.
        comm.close();
        Ok(())
    })
}
