//! What stands behind a communicator, before and after its ranks have met.

use super::config::Config;
use super::phase::{Phase, SharedPhase};
use super::profiles::{Profile, Profiles};
use super::stats_files::Recorder;
use crate::config::Settings;
use crate::control::{Attempts, GrowthId};
use crate::cuda::{Attachment, Context, HostPages};
use crate::engine::{Executor, LastCalls, Stop};
use crate::error::{Error, Fault, Result};
use crate::os::fork::ForkCount;
use crate::os::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

pub(super) const DEFAULT_LENGTH_LIMIT: usize = 1 << 30;

pub(super) struct Formed {
    /// If it takes CUDA memory. Dropped before the executor, which its streams need.
    pub device: Option<Attachment>,
    pub executor: Executor,
    /// Dropped after the executor, which first finishes its queued work.
    pub recorder: Option<Recorder>,
    /// Dropped after the executor too.
    pub last_calls: LastCalls,
    pub rank: usize,
    pub size: usize,
    /// What it runs with, and what its family has worked out for other layouts.
    pub profile: Arc<Profile>,
    pub profiles: Arc<Profiles>,
    pub length_limit: AtomicUsize,
    /// For when it has no `device`.
    pub host_pages: HostPages,
}

/// What a communicator shares with the groups that hold calls for it.
pub(super) struct State {
    pub config: Config,
    /// Whether an `nccl` call made it, or its parent. It then behaves as NCCL's clients expect.
    pub nccl_names: bool,
    /// What its init read, or its parent's. The environment may have changed since.
    pub settings: Settings,
    /// Where its device buffers are, if it takes any.
    pub context: Option<Arc<Context>>,
    pub fork_count: ForkCount,
    /// The thread that asked for it. Another may form it.
    pub maker: u64,
    pub formed: OnceLock<Formed>,
    pub aborted: AtomicBool,
    /// The executors, its own or its children's, that an init is still using. An abort stops them.
    pub forming: Mutex<Vec<Weak<Executor>>>,
    pub phase: SharedPhase,
    pub attempts: Mutex<Attempts>,
    pub growth_ids: Mutex<Vec<GrowthId>>,
    /// How many communicators have been derived from this one.
    pub children: AtomicU64,
}

impl State {
    /// The parts that exist once the ranks have met, if this process made them.
    #[inline]
    pub fn formed(&self) -> Result<&Formed> {
        match self.formed.get() {
            Some(formed) if !self.fork_count.is_inherited() => Ok(formed),
            _ => Err(self.why_unusable()),
        }
    }

    /// Those parts, if it also takes calls.
    #[inline(always)]
    pub fn if_usable(&self) -> Option<&Formed> {
        let is_usable = self.phase.get() == Phase::Open && !self.fork_count.is_inherited();
        if is_usable { self.formed.get() } else { None }
    }

    #[inline(always)]
    pub fn usable(&self) -> Result<&Formed> {
        self.if_usable().ok_or_else(|| self.why_unusable())
    }

    /// Has an abort, even an earlier one, stop `executor` for as long as that `Arc` lives.
    pub fn stop_on_abort(&self, executor: &Arc<Executor>) {
        let mut forming = self.forming.lock();
        forming.retain(|other| other.strong_count() > 0);
        forming.push(Arc::downgrade(executor));
        if self.aborted.load(Relaxed) {
            executor.stop(Stop::Abort);
        }
    }

    #[cold]
    fn why_unusable(&self) -> Error {
        if self.fork_count.is_inherited() {
            Error::usage(
                "this process is a fork of the one that made the communicator, and cannot use it",
            )
        } else if let Some(formed) =
            self.formed.get().filter(|_| self.phase.get() == Phase::Revoked)
        {
            let error = Error::usage("this rank has revoked the communicator");
            error.with_fault(Fault::Revoked, vec![formed.rank])
        } else if self.formed.get().is_some() {
            Error::usage("the communicator has been finalized")
        } else {
            Error::argument("the communicator (comm) has not finished its init")
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // A forked child has neither the threads nor the memory that these refer to.
        if self.fork_count.is_inherited() {
            std::mem::forget((self.formed.take(), std::mem::take(self.growth_ids.get_mut())));
            std::mem::forget((std::mem::take(self.attempts.get_mut()), self.context.take()));
        }
        self.formed.take().into_iter().for_each(Formed::retire);
    }
}
