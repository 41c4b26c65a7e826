//! `collrs explain`: the algorithm that a call would get, why, and its schedule.

use crate::text::{Outcome, print_result};
use collrs::internal::config::{Settings, parse_size};
use collrs::internal::explain::{Request, explain};

/// Say which algorithm a call would get and why, and print its schedule.
///
/// The job is only described: nothing is started. COLLRS_ALGO, COLLRS_DETERMINISTIC,
/// COLLRS_TRANSPORT, COLLRS_CHUNK_SIZE and COLLRS_TUNING count as they would in the job.
#[derive(clap::Args)]
pub struct Args {
    /// allreduce, broadcast, reduce, allgather, reducescatter, alltoall, gather, scatter or
    /// barrier.
    #[arg(short = 'o', long, visible_alias = "op", default_value = "allreduce")]
    operation: String,

    /// The count times the element size, such as 64K; where a buffer has a block for each rank, one
    /// block.
    #[arg(short = 'b', long, default_value = "1M", value_parser = size)]
    bytes: usize,

    /// The element type of a reduction.
    #[arg(short = 't', long = "type", value_name = "TYPE", default_value = "f32")]
    dtype: String,

    /// The operator of a reduction.
    #[arg(long, default_value = "sum")]
    operator: String,

    /// How many ranks; on one host, unless --hosts says otherwise.
    #[arg(short = 'n', long, required_unless_present = "hosts")]
    ranks: Option<usize>,

    /// Ranks on each host (7+8, or 8x4 for eight hosts of four), or each rank's host (a,b,a,b).
    #[arg(long)]
    hosts: Option<String>,

    /// Cores on each host [default: one for each rank].
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    cores: Option<u32>,

    /// The speed that the network interfaces report [default: unknown].
    #[arg(long, value_name = "MBIT/S", value_parser = clap::value_parser!(u64).range(1..))]
    link_speed: Option<u64>,

    /// The rank whose schedule to print.
    #[arg(long, default_value_t = 0)]
    rank: usize,

    /// The root of a broadcast, reduce, gather or scatter.
    #[arg(long, default_value_t = 0)]
    root: usize,
}

pub fn main(args: Args) -> Outcome {
    let request = Request {
        operation: &args.operation,
        bytes: args.bytes,
        dtype: &args.dtype,
        operator: &args.operator,
        ranks: args.ranks,
        hosts: args.hosts.as_deref(),
        cores: args.cores.map(|cores| cores as usize),
        link_megabits: args.link_speed,
        rank: args.rank,
        root: args.root,
    };
    print_result(&explain(&request, &Settings::from_env()?)?.to_string())
}

fn size(text: &str) -> Result<usize, &'static str> {
    parse_size(text).ok_or("expected bytes, such as 4096, 64K, 4M or 1G")
}
