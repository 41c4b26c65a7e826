//! The non-blocking collectives that are running on collrs.
//!
//! The program holds a generalised request for each. The calls that test or wait for requests come
//! here first, and complete those whose work has ended. The MPI's own call then finds them complete.

use crate::abi::{Handle, Word};
use crate::blocks::Blocks;
use crate::collrs::{IN_PROGRESS, Request};
use crate::layer::Layer;
use crate::progress::{self, with_progress};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// The least time for which collrs waits. When that runs out, it hands the work to its own thread.
const SLICE: Duration = Duration::from_micros(250);

pub struct Running {
    pub request: Request,
    pub routine: &'static str,
    pub comm: Handle,
    /// It may hold the packed bytes that collrs is reading.
    pub _input: Blocks,
    pub output: Blocks,
}

/// The requests of a call that tests or waits.
#[derive(Clone, Copy)]
pub enum Requests {
    Value(Word),
    /// The count, and the array.
    Array(Word, Word),
}

#[derive(Default)]
pub struct Started {
    /// By the program's handles. A thread takes one out while it looks at it.
    running: Mutex<BTreeMap<Handle, Running>>,
    count: AtomicUsize,
    has_reported: AtomicBool,
}

impl Started {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    /// Stores the program's handle for `running` at `place`.
    pub unsafe fn add(&self, layer: &Layer, running: Running, place: Word) -> c_int {
        // SAFETY: `place` is the program's room for a request.
        let (code, handle) =
            unsafe { (layer.mpi.start_request(place), layer.mpi.abi.at(place, 0)) };
        self.count.fetch_add(1, Relaxed);
        // Without a handle the work still goes on, so its buffers are kept.
        self.running.lock().unwrap().insert(if code == 0 { handle } else { 0 }, running);
        code
    }

    /// Completes those of `requests` that have ended, or if it `waits`, all that are ours. Gives
    /// whether any of ours is left, or the code of one that failed.
    pub unsafe fn advance(
        &self,
        layer: &Layer,
        requests: Requests,
        waits: bool,
    ) -> Result<bool, c_int> {
        let abi = &layer.mpi.abi;
        let (count, array) = match &requests {
            Requests::Value(handle) => (1, &raw const *handle as Word),
            Requests::Array(_, 0) => (0, 0),
            Requests::Array(count, array) => (*count as c_int, *array),
        };
        let mut outcome = Ok(false);
        for index in 0..count.max(0) as usize {
            // SAFETY: the program's array has `count` requests.
            let handle = unsafe { abi.at(array, index) };
            let Some(running) = self.running.lock().unwrap().remove(&handle) else { continue };
            match running.result(layer, waits) {
                IN_PROGRESS => {
                    self.running.lock().unwrap().insert(handle, running);
                    outcome = outcome.and(Ok(true));
                }
                // SAFETY: the program leaves the buffers to us until the request is complete.
                result => unsafe {
                    let code = running.finish(layer, result);
                    (layer.mpi.call.request_complete)(handle);
                    self.count.fetch_sub(1, Relaxed);
                    outcome = if code == 0 { outcome } else { Err(code) };
                },
            }
        }
        outcome
    }
}

impl Running {
    fn result(&self, Layer { mpi, collrs, .. }: &Layer, waits: bool) -> c_int {
        // SAFETY: the request is live.
        let wait =
            |time: Duration| unsafe { (collrs.request_wait)(self.request, time.as_secs_f64()) };
        if !waits {
            return wait(Duration::ZERO);
        }
        with_progress(mpi, collrs, || {
            let mut result = wait(SLICE);
            while result == IN_PROGRESS {
                let nap = progress::poll().unwrap_or_default();
                if nap.is_zero() {
                    // The work is with collrs's thread now, which may need this core.
                    std::thread::yield_now();
                }
                result = wait(if nap.is_zero() { nap } else { nap.max(SLICE) });
            }
            result
        })
    }

    /// Gives MPI's code for collrs's `result`.
    unsafe fn finish(self, layer: &Layer, result: c_int) -> c_int {
        let Layer { mpi, collrs, .. } = layer;
        // SAFETY: the program's buffer is valid, and the request is not used again.
        unsafe {
            let outcome = collrs.check(result).and_then(|()| self.output.unpack(layer));
            (collrs.request_free)(self.request);
            self.output.release_type(mpi);
            let Err(text) = outcome else { return 0 };
            let text = format!("MPI_{}: {text}", self.routine);
            if !layer.started.has_reported.swap(true, Relaxed) {
                mpi.report(result, &text);
            }
            // The program may have freed the communicator.
            let is_live = layer.communicators.is_live(self.comm);
            mpi.raise(if is_live { self.comm } else { mpi.abi.world }, &text)
        }
    }
}
