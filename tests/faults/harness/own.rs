//! What a rank's process asks the kernel about itself.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use socket2::{SockAddr, SockRef};
use std::fs;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

/// Each open descriptor, and what it leads to.
pub fn descriptors((): ()) -> Vec<(RawFd, String)> {
    let entries: Vec<_> =
        fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).collect();
    let describe = |path: &std::path::PathBuf| {
        let target = fs::read_link(path).ok()?.to_str()?.to_owned();
        Some((path.file_name()?.to_str()?.parse().ok()?, target))
    };
    entries.iter().filter_map(describe).collect()
}

pub fn sockets((): ()) -> usize {
    descriptors(()).iter().filter(|(_, target)| target.starts_with("socket:")).count()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Listener {
    Tcp(std::net::SocketAddr),
    /// A name in the abstract namespace.
    Unix(String),
}

pub fn listeners((): ()) -> Vec<Listener> {
    let address = |(fd, _): &(RawFd, String)| -> Option<SockAddr> {
        // SAFETY: it is only asked about. If it has been closed since, that is an error.
        let fd = unsafe { BorrowedFd::borrow_raw(*fd) };
        let socket = SockRef::from(&fd);
        socket.is_listener().ok()?.then(|| socket.local_addr().ok())?
    };
    let describe = |address: SockAddr| match address.as_abstract_namespace() {
        Some(name) => Listener::Unix(String::from_utf8_lossy(name).into()),
        None => Listener::Tcp(address.as_socket().unwrap()),
    };
    descriptors(()).iter().filter_map(address).map(describe).collect()
}

/// The inodes of the shared memory that is mapped.
pub fn shared_memory((): ()) -> Vec<u64> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.lines().filter(|line| line.contains("memfd:"));
    shared.map(|line| line.split_whitespace().nth(4).unwrap().parse().unwrap()).collect()
}

/// A number from `/proc/self/status`, such as `Threads`, or `VmRSS` in KiB.
pub fn status(field: String) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(&format!("{field}:")));
    line.unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

/// Of all threads.
pub fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Sets the soft limit. `None` raises it to the hard one.
pub fn limit(resource: Resource, soft: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: soft.or(maximum), maximum }).unwrap();
}

/// Has every thread's calls of these system calls fail with `EPERM`, as in a container.
pub fn forbid(calls: Vec<libc::c_long>) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for call in calls {
        filter.push(step(BPF_JMP | BPF_JEQ, 1, call as u32));
        filter.push(step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    filter.push(step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel copies the program, which is valid for this call.
    assert_eq!(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) }, 0);
}
