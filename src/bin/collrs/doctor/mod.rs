//! `collrs doctor`: whether jobs can run here, and what to do if not.

mod environment;
mod limits;
mod machine;
mod report;
mod self_test;

use crate::run::parse_seconds;
use crate::text::Outcome;
use collrs::internal::config::Settings;
use report::Report;
use std::time::Duration;

const DETAILS: &str = "\
Sections:
  Settings    The COLLRS_ variables that are set, without the secret's value, and NCCL_ ones that
              have no effect. An unreadable value, a mistyped name or a path whose folder is missing
              is a problem.
  Tuning      The jobs that COLLRS_TUNING has entries for. It warns if -n ranks are not among them.
  Launcher    The launcher, the rank, the size, the bootstrap address and the source of the key.
              Variables that are half set or unreadable are a problem.
  Processor   Its features, the reduction kernels in use, the allowed cores and the CPU quota.
  CUDA        The driver and its devices, or why there is none. No context is made.
  Network     Every address, and those that are offered to other hosts. It is a problem if
              COLLRS_SOCKET_IFNAME selects nothing, or no port of COLLRS_PORT_RANGE is free.
              RDMA cards are listed, with a command that checks and times them.
  Limits      Open files, file size, address space, the control group's memory, threads,
              vm.max_map_count and net.core.somaxconn. One that is too low for -n ranks is a problem.
  Transports  A job of two processes over each transport on this host, with every result checked. A
              failure is a problem, unless COLLRS_TRANSPORT rules that transport out. RDMA is
              tested only under COLLRS_TRANSPORT=rdma.

No name is resolved, and a firewall between hosts cannot be seen. To test the path between hosts,
run collrs bench under your launcher.";

/// Check this host and this environment, run a two-rank self-test, and say what to put right.
///
/// A problem stops jobs or loses a setting, and makes the exit status 1. A warning concerns speed,
/// or larger jobs. No other host is contacted. Run it under your launcher to see what a rank sees.
#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Args {
    /// Judge the cores and the limits for this many ranks on this host.
    #[arg(short = 'n', long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=65536))]
    ranks: u32,

    /// How long the self-test may take over each transport.
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = parse_seconds)]
    timeout: Duration,

    /// Be a rank of the self-test.
    #[arg(long, hide = true)]
    as_rank: bool,
}

pub fn main(args: Args) -> Outcome {
    if args.as_rank {
        return Ok(self_test::rank_main());
    }
    let (ranks, mut report) = (args.ranks as usize, Report::default());
    // The other checks go on without the variables that cannot be read.
    let unreadable = environment::settings(&mut report);
    let lookup = |name: &str| {
        collrs::internal::config::environment(name).filter(|_| !unreadable.contains(&name))
    };
    let settings = Settings::read(&lookup)?;
    environment::tuning(&mut report, &settings, ranks);
    environment::launcher(&mut report, &lookup, &settings);
    machine::processor(&mut report, ranks);
    machine::cuda(&mut report);
    machine::network(&mut report, &settings);
    limits::check(&mut report, ranks, &settings);
    self_test::check(&mut report, &settings, &unreadable, args.timeout);
    Ok(report.finish())
}
