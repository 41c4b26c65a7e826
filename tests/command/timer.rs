//! `collrs timer`, which the comparisons with other libraries run.

use crate::folder::folder;
use crate::running::{End, Running, collrs};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;

fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libcollrs.so")
}

fn timer(ranks: usize, library: &Path, words: &str) -> End {
    let mut job = collrs(&format!("run -n {ranks} --"));
    job.args([env!("CARGO_BIN_EXE_collrs"), "timer", "--time=0", "--library"]).arg(library);
    Running::start(job.args(words.split_whitespace())).finish()
}

fn records(end: End) -> Vec<Value> {
    assert_eq!(end.code, Some(0), "{}", end.stderr);
    let mut all =
        Vec::from_iter(end.stdout.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()));
    assert!(all.pop().unwrap()["version"].as_str().unwrap().starts_with("collrs "));
    all
}

const SOURCE: &str = include_str!("../../src/bin/collrs/timer/patterns.rs");

/// Those of the table that describes them.
fn patterns() -> Vec<&'static str> {
    let table = SOURCE.split_once("| Pattern |").unwrap().1;
    let rows = table.lines().skip(2).take_while(|line| line.starts_with("//! |"));
    rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2)).collect()
}

#[test]
fn every_pattern_is_described_and_runs_right() {
    assert_eq!(
        patterns().len(),
        SOURCE.matches("steady(\"").count() + SOURCE.matches("first(\"").count()
    );
    for (ranks, size) in [(2, 1), (3, 5000)] {
        let cells = String::from_iter(patterns().iter().map(|name| format!(" {name}:{size}")));
        let all = records(timer(ranks, &library(), &format!("stream {cells}")));
        assert_eq!(
            Vec::from_iter(all.iter().map(|it| it["operation"].as_str().unwrap())),
            patterns()
        );
    }
}

#[test]
fn every_method_gives_its_figures() {
    let cells = "allreduce-inplace:32 allreduce-bf16:4096 broadcast:100000 allpairs:64";
    for (method, count, key) in [
        ("stream --mapped --rewrite false,true", 8, "microseconds"),
        ("single", 4, "microseconds"),
        ("startup", 1, "from_last_ms"),
        ("memory", 1, "peak_resident_mib"),
    ] {
        let all = records(timer(3, &library(), &format!("{method} {cells}")));
        assert_eq!(all.len(), count, "{method}");
        assert!(all.iter().all(|it| it[key].as_f64().unwrap() > 0.0), "{all:?}");
    }
}

#[test]
fn one_wrong_element_in_the_middle_fails_the_job() {
    let folder = folder("wrong");
    let source = r#"
        #define _GNU_SOURCE
        #include <dlfcn.h>
        int collrsAllReduce(void *in, float *out, long count, int type, int op, void *comm, void *stream) {
            int (*right)(void *, float *, long, int, int, void *, void *) = dlsym(RTLD_NEXT, __func__);
            int result = right(in, out, count, type, op, comm, stream);
            if (count > 100) out[count / 2] += 1;
            return result;
        }"#;
    std::fs::write(folder.join("wrong.c"), source).unwrap();
    let mut compile = Command::new("cc");
    compile
        .args(["-shared", "-fPIC", "wrong.c", "-o", "wrong.so", "-Wl,--no-as-needed"])
        .arg(library());
    Running::start(compile.current_dir(&folder)).succeed();
    for words in [
        "stream allreduce:4096",
        "single allreduce:4096",
        "stream moving:4096",
        "stream first-allreduces:4096",
    ] {
        let end = timer(2, &folder.join("wrong.so"), words);
        assert!(end.code == Some(1) && end.stderr.contains(" wrong "), "{words}: {end:?}");
    }
}

#[test]
fn a_bad_cell_is_named() {
    for (words, cause) in [
        ("stream scan:8", "\"scan\" is not one of allreduce"),
        ("stream allreduce", "no colon"),
        ("stream allreduce:0", "from 1 byte"),
        ("single cg:8", "only `stream`"),
        ("stream cg:8", "needs 2 to 128 ranks"),
    ] {
        let end = timer(1, &library(), words);
        assert!(end.code == Some(1) && end.stderr.contains(cause), "{words}: {end:?}");
    }
}
