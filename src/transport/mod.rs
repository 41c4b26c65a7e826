//! Links: ordered streams of frames between two ranks.
//!
//! Nothing here blocks. A link cuts what it is given into frames as it likes, and repeats the
//! header on each. A frame never joins two messages, and an empty message is an empty frame.

#[cfg(test)]
mod conformance;
mod lending;
pub mod shm;
mod socket;
mod tcp;
mod whole;

use crate::os::net::Socket;
use crate::reduce::{self, Store};
use crate::wire::{Header, Lane};
use lending::Accounts;
use shm::{Common, INLINE_BYTES, Segment, ShmLink, doorbell};
use std::sync::Arc;
use tcp::TcpLink;

pub use lending::{AccessMethod, Neighbour, SMALLEST_ZERO_COPY_READ};
pub use socket::{Backlog, DataSocket};

/// When the bytes go straight to their destination, a larger read-ahead would cost more to copy
/// than the system call that it saves.
const SHORT_READ_AHEAD: usize = 16 << 10;

/// The unconsumed bytes of the frame at the front of a link, as far as they have arrived.
pub struct Frame {
    pub header: Header,
    pub data: *const u8,
    pub len: usize,
}

/// The peer sent a frame whose length makes no sense.
#[derive(Debug)]
pub struct Broken;

/// Names one lane to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(usize);

impl LinkId {
    #[inline]
    pub fn new(peer: usize, lane: Lane) -> Self {
        Self(2 * peer + lane as usize)
    }

    #[inline]
    pub fn peer(self) -> usize {
        self.0 / 2
    }

    pub fn lane(self) -> Lane {
        [Lane::Collective, Lane::Message][self.0 % 2]
    }
}

/// What the links need of the control plane.
pub enum LinkRequest {
    /// A connection, which comes back through [`Links::connect`].
    Dial(LinkId),
    /// That `peer` gets a slab of this process's heap, through [`Links::adopt`].
    Offer { peer: usize, slab: usize },
}

enum Link {
    /// The rank's own place in the table.
    Own,
    Shm(Box<ShmLink>),
    Tcp(Box<TcpLink>),
}

/// One rank's links to all its peers.
pub struct Links {
    links: Vec<Link>,
    /// Whether the peers that this rank sends to are sending as well. It only sizes frames.
    pub exchanging: bool,
    common: Common,
    /// The links whose peers may need waking.
    owing: Vec<LinkId>,
    link_requests: Vec<LinkRequest>,
    accounts: Accounts,
    /// Keeps the memory of the links above mapped.
    segment: Segment,
    local_rank: usize,
}

// SAFETY: the pointers inside lead into the segment, which this owns a share of.
unsafe impl Send for Links {}

impl Links {
    fn read_ahead(ranks: usize, budget: usize) -> usize {
        (budget / ranks).min(budget / 16).max(4096)
    }

    /// The bytes that a rank's links stage data in, once all have been used.
    pub fn staging_bytes(segment: &Segment, local_ranks: &[Option<usize>], budget: usize) -> usize {
        let sockets = 2 * local_ranks.iter().filter(|local_rank| local_rank.is_none()).count();
        segment.share() + sockets * Self::read_ahead(local_ranks.len(), budget)
    }

    /// `local_ranks` gives each rank's local rank in `segment`, if it has one; `rank` has.
    pub fn new(
        segment: Segment,
        local_ranks: &[Option<usize>],
        rank: usize,
        budget: usize,
    ) -> Self {
        let own = local_ranks[rank].expect("a rank sits in its own segment");
        let read_ahead = Self::read_ahead(local_ranks.len(), budget);
        let link = |peer: usize, lane| match local_ranks[peer] {
            _ if peer == rank => Link::Own,
            Some(local_rank) => Link::Shm(Box::new(ShmLink::new(&segment, own, local_rank, lane))),
            None => Link::Tcp(Box::new(TcpLink::new(read_ahead))),
        };
        let lanes = |peer| [link(peer, Lane::Collective), link(peer, Lane::Message)];
        Self {
            links: (0..local_ranks.len()).flat_map(lanes).collect(),
            exchanging: false,
            common: Common::new(segment.common(own)),
            owing: Vec::with_capacity(2 * local_ranks.len()),
            link_requests: Vec::new(),
            accounts: Accounts::new(local_ranks.len()),
            segment,
            local_rank: own,
        }
    }

