//! What the program around the library does: it forks, takes signals, and runs in a sandbox.

use crate::harness::{Kind::*, *};
use collrs::ErrorKind;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Runs `body` in a forked child, which then calls `exit`, and checks that it succeeded.
fn in_a_child(body: fn()) {
    // SAFETY: the C library's allocator works after a fork, and `body` needs nothing else.
    match unsafe { libc::fork() } {
        0 => std::process::exit(std::panic::catch_unwind(body).is_err().into()),
        child => {
            let mut status = -1;
            // SAFETY: `status` is writable.
            assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
            assert_eq!(status, 0);
        }
    }
}

#[test]
fn a_forked_child_harms_nothing() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 4, &[]);
        job.exercise();
        let mut pending = job.start_without(&[0, 3], Op::LARGE, perform);
        for rank in [0, 3] {
            job[rank].call((), |()| {
                in_a_child(|| {});
                in_a_child(|| {
                    // libfabric does not say which are its own.
                    assert!(own::sockets(()) == 0 || is_over_rdma());
                    assert!(own::shared_memory(()).is_empty());
                    for error in [Op::SMALL, Op::new(Shift, 1)].map(|op| perform(op).unwrap_err()) {
                        assert_eq!(error.kind(), ErrorKind::InvalidUsage);
                        assert_says(error, &["this process is a fork"]);
                    }
                    assert!(comm().split(Some(0), 0).is_err());
                    comm().abort();
                    drop(take_comm());
                });
                // A child may make communicators of its own.
                in_a_child(|| {
                    let comms = collrs::Communicator::init_all(2).unwrap();
                    in_parallel(&comms, |comm| Op::SMALL.on(comm).unwrap());
                });
            });
        }
        pending.extend([0, 3].map(|rank| job[rank].start(Op::LARGE, perform)));
        assert_eq!(wait_all(pending), vec![Ok(()); 4]);
        job.exercise();
    });
}

#[test]
fn no_descriptor_passes_through_exec() {
    // This spawns without `fork`, so no fork handler closes anything.
    fn inherited((): ()) -> String {
        let listing = std::process::Command::new("ls").arg("/proc/self/fd").output().unwrap();
        String::from_utf8(listing.stdout).unwrap()
    }
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 4, &[]);
        let before = job.each((), inherited);
        job.init(Way::Id);
        job.exercise();
        assert_eq!(job.each((), inherited), before);
        job.exercise();
    });
}

static SIGNALS: AtomicU32 = AtomicU32::new(0);

/// Interrupts the calling thread a thousand times a second, with no `SA_RESTART`.
fn start_signals((): ()) {
    extern "C" fn count(_: i32) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    // SAFETY: the structs are plain data, and the handler only counts.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = count as extern "C" fn(i32) as usize;
        assert_eq!(libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut()), 0);
        let mut event: libc::sigevent = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGALRM);
        event.sigev_notify_thread_id = libc::gettid();
        let mut timer = std::mem::zeroed();
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        let period = libc::timespec { tv_sec: 0, tv_nsec: 1_000_000 };
        let times = libc::itimerspec { it_interval: period, it_value: period };
        assert_eq!(libc::timer_settime(timer, 0, &times, std::ptr::null_mut()), 0);
    }
}

#[test]
fn signals_change_no_result() {
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 4, &[]);
        job.each((), start_signals);
        for way in [Way::Id, Way::Environment] {
            job.init(way);
            job.exercise();
            job.succeed(Op::LARGE, perform);
        }
        assert!(job.each((), |()| SIGNALS.load(Relaxed)).iter().all(|count| *count > 10));
    });
}

#[test]
fn deadlines_expire_under_signals() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 2, &[("COLLRS_TIMEOUT", "1")]);
        job[1].call((), start_signals);
        assert_fault(&promptly(|| job[1].call(Op::SMALL, perform)), TIMEOUT, &[0], &[]);
    });
    let job = Job::spawn(Layout::Shm, 1, &[("COLLRS_INIT_TIMEOUT", "1")]);
    job.each((), start_signals);
    let results = promptly(|| wait_all(job.start_init(Way::Id, [(0, 0, 2)])));
    assert_fault(&results[0], TIMEOUT, &[1], &[]);
}

/// Ranks run with the default action for `SIGPIPE`, which would end them.
#[test]
fn a_write_to_a_dead_peer_raises_no_signal() {
    in_parallel([Op::new(Send, 100), Op::new(Broadcast, 1 << 20).root(1)], |op| {
        let job = Job::start(Layout::Tcp, 2, &[]);
        job.exercise();
        job[0].kill();
        assert_fault(&job[1].call(op, repeat), DIED, &[0], &[&job.describe(0)]);
    });
}

fn forbid_reading_other_processes((): ()) {
    use libc::{SYS_pidfd_getfd, SYS_pidfd_open, SYS_process_vm_readv, SYS_process_vm_writev};
    own::forbid(vec![SYS_process_vm_readv, SYS_process_vm_writev, SYS_pidfd_open, SYS_pidfd_getfd]);
    let nothing = std::ptr::null();
    // SAFETY: no memory is named.
    assert_eq!(unsafe { libc::process_vm_readv(libc::getpid(), nothing, 0, nothing, 0, 0) }, -1);
}

#[test]
fn process_vm_readv_is_refused_on_one_rank() {
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 4, &[]);
        let work = || {
            job.exercise();
            for op in [Op::LARGE, Op::new(Broadcast, 2 << 20), Op::new(Shift, 2 << 20)] {
                job.succeed(op, perform);
            }
        };
        job[1].call((), forbid_reading_other_processes);
        job.init(Way::Id);
        work();
        job[2].call((), forbid_reading_other_processes);
        work();
    });
}
