//! The `collrs` command. Each subcommand has a module, with its `Args` and its `main`.

mod bench;
mod doctor;
mod explain;
mod report;
mod run;
mod runner;
mod stats;
mod status;
mod sweep;
mod text;
mod timer;
mod tune;

use clap::Parser;
use std::process::ExitCode;

/// Starts and measures jobs that use collrs.
#[derive(Parser)]
#[command(name = "collrs", version)]
enum Command {
    Run(run::Args),
    Bench(bench::Args),
    Sweep(sweep::Args),
    Tune(tune::Args),
    Report(report::Args),
    Explain(explain::Args),
    Stats(stats::Args),
    Status(status::Args),
    Doctor(doctor::Args),
    #[command(hide = true)]
    Timer(timer::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Sweep(args) => sweep::main(args),
        Command::Tune(args) => tune::main(args),
        Command::Report(args) => report::main(args),
        Command::Explain(args) => explain::main(args),
        Command::Stats(args) => stats::main(args),
        Command::Status(args) => status::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Timer(args) => timer::main(args),
    };
    outcome.unwrap_or_else(|error| {
        text::say(error);
        ExitCode::FAILURE
    })
}
