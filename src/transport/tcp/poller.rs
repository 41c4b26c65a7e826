//! What the network's thread sleeps on.

use crate::os::fork::Private;
use rustix::event::epoll::{self, EventFlags};
use rustix::event::{EventfdFlags, Timespec};
use rustix::fd::{AsFd, OwnedFd};
use std::time::Instant;

/// Names a socket. Zero is the poller's own.
pub type Token = u64;

pub struct Poller {
    epoll: Private<OwnedFd>,
    nudge: Private<OwnedFd>,
}

impl Poller {
    pub fn new() -> rustix::io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let epoll = Private::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let nudge = Private::open(|| rustix::event::eventfd(0, flags))?;
        epoll::add(&epoll, &nudge, epoll::EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        Ok(Self { epoll, nudge })
    }

    /// Reports `token` once, when `socket` is ready for one of `flags`.
    pub fn arm(
        &self,
        socket: impl AsFd,
        token: Token,
        flags: EventFlags,
    ) -> rustix::io::Result<()> {
        let (data, flags) = (epoll::EventData::new_u64(token), flags | EventFlags::ONESHOT);
        epoll::modify(&self.epoll, &socket, data, flags)
            .or_else(|_| epoll::add(&self.epoll, &socket, data, flags))
    }

    /// Ends a [`wait`](Self::wait).
    pub fn nudge(&self) {
        let _ = rustix::io::write(&self.nudge, &1u64.to_ne_bytes());
    }

    pub fn wait(&self, until: Option<Instant>) -> Vec<Token> {
        let left = until.map(|at| at.saturating_duration_since(Instant::now()));
        let limit = left.and_then(|left| Timespec::try_from(left).ok());
        let mut events = Vec::with_capacity(64);
        let _ =
            epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut events), limit.as_ref());
        events.iter().map(|event: &epoll::Event| event.data.u64()).collect()
    }
}
