//! What goes over the fabric, and what a process tells others so that they can send it.

use crate::wire::{Header, Name};
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

pub type Token = [u8; 16];

/// Compares in a time that does not depend on where the two differ.
pub fn is_same(one: &Token, other: &Token) -> bool {
    std::hint::black_box(u128::from_ne_bytes(*one) ^ u128::from_ne_bytes(*other)) == 0
}

/// How the ranks of one job reach a process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub process: Name,
    pub address: Vec<u8>,
    pub token: Token,
    pub provider: String,
    pub protocol: [u32; 2],
}

/// Names a stream at one of its ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub own: RankId,
    pub other: u16,
    pub lane: u8,
}

/// A rank of this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RankId {
    pub context: u64,
    pub rank: u16,
    /// This process's, for the rank's job. So one job cannot write to another's streams.
    pub token: Token,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `is_mapped` if it was sent from the caller's buffer, and so counts only once it is settled.
    Frame { is_last: bool, is_mapped: bool },
    /// Its sequence number is that of the first frame that is not settled.
    Status,
    /// Asks for a status. `is_stuck` if the sender's own frames do not complete.
    Query { is_stuck: bool },
    /// The answer for a rank that has closed.
    Closed,
    /// The process is closing its endpoint.
    Goodbye,
    /// The answer to that: all that came before has arrived.
    Farewell,
}

const KINDS: [Kind; 10] = [
    Kind::Frame { is_last: false, is_mapped: false },
    Kind::Frame { is_last: true, is_mapped: false },
    Kind::Frame { is_last: false, is_mapped: true },
    Kind::Frame { is_last: true, is_mapped: true },
    Kind::Status,
    Kind::Query { is_stuck: false },
    Kind::Query { is_stuck: true },
    Kind::Closed,
    Kind::Goodbye,
    Kind::Farewell,
];

/// The start of every message. A frame's bytes follow it. A query, a goodbye and a farewell go on with
/// the sender's [`Contact`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Prefix {
    /// The receiver's.
    pub token: Token,
    pub header: Header,
    pub context: u64,
    pub sequence: u32,
    /// All the credit that the sender has ever returned on this stream, modulo 2^32.
    pub credit: u32,
    pub from: u16,
    pub to: u16,
    pub lane: u16,
    kind: u16,
}

// SAFETY: it is integers, with no padding. Ranks of one wire version have one byte order.
unsafe impl Zeroable for Prefix {}
// SAFETY: as above.
unsafe impl Pod for Prefix {}
const _: () = assert!(Prefix::BYTES == 16 + 24 + 8 + 2 * 4 + 4 * 2);

impl Prefix {
    pub const BYTES: usize = size_of::<Self>();

    /// For the other end of stream `id`, whose process has this `token`.
    pub fn new(kind: Kind, id: StreamId, token: Token) -> Self {
        let kind = KINDS.iter().position(|it| *it == kind).expect("all are listed") as u16;
        let (context, from, to, lane) = (id.own.context, id.own.rank, id.other, id.lane.into());
        Self { token, context, from, to, lane, kind, ..Self::default() }
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    /// The prefix of `message`, its kind, and the rest.
    pub fn parse(message: &[u8]) -> Option<(Self, Kind, &[u8])> {
        let (prefix, rest) = message.split_at_checked(Self::BYTES)?;
        let prefix: Self = bytemuck::pod_read_unaligned(prefix);
        (prefix.lane < 2).then_some((prefix, *KINDS.get(usize::from(prefix.kind))?, rest))
    }

    /// The stream, as the receiver names it.
    pub fn stream(&self) -> StreamId {
        let own = RankId { context: self.context, rank: self.to, token: self.token };
        StreamId { own, other: self.from, lane: self.lane as u8 }
    }
}
