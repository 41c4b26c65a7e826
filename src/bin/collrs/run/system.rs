//! Signals and process creation: the system calls of `collrs run` that have no safe form.

use rustix::process::{self, Pid, Signal, WaitStatus};
use rustix::thread::{CpuSet, sched_setaffinity};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{fmt, io, mem, ptr};

/// What the ranks are sent on our behalf, and the news of a child's end.
const CAUGHT: [Signal; 8] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::CHILD,
];

/// The signals that this process has blocked, to take them one at a time.
pub struct Signals {
    blocked: libc::sigset_t,
    before: libc::sigset_t,
}

pub struct Caught {
    pub signal: Signal,
    pub sender: Option<Pid>,
    /// Whether the terminal sent it, to the whole process group.
    pub from_keyboard: bool,
}

impl Signals {
    pub fn block() -> Self {
        // SAFETY: zero is a valid `sigset_t`, and each call gets valid sets and signal numbers.
        unsafe {
            let mut signals = Self { blocked: mem::zeroed(), before: mem::zeroed() };
            libc::sigemptyset(&mut signals.blocked);
            for signal in CAUGHT {
                libc::sigaddset(&mut signals.blocked, signal.as_raw());
            }
            libc::sigprocmask(libc::SIG_BLOCK, &signals.blocked, &mut signals.before);
            // If our parent ignored it, children's statuses would be thrown away.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            signals
        }
    }

    /// The next signal, or `None` if the wait ended without one.
    pub fn wait(&self, limit: Option<Duration>) -> Option<Caught> {
        let limit = limit.map(|limit| libc::timespec {
            tv_sec: limit.as_secs() as _,
            tv_nsec: limit.subsec_nanos() as _,
        });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: zero is a valid `siginfo_t`, whose fields are all integers; the pointers live
        // through the call.
        let (number, code, sender) = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            (libc::sigtimedwait(&self.blocked, &mut info, limit), info.si_code, info.si_pid())
        };
        let signal = Signal::from_named_raw(number)?;
        let from_keyboard =
            code == libc::SI_KERNEL && [Signal::INT, Signal::QUIT].contains(&signal);
        Some(Caught { signal, sender: Pid::from_raw(sender.max(0)), from_keyboard })
    }
}

/// Gives the child's number in the parent, and `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the command forks before it has a second thread, so the child may do anything.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Starts a child that dies with this process, has the signal mask that we began with, and runs on
/// `cpus`. The caller reaps it.
pub fn spawn(mut command: Command, signals: &Signals, cpus: Option<CpuSet>) -> io::Result<Pid> {
    let (mask, parent) = (signals.before, process::getpid());
    let prepare = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(parent) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        if let Some(cpus) = &cpus {
            sched_setaffinity(None, cpus)?;
        }
        // SAFETY: the mask is one that `sigprocmask` gave.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &mask, ptr::null_mut()) };
        Ok(())
    };
    // SAFETY: `prepare` makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
    command.spawn().map(|child| Pid::from_child(&child))
}

/// How a process ended. Displays as the rest of a sentence about it.
#[derive(Clone, Copy)]
pub enum Ending {
    Exited(i32),
    Killed(i32),
}

impl Ending {
    /// The status that a shell would give.
    pub fn code(self) -> u8 {
        match self {
            Self::Exited(status) => status as u8,
            Self::Killed(signal) => 128 + signal as u8,
        }
    }
}

impl From<WaitStatus> for Ending {
    fn from(status: WaitStatus) -> Self {
        match status.terminating_signal() {
            Some(signal) => Self::Killed(signal),
            None => Self::Exited(status.exit_status().unwrap_or(1)),
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match *self {
            Self::Exited(status) => return write!(f, "exited with status {status}"),
            Self::Killed(libc::SIGABRT) => "SIGABRT",
            Self::Killed(libc::SIGBUS) => "SIGBUS",
            Self::Killed(libc::SIGFPE) => "SIGFPE",
            Self::Killed(libc::SIGHUP) => "SIGHUP",
            Self::Killed(libc::SIGILL) => "SIGILL",
            Self::Killed(libc::SIGINT) => "SIGINT",
            Self::Killed(libc::SIGKILL) => "SIGKILL",
            Self::Killed(libc::SIGPIPE) => "SIGPIPE",
            Self::Killed(libc::SIGQUIT) => "SIGQUIT",
            Self::Killed(libc::SIGSEGV) => "SIGSEGV",
            Self::Killed(libc::SIGTERM) => "SIGTERM",
            Self::Killed(signal) => return write!(f, "was killed by signal {signal}"),
        };
        write!(f, "was killed by {name}")
    }
}

pub fn random_name() -> Result<String, String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| format!("cannot get random bytes: {cause}"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
