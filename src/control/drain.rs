//! Takes over the data that a rank which has gone left on its way here. [`DataSocket`] says why.
//!
//! The end of a stream waits behind its data, so the news comes over a control channel. A process
//! keeps one to every process with which it has a data connection.

use super::node::Node;
use super::presence::Presence;
use crate::transport::{DataSocket, Drained};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Sockets are drained on a timer, because the poller's entry for each belongs to its executor.
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

impl Presence {
    /// Drains the connections of the ranks that are gone, and forgets those that have ended.
    fn drain(&self) -> Drained {
        let is_gone = |news: &super::News, peer| news.gone.iter().any(|gone| gone.0 == peer);
        let sockets: Vec<Arc<DataSocket>> = {
            let news = self.news();
            let open = news.connections.iter().filter(|(peer, _)| is_gone(&news, *peer));
            open.filter_map(|(_, socket)| socket.upgrade()).collect()
        };
        let mut overall = Drained::All;
        for socket in sockets {
            let drained = socket.drain();
            if drained == Drained::All {
                self.news().connections.retain(|(_, open)| open.as_ptr() != Arc::as_ptr(&socket));
            }
            // The executor may be asleep until the socket is readable.
            if drained != Drained::Nothing {
                self.wake();
            }
            overall = overall.max(drained);
        }
        overall
    }
}

impl Node {
    /// A rank has gone, or a connection has come whose other end may have.
    pub(super) fn start_draining(&mut self) {
        self.drain_pause = Some(SHORTEST_PAUSE);
        self.set_alarm(Instant::now() + SHORTEST_PAUSE);
    }

    pub(super) fn time_draining(&mut self, now: Instant) {
        let Some(pause) = self.drain_pause else { return };
        let ranks = self.jobs.values().flat_map(|job| job.ranks.values());
        self.drain_pause = match ranks.map(|presence| presence.drain()).max() {
            None | Some(Drained::All) => None,
            Some(Drained::Nothing) => Some(LONGEST_PAUSE.min(2 * pause)),
            Some(Drained::Some) => Some(SHORTEST_PAUSE),
        };
        if let Some(pause) = self.drain_pause {
            self.set_alarm(now + pause);
        }
    }
}
