//! `collrs status`, and the same verdict in the periodic warning. Each test has a network namespace
//! of its own, so that the command finds no other job.

use crate::harness::{Kind::*, *};
use collrs::{Call, Communicator, Config, Result};
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Instant;

mod threads;
mod users;

const COLLRS: &str = env!("CARGO_BIN_EXE_collrs");
const STUCK: i32 = 3;
const NO_JOB: i32 = 4;

/// The exit status and all output of a command that ends in `collrs`.
fn run(host: &Host, command: &str, words: &str) -> (i32, String) {
    let output = host.sh(&format!("{command} status {words} 2>&1 && echo 0 || echo $?"));
    let (text, code) = output.trim_end().rsplit_once('\n').unwrap();
    (code.parse().unwrap(), format!("{text}\n"))
}

/// Asks until the answer has this exit status and all of `parts`. One second counts as stuck.
#[track_caller]
fn shows(host: &Host, words: &str, status: i32, parts: &[&str]) -> String {
    let words = format!("{words} --stuck-after 1");
    eventually(|| {
        let (code, text) = promptly(|| run(host, COLLRS, &words));
        let is_right = code == status && parts.iter().all(|part| text.contains(part));
        is_right
            .then(|| text.clone())
            .ok_or(format!("expected {status} and {parts:?}, got {code}:\n{text}"))
    })
}

/// The one job, once it is in this state.
#[track_caller]
fn job_in(host: &Host, state: &str) -> Value {
    let status = if state == "healthy" { 0 } else { STUCK };
    let text = shows(host, "--json", status, &[&format!("\"state\": \"{state}\"")]);
    let mut all: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((&all["version"], all["jobs"].as_array().unwrap().len()), (&json!(1), 1));
    all["jobs"][0].take()
}

fn states(job: &Value) -> Vec<&str> {
    job["ranks"].as_array().unwrap().iter().map(|rank| rank["state"].as_str().unwrap()).collect()
}

fn start_on(host: &Host, layout: Layout, size: usize, env: &[(&str, &str)]) -> Job {
    let job = Job::spawn_with(layout, size, env, |_, env| Process::spawn(Some(host), env));
    job.init(Way::Id);
    job
}

static CHILDREN: Mutex<Vec<Arc<Communicator>>> = Mutex::new(Vec::new());

/// Makes the rows of a grid two ranks wide, and then its columns.
fn grid_of(world: &Communicator) -> Result<[Communicator; 2]> {
    let rank = world.rank() as u32;
    Ok([world.split(Some(rank / 2), 0)?.unwrap(), world.split(Some(10 + rank % 2), 0)?.unwrap()])
}

fn make_grid((): ()) -> Result<()> {
    grid_of(&comm()).map(|grid| CHILDREN.lock().extend(grid.map(Arc::new)))
}

const ROW: usize = 0;
const COLUMN: usize = 1;

fn on_child((index, op): (usize, Op)) -> Result<()> {
    let child = CHILDREN.lock()[index].clone();
    op.on(&child)
}

#[test]
fn a_late_rank_is_named_by_the_command_and_by_the_warning() {
    if !is_root() {
        return;
    }
    on_each_layout(|layout| {
        let host = Host::new("a");
        let env = [("COLLRS_WARN_INTERVAL", "1.5"), ("TEST_COMM_NAME", "data_parallel")];
        let job = start_on(&host, layout, 6, &env);
        job.succeed(Op::BARRIER, perform);
        let mut pending = job.start_without(&[4], Op::SMALL, perform);
        let cause = format!(
            "5 of 6 ranks wait for {}, which is running outside collrs; its last call was barrier #1",
            job.describe(4)
        );
        let text = shows(&host, "", STUCK, &[&cause, "\n0-3, 5 "]);
        let lines = Vec::from_iter(text.lines());
        assert!(lines[0].starts_with("stuck for ") && lines[1] == cause, "{text}");
        assert!(lines[0].ends_with(" s in allreduce #2 on \"data_parallel\""), "{text}");
        for rank in job.others(&[4]) {
            job[rank].await_log(&["WARN: stuck for ", " s in allreduce #2 on \"data_parallel\""]);
            job[rank].await_log(&[&cause]);
        }
        let report = job_in(&host, "stuck");
        assert_eq!((&report["culprits"], &report["verdict"][1]), (&json!([4]), &json!(cause)));
        assert_eq!(
            states(&report),
            ["waiting", "waiting", "waiting", "waiting", "running", "waiting"]
        );
        let (code, text) = run(&host, COLLRS, "--stuck-after 600");
        assert!(
            code == 0 && text.starts_with("waiting for ") && text.contains("\nhealthy"),
            "{text}"
        );
        assert_eq!(text.lines().nth(1), Some(&cause[..]));
        pending.push(job[4].start(Op::SMALL, perform));
        assert_eq!(wait_all(pending), vec![Ok(()); 6]);
        assert_eq!(run(&host, COLLRS, "").0, 0);
    });
}

