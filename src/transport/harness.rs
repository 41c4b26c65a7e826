//! Drives a transport's ends in tests.

use super::{ControlPlane, Dialed, LinkId, Route, Setup, Transport, Wait};
use crate::config::Settings;
use crate::reduce::Store;
use crate::wire::{Address, Header, Lane, Member};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

pub const LANES: [Lane; 2] = [Lane::Collective, Lane::Message];

/// Stands for a rank's control plane.
#[derive(Default)]
pub struct Control {
    pub has_rung: AtomicBool,
    pub dial: Option<Box<dyn Fn(Dialed) + Send + Sync>>,
}

impl ControlPlane for Control {
    fn dial(&self, _: usize, _: Option<Route>, done: Dialed) {
        self.dial.as_ref().expect("the transport needs no connections")(done);
    }

    fn addresses(&self, _: usize) -> Vec<IpAddr> {
        Vec::new()
    }

    fn wake(&self) {
        self.has_rung.store(true, SeqCst);
    }

    fn offer_slab(&self, _: usize, _: usize) {}
}

/// One rank of two.
pub struct End<T> {
    pub transport: T,
    /// Arms its doorbell, and gives what says whether that has been rung since.
    pub doorbell: Box<dyn Fn() -> Box<dyn Fn() -> bool>>,
}

/// A rank of two that share no memory. Rank `r` is in the process named `[r; 16]`.
pub fn apart<T>(
    context: u64,
    rank: usize,
    control: Control,
    open: impl FnOnce(&Setup) -> T,
) -> End<T> {
    let address = |rank| Address { name: [rank; 16], ..Address::default() };
    let members = &[0, 1].map(|rank| Member { address: address(rank), ..Member::default() });
    let local_ranks = &[0, 1].map(|other| (other == rank).then_some(0));
    let (settings, control) = (&Settings::read(&|_| None).unwrap(), Arc::new(control));
    let transport =
        open(&Setup { context, members, rank, local_ranks, settings, control: control.clone() });
    let doorbell = move || {
        control.has_rung.store(false, SeqCst);
        let control = control.clone();
        Box::new(move || control.has_rung.load(SeqCst)) as Box<dyn Fn() -> bool>
    };
    End { transport, doorbell: Box::new(doorbell) }
}

pub fn soon<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "the link made no progress");
        std::thread::yield_now();
    }
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 131 + index / 251 + len) as u8).collect()
}

impl<T: Transport> End<T> {
    pub fn send(&mut self, link: LinkId, header: &Header, data: &[u8]) -> Option<usize> {
        // SAFETY: the slice is readable.
        let sent = unsafe { self.transport.send(link, header, data.as_ptr(), data.len()) };
        self.transport.progress();
        sent
    }

    pub fn send_all(&mut self, link: LinkId, header: &Header, data: &[u8]) {
        let mut sent = 0;
        soon(|| {
            sent += self.send(link, header, &data[sent..])?;
            (sent == data.len()).then_some(())
        });
    }

    /// Sends until nothing has been taken for a while, and says how much was.
    pub fn fill(&mut self, link: LinkId, header: &Header, data: &[u8]) -> usize {
        let (mut sent, mut moved) = (soon(|| self.send(link, header, data)), Instant::now());
        while moved.elapsed() < Duration::from_millis(150) {
            assert!(sent < data.len(), "the link buffers without bound");
            match self.send(link, header, &data[sent..]) {
                Some(more) => (sent, moved) = (sent + more, Instant::now()),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        sent
    }

    /// Takes at most `most` bytes, by copying them out or by looking at them where they lie.
    pub fn take(&mut self, link: LinkId, most: usize, copying: bool) -> Option<(Header, Vec<u8>)> {
        let transport = &mut self.transport;
        let frame = if copying { transport.front(link) } else { transport.lease(link) }.unwrap()?;
        let mut bytes = vec![0; most.min(frame.len)];
        if copying {
            // SAFETY: the vector is writable.
            let read = unsafe {
                transport.read(link, &frame, bytes.as_mut_ptr(), bytes.len(), Store::Cached)
            };
            bytes.truncate(read);
        } else {
            // SAFETY: the frame shows that many bytes.
            unsafe { bytes.as_mut_ptr().copy_from(frame.data, bytes.len()) };
            assert!(transport.release(link, bytes.len()));
        }
        transport.progress();
        (frame.len == 0 || !bytes.is_empty()).then_some((frame.header, bytes))
    }

    pub fn expect(&mut self, link: LinkId, header: &Header, data: &[u8]) {
        let mut received = Vec::new();
        soon(|| {
            let (found, bytes) = self.take(link, data.len() - received.len(), true)?;
            assert_eq!(found, *header);
            received.extend(bytes);
            (received.len() == data.len()).then_some(())
        });
        assert!(received == data, "the message differs");
    }

    /// Goes as far towards sleep as the engine does. `None` if `attempt` moved something instead.
    pub fn sleep(
        &mut self,
        link: LinkId,
        reading: bool,
        attempt: impl FnOnce(&mut Self) -> bool,
    ) -> Option<Box<dyn Fn() -> bool>> {
        let has_rung = (self.doorbell)();
        (!attempt(self)).then(|| {
            self.transport.arm(&[Wait { link, reading, optional: false }]);
            has_rung
        })
    }
}
