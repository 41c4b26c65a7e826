//! The shared library exports the names in `exports.txt`, and nothing else.

use std::collections::BTreeSet;
use std::process::Command;

/// Each NCCL name in the list stands for its `pnccl` twin too.
fn listed() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for name in include_str!("exports.txt").split_whitespace() {
        let is_nccl = name.starts_with("nccl");
        if is_nccl && !cfg!(feature = "nccl") {
            continue;
        }
        if is_nccl && name != "ncclResetDebugInitInternal" {
            names.insert(format!("p{name}"));
        }
        names.insert(name.to_owned());
    }
    names
}

/// A call is described under its `collrs` name, or has a row. There, a `*` stands for any text.
#[test]
fn the_manual_covers_every_nccl_call() {
    let (_, calls) = include_str!("../docs/nccl.md").split_once("## The calls").unwrap();
    let cells = calls.lines().filter_map(|line| line.split('|').nth(1));
    let patterns = Vec::from_iter(cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
    let exports = BTreeSet::from_iter(include_str!("exports.txt").lines());
    for name in exports.iter().filter_map(|name| name.strip_prefix("nccl")) {
        let matches = |pattern: &&str| match pattern.split_once('*') {
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => name == *pattern,
        };
        let has_twin = exports.contains(format!("collrs{name}").as_str());
        assert!(has_twin || patterns.iter().any(matches), "docs/nccl.md lacks nccl{name}");
    }
}

#[test]
fn the_exports_are_the_listed_names() {
    // Cargo builds the library into the folder that holds this test.
    let library = std::env::current_exe().unwrap().with_file_name("libcollrs.so");
    let nm = Command::new("nm").args(["-D", "--defined-only"]).arg(library).output().unwrap();
    assert!(nm.status.success(), "{}", String::from_utf8_lossy(&nm.stderr));
    let symbols = String::from_utf8(nm.stdout).unwrap();
    let exported: BTreeSet<String> =
        symbols.lines().filter_map(|line| line.split(' ').next_back()).map(Into::into).collect();
    let listed = listed();
    let missing: Vec<_> = listed.difference(&exported).collect();
    let extra: Vec<_> = exported.difference(&listed).collect();
    assert!(missing.is_empty() && extra.is_empty(), "missing {missing:?}, not listed {extra:?}");
}
