//! The headers of data frames.

use crate::types::{DataType, Routine};
use serde::{Deserialize, Serialize};

/// Each pair of ranks has a link for each lane, so that neither kind of traffic holds the other up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Lane {
    Collective,
    Message,
}

/// What a link carries with every frame: a [`Fingerprint`] or an [`Envelope`].
pub type Header = [u64; 3];

/// What every rank must agree on about a collective call.
///
/// | Word | From the low bits up |
/// |---|---|
/// | 0 | sequence number (48), epoch (16) |
/// | 1 | count |
/// | 2 | routine (8), operator (8), type (16), root (16), [`PlanCode`] (16) |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(pub Header);

const SEQUENCE_BITS: u32 = 48;
/// Marks a type code that is the size of a custom operator's element.
const OPAQUE: u16 = 0x8000;
/// Marks a size that is too large for the code, which then has its remainder by a prime.
const LARGE: u16 = 0x4000;
const MODULUS: usize = 16381;
/// Marks the type code of a call that only moves data. Its count is in bytes.
const IN_BYTES: u16 = 0x2000;
/// The type code of such a call if it matches any type.
const ANY_TYPE: u16 = IN_BYTES | 0xff;
const TYPE_FIELD: u64 = 0xffff << 16;
const PLAN_SHIFT: u32 = 48;
/// Marks a routine whose data goes from device to device, and not over the links.
const ON_DEVICE: u8 = 0x80;

/// How a rank runs one operation of a call. From the low bits up: the algorithm (5), a hash of its
/// segments (9), and the operation's place in the call (2), with 3 for all from the fourth on.
/// Zero until the rank has chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PlanCode(u16);

impl PlanCode {
    /// `algorithm` is its code, below 31. `segments` are the numbers that size them.
    #[inline]
    pub fn new(algorithm: u8, segments: [usize; 3]) -> Self {
        let mix = |hash: u64, part: usize| {
            (hash.rotate_left(29) ^ part as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        Self(u16::from(algorithm + 1) | ((segments.into_iter().fold(0, mix) >> 55) as u16) << 5)
    }

    #[inline]
    pub fn at_stage(self, stage: u8) -> Self {
        Self(self.0 | u16::from(stage.min(3)) << 14)
    }

    pub fn algorithm(self) -> Option<u8> {
        (self.0 as u8 % 32).checked_sub(1)
    }

    /// Whether both ranks have chosen for the same operation, and differently.
    pub fn conflicts(self, other: Self) -> bool {
        let is_same_stage = self.0 >> 14 == other.0 >> 14 && self.0 >> 14 < 3;
        self.0 != 0 && other.0 != 0 && is_same_stage && self != other
    }
}

impl Fingerprint {
    /// `operator` is zero for a call that has none.
    #[inline(always)]
    pub fn new(routine: Routine, count: usize, type_code: u16, operator: u8, root: usize) -> Self {
        let shape = routine.code() as u64
            | u64::from(operator) << 8
            | u64::from(type_code) << 16
            | (root as u64) << 32;
        Self([0, count as u64, shape])
    }

    /// The type code for elements of `size` bytes that only a custom operator understands.
    pub fn opaque_type(size: usize) -> u16 {
        OPAQUE
            | if size < usize::from(LARGE) { size as u16 } else { LARGE | (size % MODULUS) as u16 }
    }

    /// The type code of a call that only moves data, and counts bytes. `None` matches any type.
    #[inline(always)]
    pub fn moved_type(dtype: Option<DataType>) -> u16 {
        if let Some(dtype) = dtype { IN_BYTES | dtype.code() as u16 } else { ANY_TYPE }
    }

    /// The routine, operator, type and root, in 48 bits.
    #[inline]
    pub fn shape(self) -> u64 {
        self.0[2] & ((1 << PLAN_SHIFT) - 1)
    }

    #[inline]
    pub fn planned(self, plan: PlanCode) -> Self {
        Self([self.0[0], self.0[1], self.shape() | u64::from(plan.0) << PLAN_SHIFT])
    }

    pub fn plan(self) -> PlanCode {
        PlanCode((self.0[2] >> PLAN_SHIFT) as u16)
    }

    /// Whether the two are equal, but for a type that one of them leaves open.
    pub fn matches(self, other: Self) -> bool {
        let types = [self, other].map(Self::type_code);
        let is_open = types.contains(&ANY_TYPE) && self.counts_bytes() && other.counts_bytes();
        let ignored = if is_open { TYPE_FIELD } else { 0 };
        self.0[..2] == other.0[..2] && (self.0[2] ^ other.0[2]) & !ignored == 0
    }

    /// Whether two ranks made the same call. They may be at different stages of it.
    pub fn agrees(self, other: Self) -> bool {
        let [ours, theirs] = [self, other].map(|call| call.planned(PlanCode::default()));
        ours.matches(theirs) && !self.plan().conflicts(other.plan())
    }

    /// This call as number `sequence`, counted from 1, of the communicator with `epoch`.
    #[inline]
    pub fn numbered(self, epoch: u16, sequence: u64) -> Self {
        Self([u64::from(epoch) << SEQUENCE_BITS | sequence, self.0[1], self.0[2]])
    }

    #[inline]
    pub fn with_count(self, count: usize) -> Self {
        Self([self.0[0], count as u64, self.0[2]])
    }

    pub fn on_device(self) -> Self {
        Self([self.0[0], self.0[1], self.0[2] | u64::from(ON_DEVICE)])
    }

    pub fn is_on_device(self) -> bool {
        self.0[2] as u8 & ON_DEVICE != 0
    }

    #[inline]
    pub fn sequence(self) -> u64 {
        self.0[0] & ((1 << SEQUENCE_BITS) - 1)
    }

    #[inline]
    pub fn count(self) -> u64 {
        self.0[1]
    }

    /// The count as the caller gave it. One that left its type open gave bytes.
    pub fn elements(self) -> u64 {
        let dtype = DataType::from_code((self.type_code() ^ IN_BYTES).into());
        self.count() / dtype.map_or(1, |dtype| dtype.size() as u64)
    }

    fn type_code(self) -> u16 {
        (self.0[2] >> 16) as u16
    }

    fn counts_bytes(self) -> bool {
        self.type_code() & (OPAQUE | IN_BYTES) == IN_BYTES
    }

    #[inline]
    pub fn routine(self) -> Option<Routine> {
        Routine::from_code(i32::from(self.0[2] as u8 & !ON_DEVICE))
    }

    pub fn routine_name(self) -> &'static str {
        self.routine().map_or("an unknown call", Routine::name)
    }

    /// `allreduce #812`
    pub fn title(self) -> String {
        format!("{} #{}", self.routine_name(), self.sequence())
    }

    /// Whether no rank can finish the call before all have entered it.
    pub fn needs_all(self) -> bool {
        use Routine::*;
        matches!(
            self.routine(),
            Some(AllReduce | AllGather | ReduceScatter | AllToAll | Barrier | Split)
                | Some(AllGatherV | ReduceScatterV | AllToAllV)
                | Some(BroadcastBytes | AllGatherBytes | SparseAllToAll | MergeStats)
        )
    }

    pub fn operator(self) -> u8 {
        (self.0[2] >> 8) as u8
    }

    pub fn type_name(self) -> String {
        match self.type_code() {
            ANY_TYPE => "bytes".into(),
            code => type_name(if self.counts_bytes() { code ^ IN_BYTES } else { code }),
        }
    }

    pub fn root(self) -> u64 {
        self.0[2] >> 32 & 0xffff
    }
}

fn type_name(code: u16) -> String {
    match DataType::from_code(code.into()) {
        Some(dtype) => dtype.name().into(),
        None if code >= OPAQUE | LARGE => {
            format!("elements of {} + k * {MODULUS} bytes", code & (LARGE - 1))
        }
        None if code & OPAQUE != 0 => format!("{}-byte elements", code & !OPAQUE),
        None => format!("unknown ({code})"),
    }
}

/// What a frame on the message lane is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// A small message, sent without asking.
    Eager,
    /// Says that a large message waits.
    Announce,
    /// Asks for an announced message.
    Grant,
    /// The bytes of a granted message.
    Body,
    /// A grant that offers to read the message in place, wherever it lies.
    GrantRead,
}

