//! Links over TCP. All communicators between two processes share the same few connections.
//!
//! | Word | Meaning |
//! |---|---|
//! | stream | One link's frames. It has its own credit, so it cannot fill a connection that others need |
//! | chunk | A frame on the wire. Each names the connection that its stream's next chunk takes |
//! | session | The connections between two processes, from the first until one of them breaks |
//! | notice | A credit, the end of a stream, or a question about one |
//!
//! Notices have a connection of their own. A kernel that receives bytes for a process that has exited
//! resets the connection, and drops the data that it had yet to send there.
//!
//! A rank reads and writes the sockets itself, and keeps what it finds for other streams. The
//! [`Network`]'s thread reads only when no rank does.

mod balance;
mod buffer;
mod chunk;
mod connection;
mod greeting;
mod network;
mod peer;
mod records;
mod routes;
mod session;
mod socket;
mod stream;
#[cfg(any(test, fuzzing))]
pub mod testing;
#[cfg(test)]
pub mod tests;
mod transport;

pub use network::Network;
pub use transport::{CAPABILITIES, LOOPBACK, Tcp};
