//! Waiting: what a rank does before it sleeps, and what the network's thread does meanwhile.

use super::state::{Owner, Peer};
use crate::transport::tcp::chunk::{Kind, MOST_CONNECTIONS, NOTICES, PRIMARY, Prefix, StreamId};
use crate::transport::tcp::records::LARGEST_CONTENT;
use crate::transport::tcp::socket;
use crate::transport::tcp::stream::{Receiving, Stream};
use rustix::event::epoll::EventFlags;
use std::io;
use std::time::{Duration, Instant};

/// The network's thread takes data that no rank has looked for in this time. That keeps a connection
/// open for other streams, and saves data that the kernel of a sender that has exited would drop.
const UNREAD_LIMIT: Duration = Duration::from_millis(50);
/// The same while a rank sleeps, and relies on another's reading.
const SLEEPER_LIMIT: Duration = Duration::from_millis(2);
/// A stream that stays silent is asked about this often.
const QUERY_EVERY: Duration = Duration::from_secs(1);

/// How long a connection may take from the control thread to its session.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(2);

static PADDING: [u8; LARGEST_CONTENT + 256] = [0; LARGEST_CONTENT + 256];

impl Peer {
    /// Has the rank woken when the stream can move. True if its wait calls for a session, to ask about
    /// a stream whose data may have been lost with an earlier one.
    pub fn arm(&mut self, id: StreamId, owner: &Owner, reading: bool, is_gone: bool) -> bool {
        let stream = self.streams.entry(id).or_default();
        stream.owner.get_or_insert_with(|| owner.control.clone());
        if stream.lost.is_some() {
            return false;
        }
        let sending = &stream.sending;
        let is_in_doubt = self.session.as_ref().is_some_and(|it| it.is_in_doubt_for(owner.number));
        let path = self.session.as_mut().and_then(|session| session.path(sending.connection));
        let (place, more) = match sending.unflushed {
            _ if reading => (stream.receiving.source(), EventFlags::empty()),
            Some((place, ..)) => (place, EventFlags::OUT),
            None if is_in_doubt && sending.spent == 0 => (NOTICES, EventFlags::empty()),
            None if sending.needs_credit(owner)
                && path.is_none_or(|it| it.connection.has_room()) =>
            {
                (NOTICES, EventFlags::empty())
            }
            None => (sending.connection, EventFlags::OUT),
        };
        let (now, receiving) = (Instant::now(), &mut stream.receiving);
        let is_due = now >= *receiving.query_at.get_or_insert(now + QUERY_EVERY);
        if is_due {
            receiving.query_at = Some(now + QUERY_EVERY);
        }
        let Some(session) = &mut self.session else { return is_due && !is_gone };
        if (is_due || is_gone) && reading && receiving.end.is_none() && !receiving.awaits_answer {
            receiving.awaits_answer = session.post(
                NOTICES,
                Prefix { is_last: is_gone, ..Prefix::notice(id, Kind::Query) },
                &[],
            );
        }
        let is_ready = session.is_ready();
        // Without a session to send on, room in the socket would wake the rank for nothing.
        let more = if is_ready { more } else { EventFlags::empty() };
        for (place, more) in [(place, more), (NOTICES, EventFlags::empty())] {
            if let Some(path) = session.path(place).filter(|path| path.connection.ended.is_none()) {
                path.is_polled = false;
                session.arm(place, more);
            }
        }
        self.return_credit(id, owner);
        (0..MOST_CONNECTIONS).for_each(|place| self.dispatch_all(place, None));
        self.sleepers.retain(|sleeper| *sleeper != (id, reading));
        self.sleepers.push((id, reading));
        if is_due {
            self.check_silence();
        }
        is_due && !is_gone && !is_ready
    }

    /// Answers a query. If the stream is open, its receiver may be waiting for the rest of a record
    /// that lost bytes on the way. Padding completes that record, and so brings the fault to light.
    pub(super) fn answer(&mut self, id: StreamId, is_open: bool) {
        let is_lost = self.streams.get(&id).is_some_and(|stream| stream.lost.is_some());
        let Some(session) = &mut self.session else { return };
        let kind = if is_lost {
            Kind::Lost
        } else if is_open {
            Kind::Open
        } else {
            Kind::End
        };
        session.post(NOTICES, Prefix::notice(id, kind), &[]);
        let padding = Prefix { amount: PADDING.len() as u32, ..Prefix::notice(id, Kind::Padding) };
        for place in PRIMARY..MOST_CONNECTIONS {
            let is_due = session.path(place).is_some_and(|path| {
                path.connection.is_encrypted() && path.connection.unsent() == 0 && path.is_unpadded
            });
            if is_due && session.post(place, padding, &PADDING) {
                session.path(place).into_iter().for_each(|path| path.is_unpadded = false);
            }
        }
        self.check_silence();
    }

