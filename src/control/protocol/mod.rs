//! The control plane's logic, as state machines with no I/O, clock or randomness.
//!
//! Events and the time go in; messages, timers and verdicts come out. The driver runs them in a real
//! process, and the simulator runs thousands on a virtual network.
//!
//! | Part | Job |
//! |---|---|
//! | `peers` | Connections between processes, and what their loss means |
//! | `bootstrap` | The allgathers of an init |
//! | `overlay` | Who watches whom, and how news of deaths, cuts and failures spreads |
//! | `view`, `group`, `intents` | One rank of one communicator |
//! | `agreement` | Decisions that outlive any rank, and the quorum |
//! | `process` | Routes events among those |
//! | `calls` | Init, grow, shrink and recovery, step by step |
//! | `detector` | The verdict on a wait of the engine |
//! | `status` | The verdict on a whole job |

mod agreement;
mod bootstrap;
pub mod calls;
pub mod detector;
mod group;
mod health;
mod intents;
mod output;
mod overlay;
mod peers;
mod process;
pub mod status;
mod table;
mod view;

pub use bootstrap::Root;
pub use group::Group;
pub use health::{Health, StatusBlocks};
pub use output::{GroupId, Output};
pub use peers::{ANSWER_LIMIT, CROWDED_PACE, Failure, Loss};
pub use process::{Admission, Protocol};
pub use table::{Table, describe, list};
pub use view::Scope;

#[cfg(any(test, fuzzing))]
pub use {agreement::Rule, bootstrap::BootstrapClient};
