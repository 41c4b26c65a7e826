//! Tries `process_vm_readv` in a short-lived process, which has the calling thread's filters.
//!
//! The process sends no signal when it ends, so the program gets no `SIGCHLD`, and its `wait` does
//! not find it. It runs none of the program's handlers, and dumps no core.

use crate::os::memory;
use crate::os::{file, without_signals};
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit, WaitOptions};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

const STACK_BYTES: usize = 64 << 10;

struct Probe {
    pid: u32,
    /// The limit on the size of a core dump that prevents one.
    core_limit: u64,
    /// Whether it runs in the caller's memory, which saves copying the page tables.
    shares_memory: bool,
    /// Whether no limit prevents a dump. The setting that does belongs to the memory.
    must_be_undumpable: bool,
}

/// Before Linux 5.16, a signal that dumps core ends every process that shares the memory.
fn dumps_spare_other_processes() -> Option<bool> {
    let release = file::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?) >= (5, 16))
}

pub fn survives_read(pid: u32) -> bool {
    let pattern = file::read_to_string("/proc/sys/kernel/core_pattern").ok();
    let can_limit = process::getrlimit(Resource::Core).maximum != Some(0);
    // A dump to a pipe ignores every limit but 1, and one to a socket ignores them all.
    let limit = match pattern.map(|pattern| pattern.chars().next()) {
        Some(Some('|')) => can_limit.then_some(1),
        Some(Some('@')) | None => None,
        Some(_) => Some(0),
    };
    let shares_memory = limit.is_some() && dumps_spare_other_processes() == Some(true);
    let core_limit = limit.unwrap_or(0);
    Probe { pid, core_limit, shares_memory, must_be_undumpable: limit.is_none() }.run()
        == Some(true)
}

extern "C" fn body(probe: *mut c_void) -> c_int {
    // SAFETY: `run` passes a probe, and waits. The set is plain data, and no memory is read.
    unsafe {
        let probe = &*probe.cast::<Probe>();
        // A trap with its signal blocked kills, and does not run the program's handler.
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, null_mut());
        let limit = Some(probe.core_limit);
        if process::setrlimit(Resource::Core, Rlimit { current: limit, maximum: limit }).is_err()
            || probe.must_be_undumpable
                && process::set_dumpable_behavior(DumpableBehavior::NotDumpable).is_err()
        {
            return 1;
        }
        memory::read_process(probe.pid, [(null_mut(), 0, 0); 2]);
    }
    0
}

impl Probe {
    /// `None` if no process could be made.
    fn run(&self) -> Option<bool> {
        // A child that has memory of its own would lack a `Mapping`.
        let mut stack = vec![0u128; STACK_BYTES / size_of::<u128>()];
        let top = stack.as_mut_ptr_range().end.cast();
        let flags = libc::CLONE_VFORK | if self.shares_memory { libc::CLONE_VM } else { 0 };
        let argument = std::ptr::from_ref(self).cast_mut().cast();
        // SAFETY: this thread sleeps until the child ends, so the stack and the probe outlive it.
        // `body` takes no lock and allocates nothing.
        let child = without_signals(|| unsafe { libc::clone(body, top, flags, argument) });
        let child = Pid::from_raw(child.max(0))?;
        let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
        let ended = rustix::io::retry_on_intr(|| process::waitpid(Some(child), any_kind));
        Some(ended.ok()??.1.exit_status() == Some(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

    fn filter_this_thread(action: u32) {
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            step(BPF_JMP | BPF_JEQ, 1, libc::SYS_process_vm_readv as u32),
            step(BPF_RET, 0, action),
            step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
        rustix::thread::set_no_new_privs(true).unwrap();
        // SAFETY: the kernel copies the program, which is valid for this call.
        let status =
            unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) };
        assert_eq!(status, 0);
    }

    /// The C tests cover the way that this machine's kernel and core pattern choose.
    #[test]
    fn a_probe_with_memory_of_its_own_tells_filters_apart() {
        let actions = [
            (libc::SECCOMP_RET_ALLOW, true),
            (libc::SECCOMP_RET_KILL_PROCESS, false),
            (libc::SECCOMP_RET_TRAP, false),
        ];
        for (action, survives) in actions {
            let probe = move || {
                filter_this_thread(action);
                Probe {
                    pid: std::process::id(),
                    core_limit: 0,
                    shares_memory: false,
                    must_be_undumpable: true,
                }
                .run()
            };
            assert_eq!(std::thread::spawn(probe).join().unwrap(), Some(survives));
        }
        assert_eq!(process::dumpable_behavior(), Ok(DumpableBehavior::Dumpable));
    }
}
