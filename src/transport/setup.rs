//! What a transport is made from, and what it needs of the control plane.

use crate::auth;
use crate::config::Settings;
use crate::os::memory::Mapping;
use crate::wire::{Address, Member, Name};
use std::net::IpAddr;
use std::sync::Arc;

/// One rank of one communicator.
pub struct Setup<'a> {
    /// Tells the communicator from every other.
    pub context: u64,
    pub members: &'a [Member],
    pub rank: usize,
    /// For each rank that shares memory with this one, its place among those that do.
    pub local_ranks: &'a [Option<usize>],
    pub settings: &'a Settings,
    pub control: Arc<dyn ControlPlane>,
}

/// A rank whose init has found peers that it shares no memory with.
pub struct Joining<'a> {
    pub job: Name,
    pub members: &'a [Member],
    pub rank: usize,
    /// Its listeners. Only a job that spans networks has addresses.
    pub address: &'a Address,
    pub settings: &'a Settings,
}

/// What a transport has made ready for such a rank.
#[derive(Default)]
pub struct Prepared {
    /// For its [`Address`].
    pub endpoint: Vec<u8>,
    /// In bytes a second, if data does not take the interface that the listeners are on.
    pub link_speed: Option<u64>,
}

/// An address of this host, and one of another.
pub type Route = (IpAddr, IpAddr);

/// Takes the end of a dial: the connection, or each address that was tried and why it failed. It may
/// run under any of the control plane's locks. Dropping it counts as a failure.
pub type Dialed = Box<dyn FnOnce(Result<auth::Connection, String>) + Send>;

/// The control plane, as one rank's transports see it. No method blocks.
pub trait ControlPlane: Send + Sync {
    /// Makes a data connection to `peer`'s process, which may be this one. With no `route` it takes
    /// the first address that works. With one it makes one try, whose failure concerns nobody else.
    fn dial(&self, peer: usize, route: Option<Route>, done: Dialed);

    /// The addresses that a rank offers to other hosts.
    fn addresses(&self, rank: usize) -> Vec<IpAddr>;

    /// Whether a rank that has gone did so with its process, and without a goodbye.
    fn has_died(&self, _rank: usize) -> bool {
        false
    }

    /// Whether a rank that this one waits for answers the control plane, and so is not stopped.
    fn is_running(&self, _rank: usize) -> bool {
        true
    }

    /// Rings this rank's doorbell. It takes no lock.
    fn wake(&self);

    /// Sends a slab of this process's heap to `peer`, who gets it as a [`Delivery`].
    fn offer_slab(&self, peer: usize, slab: usize);
}

/// What the control plane has received for a rank's transports.
pub enum Delivery {
    Slab { peer: usize, slab: usize, mapping: Arc<Mapping> },
}

/// For links that are made without a job.
#[cfg(any(test, fuzzing))]
impl ControlPlane for () {
    fn dial(&self, _: usize, _: Option<Route>, _: Dialed) {}
    fn wake(&self) {}
    fn offer_slab(&self, _: usize, _: usize) {}

    fn addresses(&self, _: usize) -> Vec<IpAddr> {
        Vec::new()
    }
}
