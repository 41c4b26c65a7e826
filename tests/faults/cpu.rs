//! What waiting costs. These tests count CPU time, which other load on the machine hardly changes.

use crate::harness::*;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// The share of a core that the process used during the call.
fn share_during(op: Op) -> f64 {
    let (start, used) = (Instant::now(), own::cpu_time());
    perform(op).unwrap();
    (own::cpu_time() - used).as_secs_f64() / start.elapsed().as_secs_f64()
}

#[test]
fn waiting_is_cheap_and_idling_is_free() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 4, &[]);
        job.exercise();
        let waiting = job.start_without(&[2], Op::SMALL, share_during);
        sleep(2.5);
        job[2].call(Op::SMALL, perform).unwrap();
        for share in wait_all(waiting) {
            assert!(share < 0.02, "a waiting rank used {share} of a core");
        }
        // The connections that the wait opened are closed some time later, which is work once.
        let idle = |()| {
            let second = |_| {
                let used = own::cpu_time();
                sleep(1.0);
                own::cpu_time() - used
            };
            (0..3).map(second).min().unwrap()
        };
        for used in job.each((), idle) {
            assert!(used < Duration::from_millis(3), "an idle rank used {used:?} in a second");
        }
    });
}

/// A rank that spun while its peer had no core would use whole time slices, of milliseconds each.
fn assert_no_collapse(job: &Job) {
    job.init(Way::Id);
    job.succeed(Op::SMALL, perform);
    let per_call = |calls| {
        let used = own::cpu_time();
        (0..calls).for_each(|_| perform(Op::SMALL).unwrap());
        (own::cpu_time() - used) / calls
    };
    for used in job.each(50, per_call) {
        assert!(used < Duration::from_millis(1), "a rank used {used:?} a call");
    }
    job.exercise();
}

#[test]
fn twelve_ranks_share_one_core() {
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 12, &[]);
        job.each(rustix::thread::sched_getcpu(), |core| {
            let mut cores = rustix::thread::CpuSet::new();
            cores.set(core);
            rustix::thread::sched_setaffinity(None, &cores).unwrap();
        });
        assert_no_collapse(&job);
    });
}

/// A rank that yielded at every wait would lose a time slice, of a millisecond or more, to each.
#[test]
fn ranks_keep_going_beside_a_busy_thread() {
    let job = Job::spawn(Layout::Shm, 2, &[]);
    job.init(Way::Id);
    let quartile = |core| {
        let mut cores = rustix::thread::CpuSet::new();
        cores.set(core);
        rustix::thread::sched_setaffinity(None, &cores).unwrap();
        let is_over = std::sync::atomic::AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(std::sync::atomic::Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
            let time = |_| {
                let start = Instant::now();
                (0..10).try_for_each(|_| comm().barrier()).map(|()| start.elapsed() / 10)
            };
            let times = (0..100).map(time).collect::<Result<Vec<_>, _>>();
            is_over.store(true, std::sync::atomic::Ordering::Relaxed);
            let mut times = times.unwrap();
            times.sort();
            times[times.len() / 4]
        })
    };
    for time in job.each(rustix::thread::sched_getcpu(), quartile) {
        assert!(time < Duration::from_micros(500), "a call took {time:?}");
    }
}

/// A control group below this process's own.
struct Quota(PathBuf);

impl Quota {
    fn of_half_a_core() -> Option<Self> {
        let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let file = match controllers {
                "" => "cpu.max",
                _ if controllers.split(',').any(|name| name == "cpu") => "cpu.cfs_quota_us",
                _ => return None,
            };
            let own = PathBuf::from("/sys/fs/cgroup").join(controllers).join(path);
            let folder = own.join(format!("collrs-test-{}", std::process::id()));
            own.join("cgroup.procs").exists().then(|| std::fs::create_dir(&folder).ok())??;
            let quota = Self(folder);
            // Of the default period, 100 ms.
            std::fs::write(quota.0.join(file), "50000").ok().map(|()| quota)
        })
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}

#[test]
fn two_ranks_share_a_quota() {
    let Some(quota) = Quota::of_half_a_core() else {
        return skip("root, and a control group with the CPU controller");
    };
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 2, &[]);
        for rank in &job.ranks {
            std::fs::write(quota.0.join("cgroup.procs"), rank.pid().to_string()).unwrap();
        }
        assert_no_collapse(&job);
    });
}