#[test]
fn waits_are_followed_across_communicators_to_their_root_or_round_a_cycle() {
    if !is_root() {
        return;
    }
    in_parallel([Layout::Shm, Layout::Tcp], |layout| {
        let host = Host::new("a");
        let job = start_on(&host, layout, 4, &[("COLLRS_WARN_INTERVAL", "2")]);
        job.succeed((), make_grid);
        // Rank 0 waits for rank 1, which waits for rank 3, which waits for rank 2.
        let _ = job[0].start((ROW, Op::SMALL), on_child);
        let _ = job[1].start((COLUMN, Op::BARRIER), on_child);
        let _ = job[3].start((ROW, Op::new(Receive, 1)), on_child);
        let root = format!("3 of 4 ranks wait for {}, which is running outside", job.describe(2));
        let steps = [
            "  rank 0 waits in allreduce #1 on \"world/0\" for rank 1\n",
            "  rank 1 waits in barrier #1 on \"world/11\" for rank 3\n",
            "  rank 3 waits in recv on \"world/1\" for rank 2\n",
        ];
        shows(&host, "", STUCK, &[&[&root[..]], &steps[..]].concat());
        assert_eq!(job_in(&host, "stuck")["culprits"], json!([2]));

        let _ = job[2].start((COLUMN, Op::new(Broadcast, 1)), on_child);
        let cycle = format!(
            "deadlock: 4 ranks wait for each other\n  \
             {} waits in allreduce #1 on \"world/0\" for rank 1\n  \
             {} waits in barrier #1 on \"world/11\" for rank 3\n  \
             {} waits in recv on \"world/1\" for rank 2\n  \
             {} waits in broadcast #1 on \"world/10\" for rank 0\n\n",
            job.describe(0),
            job.describe(1),
            job.describe(3),
            job.describe(2)
        );
        shows(&host, "", STUCK, &[&cycle]);
        assert_eq!(job_in(&host, "deadlock")["deadlocks"], json!([[0, 1, 3, 2]]));
        job[0].await_log(&["deadlock: 4 ranks wait for each other"]);
    });
}

#[test]
fn ranks_that_are_threads_are_told_apart() {
    if !is_root() {
        return;
    }
    let host = Host::new("a");
    let process = Process::spawn(Some(&host), &[]);
    let _ = process.start((), |()| {
        std::thread::scope(|scope| {
            for world in Communicator::init_all(4).unwrap() {
                scope.spawn(move || {
                    let grid = grid_of(&world).unwrap();
                    match world.rank() {
                        0 => grid[ROW].barrier().unwrap(),
                        1 => grid[COLUMN].barrier().unwrap(),
                        _ => sleep(600.0),
                    }
                });
            }
        })
    });
    let root =
        format!("2 of 4 ranks wait for rank 3 (host a, pid {}), which is running", process.pid());
    shows(&host, "", STUCK, &[&root, "rank 0 waits in barrier #1 on \"world/0\" for rank 1\n"]);
}

