//! `collrs run`, with shell scripts as ranks.

use crate::running::{Running, collrs, eventually};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use socket2::{Domain, Socket, Type};
use std::collections::HashSet;
use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

fn run(options: &str, script: &str) -> Command {
    let mut command = collrs(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

/// Each rank prints three processes: a child, an orphan in its own session, and itself. All three
/// ignore SIGTERM.
const FAMILY: &str = "trap '' TERM; sleep 100 & echo $!; (setsid sleep 100 & echo $!); echo $$;";

fn pids(lines: &[String]) -> Vec<Pid> {
    lines.iter().map(|line| Pid::from_raw(line.parse().unwrap()).unwrap()).collect()
}

/// A field of /proc/PID/stat: 0 is the state, 1 the parent.
fn stat(pid: Pid, field: usize) -> Option<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(')')?.1.split_whitespace().nth(field).map(str::to_owned)
}

fn all_gone(pids: &[Pid]) -> bool {
    pids.iter().all(|&pid| stat(pid, 0).is_none_or(|state| state == "Z"))
}

#[test]
fn ranks_get_their_place_and_a_fresh_job() {
    let script = "echo $COLLRS_RANK/$COLLRS_WORLD_SIZE $COLLRS_JOB $COLLRS_SECRET";
    let column = |text: &str, index| -> HashSet<String> {
        text.lines().map(|line| line.split(' ').nth(index).unwrap().to_owned()).collect()
    };
    let first = Running::start(&mut run("-n 3", script)).succeed();
    assert_eq!(column(&first, 0), ["0/3", "1/3", "2/3"].map(String::from).into());
    let second = Running::start(&mut run("-n 3", script)).succeed();
    for index in [1, 2] {
        assert_eq!(column(&first, index).len(), 1);
        assert_ne!(column(&first, index), column(&second, index));
    }
    let outer = [("COLLRS_JOB", "outer"), ("COLLRS_SECRET", "mine")];
    let nested = Running::start(run("-n 1", script).envs(outer)).succeed();
    assert!(nested.ends_with(" mine\n") && !nested.contains("outer"), "{nested}");
}

#[test]
fn ranks_get_torchruns_variables() {
    let script = "echo $RANK $LOCAL_RANK $ROLE_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $ROLE_WORLD_SIZE \
                  $GROUP_RANK $GROUP_WORLD_SIZE $MASTER_ADDR $TORCHELASTIC_USE_AGENT_STORE; \
                  [ $TORCHELASTIC_RUN_ID = $COLLRS_JOB ] && [ $MASTER_PORT != 1 ]";
    let outer = [("RANK", "7"), ("MASTER_PORT", "1"), ("TORCHELASTIC_USE_AGENT_STORE", "True")];
    let output = Running::start(run("-n 2", script).envs(outer)).succeed();
    let wanted = ["0 0 0 2 2 2 0 1 127.0.0.1 False", "1 1 1 2 2 2 0 1 127.0.0.1 False"];
    assert_eq!(output.lines().collect::<HashSet<_>>(), wanted.into());
}

#[test]
fn a_script_may_renumber_the_ranks_without_torchruns_variables() {
    let script =
        "COLLRS_RANK=$((1 - COLLRS_RANK)) exec \"$0\" bench -o allreduce -b 1K -e 1K --time 0";
    let output = Running::start(run("-n 2", script).arg(env!("CARGO_BIN_EXE_collrs"))).succeed();
    assert!(output.contains("ranks: 2;"), "{output}");
}

#[test]
fn ranks_share_the_cores_unless_the_user_chose() {
    let threads = |command: &mut Command| Running::start(command).lines(1).remove(0);
    let script = "echo $OMP_NUM_THREADS";
    let cores = std::thread::available_parallelism().unwrap();
    assert_eq!(threads(&mut run(&format!("-n {}", cores.get() + 1), script)), "1");
    assert_eq!(threads(run("-n 2", script).env("OMP_NUM_THREADS", "5")), "5");
    assert_eq!(threads(&mut run("-n 1", script)), "");
}

#[test]
fn a_job_keeps_a_port_that_only_a_server_can_take() {
    let start = || Running::start(&mut run("-n 2", "echo $MASTER_PORT; exec sleep 100"));
    let mut jobs = Vec::from_iter((0..8).map(|_| start()));
    let ports = HashSet::<u16>::from_iter(jobs.iter_mut().map(|job| {
        let lines = job.lines(2);
        assert_eq!(lines[0], lines[1]);
        lines[0].parse().unwrap()
    }));
    assert_eq!(ports.len(), jobs.len());
    for port in ports {
        let address = SocketAddr::from(([127, 0, 0, 1], port));
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        assert_eq!(socket.bind(&address.into()).unwrap_err().kind(), ErrorKind::AddrInUse);
        // This sets SO_REUSEADDR, as torch's store does.
        TcpListener::bind(address).unwrap();
    }
}

#[test]
fn gloo_says_when_it_has_no_effect() {
    for options in ["--gloo", "--gloo -n 1"] {
        let end = Running::start(&mut run(options, "echo $COLLRS_GLOO; exit 5")).finish();
        assert!(end.code == Some(5) && end.stdout == "1\n", "{end:?}");
        assert!(end.stderr.contains("--gloo had no effect"), "{end:?}");
    }
    let mut command = run("--gloo", "echo started");
    let end = Running::start(command.env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")).finish();
    assert!(end.code == Some(1) && end.stdout.is_empty(), "{end:?}");
    assert!(end.stderr.contains("unset TORCH_DEVICE_BACKEND_AUTOLOAD"), "{end:?}");
}

#[test]
fn gloo_without_ranks_sets_no_place_and_passes_signals_on() {
    let script = "trap 'exit 9' TERM; echo up$RANK$COLLRS_RANK; while :; do sleep 0.05; done";
    let mut job = Running::start(&mut run("--gloo", script));
    assert_eq!(job.lines(1), ["up"]);
    kill_process(job.pid(), Signal::TERM).unwrap();
    assert_eq!(job.finish().code, Some(9));
}

#[test]
fn many_ranks_need_few_descriptors() {
    let mut command = Command::new("sh");
    command.args([
        "-c",
        "ulimit -n 32; exec \"$0\" run -n 256 echo up",
        env!("CARGO_BIN_EXE_collrs"),
    ]);
    assert_eq!(Running::start(&mut command).succeed().lines().count(), 256);
}

#[test]
fn rank_zero_reads_the_input() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"a\nb\nc\n").unwrap();
    let job = Running::with_input(&mut run("-n 3", "read x; echo $COLLRS_RANK=$x"), reader.into());
    let output = job.succeed();
    assert_eq!(output.lines().collect::<HashSet<_>>(), ["0=a", "1=", "2="].into());
}

