//! Collective communication on host memory, behind an NCCL-shaped C ABI.

#[doc(hidden)]
pub mod config;
mod error;
mod logging;
mod stats;
mod types;

mod launcher;
mod reduce;
mod schedule;

mod algorithms;
mod cost;
#[cfg(test)]
mod verify;

#[doc(hidden)]
pub mod explain;

mod comm;
mod control;
mod exec;
mod os;
mod plan;
mod transport;
mod wire;

#[doc(hidden)]
pub mod ffi;

pub use comm::{Blobs, Request, Scope, scope};
pub use comm::{Call, Communicator, Config, Diagnosis, Group, Recovery, Reduction, UniqueId};
pub use error::{Error, ErrorKind, Fault, Result};
#[doc(hidden)]
pub use stats::JobStatistics;
pub use stats::{Statistic, Statistics, Totals};
pub use types::{Bool, DataType, Element, F8E4M3, F8E5M2, ReduceOp};
