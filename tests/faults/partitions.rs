//! The network fails for a while, splits, or resets a connection, and the ranks go on.

use crate::harness::{Kind::*, *};
use collrs::{Communicator, Result};
use std::sync::Arc;
use std::time::{Duration, Instant};

const SHORT: (&str, &str) = ("COLLRS_HOST_TIMEOUT", "4");

fn cut(lan: &Lan, one: usize, other: usize) {
    for (host, from) in [(one, other), (other, one)] {
        lan.hosts[host].drop_input(&format!("ip saddr 192.0.2.{}", from + 1));
    }
}

fn heal(lan: &Lan) {
    lan.hosts.iter().for_each(|host| _ = host.sh("nft flush ruleset"));
}

fn start(hosts: &[usize], env: &[(&str, &str)]) -> (Lan, Job) {
    let lan = Lan::ipv4(hosts.len());
    let job = lan.job(hosts, env);
    job.init(Way::Id);
    job.exercise();
    (lan, job)
}

/// Gives the members of a recovered communicator that works.
fn recover((): ()) -> Result<Vec<usize>> {
    let (next, recovery) = comm().recover()?;
    Op::SMALL.on(&next).map(|()| recovery.members)
}

/// Works until a call fails, and recovers.
fn work_then_recover((): ()) -> Result<Vec<usize>> {
    while Op::SMALL.on(&comm()).is_ok() {
        sleep(0.01);
    }
    recover(())
}

fn shrink(excluded: Vec<usize>) -> Result<usize> {
    let next = comm().shrink(&excluded)?;
    Op::SMALL.on(&next).map(|()| next.size())
}

/// A minute covers every step of TCP's back-off.
#[test]
fn an_outage_costs_only_the_wait() {
    if !is_root() {
        return;
    }
    let cases = [(60.0, "dropped"), (15.0, "down"), (15.0, "slow to rise"), (15.0, "unused")];
    in_parallel(cases, |(seconds, case)| {
        let lan = Lan::ipv4(2);
        let job = lan.job(&[2, 2], &[("COLLRS_WARN_INTERVAL", "0")]);
        job.init(Way::Id);
        if case != "unused" {
            job.exercise();
        }
        match case {
            "down" | "slow to rise" => _ = lan.hosts[1].sh("ip link set eth0 down"),
            _ => cut(&lan, 0, 1),
        }
        let pending = job.start_without(&[], Op::new(AllReduce, 1 << 20), perform);
        sleep(seconds);
        pending.iter().for_each(Pending::assert_blocked);
        for (rank, host) in [(0, "b (ranks 2, 3)"), (3, "a (ranks 0, 1)")] {
            let log = job[rank].log();
            assert_says(&log, &[&format!("WARN: host {host} has been silent for 10 s")]);
            assert_eq!(log.lines().count(), 1, "{log}");
        }
        if case == "slow to rise" {
            // The route is back before the carrier, so the host finds no neighbour.
            lan.switch.sh("ip link set eth0-1 down");
            lan.hosts[1].sh("ip link set eth0 up");
            sleep(5.0);
            lan.switch.sh("ip link set eth0-1 up");
        }
        heal(&lan);
        lan.hosts[1].sh("ip link set eth0 up");
        let healed = Instant::now();
        assert_eq!(wait_all(pending), vec![Ok(()); 4]);
        assert!(healed.elapsed() < 2 * PROMPT, "it took {:?}", healed.elapsed());
        job.exercise();

        // Deaths are seen as before, and one that is seen leaves the count.
        sleep(1.5);
        let pending = job.start_without(&[0, 1], (), work_then_recover);
        [0, 1].into_iter().for_each(|rank| job[rank].kill());
        assert_eq!(promptly(|| wait_all(pending)), vec![Ok(vec![2, 3]); 2]);
    });
}

