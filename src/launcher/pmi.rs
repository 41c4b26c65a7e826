//! A client of PMI-1, the line protocol of Hydra and of Slurm's pmi2 plugin.
//!
//! Hydra answers without `init`, so the socket stays as it was for an MPI library in the same
//! process. But once a rank has spoken, Hydra kills the job if it exits without `finalize`, and
//! closes the socket after that. So we speak only when we must, and finalize as the process exits.

use super::exchange::{self, Offer, Shared};
use crate::error::{Error, Result};
use crate::os::fork::{self, PerProcess, Private};
use crate::os::sync::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::SockRef;
use std::ffi::c_int;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

/// How long the launcher may take to answer by itself.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// How long the last rank may take to arrive, where nothing else limits that.
const BARRIER_LIMIT: Duration = Duration::from_secs(600);
const FINALIZE_LIMIT: Duration = Duration::from_secs(2);
const LONGEST_LINE: usize = 4096;

/// What the launcher has told this process. It serves all its inits.
#[derive(Default)]
pub struct Session {
    server: Option<Server>,
    /// The process that must finalize.
    pid: u32,
    size: Option<usize>,
    name: Option<String>,
    shared: Option<Shared>,
}

static SESSION: PerProcess<Mutex<Session>> = PerProcess::new();

/// A destructor, since those run after the exit handlers from which programs call `MPI_Finalize`.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = at_unload;

extern "C" fn at_unload() {
    if let Some(mut session) = SESSION.existing().and_then(Mutex::try_lock)
        && session.pid == std::process::id()
        && mpi_is_initialized() != Some(true)
    {
        session.finalize();
    }
}

/// Whether an MPI library has taken the socket over, and with it the duty to finalize. `None` if the
/// process has no such library.
pub fn mpi_is_initialized() -> Option<bool> {
    let mut flag = 0;
    // SAFETY: the MPI standard gives the function this signature, and allows it at any time.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"MPI_Initialized".as_ptr());
        let function: Option<unsafe extern "C" fn(*mut c_int) -> c_int> =
            std::mem::transmute(symbol);
        function.map(|function| function(&mut flag) == 0 && flag != 0)
    }
}

