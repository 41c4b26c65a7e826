//! A communicator of any [`Library`], and the call that a [`Case`] describes.

use super::buffers::Buffers;
use super::case::{Case, Operation};
use super::library::{EntryPoints, Handle, Library, needed};
use collrs::internal::config::Settings;
use collrs::internal::ffi::{self, collrsUniqueId};
use collrs::internal::tuning::Shape;
use collrs::{DataType, ReduceOp, Statistics};
use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::rc::Rc;

/// A live communicator. After an error the process exits, which its peers notice.
pub struct Communicator {
    library: Rc<Library>,
    handle: Handle,
    rank: usize,
    size: usize,
    /// The operation that it has last been run in for.
    pub run_in: Cell<Option<Operation>>,
}

impl Communicator {
    /// Joins the job that launched this process.
    pub fn from_env(library: Rc<Library>) -> Result<Self, String> {
        let (mut handle, mut rank, mut size) = (null_mut(), 0, 0);
        // SAFETY: each pointer is to a local, and the handle is used only once it has been made.
        unsafe {
            library.check(needed!(library, init_from_env)(&mut handle))?;
            library.check(needed!(library, rank)(handle, &mut rank))?;
            library.check(needed!(library, count)(handle, &mut size))?;
        }
        Ok(Self { library, handle, rank: rank as usize, size: size as usize, run_in: None.into() })
    }

    /// Takes over a communicator of the Rust API.
    pub fn adopt(comm: collrs::Communicator) -> collrs::Result<Self> {
        let (rank, size, handle) = (comm.rank(), comm.size(), ffi::bench::register(comm)?);
        Ok(Self { library: Library::own(), handle, rank, size, run_in: None.into() })
    }

    /// Runs `work` on a communicator of this program's own library, through the Rust API.
    pub fn with<T>(
        &self,
        work: impl FnOnce(&collrs::Communicator) -> collrs::Result<T>,
    ) -> collrs::Result<T> {
        ffi::bench::with(self.handle, work)
    }

    fn sibling(&self, library: Rc<Library>, handle: Handle) -> Self {
        Self { library, handle, run_in: None.into(), ..*self }
    }

    /// The same ranks, under other settings.
    pub fn duplicate(&self, name: &str, settings: Settings) -> collrs::Result<Self> {
        Ok(self.sibling(self.library.clone(), ffi::bench::duplicate(self.handle, name, settings)?))
    }

    /// The same ranks, by a split in which all have one colour.
    pub fn split(&self) -> Result<Self, String> {
        let (split, mut handle) = (needed!(self.library, split), null_mut());
        // SAFETY: our handle is live, the pointer is to a local, and a configuration is optional.
        let result = unsafe { split(self.handle, 0, self.rank as _, &mut handle, null()) };
        self.library.check(result).map(|()| self.sibling(self.library.clone(), handle))
    }

