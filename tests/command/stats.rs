//! `collrs stats`, on the files of a real job and on files as people save them.

use crate::folder::folder;
use crate::running::{End, Running, collrs};
use collrs::{Call, Communicator, ReduceOp};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::time::Duration;

fn stats(folder: &Path, words: &str) -> End {
    Running::start(collrs(&format!("stats {words}")).current_dir(folder)).finish()
}

/// The report, with each run of spaces as one.
fn report(folder: &Path, words: &str) -> String {
    let end = stats(folder, words);
    assert_eq!(end.code, Some(0), "{}", end.stderr);
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n";
    end.stdout.lines().map(squeeze).collect()
}

fn assert_has(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

/// Rank 2 is late for an allreduce. Then rank 0 sends rank 1 a message, and all split.
fn one_rank() -> collrs::Result<()> {
    let comm = Communicator::from_env()?;
    let rank = comm.rank();
    if rank == 2 {
        std::thread::sleep(Duration::from_millis(1500));
    }
    comm.run(Call::all_reduce_in_place(&mut [1.0f32; 256], ReduceOp::Sum))?;
    match rank {
        0 => comm.run(Call::send(&[0u8; 2048], 1))?,
        1 => comm.run(Call::recv(&mut [0u8; 2048], 0))?,
        _ => comm.add_statistic(&format!("rows of \"{rank}\""), u64::MAX - 1)?,
    }
    let job = comm.merged_statistics()?;
    assert_eq!(job.totals().sent.value, 8 << 10);
    assert_eq!(job.totals().sent, job.totals().received);
    assert_eq!(job.get("rows of \"3\"").map(|rows| rows.count), Some(1));
    comm.split(Some(0), 0).map(drop)
}

#[test]
fn a_job_s_files_show_its_traffic_and_its_straggler() {
    if std::env::var_os("COLLRS_RANK").is_some() {
        return one_rank().unwrap();
    }
    let folder = folder("job");
    let mut job = collrs("run -n 4 --");
    job.arg(std::env::current_exe().unwrap()).arg("a_job_s_files").current_dir(&folder);
    // Ranks 1 and 3 wait for rank 0, which only passes the delay on.
    job.envs([("COLLRS_STATS", "%r"), ("COLLRS_TRACE", "traces/"), ("COLLRS_ALGO", "flat")]);
    Running::start(&mut job).succeed();

    // The world is made first, so its files have the plain names.
    let text = report(&folder, "0 1 2 3 0-2 1-2 2-2 3-2");
    assert_has(&text, &["sent: 8.00 KiB in 7 messages (shared memory 8.00 KiB, TCP 0 B)"]);
    assert_has(&text, &["allreduce 4 4.00 KiB 6.00 KiB 6 6.00 KiB 6 1.00 KiB\nflat 4 4.00 KiB"]);
    assert_has(&text, &["0 - 3.00 KiB 1.00 KiB 1.00 KiB\n1 1.00 KiB - - -\n"]);
    assert_has(&text, &["communicator world (", "communicator world/0 (", "straggler: rank 2 on "]);
    assert_eq!(text.matches("straggler: rank").count(), 1, "{text}");
    assert_has(&report(&folder, "0 1 3"), &["no file for rank 2", "rank 2 (no file)"]);

    let merged: Value = serde_json::from_str(&stats(&folder, "--json 1 2").stdout).unwrap();
    let large = json!({ "count": 1, "value": u64::MAX - 1, "max": u64::MAX - 1 });
    assert_eq!((&merged["version"], &merged["statistics"]["rows of \"2\""]), (&json!(1), &large));

    let trace = fs::read(folder.join("traces/trace.0.json")).unwrap();
    let trace: Value = serde_json::from_slice(&trace).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let named = |name: &'static str| events.iter().filter(move |event| event["name"] == name);
    let time = |event: &Value, field: &str| event[field].as_f64().unwrap();
    let call = named("allreduce").next().unwrap();
    let expected = json!({
        "sequence": 1, "finished": true, "algorithm": "flat",
        "bytes": 1024, "sent": 3072, "received": 3072,
    });
    assert_eq!((&trace["otherData"]["version"], &call["args"]), (&json!(1), &expected));
    let wait = named("wait").max_by_key(|wait| time(wait, "dur") as u64).unwrap();
    assert_eq!(wait["args"]["ranks"], json!([2]));
    assert!(time(call, "ts") <= time(wait, "ts") && time(wait, "dur") > 3e5, "{call} {wait}");
    assert!(time(wait, "ts") + time(wait, "dur") <= time(call, "ts") + time(call, "dur"));
    assert_eq!(Vec::from_iter(named("send").map(|send| &send["ph"])), ["b", "e"]);
    assert_has(&stats(&folder, "traces/trace.0.json").stderr, &["is a timeline"]);
}

/// The file of `rank` of `size`, in which each statistic is one value.
fn file(rank: usize, size: usize, values: &[(&str, u64)]) -> String {
    let statistic = |&(name, value): &(&str, u64)| {
        (name.to_owned(), json!({ "count": 1, "value": value, "max": value }))
    };
    let origin = json!({
        "communicator": "world", "id": "1", "rank": rank, "size": size,
        "host": "left", "pid": 1, "started": 1,
    });
    let statistics = Value::Object(values.iter().map(statistic).collect());
    format!("{:#}\n", json!({ "version": 1, "origin": origin, "statistics": statistics }))
}

#[test]
fn reads_files_as_people_save_them() {
    let folder = folder("saved");
    let first = file(0, 2, &[("größe", 5), ("peer-1-payload-send", 9), ("peer-1-wait-time", 9000)]);
    let second = file(1, 2, &[("größe", 7), ("peer-0-payload-recv", 8), ("a\nb", 1)]);
    let joined = format!("{first}{second}");
    fs::write(folder.join("joined"), &joined).unwrap();
    let expected = report(&folder, "joined");
    assert_has(&expected, &["größe 2 12 7", "a\\nb 1 1 1", "straggler: none stands out"]);
    assert_has(&expected, &["rank 0 sent 9 B to rank 1, which received 8 B"]);
    for saved in [
        format!("\u{feff}{}", joined.replace('\n', "\r\n")).into_bytes(),
        format!("\u{feff}{joined}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("[{second},{first}]").into_bytes(),
        joined.replace("\"count\"", "\"note\": null, \"count\"").into_bytes(),
    ] {
        fs::write(folder.join("saved"), saved).unwrap();
        assert_eq!(report(&folder, "saved"), expected);
    }
    let input = fs::File::open(folder.join("joined")).unwrap();
    let piped = Running::with_input(&mut collrs("stats -"), input.into()).succeed();
    assert_eq!(piped, stats(&folder, "joined").stdout);

    fs::write(folder.join("merged"), stats(&folder, "--json joined").stdout).unwrap();
    assert_has(&report(&folder, "merged"), &["größe 2 12 7", "in the totals only"]);
}

#[test]
fn a_large_job_shows_its_busiest_pairs() {
    let folder = folder("large");
    let files = (1..100).map(|rank| file(rank, 100, &[("peer-0-payload-send", rank as u64)]));
    fs::write(folder.join("all"), files.collect::<String>()).unwrap();
    let text = report(&folder, "all");
    assert_has(&text, &["99 of 100 ranks", "busiest of 99 pairs payload\n99 to 0 99 B\n"]);
    assert!(text.lines().count() < 50, "{text}");
}

#[test]
fn names_what_is_wrong_with_a_file() {
    let folder = folder("bad");
    let good = file(0, 2, &[("rows", 5)]);
    let twice = "\"rows\": {\"count\": 1, \"value\": 1, \"max\": 1}, \"rows\"";
    for (content, cause) in [
        (String::new(), "is empty"),
        (good[..good.len() / 2].into(), "is cut short"),
        ("name,count\n".into(), "is not JSON"),
        ("{\"name\": 1}".into(), "has no \"version\""),
        ("{\"version\": 1}".into(), "missing field `statistics`"),
        ("{\"version\": 2, \"statistics\": []}".into(), "has version 2"),
        (good.replace(": 5", ": -5"), "-5"),
        (good.replace(": 5", ": 1e30"), "expected u64 at line"),
        (good.replace("\"rows\"", twice), "\"rows\" is given twice"),
        (file(2, 2, &[]), "rank 2 of 2"),
        (good.repeat(2), "repeats rank 0"),
    ] {
        fs::write(folder.join("bad.json"), content).unwrap();
        let end = stats(&folder, "bad.json");
        assert_eq!((end.code, end.stdout.as_str()), (Some(1), ""), "{cause}");
        assert_has(&end.stderr, &["bad.json", cause]);
    }
    fs::write(folder.join("zipped"), [0x1f, 0x8b, 0x08]).unwrap();
    assert_has(&stats(&folder, "zipped").stderr, &["zipped is not UTF-8 text"]);
    assert_has(&stats(&folder, "absent").stderr, &["cannot read absent: No such file"]);
}

#[test]
fn a_file_past_the_limit_is_refused() {
    let folder = folder("stats-too-large");
    fs::File::create(folder.join("huge.json")).unwrap().set_len(1 << 40).unwrap();
    // Whoever opened this pipe would wait for ever.
    Running::start(std::process::Command::new("mkfifo").arg(folder.join("pipe"))).succeed();
    for command in ["stats", "report"] {
        assert_has(&Running::start(collrs(command).arg("--help")).succeed(), &["256 MiB"]);
        for files in ["huge.json", "/dev/zero", "pipe huge.json", "pipe -"] {
            let input = fs::File::open(folder.join("huge.json")).unwrap().into();
            let mut command = collrs(&format!("{command} {files}"));
            let end = Running::with_input(command.current_dir(&folder), input).finish();
            assert_eq!(end.code, Some(1), "{command:?}");
            assert_has(&end.stderr, &["it has more than 256 MiB"]);
        }
    }
    fs::remove_file(folder.join("huge.json")).unwrap();
}
