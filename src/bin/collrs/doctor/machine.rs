//! The processor, CUDA and the network interfaces.

use super::report::Report;
use super::report::Severity::{Problem, Warning};
use crate::text::counted;
use collrs::internal::config::Settings;
use collrs::internal::doctor::{self, Cuda, Interface};

#[cfg(target_arch = "x86_64")]
fn features() -> Vec<&'static str> {
    macro_rules! detected {
        ($($name:tt)*) => { [$(std::is_x86_feature_detected!($name).then_some($name)),*] };
    }
    let found = detected!("sse2" "avx2" "f16c" "avx512f" "avx512bw" "avx512dq" "avx512vl");
    found.into_iter().flatten().collect()
}

#[cfg(target_arch = "aarch64")]
fn features() -> Vec<&'static str> {
    let bf16 = std::arch::is_aarch64_feature_detected!("bf16").then_some("bf16");
    ["neon"].into_iter().chain(bf16).collect()
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn features() -> Vec<&'static str> {
    Vec::new()
}

pub fn processor(report: &mut Report, ranks: usize) {
    report.section("Processor");
    let (architecture, level) = (std::env::consts::ARCH, doctor::kernel_level());
    let features = [vec![architecture], features()].concat().join(" ");
    let fact = format!("{features}: reductions use the {level} kernels");
    if cfg!(target_arch = "x86_64") && level == "portable" {
        report.flag(Warning, fact, "in a virtual machine, pass AVX2 and F16C through to the guest");
    } else {
        report.ok(fact);
    }
    let (allowed, quota) = (doctor::allowed_cores(), doctor::core_quota());
    let usable = quota.map_or(allowed, |quota| allowed.min(quota as usize)).max(1);
    let quota = quota.map_or("no CPU quota".into(), |cores| format!("a CPU quota of {cores:.2}"));
    let fact = format!("{}: {allowed} allowed, {quota}", counted(usable, "usable core"));
    if usable >= ranks {
        return report.ok(fact);
    }
    let cure = if usable < allowed {
        "raise the CPU quota (the cgroup's cpu.max, docker run --cpus), or run fewer ranks"
    } else {
        "allow more cores (taskset, the launcher's binding), or run fewer ranks; \
         a rank that its launcher has bound to a core of its own needs no more"
    };
    report.flag(Warning, format_args!("{fact}; {ranks} ranks would take turns"), cure);
}

pub fn cuda(report: &mut Report) {
    report.section("CUDA");
    let has_card = std::path::Path::new("/dev/nvidiactl").exists();
    match doctor::cuda() {
        Ok(Cuda { age: Err(error), .. }) => report.flag(Warning, error, "update NVIDIA's driver"),
        Ok(Cuda { version, devices, .. }) => {
            let (count, names) = (counted(devices.len(), "device"), devices.join(", "));
            report.ok(format_args!("a driver for CUDA {version}, with {count}: {names}"));
        }
        Err(why) if has_card => report.flag(
            Warning,
            format_args!("this host has an NVIDIA device, but {why}"),
            "for device buffers, check nvidia-smi, CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH",
        ),
        Err(why) => report.ok(format_args!("{why}: buffers must be host memory")),
    }
}

fn describe(Interface { name, address, speed }: &Interface) -> String {
    let speed = speed.map(|speed| format!(", {} Mbit/s", speed / 125_000)).unwrap_or_default();
    format!("{name} {address}{speed}")
}

pub fn network(report: &mut Report, settings: &Settings) {
    report.section("Network");
    let offered = doctor::offered_interfaces(settings);
    let chosen = offered.as_deref().unwrap_or_default();
    for (interface, choice) in chosen.iter().zip(1..) {
        report.ok(format_args!("{}: offered to other hosts, choice {choice}", describe(interface)));
    }
    let all = doctor::all_interfaces().unwrap_or_else(|error| {
        report.flag(Warning, error, "in a sandbox, allow netlink sockets");
        Vec::new()
    });
    for interface in all {
        if chosen.iter().all(|other| other.address != interface.address) {
            report.ok(format_args!("{}: not offered", describe(&interface)));
        }
    }
    match offered {
        Err(error) => report.flag(Problem, error, "name one of those, or unset the variable"),
        Ok(offered) if offered.is_empty() => report.flag(
            Warning,
            "no address is offered to other hosts, so jobs are confined to this one",
            "for a job across hosts, bring an interface up, and let COLLRS_SOCKET_IFNAME select it",
        ),
        Ok(_) => {}
    }
    match settings.port_range.clone().map(doctor::free_port) {
        Some(Ok(port)) => report.ok(format_args!("port {port} of COLLRS_PORT_RANGE is free")),
        Some(Err(error)) => {
            report.flag(Problem, error, "widen COLLRS_PORT_RANGE, or stop what holds its ports")
        }
        None => {}
    }
    fabric(report, settings);
}

/// Points out the cards that only `COLLRS_TRANSPORT=rdma` uses.
fn fabric(report: &mut Report, settings: &Settings) {
    let cards = doctor::cards().join(", ");
    if !cards.is_empty() {
        let between_hosts = doctor::transports_in_use(settings)[2];
        report.ok(format_args!(
            "RDMA cards: {cards}; data between hosts takes {between_hosts}\n\
             COLLRS_TRANSPORT=rdma uses the cards, with no encryption. To check and time them:\n\
             COLLRS_TRANSPORT=rdma collrs bench -n 2 -o sendrecv,allreduce\n\
             For two hosts, leave out -n 2 and run it under your launcher. See docs/rdma.md"
        ));
    }
}