#[test]
fn the_first_failure_is_named_and_is_the_status() {
    let cases =
        [("exit 7", 7, "exited with status 7"), ("kill -KILL $$", 137, "was killed by SIGKILL")];
    for (failure, code, words) in cases {
        let script = format!("if [ $COLLRS_RANK = 2 ]; then {failure}; fi; exec sleep 100");
        let end = Running::start(&mut run("-n 4 --grace 0.2", &script)).finish();
        assert_eq!(end.code, Some(code), "{end:?}");
        assert!(end.stderr.starts_with("collrs: rank 2 (pid "), "{end:?}");
        assert!(end.stderr.contains(&format!("failed first: it {words}")), "{end:?}");
        assert!(end.stderr.contains("stopping 3 ranks with SIGTERM"), "{end:?}");
    }
}

#[test]
fn deaths_that_are_noticed_together_keep_their_order() {
    let mut job = Running::start(&mut run("-n 2", "echo $$; exec sleep 100"));
    let mut ranks = pids(&job.lines(2));
    let keeper = pids(&[stat(ranks[0], 1).unwrap()])[0];
    let is_rank_zero = |pid: Pid| {
        let environment = || std::fs::read(format!("/proc/{pid}/environ")).unwrap();
        eventually("the rank's exec", || {
            std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "sleep\n"
                && !environment().is_empty()
        });
        environment().split(|&byte| byte == 0).any(|entry| entry == b"COLLRS_RANK=0")
    };
    ranks.sort_by_cached_key(|&pid| is_rank_zero(pid));
    kill_process(keeper, Signal::STOP).unwrap();
    eventually("the parent's stop", || stat(keeper, 0).unwrap() == "T");
    for (pid, signal) in ranks.into_iter().zip([Signal::TERM, Signal::KILL]) {
        kill_process(pid, signal).unwrap();
        eventually("the rank's death", || all_gone(&[pid]));
    }
    kill_process(keeper, Signal::CONT).unwrap();
    let end = job.finish();
    assert!(end.code == Some(143) && end.stderr.starts_with("collrs: rank 1 "), "{end:?}");
    assert!(end.stderr.contains("then rank 0 "), "{end:?}");
}