/// What a send and its receive must agree on.
#[derive(Clone, Copy)]
pub struct Content {
    pub bytes: usize,
    /// `None` matches any type.
    pub dtype: Option<DataType>,
}

impl Content {
    #[inline]
    pub fn matches(self, other: Self) -> bool {
        self.bytes == other.bytes && self.dtype.zip(other.dtype).is_none_or(|(a, b)| a == b)
    }
}

impl std::fmt::Display for Content {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.dtype {
            Some(dtype) => write!(f, "count {} of {dtype}", self.bytes / dtype.size()),
            None => write!(f, "{} bytes", self.bytes),
        }
    }
}

/// The header of a frame on the message lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub kind: FrameKind,
    pub epoch: u16,
    /// The message's number among those from its sender to its receiver.
    pub number: u64,
    pub tag: u32,
    pub dtype: Option<DataType>,
    pub bytes: usize,
}

impl Envelope {
    #[inline]
    pub fn content(&self) -> Content {
        Content { bytes: self.bytes, dtype: self.dtype }
    }

    #[inline(always)]
    pub fn header(&self) -> Header {
        let dtype = if let Some(dtype) = self.dtype { dtype.code() as u16 } else { ANY_TYPE };
        let shape = self.kind as u64 | u64::from(dtype) << 16 | u64::from(self.tag) << 32;
        [u64::from(self.epoch) << SEQUENCE_BITS | self.number, self.bytes as u64, shape]
    }

    #[inline]
    pub fn parse(header: &Header) -> Option<Self> {
        const KINDS: [FrameKind; 5] = [
            FrameKind::Eager,
            FrameKind::Announce,
            FrameKind::Grant,
            FrameKind::Body,
            FrameKind::GrantRead,
        ];
        Some(Self {
            kind: *KINDS.get(usize::from(header[2] as u16))?,
            epoch: (header[0] >> SEQUENCE_BITS) as u16,
            number: Fingerprint(*header).sequence(),
            tag: (header[2] >> 32) as u32,
            dtype: match (header[2] >> 16) as u16 {
                ANY_TYPE => None,
                code => Some(DataType::from_code(code.into())?),
            },
            bytes: usize::try_from(header[1]).ok()?,
        })
    }
}
