//! `collrs sweep`: measures or simulates what a file describes, over the groups of a mesh.

mod dry_run;
mod file;
mod machine;
mod memory;
mod output;
mod point;
mod presets;
mod row;
mod session;
mod units;
mod values;
mod yaml;

use crate::run;
use crate::runner::options::parse_size;
use crate::runner::ranks::Ranks;
use crate::text::Outcome;
use collrs::Communicator;
use collrs::internal::config::{self, Settings};
use file::{Source, Sweep};
use machine::Machine;
use output::Output;
use point::Point;
use row::Verdict;
use session::Session;
use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

/// Run the collectives that sweep files describe, over the groups of a mesh, and check the results.
///
/// Under a launcher this is one rank of its job. Otherwise it starts as many ranks on this host as
/// the points need. A point that cannot run gets a row that says why.
///
/// Under a launcher, only rank 0 reads the files and writes the results. A mesh takes the job's
/// first ranks, and any others wait.
///
/// A point is skipped if it is over --max-bytes, needs more ranks than the job has, has groups of
/// one rank or a rank that sends to itself, has an element count that does not divide among a
/// group, or would take over nine tenths of a host's available memory or of its control group's
/// limit. Skips leave the exit status 0, and wrong results make it 1.
#[derive(clap::Args)]
pub struct Args {
    /// Sweep files, in YAML.
    #[arg(value_name = "FILE")]
    #[arg(required_unless_present_any = ["preset", "list_presets", "write_presets"])]
    files: Vec<PathBuf>,

    /// Run the presets that have these parts in their names, such as 2x2x1 or 4x4x8_all-reduce.
    ///
    /// There is one for each slice (2x2x1, 2x2x2, 2x2x4, 2x4x4, 4x4x4 and 4x4x8), each operation,
    /// and groups that span the first 1, 2 or 3 axes. A slice has two ranks a chip, side by side on
    /// the mesh's last axis, and so from 8 to 256 ranks. A rank's input goes from 4 KiB to 64 MiB.
    #[arg(short, long, value_name = "NAME")]
    preset: Vec<String>,

    /// Print the presets' names.
    #[arg(long, exclusive = true)]
    list_presets: bool,

    /// Write the presets as files, to start your own from.
    #[arg(long, value_name = "FOLDER", exclusive = true)]
    write_presets: Option<PathBuf>,

    /// Where to write NAME.tsv and NAME.jsonl for each file, in place of any that are there.
    #[arg(short, long, value_name = "FOLDER", default_value = "sweep-results")]
    out: PathBuf,

    /// List every point with its groups and memory, and run none.
    ///
    /// The column `buffers` is a rank's input and output. `job memory` adds the processes and the
    /// library's staging, over all ranks.
    #[arg(long)]
    dry_run: bool,

    /// Skip the points whose input is larger than this on a rank, such as 64K or 16M.
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_bytes: Option<usize>,

    #[command(flatten)]
    ranks: Ranks,

    #[command(flatten)]
    machine: machine::Args,
}

impl Args {
    fn sources(&self) -> Result<Vec<Source>, String> {
        let files = self.files.iter().map(|path| Source::read(path));
        let mut sources = files.collect::<Result<Vec<_>, _>>()?;
        for name in &self.preset {
            sources.extend(presets::find(name)?);
        }
        Ok(sources)
    }

    /// Why a job of `ranks` would skip `point`, whatever memory it has.
    fn job_obstacle(&self, point: &Point, ranks: usize) -> Option<String> {
        point.obstacle(self.max_bytes).or_else(|| point.lack_of_ranks(ranks, "the job"))
    }

    /// Why a job of up to `ranks` on this host would skip `point`.
    fn local_obstacle(&self, point: &Point, ranks: usize, settings: &Settings) -> Option<String> {
        point
            .obstacle(self.max_bytes)
            .or_else(|| memory::shortage(point, point.ranks, settings))
            .or_else(|| point.lack_of_ranks(ranks, "the job"))
    }
}

fn parse(sources: &[Source]) -> Result<Vec<Sweep>, String> {
    sources.iter().map(Source::parse).collect()
}

