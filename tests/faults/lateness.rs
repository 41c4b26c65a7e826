//! A rank is late, or stopped.

use crate::harness::{Kind::*, *};
use collrs::{ErrorKind, Fault};
use rustix::process::Signal;
use std::time::{Duration, Instant};

const OFTEN: (&str, &str) = ("COLLRS_WARN_INTERVAL", "0.5");

/// The seconds in each warning so far.
fn waits(rank: &Process) -> Vec<f64> {
    let seconds = |line: &str| line.split_once("has waited ")?.1.split_once(" s")?.0.parse().ok();
    rank.log().lines().filter_map(seconds).collect()
}

#[test]
fn waiting_ranks_name_the_absent_again_and_again() {
    on_each_layout(|layout| {
        for absent in [&[0][..], &[2, 5]] {
            let job = Job::start(layout, 6, &[OFTEN]);
            job.succeed(Op::SMALL, perform);
            job.succeed(Op::BARRIER, perform);
            let mut pending = job.start_without(absent, Op::SMALL, perform);
            let describe =
                |rank: &usize| format!("{}, whose last call was barrier #2", job.describe(*rank));
            let names = absent.iter().map(describe).collect::<Vec<_>>().join("; ");
            for rank in job.others(absent) {
                let opening = format!("WARN: allreduce #3 on \"world\": rank {rank} has waited ");
                eventually(|| {
                    let log = job[rank].log();
                    let is_right = |line: &&str| {
                        line.contains(&opening) && line.ends_with(&format!(" s for {names}"))
                    };
                    (log.lines().filter(is_right).count() >= 2).then_some(()).ok_or(log)
                });
                assert!(waits(&job[rank]).last() >= Some(&1.0));
            }
            pending.iter().for_each(Pending::assert_blocked);
            pending.extend(absent.iter().map(|rank| job[*rank].start(Op::SMALL, perform)));
            assert_eq!(wait_all(pending), vec![Ok(()); 6]);
        }
    });
}

#[test]
fn a_stopped_rank_is_named_and_may_go_on() {
    on_each_layout(|layout| {
        for stopped in [0, 3] {
            let job = Job::start(layout, 4, &[OFTEN]);
            job.succeed(Op::BARRIER, perform);
            job[stopped].stop();
            let mut pending = job.start_without(&[stopped], Op::SMALL, perform);
            let name = format!(" s for {}", job.describe(stopped));
            // Only a rank that shares its memory can tell what it called last.
            let last = if layout == Layout::Tcp { "" } else { "call was barrier #1" };
            for rank in job.others(&[stopped]) {
                job[rank].await_log(&["allreduce #2 ", &name, last, "which seems to be stopped"]);
            }
            job[stopped].signal(Signal::CONT);
            pending.push(job[stopped].start(Op::SMALL, perform));
            assert_eq!(wait_all(pending), vec![Ok(()); 4]);
        }
    });
}

#[test]
fn a_rank_that_is_stopped_inside_a_call_is_named() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 4, &[OFTEN]);
        let first = job[2].start(Op::LARGE, perform);
        job[2].await_log(&["allreduce #1 "]);
        job[2].stop();
        let mut pending = job.start_without(&[2], Op::LARGE, perform);
        for rank in [0, 1, 3] {
            job[rank].await_log(&[&format!(" s for {}", job.describe(2)), "seems to be stopped"]);
        }
        job[2].signal(Signal::CONT);
        pending.push(first);
        assert_eq!(wait_all(pending), vec![Ok(()); 4]);
    });
}

#[test]
fn a_late_sender_is_named() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 3, &[OFTEN]);
        let receive = job[0].start(Op::new(Receive, 5).root(2), perform);
        let name = format!("to send or receive, for {}", job.describe(2));
        job[0].await_log(&[&name, "has made no collective call"]);
        job[2].call(Op::new(Send, 5), perform).unwrap();
        receive.wait().unwrap();
    });
}

