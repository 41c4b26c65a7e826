//! The calls that make a communicator from another. A parent of one rank has no peers to agree with.

use super::environment::{Deadline, run_in_job};
use super::membership::{Membership, solitary};
use crate::control::protocol::calls::{self, Survivors};
use crate::error::Result;
use std::sync::Arc;

fn narrow(ranks: &[usize]) -> Arc<[u32]> {
    ranks.iter().map(|rank| *rank as u32).collect()
}

/// Forms the communicator of `ranks` of `parent`, in that order. Only they call, with the same
/// `number`, which they have not used before. `call` is the parent's collective that a rank must
/// finish before it can come, or zero.
pub fn derive(
    parent: &Membership,
    ranks: &[usize],
    number: u64,
    call: u64,
    deadline: &Deadline,
) -> Result<Membership> {
    let Some(id) = parent.id() else { return solitary() };
    let derive = || run_in_job(calls::derive(deadline, id, &narrow(ranks), number, call));
    parent.activity.during("a new communicator", derive)
}

/// Runs a call that makes a communicator to go on with, in place of `parent`.
fn succeed<T>(
    parent: &Membership,
    name: &'static str,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    let made = parent.activity.during(name, || run_in_job(call));
    made.inspect(|_| parent.activity.notes().has_successor = true)
}

/// How far a rank has come in making children of a communicator, outside its collectives.
#[derive(Default)]
pub struct Attempts(calls::Attempts<Membership>);

impl Attempts {
    /// Forms the communicator of `ranks`, which ascend.
    pub fn shrink(
        &mut self,
        parent: &Membership,
        ranks: &[usize],
        deadline: &Deadline,
    ) -> Result<Membership> {
        let size = parent.rank_table.members.len() as u32;
        parent.id().map_or_else(solitary, |id| {
            succeed(parent, "shrink", self.0.shrink(deadline, id, narrow(ranks), size))
        })
    }

    /// Forms the communicator of the ranks that are left.
    pub fn recover(
        &mut self,
        parent: &Membership,
        deadline: &Deadline,
    ) -> Result<(Membership, Arc<Survivors>)> {
        let completed = parent.status_block().completed();
        match parent.id() {
            Some(id) => succeed(parent, "recover", self.0.recover(deadline, id, completed)),
            None => Ok((
                solitary()?,
                Arc::new(Survivors { ranks: [0].into(), completed, choices: None }),
            )),
        }
    }

    /// For a split after a revoke: each rank's colour and key, and a number for the occasion. A rank
    /// that is gone has no colour.
    pub fn agree_on_choices(
        &mut self,
        parent: &Membership,
        own: [i64; 2],
        deadline: &Deadline,
    ) -> Result<(Vec<[i64; 2]>, u64)> {
        let Some(id) = parent.id() else { return Ok((vec![own], 0)) };
        let (survivors, number) = succeed(
            parent,
            "split",
            self.0.agree_on_choices(deadline, id, parent.status_block().completed(), own),
        )?;
        let mut choices = vec![[-1, 0]; parent.rank_table.members.len()];
        for (rank, choice) in survivors.ranks.iter().zip(survivors.choices.iter().flatten()) {
            choices[*rank as usize] = *choice;
        }
        choices[id.rank as usize] = own;
        Ok((choices, number))
    }
}
