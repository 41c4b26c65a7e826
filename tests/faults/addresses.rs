//! How ranks on several hosts find each other.

use crate::harness::{own::Listener, *};

const SECRET: (&str, &str) = ("COLLRS_SECRET", "a secret for the tests");

/// Runs two ranks on each of two hosts.
fn works(lan: &Lan, way: Way, env: &[(&str, &str)]) -> Job {
    let job = lan.job(&[2, 2], env);
    promptly(|| job.init(way));
    assert_eq!(job.sharing(), [0, 0, 2, 2]);
    job.exercise();
    job.ranks.iter().for_each(|rank| assert_eq!(rank.log(), ""));
    job
}

/// By a unique id with no settings, and at `place`: from the environment, and by NCCL's kind of id.
fn works_every_way(lan: &Lan, place: &str) {
    works(lan, Way::Id, &[]);
    works(lan, Way::Environment, &[("COLLRS_COMM_ID", place), SECRET]);
    works(lan, Way::Id, &[("NCCL_COMM_ID", place), SECRET]);
}

#[test]
fn ipv4_ipv6_and_mixed_stacks() {
    if !is_root() {
        return;
    }
    let both = ["192.0.2.1/24 2001:db8::1/64", "192.0.2.2/24 2001:db8::2/64"];
    let cases = [
        ("192.0.2.1/24", "192.0.2.2/24", "192.0.2.1:5000"),
        ("2001:db8::1/64", "2001:db8::2/64", "[2001:db8::1]:5000"),
        (both[0], "2001:db8::2/64", "a:5000"),
        (both[0], "192.0.2.2/24", "a:5000"),
        ("2001:db8::1/64", both[1], "a:5000"),
    ];
    in_parallel(cases, |(first, second, place)| {
        let lan = Lan::new(&[("a", first), ("b", second)]);
        for (host, addresses) in lan.hosts.iter().zip([first, second]) {
            host.sh("printf '192.0.2.1 a\\n2001:db8::1 a\\n' >> /etc/hosts");
            if !addresses.contains('.') {
                host.sh("ip address del 127.0.0.1/8 dev lo");
            } else if !addresses.contains(':') {
                host.sh("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6");
            }
        }
        works_every_way(&lan, place);
        // Two hosts in one namespace talk over whichever loopback address there is.
        let spawn = |_, env: &[(&str, &str)]| Process::spawn(Some(&lan.hosts[1]), env);
        let job = Job::spawn_with(Layout::Mixed, 2, &[], spawn);
        job.init(Way::Id);
        job.exercise();
    });
}

/// Gives a host an interface that leads nowhere.
fn dead_end(host: &Host, name: &str, address: &str) {
    host.sh(&format!(
        "ip link add name {name} type veth peer name end-{name}
        ip address add {address} dev {name}
        ip link set dev end-{name} up
        ip link set dev {name} up"
    ));
    eventually(|| {
        let state = host.sh(&format!("ip link show dev {name}"));
        state.contains("state UP").then_some(()).ok_or(state)
    });
}

#[test]
fn decoys_and_dead_ends_are_passed_over() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    for (index, host) in lan.hosts.iter().enumerate() {
        dead_end(host, "docker0", "198.51.100.1/25");
        // These sort ahead of eth0: one is the same on both hosts, and one swallows packets.
        dead_end(host, "ib0", "198.51.100.129/25");
        dead_end(host, "ib1", &format!("203.0.113.{}/24", index + 1));
    }
    works_every_way(&lan, "192.0.2.1:5000");
}

#[test]
fn host_names_map_to_loopback_or_to_nothing() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    lan.hosts[1].sh("echo '192.0.2.1 a' >> /etc/hosts");
    works_every_way(&lan, "a:5000");
    lan.hosts[0].sh("echo '127.0.1.1 a' >> /etc/hosts");
    lan.hosts[1].sh("echo '127.0.1.1 b' >> /etc/hosts");
    works_every_way(&lan, "a:5000");

    let job = lan.job(&[0, 1], &[("COLLRS_COMM_ID", "typo:5000"), ("COLLRS_INIT_TIMEOUT", "1")]);
    let results = wait_all(job.start_init(Way::Environment, [(0, 1, 2)]));
    assert_fault(&results[0], TIMEOUT, &[0], &["rank 0", "typo: failed to lookup"]);
}

