//! The data connections between two processes: who shares them, and which interfaces they take.

use crate::harness::{Kind::*, *};
use collrs::{Communicator, ErrorKind, Result, UniqueId};
use rustix::process::Resource;
use std::collections::BTreeSet;

const MIB: Op = Op::new(AllReduce, 1 << 18);

fn sockets() -> BTreeSet<String> {
    let all = own::descriptors(()).into_iter().map(|descriptor| descriptor.1);
    all.filter(|target| target.starts_with("socket:")).collect()
}

fn by_id(world: &Communicator) -> Result<Communicator> {
    let mut id = UniqueId::new()?.to_bytes();
    world.broadcast(&mut id, 0)?;
    Communicator::init_rank(&UniqueId::from_bytes(&id)?, world.rank(), world.size())
}

/// Gives the resident KiB.
fn hold_a_thousand((): ()) -> Result<u64> {
    own::limit(Resource::Nofile, Some(256));
    let (world, mut held) = (comm(), Vec::new());
    let mut data = vec![0_u32; MIB.count];
    let mut sum = |comm: Communicator| {
        data.fill(1);
        comm.all_reduce_in_place(&mut data, collrs::ReduceOp::Sum)?;
        assert!(data.iter().step_by(1001).all(|value| *value == 2));
        held.push(comm);
        Result::Ok(())
    };
    MIB.on(&world)?;
    let before = sockets();
    for _ in 0..980 {
        sum(world.split(Some(0), 0)?.expect("it has a colour"))?;
    }
    assert!(sockets().is_subset(&before), "a split has made a connection");
    (0..20).try_for_each(|_| sum(by_id(&world)?))?;
    assert!(sockets().len() <= before.len() + 8, "{:?}", sockets());
    Ok(own::status("VmRSS".into()))
}

#[test]
fn a_thousand_communicators_share_their_connections() {
    for resident in Job::start(Layout::Tcp, 2, &[]).each((), hold_a_thousand) {
        assert!(resident.unwrap() < 100_000_000 >> 10);
    }
}

/// Two hosts with two links each, at these rates.
fn two_links(rates: [&str; 2]) -> Lan {
    let lan = Lan::ipv4(2);
    lan.connect("eth1", &["198.51.100.1/24", "198.51.100.2/24"]);
    for host in &lan.hosts {
        for (interface, rate) in ["eth0", "eth1"].into_iter().zip(rates) {
            host.sh(&format!(
                "tc qdisc add dev {interface} root tbf rate {rate} burst 72kb latency 100ms"
            ));
        }
    }
    lan
}

/// The share of a large broadcast from each host that takes the second link, once others have run.
fn second_shares(lan: &Lan, job: &Job) -> [f64; 2] {
    [0, 1].map(|root| {
        let large = Op::new(Broadcast, 2 << 20).root(root);
        let sent = || ["eth0", "eth1"].map(|interface| lan.hosts[root].sent(interface) as f64);
        job.succeed(large, perform);
        let before = sent();
        job.succeed(large, perform);
        let [first, second] = [0, 1].map(|link| sent()[link] - before[link]);
        second / (first + second)
    })
}

#[test]
fn large_messages_take_every_link_that_helps() {
    if !is_root() {
        return;
    }
    let cases = [
        ("equal", "100mbit", None, 0.2..0.8),
        ("slow", "5mbit", None, 0.0..0.25),
        ("dead", "100mbit", None, 0.0..0.01),
        ("left out", "100mbit", Some(("COLLRS_SOCKET_IFNAME", "eth0")), 0.0..0.01),
    ];
    in_parallel(cases, |(case, rate, setting, wanted)| {
        let lan = two_links(["100mbit", rate]);
        if case == "dead" {
            lan.hosts.iter().for_each(|host| host.drop_input("iifname eth1"));
        }
        let job = lan.job(&[1, 1], setting.as_slice());
        job.init(Way::Id);
        let shares = second_shares(&lan, &job);
        assert!(shares.iter().all(|share| wanted.contains(share)), "{case}: {shares:?}");
        job.exercise();
        assert_eq!([job[0].log(), job[1].log()], ["", ""]);
    });
}

/// The control plane, on the first link, sees nothing wrong.
#[test]
fn a_second_link_that_falls_silent_is_waited_for_and_then_given_up() {
    if !is_root() {
        return;
    }
    let lan = two_links(["100mbit"; 2]);
    let job = lan.job(&[1, 1], &[("COLLRS_HOST_TIMEOUT", "4")]);
    job.init(Way::Id);
    assert!(second_shares(&lan, &job)[0] > 0.1);
    lan.hosts[1].drop_input("iifname eth1");
    let pending = job.start_without(&[], Op::LARGE, perform);
    sleep(2.0);
    lan.hosts[1].sh("nft flush ruleset");
    assert_eq!(wait_all(pending), vec![Ok(()); 2]);

    lan.hosts[1].drop_input("iifname eth1");
    for error in job.each(Op::LARGE, repeat).into_iter().map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::Remote, "{error}");
    }
}
