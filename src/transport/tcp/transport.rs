//! One rank's TCP links.

use super::buffer::{BLOCK_BYTES, Block};
use super::chunk::{Endpoint, PRIMARY, StreamId};
use super::greeting::PeerKey;
use super::network::{Network, SharedPeer};
use super::peer::{Owner, Peer};
use super::session::Session;
use super::socket;
use super::{routes, stream};
use crate::cost::Capabilities;
use crate::logging::emit;
use crate::reduce::Store;
use crate::transport::{Broken, Frame, LinkId, LinkState, Route, Setup, Transport, Wait};
use crate::wire::{Header, Name};
use std::net::IpAddr;
use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub const CAPABILITIES: Capabilities = Capabilities {
    name: "tcp",
    title: "TCP",
    latency: 20.0,
    message_time: 4.0,
    bandwidth: 3_000.0,
    zero_copy_reads: false,
    writes_once_for_many: false,
    polls_memory: false,
    dials: true,
};
pub const LOOPBACK: Capabilities = Capabilities { latency: 5.0, ..CAPABILITIES };

/// Another rank.
#[derive(Default)]
struct Remote {
    name: Name,
    is_gone: bool,
    /// Made at first use.
    used: Option<Box<Used>>,
}

struct Used {
    peer: SharedPeer,
    /// Why this rank's dial failed.
    unreachable: Arc<OnceLock<String>>,
    /// By lane, what keeps the last lease in place.
    leases: [Option<Arc<Block>>; 2],
}

pub struct Tcp {
    own: Endpoint,
    owner: Owner,
    remotes: Vec<Remote>,
    encrypts: bool,
    silence_limit: Duration,
    is_cancelled: bool,
    is_closed: bool,
    network: Arc<Network>,
}

impl Tcp {
    pub fn new(setup: &Setup, network: Arc<Network>) -> Self {
        let remote = |member: &crate::wire::Member| Remote {
            name: member.address.name,
            ..Remote::default()
        };
        let first_window = stream::first_window(setup.members.len());
        Self {
            own: (setup.context, setup.rank as u16),
            owner: Owner {
                control: setup.control.clone(),
                first_window,
                number: network.common().next_number(),
            },
            remotes: setup.members.iter().map(remote).collect(),
            encrypts: setup.settings.encrypt,
            silence_limit: setup.settings.host_timeout.unwrap_or(Duration::MAX),
            is_cancelled: false,
            is_closed: false,
            network,
        }
    }

    /// A buffer for each direction. What is kept for a late receiver comes on top.
    pub fn staging_bytes(local_ranks: &[Option<usize>]) -> usize {
        if local_ranks.contains(&None) { 2 * BLOCK_BYTES } else { 0 }
    }

    #[cfg(test)]
    pub(super) fn receive_buffers(&mut self, rank: usize) -> usize {
        self.used(rank).peer.lock().session.as_ref().map_or(0, |session| session.receive_buffers())
    }

    fn stream(&self, link: LinkId) -> StreamId {
        StreamId { own: self.own, other: link.peer() as u16, lane: link.lane() as u8 }
    }

    fn key(&self, rank: usize) -> PeerKey {
        let name = self.remotes[rank].name;
        let leads = (self.network.name(), usize::from(self.own.1)) < (name, rank);
        PeerKey { name, leads, encrypts: self.encrypts }
    }

    fn used(&mut self, rank: usize) -> &mut Used {
        if self.remotes[rank].used.is_none() {
            let peer = self.network.peer(self.key(rank));
            peer.lock().allow_silence(self.silence_limit);
            self.remotes[rank].used =
                Some(Box::new(Used { peer, unreachable: Arc::default(), leases: [None, None] }));
        }
        self.remotes[rank].used.as_mut().expect("it has just been made")
    }

    /// Ends the link's lease, and runs `action` on its peer, unless this rank has closed. Dials happen
    /// outside the peer's lock, since they take the control plane's.
    fn with_peer<T: Default>(
        &mut self,
        link: LinkId,
        action: impl FnOnce(&mut Peer, StreamId, &Owner) -> T,
    ) -> T {
        if self.is_closed {
            return T::default();
        }
        self.used(link.peer()).leases[link.lane() as usize] = None;
        let Some(used) = &self.remotes[link.peer()].used else { return T::default() };
        let mut peer = used.peer.lock();
        let result = action(&mut peer, self.stream(link), &self.owner);
        if let Some(first) = peer.wants_further() {
            drop(peer);
            self.dial_further(link.peer(), first);
        }
        result
    }

    pub(super) fn dial(&mut self, rank: usize, place: usize, route: Option<Route>) {
        let Used { peer, unreachable, .. } = self.used(rank);
        let (peer, unreachable) = (peer.clone(), unreachable.clone());
        let mut dial = self.network.pending_dial(peer, place);
        let done = move |outcome| {
            match (outcome, route) {
                (Ok(connection), _) => dial.connection = Some(connection),
                (Err(why), None) => _ = unreachable.set(why),
                (Err(why), Some(_)) => emit!(Debug, "no further connection to rank {rank}: {why}"),
            }
            drop(dial);
        };
        self.owner.control.dial(rank, route, Box::new(done));
    }