#[test]
fn stopped_dead_and_recovered_ranks_on_one_host() {
    if !is_root() {
        return;
    }
    on_each_layout(|layout| {
        let host = Host::new("a");
        let job = start_on(&host, layout, 4, &[("COLLRS_WARN_INTERVAL", "3")]);
        job.succeed(Op::BARRIER, perform);
        job[0].stop();
        let asked = job[0].pid().to_string();
        shows(
            &host,
            &asked,
            STUCK,
            &["no rank waits yet", &format!("{} is stopped", job.describe(0))],
        );
        let mut pending = job.start_without(&[0], Op::SMALL, perform);
        // Only a rank that shares its memory can tell what it called last.
        let last = if layout == Layout::Tcp { "" } else { "; its last call was barrier #1" };
        let cause = format!("3 of 4 ranks wait for {}, which is stopped{last}", job.describe(0));
        shows(&host, &asked, STUCK, &[&cause]);

        (1..4).for_each(|rank| job[rank].stop());
        shows(&host, "", STUCK, &["4 processes (pid ", ") are stopped"]);
        job.ranks.iter().for_each(|rank| rank.signal(Signal::CONT));
        pending.push(job[0].start(Op::SMALL, perform));
        assert_eq!(wait_all(pending), vec![Ok(()); 4]);

        job[3].kill();
        shows(
            &host,
            &job[3].pid().to_string(),
            STUCK,
            &[&format!("failed: {} is dead", job.describe(3))],
        );
        assert_eq!(states(&job_in(&host, "failed")), ["running", "running", "running", "dead"]);

        let recover = |()| comm().recover().map(|it| CHILDREN.lock().push(it.0.into()));
        let mut pending = job.start_without(&[1, 3], (), recover);
        let late = format!("2 of 4 ranks wait for {}, which is running outside", job.describe(1));
        shows(&host, "", STUCK, &[" s in recover on \"world\"", &late]);
        job[0].await_log(&["WARN: stuck for ", " s in recover on \"world\""]);
        pending.push(job[1].start((), recover));
        assert_eq!(wait_all(pending), vec![Ok(()); 3]);
        assert_eq!(states(&job_in(&host, "healthy")), ["running"; 3]);
    });
}

#[test]
fn stopped_dead_and_unreachable_ranks_on_other_hosts() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(3);
    let [a, b, c] = &lan.hosts[..] else { unreachable!() };
    let job = lan.job(&[2, 2, 1], &[]);
    job.init(Way::Id);
    job.succeed(Op::BARRIER, perform);
    let mut pending = job.start_without(&[3, 4], Op::SMALL, perform);
    job[3].stop();
    job[4].stop();
    let beside = format!("{}, which is stopped; its last call was barrier #1", job.describe(3));
    let alone = format!("{}, which seems to be stopped (only the host answers)", job.describe(4));
    shows(a, "", STUCK, &[&beside, &alone]);
    shows(c, "", STUCK, &[&format!("1 process (pid {}) is stopped", job[4].pid())]);
    // With a PID, root's command enters the namespace of that process.
    shows(&Host::new("outside"), &job[0].pid().to_string(), STUCK, &[&beside]);
    [3, 4].into_iter().for_each(|rank| job[rank].signal(Signal::CONT));

    // The question goes round a path that is cut.
    c.drop_input("ip saddr 192.0.2.1");
    shows(a, "", STUCK, &["3 of 5 ranks wait for", "which are running outside collrs"]);
    c.drop_input("ip saddr 192.0.2.2");
    shows(b, "", STUCK, &[&format!("{}, which is unreachable", job.describe(4))]);
    let far_side = job_in(c, "stuck");
    assert_eq!(
        states(&far_side),
        ["unreachable", "unreachable", "unreachable", "unreachable", "running"]
    );

    // None of this has harmed the job.
    c.sh("nft flush ruleset");
    pending.extend([3, 4].map(|rank| job[rank].start(Op::SMALL, perform)));
    assert_eq!(wait_all(pending), vec![Ok(()); 5]);
    job_in(a, "healthy");
    job[4].kill();
    shows(a, "", STUCK, &[&format!("failed: {} is dead", job.describe(4))]);
}

/// Makes a call of 4,000 bytes again and again, each after a sleep.
fn step_with_pause(seconds: f64) -> Result<()> {
    loop {
        sleep(seconds);
        perform(Op::new(AllReduce, 1000))?;
    }
}

