//! A call and the buffers that it borrows, before it is given to a communicator.

use crate::engine::Work;
use crate::error::Result;
use crate::reduce::{CustomOp, Operator};
use crate::types::{Collective, DataType, Element, ReduceOp};
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

/// How a reduction combines values: a [`ReduceOp`], or one of the constructors here.
#[derive(Clone)]
pub struct Reduction(pub(crate) Operator);

impl From<ReduceOp> for Reduction {
    #[inline]
    fn from(op: ReduceOp) -> Self {
        Self(Operator::Builtin(op))
    }
}

impl Reduction {
    /// The sum, with this rank's values first multiplied by `scalar`. Each rank has its own.
    pub fn premultiplied_sum<T: Element>(scalar: T) -> Self {
        let mut bytes = [0; 16];
        // SAFETY: an element has at most 16 bytes, and no padding.
        unsafe { bytes.as_mut_ptr().cast::<T>().write_unaligned(scalar) };
        Self(Operator::PreMulSum { dtype: T::TYPE, scalar: bytes })
    }

    /// The caller's operator, over elements of `items` values of `T` each. `combine` replaces its
    /// left element, which stands for lower ranks, with the result. It sees the fixed tree, so it
    /// need be neither commutative nor associative. If it panics, the communicator fails.
    ///
    /// A call's slices may have any type: their bytes are cut into these elements.
    ///
    /// ```
    /// # let comm = collrs::Communicator::local()?;
    /// let argmax = collrs::Reduction::custom(2, |left: &mut [f64], right| {
    ///     if right[0] > left[0] {
    ///         left.copy_from_slice(right);
    ///     }
    /// });
    /// let mut value_and_rank = [0.5, comm.rank() as f64];
    /// comm.all_reduce_in_place(&mut value_and_rank, argmax)?;
    /// # Ok::<(), collrs::Error>(())
    /// ```
    pub fn custom<T: bytemuck::Pod>(
        items: usize,
        combine: impl Fn(&mut [T], &[T]) + Send + Sync + 'static,
    ) -> Self {
        const { assert!(align_of::<T>() <= 16, "elements are aligned to at most 16 bytes") };
        let combine = Box::new(move |left: &mut [u8], right: &[u8]| {
            let (left, right) = (bytemuck::cast_slice_mut(left), bytemuck::cast_slice(right));
            let pairs = left.chunks_exact_mut(items).zip(right.chunks_exact(items));
            pairs.for_each(|(left, right)| combine(left, right));
        });
        let element_size = items.saturating_mul(size_of::<T>());
        Self(Operator::Custom(Arc::new(CustomOp { element_size, combine })))
    }
}

/// A CUDA stream, whose methods describe calls on device, pinned or managed memory. They take what
/// NCCL's do; a `count` is in elements, and for each rank where a buffer has a block for each.
///
/// A communicator takes them if CUDA was initialised when it was made: see
/// [`cuda_device`](super::Communicator::cuda_device).
///
/// ```no_run
/// # let (handle, gradients) = (std::ptr::null_mut(), std::ptr::null_mut::<f32>());
/// use collrs::{Communicator, ReduceOp, Stream};
///
/// let comm = Communicator::from_env()?;
/// // SAFETY: `gradients` has 1024 elements, and is freed only after the stream is synchronised.
/// let call = unsafe { Stream(handle).all_reduce(gradients, gradients, 1024, ReduceOp::Avg) };
/// comm.enqueue(call)?;
/// # Ok::<(), collrs::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Stream(
    /// A `CUstream` or `cudaStream_t`. Null is the legacy default stream.
    pub *mut c_void,
);

/// How the size of a collective was given.
#[derive(Clone, Copy)]
pub(crate) enum Size {
    /// As NCCL's count.
    Count(usize),
    /// By the items in the input and in the output.
    Slices(usize, usize),
    /// By the items in the one buffer of a call in place.
    InPlace(usize),
}

pub(super) enum Kind {
    Collective {
        collective: Collective,
        size: Size,
        op: Option<Operator>,
        root: i64,
    },
    Send {
        count: usize,
        peer: i64,
        tag: i64,
    },
    /// No `peer` is any. Unless `source` is null, it gets the sender.
    Receive {
        count: usize,
        peer: Option<i64>,
        tag: i64,
        source: *mut i32,
    },
    Boxed(Box<dyn Prepare>),
}

/// The rank that a call is made on.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub rank: usize,
    pub ranks: usize,
    pub length_limit: usize,
}

/// A call whose arguments would make every [`Call`] large.
pub(super) trait Prepare: Send {
    /// Checks the arguments, and makes work of them.
    fn prepare(self: Box<Self>, site: Site) -> Result<Work>;
}

