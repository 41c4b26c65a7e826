//! A queue of one-line cells from one writer to one reader, and the staging space behind it.
//!
//! Each cache line has one writer: the cells are the writer's and `consumed` is the reader's. The
//! writer reads `consumed` only when it runs out of room.

use super::sync::{AtomicU32, AtomicU64, tally};
use super::zero_copy_read::Receipt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Bytes of payload that travel in the cell itself.
pub const INLINE_BYTES: usize = 32;
const LINE: u64 = 64;
/// A reader's processor fetches past the end of a frame, and the writer would have to take those
/// lines back. So this much is skipped after a frame, unless that is one of a long stream.
const GAP: u64 = 2048;
const UNSPACED: u64 = 16 << 10;

#[derive(Default)]
#[repr(C, align(64))]
pub struct Cell {
    /// The frame's number, counted from 1 and wrapping. Written last.
    stamp: AtomicU32,
    pub descriptor: AtomicU32,
    pub header: [AtomicU64; 3],
    /// The payload, or its offset in staging.
    pub body: [AtomicU64; INLINE_BYTES / 8],
}

/// Kept apart from the cells by two lines, since processors fetch lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Consumed(AtomicU32, Receipt);

/// The shared part. All zeros is an empty ring. `N` is a power of two.
#[repr(C)]
pub struct Ring<const N: usize> {
    consumed: Consumed,
    cells: [Cell; N],
}

impl<const N: usize> Ring<N> {
    pub fn receipt(&self) -> &Receipt {
        &self.consumed.1
    }
}

impl<const N: usize> Default for Ring<N> {
    fn default() -> Self {
        Self { consumed: Consumed::default(), cells: std::array::from_fn(|_| Cell::default()) }
    }
}

/// Hands out whole cache lines of a circular staging area. Positions only grow.
#[derive(Clone, Copy)]
pub struct Space {
    capacity: u64,
    next: u64,
}

impl Space {
    /// `capacity` is a power of two, and at least twice the largest frame.
    pub fn new(capacity: usize) -> Self {
        Self { capacity: capacity as u64, next: 0 }
    }

    /// Takes `len` contiguous bytes that stop short of position `oldest_in_use`, a lap later.
    /// Gives their position and their offset.
    #[inline]
    pub fn take(&mut self, len: usize, oldest_in_use: Option<u64>) -> Option<(u64, usize)> {
        let len = (len as u64).next_multiple_of(LINE);
        let mask = self.capacity - 1;
        let start = match self.next & mask {
            offset if offset + len > self.capacity => self.next - offset + self.capacity,
            _ => self.next,
        };
        if oldest_in_use.is_some_and(|oldest| start + len > oldest + self.capacity) {
            return None;
        }
        let gap = if len < UNSPACED { GAP.min(self.capacity / 32) & !(LINE - 1) } else { 0 };
        self.next = start + len + gap;
        Some((start, (start & mask) as usize))
    }

    /// A position that nothing taken from now on lies before.
    #[inline]
    pub fn position(&self) -> u64 {
        self.next
    }
}

/// The writer's private state.
pub struct Writer<const N: usize> {
    posted: u32,
    /// The last value of `consumed` that was read.
    freed: u32,
    space: Space,
    /// For each cell, where the staging space stood before its frame.
    marks: [u64; N],
}

impl<const N: usize> Writer<N> {
    pub fn new(staging_bytes: usize) -> Self {
        Self { posted: 0, freed: 0, space: Space::new(staging_bytes), marks: [0; N] }
    }

    /// Learns how far the reader has come. True if it has moved.
    #[inline]
    pub fn refresh(&mut self, ring: &Ring<N>) -> bool {
        // Acquires the release in `Reader::pop`: the reader is done with what we now overwrite.
        let consumed = ring.consumed.0.load(Acquire);
        std::mem::replace(&mut self.freed, consumed) != consumed
    }

    /// Finds a free cell and `staged` bytes of staging, and gives their offset. The caller fills
    /// them and calls [`post`](Self::post). With no bytes it changes nothing, and may be repeated.
    #[inline]
    pub fn reserve(&mut self, ring: &Ring<N>, staged: usize) -> Option<usize> {
        self.try_reserve(staged).or_else(|| {
            self.refresh(ring);
            self.try_reserve(staged)
        })
    }

    #[inline]
    fn try_reserve(&mut self, staged: usize) -> Option<usize> {
        let unread = self.posted.wrapping_sub(self.freed) as usize;
        if unread >= N {
            return None;
        }
        self.marks[self.posted as usize % N] = self.space.position();
        if staged == 0 {
            return Some(0);
        }
        let oldest = (unread > 0).then(|| self.marks[self.freed as usize % N]);
        Some(self.space.take(staged, oldest)?.1)
    }

    /// Fills the reserved cell and shows it to the reader. Gives the frame's number.
    #[inline]
    pub fn post(
        &mut self,
        ring: &Ring<N>,
        descriptor: u32,
        header: &[u64; 3],
        body: &[u64; 4],
    ) -> u32 {
        let cell = &ring.cells[self.posted as usize % N];
        self.posted = self.posted.wrapping_add(1);
        tally::wrote(cell, size_of::<Cell>());
        cell.descriptor.store(descriptor, Relaxed);
        cell.header.iter().zip(header).for_each(|(word, value)| word.store(*value, Relaxed));
        cell.body.iter().zip(body).for_each(|(word, value)| word.store(*value, Relaxed));
        // Released to the acquire in `Reader::front`: covers the cell and its staged bytes.
        cell.stamp.store(self.posted, Release);
        self.posted
    }

    /// Whether the reader had finished with frame `number` at the last refresh.
    #[inline]
    pub fn is_consumed(&self, number: u32) -> bool {
        self.posted.wrapping_sub(number) >= self.posted.wrapping_sub(self.freed)
    }
}

/// The reader's private state.
#[derive(Default)]
pub struct Reader {
    taken: u32,
}

impl Reader {
    #[inline]
    pub fn front<'a, const N: usize>(&self, ring: &'a Ring<N>) -> Option<&'a Cell> {
        let cell = &ring.cells[self.taken as usize % N];
        tally::polled(cell);
        // Acquires the release in `Writer::post`.
        (cell.stamp.load(Acquire) == self.taken.wrapping_add(1)).then_some(cell)
    }

    /// Gives the front cell and its staged bytes back to the writer.
    #[inline]
    pub fn pop<const N: usize>(&mut self, ring: &Ring<N>) {
        self.taken = self.taken.wrapping_add(1);
        tally::wrote(&ring.consumed, size_of::<u32>());
        // Released to the acquire in `Writer::refresh`.
        ring.consumed.0.store(self.taken, Release);
    }
}
