//! Runs one call outside a group.

use super::call::{Call, Kind, Size, Stream};
use super::check::{self, is_with_self, pair_with_self};
use super::communicator::Communicator;
use super::state::{Formed, State};
use crate::engine::{Operation, Transfer, Work};
use crate::error::Result;
use crate::reduce::Operator;
use crate::types::{Collective, DataType, ReduceOp};
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// A communicator that takes calls, and host memory alone. The commonest calls are checked and run
/// through this, since their arguments need no [`Call`] to own them.
#[derive(Clone, Copy)]
pub(crate) struct Host<'a> {
    pub(super) state: &'a Arc<State>,
    formed: &'a Formed,
}

impl Host<'_> {
    /// Runs a collective whose operator, if it has one, is built in.
    ///
    /// # Safety
    /// As for [`Communicator::run_on`].
    #[inline(always)]
    pub unsafe fn run_collective(
        self,
        collective: Collective,
        (input, output, size): (*const u8, *mut u8, Size),
        (dtype, matches_any_type): (DataType, bool),
        (op, root): (Option<ReduceOp>, i64),
        stream: Option<Stream>,
    ) -> Result<()> {
        // It holds nothing to drop.
        let operation = &mut *ManuallyDrop::new(Operation::new(
            collective,
            input,
            output,
            dtype,
            op.map(Operator::Builtin),
        ));
        check::collective(operation, (size, root), matches_any_type, self.formed)?;
        let (key, Operation { input, output, .. }) = (operation.key(), &*operation);
        if let Some(Stream(stream)) = stream.filter(|_| !operation.is_empty()) {
            // SAFETY: promised by the caller.
            unsafe { self.formed.host_pages.admit_both(*input, *output, stream) }?;
        }
        // SAFETY: promised by the caller.
        unsafe { self.formed.executor.run_collective(key, operation) }
    }

    /// Whether `peer` is another rank than this one, if it is one at all.
    #[inline(always)]
    pub fn is_other(self, peer: i32) -> bool {
        peer as usize != self.formed.rank
    }

    /// Checks a send, or a receive from one rank.
    ///
    /// # Safety
    /// As for [`Communicator::run_on`].
    #[inline(always)]
    pub unsafe fn check_message(
        self,
        is_send: bool,
        (data, count): (*const u8, usize),
        element: (DataType, bool),
        (peer, tag): (i32, i32),
        Stream(stream): Stream,
    ) -> Result<Transfer> {
        let (names, address) = (check::names(is_send), (Some(peer.into()), tag.into()));
        let transfer = check::transfer(names, (data, count), element, address, self.formed.size)?;
        if transfer.bytes > 0 {
            // SAFETY: promised by the caller.
            unsafe { self.formed.host_pages.admit(data.addr(), names[1], stream) }?;
        }
        Ok(transfer)
    }

    /// # Safety
    /// As for [`Communicator::run_on`].
    #[inline(always)]
    pub unsafe fn run_message(self, is_send: bool, transfer: Transfer) -> Result<()> {
        // It holds nothing to drop.
        let work = &mut *ManuallyDrop::new(Work::message(is_send, transfer));
        // SAFETY: promised by the caller.
        unsafe { self.formed.executor.run_together(std::slice::from_mut(work)) }
    }
}

impl Formed {
    /// Does work on host memory, outside a group.
    ///
    /// # Safety
    /// As for [`Executor::run`](crate::engine::Executor::run).
    pub unsafe fn run(&self, work: Work) -> Result<()> {
        if is_with_self(&work, self.rank) {
            return pair_with_self(vec![work], self.rank).map(drop);
        }
        // SAFETY: promised by the caller.
        unsafe { self.executor.run(work) }
    }
}

impl Communicator {
    #[inline(always)]
    pub(crate) fn on_host(&self) -> Option<Host<'_>> {
        let formed = self.state.if_usable().filter(|formed| formed.device.is_none())?;
        Some(Host { state: &self.state, formed })
    }

    /// Makes `call`, and returns when it is complete. A refused argument leaves the communicator
    /// usable. After an error that has a [`fault`](crate::Error::fault), every call gives that error.
    pub fn run(&self, call: Call<'_>) -> Result<()> {
        let Call { input, output, dtype, matches_any_type, .. } = call;
        if let (Kind::Collective { collective, size, op, root }, Some(host)) =
            (&call.kind, self.on_host())
            && let None | Some(Operator::Builtin(_)) = op
        {
            let op = if let Some(Operator::Builtin(op)) = op { Some(*op) } else { None };
            let (buffers, element) = ((input, output, *size), (dtype, matches_any_type));
            // SAFETY: there is no stream, and the call borrows its buffers.
            return unsafe {
                host.run_collective(*collective, buffers, element, (op, *root), None)
            };
        }
        // SAFETY: there is no stream.
        unsafe { self.run_on(call, None) }
    }

    /// [`run`](Self::run), or with a `stream` and CUDA's memory, only puts the call on that.
    ///
    /// # Safety
    /// In that case the stream is valid, and the buffers stay so until it has passed the call.
    pub(crate) unsafe fn run_on(&self, call: Call<'_>, stream: Option<Stream>) -> Result<()> {
        let formed = self.state.usable()?;
        let work = call.check(formed)?;
        // SAFETY: promised by the caller.
        if let Some(ordered) = unsafe { formed.need(&work, stream) }? {
            return self.run_in_order(work, ordered);
        }
        formed.settle()?;
        // SAFETY: the call's borrows last until this returns.
        unsafe { formed.run(work) }
    }
}
