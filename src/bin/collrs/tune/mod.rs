//! `collrs tune`: measures a job's choices, and writes those that beat the defaults to a file.
//!
//! All ranks get the same timings, and so take the same decisions.

mod rules;
mod sizes;
mod verdict;

use crate::bench::buffers::{self, Buffers};
use crate::bench::case::{Case, Operation};
use crate::bench::library::Communicator;
use crate::bench::measure::{Bench, Contender, Measured};
use crate::bench::{List, list, parse_size, suite};
use crate::{run, text::Outcome};
use clap::ValueEnum;
use collrs::internal::config::{self, Settings, TuningFile, environment};
use collrs::internal::tuning::{Entry, Size, Tuning};
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Measure this job's algorithms and sizes, and write the file that COLLRS_TUNING loads.
///
/// With -n this starts its own ranks. Without, it is one rank of the job that launched it, and rank 0
/// writes the file. Place the ranks as the real job will. A default is replaced only by what beats it
/// again and again, and never by what could change a reduction's bits.
#[derive(clap::Args)]
pub struct Args {
    /// Start this many ranks on this host.
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(2..=run::MOST_RANKS))]
    ranks: Option<u32>,

    /// Pin each rank to one core.
    #[arg(long, requires = "ranks")]
    bind: bool,

    /// Marks a rank that -n started.
    #[arg(long, hide = true)]
    as_rank: bool,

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

struct Tuner<'a> {
    bench: Bench<'a>,
}

impl Tuner<'_> {
    /// The job's ranks, under a tuning that holds `entry`.
    fn communicator(&self, entry: &Entry) -> Result<Communicator> {
        self.forced(entry, "")
    }

    /// One for each of `entries`. Every other `pass` makes them in the opposite order, so that
    /// neither gains by where its memory lies.
    fn communicators(&self, entries: &[&Entry], pass: usize) -> Result<Vec<Communicator>> {
        let mut all = Vec::new();
        for index in 0..entries.len() {
            match pass % 2 {
                0 => all.push(self.communicator(entries[index])?),
                _ => all.insert(0, self.communicator(entries[entries.len() - 1 - index])?),
            }
        }
        Ok(all)
    }

    /// The job's ranks, with `algorithms` as `COLLRS_ALGO`.
    fn forced(&self, entry: &Entry, algorithms: &str) -> Result<Communicator> {
        let mut tuning = Tuning::default();
        tuning.insert(entry.clone());
        let file = TuningFile::new("the candidate", Ok(tuning.to_json()), &environment);
        let mut overrides = vec![(config::ALGO.name, algorithms.into())];
        // Forcing a ring on a reduction switches a tuning's sizes off, so they are also given by name.
        let sizes = [
            (config::CHUNK_SIZE, entry.chunk_size),
            (config::STAGING_SIZE, entry.staging_size),
            (config::PIPELINE_DEPTH, entry.pipeline_depth.map(Size)),
        ];
        overrides
            .extend(sizes.iter().filter_map(|(it, size)| Some((it.name, (*size)?.to_string()))));
        let settings = Settings { tuning: Some(Arc::new(file)), ..suite::settings(&overrides)? };
        Ok(self.bench.world.duplicate("tune", settings)?)
    }

    fn measure(&mut self, case: &Case, comms: &[&Communicator]) -> Result<Vec<Measured>> {
        let contenders = Vec::from_iter(comms.iter().map(|comm| Contender { comm, root: None }));
        let all = self.bench.measure(case, &contenders, verdict::ROUNDS)?;
        if let Some(bad) = all.iter().find(|measured| measured.wrong > 0) {
            let (operation, size) = (case.operation, case.size());
            let algorithm = bad.algorithm.as_deref().unwrap_or("a send");
            return Err(format!("{operation} of {size} bytes by {algorithm} is wrong").into());
        }
        Ok(all)
    }

    fn tell(&self, line: impl std::fmt::Display) -> Result {
        if self.bench.world.rank() == 0 {
            writeln!(std::io::stdout(), "{line}")?;
        }
        Ok(())
    }
}

pub fn main(args: Args) -> Outcome {
    // A tuning is measured against the defaults, and the file may not exist yet.
    for variable in [config::TUNING, config::ALGO, config::DETERMINISTIC] {
        // SAFETY: the process has one thread so far.
        unsafe { std::env::remove_var(variable.name) };
    }
    if let Some(ranks) = args.ranks.filter(|_| !args.as_rank) {
        // One error here is better than one from every rank.
        buffers::size_for(args.cases(ranks as usize)?.iter().flatten(), ranks as usize)?;
        args.earlier()?;
        return run::main(run::Args::of_this_command("--as-rank", ranks, args.bind)?);
    }
    let world = Communicator::from_env()?;
    if world.size() == 1 {
        return Err("one rank has nothing to tune; pass -n, or use a launcher".into());
    }
    if world.rank() == 0 {
        args.earlier()?;
    }
    let cases = args.cases(world.size())?;
    let local_ranks = collrs::internal::ffi::bench::local_rank(world.handle())? + 1;
    let buffers =
        Buffers::new(buffers::size_for(cases.iter().flatten(), local_ranks)?, false, None)?;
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
