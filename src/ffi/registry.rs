//! The communicator handle, and what stands behind it.

use super::handle::{Table, Use};
use super::operators::Operators;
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
    /// What `COLLRS_COMM_BLOCKING` said at its init, or at that of its parent.
    blocking_setting: Option<bool>,
    pub operators: Operators,
    /// The inits and non-blocking splits that have not succeeded. Calls are refused unless it is 0.
    unfinished: AtomicU32,
    /// Why one of those never will.
    pub failure: OnceLock<Error>,
    /// Locked while a split fills its `newcomm`, which the caller may free once abort has returned.
    pub aborted: Mutex<bool>,
    /// The device number to report, which without CUDA is only a number.
    pub device: AtomicI32,
    pub suspended: AtomicBool,
}

impl Comm {
    pub fn register(inner: Communicator, blocking: bool, parent: Option<&Self>) -> Result<CommRef> {
        let read = || config::comm_blocking(&config::environment);
        let blocking_setting = parent.map_or_else(read, |parent| Ok(parent.blocking_setting))?;
        let comm = Self {
            device: AtomicI32::new(inner.cuda_device().unwrap_or(0) as c_int),
            inner,
            blocking: blocking_setting.unwrap_or(blocking),
            blocking_setting,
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

    pub fn in_progress(&self) -> bool {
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
