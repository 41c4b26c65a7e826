//! What a communicator counts, and the forms in which it is shown.

mod ledger;
mod names;
mod snapshot;
mod timeline;
mod totals;

pub use ledger::{Ledger, Message};
pub use snapshot::{Statistic, Statistics};
