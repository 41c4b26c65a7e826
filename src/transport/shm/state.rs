//! One rank's links in shared memory.

use super::arena::share;
use super::copies::SideCopy;
use super::link::{ShmLink, frame_bytes};
use super::peers::{Neighbour, Peers};
use super::ring::INLINE_BYTES;
use super::segment::Segment;
use super::staging::{Room, Sender};
use crate::config::ZeroCopy;
use crate::reduce::{Ends, Store};
use crate::transport::{ControlPlane, LinkId, Setup};
use crate::wire::{Header, Lane};
use std::sync::Arc;

/// Ends a list of links.
pub(super) const NO_LINK: LinkId = LinkId(usize::MAX);

pub struct Shm {
    /// A link is made when it is first used.
    pub(super) links: Vec<Option<Box<ShmLink>>>,
    /// `None` for this rank itself, and for those that share no memory with it.
    pub(super) local_ranks: Vec<Option<usize>>,
    /// The staging that a link may fill, by lane.
    shares: [usize; 2],
    /// Whether the peers that this rank sends to are sending as well. It only sizes frames.
    pub exchanging: bool,
    pub(super) side_copy: SideCopy,
    /// The first of the links whose peers may need waking, or [`NO_LINK`].
    pub(super) first_pending: LinkId,
    pub(super) peers: Peers,
    pub(super) control: Arc<dyn ControlPlane>,
    /// Keeps the memory of the links above mapped.
    pub(super) segment: Segment,
    pub(super) local_rank: usize,
    pub rank: usize,
}

// SAFETY: the pointers inside lead into the segment, which this owns a share of.
unsafe impl Send for Shm {}

impl Shm {
    /// Links without zero-copy reads. `local_ranks` gives each rank's local rank in `segment`, if it
    /// has one; `rank` has.
    pub fn new(
        segment: Segment,
        local_ranks: &[Option<usize>],
        rank: usize,
        budget: usize,
        control: Arc<dyn ControlPlane>,
    ) -> Self {
        let own = local_ranks[rank].expect("a rank sits in its own segment");
        let ranks = local_ranks.iter().flatten().count();
        let mut local_ranks = local_ranks.to_vec();
        local_ranks[rank] = None;
        Self {
            links: (0..2 * local_ranks.len()).map(|_| None).collect(),
            shares: [Lane::Collective, Lane::Message].map(|lane| share(budget, ranks, lane)),
            exchanging: false,
            side_copy: SideCopy::NONE,
            first_pending: NO_LINK,
            peers: Peers::new(local_ranks.len()),
            local_ranks,
            control,
            segment,
            local_rank: own,
            rank,
        }
    }

    pub fn open(segment: Segment, setup: &Setup) -> Self {
        let Setup { members, rank, local_ranks, settings, control, .. } = setup;
        let mut shm =
            Self::new(segment, local_ranks, *rank, settings.staging_size, control.clone());
        for (peer, member) in members.iter().enumerate() {
            let neighbour = match settings.zero_copy {
                ZeroCopy::Off => break,
                _ if member.address.name == members[*rank].address.name => Neighbour::Thread,
                ZeroCopy::Mapped => Neighbour::Process(None),
                ZeroCopy::Auto | ZeroCopy::Always => Neighbour::Process(Some(member.pid)),
            };
            shm.introduce(peer, neighbour);
        }
        shm
    }

    /// Allows zero-copy reads between this rank and `peer`.
    pub fn introduce(&mut self, peer: usize, neighbour: Neighbour) {
        if let Some(slots) = self.segment.slots().filter(|_| self.local_ranks[peer].is_some()) {
            self.peers.introduce(peer, neighbour, &slots.permission);
        }
    }

    /// The bytes that a rank may stage, among so many on its host.
    pub fn staging_bytes(ranks: usize, budget: usize) -> usize {
        let [collective, message] =
            [Lane::Collective, Lane::Message].map(|lane| share(budget, ranks, lane));
        if ranks > 1 { collective + (ranks - 1) * (collective + message) } else { 0 }
    }

    #[inline(always)]
    pub fn reaches(&self, id: LinkId) -> bool {
        self.links[id.0].is_some() || self.local_ranks[id.peer()].is_some()
    }

    #[inline(always)]
    pub(super) fn link(&mut self, id: LinkId) -> &mut ShmLink {
        let link: *mut ShmLink = match &mut self.links[id.0] {
            Some(link) => &mut **link,
            None => return self.open_link(id),
        };
        // SAFETY: it is the reference from above, which the compiler cannot yet return from a match.
        unsafe { &mut *link }
    }

