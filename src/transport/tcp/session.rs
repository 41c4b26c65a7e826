//! The connections to one process.

use super::balance::{LEAST_BYTES, Meter};
use super::chunk::{Endpoint, Kind, MOST_CONNECTIONS, NOTICES, PRIMARY, Prefix, StreamId};
use super::connection::Connection;
use super::socket;
use crate::os::sync::Mutex;
use crate::os::{Poller, Token};
use rustix::event::epoll::EventFlags;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// So many ranks that have closed are remembered, in order to drop what still comes for them.
const MOST_CLOSED: usize = 4096;
/// How often a rank that waits looks at the backlogs.
const SAMPLE_EVERY: Duration = Duration::from_micros(50);

/// What all of a process's sessions share.
pub struct Common {
    pub poller: Poller,
    closed: Mutex<(BTreeSet<Endpoint>, VecDeque<Endpoint>)>,
    numbers: AtomicU64,
    /// The connections that are open beyond each session's first two.
    pub further_connections: AtomicUsize,
}

impl Common {
    pub fn new(poller: Poller) -> Self {
        Self { poller, closed: Mutex::default(), numbers: 1.into(), further_connections: 0.into() }
    }

    /// A number that is higher than all before it.
    pub fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Relaxed)
    }

    pub fn note_closed(&self, endpoint: Endpoint) {
        let (set, order) = &mut *self.closed.lock();
        order.extend(set.insert(endpoint).then_some(endpoint));
        if order.len() > MOST_CLOSED {
            order.pop_front().map(|oldest| set.remove(&oldest));
        }
    }

    pub fn is_closed(&self, endpoint: Endpoint) -> bool {
        self.closed.lock().0.contains(&endpoint)
    }
}

/// A connection in a session.
pub struct Path {
    pub connection: Connection,
    /// The chunk whose bytes come next, unless they are to be dropped, and how many remain.
    pub front: Option<(Option<(StreamId, u32)>, usize)>,
    /// The stream that wrote last, and whether data has been written since the last padding.
    pub writer: StreamId,
    pub is_unpadded: bool,
    /// Whether a rank has looked for data here since the network's thread last did.
    pub is_polled: bool,
    pub armed: EventFlags,
    meter: Meter,
    /// An earlier data connection with the same route.
    beside: Option<usize>,
}

pub struct Session {
    common: Arc<Common>,
    /// The first of its connections' tokens.
    token: Token,
    pub number: u64,
    pub paths: [Option<Box<Path>>; MOST_CONNECTIONS],
    /// Why nothing more can be sent. Each connection is still read to its end.
    pub broken: Option<String>,
    pub broken_at: Option<Instant>,
    /// While pings are unanswered: the numbers of the first, and of the last.
    pub pings: Option<(u64, u64)>,
    /// The bytes of large chunks that have moved, until further connections are asked for.
    pub bulk: Option<usize>,
    sampled: Instant,
}

impl Session {
    pub fn new(common: Arc<Common>, token: Token, number: u64) -> Self {
        let (paths, sampled) = (Default::default(), Instant::now());
        Self {
            common,
            token,
            number,
            paths,
            broken: None,
            broken_at: None,
            pings: None,
            bulk: Some(0),
            sampled,
        }
    }

    pub fn add(&mut self, place: usize, connection: Connection) {
        self.common.further_connections.fetch_add(usize::from(place > PRIMARY), Relaxed);
        let (writer, armed) = (StreamId::default(), EventFlags::empty());
        let route = socket::route(&connection.socket);
        let is_same = |other: &usize| {
            self.paths[*other]
                .as_ref()
                .is_some_and(|it| socket::route(&it.connection.socket) == route)
        };
        let beside = (PRIMARY..MOST_CONNECTIONS).find(is_same).filter(|_| place > PRIMARY);
        let meter = Meter::new(Instant::now());
        self.paths[place] = Some(Box::new(Path {
            connection,
            front: None,
            writer,
            is_unpadded: false,
            is_polled: false,
            armed,
            meter,
            beside,
        }));
    }

    pub fn path(&mut self, place: usize) -> Option<&mut Path> {
        self.paths[place].as_deref_mut()
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.paths.iter().flatten().map(|path| &path.connection)
    }

    /// Has an exit wait for all that has been written so far.
    pub fn promise_written(&mut self) {
        for path in self.paths.iter_mut().flatten() {
            path.connection.promised = path.connection.written;
        }
    }

    pub fn is_ready(&self) -> bool {
        self.broken.is_none() && self.paths[NOTICES].is_some() && self.paths[PRIMARY].is_some()
    }

    /// A reset may reach one end alone, and what the other then sends is lost. So when a communicator
    /// fails, those that are made later wait until the peer has answered on this session.
    pub fn ping(&mut self) {
        let number = self.common.next_number();
        self.pings = Some((self.pings.map_or(number, |pings| pings.0), number));
        let ping =
            Prefix { sequence: number as u32, ..Prefix::notice(StreamId::default(), Kind::Ping) };
        // Without a connection for notices, nothing has been sent on the session yet.
        if !self.post(NOTICES, ping, &[]) {
            self.pings = None;
        }
    }

