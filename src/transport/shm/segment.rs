//! The memory that a communicator's ranks on one host share, and where each thing lies in it.
//!
//! After a page with the proof come the ranks' status blocks, then an area for each rank: the staging
//! that all its peers read, and a ring with its own staging for each lane and peer. Pages that no
//! call touches cost nothing.

use super::ring::Ring;
use super::status_block::StatusBlock;
use crate::error::{Error, Result};
use crate::os::fork::Private;
use crate::os::memory::{self, Mapping};
use crate::wire::Lane;
use rustix::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub const CELLS: usize = 32;
const PAGE: usize = 4096;
/// A read fault maps the whole aligned block of this size. Common staging that straddled two would
/// add to the resident memory of every reader.
const FAULT_AROUND: usize = 64 << 10;
const RING_BYTES: usize = size_of::<Ring<CELLS>>().next_multiple_of(PAGE);

#[derive(Clone, Copy)]
struct Geometry {
    ranks: usize,
    /// Bytes of staging behind one ring, by lane. The common staging is like the first.
    staging: [usize; 2],
}

impl Geometry {
    /// Shares `budget` among a rank's peers, and half as much again for messages. Even two ranks
    /// use their whole share: a line is much cheaper to write once it has left the reader's own
    /// cache.
    fn new(ranks: usize, budget: usize) -> Self {
        let share = |budget: usize| 1 << (budget / ranks).max(PAGE).ilog2();
        Self { ranks, staging: [share(budget), share(budget / 2)] }
    }

    fn lane_bytes(&self, lane: Lane) -> usize {
        self.ranks * (RING_BYTES + self.staging[lane as usize])
    }

    fn area(&self, rank: usize) -> usize {
        let status_blocks = (self.ranks * size_of::<StatusBlock>()).next_multiple_of(PAGE);
        let lanes = self.lane_bytes(Lane::Collective) + self.lane_bytes(Lane::Message);
        match self.ranks {
            1 => PAGE + status_blocks,
            _ => {
                let area = (self.staging[0] + lanes).next_multiple_of(FAULT_AROUND);
                (PAGE + status_blocks).next_multiple_of(FAULT_AROUND) + rank * area
            }
        }
    }

    fn bytes(&self) -> usize {
        self.area(self.ranks)
    }
}

/// A rank is known here by its *local rank*: its place among the ranks that share the segment.
#[derive(Clone)]
pub struct Segment {
    mapping: Arc<Mapping>,
    geometry: Geometry,
}

/// A circular staging area.
#[derive(Clone, Copy)]
pub struct Staging {
    pub base: *mut u8,
    pub bytes: usize,
}

impl Segment {
    /// For a rank that shares memory with nobody: just its status block, in private memory.
    pub fn solitary() -> Result<Self> {
        let geometry = Geometry::new(1, PAGE);
        Ok(Self { mapping: Arc::new(Mapping::private(geometry.bytes())?), geometry })
    }

    /// The size of the memory that [`create`](Self::create) makes.
    pub fn bytes(ranks: usize, budget: usize) -> usize {
        Geometry::new(ranks, budget).bytes()
    }

    /// Makes the memory and marks it with `proof`. Gives the file for the other ranks to map.
    pub fn create(
        ranks: usize,
        budget: usize,
        proof: u64,
    ) -> Result<(Arc<Mapping>, Private<OwnedFd>)> {
        let geometry = Geometry::new(ranks, budget);
        let file = memory::shared_file(geometry.bytes())?;
        let segment = Self { mapping: Arc::new(Mapping::shared(&file)?), geometry };
        segment.proof().store(proof, Relaxed);
        Ok((segment.mapping, file))
    }

    /// Checks that `mapping` is the memory that [`create`](Self::create) made with these arguments.
    pub fn attach(mapping: Arc<Mapping>, ranks: usize, budget: usize, proof: u64) -> Result<Self> {
        let segment = Self { mapping, geometry: Geometry::new(ranks, budget) };
        if segment.mapping.size() != segment.geometry.bytes()
            || segment.proof().load(Relaxed) != proof
        {
            return Err(Error::remote("the shared memory that arrived is not this communicator's"));
        }
        Ok(segment)
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u8 {
        self.mapping.base().wrapping_add(offset)
    }

    fn proof(&self) -> &AtomicU64 {
        // SAFETY: the mapping starts with a page that holds only this word.
        unsafe { &*self.at(0).cast() }
    }

    #[inline]
    pub fn status_block(&self, local_rank: usize) -> &StatusBlock {
        assert!(local_rank < self.geometry.ranks);
        // SAFETY: in bounds and aligned by the geometry; a status block is atomics, valid in any
        // state.
        unsafe { &*self.at(PAGE + local_rank * size_of::<StatusBlock>()).cast() }
    }

    /// Whether this is a forked child, which lacks the memory.
    pub fn is_inherited(&self) -> bool {
        self.mapping.is_inherited()
    }

    /// One rank's share of the bytes.
    pub fn share(&self) -> usize {
        self.geometry.bytes() / self.geometry.ranks
    }

    /// The staging that `local_rank` writes once for several readers.
    pub fn common(&self, local_rank: usize) -> Staging {
        Staging { base: self.at(self.geometry.area(local_rank)), bytes: self.geometry.staging[0] }
    }

    /// The ring from one local rank to another, and its staging. They live as long as the segment.
    pub fn ring(&self, from: usize, to: usize, lane: Lane) -> (*const Ring<CELLS>, Staging) {
        let geometry = &self.geometry;
        assert!(from != to && from.max(to) < geometry.ranks);
        let bytes = geometry.staging[lane as usize];
        let before = if lane == Lane::Message { geometry.lane_bytes(Lane::Collective) } else { 0 };
        let start = geometry.area(from) + geometry.staging[0] + before + to * (RING_BYTES + bytes);
        (self.at(start).cast(), Staging { base: self.at(start + RING_BYTES), bytes })
    }
}
