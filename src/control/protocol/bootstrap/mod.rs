//! An init's ranks, which know nothing of each other, make a few allgathers.
//!
//! Each first joins at the *server*: the process that made the unique id, or rank 0. The server keeps
//! a few as its children, and sends the others on to earlier arrivals. Along the tree that this makes,
//! parts go up and tables come down, and each client watches its parent and its children.

mod children;
mod client;
mod server;

pub use client::{BootstrapClient, Root};
pub use server::BootstrapServer;
