//! The process's communicators, as far as a fault of one bears on the others: a stream that it
//! holds also holds up their calls, their pinning and their ends.

use super::context::Context;
use super::hold::Hold;
use super::memory::PinnedMemory;
use crate::logging::emit;
use crate::os::fork::PerProcess;
use crate::os::sync::Mutex;
use std::ptr::addr_eq;
use std::sync::{Arc, Weak};

/// A communicator, as the others see it.
pub trait Live: Send + Sync {
    fn hold(&self) -> Option<&Hold>;
    /// Its reserve for a later init, if it is in `context`.
    fn reserve(&self, context: &Context) -> Option<&Mutex<Option<PinnedMemory>>>;
}

/// No CUDA call is made under this lock, as an abort takes it.
static LIVE: PerProcess<Mutex<Vec<Arc<dyn Live>>>> = PerProcess::new();

pub fn add(device: Arc<dyn Live>) {
    LIVE.get().lock().push(device);
}

pub fn remove(device: &dyn Live) {
    LIVE.get().lock().retain(|other| !addr_eq(&**other, device));
}

pub fn is_any_held() -> bool {
    LIVE.get().lock().iter().any(|device| device.hold().is_some_and(Hold::is_holding))
}

pub fn take_reserve(
    context: &Context,
    fits: impl Fn(&mut PinnedMemory) -> bool,
) -> Option<PinnedMemory> {
    let live = LIVE.get().lock();
    live.iter().find_map(|device| device.reserve(context)?.lock().take_if(&fits))
}

/// While this lives, no fault holds any stream.
pub struct Unheld(Vec<Weak<dyn Live>>);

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
        live.iter().filter_map(|device| device.hold()).for_each(Hold::suspend);
        Self(live.iter().map(Arc::downgrade).collect())
    }
}

impl Drop for Unheld {
    fn drop(&mut self) {
        for device in LIVE.get().lock().iter() {
            if self.0.iter().any(|suspended| addr_eq(suspended.as_ptr(), &**device)) {
                device.hold().inspect(|hold| hold.resume(false));
            }
        }
    }
}