#[test]
fn a_timeout_turns_lateness_into_an_error() {
    let by_variable = [("COLLRS_TIMEOUT", "1"), ("TEST_COMM_NAME", "model")];
    let by_config = [("COLLRS_TIMEOUT", "900"), ("TEST_COMM_TIMEOUT", "1"), by_variable[1]];
    on_each_layout(|layout| {
        for (env, absent) in [(&by_variable[..], 0), (&by_config[..], 1)] {
            let job = Job::start(layout, 2, env);
            job.succeed(Op::new(Broadcast, 0), perform);
            let start = Instant::now();
            let result = promptly(|| job[1 - absent].call(Op::SMALL, perform));
            assert!(start.elapsed() >= Duration::from_secs(1));
            let name = format!(" s for {}, whose last ", job.describe(absent));
            let parts = ["allreduce #2 on \"model\": ", &name, "call was broadcast #1"];
            assert_fault(&result, TIMEOUT, &[absent], &parts);
            // The late rank hears of it, and does not wait in its turn.
            assert_fault(&job[absent].call(Op::SMALL, repeat), TIMEOUT, &[absent], &parts);
        }
    });
}

#[test]
fn one_ranks_timeout_is_a_remote_error_for_ranks_with_none() {
    on_each_layout(|layout| {
        let job = Job::spawn_with(layout, 4, &[], |rank, env| {
            let timeout = [("COLLRS_TIMEOUT", if rank == 1 { "0.5" } else { "0" })];
            Process::spawn(None, &[env, &timeout].concat())
        });
        job.init(Way::Id);
        let patient = job.start_without(&[1, 3], Op::SMALL, perform);
        let error = promptly(|| job[1].call(Op::SMALL, perform)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(error.ranks().contains(&3), "{error}");
        for result in promptly(|| wait_all(patient)) {
            let fault = (ErrorKind::Remote, Fault::Timeout);
            assert_fault(&result, fault, error.ranks(), &[&job.describe(3)]);
        }
    });
}

#[test]
fn a_short_wait_prints_nothing() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 3, &[]);
        let mut pending = job.start_without(&[1], Op::SMALL, perform);
        sleep(1.0);
        pending.push(job[1].start(Op::SMALL, perform));
        assert_eq!(wait_all(pending), vec![Ok(()); 3]);
        job.each((), |()| drop(take_comm()));
        job.ranks.iter().for_each(|rank| assert_eq!(rank.log(), ""));
    });
}

/// Runs `op` while another thread trades a message with rank 1 every 10 ms.
fn beside_heartbeats(op: Option<Op>) -> collrs::Result<()> {
    let (comm, over) = (comm(), std::sync::atomic::AtomicBool::new(false));
    let beat = || -> collrs::Result<()> {
        while !over.load(std::sync::atomic::Ordering::Relaxed) {
            comm.run(collrs::Call::send_tagged(&[0_u8], 1 - comm.rank(), 5))?;
            comm.run(collrs::Call::recv_tagged(&mut [0_u8], 1 - comm.rank(), 5))?;
            sleep(0.01);
        }
        Ok(())
    };
    let Some(op) = op else { return beat() };
    std::thread::scope(|scope| {
        scope.spawn(beat);
        let result = op.on(&comm);
        over.store(true, std::sync::atomic::Ordering::Relaxed);
        result
    })
}

#[test]
fn other_messages_hide_neither_a_late_rank_nor_one_that_has_left() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 3, &[]);
        job[0].call((), |()| comm().set_timeout(std::time::Duration::from_secs(2))).unwrap();
        let _ = job[1].start(None, beside_heartbeats);
        let result = promptly(|| job[0].call(Some(Op::SMALL), beside_heartbeats));
        assert_fault(&result, TIMEOUT, &[1, 2], &["allreduce #1"]);

        let job = Job::start(layout, 3, &[]);
        job[2].call(Op::new(Kind::Send, 1), perform).unwrap();
        job[0].call(Op::new(Kind::Receive, 1).root(2), perform).unwrap();
        let _ = job[1].start(None, beside_heartbeats);
        let pending = job[0].start(Some(Op::new(Kind::Receive, 1).root(2)), beside_heartbeats);
        sleep(0.2);
        job[2].call((), |()| drop(take_comm()));
        assert_says(promptly(|| pending.wait()).unwrap_err(), &[&job.describe(2)]);
    });
}
