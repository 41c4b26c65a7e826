//! One step of a program over one piece of memory, advanced a frame at a time.

use super::binding::{Binding, Piece};
use super::endpoints::{Checked, Endpoints, Mismatch, Spin, garbled};
use super::program::{Kind, Port, Program, Step};
use crate::reduce::{self, Source, Store};
use crate::schedule::Buffer;
use crate::transport::{AccessMethod, Frame, LinkId, Links};
use crate::wire::Fingerprint;
use std::ops::Range;

/// The most bytes that a step handles in one turn when no link limits it. Steps that read the same
/// input then move together, and find it in the cache.
const TURN_BYTES: usize = 128 << 10;

#[derive(Clone)]
pub struct Task {
    /// The number of its step.
    pub step: usize,
    pub piece: Piece,
    pub call: Fingerprint,
    /// What a send reads, or what the others write.
    pub data: *mut u8,
    pub bytes: usize,
    pub done: usize,
    pub is_finished: bool,
    /// The one link that it serves, if a send to several goes to each on its own.
    pub link: Option<LinkId>,
    pub access: AccessMethod,
    pub store: Store,
    /// Among these are the tasks that must have sent each byte before this one overwrites it.
    pub trails: Range<usize>,
}

/// What folds reuse from call to call.
#[derive(Default)]
pub struct Workbench {
    pub sources: Vec<Source>,
    /// For each peer, the start of an element that the end of a frame has cut in two.
    carries: Vec<Vec<u8>>,
    /// The bytes of all carries.
    carried: usize,
}

/// What a turn works with.
pub struct Turn<'a> {
    pub program: &'a Program,
    pub binding: &'a Binding,
    pub bench: &'a mut Workbench,
    pub endpoints: &'a mut Endpoints,
    pub spin: Spin,
}

impl Turn<'_> {
    /// A copy for a function that is not inlined, so that this one can stay in registers.
    #[inline(always)]
    pub fn reborrow(&mut self) -> Turn<'_> {
        Turn { bench: self.bench, endpoints: self.endpoints, ..*self }
    }
}

impl Task {
    /// Moves what can be moved now, as far as the first `writable` bytes. If that is not all, it keeps
    /// later tasks off its links for the rest of the pass.
    #[inline(always)]
    pub fn turn<const EVEN: bool>(&mut self, writable: usize, turn: &mut Turn) -> Checked<()> {
        let (step, limit) = (&turn.program.steps[self.step], self.bytes.min(writable) - self.done);
        let moved = match (&step.kind, self.link) {
            (&Kind::Send(link), _) | (Kind::SendToAll(_), Some(link)) => {
                self.send(link, turn.endpoints)
            }
            (Kind::SendToAll(links), None) => self.send_to_all(links, turn.endpoints),
            _ if limit == 0 && self.bytes > 0 => None,
            (&Kind::Receive(link), _) => self.receive(link, limit, turn.endpoints)?,
            (Kind::Copy(from), _) => {
                Some(self.copy(turn.binding.address::<EVEN>(turn.program, from, self.piece), limit))
            }
            (Kind::Fold(ports), _) => self.fold::<EVEN>(step, ports, limit, turn)?,
        };
        let endpoints = &mut *turn.endpoints;
        if let Some(moved) = moved {
            (self.done, endpoints.moved) = (self.done + moved, true);
            self.is_finished = self.done == self.bytes;
        }
        match (&step.kind, self.link) {
            _ if self.is_finished => {}
            (&Kind::Send(link), _) | (Kind::SendToAll(_), Some(link)) => {
                endpoints.hold(link, false)
            }
            (Kind::SendToAll(links), None) => {
                links.iter().for_each(|link| endpoints.hold(*link, false));
                endpoints.hold_common();
            }
            (&Kind::Receive(link), _) => endpoints.hold(link, true),
            (Kind::Fold(ports), _) => {
                ports.iter().flat_map(|port| port.link).for_each(|link| endpoints.hold(link, true))
            }
            (Kind::Copy(_), _) => {}
        }
        Ok(())
    }

    #[inline(always)]
    fn check(&self, link: LinkId, frame: &Frame) -> Checked<()> {
        let (ours, theirs) = (self.call, Fingerprint(frame.header));
        if (0..3).all(|word| ours.0[word] == theirs.0[word]) || ours.matches(theirs) {
            return Ok(());
        }
        Err(Box::new(Mismatch::Call { peer: link.peer(), ours, theirs }))
    }

    #[inline]
    fn send(&self, link: LinkId, endpoints: &mut Endpoints) -> Option<usize> {
        if endpoints.is_held(link, false) {
            return None;
        }
        let (header, rest, len) =
            (&self.call.0, self.data.wrapping_add(self.done), self.bytes - self.done);
        // SAFETY: the task's buffer has that many bytes. If a peer may read them in place, nothing
        // writes them before the task is finished, and an engine that gives up cancels its sends.
        let sent = unsafe {
            match self.access {
                AccessMethod::Nothing => endpoints.links.send(link, header, rest, len),
                access => endpoints.links.send_zero_copy(link, header, rest, len, access),
            }
        };
        if sent.is_none() {
            endpoints.wait(link, false);
        }
        sent
    }

