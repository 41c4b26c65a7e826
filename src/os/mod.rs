//! System calls.

pub mod atomic;
mod clock;
pub mod file;
pub mod fork;
pub mod futex;
pub mod heap;
pub mod helper;
pub mod host;
pub mod interrupt;
pub mod memory;
pub mod net;
mod poller;
pub mod prefetch;
pub mod process;
pub mod processor;
pub mod sandbox;
pub mod scratch;
mod signals;
pub mod sync;
#[cfg(test)]
mod sync_tests;

pub use clock::{ordered_ticks, ticks};
pub use poller::{Poller, Token};
pub use signals::without_signals;

use crate::error::{Error, Result};
use std::io::Write;
use std::thread::{self, JoinHandle};

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| {
        Error::system("get random bytes", std::io::Error::other(error.to_string()))
    })?;
    Ok(bytes)
}

/// Starts a thread that takes none of the program's asynchronous signals.
pub fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let (starting, started) = std::sync::mpsc::channel::<()>();
    let (builder, body) = named(name, move || {
        drop(starting);
        body()
    });
    let thread = without_signals(|| builder.spawn(body));
    if sandbox::is_filtered() {
        // It opens a file to name itself, which the program's next filter may forbid.
        let _ = started.recv();
    }
    thread.map_err(|error| Error::system("start a thread", error))
}

/// A builder and a body that make a thread with this name. The standard library names a thread by
/// `prctl`, which a seccomp filter may kill for.
pub fn named<T, F: FnOnce() -> T>(
    name: &str,
    body: F,
) -> (thread::Builder, impl FnOnce() -> T + use<T, F>) {
    let (builder, late_name) = match sandbox::is_filtered() {
        true => (thread::Builder::new(), Some(name.to_owned())),
        false => (thread::Builder::new().name(name.into()), None),
    };
    let body = move || {
        if let Some(name) = late_name {
            let file = file::open(std::fs::File::options().write(true), "/proc/thread-self/comm");
            let _ = file.and_then(|mut file| file.write(name.as_bytes()));
        }
        body()
    };
    (builder, body)
}

/// Runs `hook` when the process calls `exit` or returns from `main`: once, however often it is given.
pub fn at_exit(hook: extern "C" fn()) {
    static HOOKS: sync::Mutex<Vec<usize>> = sync::Mutex::new(Vec::new());
    // A child that inherited the C library's lock on its list could not exit.
    fork::without_fork(|| {
        let mut hooks = HOOKS.lock();
        if !hooks.contains(&(hook as usize)) {
            hooks.push(hook as usize);
            // SAFETY: `hook` is a plain function; libc forgets it if this library is unloaded.
            unsafe { libc::atexit(hook) };
        }
    });
}
