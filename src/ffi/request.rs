//! Groups that run in the background.

use super::handle::{MOST_HANDLES, Table};
use super::result::{catch, guard, report};
use super::thread::Thread;
use super::{collrsResult_t, group, required};
use crate::{Error, Request, Result};
use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;
use std::time::Duration;

/// What a request's handle points to, as far as C knows.
pub struct collrsRequest {}

/// A group that runs in the background. Any thread may use it, until `collrsRequestFree`.
pub type collrsRequest_t = *mut collrsRequest;

/// Gets a request's result, and the pointer that was given with it.
pub type collrsCompletionFn_t =
    Option<unsafe extern "C" fn(result: collrsResult_t, context: *mut c_void)>;

/// A handle is taken before its work starts, so that no work runs without one.
static REQUESTS: Table<OnceLock<Request>, MOST_HANDLES> = Table::new();

fn unknown(handle: collrsRequest_t) -> Error {
    Error::argument(format!("request {handle:p} is null, was freed, or is not a request"))
}

fn find(handle: collrsRequest_t) -> Result<Request> {
    let slot = REQUESTS.get(handle.addr() as u64);
    slot.and_then(|slot| slot.get().cloned()).ok_or_else(|| unknown(handle))
}

/// Closes the outermost group as `collrsGroupEnd` does, but returns at once, with a request in
/// `*request`; after an error that is NULL, and nothing was started. The buffers must stay valid
/// and untouched until the request is complete. The group may hold only communication.
/// `collrsCommDestroy` waits for requests, and `collrsCommAbort` ends them with an error.
///
/// A communicator's collectives, blocking or not, run in the order made, and ranks need not agree
/// on which of them block. Sends and receives run beside them. A group that shares written buffers
/// with an earlier one on the same communicator waits for it. Later groups pass it, unless that
/// would reorder collectives, or messages with the same peer and tag.
///
/// The thread that starts a request begins its work, and a thread that tests it or waits for it
/// goes on. If none does, the communicator's progress thread takes over within 2 ms; it does so at
/// once for a call of over 1 MiB, a custom operator or a callback. That thread starts with the
/// first request, and sleeps from 16 ms after the last.
///
/// A process can hold 16,777,216 requests, and as many `collrsBlobs_t`. The time for each request
/// or message grows at most with the logarithm of the number outstanding, in whatever order they
/// are posted, matched and waited for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsGroupEndAsync(request: *mut collrsRequest_t) -> collrsResult_t {
    group::guard("collrsGroupEndAsync", || {
        // SAFETY: the caller's pointer is valid if it is not null.
        let out = required(request, "request").inspect(|out| unsafe { out.write(ptr::null_mut()) });
        let mut calls = group::end_without_running()?;
        let out = out?;
        let slot = REQUESTS.insert(OnceLock::new()).ok_or_else(|| {
            Error::usage("this process has no room for another request; free some")
        })?;
        // SAFETY: the caller keeps the buffers valid until the request is complete.
        let started = unsafe { Request::start(&mut calls) };
        Thread::current().put_back(calls);
        match started {
            Ok(started) => _ = slot.set(started),
            Err(error) => {
                slot.close();
                return Err(error);
            }
        }
        // SAFETY: as above.
        unsafe { out.write(ptr::without_provenance_mut(slot.handle() as usize)) };
        Ok(())
    })
}

fn wait(name: &str, request: collrsRequest_t, seconds: f64) -> collrsResult_t {
    let outcome = catch(|| {
        if seconds.is_nan() {
            return Err(Error::argument("seconds is NaN"));
        }
        find(request)?.outcome(Duration::try_from_secs_f64(seconds).ok()).transpose()
    });
    match outcome {
        Ok(Some(())) => collrsResult_t::collrsSuccess,
        Ok(None) => collrsResult_t::collrsInProgress,
        Err(error) => report(name, &error),
    }
}

/// Returns `collrsInProgress`, or once the request is complete, what `collrsGroupEnd` would have.
#[unsafe(no_mangle)]
pub extern "C" fn collrsRequestTest(request: collrsRequest_t) -> collrsResult_t {
    wait("collrsRequestTest", request, 0.0)
}

/// `collrsRequestTest`, after waiting until the request is complete or `seconds` have passed. A
/// negative time is for ever. Running out of time gives `collrsInProgress`, and stops nothing.
#[unsafe(no_mangle)]
pub extern "C" fn collrsRequestWait(request: collrsRequest_t, seconds: f64) -> collrsResult_t {
    wait("collrsRequestWait", request, seconds)
}

/// Has `callback` called once, when the request is complete, or soon if it already is. Callbacks
/// run one at a time on a thread of their own, and may make any call; an error's text is the last
/// error when one starts. A wait can return before they have run. One that blocks delays the rest,
/// so if its peer may be a later callback, start a request instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsRequestOnComplete(
    request: collrsRequest_t,
    callback: collrsCompletionFn_t,
    context: *mut c_void,
) -> collrsResult_t {
    guard("collrsRequestOnComplete", || {
        let callback = callback.ok_or_else(|| Error::argument("callback is null"))?;
        let context = context.expose_provenance();
        find(request)?.on_complete(move |result| {
            let code = guard("collrsGroupEndAsync", || result);
            // SAFETY: the caller lets any thread make this call.
            unsafe { callback(code, ptr::with_exposed_provenance_mut(context)) };
        })
    })
}

/// Frees the handle. Work that is not complete goes on, with its buffers, and its callbacks still
/// run. NULL is accepted.
#[unsafe(no_mangle)]
pub extern "C" fn collrsRequestFree(request: collrsRequest_t) -> collrsResult_t {
    guard("collrsRequestFree", || {
        let close = || REQUESTS.get(request.addr() as u64).is_some_and(|slot| slot.close());
        if request.is_null() || close() { Ok(()) } else { Err(unknown(request)) }
    })
}
