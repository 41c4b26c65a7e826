//! `collrs stats`: merges the files that `COLLRS_STATS` writes.

use crate::text::{Outcome, check_files, print_result, read_text};
use collrs::internal::JobStatistics;
use std::path::PathBuf;

/// Merge statistics files, and show the totals, the traffic between ranks and the straggler.
///
/// A job writes them, one for each rank and communicator, when COLLRS_STATS gives a path such as
/// stats.%r.json.
#[derive(clap::Args)]
pub struct Args {
    /// The files, of up to 256 MiB each; - is standard input.
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    /// Print the merged statistics as JSON, in place of the report.
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Outcome {
    check_files(args.files.iter().map(PathBuf::as_path))?;
    let mut job = JobStatistics::default();
    for path in &args.files {
        job.add(&path.display().to_string(), &read_text(path)?)?;
    }
    let text = if args.json { job.merged().to_json() } else { job.to_string() };
    print_result(&text)
}
