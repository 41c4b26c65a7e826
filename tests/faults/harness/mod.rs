//! Ranks that a test steers one step at a time, and the hosts that they run on.

mod calls;
mod hosts;
mod job;
pub mod own;
mod process;
pub mod relay;

pub use calls::{Kind, Op, Type, exercise, perform, repeat};
pub use hosts::{Host, Lan, is_root, skip};
pub use job::{
    Job, Layout, Way, comm, is_over_rdma, join_by_id, on_each_layout, take_comm, unique_id,
};
pub use process::{Pending, Process, wait_all};

use collrs::{Error, ErrorKind, Fault, Result};
use std::fmt::{Debug, Display};
use std::time::{Duration, Instant};

/// Nothing may take longer than this.
const LIMIT: Duration = Duration::from_secs(90);

/// What is meant to take under a second gets this long, on a machine that may be busy.
pub const PROMPT: Duration = Duration::from_secs(8);

pub fn sleep(seconds: f64) {
    std::thread::sleep(Duration::from_secs_f64(seconds));
}

/// Waits until `check` has no complaint.
#[track_caller]
pub fn eventually<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + LIMIT / 3;
    loop {
        match check() {
            Ok(value) => return value,
            Err(complaint) => assert!(Instant::now() < deadline, "timed out: {complaint}"),
        }
        sleep(0.02);
    }
}

#[track_caller]
pub fn promptly<T>(action: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let value = action();
    assert!(start.elapsed() < PROMPT, "it took {:?}", start.elapsed());
    value
}

/// Runs the cases at the same time. A failure's thread is named after its case.
pub fn in_parallel<T: Debug + Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            let test = &test;
            let name = format!("{}/{case:?}", std::thread::current().name().unwrap_or_default());
            std::thread::Builder::new().name(name).spawn_scoped(scope, move || test(case)).unwrap();
        }
    });
}

#[track_caller]
pub fn assert_says(text: impl Display, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in: {text}");
    }
}

/// Checks that `result` is this fault, about these ranks, and that its text has these parts.
#[track_caller]
pub fn assert_fault(
    result: &Result<()>,
    (kind, fault): (ErrorKind, Fault),
    ranks: &[usize],
    parts: &[&str],
) {
    let error: &Error = result.as_ref().expect_err("the call should have failed");
    assert_eq!((error.kind(), error.fault(), error.ranks()), (kind, Some(fault), ranks), "{error}");
    assert_says(error, parts);
}

pub const DIED: (ErrorKind, Fault) = (ErrorKind::Remote, Fault::Died);
pub const MISMATCH: (ErrorKind, Fault) = (ErrorKind::InvalidUsage, Fault::Mismatch);
pub const TIMEOUT: (ErrorKind, Fault) = (ErrorKind::Timeout, Fault::Timeout);
