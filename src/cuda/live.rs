//! The process's communicators, as far as a fault of one bears on the others: a stream that it
//! holds also holds up their calls, their pinning and their ends.

use super::context::Context;
use super::device::Device;
use super::hold::Hold;
use super::supply::Memory;
use crate::logging::emit;
use crate::os::fork::PerProcess;
use crate::os::sync::Mutex;
use std::sync::{Arc, Weak};

/// No CUDA call is made under this lock, as an abort takes it.
static LIVE: PerProcess<Mutex<Vec<Arc<Device>>>> = PerProcess::new();

pub fn add(device: &Arc<Device>) {
    LIVE.get().lock().push(device.clone());
}

pub fn remove(device: &Arc<Device>) {
    LIVE.get().lock().retain(|other| !Arc::ptr_eq(other, device));
}

pub fn is_any_held() -> bool {
    LIVE.get().lock().iter().any(|device| device.path.hold().is_some_and(Hold::is_holding))
}

pub fn take_reserve(context: &Context, fits: impl Fn(&mut Memory) -> bool) -> Option<Memory> {
    let live = LIVE.get().lock();
    let mut here = live.iter().filter(|device| device.context.is_same(context));
    here.find_map(|device| device.reserve.lock().take_if(&fits))
}

/// While this lives, no fault holds any stream.
pub struct Unheld(Vec<Weak<Device>>);

impl Unheld {
    pub fn begin() -> Self {
        if is_any_held() {
            emit!(
                Warn,
                "an init must wait for the CUDA streams that a failed communicator holds, so they \
                 go on, with garbage in that communicator's outputs"
            );
        }
        let live = LIVE.get().lock();
        live.iter().filter_map(|device| device.path.hold()).for_each(Hold::suspend);
        Self(live.iter().map(Arc::downgrade).collect())
    }
}

impl Drop for Unheld {
    fn drop(&mut self) {
        for device in LIVE.get().lock().iter() {
            if self.0.iter().any(|suspended| suspended.as_ptr() == Arc::as_ptr(device)) {
                device.path.hold().inspect(|hold| hold.resume(false));
            }
        }
    }
}
