//! This process and its ancestors, as `/proc` shows them.

use crate::os::file;

/// A guard against a loop of parents, which reused process ids could make.
const MOST_ANCESTORS: usize = 256;

pub struct Process {
    /// The first 15 bytes of its program's name.
    pub name: String,
    /// The environment that it started with. `None` if that is hidden, as another user's is, or has
    /// been overwritten, as by a program that changes its title.
    pub environment: Option<String>,
}

impl Process {
    pub fn variable(&self, name: &str) -> Option<String> {
        let mut entries = self.environment.as_ref()?.split('\0');
        entries.find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.into()))
    }
}

/// This process, then its parent, and so on to the edge of the PID namespace.
pub fn lineage() -> impl Iterator<Item = Process> {
    let mut pid = String::from("self");
    let next = move || {
        let status = file::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let is_whole = |text: &String| text.split_terminator('\0').all(|entry| entry.contains('='));
        let environment =
            file::read_to_string(format!("/proc/{pid}/environ")).ok().filter(is_whole);
        pid = file::field(&status, "PPid")?.into();
        Some(Process { name: file::field(&status, "Name")?.into(), environment })
    };
    std::iter::from_fn(next).take(MOST_ANCESTORS)
}
