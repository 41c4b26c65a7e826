//! A rank is killed, or exits.

use crate::harness::{Kind::*, *};
use collrs::{ErrorKind, Fault, Result};
use serde::{Deserialize, Serialize};

fn await_failure((): ()) -> Result<()> {
    while comm().status().is_ok() {
        sleep(0.005);
    }
    comm().status()
}

#[track_caller]
fn assert_all_name(job: &Job, victim: usize, pending: Vec<Pending<Result<()>>>) {
    for result in promptly(|| wait_all(pending)) {
        assert_fault(&result, DIED, &[victim], &[&format!("{} died", job.describe(victim))]);
    }
}

#[test]
fn an_idle_rank_is_killed() {
    on_each_layout(|layout| {
        // Of 11 ranks, some have no connection to the victim.
        for victim in [0, 7] {
            let job = Job::start(layout, 11, &[]);
            job.succeed(Op::SMALL, perform);
            job[victim].kill();
            assert_all_name(&job, victim, job.start_without(&[victim], (), await_failure));
            assert_all_name(&job, victim, job.start_without(&[victim], Op::SMALL, perform));
        }
    });
}

#[test]
fn a_rank_is_killed_in_a_transfer() {
    on_each_layout(|layout| {
        let large = |kind| Op::new(kind, 1 << 20);
        let cases = [(0, Op::SMALL), (3, Op::LARGE), (0, large(Broadcast)), (4, large(Broadcast))];
        for (victim, op) in cases.into_iter().chain([(1, large(Reduce)), (2, large(Shift))]) {
            let job = Job::start(layout, 5, &[]);
            let _ = job[victim].start(op, repeat);
            let pending = job.start_without(&[victim], op, repeat);
            sleep(0.15);
            job[victim].kill();
            assert_all_name(&job, victim, pending);
        }
    });
}

#[test]
fn the_first_victim_is_named_when_survivors_exit_in_turn() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 8, &[]);
        let wait_for_the_next = |rank: usize| {
            let pending = job[rank].start(Op::new(Receive, 1).root(rank + 1), perform);
            let _ = job[rank].start(Exit::Abruptly, leave);
            pending
        };
        let pending = (0..7).map(wait_for_the_next).collect();
        sleep(0.2);
        job[7].kill();
        assert_all_name(&job, 7, pending);
    });
}

#[test]
fn a_death_is_seen_while_another_rank_is_stopped() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 4, &[("COLLRS_ALGO", "allreduce:binomial")]);
        job[0].stop();
        let pending = job.start_without(&[0, 3], Op::SMALL, perform);
        sleep(0.2);
        job[3].kill();
        assert_all_name(&job, 3, pending);
    });
}

#[test]
fn a_rank_is_killed_during_init() {
    in_parallel([Way::Id, Way::Environment], |way| {
        for victim in [0, 2] {
            let job = Job::spawn(Layout::Mixed, 4, &[("COLLRS_WARN_INTERVAL", "0.1")]);
            let mut pending = job.start_init(way, (0..4).map(|rank| (rank, rank, 5)));
            job.ranks.iter().for_each(|rank| _ = rank.await_log(&["for rank 4 of 5"]));
            job[victim].kill();
            let _ = pending.remove(victim);
            for result in promptly(|| wait_all(pending)) {
                assert_fault(&result, DIED, &[victim], &[&format!("init: rank {victim} died")]);
            }
        }
    });
}

/// The child lives until the test lets go of its parent.
fn fork_a_child(behind_the_c_library: bool) {
    // SAFETY: the child makes only system calls.
    unsafe {
        let child = match behind_the_c_library {
            true => libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as i32,
            false => libc::fork(),
        };
        assert!(child >= 0);
        if child == 0 {
            libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, 100_000);
            libc::_exit(0);
        }
    }
}

