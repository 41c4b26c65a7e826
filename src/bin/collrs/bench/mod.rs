//! `collrs bench`: times collectives through the C ABI, and checks their results.

pub mod buffers;
pub mod case;
pub mod data;
mod device;
mod job;
pub mod library;
pub mod measure;
pub mod results;
pub mod suite;
mod table;

use crate::{run, text::Outcome};
use case::{Case, Operation};
use clap::ValueEnum;
use collrs::internal::config::{self, environment};
use collrs::{DataType, ReduceOp};
use std::fmt::Display;
use std::process::ExitCode;
use std::time::Duration;
use suite::Suite;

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

    /// What to set side by side; several suites have commas between them.
    #[arg(short, long, value_name = "LIST", default_value = "sizes", value_delimiter = ',')]
    #[arg(ignore_case = true)]
    suite: Vec<Suite>,

    /// The values for a suite that varies a setting, in the place of its own.
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    values: Vec<String>,

    /// Also time this library, which has NCCL's ABI, and give its time over collrs's.
    #[arg(long, value_name = "LIBRARY")]
    against: Option<String>,

    /// Where the buffers are. A host's ranks take its CUDA devices in turn.
    #[arg(long, default_value = "host", ignore_case = true)]
    device: Place,

    /// Take the buffers from collrsMemAllocHost, so that peers read them without a copy.
    #[arg(long)]
    mapped: bool,

    /// Operations, with commas between them, or `all`: allreduce, broadcast, reduce, allgather,
    /// reducescatter, alltoall, gather, scatter, sendrecv, barrier [default: allreduce, or the
    /// suite's].
    #[arg(short, long, value_name = "LIST")]
    #[arg(value_parser = |text: &str| list(text, Operation::value_variants()))]
    ops: Option<List<Operation>>,

    /// Element types, or `all`: i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, f8e4m3, f8e5m2.
    #[arg(short, long, value_name = "LIST", default_value = "f32")]
    #[arg(value_parser = |text: &str| list(text, data::TYPES))]
    types: List<DataType>,

    /// Reductions, or `all`: sum, prod, max, min, avg.
    #[arg(short, long, value_name = "LIST", default_value = "sum")]
    #[arg(value_parser = |text: &str| list(text, data::REDUCTIONS))]
    reductions: List<ReduceOp>,

    /// The first size, of a rank's larger buffer [default: 8, or the suite's].
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    begin: Option<usize>,

    /// The size not to pass [default: 32M, or the suite's].
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    end: Option<usize>,

    /// What each size is multiplied by to give the next [default: 2, or the suite's].
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(2..))]
    factor: Option<u32>,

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

    /// Also write that document to a file, for collrs report.
    #[arg(long, value_name = "FILE")]
    out: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Place {
    Host,
    Cuda,
}

/// Under its own name, clap would take a `Vec` for an option that repeats.
pub type List<T> = Vec<T>;

pub fn list<T: Copy + Display>(text: &str, known: &[T]) -> Result<List<T>, String> {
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

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let size = collrs::internal::config::parse_size(text).filter(|&size| size > 0);
    size.ok_or("expected a size of one byte or more, such as 8, 64K or 128M")
}

impl Args {
    /// Every case of every suite, for a job of `ranks`.
    fn plan(&self, ranks: usize) -> Result<Vec<(Suite, Vec<Case>)>, String> {
        if let Some(root) = self.root.filter(|&root| root >= ranks) {
            return Err(format!("--root is {root}, but the last rank is {}", ranks - 1));
        }
        if self.mapped && self.device == Place::Cuda {
            return Err("--mapped is host memory, and does not go with --device cuda".into());
        }
        if !self.values.is_empty() && !matches!(self.suite[..], [one] if one.variable().is_some()) {
            return Err("--values needs one --suite, which varies a setting".into());
        }
        let part = |&suite| Ok((self.check(suite)?, self.cases(suite, ranks)?));
        self.suite.iter().map(part).collect()
    }

    /// Gives `suite` back if it has what it needs.
    fn check(&self, suite: Suite) -> Result<Suite, String> {
        for (value, (variable, _)) in self.values.iter().zip(suite.variable().iter().cycle()) {
            let read = suite::settings(&[(variable, value.clone())]);
            read.map_err(|error| format!("--values: {error}"))?;
        }
        match suite {
            Suite::Tuning if config::TUNING.find(&environment).is_none() => {
                Err("--suite tuning needs COLLRS_TUNING: a file that collrs tune wrote".into())
            }
            Suite::Roots if self.root.is_some() => Err("--suite roots takes no --root".into()),
            _ if suite.needs_kernels() && self.device != Place::Cuda => {
                Err(format!("--suite {suite} needs --device cuda"))
            }
            _ => Ok(suite),
        }
    }

    fn cases(&self, suite: Suite, ranks: usize) -> Result<Vec<Case>, String> {
        let (first, last, factor) = suite.sizes();
        let begin = self.begin.unwrap_or(first.min(self.end.unwrap_or(last)));
        let (end, factor) = (self.end.unwrap_or(last.max(begin)), self.factor.unwrap_or(factor));
        if begin > end {
            return Err(format!("--begin is {begin} bytes, which is past --end, {end}"));
        }
        let sizes = std::iter::successors(Some(begin), |size| {
            size.checked_mul(factor as usize).filter(|&next| next <= end)
        });
        let operations = self.ops.as_deref().unwrap_or(suite.operations()).iter();
        let mut cases = Vec::new();
        for &operation in operations.filter(|it| suite != Suite::Roots || it.is_rooted()) {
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
        if cases.is_empty() {
            return Err("--suite roots needs broadcast, reduce, gather or scatter in --ops".into());
        }
        Ok(cases)
    }

    fn memory(&self) -> &'static str {
        match self.device {
            Place::Cuda => "cuda",
            Place::Host if self.mapped => "mapped",
            Place::Host => "heap",
        }
    }

    /// The likeliest cause of another library's failure.
    fn hint(&self) -> &'static str {
        let on_host = self.against.is_some() && self.device == Place::Host;
        if on_host {
            "; a library that needs a GPU, as NVIDIA's does, needs --device cuda"
        } else {
            ""
        }
    }
}

pub fn main(args: Args) -> Outcome {
    if let Some(ranks) = args.ranks.filter(|_| !args.as_rank) {
        // One error here is better than one from every rank.
        let plan = args.plan(ranks as usize)?;
        buffers::size_for(plan.iter().flat_map(|part| &part.1), ranks as usize)?;
        collrs::internal::tuning::load(&suite::settings(&[])?)?;
        args.against.as_deref().map(library::Library::open).transpose()?;
        return run::main(run::Args::of_this_command("--as-rank", ranks, args.bind)?);
    }
    job::run(&args).map(|()| ExitCode::SUCCESS)
}
