//! How ranks of a communicator agree, whichever of them go away or are cut off in the meantime.

mod paxos;
mod quorum;
mod wave;

pub use paxos::{Agreement, Rule};
