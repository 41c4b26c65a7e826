//! Runs a call in a short-lived child, so that it leaves no state in this process.

use crate::error::{Error, Result};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::{Serialize, de::DeserializeOwned};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// Only the pages that the answer fills are ever used.
const ANSWER_BYTES: usize = 4 << 20;
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Gives what `body` returns in a forked child, which runs none of the program's signal or exit
/// handlers. An error from `check`, which is called while this waits, kills the child.
pub fn run<T: Serialize + DeserializeOwned>(
    body: impl FnOnce() -> T,
    check: &dyn Fn() -> Result<()>,
) -> Result<T> {
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
    // SAFETY: a new mapping overlaps nothing.
    let memory = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), ANSWER_BYTES, access, flags) };
    let memory = memory.map_err(|error| Error::system("map a helper's memory", error))?;
    // SAFETY: the child uses the bytes until it ends, and only then does the parent.
    let bytes = || unsafe { std::slice::from_raw_parts_mut(memory.cast::<u8>(), ANSWER_BYTES) };
    // SAFETY: the C library keeps its allocator and loader usable in a child, which never returns.
    let child = super::signals::without_signals(|| match unsafe { libc::fork() } {
        0 => {
            let answer = catch_unwind(AssertUnwindSafe(body)).ok();
            let _ = postcard::to_slice(&answer, bytes());
            // SAFETY: it has no precondition.
            unsafe { libc::_exit(0) }
        }
        child => Pid::from_raw(child.max(0)).ok_or_else(std::io::Error::last_os_error),
    });
    let child = child.map_err(|error| Error::system("start a helper process", error));
    let answer = child.and_then(|child| wait(child, check)).and_then(|()| {
        let answer = postcard::from_bytes::<Option<T>>(bytes()).ok().flatten();
        answer.ok_or_else(|| Error::argument("the helper process that asked ended with no answer"))
    });
    // SAFETY: the answer borrows nothing from the mapping.
    let _ = unsafe { mm::munmap(memory, ANSWER_BYTES) };
    answer
}

/// An error from `waitpid` means that the program has reaped the child.
fn wait(child: Pid, check: &dyn Fn() -> Result<()>) -> Result<()> {
    let mut pause = Duration::from_micros(500);
    while matches!(process::waitpid(Some(child), WaitOptions::NOHANG), Ok(None)) {
        if let Err(error) = check() {
            let _ = process::kill_process(child, Signal::KILL);
            let _ =
                rustix::io::retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()));
            return Err(error);
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause + pause / 8);
    }
    Ok(())
}
