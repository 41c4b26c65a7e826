//! An empty folder for one test, under Cargo's own. It stays, for a look after a failure.

use std::path::{Path, PathBuf};

/// `name` need only be unique within the calling file.
#[track_caller]
pub fn folder(name: &str) -> PathBuf {
    let file = Path::new(std::panic::Location::caller().file()).with_extension("");
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(file).join(name);
    let _ = std::fs::remove_dir_all(&path);
    std::fs::create_dir_all(&path).unwrap();
    path
}
