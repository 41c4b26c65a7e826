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

/// The folders in `/proc` of this process, its parent, and so on to the edge of the PID namespace,
/// each with the name of its program.
fn folders() -> impl Iterator<Item = (String, String)> {
    let mut pid = String::from("self");
    let next = move || {
        let folder = format!("/proc/{pid}");
        let status = file::read_to_string(format!("{folder}/status")).ok()?;
        pid = file::field(&status, "PPid")?.into();
        Some((folder, file::field(&status, "Name")?.into()))
    };
    std::iter::from_fn(next).take(MOST_ANCESTORS)
}

/// This process, and then its ancestors.
pub fn ancestry() -> impl Iterator<Item = Process> {
    let is_whole = |text: &String| text.split_terminator('\0').all(|entry| entry.contains('='));
    folders().map(move |(folder, name)| Process {
        name,
        environment: file::read_to_string(format!("{folder}/environ")).ok().filter(is_whole),
    })
}

/// The path of the nearest ancestor's copy of a library.
pub fn library(name: &str) -> Option<String> {
    folders().find_map(|(folder, _)| {
        let maps = file::read_to_string(format!("{folder}/maps")).ok()?;
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        paths
            .find(|path| path.rsplit('/').next().is_some_and(|it| it.starts_with(name)))
            .map(String::from)
    })
}
