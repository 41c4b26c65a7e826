//! The memory that some processes of a host share, for all their communicators.
//!
//! An arena is one sparse file with a *region* for each rank. A rank alone hands out its region, so
//! that takes no agreement. The front of a region holds *slots*, one for each communicator, and the
//! rest holds the blocks of the rank's staging. Pages that no call touches cost nothing.

use super::generation::Generation;
use super::ring::Ring;
use super::staging::{Blocks, Posting, Room, Sender, Staging};
use super::status_block::StatusBlock;
use crate::error::{Error, Result};
use crate::os;
use crate::os::fork::{PerProcess, Private};
use crate::os::memory::{self, Mapping};
use crate::os::sync::Mutex;
use crate::wire::{Lane, Name};
use rustix::fd::OwnedFd;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

pub const CELLS: usize = 32;
/// A slot's head and each of its rings have this much to themselves.
pub const PAGE: usize = 4096;
/// A read fault maps the whole aligned stretch of this size, and Linux has no larger base page.
const ALIGNMENT: usize = 64 << 10;
pub const LARGEST_BLOCK: usize = 128 << 10;
/// Address space for slots and backlogs: so much for a rank, within so much for all.
const ROOMY_REGION: usize = 256 << 20;
const ROOMY_ARENA: usize = 8 << 30;
const FEWEST_SLOTS: usize = 8;
/// Up to so many ranks, an init touches the memory of the first calls. That is 72 KiB for a peer.
const MOST_PREPARED: usize = 8;
/// How many slots that wait for their peers are looked at when one is taken or left.
const LOOKS: usize = 2;

/// The regions of this process.
static REGIONS: PerProcess<Mutex<Vec<Weak<Region>>>> = PerProcess::new();

/// The first page of a slot. A page with a ring follows for each lane and peer.
#[repr(C)]
pub struct SlotHead {
    pub status_block: StatusBlock,
    pub generation: Generation,
}

const _: () = assert!(size_of::<SlotHead>() <= PAGE && size_of::<Ring<CELLS>>() <= PAGE);

/// The staging that a link may fill, in a communicator with so many `ranks` on the host. `budget` is
/// shared among a rank's peers, and half as much again for messages.
pub fn share(budget: usize, ranks: usize, lane: Lane) -> usize {
    1 << ((budget >> lane as usize) / ranks).max(PAGE).ilog2()
}

/// The sizes in an arena, in bytes.
#[derive(Clone, Copy)]
pub struct Geometry {
    ranks: usize,
    slot: usize,
    block: usize,
    /// All the slots of a region, and all of it.
    slots: usize,
    region: usize,
}

impl Geometry {
    /// A `compact` arena is for processes whose limits leave little address space.
    pub fn new(ranks: usize, budget: usize, compact: bool) -> Self {
        let shares = [Lane::Collective, Lane::Message].map(|lane| share(budget, ranks, lane));
        let (slot, block) = ((2 * ranks - 1) * PAGE, (2 * shares[0]).min(LARGEST_BLOCK));
        let staging = ranks * shares.map(|share| share.max(2 * block)).iter().sum::<usize>();
        let roomy = if compact { 4 << 20 } else { ROOMY_REGION.min(ROOMY_ARENA / ranks) };
        let slots = (FEWEST_SLOTS * slot).max(roomy / 4).next_multiple_of(ALIGNMENT);
        let region = (slots + staging / 2 * 3).max(roomy).next_multiple_of(ALIGNMENT);

        // Ranks use the same offsets in their regions. Lines that are a large power of two apart
        // evict each other, which made a sum of eight ranks' frames four times slower.
        Self { ranks, slot, block, slots, region: region | ALIGNMENT }
    }

    /// The file starts with the arena's id.
    fn start(&self, region: usize) -> usize {
        ALIGNMENT + region * self.region
    }

    pub fn bytes(&self) -> usize {
        self.start(self.ranks)
    }

