//! What a rank remembers of its shrinks and recoveries.

use crate::control::Membership;
use crate::error::{Error, Result};
use crate::wire::Intent;
use std::collections::HashMap;

/// What the survivors of [`recover`](super::Communicator::recover) have agreed on. All of them get the same.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// For each rank of the new communicator, its rank in the old one. They ascend.
    pub members: Vec<usize>,
    /// The number of the last collective on the old communicator that all of them completed. Some
    /// may have completed later ones; see [`completed`](super::Communicator::completed).
    pub completed: u64,
}

/// How far a rank has come in making children of a communicator, outside its collectives.
#[derive(Default)]
pub(super) struct Attempts {
    /// The number of the current try at a recovery, or at a split after a revoke. It moves on only
    /// when it must on all ranks.
    pub round: u64,
    /// The last try's members and why it failed, if it did.
    pub setback: Option<(Vec<usize>, Error)>,
    /// The child of a try that ran out of time in its commit.
    pub uncommitted: Option<(Membership, Recovery)>,
    /// How many tries without each list of ranks are over. The ranks on a list need not know. The
    /// empty list counts the recoveries that ended in a conflict.
    pub tries: HashMap<Vec<usize>, u64>,
}

impl Attempts {
    pub fn next_intent(&self, excluded: Vec<usize>) -> Intent {
        let attempt = self.tries.get(&excluded).map_or(1, |over| over + 1);
        Intent { attempt, round: if excluded.is_empty() { self.round } else { 0 }, excluded }
    }

    /// Runs `wait` as `intent`. After a conflict, every intent in it counts as tried, so that its
    /// ranks agree on the number of their next.
    pub fn pursue<T>(
        &mut self,
        member: &Membership,
        intent: &Intent,
        wait: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let _intending = member.intend(intent);
        wait().map_err(|error| {
            let Some((conflict, failed)) = member.conflict_over(intent) else { return error };
            for Intent { excluded, attempt, .. } in failed {
                let over = self.tries.entry(excluded).or_default();
                *over = attempt.max(*over);
            }
            conflict
        })
    }
}