pub fn main(args: Args) -> Outcome {
    if args.list_presets {
        presets::all().iter().for_each(|preset| output::print(&preset.name));
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(folder) = &args.write_presets {
        presets::write(folder)?;
        return Ok(ExitCode::SUCCESS);
    }
    let settings = Settings::from_env()?;
    let launch = collrs::internal::doctor::launch(&config::environment)?;
    let launch = launch.filter(|_| args.ranks.as_rank || args.ranks.ranks.is_none());
    let machine = Machine::new(&args.machine, &settings)?;
    match (launch, machine) {
        // What needs no job is left to its first rank.
        (Some(launch), machine) if launch.rank > 0 && (args.dry_run || machine.is_some()) => {
            Ok(ExitCode::SUCCESS)
        }
        (_, Some(machine)) => simulate(&args, machine, &settings),
        (None, None) => start(&args, settings),
        (Some(launch), None) if args.dry_run => {
            // Only the job itself can tell which ranks share a host.
            dry_run::list(&parse(&args.sources()?)?, &settings, |point| {
                args.job_obstacle(point, launch.size)
            });
            Ok(ExitCode::SUCCESS)
        }
        (Some(_), None) => join(&args, settings),
    }
}

fn simulate(args: &Args, mut machine: Machine, settings: &Settings) -> Outcome {
    let sweeps = parse(&args.sources()?)?;
    let obstacle = |machine: &Machine, point: &Point| {
        point.obstacle(args.max_bytes).or_else(|| machine.lack_of_ranks(point))
    };
    if args.dry_run {
        dry_run::list(&sweeps, settings, |point| obstacle(&machine, point));
        return Ok(ExitCode::SUCCESS);
    }
    let output = Output::new(&args.out, &sweeps, Some(machine.description.clone()))?;
    run_all(&sweeps, Some(output), |point| {
        Ok(Some(match obstacle(&machine, point) {
            Some(reason) => Verdict::Skipped(reason),
            None => Verdict::Measured(machine.price(point)?),
        }))
    })
}

/// Starts the ranks on this host. Mistakes are found first: one message is better than hundreds.
fn start(args: &Args, settings: Settings) -> Outcome {
    let sweeps = parse(&args.sources()?)?;
    let most = args.ranks.ranks.map_or(run::MOST_RANKS as usize, |ranks| ranks as usize);
    let obstacle = |point: &Point| args.local_obstacle(point, most, &settings);
    if args.dry_run {
        dry_run::list(&sweeps, &settings, obstacle);
        return Ok(ExitCode::SUCCESS);
    }
    let points = sweeps.iter().flat_map(|sweep| &sweep.points);
    let obstacles = Vec::from_iter(points.clone().map(obstacle));
    let runnable = points.zip(&obstacles).filter(|(_, obstacle)| obstacle.is_none());
    let Some(needed) = runnable.map(|(point, _)| point.ranks).max() else {
        let mut reasons = obstacles.into_iter().flatten();
        let output = Output::new(&args.out, &sweeps, None)?;
        return run_all(&sweeps, Some(output), |_| Ok(reasons.next().map(Verdict::Skipped)));
    };
    if let Some(path) = args.files.iter().find(|path| !path.is_file()) {
        return Err(
            format!("{} is not a regular file, which a rank could read", path.display()).into()
        );
    }
    output::make_folder(&args.out)?;
    args.ranks.start(args.ranks.to_start().unwrap_or(needed))
}

/// Takes part in a job. Only rank 0 reads and writes files, so the hosts need share none.
fn join(args: &Args, settings: Settings) -> Outcome {
    let world = Communicator::from_env()?;
    let (rank, ranks) = (world.rank(), world.size());
    let prepare = || {
        let sources = args.sources()?;
        Ok::<_, String>((Output::new(&args.out, &parse(&sources)?, None)?, sources))
    };
    let prepared = (rank == 0).then(prepare).transpose();
    let mut shared = match &prepared {
        Ok(Some((_, sources))) => serde_json::to_vec(sources)?,
        _ => Vec::new(),
    };
    world.broadcast_bytes(&mut shared, 0)?;
    let output = prepared?.map(|(output, _)| output);
    if shared.is_empty() {
        // Rank 0 says why, and fails the job. A failure here could get it killed before that.
        return Ok(ExitCode::SUCCESS);
    }
    let sweeps = parse(&serde_json::from_slice::<Vec<Source>>(&shared)?)?;
    let mut session = Session::new(world, settings.clone())?;
    let outcome = run_all(&sweeps, output, |point| {
        let obstacle = match args.ranks.as_rank && point.ranks > ranks {
            // The lack of memory may be why fewer ranks were started.
            true => args.local_obstacle(point, ranks, &settings),
            false => args.job_obstacle(point, ranks),
        };
        match obstacle {
            Some(reason) => Ok(Some(Verdict::Skipped(reason))),
            None => session.run(point).map_err(|error| format!("rank {rank}: {error}").into()),
        }
    })?;
    session.end().map(|()| outcome)
}

/// Gets each point's verdict in turn. The process that has the `output` learns them all.
fn run_all(
    sweeps: &[Sweep],
    mut output: Option<Output>,
    mut judge: impl FnMut(&Point) -> Result<Option<Verdict>, Box<dyn Error>>,
) -> Outcome {
    for sweep in sweeps {
        output.iter_mut().for_each(|output| output.begin_sweep(sweep));
        for point in &sweep.points {
            output.iter().for_each(|output| output.begin_point(point));
            if let (Some(verdict), Some(output)) = (judge(point)?, &mut output) {
                output.write(sweep, point, &verdict)?;
            }
        }
    }
    output.map_or(Ok(ExitCode::SUCCESS), Output::end)
}