#[test]
fn a_shorter_timeout_of_the_communicator_gives_a_silent_host_up() {
    if !is_root() {
        return;
    }
    let (lan, job) = start(&[1, 1], &[("COLLRS_TIMEOUT", "5")]);
    cut(&lan, 0, 1);
    let since = Instant::now();
    let result = eventually(|| match job[0].call((), |()| comm().status()) {
        Ok(()) => Err("the cut does not show".into()),
        failed => Ok(failed),
    });
    assert!(since.elapsed() > Duration::from_secs(3));
    assert_fault(&result, DIED, &[1], &["cannot be reached"]);
    assert_eq!(job[0].call((), recover), Ok(vec![0]));
}

#[test]
fn recovery_keeps_both_ends_of_a_connection_that_was_reset() {
    if !is_root() {
        return;
    }
    let (lan, job) = start(&[2, 2], &[]);
    let pending = job.start_without(&[], (), work_then_recover);
    // Only connections that exist are reset, each by the next segment that comes.
    lan.hosts[0].sh(
        r#"ports=$(ss -Htn state established | awk '{ n = split($3, a, ":"); m = split($4, b, ":"); printf "%s . %s, ", a[n], b[m] }')
        nft "add table inet test
        add chain inet test input { type filter hook input priority 0; }
        add rule inet test input tcp dport . tcp sport { $ports } reject with tcp reset""#,
    );
    assert_eq!(wait_all(pending), vec![Ok(vec![0, 1, 2, 3]); 4]);
}

#[test]
fn after_a_partition_only_the_quorum_goes_on() {
    if !is_root() {
        return;
    }
    // The ranks of each host, and those that go on.
    in_parallel([([2, 2], vec![0, 1]), ([1, 2], vec![1, 2])], |(hosts, quorum)| {
        let (lan, job) = start(&hosts, &[SHORT]);
        let (minority, pending) =
            (job.others(&quorum), job.start_without(&[], (), work_then_recover));
        cut(&lan, 0, 1);
        let assert_refused = |result: &Result<Vec<usize>>| {
            assert_fault(
                &result.clone().map(drop),
                DIED,
                &quorum,
                &["no quorum", "CommShrink without ranks"],
            );
        };
        for (rank, result) in wait_all(pending).iter().enumerate() {
            if quorum.contains(&rank) {
                assert_eq!(result, &Ok(quorum.clone()))
            } else {
                assert_refused(result)
            }
        }

        // The quorum has ended by the time that the network heals, and still counts.
        quorum.iter().for_each(|rank| job[*rank].kill());
        heal(&lan);
        sleep(3.0);
        wait_all(job.start_without(&quorum, (), recover)).iter().for_each(assert_refused);
        let sizes = wait_all(job.start_without(&quorum, quorum.clone(), shrink));
        assert_eq!(sizes, vec![Ok(minority.len()); minority.len()]);
    });
}

