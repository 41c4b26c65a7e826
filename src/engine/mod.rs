//! The one executor.
//!
//! An [`executor::Engine`] is a resumable state machine over one rank's links. It never blocks:
//! whoever holds it polls it, and waits in between. That is the caller for a blocking call, and the
//! progress thread for the others.

mod autotuner;
mod binding;
mod cache;
mod drive;
mod endpoints;
mod executor;
mod explain;
mod failure_detector;
mod first_turn;
mod hazards;
mod idle;
mod inquiry;
mod last_calls;
mod matching;
#[cfg(test)]
mod matrix_tests;
mod messages;
mod order;
#[cfg(test)]
mod order_tests;
#[cfg(test)]
mod plan_tests;
mod program;
mod progress_flags;
mod queue;
mod request;
mod run;
mod setup;
mod shared;
mod stopwatch;
mod sync;
mod task;
mod tasks;
#[cfg(test)]
mod traffic_tests;
mod unattended;
mod work;

pub use last_calls::LastCalls;
pub use matching::MatchQueue;
pub use messages::LARGEST_EAGER;
pub use progress_flags::{ProgressFlags, ProgressRef};
pub use queue::{Executor, Started};
pub use setup::{Setup, machine};
pub use shared::Stop;
pub use work::{Chain, MessageOptions, Operation, Touch, Transfer, Work};

#[cfg(any(test, fuzzing))]
pub use {endpoints::Endpoints, endpoints::Spin, messages::Messages, request::Ticket};
