//! What a binding for another language needs: interruptible waits, and errors as data.

use super::recovery::fault_code;
use super::registry::Comm;
use super::result::{FAILURE, Failure, guard};
use super::store;
use super::{collrsComm_t, collrsFault_t, collrsResult_t, required};
use crate::os;
use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_uint, c_void};

/// Returns 0 to go on waiting, and anything else to stop.
pub type collrsInterruptFn_t = Option<unsafe extern "C" fn(context: *mut c_void) -> c_int>;

/// Has the calling thread run `check` about every 50 ms while it waits for peers in a blocking
/// call: communication, or the making of a communicator. NULL removes it. `collrsRequestWait`, which
/// takes a time limit, and a destroy that waits for requests do not run it.
///
/// If it says to stop, the call fails with `collrsInvalidUsage`, and the communicator that it was
/// waiting on or making has failed on every rank with `collrsFaultAborted`. That handle stays valid,
/// and can be shrunk or recovered. Keep saying so until the call returns. `check` must not throw,
/// and may only query the communicators that the call is using.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSetInterruptCheck(
    check: collrsInterruptFn_t,
    context: *mut c_void,
) -> collrsResult_t {
    // SAFETY: the caller lets this thread make the call.
    unsafe { os::interrupt::set(check.map(|check| (check, context))) };
    collrsResult_t::collrsSuccess
}

/// Does a little of another library's work. Returns the microseconds that may pass before its next
/// call; 0 keeps the thread awake.
pub type collrsIdleFn_t = Option<unsafe extern "C" fn(context: *mut c_void) -> c_uint>;

/// Has the calling thread run `hook` over and over in the waits that `collrsSetInterruptCheck`
/// describes, and sleep only as long as `hook` allows. It suits a library whose messages move only
/// while it is called. NULL removes it. `hook` must not throw, or use the communicators that the
/// call is using.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSetIdleHook(
    hook: collrsIdleFn_t,
    context: *mut c_void,
) -> collrsResult_t {
    // SAFETY: the caller lets this thread make the call.
    unsafe { os::interrupt::set_hook(hook.map(|hook| (hook, context))) };
    collrsResult_t::collrsSuccess
}

/// Describes the latest failure of a call by this thread: its text, the fault if it stopped a
/// communicator or an init, and the ranks that this is about: the dead, the absent, or the two that
/// disagree. The text and the array last until the thread's next failure. Any output may be NULL.
/// It serves a failed init too, which leaves no handle to ask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsGetErrorDetails(
    text: *mut *const c_char,
    fault: *mut collrsFault_t,
    ranks: *mut *const c_int,
    count: *mut c_int,
) -> collrsResult_t {
    let read = |slot: &RefCell<Option<Failure>>| {
        let slot = slot.borrow();
        let Failure { text, fault, ranks } = slot.as_ref()?;
        Some((text.as_ptr(), *fault, ranks.as_ptr(), ranks.len()))
    };
    let nothing = (c"".as_ptr(), None, std::ptr::null(), 0);
    let found = FAILURE.try_with(read).ok().flatten().unwrap_or(nothing);
    // SAFETY: the caller's pointers are valid if they are not null.
    unsafe {
        store(text, found.0);
        store(fault, fault_code(found.1));
        store(ranks, found.2);
        store(count, found.3 as c_int);
    }
    collrsResult_t::collrsSuccess
}

/// Stores 0 in `*exposed`: no job listens beyond its host without a key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommIsExposed(
    comm: collrsComm_t,
    exposed: *mut c_int,
) -> collrsResult_t {
    guard("collrsCommIsExposed", || {
        Comm::ready(comm)?;
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(exposed, "exposed")?.write(0) };
        Ok(())
    })
}
