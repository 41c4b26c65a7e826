//! A host falls silent.

use crate::harness::{Kind::*, *};
use rustix::process::Signal;
use std::time::{Duration, Instant};

/// The target is 6 s.
const LIMIT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Case {
    InATransfer,
    InATransferOnRank0sHost,
    WhileAllWait,
    WhileIdle,
    BeforeTheFirstCall,
    /// The link is whole, and the host's ranks are stopped for longer than a cut takes to show.
    OnlyStopped,
}

fn cut(case: Case) {
    use Case::*;
    let lan = Lan::ipv4(3);
    let job = lan.job(&[2, 2, 2], &[("COLLRS_HOST_TIMEOUT", "5")]);
    job.init(Way::Id);
    let host = if case == InATransferOnRank0sHost { 0 } else { 2 };
    let lost = [2 * host, 2 * host + 1];
    if case != BeforeTheFirstCall {
        job.exercise();
    }
    if case == OnlyStopped {
        lost.iter().for_each(|rank| job[*rank].stop());
        let pending = job.start_without(&[], Op::new(Broadcast, 4 << 20), perform);
        sleep(10.0);
        lost.iter().for_each(|rank| job[*rank].signal(Signal::CONT));
        return assert_eq!(wait_all(pending), vec![Ok(()); 6]);
    }
    let survivors = match case {
        InATransfer | InATransferOnRank0sHost => {
            let op = Op::new(AllReduce, 200_000);
            let _ = job.start_without(&job.others(&lost), op, repeat);
            Some(job.start_without(&lost, op, repeat))
        }
        WhileAllWait => Some(job.start_without(&lost, Op::SMALL, perform)),
        _ => None,
    };
    sleep(0.2);
    lan.hosts[host].drop_input("iifname eth0");
    for other in (0..3).filter(|other| *other != host) {
        lan.hosts[other].drop_input(&format!("ip saddr 192.0.2.{}", host + 1));
    }
    let start = Instant::now();
    let survivors = survivors.unwrap_or_else(|| match case {
        WhileIdle => job.start_without(&lost, (), |()| {
            eventually(|| match comm().status() {
                Ok(()) => Err("the cut does not show".into()),
                failed => Ok(failed),
            })
        }),
        _ => job.start_without(&lost, Op::SMALL, perform),
    });
    let names = lost.map(|rank| format!("{} cannot be reached (", job.describe(rank)));
    for result in wait_all(survivors) {
        assert_fault(&result, DIED, &lost, &[&names[0], &names[1]]);
    }
    // To the host that is cut off, it is the others that are gone.
    if matches!(case, WhileAllWait | WhileIdle | BeforeTheFirstCall) {
        for result in wait_all(job.start_without(&job.others(&lost), Op::SMALL, perform)) {
            let error = result.unwrap_err();
            assert!(error.ranks().iter().all(|rank| !lost.contains(rank)), "{error}");
            assert_says(error, &["cannot be reached"]);
        }
    }
    assert!(start.elapsed() < LIMIT, "it took {:?}", start.elapsed());
}

#[test]
fn a_cut_link_names_the_hosts_ranks() {
    use Case::*;
    if is_root() {
        let busy = [InATransfer, InATransferOnRank0sHost, WhileAllWait];
        in_parallel([busy, [WhileIdle, BeforeTheFirstCall, OnlyStopped]].concat(), cut);
    }
}
