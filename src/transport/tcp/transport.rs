//! One rank's TCP links.

use super::link::TcpLink;
use super::socket::DataSocket;
use crate::cost::Capabilities;
use crate::reduce::Store;
use crate::transport::{Broken, ControlPlane, Frame, LinkId, LinkState, Setup, Transport, Wait};
use crate::wire::Header;
use std::sync::Arc;

pub const CAPABILITIES: Capabilities = Capabilities {
    name: "tcp",
    title: "TCP",
    latency: 20.0,
    message_time: 4.0,
    bandwidth: 3_000.0,
    zero_copy_reads: false,
    writes_once_for_many: false,
    polls_memory: false,
};
pub const LOOPBACK: Capabilities = Capabilities { latency: 5.0, ..CAPABILITIES };

/// When the bytes go straight to their destination, a larger read-ahead would cost more to copy
/// than the system call that it saves.
const SHORT_READ_AHEAD: usize = 16 << 10;

pub struct Tcp {
    links: Vec<TcpLink>,
    control: Arc<dyn ControlPlane>,
}

fn read_ahead(ranks: usize, budget: usize) -> usize {
    (budget / ranks).min(budget / 16).max(4096)
}

impl Tcp {
    pub fn new(setup: &Setup) -> Self {
        let ranks = setup.local_ranks.len();
        let link = |_| TcpLink::new(read_ahead(ranks, setup.settings.staging_size));
        Self { links: (0..2 * ranks).map(link).collect(), control: setup.control.clone() }
    }

    pub fn staging_bytes(local_ranks: &[Option<usize>], budget: usize) -> usize {
        let sockets = 2 * local_ranks.iter().filter(|local_rank| local_rank.is_none()).count();
        sockets * read_ahead(local_ranks.len(), budget)
    }
}

impl Transport for Tcp {
    fn capabilities(&self) -> &'static Capabilities {
        &CAPABILITIES
    }

    fn connect(&mut self, link: LinkId) {
        if self.links[link.0].start_dialing() {
            self.control.dial(link);
        }
    }

    fn attach(&mut self, link: LinkId, socket: Result<Arc<DataSocket>, String>) {
        self.links[link.0].connect(socket);
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Option<usize> {
        self.connect(link);
        // SAFETY: the caller's promise.
        unsafe { self.links[link.0].send(header, data, len) }
    }

    fn lease(&mut self, link: LinkId) -> Result<Option<Frame>, Broken> {
        self.links[link.0].peek(usize::MAX)
    }

    fn release(&mut self, link: LinkId, bytes: usize) -> bool {
        self.links[link.0].consume(bytes);
        true
    }

    fn front(&mut self, link: LinkId) -> Result<Option<Frame>, Broken> {
        let front = self.links[link.0].front(SHORT_READ_AHEAD)?;
        Ok(front.map(|(header, len)| Frame { header, data: std::ptr::null(), len }))
    }

    unsafe fn read(
        &mut self,
        link: LinkId,
        _: &Frame,
        into: *mut u8,
        len: usize,
        _: Store,
    ) -> usize {
        // SAFETY: the caller's promise.
        unsafe { self.links[link.0].read(into, len) }
    }

    fn arm(&mut self, waits: &[Wait]) {
        for wait in waits {
            let link = &self.links[wait.link.0];
            if let (None, Some(socket)) = (link.ended(wait.reading), link.socket()) {
                let both = |other: &Wait| other.link == wait.link && other.reading != wait.reading;
                let both = waits.iter().any(both);
                self.control.wake_on(socket, wait.reading || both, !wait.reading || both);
            }
        }
    }

    fn state(&self, link: LinkId, reading: bool) -> LinkState {
        match (self.links[link.0].ended(reading), self.links[link.0].socket()) {
            (Some(why), _) => LinkState::Ended(why.into()),
            (None, Some(_)) => LinkState::Open,
            (None, None) => LinkState::Idle,
        }
    }

    fn last_frames(&self, link: LinkId) -> [Option<Header>; 2] {
        [self.links[link.0].last_sent(), self.links[link.0].last_received()]
    }

    fn close(&mut self) {
        for socket in self.links.iter().filter_map(TcpLink::socket) {
            let _ = socket.shutdown(std::net::Shutdown::Write);
        }
    }
}
