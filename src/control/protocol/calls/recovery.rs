//! Going on after a fault: the shrinks with and without a list.
//!
//! A recovery agrees on the members, forms the communicator, and agrees once more that all members
//! have it. If some do not, it starts again.

use super::attempt::Attempt;
use super::environment::{Environment, Timer};
use super::form::{self, Child};
use crate::control::protocol::agreement::Rule;
use crate::control::protocol::intents::attempt_of;
use crate::control::protocol::output::GroupId;
use crate::error::{Error, Fault, Result};
use crate::wire::{self, Intent, Parts};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A cause that fails this many tries with the same members would never let a recovery end.
const MOST_SETBACKS: usize = 3;

/// A recovery and a split after a revoke begin with the same agreement, or ranks that the revoke
/// caught at different calls would wait for each other.
#[derive(Serialize, Deserialize)]
struct Vote {
    completed: u64,
    /// Its colour and key, if it came to split.
    choice: Option<[i64; 2]>,
}

/// What the ranks that are left have agreed on.
pub struct Survivors {
    /// They ascend.
    pub ranks: Arc<[u32]>,
    /// The last collective that all of them completed.
    pub completed: u64,
    /// The colour and key of each, if all came to split.
    pub choices: Option<Vec<[i64; 2]>>,
}

/// How far a rank has come in making children of a communicator, outside its collectives.
pub struct Attempts<R> {
    /// The number of the current try at a recovery, or at a split after a revoke. It moves on only
    /// when it must on all ranks.
    round: u64,
    /// The ranks that earlier rounds have kept.
    survivors: Option<Arc<[u32]>>,
    /// The child of a round whose commit this rank has voted in, and has not seen end.
    uncommitted: Option<(Child<R>, Arc<Survivors>)>,
    /// How many tries with each list are over. The ranks on a list need not know.
    tries: BTreeMap<u64, u64>,
}

impl<R> Default for Attempts<R> {
    fn default() -> Self {
        Self { round: 0, survivors: None, uncommitted: None, tries: BTreeMap::new() }
    }
}

impl<R> Attempts<R> {
    fn enter(&mut self, env: &impl Environment, parent: GroupId, excluded: Vec<u32>) -> Intent {
        let (list, round) = match excluded[..] {
            [] => (0, self.round),
            _ => (form::number(parent, &excluded) | 1 << 62, 0),
        };
        let intent =
            Intent { list, attempt: self.tries.get(&list).map_or(1, |over| over + 1), round };
        env.with(|protocol| {
            protocol.with(parent, |group, _| group.intents.enter(intent, excluded))
        });
        intent
    }

    /// After a conflict, every intent in it counts as tried, so that its ranks agree on their next.
    fn leave<T>(&mut self, env: &impl Environment, parent: GroupId, end: Result<T>) -> Result<T> {
        env.with(|protocol| {
            protocol.with(parent, |group, _| {
                let conflict = group.intents.conflict().filter(|_| end.is_err()).cloned();
                for Intent { list, attempt, .. } in
                    group.intents.failed().filter(|_| conflict.is_some())
                {
                    let over = self.tries.entry(list).or_default();
                    *over = attempt.max(*over);
                }
                group.intents.leave();
                conflict.map_or(end, Err)
            })
        })
    }

    /// Makes the child of `ranks`, which ascend.
    pub async fn shrink<E: Environment<Rank = R>>(
        &mut self,
        env: &E,
        parent: GroupId,
        ranks: Arc<[u32]>,
        size: u32,
    ) -> Result<R> {
        let excluded = Vec::from_iter((0..size).filter(|rank| ranks.binary_search(rank).is_err()));
        let intent = self.enter(env, parent, excluded.clone());
        self.tries.insert(intent.list, intent.attempt);
        let attempt = Attempt { env, parent, number: attempt_of(intent), ranks, call: 0 };
        let child = form::child(&attempt, &attempt.ranks, "shrink").await;
        let child = form::commit(&attempt, self.leave(env, parent, child), "shrink").await?;
        env.with(|protocol| {
            protocol.with(parent, |group, scope| {
                if scope.view.health.has_failed()
                    && !excluded.iter().all(|rank| scope.has_ended(*rank))
                {
                    scope.divide();
                }
                group.intents.shrunk = Some(excluded);
            })
        });
        Ok(child)
    }

