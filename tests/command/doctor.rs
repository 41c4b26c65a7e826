//! `collrs doctor`, with each kind of trouble provoked.

use crate::running::{End, Running, collrs};
use std::io::Write;
use std::process::Command;

/// Runs `script` in bash, where `doctor` is the command; `before` comes in front of bash.
fn shell(before: &[&str], script: &str) -> End {
    let mut command = Command::new("env");
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command.env("BINARY", collrs("").get_program()).args(before).args(["bash", "-ec"]);
    command.arg(format!("doctor() {{ exec \"$BINARY\" doctor \"$@\"; }}; {script}"));
    Running::start(&mut command).finish()
}

/// The same in private network and mount namespaces, where loopback is down.
fn isolated(script: &str) -> Option<End> {
    const UNSHARE: [&str; 3] = ["unshare", "--net", "--mount"];
    if shell(&UNSHARE, "ip link").code == Some(0) {
        return Some(shell(&UNSHARE, script));
    }
    let reason = "namespaces need root and iproute2";
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{reason}");
    // The test harness would hide `eprintln!`.
    let _ = writeln!(std::io::stderr(), "skipped a test of the doctor: {reason}");
    None
}

/// Each finding with its cure, in one line.
fn findings(end: &End) -> Vec<String> {
    let joined = end.stdout.replace("\n           ", " ");
    joined.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

/// Checks the count of problems and the exit status, and that each of `expected` has a finding
/// with all its words.
#[track_caller]
fn expect(end: &End, problems: usize, expected: &[&[&str]]) {
    let (findings, output) = (findings(end), format!("{}{}", end.stdout, end.stderr));
    for words in expected {
        let found = findings.iter().any(|line| words.iter().all(|word| line.contains(word)));
        assert!(found, "no finding has {words:?}:\n{output}");
    }
    let flagged = |label| findings.iter().filter(move |line| line.starts_with(label));
    assert!(flagged("PROBLEM").chain(flagged("warning")).all(|line| line.contains(" fix: ")));
    assert_eq!(flagged("PROBLEM").count(), problems, "{output}");
    assert!(findings.last().unwrap().starts_with(&format!("{problems} problem")), "{output}");
    assert_eq!(end.code, Some(i32::from(problems > 0)), "{output}");
}

const SHM_WORKS: &[&str] = &["ok shared memory works"];
const TCP_WORKS: &[&str] = &["ok TCP on loopback works"];

#[test]
fn a_healthy_host_passes() {
    let end = shell(&[], "doctor");
    let cores = Running::start(Command::new("nproc").env_remove("OMP_NUM_THREADS")).succeed();
    let flags = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let level = [(" avx512vl", "AVX-512"), (" avx2", "AVX2"), ("", "portable")];
    let level = level.iter().find(|(flag, _)| flags.contains(flag)).unwrap().1;
    let allowed = format!(": {} allowed", cores.trim());
    let facts: [&[&str]; 4] = [&[&allowed], &[level], &["lo 127.0.0.1", "not offered"], &["none:"]];
    expect(&end, 0, &[&facts[..], &[SHM_WORKS, TCP_WORKS]].concat());
}

#[test]
fn mistyped_names_get_the_nearest_right_one_and_secrets_stay_hidden() {
    let end = shell(
        &[],
        "COLLRS_TIMOUT=5 collrs_debug=info COLRS_ALGO=ring COLLRS_IFNAME=lo COLLRS_SECERT=hunter2 \
         COLLRS_SECRET=hunter2 COLORTERM=1 NCCL_PROTO=LL doctor",
    );
    let expected: [&[&str]; 7] = [
        &["PROBLEM COLLRS_TIMOUT", "is COLLRS_TIMEOUT"],
        &["PROBLEM collrs_debug", "is COLLRS_DEBUG"],
        &["PROBLEM COLRS_ALGO", "is COLLRS_ALGO"],
        &["PROBLEM COLLRS_IFNAME", "is COLLRS_SOCKET_IFNAME"],
        &["PROBLEM COLLRS_SECERT", "is COLLRS_SECRET"],
        &["ok COLLRS_SECRET is set"],
        &["warning", "NCCL_PROTO"],
    ];
    expect(&end, 5, &expected);
    assert!(!end.stdout.contains("hunter2"));
}

#[test]
fn every_unreadable_value_is_named_and_the_self_test_still_runs() {
    let end = shell(
        &[],
        "COLLRS_TRANSPORT=ucx COLLRS_CHUNK_SIZE=big COLLRS_ALGO=allreduce:tree NCCL_COMM_ID=nowhere \
         COLLRS_STATS=/no/such/folder/%r COLLRS_SOCKET_IFNAME=nonesuch COLLRS_TIMEOUT=9 doctor",
    );
    let expected: [&[&str]; 9] = [
        &["PROBLEM COLLRS_TRANSPORT", "auto, shm, tcp or rdma"],
        &["PROBLEM COLLRS_CHUNK_SIZE", "big"],
        &["PROBLEM COLLRS_ALGO", "two-shot"],
        &["PROBLEM NCCL_COMM_ID", "host:port"],
        &["PROBLEM COLLRS_STATS", "no folder /no/such/folder"],
        &["PROBLEM COLLRS_SOCKET_IFNAME", "selects none"],
        &["ok COLLRS_TIMEOUT=9"],
        SHM_WORKS,
        TCP_WORKS,
    ];
    expect(&end, 6, &expected);
}

#[test]
fn the_launcher_is_reported() {
    let end = shell(&[], "\"$BINARY\" run -n 1 -- \"$BINARY\" doctor");
    expect(&end, 0, &[&["ok collrs run: rank 0 of 1, bootstrap on this host"], SHM_WORKS]);
    let half = shell(&[], "WORLD_SIZE=4 doctor");
    expect(&half, 1, &[&["PROBLEM WORLD_SIZE is set, but RANK is not"], SHM_WORKS]);
    let id_only = shell(&[], "COLLRS_COMM_ID=127.0.0.1:4000 doctor");
    expect(&id_only, 0, &[&["warning COLLRS_COMM_ID is set", "unique id"]]);
    let far =
        "ip link set lo up; COLLRS_RANK=1 COLLRS_WORLD_SIZE=4 COLLRS_COMM_ID=192.0.2.1:4000 doctor";
    let Some(far) = isolated(far) else { return };
    let place = "rank 1 of 4, bootstrap at 192.0.2.1, port 4000";
    expect(&far, 0, &[&[place], &["key"], TCP_WORKS]);
}

#[test]
fn a_taken_port_range_is_a_problem() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let end = shell(&[], &format!("COLLRS_PORT_RANGE={port} doctor"));
    expect(&end, 1, &[&["PROBLEM cannot listen", "in use", "widen COLLRS_PORT_RANGE"]]);
}

