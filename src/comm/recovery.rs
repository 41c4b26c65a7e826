//! Going on after a fault: revoke, and the shrinks with and without a list.

use super::communicator::Communicator;
use super::phase::Phase;
use super::state::{Formed, State};
use crate::control::Attempts;
use crate::engine::Stop;
use crate::error::{Error, Fault, Result};
use crate::os::sync::MutexGuard;
use crate::wire;
use std::sync::atomic::Ordering::Relaxed;

/// What the survivors of [`Communicator::recover`] have agreed on. All of them get the same.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// For each rank of the new communicator, its rank in the old one. They ascend.
    pub members: Vec<usize>,
    /// The number of the last collective on the old communicator that all of them completed. Some
    /// may have completed later ones; see [`Communicator::completed`].
    pub completed: u64,
}

impl State {
    /// The parts of a communicator that may have been revoked, but not finalized or aborted.
    fn surviving(&self) -> Result<(&Formed, MutexGuard<'_, Attempts>)> {
        let is_finalized = self.phase.get() == Phase::Finalized;
        let formed = if is_finalized { self.usable() } else { self.formed() }?;
        if self.aborted.load(Relaxed) {
            let error = Error::usage("this rank has aborted the communicator, and so left it");
            return Err(error.with_fault(Fault::Aborted, vec![formed.rank]));
        }
        let busy = || Error::usage("another thread is shrinking or splitting this communicator");
        Ok((formed, self.attempts.try_lock().ok_or_else(busy)?))
    }

    fn revoke(&self, formed: &Formed) {
        self.phase.close(Phase::Revoked);
        formed.stop_holding();
        formed.executor.stop(Stop::Revoke);
        formed.executor.member().announce_revoke();
    }
}

impl Communicator {
    /// Stops the communicator on every rank, from any thread: calls that cannot finish fail, and so
    /// do all later ones. It waits for no peer. The communicator can still be shrunk or recovered,
    /// and split once every rank has revoked it. Revoking twice is an error.
    pub fn revoke(&self) -> Result<()> {
        let formed = self.state.formed()?;
        if self.state.phase.get() != Phase::Open {
            return Err(Error::argument("the communicator (comm) is revoked or finalized already"));
        }
        self.state.revoke(formed);
        Ok(())
    }

    /// Makes a communicator of all ranks but `excluded`, in their order. Only those ranks call,
    /// all with the same list; the excluded may be alive, stopped or dead. This communicator may
    /// have failed, and is left as it is: [`revoke`](Self::revoke) it first to stop its calls.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        let ranks = self.all_but(excluded)?;
        let child = self.unformed_child(self.config())?;
        child.join_shrink(self, &ranks, false).map(|()| child)
    }

    /// Revokes this communicator, and makes a new one of the ranks that are left, in their order.
    ///
    /// A rank is left out if it has died, or has aborted or dropped this communicator. Every other
    /// rank must call. The new communicator can have lost a rank already; it then fails, and is
    /// recovered in its turn. After a timeout, call again to go on waiting, or
    /// [`shrink`](Self::shrink) without the absent ranks. If the network has split, only a group with
    /// a majority of the ranks goes on, and the others get an error.
    pub fn recover(&self) -> Result<(Self, Recovery)> {
        let child = self.unformed_child(self.config())?;
        child.join_recover(self).map(|recovery| (child, recovery))
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.state.phase.get() == Phase::Revoked
    }

    /// Checks a shrink's list, and gives the ranks that stay.
    pub(crate) fn all_but(&self, excluded: &[usize]) -> Result<Vec<usize>> {
        let Formed { rank: own, size, .. } = *self.state.formed()?;
        let refuse = |why: String| Err(Error::argument(format!("the ranks to exclude {why}")));
        let mut stays = vec![true; size];
        for &rank in excluded {
            match stays.get_mut(rank) {
                None => return refuse(format!("include {rank}, and there are only {size} ranks")),
                Some(_) if rank == own => return refuse(format!("include the caller, {rank}")),
                Some(stays) => *stays = false,
            }
        }
        if excluded.is_empty() {
            return refuse("are none; name at least one".into());
        }
        Ok((0..size).filter(|rank| stays[*rank]).collect())
    }

    pub(crate) fn join_shrink(&self, parent: &Self, ranks: &[usize], revoke: bool) -> Result<()> {
        let (formed, mut attempts) = parent.state.surviving()?;
        let _shrink = formed.begin_shrink();
        if revoke {
            parent.state.revoke(formed);
        }
        let name = formed.executor.name();
        let child = self
            .among(&parent.state, |member, deadline| attempts.shrink(member, ranks, deadline))
            .map_err(|error| error.context(format!("shrink of {name:?}")))?;
        self.form_child(child, name.into(), &parent.state)
    }

    pub(crate) fn join_recover(&self, parent: &Self) -> Result<Recovery> {
        let (formed, mut attempts) = parent.state.surviving()?;
        parent.state.revoke(formed);
        let name = formed.executor.name();
        let (child, survivors) = self
            .among(&parent.state, |member, deadline| attempts.recover(member, deadline))
            .map_err(|error| error.context(format!("recovery of {name:?}")))?;
        self.form_child(child, name.into(), &parent.state)?;
        let members = survivors.ranks.iter().map(|rank| *rank as usize).collect();
        Ok(Recovery { members, completed: survivors.completed })
    }

    /// A revoked communicator has no collectives, so a split's ranks agree on their colours and keys.
    /// Also gives the occasion on which they did.
    pub(super) fn agree_on_choices(
        &self,
        parent: &State,
        own: [i64; 2],
    ) -> Result<(Vec<[i64; 2]>, Vec<u8>)> {
        let (_, mut attempts) = parent.surviving()?;
        let (choices, round) = self
            .among(parent, |member, deadline| attempts.agree_on_choices(member, own, deadline))?;
        Ok((choices, wire::encode(&("revoked", round))))
    }
}
