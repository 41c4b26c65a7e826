//! What a call needs of the process that it runs in, and how long it may wait.

use crate::control::protocol::output::GroupId;
use crate::control::protocol::process::Protocol;
use crate::control::protocol::table::Table;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::wire::{Address, Gpu, Member, Name};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What a rank says of itself first.
#[derive(Default, Serialize, Deserialize)]
pub struct Introduction {
    pub process: Name,
    pub nonce: [u8; 8],
    pub hostid: Option<String>,
    pub hostname: String,
    pub pid: u32,
    pub kernel: [u8; 8],
    pub architecture: [u8; 2],
    /// A bit for each core that it may use.
    pub core_mask: Vec<u8>,
    pub core_quota: Option<f64>,
    /// A hash of the settings that all ranks must share.
    pub settings: [u8; 8],
}

/// What a rank adds once it knows who the others are.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub gpu: Option<Gpu>,
    /// In an init, its process's listeners and the speed of its link.
    pub listeners: Option<(Address, Option<u64>)>,
    pub for_transports: Vec<u8>,
}

/// A communicator's ranks, and the bytes that the transports of each gave.
pub struct Formed {
    pub table: Arc<Table>,
    pub offers: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub init: Option<Duration>,
    /// That of the communicator which the new one is made from.
    pub timeout: Option<Duration>,
    pub warn_interval: Option<Duration>,
    pub host: Option<Duration>,
}

pub trait Environment {
    /// What a rank's transports have prepared for a communicator that is forming.
    type Memory;
    /// A rank of a communicator, which leaves when this is dropped.
    type Rank;

    fn now(&self) -> Instant;
    fn limits(&self) -> Limits;
    fn warn(&self, text: String);
    /// Fails if the call has been aborted.
    fn check(&self, rank: usize) -> Result<()>;

    fn with<T>(&self, action: impl FnOnce(&mut Protocol) -> T) -> T;
    /// Runs `ready` after each event, until it gives something or the time has come.
    async fn wait<T>(
        &self,
        until: Instant,
        ready: impl FnMut(&mut Protocol) -> Option<T>,
    ) -> Option<T>;

    fn introduce(&self) -> Result<Introduction>;
    /// The settings that all ranks must share, one on each line.
    fn shared_settings(&self) -> String;
    fn gpu(&self) -> Option<Gpu>;
    /// The first of `processes` that is on this host.
    fn find_near(&self, processes: &[Name]) -> Result<Option<usize>>;
    /// Opens the listeners that other hosts need, if `is_far`, and gives this process's address.
    fn listen(&self, is_far: bool) -> Result<Address>;
    /// Opens all listeners that `rank` needs among `members`, and gives the speed of its link too.
    fn listen_among(
        &self,
        job: Name,
        members: &[Member],
        rank: usize,
    ) -> Result<(Address, Option<u64>)>;

    /// Prepares a rank's transports, and gives what they have to tell those of the others.
    fn reserve(
        &self,
        context: u64,
        rank: usize,
        members: impl FnOnce() -> Vec<Member>,
    ) -> Result<(Self::Memory, Vec<u8>)>;
    /// Starts to share memory within the host.
    fn share(&self, memory: &mut Self::Memory, id: GroupId, formed: &Formed) -> Result<()>;
    fn is_shared(&self, memory: &Self::Memory) -> bool;
    fn enter(
        &self,
        memory: Self::Memory,
        job: Name,
        id: GroupId,
        formed: &Formed,
    ) -> Result<Self::Rank>;
    /// The rank of a communicator that has no other.
    fn solitary(&self) -> Result<Self::Rank>;
}

/// When a wait warns, and when it gives up.
pub struct Timer {
    purpose: &'static str,
    started: Instant,
    /// With the setting that says so.
    limit: Option<(Duration, &'static str)>,
    warn_interval: Option<Duration>,
    /// When to [`look`](Self::look) next.
    pub due: Instant,
}

impl Timer {
    /// Only the communicator's timeout ends the wait.
    pub fn new(env: &impl Environment, purpose: &'static str) -> Self {
        Self::within(env, purpose, None)
    }

    pub fn for_init(env: &impl Environment, purpose: &'static str) -> Self {
        Self::within(env, purpose, env.limits().init)
    }

    fn within(env: &impl Environment, purpose: &'static str, init: Option<Duration>) -> Self {
        let (Limits { timeout, warn_interval, .. }, now) = (env.limits(), env.now());
        let limits = [(init, "COLLRS_INIT_TIMEOUT"), (timeout, "the communicator's timeout")];
        let limit = limits.into_iter().filter_map(|(limit, name)| Some((limit?, name))).min();
        let mut timer = Self { purpose, started: now, limit, warn_interval, due: now };
        timer.plan(now);
        timer
    }

    /// The same limit, with a whole interval until the first warning.
    pub fn restarted(&self, env: &impl Environment) -> Self {
        let mut timer = Self { ..*self };
        timer.plan(env.now());
        timer
    }

    fn plan(&mut self, now: Instant) {
        let day = Duration::from_secs(86400);
        let left = self.limit.map_or(day, |limit| limit.0.saturating_sub(now - self.started));
        self.due = now + self.warn_interval.unwrap_or(day).min(left).min(day);
    }

    /// Warns that `what` is missing, or gives up on it.
    pub fn look(&mut self, env: &impl Environment, what: &str, absent: Vec<usize>) -> Result<()> {
        let waited = env.now() - self.started;
        let seconds = waited.as_secs_f64();
        if let Some((_, setting)) = self.limit.filter(|limit| waited >= limit.0) {
            let text = format!("gave up after {seconds:.1} s ({setting}) waiting for {what}");
            return Err(Error::new(ErrorKind::Timeout, text).with_fault(Fault::Timeout, absent));
        }
        if self.warn_interval.is_some() {
            env.warn(format!("{} has waited {seconds:.1} s for {what}", self.purpose));
        }
        self.plan(env.now());
        Ok(())
    }
}

/// A rank's own error, as the others are to get it. Only the rank that aborted expects that code.
pub fn blame(error: &Error, rank: u32) -> Error {
    match error.fault() {
        Some(Fault::Aborted) => error.clone().with_kind(ErrorKind::Remote),
        Some(_) => error.clone(),
        None => error
            .clone()
            .context(format!("rank {rank}"))
            .with_fault(Fault::Broken, vec![rank as usize]),
    }
}
