//! One step of a schedule over one contiguous piece of memory, advanced a frame at a time.

use super::endpoints::{Checked, Endpoints, Mismatch, garbled};
use super::program::Bases;
use crate::reduce::{self, Reducer, Source, Store};
use crate::transport::{AccessMethod, Frame, LinkId, Links};
use crate::wire::{Fingerprint, Lane};

/// The most bytes that a step handles in one turn when no link limits it. Steps that read the same
/// input then move together, and find it in the cache.
const TURN_BYTES: usize = 128 << 10;
/// The `done` of a finished task, and the `sent` of a finished port.
pub const FINISHED: usize = usize::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Send,
    /// A send with a choice of protocol. If `shared`, it can be written once for all its peers in
    /// shared memory. If `lendable`, they can read it where it lies, which is better still.
    BulkSend {
        shared: bool,
        lendable: bool,
    },
    Copy,
    Fold {
        into_partial: bool,
    },
}

/// How a send reaches its peers in shared memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Staged,
    Shared,
    Lent(AccessMethod),
}

/// A place in the buffers of whichever call a task is run for.
#[derive(Clone, Copy, Default)]
pub struct Home {
    pub base: u8,
    pub offset: usize,
}

impl Home {
    #[inline(always)]
    pub fn address(self, bases: &Bases) -> *mut u8 {
        bases[usize::from(self.base) % bases.len()].wrapping_add(self.offset)
    }
}

/// A destination of a send, or an operand.
#[derive(Clone, Copy)]
pub struct Port {
    /// `None` for a local operand.
    pub peer: Option<usize>,
    pub home: Home,
    pub data: *const u8,
    /// Bytes in one of a fold's elements here.
    pub width: usize,
    pub partial: bool,
    pub sent: usize,
}

pub struct Task {
    pub kind: Kind,
    pub home: Home,
    /// What a send reads, or what the others write.
    pub data: *mut u8,
    /// Bytes in one unit of `total` and `done`: an element for a fold, otherwise a byte.
    pub unit: usize,
    pub total: usize,
    /// For a send, what every peer has been sent.
    pub done: usize,
    pub ports: std::ops::Range<usize>,
    /// The send that must have read each byte before this task overwrites it.
    pub trails: Option<usize>,
    pub store: Store,
    pub call: Fingerprint,
}

/// What folds reuse from call to call.
#[derive(Default)]
pub struct Workbench {
    sources: Vec<Source>,
    /// For each peer, the start of an element that the end of a frame has cut in two.
    carries: Vec<Vec<u8>>,
    /// The bytes of all carries.
    carried: usize,
}

#[inline]
pub fn link_to(peer: usize) -> LinkId {
    LinkId::new(peer, Lane::Collective)
}

impl Task {
    pub fn is_fold(&self) -> bool {
        matches!(self.kind, Kind::Fold { .. })
    }

    #[inline(always)]
    fn check(&self, peer: usize, frame: &Frame) -> Checked<()> {
        #[cold]
        fn compare(peer: usize, ours: Fingerprint, theirs: Fingerprint) -> Checked<()> {
            if ours.matches(theirs) {
                return Ok(());
            }
            Err(Box::new(Mismatch::Call { peer, ours, theirs }))
        }
        let (ours, theirs) = (self.call.0, frame.header);
        if (ours[0] ^ theirs[0]) | (ours[1] ^ theirs[1]) | (ours[2] ^ theirs[2]) != 0 {
            return compare(peer, self.call, Fingerprint(theirs));
        }
        Ok(())
    }

    #[inline(always)]
    fn advance(&mut self, units: usize, endpoints: &mut Endpoints) {
        self.done += units;
        if self.done == self.total {
            self.done = FINISHED;
        }
        endpoints.moved = true;
    }

    #[inline(always)]
    pub fn send(&mut self, ports: &mut [Port], endpoints: &mut Endpoints) {
        self.send_each(ports, endpoints, Protocol::Staged);
    }

