//! Calls that are made together.

use super::call::{Call, Stream};
use super::check::pair_with_self;
use super::communicator::Communicator;
use super::state::{Formed, State};
use crate::cuda::{self, Ordered};
use crate::engine::{Executor, Work};
use crate::error::{Error, Result};
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

/// How many of a group's communicators are found by a scan.
const SCANNED: usize = 16;

/// Calls, on one communicator or many, that progress together.
///
/// Use one where a call could wait for a later one: a send and a receive between two ranks, or
/// several ranks that one thread drives. Each communicator's collectives keep their order.
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    batches: Vec<(Arc<State>, Vec<Work>)>,
    /// The numbers of the batches past those that are scanned, by their communicators' addresses.
    numbers: BTreeMap<usize, usize>,
    /// The calls that run in stream order, each with the number of its batch.
    ordered: Vec<(usize, Ordered)>,
    buffers: PhantomData<Call<'a>>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks `call`, and adds it. A refused call leaves the group as it was.
    pub fn add(&mut self, comm: &Communicator, call: Call<'a>) -> Result<()> {
        // SAFETY: there is no stream.
        unsafe { self.add_on(comm, call, None) }
    }

    /// # Safety
    /// As for [`Communicator::run_on`], until the group has run.
    pub(crate) unsafe fn add_on(
        &mut self,
        comm: &Communicator,
        call: Call<'a>,
        stream: Option<Stream>,
    ) -> Result<()> {
        let formed = comm.state.usable()?;
        let work = call.check(formed)?;
        // SAFETY: promised by the caller.
        let ordered = unsafe { formed.need(&work, stream) }?;
        self.push(&comm.state, work, ordered);
        Ok(())
    }

    pub(super) fn push(&mut self, state: &Arc<State>, work: Work, ordered: Option<Ordered>) {
        let mut scanned = self.batches.iter().take(SCANNED);
        let batch =
            match (scanned.position(|(other, _)| Arc::ptr_eq(other, state)), self.batches.len()) {
                (Some(batch), _) | (None, batch @ ..SCANNED) => batch,
                (None, next) => *self.numbers.entry(Arc::as_ptr(state).addr()).or_insert(next),
            };
        self.ordered.extend(ordered.map(|call| (batch, call)));
        match self.batches.get_mut(batch) {
            Some((_, works)) => works.push(work),
            None => self.batches.push((state.clone(), vec![work])),
        }
    }

    /// Whether no call has been added.
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Makes the calls, and returns when all have ended, with the first error. Those that were
    /// [enqueued](Self::enqueue) are only put on their streams.
    pub fn run(mut self) -> Result<()> {
        if !self.ordered.is_empty() {
            return self.launch();
        }
        // SAFETY: the group borrows the buffers of its calls.
        unsafe { Executor::run_all(self.take_work()?) }
    }

    /// Streams come first, since the host's calls may wait for a peer that waits for them.
    #[inline(never)]
    fn launch(mut self) -> Result<()> {
        let (mut on_streams, mut on_host, mut awaited) = (Vec::new(), Vec::new(), Vec::new());
        let mut by_batch = vec![Vec::new(); self.batches.len()];
        self.ordered.iter().for_each(|&(batch, call)| by_batch[batch].push(call));
        for ((state, works), ordered) in self.batches.iter_mut().zip(by_batch) {
            let formed @ Formed { executor, device, .. } = state.usable()?;
            let blocks = ordered.len() < works.len() || ordered.iter().any(|call| call.blocks);
            let works = pair_with_self(std::mem::take(works), formed.rank)?;
            match device.as_deref().filter(|_| !ordered.is_empty()) {
                Some(device) => {
                    on_streams.push(cuda::Batch { device, executor, works, ordered, blocks });
                    awaited.extend(blocks.then_some(formed));
                }
                None => on_host.push((formed, works)),
            }
        }
        let run_on_host = |mut batches: Vec<_>| {
            let mut settled = Ok(());
            for (formed, works) in on_host {
                settled = settled.and(formed.settle());
                batches.extend(settled.is_ok().then_some((&formed.executor, works)));
            }
            // SAFETY: the group borrows the buffers of its calls on the host.
            settled.and(unsafe { Executor::run_all(batches) })
        };
        // SAFETY: those who gave a stream answer for their buffers; all others are waited for.
        let result = unsafe { cuda::launch(on_streams, run_on_host) }?;
        awaited.into_iter().map(Formed::settle).fold(result, Result::and)
    }

    pub(super) fn communicators(&self) -> Vec<Arc<State>> {
        self.batches.iter().map(|(state, _)| state.clone()).collect()
    }

    /// The work, for the executors. It is all on host memory.
    pub(super) fn take_work(&mut self) -> Result<Vec<(&Executor, Vec<Work>)>> {
        if self.ordered.iter().any(|call| !call.1.is_optional) {
            return Err(Error::usage(
                "calls on CUDA memory end in stream order, not with a request; end their group as usual",
            ));
        }
        let batches = self.batches.iter_mut().map(|(state, works)| {
            let formed = state.usable()?;
            formed.settle()?;
            Ok((&formed.executor, pair_with_self(std::mem::take(works), formed.rank)?))
        });
        batches.collect()
    }
}
