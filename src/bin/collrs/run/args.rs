//! The options of `collrs run`, and the program that they name.

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

/// The most ranks that one command starts: a guard against a slip of the finger.
pub const MOST_RANKS: i64 = 4096;

const DETAILS: &str = "\
With -n:
  Environment  Each rank gets COLLRS_RANK, COLLRS_WORLD_SIZE, a fresh COLLRS_JOB and, unless one is
               set, a random COLLRS_SECRET that serves this job alone.
  PyTorch      It also gets RANK, LOCAL_RANK, WORLD_SIZE and torchrun's other variables. MASTER_ADDR
               is 127.0.0.1, and MASTER_PORT is reserved for this job. If rank 0 serves torch's
               store there, that listens on every interface, as under torchrun.
  Threads      With several ranks, an unset OMP_NUM_THREADS becomes a rank's share of the cores, or
               1 with --bind.
  Output       All ranks write straight to this command's output.
  Signals      HUP, INT, QUIT, TERM, USR1, USR2 and ALRM go to every rank. Ctrl-C and Ctrl-Z reach
               the ranks from the terminal.
  Exit status  That of the first rank to fail, which is named; 128 plus the signal if it was killed;
               127 or 126 if the program is missing or cannot be run.
  Clean-up     Whatever the ranks started ends with the job, daemons included; that needs /proc.
               The command shows as two processes, each of which ends the job if the other is
               killed. If both are killed at once, the ranks die but their children do not: only a
               control group or a PID namespace would reach those, and making one takes privileges.";

/// Run a program as the ranks of one job on this host.
///
/// Each rank joins with collrsCommInitFromEnv, or by torchrun's variables, and rank 0 gets the
/// standard input. When a rank fails, the others are stopped, and the exit status is that rank's.
#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Args {
    /// How many ranks to start, up to 4096.
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=MOST_RANKS))]
    #[arg(required_unless_present_any = ["nccl", "gloo", "mpi", "jax"])]
    pub ranks: Option<u32>,

    /// Give the program collrs in the place of NCCL. Without -n, the program replaces this command,
    /// and can be a launcher itself or a rank of one.
    #[arg(long)]
    pub nccl: bool,

    /// Give a PyTorch program collrs in the place of Gloo, for CPU tensors. Its Python needs the
    /// package collrs. Without -n, the program can be a launcher itself or a rank of one.
    #[arg(long)]
    pub gloo: bool,

    /// Give an MPI program the collectives of collrs. The MPI's own launcher starts the ranks:
    /// mpirun -n 8 collrs run --mpi -- ./program
    #[arg(long, conflicts_with = "ranks")]
    pub mpi: bool,

    /// Give a JAX program collrs for its collectives on CPUs. Without -n, the program is a rank of
    /// a launcher that JAX knows.
    #[arg(long)]
    pub jax: bool,

    /// Pin each rank to one core, taking this process's cores in turn.
    #[arg(long, requires = "ranks")]
    pub bind: bool,

    /// After a rank fails, how long the others have before SIGTERM, and again before SIGKILL.
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_seconds)]
    pub grace: Duration,

    /// The program, and its arguments.
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Args {
    /// A job whose ranks repeat this process's command line, with `flag` after the subcommand.
    pub fn of_this_command(flag: &str, ranks: u32, bind: bool) -> std::io::Result<Self> {
        let mut command: Vec<_> = std::env::args_os().collect();
        command[0] = std::env::current_exe()?.into();
        command.insert(2, flag.into());
        let grace = Duration::from_secs(2);
        let [nccl, gloo, mpi, jax] = [false; 4];
        Ok(Self { ranks: Some(ranks), nccl, gloo, mpi, jax, bind, grace, command })
    }
}

/// What every rank runs.
pub struct Program<'a> {
    pub command: &'a [OsString],
    pub environment: Vec<(&'static str, OsString)>,
}

impl Program<'_> {
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(self.environment.iter().cloned());
        command
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds from 0 to 86400")
}
