//! Takes over the data that a rank which has gone left on its way here. [`DataSocket`] says why.
//!
//! The end of a stream waits behind its data, so it cannot show that the sender has gone. The control
//! thread therefore looks at the data sockets a few times a second, and asks after each peer whose
//! data lies unread. While nothing arrives, it sleeps.

use super::node::{Node, Token};
use super::rank_state::RankState;
use crate::transport::tcp::{Backlog, DataSocket};
use crate::wire::Name;
use rustix::event::epoll::EventFlags;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The times between looks: while draining, while the executor reads, and at most while it does not.
/// The last is below the life of a spare control channel, so the one to a sender stays open.
pub const DRAINING: Duration = Duration::from_millis(2);
pub const READING: Duration = Duration::from_millis(250);
const UNREAD: Duration = Duration::from_secs(2);

impl RankState {
    /// Gives the state of the socket that needs the next look soonest.
    fn look_at_sockets(&self, node: &mut Node, job: Name, token: Token) -> Backlog {
        let sockets: Vec<(usize, bool, Arc<DataSocket>)> = {
            let events = &mut *self.events();
            events
                .connections
                .retain(|(_, socket)| socket.upgrade().is_some_and(|it| !it.has_ended()));
            let is_gone = |peer| events.gone.iter().any(|gone| gone.0 == peer);
            let open = events.connections.iter();
            open.filter_map(|(peer, socket)| Some((*peer, is_gone(*peer), socket.upgrade()?)))
                .collect()
        };
        let (mut overall, mut empty, mut must_wake) = (Backlog::Empty, Vec::new(), false);
        for (peer, is_gone, socket) in sockets {
            let backlog = if is_gone { socket.drain() } else { socket.backlog() };
            match backlog {
                Backlog::Empty if !socket.has_ended() => empty.push(socket),
                Backlog::Unread if !is_gone => self.probe_from(node, job, peer),
                _ => must_wake |= is_gone,
            }
            overall = overall.max(backlog);
        }
        for socket in empty.iter().filter(|_| overall <= Backlog::Unread) {
            must_wake = true;
            // If this fails, a later arrival is noticed only with the notice that its sender has
            // gone.
            let _ = node.poller.watch(&***socket, token, EventFlags::IN | EventFlags::ONESHOT);
        }
        // The executor may be asleep on a socket that is now empty, or on an entry that was replaced.
        if must_wake {
            self.wake();
        }
        overall
    }
}

impl Node {
    /// Has the data sockets looked at within `pause`.
    pub(super) fn watch_sockets(&mut self, pause: Duration) {
        let at = Instant::now() + pause;
        if self.socket_look.is_none_or(|(planned, _)| at < planned) {
            self.socket_look = Some((at, pause));
            self.set_alarm(at);
        }
    }

    pub(super) fn time_sockets(&mut self, now: Instant) {
        let Some((_, pause)) = self.socket_look.take_if(|look| look.0 <= now) else {
            return self.socket_look.into_iter().for_each(|look| self.set_alarm(look.0));
        };
        let sleepers = Vec::from_iter(self.sleepers.iter().map(|(token, it)| (*token, it.clone())));
        let looks =
            sleepers.iter().map(|(token, (job, rank))| rank.look_at_sockets(self, *job, *token));
        match looks.max() {
            None | Some(Backlog::Empty) => {}
            Some(Backlog::Unread) => self.watch_sockets((2 * pause).clamp(READING, UNREAD)),
            Some(Backlog::Moving) => self.watch_sockets(READING),
            Some(Backlog::Draining) => self.watch_sockets(DRAINING),
        }
    }
}
