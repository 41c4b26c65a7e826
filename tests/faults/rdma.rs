//! What only libfabric brings. `make test-rdma` runs these, and the other faults, on each provider.

use crate::harness::{Kind::*, *};
use collrs::{ErrorKind, Fault};
use rustix::process::Resource;

const BROKEN: (ErrorKind, Fault) = (ErrorKind::System, Fault::Broken);

/// Starts an init in which only rank 1 has `settings`, and checks that each rank gets the reason.
fn assert_all_hear(settings: &[(&str, &str)], prepare: fn(()), parts: &[&str]) {
    let job = Job::spawn_with(Layout::Tcp, 3, &[], |rank, env| {
        Process::spawn(None, &[env, if rank == 1 { settings } else { &[] }].concat())
    });
    job[1].call((), prepare);
    let results = job.try_init(Way::Id);
    assert_says(results[1].as_ref().unwrap_err(), parts);
    for rank in [0, 2] {
        assert_fault(&results[rank], BROKEN, &[1], &[&["rank 1"], parts].concat());
    }
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn one_rank_lacks_the_library_the_provider_or_a_card() {
    let folder = crate::folder::folder("library");
    std::fs::write(folder.join("libfabric.so.1"), "").unwrap();
    let path = folder.to_str().unwrap();
    let cases = [
        (("LD_LIBRARY_PATH", path), &["cannot load libfabric", "install it"][..]),
        (("FI_PROVIDER", "nonesuch"), &["FI_PROVIDER is \"nonesuch\"", "fi_info -l"]),
        (("FI_PROVIDER", "^verbs,efa,cxi,strict"), &["no RDMA device", "FI_PROVIDER=tcp"]),
    ];
    in_parallel(cases, |(setting, parts)| assert_all_hear(&[setting], |()| {}, parts));
}

#[test]
#[ignore = "needs a provider that pins memory: make test-rdma"]
fn too_little_locked_memory_is_named() {
    // Root has no limit until it gives up the capability.
    fn lower<const KIB: u64>((): ()) {
        own::limit(Resource::Memlock, Some(KIB << 10));
        let mut held = rustix::thread::capabilities(None).unwrap();
        held.effective.remove(rustix::thread::CapabilitySet::IPC_LOCK);
        rustix::thread::set_capabilities(None, held).unwrap();
    }
    assert_all_hear(&[("STRICT_PINS", "1")], lower::<64>, &["64 KiB", "ulimit -l"]);
    // This is enough for collrs's own blocks, but not for those that verbs makes at its first send.
    if std::env::var("FI_PROVIDER").unwrap() == "verbs" {
        assert_all_hear(&[], lower::<8192>, &["8192 KiB", "ulimit -l"]);
    }
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn ranks_with_another_transport_or_provider_are_named() {
    let other = if std::env::var("FI_PROVIDER").unwrap() == "tcp" { "sockets" } else { "tcp" };
    let cases =
        [("COLLRS_TRANSPORT", "tcp", "COLLRS_TRANSPORT=rdma"), ("FI_PROVIDER", other, "provider")];
    in_parallel(cases, |(name, value, part)| {
        let job = Job::spawn_with(Layout::Tcp, 3, &[], |rank, env| {
            Process::spawn(None, &[env, &[(name, value)][..usize::from(rank == 2)]].concat())
        });
        for result in job.try_init(Way::Id) {
            assert_fault(&result, MISMATCH, &[0, 2], &[part, value]);
        }
    });
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn too_few_descriptors_are_named() {
    let lower = |()| own::limit(Resource::Nofile, Some(own::descriptors(()).len() as u64 + 14));
    assert_all_hear(&[], lower, &["libfabric", "ulimit -n"]);
}

/// These sends pass the point at which the receiver returns credit, twice.
#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn no_small_send_waits_for_its_receive() {
    let job = Job::start(Layout::Tcp, 2, &[]);
    for turn in 0..70 {
        let start = std::time::Instant::now();
        job[0].call(Op::new(Send, 10_000).root(1), perform).unwrap();
        assert!(start.elapsed().as_millis() < 900, "turn {turn} took {:?}", start.elapsed());
        job[1].call(Op::new(Receive, 10_000).root(0), perform).unwrap();
    }
}

extern "C" fn ignore(_: i32) {}

/// The action of every signal, the thread's mask and cores, and the environment.
fn surroundings((): ()) -> (Vec<(usize, i32)>, Vec<String>) {
    let action = |signal| {
        // SAFETY: the structure is plain data, and the call only fills it in.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            // The C library adds a flag of its own to whatever it installs.
            (action.sa_sigaction, action.sa_flags & !0x0400_0000)
        }
    };
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let own = status
        .lines()
        .filter(|line| line.starts_with("SigBlk") || line.starts_with("Cpus_allowed"));
    let variables = std::env::vars().map(|(name, value)| format!("{name}={value}"));
    ((1..=libc::SIGRTMAX()).map(action).collect(), own.map(String::from).chain(variables).collect())
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn the_programs_handlers_and_environment_stay_as_they_were() {
    let job = Job::spawn(Layout::Tcp, 2, &[]);
    // SAFETY: the handler does nothing.
    job[0].call((), |()| _ = unsafe { libc::signal(libc::SIGTERM, ignore as *const () as usize) });
    let before = job.each((), surroundings);
    for _ in 0..2 {
        job.init(Way::Id);
        job.exercise();
        assert_eq!(job.each((), surroundings), before);
        job.each((), |()| drop(take_comm()));
    }
    assert_eq!(job.each((), surroundings), before);
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn only_a_job_on_one_host_uses_libfabric_within_it() {
    let sent = |()| {
        // The half keeps to its parent's transports.
        let half = comm().split(Some(comm().rank() as u32 / 2), 0).unwrap().unwrap();
        [&*comm(), &half].map(|comm| {
            Op::new(AllToAll, 1000).on(comm).unwrap();
            let statistics = comm.statistics().unwrap();
            let get = |name| statistics.get(&format!("{name}-payload-send"));
            ["shm", "tcp", "rdma"].map(|name| get(name).is_some_and(|it| it.value > 0))
        })
    };
    let (shm, rdma, both) = ([true, false, false], [false, false, true], [true, false, true]);
    in_parallel([(Layout::Tcp, [rdma, rdma]), (Layout::Mixed, [both, shm])], |(layout, used)| {
        let job = Job::start(layout, 4, &[]);
        assert_eq!(job.each((), sent), [used; 4]);
        for listener in job.each((), own::listeners).concat() {
            assert!(!matches!(listener, own::Listener::Tcp(at) if !at.ip().is_loopback()));
        }
    });
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn more_communicators_and_peers_pin_no_more() {
    let pinned = |job: &Job| job[0].call("VmPin".to_string(), own::status);
    let (pair, job) = (Job::start(Layout::Tcp, 2, &[]), Job::start(Layout::Tcp, 4, &[]));
    for job in [&pair, &job] {
        job.succeed(Op::new(AllToAll, 10), perform);
    }
    job.each((), |()| {
        let (before, split) =
            (own::descriptors(()).len(), |_| comm().split(Some(0), 0).unwrap().unwrap());
        let held = Vec::from_iter((0..10).map(split));
        held.iter().for_each(|comm| Op::new(AllToAll, 10).on(comm).unwrap());
        assert!(own::descriptors(()).len() <= before + 4);
    });
    assert!(pinned(&job) < pinned(&pair) + 2048, "{} and {} KiB", pinned(&job), pinned(&pair));
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn stopped_and_killed_peers_hold_up_no_other_communicator() {
    let job = Job::start(Layout::Tcp, 5, &[]);
    job.exercise();
    // Ranks 2 to 4 are caught in the middle of their exchanges with 0 and 1, whose own go on.
    let pending = Vec::from_iter((0..5).map(|rank| {
        job[rank].start((), |()| {
            let pair = comm().split((comm().rank() < 2).then_some(0), 0).unwrap();
            std::thread::spawn(|| repeat(Op::new(AllToAll, 1 << 19)));
            *PAIR.lock() = pair;
        })
    }));
    wait_all(pending);
    sleep(0.3);
    let exchange = |()| Op::LARGE.on(PAIR.lock().as_ref().unwrap());
    for fault in [Process::stop, Process::kill] {
        job.ranks[2..].iter().for_each(fault);
        assert_eq!(wait_all(job.start_without(&[2, 3, 4], (), exchange)), [Ok(()), Ok(())]);
    }
}

static PAIR: parking_lot::Mutex<Option<collrs::Communicator>> = parking_lot::Mutex::new(None);

/// Sizes that are injected, and that take a small block, a large one, and several.
#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn a_small_matrix() {
    let job = Job::start(Layout::Tcp, 3, &[]);
    for kind in [AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, AllToAll, Shift] {
        for (count, dtype) in
            [(1, Type::F64), (1001, Type::I32), (9001, Type::F64), (150_001, Type::F32)]
        {
            job.succeed(
                Op { dtype, max: dtype == Type::I32, ..Op::new(kind, count).root(count % 3) },
                perform,
            );
        }
    }
}

/// Small enough for an emulated machine.
#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn survivors_of_a_kill_recover() {
    let job = Job::start(Layout::Tcp, 3, &[]);
    job.exercise();
    let pending = job.start_without(&[], Op::new(AllReduce, 1 << 18), repeat);
    sleep(0.5);
    job[1].kill();
    for (_, survivor) in pending.into_iter().enumerate().filter(|(rank, _)| *rank != 1) {
        assert_fault(&survivor.wait(), DIED, &[1], &[&job.describe(1)]);
    }
    let go_on = |()| Op::new(AllReduce, 1 << 18).on(&comm().recover()?.0);
    assert_eq!(wait_all(job.start_without(&[1], (), go_on)), [Ok(()), Ok(())]);
}

#[test]
#[ignore = "needs libfabric's tcp provider, and root: make test-rdma"]
fn hosts_meet_on_the_chosen_interface() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    lan.connect("eth1", &["198.51.100.1/24", "198.51.100.2/24"]);
    let job = lan.job(&[2, 1], &[("COLLRS_SOCKET_IFNAME", "eth1")]);
    job.init(Way::Id);
    job.exercise();
    job.succeed(Op::LARGE, perform);
    let sent = ["eth0", "eth1"].map(|interface| lan.hosts[1].sent(interface));
    assert!(sent[0] < 1 << 16 && sent[1] > 1 << 22, "{sent:?}");
}

/// The control plane keeps its connection, and so sees nothing wrong.
#[test]
#[ignore = "needs libfabric's tcp provider, and root: make test-rdma"]
fn hosts_meet_but_the_fabric_falls_silent() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    let ports = [("FI_TCP_PORT_LOW_RANGE", "7000"), ("FI_TCP_PORT_HIGH_RANGE", "7009")];
    let job = lan.job(&[1, 1], &[ports[0], ports[1], ("COLLRS_HOST_TIMEOUT", "3")]);
    job.init(Way::Id);
    job.exercise();
    lan.hosts.iter().for_each(|host| host.drop_input("tcp dport 7000-7009"));
    for error in job.each(Op::SMALL, repeat).into_iter().map(Result::unwrap_err) {
        assert_says(error, &["has not answered on the fabric"]);
    }
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn a_stopped_rank_outlasts_the_hosts_timeout() {
    let job = Job::start(Layout::Tcp, 2, &[("COLLRS_HOST_TIMEOUT", "3")]);
    job[1].stop();
    let pending = job[0].start(Op::SMALL, perform);
    sleep(8.0);
    pending.assert_blocked();
    job[1].signal(rustix::process::Signal::CONT);
    assert_eq!([job[1].call(Op::SMALL, perform), pending.wait()], [Ok(()), Ok(())]);
}
