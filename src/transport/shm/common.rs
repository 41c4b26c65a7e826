//! Staging that a rank writes once for several readers.

use super::link::frame_bytes;
use super::ring::Space;
use super::segment::Staging;
use crate::reduce::{self, Store};
use std::collections::VecDeque;

/// A reader that has yet to finish with a frame.
struct ZeroCopyRead {
    position: u64,
    peer: usize,
    number: u32,
}

pub struct Common {
    staging: Staging,
    space: Space,
    /// Oldest first.
    zero_copy_reads: VecDeque<ZeroCopyRead>,
    /// The position of the frame last written.
    newest: u64,
}

impl Common {
    pub fn new(staging: Staging) -> Self {
        let space = Space::new(staging.bytes);
        Self { staging, space, zero_copy_reads: VecDeque::new(), newest: 0 }
    }

    /// Stages the first frame of `data` and gives its offset and length, or else the peer that
    /// holds the room. `has_consumed(peer, number)` says whether a reader is done with a frame.
    ///
    /// # Safety
    /// `data` is readable for `len` bytes.
    pub unsafe fn write(
        &mut self,
        data: *const u8,
        len: usize,
        busy: bool,
        store: Store,
        mut has_consumed: impl FnMut(usize, u32) -> bool,
    ) -> Result<(usize, usize), usize> {
        let len = frame_bytes(len, self.staging.bytes, busy);
        // Asking a reader costs a cache miss, so ask only for room, or to keep the list short.
        while self.zero_copy_reads.len() > 1024
            && has_consumed(self.zero_copy_reads[0].peer, self.zero_copy_reads[0].number)
        {
            self.zero_copy_reads.pop_front();
        }
        loop {
            let oldest = self.zero_copy_reads.front();
            if let Some((position, offset)) =
                self.space.take(len, oldest.map(|zero_copy_read| zero_copy_read.position))
            {
                self.newest = position;
                // SAFETY: the caller's promise; the bytes are in the staging, and no reader has them.
                unsafe { reduce::copy(self.staging.base.add(offset), data, len, store) };
                return Ok((offset, len));
            }
            let oldest = oldest.expect("empty staging holds any frame");
            if !has_consumed(oldest.peer, oldest.number) {
                return Err(oldest.peer);
            }
            self.zero_copy_reads.pop_front();
        }
    }

    /// Notes that `peer` got the frame last written as its frame `number`.
    pub fn lend(&mut self, peer: usize, number: u32) {
        self.zero_copy_reads.push_back(ZeroCopyRead { position: self.newest, peer, number });
    }
}
