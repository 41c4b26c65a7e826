//! `collrs tune`: measures a job's choices, and writes those that beat the defaults to a file.
//!
//! All ranks get the same timings, and so take the same decisions.

mod rules;
mod sizes;
mod tuner;
mod verdict;

use crate::run;
use crate::runner::buffers::{self, Buffers};
use crate::runner::case::{Case, Operation};
use crate::runner::communicator::Communicator;
use crate::runner::library::Library;
use crate::runner::measure::Bench;
use crate::runner::options::{List, list, parse_size};
use crate::runner::ranks::Ranks;
use crate::text::{Outcome, Result};
use clap::{ValueEnum, value_parser};
use collrs::internal::config::{self, TuningFile, environment};
use collrs::internal::tuning::{Entry, Tuning};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use tuner::Tuner;

const DETAILS: &str = "\
The timings that pick a candidate do not count for it. It must then beat the default in three more
passes, on new communicators: each time in six of seven rounds, and by 5% in the median. One pass is
at the low end of the sizes that the choice would cover. A chunk size, staging size or pipeline
depth must gain over all operations together, and lose in none. Outside -b and -e, the cost model
still chooses.

A tuning is made for calls back to back on ordinary host buffers. collrs bench --suite tuning shows
whether it still pays.";

/// Measure this job's algorithms and sizes, and write the file that COLLRS_TUNING loads.
///
/// With -n this starts its own ranks. Without, it is one rank of the job that launched it, and rank 0
/// writes the file. Place the ranks as the real job will. A default is replaced only by what beats it
/// again and again, and never by what could change a reduction's bits.
#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
#[command(mut_arg("ranks", |it| it.value_parser(value_parser!(u32).range(2..=run::MOST_RANKS))))]
#[command(mut_arg("bind", |bind| bind.requires("ranks")))]
pub struct Args {
    #[command(flatten)]
    ranks: Ranks,

    /// The file. If it exists, its entries for other jobs are kept.
    #[arg(long, value_name = "FILE", default_value = "collrs-tuning.json")]
    out: String,

    /// The operations whose algorithms to tune, with commas between them: allreduce, broadcast,
    /// reduce, allgather, reducescatter, alltoall, gather, scatter, barrier.
    #[arg(short, long, value_name = "LIST", default_value = "all")]
    #[arg(value_parser = |text: &str| list(text, &collectives()))]
    ops: List<Operation>,

    /// The least size to tune, of a rank's larger buffer.
    #[arg(short, long, value_name = "SIZE", default_value = "8", value_parser = parse_size)]
    begin: usize,

    /// The greatest. Below 1M, the chunk size, staging size and pipeline depth are not tuned.
    #[arg(short, long, value_name = "SIZE", default_value = "16M", value_parser = parse_size)]
    end: usize,

    /// About how long to time each candidate for, at each size.
    #[arg(long, value_name = "SECONDS", default_value = "0.02", value_parser = run::parse_seconds)]
    time: Duration,
}

fn collectives() -> Vec<Operation> {
    Operation::value_variants().iter().copied().filter(|&it| it != Operation::SendRecv).collect()
}

impl Args {
    /// The calls for the sizes, and those for the algorithms.
    fn cases(&self, ranks: usize) -> Result<[Vec<Case>; 2]> {
        let Self { begin, end, .. } = *self;
        match rules::cases(&self.ops, begin..=end, ranks) {
            none if none.is_empty() || begin > end => Err(format!(
                "no call with a block of a power of two is between --begin, {begin}, and --end, {end}"
            )
            .into()),
            cases => Ok([sizes::cases(end, ranks), cases]),
        }
    }

    /// What the file holds now, if it may be replaced.
    fn earlier(&self) -> Result<Tuning> {
        let path = Path::new(&self.out);
        let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
        rustix::fs::access(folder.unwrap_or(Path::new(".")), rustix::fs::Access::WRITE_OK)
            .map_err(|error| format!("cannot write {}: {error}", self.out))?;
        match path.metadata() {
            Ok(found) if !found.is_file() => Err("is not a file".into()),
            Ok(found) if found.len() > 0 => {
                TuningFile::read(&self.out, &environment).text.and_then(|text| Tuning::parse(&text))
            }
            _ => Ok(Tuning::default()),
        }
        .map_err(|why| format!("{} {why}; remove it, or give another --out", self.out).into())
    }

    /// A job that starts meanwhile reads the old file or the new one, whole.
    fn save(&self, entry: Entry) -> Result {
        let mut tuning = self.earlier()?;
        tuning.insert(entry);
        let path = std::fs::canonicalize(&self.out).unwrap_or(self.out.clone().into());
        let draft = format!("{}.{}", path.display(), std::process::id());
        let saved = std::fs::write(&draft, tuning.to_json());
        saved.and_then(|()| std::fs::rename(&draft, path)).map_err(|error| {
            let _ = std::fs::remove_file(draft);
            format!("cannot write {}: {error}", self.out).into()
        })
    }
}

pub fn main(args: Args) -> Outcome {
    // A tuning is measured against the defaults, and the file may not exist yet.
    for variable in [config::TUNING, config::ALGO, config::DETERMINISTIC] {
        // SAFETY: the process has one thread so far.
        unsafe { std::env::remove_var(variable.name) };
    }
    if let Some(ranks) = args.ranks.to_start() {
        // One error here is better than one from every rank.
        buffers::size_for(args.cases(ranks)?.iter().flatten(), ranks)?;
        args.earlier()?;
        return args.ranks.start(ranks);
    }
    let world = Communicator::from_env(Library::own())?;
    if world.size() == 1 {
        return Err("one rank has nothing to tune; pass -n, or use a launcher".into());
    }
    if world.rank() == 0 {
        args.earlier()?;
    }
    let cases = args.cases(world.size())?;
    let local_ranks = collrs::internal::ffi::bench::local_rank(world.handle())? + 1;
    let buffers =
        Buffers::new([buffers::size_for(cases.iter().flatten(), local_ranks)?; 2], None, None)?;
    let mut tuner = Tuner { bench: Bench { world: &world, buffers, budget: args.time } };
    let mut entry = Entry::new(world.shape()?);
    tuner.tell(format!("tuning {}", entry.shape()))?;
    if !cases[0].is_empty() {
        sizes::tune(&mut tuner, &mut entry, &cases[0])?;
    }
    rules::tune(&mut tuner, &mut entry, &cases[1])?;

    if world.rank() == 0 {
        args.save(entry.clone())?;
        tuner.tell("")?;
        entry.rules.iter().try_for_each(|rule| tuner.tell(rule))?;
        if entry == Entry::new(entry.shape()) {
            tuner.tell("nothing beat the defaults")?;
        }
        let path = std::path::absolute(&args.out)?;
        tuner.tell(format!("to use it, on every rank: COLLRS_TUNING={}", path.display()))?;
    }
    world.destroy()?;
    Ok(ExitCode::SUCCESS)
}
