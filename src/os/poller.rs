//! What the library's threads sleep on.

use super::fork::Private;
use rustix::event::{EventfdFlags, Timespec, epoll};
use rustix::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

/// Names a descriptor in the poller. Zero is the poller's own.
pub type Token = u64;
const NUDGE: Token = 0;

pub struct Poller {
    epoll: Private<OwnedFd>,
    nudge: Private<OwnedFd>,
    next_token: AtomicU64,
}

impl Poller {
    pub fn new() -> rustix::io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let poller = Self {
            epoll: Private::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
            nudge: Private::open(|| rustix::event::eventfd(0, flags))?,
            next_token: AtomicU64::new(NUDGE + 1),
        };
        poller.watch(&poller.nudge, NUDGE, epoll::EventFlags::IN | epoll::EventFlags::ET)?;
        Ok(poller)
    }

    /// One that this has not given before, so that a stale event finds nothing.
    pub fn token(&self) -> Token {
        self.next_token.fetch_add(1, Relaxed)
    }

    /// Sets what `socket` is watched for, whether or not it was watched before.
    pub fn watch(
        &self,
        socket: impl AsFd,
        token: Token,
        flags: epoll::EventFlags,
    ) -> rustix::io::Result<()> {
        let data = epoll::EventData::new_u64(token);
        epoll::modify(&self.epoll, &socket, data, flags)
            .or_else(|_| epoll::add(&self.epoll, &socket, data, flags))
    }

    /// Reports `token` once, when `socket` is ready for one of `flags`.
    pub fn arm(
        &self,
        socket: impl AsFd,
        token: Token,
        flags: epoll::EventFlags,
    ) -> rustix::io::Result<()> {
        self.watch(socket, token, flags | epoll::EventFlags::ONESHOT)
    }

    pub fn forget(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// Ends a [`wait`](Self::wait).
    pub fn nudge(&self) {
        let _ = rustix::io::write(&self.nudge, &1u64.to_ne_bytes());
    }

    /// Gives the sockets that are ready, once there is one or the time has come.
    pub fn wait(&self, until: Option<Instant>) -> Vec<Token> {
        let left = until.map(|at| at.saturating_duration_since(Instant::now()));
        let limit = left.and_then(|left| Timespec::try_from(left).ok());
        let mut events = Vec::with_capacity(64);
        let _ =
            epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut events), limit.as_ref());
        events.iter().map(|event: &epoll::Event| event.data.u64()).collect()
    }
}
