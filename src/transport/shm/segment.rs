//! The shared memory of one communicator on one host: a slot for each of its ranks there.
//!
//! Each rank reserves a slot and tells the others where it is. If all are in one arena, that is all
//! there is to do. Otherwise the first rank makes an arena, and passes it to the others.

use super::arena::{CELLS, Geometry, Heaps, Owner, PAGE, Region, Slot, SlotHead, UsedRing};
use super::ring::Ring;
use super::status_block::StatusBlock;
use crate::error::Result;
use crate::os::fork::{ForkCount, Private};
use crate::os::memory::{self, Mapping};
use crate::os::sandbox::ReadPermission;
use crate::os::sync::Mutex;
use crate::wire::{Lane, Name};
use rustix::fd::OwnedFd;
use serde::{Deserialize, Serialize};
use std::sync::{Arc, OnceLock};

/// What a rank tells the others of its [`Reservation`]: the arena's id, and then from the low bits
/// up the slot's generation (32), its page (31), and whether a new arena must be compact (1).
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Offer(pub [u64; 2]);

const COMPACT: u64 = 1 << 63;

impl Offer {
    fn slot(self) -> Slot {
        let page = (self.0[1] & !COMPACT) >> 32;
        Slot { offset: page as usize * PAGE, generation: self.0[1] as u32 }
    }

    /// Whether the rank has a slot, or needs none.
    pub fn is_ready(self) -> bool {
        self.0 != [0; 2] && self.0 != [0, COMPACT]
    }
}

/// A slot that a rank holds for a communicator that is about to form, if it could get one.
pub struct Reservation {
    slot: Option<(Arc<Region>, Slot)>,
    is_alone: bool,
    is_compact: bool,
    permission: OnceLock<ReadPermission>,
}

impl Reservation {
    /// For rank `own` of a host whose ranks are in these `processes`.
    pub fn new(processes: &[Name], own: usize, budget: usize) -> Self {
        let region = Region::find(&Owner::new(processes, own), budget);
        let roomy = Geometry::new(processes.len(), budget, false).bytes();
        // A program under a limit has other uses for most of it.
        let is_compact = memory::mapping_limit() / 16 < roomy as u64;
        let (slot, is_alone) = (region.and_then(Self::slot_in), processes.len() == 1);
        Self { slot, is_alone, is_compact, permission: OnceLock::new() }
    }

    fn slot_in(region: Arc<Region>) -> Option<(Arc<Region>, Slot)> {
        region.take_slot().map(|slot| (region, slot))
    }

    pub fn offer(&self) -> Offer {
        let compact = if self.is_compact { COMPACT } else { 0 };
        Offer(match &self.slot {
            Some((region, Slot { offset, generation })) => {
                [region.id, compact | ((offset / PAGE) as u64) << 32 | u64::from(*generation)]
            }
            None => [0, compact | u64::from(self.is_alone)],
        })
    }

    /// The segment of the host's ranks that made these `offers`, unless they need a new arena. All
    /// of them find the same.
    pub fn join(mut self, offers: &[Offer]) -> Result<Segment, Self> {
        let slots = Vec::from_iter(offers.iter().map(|offer| offer.slot()));
        let are_in = |(region, own): &mut (Arc<Region>, Slot)| {
            offers.iter().all(|offer| offer.0[0] == region.id)
                && slots.iter().all(|slot| region.index_of(slot.offset).is_some())
                && slots.iter().any(|slot| slot.offset == own.offset)
        };
        if offers.len() == 1 {
            return Ok(Segment::solitary());
        }
        match self.slot.take_if(are_in) {
            Some((region, own)) => {
                let permission = std::mem::take(&mut self.permission);
                Ok(Segment::shared(region, slots, own.offset, permission))
            }
            None => Err(self),
        }
    }
}

impl Drop for Reservation {
    /// No peer has written the slot: that takes a communicator that has formed on every rank.
    fn drop(&mut self) {
        if let Some((region, slot)) = self.slot.take().filter(|slot| !slot.0.is_inherited()) {
            region.retire(slot.offset, Vec::new(), Vec::new());
        }
    }
}

pub(super) struct Slots {
    pub region: Arc<Region>,
    /// By local rank.
    slots: Vec<Slot>,
    /// The offset of this rank's.
    pub own: usize,
    used: Mutex<Vec<UsedRing>>,
    /// As the init found it. A split takes its parent's.
    pub permission: OnceLock<ReadPermission>,
}

enum Memory {
    Private(Box<StatusBlock>, ForkCount),
    Shared(Slots),
}

/// One rank's view of the slots. A rank is known here by its *local rank*: its place among those
/// that share the segment. The rank leaves when the last clone is dropped.
#[derive(Clone)]
pub struct Segment(Arc<Memory>);

fn geometry(offers: &[Offer], budget: usize) -> Geometry {
    Geometry::new(offers.len(), budget, offers.iter().any(|offer| offer.0[1] & COMPACT != 0))
}

impl Segment {
    /// For a rank that shares memory with nobody: just its status block.
    pub fn solitary() -> Self {
        Self(Arc::new(Memory::Private(Box::default(), ForkCount::now())))
    }

    fn shared(
        region: Arc<Region>,
        slots: Vec<Slot>,
        own: usize,
        permission: OnceLock<ReadPermission>,
    ) -> Self {
        let used = Mutex::default();
        Self(Arc::new(Memory::Shared(Slots { region, slots, own, used, permission })))
    }

