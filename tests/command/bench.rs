//! `collrs bench`.

use crate::folder::folder;
use crate::running::{Running, collrs};
use serde_json::Value;
use std::collections::HashSet;
use std::path::PathBuf;
use std::process::Command;

fn rows(words: &str) -> Vec<Value> {
    rows_of(&mut collrs(words))
}

fn rows_of(command: &mut Command) -> Vec<Value> {
    let output = Running::start(command.args(["--json", "--time", "0"])).succeed();
    let document: Value = serde_json::from_str(&output).unwrap();
    assert!(document["format"] == "collrs-bench" && document["version"] == 1);
    document["rows"].as_array().unwrap().clone()
}

fn column(rows: &[Value], key: &str) -> String {
    Vec::from_iter(rows.iter().map(|row| row[key].to_string().replace('"', ""))).join(",")
}

/// Cargo builds the library into the folder that holds this test.
fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libcollrs.so")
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
        ("-s algorithm", 2, "possible values: sizes, algorithms"),
        // Two buffers of 256 MiB for each rank.
        ("-n 4096 -s adaptive", 1, "the buffers need 2 TiB"),
        ("--mapped --device cuda", 1, "--mapped is host memory"),
        ("-n 2 -s grid", 1, "--suite grid needs --device cuda"),
        ("-n 2 -s tuning", 1, "needs COLLRS_TUNING"),
        ("-n 2 -s roots -o allreduce", 1, "needs broadcast, reduce"),
        ("-n 2 -s roots --root 1", 1, "takes no --root"),
        ("-n 2 --values 1", 1, "--values needs one --suite"),
        ("-n 2 -s depth --values 2,99", 1, "COLLRS_PIPELINE_DEPTH is \"99\""),
        ("-n 2 --against ./missing.so", 1, "No such file"),
        ("-n 2 --against libm.so.6", 1, "it has no ncclGetVersion"),
        ("--out /missing/results.json", 1, "cannot write /missing/results.json"),
    ];
    for (options, code, words) in cases {
        let end = Running::start(&mut collrs(&format!("bench {options}"))).finish();
        assert!(end.code == Some(code) && end.stderr.contains(words), "{options}: {end:?}");
        assert_eq!(end.stderr.matches(words).count(), 1, "{options}: {end:?}");
    }
    let end = Running::start(collrs("bench").env("WORLD_SIZE", "2")).finish();
    assert!(end.code == Some(1) && end.stderr.contains("RANK is not"), "{end:?}");
}

#[test]
fn each_algorithm_runs_under_its_own_name() {
    let mut command = collrs("bench -n 3 -s algorithms -o reduce,sendrecv -b 1K -e 1K");
    let rows = rows_of(command.env("COLLRS_ALGO", "reduce:ring"));
    assert_eq!(column(&rows, "variant"), "adaptive,direct,binomial,two-shot,ring,adaptive");
    assert_eq!(column(&rows[1..], "algorithm"), "direct,binomial,two-shot,ring,null");
    assert_ne!(rows[0]["algorithm"], "ring");
    for row in &rows[..5] {
        let ratio = row["time_us"].as_f64().unwrap() / rows[0]["time_us"].as_f64().unwrap();
        assert!((row["ratio"].as_f64().unwrap() / ratio - 1.0).abs() < 1e-9, "{row}");
    }
}

#[test]
fn the_suites_have_their_variants_and_sizes() {
    let all = rows("bench -n 3 -s roots,chunk,staging,depth -o reduce -b 300K -e 300K");
    assert_eq!(
        column(&all, "variant"),
        "in turn,root 0,root 1,root 2,default,8K,32K,128K,512K,2M,default,256K,1M,4M,16M,\
         default,1,2,4,8"
    );
    let adaptive = rows("bench -n 2 -s adaptive -o broadcast -e 256");
    assert_eq!(column(&adaptive, "bytes"), "64,128,256");
    assert!(adaptive.iter().all(|row| row["algorithm"].is_string()));
}

