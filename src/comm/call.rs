//! A call and the buffers that it borrows, before it is given to a communicator.

use crate::reduce::Operator;
use crate::types::{Collective, DataType, Element, ReduceOp};
use std::marker::PhantomData;
use std::ptr;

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
}

/// How the size of a collective was given.
#[derive(Clone, Copy)]
pub(super) enum Size {
    /// As NCCL's count.
    Count(usize),
    /// By the items in the input and in the output.
    Slices(usize, usize),
    /// By the items in the one buffer of a call in place.
    InPlace(usize),
}

pub(super) enum Kind {
    Collective { collective: Collective, size: Size, op: Option<Operator>, root: i64 },
    Send { count: usize, peer: i64, tag: i32 },
    Receive { count: usize, peer: i64, tag: i32 },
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
    buffers: PhantomData<&'a mut [u8]>,
}

// SAFETY: a call stands for slices of elements, which are `Send` and `Sync`.
unsafe impl Send for Call<'_> {}

/// A rank too large for this is out of range all the same.
#[inline]
fn index(rank: usize) -> i64 {
    rank.try_into().unwrap_or(i64::MAX)
}

impl<'a> Call<'a> {
    #[inline]
    fn new(kind: Kind, input: *const u8, output: *mut u8, dtype: DataType) -> Self {
        Self { kind, input, output, dtype, buffers: PhantomData }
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
        let kind = Kind::Send { count: data.len(), peer: index(peer), tag: 0 };
        Self::new(kind, data.as_ptr().cast(), ptr::null_mut(), T::TYPE)
    }

    /// Fills `data` with the next message from `peer`.
    pub fn recv<T: Element>(data: &'a mut [T], peer: usize) -> Self {
        let kind = Kind::Receive { count: data.len(), peer: index(peer), tag: 0 };
        Self::new(kind, ptr::null(), data.as_mut_ptr().cast(), T::TYPE)
    }

    /// A collective with NCCL's arguments.
    ///
    /// # Safety
    /// The buffers that the call needs on this rank are null, or valid until it has finished.
    #[inline]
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
        Self::new(Kind::Send { count, peer: peer.into(), tag }, data, ptr::null_mut(), dtype)
    }

    /// # Safety
    /// As for [`raw`](Self::raw).
    #[inline]
    pub(crate) unsafe fn raw_recv(
        data: *mut u8,
        count: usize,
        dtype: DataType,
        peer: i32,
        tag: i32,
    ) -> Self {
        Self::new(Kind::Receive { count, peer: peer.into(), tag }, ptr::null(), data, dtype)
    }
}
