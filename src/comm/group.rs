//! Calls that are made together.

use super::call::{Call, Stream};
use super::check::{is_with_self, pair_with_self};
use super::communicator::Communicator;
use super::run::Host;
use super::state::{Formed, State};
use crate::cuda::{self, Ordered};
use crate::engine::{Executor, Started, Transfer, Work};
use crate::error::{Error, Result};
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

/// How many of a group's communicators are found by a scan.
const SCANNED: usize = 16;
/// For how many calls a group keeps its memory.
const KEPT: usize = 1024;

/// Calls, on one communicator or many, that progress together.
///
/// Use one where a call could wait for a later one: a send and a receive between two ranks, or
/// several ranks that one thread drives. Each communicator's collectives keep their order.
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    /// The calls, for as long as they are all on host memory, and with peers of this communicator.
    state: Option<Arc<State>>,
    works: Vec<Work>,
    /// Whether those may be more than messages.
    needs_drop: bool,
    /// All the calls, once they are not.
    mixed: Option<Box<Mixed>>,
    buffers: PhantomData<Call<'a>>,
}

#[derive(Default)]
struct Mixed {
    batches: Vec<(Arc<State>, Vec<Work>)>,
    /// The numbers of the batches past those that are scanned, by their communicators' addresses.
    numbers: BTreeMap<usize, usize>,
    /// The calls that run in stream order, each with the number of its batch.
    ordered: Vec<(usize, Ordered)>,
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
        self.push(&comm.state, is_with_self(&work, formed.rank), work, ordered);
        Ok(())
    }

    /// Adds a message that `host` has checked, and that is with another rank.
    ///
    /// # Safety
    /// Its buffer stays valid until the group has run.
    #[inline(always)]
    pub(crate) unsafe fn add_message(&mut self, host: Host, is_send: bool, transfer: Transfer) {
        self.works.reserve(1);
        // Written in its place, where a push would copy it from the stack.
        self.works.spare_capacity_mut()[0].write(Work::message(is_send, transfer));
        // SAFETY: the next element has just been written.
        unsafe { self.works.set_len(self.works.len() + 1) };
        self.assign_last(host.state, true, None);
    }

    pub(super) fn push(
        &mut self,
        state: &Arc<State>,
        is_with_self: bool,
        work: Work,
        ordered: Option<Ordered>,
    ) {
        self.works.push(work);
        self.needs_drop = true;
        self.assign_last(state, !is_with_self && ordered.is_none(), ordered);
    }

    /// Notes the communicator of the call that was pushed last.
    #[inline(always)]
    fn assign_last(&mut self, state: &Arc<State>, is_plain: bool, ordered: Option<Ordered>) {
        match &self.state {
            Some(first) if is_plain && Arc::ptr_eq(first, state) => {}
            None if is_plain && self.mixed.is_none() => self.state = Some(state.clone()),
            _ => self.mix_last(state, ordered),
        }
    }

    /// Moves the call that was pushed last, and any before it, among the mixed ones.
    #[inline(never)]
    fn mix_last(&mut self, state: &Arc<State>, ordered: Option<Ordered>) {
        let work = self.works.pop().expect("a call has been pushed");
        let mixed = self.mixed.get_or_insert_default();
        mixed
            .batches
            .extend(self.state.take().map(|first| (first, std::mem::take(&mut self.works))));
        mixed.push(state, work, ordered);
    }

    /// Whether no call has been added.
    pub fn is_empty(&self) -> bool {
        self.state.is_none() && self.mixed.is_none()
    }

    /// Makes the calls, and returns when all have ended, with the first error. Those that were
    /// [enqueued](Self::enqueue) are only put on their streams.
    pub fn run(mut self) -> Result<()> {
        self.run_and_clear()
    }

    /// [`run`](Self::run), which leaves the group empty, and with its memory if that is little.
    #[inline(always)]
    pub(crate) fn run_and_clear(&mut self) -> Result<()> {
        let Some(state) = self.state.take() else {
            return self.mixed.take().map_or(Ok(()), |mixed| mixed.run());
        };
        let result = match state.usable().and_then(|formed| formed.settle().map(|()| formed)) {
            // SAFETY: the group borrows the buffers of its calls.
            Ok(formed) => unsafe { formed.executor.run_together(&mut self.works) },
            Err(error) => Err(error),
        };
        if self.needs_drop || self.works.len() > KEPT {
            self.clear();
        }
        // SAFETY: what is left is messages, which hold nothing to drop.
        unsafe { self.works.set_len(0) };
        result
    }

    #[inline(never)]
    fn clear(&mut self) {
        self.works.clear();
        self.works.shrink_to(KEPT);
        self.needs_drop = false;
    }

    /// Starts the calls, which are all on host memory, and leaves the group empty.
    ///
    /// # Safety
    /// What the group borrows stays borrowed until they have ended.
    pub(super) unsafe fn start(&mut self) -> Result<Started> {
        let Some(state) = self.state.take() else {
            // SAFETY: promised by the caller.
            return unsafe {
                Executor::start_all(self.mixed.take().unwrap_or_default().take_work()?)
            };
        };
        let usable = state.usable().and_then(|formed| formed.settle().map(|()| formed));
        let formed = usable.inspect_err(|_| self.clear())?;
        // SAFETY: promised by the caller.
        unsafe { formed.executor.start(&mut self.works) }
    }

    pub(super) fn communicators(&self) -> Vec<Arc<State>> {
        let batches = self.mixed.iter().flat_map(|mixed| &mixed.batches);
        batches.map(|(state, _)| state).chain(&self.state).cloned().collect()
    }
}

impl Mixed {
    fn push(&mut self, state: &Arc<State>, work: Work, ordered: Option<Ordered>) {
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

    #[inline(never)]
    fn run(mut self) -> Result<()> {
        let _mode = crate::float_mode::Guard::enter();
        if !self.ordered.is_empty() {
            return self.launch();
        }
        // SAFETY: the group borrows the buffers of its calls.
        unsafe { Executor::run_all(self.take_work()?) }
    }

    /// Streams come first, since the host's calls may wait for a peer that waits for them.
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

    /// The work, for the executors. It is all on host memory.
    fn take_work(&mut self) -> Result<Vec<(&Executor, Vec<Work>)>> {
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
