//! A zero-copy read: a frame that only says where its bytes lie in the sender's memory.
//!
//! A link has one zero-copy read out at a time. The reader answers with the number of bytes that it
//! took, and whatever it could not reach is staged. So no failure to map or read is ever an error.
//!
//! A read has at most 16 MiB, so that the sender sees progress within its timeout. The frame gives
//! one of these:
//!
//! - an address, if the reader is in the same process;
//! - a slab of `os::heap` and an offset. The slab's descriptor is offered over the control plane at
//!   the first read;
//! - an address and a token, for `process_vm_readv`. The reader reads the sender's random token
//!   with the bytes, since a PID may name another process.

use super::arena::Heaps;
use super::link::ShmLink;
use super::peers::{Neighbour, Peer};
use super::state::Shm;
use super::status_block::StatusBlock;
use crate::os::heap::{self, MOST_SLABS};
use crate::os::memory::{self, Mapping};
use crate::transport::{AccessMethod, Broken, Frame, LinkId};
use crate::wire::Header;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Less is one frame, and staging is done before a reader's answer could be back.
pub const SMALLEST_ZERO_COPY_READ: usize = (8 << 10) + 1;
/// Below this, the system call costs more than the copy that it saves.
const SMALLEST_PULL: usize = 32 << 10;
/// A sender sees no progress during a zero-copy read, and would count a longer one towards its
/// timeout.
const LARGEST_ZERO_COPY_READ: usize = 16 << 20;
/// What a reader takes in one turn.
const TURN_BYTES: usize = 256 << 10;

/// The first word of a zero-copy read's cell says how to reach its bytes, and the others where they
/// are.
const BY_ADDRESS: u64 = 0;
const BY_SLAB: u64 = 1;
const BY_PULL: u64 = 2;

impl Shm {
    /// Must be called when a thread takes the links up. Its seccomp filter may not be the last one's.
    #[inline(always)]
    pub fn recheck_sandbox(&mut self) {
        if let Some(permission) = &mut self.peers.pulling {
            permission.expire();
        }
    }

    /// Takes the mapping of a slab that `peer` has offered.
    pub fn adopt(&mut self, peer: usize, slab: usize, mapping: Arc<Mapping>) {
        if let Some(heaps) = self.heaps(peer).filter(|_| slab < MOST_SLABS) {
            let slabs = &mut *heaps.slabs.lock();
            slabs.resize(slabs.len().max(slab + 1), None);
            slabs[slab].get_or_insert(mapping);
        }
    }

    fn heaps(&self, peer: usize) -> Option<&Heaps> {
        Some(self.segment.slots()?.heaps((*self.local_ranks.get(peer)?)?))
    }

    /// Where a slab of `peer` is mapped, and its size.
    fn slab(&mut self, peer: usize, slab: usize) -> Option<(*const u8, usize)> {
        if !matches!(self.peers.each[peer].slabs.get(slab), Some(Some(_))) {
            let slabs = self.heaps(peer)?.slabs.lock().clone();
            self.peers.each[peer].slabs = slabs;
        }
        let mapping = self.peers.each[peer].slabs.get(slab)?.as_ref()?;
        Some((mapping.base().cast_const(), mapping.size()))
    }

    /// The status block of the rank that decides for this host what is read in place, and whether it is this
    /// one.
    pub fn lead(&self) -> (&StatusBlock, bool) {
        (self.segment.status_block(0), self.local_rank == 0)
    }

    /// The least access by which some peer reads pieces of `len` bytes of one of `buffers` in place.
    pub fn access_for(&self, buffers: &[*mut u8], len: usize) -> AccessMethod {
        let is_mapped = |start: &*mut u8| heap::find(*start, 1).is_some();
        if self.peers.has_threads || buffers.iter().any(is_mapped) {
            AccessMethod::Mapped
        } else if self.peers.pulling.is_some() && len >= SMALLEST_PULL {
            AccessMethod::Anything
        } else {
            AccessMethod::Nothing
        }
    }

    /// Whether `peer` would read this buffer in place. The answer holds while a call has the buffer.
    pub fn reads_in_place(
        &self,
        peer: usize,
        data: *const u8,
        len: usize,
        access: AccessMethod,
    ) -> bool {
        let pull = access == AccessMethod::Anything;
        match self.peers.each[peer].neighbour.filter(|_| access != AccessMethod::Nothing) {
            None => false,
            Some(Neighbour::Thread) => true,
            Some(Neighbour::Process(pid)) => {
                heap::find(data, len).is_some() || (pull && pid.is_some() && len >= SMALLEST_PULL)
            }
        }
    }

    /// Starts or goes on with a zero-copy read of `data`, and gives what the send then returns. `None`
    /// if the bytes are to be staged.
    pub(super) fn offer(
        &mut self,
        id: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
        access: AccessMethod,
    ) -> Option<Option<usize>> {
        let link = self.link(id);
        if link.awaits_reader() {
            let Some(([way, _, slab, _], offered, taken)) = link.settle() else {
                return Some(None);
            };
            let peer = &mut self.peers.each[id.peer()];
            peer.learn(way, taken == offered);
            if let Some(heaps) = self.heaps(id.peer()).filter(|_| way == BY_SLAB && taken > 0) {
                heaps.has_read.fetch_or(1 << slab, Relaxed);
            }
            return (taken > 0).then_some(Some(taken));
        }
        if link.has_cell() {
            let terms = self.terms(id.peer(), data, len, access)?;
            self.with_link(id, |link| link.offer(header, len.min(LARGEST_ZERO_COPY_READ), &terms));
        }
        Some(None)
    }

