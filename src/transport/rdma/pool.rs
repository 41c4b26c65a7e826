//! The registered blocks. They are whole pages of collrs's own, which a forked child lacks.

use super::abi::{Context, FI_RECV, FI_SEND, Void};
use super::endpoint::{Endpoint, Piece};
use super::message::Prefix;
use crate::error::Result;
use crate::logging::emit;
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
        if payload <= SMALL_PAYLOAD { Self::Small } else { Self::Large }
    }
}

/// The most bytes after the prefix. A large message may have twice as many over rxm.
pub const SMALL_PAYLOAD: usize = 8 << 10;
pub const LARGE_PAYLOAD: usize = 256 << 10;
/// By class, how many blocks are registered at a time, and the most payload for each direction.
const GROWTH: [usize; 2] = [32, 4];
const MOST_BYTES: [usize; 2] = [2 << 20, 16 << 20];
/// Sends to the dead may never complete. As many blocks again can take the place of theirs.
pub const MOST_BLOCKS: usize = 3 * (MOST_BYTES[0] / SMALL_PAYLOAD + MOST_BYTES[1] / LARGE_PAYLOAD);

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
    /// How many of them are not expected back.
    lost: usize,
    /// Whether it has failed to grow, and so stays as it is.
    is_stunted: bool,
}

pub struct Pool {
    mappings: Vec<Mapping>,
    blocks: Vec<(Piece, Class, Direction)>,
    /// One for each block. The provider writes to it while the block is posted.
    contexts: Box<[UnsafeCell<Context>]>,
    lists: [[List; 2]; 2],
    payloads: [usize; 2],
}

// SAFETY: the pointers lead to the mappings, which this owns.
unsafe impl Send for Pool {}

impl Pool {
    pub fn new(provider: &str) -> Self {
        let context = |_| UnsafeCell::new(Context { internal: [std::ptr::null_mut(); 8] });
        // rxm has a handshake for each large message.
        let large = LARGE_PAYLOAD << usize::from(provider.ends_with("ofi_rxm"));
        let (contexts, payloads) =
            ((0..MOST_BLOCKS).map(context).collect(), [SMALL_PAYLOAD, large]);
        let (mappings, blocks, lists) = Default::default();
        Self { mappings, blocks, contexts, lists, payloads }
    }

    pub fn payload(&self, class: Class) -> usize {
        self.payloads[class as usize]
    }

    /// For each direction.
    pub fn most_blocks(&self, class: Class) -> usize {
        MOST_BYTES[class as usize] / self.payload(class)
    }

    /// The endpoint must be closed before the pool is dropped.
    pub fn grow(&mut self, endpoint: &mut Endpoint, class: Class, way: Direction) -> Result<()> {
        let count = GROWTH[class as usize];
        let len = Prefix::BYTES + self.payload(class);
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

        Ok(())
    }

    /// How many more blocks can be taken.
    pub fn room(&self, class: Class, way: Direction) -> usize {
        let List { free, count, lost, is_stunted } = &self.lists[class as usize][way as usize];
        let most = self.most_blocks(class);
        free.len() + if *is_stunted { 0 } else { (most + most.min(*lost)).saturating_sub(*count) }
    }

    /// Notes how many send blocks wait for peers that have died.
    pub fn write_off(&mut self, class: Class, lost: usize) {
        self.lists[class as usize][Direction::Send as usize].lost = lost;
    }

    pub fn take(&mut self, endpoint: &mut Endpoint, class: Class, way: Direction) -> Option<Block> {
        if self.lists[class as usize][way as usize].free.is_empty()
            && self.room(class, way) > 0
            && let Err(error) = self.grow(endpoint, class, way)
        {
            emit!(Warn, "RDMA goes on with fewer buffers, since {error}");
            self.lists[class as usize][way as usize].is_stunted = true;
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