    fn send_to_all(&self, links: &[LinkId], endpoints: &mut Endpoints) -> Option<usize> {
        if endpoints.is_common_held() || links.iter().any(|link| endpoints.is_held(*link, false)) {
            return None;
        }
        let (rest, len) = (self.data.wrapping_add(self.done), self.bytes - self.done);
        // SAFETY: the task's buffer has that many bytes.
        let sent =
            unsafe { endpoints.links.send_to_all(links.iter().copied(), &self.call.0, rest, len) };
        sent.inspect_err(|full| endpoints.wait(*full, false)).ok()
    }

    #[inline]
    fn receive(
        &self,
        link: LinkId,
        limit: usize,
        endpoints: &mut Endpoints,
    ) -> Checked<Option<usize>> {
        if endpoints.is_held(link, true) {
            return Ok(None);
        }
        if let Some(frame) = endpoints.links.front(link).map_err(|_| garbled(link))? {
            self.check(link, &frame)?;
            let into = self.data.wrapping_add(self.done);
            // SAFETY: `limit` bytes remain in the task's buffer.
            let read = unsafe { endpoints.links.read(link, &frame, into, limit, self.store) };
            if read > 0 || frame.len == 0 || limit == 0 {
                return Ok(Some(read));
            }
        }
        endpoints.wait(link, true);
        Ok(None)
    }

    fn copy(&self, from: *const u8, limit: usize) -> usize {
        if from == self.data {
            return limit;
        }
        let (from, into) = (from.wrapping_add(self.done), self.data.wrapping_add(self.done));
        // SAFETY: both buffers have `limit` more bytes, and they overlap only if they are the same.
        unsafe { reduce::copy(into, from, limit.min(TURN_BYTES), self.store) };
        limit.min(TURN_BYTES)
    }

    #[inline]
    fn fold<const EVEN: bool>(
        &self,
        step: &Step,
        ports: &[Port],
        limit: usize,
        Turn { program, binding, bench, endpoints, .. }: &mut Turn,
    ) -> Checked<Option<usize>> {
        let (first, mut is_ready) = (self.done / step.region.width, true);
        let mut count = (limit / step.region.width).min(TURN_BYTES);
        bench.sources.clear();
        for &Port { link, ref region, partial } in ports {
            let data = match link {
                None => {
                    let start = binding.address::<EVEN>(program, region, self.piece);
                    Some(start.wrapping_add(first * region.width).cast_const())
                }
                Some(link) => {
                    self.operand(link, region.width, bench, endpoints)?.map(|(data, bytes)| {
                        if bytes < count * region.width {
                            count = bytes / region.width;
                        }
                        data
                    })
                }
            };
            is_ready &= data.is_some();
            bench.sources.extend(data.map(|data| Source { data, partial }));
        }
        if !is_ready || (count == 0 && self.bytes > 0) {
            return Ok(None);
        }
        if count > 0 {
            let reducer = program.reducer.as_ref().expect("only a reduction folds");
            let (into, into_partial) =
                (self.data.wrapping_add(self.done), step.region.span.buffer == Buffer::Partial);
            // SAFETY: every source, and the task's buffer, has `count` more elements; the schedule
            // lets the buffer overlap only a source that is exactly the same.
            unsafe { reducer.fold(into, into_partial, &bench.sources, count, self.store) };
        }
        for port in ports {
            let Some(link) = port.link else { continue };
            if bench.is_carrying(link.peer()) {
                bench.drop_carry(link.peer());
            } else if !endpoints.links.release(link, count * port.region.width) {
                // A cancelled operand never comes again, so the task waits to hear why.
                endpoints.wait(link, true);
                is_ready = false;
            }
        }
        Ok(is_ready.then_some(count * step.region.width))
    }

    /// The bytes that have come over `link`, once they hold a whole element.
    #[inline(always)]
    fn operand(
        &self,
        link: LinkId,
        width: usize,
        bench: &mut Workbench,
        endpoints: &mut Endpoints,
    ) -> Checked<Option<(*const u8, usize)>> {
        let (peer, is_carrying) = (link.peer(), bench.is_carrying(link.peer()));
        if endpoints.is_held(link, true) {
            return Ok(None);
        }
        if is_carrying && bench.carries[peer].len() == width {
            return Ok(Some((bench.carries[peer].as_ptr(), width)));
        }
        let Some(frame) = endpoints.links.lease(link).map_err(|_| garbled(link))? else {
            endpoints.wait(link, true);
            return Ok(None);
        };
        self.check(link, &frame)?;
        if (frame.len >= width || self.bytes == 0) && !is_carrying {
            return Ok(Some((frame.data, frame.len)));
        }
        bench.carry(link, width, &frame, &mut endpoints.links);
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
    fn carry(&mut self, link: LinkId, width: usize, frame: &Frame, links: &mut Links) {
        self.carries.resize_with(self.carries.len().max(link.peer() + 1), Vec::new);
        let carry = &mut self.carries[link.peer()];
        let bytes = frame.len.min(width - carry.len());
        carry.reserve_exact(width - carry.len());
        // SAFETY: the frame shows `len` bytes until it is released, and the carry has room for them.
        // No reference is made to the frame, which another process can write.
        unsafe {
            carry.as_mut_ptr().add(carry.len()).copy_from_nonoverlapping(frame.data, bytes);
            carry.set_len(carry.len() + bytes);
        }
        self.carried += bytes;
        if !links.release(link, bytes) {
            self.drop_carry(link.peer());
        }
    }

    #[cold]
    fn drop_carry(&mut self, peer: usize) {
        self.carried -= self.carries[peer].len();
        self.carries[peer].clear();
    }
}
