//! What precedes each chunk, and makes up each notice: six little-endian 64-bit words.
//!
//! | Word | From the low bits up |
//! |---|---|
//! | 0 | The communicator's context |
//! | 1 | sender (16), receiver (16), lane (8), kind (8), the next chunk's connection (8), last (8) |
//! | 2 | sequence number (32), amount (32) |
//! | 3 to 5 | The frame's header |

use crate::wire::Header;

pub const PREFIX: usize = 48;
pub const LARGEST_CHUNK: usize = 256 << 10;

/// A session's connections, by their place in it.
pub const NOTICES: usize = 0;
pub const PRIMARY: usize = 1;
pub const MOST_CONNECTIONS: usize = 5;

/// One rank of one communicator.
pub type Endpoint = (u64, u16);

/// A stream, as the process that holds `own` names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub own: Endpoint,
    pub other: u16,
    pub lane: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// `amount` bytes of a message follow.
    #[default]
    Data,
    /// `amount` bytes follow, and mean nothing.
    Padding,
    /// The stream's sender may send `amount` more bytes.
    Credit,
    /// The stream has no chunks from `sequence` on.
    End,
    /// Some of the stream's chunks may have been lost with an earlier session.
    Lost,
    /// Asks whether the stream has ended. The answer is `End`, `Lost` or `Open`.
    Query,
    Open,
    /// Asks whether the session still works, and says so. Both have the same `sequence`.
    Ping,
    Pong,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Prefix {
    pub stream: StreamId,
    pub kind: Kind,
    pub next: u8,
    /// Whether the chunk ends what its sender had to send. In a query: whether the rank has gone.
    pub is_last: bool,
    pub sequence: u32,
    pub amount: u32,
    pub header: Header,
}

impl Prefix {
    pub fn notice(stream: StreamId, kind: Kind) -> Self {
        Self { stream, kind, ..Self::default() }
    }

    pub fn encode(&self) -> [u8; PREFIX] {
        let StreamId { own: (context, from), other: to, lane } = self.stream;
        let flags = u32::from_le_bytes([lane, self.kind as u8, self.next, self.is_last.into()]);
        let address = u64::from(from) | u64::from(to) << 16 | u64::from(flags) << 32;
        let numbers = u64::from(self.sequence) | u64::from(self.amount) << 32;
        let [a, b, c] = self.header;
        bytemuck::cast([context, address, numbers, a, b, c].map(u64::to_le))
    }

    /// The stream is named as its receiver names it.
    pub fn decode(bytes: &[u8; PREFIX]) -> Option<Self> {
        use Kind::*;
        let [context, address, numbers, header @ ..] =
            bytemuck::pod_read_unaligned::<[u64; 6]>(bytes).map(u64::from_le);
        let [lane, kind, next, last] = ((address >> 32) as u32).to_le_bytes();
        let prefix = Self {
            stream: StreamId {
                own: (context, (address >> 16) as u16),
                other: address as u16,
                lane,
            },
            kind: *[Data, Padding, Credit, End, Lost, Query, Open, Ping, Pong]
                .get(usize::from(kind))?,
            next,
            is_last: last != 0,
            sequence: numbers as u32,
            amount: (numbers >> 32) as u32,
            header,
        };
        let fits = prefix.amount as usize <= LARGEST_CHUNK;
        match prefix.kind {
            Data => fits && (PRIMARY..MOST_CONNECTIONS).contains(&next.into()),
            Padding => fits,
            _ => true,
        }
        .then_some(prefix)
    }
}
