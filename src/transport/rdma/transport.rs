//! One rank's links over libfabric.

use super::fabric::Fabric;
use super::message::{RankId, StreamId};
use super::network::{Network, contact_of};
use super::protocol::{Fate, Protocol};
use super::stream;
use crate::config::ZeroCopy;
use crate::cost::Capabilities;
use crate::reduce::{self, Store};
use crate::transport::{
    AccessMethod, Broken, ControlPlane, Frame, LinkId, LinkState, Setup, Transport, Wait,
};
use crate::wire::Header;
use std::sync::Arc;
use std::time::Duration;

/// The figures are estimates for a card of 100 Gbit/s. None has been measured.
pub const CAPABILITIES: Capabilities = Capabilities {
    name: "rdma",
    title: "RDMA",
    latency: 3.0,
    message_time: 0.7,
    bandwidth: 8_000.0,
    zero_copy_reads: true,
    writes_once_for_many: false,
    polls_memory: false,
    dials: false,
};

/// Another rank.
#[derive(Default)]
struct Remote {
    /// Its contact, encoded. It is empty for a rank that another transport reaches.
    endpoint: Box<[u8]>,
    /// By lane, whether its stream has been opened.
    is_open: [bool; 2],
    is_gone: bool,
    /// Whether it has been asked for its last frames since.
    is_asked: bool,
}

pub struct Rdma {
    own: RankId,
    control: Arc<dyn ControlPlane>,
    remotes: Vec<Remote>,
    window: usize,
    silence_limit: Duration,
    may_map: bool,
    is_asleep: bool,
    is_cancelled: bool,
    is_closed: bool,
    fabric: Arc<Fabric>,
}

impl Rdma {
    pub fn new(setup: &Setup, network: &Network) -> Self {
        let contact = contact_of(&setup.members[setup.rank].address.endpoint).ok();
        let found = contact.and_then(|contact| Some((network.fabric_of(&contact)?, contact.token)));
        let (fabric, token) = found.expect("the init has prepared it");
        let remote = |(member, local_rank): (&crate::wire::Member, &Option<usize>)| match local_rank
        {
            None => Remote { endpoint: member.address.endpoint[..].into(), ..Remote::default() },
            Some(_) => Remote::default(),
        };
        Self {
            own: RankId { context: setup.context, rank: setup.rank as u16, token },
            control: setup.control.clone(),
            remotes: setup.members.iter().zip(setup.local_ranks).map(remote).collect(),
            window: stream::window(setup.members.len()),
            silence_limit: setup.settings.host_timeout.unwrap_or(Duration::MAX),
            may_map: setup.settings.zero_copy != ZeroCopy::Off,
            is_asleep: false,
            is_cancelled: false,
            is_closed: false,
            fabric,
        }
    }

    fn stream(&self, link: LinkId) -> StreamId {
        StreamId { own: self.own, other: link.peer() as u16, lane: link.lane() as u8 }
    }

    fn is_usable(&self) -> bool {
        !self.is_closed && !self.fabric.is_inherited()
    }

    /// Runs `action` on the link's stream, unless this rank has closed.
    #[inline]
    fn with_stream<T: Default>(
        &mut self,
        link: LinkId,
        action: impl FnOnce(&mut Protocol, StreamId) -> T,
    ) -> T {
        if !self.is_usable() {
            return T::default();
        }
        let (id, remote) = (self.stream(link), &mut self.remotes[link.peer()]);
        self.fabric.with(|protocol| {
            if !std::mem::replace(&mut remote.is_open[link.lane() as usize], true) {
                protocol.open(id, contact_of(&remote.endpoint), self.control.clone(), self.window);
            }
            if std::mem::take(&mut self.is_asleep) {
                protocol.sleepers.remove(&id.own);
            }
            action(protocol, id)
        })
    }

    fn fate(&self, peer: usize) -> Fate {
        match self.remotes[peer].is_gone {
            false => Fate::Present,
            true if self.control.has_died(peer) => Fate::Died,
            true => Fate::Left,
        }
    }
}

