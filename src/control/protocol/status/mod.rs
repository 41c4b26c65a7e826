//! Finds out who holds a job up, for `collrs status` and for the periodic warning.
//!
//! | File | Job |
//! |---|---|
//! | `queries` | Floods a question over the connections that exist, and brings the answers back |
//! | `observe` | One process's answer |
//! | `job` | Puts the answers together: ranks, communicators, and what became of each process |
//! | `trace` | Follows the waits to the ranks at their root, or round a cycle |
//! | `verdict` | The words |

mod job;
mod observe;
mod queries;
mod trace;
mod verdict;

pub use job::{Job, Liveness};
pub use observe::{Activity, Known, Observer};
pub use queries::{Queries, records};
pub use verdict::{LONG_WAIT, STUCK_AFTER, State, Verdict};
