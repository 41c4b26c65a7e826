//! What is known of a peer, and how its streams and sessions end.

use crate::os::Token;
use crate::transport::tcp::chunk::{Endpoint, Kind, MOST_CONNECTIONS, NOTICES, Prefix, StreamId};
use crate::transport::tcp::greeting::PeerKey;
use crate::transport::tcp::session::{Common, Session};
use crate::transport::tcp::socket;
use crate::transport::tcp::stream::Stream;
use crate::transport::{ControlPlane, LinkState};
use crate::wire::Header;
use rustix::event::epoll::EventFlags;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How `os::net` reports the orderly end of a connection.
const CLOSED: &str = "the connection was closed";

/// The rank that is calling.
pub struct Owner {
    pub control: Arc<dyn ControlPlane>,
    pub first_window: usize,
    /// From [`Common::next_number`], when its communicator was made.
    pub number: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Dial {
    #[default]
    None,
    Pending,
    /// The leader has turned one down, and the one that it kept should arrive by then.
    NotBefore(Instant),
}

pub struct Peer {
    pub(super) common: Arc<Common>,
    pub key: PeerKey,
    /// The first of its connections' tokens.
    pub token: Token,
    pub session: Option<Session>,
    /// The number of the last session that has ended.
    pub(super) ended: u64,
    /// Whether the peer may not know of that end, and so must be told with the next connection.
    was_reset: bool,
    pub dials: [Dial; MOST_CONNECTIONS],
    /// How long its host may stay silent, once a rank has said.
    pub(super) host_timeout: Option<Duration>,
    pub(super) streams: BTreeMap<StreamId, Stream>,
    /// The streams that a sleeping rank waits for, each with whether it is to read.
    pub(super) sleepers: Vec<(StreamId, bool)>,
    /// Whether data has lain unread, so that the network's thread takes the next at once.
    pub(super) is_draining: bool,
}

impl Peer {
    pub fn new(common: Arc<Common>, key: PeerKey) -> Self {
        Self {
            token: common.next_number() * MOST_CONNECTIONS as u64,
            common,
            key,
            session: None,
            ended: 0,
            was_reset: false,
            dials: Default::default(),
            host_timeout: None,
            streams: BTreeMap::new(),
            sleepers: Vec::new(),
            is_draining: false,
        }
    }

    pub fn is_unused(&self) -> bool {
        self.session.is_none() && self.streams.is_empty() && !self.was_reset
    }

    /// Whether the last session has broken in a way that the peer may not have seen.
    pub fn was_reset(&self) -> bool {
        match &self.session {
            Some(session) => session.broken.as_ref().is_some_and(|why| why != CLOSED),
            None => self.was_reset,
        }
    }

    pub fn has_lost_a_session(&self) -> bool {
        self.ended > 0
    }

    /// Gives the bytes that the kernel has yet to send. Those at the end that only failed calls wrote
    /// are left out, unless a rank that has sent to this peer is still open.
    pub fn prepare_to_exit(&mut self) -> u64 {
        // The kernel would reset a connection that has unread data.
        for place in 0..MOST_CONNECTIONS {
            self.drain(place, 16, None);
        }
        self.session.iter().flat_map(Session::connections).for_each(|it| it.restore_defaults());
        let open = self.session.iter().filter(|session| session.broken.is_none());
        let is_in_use = self.streams.values().any(|stream| stream.sending.spent > 0);
        let unsent = open.flat_map(Session::connections).map(|it| {
            let abandoned = if is_in_use { 0 } else { it.written - it.promised };
            socket::unsent(&it.socket).saturating_sub(abandoned)
        });
        unsent.sum()
    }

    /// The stream of a rank that is calling, and so is awake.
    pub(super) fn enter(&mut self, id: StreamId, owner: &Owner) -> &mut Stream {
        self.sleepers.retain(|sleeper| sleeper.0.own != id.own);
        let stream = self.streams.entry(id).or_default();
        stream.owner.get_or_insert_with(|| owner.control.clone());
        stream
    }

