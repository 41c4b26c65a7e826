//! What is written about a point.

use super::point::Point;
use super::units::{joined, one_line};
use crate::runner::case::Operation;
use crate::runner::timing::percentile;
use serde::{Serialize, Serializer};
use std::collections::BTreeSet;

const FORMAT: &str = "collrs-sweep";
/// Rises when a field goes or changes its meaning.
const VERSION: u32 = 1;

pub struct Measured {
    /// For each run, the slowest rank's time.
    pub seconds: Vec<f64>,
    pub algorithms: Vec<String>,
    /// One run's payload over all ranks: sent, received, sent through shared memory, and over TCP.
    pub traffic: [u128; 4],
    /// Wrong elements over all ranks. A simulation has no results to check.
    pub wrong: Option<u64>,
}

pub enum Verdict {
    Measured(Measured),
    Skipped(String),
}

impl Measured {
    /// Where groups differ, their algorithms are joined by `+`.
    pub fn algorithm(&self) -> Option<String> {
        let names = BTreeSet::from_iter(self.algorithms.iter().map(String::as_str));
        Some(Vec::from_iter(names).join("+")).filter(|names| !names.is_empty())
    }

    pub fn is_wrong(&self) -> bool {
        self.wrong.is_some_and(|wrong| wrong > 0)
    }

    pub fn microseconds(&self) -> Summary {
        Summary::of(self.seconds.iter().map(|seconds| seconds * 1e6))
    }

    /// In GB/s, if a run counts as `bytes`.
    pub fn bandwidth(&self, bytes: f64) -> Summary {
        Summary::of(self.seconds.iter().map(|seconds| bytes / seconds.max(1e-9) / 1e9))
    }
}

/// The figures of [`Summary::NAMES`].
pub struct Summary(pub [f64; 7]);

impl Summary {
    const NAMES: [&str; 7] = ["p50", "p90", "p95", "p99", "mean", "min", "max"];

    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let at = |fraction| percentile(&values, fraction);
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        Self([at(0.5), at(0.9), at(0.95), at(0.99), mean, at(0.0), at(1.0)])
    }

    pub fn median(&self) -> f64 {
        self.0[0]
    }
}

/// The bytes that NCCL's bus bandwidth counts for one run.
pub fn bus_bytes(point: &Point) -> f64 {
    let case = point.case();
    case.size() as f64 * case.operation.bus_factor(case.ranks)
}

