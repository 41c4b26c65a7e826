//! The limits of the process, of its control group and of the kernel.

use super::report::Report;
use super::report::Severity::{Problem, Warning};
use crate::text::{bytes, counted};
use collrs::internal::config::Settings;
use collrs::internal::doctor::{group_limit, shared_memory_bytes};
use rustix::process::{Resource, getrlimit};

struct Limit {
    what: &'static str,
    /// `None` is no limit, or none that can be read.
    value: Option<u64>,
    show: fn(u64) -> String,
    /// Below this the job cannot run, and below `advised` it may not.
    needed: u64,
    advised: u64,
    /// Completes "raise it with ...".
    cure: &'static str,
}

fn sysctl(path: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/{path}")).ok()?.trim().parse().ok()
}

fn limits(ranks: u64, settings: &Settings) -> [Limit; 8] {
    let soft = |resource| getrlimit(resource).current;
    let shared = shared_memory_bytes(ranks as usize, settings) as u64;
    let staging = settings.staging_size as u64;
    let number = |number: u64| number.to_string();
    // A rank has a control thread beside its own, and a progress thread for asynchronous calls.
    let threads = |what, value, cure| Limit {
        what,
        value,
        show: number,
        needed: 2 * ranks,
        advised: 3 * ranks + 64,
        cure,
    };
    [
        Limit {
            what: "open files",
            value: soft(Resource::Nofile),
            show: number,
            // A process holds at most 64 control connections. Over TCP a peer takes up to three.
            needed: ranks.min(64) + 8,
            advised: 3 * ranks + 256,
            cure: "ulimit -n",
        },
        Limit {
            what: "file size, which bounds shared memory",
            value: soft(Resource::Fsize),
            show: bytes,
            needed: shared,
            advised: shared,
            cure: "ulimit -f, or lower COLLRS_STAGING_SIZE",
        },
        Limit {
            what: "address space",
            value: soft(Resource::As),
            show: bytes,
            needed: shared,
            // The C library reserves 64 MiB for the heap of each thread.
            advised: shared + staging + (256 << 20),
            cure: "ulimit -v, or lower COLLRS_STAGING_SIZE",
        },
        Limit {
            what: "memory of the control group",
            value: group_limit("memory", &["memory.max", "memory.limit_in_bytes"]),
            show: bytes,
            needed: 0,
            advised: shared + ranks * (staging + (16 << 20)),
            cure: "the cgroup's memory.max (docker run --memory), or lower COLLRS_STAGING_SIZE",
        },
        threads("threads of the user", soft(Resource::Nproc), "ulimit -u"),
        threads(
            "threads of the control group",
            group_limit("pids", &["pids.max"]),
            "the cgroup's pids.max (docker run --pids-limit)",
        ),
        Limit {
            what: "memory mappings",
            value: sysctl("vm/max_map_count"),
            show: number,
            needed: 0,
            advised: 4096,
            cure: "sysctl vm.max_map_count",
        },
        Limit {
            what: "waiting connections",
            value: sysctl("net/core/somaxconn"),
            show: number,
            needed: 0,
            advised: ranks.max(128),
            cure: "sysctl net.core.somaxconn",
        },
    ]
}

pub fn check(report: &mut Report, ranks: usize, settings: &Settings) {
    report.section(&format!("Limits, for {} on this host", counted(ranks, "rank")));
    for Limit { what, value, show, needed, advised, cure } in limits(ranks as u64, settings) {
        let fact = format!("{what}: {}", value.map_or("no limit found".into(), show));
        let cure = format!("raise it to {} or more with {cure}", show(advised));
        match value {
            Some(value) if value < needed => {
                report.flag(Problem, format_args!("{fact}; the job needs {}", show(needed)), cure)
            }
            Some(value) if value < advised => {
                report.flag(Warning, format_args!("{fact}, which is little"), cure)
            }
            _ => report.ok(fact),
        }
    }
}
