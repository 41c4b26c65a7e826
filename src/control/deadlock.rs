//! Finds ranks that wait for each other in different shrinks, or in a shrink and a recovery.
//!
//! It chases edges, as in the Chandy-Misra-Haas algorithm. A waiting rank sends a *claim* to ranks
//! that it needs: its own [`Intent`], and the intents that are stuck behind it. A rank that gets its
//! own intent back has found a cycle. Ranks may make several shrinks of one parent, so a rank that
//! is merely busy with another is not an error.

use super::membership::Membership;
use super::node::{self, Node};
use super::rank_state::RankState;
use super::rank_table::list;
use crate::error::{Error, Fault, Result};
use crate::wire::{Claim, Conflict, Intent, Message, Name};
use std::collections::{BTreeMap, BTreeSet, HashSet};

/// The first rank of an intent tells all its ranks. The others tell it, and this many after them.
const FAN_OUT: usize = 15;

/// What one rank knows of who waits for whom.
#[derive(Default)]
pub struct Intents {
    current: Option<Intent>,
    entered: HashSet<Intent>,
    /// This rank's last intent, if it was a shrink that succeeded.
    shrunk: Option<Intent>,
    /// The latest claim of each rank on this one, and of this one on each rank.
    claims: BTreeMap<usize, Claim>,
    told: BTreeMap<usize, Claim>,
    conflicts: Vec<Conflict>,
}

impl Intents {
    fn conflict_over(&self, intent: &Intent) -> Option<&Conflict> {
        self.conflicts.iter().find(|conflict| conflict.intents.contains(intent))
    }

    /// The intents that `claim` shows to be stuck for as long as this rank is in `own`.
    fn stuck<'a>(&self, own: &Intent, claim: &'a Claim) -> impl Iterator<Item = &'a Intent> {
        let both_recover = own.excluded.is_empty() && claim.intent.excluded.is_empty();
        let is_ahead = !both_recover && !self.entered.contains(&claim.intent);
        let behind = claim.behind.iter().filter(move |_| is_ahead || claim.intent == *own);
        behind.chain(is_ahead.then_some(&claim.intent)).collect::<Vec<_>>().into_iter()
    }
}

fn purpose(intent: &Intent) -> String {
    match &intent.excluded[..] {
        [] => "recovers".into(),
        excluded => format!("shrinks without {}", list(excluded)),
    }
}

/// A rank is in a shrink or a recovery until this is dropped.
pub struct Intending<'a>(&'a Membership);

impl Drop for Intending<'_> {
    fn drop(&mut self) {
        self.0.events().intents.current = None;
    }
}

impl Membership {
    pub fn intend(&self, intent: &Intent) -> Intending<'_> {
        let intents = &mut self.events().intents;
        intents.entered.insert(intent.clone());
        (intents.current, intents.shrunk) = (Some(intent.clone()), None);
        Intending(self)
    }

    /// Notes that a shrink has succeeded. The ranks that it left out may be waiting for this one.
    pub fn shrunk(&self, intent: Intent) {
        self.events().intents.shrunk = Some(intent);
        if let Some(job) = self.job() {
            node::with(|node| self.turn_away_excluded(node, job.tag));
        }
    }

    /// Why `intent` cannot succeed, and all the intents that are known not to.
    pub fn conflict_over(&self, intent: &Intent) -> Option<(Error, Vec<Intent>)> {
        let intents = &self.events().intents;
        let failed = intents.conflicts.iter().flat_map(|conflict| conflict.intents.iter().cloned());
        Some((intents.conflict_over(intent)?.error.clone(), failed.collect()))
    }

    /// Tells the ranks that the current intent needs, if there is one. Fails if it cannot succeed.
    pub(super) fn check_intent(&self) -> Result<()> {
        let Some((job, own)) = self.job().zip(self.events().intents.current.clone()) else {
            return Ok(());
        };
        node::with(|node| match self.find_cycle(&own) {
            Ok(behind) => self.claim(node, job.tag, Claim { intent: own.clone(), behind }),
            Err(conflict) => self.spread(node, job.tag, conflict),
        });
        self.conflict_over(&own).map_or(Ok(()), |(error, _)| Err(error))
    }
}