    /// Makes an arena. Gives its file too, for the other ranks to map.
    pub fn create(&self, id: u64) -> Result<(Arc<Mapping>, Private<OwnedFd>)> {
        let file = memory::shared_file(self.bytes())?;
        let mapping = Mapping::shared(&file)?;
        first_word(&mapping).store(id, Relaxed);
        Ok((Arc::new(mapping), file))
    }
}

fn first_word(mapping: &Mapping) -> &AtomicU64 {
    // SAFETY: a mapping has at least a page, and an atomic is valid in any state.
    unsafe { &*mapping.base().cast() }
}

/// A slot, by its offset in the arena, during one of its generations.
#[derive(Clone, Copy)]
pub struct Slot {
    pub offset: usize,
    pub generation: u32,
}

/// A ring that its slot's owner has written, and the staging behind it.
#[derive(Clone, Copy)]
pub struct UsedRing {
    pub offset: usize,
    pub frames: u32,
    pub staging: usize,
}

/// A slot whose owner has left its communicator.
struct Retired {
    offset: usize,
    /// The slots of the peers that have not been seen to leave.
    peers: Vec<Slot>,
    rings: Vec<UsedRing>,
}

/// Hands out the pieces of a range, the most recently used first.
struct FreeList {
    fresh: Range<usize>,
    returned: Vec<usize>,
}

impl FreeList {
    fn take(&mut self, bytes: usize) -> Option<usize> {
        self.returned.pop().or_else(|| {
            let start = Some(self.fresh.start).filter(|_| self.fresh.len() >= bytes)?;
            self.fresh.start += bytes;
            Some(start)
        })
    }
}

/// Which rank of which processes a region is for.
#[derive(PartialEq, Eq)]
pub struct Owner {
    /// A process for each rank, in order of name.
    processes: Vec<Name>,
    /// How many of the ranks before it are in its process.
    thread: usize,
}

impl Owner {
    pub fn new(processes: &[Name], own: usize) -> Self {
        let thread = processes[..own].iter().filter(|name| **name == processes[own]).count();
        let mut processes = processes.to_vec();
        processes.sort_unstable();
        Self { processes, thread }
    }
}

/// What a rank and a peer have mapped of each other's heaps. A new communicator starts from this.
#[derive(Default)]
pub struct Heaps {
    /// Our slabs that it has read, a bit each.
    pub has_read: AtomicU32,
    pub slabs: Mutex<Vec<Option<Arc<Mapping>>>>,
}

/// One rank's part of an arena, and its view of the rest.
pub struct Region {
    pub id: u64,
    mapping: Arc<Mapping>,
    geometry: Geometry,
    owner: Owner,
    /// The settings' staging budget when it was made.
    budget: usize,
    slots: Mutex<(FreeList, VecDeque<Retired>)>,
    blocks: Mutex<FreeList>,
    token: OnceLock<Option<(Mapping, u64)>>,
    /// For each region's rank.
    pub heaps: Box<[Heaps]>,
    /// For each region's rank and lane, and last for frames with several readers.
    stagings: Box<[Mutex<Staging<CELLS>>]>,
}

impl Region {
    /// Takes region `index` of the arena that [`Geometry::create`] has just made with this `id`.
    /// Its [first slot](Self::first_slot) is taken already, as another init may find the region at once.
    pub fn attach(
        mapping: Arc<Mapping>,
        geometry: Geometry,
        id: u64,
        index: usize,
        owner: Owner,
        budget: usize,
    ) -> Result<Arc<Self>> {
        if mapping.size() != geometry.bytes() || first_word(&mapping).load(Relaxed) != id {
            return Err(Error::remote("the shared memory that arrived is not this communicator's"));
        }
        let (start, end) = (geometry.start(index), geometry.start(index + 1));
        let list = |fresh| FreeList { fresh, returned: Vec::new() };
        let region = Arc::new(Self {
            id,
            mapping,
            geometry,
            owner,
            budget,
            token: OnceLock::new(),
            slots: Mutex::new((
                list(start + geometry.slot..start + geometry.slots),
                VecDeque::new(),
            )),
            blocks: Mutex::new(list(start + geometry.slots..end)),
            heaps: (0..geometry.ranks).map(|_| Heaps::default()).collect(),
            stagings: (0..=2 * geometry.ranks).map(|_| Mutex::default()).collect(),
        });
        if geometry.ranks <= MOST_PREPARED {
            region.prepare(index);
        }
        let mut regions = REGIONS.get().lock();
        regions.retain(|other| other.strong_count() > 0);
        regions.push(Arc::downgrade(&region));
        Ok(region)
    }