    /// `own` is this rank, whose hold stands for the staging that shared sends use.
    #[inline(never)]
    pub fn send_bulk(
        &mut self,
        ports: &mut [Port],
        endpoints: &mut Endpoints,
        own: usize,
        access: AccessMethod,
    ) {
        let Kind::BulkSend { shared, lendable } = self.kind else { return };
        let links = &endpoints.links;
        let mut near = (ports.iter().filter_map(|port| port.peer))
            .filter(|peer| links.capabilities(link_to(*peer)).writes_once_for_many);
        let protocol = if lendable
            && (!shared
                || near.all(|peer| links.reads_in_place(peer, self.data, self.total, access)))
        {
            Protocol::Lent(access)
        } else {
            self.send_shared(ports, endpoints, own);
            Protocol::Shared
        };
        self.send_each(ports, endpoints, protocol);
    }

    #[inline(always)]
    fn send_each(&mut self, ports: &mut [Port], endpoints: &mut Endpoints, protocol: Protocol) {
        let shared = protocol == Protocol::Shared;
        self.done = FINISHED;
        for port in ports.iter_mut().filter(|port| port.sent != FINISHED) {
            let Some(peer) = port.peer else { continue };
            let link = link_to(peer);
            if !(endpoints.is_held(peer, false)
                || shared && endpoints.links.capabilities(link).writes_once_for_many)
            {
                let (rest, len) = (self.data.wrapping_add(port.sent), self.total - port.sent);
                // SAFETY: the task's buffer has `total` bytes. Nothing writes those of a lendable
                // task before it is finished, and an engine that gives up revokes its zero-copy
                // reads.
                let sent = unsafe {
                    match protocol {
                        Protocol::Lent(access) => {
                            endpoints.links.send_zero_copy(link, &self.call.0, rest, len, access)
                        }
                        _ => endpoints.links.send(link, &self.call.0, rest, len),
                    }
                };
                match sent {
                    Some(sent) if port.sent + sent == self.total => {
                        (port.sent, endpoints.moved) = (FINISHED, true);
                        continue;
                    }
                    Some(sent) => (port.sent, endpoints.moved) = (port.sent + sent, true),
                    None => endpoints.wait(link, false),
                }
            }
            endpoints.hold(peer, false);
            self.done = self.done.min(port.sent);
        }
    }

    /// The ports in shared memory come first, and move together.
    fn send_shared(&mut self, ports: &mut [Port], endpoints: &mut Endpoints, own: usize) {
        let sharing = ports.partition_point(|port| {
            port.peer.is_some_and(|peer| {
                endpoints.links.capabilities(link_to(peer)).writes_once_for_many
            })
        });
        let ports = &mut ports[..sharing];
        let mut sent = ports[0].sent;
        if sent == FINISHED {
            return;
        }
        let peers = ports.iter().filter_map(|port| port.peer);
        if !peers.clone().chain([own]).any(|peer| endpoints.is_held(peer, false)) {
            let rest = self.data.wrapping_add(sent);
            // SAFETY: the task's buffer has `total` bytes.
            match unsafe {
                endpoints.links.send_to_all(
                    peers.map(link_to),
                    &self.call.0,
                    rest,
                    self.total - sent,
                )
            } {
                Ok(more) => {
                    sent = if sent + more == self.total { FINISHED } else { sent + more };
                    ports.iter_mut().for_each(|port| port.sent = sent);
                    endpoints.moved = true;
                }
                Err(full) => endpoints.wait(full, false),
            }
        }
        if sent != FINISHED {
            endpoints.hold(own, false);
        }
    }