    /// Rings the doorbell of a stream's rank. It may be about to sleep, and not yet be listed.
    pub(super) fn wake(&mut self, id: StreamId) {
        self.sleepers.retain(|sleeper| sleeper.0.own != id.own);
        if let Some(owner) = self.streams.get(&id).and_then(|stream| stream.owner.as_ref()) {
            owner.wake();
        }
    }

    pub fn wake_all(&mut self) {
        self.sleepers.clear();
        self.streams.values().flat_map(|stream| &stream.owner).for_each(|owner| owner.wake());
    }

    pub fn fail(&mut self, why: String) {
        if let Some(session) = self.session.as_mut().filter(|session| session.broken.is_none()) {
            session.fail(why);
            self.is_draining = true;
            self.wake_all();
        }
    }

    /// Keeps what has arrived, and closes the connections. The streams that have used them are lost.
    pub(super) fn end_session(&mut self, why: &str) {
        self.fail(why.into());
        for place in 0..MOST_CONNECTIONS {
            self.drain(place, usize::MAX, None);
        }
        let Some(session) = self.session.take() else { return };
        self.ended = session.number;
        let is_closed = |end: &io::Error| end.kind() == io::ErrorKind::UnexpectedEof;
        self.was_reset = session.broken.as_deref() != Some(CLOSED)
            || !session.connections().all(|it| it.ended.as_ref().is_some_and(is_closed));
        for stream in self.streams.values_mut() {
            if stream.is_used && stream.lost.is_none() {
                stream.lost = session.broken.clone();
            }
            stream.receiving.awaits_answer = false;
        }
        self.wake_all();
    }

    /// Drops a rank's streams, and tells the peer how long they were.
    pub fn close(&mut self, own: Endpoint, has_failed: bool) {
        let [first, last] =
            [0, u8::MAX].map(|lane| StreamId { own, other: u16::from_le_bytes([lane; 2]), lane });
        let ids: Vec<_> = self.streams.range(first..=last).map(|(id, _)| *id).collect();
        self.sleepers.retain(|sleeper| sleeper.0.own != own);
        for id in ids {
            let (Some(stream), Some(session)) = (self.streams.remove(&id), &mut self.session)
            else {
                continue;
            };
            if stream.sending.spent > 0 {
                let kind = if stream.lost.is_some() { Kind::Lost } else { Kind::End };
                session.post(
                    NOTICES,
                    Prefix { sequence: stream.sending.sequence, ..Prefix::notice(id, kind) },
                    &[],
                );
                if !has_failed {
                    session.promise_written();
                }
            }
            // The rest of a chunk that it was sending stands in the way of other streams.
            if let Some((place, ..)) = stream.sending.unflushed {
                session.arm(place, EventFlags::empty());
            }
        }
    }

    pub fn state(&self, id: StreamId, reading: bool) -> LinkState {
        let unused = Stream::default();
        let Stream { is_used, lost, receiving, .. } = self.streams.get(&id).unwrap_or(&unused);
        let closed = || LinkState::Ended("it has closed the communicator".into());
        match (lost, &self.session) {
            _ if reading && receiving.has_kept() => LinkState::Open,
            (Some(why), _) => LinkState::Ended(why.clone()),
            _ if receiving.end.is_some_and(|end| !reading || end == receiving.sequence) => closed(),
            (_, None) => LinkState::Idle,
            (_, Some(session)) => {
                let source =
                    session.paths[receiving.source()].as_ref().map(|path| &path.connection);
                let is_over = !reading
                    || source.is_some_and(|it| it.ended.is_some() && it.input().is_empty());
                match &session.broken {
                    Some(why) if is_over && *is_used => LinkState::Ended(why.clone()),
                    Some(_) if is_over => LinkState::Idle,
                    _ => LinkState::Open,
                }
            }
        }
    }

    pub fn last_frames(&self, id: StreamId) -> [Option<Header>; 2] {
        let last = |stream: &Stream| {
            let is_over = stream.lost.is_some() || stream.receiving.end.is_some();
            [stream.sending.last, stream.receiving.last_whole().filter(|_| is_over)]
        };
        self.streams.get(&id).map_or([None; 2], last)
    }
}
