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

pub use counters::Counters;
pub use entry::{Entry, Message};
pub use file::Origin;
pub use job::{JobStatistics, Traffic};
pub use path::Destination;
pub use series::Series;
pub use snapshot::{Statistic, Statistics, Totals};
