//! What the statistics and the timeline of a killed rank hold.

use crate::folder::folder;
use crate::harness::{Kind::*, *};
use collrs::{Call, Reduction};
use serde_json::{Value, json};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

fn start(name: &str, layout: Layout, size: usize) -> (PathBuf, Job) {
    let folder = folder(&format!("{name}-{layout:?}"));
    let path = format!("{}/", folder.display());
    let job = Job::start(layout, size, &[("COLLRS_STATS", &path), ("COLLRS_TRACE", &path)]);
    (folder, job)
}

/// A rank's statistics and timeline, which must be whole.
#[track_caller]
fn files(folder: &Path, rank: usize) -> [Value; 2] {
    let read = |kind| fs::read(folder.join(format!("{kind}.{rank}.json"))).unwrap();
    ["stats", "trace"].map(|kind| serde_json::from_slice(&read(kind)).unwrap())
}

fn unfinished(trace: &Value) -> Option<&Value> {
    trace["traceEvents"].as_array().unwrap().iter().find(|event| event["args"]["finished"] == false)
}

#[test]
fn a_rank_that_is_killed_in_a_long_call_leaves_files_that_show_it() {
    in_parallel([Layout::Shm, Layout::Tcp], |layout| {
        let (folder, job) = start("killed", layout, 4);
        (0..3).for_each(|_| job.succeed(Op::SMALL, perform));
        let began = Instant::now();
        let _ = job[0].start(Op::BARRIER, perform);
        let _ = job[1].start(Op::new(Receive, 1).root(3), perform);
        eventually(|| {
            let [stats, _] = files(&folder, 0);
            let lasted = stats["unfinished"][0]["nanoseconds"].as_f64();
            (lasted > Some(5e9)).then_some(()).ok_or(stats.to_string())
        });
        job.ranks.iter().for_each(Process::stop);
        let lasted = began.elapsed().as_secs_f64();
        job.ranks.iter().for_each(Process::kill);
        for rank in 0..4 {
            assert_eq!(files(&folder, rank)[0]["statistics"]["allreduce-calls"]["count"], 3);
        }

        let [stats, trace] = files(&folder, 0);
        let (call, slice) = (&stats["unfinished"][0], unfinished(&trace).unwrap());
        assert_eq!([&call["call"], &call["sequence"]], [&json!("barrier"), &json!(4)]);
        assert_eq!([&slice["name"], &slice["args"]["sequence"]], [&json!("barrier"), &json!(4)]);
        let waited = stats["statistics"]["wait-time"]["value"].as_f64().unwrap() / 1e9;
        let last = trace["traceEvents"].as_array().unwrap().last().unwrap();
        let [call, wait] = [slice, last].map(|slice| slice["dur"].as_f64().unwrap() / 1e6);
        // The timeline is written after the statistics, so it may be a turn behind.
        assert!(waited > 4.0 && last["name"] == "wait", "{waited} {last}");
        assert!(2.5 < wait && wait <= call && call <= lasted, "{wait} {call} {lasted}");

        let [stats, trace] = files(&folder, 1);
        let (call, mark) = (&stats["unfinished"][0], unfinished(&trace).unwrap());
        assert_eq!([&call["call"], &call["peer"]], [&json!("recv"), &json!(3)]);
        assert_eq!([&mark["name"], &mark["args"]["peer"]], [&json!("recv"), &json!(3)]);
        let [stats, trace] = files(&folder, 2);
        assert!(stats["unfinished"].is_null() && unfinished(&trace).is_none());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 8);
    });
}

#[test]
fn a_long_call_that_waits_for_nobody_is_shown_too() {
    let (folder, job) = start("operator", Layout::Shm, 2);
    let _pending = job.start_without(&[], (), |()| {
        let slow = Reduction::custom(1, |_: &mut [u8], _: &[u8]| sleep(600.0));
        comm().run(Call::all_reduce_in_place(&mut [0_u8], slow))
    });
    eventually(|| {
        let [stats, trace] = files(&folder, 0);
        let is_shown =
            stats["unfinished"][0]["call"] == "allreduce" && unfinished(&trace).is_some();
        is_shown.then_some(()).ok_or(stats.to_string())
    });
}

