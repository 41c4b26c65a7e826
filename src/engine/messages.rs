//! Point-to-point messages. All of a rank's sends and receives progress at once.
//!
//! A small message is sent at once, and kept by the receiver if it must read past it. A large one
//! is announced, and its body follows the receiver's grant, so it never blocks the link. Messages
//! with the same tag between two ranks are matched in order.

mod independent;

use super::endpoints::{Checked, Endpoints, Mismatch, Wait, garbled};
use super::matching::MatchQueue;
use super::request::Ticket;
use super::work::Transfer;
use crate::reduce::{self, Store};
use crate::stats::Counters;
use crate::transport::{AccessMethod, LinkId};
use crate::wire::{Envelope, Lane, Parcel};
use std::collections::VecDeque;
use std::time::Instant;

pub const LARGEST_EAGER: usize = 64 << 10;

struct Posted {
    transfer: Transfer,
    ticket: Ticket,
    /// When, if a timeline is kept.
    at: Option<Instant>,
}

/// A send or a receive that is complete.
pub struct Finished {
    pub ticket: Ticket,
    /// `None` for a send to this rank itself, with its receive.
    peer: Option<usize>,
    received: bool,
    bytes: usize,
    posted: Option<Instant>,
}

impl Finished {
    pub fn count(&self, counters: &Counters) {
        counters.message(self.peer, self.received, self.bytes as u64, self.posted);
        if self.peer.is_none() {
            counters.message(None, !self.received, self.bytes as u64, self.posted);
        }
    }
}

struct Outgoing {
    envelope: Envelope,
    /// The send whose bytes this carries.
    send: Option<Posted>,
    sent: usize,
}

enum Target {
    Receive(Posted),
    Stash(Vec<u8>),
}

struct Incoming {
    envelope: Envelope,
    target: Target,
    received: usize,
}

/// A message, or its announcement, that came before its receive.
struct Early {
    peer: usize,
    envelope: Envelope,
    bytes: Vec<u8>,
}

#[derive(Default)]
struct Partner {
    outbox: VecDeque<Outgoing>,
    /// Sends that wait for a grant, by their numbers.
    announced: MatchQueue<(Envelope, Posted)>,
    /// Receives that wait for a body. Bodies come in the order of their grants.
    granted: VecDeque<(Envelope, Posted)>,
    incoming: Option<Incoming>,
    /// Receives from this peer that are not matched yet.
    wanted: usize,
    sends: u64,
    active: bool,
}

pub struct Messages {
    rank: usize,
    epoch: u16,
    partners: Vec<Partner>,
    /// The peers that there may be work for.
    active: Vec<usize>,
    unmatched: MatchQueue<Posted>,
    /// How many of those take any source.
    wildcards: usize,
    early: MatchQueue<Early>,
    /// For the engine to take.
    pub finished: Vec<Finished>,
}

// SAFETY: the pointers lead to buffers that are lent to the executor.
unsafe impl Send for Messages {}

impl Posted {
    fn finished(&self, peer: usize, received: bool) -> Finished {
        let Self { ticket, at: posted, transfer: Transfer { bytes, .. } } = *self;
        Finished { ticket, peer: Some(peer), received, bytes, posted }
    }

    /// Checks that this receive fits the message that it has been matched with.
    fn accept(&mut self, peer: usize, theirs: &Envelope) -> Checked<()> {
        if self.transfer.options.is_some_and(|options| options.up_to) {
            self.transfer.bytes = self.transfer.bytes.min(theirs.bytes);
        }
        let ours = self.transfer.content();
        if !ours.matches(theirs.content()) {
            return Err(Box::new(Mismatch::Message { peer, ours, theirs: *theirs }));
        }
        // SAFETY: the receive has not finished.
        unsafe { self.transfer.matched(peer) };
        Ok(())
    }
}

impl Partner {
    fn must_read(&self) -> bool {
        let receiving = matches!(self.incoming, Some(Incoming { target: Target::Receive(_), .. }));
        receiving || self.wanted > 0 || !self.announced.is_empty() || !self.granted.is_empty()
    }
}

/// The send or receive that was waiting, if `theirs` is about the same message.
fn answered(waiting: Option<(Envelope, Posted)>, theirs: &Envelope) -> Option<Posted> {
    let (ours, posted) = waiting?;
    (Envelope { parcel: theirs.parcel, ..ours } == *theirs).then_some(posted)
}

