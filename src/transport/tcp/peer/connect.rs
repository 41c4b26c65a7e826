//! Adding connections to a session, and starting a new one.

use super::state::{Dial, Peer};
use crate::transport::Route;
use crate::transport::tcp::chunk::{NOTICES, PRIMARY};
use crate::transport::tcp::connection::Connection;
use crate::transport::tcp::greeting::Greeting;
use crate::transport::tcp::session::Session;
use crate::transport::tcp::socket;
use rustix::event::epoll::EventFlags;
use std::time::{Duration, Instant};

/// Further connections are made once so many bytes have moved in large chunks.
const BULK_BYTES: usize = 1 << 20;
/// The control plane gives a silent host up first, since it can name all of that host's ranks.
const SILENCE_SLACK: Duration = Duration::from_secs(15);
const REPLACED: &str = "the connection was reset";

impl Peer {
    pub(super) fn longest_silence(&self) -> Duration {
        self.host_timeout.map_or(Duration::MAX, |limit| limit.saturating_add(SILENCE_SLACK))
    }

    /// The session lasts for the longest timeout of the communicators that use it.
    pub fn allow_silence(&mut self, host_timeout: Duration) {
        if self.host_timeout < Some(host_timeout) {
            self.host_timeout = Some(host_timeout);
            let limit = self.longest_silence();
            if let Some(path) = self.session.as_mut().and_then(|session| session.path(NOTICES)) {
                let _ = socket::give_up_after(&path.connection.socket, limit);
            }
        }
    }

    /// The places that a session lacks before data can move. They then count as being dialed.
    pub fn start_dials(&mut self) -> Vec<usize> {
        let session = self.session.as_ref().filter(|session| session.broken.is_none());
        let is_due = |place: &usize| {
            session.is_none_or(|session| session.paths[*place].is_none())
                && match self.dials[*place] {
                    Dial::None => true,
                    Dial::Pending => false,
                    Dial::NotBefore(at) => Instant::now() >= at,
                }
        };
        let places: Vec<_> = [PRIMARY, NOTICES].into_iter().filter(is_due).collect();
        places.iter().for_each(|place| self.dials[*place] = Dial::Pending);
        places
    }

    /// The first connection's route: once, to the leader, when further connections would pay.
    pub fn wants_further(&mut self) -> Option<Route> {
        let session = self.session.as_mut().filter(|_| self.key.leads)?;
        session.bulk.take_if(|bulk| *bulk >= BULK_BYTES)?;
        socket::route(&session.path(PRIMARY)?.connection.socket).filter(|route| route.0 != route.1)
    }

    /// What the other process says first on a connection that it has dialed.
    pub fn request(&self, place: usize) -> Greeting {
        let broken = self.session.as_ref().filter(|session| session.broken.is_some());
        let session = broken.map_or(self.ended, |session| session.number);
        Greeting { place, is_from_leader: false, encrypts: self.key.encrypts, session }
    }

    /// For the leader: keeps a connection unless its place is taken. `broken` is the last session that
    /// the other has seen break.
    pub fn decide(&mut self, place: usize, mut connection: Connection, broken: u64) {
        let current = self.session.as_ref().filter(|it| it.broken.is_none() && it.number > broken);
        let session = match current {
            Some(session) if session.paths[place].is_some() => return,
            Some(session) => session.number,
            None if place > PRIMARY => return,
            None => self.common.next_number(),
        };
        let greeting =
            Greeting { place, is_from_leader: true, encrypts: self.key.encrypts, session };
        if connection.write(&greeting.encode(), &[]).is_ok() {
            self.add(greeting, connection);
        }
    }

    /// Does what the leader has decided.
    pub fn add(
        &mut self,
        Greeting { place, session: number, .. }: Greeting,
        connection: Connection,
    ) {
        if self.session.as_ref().is_some_and(|session| session.number < number) {
            self.end_session(REPLACED);
        }
        if number <= self.ended {
            return;
        }
        let limit = self.longest_silence();
        let new = || Session::new(self.common.clone(), self.token, number);
        let session = self.session.get_or_insert_with(new);
        if session.number != number || session.paths[place].is_some() {
            return;
        }
        // A stopped process may leave data unread for any time, so only notices get a limit.
        let limit = if place == NOTICES { limit } else { Duration::MAX };
        let _ = socket::give_up_after(&connection.socket, limit);
        // A process that has sent its data and exited may have closed another connection already.
        if session.broken.is_some() {
            let _ = connection.socket.shutdown(std::net::Shutdown::Write);
        }
        session.add(place, connection);
        session.arm(place, EventFlags::empty());
        self.dispatch_all(place, None);
        self.wake_all();
    }
}