#[test]
fn a_file_size_limit_breaks_shared_memory_alone() {
    let limit: &[&str] = &["PROBLEM file size", "64 KiB", "ulimit -f"];
    let fails: &[&str] = &["PROBLEM shared memory fails", "rank 0", "COLLRS_TRANSPORT=tcp"];
    expect(&shell(&[], "ulimit -f 64; doctor"), 2, &[limit, fails, TCP_WORKS]);
    let cured = shell(&[], "ulimit -f 64; COLLRS_TRANSPORT=tcp doctor");
    expect(&cured, 0, &[&["warning shared memory fails"], TCP_WORKS]);
}

#[test]
fn limits_are_judged_for_the_number_of_ranks() {
    let limits = "ulimit -n 200 -v 600000";
    let few = shell(&[], &format!("{limits}; doctor"));
    expect(&few, 0, &[&["warning open files: 200"], &["ok address space: 586 MiB"]]);
    let many = shell(&[], &format!("{limits} -n 70; doctor -n 256"));
    let expected: [&[&str]; 2] =
        [&["PROBLEM open files", "1024 or more with ulimit -n"], &["PROBLEM address", "ulimit -v"]];
    expect(&many, 2, &expected);
    let starved = shell(&[], "ulimit -n 7; doctor");
    expect(&starved, 3, &[&["PROBLEM shared memory fails", "Too many open files"]]);
}

#[test]
fn one_core_is_a_warning() {
    let first = "$(awk -F'[\t,-]' '/^Cpus_allowed_list/ { print $2 }' /proc/self/status)";
    let end = shell(&[], &format!("taskset -pc {first} $$ >&2; doctor"));
    expect(&end, 0, &[&["warning 1 usable core: 1 allowed", "taskset"], SHM_WORKS]);
}

#[test]
fn the_self_test_has_a_deadline() {
    let end = shell(&[], "doctor --timeout 0");
    expect(&end, 2, &[&["PROBLEM shared memory did not finish", "--timeout"]]);
}

#[test]
fn a_loopback_that_is_down_breaks_tcp_alone() {
    let Some(end) = isolated("doctor") else { return };
    let fails: &[&str] = &["PROBLEM TCP on loopback fails", "ip link set lo up"];
    expect(&end, 1, &[fails, &["warning no address is offered"], SHM_WORKS]);
}

#[test]
fn interfaces_are_listed_in_the_order_offered() {
    let network = "ip link set lo up; ip link add eth0 type veth peer name ib0
        ip addr add 192.0.2.1/24 dev eth0; ip addr add 198.51.100.1/24 dev ib0
        ip link set eth0 up; ip link set ib0 up
        until [ $(ip -o link | grep -c 'state UP') = 2 ]; do sleep 0.05; done";
    let Some(end) = isolated(&format!("{network}; doctor")) else { return };
    expect(&end, 0, &[&["ib0 198.51.100.1", "choice 1"], &["eth0 192.0.2.1", "choice 2"]]);
    let end = isolated(&format!("{network}; NCCL_SOCKET_IFNAME=^ib doctor")).unwrap();
    expect(&end, 0, &[&["ib0 198.51.100.1", "not offered"], &["eth0 192.0.2.1", "choice 1"]]);
}

/// The control group and `max_map_count` are stand-ins: files mounted in the test's namespace.
#[test]
fn the_limits_of_the_control_group_and_the_kernel_are_read() {
    let script = "ip link set lo up; echo 16 > /proc/sys/net/core/somaxconn
        mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup
        echo 50000 100000 > cpu.max; echo 8388608 > memory.max; echo 3 > pids.max
        echo 500 > count; mount --bind count /proc/sys/vm/max_map_count
        ulimit -u 50; doctor";
    let Some(end) = isolated(script) else { return };
    let expected: [&[&str]; 6] = [
        &["warning 1 usable core", "quota of 0.50"],
        &["warning memory of the control group: 8 MiB", "memory.max"],
        &["PROBLEM threads of the control group: 3", "pids.max"],
        &["warning threads of the user: 50", "ulimit -u"],
        &["warning memory mappings: 500", "vm.max_map_count"],
        &["warning waiting connections: 16", "net.core.somaxconn"],
    ];
    expect(&end, 1, &expected);
}