    /// Whether the rank with this number must wait for an answer before it sends.
    pub fn is_in_doubt_for(&self, number: u64) -> bool {
        self.pings.is_some_and(|(first, _)| first < number)
    }

    /// Stops all sending. The peer sees each connection end, and does the same.
    pub fn fail(&mut self, why: String) {
        if self.broken.is_none() {
            (self.broken, self.broken_at) = (Some(why), Some(Instant::now()));
            self.connections().for_each(|it| _ = it.socket.shutdown(std::net::Shutdown::Write));
        }
    }

    /// Has the network's thread look at a connection once it is readable, or ready for `more`.
    pub fn arm(&mut self, place: usize, more: EventFlags) {
        let Some(path) = &mut self.paths[place] else { return };
        let mut flags = path.armed | more | EventFlags::IN;
        if self.broken.is_some() {
            flags = EventFlags::IN;
        } else if path.connection.unsent() > 0 {
            flags |= EventFlags::OUT;
        }
        if flags != path.armed {
            match self.common.poller.arm(&path.connection.socket, self.token + place as u64, flags)
            {
                Ok(()) => path.armed = flags,
                Err(error) => self.fail(format!("cannot watch the connection: {error}")),
            }
        }
    }

    /// Sends what no rank waits for: the network's thread sends the rest. False if it cannot be sent.
    pub fn post(&mut self, place: usize, prefix: Prefix, payload: &[u8]) -> bool {
        let (None, Some(path)) = (&self.broken, &mut self.paths[place]) else { return false };
        match path.connection.write(&prefix.encode(), payload) {
            Ok(_) if path.connection.unsent() == 0 => {}
            Ok(_) => self.arm(place, EventFlags::OUT),
            Err(error) => self.fail(error.to_string()),
        }
        self.broken.is_none()
    }

    /// What the kernel would buffer for the data connections. It sizes that to fill their paths.
    pub fn receive_buffers(&self) -> usize {
        let data = self.paths[PRIMARY..].iter().flatten();
        data.map(|path| path.connection.socket.recv_buffer_size().unwrap_or(0)).sum()
    }

    /// Whether a connection beyond the first is worth using.
    fn may_help(&self, place: usize) -> bool {
        self.paths[place].as_ref().is_some_and(|path| {
            path.beside
                .and_then(|it| self.paths[it].as_ref())
                .is_none_or(|it| it.meter.is_held_back())
        })
    }

    fn is_striped(&self) -> bool {
        (PRIMARY + 1..MOST_CONNECTIONS).any(|place| self.may_help(place))
    }

    /// The connection for the chunk that will follow one of `len` bytes on `current`.
    pub fn choose(&mut self, current: usize, len: usize) -> usize {
        if len < LEAST_BYTES || !self.is_striped() {
            return PRIMARY;
        }
        let now = Instant::now();
        self.sample_busy(now);
        // One connection that keeps up is cheaper than several.
        if current == PRIMARY && self.path(PRIMARY).is_some_and(|path| !path.is_busy()) {
            return PRIMARY;
        }
        let delay = |place: usize| {
            let len = if place == current { 2 * len } else { len };
            (place == PRIMARY || self.may_help(place)).then_some(())?;
            Some((self.path(place)?.meter.delay(now, len), place))
        };
        (PRIMARY..MOST_CONNECTIONS).filter_map(delay).min().map_or(PRIMARY, |best| best.1)
    }

    /// Notes the backlog that a large chunk has left: each time if it decides a choice.
    pub fn sample(&mut self, place: usize) {
        if self.paths[PRIMARY + 1..].iter().any(Option::is_some) {
            let now = Instant::now();
            if self.is_striped() || now >= self.sampled + 4 * SAMPLE_EVERY {
                self.sampled = now;
                self.paths[place].iter_mut().for_each(|path| path.sample(now));
            }
        }
    }

    fn sample_busy(&mut self, now: Instant) {
        self.sampled = now;
        self.paths
            .iter_mut()
            .flatten()
            .filter(|path| path.is_busy())
            .for_each(|path| path.sample(now));
    }

    /// For a rank that waits: a slow connection shows itself while nothing is being sent.
    pub fn sample_backlogs(&mut self) {
        if self.paths.iter().flatten().any(|path| path.is_busy()) {
            let now = Instant::now();
            if now >= self.sampled + SAMPLE_EVERY {
                self.sample_busy(now);
            }
        }
    }
}

impl Path {
    fn is_busy(&self) -> bool {
        self.meter.backlog >= LEAST_BYTES as u64
    }

    fn sample(&mut self, now: Instant) {
        let Connection { socket, written, .. } = &self.connection;
        let unsent = self.connection.unsent() as u64;
        self.meter.sample(now, written + unsent, socket::unacknowledged(socket) + unsent);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let further = self.paths[PRIMARY + 1..].iter().flatten().count();
        self.common.further_connections.fetch_sub(further, Relaxed);
    }
}
