//! Another thread aborts a call that is blocked.

use crate::harness::{Kind::*, *};
use collrs::internal::ffi;
use collrs::{Communicator, ErrorKind, Fault, ReduceOp, Result};
use parking_lot::Mutex;
use rustix::process::Signal;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// The target is a tenth of a second.
const QUICK: Duration = Duration::from_secs(2);
const COUNT: usize = 1 << 20;

static BUFFER: Mutex<Vec<f32>> = Mutex::new(Vec::new());
static OTHER: Mutex<Option<Communicator>> = Mutex::new(None);

fn reduce_until_aborted((): ()) -> Result<()> {
    let (comm, mut buffer) = (comm(), BUFFER.lock());
    buffer.resize(COUNT, 0.0);
    let result = std::thread::scope(|scope| {
        scope.spawn(|| {
            sleep(0.3);
            let start = Instant::now();
            comm.abort();
            assert!(start.elapsed() < QUICK, "the abort took {:?}", start.elapsed());
        });
        (0..).try_for_each(|_| comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum))
    });
    buffer.fill(-1.0);
    result
}

#[test]
fn abort_needs_no_peer() {
    on_each_layout(|layout| {
        for peers in ["running", "late", "stopped", "dead"] {
            let job = Job::start(layout, 4, &[]);
            job.each((), |()| *OTHER.lock() = comm().split(Some(0), 0).unwrap());
            let op = Op::new(AllReduce, COUNT);
            let zeros = |count| {
                let mut buffer = vec![0.0f32; count];
                (0..).try_for_each(|_| comm().all_reduce_in_place(&mut buffer, ReduceOp::Sum))
            };
            let running = (peers != "late").then(|| job.start_without(&[1], op.count, zeros));
            for rank in [0, 2, 3] {
                match peers {
                    "stopped" => job[rank].stop(),
                    "dead" => job[rank].kill(),
                    _ => {}
                }
            }
            let result = promptly(|| job[1].call((), reduce_until_aborted));
            if peers == "dead" {
                assert_eq!(result.unwrap_err().fault(), Some(Fault::Died));
                continue;
            }
            let text = format!("{} aborted the communicator", job.describe(1));
            assert_fault(&result, (ErrorKind::InvalidUsage, Fault::Aborted), &[1], &[&text]);

            job.ranks.iter().for_each(|rank| rank.signal(Signal::CONT));
            let pending = running.unwrap_or_else(|| job.start_without(&[1], op.count, zeros));
            for result in promptly(|| wait_all(pending)) {
                assert_fault(&result, (ErrorKind::Remote, Fault::Aborted), &[1], &[&text]);
            }
            job.succeed(op, |op| op.on(OTHER.lock().as_ref().unwrap()));
            assert!(job[1].call((), |()| BUFFER.lock().iter().all(|value| *value == -1.0)));
        }
    });
}

/// The handle of a blocking init is published before the ranks meet, so that it can be aborted.
static HANDLE: AtomicUsize = AtomicUsize::new(0);

fn start_joining((id, rank): (Vec<u8>, i32)) {
    let id = ffi::collrsUniqueId { internal: bytemuck::pod_read_unaligned(&id) };
    std::thread::spawn(move || {
        // SAFETY: the handle has the size of a pointer, and lives for ever.
        let result = unsafe { ffi::collrsCommInitRank(HANDLE.as_ptr().cast(), 4, id, rank) };
        eprintln!("the init gave {result:?}");
    });
}

#[test]
fn abort_during_init() {
    in_parallel([(0, false), (1, false), (1, true)], |(quitter, host_stops)| {
        let job = Job::spawn(Layout::Mixed, 3, &[("COLLRS_WARN_INTERVAL", "0.1")]);
        let id = job[0].call((), unique_id);
        job[quitter].call((id.clone(), quitter as i32), start_joining);
        let join = |rank| job[rank].start((id.clone(), rank, 4), join_by_id);
        let pending = job.others(&[quitter]).into_iter().map(join).collect();
        job[quitter].await_log(&["for rank 3 of 4"]);
        if host_stops {
            job[0].stop();
        }
        let took = job[quitter].call((), |()| {
            let start = Instant::now();
            ffi::collrsCommAbort(HANDLE.load(SeqCst) as _);
            start.elapsed()
        });
        assert!(took < QUICK, "the abort took {took:?}");
        let line = promptly(|| job[quitter].await_log(&["the init gave"]));
        assert!(!line.contains("Success"), "{line}");
        job[0].signal(Signal::CONT);
        for result in promptly(|| wait_all(pending)) {
            let text = format!("rank {quitter} aborted");
            assert_fault(&result, (ErrorKind::Remote, Fault::Aborted), &[quitter], &[&text]);
        }
    });
}
