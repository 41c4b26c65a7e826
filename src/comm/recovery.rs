//! Going on after a fault: revoke, and the shrinks with and without a list.
//!
//! A bootstrap can end well for some ranks and badly for others, if its host dies while it tells
//! them. So the ranks then *commit*: they agree on whether all that are left have the child. That
//! leaves all of them with it or none, and they know on which communicator to meet next.

use super::attempts::{Attempts, Recovery};
use super::communicator::Communicator;
use super::state::{Formed, State};
use crate::control::{Agreement, Deadline, Membership, Watchdog, list};
use crate::engine::Stop;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::os::sync::MutexGuard;
use crate::wire::{self, Votes};
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

/// Marks the vote of a rank that came to split, and not to recover. Both begin with the same
/// agreement, or ranks that a revoke caught at different calls would wait for each other.
const TO_SPLIT: u64 = 1 << 63;

fn is_split(votes: &Votes) -> bool {
    votes.iter().all(|vote| vote.1 & TO_SPLIT != 0)
}

pub(super) fn topic(what: &str, occasion: &[u8]) -> u64 {
    u64::from_le_bytes(wire::digest(&[what.as_bytes(), occasion]))
}

/// Gives the child only if every one of the agreement's ranks that is left has it.
pub(super) fn commit(
    agreement: &Agreement,
    child: Result<Membership>,
    deadline: &Deadline,
) -> Result<Membership> {
    let committed = child.and_then(|child| agreement.vote(0, deadline)?.map(|_| child));
    committed.inspect_err(|error| agreement.veto(&for_peers(error)))
}

/// Only the rank that aborted, or that set a timeout, expects the result code for that.
fn for_peers(error: &Error) -> Error {
    match error.fault() {
        Some(Fault::Aborted | Fault::Timeout) => error.clone().with_kind(ErrorKind::Remote),
        _ => error.clone(),
    }
}

/// Turns the child's rank numbers in a bootstrap's error into the parent's.
fn renumbered(error: Error, ranks: &[usize]) -> Error {
    let old: Vec<usize> = error.ranks().iter().filter_map(|new| ranks.get(*new).copied()).collect();
    match error.fault() {
        Some(fault) if old != error.ranks() => {
            let note = format!(" (by the new numbers; that is {} of the parent)", list(&old));
            error.append(&note).with_fault(fault, old)
        }
        _ => error,
    }
}

impl State {
    /// The parts of a communicator that may have been revoked, but not finalized or aborted.
    fn surviving(&self) -> Result<(&Formed, MutexGuard<'_, Attempts>)> {
        let formed = if self.revoked.load(Relaxed) { self.formed() } else { self.usable() }?;
        if self.aborted.load(Relaxed) {
            let error = Error::usage("this rank has aborted the communicator, and so left it");
            return Err(error.with_fault(Fault::Aborted, vec![formed.rank]));
        }
        let busy = || Error::usage("another thread is shrinking or splitting this communicator");
        Ok((formed, self.attempts.try_lock().ok_or_else(busy)?))
    }

