//! One rank's links to all its peers: it hands each call to the transport that reaches the peer.
//!
//! Shared memory is called directly, since a small call over it takes a few hundred instructions.
//! [`Transport`] documents the methods.

use super::interface::{AccessMethod, Broken, Frame, LinkId, LinkState, Transport, Wait};
use super::setup::Delivery;
use super::shm::{Shm, StatusBlock};
use crate::cost::Capabilities;
use crate::reduce::{Ends, Store};
use crate::wire::Header;

pub struct Links {
    shm: Shm,
    /// Reaches the peers that share no memory with this rank.
    network: Option<Box<dyn Transport>>,
}

/// Calls a method of the transport that has the link.
macro_rules! route {
    ($links:ident.$method:ident($link:ident $(, $argument:expr)*)) => {
        match $links.shm.reaches($link) {
            true => $links.shm.$method($link $(, $argument)*),
            false => $links.network().$method($link $(, $argument)*),
        }
    };
}

impl Links {
    pub fn new(shm: Shm, network: Option<Box<dyn Transport>>) -> Self {
        Self { shm, network }
    }

    #[inline(always)]
    fn network(&mut self) -> &mut dyn Transport {
        self.network.as_deref_mut().expect("a rank has no link to itself")
    }

    #[inline]
    fn transport(&self, link: LinkId) -> &dyn Transport {
        match &self.network {
            Some(network) if !self.shm.reaches(link) && link.peer() != self.shm.rank => &**network,
            _ => &self.shm,
        }
    }

    fn each(&mut self, mut action: impl FnMut(&mut dyn Transport)) {
        action(&mut self.shm);
        self.network.iter_mut().for_each(|network| action(&mut **network));
    }

    #[inline]
    pub fn capabilities(&self, link: LinkId) -> &'static Capabilities {
        if self.shm.reaches(link) {
            self.shm.capabilities()
        } else {
            self.transport(link).capabilities()
        }
    }

    /// # Safety
    /// As [`Transport::send`].
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe { route!(self.send(link, header, data, len)) }
    }

    /// # Safety
    /// As [`Transport::send_zero_copy`].
    #[inline]
    pub unsafe fn send_zero_copy(
        &mut self,
        link: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
        access: AccessMethod,
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe { route!(self.send_zero_copy(link, header, data, len, access)) }
    }

    #[inline(always)]
    pub fn lease(&mut self, link: LinkId) -> Result<Option<Frame>, Broken> {
        route!(self.lease(link))
    }

    #[inline(always)]
    #[must_use]
    pub fn release(&mut self, link: LinkId, bytes: usize) -> bool {
        route!(self.release(link, bytes))
    }

    #[inline(always)]
    pub fn front(&mut self, link: LinkId) -> Result<Option<Frame>, Broken> {
        route!(self.front(link))
    }

    /// # Safety
    /// As [`Transport::read`].
    #[inline(always)]
    pub unsafe fn read(
        &mut self,
        link: LinkId,
        frame: &Frame,
        into: *mut u8,
        len: usize,
        store: Store,
    ) -> usize {
        // SAFETY: the caller's promise.
        unsafe { route!(self.read(link, frame, into, len, store)) }
    }

    #[inline(always)]
    pub fn progress(&mut self) {
        self.shm.progress();
        if let Some(network) = &mut self.network {
            network.progress();
        }
    }

    pub fn arm(&mut self, waits: &[Wait]) {
        self.each(|transport| transport.arm(waits));
    }

    pub fn state(&self, link: LinkId, reading: bool) -> LinkState {
        self.transport(link).state(link, reading)
    }

    pub fn last_frames(&self, link: LinkId) -> [Option<Header>; 2] {
        self.transport(link).last_frames(link)
    }

    pub fn peer_gone(&mut self, peer: usize) {
        self.each(|transport| transport.peer_gone(peer));
    }

    pub fn cancel(&mut self) {
        self.each(|transport| transport.cancel());
    }

    pub fn close(&mut self) {
        self.each(|transport| transport.close());
    }

    pub fn deliver(&mut self, delivery: Delivery) {
        match delivery {
            Delivery::Slab { peer, slab, mapping } => self.shm.adopt(peer, slab, mapping),
        }
    }

    /// Whether looking for a frame can take a system call.
    pub fn polls_slowly(&self) -> bool {
        self.network.as_ref().is_some_and(|network| !network.capabilities().polls_memory)
    }
}

/// What only links with some capability can do. [`Shm`] documents the methods.
impl Links {
    #[inline(always)]
    pub fn set_exchanging(&mut self, exchanging: bool) {
        self.shm.exchanging = exchanging;
    }

    /// # Safety
    /// As [`Shm::start_side_copy`].
    #[inline]
    pub unsafe fn start_side_copy(&mut self, ends: Ends, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.shm.start_side_copy(ends, len) }
    }

    #[inline]
    pub fn end_side_copy(&mut self) -> usize {
        self.shm.end_side_copy()
    }

    #[inline]
    pub fn is_worth_sharing(len: usize) -> bool {
        Shm::is_worth_sharing(len)
    }

    /// For links that write once for many.
    ///
    /// # Safety
    /// As [`Transport::send`].
    #[inline(always)]
    pub unsafe fn send_to_all(
        &mut self,
        links: impl Iterator<Item = LinkId> + Clone,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Result<usize, LinkId> {
        // SAFETY: the caller's promise.
        unsafe { self.shm.send_to_all(links, header, data, len) }
    }

    #[inline]
    pub fn watch(&self, link: LinkId) -> bool {
        self.shm.watch(link)
    }

    #[inline(always)]
    pub fn recheck_sandbox(&mut self) {
        self.shm.recheck_sandbox();
    }

    pub fn lead(&self) -> (&StatusBlock, bool) {
        self.shm.lead()
    }

    pub fn access_for(&self, buffers: &[*mut u8], len: usize) -> AccessMethod {
        self.shm.access_for(buffers, len)
    }

    pub fn reads_in_place(
        &self,
        peer: usize,
        data: *const u8,
        len: usize,
        access: AccessMethod,
    ) -> bool {
        self.shm.reads_in_place(peer, data, len, access)
    }

    #[inline(always)]
    pub fn expect(&mut self, link: LinkId, header: &Header, len: usize) -> Option<*const u8> {
        self.shm.expect(link, header, len)
    }

    #[inline(always)]
    pub fn release_whole(&mut self, link: LinkId) {
        self.shm.release_whole(link);
    }
}