/// Errors of the kind `InvalidArgument` are causes, for the caller to put in a sentence.
impl Session {
    pub fn get() -> MutexGuard<'static, Self> {
        SESSION.get().lock()
    }

    /// Starts to use the descriptor `PMI_FD`, and says nothing yet.
    pub fn inherit(&mut self, fd: RawFd) -> Result<()> {
        if self.server.is_none() && self.shared.is_none() {
            self.server = Some(Server::inherited(fd)?);
        }
        Ok(())
    }

    /// Introduces the rank `id` at `PMI_PORT`, and gives the job's size.
    pub fn connect(&mut self, address: &str, id: usize) -> Result<usize> {
        if self.size.is_none() {
            self.server = Some(Server::at(address)?);
            self.ask(&format!("cmd=initack pmiid={id}"))?;
            // The size, the rank and a debugging flag follow, a line each.
            let lines = [(); 3].map(|()| self.server()?.read_line(&within(ANSWER_LIMIT)));
            let lines = lines.into_iter().collect::<Result<Vec<_>>>()?.join(" ");
            self.size = field(&lines, "size")?.parse().ok();
        }
        self.size.ok_or_else(|| Error::argument("the launcher gave no size"))
    }

    /// Slurm wants this first, and takes it only once.
    pub fn init(&mut self) -> Result<()> {
        match self.shared {
            Some(_) => Ok(()),
            None => field(&self.ask("cmd=init pmi_version=1 pmi_subversion=1")?, "rc").map(drop),
        }
    }

    pub fn has_shared(&self) -> bool {
        self.shared.is_some()
    }

    pub fn finalize(&mut self) {
        if let Some(server) = self.server.take() {
            let _ = server.ask("cmd=finalize", &within(FINALIZE_LIMIT));
        }
    }

    /// A name for the job's ranks on this host that takes no request: the launcher's process.
    pub fn local_name(&self) -> Option<String> {
        let pid = Some(peer_pid(&self.server.as_ref()?.0)).filter(|&pid| pid != 0)?;
        Some(format!("{pid}@{}", std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
    }

    /// The name of the job's key-value space, which the launcher makes unique.
    pub fn job_name(&mut self) -> Result<String> {
        let name = match self.name.take() {
            Some(name) => name,
            None => field(&self.ask("cmd=get_my_kvsname")?, "kvsname")?,
        };
        Ok(self.name.insert(name).clone())
    }

    /// Tells the ranks of rank 0's `host`, and exchanges their keys. All ranks must call this.
    pub fn share(
        &mut self,
        rank: usize,
        size: usize,
        host: &str,
        offer: Option<Offer>,
    ) -> Result<Shared> {
        if let Some(shared) = &self.shared {
            return Ok(shared.clone());
        }
        let job = self.job_name()?;
        let name = |round: usize, rank: usize| format!("kvsname={job} key=collrs-{round}-{rank}");
        // A name can be put only once, and an earlier process of this rank may have done it.
        let mut round = 0;
        while field(&self.ask(&format!("cmd=get {}", name(round, rank)))?, "value").is_ok() {
            round += 1;
        }
        let value = exchange::encode(offer, host);
        field(&self.ask(&format!("cmd=put {} value={value}", name(round, rank)))?, "rc")?;
        let limit = within(BARRIER_LIMIT);
        self.server()?.ask("cmd=barrier_in", offer.map_or(&limit, |offer| offer.check))?;
        let get = |rank| field(&self.ask(&format!("cmd=get {}", name(round, rank)))?, "value");
        let mut shared = exchange::collect(rank, size, get)?;
        match offer {
            Some(_) => self.shared = Some(shared.clone()),
            None => shared.keys.clear(),
        }
        Ok(shared)
    }

    fn server(&self) -> Result<&Server> {
        self.server.as_ref().ok_or_else(|| Error::argument("the launcher's socket is closed"))
    }

    fn ask(&mut self, request: &str) -> Result<String> {
        self.pid = std::process::id();
        self.server()?.ask(request, &within(ANSWER_LIMIT))
    }
}

/// A check that fails after `limit`.
fn within(limit: Duration) -> impl Fn() -> Result<()> {
    let deadline = Instant::now() + limit;
    move || match Instant::now() < deadline {
        true => Ok(()),
        false => Err(Error::argument(format!("no answer in {limit:?}"))),
    }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::argument(format!("the launcher's socket: {cause}"))
}

/// The launcher's end of the conversation.
struct Server(Private<OwnedFd>);

impl Server {
    fn copy(fd: RawFd) -> Option<Self> {
        // SAFETY: the number is not -1, and the borrow lasts for one `fcntl`, which refuses a
        // closed descriptor and leaves an open one unchanged.
        let socket = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?;
        Private::open(|| fcntl_dupfd_cloexec(socket, 0)).ok().map(Self)
    }

    /// A program between the launcher and us may have closed the descriptor, and the number may now
    /// be something else. The launcher's is one end of a pair that another process made.
    fn inherited(fd: RawFd) -> Result<Self> {
        let is_launchers = |Self(socket): &Self| {
            SockRef::from(socket).peer_addr().is_ok_and(|address| address.is_unnamed())
                && peer_pid(socket) != std::process::id()
        };
        Self::copy(fd).filter(is_launchers).ok_or_else(|| {
            Error::argument(format!(
                "PMI_FD, descriptor {fd}, is not the launcher's socket any more"
            ))
        })
    }

    /// Hydra serves only a rank's latest connection, so an MPI library's is used if there is one.
    fn at(address: &str) -> Result<Self> {
        let places = fork::above_stdio(|| address.to_socket_addrs()).map_err(failed)?;
        let places = Vec::from_iter(places);
        let leads_there = |fd: &RawFd| {
            // SAFETY: the number is not -1, and `getpeername` changes nothing. A copy would not do
            // here, as closing the copy of a file drops the program's locks on it.
            let socket = unsafe { BorrowedFd::borrow_raw(*fd) };
            let peer = SockRef::from(&socket).peer_addr().ok().and_then(|peer| peer.as_socket());
            peer.is_some_and(|peer| places.contains(&peer))
        };
        let open = fork::above_stdio(|| {
            let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
            Vec::from_iter(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
        });
        if let Some(server) = open.into_iter().find(leads_there).and_then(Self::copy) {
            return Ok(server);
        }
        let stream = fork::above_stdio(|| TcpStream::connect(&places[..])).map_err(failed)?;
        Self::copy(stream.as_raw_fd()).ok_or_else(|| failed("no descriptor is free"))
    }

    fn ask(&self, request: &str, check: &dyn Fn() -> Result<()>) -> Result<String> {
        let line = format!("{request}\n");
        let mut unsent = line.as_bytes();
        while !unsent.is_empty() {
            let sent = retry_on_intr(|| send(&self.0, unsent, SendFlags::NOSIGNAL));
            unsent = &unsent[sent.map_err(failed)?..];
        }
        self.read_line(check)
    }

    /// Reads a byte at a time, so as to take nothing that follows the line.
    fn read_line(&self, check: &dyn Fn() -> Result<()>) -> Result<String> {
        let mut answer = Vec::new();
        while answer.len() < LONGEST_LINE {
            let mut byte = [0];
            match recv(&self.0, &mut byte, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(failed("it was closed")),
                Ok(_) if byte == *b"\n" => return Ok(String::from_utf8_lossy(&answer).into()),
                Ok(_) => answer.extend(byte),
                Err(Errno::AGAIN | Errno::INTR) => {
                    check()?;
                    let pause = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
                    let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&pause));
                }
                Err(cause) => return Err(failed(cause)),
            }
        }
        Err(failed("an answer does not end"))
    }
}

/// The process that made the other end of a Unix socket; 0 if it is outside our PID namespace, or
/// the socket is of another kind.
fn peer_pid(socket: &OwnedFd) -> u32 {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    let (fd, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `out` points to `length` writable bytes.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut length) };
    peer.pid as u32
}

/// The value of `name` in a successful answer.
fn field(answer: &str, name: &str) -> Result<String> {
    let find = |name: &str| {
        answer.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    };
    let value = find(name).filter(|_| find("rc").is_none_or(|code| code == "0"));
    value
        .map(str::to_owned)
        .ok_or_else(|| Error::argument(format!("the launcher answered {answer:?}")))
}
