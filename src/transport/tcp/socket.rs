//! The system calls that only data connections need.

use crate::os::fork::Private;
use crate::os::net::{self, Socket};
use crate::transport::Route;
use rustix::event::{PollFd, PollFlags};
use rustix::fd::{AsFd, AsRawFd};
use socket2::{Domain, MaybeUninitSlice, TcpKeepalive, Type};
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// As [`net::receive`], into two pieces.
pub fn receive_both(
    socket: &Socket,
    [first, second]: [&mut [MaybeUninit<u8>]; 2],
) -> io::Result<usize> {
    if second.is_empty() {
        return net::receive(socket, first);
    }
    match socket.recv_vectored(&mut [first, second].map(MaybeUninitSlice::new)) {
        Ok((0, _)) => {
            Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"))
        }
        Ok((read, _)) => Ok(read),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => Ok(0),
        Err(error) => Err(error),
    }
}

/// True after an error too, which the next write meets.
pub fn is_writable(socket: &Socket) -> bool {
    let mut watched = [PollFd::new(socket, PollFlags::OUT)];
    rustix::event::poll(&mut watched, Some(&Default::default())).is_ok_and(|ready| ready > 0)
}

/// The bytes that the kernel has taken, and the peer's has not acknowledged.
pub fn unacknowledged(socket: &Socket) -> u64 {
    queued(socket, libc::TIOCOUTQ as _)
}

/// Those of them that it has not sent even once.
pub fn unsent(socket: &Socket) -> u64 {
    const SIOCOUTQNSD: u32 = 0x894b;
    queued(socket, SIOCOUTQNSD)
}

fn queued(socket: &Socket, request: u32) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one integer.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), request as _, &mut bytes) };
    bytes as u64
}

/// What the kernel knows of a connection's health.
pub fn info(socket: &Socket) -> libc::tcp_info {
    let mut size = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct is made of integers, and the kernel writes at most `size` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut size,
        );
        info
    }
}

/// Sets the longest pause between retransmissions. Linux has that from version 6.15 on.
pub fn limit_backoff(socket: &Socket, limit: Duration) {
    const TCP_RTO_MAX_MS: i32 = 44;
    let (fd, limit) = (socket.as_fd().as_raw_fd(), limit.as_millis() as libc::c_int);
    // SAFETY: the kernel reads one integer.
    unsafe {
        libc::setsockopt(fd, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (&raw const limit).cast(), 4)
    };
}

/// Has the kernel end the connection once its peer has been silent, or full, for `limit`.
pub fn give_up_after(socket: &Socket, limit: Duration) -> io::Result<()> {
    socket.set_tcp_user_timeout(Some(limit.min(Duration::from_millis(i32::MAX as u64))))
}

/// Has the kernel notice a silent peer while nothing is being sent.
pub fn keep_alive(socket: &Socket) {
    let pause = Duration::from_secs(5);
    let _ =
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(2 * pause).with_interval(pause));
}

/// BBR paces each connection by its own estimate of the link. Collectives use several connections
/// by turns, which makes every estimate too low, so they take a controller that does not pace.
pub fn avoid_pacing(socket: &Socket) {
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        // An ordinary user may be allowed only the second.
        let _ = socket.set_tcp_congestion(b"cubic").or_else(|_| socket.set_tcp_congestion(b"reno"));
    }
}

fn ip(address: io::Result<socket2::SockAddr>) -> Option<IpAddr> {
    Some(address.ok()?.as_socket()?.ip().to_canonical())
}

pub fn route(socket: &Socket) -> Option<Route> {
    ip(socket.local_addr()).zip(ip(socket.peer_addr()))
}

/// The address that the kernel would send from. Connecting a datagram socket sends nothing.
pub fn source_for(to: IpAddr) -> Option<IpAddr> {
    let to = SocketAddr::new(to, 9);
    let socket =
        Private::open(|| socket2::Socket::new(Domain::for_address(to), Type::DGRAM, None)).ok()?;
    socket.connect(&to.into()).ok()?;
    ip(socket.local_addr())
}
