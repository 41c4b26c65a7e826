//! Calls that are made together.

use super::call::Call;
use super::check::pair_with_self;
use super::communicator::{Communicator, State};
use crate::error::Result;
use crate::exec::{Executor, Work};
use std::marker::PhantomData;
use std::sync::Arc;

/// Calls, on one communicator or many, that progress together.
///
/// Use one where a call could wait for a later one: a send and a receive between two ranks, or
/// several ranks that one thread drives. Each communicator's collectives keep their order.
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    batches: Vec<(Arc<State>, Vec<Work>)>,
    buffers: PhantomData<Call<'a>>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks `call`, and adds it. A refused call leaves the group as it was.
    pub fn add(&mut self, comm: &Communicator, call: Call<'a>) -> Result<()> {
        let formed = comm.state.usable()?;
        let work = call.check(formed)?;
        match self.batches.iter_mut().rfind(|(state, _)| Arc::ptr_eq(state, &comm.state)) {
            Some((_, works)) => works.push(work),
            None => self.batches.push((comm.state.clone(), vec![work])),
        }
        Ok(())
    }

    /// Whether no call has been added.
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Makes the calls, and returns when all have ended, with the first error.
    pub fn run(mut self) -> Result<()> {
        Executor::run_all(self.take_work()?)
    }

    pub(super) fn communicators(&self) -> Vec<Arc<State>> {
        self.batches.iter().map(|(state, _)| state.clone()).collect()
    }

    pub(super) fn take_work(&mut self) -> Result<Vec<(&Executor, Vec<Work>)>> {
        let batches = self.batches.iter_mut().map(|(state, works)| {
            let formed = state.usable()?;
            Ok((&formed.executor, pair_with_self(std::mem::take(works), formed.rank)?))
        });
        batches.collect()
    }
}
