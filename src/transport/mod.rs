//! Transports: the ways in which frames move between ranks.
//!
//! [`Transport`] is what each of them implements, and [`Links`] is one rank's set of them. A new
//! transport is a folder here, and a line in `select`.

#[cfg(test)]
mod conformance;
#[cfg(test)]
mod harness;
mod interface;
mod links;
#[cfg(test)]
pub mod memory;
mod rdma;
mod select;
mod setup;
pub mod shm;
mod tcp;

pub use interface::{AccessMethod, Broken, Frame, LinkId, LinkState, Transport, Wait};
pub use links::Links;
pub use rdma::cards;
pub use select::{
    Network, capabilities, capabilities_for, check_peers, check_settings, staging_bytes,
};
pub use setup::{ControlPlane, Delivery, Dialed, Joining, Prepared, Route, Setup};
pub use shm::SMALLEST_ZERO_COPY_READ;
#[cfg(any(test, fuzzing))]
pub use tcp::testing;
