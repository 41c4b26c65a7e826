//! Keeps the library's descriptors off 0, 1 and 2.
//!
//! A new descriptor takes the lowest free number. Moving it afterwards would leave a moment in which
//! another thread's output lands in it. So the free ones of the three are first taken by
//! placeholders, on which reads and writes fail as they do on a closed descriptor.

use rustix::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd, RawFd};
use rustix::fs::{Mode, OFlags};

const COUNT: RawFd = 3;

pub struct Placeholders {
    /// The threads that are opening something.
    users: usize,
    held: [bool; COUNT as usize],
}

/// The answer to a `command` of `fcntl` that takes no argument, or `None` if `fd` is closed.
fn ask(fd: RawFd, command: i32) -> Option<i32> {
    // SAFETY: the commands only read flags, and refuse a closed descriptor.
    Some(unsafe { libc::fcntl(fd, command) }).filter(|flags| *flags >= 0)
}

impl Placeholders {
    pub const NONE: Self = Self { users: 0, held: [false; COUNT as usize] };

    pub fn acquire(&mut self) {
        self.users += 1;
        for _ in (0..COUNT).filter(|fd| ask(*fd, libc::F_GETFD).is_none()) {
            if let Ok(file) = rustix::fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
                && file.as_raw_fd() < COUNT
            {
                self.held[file.into_raw_fd() as usize] = true;
            }
        }
    }

    pub fn release(&mut self) {
        self.users = self.users.saturating_sub(1);
        if self.users == 0 {
            self.clear();
        }
    }

    /// Closes the placeholders, but not what the program has since put in their places.
    pub fn clear(&mut self) {
        let Self { held, .. } = std::mem::replace(self, Self::NONE);
        for fd in (0..COUNT).filter(|fd| held[*fd as usize]) {
            if ask(fd, libc::F_GETFL).is_some_and(|flags| flags & libc::O_PATH != 0) {
                // SAFETY: it is the placeholder, which nothing else owns.
                unsafe { libc::close(fd) };
            }
        }
    }
}

/// Moves a descriptor that took a number which the program closed while it was being opened.
pub fn move_above<T: AsFd + From<OwnedFd>>(file: T) -> rustix::io::Result<T> {
    if file.as_fd().as_raw_fd() >= COUNT {
        return Ok(file);
    }
    rustix::io::fcntl_dupfd_cloexec(&file, COUNT).map(T::from)
}