    /// The least address space that [`create`](Self::create) takes.
    pub fn bytes(ranks: usize, budget: usize) -> usize {
        Geometry::new(ranks, budget, true).bytes()
    }

    /// Makes an arena for the ranks of `offers`, marked with `proof`. Gives the file for the other
    /// ranks to map.
    pub fn create(
        offers: &[Offer],
        budget: usize,
        proof: u64,
    ) -> Result<(Arc<Mapping>, Private<OwnedFd>)> {
        geometry(offers, budget).create(proof.max(1))
    }

    /// Checks that `mapping` is the arena that [`create`](Self::create) made with these arguments,
    /// and takes the place of rank `own` in it.
    pub fn attach(
        mapping: Arc<Mapping>,
        processes: &[Name],
        own: usize,
        offers: &[Offer],
        budget: usize,
        proof: u64,
    ) -> Result<Self> {
        let (geometry, owner) = (geometry(offers, budget), Owner::new(processes, own));
        let region = Region::attach(mapping, geometry, proof.max(1), own, owner, budget)?;
        let slots = Vec::from_iter((0..offers.len()).map(|index| region.first_slot(index)));
        let own = slots[own].offset;
        Ok(Self::shared(region, slots, own, OnceLock::new()))
    }

    /// The segments of `ranks` ranks in this process.
    #[cfg(any(test, fuzzing))]
    pub fn in_one_process(ranks: usize, budget: usize) -> Vec<Self> {
        let (offers, processes) = (vec![Offer::default(); ranks], vec![[0; 16]; ranks]);
        let (mapping, _) = Self::create(&offers, budget, 7).unwrap();
        let attach = |own| Self::attach(mapping.clone(), &processes, own, &offers, budget, 7);
        (0..ranks).map(|own| attach(own).unwrap()).collect()
    }

    /// A slot beside this rank's, for a communicator of some of the same ranks.
    pub fn reserve(&self) -> Reservation {
        let slot = self.slots().and_then(|slots| Reservation::slot_in(slots.region.clone()));
        let permission = self.slots().map(|slots| slots.permission.clone()).unwrap_or_default();
        Reservation { slot, is_alone: self.slots().is_none(), is_compact: false, permission }
    }

    /// The addresses of the whole arena, and the ring from one local rank to another.
    #[cfg(any(test, fuzzing))]
    pub fn inspect(&self, from: usize, to: usize) -> (std::ops::Range<usize>, *const Ring<CELLS>) {
        let slots = self.slots().unwrap();
        let start = slots.region.at(0).addr();
        (start..start + slots.region.size(), slots.ring(from, to, Lane::Collective))
    }

    #[inline]
    pub(super) fn slots(&self) -> Option<&Slots> {
        match &*self.0 {
            Memory::Private(..) => None,
            Memory::Shared(slots) => Some(slots),
        }
    }

    #[inline]
    pub fn status_block(&self, local_rank: usize) -> &StatusBlock {
        match &*self.0 {
            Memory::Private(status_block, _) => status_block,
            Memory::Shared(slots) => slots.status_block(local_rank),
        }
    }

    /// Whether this is a forked child, which lacks the memory.
    pub fn is_inherited(&self) -> bool {
        match &*self.0 {
            Memory::Private(_, fork_count) => fork_count.is_inherited(),
            Memory::Shared(slots) => slots.region.is_inherited(),
        }
    }
}

impl Slots {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn status_block(&self, local_rank: usize) -> &StatusBlock {
        let head = self.region.at(self.slots[local_rank].offset).cast::<SlotHead>();
        // SAFETY: the slot is in the arena; a head is atomics, valid in any state.
        unsafe { &(*head).status_block }
    }

    fn ring_offset(&self, from: usize, to: usize, lane: Lane) -> usize {
        assert!(from != to && to < self.len());
        let index = lane as usize * (self.len() - 1) + to - usize::from(to > from);
        self.slots[from].offset + (1 + index) * PAGE
    }

    /// The ring from one local rank to another. It lives as long as the segment.
    pub fn ring(&self, from: usize, to: usize, lane: Lane) -> *const Ring<CELLS> {
        self.region.at(self.ring_offset(from, to, lane)).cast()
    }

    /// The number of this rank's staging for local rank `to`.
    pub fn staging_for(&self, to: usize, lane: Lane) -> usize {
        self.region.staging_for(Some((self.region_of(to), lane)))
    }

    pub fn heaps(&self, peer: usize) -> &Heaps {
        &self.region.heaps[self.region_of(peer)]
    }

    fn region_of(&self, local_rank: usize) -> usize {
        self.region.index_of(self.slots[local_rank].offset).expect("checked at the join")
    }

    /// Has the ring from this rank to another cleared before the slot is used again.
    pub fn note_use(&self, from: usize, to: usize, lane: Lane, frames: u32) {
        let (offset, staging) = (self.ring_offset(from, to, lane), self.staging_for(to, lane));
        self.used.lock().push(UsedRing { offset, frames, staging });
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        if !self.region.is_inherited() {
            self.region.head(self.own).status_block.depart(false);
            let (slots, used) = (std::mem::take(&mut self.slots), self.used.get_mut());
            self.region.retire(self.own, slots, std::mem::take(used));
        }
    }
}
