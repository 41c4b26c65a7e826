//! A queue of one-line cells from one writer to one reader.
//!
//! Each cache line has one writer: the cells are the writer's and `consumed` is the reader's. The
//! writer reads `consumed` only when it runs out of room.

use super::sync::{AtomicU32, AtomicU64, tally};
use super::zero_copy_read::Receipt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Bytes of payload that travel in the cell itself.
pub const INLINE_BYTES: usize = 32;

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

/// Kept apart from the cells by the largest cache line, which is also a pair of smaller ones, as
/// processors fetch those. The layout is the same everywhere.
#[derive(Default)]
#[repr(C, align(256))]
struct Consumed(AtomicU32, Receipt);

/// A word of the reader's that the writer reads only to time how far away it is.
#[derive(Default)]
#[repr(C, align(256))]
struct Echo(AtomicU32);

/// The shared part. All zeros is an empty ring. `N` is a power of two.
#[repr(C)]
pub struct Ring<const N: usize> {
    consumed: Consumed,
    cells: [Cell; N],
    echo: Echo,
}

impl<const N: usize> Ring<N> {
    pub fn receipt(&self) -> &Receipt {
        &self.consumed.1
    }

    pub fn echo(&self) -> u32 {
        self.echo.0.load(Relaxed)
    }

    /// For the writer: whether frame `number` is posted or about to be, and the reader still needs it.
    pub fn is_unread(&self, number: u32) -> bool {
        // Acquires the release in `Reader::pop`.
        (1..=N as u32).contains(&number.wrapping_sub(self.consumed.0.load(Acquire)))
    }

    /// For the writer: whether the last cells have been written.
    pub fn has_wrapped(&self) -> bool {
        self.cells[N - 2..].iter().any(|cell| cell.stamp.load(Relaxed) != 0)
    }

    /// Empties a ring that has had at most so many `frames`. Its reader has gone for good.
    pub fn clear(&self, frames: u32) {
        self.cells.iter().take(frames as usize).for_each(|cell| cell.stamp.store(0, Relaxed));
        self.consumed.0.store(0, Relaxed);
        self.receipt().unpin();
    }
}

impl<const N: usize> Default for Ring<N> {
    fn default() -> Self {
        Self {
            consumed: Consumed::default(),
            cells: std::array::from_fn(|_| Cell::default()),
            echo: Echo::default(),
        }
    }
}

/// The writer's private state.
#[derive(Default)]
pub struct Writer<const N: usize> {
    posted: u32,
    /// The last value of `consumed` that was read.
    freed: u32,
}

impl<const N: usize> Writer<N> {
    /// The number of the next frame.
    #[inline]
    pub fn next(&self) -> u32 {
        self.posted.wrapping_add(1)
    }

    /// Learns how far the reader has come. True if it has moved.
    #[inline]
    pub fn refresh(&mut self, ring: &Ring<N>) -> bool {
        // Acquires the release in `Reader::pop`: the reader is done with what we now overwrite.
        let consumed = ring.consumed.0.load(Acquire);
        std::mem::replace(&mut self.freed, consumed) != consumed
    }

    /// Whether [`post`](Self::post) may be called.
    #[inline(always)]
    pub fn has_cell(&mut self, ring: &Ring<N>) -> bool {
        let is_full = |writer: &Self| writer.posted.wrapping_sub(writer.freed) as usize >= N;
        !is_full(self) || (self.refresh(ring) && !is_full(self))
    }

    /// Fills the next cell and shows it to the reader. Gives the frame's number.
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

    /// The cell of the frame after the next.
    #[inline]
    pub fn ahead<'a>(&self, ring: &'a Ring<N>) -> &'a Cell {
        &ring.cells[self.next() as usize % N]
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

    /// Changes the ring's echo.
    #[inline]
    pub fn echo<const N: usize>(&self, ring: &Ring<N>) {
        tally::wrote(&ring.echo, size_of::<u32>());
        ring.echo.0.store(self.taken.wrapping_add(1), Relaxed);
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
