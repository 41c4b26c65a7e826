//! Faults and networks, with real processes. This binary runs itself again as each rank.
//!
//! Tests that make namespaces need root, iproute2 and nftables.

#[path = "../harness/folder.rs"]
mod folder;
mod harness;

mod abort;
mod addresses;
mod cpu;
mod cut;
mod death;
mod encryption;
mod groups;
mod guest;
mod init;
mod isolation;
mod keys;
mod last_files;
mod lateness;
mod links;
mod mismatch;
mod partitions;
mod rdma;
mod resources;
mod shrinks;
#[cfg(feature = "cli")]
mod status;
mod strangers;
mod traffic;
