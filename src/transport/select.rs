//! Which transports `COLLRS_TRANSPORT` stands for.

use super::interface::Transport;
use super::links::Links;
use super::setup::Setup;
use super::shm::{self, Segment, Shm};
use super::tcp::{self, Tcp};
use crate::config;
use crate::cost::{Capabilities, Paths};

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
        + Tcp::staging_bytes(local_ranks, budget)
}

impl Links {
    pub fn open(segment: Segment, setup: &Setup) -> Self {
        let network = || Box::new(Tcp::new(setup)) as Box<dyn Transport>;
        Self::new(Shm::open(segment, setup), setup.local_ranks.contains(&None).then(network))
    }
}