    #[inline]
    pub fn is_shared_memory(&self, id: LinkId) -> bool {
        matches!(self.links[id.0], Link::Shm(_))
    }

    /// Takes as much of `data` as fits, and says how much; `None` if nothing did. The rest must be
    /// offered next, with the same header.
    ///
    /// # Safety
    /// `data` is readable for `len` bytes.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        id: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Option<usize> {
        match &mut self.links[id.0] {
            Link::Shm(link) => {
                let owed = link.owes();
                // SAFETY: the caller's promise.
                let sent = unsafe { link.send(header, data, len, self.exchanging) }?;
                if !owed {
                    self.owing.push(id);
                }
                Some(sent)
            }
            Link::Tcp(link) => {
                if link.start_dialing() {
                    self.link_requests.push(LinkRequest::Dial(id));
                }
                // SAFETY: the caller's promise.
                unsafe { link.send(header, data, len) }
            }
            Link::Own => unreachable!("a rank has no link to itself"),
        }
    }

    /// Whether `len` bytes are better written once, by [`send_to_all`](Self::send_to_all).
    #[inline]
    pub fn is_worth_sharing(len: usize) -> bool {
        len > INLINE_BYTES
    }

    /// As [`send`](Self::send), to several shared-memory links of the collective lane. If nothing
    /// fits, the error is a link that is in the way.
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
        fn shm(links: &mut [Link], id: LinkId) -> &mut ShmLink {
            let Link::Shm(link) = &mut links[id.0] else { unreachable!("{id:?} is not shared") };
            link
        }
        let links = &mut self.links;
        if let Some(full) = ids.clone().find(|id| !shm(links, *id).has_cell()) {
            return Err(full);
        }
        // One far reader makes every cached store slow. The two ends of the list stand for all.
        let ends = [ids.clone().next(), ids.clone().last()].into_iter().flatten();
        let far = ends.filter(|id| shm(links, *id).store_for(len) == Store::Streaming).count() > 0;
        let store = if far { Store::Streaming } else { Store::Cached };
        let lane_to = |peer| LinkId::new(peer, Lane::Collective);
        let has_consumed = |peer, number| shm(links, lane_to(peer)).has_consumed(number);
        // SAFETY: the caller's promise.
        let (offset, len) =
            unsafe { self.common.write(data, len, self.exchanging, store, has_consumed) }
                .map_err(lane_to)?;
        for id in ids {
            let link = shm(links, id);
            if !link.owes() {
                self.owing.push(id);
            }
            self.common.lend(id.peer(), link.point_to(header, offset, len));
        }
        Ok(len)
    }

    /// Shows the front frame where it lies. Its bytes stay readable until the link is next used, or
    /// peers are woken.
    #[inline(always)]
    pub fn peek(&mut self, id: LinkId) -> Result<Option<Frame>, Broken> {
        match &mut self.links[id.0] {
            Link::Shm(link) => link.peek().or_else(|_| self.borrow(id, false)),
            Link::Tcp(link) => link.peek(usize::MAX),
            Link::Own => Ok(None),
        }
    }

    /// Looks for a frame a few hundred times, where that needs no system call. True if one came.
    #[inline]
    pub fn watch(&self, id: LinkId) -> bool {
        matches!(&self.links[id.0], Link::Shm(link) if (0..256).any(|_| link.has_frame()))
    }

    /// Drops the first `bytes` of what [`peek`](Self::peek) last showed. False if they were lent and
    /// their owner has failed: they may have changed, and the link shows no more.
    #[inline(always)]
    #[must_use]
    pub fn consume(&mut self, id: LinkId, bytes: usize) -> bool {
        match &mut self.links[id.0] {
            Link::Shm(link) => {
                let owed = link.owes();
                let sound = link.consume(bytes);
                if !owed && link.owes() {
                    self.owing.push(id);
                }
                return sound;
            }
            Link::Tcp(link) => link.consume(bytes),
            Link::Own => {}
        }
        true
    }

    /// The front frame's header, ahead of a [`read`](Self::read). The frame's bytes are not shown.
    #[inline(always)]
    pub fn front(&mut self, id: LinkId) -> Result<Option<Frame>, Broken> {
        match &mut self.links[id.0] {
            Link::Tcp(link) => {
                let front = link.front(SHORT_READ_AHEAD)?;
                Ok(front.map(|(header, len)| Frame { header, data: std::ptr::null(), len }))
            }
            Link::Shm(link) => link.peek().or_else(|_| self.borrow(id, true)),
            Link::Own => Ok(None),
        }
    }

    /// Moves up to `len` bytes of `frame`, which [`front`](Self::front) has just given, and says
    /// how many.
    ///
    /// # Safety
    /// `into` is writable for `len` bytes.
    #[inline(always)]
    pub unsafe fn read(
        &mut self,
        id: LinkId,
        frame: &Frame,
        into: *mut u8,
        len: usize,
        store: Store,
    ) -> usize {
        if frame.data.is_null() {
            // SAFETY: the caller's promise.
            return unsafe {
                match &mut self.links[id.0] {
                    Link::Tcp(link) => link.read(into, len),
                    _ => self.pull(id, into, len.min(frame.len)),
                }
            };
        }
        let len = len.min(frame.len);
        // SAFETY: the caller's promise; the frame's bytes stay until they are consumed.
        unsafe { reduce::copy(into, frame.data, len, store) };
        if self.consume(id, len) { len } else { 0 }
    }

    /// Wakes the peers that sleep on what was sent or consumed. It must precede any wait, and the
    /// return to the caller.
    #[inline(always)]
    pub fn wake_peers(&mut self) {
        if self.owing.is_empty() {
            return;
        }
        doorbell::before_ringing();
        while let Some(id) = self.owing.pop() {
            if let Link::Shm(link) = &mut self.links[id.0] {
                link.pay();
            }
        }
    }

    #[inline]
    pub fn next_link_request(&mut self) -> Option<LinkRequest> {
        self.link_requests.pop()
    }

    /// Gives a link its connection, or the reason why it has none.
    pub fn connect(&mut self, id: LinkId, socket: Result<Arc<DataSocket>, String>) {
        if let Link::Tcp(link) = &mut self.links[id.0] {
            link.connect(socket);
        }
    }

    fn tcp(&self, id: LinkId) -> Option<&TcpLink> {
        match &self.links[id.0] {
            Link::Tcp(link) => Some(link),
            _ => None,
        }
    }

    /// The link's socket, while bytes may still move over it in this direction.
    pub fn live_socket(&self, id: LinkId, reading: bool) -> Option<&Socket> {
        self.tcp(id).filter(|link| link.ended(reading).is_none())?.socket()
    }

    /// The headers of the last frames over a connection whose peer has gone, where they are whole:
    /// the one that was sent to it, and the one that it sent.
    pub fn last_frames(&self, id: LinkId) -> [Option<Header>; 2] {
        self.tcp(id).map_or([None; 2], |link| [link.last_sent(), link.last_received()])
    }

    /// Ends every connection's outgoing stream, so that a peer which has read it all knows that.
    pub fn finish_sending(&self) {
        for socket in (0..self.links.len()).filter_map(|id| self.live_socket(LinkId(id), false)) {
            let _ = socket.shutdown(std::net::Shutdown::Write);
        }
    }

    /// Why the link's connection moves no more in this direction.
    pub fn ended(&self, id: LinkId, reading: bool) -> Option<&str> {
        self.tcp(id)?.ended(reading)
    }
}