#[test]
fn a_variant_has_its_setting_and_its_root() {
    let mut command = collrs("bench -n 2 -s chunk --values 64 -o allreduce -b 4M -e 4M");
    let rows = rows_of(command.env("COLLRS_ALGO", "two-shot"));
    assert!(rows[1]["ratio"].as_f64().unwrap() > 1.5, "segments cost nothing: {}", rows[1]);

    let stats = folder("roots");
    let mut command = collrs("bench -n 3 -s roots -o scatter -b 12 -e 12");
    let rows = rows_of(command.env("COLLRS_STATS", stats.join("%r.json")));
    let mut sent = [0; 3];
    for file in stats.read_dir().unwrap() {
        let file: Value =
            serde_json::from_slice(&std::fs::read(file.unwrap().path()).unwrap()).unwrap();
        let bytes = file["statistics"]["scatter-payload-send"]["value"].as_u64().unwrap();
        sent[file["origin"]["rank"].as_u64().unwrap() as usize] += bytes;
    }
    let calls = |row: &Value| row["calls"].as_u64().unwrap();
    for (sent, own) in sent.into_iter().zip(&rows[1..]) {
        assert!(sent >= 8 * (calls(own) + calls(&rows[0]) / 3), "{sent}: {own}");
    }
}

#[test]
fn mapped_buffers_are_shared_memory() {
    assert_eq!(rows("bench -n 3 --mapped -o all -b 256K -e 256K").len(), 10);
    for (flag, shared) in [("--mapped", true), ("", false)] {
        let mut alone = Running::start(&mut collrs(&format!("bench -e 1M --time 60 {flag}")));
        assert_eq!(alone.lines(1)[0].contains("memory: mapped"), shared);
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", alone.pid())).unwrap();
        assert_eq!(maps.contains("memfd:"), shared, "{maps}");
    }
}

#[test]
fn variants_stand_side_by_side_unless_they_are_many() {
    let table = |ranks| {
        let words = format!("bench -n {ranks} -s roots -o broadcast -b 1K -e 4K --time 0");
        Running::start(&mut collrs(&words)).succeed()
    };
    let (wide, long) = (table(2), table(12));
    let lines = Vec::from_iter(wide.lines().map(|line| Vec::from_iter(line.split_whitespace())));
    assert_eq!(lines[3].join(" "), "bytes in turn bus GB/s root 0 root 1 algorithm", "{wide}");
    assert!(lines[5][0] == "4096" && lines[5].len() == 8 && lines[6][1] == "geometric", "{wide}");
    assert!(long.lines().count() == 2 + 2 * 13 && long.ends_with("root 11\n"), "{long}");
}

#[test]
#[cfg(feature = "nccl")]
fn it_runs_every_operation_through_another_library() {
    let rows = rows_of(collrs("bench -n 3 -o all -b 60K -e 60K --against").arg(library()));
    assert_eq!(column(&rows, "variant"), ["collrs,libcollrs.so"; 10].join(","));
}

#[test]
fn an_older_library_is_timed_and_checked() {
    let folder = folder("older");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/harness/older_nccl.c");
    let mut cc = Command::new("cc");
    cc.args("-shared -fPIC -Wall -Wextra -Werror -o older.so".split(' ')).args([source, "-ldl"]);
    Running::start(cc.current_dir(&folder)).succeed();
    let bench = |options: &str| {
        let mut command = collrs(&format!("bench -n 3 -b 1K -e 1K --against older.so {options}"));
        command.env("OLDER_NCCL_INNER", library()).current_dir(&folder);
        command
    };

    let rows = rows_of(&mut bench("-o all --in-place"));
    assert_eq!(column(&rows, "wrong"), ["0"; 20].join(","));
    let time = rows[1]["time_us"].as_f64().unwrap();
    assert!(time >= 20_000.0 && rows[1]["ratio"].as_f64().unwrap() > 1.0, "{}", rows[1]);

    let mut spoiled = bench("-o broadcast --time 0 --out results.json");
    let end = Running::start(spoiled.env("OLDER_NCCL_SPOIL", "1")).finish();
    assert!(end.code == Some(1) && end.stderr.contains("1 of 2 rows had wrong"), "{end:?}");
    assert!(end.stdout.contains("older.so (21805)") && end.stdout.contains("3 wrong"), "{end:?}");
    let saved = std::fs::read(folder.join("results.json")).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&saved).unwrap()["rows"][1]["wrong"], 3);
}

