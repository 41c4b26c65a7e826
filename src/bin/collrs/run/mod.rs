//! `collrs run`: starts a job's ranks on this host, and sees that none outlives it.
//!
//! The command forks. The *front* is the process that the user sees: it passes signals on, and
//! waits. The *keeper* is the ranks' parent, and adopts whatever they leave behind. Either one ends
//! the job if the other is killed. The ranks stay in the front's process group, so that the
//! terminal treats them as it would one program; the keeper leaves it, to outlive a kill of the group.

mod cores;
mod family;
mod gloo;
mod keeper;
mod nccl;
mod system;
mod torchrun;

use crate::{text::Outcome, text::say};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid,
};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;
use system::{Ending, Signals};

/// The most ranks that one command starts: a guard against a slip of the finger.
pub const MOST_RANKS: i64 = 4096;

/// Run a program as the ranks of one job on this host.
///
/// Each rank joins with collrsCommInitFromEnv, or by torchrun's variables, and rank 0 gets the
/// standard input. When a rank fails, the others are stopped, and the exit status is that rank's.
#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start.
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=MOST_RANKS))]
    #[arg(required_unless_present_any = ["nccl", "gloo"])]
    ranks: Option<u32>,

    /// Give the program collrs in the place of NCCL. Without -n, the program replaces this command,
    /// and can be a launcher itself or a rank of one.
    #[arg(long)]
    nccl: bool,

    /// Give a PyTorch program collrs in the place of Gloo, for CPU tensors. Its Python needs the
    /// package collrs. Without -n, the program can be a launcher itself or a rank of one.
    #[arg(long)]
    gloo: bool,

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
        let grace = Duration::from_secs(2);
        Ok(Self { ranks: Some(ranks), nccl: false, gloo: false, bind, grace, command })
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

fn random_name() -> Result<String, String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| format!("cannot get random bytes: {cause}"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Runs the job. The process must have one thread.
pub fn main(args: Args) -> Outcome {
    let mut environment = if args.nccl { nccl::environment()? } else { Vec::new() };
    let gloo = args.gloo.then(|| gloo::StandIn::new(&args.command)).transpose()?;
    environment.extend(gloo.iter().flat_map(gloo::StandIn::environment));
    let program = Program { command: &args.command, environment };
    let cannot_start = |cause| {
        say(format_args!("cannot start {}: {cause}", args.command[0].display()));
        Ok(ExitCode::from(keeper::status_for(&cause)))
    };
    if args.ranks.is_none() && gloo.as_ref().is_none_or(|gloo| gloo.is_checked) {
        return cannot_start(program.command().exec());
    }
    let signals = Signals::block();
    let ending = if let Some(ranks) = args.ranks {
        let front = getpid();
        // A shell that ran `exec collrs` may have left us children that are none of the job's.
        let strangers = family::children();
        set_child_subreaper(Some(front))?;
        let forked = system::fork().map_err(|cause| format!("cannot start a process: {cause}"))?;
        let Some(keeper) = forked else {
            return keeper::keep(&args, &program, ranks, front, &signals);
        };
        let ending = wait_for(keeper, &signals)?;
        if let Ending::Killed(_) = ending {
            say(format_args!("the ranks' parent process {ending}; killing the job"));
            family::kill_all(&strangers);
        }
        ending
    } else {
        // The command stays only to say whether `--gloo` took effect.
        match system::spawn(program.command(), &signals, None) {
            Ok(child) => wait_for(child, &signals)?,
            Err(cause) => return cannot_start(cause),
        }
    };
    if let Some(gloo) = gloo {
        gloo.conclude(ending.code() == 0);
    }
    Ok(ExitCode::from(ending.code()))
}

/// Passes signals on to `child` until it ends.
fn wait_for(child: Pid, signals: &Signals) -> std::io::Result<Ending> {
    loop {
        let Some(caught) = signals.wait(None) else { continue };
        if caught.signal != Signal::CHILD {
            // The terminal has already sent its signal to the ranks.
            if !caught.from_keyboard {
                kill_process(child, caught.signal)?;
            }
        } else if let Some((_, status)) = waitpid(Some(child), WaitOptions::NOHANG)? {
            return Ok(status.into());
        }
    }
}
