//! Seccomp filters, which may answer a system call by killing its caller.
//!
//! A filter cannot be read without privileges, and belongs to a thread. Only `/proc` tells of one
//! with no call that it might dislike. Under a filter the library does without its optional calls,
//! except `process_vm_readv`, which is worth a trial in another process.

mod probe;

use super::file;
use super::fork::Private;
use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags};
use std::cell::{Cell, RefCell};
use std::sync::{Arc, Weak};

pub const THREAD_STATUS: &str = "/proc/thread-self/status";

thread_local! {
    static STATUS: RefCell<Weak<Status>> = const { RefCell::new(Weak::new()) };
    /// A count of this thread's filters, and whether a probe survived them. Filters are only ever
    /// added, so the count identifies them.
    static PROBED: Cell<(u32, bool)> = const { Cell::new((0, true)) };
}

/// `None` for filters that the kernel does not count, as before Linux 5.9.
fn count_filters(status: &str) -> Option<u32> {
    match file::field(status, "Seccomp") {
        None | Some("0") => Some(0),
        Some(_) => file::field(status, "Seccomp_filters")?.parse().ok(),
    }
}

/// Whether the calling thread is known to have a filter.
pub fn is_filtered() -> bool {
    file::read_to_string(THREAD_STATUS).is_ok_and(|status| count_filters(&status) != Some(0))
}

/// One thread's status file. It is kept open, as a later filter may forbid opening files.
struct Status(Private<OwnedFd>);

impl Status {
    /// The calling thread's, if some communicator has it open.
    fn shared() -> Option<Arc<Self>> {
        let status = STATUS.try_with(|status| status.borrow().upgrade()).ok()??;
        (!status.0.is_inherited()).then_some(status)
    }

    fn open() -> Option<Arc<Self>> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = Private::open(|| rustix::fs::open(THREAD_STATUS, flags, Mode::empty())).ok()?;
        let status = Arc::new(Self(file));
        let _ = STATUS.try_with(|shared| shared.replace(Arc::downgrade(&status)));
        Some(status)
    }

    /// `None` also if the thread has ended.
    fn filters(&self) -> Option<u32> {
        let mut bytes = vec![0; 4096];
        loop {
            match rustix::io::pread(&self.0, &mut bytes[..], 0).ok()? {
                read if read == bytes.len() => bytes.resize(4 * read, 0),
                read => return count_filters(&String::from_utf8_lossy(&bytes[..read])),
            }
        }
    }
}

/// Whether the thread that drives a communicator would survive `process_vm_readv`.
#[derive(Clone)]
pub struct ReadPermission {
    /// Of the last thread that asked.
    status: Option<Arc<Status>>,
    /// The filters when the communicator was made. Later ones get no probe: a program that locks
    /// itself down after its set-up often forbids new processes too.
    first_filters: Option<u32>,
    answer: Option<bool>,
}

impl ReadPermission {
    pub fn new() -> Self {
        let status = Status::shared().or_else(Status::open);
        let first_filters = status.as_ref().and_then(|status| status.filters());
        Self { status, first_filters, answer: None }
    }

    /// The next [`check`](Self::check) may come from another thread, or after the program's code.
    #[inline(always)]
    pub fn expire(&mut self) {
        self.answer = None;
    }

    /// `pid` is the process to read.
    pub fn check(&mut self, pid: u32) -> bool {
        let answer = self.answer.unwrap_or_else(|| self.look(pid) == Some(true));
        *self.answer.insert(answer)
    }

    fn look(&mut self, pid: u32) -> Option<bool> {
        let first = self.first_filters?;
        let status = match Status::shared() {
            Some(status) => status,
            // The last thread's new filter may be every thread's, and forbid opening files.
            None if self.status.as_ref()?.filters().is_some_and(|now| now > first) => return None,
            None => Status::open()?,
        };
        let filters = self.status.insert(status).filters()?;
        if filters <= first && PROBED.get().0 != filters {
            PROBED.set((filters, probe::survives_read(pid)));
        }
        Some(PROBED.get() == (filters, true))
    }
}
