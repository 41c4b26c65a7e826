//! Sweeps on real processes.

use super::*;
use crate::running::eventually;
use rustix::process::{Signal, kill_process};

#[track_caller]
fn assert_all_ok(rows: &[Value], count: usize) {
    assert_eq!(rows.len(), count);
    for row in rows {
        assert!(row["status"] == "ok" && row["wrong"] == 0 && row["simulated"] == false, "{row}");
    }
}

#[test]
fn every_operation_runs_in_all_groups_with_both_bandwidths() {
    let row = "mesh_shape: 2x2x2, sharding_strategy: [2x2x1, 1x2x2], num_elements: 4096";
    let pair = format!("{row}, source_id: 3, target_id: 1");
    let paths = "  num_runs: 1\n  csv_path: elsewhere\n  trace_dir: ../elsewhere\n";
    let text = file(&COLLECTIVES, &format!("{row}, num_runs: 1")) + &benchmark("send_recv", &pair);
    let folder = Folder::with(text + paths);
    let end =
        Running::start(folder.sweep("s.yaml").env("COLLRS_ALGO", "ring,alltoall:direct")).finish();
    assert!(end.code == Some(0) && end.stderr.is_empty(), "{end:?}");
    assert!(
        end.stdout.ends_with("# 10 points: 10 measured, 0 skipped; rows are in sweep-results\n")
    );
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 2);

    // In inputs: NCCL's bytes; upstream's for even ranks, then mixed; and what a group sends.
    let expected = [
        ("ring".into(), 3.0, [6.0, 2.0], 12.0),
        ("ring".into(), 1.5, [3.0, 1.0], 6.0),
        ("ring".into(), 0.75, [1.5, 0.5], 3.0),
        ("direct".into(), 0.75, [1.5, 0.5], 3.0),
        (Value::Null, 1.0, [1.0, 1.0], 1.0),
    ];
    let rows = folder.rows("s");
    assert_all_ok(&rows, 10);
    for (index, row) in rows.iter().enumerate() {
        let (algorithm, bus, upstream, sent) = &expected[index / 2];
        let number = |name: &str| row[name].as_f64().unwrap();
        let inputs = |name: &str| number(name) * number("time_us_p50") * 1e3 / 16384.0;
        assert!((inputs("bus_gb_per_s_p50") - bus).abs() < 1e-4, "{row}");
        assert!((inputs("upstream_gb_per_s_p50") - upstream[index % 2]).abs() < 1e-4, "{row}");
        for name in ["sent_bytes", "received_bytes", "shm_sent_bytes"] {
            assert_eq!(number(name), 2.0 * sent * 16384.0, "{row}");
        }
        assert!(row["algorithm"] == *algorithm && row["version"] == 1 && row["runs"] == 1, "{row}");
    }
    let tsv = folder.result("s.tsv");
    let headings = tsv.lines().next().unwrap().split('\t');
    assert_eq!(tsv.lines().count(), 11);
    for (heading, cell) in headings.zip(tsv.lines().nth(1).unwrap().split('\t')) {
        let value = &rows[0][heading];
        match value.as_f64() {
            Some(number) => assert_eq!(cell.parse(), Ok(number)),
            None => assert_eq!(cell, value.to_string().replace("null", "").trim_matches('"')),
        }
    }
}

#[test]
fn every_type_gives_right_results() {
    let types = "float32, bfloat16, float16, float64, float8, float8_e5m2, int8, int32, int64, \
        uint8, uint32, uint64";
    let row = format!("mesh_shape: 3, num_elements: 3003, num_runs: 1, dtype: [{types}]");
    let folder = Folder::with(file(&["psum", "all_gather"], &row));
    folder.succeed("s.yaml");
    assert_all_ok(&folder.rows("s"), 24);
}

