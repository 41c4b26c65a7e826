//! Messages that can fail, or be dropped, while the communicator goes on.

use super::{Incoming, Messages, Partner, Posted, Target};
use crate::engine::request::Ticket;
use crate::engine::work::MessageOptions;
use crate::wire::status::Transfer;
use std::time::Instant;

impl Posted {
    fn has(&self, option: impl Fn(MessageOptions) -> bool) -> bool {
        self.transfer.options.is_some_and(option)
    }

    fn is_independent(&self) -> bool {
        self.has(|options| options.independent)
    }
}

impl Partner {
    pub(super) fn receiving(&self) -> Option<&Posted> {
        match &self.incoming {
            Some(Incoming { target: Target::Receive(receive), .. }) => Some(receive),
            _ => None,
        }
    }

    fn sends(&self) -> impl Iterator<Item = &Posted> {
        let sending = self.outbox.iter().filter_map(|outgoing| outgoing.send.as_ref());
        sending.chain(self.announced.values().map(|(_, posted)| posted))
    }

    fn receives(&self) -> impl Iterator<Item = &Posted> {
        self.granted.iter().map(|(_, posted)| posted).chain(self.receiving())
    }

    fn posted(&self) -> impl Iterator<Item = &Posted> {
        self.sends().chain(self.receives())
    }
}

impl Messages {
    /// The sends and receives that are not finished, each with its start. Without a timeline, that
    /// is the `now` at which it was first listed.
    pub fn unfinished(&self, now: Instant) -> impl Iterator<Item = (Ticket, Transfer, Instant)> {
        let partners = self.active.iter().map(|peer| &self.partners[*peer]);
        let sends = partners.clone().flat_map(Partner::sends).map(|posted| (true, posted));
        let receives = partners.flat_map(Partner::receives).chain(self.unmatched.values());
        sends.chain(receives.map(|posted| (false, posted))).map(move |(is_send, posted)| {
            let (peer, tag) = (posted.transfer.peer.map(|peer| peer as u32), posted.transfer.tag);
            let start = posted.at.get().unwrap_or(now);
            posted.at.set(Some(start));
            (posted.ticket, Transfer { is_send, peer, tag }, start)
        })
    }

    /// Whether every unfinished send and receive has an option.
    pub fn all_have(&self, option: impl Fn(MessageOptions) -> bool) -> bool {
        let matched = self.active.iter().flat_map(|peer| self.partners[*peer].posted());
        matched.chain(self.unmatched.values()).all(|posted| posted.has(&option))
    }

    /// Drops the sends and receives of a peer that is gone, or the receives from any rank, and gives
    /// their tickets. It drops none unless all are independent.
    pub fn drop_independent(&mut self, peer: Option<usize>) -> Vec<Ticket> {
        let is_wanted = |posted: &Posted| posted.transfer.peer == peer;
        let matched =
            peer.and_then(|peer| self.partners.get(peer)).into_iter().flat_map(Partner::posted);
        let all: Vec<_> =
            matched.chain(self.unmatched.values().filter(|posted| is_wanted(posted))).collect();
        if all.is_empty() || !all.iter().all(|posted| posted.is_independent()) {
            return Vec::new();
        }
        let tickets = all.iter().map(|posted| posted.ticket).collect();
        self.unmatched.retain(|posted| !is_wanted(posted));
        match peer.map(|peer| &mut self.partners[peer]) {
            None => self.wildcards = 0,
            Some(partner) => {
                // What the peer had sent can still be received.
                let is_stash = partner.receiving().is_none();
                let incoming = partner.incoming.take().filter(|_| is_stash);
                let Partner { sends, arrivals, active, .. } = *partner;
                let series = std::mem::take(&mut partner.series);
                *partner =
                    Partner { incoming, sends, arrivals, active, series, ..Partner::default() };
            }
        }
        tickets
    }
}
