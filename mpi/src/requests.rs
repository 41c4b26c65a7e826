//! The non-blocking collectives that are running on collrs.
//!
//! The program holds a generalised request for each. The calls that test or wait for requests come
//! here first, and complete those whose work has ended. The MPI's own call then finds them complete.

use crate::abi::{Handle, Word};
use crate::blocks::Blocks;
use crate::collrs::{IN_PROGRESS, Request};
use crate::failures::{Answer, Failure, Origin};
use crate::layer::Layer;
use crate::progress::{self, with_progress};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The least time for which collrs waits. When that runs out, it hands the work to its own thread.
const SLICE: Duration = Duration::from_micros(250);
/// For how long a wait for any request stays awake, as that may well be one of the MPI's.
const AWAKE: Duration = Duration::from_millis(2);

pub struct Running {
    pub request: Request,
    pub routine: &'static str,
    pub origin: Arc<Origin>,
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

impl Requests {
    fn len(self) -> usize {
        match self {
            Self::Value(_) => 1,
            Self::Array(_, 0) => 0,
            Self::Array(count, _) => (count as c_int).max(0) as usize,
        }
    }

    unsafe fn at(self, layer: &Layer, index: usize) -> Handle {
        match self {
            Self::Value(word) => layer.mpi.abi.handle(word),
            // SAFETY: the program's array has that request.
            Self::Array(_, array) => unsafe { layer.mpi.abi.at(array, index) },
        }
    }
}

/// How a call of the program's looks at requests.
pub enum Look<F> {
    Test,
    /// The function tests them between naps. As one of ours is unfinished, that ends none.
    WaitForAll(F),
    /// The function tests them instead, and gives its code if that ends the wait.
    WaitForAny(F),
}

#[derive(Default)]
pub struct Started {
    /// By the program's handles. A thread takes one out while it looks at it.
    running: Mutex<BTreeMap<Handle, Running>>,
    /// Those that have failed, until a call frees them.
    failed: Mutex<BTreeMap<Handle, Failure>>,
    /// Of both kinds.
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

    /// Completes those of `requests` that are ours and have ended, and then calls `real`.
    pub unsafe fn look<F: Fn(&Layer) -> Option<c_int>>(
        &self,
        layer: &Layer,
        (requests, answer): (Requests, Answer),
        how: Look<F>,
        real: impl FnOnce() -> c_int,
    ) -> c_int {
        let began = layer.counts.as_ref().map(|_| Instant::now());
        let mut failures = Vec::new();
        let test_others = || {
            if let Look::WaitForAll(test) = &how {
                test(layer);
            }
        };
        // SAFETY: the requests are the program's.
        let mut advance =
            |time| unsafe { self.advance(layer, requests, (time, &test_others), &mut failures) };
        let is_left = advance((!matches!(how, Look::WaitForAll(_))).then_some(Duration::ZERO));
        let code = match &how {
            Look::WaitForAny(test) if is_left => wait_for_any(layer, advance, test),
            _ => None,
        };
        layer.counts.iter().zip(began).for_each(|(counts, began)| counts.add_time(began));
        let mut code = code.unwrap_or_else(|| {
            if is_left {
                // The program may test in a loop, and collrs's thread may need this core.
                std::thread::yield_now();
            }
            real()
        });
        for (index, handle, failure) in failures {
            // SAFETY: the arguments are the program's, and the MPI has answered through them.
            unsafe {
                let is_freed = requests.at(layer, index) != handle;
                if let Some(place) = answer.place(index, is_freed) {
                    let error = failure.raise(&layer.mpi);
                    code = answer.add(&layer.mpi, requests.len(), code, place, error);
                }
                if is_freed {
                    self.count.fetch_sub(1, Relaxed);
                } else {
                    self.failed.lock().unwrap().insert(handle, failure);
                }
            }
        }
        code
    }