/// The bytes that accelerator-microbenchmarks counts.
pub fn upstream_bytes(point: &Point) -> f64 {
    let (input, group) = (point.input_bytes() as f64, point.grid.group_ranks() as f64);
    let first = point.grid.groups().next().unwrap_or_default();
    let peers =
        if first.iter().all(|rank| rank % 2 == 0) { 2.0 * (group - 1.0) } else { group - 2.0 };
    match point.operation {
        Operation::SendRecv => input,
        Operation::AllGather => input * peers,
        Operation::AllReduce => 2.0 * input * peers / group,
        _ => input * peers / group,
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Cell {
    Text(String),
    Whole(u128),
    Real(f64),
    Flag(bool),
}

fn text(text: impl ToString) -> Option<Cell> {
    Some(Cell::Text(text.to_string()))
}

fn whole(number: impl TryInto<u128>) -> Option<Cell> {
    number.try_into().ok().map(Cell::Whole)
}

/// Every row has every field, in the same order. One that does not apply is empty.
pub struct Row(Vec<(String, Option<Cell>)>);

impl Row {
    /// `machine` describes the simulated machine, if there is one.
    pub fn new(file: &str, point: &Point, verdict: &Verdict, machine: Option<&str>) -> Self {
        let (grid, size) = (&point.grid, point.input_bytes().max(point.output_bytes()));
        let (measured, status, reason) = match verdict {
            Verdict::Measured(it) => (Some(it), if it.is_wrong() { "wrong" } else { "ok" }, None),
            Verdict::Skipped(reason) => (None, "skipped", text(reason)),
        };
        let traffic = |index: usize| measured.and_then(|it| whole(it.traffic[index]));
        let cells = [
            ("format", text(FORMAT)),
            ("version", whole(VERSION)),
            ("file", text(file)),
            ("line", whole(point.line)),
            ("label", text(&point.label)),
            ("operation", text(point.operation)),
            ("type", text(point.data_type)),
            ("mesh", text(joined(&grid.shape))),
            ("mask", text(joined(&grid.mask()))),
            ("group", text(grid.group_name())),
            ("axes", whole(grid.axes.len())),
            ("group_ranks", whole(grid.group_ranks())),
            ("groups", whole(grid.group_count())),
            ("ranks", whole(grid.ranks())),
            ("op_dimension", point.op_dimension.as_ref().and_then(text)),
            ("matrix_dim", point.matrix_dim.and_then(whole)),
            ("source", point.pair.and_then(|[source, _]| whole(source))),
            ("target", point.pair.and_then(|[_, target]| whole(target))),
            ("input_bytes", whole(point.input_bytes())),
            ("bytes", whole(size)),
            ("status", text(status)),
            ("reason", reason),
            ("simulated", Some(Cell::Flag(machine.is_some()))),
            ("machine", machine.and_then(text)),
            ("algorithm", measured.and_then(Measured::algorithm).and_then(text)),
            ("runs", measured.filter(|_| machine.is_none()).and_then(|it| whole(it.seconds.len()))),
            ("wrong", measured.and_then(|it| whole(it.wrong?))),
            ("sent_bytes", traffic(0)),
            ("received_bytes", traffic(1)),
            ("shm_sent_bytes", traffic(2)),
            ("tcp_sent_bytes", traffic(3)),
        ];
        let mut cells = Vec::from_iter(cells.map(|(name, cell)| (name.to_owned(), cell)));
        for (quantity, summary) in [
            ("time_us", measured.map(Measured::microseconds)),
            ("algorithm_gb_per_s", measured.map(|it| it.bandwidth(size as f64))),
            ("bus_gb_per_s", measured.map(|it| it.bandwidth(bus_bytes(point)))),
            ("upstream_gb_per_s", measured.map(|it| it.bandwidth(upstream_bytes(point)))),
        ] {
            for (index, name) in Summary::NAMES.iter().enumerate() {
                let cell = summary.as_ref().map(|summary| Cell::Real(rounded(summary.0[index])));
                cells.push((format!("{quantity}_{name}"), cell));
            }
        }
        Self(cells)
    }

    pub fn tsv_header(&self) -> String {
        Vec::from_iter(self.0.iter().map(|(name, _)| name.as_str())).join("\t") + "\n"
    }

    pub fn tsv(&self) -> String {
        let cells = self.0.iter().map(|(_, cell)| match cell {
            None => String::new(),
            Some(Cell::Text(text)) => inert(text),
            Some(Cell::Whole(number)) => number.to_string(),
            Some(Cell::Real(number)) => number.to_string(),
            Some(Cell::Flag(flag)) => flag.to_string(),
        });
        Vec::from_iter(cells).join("\t") + "\n"
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, into: S) -> Result<S::Ok, S::Error> {
        into.collect_map(self.0.iter().map(|(name, cell)| (name, cell)))
    }
}

/// To seven significant digits.
fn rounded(number: f64) -> f64 {
    format!("{number:.6e}").parse().unwrap_or(number)
}

/// `text` as one cell that a spreadsheet will not take for a formula, or for a quoted field.
fn inert(text: &str) -> String {
    let is_live = text.trim_start().starts_with(['=', '+', '-', '@', '"', '\'']);
    format!("{}{}", if is_live { "'" } else { "" }, one_line(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate() {
        let summary = Summary::of([50.0, 10.0, 40.0, 20.0, 130.0].into_iter());
        assert_eq!(summary.0.map(rounded), [40.0, 98.0, 114.0, 126.8, 50.0, 10.0, 130.0]);
    }
}
