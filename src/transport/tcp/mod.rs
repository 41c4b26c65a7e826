//! Links over TCP.

mod link;
mod socket;
mod transport;

pub use socket::{Backlog, DataSocket};
pub use transport::{CAPABILITIES, LOOPBACK, Tcp};