/// One collective, send or receive, for [`Communicator::run`](super::Communicator::run) or a
/// [`Group`](super::Group). Its arguments are checked there.
///
/// A *block* is one rank's share of a buffer that holds an equal share for each, in rank order.
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a> {
    pub(super) kind: Kind,
    pub(super) input: *const u8,
    pub(super) output: *mut u8,
    pub(super) dtype: DataType,
    /// If it only moves data: whether its peers may describe the same bytes by other types.
    pub(crate) matches_any_type: bool,
    buffers: PhantomData<&'a mut [u8]>,
}

// SAFETY: a call stands for slices of elements, which are `Send` and `Sync`.
unsafe impl Send for Call<'_> {}

/// A rank too large for this is out of range all the same.
#[inline]
pub(super) fn index(rank: usize) -> i64 {
    rank.try_into().unwrap_or(i64::MAX)
}

impl<'a> Call<'a> {
    #[inline]
    fn new(kind: Kind, input: *const u8, output: *mut u8, dtype: DataType) -> Self {
        Self { kind, input, output, dtype, matches_any_type: false, buffers: PhantomData }
    }

    pub(super) fn boxed(call: impl Prepare + 'static) -> Self {
        Self::new(Kind::Boxed(Box::new(call)), ptr::null(), ptr::null_mut(), DataType::U8)
    }

    #[inline]
    fn between<T: Element>(
        collective: Collective,
        input: &'a [T],
        output: &'a mut [T],
        op: Option<Reduction>,
        root: usize,
    ) -> Self {
        let size = Size::Slices(input.len(), output.len());
        let kind = Kind::Collective { collective, size, op: op.map(|op| op.0), root: index(root) };
        Self::new(kind, input.as_ptr().cast(), output.as_mut_ptr().cast(), T::TYPE)
    }

    #[inline]
    fn within<T: Element>(
        collective: Collective,
        buffer: &'a mut [T],
        op: Option<Reduction>,
        root: usize,
    ) -> Self {
        let kind = Kind::Collective {
            collective,
            size: Size::InPlace(buffer.len()),
            op: op.map(|op| op.0),
            root: index(root),
        };
        let data = buffer.as_mut_ptr().cast::<u8>();
        Self::new(kind, data, data, T::TYPE)
    }

    /// Every rank's `output` gets the reduction of all ranks' `input`.
    pub fn all_reduce<T: Element>(
        input: &'a [T],
        output: &'a mut [T],
        op: impl Into<Reduction>,
    ) -> Self {
        Self::between(Collective::AllReduce, input, output, Some(op.into()), 0)
    }

    /// Every rank's `buffer` is replaced by the reduction of them all.
    pub fn all_reduce_in_place<T: Element>(buffer: &'a mut [T], op: impl Into<Reduction>) -> Self {
        Self::within(Collective::AllReduce, buffer, Some(op.into()), 0)
    }

    /// Every rank's `buffer` gets the root's.
    pub fn broadcast<T: Element>(buffer: &'a mut [T], root: usize) -> Self {
        Self::within(Collective::Broadcast, buffer, None, root)
    }

    /// The root's `output` gets the reduction of all ranks' `input`. Elsewhere it may be empty.
    pub fn reduce<T: Element>(
        input: &'a [T],
        output: &'a mut [T],
        op: impl Into<Reduction>,
        root: usize,
    ) -> Self {
        Self::between(Collective::Reduce, input, output, Some(op.into()), root)
    }

    /// The root's `buffer` is replaced by the reduction of all ranks'. The others keep theirs.
    pub fn reduce_in_place<T: Element>(
        buffer: &'a mut [T],
        op: impl Into<Reduction>,
        root: usize,
    ) -> Self {
        Self::within(Collective::Reduce, buffer, Some(op.into()), root)
    }

