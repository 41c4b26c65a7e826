//! The calls that make communicators, written as coroutines over an [`Environment`].
//!
//! Each is a state machine that the compiler derives from its steps. It touches the world only
//! through its environment: a thread that blocks in a real process, and a task in the simulator.

mod attempt;
mod environment;
mod form;
mod init;
mod recovery;

pub use environment::{Environment, Formed, Introduction, Limits, Timer};
pub use form::derive;
pub use init::{check_size, grow, init};
pub use recovery::{Attempts, Survivors};

#[cfg(any(test, fuzzing))]
pub use init::{disagreement, locate};