#[test]
fn signals_are_passed_on() {
    let script = "trap 'echo usr1' USR1; trap 'echo term; exit 0' TERM; echo up
                  while :; do sleep 0.05; done";
    let mut job = Running::start(&mut run("-n 2", script));
    assert_eq!(job.lines(2), ["up"; 2]);
    kill_process(job.pid(), Signal::USR1).unwrap();
    assert_eq!(job.lines(2), ["usr1"; 2]);
    kill_process(job.pid(), Signal::TERM).unwrap();
    assert_eq!(job.succeed(), "term\nterm\n");
}

#[test]
fn nothing_outlives_a_success_or_a_failure() {
    for (ending, code) in [("exit 0", 0), ("wait", 137)] {
        let mut job =
            Running::start(&mut run("-n 2 --grace 0.5", &format!("{FAMILY} echo r$$; {ending}")));
        let (ranks, family): (Vec<_>, Vec<_>) =
            job.lines(8).into_iter().partition(|line| line.starts_with('r'));
        if code != 0 {
            kill_process(pids(&[ranks[0][1..].into()])[0], Signal::KILL).unwrap();
        }
        let end = job.finish();
        assert_eq!(end.code, Some(code), "{end:?}");
        assert_eq!(end.stderr.contains("with SIGKILL"), code != 0, "{end:?}");
        assert!(all_gone(&pids(&family)));
    }
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    for victim in ["front", "group", "keeper"] {
        let mut command = run("-n 2", &format!("{FAMILY} echo $PPID; wait"));
        let mut job = Running::start(command.process_group(0));
        let family = pids(&job.lines(8));
        let keeper = family[7];
        eventually("the parent's own group", || stat(keeper, 2) == Some(keeper.to_string()));
        assert!(family.iter().all(|&pid| !all_gone(&[pid])));
        match victim {
            "front" => kill_process(job.pid(), Signal::KILL),
            "group" => kill_process_group(job.pid(), Signal::KILL),
            _ => kill_process(keeper, Signal::KILL),
        }
        .unwrap();
        eventually(victim, || all_gone(&family));
        assert_ne!(job.finish().code, Some(0));
    }
}

#[test]
fn binding_gives_each_rank_one_core_in_turn() {
    let script = "echo $COLLRS_RANK $(grep Cpus_allowed_list /proc/self/status | cut -f2)";
    let cpus = |options| {
        let output = Running::start(&mut run(options, script)).succeed();
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort();
        lines.iter().map(|line| line[2..].to_owned()).collect::<Vec<_>>()
    };
    let (free, bound) = (cpus("-n 2"), cpus("-n 2 --bind"));
    assert_eq!(free[0], free[1]);
    let first = free[0].split(['-', ',']).next().unwrap();
    let siblings = format!("/sys/devices/system/cpu/cpu{first}/topology/thread_siblings_list");
    let one_core =
        free[0] == first || std::fs::read_to_string(siblings).is_ok_and(|s| s.trim() == free[0]);
    assert!(bound[0].starts_with(first), "{bound:?}");
    assert_eq!(bound[0] == bound[1], one_core, "{bound:?} of {free:?}");
}

#[test]
fn bad_command_lines_name_their_cause() {
    let cases = [
        ("run -n 2 -- no-such-program", 127, "cannot start no-such-program as rank 0"),
        ("run -n 2 -- /", 126, "cannot start / as rank 0"),
        ("run --gloo -- no-such-program", 127, "cannot start no-such-program"),
        ("run -n 0 true", 2, "--ranks"),
        ("run -n 99999 true", 2, "1..=4096"),
        ("run -n 2 --grace nan true", 2, "--grace"),
        ("run -n 2", 2, "<PROGRAM>"),
        ("run true", 2, "--ranks"),
    ];
    for (line, code, words) in cases {
        let end = Running::with_input(&mut collrs(line), Stdio::null()).finish();
        assert!(end.code == Some(code) && end.stderr.contains(words), "{line}: {end:?}");
    }
}