    /// Block `i` of every rank's `output` gets rank `i`'s `input`.
    pub fn all_gather<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self::between(Collective::AllGather, input, output, None, 0)
    }

    /// Block `i` of every rank's `buffer` gets block `i` of rank `i`'s.
    pub fn all_gather_in_place<T: Element>(buffer: &'a mut [T]) -> Self {
        Self::within(Collective::AllGather, buffer, None, 0)
    }

    /// Rank `i`'s `output` gets the reduction of block `i` of all ranks' `input`.
    pub fn reduce_scatter<T: Element>(
        input: &'a [T],
        output: &'a mut [T],
        op: impl Into<Reduction>,
    ) -> Self {
        Self::between(Collective::ReduceScatter, input, output, Some(op.into()), 0)
    }

    /// Block `i` of rank `i`'s `buffer` is replaced by the reduction of all ranks' block `i`.
    pub fn reduce_scatter_in_place<T: Element>(
        buffer: &'a mut [T],
        op: impl Into<Reduction>,
    ) -> Self {
        Self::within(Collective::ReduceScatter, buffer, Some(op.into()), 0)
    }

    /// Block `j` of rank `i`'s `output` gets block `i` of rank `j`'s `input`.
    pub fn all_to_all<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self::between(Collective::AllToAll, input, output, None, 0)
    }

    /// Block `i` of the root's `output` gets rank `i`'s `input`. Elsewhere `output` may be empty.
    pub fn gather<T: Element>(input: &'a [T], output: &'a mut [T], root: usize) -> Self {
        Self::between(Collective::Gather, input, output, None, root)
    }

    /// Rank `i`'s `output` gets block `i` of the root's `input`. Elsewhere `input` may be empty.
    pub fn scatter<T: Element>(input: &'a [T], output: &'a mut [T], root: usize) -> Self {
        Self::between(Collective::Scatter, input, output, None, root)
    }

    /// No rank finishes before all have started.
    pub fn barrier() -> Self {
        Self::between::<u8>(Collective::Barrier, &[], &mut [], None, 0)
    }

    /// Sends `data` to `peer`, which receives the same count and type. It may wait for that receive.
    pub fn send<T: Element>(data: &'a [T], peer: usize) -> Self {
        Self::send_tagged(data, peer, 0)
    }

    /// Fills `data` with the next message from `peer`.
    pub fn recv<T: Element>(data: &'a mut [T], peer: usize) -> Self {
        Self::recv_tagged(data, peer, 0)
    }

    /// A [`send`](Self::send) that only a receive with the same `tag` takes. A plain one has tag 0.
    pub fn send_tagged<T: Element>(data: &'a [T], peer: usize, tag: u32) -> Self {
        let kind = Kind::Send { count: data.len(), peer: index(peer), tag: tag.into() };
        Self::new(kind, data.as_ptr().cast(), ptr::null_mut(), T::TYPE)
    }

    /// Fills `data` with the next message from `peer` that has `tag`.
    pub fn recv_tagged<T: Element>(data: &'a mut [T], peer: usize, tag: u32) -> Self {
        Self::receive(data, Some(index(peer)), tag, ptr::null_mut())
    }

    /// Fills `data` with a message from any rank that has `tag`, and sets `source` to that rank.
    pub fn recv_any<T: Element>(data: &'a mut [T], tag: u32, source: &'a mut usize) -> Self {
        // The executor writes the low 32 bits.
        *source = 0;
        let low = if cfg!(target_endian = "big") { size_of::<usize>() / 4 - 1 } else { 0 };
        Self::receive(data, None, tag, ptr::from_mut(source).cast::<i32>().wrapping_add(low))
    }

    fn receive<T: Element>(
        data: &'a mut [T],
        peer: Option<i64>,
        tag: u32,
        source: *mut i32,
    ) -> Self {
        let kind = Kind::Receive { count: data.len(), peer, tag: tag.into(), source };
        Self::new(kind, ptr::null(), data.as_mut_ptr().cast(), T::TYPE)
    }

    /// A collective with NCCL's arguments.
    ///
    /// # Safety
    /// The buffers that the call needs on this rank are null, or valid until it has finished.
    #[inline(always)]
    pub(crate) unsafe fn raw(
        collective: Collective,
        send: *const u8,
        recv: *mut u8,
        count: usize,
        dtype: DataType,
        op: Option<Operator>,
        root: i32,
    ) -> Self {
        Self::new(
            Kind::Collective { collective, size: Size::Count(count), op, root: root.into() },
            send,
            recv,
            dtype,
        )
    }

    /// # Safety
    /// As for [`raw`](Self::raw).
    #[inline]
    pub(crate) unsafe fn raw_send(
        data: *const u8,
        count: usize,
        dtype: DataType,
        peer: i32,
        tag: i32,
    ) -> Self {
        let kind = Kind::Send { count, peer: peer.into(), tag: tag.into() };
        Self::new(kind, data, ptr::null_mut(), dtype)
    }

    /// # Safety
    /// As for [`raw`](Self::raw).
    #[inline]
    pub(crate) unsafe fn raw_recv(
        data: *mut u8,
        count: usize,
        dtype: DataType,
        peer: Option<i32>,
        tag: i32,
        source: *mut i32,
    ) -> Self {
        let kind = Kind::Receive { count, peer: peer.map(i64::from), tag: tag.into(), source };
        Self::new(kind, ptr::null(), data, dtype)
    }
}
