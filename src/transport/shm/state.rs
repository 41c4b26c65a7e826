//! One rank's links in shared memory.

use super::common::Common;
use super::link::ShmLink;
use super::peers::{Neighbour, Peers};
use super::ring::INLINE_BYTES;
use super::segment::Segment;
use crate::config::ZeroCopy;
use crate::reduce::Store;
use crate::transport::{ControlPlane, LinkId, Setup};
use crate::wire::{Header, Lane};
use std::sync::Arc;

pub struct Shm {
    /// `None` for this rank itself, and for those that share no memory with it.
    pub(super) links: Vec<Option<Box<ShmLink>>>,
    /// Whether the peers that this rank sends to are sending as well. It only sizes frames.
    pub exchanging: bool,
    common: Common,
    /// The links whose peers may need waking.
    pub(super) to_wake: Vec<LinkId>,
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
        control: Arc<dyn ControlPlane>,
    ) -> Self {
        let own = local_ranks[rank].expect("a rank sits in its own segment");
        let link = |peer: usize, lane| {
            let local_rank = local_ranks[peer].filter(|_| peer != rank)?;
            Some(Box::new(ShmLink::new(&segment, own, local_rank, lane)))
        };
        let lanes = |peer| [link(peer, Lane::Collective), link(peer, Lane::Message)];
        Self {
            links: (0..local_ranks.len()).flat_map(lanes).collect(),
            exchanging: false,
            common: Common::new(segment.common(own)),
            to_wake: Vec::with_capacity(2 * local_ranks.len()),
            peers: Peers::new(local_ranks.len()),
            control,
            segment,
            local_rank: own,
            rank,
        }
    }

    pub fn open(segment: Segment, setup: &Setup) -> Self {
        let Setup { members, rank, local_ranks, settings, control, .. } = setup;
        let mut shm = Self::new(segment, local_ranks, *rank, control.clone());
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
        if self.reaches(LinkId::new(peer, Lane::Collective)) {
            self.peers.introduce(peer, neighbour);
        }
    }

    #[inline(always)]
    pub fn reaches(&self, id: LinkId) -> bool {
        self.links[id.0].is_some()
    }

    #[inline(always)]
    pub(super) fn link(&mut self, id: LinkId) -> &mut ShmLink {
        link(&mut self.links, id)
    }

    /// Runs `action` on a link, and notes whether its peer then needs waking.
    #[inline(always)]
    pub(super) fn with_link<T>(&mut self, id: LinkId, action: impl FnOnce(&mut ShmLink) -> T) -> T {
        let link = link(&mut self.links, id);
        let was_listed = link.owes();
        let result = action(link);
        if !was_listed && link.owes() {
            self.to_wake.push(id);
        }
        result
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
        let links = &mut self.links;
        if let Some(full) = ids.clone().find(|id| !link(links, *id).has_cell()) {
            return Err(full);
        }
        // One far reader makes every cached store slow. The two ends of the list stand for all.
        let ends = [ids.clone().next(), ids.clone().last()].into_iter().flatten();
        let far = ends.filter(|id| link(links, *id).store_for(len) == Store::Streaming).count() > 0;
        let store = if far { Store::Streaming } else { Store::Cached };
        let lane_to = |peer| LinkId::new(peer, Lane::Collective);
        let has_consumed = |peer, number| link(links, lane_to(peer)).has_consumed(number);
        // SAFETY: the caller's promise.
        let (offset, len) =
            unsafe { self.common.write(data, len, self.exchanging, store, has_consumed) }
                .map_err(lane_to)?;
        for id in ids {
            let link = link(links, id);
            if !link.owes() {
                self.to_wake.push(id);
            }
            self.common.lend(id.peer(), link.point_to(header, offset, len));
        }
        Ok(len)
    }

    /// Looks for a frame a few hundred times, if the link is one of these. True if one came.
    #[inline]
    pub fn watch(&self, id: LinkId) -> bool {
        self.links[id.0].as_ref().is_some_and(|link| (0..256).any(|_| link.has_frame()))
    }
}

#[inline(always)]
fn link(links: &mut [Option<Box<ShmLink>>], id: LinkId) -> &mut ShmLink {
    links[id.0].as_mut().expect("the link is in shared memory")
}
