//! Non-blocking sockets that raise no SIGPIPE and pass through neither fork nor exec.

use super::fork::Private;
use super::{file, sandbox};
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};
use rustix::process::{self, Pid, PidfdFlags};
use socket2::{Domain, SockAddr, TcpKeepalive, Type};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

pub type Socket = Private<socket2::Socket>;

/// The kernel caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 65535;
/// How long a silent host has before its control connections fail. A message that is sent just
/// before the end starts the wait again, so it can take twice as long.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(12);

fn open(domain: Domain) -> io::Result<Socket> {
    Private::open(|| socket2::Socket::new(domain, Type::STREAM.nonblocking(), None))
}

pub fn has_spare_descriptor() -> bool {
    open(Domain::UNIX).is_ok()
}

/// A name in the abstract namespace leaves nothing on any file system.
fn abstract_address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

pub fn listen_unix(name: &str) -> io::Result<Socket> {
    let socket = open(Domain::UNIX)?;
    socket.bind(&abstract_address(name)?)?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// `WouldBlock` means that the listener exists and its backlog is full.
pub fn connect_unix(name: &str) -> io::Result<Socket> {
    let socket = open(Domain::UNIX)?;
    socket.connect(&abstract_address(name)?)?;
    Ok(socket)
}

/// With `is_free`, the address need not be usable yet, as a new IPv6 one is not.
pub fn listen_tcp(address: SocketAddr, is_free: bool) -> io::Result<Socket> {
    let socket = open(Domain::for_address(address))?;
    if is_free {
        let _ = socket.set_freebind_v4(true);
    }
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Listens on every address of both families, or on one loopback address.
pub fn listen_port(port: u16, loopback_only: bool) -> io::Result<Socket> {
    let (first, second) = if loopback_only {
        ((Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into())
    } else {
        ((Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into())
    };
    listen_tcp(first, false).or_else(|error| match error.raw_os_error() {
        Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL) => listen_tcp(second, false),
        _ => Err(error),
    })
}

/// Starts to connect, from `source` if that is given. The socket turns writable when that has
/// succeeded or failed.
pub fn connect_tcp(source: Option<IpAddr>, address: SocketAddr) -> io::Result<Socket> {
    let socket = open(Domain::for_address(address))?;
    if let Some(source) = source {
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    tune_tcp(&socket)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

pub fn accept(listener: &Socket) -> io::Result<Socket> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(Private::open(|| net::accept_with(listener, flags).map(socket2::Socket::from))?)
}

/// Sends small messages at once, and has the kernel notice a host that has gone silent. A control
/// connection sets a shorter limit on top: its end names all of that host's ranks.
pub fn tune_tcp(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(SILENCE_LIMIT / 3).with_interval(SILENCE_LIMIT / 12);
    socket.set_tcp_keepalive(&probes.with_retries(24))
}

/// A socket option that is made of C integers. rustix's wrappers know no process descriptor, and
/// cannot hold the zero PID that a peer in another PID namespace has.
fn option<const N: usize>(socket: &Socket, name: i32) -> Option<[i32; N]> {
    let mut value = [0; N];
    let mut size = size_of_val(&value) as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `size` bytes.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, name, value.as_mut_ptr().cast(), &mut size)
    };
    (status == 0).then_some(value)
}

/// Whether a TCP socket has sent data or a keepalive probe that was never acknowledged. The kernel
/// still knows that after a reset.
pub fn is_unacknowledged(socket: &Socket) -> bool {
    let (mut queued, mut info) = (0_i32, [0_u8; 4]);
    let (fd, mut size) = (socket.as_fd().as_raw_fd(), info.len() as libc::socklen_t);
    // SAFETY: the kernel writes one integer, and at most `size` bytes.
    unsafe {
        libc::ioctl(fd, libc::TIOCOUTQ, &mut queued);
        libc::getsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut size,
        );
    }
    let [_state, _congestion, _retransmits, probes] = info;
    queued > 0 || probes > 0
}

/// Who runs the other end of a Unix socket.
pub struct Credentials {
    /// `None` in a PID namespace that this process cannot see into.
    pub pid: Option<u32>,
    pub uid: u32,
}

pub fn peer_credentials(socket: &Socket) -> Option<Credentials> {
    (option(socket, libc::SO_DOMAIN) == Some([libc::AF_UNIX])).then_some(())?;
    let [pid, uid, _gid] = option(socket, libc::SO_PEERCRED)?;
    Some(Credentials { pid: (pid > 0).then_some(pid as u32), uid: uid as u32 })
}

/// Whether this is a Unix socket, and our user runs its other end.
pub fn is_same_user(socket: &Socket) -> bool {
    peer_credentials(socket).is_some_and(|peer| peer.uid == process::geteuid().as_raw())
}

/// In a user namespace, every user that it does not map shows as this one.
const OVERFLOW_UID: u32 = 65534;

/// Whether a user that the kernel has named is ours for certain.
pub fn is_own_user(uid: u32) -> bool {
    let maps_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    uid == process::geteuid().as_raw()
        && (uid != OVERFLOW_UID || file::read_to_string("/proc/self/uid_map").is_ok_and(maps_all))
}

pub fn is_user_or_root(socket: &Socket) -> bool {
    peer_credentials(socket).is_some_and(|peer| peer.uid == 0 || is_own_user(peer.uid))
}

/// Reads `expected` if that is what has come, and otherwise nothing. `None` if nothing has.
pub fn take_if(socket: &Socket, expected: &[u8]) -> Option<bool> {
    let mut bytes = vec![0; expected.len()];
    match retry_on_intr(|| net::recv(socket, &mut bytes[..], RecvFlags::PEEK)) {
        Err(Errno::AGAIN) => None,
        Ok((read, _)) if bytes[..read] == *expected => {
            Some(net::recv(socket, &mut bytes[..], RecvFlags::empty()).is_ok())
        }
        _ => Some(false),
    }
}

/// A descriptor that turns readable when the process at the other end of a Unix socket ends. It
/// needs Linux 5.3, and 6.5 across PID namespaces or under a seccomp filter.
pub fn peer_process(socket: &Socket) -> Option<Private<OwnedFd>> {
    let from_socket = || {
        let [fd] = option(socket, libc::SO_PEERPIDFD).ok_or(Errno::NOPROTOOPT)?;
        // SAFETY: the kernel has just opened this for us.
        Ok::<_, Errno>(unsafe { OwnedFd::from_raw_fd(fd) })
    };
    Private::open(from_socket).ok().or_else(|| {
        let [pid, _uid, _gid] = option(socket, libc::SO_PEERCRED)?;
        let pid = Pid::from_raw(pid).filter(|_| !sandbox::is_filtered())?;
        Private::open(|| process::pidfd_open(pid, PidfdFlags::empty())).ok()
    })
}

/// `None` where the call would block.
fn ready<T>(result: rustix::io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(Errno::AGAIN) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// The end of the stream is an error: no caller reads unless it expects more.
fn not_ended(count: Option<usize>) -> io::Result<usize> {
    match count {
        Some(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
        count => Ok(count.unwrap_or(0)),
    }
}

/// Writes what fits, and says how much that was.
pub fn send(socket: &Socket, parts: &[IoSlice], file: Option<BorrowedFd>) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extra = net::SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        extra.push(net::SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let sent = retry_on_intr(|| match (parts, file) {
        ([part], None) => net::send(socket, part, SendFlags::NOSIGNAL),
        _ => net::sendmsg(socket, parts, &mut extra, SendFlags::NOSIGNAL),
    });
    Ok(ready(sent)?.unwrap_or(0))
}

/// Reads what has arrived, and says how much that was. `into` must not be empty.
pub fn receive(socket: &Socket, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
    let read = retry_on_intr(|| Ok(net::recv(socket, &mut *into, RecvFlags::empty())?.1));
    not_ended(ready(read)?)
}

/// As [`receive`], with the descriptor that came with the bytes. That is an error if one was sent
/// and this process had no room for it.
pub fn receive_with_file(
    socket: &Socket,
    into: &mut [u8],
) -> io::Result<(usize, Option<io::Result<Private<OwnedFd>>>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extra = net::RecvAncillaryBuffer::new(&mut space);
    let mut parts = [IoSliceMut::new(into)];
    let mut message = Err(Errno::AGAIN);
    let file = Private::open(|| {
        message =
            retry_on_intr(|| net::recvmsg(socket, &mut parts, &mut extra, RecvFlags::CMSG_CLOEXEC));
        let file = extra.drain().find_map(|item| match item {
            net::RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        file.ok_or(Errno::NOMSG)
    });
    let message = ready(message)?;
    let dropped =
        message.as_ref().is_some_and(|read| read.flags.contains(net::ReturnFlags::CTRUNC));
    let file = match file {
        Err(Errno::NOMSG) => dropped.then(|| Err(Errno::MFILE.into())),
        file => Some(file.map_err(io::Error::from)),
    };
    Ok((not_ended(message.map(|read| read.bytes))?, file))
}

/// Whether this process or the system has run out of descriptors or memory.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

pub fn is_readable(file: &impl AsFd) -> bool {
    let mut watched = [rustix::event::PollFd::new(file, rustix::event::PollFlags::IN)];
    rustix::event::poll(&mut watched, Some(&Default::default())).is_ok_and(|ready| ready > 0)
}
