//! Runs one call outside a group.

use super::call::{Call, Stream};
use super::check::pair_with_self;
use super::communicator::Communicator;
use super::state::Formed;
use crate::engine::Work;
use crate::error::Result;
use std::sync::atomic::Ordering::Relaxed;

impl Formed {
    /// Does work on host memory, outside a group.
    ///
    /// # Safety
    /// As for [`Executor::run`].
    #[inline(always)]
    pub unsafe fn run(&self, work: Work) -> Result<()> {
        match &work {
            Work::Send(transfer) | Work::Receive(transfer) if transfer.peer == Some(self.rank) => {
                pair_with_self(vec![work], self.rank).map(drop)
            }
            // SAFETY: promised by the caller.
            _ => unsafe { self.executor.run(work) },
        }
    }
}

impl Communicator {
    /// Makes `call`, and returns when it is complete. A refused argument leaves the communicator
    /// usable. After an error that has a [`fault`](Error::fault), every call gives that error.
    #[inline(always)]
    pub fn run(&self, call: Call<'_>) -> Result<()> {
        // SAFETY: there is no stream.
        unsafe { self.repeat(&call, None).unwrap_or_else(|| self.run_on(call, None)) }
    }

    /// Makes `call` if it is small, on host memory, and like one that was made before.
    ///
    /// # Safety
    /// As for [`run_on`](Self::run_on).
    #[inline(always)]
    pub(crate) unsafe fn repeat(
        &self,
        call: &Call<'_>,
        stream: Option<Stream>,
    ) -> Option<Result<()>> {
        let state = &*self.state;
        let formed = state.formed.get()?;
        if formed.device.is_some()
            || state.finalized.load(Relaxed)
            || state.fork_count.is_inherited()
        {
            return None;
        }
        let repeat = call.as_repeat(formed)?;
        if let Some(Stream(stream)) = stream {
            // SAFETY: promised by the caller. A refusal is left for the full checks to report.
            unsafe { formed.host_pages.admit_both(repeat.input, repeat.output, stream) }.ok()?;
        }
        // SAFETY: the call borrows its buffers.
        unsafe { formed.executor.repeat(&repeat) }
    }

    /// [`run`](Self::run), or with a `stream` and CUDA's memory, only puts the call on that.
    ///
    /// # Safety
    /// In that case the stream is valid, and the buffers stay so until it has passed the call.
    pub(crate) unsafe fn run_on(&self, call: Call<'_>, stream: Option<Stream>) -> Result<()> {
        let formed = self.state.usable()?;
        if formed.device.is_some() {
            // SAFETY: promised by the caller.
            return unsafe { self.run_beside_cuda(call, stream) };
        }
        let work = call.check(formed)?;
        if let Some(Stream(stream)) = stream {
            // SAFETY: promised by the caller.
            unsafe { formed.host_pages.admit_work(&work, formed.size, stream) }?;
        }
        // SAFETY: the call's borrows last until this returns.
        unsafe { formed.run(work) }
    }
}
