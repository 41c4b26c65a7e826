//! A queue of bytes whose front can be leased while more are appended.

use crate::os::{fork::PerProcess, sync::Mutex};
use std::cell::UnsafeCell;
use std::io;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::Arc;

/// The size of a connection's buffer.
pub const BLOCK_BYTES: usize = 260 << 10;
const MOST_SPARES: usize = 4;

/// Connections hold a block only while it has bytes, so a few serve them all and stay in the cache.
static SPARES: PerProcess<Mutex<Vec<Arc<Block>>>> = PerProcess::new();

/// Whoever holds one of these keeps the bytes that a [`Buffer`] has shown in place.
pub struct Block(Box<[UnsafeCell<MaybeUninit<u8>>]>);

// SAFETY: its one `Buffer` writes only bytes that it has not shown, unless it is the only holder.
unsafe impl Sync for Block {}

impl Block {
    fn new(len: usize) -> io::Result<Arc<Self>> {
        if let Some(spare) = (len == BLOCK_BYTES).then(|| SPARES.get().lock().pop()).flatten() {
            return Ok(spare);
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| io::Error::from(rustix::io::Errno::NOMEM))?;
        // SAFETY: there is room, and the elements need no initialising.
        unsafe { bytes.set_len(len) };
        Ok(Arc::new(Self(bytes.into())))
    }
}

/// Frees the blocks that no connection is using.
pub fn free_spares() {
    *SPARES.get().lock() = Vec::new();
}

#[derive(Default)]
pub struct Buffer {
    block: Option<Arc<Block>>,
    start: usize,
    end: usize,
}

impl Buffer {
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    fn at(&self, offset: usize) -> *mut u8 {
        let base = |block: &Arc<Block>| UnsafeCell::raw_get(block.0.as_ptr()).cast::<u8>();
        self.block.as_ref().map_or(std::ptr::dangling_mut(), base).wrapping_add(offset)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `start..end` has been written.
        unsafe { slice::from_raw_parts(self.at(self.start), self.len()) }
    }

    /// Keeps what [`bytes`](Self::bytes) shows in place, whatever is then done to this buffer.
    pub fn lease(&self) -> Option<Arc<Block>> {
        self.block.clone()
    }

    /// The last `len` bytes.
    ///
    /// # Safety
    /// No lease has shown them.
    pub unsafe fn tail(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= self.len());
        // SAFETY: they have been written, and by the caller's promise nobody else reads them.
        unsafe { slice::from_raw_parts_mut(self.at(self.end - len), len) }
    }

    /// Room for at least `least` more bytes. A new block has at least `capacity`.
    pub fn room(&mut self, least: usize, capacity: usize) -> io::Result<&mut [MaybeUninit<u8>]> {
        let size = |buffer: &Self| buffer.block.as_ref().map_or(0, |block| block.0.len());
        if size(self) - self.end < least {
            let (from, len) = (self.at(self.start), self.len());
            let is_ours = self.block.as_mut().is_some_and(|block| Arc::get_mut(block).is_some());
            let _old = match is_ours && size(self) >= len + least {
                true => None,
                false => self.block.replace(Block::new(capacity.max(len + least.max(len)))?),
            };
            // SAFETY: both blocks are alive and hold `len` bytes, and nobody else holds the target.
            unsafe { self.at(0).copy_from(from, len) };
            (self.start, self.end) = (0, len);
        }
        // SAFETY: the rest of the block has not been shown.
        Ok(unsafe { slice::from_raw_parts_mut(self.at(self.end).cast(), size(self) - self.end) })
    }

    /// # Safety
    /// The first `len` bytes of the [`room`](Self::room) have been written.
    pub unsafe fn filled(&mut self, len: usize) {
        self.end += len;
    }

    pub fn append(&mut self, bytes: &[u8], capacity: usize) -> io::Result<()> {
        let room = self.room(bytes.len(), capacity)?;
        // SAFETY: the room has that many bytes.
        unsafe {
            room.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            self.filled(bytes.len());
        }
        Ok(())
    }

    /// Drops the last `len` bytes, which no lease has shown.
    pub fn shorten(&mut self, len: usize) {
        assert!(len <= self.len());
        self.end -= len;
    }

    /// Drops the first `len` bytes, and the block if no others are left.
    pub fn consume(&mut self, len: usize) {
        assert!(len <= self.len());
        self.start += len;
        if self.is_empty()
            && let Some(mut block) = std::mem::take(self).block
            && Arc::get_mut(&mut block).is_some_and(|block| block.0.len() == BLOCK_BYTES)
        {
            let mut spares = SPARES.get().lock();
            if spares.len() < MOST_SPARES {
                spares.push(block);
            }
        }
    }
}
