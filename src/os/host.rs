//! Facts about this machine.

use std::fs;
use std::path::{Path, PathBuf};

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Equal for processes under one kernel, whatever their namespaces. They compete for its cores.
pub fn kernel_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| name())
}

/// The cores that the calling thread may run on, one bit each.
pub fn core_mask() -> Vec<u64> {
    let Ok(set) = rustix::thread::sched_getaffinity(None) else { return vec![1] };
    let mut mask = Vec::new();
    for core in (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| set.is_set(core)) {
        mask.resize(core / 64 + 1, 0);
        mask[core / 64] |= 1 << (core % 64);
    }
    mask
}

/// The tightest CPU quota of this process's control groups, in cores.
pub fn core_quota() -> Option<f64> {
    let number = |path: &Path| fs::read_to_string(path).ok()?.trim().parse::<f64>().ok();
    let quota = |folder: &Path| match fs::read_to_string(folder.join("cpu.max")) {
        Ok(text) => {
            let (quota, period) = text.trim().split_once(' ')?;
            Some(quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?)
        }
        Err(_) => Some(
            number(&folder.join("cpu.cfs_quota_us"))? / number(&folder.join("cpu.cfs_period_us"))?,
        ),
    };
    let groups = control_groups("cpu");
    groups.iter().filter_map(|folder| quota(folder)).filter(|cores| *cores > 0.0).reduce(f64::min)
}

/// The tightest limit of this process's control groups, which each version keeps in one of `files`.
pub fn group_limit(controller: &str, files: &[&str]) -> Option<u64> {
    let groups = control_groups(controller);
    let paths = groups.iter().flat_map(|folder| files.iter().map(|file| folder.join(file)));
    let limits = paths.filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok());
    // Version 1 shows the lack of a limit as a number near 2^63.
    limits.filter(|limit| *limit < 1 << 62).min()
}

/// The folders of this process's groups under `controller`, and those above them.
fn control_groups(controller: &str) -> Vec<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let folders = groups.lines().filter_map(|line| {
        let (names, path) = line.split_once(':')?.1.split_once(':')?;
        let wanted = names.is_empty() || names.split(',').any(|name| name == controller);
        wanted.then(|| Path::new("/sys/fs/cgroup").join(names).join(path.trim_start_matches('/')))
    });
    folders.flat_map(|folder| Vec::from_iter(folder.ancestors().map(Path::to_owned))).collect()
}
