//! `collrs bench`: times collectives through the C ABI, and checks their results.

mod args;
mod benchmark;
pub mod results;
mod suite;
mod table;

pub use args::Args;

use crate::runner::{buffers, options};
use crate::text::Outcome;
use std::process::ExitCode;

pub fn main(args: Args) -> Outcome {
    let Some(ranks) = args.ranks.to_start() else {
        return benchmark::run(&args).map(|()| ExitCode::SUCCESS);
    };
    // One error here is better than one from every rank.
    buffers::size_for(args.plan(ranks)?.iter().flat_map(|part| &part.1), ranks)?;
    collrs::internal::tuning::load(&options::settings(&[])?)?;
    args.rival()?;
    args.ranks.start(ranks)
}