    /// The same ranks, in another library.
    pub fn through(&self, library: Rc<Library>) -> Result<Self, String> {
        let (mut id, mut handle) = (collrsUniqueId { internal: [0; _] }, null_mut());
        let (start, byte) = ((&raw mut id).cast::<u8>(), DataType::U8.code());
        let (broadcast, size) = (self.library.calls.broadcast, size_of::<collrsUniqueId>());
        // SAFETY: our handle is live, and each pointer is to a local of the size that is given.
        unsafe {
            if self.rank == 0 {
                library.check(needed!(library, unique_id)(start.cast()))?;
            }
            self.library.check(broadcast(start, start, size, byte, 0, self.handle, null_mut()))?;
            let init_rank = needed!(library, init_rank);
            library.check(init_rank(&mut handle, self.size as _, id, self.rank as _))?;
        }
        Ok(self.sibling(library, handle))
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn library(&self) -> &Library {
        &self.library
    }

    #[inline]
    pub fn handle(&self) -> Handle {
        self.handle
    }

    pub fn shape(&self) -> collrs::Result<Shape> {
        ffi::bench::shape(self.handle)
    }

    /// `None` in another library.
    pub fn statistics(&self) -> Option<Statistics> {
        self.library.path.is_none().then(|| self.with(|comm| comm.statistics()).ok())?
    }

    /// Makes the call that `case` describes. On a device, [`finish`](Self::finish) must follow.
    #[inline]
    pub fn call(&self, case: &Case, buffers: &mut Buffers, root: usize) -> Result<(), String> {
        assert_eq!(case.ranks, self.size);
        let (input, output) = buffers.pointers(case, self.rank);
        let (count, kind, root) = (case.count, case.data_type.code(), root as c_int);
        let op = case.reduction.unwrap_or(ReduceOp::Sum).code();
        let (calls, comm, stream) = (&self.library.calls, self.handle, buffers.stream());
        // SAFETY: the handle is live. Both buffers hold what this case needs on this many ranks, and
        // a word at least. They are ours again when the call, its group or its stream has finished.
        let result = unsafe {
            match (case.operation, calls) {
                (Operation::AllReduce, _) => {
                    (calls.all_reduce)(input, output, count, kind, op, comm, stream)
                }
                (Operation::Broadcast, _) => {
                    (calls.broadcast)(input, output, count, kind, root, comm, stream)
                }
                (Operation::Reduce, _) => {
                    (calls.reduce)(input, output, count, kind, op, root, comm, stream)
                }
                (Operation::AllGather, _) => {
                    (calls.all_gather)(input, output, count, kind, comm, stream)
                }
                (Operation::ReduceScatter, _) => {
                    (calls.reduce_scatter)(input, output, count, kind, op, comm, stream)
                }
                (Operation::AllToAll, EntryPoints { all_to_all: Some(all_to_all), .. }) => {
                    all_to_all(input, output, count, kind, comm, stream)
                }
                (Operation::Gather, EntryPoints { gather: Some(gather), .. }) => {
                    gather(input, output, count, kind, root, comm, stream)
                }
                (Operation::Scatter, EntryPoints { scatter: Some(scatter), .. }) => {
                    scatter(input, output, count, kind, root, comm, stream)
                }
                (Operation::Barrier, EntryPoints { barrier: Some(barrier), .. }) => {
                    barrier(comm, stream)
                }
                (Operation::Barrier, _) => {
                    (calls.all_reduce)(input, output, 1, kind, op, comm, stream)
                }
                _ => return self.exchange(case, buffers, root as usize),
            }
        };
        self.library.check(result)
    }

    /// A group of sends and receives, which also stands in for a collective that older NCCLs lack.
    fn exchange(&self, case: &Case, buffers: &mut Buffers, root: usize) -> Result<(), String> {
        let Self { rank, size, .. } = *self;
        let (only, all) = (|peer: usize| peer % size..peer % size + 1, 0..size);
        let of_root = if rank == root { 0..size } else { 0..0 };
        let (to, from) = match case.operation {
            Operation::AllToAll | Operation::AllPairs => (all.clone(), all),
            Operation::Gather => (only(root), of_root),
            Operation::Scatter => (of_root, only(root)),
            _ => (only(rank + 1), only(rank + size - 1)),
        };
        // SAFETY: neither takes an argument. `call` keeps the buffers until the group has ended.
        unsafe {
            self.library.check((self.library.calls.group_start)())?;
            self.messages(case, buffers, to, from)?;
            self.library.check((self.library.calls.group_end)())
        }
    }

    /// Receives a block of the output `from` each of some ranks, and sends one of the input `to` each
    /// of some. Outside a group, each message blocks.
    pub fn messages(
        &self,
        case: &Case,
        buffers: &mut Buffers,
        to: Range<usize>,
        from: Range<usize>,
    ) -> Result<(), String> {
        let own = self.rank.min(case.ranks - 1);
        let (input, output) = buffers.pointers(case, own);
        assert!(to.len() * case.block() <= case.input(own).len());
        assert!(from.len() * case.block() <= case.output(own).len());
        let (count, kind, stream) = (case.count, case.data_type.code(), buffers.stream());
        let EntryPoints { send, recv, .. } = self.library.calls;
        // SAFETY: as in `call`; a buffer has a block for each of the peers that it is used with.
        unsafe {
            for (block, peer) in from.enumerate() {
                let data = output.wrapping_add(block * case.block());
                self.library.check(recv(data, count, kind, peer as c_int, self.handle, stream))?;
            }
            for (block, peer) in to.enumerate() {
                let data = input.wrapping_add(block * case.block());
                self.library.check(send(data, count, kind, peer as c_int, self.handle, stream))?;
            }
        }
        Ok(())
    }

    /// Waits for the calls that are on a stream.
    #[inline]
    pub fn finish(&self, buffers: &Buffers) -> Result<(), String> {
        let Some(device) = buffers.device() else { return Ok(()) };
        device.synchronize()?;
        let (async_error, mut result) = (needed!(self.library, async_error), 0);
        // SAFETY: the handle is live, and the pointer is to a local.
        self.library.check(unsafe { async_error(self.handle, &mut result) })?;
        self.library.check(result)
    }

    pub fn barrier(&self) -> Result<(), String> {
        // SAFETY: the handle is live.
        self.library.check(unsafe { needed!(self.library, barrier)(self.handle, null_mut()) })
    }

    /// The reduction of every rank's `value`.
    pub fn combine(&self, mut value: f64, op: ReduceOp) -> Result<f64, String> {
        self.combine_all(std::slice::from_mut(&mut value), op).map(|()| value)
    }

    pub fn combine_all(&self, values: &mut [f64], op: ReduceOp) -> Result<(), String> {
        let (all_reduce, kind) = (self.library.calls.all_reduce, DataType::F64.code());
        let (count, start) = (values.len(), values.as_mut_ptr().cast());
        // SAFETY: the handle is live, and `start` has `count` of that type.
        let result =
            unsafe { all_reduce(start, start, count, kind, op.code(), self.handle, null_mut()) };
        self.library.check(result)
    }

    pub fn destroy(self) -> Result<(), String> {
        // SAFETY: the handle is live, and is not used again.
        self.library.check(unsafe { (self.library.calls.destroy)(self.handle) })
    }
}
