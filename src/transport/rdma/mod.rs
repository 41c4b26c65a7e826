//! Links over libfabric, which is loaded at run time. A process has one endpoint and one bounded pool
//! of registered blocks, whatever its communicators and peers.
//!
//! | Word | Meaning |
//! |---|---|
//! | stream | One link's frames. It has its own credit, which bounds what its receiver must keep |
//! | block | A registered buffer for one message, small or large |
//! | token | Random bytes that a process gives to a job's ranks. It drops any message without them |
//! | notice | A message that is not a frame: a stream's status, a question about it, or a goodbye |
//!
//! Every receive is posted ahead, for any sender. A frame that nobody reads soon is copied out of its
//! block, so a send completes whatever the receiving rank does, and no stream stalls another.
//! Completions come in any order, so frames are numbered.
//!
//! The provider writes only to blocks, so an abort never waits for it. It reads only blocks and the
//! heap of `collrsMemAlloc`, which stays mapped. A frame sent from the heap counts only once its sender
//! has said that the send completed before any abort.
//!
//! Ranks read the completion queue themselves. The thread `collrs-fabric` does so while none does.

mod abi;
mod device;
mod endpoint;
mod fabric;
mod library;
mod mapped;
mod message;
mod network;
mod pool;
mod protocol;
mod queues;
mod stream;
#[cfg(test)]
pub mod tests;
mod transport;

pub use device::cards;
pub use network::{Network, check_peers, check_settings};
pub use transport::{CAPABILITIES, Rdma};
