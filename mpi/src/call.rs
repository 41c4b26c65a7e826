//! One collective call of the program: its communicator, and how it ends.

use crate::abi::{Count, Handle, Word};
use crate::collrs::{Collrs, Comm, REMOTE_ERROR, warn};
use crate::communicators::{Communicator, Status};
use crate::counts::Reason;
use crate::formation::{Formed, with_progress};
use crate::layer::Layer;
use std::ffi::c_int;
use std::time::{Duration, Instant};

/// How long a rank that has lost a peer waits before it says so. After `MPI_Abort` or a crash, the
/// launcher ends the job meanwhile, with the status of the rank that was the cause.
const LAUNCHERS_TIME: Duration = Duration::from_secs(2);

/// Why a call did not succeed on collrs.
pub enum Stop {
    PassOn(Reason),
    /// The error handler has been called with this code.
    Failed(c_int),
}

pub type Outcome<T = ()> = Result<T, Stop>;

pub const INVALID: Stop = Stop::PassOn(Reason::Argument);

pub struct Call<'a> {
    pub layer: &'static Layer,
    routine: &'static &'static str,
    comm: Handle,
    pub state: &'a mut Communicator,
}

impl Call<'_> {
    #[inline(always)]
    pub unsafe fn new(
        layer: &'static Layer,
        routine: &'static &'static str,
        comm: Word,
    ) -> Outcome<Self> {
        let comm = layer.mpi.abi.handle(comm);
        // SAFETY: this is a collective call on `comm`.
        let state = unsafe { layer.communicators.find(&layer.mpi, comm) }.ok_or(INVALID)?;
        match state.status {
            Status::PassedOn(reason) => Err(Stop::PassOn(reason)),
            _ => Ok(Self { layer, routine, comm, state }),
        }
    }

    #[inline(always)]
    pub fn is_in_place(&self, buffer: Word) -> bool {
        buffer == self.layer.mpi.abi.in_place
    }

    /// The root, and whether this rank is it.
    #[inline(always)]
    pub fn root(&self, root: Word) -> Outcome<(c_int, bool)> {
        let root = usize::try_from(i32::of(root)).ok().filter(|&root| root < self.state.size);
        root.map(|root| (root as c_int, root == self.state.rank)).ok_or(INVALID)
    }

    /// Takes the call, if the communicator is taken. Do this after the checks of the arguments.
    #[inline(always)]
    pub fn take(&mut self, is_needed: bool) -> Outcome<&mut Formed> {
        if let Status::New { .. } = self.state.status {
            // SAFETY: all ranks of the communicator are in this call.
            unsafe { self.layer.consider(self.comm, self.state, is_needed) };
        }
        match &mut self.state.status {
            Status::Taken(formed) => Ok(formed),
            Status::PassedOn(reason) => Err(Stop::PassOn(*reason)),
            Status::New { .. } => Err(Stop::PassOn(Reason::New)),
        }
    }

    /// Makes the call to collrs.
    #[inline(always)]
    pub fn run(&mut self, action: impl FnOnce(&Collrs, Comm) -> c_int) -> Outcome {
        let Layer { mpi, collrs, .. } = self.layer;
        let comm = self.take(false)?.comm;
        match with_progress(mpi, collrs, || action(collrs, comm)) {
            0 => Ok(()),
            result => Err(self.fail_as(result, &collrs.last_error())),
        }
    }

    /// Fails the call, on this rank and on those that wait for it.
    #[cold]
    pub fn fail(&mut self, text: &str) -> Stop {
        self.fail_as(0, text)
    }

    #[cold]
    fn fail_as(&mut self, result: c_int, text: &str) -> Stop {
        let text = format!("MPI_{}: {text}", self.routine);
        let (Layer { mpi, collrs, .. }, began) = (self.layer, Instant::now());
        if let Status::Taken(formed) = &mut self.state.status
            && !std::mem::replace(&mut formed.has_failed, true)
        {
            while result == REMOTE_ERROR && began.elapsed() < LAUNCHERS_TIME {
                mpi.progress();
                std::thread::sleep(Duration::from_millis(1));
            }
            warn(format_args!("{text}"));
            let mut state = 0;
            // SAFETY: the handle is live.
            unsafe {
                (collrs.async_error)(formed.comm, &mut state);
                if state == 0 {
                    (collrs.revoke)(formed.comm, 0);
                }
            }
        }
        // SAFETY: the communicator is valid.
        Stop::Failed(unsafe { mpi.raise(self.comm, &text) })
    }
}