    async fn find_survivors<E: Environment>(
        &self,
        env: &E,
        parent: GroupId,
        vote: &Vote,
        purpose: &'static str,
    ) -> Result<Arc<Survivors>> {
        let everyone =
            || env.with(|protocol| protocol.with(parent, |_, scope| scope.view.ranks.everyone()));
        let ranks = self.survivors.clone().unwrap_or_else(everyone);
        let attempt = Attempt { env, parent, number: self.round, ranks, call: 0 };
        let (vote, mut timer) = (Parts::one(parent.rank, vote), Timer::new(env, purpose));
        attempt.await_probes(&mut timer).await?;
        let votes = attempt.agree(Rule::Survivors, vote, &mut timer).await??;
        let survivors = votes.shared(|| {
            let valid = votes.iter().filter(|vote| attempt.ranks.binary_search(&vote.0).is_ok());
            let votes: Result<BTreeMap<_, Vote>> =
                valid.map(|(rank, vote)| Ok((rank, wire::decode(vote)?))).collect();
            let votes = votes?;
            Ok(Survivors {
                ranks: votes.keys().copied().collect(),
                completed: votes.values().map(|vote| vote.completed).min().unwrap_or(0),
                choices: votes.values().map(|vote| vote.choice).collect(),
            })
        })?;
        if survivors.ranks.binary_search(&parent.rank).is_err() {
            let text =
                format!("the others could not reach rank {}, and went on without it", parent.rank);
            return Err(Error::remote(text).with_fault(Fault::Died, vec![parent.rank as usize]));
        }
        Ok(survivors)
    }

    fn end_round(&mut self, survivors: &Survivors) {
        (self.round, self.survivors) = (self.round + 1, Some(survivors.ranks.clone()));
    }

    /// Makes the child of whoever is left. `completed` is this rank's last collective.
    pub async fn recover<E: Environment<Rank = R>>(
        &mut self,
        env: &E,
        parent: GroupId,
        completed: u64,
    ) -> Result<(R, Arc<Survivors>)> {
        let mut setbacks = Vec::new();
        loop {
            self.enter(env, parent, Vec::new());
            let end = self.try_recovery(env, parent, completed).await;
            let (survivors, error) = match self.leave(env, parent, end)? {
                Some((survivors, Ok(child))) => return Ok((child, survivors)),
                Some((survivors, Err(error))) => (survivors, error),
                None => continue,
            };
            if error.fault() != Some(Fault::Timeout) {
                setbacks.push(survivors.ranks.len());
            } else if env.limits().timeout.is_some() {
                return Err(error);
            }
            if setbacks.iter().filter(|size| **size == survivors.ranks.len()).count()
                >= MOST_SETBACKS
            {
                return Err(error);
            }
        }
    }

    /// One round: agrees on the members, forms their child and commits. After the inner error, or
    /// with `None`, all of them go on to the next.
    async fn try_recovery<E: Environment<Rank = R>>(
        &mut self,
        env: &E,
        parent: GroupId,
        completed: u64,
    ) -> Result<Option<(Arc<Survivors>, Result<R>)>> {
        let (child, survivors) = match self.uncommitted.take() {
            Some((child, survivors)) => (Some(child), survivors),
            None => (
                None,
                self.find_survivors(env, parent, &Vote { completed, choice: None }, "recovery")
                    .await?,
            ),
        };
        if survivors.choices.is_some() {
            self.end_round(&survivors);
            return Ok(None);
        }
        let attempt =
            Attempt { env, parent, number: self.round, ranks: survivors.ranks.clone(), call: 0 };
        let child = match child {
            Some(child) => Ok(child),
            None => form::child(&attempt, &attempt.ranks, "recovery").await,
        };
        let child = match child.inspect_err(|error| attempt.withdraw(error)) {
            Ok(child) => match attempt.commit(child.1, "recovery").await {
                Ok(decision) => decision.map(|()| child.establish(env)),
                Err(error) => {
                    self.uncommitted = Some((child, survivors));
                    return Err(error);
                }
            },
            Err(error) => Err(error),
        };
        self.end_round(&survivors);
        Ok(Some((survivors, child)))
    }

    /// A revoked communicator has no collectives, so a split's ranks agree on their choices. Also
    /// gives the number of this occasion.
    pub async fn agree_on_choices<E: Environment>(
        &mut self,
        env: &E,
        parent: GroupId,
        completed: u64,
        choice: [i64; 2],
    ) -> Result<(Arc<Survivors>, u64)> {
        self.enter(env, parent, Vec::new());
        let survivors = self
            .find_survivors(env, parent, &Vote { completed, choice: Some(choice) }, "split")
            .await;
        let survivors = self.leave(env, parent, survivors)?;
        if survivors.choices.is_none() {
            let error = Error::usage("the communicator is revoked, and other ranks are recovering");
            return Err(error.with_fault(Fault::Revoked, vec![parent.rank as usize]));
        }
        self.end_round(&survivors);
        Ok((survivors, self.round))
    }
}
