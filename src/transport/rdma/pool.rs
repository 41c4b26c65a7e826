//! The registered blocks. They are whole pages of collrs's own, which a forked child lacks.

use super::abi::{Context, FI_RECV, FI_SEND, Void};
use super::endpoint::{Endpoint, Piece};
use super::message::Prefix;
use crate::error::Result;
use crate::os::memory::{self, Mapping};
use std::cell::UnsafeCell;

/// The size of a message, which is also its tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Small,
    Large,
}

impl Class {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];

    pub fn of(payload: usize) -> Self {
        if payload <= Self::Small.payload() { Self::Small } else { Self::Large }
    }

    /// The most bytes after the prefix.
    pub const fn payload(self) -> usize {
        [8 << 10, 256 << 10][self as usize]
    }

    pub const fn bytes(self) -> usize {
        Prefix::BYTES + self.payload()
    }

    /// How many blocks are registered at a time, and the most for each direction.
    const fn counts(self) -> (usize, usize) {
        [(32, 256), (4, 64)][self as usize]
    }
}

pub const MOST_BLOCKS: usize = 2 * (Class::Small.counts().1 + Class::Large.counts().1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Send,
    Receive,
}

/// Names a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block(pub usize);

#[derive(Default)]
struct List {
    free: Vec<Block>,
    count: usize,
    /// Whether it has failed to grow, and so stays as it is.
    is_full: bool,
}

pub struct Pool {
    mappings: Vec<Mapping>,
    blocks: Vec<(Piece, Class, Direction)>,
    /// One for each block. The provider writes to it while the block is posted.
    contexts: Box<[UnsafeCell<Context>]>,
    lists: [[List; 2]; 2],
}

// SAFETY: the pointers lead to the mappings, which this owns.
unsafe impl Send for Pool {}

impl Pool {
    pub fn new() -> Self {
        let context = |_| UnsafeCell::new(Context { internal: [std::ptr::null_mut(); 8] });
        let (mappings, blocks, lists) = Default::default();
        Self { mappings, blocks, contexts: (0..MOST_BLOCKS).map(context).collect(), lists }
    }

    /// The endpoint must be closed before the pool is dropped.
    pub fn grow(&mut self, endpoint: &mut Endpoint, class: Class, way: Direction) -> Result<()> {
        let (count, len) = (class.counts().0, class.bytes());
        let mapping = Mapping::private((count * len).next_multiple_of(memory::page_size()))?;
        let (base, size) = (mapping.base(), mapping.size());
        let access = if way == Direction::Send { FI_SEND } else { FI_RECV };
        self.mappings.push(mapping);
        // SAFETY: the mapping is whole pages, and outlives the endpoint.
        let descriptor = unsafe { endpoint.register(base, size, access) }?.descriptor();
        let list = &mut self.lists[class as usize][way as usize];
        for index in 0..count {
            list.free.push(Block(self.blocks.len()));
            let piece = Piece { data: base.wrapping_add(index * len), len, descriptor };
            self.blocks.push((piece, class, way));
        }
        list.count += count;
        list.is_full = list.count >= class.counts().1;
        Ok(())
    }

    pub fn take(&mut self, endpoint: &mut Endpoint, class: Class, way: Direction) -> Option<Block> {
        let List { free, is_full, .. } = &self.lists[class as usize][way as usize];
        if free.is_empty() && !is_full && self.grow(endpoint, class, way).is_err() {
            self.lists[class as usize][way as usize].is_full = true;
        }
        self.lists[class as usize][way as usize].free.pop()
    }

    pub fn give_back(&mut self, block: Block) {
        let (_, class, way) = self.blocks[block.0];
        self.lists[class as usize][way as usize].free.push(block);
    }

    pub fn piece(&self, block: Block) -> Piece {
        self.blocks[block.0].0
    }

    pub fn class(&self, block: Block) -> Class {
        self.blocks[block.0].1
    }

    pub fn context(&self, block: Block) -> Void {
        self.contexts[block.0].get().cast()
    }

    /// The block that has this context. The failure of an injected message has none.
    pub fn find(&self, context: Void) -> Option<Block> {
        let offset = context.addr().wrapping_sub(self.contexts.as_ptr().addr());
        Some(Block(offset / size_of::<Context>())).filter(|block| block.0 < self.blocks.len())
    }

    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        self.mappings.iter().map(Mapping::size).sum()
    }
}