    /// The control plane watches one path to a host, and data may take another.
    fn check_silence(&mut self) {
        let limit = self.longest_silence();
        let Some(session) = &mut self.session else { return };
        for path in session.paths.iter_mut().flatten() {
            if path.connection.silence() > limit {
                let to = socket::route(&path.connection.socket)
                    .map_or(String::new(), |it| format!(" to {}", it.1));
                let why = format!("the connection{to} has not answered for {} s", limit.as_secs());
                path.connection.ended = Some(io::Error::new(io::ErrorKind::TimedOut, why.clone()));
                return self.fail(why);
            }
        }
    }

    /// For the network's thread: the poller has reported a connection. Gives the time until
    /// [`look`](Self::look) is due, if it is.
    pub fn serve(&mut self, place: usize) -> Option<Duration> {
        let path = self.session.as_mut()?.path(place)?;
        let wanted_room =
            std::mem::replace(&mut path.armed, EventFlags::empty()).contains(EventFlags::OUT);
        let was_watched = !self.sleepers.is_empty();
        if !was_watched && !self.is_draining {
            path.is_polled = false;
        }
        self.flush(place);
        if wanted_room && self.session.as_mut()?.path(place)?.connection.has_room() {
            self.wake_writers();
        }
        let is_armed = if self.sleepers.is_empty() && !self.is_draining {
            // Credits come as often as data, so the next notices wait for the look.
            _ = place == NOTICES && self.drain(place, 1, None);
            false
        } else {
            self.take_unread(place)
        };
        self.settle(is_armed)
    }

    /// For the network's thread: takes the data that no rank is reading.
    pub fn look(&mut self) -> Option<Duration> {
        let mut is_armed = true;
        for place in 0..MOST_CONNECTIONS {
            if self.session.as_mut()?.path(place).is_some_and(|path| path.armed.is_empty()) {
                self.flush(place);
                if place != NOTICES && self.session.as_mut()?.path(place)?.connection.has_room() {
                    self.wake_writers();
                }
                is_armed &= self.take_unread(place);
            }
        }
        self.settle(is_armed)
    }

    /// True if the connection needs no look before the poller reports it.
    fn take_unread(&mut self, place: usize) -> bool {
        let Some(path) = self.session.as_mut().and_then(|session| session.path(place)) else {
            return true;
        };
        if std::mem::take(&mut path.is_polled) {
            self.is_draining = false;
            return false;
        }
        let had_sleepers = !self.sleepers.is_empty();
        // A sleeper that gets its first bytes reads the rest itself.
        let has_read = self.drain(place, if had_sleepers { 1 } else { 4 }, None);
        self.is_draining |= has_read && !had_sleepers && place != NOTICES;
        let Some(session) = &mut self.session else { return true };
        if session.path(place).is_some_and(|path| path.connection.ended.is_some()) {
            return true;
        }
        if had_sleepers && self.sleepers.is_empty() {
            return false;
        }
        let waits_for_room = self.sleepers.iter().any(|(_, reading)| !reading)
            && session.path(place).is_some_and(|path| !path.connection.has_room());
        session.arm(place, if waits_for_room { EventFlags::OUT } else { EventFlags::empty() });
        true
    }

    /// Ends a session that has nothing more to give.
    fn settle(&mut self, is_armed: bool) -> Option<Duration> {
        let session = self.session.as_ref()?;
        let ends = || session.connections().map(|connection| connection.ended.as_ref());
        let is_silent = ends().flatten().any(|error| error.kind() == io::ErrorKind::TimedOut);
        if is_silent || ends().all(|end| end.is_some()) {
            // A process that has exited may have sent data on a connection that is not here yet.
            let is_awaited = |place: usize| {
                let names = |stream: &Stream| {
                    let Receiving { connection, chunks, .. } = &stream.receiving;
                    *connection == place
                        || chunks.iter().any(|it| usize::from(it.prefix.next) == place)
                };
                session.paths[place].is_none()
                    && (place == PRIMARY || self.streams.values().any(names))
            };
            let is_recent = session.broken_at.is_some_and(|at| at.elapsed() < ARRIVAL_LIMIT);
            if !is_silent && is_recent && (PRIMARY..MOST_CONNECTIONS).any(is_awaited) {
                return Some(UNREAD_LIMIT);
            }
            self.end_session("the connection was closed");
            return None;
        }
        (!is_armed).then_some(if self.sleepers.is_empty() { UNREAD_LIMIT } else { SLEEPER_LIMIT })
    }
}