    /// `limit` is how many units may be written now.
    #[inline(always)]
    pub fn copy(&mut self, from: &Port, limit: usize, endpoints: &mut Endpoints) -> Checked<()> {
        let into = self.data.wrapping_add(self.done);
        let may_move = limit > 0 || self.total == 0;
        let Some(peer) = from.peer else {
            if may_move {
                let bytes = limit.min(TURN_BYTES);
                // SAFETY: both buffers have `total` bytes, and a copy onto itself is never opened.
                unsafe { reduce::copy(into, from.data.wrapping_add(self.done), bytes, self.store) };
                self.advance(bytes, endpoints);
            }
            return Ok(());
        };
        let link = link_to(peer);
        if may_move && !endpoints.is_held(peer, true) {
            match endpoints.links.front(link).map_err(|_| garbled(link))? {
                Some(frame) => {
                    self.check(peer, &frame)?;
                    // SAFETY: `limit` bytes remain in the task's buffer.
                    match unsafe { endpoints.links.read(link, &frame, into, limit, self.store) } {
                        0 if frame.len > 0 && self.total > 0 => endpoints.wait(link, true),
                        bytes => self.advance(bytes, endpoints),
                    }
                }
                None => endpoints.wait(link, true),
            }
        }
        if self.done != FINISHED {
            endpoints.hold(peer, true);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn fold(
        &mut self,
        ports: &[Port],
        limit: usize,
        reducer: &Reducer,
        bench: &mut Workbench,
        endpoints: &mut Endpoints,
    ) -> Checked<()> {
        let mut count = limit.min(TURN_BYTES);
        let mut ready = true;
        bench.sources.clear();
        for port in ports {
            let mut data = port.data.wrapping_add(self.done * port.width);
            if let Some(peer) = port.peer {
                let arrived = if endpoints.is_held(peer, true) {
                    None
                } else {
                    self.operand(peer, port.width, bench, endpoints)?
                };
                match arrived {
                    Some((start, bytes)) if bytes < count * port.width => {
                        (data, count) = (start, bytes / port.width)
                    }
                    Some((start, _)) => data = start,
                    None => ready = false,
                }
            }
            bench.sources.push(Source { data, partial: port.partial });
        }
        if ready && (count > 0 || self.total == 0) {
            let into_partial = self.kind == Kind::Fold { into_partial: true };
            if count > 0 {
                let into = self.data.wrapping_add(self.done * self.unit);
                // SAFETY: every source, and the task's buffer, has `count` more elements; the
                // schedule lets the buffer overlap only a source that is exactly the same.
                unsafe { reducer.fold(into, into_partial, &bench.sources, count, self.store) };
            }
            for port in ports {
                match port.peer {
                    Some(peer) if bench.is_carrying(peer) => bench.drop_carry(peer),
                    // A revoked operand never comes again, so the task waits to hear why.
                    Some(peer) if !endpoints.links.release(link_to(peer), count * port.width) => {
                        endpoints.wait(link_to(peer), true);
                        ready = false;
                    }
                    _ => {}
                }
            }
            if ready {
                self.advance(count, endpoints);
            }
        }
        if self.done != FINISHED {
            ports.iter().filter_map(|port| port.peer).for_each(|peer| endpoints.hold(peer, true));
        }
        Ok(())
    }

    /// The bytes that have come from `peer`, once they hold a whole element.
    #[inline(always)]
    fn operand(
        &self,
        peer: usize,
        width: usize,
        bench: &mut Workbench,
        endpoints: &mut Endpoints,
    ) -> Checked<Option<(*const u8, usize)>> {
        if bench.is_carrying(peer) && bench.carries[peer].len() == width {
            return Ok(Some((bench.carries[peer].as_ptr(), width)));
        }
        let link = link_to(peer);
        let Some(frame) = endpoints.links.lease(link).map_err(|_| garbled(link))? else {
            endpoints.wait(link, true);
            return Ok(None);
        };
        self.check(peer, &frame)?;
        if (frame.len >= width || self.total == 0) && !bench.is_carrying(peer) {
            return Ok(Some((frame.data, frame.len)));
        }
        bench.carry(peer, width, &frame, &mut endpoints.links);
        endpoints.moved = true;
        Ok(None)
    }
}

impl Workbench {
    #[inline(always)]
    fn is_carrying(&self, peer: usize) -> bool {
        self.carried > 0 && self.carries.get(peer).is_some_and(|carry| !carry.is_empty())
    }

    #[cold]
    fn carry(&mut self, peer: usize, width: usize, frame: &Frame, links: &mut Links) {
        self.carries.resize_with(self.carries.len().max(peer + 1), Vec::new);
        let carry = &mut self.carries[peer];
        let bytes = frame.len.min(width - carry.len());
        carry.reserve_exact(width - carry.len());
        // SAFETY: the frame shows `len` bytes until it is consumed, and the carry has room for them.
        // No reference is made to the frame, which another process can write.
        unsafe {
            carry.as_mut_ptr().add(carry.len()).copy_from_nonoverlapping(frame.data, bytes);
            carry.set_len(carry.len() + bytes);
        }
        self.carried += bytes;
        if !links.release(link_to(peer), bytes) {
            self.drop_carry(peer);
        }
    }

    #[cold]
    fn drop_carry(&mut self, peer: usize) {
        self.carried -= self.carries[peer].len();
        self.carries[peer].clear();
    }
}
