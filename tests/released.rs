//! What users of the last release have: programs built against its headers, and files that it wrote.

#![cfg(all(feature = "cli", feature = "nccl"))]

#[path = "harness/folder.rs"]
mod folder;
#[allow(dead_code)]
#[path = "harness/running.rs"]
mod running;

use folder::folder;
use running::{Running, collrs};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released");
const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/files");

/// The command, among the released files.
fn command(words: &str) -> Command {
    let mut command = collrs(words);
    command.current_dir(FILES).env("HOME", env!("CARGO_TARGET_TMPDIR"));
    command.env("COLLRS_SOCKET_IFNAME", "lo");
    command
}

fn output(command: &mut Command) -> String {
    Running::start(command).succeed()
}

/// The JSON values of a file. A relative path is among the released files.
fn values(path: impl AsRef<Path>) -> Vec<Value> {
    let text = fs::read_to_string(Path::new(FILES).join(path)).unwrap();
    serde_json::Deserializer::from_str(&text).into_iter().map(Result::unwrap).collect()
}

/// Builds `source` against the headers under `root`, and links it to today's library.
fn build(source: &Path, root: &str, program: &Path) {
    let library = std::env::current_exe().unwrap().with_file_name("");
    let mut compiler = Command::new(if source.extension().unwrap() == "c" { "cc" } else { "c++" });
    compiler.args(["-Wall", "-Wextra", "-Werror", "-pthread", &format!("-I{root}/include")]);
    compiler.arg(source).arg("-o").arg(program).arg("-L").arg(&library).arg("-lcollrs");
    output(compiler.arg(format!("-Wl,-rpath,{}", library.display())));
}

#[test]
fn programs_built_against_the_released_headers_run() {
    let folder = folder("programs");
    for (source, ranks) in [("own.c", 3), ("wrapper.cpp", 3), ("nccl.c", 1)] {
        let program = folder.join(source).with_extension("");
        build(&Path::new(RELEASED).join("programs").join(source), RELEASED, &program);
        let printed = output(command(&format!("run -n {ranks} --")).arg(program));
        assert_eq!(printed, "done\n".repeat(ranks), "{source}");
    }
}