#[test]
fn a_failure_lists_each_address_and_why() {
    if !is_root() {
        return;
    }
    let lan = Lan::new(&[("a", "192.0.2.1/24 2001:db8::1/64"), ("b", "192.0.2.2/24")]);
    lan.hosts.iter().for_each(|host| dead_end(host, "docker0", "198.51.100.1/24"));
    lan.hosts[0].drop_input("tcp dport 5000");
    let job = lan.job(&[1, 1], &[("COLLRS_PORT_RANGE", "5000"), ("COLLRS_HOST_TIMEOUT", "2")]);
    let id = job[0].call((), unique_id);
    let parts = [
        "the process that made the unique id cannot be reached",
        "192.0.2.1:5000: ",
        "timed out",
        "[2001:db8::1]:5000: ",
        "198.51.100.1:5000: this host has the same address",
    ];
    assert_fault(&job[1].call((id, 1, 2), join_by_id), DIED, &[], &parts);
}

#[test]
fn hosts_with_no_common_stack_are_named_on_every_rank() {
    if !is_root() {
        return;
    }
    let hosts =
        [("a", "192.0.2.1/24 2001:db8::1/64"), ("b", "192.0.2.2/24"), ("c", "2001:db8::3/64")];
    for result in promptly(|| Lan::new(&hosts).job(&[1, 1, 1], &[]).try_init(Way::Id)) {
        let text = result.unwrap_err().to_string();
        assert_says(&text, &["cannot be reached"]);
        assert!(text.contains("192.0.2.2:") || text.contains("[2001:db8::3]:"), "{text}");
    }
}

#[test]
fn socket_ifname_chooses_the_interface() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    lan.connect("fast0", &["198.51.100.1/24", "198.51.100.2/24"]);
    for (name, value, chosen, other) in [
        ("COLLRS_SOCKET_IFNAME", "fast", "fast0", "eth0"),
        ("COLLRS_SOCKET_IFNAME", "^fast", "eth0", "fast0"),
        ("NCCL_SOCKET_IFNAME", "=fast0,eth", "fast0", "eth0"),
    ] {
        let sent = || [chosen, other].map(|interface| lan.hosts[0].sent(interface));
        let before = sent();
        works(&lan, Way::Id, &[(name, value)]);
        let [chosen, other] = [0, 1].map(|index| sent()[index] - before[index]);
        assert!(chosen > 500_000 && other < 10_000, "{value}: {chosen} bytes, and {other} beside");
    }
    let env = [("COLLRS_SOCKET_IFNAME", "wlan"), ("COLLRS_COMM_ID", "192.0.2.1:5000"), SECRET];
    for result in lan.job(&[1, 1], &env).try_init(Way::Environment) {
        assert_says(result.unwrap_err(), &["COLLRS_SOCKET_IFNAME", "wlan", "eth0, fast0"]);
    }
}

#[test]
fn a_port_range_passes_a_firewall() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    for host in &lan.hosts {
        host.drop_input("iifname eth0 tcp flags == syn tcp dport != 5000-5002");
    }
    let range = ("COLLRS_PORT_RANGE", "5000-5002");
    works(&lan, Way::Id, &[range]);
    works(&lan, Way::Environment, &[range, ("COLLRS_COMM_ID", "192.0.2.1:5002"), SECRET]);
    for result in lan.job(&[1, 4], &[range]).try_init(Way::Id) {
        assert_says(result.unwrap_err(), &["cannot listen on any port of COLLRS_PORT_RANGE"]);
    }
}

#[test]
fn a_job_on_one_host_opens_no_port_to_others() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(1);
    let job = lan.job(&[3], &[("COLLRS_JOB", "alone"), ("COLLRS_TRANSPORT", "tcp")]);
    job.init(Way::Environment);
    job.exercise();
    for listener in job.each((), own::listeners).concat() {
        assert!(!matches!(listener, Listener::Tcp(at) if !at.ip().is_loopback()), "{listener:?}");
    }
    assert!(lan.hosts[0].sent("eth0") < 10_000);
    assert_eq!(job[0].log(), "");
}

/// Each job has a rank on the host of the other's rank 0, which comes first.
#[test]
fn two_jobs_use_one_port_on_two_hosts() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    let [a, b] = [&lan.hosts[0], &lan.hosts[1]];
    let env = |place| [("COLLRS_COMM_ID", place), ("COLLRS_WARN_INTERVAL", "0.1"), SECRET];
    let jobs = [
        Job::spawn_on([a, b], &env("192.0.2.1:5000")),
        Job::spawn_on([b, a, a], &env("192.0.2.2:5000")),
    ];
    let mut pending = Vec::new();
    for job in &jobs {
        pending.extend(job.start_init(Way::Environment, [(0, 0, job.size())]));
        job[0].await_log(&["init has waited"]);
    }
    for job in &jobs {
        let seats = (1..job.size()).map(|rank| (rank, rank, job.size()));
        pending.extend(job.start_init(Way::Environment, seats));
    }
    assert_eq!(wait_all(pending), vec![Ok(()); 5]);
    jobs.iter().for_each(Job::exercise);
}
