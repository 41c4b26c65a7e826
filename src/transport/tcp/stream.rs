//! One link's state at one of its ends.

use super::buffer::Buffer;
use super::chunk::{PRIMARY, Prefix};
use crate::transport::ControlPlane;
use crate::wire::Header;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

/// What a chunk costs in credit besides its bytes, for the memory that keeps it.
pub const CHUNK_COST: usize = 128;
const LARGEST_FIRST_WINDOW: usize = 1 << 20;

/// The bytes that a stream may send before its first credit. Its receiver may have to keep them all.
pub fn first_window(ranks: usize) -> usize {
    ((16 << 20) / ranks).clamp(128 << 10, LARGEST_FIRST_WINDOW)
}

/// A chunk whose prefix has arrived.
pub struct Chunk {
    pub prefix: Prefix,
    /// The connection that it came on. What is not `kept` is at the front of that, or yet to come.
    pub connection: usize,
    pub unread: usize,
    pub kept: Buffer,
}

#[derive(Default)]
pub struct Sending {
    /// The credit that it has used, and what it has been given beyond its first window.
    pub spent: u64,
    pub granted: u64,
    pub sequence: u32,
    /// The connection for the next chunk.
    pub connection: usize,
    /// A chunk that the kernel has not taken whole: its connection, where it ends there, and its
    /// length. It does not count as sent before that.
    pub unflushed: Option<(usize, u64, usize)>,
    /// The header of the last message, unless it is unfinished.
    pub last: Option<Header>,
}

#[derive(Default)]
pub struct Receiving {
    /// In order, perhaps with gaps.
    pub chunks: VecDeque<Chunk>,
    /// The number of the front chunk, and its connection.
    pub sequence: u32,
    pub connection: usize,
    /// The cost of the chunks for which no credit has been returned, and of the consumed among them.
    pub held: usize,
    pub freed: usize,
    /// What has been added to the first window.
    pub growth: usize,
    /// The number after the last chunk, once the sender has closed.
    pub end: Option<u32>,
    /// The last chunk that was consumed.
    pub last: Option<Prefix>,
    /// When to ask about a stream that is waited for in vain, and whether the answer is due.
    pub query_at: Option<Instant>,
    pub awaits_answer: bool,
}

pub struct Stream {
    /// The rank that reads and writes it, once that has.
    pub owner: Option<Arc<dyn ControlPlane>>,
    /// Whether it has been used in this session, and why it is of no use, if a session then ended.
    pub is_used: bool,
    pub lost: Option<String>,
    pub sending: Sending,
    pub receiving: Receiving,
}

impl Default for Stream {
    fn default() -> Self {
        Self {
            owner: None,
            is_used: false,
            lost: None,
            sending: Sending { connection: PRIMARY, ..Sending::default() },
            receiving: Receiving { connection: PRIMARY, ..Receiving::default() },
        }
    }
}

impl Receiving {
    /// Where the chunk with this number is, or belongs.
    fn position(&self, sequence: u32) -> Result<usize, usize> {
        let distance = |sequence: u32| sequence.wrapping_sub(self.sequence);
        self.chunks.binary_search_by_key(&distance(sequence), |it| distance(it.prefix.sequence))
    }

    /// False if the sender had no credit for it, or has sent it before.
    pub fn insert(&mut self, prefix: Prefix, connection: usize) -> bool {
        let Err(position) = self.position(prefix.sequence) else { return false };
        let unread = prefix.amount as usize;
        if self.held + unread + CHUNK_COST > LARGEST_FIRST_WINDOW + self.growth {
            return false;
        }
        self.held += unread + CHUNK_COST;
        self.chunks.insert(position, Chunk { prefix, connection, unread, kept: Buffer::default() });
        true
    }

    pub fn find(&mut self, sequence: u32) -> Option<&mut Chunk> {
        self.position(sequence).ok().map(|position| &mut self.chunks[position])
    }

    pub fn front(&mut self) -> Option<&mut Chunk> {
        self.chunks.front_mut().filter(|chunk| chunk.prefix.sequence == self.sequence)
    }

    /// Whether the front chunk has something to show that is no longer in its connection.
    pub fn has_kept(&self) -> bool {
        self.chunks.front().is_some_and(|chunk| {
            chunk.prefix.sequence == self.sequence && (chunk.unread == 0 || !chunk.kept.is_empty())
        })
    }

    /// The connection that the front chunk's next bytes come on.
    pub fn source(&self) -> usize {
        let front = self.chunks.front().filter(|chunk| chunk.prefix.sequence == self.sequence);
        front.map_or(self.connection, |chunk| chunk.connection)
    }

    /// Counts `len` bytes of the front chunk as consumed.
    pub fn advance(&mut self, len: usize) {
        let chunk = &mut self.chunks[0];
        chunk.unread -= len;
        self.freed += len;
        self.query_at = None;
        if chunk.unread == 0 {
            (self.connection, self.last) = (chunk.prefix.next.into(), Some(chunk.prefix));
            self.sequence = self.sequence.wrapping_add(1);
            self.freed += CHUNK_COST;
            self.chunks.pop_front();
            if self.chunks.is_empty() {
                self.chunks.shrink_to(4);
            }
        }
    }

    /// The header of the last message, if all of it and all before it has been kept or consumed.
    pub fn last_whole(&self) -> Option<Header> {
        let is_whole = |(index, chunk): (usize, &Chunk)| {
            chunk.prefix.sequence == self.sequence.wrapping_add(index as u32)
                && chunk.kept.len() == chunk.unread
        };
        let last = self.chunks.back().map(|chunk| chunk.prefix).or(self.last)?;
        (last.is_last && self.chunks.iter().enumerate().all(is_whole)).then_some(last.header)
    }
}
