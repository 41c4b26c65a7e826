//! What a program chooses for one communicator.

use std::time::Duration;

/// Settings of one communicator. The default takes everything from the environment.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(super) name: Option<String>,
    pub(super) timeout: Option<Duration>,
    /// Whether an `nccl` call made it, or its parent.
    pub(crate) nccl_names: bool,
    pub(crate) exit_policy: ExitPolicy,
}

impl Config {
    /// The name that messages use. By default an init gives `world`, and a split adds its colour.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How long a call may wait for a peer before it fails, in place of `COLLRS_TIMEOUT`. Zero is
    /// for ever.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

/// Which calls fail when a peer dies, aborts, or exits without saying goodbye.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExitPolicy {
    /// The communicator fails within a second, also while it is idle.
    #[default]
    FailsAll,
    /// It fails only once a call needs that peer, as with NCCL and Gloo.
    FailsDependents,
}
