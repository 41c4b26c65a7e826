//! Shared memory as a [`Transport`].

use super::copies::{SMALLEST_HALVED, read_in_halves};
use super::doorbell;
use super::state::{NO_LINK, Shm};
use crate::cost::Capabilities;
use crate::reduce::{self, Store};
use crate::transport::{AccessMethod, Broken, Frame, LinkId, Transport};
use crate::wire::Header;

pub const CAPABILITIES: Capabilities = Capabilities {
    name: "shm",
    title: "shared memory",
    latency: 0.3,
    message_time: 0.1,
    bandwidth: 10_000.0,
    zero_copy_reads: true,
    writes_once_for_many: true,
    polls_memory: true,
    dials: false,
};

impl Transport for Shm {
    #[inline(always)]
    fn capabilities(&self) -> &'static Capabilities {
        &CAPABILITIES
    }

    #[inline(always)]
    unsafe fn send(
        &mut self,
        id: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Option<usize> {
        if self.links[id.0].is_none() {
            self.link(id);
        }
        let Self { links, first_pending, exchanging, side_copy, .. } = self;
        links[id.0].as_mut()?.listed(
            id,
            first_pending,
            #[inline(always)]
            // SAFETY: the caller's promise, and that made for the side copy.
            |link| unsafe { link.send(header, data, len, *exchanging, side_copy) },
        )
    }

    unsafe fn send_zero_copy(
        &mut self,
        id: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
        access: AccessMethod,
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        self.offer(id, header, data, len, access)
            .unwrap_or_else(|| unsafe { self.send(id, header, data, len) })
    }

    #[inline(always)]
    fn lease(&mut self, id: LinkId) -> Result<Option<Frame>, Broken> {
        self.link(id).peek().or_else(|_| self.zero_copy_frame(id, false))
    }

    #[inline(always)]
    fn release(&mut self, id: LinkId, bytes: usize) -> bool {
        self.with_link(id, |link| link.consume(bytes))
    }

    #[inline(always)]
    fn front(&mut self, id: LinkId) -> Result<Option<Frame>, Broken> {
        self.link(id).peek().or_else(|_| self.zero_copy_frame(id, true))
    }

    #[inline(always)]
    unsafe fn read(
        &mut self,
        id: LinkId,
        frame: &Frame,
        into: *mut u8,
        len: usize,
        store: Store,
    ) -> usize {
        let len = len.min(frame.len);
        if frame.data.is_null() {
            // SAFETY: the caller's promise.
            return unsafe { self.pull(id, into, len) };
        }
        // SAFETY: the caller's promise; the frame's bytes stay until they are released.
        unsafe {
            if len >= SMALLEST_HALVED && store == Store::Cached && self.link(id).is_streamed() {
                read_in_halves((into, frame.data), len);
            } else {
                reduce::copy(into, frame.data, len, store);
            }
        }
        if self.release(id, len) { len } else { 0 }
    }

    /// Wakes the peers that sleep on what was sent or released.
    #[inline(always)]
    fn progress(&mut self) {
        if self.first_pending == NO_LINK {
            return;
        }
        doorbell::before_ringing();
        let mut id = std::mem::replace(&mut self.first_pending, NO_LINK);
        while let Some(Some(link)) = self.links.get_mut(id.0) {
            id = link.notify();
        }
    }

    fn cancel(&mut self) {
        // Two threads that revoke at once must not wait for each other's pins.
        self.progress();
        self.revoke();
        self.end_side_copy();
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        if !self.segment.is_inherited() {
            self.cancel();
            self.note_used_rings();
        }
    }
}
