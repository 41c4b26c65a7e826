//! The options of `collrs bench`, and the cases that they ask for.

use super::suite::Suite;
use crate::run;
use crate::runner::case::{Case, Operation};
use crate::runner::data;
use crate::runner::library::{Library, Names};
use crate::runner::options::{List, list, parse_size, settings};
use crate::runner::ranks::Ranks;
use clap::ValueEnum;
use collrs::internal::config::{self, environment};
use collrs::{DataType, ReduceOp};
use std::rc::Rc;
use std::time::Duration;

const DETAILS: &str = "\
The suites' defaults:
  sizes                  allreduce; 8 to 32M, by 2
  adaptive               allreduce and broadcast; 64 to 256M, by 2
  algorithms             allreduce and broadcast; 64 to 16M, by 4
  roots                  broadcast and reduce; 64 to 16M, by 4
  tuning                 all operations; 64 to 16M, by 4
  the others             allreduce and broadcast; 64K to 64M, by 4; and these values:
    chunk                8K, 32K, 128K, 512K, 2M
    staging              256K, 1M, 4M, 16M
    depth, cluster       1, 2, 4, 8
    grid                 1, 4, 16, 64, 256, 1024

The JSON document, whose version does not rise for new fields:
  format, version        collrs-bench and 1
  collrs, ranks, job     The version of collrs; the rank count; the hosts, in words
  memory, root           heap, mapped or cuda; --root, or null
  against                The other library and the version that it reports, or null
  rows                   One for each variant of each call, with these fields:
    suite, variant       What was compared
    operation, type, reduction, in_place, bytes, count
                         The call
    algorithm            What it ran; null for sendrecv and in another library
    calls, time_us, ratio, algorithm_gb_per_s, bus_gb_per_s, wrong
                         How many calls were timed, and what was found";

/// Time collectives over a range of sizes, and check their results.
///
/// With -n this starts its own ranks. Without, it is one rank of the job that launched it. A time
/// is the slowest rank's median over calls made back to back.
#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
#[command(mut_arg("bind", |bind| bind.requires("ranks")))]
pub struct Args {
    #[command(flatten)]
    pub ranks: Ranks,

    /// What to set side by side; several suites have commas between them.
    ///
    /// A suite's variants take turns over five rounds in one job, each on a communicator of its
    /// own. A ratio is a variant's time over the first one's. Other settings come from the
    /// environment. The chunk size and the depth act only on algorithms of several rounds.
    #[arg(short, long, value_name = "LIST", default_value = "sizes", value_delimiter = ',')]
    #[arg(ignore_case = true)]
    pub suite: Vec<Suite>,

    /// The values for a suite that varies a setting, in the place of its own.
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub values: Vec<String>,

    /// Also time this library, which has NCCL's ABI, and give its time over collrs's.
    ///
    /// It needs the ABI of NCCL 2.13 or later. A bare name that is not in the current folder is
    /// searched for as dlopen does. Where the library has no all-to-all, gather or scatter, grouped
    /// sends and receives take their place, and an allreduce of one byte takes a barrier's.
    /// NVIDIA's library needs --device cuda.
    #[arg(long, value_name = "LIBRARY")]
    pub against: Option<String>,

    /// Where the buffers are. A host's ranks take its CUDA devices in turn.
    ///
    /// On CUDA, calls go on one stream, and a sample is at least 2 ms of them and one wait for that
    /// stream. The suites grid and cluster set COLLRS_CUDA_DIRECT=1, and need one host. This has
    /// run only on the project's test driver, never on a GPU.
    #[arg(long, default_value = "host", ignore_case = true)]
    pub device: Location,

    /// Take the buffers from collrsMemAllocHost, so that peers read them without a copy.
    #[arg(long)]
    pub mapped: bool,

    /// Operations, with commas between them, or `all`: allreduce, broadcast, reduce, allgather,
    /// reducescatter, alltoall, gather, scatter, sendrecv, barrier [default: allreduce, or the
    /// suite's].
    #[arg(short, long, value_name = "LIST")]
    #[arg(value_parser = |text: &str| list(text, Operation::value_variants()))]
    pub ops: Option<List<Operation>>,

    /// Element types, or `all`: i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, f8e4m3, f8e5m2.
    #[arg(short, long, value_name = "LIST", default_value = "f32")]
    #[arg(value_parser = |text: &str| list(text, data::TYPES))]
    pub types: List<DataType>,

    /// Reductions, or `all`: sum, prod, max, min, avg.
    #[arg(short, long, value_name = "LIST", default_value = "sum")]
    #[arg(value_parser = |text: &str| list(text, data::REDUCTIONS))]
    pub reductions: List<ReduceOp>,

    /// The first size, of a rank's larger buffer [default: 8, or the suite's].
    ///
    /// Each size is rounded to whole elements for each rank.
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    pub begin: Option<usize>,

    /// The size not to pass [default: 32M, or the suite's].
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    pub end: Option<usize>,

    /// What each size is multiplied by to give the next [default: 2, or the suite's].
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(2..))]
    pub factor: Option<u32>,

    /// Keep the root at this rank [default: each rank in turn, so that calls cannot run ahead].
    #[arg(long, value_name = "RANK")]
    pub root: Option<usize>,

    /// Use one buffer for input and output, except in alltoall and sendrecv.
    #[arg(long)]
    pub in_place: bool,

    /// About how long to time each row for.
    #[arg(long, value_name = "SECONDS", default_value = "0.05", value_parser = run::parse_seconds)]
    pub time: Duration,

    /// Print one JSON document instead of a table.
    #[arg(long)]
    pub json: bool,

    /// Also write that document to a file, for collrs report.
    #[arg(long, value_name = "FILE")]
    pub out: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Location {
    Host,
    Cuda,
}

impl Args {
    /// Every case of every suite, for a job of `ranks`.
    pub fn plan(&self, ranks: usize) -> Result<Vec<(Suite, Vec<Case>)>, String> {
        if let Some(root) = self.root.filter(|&root| root >= ranks) {
            return Err(format!("--root is {root}, but the last rank is {}", ranks - 1));
        }
        if self.mapped && self.device == Location::Cuda {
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
            let read = settings(&[(variable, value.clone())]);
            read.map_err(|error| format!("--values: {error}"))?;
        }
        match suite {
            Suite::Tuning if config::TUNING.find(&environment).is_none() => {
                Err("--suite tuning needs COLLRS_TUNING: a file that collrs tune wrote".into())
            }
            Suite::Roots if self.root.is_some() => Err("--suite roots takes no --root".into()),
            _ if suite.needs_kernels() && self.device != Location::Cuda => {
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

    pub fn memory(&self) -> &'static str {
        match self.device {
            Location::Cuda => "cuda",
            Location::Host if self.mapped => "mapped",
            Location::Host => "heap",
        }
    }

    /// The library of `--against`.
    pub fn rival(&self) -> Result<Option<Rc<Library>>, String> {
        let open = |path: &String| {
            Library::open(path, Names::Nccl)
                .map_err(|why| format!("cannot use --against {path}: {why}"))
        };
        self.against.as_ref().map(open).transpose()
    }

    /// The likeliest cause of another library's failure.
    pub fn hint(&self) -> &'static str {
        let on_host = self.against.is_some() && self.device == Location::Host;
        if on_host {
            "; a library that needs a GPU, as NVIDIA's does, needs --device cuda"
        } else {
            ""
        }
    }
}
