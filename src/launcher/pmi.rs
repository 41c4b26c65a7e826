//! A client of PMI-1, the line protocol on the socket that Hydra passes as `PMI_FD`.
//!
//! Hydra answers without `init`, so the socket stays as it was for an MPI library in the same
//! process. But once a rank has spoken, Hydra kills the job if it exits without `finalize`, and
//! closes the socket after that. So we speak only when we must, and finalize as the process exits.

use crate::os::fork::{PerProcess, Private};
use crate::os::sync::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

/// How long the launcher may take to answer by itself.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// How long the last rank may take to arrive.
const BARRIER_LIMIT: Duration = Duration::from_secs(600);
const FAREWELL_LIMIT: Duration = Duration::from_secs(2);
const LONGEST_LINE: usize = 4096;

/// The socket that is owed a `finalize`, and the process that owes it: a forked child does not.
static SPOKEN: PerProcess<Mutex<Option<(Server, u32)>>> = PerProcess::new();

/// A destructor, since those run after the exit handlers from which programs call `MPI_Finalize`.
#[used]
#[unsafe(link_section = ".fini_array")]
static FAREWELL: extern "C" fn() = farewell;

extern "C" fn farewell() {
    if let Some((mut server, pid)) = SPOKEN.existing().and_then(|it| it.try_lock()?.take())
        && pid == std::process::id()
        && !mpi_was_initialized()
    {
        let _ = server.ask("cmd=finalize", FAREWELL_LIMIT);
    }
}

/// Whether an MPI library has taken the socket over, and with it the duty to finalize.
fn mpi_was_initialized() -> bool {
    let mut flag = 0;
    // SAFETY: the MPI standard gives the function this signature, and allows it at any time.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"MPI_Initialized".as_ptr());
        let function: Option<unsafe extern "C" fn(*mut c_int) -> c_int> =
            std::mem::transmute(symbol);
        function.is_some_and(|function| function(&mut flag) == 0) && flag != 0
    }
}

/// The launcher's end of the conversation. Errors are causes, for the caller to put in a sentence.
pub struct Server(Private<OwnedFd>);

impl Server {
    /// Talks over a copy of the descriptor `fd`.
    pub fn inherited(fd: RawFd) -> Result<Self, String> {
        let closed = || format!("PMI_FD, descriptor {fd}, is not the launcher's socket any more");
        if fd < 0 {
            return Err(closed());
        }
        // SAFETY: the number is not -1, and the borrow lasts for one `fcntl`, which refuses a
        // closed descriptor and leaves an open one unchanged.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        let copy = Private::open(|| fcntl_dupfd_cloexec(socket, 0)).map_err(|_| closed())?;
        // A program between the launcher and us may have closed the descriptor, and the number
        // may now be something else. Hydra's is one end of a pair that another process made.
        let address = socket2::SockRef::from(&copy).peer_addr().map_err(|_| closed())?;
        if !address.is_unnamed() || peer_pid(&copy) == std::process::id() {
            return Err(closed());
        }
        Ok(Self(copy))
    }

    /// A name for the job's ranks on this host that takes no request: the launcher's process.
    pub fn local_name(&self) -> Option<String> {
        let pid = Some(peer_pid(&self.0)).filter(|&pid| pid != 0)?;
        Some(format!("{pid}@{}", std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
    }

    /// The name of the job's key-value space, which Hydra makes unique. This is the first request.
    pub fn job_name(&mut self) -> Result<String, String> {
        let copy =
            Private::open(|| self.0.try_clone()).map_err(|cause| format!("PMI_FD: {cause}"))?;
        *SPOKEN.get().lock() = Some((Self(copy), std::process::id()));
        field(&self.ask("cmd=get_my_kvsname", ANSWER_LIMIT)?, "kvsname")
    }

    /// Gives every rank the `value` that one of them passes. All ranks must call this.
    pub fn share(&mut self, job: &str, key: &str, value: Option<&str>) -> Result<String, String> {
        let get = format!("cmd=get kvsname={job} key={key}");
        // A key can be put only once, and an earlier call may have done it.
        if let Some(value) = value
            && field(&self.ask(&get, ANSWER_LIMIT)?, "value").is_err()
        {
            self.ask(&format!("cmd=put kvsname={job} key={key} value={value}"), ANSWER_LIMIT)?;
        }
        self.ask("cmd=barrier_in", BARRIER_LIMIT)?;
        field(&self.ask(&get, ANSWER_LIMIT)?, "value")
    }

    /// Sends one line and reads one, a byte at a time so as to take nothing that follows it.
    fn ask(&mut self, request: &str, limit: Duration) -> Result<String, String> {
        let failed = |cause: Errno| format!("PMI_FD: {cause}");
        let line = format!("{request}\n");
        let mut unsent = line.as_bytes();
        while !unsent.is_empty() {
            let sent = retry_on_intr(|| send(&self.0, unsent, SendFlags::NOSIGNAL));
            unsent = &unsent[sent.map_err(failed)?..];
        }
        let deadline = Instant::now() + limit;
        let mut answer = Vec::new();
        while answer.len() < LONGEST_LINE {
            let mut byte = [0];
            match recv(&self.0, &mut byte, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err("the launcher closed PMI_FD".into()),
                Ok(_) if byte == *b"\n" => return Ok(String::from_utf8_lossy(&answer).into()),
                Ok(_) => answer.extend(byte),
                Err(Errno::AGAIN | Errno::INTR) => {
                    let left = deadline.checked_duration_since(Instant::now());
                    let left = left.and_then(|left| Timespec::try_from(left).ok());
                    let left =
                        left.ok_or_else(|| format!("no answer to {request} in {limit:?}"))?;
                    match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&left)) {
                        Ok(_) | Err(Errno::INTR) => {}
                        Err(cause) => return Err(failed(cause)),
                    }
                }
                Err(cause) => return Err(failed(cause)),
            }
        }
        Err(format!("the answer to {request} does not end"))
    }
}

/// The process that made the other end of a Unix socket; 0 if it is outside our PID namespace.
fn peer_pid(socket: &OwnedFd) -> u32 {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    let (fd, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `out` points to `length` writable bytes.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut length) };
    peer.pid as u32
}

/// The value of `name` in a successful answer.
fn field(answer: &str, name: &str) -> Result<String, String> {
    let find = |name: &str| {
        answer.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    };
    let value = find(name).filter(|_| find("rc").is_none_or(|code| code == "0"));
    value.map(str::to_owned).ok_or_else(|| format!("the launcher answered {answer:?}"))
}
