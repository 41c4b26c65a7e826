//! What the executor is given to do. The arguments have been checked, and whoever submits the
//! work keeps its buffers valid until it is finished.

use super::progress_flags::ProgressRef;
use crate::error::Result;
use crate::plan::{Extent, Varying};
use crate::reduce::Operator;
use crate::stats::Entry;
use crate::types::{Collective, DataType, Routine};
use crate::wire::{Content, Fingerprint};
use std::ops::Range;

#[repr(u8)]
pub enum Work {
    Collective(Operation),
    Chain(Box<dyn Chain>),
    Send(Transfer),
    Receive(Transfer),
    /// A send to this rank itself, with its receive.
    Local(Transfer, Transfer),
}

// SAFETY: the pointers lead to buffers that the executor may use, on whichever thread.
unsafe impl Send for Work {}

/// Equal for the operations that one program serves. From the high bits down: the
/// [shape](Fingerprint::shape) of their fingerprint (48), the logarithm of their size rounded up (6),
/// their collective (4), and the flags below.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct PlanKey(u64);

impl PlanKey {
    const PAYLOAD: u64 = 1;
    const VARYING: u64 = 2;
    const OWN_SCHEDULE: u64 = 4;
    /// Only an autotuner tells these apart.
    const IN_PLACE: u64 = 8;
    const MAPPED: u64 = 16;

    /// A number below `places`, which is a power of two.
    #[inline(always)]
    pub fn hash(self, places: usize) -> usize {
        (self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - places.ilog2())) as usize
    }

    pub fn has_payload(self) -> bool {
        self.0 & Self::PAYLOAD != 0
    }

    pub fn with_buffers(self, in_place: bool) -> Self {
        Self(self.0 | (Self::IN_PLACE * u64::from(in_place)))
    }

    pub fn with_mapping(self, mapped: bool) -> Self {
        Self(self.0 | (Self::MAPPED * u64::from(mapped)))
    }
}

/// A collective as it has been checked. Its fingerprint, the key of its program and its statistics all
/// derive from this.
#[derive(Clone)]
pub struct Operation {
    pub routine: Routine,
    pub collective: Collective,
    /// Null where this rank has none; so too the output.
    pub input: *const u8,
    pub output: *mut u8,
    /// Elements in a block, or in the whole of a buffer that is not per rank. Zero if `varying`.
    pub count: usize,
    pub dtype: DataType,
    /// For a call that only moves data, and so has been turned into one of bytes: the
    /// [type code](Fingerprint::moved_type) of what the caller passed.
    pub moved_type: Option<u16>,
    pub op: Option<Operator>,
    pub root: usize,
    pub varying: Option<Box<Varying>>,
    /// Whether it moves the user's data. The statistics leave out the library's own, such as lengths.
    pub payload: bool,
}

/// A collective call of several operations, each sized by those before. It has one sequence number.
pub trait Chain: Send {
    /// What the ranks must agree on.
    fn fingerprint(&self) -> Fingerprint;

    /// The next operation, once the last one is complete. An error with a fault, or of the
    /// system, fails the communicator. Any other ends only this call, so every rank must reach it.
    fn next(&mut self) -> Result<Option<Operation>>;

    /// The caller's memory that the call touches.
    fn touches(&self) -> Vec<Touch>;

    /// What paces its operations.
    fn progress_flags(&self) -> Option<ProgressRef> {
        None
    }

    /// Adds what the call has moved apart from its operations to the statistics.
    fn describe(&self, _entry: &mut Entry) {}
}

/// One side of a point-to-point message.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub data: *mut u8,
    pub bytes: usize,
    /// `None` matches any type.
    pub dtype: Option<DataType>,
    /// `None` receives from any rank.
    pub peer: Option<usize>,
    pub tag: u32,
    /// Unless null, gets the rank that a receive was matched with.
    pub source: *mut i32,
    pub options: Option<MessageOptions>,
    pub progress_flags: Option<ProgressRef>,
}

/// How a message of host memory departs from the usual rules.
#[derive(Clone, Copy)]
pub struct MessageOptions {
    /// The receive takes a shorter message too.
    pub up_to: bool,
    /// It fails alone if its peer is gone, and is not ordered by the memory that it touches.
    pub independent: bool,
    /// It does not count towards the timeout.
    pub untimed: bool,
    /// Unless null, gets the size of the message that a receive was matched with.
    pub length: *mut usize,
}

/// Addresses that a piece of work reads or writes.
pub struct Touch {
    pub addresses: Range<usize>,
    pub writes: bool,
}

impl Touch {
    pub fn new(start: *const u8, bytes: usize, writes: bool) -> Self {
        Self {
            addresses: start.addr()..start.addr() + if start.is_null() { 0 } else { bytes },
            writes,
        }
    }

    /// Whether the order of the two matters.
    pub fn conflicts(&self, other: &Self) -> bool {
        let (a, b) = (&self.addresses, &other.addresses);
        (self.writes || other.writes) && a.start.max(b.start) < a.end.min(b.end)
    }
}

impl Operation {
    /// `collective` over no bytes, for the caller to fill in.
    pub fn bytes(collective: Collective) -> Self {
        Self::new(collective, std::ptr::null(), std::ptr::null_mut(), DataType::U8, None)
    }

    /// One with no count and no root yet.
    #[inline(always)]
    pub fn new(
        collective: Collective,
        input: *const u8,
        output: *mut u8,
        dtype: DataType,
        op: Option<Operator>,
    ) -> Self {
        Self {
            routine: collective.routine(),
            collective,
            input,
            output,
            count: 0,
            dtype,
            moved_type: None,
            op,
            root: 0,
            varying: None,
            payload: true,
        }
    }

