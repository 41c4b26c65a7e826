//! The JSON form of results, which `collrs report` reads.

use super::suite::Suite;
use crate::runner::case::{Case, Operation};
use crate::runner::measure::Measured;
use serde::Serialize;

pub const FORMAT: &str = "collrs-bench";
/// Rises when a field goes or changes its meaning.
pub const VERSION: u64 = 1;

#[derive(Serialize)]
pub struct Document {
    pub format: &'static str,
    pub version: u64,
    pub collrs: &'static str,
    pub ranks: usize,
    /// The hosts and links, in words.
    pub job: String,
    /// `heap`, or the other kind of memory that the buffers were in.
    pub memory: &'static str,
    /// `None` if each rank took its turn.
    pub root: Option<usize>,
    pub against: Option<Against>,
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Against {
    pub library: String,
    /// From its `ncclGetVersion`.
    pub version: i32,
}

#[derive(Serialize)]
pub struct Row {
    pub suite: String,
    pub variant: String,
    pub operation: String,
    #[serde(rename = "type")]
    pub data_type: Option<&'static str>,
    pub reduction: Option<&'static str>,
    pub in_place: bool,
    pub bytes: usize,
    pub count: usize,
    pub algorithm: Option<String>,
    pub calls: usize,
    pub time_us: f64,
    /// This time over that of the suite's first variant.
    pub ratio: f64,
    pub algorithm_gb_per_s: f64,
    pub bus_gb_per_s: f64,
    pub wrong: u64,
}

impl Row {
    pub fn new(suite: Suite, variant: &str, case: &Case, own: &Measured, first: &Measured) -> Self {
        let seconds = own.seconds();
        let bandwidth = case.size() as f64 / seconds / 1e9;
        Self {
            suite: suite.to_string(),
            variant: variant.into(),
            operation: case.operation.to_string(),
            data_type: (case.operation != Operation::Barrier).then(|| case.data_type.name()),
            reduction: case.reduction.map(|reduction| reduction.name()),
            in_place: case.in_place,
            bytes: case.size(),
            count: case.count,
            algorithm: own.algorithm.clone(),
            calls: own.calls,
            time_us: seconds * 1e6,
            ratio: seconds / first.seconds(),
            algorithm_gb_per_s: bandwidth,
            bus_gb_per_s: bandwidth * case.operation.bus_factor(case.ranks),
            wrong: own.wrong,
        }
    }
}