/// The identifier at the end of a declarator, such as `flags` in `bool flags[64]`.
fn last_name(text: &str) -> &str {
    let text = text.split(['[', '=']).next().unwrap().trim_end();
    text.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// A program that repeats every function's declaration in a released header, uses the function, and
/// prints every enumerator and the place of every field.
fn describer(header: &str) -> String {
    let path = format!("{RELEASED}/include/{header}");
    let text = output(Command::new("cc").args(["-E", "-P", "-x", "c", &path]));
    let is_ours = |name: &str| ["collrs", "nccl", "pnccl"].iter().any(|it| name.starts_with(it));
    let (mut declarations, mut body) = (String::new(), String::new());
    let (mut start, mut depth) = (0, 0);
    for (at, letter) in text.char_indices() {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        if letter != ';' || depth > 0 {
            continue;
        }
        let item = text[std::mem::replace(&mut start, at + 1)..at].trim();
        let function = last_name(item.split('(').next().unwrap());
        if !item.starts_with("typedef") && item.contains('(') && is_ours(function) {
            declarations +=
                &format!("{item};\nvoid (*use_{function})(void) = (void (*)(void)){function};\n");
        }
        let Some((inside, name)) = item.split_once('{').and_then(|it| it.1.rsplit_once('}')) else {
            continue;
        };
        let name = last_name(name);
        let parts = inside.split([',', ';']).map(last_name).filter(|part| !part.is_empty());
        for part in parts.filter(|_| is_ours(name) && !inside.contains('{')) {
            let numbers = match item.starts_with("typedef enum") {
                // These count the others, and may grow.
                true if part.contains("Num") => continue,
                true => format!("(long){part}, sizeof({name})"),
                false => format!("(long)offsetof({name}, {part}), sizeof((({name} *)0)->{part})"),
            };
            body += &format!("printf(\"{name} {part} %ld %zu\\n\", {numbers});\n");
        }
    }
    format!("#include <{header}>\n#include <stdio.h>\n{declarations}int main(void) {{\n{body}}}\n")
}

#[test]
fn every_released_function_constant_and_field_is_unchanged() {
    let folder = folder("declarations");
    let samples = [
        (
            "collrs.h",
            ["use_collrsCommIsExposed", "collrsBitXor -258", "collrsStatistic_t max 24 8"],
        ),
        ("nccl.h", ["use_pncclAllReduce", "ncclBfloat16 9", "ncclConfig_t blocking 16 4"]),
    ];
    for (header, samples) in samples {
        let (source, program) = (folder.join("describe.c"), folder.join("describe"));
        let text = describer(header);
        fs::write(&source, &text).unwrap();
        let [then, now] = [RELEASED, ROOT].map(|root| {
            build(&source, root, &program);
            output(&mut Command::new(&program))
        });
        assert!(samples.iter().all(|it| text.contains(it) || then.contains(it)), "{text}{then}");
        assert_eq!(now, then);
    }
}

#[test]
fn released_statistics_open_whole() {
    let merged: Value =
        output(&mut command("stats --json stats.0.json stats.1.json")).parse().unwrap();
    let ranks = ["stats.0.json", "stats.1.json"].map(|name| values(name)[0]["statistics"].clone());
    for name in ranks.iter().flat_map(|rank| rank.as_object().unwrap().keys()) {
        let both = |field| ranks.each_ref().map(|rank| rank[name][field].as_u64().unwrap_or(0));
        let [count, value] = ["count", "value"].map(|field| both(field).iter().sum::<u64>());
        let expected = json!({"count": count, "value": value, "max": both("max").iter().max()});
        assert_eq!(merged["statistics"][name], expected, "{name}");
    }
    let report = output(&mut command("stats stats.0.json stats.1.json"));
    for fact in ["2.25 KiB in 3 messages", "2 of 2 ranks", "rank 1 on node, late by 55.02 ms"] {
        assert!(report.contains(fact), "{report}");
    }
}

/// Each field's path and kind. The items of an array share a path, unless their phases differ.
fn fields(value: &Value, path: &str) -> BTreeSet<String> {
    match value {
        Value::Object(map) => {
            map.iter().flat_map(|(key, it)| fields(it, &format!("{path}.{key}"))).collect()
        }
        Value::Array(items) => {
            let path = |item: &Value| format!("{path}[{} {}]", item["ph"], item["cat"]);
            items.iter().flat_map(|item| fields(item, &path(item))).collect()
        }
        _ => [format!("{path}: {}", if value.is_string() { "text" } else { "value" })].into(),
    }
}

/// Only viewers read timelines. Old and new ones can be joined while they have the same fields.
#[test]
fn a_timeline_has_the_fields_of_a_released_one() {
    let folder = folder("timeline");
    let mut bench = command("bench -n 2 -o allreduce,sendrecv -b 1K -e 1K --time 0");
    output(bench.env("COLLRS_TRACE", folder.join("%r.json")));
    let traces = fs::read_dir(&folder).unwrap().flat_map(|entry| values(entry.unwrap().path()));
    let (traces, released) = (Vec::from_iter(traces), &values("trace.0.json")[0]);
    assert_eq!(traces[0]["otherData"]["version"], released["otherData"]["version"]);
    let today: BTreeSet<_> = traces.iter().flat_map(|trace| fields(trace, "")).collect();
    // A short job need not wait.
    let lost = fields(released, "").into_iter().filter(|it| !today.contains(it));
    assert_eq!(Vec::from_iter(lost.filter(|it| !it.contains("\"wait\""))), [""; 0]);
}

#[test]
fn a_released_tuning_keeps_every_rule() {
    let calls = [
        ("-o allreduce -b 4K -t f32", "flat"),
        ("-o allreduce -b 4K -t bf16", "binomial"),
        ("-o allreduce -b 4K -t i32", "ring"),
        ("-o broadcast -b 2M", "flat"),
    ];
    for (call, algorithm) in calls {
        let mut explain = command(&format!("explain --hosts 2x4 {call}"));
        let text = output(explain.env("COLLRS_TUNING", "tuning.json"));
        assert!(text.contains("chunk size 32K, staging size 1M, pipeline depth 4"), "{text}");
        assert!(text.contains(&format!("algorithm: {algorithm}, because COLLRS_TUNING")), "{text}");
    }
}

#[test]
fn released_results_are_drawn_whole() {
    let page = folder("report").join("page.html");
    let files = "bench.json sweep.jsonl sweep.simulated.jsonl stats.0.json stats.1.json";
    output(command(&format!("report {files} --out")).arg(&page));
    let page = fs::read_to_string(page).unwrap();
    let cells = page.split("</td>").filter_map(|cell| cell.rsplit('>').next()?.parse::<f64>().ok());
    let cells = Vec::from_iter(cells);
    let bench = values("bench.json")[0]["rows"].as_array().unwrap().clone();
    let sweeps = [values("sweep.jsonl"), values("sweep.simulated.jsonl")].concat();
    let numbers = |row: &Value, suffix| {
        ["time_us", "bus_gb_per_s"].map(|name| row[format!("{name}{suffix}")].as_f64().unwrap())
    };
    let timed = sweeps.iter().filter(|row| row["status"] == "ok").map(|row| numbers(row, "_p50"));
    let rows = Vec::from_iter(bench.iter().map(|row| numbers(row, "")).chain(timed));
    assert_eq!(cells.len(), 2 * rows.len());
    for row in rows {
        let is_near = |shown: &[f64]| (0..2).all(|at| (shown[at] / row[at] - 1.0).abs() < 0.006);
        assert!(cells.chunks(2).any(is_near), "{row:?} is not in {cells:?}");
    }
    let skipped = sweeps.iter().find_map(|row| row["reason"].as_str()).unwrap();
    assert!(page.contains(skipped) && page.contains("0 to 1: 1.25 KiB"), "{page}");
}

#[test]
fn a_released_sweep_file_gives_the_same_points_and_columns() {
    let folder = folder("sweep");
    output(command("sweep sweep.yaml --out").arg(&folder));
    let (then, now) = (values("sweep.jsonl"), values(folder.join("sweep.jsonl")));
    assert_eq!(now.len(), then.len());
    let is_measured = |key: &str| {
        ["time", "algorithm", "_per_s", "sent", "received"].iter().any(|it| key.contains(it))
    };
    for (then, now) in then.iter().zip(&now) {
        for (key, value) in then.as_object().unwrap() {
            assert_eq!(now[key].is_null(), value.is_null(), "{key}");
            assert!(is_measured(key) || now[key] == *value, "{key} is {}, not {value}", now[key]);
        }
    }
    let [then, now] = [Path::new(FILES), &folder].map(|folder| {
        fs::read_to_string(folder.join("sweep.tsv")).unwrap().lines().next().unwrap().to_owned()
    });
    assert!(then.split('\t').all(|column| now.split('\t').any(|it| it == column)), "{now}");
}

#[test]
fn a_newer_version_of_each_format_is_refused_by_its_number() {
    let folder = folder("newer");
    let readers = [
        ("stats.0.json", "stats stats.0.json"),
        ("bench.json", "report bench.json --out page.html"),
        ("sweep.jsonl", "report sweep.jsonl --out page.html"),
        ("sweep.yaml", "sweep --dry-run sweep.yaml"),
        ("tuning.json", "explain -n 2"),
    ];
    for (name, words) in readers {
        let text = fs::read_to_string(Path::new(FILES).join(name)).unwrap();
        // A new version may have keys that this one lacks, ahead of its number.
        let newer = text
            .replace("version: 1", "novelty: 1\nversion: 99")
            .replace("\"version\": 1", "\"novelty\": 1, \"version\": 99")
            .replace("\"version\":1", "\"novelty\":1,\"version\":99");
        fs::write(folder.join(name), newer).unwrap();
        let mut reader = command(words);
        reader
            .current_dir(&folder)
            .envs((name == "tuning.json").then_some(("COLLRS_TUNING", name)));
        let end = Running::start(&mut reader).finish();
        let says = |text| end.stderr.contains(text);
        assert!(end.code == Some(1) && says(name) && says("reads version 1"), "{end:?}");
    }
}
