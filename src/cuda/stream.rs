//! Streams, events and captures. The stream's context must be entered around each use.

use super::context::Context;
use super::driver::sys::{self, CUdeviceptr, CUevent, CUgraph, CUstream};
use super::driver::{Driver, fetch};
use super::flag::Signal;
use crate::error::{Error, Result};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

/// The most steps that the driver takes in one batch.
const BATCH: usize = 255;

/// The last of the handles that stand for a default stream.
const PER_THREAD: usize = 2;

/// A stream that something else owns.
#[derive(Clone, Copy)]
pub struct Stream {
    pub driver: &'static Driver,
    pub handle: CUstream,
}

// SAFETY: any thread may use a stream's handle.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

/// A capture that is in progress.
#[derive(Clone, Copy)]
pub struct Capture {
    /// No other capture of this process has it.
    pub id: u64,
    graph: CUgraph,
}

/// Whether an event's record or wait, under capture, refers to the world outside the graph.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventScope {
    Ordinary = 0,
    External = 1,
}

impl Stream {
    /// # Safety
    /// `handle` is a stream, or stands for a default one, for as long as this is used.
    pub unsafe fn new(context: &Context, handle: *mut c_void) -> Self {
        Self { driver: context.driver, handle: handle.cast() }
    }

    pub fn capture(self) -> Result<Option<Capture>> {
        use sys::CUstreamCaptureStatus::*;
        let (mut id, mut graph) = (0, null_mut());
        // SAFETY: the places are valid, and the last two may be null.
        let status = fetch(|status| unsafe {
            let Self { driver, handle } = self;
            driver.stream_get_capture_info(
                handle,
                status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut(),
            )
        })?;
        match status {
            _ if status == CU_STREAM_CAPTURE_STATUS_NONE as u32 => Ok(None),
            _ if status == CU_STREAM_CAPTURE_STATUS_ACTIVE as u32 => {
                Ok(Some(Capture { id, graph }))
            }
            _ => Err(Error::usage("the stream's capture has been invalidated")),
        }
    }

    /// Whether the handle stands for a stream of whichever context, or thread, is current.
    pub fn is_default(self) -> bool {
        self.handle.addr() <= PER_THREAD
    }

    /// Refuses a stream of another context than that of `spare`, an event which it may record.
    pub fn check_context(self, spare: &Event) -> Result<()> {
        let context = &spare.context;
        // SAFETY: `fetch` gives a place for the answer.
        let own = fetch(|own| unsafe { self.driver.stream_get_ctx(self.handle, own) });
        // A green context has a handle of its own, but takes the events of its primary one.
        if own == Ok(context.handle) || self.record(spare, EventScope::Ordinary).is_ok() {
            return Ok(());
        }
        own?;
        Err(Error::argument(format!(
            "stream {:p} belongs to another CUDA context than this rank's, on device {}",
            self.handle, context.device
        )))
    }

    /// # Safety
    /// Both ranges are memory that CUDA knows, and stay valid until the stream has passed the copy.
    pub unsafe fn copy(self, into: CUdeviceptr, from: CUdeviceptr, bytes: usize) -> Result<()> {
        // SAFETY: promised by the caller.
        unsafe { self.driver.memcpy_async(into, from, bytes, self.handle) }.check()
    }

    /// # Safety
    /// The flags stay valid until the stream has passed these steps.
    pub unsafe fn signal(self, steps: &[Signal]) -> Result<()> {
        steps.chunks(BATCH).try_for_each(|steps| {
            let mut steps: Vec<_> = steps.iter().map(|step| step.encode()).collect();
            let count = steps.len() as u32;
            // SAFETY: the array has `count` entries, and the caller answers for their addresses.
            unsafe { self.driver.stream_batch_mem_op(self.handle, count, steps.as_mut_ptr(), 0) }
                .check()
        })
    }

    pub fn record(self, event: &Event, scope: EventScope) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { self.driver.event_record(event.handle, self.handle, scope as u32) }.check()
    }

    pub fn wait(self, event: &Event, scope: EventScope) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { self.driver.stream_wait_event(self.handle, event.handle, scope as u32) }.check()
    }

    /// Puts this stream's later work after all that `other` has now, by way of `event`.
    pub fn follow(self, other: Self, event: &Event) -> Result<()> {
        other.record(event, EventScope::Ordinary)?;
        self.wait(event, EventScope::Ordinary)
    }
}

impl Capture {
    /// Has the graph, and every copy and launch of it, hold `token`.
    pub fn hold(self, driver: &Driver, token: Arc<()>) -> Result<()> {
        unsafe extern "C" fn let_go(token: *mut c_void) {
            // SAFETY: it came from `into_raw`, and the driver calls this once.
            drop(unsafe { Arc::from_raw(token.cast_const().cast::<()>()) });
        }
        let token = Arc::into_raw(token).cast_mut().cast();
        let unawaited = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // SAFETY: the destructor makes no CUDA call, and the graph lives while it is captured.
        unsafe {
            let object = fetch(|object| {
                driver.user_object_create(object, token, Some(let_go), 1, unawaited)
            })
            .inspect_err(|_| let_go(token))?;
            let retained = driver.graph_retain_user_object(self.graph, object, 1, 0).check();
            driver.user_object_release(object, 1).check().and(retained)
        }
    }
}

/// A stream of ours. It does not wait for the legacy stream, nor that for it.
pub struct OwnStream {
    context: Arc<Context>,
    pub stream: Stream,
}

impl OwnStream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (driver, _entered) = (context.driver, context.enter()?);
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: `fetch` gives a place for the answer.
        let handle = fetch(|stream| unsafe { driver.stream_create(stream, flags) })?;
        Ok(Self { context: context.clone(), stream: Stream { driver, handle } })
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: this owns the stream. The driver lets its work finish.
        self.context.release(|driver| _ = unsafe { driver.stream_destroy(self.stream.handle) });
    }
}

pub struct Event {
    context: Arc<Context>,
    handle: CUevent,
}

// SAFETY: any thread may use an event's handle.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: `fetch` gives a place for the answer.
        let handle = fetch(|event| unsafe { context.driver.event_create(event, flags) })?;
        Ok(Self { context: context.clone(), handle })
    }

    /// Whether the work before its last record has finished. It enters the context itself.
    pub fn has_passed(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the handle is live.
        let status = unsafe { self.context.driver.event_query(self.handle) };
        if status.code == sys::CUresult::CUDA_ERROR_NOT_READY as u32 {
            return Ok(false);
        }
        status.check().map(|()| true)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this owns the event. The driver lets waits for it finish.
        self.context.release(|driver| _ = unsafe { driver.event_destroy(self.handle) });
    }
}