#[test]
fn the_victims_child_lives_on() {
    on_each_layout(|layout| {
        for (victim, raw) in [(0, false), (3, false), (0, true), (3, true)] {
            let job = Job::start(layout, 4, &[]);
            job.exercise();
            job[victim].call(raw, fork_a_child);
            let pending = job.start_without(&[victim], Op::SMALL, perform);
            job[victim].kill();
            assert_all_name(&job, victim, pending);
        }
    });
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Exit {
    AfterDestroy,
    WithoutDestroy,
    /// By `_exit`, which looks like a kill.
    Abruptly,
}

fn leave(exit: Exit) {
    match exit {
        Exit::AfterDestroy => drop(take_comm()),
        Exit::WithoutDestroy => {}
        // SAFETY: the process ends.
        Exit::Abruptly => unsafe { libc::_exit(0) },
    }
    std::process::exit(0);
}

const EXITS: [Exit; 3] = [Exit::AfterDestroy, Exit::WithoutDestroy, Exit::Abruptly];

#[test]
fn peers_complete_what_a_rank_did_before_it_exited() {
    on_each_layout(|layout| {
        for (exit, early) in EXITS.into_iter().flat_map(|exit| [(exit, 0), (exit, 3)]) {
            let job = Job::start(layout, 4, &[("COLLRS_ALGO", "broadcast:flat,reduce:direct")]);
            let calls = [Op::new(Broadcast, 100).root(early), Op::new(Reduce, 100).root(1)];
            for op in calls.into_iter().chain([Op::new(Send, 100).root(1)]) {
                job[early].call(op, perform).unwrap();
            }
            let _ = job[early].start(exit, leave);
            job[early].await_state('Z');
            for op in calls {
                let pending = job.start_without(&[early], op, perform);
                assert_eq!(wait_all(pending), vec![Ok(()); 3], "{exit:?}, {op:?}");
            }
            job[1].call(Op::new(Receive, 100).root(early), perform).unwrap();

            // The next call needs it.
            for result in promptly(|| wait_all(job.start_without(&[early], Op::SMALL, perform))) {
                let error = result.unwrap_err();
                assert_eq!((error.kind(), error.ranks()), (ErrorKind::Remote, &[early][..]));
                assert_says(&error, &[&job.describe(early)]);
                if exit != Exit::Abruptly {
                    assert_says(&error, &["exited"]);
                    assert!(matches!(error.fault(), Some(Fault::Left | Fault::Died)));
                }
            }
        }
    });
}

#[test]
fn every_rank_exits_as_soon_as_its_last_call_returns() {
    on_each_layout(|layout| {
        let large = Op::new(Broadcast, 1 << 20);
        for (exit, op) in EXITS.into_iter().flat_map(|exit| [(exit, Op::SMALL), (exit, large)]) {
            let job = Job::spawn(layout, 6, &[]);
            let joined = job.start_init(Way::Id, (0..6).map(|rank| (rank, rank, 6)));
            let pending = job.start_without(&[], op, perform);
            let _ = job.start_without(&[], exit, leave);
            assert_eq!(wait_all(joined), vec![Ok(()); 6], "{exit:?}");
            assert_eq!(wait_all(pending), vec![Ok(()); 6], "{exit:?}, {op:?}");
        }
    });
}

#[test]
fn a_rooted_call_does_not_outwait_a_death_behind_a_late_rank() {
    on_each_layout(|layout| {
        for (kind, count) in
            [(Broadcast, 10), (Reduce, 10), (Broadcast, 4 << 20), (Reduce, 4 << 20)]
        {
            // The root is late, or it waits for a rank that is. A small call ends only on the root.
            let (late, waiter) = if (kind, count) == (Broadcast, 10) { (0, 1) } else { (1, 0) };
            let job = Job::start(layout, 4, &[]);
            let op = Op::new(kind, count);
            let pending = job[waiter].start(op, perform);
            let _ = job[2].start(op, perform);
            sleep(0.2);
            job[3].kill();
            assert_all_name(&job, 3, vec![pending]);
            assert!(job[late].call(op, perform).is_err() || count == 10);
        }
    });
}

#[test]
fn a_root_waits_for_a_late_rank_after_another_did_its_part_and_exited() {
    on_each_layout(|layout| {
        for op in [Op::new(Reduce, 100), Op::new(Broadcast, 4 << 20)] {
            let job = Job::start(layout, 3, &[("COLLRS_ALGO", "broadcast:flat,reduce:direct")]);
            let root = job[0].start(op, perform);
            job[2].call(op, perform).unwrap();
            let _ = job[2].start(Exit::Abruptly, leave);
            sleep(1.2);
            assert_eq!([job[1].call(op, perform), root.wait()], [Ok(()), Ok(())], "{op:?}");
        }
    });
}

#[test]
fn a_rank_can_ask_to_hear_of_an_exit_only_when_it_needs_that_peer() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 5, &[]);
        job.succeed((), |()| comm().set_exit_policy(collrs::ExitPolicy::FailsDependents));
        let (send, receive) = (Op::new(Send, 100_000), Op::new(Receive, 100_000));
        let waiting = job[0].start(receive.root(1), perform);
        job[4].kill();
        // Rank 3 needs the victim, and rank 2 then needs rank 3.
        assert_all_name(&job, 4, vec![job[3].start(receive.root(4), perform)]);
        sleep(1.0);
        assert_eq!(job[1].call((), |()| comm().status()), Ok(()));
        assert_all_name(&job, 4, vec![job[2].start(receive.root(3), perform)]);
        assert_eq!([job[1].call(send.root(0), perform), waiting.wait()], [Ok(()), Ok(())]);

        // A revoke stops every call.
        let waiting = job[0].start(receive.root(1), perform);
        job[3].call((), |()| comm().revoke()).unwrap();
        assert_all_name(&job, 4, vec![waiting, job[1].start((), await_failure)]);
    });
}