    /// Completes those of `requests` that have ended, and gives whether any of ours is left. It waits
    /// up to `time` for the first, or with no time, for all; then it calls `test_others` between naps.
    ///
    /// Those that have failed move to `failures`, with their indices, before the MPI can give their
    /// handles to another thread.
    unsafe fn advance(
        &self,
        layer: &Layer,
        requests: Requests,
        (mut time, test_others): (Option<Duration>, &dyn Fn()),
        failures: &mut Vec<(usize, Handle, Failure)>,
    ) -> bool {
        let mut is_left = false;
        for index in 0..requests.len() {
            // SAFETY: the index is in range.
            let handle = unsafe { requests.at(layer, index) };
            let Some(running) = self.running.lock().unwrap().remove(&handle) else {
                let failure = self.failed.lock().unwrap().remove(&handle);
                failures.extend(failure.map(|failure| (index, handle, failure)));
                continue;
            };
            match running.result(layer, time.as_mut().map(std::mem::take), test_others) {
                IN_PROGRESS => {
                    self.running.lock().unwrap().insert(handle, running);
                    is_left = true;
                }
                // SAFETY: the program leaves the buffers to us until the request is complete.
                result => unsafe {
                    match running.finish(layer, result) {
                        Ok(()) => _ = self.count.fetch_sub(1, Relaxed),
                        Err(failure) => failures.push((index, handle, failure)),
                    }
                    (layer.mpi.call.request_complete)(handle);
                },
            }
        }
        is_left
    }
}

/// Polls the MPI, and gives the time for which to wait in collrs. With none, it yields instead: the
/// work may be with collrs's thread, which may need this core.
fn nap() -> Duration {
    let nap = progress::poll().unwrap_or_default();
    if nap.is_zero() {
        std::thread::yield_now();
        return nap;
    }
    nap.max(SLICE)
}

/// Gives the code with which `test` ends the wait, or nothing once none of ours is left.
fn wait_for_any(
    layer: &Layer,
    mut advance: impl FnMut(Option<Duration>) -> bool,
    test: impl Fn(&Layer) -> Option<c_int>,
) -> Option<c_int> {
    let began = Instant::now();
    let mut time = Duration::ZERO;
    with_progress(&layer.mpi, &layer.collrs, || {
        loop {
            if let Some(code) = test(layer) {
                return Some(code);
            }
            if !advance(Some(time)) {
                return None;
            }
            // The poll comes before the test, so that it sees the messages that came in the nap.
            if began.elapsed() < AWAKE {
                std::thread::yield_now();
            } else {
                time = nap();
            }
        }
    })
}

impl Running {
    fn result(
        &self,
        Layer { mpi, collrs, .. }: &Layer,
        time: Option<Duration>,
        test_others: &dyn Fn(),
    ) -> c_int {
        // SAFETY: the request is live.
        let wait =
            |time: Duration| unsafe { (collrs.request_wait)(self.request, time.as_secs_f64()) };
        if let Some(time) = time {
            return wait(time);
        }
        with_progress(mpi, collrs, || {
            let mut result = wait(SLICE);
            while result == IN_PROGRESS {
                test_others();
                result = wait(nap());
            }
            result
        })
    }

    /// Ends the work, for which collrs gave `result`.
    unsafe fn finish(self, layer: &Layer, result: c_int) -> Result<(), Failure> {
        let Layer { mpi, collrs, .. } = layer;
        // SAFETY: the program's buffer is valid, and the request is not used again.
        unsafe {
            let outcome = collrs.check(result).and_then(|()| self.output.unpack(layer));
            (collrs.request_free)(self.request);
            self.output.release_type(mpi);
            let Err(text) = outcome else { return Ok(()) };
            let text = format!("MPI_{}: {text}", self.routine);
            if !layer.started.has_reported.swap(true, Relaxed) {
                mpi.report(result, &text);
            }
            Err(Failure { origin: self.origin, text })
        }
    }
}
