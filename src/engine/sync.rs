//! The primitives under the queue. The loom models compile its files over their own.

pub use crate::os::fork::this_thread;
pub use crate::os::sync::{Condvar, Mutex, MutexGuard};
pub use std::sync::atomic::AtomicUsize;
pub use std::thread::JoinHandle;

/// The thread runs in the default floating-point mode, whichever its maker is in.
pub fn spawn(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> crate::error::Result<JoinHandle<()>> {
    crate::os::spawn(name, || crate::float_mode::in_default(body))
}
