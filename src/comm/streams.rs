//! Calls on CUDA memory, which run in the order of a stream.

use super::call::{Call, Reduction, Stream};
use super::communicator::Communicator;
use super::group::Group;
use super::state::Formed;
use crate::cuda::{Memory, Ordered, Shrink};
use crate::engine::Work;
use crate::error::{Error, Result};
use crate::types::{Collective, Element};

/// A call for [`Communicator::enqueue`] or [`Group::enqueue`].
#[must_use = "a call does nothing until it is enqueued"]
pub struct StreamCall {
    call: Call<'static>,
    stream: Stream,
}

macro_rules! stream_calls {
    ($($(#[$doc:meta])* $name:ident($($parameter:ident: $type:ty),*) => $call:expr;)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// The stream is valid until the call is on it, which in a group is when that has run. The
        /// buffers that this rank needs are valid, and left to the call, until the stream has
        /// passed it.
        pub unsafe fn $name<T: Element>(self, $($parameter: $type),*) -> StreamCall {
            // SAFETY: promised by the caller.
            StreamCall { call: unsafe { $call }, stream: self }
        }
    )*};
}

/// A rank too large for this is out of range all the same.
fn number(rank: usize) -> i32 {
    rank.try_into().unwrap_or(i32::MAX)
}

/// # Safety
/// As for [`Call::raw`].
unsafe fn collective<T: Element>(
    collective: Collective,
    (input, output, count): (*const T, *mut T, usize),
    op: Option<Reduction>,
    root: usize,
) -> Call<'static> {
    let (op, root) = (op.map(|op| op.0), number(root));
    // SAFETY: promised by the caller.
    unsafe { Call::raw(collective, input.cast(), output.cast(), count, T::TYPE, op, root) }
}

impl Stream {
    stream_calls! {
        /// As [`Call::all_reduce`]. The buffers may be the same.
        all_reduce(input: *const T, output: *mut T, count: usize, op: impl Into<Reduction>) =>
            collective(Collective::AllReduce, (input, output, count), Some(op.into()), 0);
        /// As [`Call::broadcast`].
        broadcast(buffer: *mut T, count: usize, root: usize) =>
            collective(Collective::Broadcast, (buffer, buffer, count), None, root);
        /// As [`Call::reduce`]. The buffers may be the same.
        reduce(input: *const T, output: *mut T, count: usize, op: impl Into<Reduction>, root: usize) =>
            collective(Collective::Reduce, (input, output, count), Some(op.into()), root);
        /// As [`Call::all_gather`]. `input` may be this rank's block of `output`.
        all_gather(input: *const T, output: *mut T, count: usize) =>
            collective(Collective::AllGather, (input, output, count), None, 0);
        /// As [`Call::reduce_scatter`]. `output` may be this rank's block of `input`.
        reduce_scatter(input: *const T, output: *mut T, count: usize, op: impl Into<Reduction>) =>
            collective(Collective::ReduceScatter, (input, output, count), Some(op.into()), 0);
        /// As [`Call::all_to_all`].
        all_to_all(input: *const T, output: *mut T, count: usize) =>
            collective(Collective::AllToAll, (input, output, count), None, 0);
        /// As [`Call::gather`].
        gather(input: *const T, output: *mut T, count: usize, root: usize) =>
            collective(Collective::Gather, (input, output, count), None, root);
        /// As [`Call::scatter`].
        scatter(input: *const T, output: *mut T, count: usize, root: usize) =>
            collective(Collective::Scatter, (input, output, count), None, root);
        /// As [`Call::send`].
        send(data: *const T, count: usize, peer: usize) =>
            Call::raw_send(data.cast(), count, T::TYPE, number(peer), 0);
        /// As [`Call::recv`].
        recv(data: *mut T, count: usize, peer: usize) =>
            Call::raw_recv(data.cast(), count, T::TYPE, Some(number(peer)), 0, std::ptr::null_mut());
    }
}

impl Formed {
    /// Lets the calls that are on streams go first.
    #[inline(always)]
    pub fn settle(&self) -> Result<()> {
        let Some(device) = &self.device else { return Ok(()) };
        crate::float_mode::in_default(|| device.settle(&self.executor))
    }

    /// The program is ending the communicator, so no fault holds its streams any more.
    pub fn stop_holding(&self) {
        self.device.iter().for_each(|device| device.stop_holding());
    }

    /// Until the result is dropped, no fault holds the streams; nor afterwards, if there was one.
    pub fn begin_shrink(&self) -> Option<Shrink<'_>> {
        self.device.as_ref().map(|device| device.begin_shrink(&self.executor))
    }

    /// Drops it, but for the parts that live graphs need, which go after those.
    pub fn retire(mut self) {
        if let Some(device) = self.device.take() {
            device.retire(self);
        }
    }

    /// How `work` runs, if on its `stream`.
    ///
    /// # Safety
    /// As for [`Communicator::run_on`].
    pub unsafe fn need(&self, work: &Work, stream: Option<Stream>) -> Result<Option<Ordered>> {
        let Some(stream) = stream else { return Ok(None) };
        let Some(device) = &self.device else {
            // SAFETY: promised by the caller.
            return unsafe { self.host_pages.admit_work(work, self.size, stream.0) }.map(|()| None);
        };
        let _mode = crate::float_mode::Guard::enter();
        // SAFETY: promised by the caller.
        unsafe { device.need(work, self.size, stream.0) }
    }
}

impl Communicator {
    /// The CUDA device that this rank's buffers may be on. It is the current one when the
    /// communicator was made, or its parent's; `None` if CUDA had not been initialised by then.
    pub fn cuda_device(&self) -> Option<usize> {
        self.state.context.as_ref().map(|context| context.device as usize)
    }

    /// Refuses memory that this rank cannot use. `name` is the argument's.
    pub(crate) fn memory_at(&self, address: usize, name: &str) -> Result<Memory> {
        let formed = self.state.formed()?;
        match &formed.device {
            Some(device) => device.memory_at(address, name),
            // SAFETY: the stream is null.
            None => unsafe { formed.host_pages.admit(address, name, std::ptr::null_mut()) }
                .map(|()| Memory::Pageable),
        }
    }

    /// Puts `call` on its stream, and returns at once. A later failure shows in
    /// [`status`](Self::status), and lets the stream go on.
    pub fn enqueue(&self, call: StreamCall) -> Result<()> {
        let mut group = Group::new();
        group.enqueue(self, call)?;
        group.run()
    }

    /// Runs `work` in the order of its stream.
    pub(super) fn run_in_order(&self, work: Work, ordered: Ordered) -> Result<()> {
        let mut group = Group::new();
        group.push(&self.state, false, work, Some(ordered));
        group.run()
    }
}

impl Group<'_> {
    /// Adds a call that [`run`](Self::run) will put on its stream.
    pub fn enqueue(&mut self, comm: &Communicator, call: StreamCall) -> Result<()> {
        if comm.cuda_device().is_none() {
            return Err(Error::usage(
                "the communicator takes only host memory, as CUDA was not initialised when it was made",
            ));
        }
        // SAFETY: promised by whoever made the call.
        unsafe { self.add_on(comm, call.call, Some(call.stream)) }
    }
}
