//! The control plane: how ranks find each other, connect, and learn that one of them is gone.
//!
//! A *node* is a process's one control thread and the state that it shares with callers. A *job*
//! is all the communicators that descend from one init; they share a key and control *channels*.
//! A *bootstrap* is a series of allgathers through one node, which forms a communicator. A
//! *rank state* is one rank of one communicator, as the control thread sees it.

mod accept;
mod agreement;
mod bootstrap;
mod channel;
mod client;
mod comm_id;
mod deadlock;
mod dial;
mod form;
pub mod interfaces;
mod job;
mod membership;
mod neighbours;
mod node;
mod rank_state;
mod rank_table;
mod rendezvous;
mod server;
mod watchdog;

pub use agreement::Agreement;
pub use bootstrap::{check_size, init, solitary};
pub use client::Deadline;
pub use form::{derive, enter};
pub use membership::Membership;
pub use node::interrupt;
pub use rank_state::{Events, RankState};
pub use rank_table::{RankTable, list};
pub use rendezvous::{Rendezvous, init_by_id, invite, invite_here, uninvite};
pub use watchdog::{Offer, Watchdog, cancel};

#[cfg(any(test, fuzzing))]
pub use bootstrap::{Introduction, disagreement, locate};
