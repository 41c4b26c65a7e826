//! `collrs run`: starts a job's ranks on this host, and sees that none outlives it.
//!
//! The command forks. The *front* is the process that the user sees: it passes signals on, and
//! waits. The *keeper* is the ranks' parent, and adopts whatever they leave behind. Either one ends
//! the job if the other is killed. The ranks stay in the front's process group, so that the
//! terminal treats them as it would one program; the keeper leaves it, to outlive a kill of the group.

mod cores;
mod family;
mod keeper;
mod nccl;
mod system;

use crate::{Outcome, say};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid,
};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;
use system::Signals;

/// The most ranks that one command starts: a guard against a slip of the finger.
pub const MOST_RANKS: i64 = 4096;

/// Run a program as the ranks of one job on this host.
///
/// Each rank joins with collrsCommInitFromEnv, and rank 0 gets the standard input. When a rank
/// fails, the others are stopped, and the exit status is that rank's.
#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start.
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=MOST_RANKS))]
    #[arg(required_unless_present = "nccl")]
    ranks: Option<u32>,

    /// Give the program collrs in the place of NCCL. Without -n, the program replaces this command,
    /// and can be a launcher itself or a rank of one.
    #[arg(long)]
    nccl: bool,

    /// Pin each rank to one core, taking this process's cores in turn.
    #[arg(long, requires = "ranks")]
    bind: bool,

    /// After a rank fails, how long the others have before SIGTERM, and again before SIGKILL.
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_seconds)]
    grace: Duration,

    /// The program, and its arguments.
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    /// A job whose ranks repeat this process's command line, with `flag` after the subcommand.
    pub fn of_this_command(flag: &str, ranks: u32, bind: bool) -> std::io::Result<Self> {
        let mut command: Vec<_> = std::env::args_os().collect();
        command[0] = std::env::current_exe()?.into();
        command.insert(2, flag.into());
        Ok(Self { ranks: Some(ranks), nccl: false, bind, grace: Duration::from_secs(2), command })
    }
}

/// What every rank runs.
struct Program<'a> {
    command: &'a [OsString],
    environment: Vec<(&'static str, OsString)>,
}

impl Program<'_> {
    fn command(&self) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(self.environment.iter().cloned());
        command
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds from 0 to 86400")
}

/// Runs the job. The process must have one thread.
pub fn main(args: Args) -> Outcome {
    let program = Program {
        command: &args.command,
        environment: if args.nccl { nccl::environment()? } else { Vec::new() },
    };
    let Some(ranks) = args.ranks else {
        let cause = program.command().exec();
        say(format_args!("cannot start {}: {cause}", args.command[0].display()));
        return Ok(ExitCode::from(keeper::status_for(&cause)));
    };
    let front = getpid();
    let signals = Signals::block();
    // A shell that ran `exec collrs` may have left us children that are none of the job's.
    let strangers = family::children();
    set_child_subreaper(Some(front))?;
    match system::fork().map_err(|cause| format!("cannot start a process: {cause}"))? {
        None => keeper::keep(&args, &program, ranks, front, &signals),
        Some(keeper) => wait_for_keeper(keeper, &signals, &strangers),
    }
}

fn wait_for_keeper(keeper: Pid, signals: &Signals, strangers: &[Pid]) -> Outcome {
    loop {
        let Some(caught) = signals.wait(None) else { continue };
        if caught.signal != Signal::CHILD {
            // The terminal has already sent its signal to the ranks.
            if !caught.from_keyboard {
                kill_process(keeper, caught.signal)?;
            }
        } else if let Some((_, status)) = waitpid(Some(keeper), WaitOptions::NOHANG)? {
            let ending = system::Ending::from(status);
            if let system::Ending::Killed(_) = ending {
                say(format_args!("the ranks' parent process {ending}; killing the job"));
                family::kill_all(strangers);
            }
            return Ok(ExitCode::from(ending.code()));
        }
    }
}
