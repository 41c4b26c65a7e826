//! `collrs bench`: times collectives through the C ABI, and checks their results.

mod case;
mod data;
mod library;
mod measure;
mod output;

use crate::{Outcome, run, say};
use case::{Case, Operation};
use clap::ValueEnum;
use collrs::{DataType, ReduceOp};
use library::{Buffers, Communicator};
use output::{Output, Row};
use std::fmt::Display;
use std::process::ExitCode;
use std::time::Duration;

/// Time collectives over a range of sizes, and check their results.
///
/// With -n this starts its own ranks. Without, it is one rank of the job that launched it. A time
/// is the slowest rank's median over calls made back to back.
#[derive(clap::Args)]
pub struct Args {
    /// Start this many ranks on this host.
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=run::MOST_RANKS))]
    ranks: Option<u32>,

    /// Pin each rank to one core.
    #[arg(long, requires = "ranks")]
    bind: bool,

    /// Marks a rank that -n started.
    #[arg(long, hide = true)]
    as_rank: bool,

    /// Operations, with commas between them, or `all`: allreduce, broadcast, reduce, allgather,
    /// reducescatter, alltoall, gather, scatter, sendrecv, barrier.
    #[arg(short, long, value_name = "LIST", default_value = "allreduce")]
    #[arg(value_parser = |text: &str| list(text, Operation::value_variants()))]
    ops: List<Operation>,

    /// Element types, or `all`: i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, f8e4m3, f8e5m2.
    #[arg(short, long, value_name = "LIST", default_value = "f32")]
    #[arg(value_parser = |text: &str| list(text, data::TYPES))]
    types: List<DataType>,

    /// Reductions, or `all`: sum, prod, max, min, avg.
    #[arg(short, long, value_name = "LIST", default_value = "sum")]
    #[arg(value_parser = |text: &str| list(text, data::REDUCTIONS))]
    reductions: List<ReduceOp>,

    /// The first size, of a rank's larger buffer.
    #[arg(short, long, value_name = "SIZE", default_value = "8", value_parser = parse_size)]
    begin: usize,

    /// The size not to pass [default: 32M, or the first size if that is more].
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    end: Option<usize>,

    /// What each size is multiplied by to give the next.
    #[arg(short, long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..))]
    factor: u32,

    /// Keep the root at this rank [default: each rank in turn, so that calls cannot run ahead].
    #[arg(long, value_name = "RANK")]
    root: Option<usize>,

    /// Use one buffer for input and output, where the operation allows it.
    #[arg(long)]
    in_place: bool,

    /// About how long to time each row for.
    #[arg(long, value_name = "SECONDS", default_value = "0.05", value_parser = run::parse_seconds)]
    time: Duration,

    /// Print one JSON document instead of a table.
    #[arg(long)]
    json: bool,
}

/// Under its own name, clap would take a `Vec` for an option that repeats.
type List<T> = Vec<T>;

fn list<T: Copy + Display>(text: &str, known: &[T]) -> Result<List<T>, String> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(known.to_vec());
    }
    let find = |name: &str| {
        let plain = name.trim().replace(['-', '_'], "").to_lowercase();
        known.iter().copied().find(|value| value.to_string() == plain).ok_or_else(|| {
            let names: Vec<_> = known.iter().map(T::to_string).collect();
            format!("{name:?} is not one of {}", names.join(", "))
        })
    };
    text.split(',').map(find).collect()
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let size = collrs::config::parse_size(text).filter(|&size| size > 0);
    size.ok_or("expected a size of one byte or more, such as 8, 64K or 128M")
}

impl Args {
    /// Every row to measure, for a job of `ranks`.
    fn cases(&self, ranks: usize) -> Result<Vec<Case>, String> {
        let (begin, end) = (self.begin, self.end.unwrap_or(self.begin.max(32 << 20)));
        if begin > end {
            return Err(format!("--begin is {begin} bytes, which is past --end, {end}"));
        }
        if let Some(root) = self.root.filter(|&root| root >= ranks) {
            return Err(format!("--root is {root}, but the last rank is {}", ranks - 1));
        }
        let sizes = std::iter::successors(Some(begin), |size| {
            size.checked_mul(self.factor as usize).filter(|&next| next <= end)
        });
        let mut cases = Vec::new();
        for &operation in &self.ops {
            for &data_type in &self.types {
                for &reduction in &self.reductions {
                    for size in sizes.clone() {
                        let case = Case::new(operation, data_type, reduction, size, ranks);
                        let case = if self.in_place { case.in_place() } else { case };
                        // Small sizes round to the same count, and some choices do not apply.
                        if !cases.contains(&case) {
                            cases.push(case);
                        }
                    }
                }
            }
        }
        Ok(cases)
    }
}

/// The size of each of a rank's two buffers, if this host has the memory for `local_ranks`.
fn buffer_size(cases: &[Case], local_ranks: usize) -> Result<usize, String> {
    let size = cases.iter().map(Case::size).max().unwrap_or(0);
    let system = rustix::system::sysinfo();
    let memory = u128::from(system.totalram) * u128::from(system.mem_unit);
    let needed = 2 * size as u128 * local_ranks as u128;
    if needed > memory {
        let (needed, memory) = (needed >> 20, memory >> 20);
        return Err(format!(
            "the buffers need {needed} MiB, and this host has {memory}: lower --end"
        ));
    }
    Ok(size)
}

pub fn main(args: Args) -> Outcome {
    if let Some(ranks) = args.ranks.filter(|_| !args.as_rank) {
        // One error here is better than one from every rank.
        buffer_size(&args.cases(ranks as usize)?, ranks as usize)?;
        return run::main(run::Args::of_this_command("--as-rank", ranks, args.bind)?);
    }
    let mut comm = Communicator::from_env()?;
    let (rank, ranks) = (comm.rank(), comm.size());
    if ranks == 1 && !args.as_rank {
        say("this is the only rank; pass -n, or start the command with a launcher");
    }
    let cases = args.cases(ranks)?;
    let mut buffers = Buffers::new(buffer_size(&cases, 1)?)?;
    let mut output = (rank == 0).then(|| Output::begin(args.json, ranks, args.root)).transpose()?;
    let mut wrong_rows = 0;
    for case in &cases {
        let measured = measure::measure(&mut comm, case, &mut buffers, args.root, args.time);
        let measured = measured.map_err(|error| format!("rank {rank}: {error}"))?;
        wrong_rows += usize::from(measured.wrong > 0);
        if let Some(output) = &mut output {
            output.row(Row::new(case, &measured))?;
        }
    }
    comm.destroy()?;
    if let Some(output) = output {
        output.end()?;
        if wrong_rows > 0 {
            return Err(format!("{wrong_rows} of {} rows had wrong results", cases.len()).into());
        }
    }
    Ok(ExitCode::SUCCESS)
}
