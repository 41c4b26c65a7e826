//! Facts about this machine.

use super::{file, sandbox};
use std::path::{Path, PathBuf};

pub fn name() -> String {
    let listed = || file::read_to_string("/proc/sys/kernel/hostname").ok();
    match sandbox::is_filtered().then(listed).flatten() {
        Some(name) => name.trim_end_matches('\n').into(),
        None => rustix::system::uname().nodename().to_string_lossy().into_owned(),
    }
}

/// The bytes of memory and swap.
pub fn memory() -> u128 {
    let listed = || {
        let text = file::read_to_string("/proc/meminfo").ok()?;
        let kib = |name| file::field(&text, name)?.strip_suffix(" kB")?.parse::<u128>().ok();
        Some((kib("MemTotal")? + kib("SwapTotal")?) << 10)
    };
    sandbox::is_filtered().then(listed).flatten().unwrap_or_else(|| {
        let system = rustix::system::sysinfo();
        (system.totalram as u128 + system.totalswap as u128) * system.mem_unit as u128
    })
}

/// Equal for processes under one kernel, whatever their namespaces. They compete for its cores.
pub fn kernel_id() -> String {
    file::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| name())
}

/// The cores that the calling thread may run on, one bit each.
pub fn core_mask() -> Vec<u64> {
    let cores = if sandbox::is_filtered() { listed_cores() } else { asked_cores() };
    let mut mask = Vec::new();
    for core in cores.unwrap_or(vec![0]) {
        mask.resize(core / 64 + 1, 0);
        mask[core / 64] |= 1 << (core % 64);
    }
    mask
}

fn asked_cores() -> Option<Vec<usize>> {
    let set = rustix::thread::sched_getaffinity(None).ok()?;
    Some((0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect())
}

/// The same as [`asked_cores`], from files. The thread's own list may name cores that are offline.
fn listed_cores() -> Option<Vec<usize>> {
    let parse = |list: &str| {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
        };
        list.trim().split(',').map(range).collect::<Option<Vec<_>>>()
    };
    let status = file::read_to_string(sandbox::THREAD_STATUS).ok()?;
    let allowed = parse(file::field(&status, "Cpus_allowed_list")?)?;
    let online = file::read_to_string("/sys/devices/system/cpu/online").ok();
    let online = online.as_deref().and_then(parse).unwrap_or_else(|| allowed.clone());
    let is_online = |core: &usize| online.iter().any(|range| range.contains(core));
    Some(allowed.into_iter().flatten().filter(is_online).collect())
}

/// The tightest CPU quota of this process's control groups, in cores.
pub fn core_quota() -> Option<f64> {
    let number = |path: &Path| file::read_to_string(path).ok()?.trim().parse::<f64>().ok();
    let quota = |folder: &Path| match file::read_to_string(folder.join("cpu.max")) {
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
    let limits = paths.filter_map(|path| file::read_to_string(path).ok()?.trim().parse().ok());
    // Version 1 shows the lack of a limit as a number near 2^63.
    limits.filter(|limit| *limit < 1 << 62).min()
}

/// The folders of this process's groups under `controller`, and those above them.
fn control_groups(controller: &str) -> Vec<PathBuf> {
    let groups = file::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let folders = groups.lines().filter_map(|line| {
        let (names, path) = line.split_once(':')?.1.split_once(':')?;
        let wanted = names.is_empty() || names.split(',').any(|name| name == controller);
        wanted.then(|| Path::new("/sys/fs/cgroup").join(names).join(path.trim_start_matches('/')))
    });
    folders.flat_map(|folder| Vec::from_iter(folder.ancestors().map(Path::to_owned))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_files_list_the_cores_that_the_kernel_gives() {
        assert_eq!(super::listed_cores().unwrap(), super::asked_cores().unwrap());
    }
}