/// To each side, the other's connections are reset and its ports refuse, as if it had died.
#[test]
fn a_firewall_that_rejects_leaves_one_group_too() {
    if !is_root() {
        return;
    }
    let (lan, job) = start(&[2, 2], &[SHORT]);
    let pending = job.start_without(&[], (), work_then_recover);
    lan.hosts[0].sh("nft 'add table inet test
        add chain inet test input { type filter hook input priority 0; }
        add chain inet test output { type filter hook output priority 0; }
        add rule inet test input iifname eth0 tcp flags & rst == 0 reject with tcp reset
        add rule inet test output oifname eth0 tcp flags & rst == 0 reject with tcp reset'");
    let results = wait_all(pending);
    assert_eq!(results[..2], [Ok(vec![0, 1]), Ok(vec![0, 1])]);
    results[2..]
        .iter()
        .for_each(|result| assert_says(result.as_ref().unwrap_err(), &["no quorum"]));
}

#[test]
fn groups_without_a_quorum_go_on_together_once_the_network_heals() {
    if !is_root() {
        return;
    }
    let (lan, job) = start(&[1, 1, 1], &[SHORT]);
    let pending = job.start_without(&[], (), work_then_recover);
    [(0, 1), (0, 2), (1, 2)].into_iter().for_each(|(one, other)| cut(&lan, one, other));
    wait_all(pending)
        .into_iter()
        .for_each(|result| assert_says(result.unwrap_err(), &["no quorum"]));
    heal(&lan);
    sleep(5.0);
    assert_eq!(wait_all(job.start_without(&[], (), recover)), vec![Ok(vec![0, 1, 2]); 3]);
}

#[test]
fn one_cut_path_loses_one_of_its_ends() {
    if !is_root() {
        return;
    }
    // The end with fewer ranks is lost, or else the higher.
    let cases = [([1, 1, 1], (0, 2), 2), ([1, 1, 1], (0, 1), 1), ([1, 1, 3], (0, 2), 0)];
    in_parallel(cases, |(hosts, (one, other), lost)| {
        let (lan, job) = start(&hosts, &[SHORT]);
        let pending = job.start_without(&[], (), work_then_recover);
        cut(&lan, one, other);
        let mut results = wait_all(pending);
        assert_says(results.remove(lost).unwrap_err(), &["went on without it"]);
        assert_eq!(results, vec![Ok(job.others(&[lost])); job.size() - 1]);
    });
}

#[test]
fn a_rank_that_was_shrunk_away_never_goes_on_alone() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 3, &[]);
        job[0].stop();
        job[1].call((), |()| comm().revoke()).unwrap();
        assert_eq!(wait_all(job.start_without(&[0], vec![0], shrink)), [Ok(2), Ok(2)]);
        [1, 2].into_iter().for_each(|rank| job[rank].call((), |()| drop(take_comm())));
        job[0].signal(rustix::process::Signal::CONT);
        assert_says(promptly(|| job[0].call((), recover)).unwrap_err(), &["no quorum"]);
    });
}

const KNOWN_ADDRESS: (&str, &str) = ("COLLRS_COMM_ID", "192.0.2.1:5000");

#[test]
fn an_outage_after_the_ranks_have_met_at_a_known_address_costs_only_the_wait() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    let env = [KNOWN_ADDRESS, ("COLLRS_SECRET", "s"), ("COLLRS_WARN_INTERVAL", "0.2")];
    let job = lan.job(&[2, 1], &env);
    let mut pending = job.start_init(Way::Environment, [(0, 0, 3), (2, 2, 3)]);
    job[2].await_log(&["for rank 1 of 3"]);
    cut(&lan, 0, 1);
    pending.extend(job.start_init(Way::Environment, [(1, 1, 3)]));
    sleep(6.0);
    // Rank 2's dial gets through before rank 0's.
    lan.hosts[1].sh("nft flush ruleset");
    lan.hosts[1].drop_input("tcp flags == syn");
    lan.hosts[0].sh("nft flush ruleset");
    sleep(3.0);
    heal(&lan);
    assert_eq!(wait_all(pending), vec![Ok(()); 3]);
    job.exercise();
}

#[test]
fn an_init_with_another_rank_0_leaves_the_key_of_a_live_communicator() {
    static FIRST: std::sync::Mutex<Option<Arc<Communicator>>> = std::sync::Mutex::new(None);
    let job = Job::spawn(Layout::Tcp, 3, &[]);
    let join = |seats| wait_all(job.start_init(Way::Environment, seats));
    assert_eq!(join([(0, 0, 2), (1, 1, 2)]), [Ok(()), Ok(())]);
    wait_all(job.start_without(&[2], (), |()| *FIRST.lock().unwrap() = Some(comm())));
    assert_eq!(join([(2, 0, 2), (1, 1, 2)]), [Ok(()), Ok(())]);
    assert_eq!(wait_all(job.start_without(&[0], (), exercise)), [Ok(()), Ok(())]);
    // The first communicator has yet to make its data connection.
    let first = |()| Op::SMALL.on(&FIRST.lock().unwrap().take().unwrap());
    assert_eq!(wait_all(job.start_without(&[2], (), first)), [Ok(()), Ok(())]);
}
