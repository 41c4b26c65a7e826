//! The context that a rank works in. collrs makes none of its own, and leaves the caller's current.

use super::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUstreamCaptureMode};
use super::driver::{Driver, fetch};
use crate::error::{Error, ErrorKind, Result};
use crate::os::fork::above_stdio;
use crate::wire::Gpu;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::Arc;

pub struct Context {
    pub driver: &'static Driver,
    pub handle: CUcontext,
    /// Tells it from a later one with the same handle, as a reset of the device makes. A driver that
    /// is too old has none.
    id: Option<u64>,
    /// The device's number in this process, which is also its handle.
    pub device: CUdevice,
    /// Whether this holds a share of the device's primary context.
    retained: bool,
}

// SAFETY: any thread may use a context's handle.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Keeps a context current on this thread. Meanwhile a capture, here or on another thread, forbids
/// only the calls that would really disturb it.
pub struct Entered {
    driver: &'static Driver,
    capture_mode: u32,
    on_this_thread: PhantomData<*const ()>,
}

fn id_of(driver: &Driver, handle: CUcontext) -> Result<u64> {
    // SAFETY: `fetch` gives a place for the answer. A context that has gone is an error.
    fetch(|id| unsafe { driver.ctx_get_id(handle, id) })
}

/// Whether this thread's current context is a green one: a share of its device's primary context.
fn is_green(driver: &Driver) -> bool {
    let mut green = std::ptr::null_mut();
    // SAFETY: null stands for the default stream, and there is a place for the answer.
    let status = unsafe { driver.stream_get_green_ctx(std::ptr::null_mut(), &mut green) };
    status.code == 0 && !green.is_null()
}

impl Context {
    /// This thread's current context, or else the primary one of device 0; `None` unless the
    /// program has initialised CUDA. A green context stands for its primary one.
    pub fn current() -> Result<Option<Arc<Self>>> {
        let Some(driver) = Driver::initialised() else { return Ok(None) };
        // SAFETY: `fetch` gives a place for the answer.
        let handle = fetch(|handle| unsafe { driver.ctx_get_current(handle) })?;
        if handle.is_null() {
            return Self::primary(driver, 0).map(Some);
        }
        // SAFETY: as above.
        let device = fetch(|device| unsafe { driver.ctx_get_device(device) })?;
        if is_green(driver) {
            return Self::primary(driver, device).map(Some);
        }
        Ok(Some(Self::new(driver, handle, device, false)))
    }

    pub fn primary(driver: &'static Driver, ordinal: c_int) -> Result<Arc<Self>> {
        let count = driver.device_count()?;
        if !(0..count).contains(&ordinal) {
            let text = format!("there is no CUDA device {ordinal}; this process sees {count}");
            return Err(Error::argument(text));
        }
        // SAFETY: `fetch` gives a place for the answer.
        let device = fetch(|device| unsafe { driver.device_get(device, ordinal) })?;
        // SAFETY: as above.
        let handle =
            fetch(|handle| unsafe { above_stdio(|| driver.primary_ctx_retain(handle, device)) })?;
        Ok(Self::new(driver, handle, device, true))
    }

    fn new(
        driver: &'static Driver,
        handle: CUcontext,
        device: CUdevice,
        retained: bool,
    ) -> Arc<Self> {
        Arc::new(Self { driver, handle, id: id_of(driver, handle).ok(), device, retained })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (self.handle, self.id) == (other.handle, other.id)
    }

    /// Fails if the context has gone. All that was made in it then dangles, and must not be used.
    pub fn enter(&self) -> Result<Entered> {
        self.enter_as(self.handle)
    }

    /// Enters it so that a default stream's handle means what the caller meant. If a green context
    /// of this device is current, that has default streams of its own, and so stays current.
    pub fn enter_for_default_stream(&self) -> Result<Entered> {
        let driver = self.driver;
        // SAFETY: `fetch` gives a place for each answer.
        let (current, device) = unsafe {
            (fetch(|it| driver.ctx_get_current(it))?, || fetch(|it| driver.ctx_get_device(it)))
        };
        let is_other = !current.is_null() && current != self.handle;
        let stays = is_other && device() == Ok(self.device) && is_green(driver);
        self.enter_as(if stays { current } else { self.handle })
    }

    fn enter_as(&self, handle: CUcontext) -> Result<Entered> {
        let driver = self.driver;
        if let Some(id) = self.id
            && id_of(driver, self.handle)? != id
        {
            let text = format!("CUDA device {} was reset after this rank's init", self.device);
            return Err(Error::new(ErrorKind::Cuda, text));
        }
        let mut capture_mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the context is still there.
        unsafe {
            driver.ctx_push_current(handle).check()?;
            let _ = driver.thread_exchange_stream_capture_mode(&mut capture_mode);
        }
        Ok(Entered { driver, capture_mode, on_this_thread: PhantomData })
    }

    /// Runs `free` in this context. If that has gone, at exit or by a reset, so has what it held.
    pub fn release(&self, free: impl FnOnce(&Driver)) {
        if let Ok(_entered) = self.enter() {
            free(self.driver);
        }
    }

    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<c_int> {
        // SAFETY: `fetch` gives a place for the answer.
        fetch(|value| unsafe { self.driver.device_get_attribute(value, attribute, self.device) })
    }

    /// What the other ranks are told of it.
    pub fn identity(&self) -> Gpu {
        // SAFETY: `fetch` gives a place for the answer.
        let uuid = fetch(|uuid| unsafe { self.driver.device_get_uuid(uuid, self.device) });
        // A driver that cannot say is too old to be used.
        Gpu { uuid: uuid.unwrap_or_default(), context: self.handle.addr() as u64 }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.retained {
            // SAFETY: this share was retained, and nothing of ours is left in the context.
            let _ = unsafe { self.driver.primary_ctx_release(self.device) };
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: both undo what `enter` did on this thread.
        unsafe {
            let _ = self.driver.thread_exchange_stream_capture_mode(&mut self.capture_mode);
            let _ = self.driver.ctx_pop_current(&mut std::ptr::null_mut());
        }
    }
}