    /// Takes the page faults of the first small calls.
    fn prepare(&self, own: usize) {
        let touch = |range: Range<usize>| {
            // SAFETY: the range is in the arena, and holds no frame. It is written as an atomic, with
            // its own value, as a peer may be at the first slot.
            let word = |offset| unsafe { &*self.at(offset).cast::<AtomicU32>() };
            for offset in range.step_by(PAGE) {
                let _ = word(offset).compare_exchange(0, 0, Relaxed, Relaxed);
            }
        };
        let start = self.geometry.start(own);
        touch(start..start + self.geometry.slot);
        let peers = (0..self.geometry.ranks).filter(|index| *index != own);
        let lanes = |index| [Lane::Collective, Lane::Message].map(|lane| Some((index, lane)));
        for reader in peers.flat_map(lanes).chain((self.geometry.ranks > 2).then_some(None)) {
            self.staging(self.staging_for(reader)).lock().prepare(self).for_each(touch);
        }
    }

    /// The region that `owner` has in the newest arena of its processes. All of them find the same,
    /// as a later file has a higher inode.
    pub fn find(owner: &Owner, budget: usize) -> Option<Arc<Self>> {
        let regions = Vec::from_iter(REGIONS.get().lock().iter().filter_map(Weak::upgrade));
        let fits = |region: &Arc<Self>| region.owner == *owner && region.budget >= budget;
        regions.into_iter().filter(fits).max_by_key(|region| region.mapping.inode)
    }

    /// Whether this is a forked child, which lacks the memory.
    pub fn is_inherited(&self) -> bool {
        self.mapping.is_inherited()
    }

    #[inline]
    pub fn at(&self, offset: usize) -> *mut u8 {
        self.mapping.base().wrapping_add(offset)
    }

    pub fn size(&self) -> usize {
        self.mapping.size()
    }

    /// The address and value of a random word that only this process has there. A reader fetches it
    /// along with this process's bytes, because a process id may name another process: in another
    /// namespace, or after a death.
    pub fn token(&self) -> Option<[u64; 2]> {
        let make = || {
            let (page, value) = (Mapping::private(8).ok()?, u64::from_ne_bytes(os::random().ok()?));
            first_word(&page).store(value, Relaxed);
            Some((page, value))
        };
        let (page, value) = self.token.get_or_init(make).as_ref()?;
        Some([page.base().expose_provenance() as u64, *value])
    }

    /// The slot that the first communicator of the arena has in region `index`.
    pub fn first_slot(&self, index: usize) -> Slot {
        Slot { offset: self.geometry.start(index), generation: 0 }
    }

    /// The region that has a slot at `offset`, if one does.
    pub fn index_of(&self, offset: usize) -> Option<usize> {
        let Geometry { ranks, slot, slots, region, .. } = self.geometry;
        let offset = offset.checked_sub(ALIGNMENT)?;
        let (index, within) = (offset / region, offset % region);
        (index < ranks && within % slot == 0 && within + slot <= slots).then_some(index)
    }

    /// The head of the slot at `offset`, which [`index_of`](Self::index_of) accepts.
    #[inline]
    pub fn head(&self, offset: usize) -> &SlotHead {
        assert!(offset.is_multiple_of(PAGE) && offset < self.size());
        // SAFETY: in bounds and aligned; a head is atomics, valid in any state.
        unsafe { &*self.at(offset).cast() }
    }

