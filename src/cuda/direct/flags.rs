//! The flags of all ranks' slots, in shared memory that every rank has registered with its driver.
//!
//! Each flag has one stream that waits on it and clears it, and one that sets it. All are clear
//! between calls.

use crate::cuda::context::Context;
use crate::cuda::driver::sys::CUdeviceptr;
use crate::cuda::flag::Flag;
use crate::cuda::memory::Registered;
use crate::error::{Error, Result};
use crate::os::memory::Mapping;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// The driver pins whole pages.
const LARGEST_PAGE: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Events {
    /// The sender's slot holds its messages of a round.
    Full,
    /// The sender has finished reading the receiver's slot.
    Empty,
}

pub struct Flags {
    memory: Registered,
    rank: usize,
    ranks: usize,
    depth: usize,
}

impl Flags {
    /// A rank waits on two flags for each peer and slot. One more tells its host how far it is.
    fn per_rank(ranks: usize, depth: usize) -> usize {
        ranks * depth * 2 + 1
    }

    pub fn bytes(ranks: usize, depth: usize) -> usize {
        let bytes = ranks * Self::per_rank(ranks, depth) * size_of::<Flag>();
        bytes.next_multiple_of(LARGEST_PAGE)
    }

    pub fn attach(
        context: &Arc<Context>,
        file: BorrowedFd,
        (rank, ranks): (usize, usize),
        depth: usize,
    ) -> Result<Self> {
        let mapping = Mapping::shared(file)?;
        if mapping.size() != Self::bytes(ranks, depth) {
            return Err(Error::remote("the flags that rank 0 sent have the wrong size"));
        }
        Ok(Self { memory: Registered::new(context, mapping)?, rank, ranks, depth })
    }

    fn address(&self, owner: usize, index: usize) -> CUdeviceptr {
        let index = owner * Self::per_rank(self.ranks, self.depth) + index;
        self.memory.address + (index * size_of::<Flag>()) as u64
    }

    /// Where the stream of `from` tells that of `to` about a slot.
    pub fn between(&self, from: usize, to: usize, slot: usize, events: Events) -> CUdeviceptr {
        self.address(to, 1 + (from * self.depth + slot) * 2 + events as usize)
    }

    /// The flag that counts the collectives of a batch which this rank's stream has finished.
    pub fn progress(&self) -> (&Flag, CUdeviceptr) {
        (&self.own()[0], self.address(self.rank, 0))
    }

    fn own(&self) -> &[Flag] {
        let (all, count) = (self.memory.mapping.base(), Self::per_rank(self.ranks, self.depth));
        // SAFETY: the mapping has this many for each rank; it starts as zeros, and a flag is
        // atomic.
        unsafe { std::slice::from_raw_parts(all.cast::<Flag>().add(self.rank * count), count) }
    }

    /// Ends every wait of this rank's streams, for good.
    pub fn abort(&self) {
        self.own().iter().for_each(Flag::abort);
    }
}