impl Transport for Rdma {
    fn capabilities(&self) -> &'static Capabilities {
        &CAPABILITIES
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.send_zero_copy(link, header, data, len, AccessMethod::Nothing) }
    }

    unsafe fn send_zero_copy(
        &mut self,
        link: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
        access: AccessMethod,
    ) -> Option<usize> {
        let (may_map, is_cancelled) =
            (self.may_map && access != AccessMethod::Nothing, self.is_cancelled);
        // SAFETY: the caller's promise.
        let send = |protocol: &mut Protocol, id| unsafe {
            protocol.send(id, header, (data, len), may_map)
        };
        if is_cancelled { None } else { self.with_stream(link, send) }
    }

    fn lease(&mut self, link: LinkId) -> Result<Option<Frame>, Broken> {
        Ok(self.with_stream(link, Protocol::lease))
    }

    fn release(&mut self, link: LinkId, bytes: usize) -> bool {
        self.with_stream(link, |protocol, id| protocol.release(id, bytes));
        true
    }

    unsafe fn read(
        &mut self,
        link: LinkId,
        frame: &Frame,
        into: *mut u8,
        len: usize,
        store: Store,
    ) -> usize {
        let len = len.min(frame.len);
        // SAFETY: the caller's promise; the frame's bytes stay until they are released.
        unsafe {
            match store {
                // The frame is in no other core's cache, so the C library's copy is the fastest.
                Store::Cached if len > 0 => into.copy_from_nonoverlapping(frame.data, len),
                _ => reduce::copy(into, frame.data, len, store),
            }
        }
        if self.release(link, len) { len } else { 0 }
    }

    fn arm(&mut self, waits: &[Wait]) {
        // The pass has used each link of this transport that it is stuck on.
        let is_own =
            |wait: &&Wait| self.remotes[wait.link.peer()].is_open[wait.link.lane() as usize];
        let waits = Vec::from_iter(waits.iter().filter(is_own).copied());
        if !self.is_usable() {
            return;
        }
        for Wait { link, optional, .. } in &waits {
            let (fate, remote) = (self.fate(link.peer()), &mut self.remotes[link.peer()]);
            let is_urgent = fate == Fate::Left && !std::mem::replace(&mut remote.is_asked, true);
            self.with_stream(*link, |protocol, id| {
                // A receive from any rank must not connect to all of them.
                if fate != Fate::Died && (!optional || protocol.is_used(id)) {
                    protocol.query(id, is_urgent);
                }
            });
        }
        if !waits.is_empty() {
            self.fabric.with(|protocol| protocol.sleepers.insert(self.own));
            self.is_asleep = true;
            self.fabric.hand_over();
        }
    }

    fn state(&self, link: LinkId, reading: bool) -> LinkState {
        if !self.is_usable() {
            return LinkState::Idle;
        }
        let (id, fate) = (self.stream(link), self.fate(link.peer()));
        let limit = self.control.is_running(link.peer()).then_some(self.silence_limit);
        self.fabric.with(|protocol| protocol.state(id, reading, fate, limit))
    }

    fn last_frames(&self, link: LinkId) -> [Option<Header>; 2] {
        let id = self.stream(link);
        if self.is_usable() {
            self.fabric.with(|protocol| protocol.last_frames(id))
        } else {
            [None; 2]
        }
    }

    fn peer_gone(&mut self, peer: usize) {
        self.remotes[peer].is_gone = true;
    }

    fn cancel(&mut self) {
        if !std::mem::replace(&mut self.is_cancelled, true) && self.is_usable() {
            self.fabric.with(|protocol| protocol.cancel(self.own));
        }
    }

    fn close(&mut self) {
        if self.is_usable() {
            let gone = (0..self.remotes.len()).filter(|rank| self.remotes[*rank].is_gone);
            let fates = gone.map(|rank| (rank as u16, self.fate(rank))).collect();
            self.fabric.with(|protocol| protocol.close(self.own, &fates));
        }
        self.is_closed = true;
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        self.close();
    }
}
