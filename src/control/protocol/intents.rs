//! Finds ranks that wait for each other in different shrinks, or in a shrink and a recovery.
//!
//! A rank that has waited for a while publishes its [`Intent`]. A rank that is needed there, and is
//! in another, publishes that the one waits on the other. A cycle of those waits can never end. Ranks
//! may make several shrinks of one parent, so a rank that is merely busy with another is no error.

use super::table::{list, widen};
use super::view::Scope;
use crate::error::{Error, Fault};
use crate::wire::{Intent, Notice};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Intents {
    /// The intent that this rank is in, and the ranks that it leaves out.
    current: Option<(Intent, Vec<u32>)>,
    entered: BTreeSet<Intent>,
    /// Those whose ranks are no longer waiting.
    withdrawn: BTreeSet<Intent>,
    /// The ranks that this one's last intent left out, if it was a shrink that succeeded.
    pub shrunk: Option<Vec<u32>>,
    lists: BTreeMap<Intent, Vec<u32>>,
    /// For an intent and one that it waits on, a rank that the first needs and the second has.
    waits: BTreeMap<(Intent, Intent), u32>,
    conflicts: Vec<(Vec<Intent>, Error)>,
}

fn disagreement(scope: &Scope, ranks: [(u32, &[u32]); 2], outcome: &str) -> Error {
    let [theirs, ours] = ranks.map(|(rank, excluded)| match excluded {
        [] => format!("{} recovers", scope.view.ranks.describe(rank)),
        _ => format!(
            "{} shrinks without {}",
            scope.view.ranks.describe(rank),
            list(&widen(excluded))
        ),
    });
    let ranks = widen(&[ranks[0].0.min(ranks[1].0), ranks[0].0.max(ranks[1].0)]);
    Error::usage(format!("{theirs}, and {ours}; {outcome}")).with_fault(Fault::Mismatch, ranks)
}

/// The number of an intent's attempt at a communicator. A recovery keeps its own through conflicts.
pub fn attempt_of(Intent { list, attempt, round }: Intent) -> u64 {
    list.wrapping_add(if list == 0 { round } else { attempt })
}

impl Intents {
    pub fn enter(&mut self, intent: Intent, excluded: Vec<u32>) {
        self.entered.insert(intent);
        (self.current, self.shrunk) = (Some((intent, excluded)), None);
    }

    pub fn leave(&mut self) {
        self.current = None;
    }

    pub fn hear(&mut self, notice: &Notice, size: u32) {
        match notice {
            Notice::Intent(intent, excluded) => drop(self.lists.insert(*intent, excluded.clone())),
            Notice::Waits { waiting, rank, on } if *rank < size => {
                self.waits.insert((*waiting, *on), *rank);
            }
            Notice::Conflict(intents, error) => {
                self.conflicts.push((intents.clone(), error.clone()))
            }
            Notice::Withdrawn(attempt, _) => {
                self.withdrawn.extend(self.lists.keys().filter(|it| attempt_of(**it) == *attempt));
            }
            _ => {}
        }
    }

    /// Why the current intent cannot succeed.
    pub fn conflict(&self) -> Option<&Error> {
        let (own, _) = self.current.as_ref()?;
        self.conflicts.iter().find(|conflict| conflict.0.contains(own)).map(|conflict| &conflict.1)
    }

    /// All intents that are known not to succeed.
    pub fn failed(&self) -> impl Iterator<Item = Intent> {
        self.conflicts.iter().flat_map(|conflict| conflict.0.iter().copied())
    }

    fn is_over(&self, intent: &Intent) -> bool {
        self.withdrawn.contains(intent) || self.failed().any(|failed| failed == *intent)
    }

    /// For a rank that has been waiting: publishes what it knows, and any cycle through its intent.
    pub fn look(&self, scope: &mut Scope) {
        let Some((own, excluded)) = self.current.as_ref().filter(|it| !self.is_over(&it.0)) else {
            return;
        };
        let rank = scope.rank();
        scope.publish(Notice::Intent(*own, excluded.clone()));
        for (other, theirs) in &self.lists {
            let both_recover = own.list == 0 && other.list == 0;
            if !(both_recover || self.entered.contains(other) || theirs.contains(&rank)) {
                scope.publish(Notice::Waits { waiting: *other, rank, on: *own });
            }
        }
        let Some(cycle) = self.find_cycle(*own) else { return };
        let (next, last) = (cycle[1], cycle[cycle.len() - 1]);
        if let Some(theirs) = self.lists.get(&next) {
            let ranks =
                [(self.waits[&(*own, next)], &theirs[..]), (self.waits[&(last, *own)], excluded)];
            let cure = "they wait for each other. Give every rank the same call and list";
            scope.publish(Notice::Conflict(cycle, disagreement(scope, ranks, cure)));
        }
    }

    /// The intents on a way from `own` back to it, `own` first.
    fn find_cycle(&self, own: Intent) -> Option<Vec<Intent>> {
        let (mut ways, mut seen) = (vec![vec![own]], BTreeSet::from([own]));
        while let Some(way) = ways.pop() {
            for (_, on) in self.waits.keys().filter(|wait| Some(&wait.0) == way.last()) {
                if *on == own && way.len() > 1 {
                    return Some(way);
                }
                if !self.is_over(on) && seen.insert(*on) {
                    ways.push([&way[..], &[*on]].concat());
                }
            }
        }
        None
    }

    /// Rank `peer` has shrunk the failed communicator without this one, and will not come back.
    pub fn hear_gone_on(&self, peer: u32, theirs: &[u32], scope: &mut Scope) {
        if let Some((own, excluded)) = &self.current {
            let outcome = format!("rank {peer} has gone on already");
            let error = disagreement(scope, [(scope.rank(), excluded), (peer, theirs)], &outcome);
            scope.publish(Notice::Conflict(vec![*own], error));
        }
    }
}
