//! Point-to-point messages. All of a rank's sends and receives progress at once.
//!
//! A small message is sent at once, and kept by the receiver if it must read past it. A large one
//! is announced, and its body follows the receiver's grant, so it never blocks the link. Messages
//! with the same tag between two ranks are matched in order.
//!
//! As in a collective, a small send or receive gets its first turn as it is posted, and is kept only
//! if it does not end in that.

mod independent;

use super::autotuner::Autotuner;
use super::endpoints::{Checked, Endpoints, Mismatch, Spin, Wait, garbled};
use super::matching::MatchQueue;
use super::request::Ticket;
use super::work::{PlanKey, Transfer};
use crate::os;
use crate::reduce::{self, Store};
use crate::stats::{Counters, Series};
use crate::transport::{AccessMethod, LinkId, SMALLEST_ZERO_COPY_READ};
use crate::types::Routine;
use crate::wire::{Envelope, FrameKind, Lane};
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

pub const LARGEST_EAGER: usize = 64 << 10;
/// How many messages a link moves in one direction and one pass.
const BURST: usize = 32;
/// How many buffers of early messages are kept for the next, and the largest that is.
const SPARE_BUFFERS: usize = 64;
const LARGEST_SPARE: usize = 8 << 10;

struct Posted {
    transfer: Transfer,
    ticket: Ticket,
    /// When, if a timeline is kept. Otherwise, when a wait first saw it.
    at: Cell<Option<Instant>>,
}

struct Outgoing {
    envelope: Envelope,
    /// The send whose bytes this carries.
    send: Option<Posted>,
    sent: usize,
    access: AccessMethod,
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
    /// The numbers of the last message to it, and of the last from it that has begun to arrive.
    sends: u64,
    arrivals: u64,
    active: bool,
    /// By the logarithm of their size, whether large messages from it are faster read in place.
    autotuners: Vec<(u32, Autotuner)>,
    /// The autotuner for which the next body is timed, and the time of its grant.
    timing: Option<(usize, u64)>,
    /// Count sends and receives, and then the empty ones of each.
    series: [Option<Series>; 4],
}

pub struct Messages {
    rank: usize,
    ranks: usize,
    epoch: u16,
    counters: Arc<Counters>,
    /// Empty before the first message.
    partners: Vec<Partner>,
    /// The peers that there may be work for.
    active: Vec<usize>,
    unmatched: MatchQueue<Posted>,
    /// How many of those take any source.
    wildcards: usize,
    early: MatchQueue<Early>,
    spare: Vec<Vec<u8>>,
    /// For the engine to take.
    pub finished: Vec<Ticket>,
}

// SAFETY: the pointers lead to buffers that the executor has until a message ends.
unsafe impl Send for Messages {}

impl Transfer {
    #[inline(always)]
    fn envelope(&self, kind: FrameKind, epoch: u16, number: u64) -> Envelope {
        Envelope { kind, epoch, number, tag: self.tag, dtype: self.dtype, bytes: self.bytes }
    }

    #[inline(always)]
    fn is_small(&self) -> bool {
        self.bytes < SMALLEST_ZERO_COPY_READ && self.progress_flags.is_none()
    }
}

impl Posted {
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
    /// Counts a finished message, which this rank has `received` from `peer` or sent to it.
    #[inline(always)]
    fn count(
        &mut self,
        counters: &Counters,
        (peer, received): (usize, bool),
        bytes: usize,
        at: Option<Instant>,
    ) {
        match &self.series[usize::from(received)] {
            Some(series) if bytes > 0 => series.add(bytes as u64),
            _ => self.count_rare(counters, (peer, received), bytes as u64, at),
        }
    }

    #[cold]
    #[inline(never)]
    fn count_rare(
        &mut self,
        counters: &Counters,
        (peer, received): (usize, bool),
        bytes: u64,
        at: Option<Instant>,
    ) {
        if counters.is_tracing() {
            return counters.message(Some(peer), received, bytes, at.or_else(|| counters.now()));
        }
        let series = &mut self.series[usize::from(received) + 2 * usize::from(bytes == 0)];
        let series = series.get_or_insert_with(|| {
            let mut series = counters.series();
            counters.describe(&mut series, Routine::SendRecv, |entry| {
                entry.set_message(Some(peer), received, bytes.min(1))
            });
            series
        });
        series.add(bytes);
    }

