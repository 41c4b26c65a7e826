//! `collrs run`: starts a job's ranks on this host, and sees that none outlives it.
//!
//! The command forks. The *front* is the process that the user sees: it passes signals on, and
//! waits. The *keeper* is the ranks' parent, and adopts whatever they leave behind. Either one ends
//! the job if the other is killed. The ranks stay in the front's process group, so that the
//! terminal treats them as it would one program; the keeper leaves it, to outlive a kill of the group.

mod args;
mod cores;
mod family;
mod gloo;
mod installed;
mod keeper;
mod mpi;
mod nccl;
mod system;
mod torchrun;

pub use args::{Args, MOST_RANKS, parse_seconds};

use crate::text::{Outcome, say};
use args::Program;
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid,
};
use std::os::unix::process::CommandExt;
use std::process::ExitCode;
use system::{Ending, Signals};

/// Runs the job. The process must have one thread.
pub fn main(args: Args) -> Outcome {
    let mut environment = if args.nccl { nccl::environment()? } else { Vec::new() };
    if args.mpi {
        mpi::preload(&mut environment)?;
    }
    if args.jax {
        environment.extend(mpi::for_jax()?);
    }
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