    #[inline(always)]
    pub fn element_size(&self) -> usize {
        match &self.op {
            Some(Operator::Custom(custom)) => custom.element_size,
            _ => self.dtype.size(),
        }
    }

    #[inline(always)]
    pub fn fingerprint(&self) -> Fingerprint {
        let type_code = match &self.op {
            Some(Operator::Custom(custom)) => Fingerprint::opaque_type(custom.element_size),
            _ => self.moved_type.unwrap_or(self.dtype.code() as u16),
        };
        Fingerprint::new(
            self.routine,
            self.count,
            type_code,
            self.op.as_ref().map_or(0, Operator::code),
            self.root,
        )
    }

    /// The stages of a chain share their call's fingerprint, so the key is the operation's own.
    #[inline(always)]
    pub fn key(&self) -> PlanKey {
        let (count, varying) = match self.varying.as_deref() {
            None => (self.count, 0),
            Some(Varying { schedule: Some(_), .. }) => (0, PlanKey::OWN_SCHEDULE),
            Some(varying) => (varying.largest_known_block(self.collective), PlanKey::VARYING),
        };
        let size = ((count * self.element_size()).wrapping_mul(2).wrapping_sub(1) | 1).ilog2();
        let flags = varying | (PlanKey::PAYLOAD * u64::from(self.payload));
        let kind = u64::from(size) << 10 | (self.collective as u64) << 6 | flags;
        PlanKey(self.fingerprint().shape() << 16 | kind)
    }

    /// Whether the smaller buffer is `rank`'s block of the larger, or both are the same.
    pub fn is_in_place(&self, rank: usize) -> bool {
        let shift =
            |per_rank: bool| usize::from(per_rank) * rank * self.count * self.element_size();
        self.input.wrapping_add(shift(self.collective.input_per_rank()))
            == self.output.wrapping_add(shift(self.collective.output_per_rank()))
    }

    /// Whether no rank has anything to do.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0 && self.collective != Collective::Barrier && self.varying.is_none()
    }

    #[inline]
    fn each_touch(&self, ranks: usize, mut visit: impl FnMut(Touch)) {
        let width = self.element_size();
        let sides = [
            (self.input, self.collective.input_per_rank(), false),
            (self.output.cast_const(), self.collective.output_per_rank(), true),
        ];
        for (start, per_rank, writes) in sides {
            let Some(Varying { input, output, .. }) = self.varying.as_deref() else {
                let bytes = (self.count * width).saturating_mul(if per_rank { ranks } else { 1 });
                visit(Touch::new(start, bytes, writes));
                continue;
            };
            for Extent { offset, count } in if writes { output } else { input } {
                visit(Touch::new(start.wrapping_add(offset * width), count * width, writes));
            }
        }
    }
}

impl Transfer {
    #[inline]
    pub fn content(&self) -> Content {
        Content { bytes: self.bytes, dtype: self.dtype }
    }

    /// Records that this receive took its message from `rank`.
    ///
    /// # Safety
    /// The receive has not finished, so its `source` is null or valid.
    #[inline(always)]
    pub unsafe fn matched(&self, rank: usize) {
        if !self.source.is_null() {
            // SAFETY: promised by the caller.
            unsafe { self.source.write(rank as i32) };
        }
        if let Some(options) = self.options.filter(|options| !options.length.is_null()) {
            // SAFETY: as above.
            unsafe { options.length.write(self.bytes) };
        }
    }
}

impl Work {
    #[inline(always)]
    pub fn message(is_send: bool, transfer: Transfer) -> Self {
        if is_send { Self::Send(transfer) } else { Self::Receive(transfer) }
    }

    /// Moves it out, and leaves work that does nothing.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Collective(Operation::bytes(Collective::Broadcast)))
    }

    /// Whether it is better started on the progress thread at once: it is long, or it runs code of the
    /// program or of a device.
    pub fn is_heavy(&self, ranks: usize) -> bool {
        const LIGHT_BYTES: usize = 1 << 20;
        match self {
            Self::Collective(operation) => {
                let count = match operation.varying.as_deref() {
                    Some(varying) => varying.largest_side(),
                    None => operation.count.saturating_mul(ranks),
                };
                matches!(operation.op, Some(Operator::Custom(_)))
                    || count.saturating_mul(operation.element_size()) > LIGHT_BYTES
            }
            Self::Chain(_) => true,
            Self::Send(it) | Self::Receive(it) | Self::Local(it, _) => it.bytes > LIGHT_BYTES,
        }
    }

    pub fn is_collective(&self) -> bool {
        matches!(self, Self::Collective(_) | Self::Chain(_))
    }

    #[inline]
    pub fn each_touch(&self, ranks: usize, mut visit: impl FnMut(Touch)) {
        let touch = |transfer: &Transfer, writes| Touch::new(transfer.data, transfer.bytes, writes);
        match self {
            Self::Collective(operation) => operation.each_touch(ranks, visit),
            Self::Chain(chain) => chain.touches().into_iter().for_each(visit),
            Self::Send(transfer) | Self::Receive(transfer)
                if transfer.options.is_some_and(|options| options.independent) => {}
            Self::Send(send) => visit(touch(send, false)),
            Self::Receive(receive) => visit(touch(receive, true)),
            Self::Local(send, receive) => {
                visit(touch(send, false));
                visit(touch(receive, true));
            }
        }
    }

    pub fn touches(&self, ranks: usize) -> Vec<Touch> {
        let mut touches = Vec::new();
        self.each_touch(ranks, |touch| touches.push(touch));
        touches
    }
}
