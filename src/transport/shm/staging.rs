//! The memory through which a rank passes frames to a peer, for all their communicators.
//!
//! It is a circle of blocks, and frames fill them in turn. A block is *pinned* while a frame in it is
//! unread. The writer skips the blocks that other communicators have pinned, and adds more, so it
//! only ever waits for its own reader.
//!
//! A line is cheaper to write once it has left the reader's cache, which speaks for a large circle.
//! But a page costs microseconds when it is first touched. So the circle starts small, and grows when
//! the traffic has lost about as much to that as the new pages cost.

use super::ring::Ring;
use std::collections::VecDeque;
use std::ops::Range;

const LINE: usize = 64;
/// A reader's processor fetches past the end of a frame, and the writer would have to take those
/// lines back. So this much is skipped after a frame, unless that is one of a long stream.
const GAP: usize = 2048;
const UNSPACED: usize = 16 << 10;
/// The circle starts at this size. It grows fourfold, to a size that has passed through it so often.
const FIRST_BYTES: usize = 32 << 10;
const LAPS: usize = 32;
/// Smaller frames, and those that want no cold lines, gain only by asking the reader less often. They
/// take the circle one step.
const SMALLEST_COUNTED: usize = 2048;
/// Blocks that a backlog has added go back when this many have been filled without one.
const CALM_BLOCKS: u32 = 4096;

/// From the start of a frame of `len` bytes to that of the next, within a block.
#[inline(always)]
pub fn stride(len: usize, share: usize) -> usize {
    let len = (len + LINE - 1) & !(LINE - 1);
    len + if len < UNSPACED { GAP.min(share / 32) & !(LINE - 1) } else { 0 }
}

/// Where blocks come from. Each is known by its offset.
pub trait Blocks {
    fn block_bytes(&self) -> usize;
    /// A block that is not `needed` only makes the circle larger.
    fn take(&self, needed: bool) -> Option<usize>;
    fn give_back(&self, block: usize);
}

/// A frame that is about to be posted.
#[derive(Clone, Copy)]
pub struct Posting<const N: usize> {
    /// It stays valid until the staging is told to [forget](Staging::forget) the sender.
    pub ring: *const Ring<N>,
    pub number: u32,
    pub peer: u32,
}

/// A communicator's rank, as it asks for room.
#[derive(Clone, Copy)]
pub struct Sender {
    /// Tells it from the others that use the staging.
    pub slot: usize,
    /// The bytes that it may have unread: a power of two, and at least twice its largest frame.
    pub share: usize,
    /// Whether this frame is written faster into lines that have left the reader's cache.
    pub wants_cold_lines: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Room {
    At(usize),
    /// The sender has used its share, and this peer has yet to read it.
    HeldBy(usize),
    /// Other communicators have pinned all that there is.
    Exhausted,
}

/// Frames in one block for one reader, by the last of them.
struct Pin<const N: usize> {
    last: Posting<N>,
    slot: usize,
    bytes: usize,
}

struct Block<const N: usize> {
    offset: usize,
    pins: Vec<Pin<N>>,
}

#[derive(Default)]
pub struct Staging<const N: usize> {
    /// The last is being filled, and the first was filled longest ago.
    blocks: VecDeque<Block<N>>,
    /// How much of the last block is used, and how much is to be.
    used: usize,
    limit: usize,
    traffic: usize,
    /// The blocks that have been filled since a backlog last added one.
    calm: u32,
}

// SAFETY: the pointers lead to rings, which are atomics.
unsafe impl<const N: usize> Send for Staging<N> {}

impl<const N: usize> Block<N> {
    fn is_free(&mut self) -> bool {
        // SAFETY: a posting's ring is valid while it is listed.
        self.pins.retain(|pin| unsafe { &*pin.last.ring }.is_unread(pin.last.number));
        self.pins.is_empty()
    }
}

impl<const N: usize> Staging<N> {
    /// Finds room for a frame of `len` bytes, and pins it until all of `readers` have read it.
    #[inline]
    pub fn take(
        &mut self,
        len: usize,
        sender: Sender,
        readers: impl Iterator<Item = Posting<N>> + Clone,
        source: &impl Blocks,
    ) -> Room {
        let len = len.next_multiple_of(LINE);
        if self.used + len > self.limit
            && let Err(obstacle) = self.make_room(len, sender, source)
        {
            return obstacle;
        }
        let Some(Block { offset, pins }) = self.blocks.back_mut() else { return Room::Exhausted };
        let start = *offset + self.used;
        let bytes = stride(len, sender.share);
        self.used += bytes;
        // A frame mostly has the same readers as the one before.
        let before = pins.len().saturating_sub(readers.clone().count());
        for (index, last) in (before..).zip(readers) {
            match pins.get_mut(index).filter(|pin| pin.last.ring == last.ring) {
                Some(pin) => (pin.last, pin.bytes) = (last, pin.bytes + bytes),
                None => pins.push(Pin { last, slot: sender.slot, bytes }),
            }
        }
        Room::At(start)
    }