#[test]
fn a_healthy_job_shows_its_rates_and_its_straggler() {
    if !is_root() {
        return;
    }
    let host = Host::new("a");
    let job = start_on(&host, Layout::Mixed, 4, &[("COLLRS_ALGO", "ring")]);
    shows(&host, "", 0, &["healthy: no call has finished"]);
    for rank in 0..4 {
        let _ = job[rank].start(if rank == 2 { 0.05 } else { 0.0 }, step_with_pause);
    }
    shows(
        &host,
        "",
        0,
        &["healthy: ", " calls/s", &format!("straggler: {}, late by ", job.describe(2))],
    );
    eventually(|| {
        let report = job_in(&host, "healthy");
        let number = |value: &Value| value.as_f64().unwrap_or(f64::NAN);
        let (calls, bytes) =
            (number(&report["calls_per_second"]), number(&report["bytes_per_second"]));
        let share = |rank: usize| number(&report["ranks"][rank]["waiting_share"]);
        // The ranks of a ring send 2 (n - 1) times the call's size in all.
        let is_right =
            (10.0..22.0).contains(&calls) && (20_000.0..28_000.0).contains(&(bytes / calls));
        (is_right && share(0) > 0.7 && share(2) < 0.3).then_some(()).ok_or(report.to_string())
    });
    let metrics = shows(&host, "--prometheus", 0, &["collrs_jobs 1\n", ",state=\"healthy\"} 1\n"]);
    assert_eq!(metrics.lines().filter(|it| it.starts_with("collrs_rank_calls_total{")).count(), 4);
}

#[test]
fn a_busy_job_is_healthy_each_time_and_so_is_one_with_long_steps() {
    if !is_root() {
        return;
    }
    in_parallel([0.002, 3.0], |step| {
        let host = Host::new("a");
        let job = start_on(&host, Layout::Mixed, 3, &[]);
        for rank in 0..3 {
            let _ = job[rank].start(if rank == 1 { step } else { 0.0 }, step_with_pause);
        }
        for _ in 0..5 {
            let (code, text) = promptly(|| run(&host, COLLRS, ""));
            assert!(code == 0 && text.contains("healthy: "), "{text}");
        }
        assert_eq!(run(&host, COLLRS, "").1.contains("\nsince the start: 0."), step > 1.0);
    });
}

#[test]
fn a_request_counts_only_while_a_thread_waits_for_it() {
    if !is_root() {
        return;
    }
    static GO_ON: Mutex<()> = Mutex::new(());
    let host = Host::new("a");
    let job = start_on(&host, Layout::Shm, 3, &[]);
    // Ranks 0 and 1 each have a receive from the other standing by.
    for rank in 0..2 {
        job[rank].call((), |()| {
            std::mem::forget(GO_ON.lock());
            std::thread::spawn(|| {
                let (comm, mut first, mut second) = (comm(), [0_u8], [0_u8]);
                collrs::scope(|scope| {
                    let _standing =
                        scope.start(&comm, Call::recv_tagged(&mut first, 1 - comm.rank(), 7))?;
                    drop(GO_ON.lock());
                    scope.start(&comm, Call::recv_tagged(&mut second, comm.rank() + 1, 9))?.wait()
                })
            });
        });
    }
    shows(
        &host,
        "",
        0,
        &["healthy", "pending for ", "recv with tag 7 on \"world\" of rank 0, for rank 1"],
    );
    // SAFETY: the guard was forgotten above.
    (0..2).for_each(|rank| job[rank].call((), |()| unsafe { GO_ON.force_unlock() }));
    let root = format!("2 of 3 ranks wait for {}, which is running outside", job.describe(2));
    let text = shows(&host, "", STUCK, &[" s in recv with tag 9 on \"world\"\n", &root]);
    assert!(!text.contains("deadlock"), "{text}");
}

#[test]
fn an_init_names_the_ranks_that_have_not_joined() {
    if !is_root() {
        return;
    }
    in_parallel([(Way::Id, 2), (Way::Environment, 0)], |(way, absent)| {
        let host = Host::new("a");
        let env = [("COLLRS_WARN_INTERVAL", "1.5")];
        let job = Job::spawn_with(Layout::Shm, 4, &env, |_, env| Process::spawn(Some(&host), env));
        let _pending = job.start_init(way, job.others(&[absent]).into_iter().map(|it| (it, it, 4)));
        let cause =
            format!(" s in init\n3 of 4 ranks wait for rank {absent}, which has not joined");
        assert!(shows(&host, "", STUCK, &[&cause]).starts_with("stuck for "));
        if absent != 0 {
            job[0].await_log(&["3 of 4 ranks wait for rank 2, which has not joined"]);
        }
    });
}