    fn revoke(&self, formed: &Formed) {
        self.revoked.store(true, Relaxed);
        self.finalized.store(true, Relaxed);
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
        if self.state.finalized.load(Relaxed) {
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
    /// [`shrink`](Self::shrink) without the absent ranks.
    pub fn recover(&self) -> Result<(Self, Recovery)> {
        let child = self.unformed_child(self.config())?;
        child.join_recover(self).map(|recovery| (child, recovery))
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.state.revoked.load(Relaxed)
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
        let excluded = (0..formed.size).filter(|rank| ranks.binary_search(rank).is_err());
        let intent = attempts.next_intent(excluded.collect());
        attempts.tries.insert(intent.excluded.clone(), intent.attempt);
        let occasion = wire::encode(&("shrink", &intent));
        let (member, name) = (formed.executor.member(), formed.executor.name());
        let agreement = Agreement { member, ranks, topic: topic("commit", &occasion) };
        let child = attempts.pursue(member, &intent, || {
            let watchdog = Watchdog { parent: member, ranks, call: 0 };
            let child = self.meet_as_child(&parent.state, watchdog, &occasion);
            child.map_err(|error| renumbered(error, ranks))
        });
        let child = self
            .with_deadline(&parent.state, "shrink", |deadline| commit(&agreement, child, &deadline))
            .map_err(|error| error.context(format!("shrink of {name:?}")))?;
        member.shrunk(intent);
        self.form_child(child, name.into(), &parent.state)
    }

    pub(crate) fn join_recover(&self, parent: &Self) -> Result<Recovery> {
        let (formed, mut attempts) = parent.state.surviving()?;
        parent.state.revoke(formed);
        let name = formed.executor.name();
        let (child, recovery) = loop {
            let end = self.try_recovery(&parent.state, &mut attempts);
            match end.map_err(|error| error.context(format!("recovery of {name:?}")))? {
                Some(end) => break end,
                None => continue,
            }
        };
        self.form_child(child, name.into(), &parent.state).map(|()| recovery)
    }

    /// Agrees on the members, meets them, and commits. `None` if all of them will try again.
    fn try_recovery(
        &self,
        parent: &State,
        attempts: &mut Attempts,
    ) -> Result<Option<(Membership, Recovery)>> {
        let formed = parent.formed()?;
        let member = formed.executor.member();
        let occasion = wire::encode(&("recover", attempts.round));
        let vote = |ranks: &[usize], what: &str, vote: u64| {
            let agreement = Agreement { member, ranks, topic: topic(what, &occasion) };
            self.with_deadline(parent, "recovery", |deadline| agreement.vote(vote, &deadline))
        };
        let (child, recovery) = match attempts.uncommitted.take() {
            Some((child, recovery)) => (Ok(child), recovery),
            None => {
                let everyone: Vec<usize> = (0..formed.size).collect();
                let (intent, completed) =
                    (attempts.next_intent(Vec::new()), member.status_block().completed());
                let votes = attempts
                    .pursue(member, &intent, || vote(&everyone, "members", completed))??;
                if is_split(&votes) {
                    attempts.round += 1;
                    return Ok(None);
                }
                let recovery = Recovery::of(&votes, formed.rank)?;
                // A death shortens the list. Any other cause that lasts would never let it end.
                if let Some((_, error)) =
                    attempts.setback.take().filter(|s| s.0 == recovery.members)
                {
                    return Err(error);
                }
                let watchdog = Watchdog { parent: member, ranks: &recovery.members, call: 0 };
                let child = self.meet_as_child(parent, watchdog, &occasion);
                (child.map_err(|error| renumbered(error, &recovery.members)), recovery)
            }
        };
        let ranks = &recovery.members;
        let error = match child {
            Ok(child) => match vote(ranks, "commit", 0) {
                Ok(Ok(_)) => {
                    (attempts.round, attempts.setback) = (attempts.round + 1, None);
                    return Ok(Some((child, recovery)));
                }
                Ok(Err(veto)) => veto,
                Err(expired) => {
                    attempts.uncommitted = Some((child, recovery));
                    return Err(expired);
                }
            },
            Err(error) => {
                Agreement { member, ranks, topic: topic("commit", &occasion) }.veto(&error);
                error
            }
        };
        attempts.round += 1;
        if error.fault() != Some(Fault::Timeout) {
            attempts.setback = Some((recovery.members, error));
        } else if formed.executor.timeout().is_some() {
            return Err(error);
        }
        Ok(None)
    }

    /// A revoked communicator has no collectives, so a split's ranks agree on their choices.
    pub(super) fn agree_on_choices(&self, parent: &State, own: [i64; 2]) -> Result<SplitChoices> {
        let (formed, mut attempts) = parent.surviving()?;
        let occasion = wire::encode(&("recover", attempts.round));
        let (member, ranks) = (formed.executor.member(), Vec::from_iter(0..formed.size));
        let vote = |what: &str, value: i64| {
            let agreement = Agreement { member, ranks: &ranks, topic: topic(what, &occasion) };
            self.with_deadline(parent, "split", |deadline| agreement.vote(value as u64, &deadline))?
        };
        let (intent, first) =
            (attempts.next_intent(Vec::new()), member.status_block().completed() | TO_SPLIT);
        if !is_split(&attempts.pursue(member, &intent, || vote("members", first as i64))?) {
            let error = Error::usage("the communicator is revoked, and other ranks are recovering");
            return Err(error.with_fault(Fault::Revoked, vec![formed.rank]));
        }
        let (colors, keys) = (vote("color", own[0])?, vote("key", own[1])?);
        attempts.round += 1;
        // A rank that is gone has no colour.
        let mut choices = vec![[-1, 0]; formed.size];
        let colors: HashMap<usize, u64> = colors.into_iter().collect();
        for (rank, key) in keys {
            choices[rank] = [colors.get(&rank).map_or(-1, |color| *color as i64), key as i64];
        }
        choices[formed.rank] = own;
        Ok((choices, occasion))
    }

    /// Runs a wait for other ranks of `parent`, which only an abort or its timeout cuts short.
    pub(super) fn with_deadline<T>(
        &self,
        parent: &State,
        purpose: &'static str,
        wait: impl FnOnce(Deadline) -> Result<T>,
    ) -> Result<T> {
        let Formed { executor, settings, .. } = parent.formed()?;
        let aborted = || self.state.aborted.load(Relaxed) || parent.aborted.load(Relaxed);
        wait(Deadline::new(settings, &aborted).for_ever(purpose).within(executor.timeout()))
    }
}

/// Each rank's colour and key, and the occasion on which they were given.
pub(super) type SplitChoices = (Vec<[i64; 2]>, Vec<u8>);

impl Recovery {
    fn of(votes: &Votes, own: usize) -> Result<Self> {
        let members: Vec<usize> = votes.iter().map(|vote| vote.0).collect();
        if !members.contains(&own) {
            let text = format!("the others could not reach rank {own}, and went on without it");
            return Err(Error::remote(text).with_fault(Fault::Died, vec![own]));
        }
        Ok(Self {
            members,
            completed: votes.iter().map(|vote| vote.1 & !TO_SPLIT).min().unwrap_or(0),
        })
    }
}