    /// Chooses how a large message comes. It is timed if no other is ahead of it.
    fn grant(&mut self, Posted { transfer, .. }: &Posted) -> FrameKind {
        if transfer.progress_flags.is_some() || transfer.bytes == 0 {
            return FrameKind::Grant;
        }
        let size = transfer.bytes.ilog2();
        let index = self.autotuners.iter().position(|known| known.0 == size).unwrap_or_else(|| {
            self.autotuners.push((size, Autotuner::new(PlanKey::default(), transfer.bytes)));
            self.autotuners.len() - 1
        });
        if self.granted.is_empty() && self.timing.is_none() && self.incoming.is_none() {
            self.timing = Some((index, os::ticks()));
        }
        if self.autotuners[index].1.is_unusual() { FrameKind::GrantRead } else { FrameKind::Grant }
    }

    fn note_body(&mut self, bytes: usize) {
        if let Some((index, granted)) = self.timing.take() {
            let time = os::ticks().wrapping_sub(granted).saturating_mul(1 << 20);
            self.autotuners[index].1.record(time / bytes.max(1) as u64);
        }
    }

    /// Whether a message is half read, or a large one is waiting to go. The peer would be idle if that
    /// went only after the next read.
    fn has_long_work(&self) -> bool {
        self.incoming.is_some()
            || self.outbox.front().is_some_and(|front| front.envelope.kind == FrameKind::Body)
    }

    fn must_read(&self) -> bool {
        let receiving = matches!(self.incoming, Some(Incoming { target: Target::Receive(_), .. }));
        receiving || self.wanted > 0 || !self.announced.is_empty() || !self.granted.is_empty()
    }
}

/// The send or receive that was waiting, if `theirs` is about the same message.
fn answered(waiting: Option<(Envelope, Posted)>, theirs: &Envelope) -> Option<Posted> {
    let (ours, posted) = waiting?;
    (Envelope { kind: theirs.kind, ..ours } == *theirs).then_some(posted)
}

