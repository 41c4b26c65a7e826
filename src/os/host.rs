//! Facts about this machine.

use std::fs;
use std::path::Path;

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
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let folders = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let wanted = controllers.is_empty() || controllers.split(',').any(|name| name == "cpu");
        wanted.then(|| {
            Path::new("/sys/fs/cgroup").join(controllers).join(path.trim_start_matches('/'))
        })
    });
    folders
        .flat_map(|folder| folder.ancestors().filter_map(quota).collect::<Vec<_>>())
        .filter(|cores| *cores > 0.0)
        .reduce(f64::min)
}
