//! The kinds of file that a report reads. Each has only the fields that are drawn.

use super::model::{Point, Report, Source};
use crate::bench::results;
use crate::runner::case::Operation;
use crate::runner::options::list;
use crate::text::{self, counted};
use clap::ValueEnum;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::error::Category;
use std::collections::BTreeMap;

const SWEEP: (&str, u64) = ("collrs-sweep", 1);
const PEERS_VERSION: u64 = 1;

/// A text completes a sentence that starts with the file's name.
pub enum Refusal {
    /// It is some other kind of file.
    Foreign(String),
    Bad(String),
    Statistics(collrs::Error),
}

type Result<T = ()> = std::result::Result<T, Refusal>;

/// What tells the kinds apart.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Heading {
    format: Option<String>,
    version: Option<serde_json::Value>,
    libraries: Option<IgnoredAny>,
    statistics: Option<IgnoredAny>,
}

/// One value, several in a row, or an array of them.
fn values<T: DeserializeOwned>(text: &str) -> Result<Vec<T>> {
    let values = match text.trim_start().starts_with('[') {
        true => serde_json::from_str(text),
        false => serde_json::Deserializer::from_str(text).into_iter().collect(),
    };
    values.map_err(|error: serde_json::Error| match error.classify() {
        Category::Eof => Refusal::Bad(format!("is cut short: {error}")),
        Category::Data => Refusal::Bad(format!("does not hold valid results: {error}")),
        _ => Refusal::Bad(format!(
            "is not JSON: {error}; give what bench --out wrote, or a sweep's .jsonl"
        )),
    })
}

/// Adds the file called `file`, which holds `text`.
pub fn add(report: &mut Report, file: &str, text: &str) -> Result {
    let headings = values::<Heading>(text)?;
    let first = headings.first().ok_or(Refusal::Foreign("is empty".into()))?;
    let expect = |version: u64| match headings.iter().find(|it| {
        it.format != first.format || it.version.as_ref().is_none_or(|own| *own != version)
    }) {
        None => Ok(()),
        Some(odd) if odd.format != first.format => {
            Err(Refusal::Bad("mixes kinds of results; give each in a file of its own".into()))
        }
        Some(Heading { version: own, .. }) => Err(Refusal::Bad(format!(
            "has version {}; this collrs reads version {version}",
            own.clone().unwrap_or_default()
        ))),
    };
    match first.format.as_deref() {
        Some(results::FORMAT) => {
            expect(results::VERSION)?;
            values::<Bench>(text)?.into_iter().for_each(|bench| bench.add(report, file));
        }
        Some(format) if format == SWEEP.0 => {
            expect(SWEEP.1)?;
            values::<SweepRow>(text)?.into_iter().try_for_each(|row| row.add(report, file))?;
        }
        None if first.libraries.is_some() => {
            expect(PEERS_VERSION)?;
            values::<Peers>(text)?.into_iter().try_for_each(|peers| peers.add(report, file))?;
        }
        None if first.statistics.is_some() => {
            report.statistics.add(file, text).map_err(Refusal::Statistics)?
        }
        _ => {
            let kinds = "bench, sweep, benches/peers or COLLRS_STATS";
            return Err(Refusal::Foreign(format!("is not a file of {kinds}")));
        }
    }
    Ok(())
}

/// A time that a logarithmic axis can show.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
struct Microseconds(f64);

impl TryFrom<f64> for Microseconds {
    type Error = String;

    fn try_from(time: f64) -> std::result::Result<Self, String> {
        let possible = (1e-6..=1e15).contains(&time).then_some(Self(time));
        possible.ok_or_else(|| format!("{time:?} microseconds is not the time of a call"))
    }
}

/// The words that are there, with spaces between them.
fn words<const N: usize>(all: [Option<&str>; N]) -> String {
    Vec::from_iter(all.into_iter().flatten()).join(" ")
}

#[derive(Deserialize)]
struct Bench {
    collrs: String,
    job: String,
    memory: String,
    root: Option<usize>,
    rows: Vec<BenchRow>,
}

#[derive(Deserialize)]
struct BenchRow {
    suite: String,
    variant: String,
    operation: String,
    #[serde(rename = "type")]
    data_type: Option<String>,
    reduction: Option<String>,
    in_place: bool,
    bytes: u64,
    algorithm: Option<String>,
    time_us: Microseconds,
    bus_gb_per_s: f64,
    wrong: u64,
}

