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

/// Check this host and this environment, run a two-rank self-test, and say what to put right.
///
/// A problem stops jobs or loses a setting, and makes the exit status 1. A warning concerns speed,
/// or larger jobs. No other host is contacted. Run it under your launcher to see what a rank sees.
#[derive(clap::Args)]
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
