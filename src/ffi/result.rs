//! Result codes, error texts, and the guard that every call runs under.

use super::collrsComm_t;
use crate::{Error, ErrorKind, Result, float_mode, logging};
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// How a call ended. After a failure, `collrsGetLastError` gives the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum collrsResult_t {
    /// The call succeeded.
    collrsSuccess = 0,
    /// A CUDA call failed. Host memory never gives this.
    collrsUnhandledCudaError = 1,
    /// The operating system refused a resource or a connection.
    collrsSystemError = 2,
    /// A bug in collrs.
    collrsInternalError = 3,
    /// An argument or a setting was refused. The communicator stays usable.
    collrsInvalidArgument = 4,
    /// The calls were wrong as a whole: ranks disagree, say, or a group is unbalanced.
    collrsInvalidUsage = 5,
    /// Another rank died, left or failed.
    collrsRemoteError = 6,
    /// Not a failure: the work goes on, and `collrsCommGetAsyncError` tells when it has ended.
    collrsInProgress = 7,
    /// A deadline passed.
    collrsTimeout = 8,
    /// The number of result codes.
    collrsNumResults = 9,
}

use collrsResult_t::*;

/// A [`collrsResult_t`] as C passes it: any integer.
pub type RawResult = c_int;

/// Returns a short, static description of `result`. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn collrsGetErrorString(result: RawResult) -> *const c_char {
    let text = match result {
        0 => c"no error",
        1 => c"a CUDA call failed",
        2 => c"system error",
        3 => c"internal error in collrs",
        4 => c"invalid argument",
        5 => c"invalid usage",
        6 => c"another rank died, left or failed",
        7 => c"operation in progress",
        8 => c"timeout",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

/// Returns the text of the latest failure in this process, or an empty string if there was none.
/// The next failure, on any thread, overwrites it. `comm` is ignored and may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn collrsGetLastError(comm: collrsComm_t) -> *const c_char {
    let _ = comm;
    logging::last_error()
}

/// Runs the body of the C function `name`.
#[inline(always)]
pub(super) fn guard(name: &str, body: impl FnOnce() -> Result<()>) -> collrsResult_t {
    match catch(body) {
        Ok(()) => collrsSuccess,
        Err(error) => report(name, &error),
    }
}

/// Turns a panic into an error. The body runs in the default floating-point mode, which the threads
/// that it starts inherit.
#[inline(always)]
pub(super) fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let _mode = float_mode::Guard::enter();
    catch_in_callers_mode(body)
}

/// [`catch`] for communication, which would notice the cost of reading the mode. The kernels, the cost
/// model, the failure detector and the CUDA paths set it for themselves.
#[inline(always)]
pub(super) fn catch_in_callers_mode<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
}

#[derive(Default)]
pub(super) struct Failure {
    pub text: CString,
    pub fault: Option<crate::Fault>,
    pub ranks: Vec<c_int>,
}

thread_local! {
    pub(super) static FAILURE: RefCell<Option<Failure>> = const { RefCell::new(None) };
}

/// Makes `error` this thread's latest failure, unless the thread is ending.
fn remember(error: &Error) {
    let failure = Failure {
        text: CString::new(error.to_string().replace('\0', " ")).unwrap_or_default(),
        fault: error.fault(),
        ranks: error.ranks().iter().map(|&rank| rank as c_int).collect(),
    };
    let _ = FAILURE.try_with(|slot| slot.replace(Some(failure)));
}

/// Makes `error` the last error, and gives its code.
#[cold]
pub(super) fn report(name: &str, error: &Error) -> collrsResult_t {
    logging::init();
    let text = format!("{name}: {error}");
    logging::emit!(Info, "{text}");
    logging::set_last_error(&text);
    remember(error);
    code(error)
}

pub(super) fn code(error: &Error) -> collrsResult_t {
    match error.kind() {
        ErrorKind::System => collrsSystemError,
        ErrorKind::Internal => collrsInternalError,
        ErrorKind::InvalidArgument => collrsInvalidArgument,
        ErrorKind::InvalidUsage => collrsInvalidUsage,
        ErrorKind::Remote => collrsRemoteError,
        ErrorKind::Timeout => collrsTimeout,
        ErrorKind::Cuda => collrsUnhandledCudaError,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_stops_at_the_boundary() {
        let error = catch::<()>(|| panic!("broken {}", 7)).unwrap_err();
        assert_eq!(code(&error), collrsInternalError);
        assert!(error.to_string().contains("broken 7"), "{error}");
    }
}
