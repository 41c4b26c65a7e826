//! How a command that measures starts its own ranks.

use crate::run;
use crate::text::Outcome;

#[derive(clap::Args)]
pub struct Ranks {
    /// Start this many ranks on this host.
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=run::MOST_RANKS))]
    pub ranks: Option<u32>,

    /// Pin each rank that this command starts to one core.
    #[arg(long)]
    bind: bool,

    /// Marks a rank that this command started.
    #[arg(long, hide = true)]
    pub as_rank: bool,
}

impl Ranks {
    /// How many ranks `-n` asks this process to start.
    pub fn to_start(&self) -> Option<usize> {
        self.ranks.filter(|_| !self.as_rank).map(|ranks| ranks as usize)
    }

    /// Runs this process's command line again, as each of `ranks` ranks.
    pub fn start(&self, ranks: usize) -> Outcome {
        run::main(run::Args::of_this_command("--as-rank", ranks as u32, self.bind)?)
    }
}
