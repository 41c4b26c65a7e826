//! `collrs sweep`, as a user runs it.

mod files;
mod jobs;
mod manual;
mod simulated;

use crate::running::{End, Running, collrs};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const COLLECTIVES: [&str; 4] = ["all_gather", "psum", "psum_scatter", "all_to_all"];

/// An item of `benchmarks`, with one row. It takes three lines.
fn benchmark(name: &str, row: &str) -> String {
    format!("- benchmark_name: {name}\n  benchmark_sweep_params:\n  - {{{row}}}\n")
}

/// A file in which each of `names` has the same row. The first is on line 4.
fn file(names: &[&str], row: &str) -> String {
    names.iter().fold("benchmarks:\n".into(), |text, name| text + &benchmark(name, row))
}

/// The running test's own folder, which commands run in.
struct Folder(PathBuf);

impl Folder {
    /// It holds `text` as `s.yaml`.
    fn with(text: impl AsRef<[u8]>) -> Self {
        let test = std::thread::current().name().unwrap().replace("::", "-");
        let path = crate::folder::folder(&test);
        fs::write(path.join("s.yaml"), text).unwrap();
        Self(path)
    }

    fn sweep(&self, options: &str) -> Command {
        let mut command = collrs(&format!("sweep {options}"));
        command.current_dir(&self.0);
        command
    }

    /// A script that has the command on its path.
    fn shell(&self, script: &str) -> Command {
        let bin = Path::new(env!("CARGO_BIN_EXE_collrs")).parent().unwrap().display();
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(&self.0).env_clear();
        command.env("PATH", format!("{bin}:{}", std::env::var("PATH").unwrap()));
        command
    }

    fn end(&self, options: &str) -> End {
        Running::start(&mut self.sweep(options)).finish()
    }

    fn succeed(&self, options: &str) -> String {
        Running::start(&mut self.sweep(options)).succeed()
    }

    fn result(&self, name: &str) -> String {
        fs::read_to_string(self.0.join("sweep-results").join(name)).unwrap()
    }

    fn rows(&self, stem: &str) -> Vec<Value> {
        let text = self.result(&format!("{stem}.jsonl"));
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