#[test]
fn files_are_whole_at_every_moment_and_an_idle_rank_writes_none() {
    let (folder, job) = start("idle", Layout::Shm, 2);
    let count = |rank| files(&folder, rank)[0]["statistics"]["barrier-calls"]["count"].as_u64();
    assert_eq!([count(0), count(1)], [Some(0); 2]);
    let pending = job.start_without(&[], (), |()| (0..3000).try_for_each(|_| comm().barrier()));
    eventually(|| ([count(0), count(1)] == [Some(3000); 2]).then_some(()).ok_or("too few".into()));
    assert_eq!(wait_all(pending), [Ok(()), Ok(())]);
    let versions = || {
        let found = fs::read_dir(&folder).unwrap().filter_map(|entry| entry.ok()?.metadata().ok());
        let mut all = Vec::from_iter(found.map(|it| (it.ino(), it.modified().unwrap())));
        all.sort_unstable();
        all
    };
    // A call that fails stays unfinished, and is no activity.
    job[1].kill();
    job[0].call(Op::SMALL, perform).unwrap_err();
    eventually(|| {
        let before = versions();
        sleep(4.5);
        (versions() == before).then_some(()).ok_or("a file was written again".into())
    });
}

#[test]
fn a_busy_rank_has_whole_files_that_lack_at_most_five_seconds_at_a_kill() {
    let (folder, job) = start("busy", Layout::Shm, 2);
    let count = || files(&folder, 0)[0]["statistics"]["barrier-calls"]["count"].as_u64().unwrap();
    let (began, mut made) = (Instant::now(), Vec::new());
    while began.elapsed().as_secs() < 8 {
        job.succeed(Op::BARRIER, perform);
        made.push(Instant::now());
        (0..3).for_each(|_| assert!(count() <= made.len() as u64));
        sleep(0.02);
    }
    let due = made.iter().filter(|at| at.elapsed().as_secs() >= 5).count();
    job[0].kill();
    let [_, trace] = files(&folder, 0);
    let slices = trace["traceEvents"].as_array().unwrap().iter();
    let traced = slices.filter(|event| event["name"] == "barrier").count();
    assert!(due > 0 && count() >= due as u64 && traced >= due, "{due} {} {traced}", count());
}

#[test]
fn a_receive_that_stands_by_is_written_once() {
    let (folder, job) = start("standing", Layout::Shm, 2);
    let _pending = job[0].start((), |()| {
        let (comm, mut buffer) = (comm(), [0_u8]);
        collrs::scope(|scope| {
            let request = scope.start(&comm, Call::recv_tagged(&mut buffer, 1, 7))?;
            sleep(600.0);
            request.wait()
        })
    });
    eventually(|| {
        let [stats, trace] = files(&folder, 0);
        let is_shown = stats["unfinished"][0]["call"] == "recv" && unfinished(&trace).is_some();
        is_shown.then_some(()).ok_or(stats.to_string())
    });
    eventually(|| {
        let before = files(&folder, 0);
        sleep(4.5);
        (files(&folder, 0) == before).then_some(()).ok_or("a file was written again".into())
    });
}

#[test]
fn a_long_receive_is_shown_beside_other_calls_and_after_it_has_failed() {
    let folder = folder("beside");
    let path = format!("{}/", folder.display());
    let job = Job::start(Layout::Shm, 2, &[("COLLRS_STATS", &path)]);
    let shown = || {
        let stats = fs::read(folder.join("stats.0.json")).unwrap();
        let stats: Value = serde_json::from_slice(&stats).unwrap();
        (stats["unfinished"][0]["call"] == "recv").then_some(()).ok_or(stats.to_string())
    };
    job[0].call((), |()| drop(std::thread::spawn(|| perform(Op::new(Receive, 1).root(1)))));
    eventually(|| {
        job.succeed(Op::SMALL, perform);
        shown()
    });
    sleep(0.3);
    job[1].kill();
    sleep(0.5);
    job[0].call((), |()| comm().abort());
    shown().unwrap();
}
