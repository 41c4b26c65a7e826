//! Transports: the ways in which frames move between ranks.
//!
//! [`Transport`] is what each of them implements, and [`Links`] is one rank's set of them. A new
//! transport is a folder here, and a line in `select`.

#[cfg(test)]
mod conformance;
mod interface;
mod links;
mod select;
mod setup;
pub mod shm;
pub mod tcp;

pub use interface::{AccessMethod, Broken, Frame, LinkId, LinkState, Transport, Wait};
pub use links::Links;
pub use select::{capabilities, staging_bytes};
pub use setup::{ControlPlane, Delivery, Setup};
pub use shm::SMALLEST_ZERO_COPY_READ;