/// The kernel of a process that has closed a connection gives up on a receiver that does not read.
#[test]
fn a_late_receiver_gets_what_a_finished_rank_left_in_its_kernel() {
    if !is_root() {
        return;
    }
    let ends = EXITS.map(Some).into_iter().chain([None]);
    in_parallel(ends, |exit| {
        let lan = Lan::ipv4(2);
        // Before Linux 6.15 the first timer cannot be cut. The check of the queues then still holds.
        lan.hosts[0].sh("cd /proc/sys/net/ipv4
            echo 1000 > tcp_rto_max_ms || true
            echo 1 > tcp_orphan_retries
            echo 4096 4194304 4194304 > tcp_wmem");
        // Ranks 0 and 3 are not neighbours in the control plane.
        let hosts = [0, 1, 1, 1, 1, 1].map(|host| &lan.hosts[host]);
        let job = Job::spawn_on(hosts, &[("COLLRS_ALGO", "broadcast:flat")]);
        job.init(Way::Id);
        // With no exit, the process lives on in another communicator of the same job.
        job.each((), |()| std::mem::forget(comm().split(Some(0), 0).unwrap()));
        let calls = [vec![Op::new(Broadcast, 250_000)], vec![Op::new(Send, 10_000).root(3); 20]];
        // A receiver that runs would empty its kernel's queue before the sender has gone.
        job.succeed(Op::new(Broadcast, 1), perform);
        job.ranks[1..].iter().for_each(|rank| rank.stop());
        calls.concat().into_iter().for_each(|op| job[0].call(op, perform).unwrap());
        let queued = || {
            let sockets = lan.hosts[0].sh("ss -Htn state connected");
            sockets
                .lines()
                .any(|line| line.split_whitespace().nth(2) != Some("0"))
                .then_some(sockets)
        };
        assert!(queued().is_some(), "the test needs data in the sender's kernel");
        match exit {
            Some(exit) => _ = job[0].start(exit, leave),
            None => promptly(|| job[0].call((), |()| drop(take_comm()))),
        }
        sleep(0.5);
        job.ranks[1..].iter().for_each(|rank| rank.signal(rustix::process::Signal::CONT));
        sleep(5.0);
        assert_eq!(queued(), None);
        assert_eq!(wait_all(job.start_without(&[0], calls[0][0], perform)), vec![Ok(()); 5]);
        (0..20).for_each(|_| job[3].call(Op::new(Receive, 10_000), perform).unwrap());
    });
}