#[test]
fn a_point_that_cannot_run_is_a_row_with_its_reason() {
    let cases = [
        ("all_to_all", "mesh_shape: 3, matrix_dim: 1", "1024 elements do not divide among 3 ranks"),
        ("psum", "mesh_shape: 2, matrix_dim: 1e10", "and --max-bytes is 1 TiB"),
        ("all_gather", "mesh_shape: 4, matrix_dim: 2e8", "TiB of memory from a"),
        (
            "psum",
            "mesh_shape: 2, ici_size: 5, matrix_dim: 1",
            "it needs 5 ranks, and the job has 4",
        ),
        ("psum", "mesh_shape: 2, sharding_strategy: 1, matrix_dim: 1", "only one rank"),
        ("send_recv", "source_id: 1, target_id: 1, matrix_dim: 1", "rank 1 would send to itself"),
        ("psum", "mesh_shape: 2, matrix_dim: 131072", "cannot allocate 1 GiB"),
    ];
    let text = String::from_iter(cases.map(|(name, row, _)| benchmark(name, row)));
    let last = benchmark("psum", "mesh_shape: [2, 4, 3], matrix_dim: 1");
    let folder = Folder::with(format!("benchmarks:\n{text}{last}"));
    for start in ["collrs sweep -n 4", "collrs run -n 4 collrs sweep"] {
        let script = format!("ulimit -v 500000; {start} s.yaml --max-bytes 1024G");
        let output = Running::start(&mut folder.shell(&script)).succeed();
        let rows = folder.rows("s");
        for (row, (.., reason)) in rows.iter().zip(cases) {
            assert!(row["status"] == "skipped" && row["time_us_p50"].is_null(), "{row}");
            assert!(row["reason"].as_str().unwrap().contains(reason), "{row}");
            assert_eq!(output.matches(reason).count(), 1, "{output}");
        }
        assert_all_ok(&rows[cases.len()..], 3);
    }
}

#[test]
fn in_a_job_only_rank_0_touches_files() {
    let folder = Folder::with(file(&["psum"], "mesh_shape: 2, matrix_dim: 1"));
    fs::create_dir(folder.0.join("bare")).unwrap();
    let launch = |files: &str| {
        let rank = format!("[ $COLLRS_RANK = 0 ] || cd bare; exec collrs sweep {files}");
        Running::start(&mut folder.shell(&format!("collrs run -n 3 -- sh -c '{rank}'"))).finish()
    };
    assert_eq!(launch("s.yaml ./s.yaml").code, Some(0));
    assert_all_ok(&[folder.rows("s"), folder.rows("s-2")].concat(), 2);
    assert_eq!(fs::read_dir(folder.0.join("bare")).unwrap().count(), 0);
    for option in ["--dry-run", "--simulate --hosts 2"] {
        let end = launch(&format!("s.yaml {option}"));
        assert!(end.code == Some(0) && end.stdout.matches("allreduce").count() == 1, "{end:?}");
    }
    for (files, message) in [("t.yaml", "cannot read t.yaml"), ("s.yaml -o s.yaml", "cannot make")]
    {
        let end = launch(files);
        assert!(end.code == Some(1) && end.stderr.matches(message).count() == 1, "{end:?}");
    }
}

#[test]
fn rows_are_written_as_they_finish() {
    let slow = benchmark("psum", "mesh_shape: 2, matrix_dim: 4096, num_runs: 100000");
    let folder = Folder::with(file(&["psum"], "mesh_shape: 2, matrix_dim: 1") + &slow);
    let mut job = Running::start(&mut folder.sweep("s.yaml"));
    assert!(job.lines(3)[2].starts_with("allreduce"));
    eventually("the first row", || folder.result("s.tsv").lines().count() == 2);
    kill_process(job.pid(), Signal::TERM).unwrap();
    assert_ne!(job.finish().code, Some(0));
    assert_all_ok(&folder.rows("s"), 1);
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let folder = Folder::with(file(&["psum"], "mesh_shape: 2, matrix_dim: [1, 2]"));
    let script = "TERM=xterm script -qec 'stty cols 100 rows 24; collrs sweep s.yaml' /dev/null";
    let output = Running::start(&mut folder.shell(script)).succeed();
    assert!(output.contains("] 1/2 ") && output.contains("over 1 axis, 2 ranks"), "{output:?}");
}

#[test]
fn a_mesh_of_256_ranks_runs_with_few_descriptors() {
    let row = "mesh_shape: 4x4x16, num_elements: 256, num_runs: 1, warmup_tries: 0";
    let planes = benchmark("all_to_all", &format!("{row}, sharding_strategy: 4x4x1"));
    let folder = Folder::with(file(&["psum"], row) + &planes);
    Running::start(&mut folder.shell("ulimit -n 1024; collrs sweep s.yaml")).succeed();
    let rows = folder.rows("s");
    assert_all_ok(&rows, 2);
    assert!(rows[0]["group"] == "3 axes, 256 ranks" && rows[1]["groups"] == 16);
}