    /// Further connections may take an eighth of the process's descriptors, and those that add no
    /// interface half of that.
    #[cold]
    fn dial_further(&mut self, rank: usize, first: Route) {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let budget = limit.map_or(usize::MAX, |limit| limit as usize / 8).min(256);
        let open = self.network.common().further_connections.load(Relaxed);
        let addresses = |rank| -> Vec<IpAddr> { self.owner.control.addresses(rank) };
        let found = routes::further(
            first,
            &addresses(self.own.1.into()),
            &addresses(rank),
            socket::source_for,
        );
        for (index, route) in found.iter().enumerate() {
            let is_new = *route != first && !found[..index].contains(route);
            if open + index < if is_new { budget } else { budget / 2 } {
                self.dial(rank, PRIMARY + 1 + index, Some(*route));
            }
        }
    }
}

impl Transport for Tcp {
    fn capabilities(&self) -> &'static Capabilities {
        &CAPABILITIES
    }

    fn connect(&mut self, link: LinkId) {
        let unreachable = self.used(link.peer()).unreachable.clone();
        // A dial's failure is noted before the peer hears of its end.
        let start = |peer: &mut Peer, id, _: &Owner| match unreachable.get() {
            None if peer.lacks_session(id) => peer.start_dials(),
            _ => Vec::new(),
        };
        for place in self.with_peer(link, start) {
            self.dial(link.peer(), place, None);
        }
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        let data = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(data, len) } };
        let (sent, lacks_session) = self.with_peer(link, |peer, id, owner| {
            let sent = peer.send(id, owner, header, data);
            (sent, sent.is_none() && peer.lacks_session(id))
        });
        if lacks_session {
            self.connect(link);
        }
        sent
    }

    fn lease(&mut self, link: LinkId) -> Result<Option<Frame>, Broken> {
        let Some((frame, block)) = self.with_peer(link, Peer::lease) else { return Ok(None) };
        self.used(link.peer()).leases[link.lane() as usize] = block;
        Ok(Some(frame))
    }

    fn release(&mut self, link: LinkId, bytes: usize) -> bool {
        self.with_peer(link, |peer, id, owner| peer.release(id, owner, bytes));
        true
    }

    fn front(&mut self, link: LinkId) -> Result<Option<Frame>, Broken> {
        Ok(self.with_peer(link, |peer, id, owner| peer.front(id, owner, true)))
    }

    unsafe fn read(
        &mut self,
        link: LinkId,
        _: &Frame,
        into: *mut u8,
        len: usize,
        store: Store,
    ) -> usize {
        let into = if len == 0 { std::ptr::dangling_mut() } else { into.cast() };
        // SAFETY: the caller's promise.
        let into = unsafe { slice::from_raw_parts_mut(into, len) };
        self.with_peer(link, |peer, id, owner| peer.read(id, owner, into, store))
    }

    fn arm(&mut self, waits: &[Wait]) {
        for &Wait { link, reading, optional } in waits {
            // The pass has used each link of this transport that it is stuck on.
            let Remote { is_gone, used: Some(_), .. } = self.remotes[link.peer()] else { continue };
            let arm = |peer: &mut Peer, id, owner: &Owner| {
                peer.arm(id, owner, reading, is_gone) && (!optional || peer.has_lost_a_session())
            };
            if self.with_peer(link, arm) {
                self.connect(link);
            }
        }
    }

    fn state(&self, link: LinkId, reading: bool) -> LinkState {
        let Some(used) = &self.remotes[link.peer()].used else { return LinkState::Idle };
        let (peer, id) = (used.peer.lock(), self.stream(link));
        match (peer.state(id, reading), used.unreachable.get()) {
            (LinkState::Idle, Some(why)) => LinkState::Ended(why.clone()),
            (LinkState::Open, Some(why)) if !reading && peer.lacks_session(id) => {
                LinkState::Ended(why.clone())
            }
            (state, _) => state,
        }
    }

    fn last_frames(&self, link: LinkId) -> [Option<Header>; 2] {
        let peer = self.network.peer(self.key(link.peer()));
        peer.lock().last_frames(self.stream(link))
    }

    fn peer_gone(&mut self, peer: usize) {
        self.remotes[peer].is_gone = true;
    }

    fn cancel(&mut self) {
        if !std::mem::replace(&mut self.is_cancelled, true) && !self.network.is_inherited() {
            for rank in 0..self.remotes.len() {
                let Remote { is_gone, used: Some(used), .. } = &self.remotes[rank] else {
                    continue;
                };
                let mut peer = used.peer.lock();
                peer.session.iter_mut().for_each(Session::ping);
                // A new connection tells a peer that still waits on the old ones.
                let places =
                    if peer.was_reset() && !is_gone { peer.start_dials() } else { Vec::new() };
                drop(peer);
                places.into_iter().for_each(|place| self.dial(rank, place, None));
            }
        }
    }

    fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) && !self.network.is_inherited() {
            self.remotes.iter_mut().for_each(|remote| remote.used = None);
            self.network.close(self.own, self.is_cancelled);
        }
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        if self.network.is_inherited() {
            // Another thread of the parent may have been changing a peer.
            std::mem::forget(std::mem::take(&mut self.remotes));
        }
        self.close();
    }
}