/// Every `sh` block of the page, in one shell, with no time spent on timing.
#[test]
#[cfg(feature = "nccl")]
fn the_manuals_examples_run() {
    let (folder, page) = (folder("manual"), include_str!("../../docs/benchmarks.md"));
    let blocks = |fence| page.split(fence).skip(1).map(|rest| rest.split("```").next().unwrap());
    std::os::unix::fs::symlink(library(), folder.join("libcollrs.so")).unwrap();
    std::fs::write(folder.join("manual.json"), String::from_iter(blocks("```json\n"))).unwrap();
    let script = format!(
        r#"collrs() {{ case $1 in bench|tune) "$0" "$@" --time 0;; *) "$0" "$@";; esac; }}
        COLLRS_TUNING=manual.json "$0" explain --hosts 2x4 --bytes 2K
        {}"#,
        String::from_iter(blocks("```sh\n"))
    );
    let mut bash = Command::new("bash");
    bash.args(["-ec", &script, env!("CARGO_BIN_EXE_collrs")]).env_clear();
    let output = Running::start(bash.env("PATH", "/usr/bin:/bin").current_dir(&folder)).succeed();
    assert!(output.contains("algorithm: flat, because COLLRS_TUNING"), "{output}");
    assert!(output.contains("tuning:    /"), "{output}");
    let report = std::fs::read_to_string(folder.join("report.html")).unwrap();
    for part in [">Sizes: 2 ranks", ">Algorithms: 4 ranks", ">Tuning: 4 ranks", ">world: 4 ranks"] {
        assert!(report.contains(part), "no {part}");
    }
}

/// A job on the test driver, whose streams run nothing until they are waited for.
fn on_cuda(options: &str) -> Command {
    let mut command = collrs(&format!("bench --device cuda {options}"));
    // A toolkit's stub comes before the driver.
    let search = std::env::var("LD_LIBRARY_PATH").unwrap();
    let stubs = search.split(':').map(|folder| format!("{folder}/stubs:"));
    let driver = stubs.collect::<String>() + &search;
    command.env("LD_LIBRARY_PATH", driver).env("FAKE_CUDA_SCHEDULE", "late");
    command
}

#[test]
#[cfg(feature = "nccl")]
#[ignore = "make test-cuda runs it on the test driver"]
fn cuda_buffers_go_through_both_libraries() {
    for (direct, place) in [("0", ""), ("1", "--in-place")] {
        let mut command = on_cuda(&format!("-n 3 -o all -b 6K -e 6K {place} --against"));
        let rows = rows_of(command.arg(library()).env("COLLRS_CUDA_DIRECT", direct));
        assert_eq!(column(&rows, "variant"), ["collrs,libcollrs.so"; 10].join(","));
    }
}

#[test]
#[ignore = "make test-cuda runs it on the test driver"]
fn cuda_suites_shape_the_launches() {
    let launches = |suite: &str| {
        let mut command = on_cuda(&format!("-n 2 -o allreduce -b 1M -e 1M --time 0 -s {suite}"));
        let end = Running::start(command.env("FAKE_CUDA_TRACE", "1")).finish();
        assert_eq!(end.code, Some(0), "{}", end.stdout);
        let shapes = end.stderr.lines().filter_map(|line| line.split_once("collrs_fold_f32 "));
        HashSet::<String>::from_iter(shapes.map(|parts| parts.1.into()))
    };
    assert!(launches("sizes").is_empty());
    let (grid, cluster) = (launches("grid --values 3"), launches("cluster --values 4"));
    assert!(grid.len() == 2 && grid.contains("(grid 3, cluster 1)"), "{grid:?}");
    assert!(
        cluster.len() == 2 && cluster.iter().any(|it| it.ends_with("cluster 4)")),
        "{cluster:?}"
    );
}

#[test]
#[ignore = "make test-cuda runs it on the test driver"]
fn cuda_failures_name_their_cause() {
    for (options, variable, cause) in [
        ("", ("CUDA_VISIBLE_DEVICES", ""), "cannot initialise CUDA: CUDA_ERROR_NO_DEVICE"),
        (
            "",
            ("FAKE_CUDA_FAIL", "cuMemAlloc_v2:2"),
            "bytes on device 0 (see --end): CUDA_ERROR_OUT_OF",
        ),
        ("-s grid", ("FAKE_CUDA_SEED", "1"), "needs several ranks on one host, not 1 rank"),
    ] {
        let end = Running::start(on_cuda(&format!("-e 64K {options}")).envs([variable])).finish();
        assert!(end.code == Some(1) && end.stderr.contains(cause), "{end:?}");
    }
}