    #[cold]
    fn open_link(&mut self, id: LinkId) -> &mut ShmLink {
        let (slots, peer) = (self.segment.slots().zip(self.local_ranks[id.peer()]))
            .expect("the link is in shared memory");
        let link =
            ShmLink::new(slots, [self.local_rank, peer], id, self.shares[id.lane() as usize]);
        self.links[id.0].insert(Box::new(link))
    }

    /// Runs `action` on a link, and notes whether its peer then needs waking.
    #[inline(always)]
    pub(super) fn with_link<T>(&mut self, id: LinkId, action: impl FnOnce(&mut ShmLink) -> T) -> T {
        self.link(id);
        let link = self.links[id.0].as_mut().expect("the link has been made");
        link.listed(id, &mut self.first_pending, action)
    }

    /// Has the rings that were written cleared for the slot's next communicator.
    pub(super) fn note_used_rings(&self) {
        let Some(slots) = self.segment.slots() else { return };
        for (id, link) in self.links.iter().enumerate().map(|(id, link)| (LinkId(id), link)) {
            if let (Some(link), Some(peer)) = (link, self.local_ranks[id.peer()]) {
                slots.note_use(self.local_rank, peer, id.lane(), link.cells_used());
            }
        }
    }

    /// Has the next sends copy up to `len` more bytes, in the time that they wait for memory.
    ///
    /// # Safety
    /// The ends are valid for that copy until [`end_side_copy`](Self::end_side_copy) or a cancel. No
    /// send reads what it writes.
    #[inline]
    pub unsafe fn start_side_copy(&mut self, ends: Ends, len: usize) {
        self.side_copy = SideCopy { ends, left: len };
    }

    /// Says how many of its bytes are left.
    #[inline]
    pub fn end_side_copy(&mut self) -> usize {
        std::mem::take(&mut self.side_copy.left)
    }

    /// Whether `len` bytes are better written once, by [`send_to_all`](Self::send_to_all).
    #[inline]
    pub fn is_worth_sharing(len: usize) -> bool {
        len > INLINE_BYTES
    }

    /// A send to several links of the collective lane. If nothing fits, the error is a link that is in
    /// the way.
    ///
    /// # Safety
    /// `data` is readable for `len` bytes.
    pub unsafe fn send_to_all(
        &mut self,
        ids: impl Iterator<Item = LinkId> + Clone,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Result<usize, LinkId> {
        if let Some(full) = ids.clone().find(|id| !self.link(*id).has_cell()) {
            return Err(full);
        }
        // One far reader makes every cached store slow. The two ends of the list stand for all.
        let ends = [ids.clone().next(), ids.clone().last()].into_iter().flatten();
        let far = ends.filter(|id| self.link(*id).store_for(len) == Store::Streaming).count() > 0;
        let store = if far { Store::Streaming } else { Store::Cached };
        let slots = self.segment.slots().expect("the links are in shared memory");
        let (region, sender) = (
            &*slots.region,
            Sender {
                slot: slots.own,
                share: self.shares[0],
                wants_cold_lines: super::store::wants_cold_lines(store),
            },
        );
        let len = frame_bytes(len, sender.share, region, self.exchanging);
        let readers = ids.clone().flat_map(|id| &self.links[id.0]).map(|link| link.posting());
        let room = region.stage(region.staging_for(None), len, sender, readers);
        match room {
            Room::At(offset) => {
                // SAFETY: the caller's promise; the room is in the arena, and ours until posted.
                let store = unsafe { self.side_copy.fill((region.at(offset), data), len, store) };
                ids.for_each(|id| {
                    self.with_link(id, |link| link.point_to(header, offset, len, store))
                });
                Ok(len)
            }
            Room::HeldBy(peer) => Err(LinkId::new(peer, Lane::Collective)),
            // SAFETY: the caller's promise.
            Room::Exhausted => Ok(ids.fold(0, |_, id| unsafe {
                self.with_link(id, |link| link.send_inline(header, data, len))
            })),
        }
    }

    /// Looks for a frame a few hundred times, if the link is one of these. True if one came.
    #[inline]
    pub fn watch(&self, id: LinkId) -> bool {
        self.links[id.0].as_ref().is_some_and(|link| link.watch())
    }
}
