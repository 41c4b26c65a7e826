//! The logic behind `collrs status`: it finds this host's jobs, and asks one process of each.
//!
//! Every process of a job has a Unix socket with no file, which `/proc` lists. The kernel tells each
//! end who runs the other.

mod ask;
mod find;
mod user;

pub use crate::control::protocol::status::{Job, LONG_WAIT, Liveness, STUCK_AFTER, State, Verdict};
pub use crate::stats::{printable, table};
pub use crate::wire::status::Counts;
pub use ask::{Found, ask};
pub use user::Unanswered;
