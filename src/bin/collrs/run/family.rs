//! This process's descendants, as /proc shows them.

use collrs::internal::process::{has_own_numbers, stat};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use std::fs;
use std::time::{Duration, Instant};

/// How long to wait for a process that even SIGKILL does not end.
const KILL_LIMIT: Duration = Duration::from_secs(10);

/// Every process with its parent; nothing if this process has no child.
fn parentage() -> Vec<(Pid, Pid)> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    if process::waitid(WaitId::All, peek).is_err() || !has_own_numbers() {
        return Vec::new();
    }
    let parse = |text: &str| Pid::from_raw(text.parse().ok()?);
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pairs = entries.filter_map(|entry| {
        let pid = parse(entry.file_name().to_str()?)?;
        Some((pid, parse(stat(pid.as_raw_pid() as u32)?.get(1)?)?))
    });
    pairs.collect()
}

fn children_of(parent: Pid, parentage: &[(Pid, Pid)]) -> impl Iterator<Item = Pid> {
    parentage.iter().filter(move |pair| pair.1 == parent).map(|pair| pair.0)
}

pub fn children() -> Vec<Pid> {
    children_of(process::getpid(), &parentage()).collect()
}

pub fn descendants() -> Vec<Pid> {
    let parentage = parentage();
    let mut found = Vec::new();
    let mut parents = vec![process::getpid()];
    while let Some(parent) = parents.pop() {
        let known = found.len();
        found.extend(children_of(parent, &parentage));
        parents.extend(&found[known..]);
    }
    found
}

/// Kills and reaps all descendants but the `spared` children's. The caller is a subreaper, so
/// each generation becomes its children in turn; and a child's number cannot be reused unseen.
pub fn kill_all(spared: &[Pid]) {
    let deadline = Instant::now() + KILL_LIMIT;
    loop {
        let mut living = children();
        living.retain(|pid| !spared.contains(pid));
        if living.is_empty() {
            return;
        }
        if Instant::now() > deadline {
            let pids: Vec<_> = living.iter().map(Pid::to_string).collect();
            return crate::text::say(format_args!("cannot kill process {}", pids.join(", ")));
        }
        for &pid in &living {
            let _ = process::kill_process(pid, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(2));
        for &pid in &living {
            let _ = process::waitpid(Some(pid), WaitOptions::NOHANG);
        }
    }
}