#[test]
fn a_job_of_one_rank_is_found() {
    if !is_root() {
        return;
    }
    in_parallel([Way::Id, Way::Environment], |way| {
        let host = Host::new("a");
        let job = Job::spawn_with(Layout::Shm, 1, &[], |_, env| Process::spawn(Some(&host), env));
        job.init(way);
        job.succeed(Op::SMALL, perform);
        shows(&host, "", 0, &["healthy", ": 1 rank on 1 host"]);
        job.each((), |()| drop(take_comm()));
        shows(&host, "", NO_JOB, &["no job"]);
    });
}

#[test]
fn jobs_are_listed_and_each_is_only_for_its_user_and_root() {
    if !is_root() {
        return;
    }
    let host = Host::new("a");
    shows(&host, "", NO_JOB, &["no job"]);
    shows(&host, "--json", NO_JOB, &["\"jobs\": []"]);
    shows(&host, "--prometheus", NO_JOB, &["collrs_jobs 0\n"]);
    let ours = start_on(&host, Layout::Shm, 2, &[]);
    let theirs = Job::spawn_with(Layout::Shm, 3, &[], |_, env| Process::spawn(Some(&host), env));
    // SAFETY: the call takes no pointer.
    assert_eq!(theirs.each((), |()| unsafe { libc::setuid(4242) }), [0; 3]);
    theirs.init(Way::Id);
    let _pending = theirs.start_without(&[1], Op::SMALL, perform);
    shows(
        &host,
        "",
        STUCK,
        &["2 jobs, 1 in trouble", ": 2 ranks on 1 host", ": 3 ranks on 1 host"],
    );
    assert!(!shows(&host, &ours[1].pid().to_string(), 0, &[": 2 ranks"]).contains("3 ranks"));
    let idle = Process::spawn(Some(&host), &[]);
    shows(&host, &idle.pid().to_string(), NO_JOB, &["no job"]);

    // Another user may be unable to reach the binary's folder.
    host.sh(&format!("touch /run/collrs; mount --bind {COLLRS} /run/collrs"));
    let run_as = |uid: u32, words: &str| {
        run(
            &host,
            &format!("setpriv --reuid {uid} /run/collrs"),
            &format!("{words} --stuck-after 1"),
        )
    };
    let (code, text) = run_as(4242, "");
    assert!(code == STUCK && text.contains(": 3 ranks") && !text.contains(": 2 ranks"), "{text}");
    assert_eq!(run_as(4242, &theirs[1].pid().to_string()).0, STUCK);
    let (code, text) = run_as(4343, "");
    assert!(
        code == NO_JOB && text.contains("belongs to user 4242") && !text.contains("rank"),
        "{text}"
    );
    let (code, text) = run_as(4343, &theirs[0].pid().to_string());
    assert!(code == 1 && text.contains("only that user and root may ask"), "{text}");

    // The job checks too. This asker is the command, less its own check.
    let names = theirs[1].call((), own::listeners);
    let request = |(uid, names): (u32, Vec<own::Listener>)| {
        use std::io::{Read, Write};
        use std::os::{linux::net::SocketAddrExt, unix::net};
        let own::Listener::Unix(name) = &names[0] else { panic!("{names:?}") };
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::setuid(uid) }, 0);
        let exchange = |request: &[u8]| {
            let address = net::SocketAddr::from_abstract_name(name).unwrap();
            let (mut socket, mut reply) =
                (net::UnixStream::connect_addr(&address).unwrap(), Vec::new());
            socket.write_all(request).unwrap();
            let _ = socket.read_to_end(&mut reply);
            reply
        };
        // A process of another version is told the right one.
        exchange(&[exchange(b"collrs\0\0\x02"), vec![2]].concat()).len()
    };
    let asker = |uid| Process::spawn(Some(&host), &[]).call((uid, names.clone()), request);
    assert!(asker(4343) == 8 && asker(4242) > 200);
}

