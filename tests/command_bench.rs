//! `collrs bench`.

#![cfg(feature = "cli")]

#[path = "harness/running.rs"]
mod running;

use running::{Running, collrs};
use serde_json::Value;
use std::collections::HashSet;

fn rows(words: &str) -> Vec<Value> {
    let output = Running::start(&mut collrs(&format!("{words} --json --time 0"))).succeed();
    let document: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(document["version"], 1);
    document["rows"].as_array().unwrap().clone()
}

#[test]
fn every_operation_type_and_reduction_is_right() {
    for options in ["-n 1", "-n 3", "-n 4 --in-place --root 1"] {
        let rows = rows(&format!("bench {options} -o all -t all -r all -b 100 -e 20K -f 200"));
        // Three operations reduce, six do not, and the barrier has one row.
        assert_eq!(rows.len(), (3 * 5 + 6) * 12 * 2 + 1, "{options}");
        assert!(rows.iter().all(|row| row["wrong"] == 0), "{options}");
        let places: HashSet<_> =
            rows.iter().map(|row| row["in_place"].as_bool().unwrap()).collect();
        assert_eq!(places.contains(&true), options.contains("--in-place"));
    }
}

#[test]
fn sizes_and_bandwidths_follow_nccl() {
    let rows = rows("bench -n 4 -o allreduce,all-gather,broadcast -b 4 -e 1K -f 3");
    let cases = [
        ("allreduce", 1.5, &[4, 12, 36, 108, 324, 972][..]),
        ("allgather", 0.75, &[16, 32, 96, 320, 960]),
        ("broadcast", 1.0, &[4, 12, 36, 108, 324, 972]),
    ];
    for (operation, factor, sizes) in cases {
        let own: Vec<_> = rows.iter().filter(|row| row["operation"] == operation).collect();
        assert_eq!(own.iter().map(|row| row["bytes"].as_u64().unwrap()).collect::<Vec<_>>(), sizes);
        for row in own {
            let number = |key: &str| row[key].as_f64().unwrap();
            let algorithm = number("bytes") / number("time_us") / 1e3;
            assert!((number("algorithm_gb_per_s") / algorithm - 1.0).abs() < 1e-9, "{row}");
            assert!((number("bus_gb_per_s") / algorithm - factor).abs() < 1e-9, "{row}");
        }
    }
}

#[test]
fn it_joins_a_launchers_job_and_prints_one_table() {
    let mut command = collrs("run -n 3 --");
    command.arg(env!("CARGO_BIN_EXE_collrs")).args("bench -b 1M -e 2M --time 0.01".split(' '));
    let output = Running::start(&mut command).succeed();
    let lines: Vec<Vec<_>> = output.lines().map(|line| line.split_whitespace().collect()).collect();
    assert!(output.contains("ranks: 3;") && lines.len() == 4, "{output}");
    assert_eq!(lines[3][..6], ["allreduce", "f32", "sum", "out", "2097152", "524288"]);
}

#[test]
fn bad_options_name_their_cause() {
    let cases = [
        ("-o allreduc", 2, "is not one of allreduce, broadcast"),
        ("-t f32,", 2, "is not one of i8"),
        ("-b 0", 2, "one byte or more"),
        ("-e 12Q", 2, "such as 8, 64K"),
        ("-f 1", 2, "--factor"),
        ("--bind", 2, "not provided:\n  --ranks"),
        ("-n 2 -b 2K -e 1K", 1, "past --end"),
        ("-n 2 --root 2", 1, "--root is 2, but the last rank is 1"),
        ("-n 2 -e 999999G", 1, "lower --end"),
    ];
    for (options, code, words) in cases {
        let end = Running::start(&mut collrs(&format!("bench {options}"))).finish();
        assert!(end.code == Some(code) && end.stderr.contains(words), "{options}: {end:?}");
        assert_eq!(end.stderr.matches(words).count(), 1, "{options}: {end:?}");
    }
    let end = Running::start(collrs("bench").env("WORLD_SIZE", "2")).finish();
    assert!(end.code == Some(1) && end.stderr.contains("RANK is not"), "{end:?}");
}
