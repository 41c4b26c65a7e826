//! `collrs timer`: one rank of a comparison between libraries. `benches/peers` starts it under each
//! library's own launcher, and scores what it prints.

mod cell;
mod distance;
mod methods;
mod patterns;
mod program;

use crate::run::parse_seconds;
use crate::runner::communicator::Communicator;
use crate::runner::library::{Library, Names};
use crate::runner::timing::now;
use crate::text::{Outcome, print_result};
use cell::Cell;
use methods::{Method, Timer};
use serde_json::json;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

/// Check and time calls or patterns of calls in one library, as a rank of the job that launched this.
///
/// Rank 0 prints JSON lines.
#[derive(clap::Args)]
pub struct Args {
    method: Method,

    /// An operation on f32, or a pattern, with its size: NAME:BYTES.
    #[arg(value_name = "CELL", required = true)]
    cells: Vec<String>,

    /// A libcollrs.so, or an adapter of benches/adapters [default: the library in this program].
    #[arg(long)]
    library: Option<String>,

    /// About how long to time each cell for.
    #[arg(long, value_name = "SECONDS", default_value = "0.02", value_parser = parse_seconds)]
    time: Duration,

    /// Whether to write an operation's input anew before each call. A pattern always does.
    #[arg(long, value_name = "LIST", default_value = "false", value_delimiter = ',')]
    rewrite: Vec<bool>,

    /// Take an operation's buffers from the library's allocator.
    #[arg(long)]
    mapped: bool,

    /// A file through which two pinned ranks time a cache line, around each measurement.
    #[arg(long, value_name = "FILE")]
    line: Option<PathBuf>,
}

pub fn main(args: Args) -> Outcome {
    let library = match &args.library {
        Some(path) => {
            Library::open(path, Names::Collrs).map_err(|why| format!("cannot use {path}: {why}"))?
        }
        None => Library::own(),
    };
    let began = now();
    let world = Communicator::from_env(library.clone())?;
    let cells = args.cells.iter().map(|text| Cell::parse(text, world.size()));
    let cells = cells.collect::<Result<Vec<_>, _>>()?;
    let line = args.line.map(|path| distance::Line::map(&world, &path)).transpose()?;
    let mut timer = Timer::new(&world, &cells, args.mapped, args.time, line)?;
    let mut records = timer.run(args.method, &cells, &args.rewrite, began)?;

    let version = library.description.clone().unwrap_or(format!("collrs {}", library.version()?));
    records.push(json!({"version": version}));
    if world.rank() == 0 {
        print_result(&String::from_iter(records.iter().map(|record| format!("{record}\n"))))?;
    }
    world.destroy()?;
    Ok(ExitCode::SUCCESS)
}
