//! A communicator's health as data, its timeout, and what a peer's exit does to it.

use super::communicator::Communicator;
use super::config::ExitPolicy;
use super::state::Formed;
use crate::error::{Error, Fault, Result};
use std::time::Duration;

/// What one rank knows of its communicator's trouble. Other ranks may know more, or less.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Why the communicator has stopped working, if it has.
    pub fault: Option<Fault>,
    /// The ranks that the fault is about, and any others that have died, in ascending order.
    pub failed: Vec<usize>,
    /// The ranks that a wait is held up by, or was when it timed out, in ascending order.
    pub absent: Vec<usize>,
}

impl Communicator {
    /// Sets this rank's policy, here and on the communicators that are made from this one afterwards.
    pub fn set_exit_policy(&self, policy: ExitPolicy) -> Result<()> {
        let member = self.state.formed()?.executor.member();
        member.set_fails_on_need(policy == ExitPolicy::FailsDependents);
        Ok(())
    }

    /// Tells the peers that this rank will complete no more collectives, so that those which need it
    /// fail. Under [`ExitPolicy::FailsDependents`], sends and receives go on.
    pub fn end_collectives(&self) -> Result<()> {
        let executor = &self.state.formed()?.executor;
        let (member, name) = (executor.member(), executor.name());
        let (rank, last) = (member.rank_table.rank, member.status_block().completed());
        let who = member.rank_table.describe(rank);
        let error =
            Error::remote(format!("on {name:?}: {who} is leaving, and made {last} collectives"));
        member.announce_failure(last + 1, error.with_fault(Fault::Left, vec![rank]));
        Ok(())
    }

    pub(super) fn exit_policy(&self) -> ExitPolicy {
        let on_need = |formed: &Formed| formed.executor.member().events().fails_on_need;
        if self.state.formed().is_ok_and(on_need) {
            ExitPolicy::FailsDependents
        } else {
            ExitPolicy::FailsAll
        }
    }

    /// Says what is wrong, if anything is. Any thread may ask at any time. While another thread
    /// waits in a call, this takes about a third of a second to ask the peers where they stand.
    pub fn diagnose(&self) -> Result<Diagnosis> {
        let executor = &self.state.formed()?.executor;
        let awaited = executor.absent();
        let mut diagnosis = self.diagnose_at_once()?;
        if diagnosis.absent.is_empty() {
            diagnosis.absent = awaited;
        }
        Ok(diagnosis)
    }

    /// Leaves out the ranks that a collective or a message is still waiting for.
    pub(crate) fn diagnose_at_once(&self) -> Result<Diagnosis> {
        let executor = &self.state.formed()?.executor;
        let mut failed =
            Vec::from_iter(executor.member().events().dead().iter().map(|dead| dead.0));
        let mut absent = executor.member().absent_from_agreement();
        let error = self.status().err();
        match &error {
            Some(error) if error.fault() != Some(Fault::Timeout) => failed.extend(error.ranks()),
            Some(error) if absent.is_empty() => absent.extend(error.ranks()),
            _ => {}
        }
        for ranks in [&mut failed, &mut absent] {
            ranks.retain(|rank| *rank < self.size());
            ranks.sort_unstable();
            ranks.dedup();
        }
        Ok(Diagnosis { fault: error.and_then(|error| error.fault()), failed, absent })
    }

    /// How many collectives this rank has completed here, which is also the number of the last.
    /// Empty ones count, and so does each split and grow; sends and receives do not.
    pub fn completed(&self) -> u64 {
        self.state.formed().map_or(0, |formed| formed.executor.member().status_block().completed())
    }

    /// Sets how long a call of this rank may wait for a peer before it fails, in place of
    /// `COLLRS_TIMEOUT`. Zero is for ever. It reaches a collective or a message that is waiting
    /// already, and the communicators that are made from this one afterwards.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let executor = &self.state.formed()?.executor;
        executor.set_timeout(Some(timeout).filter(|timeout| !timeout.is_zero()));
        executor.member().set_timeout(executor.timeout());
        Ok(())
    }
}