    fn terms(
        &mut self,
        peer: usize,
        data: *const u8,
        len: usize,
        access: AccessMethod,
    ) -> Option<[u64; 4]> {
        if access == AccessMethod::Nothing || len < SMALLEST_ZERO_COPY_READ {
            return None;
        }
        let has_read = self.heaps(peer)?.has_read.load(Relaxed);
        let known = &mut self.peers.each[peer];
        let address = data.expose_provenance() as u64;
        let Neighbour::Process(pid) = known.neighbour? else {
            return Some([BY_ADDRESS, address, 0, 0]);
        };
        if let Some(heap::Allocation { slab, offset }) = heap::find(data, len) {
            if (known.offered | has_read) & 1 << slab == 0 {
                known.offered |= 1 << slab;
                self.control.offer_slab(peer, slab);
                (known.shunned, known.failures) = (4, 0);
            }
            let ready = known.shunned == 0;
            known.shunned = known.shunned.saturating_sub(1);
            return ready.then_some([BY_SLAB, offset as u64, slab as u64, 0]);
        }
        if access != AccessMethod::Anything
            || pid.is_none()
            || known.cannot_pull
            || len < SMALLEST_PULL
        {
            return None;
        }
        let [place, value] = self.segment.slots()?.region.token()?;
        Some([BY_PULL, address, place, value])
    }

    /// Shows the front frame, which is a zero-copy read or is broken. If it must be pulled, its
    /// `data` is null; that is only for a caller that is `copying`.
    #[inline(never)]
    pub(super) fn zero_copy_frame(
        &mut self,
        id: LinkId,
        copying: bool,
    ) -> Result<Option<Frame>, Broken> {
        let Some(zero_copy_read) = self.with_link(id, ShmLink::zero_copy_read)? else {
            return Ok(None);
        };
        let [way, start, slab, _] = zero_copy_read.terms.map(|word| word as usize);
        let base = match (way as u64, self.peers.each[id.peer()].neighbour) {
            (BY_ADDRESS, Some(Neighbour::Thread)) => {
                self.with_link(id, ShmLink::pin).then(|| std::ptr::with_exposed_provenance(start))
            }
            (BY_SLAB, _) => match self.slab(id.peer(), slab) {
                Some((_, size)) if zero_copy_read.len > size.saturating_sub(start) => {
                    return Err(Broken);
                }
                slab => slab.map(|(base, _)| base.wrapping_add(start)),
            },
            (BY_PULL, Some(Neighbour::Process(Some(_)))) if copying => Some(std::ptr::null()),
            (BY_ADDRESS | BY_PULL, _) => None,
            _ => return Err(Broken),
        };
        let Some(base) = base else {
            self.with_link(id, ShmLink::finish_read);
            return Ok(None);
        };
        let data =
            if way as u64 == BY_PULL { base } else { base.wrapping_add(zero_copy_read.taken) };
        Ok(Some(Frame {
            header: zero_copy_read.header,
            data,
            len: (zero_copy_read.len - zero_copy_read.taken).min(TURN_BYTES),
        }))
    }

    /// Has the kernel copy `len` bytes of the zero-copy read that [`zero_copy_frame`](Self::zero_copy_frame) has just
    /// shown.
    ///
    /// # Safety
    /// `into` is writable for `len` bytes.
    pub(super) unsafe fn pull(&mut self, id: LinkId, into: *mut u8, len: usize) -> usize {
        let (Ok(Some(zero_copy_read)), Some(Neighbour::Process(Some(pid)))) =
            (self.with_link(id, ShmLink::zero_copy_read), self.peers.each[id.peer()].neighbour)
        else {
            return 0;
        };
        let ([_, start, place, value], mut token) = (zero_copy_read.terms, 0u64);
        let from = (start as usize).wrapping_add(zero_copy_read.taken);
        let pieces = [((&raw mut token).cast(), place as usize, 8), (into, from, len)];
        let is_safe = self.peers.pulling.as_mut().is_some_and(|pulling| pulling.check(pid));
        // SAFETY: the token has 8 bytes, and the caller vouches for the rest.
        if is_safe && unsafe { memory::read_process(pid, pieces) } && token == value {
            return if self.with_link(id, |link| link.consume(len)) { len } else { 0 };
        }
        self.with_link(id, ShmLink::finish_read);
        0
    }

    /// Ends every zero-copy read of this rank, for good. Its buffers may then be changed and freed.
    pub(super) fn revoke(&mut self) {
        self.segment.status_block(self.local_rank).revoke().announce();
        for (id, link) in self.links.iter().enumerate() {
            if let Some(link) = link
                && self.peers.each[LinkId(id).peer()].neighbour == Some(Neighbour::Thread)
            {
                link.wait_until_unpinned();
            }
        }
    }
}

impl Peer {
    fn learn(&mut self, way: u64, whole: bool) {
        match (way, whole) {
            (_, true) => self.failures = 0,
            (BY_PULL, false) => self.cannot_pull = true,
            // Most often the offer is still on its way. If it never comes, the tries grow rare.
            (_, false) => {
                self.failures = (self.failures + 1).min(14);
                self.shunned = 4 << self.failures;
            }
        }
    }
}