impl RankState {
    fn disagreement(&self, peer: usize, theirs: &Intent, ours: &Intent, outcome: &str) -> Error {
        let Self { rank_table, .. } = self;
        let [theirs, ours] = [(peer, theirs), (rank_table.rank, ours)]
            .map(|(rank, intent)| format!("{} {}", rank_table.describe(rank), purpose(intent)));
        let ranks = vec![peer.min(rank_table.rank), peer.max(rank_table.rank)];
        Error::usage(format!("{theirs}, and {ours}; {outcome}")).with_fault(Fault::Mismatch, ranks)
    }

    /// The intents that are stuck behind `own`, unless it is one of them.
    fn find_cycle(&self, own: &Intent) -> Result<Vec<Intent>, Conflict> {
        let intents = &self.events().intents;
        let mut behind = BTreeSet::new();
        for (&peer, claim) in &intents.claims {
            let stuck: Vec<Intent> = intents.stuck(own, claim).cloned().collect();
            if stuck.contains(own) {
                let cure = "they wait for each other. Give every rank the same call and list";
                let error = self.disagreement(peer, &claim.intent, own, cure);
                return Err(Conflict { intents: stuck, error });
            }
            behind.extend(stuck);
        }
        Ok(behind.into_iter().collect())
    }

    fn claim(&self, node: &mut Node, job: Name, claim: Claim) {
        let own = self.rank_table.rank;
        let is_needed = |rank: &usize| {
            claim.intent.excluded.binary_search(rank).is_err()
                && (*rank == own || self.departure_of(node, job, *rank).is_none())
        };
        let ranks: Vec<usize> = (0..self.rank_table.members.len()).filter(is_needed).collect();
        let place = ranks.partition_point(|rank| *rank < own);
        let count = if place == 0 { ranks.len() } else { FAN_OUT };
        let next = ranks[place + 1..].iter().chain(&ranks[..place]).take(count);
        let mut targets: BTreeSet<usize> = next.chain(&ranks[..1]).copied().collect();
        {
            let Intents { claims, told, .. } = &mut self.events().intents;
            targets.extend(claims.keys().filter(|rank| ranks.binary_search(rank).is_ok()));
            targets.retain(|to| {
                *to != own && told.insert(*to, claim.clone()).as_ref() != Some(&claim)
            });
        }
        // A send can find that a process has gone, and then takes the lock of the events.
        for to in targets {
            let message =
                Message::Claim { context: self.context, from: own, to, claim: claim.clone() };
            node.send(job, self.rank_table.members[to].address.name, message, None);
        }
    }

    fn tell_of(&self, node: &mut Node, job: Name, to: usize, conflict: Conflict) {
        let message = Message::Conflict { context: self.context, to, conflict };
        node.send(job, self.rank_table.members[to].address.name, message, None);
    }

    /// Keeps a conflict, and if it is new, passes it back along the claims.
    pub(super) fn spread(&self, node: &mut Node, job: Name, conflict: Conflict) {
        let concerned: BTreeSet<usize> = {
            let intents = &mut self.events().intents;
            if conflict.intents.iter().all(|intent| intents.conflict_over(intent).is_some()) {
                return;
            }
            intents.conflicts.push(conflict.clone());
            intents.claims.keys().chain(intents.told.keys()).copied().collect()
        };
        concerned.into_iter().for_each(|rank| self.tell_of(node, job, rank, conflict.clone()));
    }

    pub(super) fn hear_claim(&self, node: &mut Node, job: Name, from: usize, claim: Claim) {
        if from >= self.rank_table.members.len() {
            return;
        }
        let known = self.events().intents.conflict_over(&claim.intent).cloned();
        self.events().intents.claims.insert(from, claim);
        match known {
            Some(conflict) => self.tell_of(node, job, from, conflict),
            None => self.turn_away_excluded(node, job),
        }
    }

    /// A rank that has gone on from a failed parent will not come back for those that it left out.
    fn turn_away_excluded(&self, node: &mut Node, job: Name) {
        let conflicts: Vec<Conflict> = {
            let events = self.events();
            let has_failed = events.failure.is_some() || !events.dead().is_empty();
            let Some(own) = events.intents.shrunk.as_ref().filter(|_| has_failed) else { return };
            let conflict = |(&peer, claim): (&usize, &Claim)| {
                let outcome = format!("rank {} has gone on already", self.rank_table.rank);
                let error = self.disagreement(peer, &claim.intent, own, &outcome);
                Conflict { intents: vec![claim.intent.clone()], error }
            };
            let claims = events.intents.claims.iter();
            claims.filter(|(peer, _)| own.excluded.contains(peer)).map(conflict).collect()
        };
        conflicts.into_iter().for_each(|conflict| self.spread(node, job, conflict));
    }
}
