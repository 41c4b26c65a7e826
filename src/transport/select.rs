//! Which transports `COLLRS_TRANSPORT` stands for.

use super::interface::Transport;
use super::links::Links;
use super::rdma::{self, Rdma};
use super::setup::{Joining, Prepared, Setup};
use super::shm::{self, Segment, Shm};
use super::tcp::{self, Tcp};
use crate::auth;
use crate::config::Settings;
use crate::config::Transport as Setting;
use crate::cost::Paths;
use crate::error::Result;
use crate::os::sync::Mutex;
use crate::wire::{Member, Name};
use std::sync::Arc;

/// What the links can do that a setting gives to a job on several hosts.
pub fn capabilities(setting: Setting) -> Paths {
    capabilities_for(setting, false)
}

/// The same for any job.
pub fn capabilities_for(setting: Setting, is_on_one_host: bool) -> Paths {
    let (within_host, between_hosts) = match setting {
        Setting::Auto | Setting::Shm => (&shm::CAPABILITIES, &tcp::CAPABILITIES),
        Setting::Tcp => (&tcp::LOOPBACK, &tcp::CAPABILITIES),
        Setting::Rdma if is_on_one_host => (&rdma::CAPABILITIES, &rdma::CAPABILITIES),
        Setting::Rdma => (&shm::CAPABILITIES, &rdma::CAPABILITIES),
    };
    Paths { within_host, between_hosts }
}

/// Refuses the settings that the transport cannot honour.
pub fn check_settings(settings: &Settings) -> Result<()> {
    if settings.transport == Setting::Rdma { rdma::check_settings(settings) } else { Ok(()) }
}

/// Refuses ranks whose endpoints cannot reach each other.
pub fn check_peers(setting: Setting, members: &[Member]) -> Result<()> {
    if setting == Setting::Rdma { rdma::check_peers(members) } else { Ok(()) }
}

/// The bytes that a rank's links stage data in, once all have been used.
pub fn staging_bytes(local_ranks: &[Option<usize>], budget: usize) -> usize {
    Shm::staging_bytes(local_ranks.iter().flatten().count(), budget)
        + Tcp::staging_bytes(local_ranks)
}

/// What all ranks of a process share in order to reach others. Each part is made at first need.
pub struct Network {
    name: Name,
    tcp: Mutex<Option<Arc<tcp::Network>>>,
    rdma: rdma::Network,
}

impl Network {
    /// For the process of this name.
    pub fn new(name: Name) -> Arc<Self> {
        Arc::new(Self { name, tcp: Mutex::default(), rdma: rdma::Network::new(name) })
    }

    /// Opens what a rank needs. It may block.
    pub fn prepare(&self, joining: &Joining) -> Result<Prepared> {
        if joining.settings.transport == Setting::Rdma {
            return self.rdma.prepare(joining);
        }
        if let tcp @ None = &mut *self.tcp.lock() {
            *tcp = Some(tcp::Network::new(self.name)?);
        }
        Ok(Prepared::default())
    }

    /// Takes a data connection that the process `peer` has made.
    pub fn accept(&self, peer: Name, connection: auth::Connection) {
        if let Some(tcp) = &*self.tcp.lock() {
            tcp.accept(peer, connection);
        }
    }

    /// Forgets a job that has no rank left here.
    pub fn close_job(&self, job: Name) {
        self.rdma.close_job(job);
    }

    fn open(&self, setup: &Setup) -> Box<dyn Transport> {
        if setup.settings.transport == Setting::Rdma {
            return Box::new(Rdma::new(setup, &self.rdma));
        }
        Box::new(Tcp::new(setup, self.tcp.lock().clone().expect("the init has prepared it")))
    }
}

impl Links {
    /// `network` is the process's, and is asked for only if some peer shares no memory with the rank.
    pub fn open(segment: Segment, setup: &Setup, network: impl FnOnce() -> Arc<Network>) -> Self {
        let network = || -> Box<dyn Transport> {
            #[cfg(test)]
            if let Some(fabric) = super::memory::SUBSTITUTE.with_borrow(Option::clone) {
                return Box::new(fabric.open(setup));
            }
            network().open(setup)
        };
        Self::new(Shm::open(segment, setup), setup.local_ranks.contains(&None).then(network))
    }
}