    #[inline(never)]
    fn make_room(&mut self, len: usize, sender: Sender, source: &impl Blocks) -> Result<(), Room> {
        let whole = source.block_bytes().min(sender.share / 2);
        let steps = (self.traffic / LAPS / FIRST_BYTES).max(1).ilog(4);
        let wanted = (FIRST_BYTES << (2 * steps)).min(sender.share);
        let (count, full_count) = (self.blocks.len(), sender.share / whole);
        let is_small = count < (wanted / whole).max(2);
        if !(is_small && self.add(source, false)) {
            if self.blocks.front_mut().is_some_and(Block::is_free) {
                self.blocks.rotate_left(1);
                self.calm = self.calm.saturating_add(1);
                if count > full_count && self.calm > CALM_BLOCKS && self.blocks[0].is_free() {
                    self.blocks.pop_front().inspect(|block| source.give_back(block.offset));
                }
            } else if count > 0 && self.used + len <= whole {
                self.limit = whole;
                return Ok(());
            } else {
                self.pass_backlog(len, sender, full_count, source)?;
            }
        }
        let used = std::mem::take(&mut self.used);
        if steps == 0 || sender.wants_cold_lines && len >= SMALLEST_COUNTED {
            self.traffic = self.traffic.saturating_add(used);
        }
        self.limit = (wanted / self.blocks.len()).max(len).min(whole);
        Ok(())
    }

    /// Puts a free block last, when the oldest is pinned.
    fn pass_backlog(
        &mut self,
        len: usize,
        sender: Sender,
        full_count: usize,
        source: &impl Blocks,
    ) -> Result<(), Room> {
        // The sender's slowest reader and its unread bytes, and whether any other's are in the way.
        let (mut slowest, mut unread, mut is_shared) = (None, 0, false);
        for index in 0..self.blocks.len() {
            if self.blocks[index].is_free() {
                self.blocks.rotate_left(index + 1);
                return Ok(());
            }
            for Pin { last, slot, bytes } in &self.blocks[index].pins {
                if *slot != sender.slot {
                    is_shared = true;
                } else if *slowest.get_or_insert(last.peer) == last.peer {
                    unread += bytes;
                }
            }
        }
        // Frames of others that have been read may still have spread the sender's over the blocks.
        let allowed = if is_shared { sender.share } else { sender.share / 2 };
        let may_grow = self.blocks.len() < full_count || unread + len <= allowed;
        match slowest {
            Some(peer) if !may_grow => Err(Room::HeldBy(peer as usize)),
            _ => self.add(source, true).then(|| self.calm = 0).ok_or(Room::Exhausted),
        }
    }

    /// Gives a new staging its first blocks, and says which parts of them the first frames use.
    pub fn prepare(&mut self, source: &impl Blocks) -> impl Iterator<Item = Range<usize>> {
        while self.blocks.len() < 2 && self.add(source, false) {}
        let len = source.block_bytes().min(FIRST_BYTES / 2);
        self.blocks.iter().map(move |block| block.offset..block.offset + len)
    }

    fn add(&mut self, source: &impl Blocks, needed: bool) -> bool {
        let block = source.take(needed).map(|offset| Block { offset, pins: Vec::new() });
        block.map(|block| self.blocks.push_back(block)).is_some()
    }

    /// Gives back the oldest blocks while they are free, down to two.
    pub fn shrink(&mut self, source: &impl Blocks) {
        while self.blocks.len() > 2 && self.blocks[0].is_free() {
            self.blocks.pop_front().inspect(|block| source.give_back(block.offset));
        }
    }

    /// Unpins the frames of the sender in `slot`, which nobody will read any more.
    pub fn forget(&mut self, slot: usize) {
        self.blocks.iter_mut().for_each(|block| block.pins.retain(|pin| pin.slot != slot));
    }
}
