//! The data connections between two processes: who shares them, and which interfaces they take.

use crate::harness::{Kind::*, *};
use collrs::internal::ffi;
use collrs::{Communicator, ErrorKind, Result, UniqueId};
use parking_lot::Mutex;
use rustix::process::Resource;
use std::collections::BTreeSet;
use std::ffi::{c_uint, c_void};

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
    for calls in [repeat, repeat_without_sleeping] {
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
        for error in job.each(Op::LARGE, calls).into_iter().map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Remote, "{error}");
        }
    }
}

fn repeat_without_sleeping(op: Op) -> Result<()> {
    unsafe extern "C" fn stay_awake(_: *mut c_void) -> c_uint {
        0
    }
    // SAFETY: the hook does nothing.
    unsafe { ffi::collrsSetIdleHook(Some(stay_awake), std::ptr::null_mut()) };
    repeat(op)
}

/// The call returns once the kernel has this, which takes a second to leave the host.
const LAST: Op = Op::new(Broadcast, 240 << 10);

static OTHER: Mutex<Option<Communicator>> = Mutex::new(None);

fn send_and_exit(ending: String) {
    perform(LAST).unwrap();
    match ending.as_str() {
        "destroy" => drop(take_comm()),
        "abort" => comm().abort(),
        _ => {}
    }
    OTHER.lock().take().unwrap().abort();
    std::process::exit(0);
}

/// What the kernel still holds at an exit is lost to any byte that then comes from the peer.
#[test]
fn an_exit_waits_for_the_bytes_of_finished_calls() {
    if !is_root() {
        return;
    }
    in_parallel(["nothing", "destroy", "abort"], |ending| {
        let lan = Lan::ipv4(2);
        let sender = &lan.hosts[0];
        sender.sh("echo 4096 4194304 4194304 > /proc/sys/net/ipv4/tcp_wmem");
        let job = lan.job(&[1, 1], &[]);
        job.init(Way::Id);
        job.each((), |()| *OTHER.lock() = comm().split(Some(0), 0).unwrap());
        job.succeed(Op::SMALL, perform);
        sender.sh("tc qdisc add dev eth0 root tbf rate 8mbit burst 72kb latency 100ms");
        let before = sender.sent("eth0");
        let _exiting = job[0].start(ending.to_string(), send_and_exit);
        job[0].await_state('Z');
        let sent = sender.sent("eth0") - before;
        assert!(sent > 3 * LAST.count as u64, "only {sent} bytes had left at the exit");
        job[1].call(LAST, perform).unwrap();
    });
}
