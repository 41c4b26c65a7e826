//! What each message does, and how a rank reads its frames.

use super::Protocol;
use crate::transport::Frame;
use crate::transport::rdma::message::{self, Contact, Kind, Prefix, StreamId, Token};
use crate::transport::rdma::pool::{Block, Class, SMALL_PAYLOAD};
use crate::transport::rdma::stream::{Arrived, Storage};
use crate::wire::{self, Name};

/// How many buffers of small frames are kept for the next.
const MOST_SPARES: usize = 32;

impl Protocol {
    /// Acts on a message. True if a stream has taken care of its block.
    pub(super) fn receive(&mut self, block: Block, len: usize) -> bool {
        // SAFETY: the provider has finished with the block, and nothing reuses it before this returns.
        let message = unsafe { &*self.queues.message(block, len) };
        let is_known = |(prefix, kind, _): &(Prefix, Kind, &[u8])| {
            let is_its = |token: &Token| message::is_same(token, &prefix.token);
            let needs_a_job = matches!(kind, Kind::Frame { .. } | Kind::Status);
            self.jobs.iter().any(|job| is_its(&job.1))
                || (!needs_a_job && self.retired.iter().any(is_its))
        };
        let Some((prefix, kind, rest)) = Prefix::parse(message).filter(is_known) else {
            self.strays += 1;
            return false;
        };
        let id = prefix.stream();
        let is_closed = !self.streams.contains_key(&id) && self.closed.0.contains(&id.own);
        match kind {
            Kind::Frame { .. } | Kind::Status if is_closed => {}
            Kind::Frame { is_last, is_mapped } => {
                let (storage, data) = self.keep(block, rest);
                let is_held = matches!(storage, Storage::Block(_));
                let frame = Arrived {
                    header: prefix.header,
                    is_last,
                    is_mapped,
                    storage,
                    data,
                    len: rest.len(),
                };
                let stream = self.streams.entry(id).or_default();
                stream.sending.credit(prefix.credit);
                stream.quiet_since = None;
                if let Some(peer) =
                    stream.owner.as_ref().and_then(|it| self.queues.peers.get_mut(&it.peer))
                {
                    peer.silence = None;
                }
                if let Err(frame) = stream.receiving.insert(&prefix, frame) {
                    stream.lost = Some("it has sent a frame out of turn".into());
                    self.recycle(frame.storage);
                }
                self.wake(id);
                return is_held;
            }
            Kind::Status => {
                let stream = self.streams.entry(id).or_default();
                stream.sending.credit(prefix.credit);
                stream.receiving.settle(prefix.sequence);
                self.peer_of(id).into_iter().for_each(|peer| peer.silence = None);
                self.wake(id);
            }
            Kind::Closed => {
                self.streams.get_mut(&id).into_iter().for_each(|stream| stream.is_closed = true);
                self.peer_of(id).into_iter().for_each(|peer| peer.silence = None);
                self.wake(id);
            }
            Kind::Query { .. } | Kind::Goodbye | Kind::Farewell => {
                if let Ok(sender) = wire::decode(rest) {
                    self.answer(kind, id, &sender, is_closed);
                }
            }
        }
        false
    }

    /// Acts on a notice that names its sender.
    fn answer(&mut self, kind: Kind, id: StreamId, sender: &Contact, is_closed: bool) {
        let Ok(peer) = self.queues.meet(sender, id.own.token) else { return };
        // A job that the two do not share cannot speak for the peer.
        let is_its_own = peer.common.contains(&id.own.token);
        match kind {
            Kind::Query { is_stuck } => {
                if is_stuck {
                    self.queues.replace_receives(Class::Large);
                }
                if self.peer_of(id).is_some() {
                    return self.send_status(id);
                }
                // A stream that its rank has yet to use has sent nothing, and freed nothing.
                let kind = if is_closed { Kind::Closed } else { Kind::Status };
                self.queues.notify(sender.process, &Prefix::new(kind, id, sender.token), &[]);
            }
            Kind::Goodbye => {
                peer.has_ended |= is_its_own;
                peer.seems_dead |= peer.common.is_empty();
                self.greet(sender.process, Kind::Farewell, [sender.token, id.own.token]);
            }
            _ => peer.is_owed &= !is_its_own,
        }
    }

    /// Sends a goodbye or a farewell.
    pub(super) fn greet(&mut self, name: Name, kind: Kind, [theirs, token]: [Token; 2]) {
        let contact = wire::encode(&Contact { token, ..self.contact.clone() });
        self.queues.notify(name, &Prefix::new(kind, StreamId::default(), theirs), &contact);
    }

    fn keep(&mut self, block: Block, bytes: &[u8]) -> (Storage, *const u8) {
        if self.queues.hold(block) {
            return (Storage::Block(block), bytes.as_ptr());
        }
        // A short frame in a long buffer would take more memory than it costs in credit.
        let fits =
            |spare: &mut Vec<u8>| (bytes.len()..=2 * bytes.len() + 128).contains(&spare.capacity());
        let mut copy = self
            .spares
            .pop()
            .and_then(|mut spare| fits(&mut spare).then_some(spare))
            .unwrap_or_default();
        copy.clear();
        copy.extend(bytes);
        let data = copy.as_ptr();
        (Storage::Copy(copy), data)
    }

    pub(super) fn recycle(&mut self, storage: Storage) {
        match storage {
            Storage::Block(block) => self.queues.release(block),
            Storage::Copy(copy)
                if copy.capacity() <= SMALL_PAYLOAD && self.spares.len() < MOST_SPARES =>
            {
                self.spares.push(copy)
            }
            Storage::Copy(_) => {}
        }
    }

    pub fn lease(&mut self, id: StreamId) -> Option<Frame> {
        let front = |it: &Self| {
            let Arrived { header, data, len, .. } = *it.streams.get(&id)?.receiving.front()?;
            Some(Frame { header, data, len })
        };
        front(self).or_else(|| self.poll_for(id).then(|| front(self))?)
    }

    pub fn release(&mut self, id: StreamId, bytes: usize) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let storage = stream.receiving.advance(bytes);
        (stream.query, stream.quiet_since) = (None, None);
        if stream.owner.as_ref().is_some_and(|owner| stream.receiving.owes_credit(owner.window)) {
            self.send_status(id);
            self.handle_events();
        }
        storage.into_iter().for_each(|storage| self.recycle(storage));
    }
}
