//! How a stream that is stuck is looked into, and how streams and the endpoint end.

use super::{Fate, Protocol};
use crate::transport::LinkState;
use crate::transport::rdma::message::{Contact, Kind, Prefix, RankId, StreamId};
use crate::transport::rdma::pool::Class;
use crate::transport::rdma::queues::Peer;
use crate::transport::rdma::stream::Stream;
use crate::wire::{self, Header};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A stream that stays stuck is asked about after this long, and then ever less often.
const QUERY_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(16)];
/// How long the last frames of a rank that has gone may take. No provider reports the end of a peer.
/// If it has left and its process lives, they may be queued behind others, so that is asked first.
const AFTER_THE_END: Duration = Duration::from_millis(40);
const AFTER_LEAVING: Duration = Duration::from_secs(1);
/// A frame that is missing for this long after its send completed was lost with a connection.
const LOSS_LIMIT: Duration = Duration::from_secs(5);
/// How many closed ranks are remembered.
const MOST_CLOSED: usize = 1 << 14;

fn of_rank(own: RankId) -> std::ops::RangeInclusive<StreamId> {
    StreamId { own, other: 0, lane: 0 }..=StreamId { own, other: u16::MAX, lane: u8::MAX }
}

impl Protocol {
    /// Asks the other end about a stream that stays stuck. That repairs a lost status, and shows a lost
    /// frame or a rank that has closed.
    pub fn query(&mut self, id: StreamId, is_urgent: bool) {
        let Some(Stream { owner: Some(owner), sending, receiving, query, lost: None, .. }) =
            self.streams.get_mut(&id)
        else {
            return;
        };
        let (now, [first, longest]) = (Instant::now(), QUERY_PAUSES);
        // The receiver may have freed what a send waits for, and still owe too little to say so.
        let lacks_credit = sending.unreported.is_some() && sending.expects_credit(owner.window);
        let is_urgent = is_urgent || (lacks_credit && query.is_none());
        let (due, pause) = *query.get_or_insert((now + first, first));
        if (is_urgent || now >= due)
            && let Some(peer @ Peer { has_ended: false, .. }) =
                self.queues.peers.get_mut(&owner.peer)
        {
            peer.silence.get_or_insert((now, 0)).1 += 1;
            self.queues.replace_receives(Class::Small);
            if receiving.is_missing() {
                self.queues.replace_receives(Class::Large);
            }
            *query = Some((now + longest.min(2 * pause), longest.min(2 * pause)));
            let prefix =
                Prefix::new(Kind::Query { is_stuck: sending.is_in_flight() }, id, owner.token);
            let contact = Contact { token: id.own.token, ..self.contact.clone() };
            self.queues.notify(owner.peer, &prefix, &wire::encode(&contact));
            self.handle_events();
        }
    }

    /// Whether a stream has ever carried a frame.
    pub fn is_used(&self, id: StreamId) -> bool {
        self.streams.get(&id).is_some_and(|it| it.sending.is_used || it.receiving.credit() != 0)
    }

    /// `silence_limit` is how long a peer may leave queries unanswered, or `None` if it may be stopped.
    pub fn state(
        &mut self,
        id: StreamId,
        reading: bool,
        fate: Fate,
        silence_limit: Option<Duration>,
    ) -> LinkState {
        // This process may have been stopped, so time alone shows nothing.
        (0..1024).all(|_| self.poll());
        let Some(stream) = self.streams.get_mut(&id) else { return LinkState::Idle };
        let peer = stream.owner.as_ref().and_then(|owner| self.queues.peers.get_mut(&owner.peer));
        let mut has_ended = false;
        if let Some(peer) = peer {
            peer.seems_dead |= fate == Fate::Died;
            (has_ended, peer.silence) =
                (peer.has_ended, peer.silence.filter(|_| silence_limit.is_some()));
            // Time alone would count a stop of this process.
            if let (Some((since, 3..)), Some(limit)) = (peer.silence, silence_limit)
                && stream.query.is_some()
                && since.elapsed() > limit
            {
                let cause =
                    self.queues.last_error.as_ref().map_or(String::new(), |it| format!(": {it}"));
                stream.lost.get_or_insert(format!(
                    "it has not answered on the fabric for {} s{cause}; check the firewall, \
                     `ulimit -n`, and the device that each rank took (COLLRS_DEBUG=info)",
                    limit.as_secs()
                ));
            }
        }
        let limit = match fate {
            _ if reading && stream.receiving.front().is_some() => return LinkState::Open,
            _ if stream.lost.is_some() && !reading => Duration::ZERO,
            _ if stream.lost.is_some() || stream.is_closed || has_ended => AFTER_THE_END,
            Fate::Died => AFTER_THE_END,
            Fate::Left => AFTER_LEAVING,
            _ if reading && stream.receiving.is_missing() => LOSS_LIMIT,
            _ => return LinkState::Open,
        };
        if stream.quiet_since.get_or_insert_with(Instant::now).elapsed() < limit {
            return LinkState::Open;
        }
        LinkState::Ended(match &stream.lost {
            Some(why) => why.clone(),
            None if limit == LOSS_LIMIT => "the fabric has lost a frame from it".into(),
            None => "it has closed the communicator".into(),
        })
    }