    /// The number of the staging for frames to region `index`, or with `None` to several.
    pub fn staging_for(&self, reader: Option<(usize, Lane)>) -> usize {
        reader.map_or(2 * self.geometry.ranks, |(index, lane)| 2 * index + lane as usize)
    }

    #[inline]
    fn staging(&self, number: usize) -> &Mutex<Staging<CELLS>> {
        &self.stagings[number]
    }

    /// A slot that is all zeros, but for its generation.
    pub fn take_slot(&self) -> Option<Slot> {
        let (free, retired) = &mut *self.slots.lock();
        self.reclaim(free, retired, LOOKS);
        let offset = free.take(self.geometry.slot).or_else(|| {
            self.reclaim(free, retired, usize::MAX);
            free.take(self.geometry.slot)
        })?;
        Some(Slot { offset, generation: self.head(offset).generation.current() })
    }

    /// Leaves a slot. It is used again once the ranks of `peers` have left theirs. That of a
    /// communicator with a dead rank never is, as a rank that only seems dead may still write it.
    pub fn retire(&self, offset: usize, peers: Vec<Slot>, rings: Vec<UsedRing>) {
        self.head(offset).generation.end();
        let (free, retired) = &mut *self.slots.lock();
        self.reclaim(free, retired, LOOKS);
        retired.push_back(Retired { offset, peers, rings });
    }

    /// Frees the blocks that communicators have left behind, and those that are idle in other stagings.
    #[cold]
    fn recover_blocks(&self) {
        let (free, retired) = &mut *self.slots.lock();
        self.reclaim(free, retired, LOOKS);
        self.stagings.iter().for_each(|staging| staging.lock().shrink(self));
    }

    /// Takes `len` bytes of staging `number` for a frame.
    #[inline(always)]
    pub fn stage(
        &self,
        number: usize,
        len: usize,
        sender: Sender,
        readers: impl Iterator<Item = Posting<CELLS>> + Clone,
    ) -> Room {
        let room = self.staging(number).lock().take(len, sender, readers, self);
        if room == Room::Exhausted {
            self.recover_blocks();
        }
        room
    }

    fn reclaim(&self, free: &mut FreeList, retired: &mut VecDeque<Retired>, looks: usize) {
        let has_left = |peer: &Slot| self.head(peer.offset).generation.has_ended(peer.generation);
        for _ in 0..looks.min(retired.len()) {
            let Some(mut slot) = retired.pop_front() else { return };
            while slot.peers.pop_if(|peer| has_left(peer)).is_some() {}
            if !slot.peers.is_empty() {
                retired.push_back(slot);
                continue;
            }
            if !slot.rings.is_empty() {
                self.staging(self.staging_for(None)).lock().forget(slot.offset);
            }
            for UsedRing { offset, frames, staging } in slot.rings {
                self.staging(staging).lock().forget(slot.offset);
                // SAFETY: the ring is in the slot, and is atomics.
                unsafe { &*self.at(offset).cast::<Ring<CELLS>>() }.clear(frames);
            }
            self.head(slot.offset).status_block.clear();
            free.returned.push(slot.offset);
        }
    }
}

impl Blocks for Region {
    #[inline]
    fn block_bytes(&self) -> usize {
        self.geometry.block
    }

    fn take(&self, needed: bool) -> Option<usize> {
        let mut free = self.blocks.lock();
        let reserve = (self.geometry.region - self.geometry.slots) / 4;
        if !needed && free.returned.len() * self.geometry.block + free.fresh.len() < reserve {
            return None;
        }
        free.take(self.geometry.block)
    }

    fn give_back(&self, block: usize) {
        // SAFETY: the block is this region's, and holds no frame.
        unsafe { memory::discard(self.at(block), self.geometry.block) };
        self.blocks.lock().returned.push(block);
    }
}