impl Bench {
    fn add(self, report: &mut Report, file: &str) {
        if self.rows.is_empty() {
            report.remarks.push(format!("{file} has no rows."));
        }
        let facts = [format!("collrs {}", self.collrs)];
        let memory = (self.memory != "heap").then(|| format!("in {} memory", self.memory));
        let root = self.root.map(|root| format!("with root {root}"));
        for row in self.rows {
            let subject = match &row.suite[..] {
                "sizes" => "Sizes",
                "algorithms" => "Algorithms",
                "roots" => "Roots",
                "adaptive" => "The adaptive choice",
                "chunk" => "Chunk size",
                "staging" => "Staging size",
                "depth" => "Pipeline depth",
                "tuning" => "Tuning",
                "grid" => "Grid size",
                "cluster" => "Cluster size",
                other => other,
            };
            let (operation, place) = (Some(&row.operation[..]), row.in_place.then_some("in place"));
            let call =
                words([operation, row.data_type.as_deref(), row.reduction.as_deref(), place]);
            let figure = report.figure(&format!("{subject}: {}", self.job), &facts, &call);
            let name = words([Some(&row.variant), memory.as_deref(), root.as_deref()]);
            let BenchRow { bytes, algorithm, time_us, bus_gb_per_s, wrong, .. } = row;
            if wrong > 0 {
                let elements = counted(wrong as usize, "wrong element");
                figure.wrong.push(format!("{name}, {}: {elements}", text::bytes(bytes)));
            } else {
                let source = Source { name, file: file.into(), simulated: None };
                figure.add(source, Point { bytes, time_us: time_us.0, bus_gb_per_s, algorithm });
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Skipped,
    Wrong,
}

#[derive(Deserialize)]
struct SweepRow {
    label: Option<String>,
    operation: String,
    #[serde(rename = "type")]
    data_type: String,
    mesh: Option<String>,
    mask: Option<String>,
    group: Option<String>,
    ranks: usize,
    source: Option<usize>,
    target: Option<usize>,
    bytes: Option<u64>,
    status: Status,
    reason: Option<String>,
    simulated: bool,
    machine: Option<String>,
    algorithm: Option<String>,
    time_us_p50: Option<Microseconds>,
    bus_gb_per_s_p50: Option<f64>,
}

impl SweepRow {
    fn add(self, report: &mut Report, file: &str) -> Result {
        let pair = self.source.zip(self.target).map(|(from, to)| format!("rank {from} to {to}"));
        let grid = self.mask.zip(self.mesh).map(|(mask, mesh)| format!("{mask} of {mesh}"));
        let parts = [self.label, pair.clone().or(self.group), grid.filter(|_| pair.is_none())];
        let parts = parts.into_iter().flatten().filter(|part| !part.is_empty());
        let name = Vec::from_iter(parts).join("; ");
        let (section, facts) =
            (format!("Sweep: {}", counted(self.ranks, "rank")), ["median of the runs".into()]);
        let title = format!("{} {}", self.operation, self.data_type);
        let figure = report.figure(&section, &facts, &title);
        let at = self.bytes.map_or(name.clone(), |it| format!("{name}, {}", text::bytes(it)));
        let note = |usual: &str| format!("{at}: {}", self.reason.as_deref().unwrap_or(usual));
        match (self.status, self.bytes, self.time_us_p50, self.bus_gb_per_s_p50) {
            (Status::Skipped, ..) => figure.skipped.push(note("no reason is given")),
            (Status::Wrong, ..) => figure.wrong.push(note("wrong results")),
            (Status::Ok, Some(bytes), Some(Microseconds(time_us)), Some(bus_gb_per_s)) => {
                let simulated = self.simulated.then(|| self.machine.unwrap_or_default());
                let point = Point { bytes, time_us, bus_gb_per_s, algorithm: self.algorithm };
                figure.add(Source { name, file: file.into(), simulated }, point);
            }
            (Status::Ok, ..) => {
                let needed = "bytes, time_us_p50 or bus_gb_per_s_p50";
                return Err(Refusal::Bad(format!("has an \"ok\" row without {needed}: {at:?}")));
            }
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Peers {
    suite: String,
    machine: Host,
    libraries: BTreeMap<String, String>,
    ranks: Option<std::num::NonZeroUsize>,
    link_mbit: Option<u64>,
    #[serde(default)]
    measurements: Vec<Measurement>,
}

#[derive(Deserialize)]
struct Host {
    cpu: String,
    cpus: usize,
}

#[derive(Deserialize)]
struct Measurement {
    column: String,
    operation: String,
    size: u64,
    rewritten: bool,
    microseconds: Microseconds,
}

impl Peers {
    fn add(mut self, report: &mut Report, file: &str) -> Result {
        let suite = &self.suite;
        if self.measurements.is_empty() {
            report.remarks.push(format!("{file} ({suite}) has no times against size to draw."));
            return Ok(());
        }
        let ranks = self.ranks.ok_or(Refusal::Bad("has measurements, and no \"ranks\"".into()))?;
        let mut facts =
            vec![format!("{}, {}", self.machine.cpu, counted(self.machine.cpus, "core"))];
        facts.extend(self.link_mbit.map(|rate| format!("links of {rate} Mbit/s")));
        facts.extend(self.libraries.into_iter().filter(|it| it.0 != "collrs").map(|it| it.1));
        facts.push("median of the rounds".into());
        // A figure's first curve stands out.
        self.measurements.sort_by_key(|it| !matches!(&it.column[..], "collrs" | "adaptive"));
        for Measurement { column, operation, size, rewritten, microseconds } in self.measurements {
            // An operation may have a suffix, such as `-inplace`.
            let base = operation.split('-').next().unwrap_or("").replace("allpairs", "alltoall");
            let known = list(&base, Operation::value_variants()).ok().filter(|all| all.len() == 1);
            let unknown = || Refusal::Bad(format!("has an unknown operation, {operation:?}"));
            // A pattern has no bandwidth.
            let factor = match suite == "patterns" {
                true => 0.0,
                false => known.ok_or_else(unknown)?[0].bus_factor(ranks.get()),
            };
            let name = match &column[..] {
                "openmpi" => "Open MPI".into(),
                "mpich" => "MPICH".into(),
                "ucc" => "UCC".into(),
                "oneccl" => "oneCCL".into(),
                "impi" => "Intel MPI".into(),
                _ => column,
            };
            let input = if rewritten { "rewritten" } else { "kept" };
            let section =
                format!("Peers, {suite}: {}, input {input}", counted(ranks.get(), "rank"));
            let (time_us, source) =
                (microseconds.0, Source { name, file: file.into(), simulated: None });
            let bus_gb_per_s = factor * size as f64 / time_us / 1e3;
            let point = Point { bytes: size, time_us, bus_gb_per_s, algorithm: None };
            report.figure(&section, &facts, &operation).add(source, point);
        }
        Ok(())
    }
}
