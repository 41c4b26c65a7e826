//! Which transports `COLLRS_TRANSPORT` stands for.

use super::interface::Transport;
use super::links::Links;
use super::setup::Setup;
use super::shm::{self, Segment, Shm};
use super::tcp::{self, Network, Tcp};
use crate::config;
use crate::cost::{Capabilities, Paths};
use std::sync::Arc;

/// What the links can do that a setting gives.
pub fn capabilities(setting: config::Transport) -> Paths {
    let within_host: &Capabilities = match setting {
        config::Transport::Auto | config::Transport::Shm => &shm::CAPABILITIES,
        config::Transport::Tcp => &tcp::LOOPBACK,
    };
    Paths { within_host, between_hosts: &tcp::CAPABILITIES }
}

/// The bytes that a rank's links stage data in, once all have been used.
pub fn staging_bytes(local_ranks: &[Option<usize>], budget: usize) -> usize {
    Shm::staging_bytes(local_ranks.iter().flatten().count(), budget)
        + Tcp::staging_bytes(local_ranks)
}

impl Links {
    /// `network` is the process's, and is asked for only if some peer shares no memory with the rank.
    pub fn open(segment: Segment, setup: &Setup, network: impl FnOnce() -> Arc<Network>) -> Self {
        let network = || -> Box<dyn Transport> {
            #[cfg(test)]
            if let Some(fabric) = super::memory::SUBSTITUTE.with_borrow(Option::clone) {
                return Box::new(fabric.open(setup));
            }
            Box::new(Tcp::new(setup, network()))
        };
        Self::new(Shm::open(segment, setup), setup.local_ranks.contains(&None).then(network))
    }
}