impl Messages {
    pub fn new(rank: usize, ranks: usize, epoch: u16, counters: Arc<Counters>) -> Self {
        let (partners, active, unmatched, early, spare, finished) = Default::default();
        Self {
            rank,
            ranks,
            epoch,
            counters,
            partners,
            active,
            unmatched,
            wildcards: 0,
            early,
            spare,
            finished,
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

    fn finish(&mut self, posted: &Posted, peer: usize, received: bool) {
        self.partners[peer].count(
            &self.counters,
            (peer, received),
            posted.transfer.bytes,
            posted.at.get(),
        );
        self.finished.push(posted.ticket);
    }

    /// Does a send to this rank itself, and its receive.
    #[inline(never)]
    pub fn copy(&mut self, send: &Transfer, receive: &Transfer) {
        let at = self.counters.now();
        if send.bytes > 0 {
            // SAFETY: both buffers have that many bytes.
            unsafe { receive.data.copy_from(send.data, send.bytes) };
        }
        // SAFETY: the receive has not finished.
        unsafe { receive.matched(self.rank) };
        for received in [false, true] {
            self.counters.message(None, received, send.bytes as u64, at);
        }
    }

    /// Posts a send. True if it is finished already.
    #[inline(always)]
    pub fn send(&mut self, transfer: &Transfer, ticket: Ticket, endpoints: &mut Endpoints) -> bool {
        let (Transfer { data, bytes, .. }, mut sent) = (*transfer, 0);
        let peer = transfer.peer.expect("a send has a destination");
        if let Some(partner) = self.partners.get_mut(peer)
            && partner.outbox.is_empty()
            && transfer.is_small()
        {
            let header =
                transfer.envelope(FrameKind::Eager, self.epoch, partner.sends + 1).header();
            // SAFETY: the send's buffer has `bytes` bytes.
            match unsafe {
                endpoints.links.send(LinkId::new(peer, Lane::Message), &header, data, bytes)
            } {
                Some(all) if all == bytes => {
                    partner.sends += 1;
                    partner.count(&self.counters, (peer, false), bytes, None);
                    return true;
                }
                some => sent = some.unwrap_or(0),
            }
        }
        self.keep_send(peer, transfer, ticket, sent);
        false
    }

    fn post(&mut self, transfer: &Transfer, ticket: Ticket) -> Posted {
        if self.partners.is_empty() {
            self.partners.resize_with(self.ranks, Partner::default);
        }
        Posted { transfer: *transfer, ticket, at: self.counters.now().into() }
    }

    #[inline(never)]
    fn keep_send(&mut self, peer: usize, transfer: &Transfer, ticket: Ticket, sent: usize) {
        let mut send = Some(self.post(transfer, ticket));
        let kind =
            if transfer.bytes <= LARGEST_EAGER { FrameKind::Eager } else { FrameKind::Announce };
        let envelope = transfer.envelope(kind, self.epoch, self.partners[peer].sends + 1);
        let partner = self.activate(peer);
        partner.sends += 1;
        if let Some(send) = send.take_if(|_| kind == FrameKind::Announce) {
            partner.announced.push(envelope.number, None, (envelope, send));
        }
        partner.outbox.push_back(Outgoing { envelope, send, sent, access: AccessMethod::Nothing });
    }

    /// Posts a receive. True if it is finished already.
    #[inline(always)]
    pub fn receive(
        &mut self,
        transfer: &Transfer,
        ticket: Ticket,
        spin: Spin,
        endpoints: &mut Endpoints,
    ) -> Checked<bool> {
        let Transfer { data, bytes, .. } = *transfer;
        // The next frame is this receive's if it fits, and no other message or receive is ahead.
        if let Some(peer) = transfer.peer
            && let Some(partner @ Partner { incoming: None, wanted: 0, .. }) =
                self.partners.get_mut(peer)
            && self.wildcards == 0
            && self.early.is_empty()
            && transfer.is_small()
            && let link = LinkId::new(peer, Lane::Message)
            && let header =
                transfer.envelope(FrameKind::Eager, self.epoch, partner.arrivals + 1).header()
            && let Some(from) = endpoints.expect(link, &header, (data, bytes), spin)
        {
            // SAFETY: the receive has not finished, and its buffer and the frame have `bytes` bytes.
            unsafe {
                reduce::copy(data, from, bytes, Store::Cached);
                transfer.matched(peer);
            }
            endpoints.links.release_whole(link);
            partner.arrivals += 1;
            partner.count(&self.counters, (peer, true), bytes, None);
            return Ok(true);
        }
        self.keep_receive(transfer, ticket).map(|()| false)
    }

    #[inline(never)]
    fn keep_receive(&mut self, transfer: &Transfer, ticket: Ticket) -> Checked<()> {
        let posted = self.post(transfer, ticket);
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
        if envelope.kind == FrameKind::Announce {
            let partner = self.activate(peer);
            let grant = Envelope { kind: partner.grant(&receive), ..envelope };
            partner.granted.push_back((envelope, receive));
            partner.outbox.push_back(Outgoing {
                envelope: grant,
                send: None,
                sent: 0,
                access: AccessMethod::Nothing,
            });
        } else {
            // SAFETY: the receive's buffer has as many bytes as the message.
            unsafe {
                reduce::copy(receive.transfer.data, bytes.as_ptr(), bytes.len(), Store::Cached)
            };
            self.finish(&receive, peer, true);
            if self.spare.len() < SPARE_BUFFERS && bytes.capacity() <= LARGEST_SPARE {
                self.spare.push(bytes);
            }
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

    /// Gives each active peer a turn in each direction, and another for as long as each ends a message.
    pub fn advance(&mut self, endpoints: &mut Endpoints) -> Checked<()> {
        for index in 0..self.active.len() {
            let link = LinkId::new(self.active[index], Lane::Message);
            (0..BURST).all(|_| self.write(link, endpoints));
            for _ in 0..BURST {
                let needed = self.partners[link.peer()].must_read();
                if !needed && self.wildcards == 0 {
                    break;
                } else if !self.read(link, endpoints)? {
                    endpoints.waits.push(Wait { link, reading: true, optional: !needed });
                    break;
                } else if self.partners[link.peer()].has_long_work() {
                    break;
                }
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

    /// True if it has ended what was at the front of the outbox.
    fn write(&mut self, link: LinkId, endpoints: &mut Endpoints) -> bool {
        let partner = &mut self.partners[link.peer()];
        let is_exchange =
            partner.wanted > 0 || !partner.granted.is_empty() || partner.receiving().is_some();
        let outbox = &mut partner.outbox;
        let Some(front) = outbox.front_mut() else { return false };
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
                progress_flags.pause();
                return false;
            }
        };
        endpoints.links.set_exchanging(is_exchange);
        let access = if endpoints.always_zero_copy { AccessMethod::Anything } else { front.access };
        let (header, rest) = (front.envelope.header(), data.wrapping_add(front.sent));
        // SAFETY: the send's buffer has `bytes` bytes, until it is finished or its zero-copy reads
        // are revoked.
        let sent = unsafe {
            // Only a body has a receiver that is known to be reading.
            match front.envelope.kind {
                FrameKind::Body => {
                    endpoints.links.send_zero_copy(link, &header, rest, ready - front.sent, access)
                }
                _ => endpoints.links.send(link, &header, rest, ready - front.sent),
            }
        };
        let Some(sent) = sent else {
            endpoints.wait(link, false);
            return false;
        };
        (front.sent, endpoints.moved) = (front.sent + sent, true);
        let is_whole = front.sent == bytes;
        if is_whole && let Some(send) = outbox.pop_front().and_then(|done| done.send) {
            self.finish(&send, link.peer(), false);
        }
        is_whole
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
            Target::Receive(receive) => {
                if envelope.kind == FrameKind::Body {
                    self.partners[peer].note_body(bytes);
                }
                self.finish(&receive, peer, true);
            }
            Target::Stash(_)
                if matches!(envelope.kind, FrameKind::Grant | FrameKind::GrantRead) =>
            {
                let partner = &mut self.partners[peer];
                let send = answered(partner.announced.take(envelope.number, None), &envelope)
                    .ok_or_else(|| garbled(link))?;
                let reads =
                    envelope.kind == FrameKind::GrantRead && send.transfer.progress_flags.is_none();
                let access = if reads { AccessMethod::Anything } else { AccessMethod::Mapped };
                let envelope = Envelope { kind: FrameKind::Body, ..envelope };
                partner.outbox.push_back(Outgoing { envelope, send: Some(send), sent: 0, access });
            }
            Target::Stash(bytes) => self.arrived(Early { peer, envelope, bytes })?,
        }
        Ok(true)
    }

    /// Where the bytes of a new frame go.
    fn target(&mut self, link: LinkId, envelope: &Envelope) -> Checked<Target> {
        let peer = link.peer();
        if let FrameKind::Eager | FrameKind::Announce = envelope.kind {
            self.partners[peer].arrivals = envelope.number;
        }
        match envelope.kind {
            FrameKind::Announce | FrameKind::Grant | FrameKind::GrantRead => {
                Ok(Target::Stash(Vec::new()))
            }
            FrameKind::Body => answered(self.partners[peer].granted.pop_front(), envelope)
                .map(Target::Receive)
                .ok_or_else(|| garbled(link)),
            FrameKind::Eager if envelope.bytes > LARGEST_EAGER => Err(garbled(link)),
            FrameKind::Eager => match self.take_receive(peer, envelope) {
                Some(mut receive) => {
                    receive.accept(peer, envelope).map(|()| Target::Receive(receive))
                }
                None => {
                    let mut stash = self.spare.pop().unwrap_or_default();
                    stash.resize(envelope.bytes, 0);
                    Ok(Target::Stash(stash))
                }
            },
        }
    }

    /// Lets go of every buffer, for good.
    pub fn clear(&mut self) {
        *self = Self::new(self.rank, 0, self.epoch, self.counters.clone());
    }
}
