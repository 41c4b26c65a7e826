//! What a communicator counts, and the forms in which it is shown.

mod counters;
mod entry;
mod file;
mod job;
mod names;
mod path;
mod report;
mod series;
mod snapshot;
mod sums;
#[cfg(test)]
mod tests;
mod timeline;
mod whole_file;

pub use counters::Counters;
pub use entry::{Entry, Message};
pub use file::{Origin, Unfinished};
pub use job::{JobStatistics, Traffic, least_straggler};
pub use path::Destination;
pub use report::{printable, table};
pub use series::Series;
pub use snapshot::{Statistic, Statistics, Totals};
pub use whole_file::WholeFile;
