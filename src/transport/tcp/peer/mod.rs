//! Another process: the session with it, and every stream between its ranks and ours.

mod connect;
mod receive;
mod send;
mod state;
mod wait;

pub use state::{Dial, Owner, Peer};
