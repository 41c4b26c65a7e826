//! `collrs tune`, and jobs under `COLLRS_TUNING`.

use crate::folder::folder;
use crate::running::{End, Running, collrs};
use collrs::{Communicator, Element, ReduceOp};
use half::bf16;
use serde_json::{Value, json};
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::process::Command;

const COLLRS: &str = env!("CARGO_BIN_EXE_collrs");

/// A tuning that gives these hosts `entry`, however many cores there are.
fn write(path: &Path, hosts: &str, entry: &Value) {
    let entries = [false, true].map(|crowded| {
        let mut entry = entry.clone();
        (entry["hosts"], entry["shared_memory"]) = (hosts.into(), true.into());
        entry["crowded"] = crowded.into();
        entry
    });
    let file = json!({"format": "collrs-tuning", "version": 1, "entries": entries});
    std::fs::write(path, file.to_string()).unwrap();
}

fn read(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Ranks that run `script`, in which `$0` is the command.
fn job(ranks: usize, folder: &Path, script: &str) -> End {
    let mut command = collrs(&format!("run -n {ranks} --grace 60 -- sh -c"));
    Running::start(command.args([script, COLLRS]).current_dir(folder)).finish()
}

/// Ranks that run the test of this name.
fn ranks_of(test: &str, ranks: usize, tuning: &Path) -> Command {
    let mut command = collrs(&format!("run -n {ranks} --"));
    command.arg(std::env::current_exe().unwrap()).args([
        &format!("tune::{test}"),
        "--exact",
        "--nocapture",
    ]);
    command.env("COLLRS_TUNING", tuning);
    command
}

/// This process's communicator, if it is such a rank.
fn as_rank() -> Option<Communicator> {
    std::env::var_os("COLLRS_RANK").map(|_| Communicator::from_env().unwrap())
}

/// What rank 0 printed between brackets.
fn answer(command: &mut Command) -> String {
    Running::start(command).succeed().split(['«', '»']).nth(1).unwrap().into()
}

fn algorithms(comm: &Communicator) -> String {
    let statistics = comm.statistics().unwrap();
    let used = statistics.iter().filter(|(_, statistic)| statistic.count > 0);
    let used = used.filter_map(|(name, _)| name.strip_prefix("allreduce-calls-"));
    Vec::from_iter(used).join("+")
}

/// A digest of every rank's sums, of numbers that round differently in every order.
fn sums<T: Element + std::fmt::Debug>(comm: &Communicator, convert: fn(f32) -> T) -> u64 {
    let (mut digest, ranks) = (DefaultHasher::new(), comm.size());
    for count in [7, 3001] {
        let value = |i: usize| (i as f32 + 0.37 * comm.rank() as f32).sin().powi(5) * 1e3;
        let input = Vec::from_iter((0..count * ranks).map(|i| convert(value(i))));
        let (mut all, mut rooted) = (input.clone(), input.clone());
        let mut own = input[..count].to_vec();
        comm.all_reduce(&input, &mut all, ReduceOp::Sum).unwrap();
        comm.reduce(&input, &mut rooted, ReduceOp::Sum, 3).unwrap();
        comm.reduce_scatter(&input, &mut own, ReduceOp::Sum).unwrap();
        digest.write(format!("{all:?}{rooted:?}{own:?}").as_bytes());
    }
    let mut all = [digest.finish()];
    comm.all_reduce_in_place(&mut all, ReduceOp::Sum).unwrap();
    all[0]
}

#[test]
fn no_tuning_changes_the_bits() {
    if let Some(comm) = as_rank() {
        let digests = [sums(&comm, |x| x), sums(&comm, bf16::from_f32), sums(&comm, |x| x as i32)];
        if comm.rank() == 0 {
            println!("«{digests:?}; {}»", algorithms(&comm));
        }
        return;
    }
    let path = folder("bits").join("tuning.json");
    let run = |entry: &Value, variables: &[(&str, &str)]| {
        write(&path, "5", entry);
        let mut command = ranks_of("no_tuning_changes_the_bits", 5, &path);
        let answer = answer(command.envs(variables.iter().copied()));
        answer.split_once("; ").map(|(bits, used)| (bits.to_owned(), used.to_owned())).unwrap()
    };
    let entry = |[all, one, scatter]: [&str; 3], depth: usize| {
        let operations = [("allreduce", all), ("reduce", one), ("reducescatter", scatter)];
        let rules = operations.map(|(operation, algorithm)| {
            [
                json!({"operation": operation, "reduction": "order-free", "algorithm": "ring"}),
                json!({"operation": operation, "algorithm": algorithm}),
            ]
        });
        let rules = rules.concat();
        json!({"chunk_size": 200 * depth, "staging_size": "64K", "pipeline_depth": depth, "rules": rules})
    };

    let untuned = [("COLLRS_TUNING", "")];
    let (bits, _) = run(&json!({}), &untuned);
    let choices = [
        ["one-shot", "direct", "direct"],
        ["two-shot", "two-shot", "flat"],
        ["flat", "binomial", "halving"],
        ["recursive-doubling", "hierarchical", "binomial"],
        ["halving-doubling", "hierarchical-two-shot", "hierarchical"],
        ["binomial", "direct", "direct"],
        ["hierarchical", "direct", "direct"],
        ["hierarchical-two-shot", "direct", "direct"],
    ];
    for (names, depth) in choices.into_iter().zip(1..) {
        let (tuned, used) = run(&entry(names, depth), &[]);
        assert_eq!(tuned, bits, "{names:?}");
        let mut expected = [names[0], "ring"];
        expected.sort_unstable();
        assert_eq!(used, expected.join("+"));
    }
    // Off the fixed tree the bits are others, and a tuning leaves those alone too.
    for variable in [("COLLRS_ALGO", "ring"), ("COLLRS_DETERMINISTIC", "0")] {
        let (loose, _) = run(&json!({}), &[variable, untuned[0]]);
        assert_eq!(run(&entry(choices[2], 3), &[variable]).0, loose, "{variable:?}");
        assert!(loose != bits || variable.0 != "COLLRS_ALGO", "the digest misses a ring's order");
    }
}

#[test]
fn a_split_is_tuned_by_its_own_shape() {
    if let Some(comm) = as_rank() {
        let part = |ranks| comm.split(Some(u32::from(comm.rank() < ranks)), 0).unwrap().unwrap();
        let (three, two) = (part(3), part(2));
        let used = [&comm, &three, &two].map(|comm| {
            let mut data = vec![1_u32; 50_000];
            comm.all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
            assert!(data.iter().all(|&sum| sum as usize == comm.size()));
            algorithms(comm) == "hierarchical"
        });
        if comm.rank() == 0 {
            println!("«{used:?}»");
        }
        return;
    }
    // On one host, the cost model never takes this one.
    let rules = json!([{"operation": "allreduce", "algorithm": "hierarchical"}]);
    let path = folder("split").join("tuning.json");
    for (hosts, expected) in [("4", "«[true, false, false]»"), ("3", "«[false, true, false]»")]
    {
        write(&path, hosts, &json!({"staging_size": "128K", "rules": rules}));
        let end = Running::start(&mut ranks_of("a_split_is_tuned_by_its_own_shape", 4, &path));
        let end = end.finish();
        assert!(end.code == Some(0) && end.stdout.contains(expected), "{end:?}");
        let warnings = end.stderr.matches("has no entry for 4 ranks on one host").count();
        assert!(warnings == usize::from(hosts == "3"), "{end:?}");
        assert_eq!(end.stderr.lines().count(), warnings, "{end:?}");
    }
}

#[test]
fn every_rank_hears_of_a_tuning_that_differs_or_is_bad() {
    let folder = folder("init");
    let ring = json!({"rules": [{"operation": "allreduce", "algorithm": "ring"}]});
    write(&folder.join("a"), "3", &json!({"chunk_size": "32K"}));
    write(&folder.join("b"), "3", &json!({"chunk_size": "64K"}));
    write(&folder.join("ring"), "3", &ring);
    let copy = std::fs::read_to_string(folder.join("a")).unwrap().replace(',', ",\r\n\t");
    std::fs::write(folder.join("copy"), format!("\u{feff}{copy}")).unwrap();
    let run = |odd: &str| {
        let choice =
            format!("export COLLRS_TUNING=a; [ $COLLRS_RANK != 2 ] || COLLRS_TUNING={odd}");
        job(3, &folder, &format!("{choice}; exec \"$0\" bench -e 8 --time 0"))
    };
    let end = run("copy");
    assert!(end.code == Some(0) && end.stderr.is_empty(), "{end:?}");
    for (odd, cause) in [
        ("b", "rank 2 has COLLRS_TUNING=(a file with digest"),
        ("", "rank 2 has COLLRS_TUNING=, and rank 0 has COLLRS_TUNING=(a file"),
        ("missing", "COLLRS_TUNING: missing cannot be read: No such file"),
        ("/dev/zero", "COLLRS_TUNING: /dev/zero is larger than 4 MiB"),
        ("ring", "COLLRS_TUNING: ring has a bad entry 1: rule 1: ring would change the bits"),
    ] {
        let end = run(odd);
        assert!(end.code == Some(1) && end.stderr.matches(cause).count() == 3, "{end:?}");
    }
    let alone = Running::start(collrs("bench").env("COLLRS_TUNING", folder.join("ring"))).finish();
    assert!(alone.code == Some(1) && alone.stderr.contains("would change the bits"), "{alone:?}");
}

#[test]
fn it_tunes_local_ranks_and_a_launchers_job_into_one_file() {
    let (folder, name) = (folder("tune"), "collrs-tuning.json");
    let mut local = collrs("tune -n 2 -o barrier,allgather -b 512K -e 1M --time 0");
    local.env("COLLRS_TUNING", name).env("COLLRS_PIPELINE_DEPTH", "3").current_dir(&folder);
    let output = Running::start(&mut local).succeed();
    for line in ["\nCOLLRS_CHUNK_SIZE: ", "DEPTH: as the environment sets it", "of 2 calls may"] {
        assert!(output.contains(line), "{output}");
    }
    let first = read(&folder.join(name))["entries"][0].clone();
    assert!(first["hosts"] == "2" && first["pipeline_depth"].is_null(), "{first}");

    let hosts = "export COLLRS_HOSTID=h$((COLLRS_RANK / 2)); exec \"$0\"";
    for _ in 0..2 {
        let end = job(4, &folder, &format!("{hosts} tune -o reduce -b 1K -e 2K --time 0"));
        assert!(end.code == Some(0) && end.stdout.matches("to use it").count() == 1, "{end:?}");
    }
    let entries = read(&folder.join(name))["entries"].as_array().unwrap().clone();
    assert!(entries.len() == 2 && entries[0] == first && entries[1]["hosts"] == "2x2");
    let bench =
        format!("export COLLRS_TUNING={name} COLLRS_DEBUG=info; {hosts} bench -e 8 --time 0");
    let end = job(4, &folder, &bench);
    assert!(
        end.stderr.contains(&format!("world is tuned by {name}, as ranks on hosts 2x2")),
        "{end:?}"
    );
    assert_eq!(folder.read_dir().unwrap().count(), 1);
}

#[test]
fn bench_explain_and_doctor_see_the_tuning() {
    let path = folder("seen").join("tuning.json");
    let rule = json!({"operation": "broadcast", "above": 64, "up_to": "1K", "algorithm": "ring"});
    write(&path, "3", &json!({"chunk_size": "16K", "rules": [rule]}));
    let run = |words: &str| Running::start(collrs(words).env("COLLRS_TUNING", &path)).finish();

    let bench = run("bench -n 3 -s tuning -o broadcast -b 64 -e 4K --time 0 --json");
    let rows = serde_json::from_str::<Value>(&bench.stdout).unwrap()["rows"].clone();
    let rings = rows.as_array().unwrap().iter().filter(|row| row["algorithm"] == "ring");
    let rings = Vec::from_iter(rings.map(|row| format!("{} {}", row["variant"], row["bytes"])));
    assert_eq!(rings, ["\"tuned\" 256", "\"tuned\" 1024"]);

    for (words, phrase) in [
        ("explain -n 3 -o broadcast -b 100", "algorithm: ring, because COLLRS_TUNING has a rule"),
        ("explain -n 3 -o broadcast -b 1025", "because it has the lowest estimate"),
        ("explain -n 3", "tuning.json; chunk size 16K, staging size"),
        ("explain --hosts 2+1", "tuning.json has no entry for ranks on hosts 2+1"),
        ("doctor -n 3", "ok       3 ranks on one host, sharing cores: 1 rule"),
        ("doctor -n 4", "run collrs tune -n 4"),
    ] {
        let end = run(words);
        assert!(end.stdout.contains(phrase), "{words}: {end:?}");
    }
    std::fs::write(&path, "{").unwrap();
    for end in [run("doctor"), run("explain -n 3"), run("bench -n 3")] {
        let said = format!("{}{}", end.stdout, end.stderr);
        assert!(end.code == Some(1) && said.matches("json is cut short").count() == 1, "{end:?}");
    }
}

#[test]
fn bad_options_name_their_cause_before_any_timing() {
    let folder = folder("options");
    std::fs::write(folder.join("notes"), "keep me").unwrap();
    for (options, code, words) in [
        ("", 1, "one rank has nothing to tune"),
        ("-n 1", 2, "1 is not in 2..="),
        ("-n 2 -o sendrecv", 2, "is not one of allreduce"),
        ("-n 2 -b 2K -e 1K", 1, "between --begin, 2048, and --end, 1024"),
        ("-n 2 -e 999999G", 1, "lower --end"),
        ("-n 2 --out notes", 1, "notes is not JSON"),
        ("-n 2 --out .", 1, ". is not a file"),
        ("-n 2 --out missing/tuning.json", 1, "cannot write missing/tuning.json"),
    ] {
        let end = Running::start(collrs(&format!("tune {options}")).current_dir(&folder)).finish();
        assert!(end.code == Some(code) && end.stdout.is_empty(), "{options}: {end:?}");
        assert_eq!(end.stderr.matches(words).count(), 1, "{options}: {end:?}");
    }
    assert_eq!(std::fs::read(folder.join("notes")).unwrap(), b"keep me");
}