impl Messages {
    pub fn new(rank: usize, ranks: usize, epoch: u16) -> Self {
        Self {
            rank,
            epoch,
            partners: (0..ranks).map(|_| Partner::default()).collect(),
            active: Vec::new(),
            unmatched: MatchQueue::default(),
            wildcards: 0,
            early: MatchQueue::default(),
            finished: Vec::new(),
        }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    fn activate(&mut self, peer: usize) -> &mut Partner {
        if !std::mem::replace(&mut self.partners[peer].active, true) {
            self.active.push(peer);
        }
        &mut self.partners[peer]
    }

    /// Finishes a send to this rank itself, and its receive.
    pub fn copied(&mut self, bytes: usize, ticket: Ticket, posted: Option<Instant>) {
        self.finished.push(Finished { ticket, peer: None, received: false, bytes, posted });
    }

    pub fn send(&mut self, transfer: Transfer, ticket: Ticket, at: Option<Instant>) {
        let Transfer { bytes, dtype, tag, .. } = transfer;
        let epoch = self.epoch;
        let partner = self.activate(transfer.peer.expect("a send has a destination"));
        partner.sends += 1;
        let parcel = if bytes <= LARGEST_EAGER { Parcel::Eager } else { Parcel::Announce };
        let envelope = Envelope { parcel, epoch, number: partner.sends, tag, dtype, bytes };
        let mut send = Some(Posted { transfer, ticket, at });
        if let Some(send) = send.take_if(|_| parcel == Parcel::Announce) {
            partner.announced.push(envelope.number, None, (envelope, send));
        }
        partner.outbox.push_back(Outgoing { envelope, send, sent: 0 });
    }

    pub fn receive(
        &mut self,
        transfer: Transfer,
        ticket: Ticket,
        at: Option<Instant>,
    ) -> Checked<()> {
        let posted = Posted { transfer, ticket, at };
        if let Some(early) = self.early.take(transfer.tag.into(), transfer.peer) {
            return self.serve(posted, early);
        }
        match posted.transfer.peer {
            Some(peer) => self.activate(peer).wanted += 1,
            // Every peer stays active while there is such a receive.
            None if self.wildcards > 0 => self.wildcards += 1,
            None => {
                self.wildcards = 1;
                let own = self.rank;
                for peer in (0..self.partners.len()).filter(|peer| *peer != own) {
                    self.activate(peer);
                }
            }
        }
        self.unmatched.push(transfer.tag.into(), transfer.peer, posted);
        Ok(())
    }

    /// Gives a receive what came ahead of it.
    fn serve(
        &mut self,
        mut receive: Posted,
        Early { peer, envelope, bytes }: Early,
    ) -> Checked<()> {
        receive.accept(peer, &envelope)?;
        if envelope.parcel == Parcel::Announce {
            let partner = self.activate(peer);
            partner.granted.push_back((envelope, receive));
            let envelope = Envelope { parcel: Parcel::Grant, ..envelope };
            partner.outbox.push_back(Outgoing { envelope, send: None, sent: 0 });
        } else {
            // SAFETY: the receive's buffer has as many bytes as the message.
            unsafe {
                reduce::copy(receive.transfer.data, bytes.as_ptr(), bytes.len(), Store::Cached)
            };
            self.finished.push(receive.finished(peer, true));
        }
        Ok(())
    }

    fn take_receive(&mut self, peer: usize, envelope: &Envelope) -> Option<Posted> {
        let posted = self.unmatched.take(envelope.tag.into(), Some(peer))?;
        match posted.transfer.peer {
            Some(peer) => self.partners[peer].wanted -= 1,
            None => self.wildcards -= 1,
        }
        Some(posted)
    }

    fn arrived(&mut self, early: Early) -> Checked<()> {
        match self.take_receive(early.peer, &early.envelope) {
            Some(receive) => self.serve(receive, early)?,
            None => self.early.push(early.envelope.tag.into(), Some(early.peer), early),
        }
        Ok(())
    }

    /// Gives each active peer a turn in each direction.
    pub fn advance(&mut self, endpoints: &mut Endpoints) -> Checked<()> {
        for index in 0..self.active.len() {
            let link = LinkId::new(self.active[index], Lane::Message);
            self.write(link, endpoints);
            let needed = self.partners[link.peer()].must_read();
            if (needed || self.wildcards > 0) && !self.read(link, endpoints)? {
                endpoints.waits.push(Wait { link, reading: true, optional: !needed });
            }
        }
        self.active.retain(|peer| {
            let partner = &mut self.partners[*peer];
            partner.active =
                partner.must_read() || self.wildcards > 0 || !partner.outbox.is_empty();
            partner.active
        });
        Ok(())
    }

    fn write(&mut self, link: LinkId, endpoints: &mut Endpoints) {
        let outbox = &mut self.partners[link.peer()].outbox;
        let Some(front) = outbox.front_mut() else { return };
        let (data, bytes) = front
            .send
            .as_ref()
            .map_or((std::ptr::null_mut(), 0), |send| (send.transfer.data, send.transfer.bytes));
        let ready = match front.send.as_ref().and_then(|send| send.transfer.progress_flags) {
            None => bytes,
            Some(progress_flags) if progress_flags.readable() > front.sent => {
                progress_flags.readable().min(bytes)
            }
            Some(progress_flags) => {
                endpoints.moved = true;
                return progress_flags.pause();
            }
        };
        endpoints.links.set_exchanging(false);
        let access =
            if endpoints.always_lends { AccessMethod::Anything } else { AccessMethod::Mapped };
        let (header, rest) = (front.envelope.header(), data.wrapping_add(front.sent));
        // SAFETY: the send's buffer has `bytes` bytes, until it is finished or its zero-copy reads
        // are revoked.
        let sent = unsafe {
            // Only a body has a receiver that is known to be reading.
            match front.envelope.parcel {
                Parcel::Body => {
                    endpoints.links.send_zero_copy(link, &header, rest, ready - front.sent, access)
                }
                _ => endpoints.links.send(link, &header, rest, ready - front.sent),
            }
        };
        match sent {
            Some(sent) => (front.sent, endpoints.moved) = (front.sent + sent, true),
            None => return endpoints.wait(link, false),
        }
        if front.sent == bytes {
            let send = outbox.pop_front().and_then(|done| done.send);
            self.finished.extend(send.map(|send| send.finished(link.peer(), false)));
        }
    }

    /// Takes from the front frame. False if nothing was there.
    fn read(&mut self, link: LinkId, endpoints: &mut Endpoints) -> Checked<bool> {
        let peer = link.peer();
        let Some(frame) = endpoints.links.front(link).map_err(|_| garbled(link))? else {
            return Ok(false);
        };
        let envelope = Envelope::parse(&frame.header)
            .filter(|parsed| parsed.epoch == self.epoch)
            .ok_or_else(|| garbled(link))?;
        let mut incoming = match self.partners[peer].incoming.take() {
            Some(incoming) if incoming.envelope == envelope => incoming,
            Some(_) => return Err(garbled(link)),
            None => Incoming { envelope, target: self.target(link, &envelope)?, received: 0 },
        };
        let (data, bytes) = match &mut incoming.target {
            Target::Receive(receive) => (receive.transfer.data, receive.transfer.bytes),
            Target::Stash(stash) => (stash.as_mut_ptr(), stash.len()),
        };
        let rest = bytes - incoming.received;
        if frame.len > rest {
            return Err(garbled(link));
        }
        // SAFETY: the target has `rest` more bytes.
        let read = unsafe {
            endpoints.links.read(
                link,
                &frame,
                data.wrapping_add(incoming.received),
                rest,
                Store::Cached,
            )
        };
        incoming.received += read;
        if let Target::Receive(Posted {
            transfer: Transfer { progress_flags: Some(progress_flags), .. },
            ..
        }) = &incoming.target
        {
            progress_flags.written(incoming.received);
        }
        let moved = read > 0 || frame.len == 0;
        endpoints.moved |= moved;
        if read < rest {
            self.partners[peer].incoming = Some(incoming);
            return Ok(moved);
        }
        match incoming.target {
            Target::Receive(receive) => self.finished.push(receive.finished(peer, true)),
            Target::Stash(_) if envelope.parcel == Parcel::Grant => {
                let partner = &mut self.partners[peer];
                let send = answered(partner.announced.take(envelope.number, None), &envelope)
                    .ok_or_else(|| garbled(link))?;
                let envelope = Envelope { parcel: Parcel::Body, ..envelope };
                partner.outbox.push_back(Outgoing { envelope, send: Some(send), sent: 0 });
            }
            Target::Stash(bytes) => self.arrived(Early { peer, envelope, bytes })?,
        }
        Ok(true)
    }

    /// Where the bytes of a new frame go.
    fn target(&mut self, link: LinkId, envelope: &Envelope) -> Checked<Target> {
        let peer = link.peer();
        match envelope.parcel {
            Parcel::Announce | Parcel::Grant => Ok(Target::Stash(Vec::new())),
            Parcel::Body => answered(self.partners[peer].granted.pop_front(), envelope)
                .map(Target::Receive)
                .ok_or_else(|| garbled(link)),
            Parcel::Eager if envelope.bytes > LARGEST_EAGER => Err(garbled(link)),
            Parcel::Eager => match self.take_receive(peer, envelope) {
                Some(mut receive) => {
                    receive.accept(peer, envelope).map(|()| Target::Receive(receive))
                }
                None => Ok(Target::Stash(vec![0; envelope.bytes])),
            },
        }
    }

    /// Lets go of every buffer, for good.
    pub fn clear(&mut self) {
        *self = Self::new(self.rank, 0, self.epoch);
    }
}