#[test]
fn labels_cannot_steer_a_terminal_or_break_a_format() {
    if !is_root() {
        return;
    }
    const LABEL: &str = "a\"b\\c\nd\u{1b}[2J\u{9b}e\u{202e}\r";
    let host = Host::new("a");
    let env = [("COLLRS_HOSTID", "h\"\u{1b}[1m\nx")];
    let job = Job::spawn_on([&host, &host], &env);
    let id = job[0].call((), unique_id);
    let join = |(id, rank): (Vec<u8>, usize)| {
        let id = collrs::UniqueId::from_bytes(id[..].try_into().unwrap())?;
        let comm = Communicator::init_rank_with(&id, rank, 2, Config::default().name(LABEL))?;
        let comm = Box::leak(Box::new(comm));
        if rank == 0 { comm.barrier() } else { Ok(()) }
    };
    let _pending = [0, 1].map(|rank| job[rank].start((id.clone(), rank), join));
    let is_plain = |text: &str| text.chars().all(|it| it == '\n' || !it.is_control());
    let text = shows(
        &host,
        "",
        STUCK,
        &[r#"on "a\"b\\c\nd\u{1b}[2J\u{9b}e\u{202e}\r""#, r#"host h"\u{1b}[1m\nx"#],
    );
    assert!(is_plain(&text) && !text.contains('\u{202e}'), "{text:?}");
    assert!(is_plain(&shows(&host, "--json", STUCK, &[])));
    assert_eq!(job_in(&host, "stuck")["communicators"][0]["name"], LABEL);
    let label = "communicator=\"a\\\"b\\\\c\\nd\u{fffd}[2J\u{fffd}e\u{202e}\u{fffd}\",";
    let metrics = shows(&host, "--prometheus", STUCK, &[label]);
    let is_whole = |line: &str| {
        line.starts_with("# ")
            || (line.starts_with("collrs_")
                && line.rsplit(' ').next().unwrap().parse::<f64>().is_ok())
    };
    assert!(is_plain(&metrics) && metrics.lines().all(is_whole), "{metrics}");
}

#[test]
fn a_watch_redraws_a_terminal_and_ends_with_the_job() {
    if !is_root() {
        return;
    }
    let host = Host::new("a");
    let job = start_on(&host, Layout::Shm, 2, &[]);
    let pids = format!("{} {}", job[0].pid(), job[1].pid());
    // `script` gives it a terminal. The job is killed once two frames have been drawn.
    let screen = host.sh(&format!(
        "touch /run/screen
        (until [ $(grep -c healthy /run/screen) -ge 2 ]; do sleep 0.1; done; kill -9 {pids}) &
        timeout 60 script -qfec '{COLLRS} status --watch' /run/screen || echo status $?"
    ));
    assert!(
        screen.matches("\x1b[H\x1b[2Jhealthy").count() >= 2 && screen.ends_with("status 4\n"),
        "{screen:?}"
    );
}

#[test]
#[ignore = "a measurement, for an idle machine"]
fn the_answer_for_256_ranks_on_four_hosts_takes_under_two_seconds() {
    if !is_root() {
        return;
    }
    let addresses = [1, 2, 3, 4].map(|number| format!("192.0.2.{number}/24"));
    let lan = Lan::new(&Vec::from_iter(
        ["a", "b", "c", "d"].into_iter().zip(addresses.iter().map(String::as_str)),
    ));
    let job = lan.job(&[64; 4], &[]);
    job.init(Way::Id);
    job.succeed((), make_grid);
    let timed = |status: i32, part: &str| {
        shows(&lan.hosts[1], "", status, &[part]);
        // A longer timer or a blocking call fails every try, and a noisy core does not.
        assert!((0..3).any(|_| {
            let start = Instant::now();
            let (code, text) = run(&lan.hosts[1], COLLRS, "--stuck-after 1");
            println!("{:.2?}:\n{text}", start.elapsed());
            code == status && text.contains(part) && start.elapsed().as_secs() < 2
        }));
    };
    let mut pending = job.start_without(&[200], Op::SMALL, perform);
    timed(
        STUCK,
        &format!("255 of 256 ranks wait for {}, which is running outside", job.describe(200)),
    );
    [64, 65, 66, 200].into_iter().for_each(|rank| job[rank].stop());
    timed(STUCK, &format!("{}, which is stopped", job.describe(200)));
    lan.hosts[2].drop_input("");
    timed(STUCK, "ranks 128-191 (host c), which are unreachable");
    lan.hosts[2].sh("nft flush ruleset");
    [64, 65, 66, 200].into_iter().for_each(|rank| job[rank].signal(Signal::CONT));
    pending.push(job[200].start(Op::SMALL, perform));
    assert_eq!(wait_all(pending), vec![Ok(()); 256]);
    let _pending = job.start_without(&[], 0.0, step_with_pause);
    timed(0, "256 ranks on 4 hosts, 131 communicators");
}
