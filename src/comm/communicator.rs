//! The communicator: what it tells of itself, and its end.

use super::config::Config;
use super::phase::Phase;
use super::state::{DEFAULT_LENGTH_LIMIT, Formed, State};
use super::stats_files::Recorder;
use crate::control;
use crate::engine::Stop;
use crate::error::{Error, Result};
use crate::transport;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};

/// One rank's end of a group of ranks.
///
/// All ranks make the same collective calls in the same order. A call returns when its result is
/// there. Dropping a communicator needs no peer.
pub struct Communicator {
    pub(super) state: Arc<State>,
}

impl Communicator {
    /// What a split inherits: all but the name.
    pub(crate) fn config(&self) -> Config {
        let timeout =
            self.state.formed().map(|formed| formed.executor.timeout().unwrap_or_default());
        let (nccl_names, exit_policy) = (self.state.nccl_names, self.exit_policy());
        Config { name: None, timeout: timeout.ok(), nccl_names, exit_policy }
    }

    pub(crate) fn is_formed(&self) -> bool {
        self.state.formed.get().is_some()
    }

    /// A number that all ranks share, and that tells communicators of several ranks apart.
    pub(crate) fn fingerprint(&self) -> Result<u64> {
        Ok(self.state.formed()?.executor.member().context)
    }

    /// The bytes that this rank sets aside for staging and scratch, touched or not.
    pub(crate) fn reserved_bytes(&self) -> Result<usize> {
        let Formed { executor, profile, device, .. } = self.state.formed()?;
        let cuda = device.as_ref().map_or(0, |device| device.staging_bytes());
        let member = executor.member();
        let budget = profile.settings.staging_size;
        Ok(transport::staging_bytes(&member.rank_table.local_ranks, budget) + budget + cuda)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.state.formed.get().map_or(0, |formed| formed.rank)
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.state.formed.get().map_or(0, |formed| formed.size)
    }

    /// The most bytes in one blob or message of a call whose lengths only the sender knows.
    pub fn length_limit(&self) -> usize {
        let formed = self.state.formed.get();
        formed.map_or(DEFAULT_LENGTH_LIMIT, |formed| formed.length_limit.load(Relaxed))
    }

    /// Sets this rank's [`length_limit`](Self::length_limit) for later calls. It is 1 GiB at first,
    /// and a split inherits it. A call obeys the least of the ranks' limits.
    pub fn set_length_limit(&self, bytes: usize) {
        if let Some(formed) = self.state.formed.get() {
            formed.length_limit.store(bytes, Relaxed);
        }
    }

    /// Why the communicator has failed, if it has. Under the default [`ExitPolicy`](super::ExitPolicy), a peer's death
    /// shows here even while no call is made. Any thread may ask at any time.
    pub fn status(&self) -> Result<()> {
        if !self.is_formed() {
            return Ok(());
        }
        let executor = &self.state.formed()?.executor;
        let stops_every_call = executor.member().events().stops_every_call();
        if stops_every_call { executor.status() } else { executor.check_failure() }
    }

    /// Finishes this rank's work, and tells the others that it will make no more calls. It
    /// reports a mismatch in the last calls that no rank has noticed; a drop can only log that.
    pub fn finalize(&self) -> Result<()> {
        let Formed { executor, device, last_calls, .. } = self.state.formed()?;
        if !self.state.phase.close(Phase::Finalized) {
            return Err(Error::argument("the communicator (comm) is revoked or finalized already"));
        }
        // A graph that uses it goes on working, so the rank may have more calls to make.
        if device.as_ref().is_some_and(|device| device.finalize(executor)) {
            executor.finish_requests();
            return Ok(());
        }
        executor.finalize();
        last_calls.compare()
    }

    /// Gives the mismatch, if any, that dropping this communicator finds in its last calls.
    pub(crate) fn outcome_of_drop(&self) -> impl FnOnce() -> Result<()> + use<> {
        let pending = self.state.formed().ok().and_then(|formed| formed.last_calls.pending());
        move || pending.and_then(|outcome| outcome.get().cloned()).unwrap_or(Ok(()))
    }

    /// Makes this rank's calls fail, those that other threads are blocked in too. It needs no peer.
    /// When it returns, no host buffer is read or written any more, and streams can drain.
    pub fn abort(&self) {
        if self.state.fork_count.is_inherited() {
            return;
        }
        self.state.aborted.store(true, Relaxed);
        fence(SeqCst);
        control::interrupt();
        for executor in self.state.forming.lock().iter().filter_map(Weak::upgrade) {
            executor.stop(Stop::Abort);
        }
        if let Some(formed) = self.state.formed.get() {
            formed.stop_holding();
            formed.executor.stop(Stop::Abort);
            formed.device.iter().for_each(|device| device.abort());
            formed.recorder.iter().for_each(Recorder::write);
        }
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
