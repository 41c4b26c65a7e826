//! The ranks' parent: starts them, watches them, and ends what is left.

use super::args::{Args, Program};
use super::system::{self, Ending, Signals, random_name};
use super::{cores, family, torchrun};
use crate::text::{Outcome, say};
use collrs::internal::config;
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use std::collections::HashMap;
use std::io::ErrorKind;
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

/// The exit statuses by which shells report a program that is absent, or cannot be run.
const NOT_FOUND: u8 = 127;
const NOT_RUNNABLE: u8 = 126;
/// One failure brings on the rest, so only the first few are worth a line.
const FAILURES_SHOWN: usize = 4;

/// The exit status for a program that could not be started.
pub fn status_for(cause: &std::io::Error) -> u8 {
    if cause.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_RUNNABLE }
}

/// Runs the job to its end. `front` is this process's parent.
pub(super) fn keep(
    args: &Args,
    program: &Program,
    size: u32,
    front: Pid,
    signals: &Signals,
) -> Outcome {
    process::set_child_subreaper(Some(process::getpid()))?;
    process::set_parent_process_death_signal(Some(Signal::CHILD))?;
    let mut job =
        Keeper { front, signals, ranks: HashMap::new(), failures: 0, code: 0, stopping: false };
    let name = random_name()?;
    let torchrun = torchrun::Variables::new(&name, size, args);
    let started = job.start(args, program, size, &name, &torchrun);
    // The ranks have inherited the front's process group, and the keeper can leave it.
    let _ = process::setsid();

    if started.is_ok() && job.code == 0 {
        job.watch(None, |job| job.ranks.is_empty() || job.failures > 0);
        // Survivors get time to report the error themselves, and a rank's helpers time to finish.
        job.watch(Some(Instant::now() + args.grace), |_| false);
    }
    job.stopping = true;
    if !job.orphaned() {
        job.announce("SIGTERM");
        for pid in job.everyone() {
            let _ = process::kill_process(pid, Signal::TERM);
            let _ = process::kill_process(pid, Signal::CONT);
        }
        job.watch(Some(Instant::now() + args.grace), |_| false);
        job.announce("SIGKILL");
    }
    job.signal_ranks(Signal::KILL);
    family::kill_all(&[]);
    started.map(|()| ExitCode::from(job.code))
}

/// Whether a signal is ending `pid` now. An abort does not count: it may answer a peer's failure.
fn is_being_killed(pid: Pid) -> bool {
    const EXITING: i64 = 4;
    let stat = collrs::internal::process::stat(pid.as_raw_pid() as u32).unwrap_or_default();
    // Numbered as in proc(5).
    let field = |number: usize| stat.get(number - 3)?.parse::<i64>().ok();
    let signal = field(52).map_or(0, |status| status & 0x7f);
    field(9).is_some_and(|flags| flags & EXITING != 0)
        && signal != 0
        && signal != i64::from(libc::SIGABRT)
}

struct Keeper<'a> {
    front: Pid,
    signals: &'a Signals,
    /// The ranks that have not been reaped.
    ranks: HashMap<Pid, u32>,
    failures: usize,
    /// The command's exit status: the first failure's.
    code: u8,
    /// Whether a rank's end is now our own doing.
    stopping: bool,
}

impl Keeper<'_> {
    fn start(
        &mut self,
        args: &Args,
        program: &Program,
        size: u32,
        name: &str,
        torchrun: &torchrun::Variables,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let cores = if args.bind { cores::allowed()? } else { Vec::new() };
        let secret = std::env::var_os(config::SECRET.name).filter(|secret| !secret.is_empty());
        let secret = secret
            .unwrap_or(format!("{}{}", config::INVENTED_SECRET_PREFIX, random_name()?).into());
        let mut cores = cores.into_iter().cycle();
        for rank in 0..size {
            let mut command = program.command();
            command
                .env(config::RANK.name, rank.to_string())
                .env(config::WORLD_SIZE.name, size.to_string())
                .env(config::JOB.name, name)
                .env(config::SECRET.name, &secret)
                .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
            torchrun.set(&mut command, rank);
            match system::spawn(command, self.signals, cores.next()) {
                Ok(pid) => self.ranks.insert(pid, rank),
                Err(cause) => {
                    let program = args.command[0].display();
                    say(format_args!("cannot start {program} as rank {rank}: {cause}"));
                    self.code = status_for(&cause);
                    break;
                }
            };
        }
        Ok(())
    }

    /// Reaps processes and passes signals on until `done`, the deadline, the end of the last
    /// process, or the front's death.
    fn watch(&mut self, deadline: Option<Instant>, done: impl Fn(&Self) -> bool) {
        let mut timeout = Some(Duration::ZERO);
        loop {
            // A stop interrupts the wait, and signals may have come in the meantime.
            match self.signals.wait(timeout).or_else(|| self.signals.wait(Some(Duration::ZERO))) {
                // Of several deaths, the signal names the earliest; `wait` goes by order of birth.
                Some(caught) if caught.signal == Signal::CHILD => {
                    let first =
                        caught.sender.map(|pid| process::waitpid(Some(pid), WaitOptions::NOHANG));
                    if let Some(Ok(Some((pid, status)))) = first {
                        self.ended(pid, status);
                    }
                }
                Some(caught) if !caught.from_keyboard => self.signal_ranks(caught.signal),
                _ => {}
            }
            loop {
                match process::wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, status))) => self.ended(pid, status),
                    Err(Errno::CHILD) => return,
                    _ => break,
                }
            }
            timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if done(self) || self.orphaned() || timeout.is_some_and(|left| left.is_zero()) {
                return;
            }
        }
    }

    fn ended(&mut self, pid: Pid, status: WaitStatus) {
        let Some(rank) = self.ranks.remove(&pid) else { return };
        let ending = Ending::from(status);
        if ending.code() == 0 || self.stopping {
            return;
        }
        if self.failures == 0 && status.exited() {
            // Peers see a killed rank's sockets close, and may fail, before it can be reaped.
            let victim = self.ranks.keys().copied().find(|pid| is_being_killed(*pid));
            let reaped = victim.map(|pid| process::waitpid(Some(pid), WaitOptions::empty()));
            if let Some(Ok(Some((pid, status)))) = reaped {
                self.ended(pid, status);
            }
        }
        self.failures += 1;
        if self.failures == 1 {
            self.code = ending.code();
            say(format_args!("rank {rank} (pid {pid}) failed first: it {ending}"));
        } else if self.failures <= FAILURES_SHOWN {
            say(format_args!("then rank {rank} (pid {pid}) {ending}"));
        }
    }

    fn orphaned(&self) -> bool {
        process::getppid() != Some(self.front)
    }

    fn signal_ranks(&self, signal: Signal) {
        for &pid in self.ranks.keys() {
            let _ = process::kill_process(pid, signal);
        }
    }

    /// The ranks and all that they started.
    fn everyone(&self) -> Vec<Pid> {
        let mut all = family::descendants();
        all.retain(|pid| !self.ranks.contains_key(pid));
        all.extend(self.ranks.keys());
        all
    }

    fn announce(&self, signal: &str) {
        match self.ranks.values().collect::<Vec<_>>()[..] {
            [] => {}
            [rank] => say(format_args!("stopping rank {rank} with {signal}")),
            ref ranks => say(format_args!("stopping {} ranks with {signal}", ranks.len())),
        }
    }
}
