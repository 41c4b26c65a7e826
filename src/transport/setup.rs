//! What a transport is made from, and what it needs of the control plane.

use super::interface::LinkId;
use super::tcp::DataSocket;
use crate::config::Settings;
use crate::os::{memory::Mapping, net::Socket};
use crate::wire::Member;
use std::sync::Arc;

/// One rank of one communicator.
pub struct Setup<'a> {
    pub members: &'a [Member],
    pub rank: usize,
    /// For each rank that shares memory with this one, its place among those that do.
    pub local_ranks: &'a [Option<usize>],
    pub settings: &'a Settings,
    pub control: Arc<dyn ControlPlane>,
}

/// The control plane, as one rank's transports see it. No method blocks.
pub trait ControlPlane: Send + Sync {
    /// Makes a connection, which comes back as a [`Delivery`].
    fn dial(&self, link: LinkId);

    /// Rings this rank's doorbell, once, when `socket` is ready.
    fn wake_on(&self, socket: &Socket, readable: bool, writable: bool);

    /// Sends a slab of this process's heap to `peer`, who gets it as a [`Delivery`].
    fn offer_slab(&self, peer: usize, slab: usize);
}

/// What the control plane has received for a rank's transports.
pub enum Delivery {
    /// A link's connection, or why it has none.
    Connection(LinkId, Result<Arc<DataSocket>, String>),
    Slab {
        peer: usize,
        slab: usize,
        mapping: Arc<Mapping>,
    },
}

/// For links that are made without a job.
#[cfg(any(test, fuzzing))]
impl ControlPlane for () {
    fn dial(&self, _: LinkId) {}
    fn wake_on(&self, _: &Socket, _: bool, _: bool) {}
    fn offer_slab(&self, _: usize, _: usize) {}
}
