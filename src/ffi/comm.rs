//! The communicator handle: what stands behind it, its queries, and its end.

use super::config::{Options, named};
use super::formation::Source;
use super::handle::{Table, Use};
use super::redop::Operators;
use super::result::{guard, report};
use super::{collrsResult_t, group, required};
use crate::os::sync::Mutex;
use crate::{Communicator, Error, Result, config};
use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

/// What a handle points to, as far as C knows.
pub struct collrsComm {}

/// One rank's handle on a communicator. It is valid until `collrsCommDestroy` or `collrsCommAbort`;
/// after that, calls refuse it.
pub type collrsComm_t = *mut collrsComm;

/// The most handles that a process can hold at once.
pub(super) const CAPACITY: usize = 1 << 16;

static COMMS: Table<Comm, CAPACITY> = Table::new();

/// cbindgen:ignore
pub(super) type CommRef = Use<'static, Comm, CAPACITY>;

/// A communicator, and the state that only the C ABI gives it.
pub(super) struct Comm {
    pub inner: Communicator,
    pub blocking: bool,
    pub operators: Operators,
    /// The inits and non-blocking splits that have not succeeded. Calls are refused unless it is 0.
    unfinished: AtomicU32,
    /// Why one of those never will.
    failure: OnceLock<Error>,
    /// Locked while a split fills its `newcomm`, which the caller may free once abort has returned.
    pub aborted: Mutex<bool>,
    /// The device number to report, which without CUDA is only a number.
    pub device: AtomicI32,
    pub suspended: AtomicBool,
}

impl Comm {
    /// Gives a handle to a communicator that has yet to join its peers.
    pub fn unformed(options: Options, source: &Source) -> Result<CommRef> {
        let inner = match source {
            Source::Child { parent, .. } | Source::Grow { parent, .. } => {
                parent.inner.unformed_child(named(options.config))
            }
            _ => Communicator::unformed(named(options.config)),
        };
        let comm = Self::register(inner?, options.blocking)?;
        comm.begin();
        Ok(comm)
    }

    pub fn register(inner: Communicator, blocking: bool) -> Result<CommRef> {
        let comm = Self {
            device: AtomicI32::new(inner.cuda_device().unwrap_or(0) as c_int),
            inner,
            blocking: config::comm_blocking(&config::environment)?.unwrap_or(blocking),
            operators: Operators::default(),
            unfinished: AtomicU32::new(0),
            failure: OnceLock::new(),
            aborted: Mutex::new(false),
            suspended: AtomicBool::new(false),
        };
        COMMS.insert(comm).ok_or_else(|| {
            Error::usage(format!("this process already has {CAPACITY} communicators; destroy some"))
        })
    }

    #[inline(always)]
    pub fn get(handle: collrsComm_t) -> Option<CommRef> {
        COMMS.get(handle.addr() as u64)
    }

    /// Finds a communicator in any state.
    #[inline(always)]
    pub fn find(handle: collrsComm_t) -> Result<CommRef> {
        Self::get(handle).ok_or_else(|| unknown(handle))
    }

    /// Finds a communicator that can take calls.
    #[inline(always)]
    pub fn ready(handle: collrsComm_t) -> Result<CommRef> {
        let comm = Self::find(handle)?;
        if comm.is_ready() { Ok(comm) } else { Err(comm.obstacle()) }
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        // Pairs with the release in `end`.
        self.unfinished.load(Acquire) == 0
    }

    fn in_progress(&self) -> bool {
        !self.is_ready() && self.failure.get().is_none()
    }

    #[cold]
    fn obstacle(&self) -> Error {
        self.failure.get().cloned().unwrap_or_else(|| {
            Error::argument(
                "comm is still in progress; end its group, or poll collrsCommGetAsyncError",
            )
        })
    }

    /// Puts the communicator in progress until the matching [`end`](Self::end).
    pub fn begin(&self) {
        self.unfinished.fetch_add(1, Relaxed);
    }

    pub fn end(&self, outcome: &Result<()>) {
        match outcome {
            Ok(()) => drop(self.unfinished.fetch_sub(1, Release)),
            Err(error) => drop(self.failure.set(error.clone())),
        }
    }
}

pub(super) fn handle_of(comm: &CommRef) -> collrsComm_t {
    std::ptr::without_provenance_mut(comm.handle() as usize)
}

#[cold]
fn unknown(handle: collrsComm_t) -> Error {
    if handle.is_null() {
        return Error::argument("comm is null");
    }
    Error::argument(format!("comm {handle:p} was destroyed or aborted, or is not a communicator"))
}

/// A step towards a communicator's end, which a group puts off until its other work is done.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Finalize,
    Destroy,
}

impl Ending {
    fn request(self, name: &str, handle: collrsComm_t) -> collrsResult_t {
        group::guard(name, || {
            if handle.is_null() {
                return Ok(());
            }
            let comm = Comm::find(handle)?;
            if group::is_open() { group::add_ending(self, comm) } else { self.run(comm) }
        })
    }

    pub fn run(self, comm: CommRef) -> Result<()> {
        match self {
            Self::Finalize if comm.is_ready() => comm.inner.finalize(),
            Self::Destroy if !comm.in_progress() => close(comm),
            _ => Err(comm.obstacle()),
        }
    }
}

fn close(comm: CommRef) -> Result<()> {
    comm.inner.finish_requests();
    let (handle, outcome) = (handle_of(&comm), comm.inner.outcome_of_drop());
    if comm.close() { outcome() } else { Err(unknown(handle)) }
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
    Ending::Finalize.request("collrsCommFinalize", comm)
}

/// Completes this rank's work and frees the communicator, failed or not. It does not wait for other
/// ranks, which can still finish the calls that this one took part in. It and
/// `collrsCommFinalize` give `collrsInvalidUsage` for a mismatch in the last calls that no rank has
/// noticed; the handle is freed all the same. NULL is accepted.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommDestroy(comm: collrsComm_t) -> collrsResult_t {
    Ending::Destroy.request("collrsCommDestroy", comm)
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