    /// The last message that was sent whole, and the last that has come whole.
    pub fn last_frames(&self, id: StreamId) -> [Option<Header>; 2] {
        self.streams.get(&id).map_or([None; 2], |it| [it.sending.last, it.receiving.last_whole()])
    }

    pub fn cancel(&mut self, own: RankId) {
        for (id, stream) in self.streams.range_mut(of_rank(own)) {
            stream.sending.is_cancelled = true;
            stream.owner.iter().for_each(|owner| self.queues.withdraw(owner.peer, *id));
        }
        self.handle_events();
    }

    /// Drops a rank's streams, and whatever still comes for them. `fates` has the ranks that have gone.
    pub fn close(&mut self, own: RankId, fates: &BTreeMap<u16, Fate>) {
        let ids = Vec::from_iter(self.streams.range(of_rank(own)).map(|(id, _)| *id));
        for id in &ids {
            match (fates.get(&id.other), self.peer_of(*id)) {
                (None, _) => self.note_debt(*id),
                (Some(Fate::Died), Some(peer)) => peer.seems_dead = true,
                _ => {}
            }
        }
        self.cancel(own);
        ids.into_iter().for_each(|id| self.remove(id));
        self.starved.remove(&own);
        self.sleepers.remove(&own);
        self.queues.forget_ended();

        let (set, order) = &mut self.closed;
        order.extend(set.insert(own).then_some(own));
        if order.len() > MOST_CLOSED {
            order.pop_front().map(|oldest| set.remove(&oldest));
        }
    }

    fn note_debt(&mut self, id: StreamId) {
        if let Some(Stream { owner: Some(owner), sending, lost: None, is_closed: false, .. }) =
            self.streams.get(&id)
            && let Some(peer) = self.queues.peers.get_mut(&owner.peer)
        {
            // An abort waits for nothing.
            peer.is_owed |= sending.is_used && !sending.is_cancelled;
        }
    }

    pub(super) fn remove(&mut self, id: StreamId) {
        let Some(stream) = self.streams.remove(&id) else { return };
        if let Some(peer) = stream.owner.and_then(|owner| self.queues.peers.get_mut(&owner.peer)) {
            peer.streams -= 1;
        }
        stream.receiving.into_storage().for_each(|storage| self.recycle(storage));
    }

    /// Tells the peers that the endpoint is closing, each after its last frames. True while some peer
    /// may still lack frames, which a provider would drop.
    pub fn say_goodbye(&mut self) -> bool {
        let own = self.contact.process;
        if !std::mem::replace(&mut self.is_closing, true) {
            Vec::from_iter(self.streams.keys().copied())
                .into_iter()
                .for_each(|id| self.note_debt(id));
        }
        let (mut due, mut is_owing) = (Vec::new(), false);
        for (name, peer) in &mut self.queues.peers {
            if *name == own
                || peer.has_ended
                || peer.seems_dead
                || !peer.is_reached
                || self.failure.is_some()
            {
                continue;
            }
            is_owing |= peer.is_owed;
            let has_frames_left = peer.is_owed && peer.is_sending();
            if !has_frames_left && !std::mem::replace(&mut peer.is_told, true) {
                due.push((*name, peer.tokens));
            }
        }
        due.into_iter().for_each(|(name, tokens)| self.greet(name, Kind::Goodbye, tokens));
        is_owing
    }
}
