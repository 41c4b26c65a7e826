//! Results as a table, row by row, or as one JSON document.

use super::case::{Case, Operation};
use super::measure::Measured;
use serde::Serialize;
use std::io::{self, Write};

/// Rises when a field goes or changes its meaning.
const JSON_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Row {
    operation: String,
    #[serde(rename = "type")]
    data_type: Option<&'static str>,
    reduction: Option<&'static str>,
    in_place: bool,
    bytes: usize,
    count: usize,
    calls: usize,
    time_us: f64,
    algorithm_gb_per_s: f64,
    bus_gb_per_s: f64,
    wrong: u64,
}

impl Row {
    pub fn new(case: &Case, measured: &Measured) -> Self {
        let bandwidth = case.size() as f64 / measured.seconds / 1e9;
        Self {
            operation: case.operation.to_string(),
            data_type: (case.operation != Operation::Barrier).then(|| case.data_type.name()),
            reduction: case.reduction.map(|reduction| reduction.name()),
            in_place: case.in_place,
            bytes: case.size(),
            count: case.count,
            calls: measured.calls,
            time_us: measured.seconds * 1e6,
            algorithm_gb_per_s: bandwidth,
            bus_gb_per_s: bandwidth * case.operation.bus_factor(case.ranks),
            wrong: measured.wrong,
        }
    }
}

#[derive(Serialize)]
pub struct Document {
    version: u32,
    collrs: &'static str,
    ranks: usize,
    /// `None` if each rank took its turn.
    root: Option<usize>,
    rows: Vec<Row>,
}

pub enum Output {
    Table,
    Json(Document),
}

impl Output {
    pub fn begin(json: bool, ranks: usize, root: Option<usize>) -> io::Result<Self> {
        let collrs = env!("CARGO_PKG_VERSION");
        if json {
            return Ok(Self::Json(Document {
                version: JSON_VERSION,
                collrs,
                ranks,
                root,
                rows: vec![],
            }));
        }
        let root = root.map_or("each rank in turn".into(), |root| format!("rank {root}"));
        writeln!(io::stdout(), "# collrs {collrs}; ranks: {ranks}; root: {root}")?;
        line([
            "operation",
            "type",
            "op",
            "place",
            "bytes",
            "count",
            "time us",
            "alg GB/s",
            "bus GB/s",
            "wrong",
        ])?;
        Ok(Self::Table)
    }

    pub fn row(&mut self, row: Row) -> io::Result<()> {
        if let Self::Json(document) = self {
            document.rows.push(row);
            return Ok(());
        }
        line([
            &row.operation,
            row.data_type.unwrap_or("-"),
            row.reduction.unwrap_or("-"),
            if row.in_place { "in" } else { "out" },
            &row.bytes.to_string(),
            &row.count.to_string(),
            &format!("{:.2}", row.time_us),
            &format!("{:.3}", row.algorithm_gb_per_s),
            &format!("{:.3}", row.bus_gb_per_s),
            &row.wrong.to_string(),
        ])
    }

    pub fn end(self) -> io::Result<()> {
        match self {
            Self::Table => Ok(()),
            Self::Json(document) => {
                writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&document)?)
            }
        }
    }
}

fn line(columns: [&str; 10]) -> io::Result<()> {
    let [operation, data_type, reduction, place, bytes, count, time, algorithm, bus, wrong] =
        columns;
    writeln!(
        io::stdout(),
        "{operation:13} {data_type:6} {reduction:4} {place:5} {bytes:>11} {count:>11} {time:>12} \
         {algorithm:>9} {bus:>9} {wrong:>6}"
    )
}
