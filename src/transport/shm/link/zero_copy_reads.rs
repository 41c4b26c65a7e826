//! Frames whose bytes stay in the sender's memory.

use super::{IN_PLACE, Reading, ShmLink, UNPIN, unpack};
use crate::transport::Broken;
use crate::wire::Header;
use std::sync::atomic::Ordering::Relaxed;

/// The zero-copy read at the front of a link.
pub struct ZeroCopyRead {
    pub header: Header,
    pub terms: [u64; 4],
    pub len: usize,
    pub taken: usize,
}

/// The sender's side of a zero-copy read.
impl ShmLink {
    /// Follows [`has_cell`](Self::has_cell).
    pub fn offer(&mut self, header: &Header, len: usize, terms: &[u64; 4]) {
        self.offered = Some((self.post(IN_PLACE, len, header, terms), *terms, len));
    }

    pub fn awaits_reader(&self) -> bool {
        self.offered.is_some()
    }

    /// Once the reader is done: the zero-copy read's terms, its length, and how much was taken.
    pub fn settle(&mut self) -> Option<([u64; 4], usize, usize)> {
        let (_, terms, len) = self.offered.filter(|(number, ..)| self.has_consumed(*number))?;
        self.offered = None;
        Some((terms, len, len.min(self.rings().0.receipt().taken.load(Relaxed) as usize)))
    }

    /// Follows a revoke. A pin lasts for one pass of its holder, which does not wait meanwhile.
    pub fn wait_until_unpinned(&self) {
        while self.awaits_reader() && self.rings().0.receipt().is_pinned() {
            std::thread::yield_now();
        }
    }
}

/// The reader's side.
impl ShmLink {
    pub fn zero_copy_read(&mut self) -> Result<Option<ZeroCopyRead>, Broken> {
        let front = self.reader.front(self.rings().1);
        let Some(cell) = front.filter(|_| self.reading != Reading::Spoiled) else {
            return Ok(None);
        };
        let (place, len) = unpack(cell.descriptor.load(Relaxed));
        if place != IN_PLACE || len <= self.offset {
            return Err(Broken);
        }
        (self.reading, self.length) = (Reading::Yes, len);
        Ok(Some(ZeroCopyRead {
            header: cell.header.each_ref().map(|word| word.load(Relaxed)),
            terms: cell.body.each_ref().map(|word| word.load(Relaxed)),
            len,
            taken: self.offset,
        }))
    }

    /// True if the peer keeps the memory mapped until the next [`notify`](Self::notify).
    pub fn pin(&mut self) -> bool {
        self.pending |= UNPIN;
        self.rings().1.receipt().pin(self.peer().revoke())
    }

    #[inline(never)]
    pub(super) fn consume_in_place(&mut self, bytes: usize) -> bool {
        if self.peer().revoke().spoils() {
            self.reading = Reading::Spoiled;
            return false;
        }
        self.offset += bytes;
        if self.offset == self.length {
            self.finish_read();
        }
        true
    }

    /// Ends the zero-copy read with what has been consumed of it.
    pub fn finish_read(&mut self) {
        self.rings().1.receipt().taken.store(self.offset as u32, Relaxed);
        self.reading = Reading::No;
        self.pop();
    }
}
