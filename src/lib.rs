//! Collective communication on host and CUDA memory, behind an NCCL-shaped C ABI.
//!
//! A [`Communicator`] is one rank's end of a group of processes or threads. Its methods are the
//! collectives; a [`Group`] makes several [`Call`]s progress together. Reductions follow one fixed
//! tree, so the same inputs always give the same bits.
//!
//! ```
//! use collrs::{Communicator, ReduceOp};
//!
//! // Joins the job that launched this process. With no launcher, it is a world of one.
//! let comm = Communicator::from_env()?;
//! let mut values = [1.0f32, 2.0];
//! comm.all_reduce_in_place(&mut values, ReduceOp::Sum)?;
//! assert_eq!(values[1], 2.0 * comm.size() as f32);
//! # Ok::<(), collrs::Error>(())
//! ```

mod config;
mod error;
mod float_mode;
mod logging;
mod stats;
mod tally;
mod types;
mod units;

mod launcher;
mod reduce;
mod schedule;

mod algorithms;
mod cost;
#[cfg(test)]
mod verify;

mod explain;
mod simulate;
mod tuning;

mod auth;
mod comm;
mod control;
mod cuda;
mod engine;
mod os;
mod plan;
mod transport;
mod wire;

mod doctor;
mod ffi;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[doc(hidden)]
pub mod internal;
mod status;

pub use comm::{Blobs, HostBuffer, Request, Scope, scope};
pub use comm::{Call, Communicator, Config, Diagnosis, Group, Recovery, Reduction, UniqueId};
pub use comm::{ExitPolicy, Stream, StreamCall};
pub use error::{Error, ErrorKind, Fault, Result};
pub use stats::{Statistic, Statistics, Totals};
pub use types::{Bool, DataType, Element, F8E4M3, F8E5M2, ReduceOp};
