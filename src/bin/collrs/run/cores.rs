//! The cores that `--bind` hands out.

use rustix::thread::{CpuSet, sched_getaffinity};

/// For each core that this process may use, its hardware threads that this process may use.
pub fn allowed() -> Result<Vec<CpuSet>, String> {
    let allowed = sched_getaffinity(None);
    let allowed = allowed.map_err(|cause| format!("--bind: cannot list the CPUs: {cause}"))?;
    let mut cores: Vec<(String, CpuSet)> = Vec::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        let siblings = std::fs::read_to_string(path).unwrap_or_else(|_| cpu.to_string());
        let index = cores.iter().position(|core| core.0 == siblings).unwrap_or_else(|| {
            cores.push((siblings, CpuSet::new()));
            cores.len() - 1
        });
        cores[index].1.set(cpu);
    }
    Ok(cores.into_iter().map(|core| core.1).collect())
}
