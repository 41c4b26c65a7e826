//! `collrs report`: draws results and statistics on one HTML page.
//!
//! `read` turns files into the `model`'s curves, `chart` draws those, and `page` lays them out.

mod chart;
mod model;
mod page;
mod read;
mod text;
mod traffic;

use crate::text::{Outcome, check_files, read_text, say};
use model::Report;
use read::Refusal;
use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const DETAILS: &str = "\
The page has latency and bus bandwidth against size, on logarithmic axes, with the numbers beneath.
It has no script. Rows with wrong results are listed, and not drawn.

  collrs bench    A section for each suite and job. Files of the same job share figures, so that two
                  runs can be compared.
  collrs sweep    A section for each rank count. Simulated rows are dashed, and skipped rows are
                  listed with their reasons.
  benches/peers   A section for each suite and kind of input, with the medians of the rounds.
  COLLRS_STATS    Each communicator's traffic from rank to rank.

A folder stands for its .json and .jsonl files. An SVG has colours for light and dark pages.";

/// Draw results on one HTML page, which needs no other file.
///
/// It reads the JSON of collrs bench and of benches/peers, the JSON Lines of collrs sweep, and the
/// files that COLLRS_STATS writes.
#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Args {
    /// The files, of up to 256 MiB each, or folders of them; - is standard input.
    #[arg(value_name = "RESULTS", required = true)]
    files: Vec<PathBuf>,

    /// The page; - is standard output. A name that ends in .svg gets the first figure alone.
    #[arg(long, value_name = "FILE", default_value = "report.html")]
    out: PathBuf,

    /// The page's title.
    #[arg(long, default_value = "collrs report")]
    title: String,

    /// Keep only the figures whose section and heading have all of these words.
    #[arg(long, value_name = "WORDS")]
    only: Option<String>,
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(wanted))
}

/// Each file once, and whether the user named it.
fn files(paths: &[PathBuf]) -> Result<Vec<(PathBuf, bool)>, String> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            let entries = path.read_dir().and_then(|all| all.map(|it| Ok(it?.path())).collect());
            let mut found: Vec<PathBuf> =
                entries.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
            found.retain(|it| has_extension(it, "json") || has_extension(it, "jsonl"));
            if found.is_empty() {
                return Err(format!("{} has no .json or .jsonl file", path.display()));
            }
            found.sort();
            files.extend(found.into_iter().map(|path| (path, false)));
        } else if has_extension(path, "tsv") && path.with_extension("jsonl").exists() {
            // A sweep writes the same rows to both.
            files.push((path.with_extension("jsonl"), true));
        } else {
            files.push((path.clone(), true));
        }
    }
    let mut seen = HashSet::new();
    files.retain(|(path, _)| seen.insert(path.canonicalize().unwrap_or(path.clone())));
    Ok(files)
}

pub fn main(args: Args) -> Outcome {
    let mut report = Report::default();
    let out = args.out.canonicalize().ok();
    let files = files(&args.files)?;
    check_files(files.iter().map(|file| file.0.as_path()))?;
    for (path, named) in files {
        let name = if path == Path::new("-") {
            "standard input".into()
        } else {
            path.display().to_string()
        };
        if out.is_some() && out == path.canonicalize().ok() {
            return Err(format!("--out would overwrite {name}").into());
        }
        match read::add(&mut report, &name, &read_text(&path)?) {
            Ok(()) => report.files.push(name),
            Err(Refusal::Foreign(why)) if !named => say(format_args!("left out: {name} {why}")),
            Err(Refusal::Foreign(why) | Refusal::Bad(why)) => Err(format!("{name} {why}"))?,
            Err(Refusal::Statistics(error)) => Err(error)?,
        }
    }
    if report.files.is_empty() {
        return Err("none of the files holds results".into());
    }
    if let Some(words) = &args.only {
        report.keep(words);
        if report.sections.is_empty() {
            return Err(format!("no figure has the words {words:?}").into());
        }
    }
    let text = if has_extension(&args.out, "svg") {
        let section = report.sections.first().ok_or("a picture needs timings")?;
        chart::picture(section, &section.figures[0])?
    } else {
        page::render(&report, &args.title)?
    };
    if args.out == Path::new("-") {
        std::io::stdout().write_all(text.as_bytes())?;
    } else {
        let name = args.out.display();
        std::fs::write(&args.out, text).map_err(|error| format!("cannot write {name}: {error}"))?;
        say(format_args!("wrote {name}"));
    }
    Ok(ExitCode::SUCCESS)
}
