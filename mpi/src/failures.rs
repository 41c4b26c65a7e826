//! How a non-blocking collective's failure reaches the program.
//!
//! Its generalised request succeeds, as an MPI would raise that one's error on a communicator of its
//! own choice. So the failure is kept until a call gives that request as complete, and is added to
//! the call's result.

use crate::abi::{Handle, Word};
use crate::layer;
use crate::mpi::Mpi;
use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

/// The communicator of some requests. The program may free it first, and its handle is then reused.
pub struct Origin {
    comm: Handle,
    /// Once it is freed, the error handler that it had.
    handler: OnceLock<Handle>,
}

impl Origin {
    pub fn new(comm: Handle) -> Arc<Self> {
        Arc::new(Self { comm, handler: OnceLock::new() })
    }

    /// Call this while the communicator is being freed.
    pub unsafe fn release(self: Arc<Self>, mpi: &Mpi) {
        let mut handler = 0;
        if Arc::strong_count(&self) > 1
            // SAFETY: a communicator is valid in its attributes' callbacks.
            && unsafe { (mpi.call.handler_get)(self.comm, &mut handler) } == 0
        {
            self.handler.get_or_init(|| handler);
        }
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        if let (Some(mut handler), Some(layer)) = (self.handler.take(), layer::get()) {
            // SAFETY: this reference to the handler is ours, and the MPI is initialised.
            unsafe { (layer.mpi.call.handler_free)(&mut handler) };
        }
    }
}

pub struct Failure {
    pub origin: Arc<Origin>,
    pub text: String,
}

impl Failure {
    /// Calls the error handler, and gives the code.
    pub fn raise(&self, mpi: &Mpi) -> c_int {
        // SAFETY: the communicator is live until its handler is kept.
        unsafe {
            match self.origin.handler.get() {
                None => mpi.raise(self.origin.comm, &self.text),
                Some(&handler) => mpi.raise_with(handler, &self.text),
            }
        }
    }
}

/// The arguments through which a call says which requests are complete. One that waits has no flag.
#[derive(Clone, Copy)]
pub enum Answer {
    One { flag: Option<Word> },
    Any { index: Word },
    All { flag: Option<Word>, statuses: Word },
    Several { done: Word, which: Word, statuses: Word },
}

/// Element `index` of an array of `int`s. The MPI has refused a null one, which reads as undefined.
unsafe fn int(array: Word, index: usize) -> c_int {
    // SAFETY: the caller's array has that element.
    if array == 0 { -1 } else { unsafe { (array as *const c_int).add(index).read() } }
}

impl Answer {
    /// The place of request `at` among the statuses, if the call gave it as complete.
    pub unsafe fn place(self, at: usize, is_freed: bool) -> Option<usize> {
        // SAFETY: the MPI's call has filled the arguments.
        unsafe {
            match self {
                Self::One { flag } | Self::All { flag, .. } => {
                    (is_freed || flag.is_none_or(|flag| int(flag, 0) > 0)).then_some(at)
                }
                Self::Any { index } => (int(index, 0) == at as c_int).then_some(0),
                Self::Several { done, which, .. } => {
                    (0..int(done, 0).max(0) as usize).find(|&it| int(which, it) == at as c_int)
                }
            }
        }
    }

    /// Adds `error`, at `place`, to a call on `count` requests whose result so far is `code`.
    pub unsafe fn add(
        self,
        mpi: &Mpi,
        count: usize,
        code: c_int,
        place: usize,
        error: c_int,
    ) -> c_int {
        let abi = &mpi.abi;
        // SAFETY: there is a status for each request that the call gave.
        unsafe {
            let (count, statuses) = match self {
                Self::One { .. } | Self::Any { .. } => return error,
                Self::All { statuses, .. } => (count, statuses),
                Self::Several { done, statuses, .. } => (int(done, 0) as usize, statuses),
            };
            if statuses != abi.status_ignore && statuses != 0 {
                // A call that succeeds need not set these fields.
                if code == 0 {
                    (0..count).for_each(|other| abi.set_error(statuses, other, 0));
                }
                abi.set_error(statuses, place, error);
            }
        }
        abi.error_in_status
    }
}
