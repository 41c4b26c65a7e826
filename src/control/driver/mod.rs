//! Runs the protocol in a real process: one thread, which owns the sockets, the clock and the
//! randomness, and the handles by which ranks use it.

mod activity;
mod askers;
mod channel;
mod children;
mod comm_id;
mod dial;
mod environment;
mod ids;
pub mod interfaces;
mod job;
mod known_address;
mod listeners;
mod membership;
mod observer;
mod rank_state;
mod rank_table;
mod rendezvous;
mod state;
mod thread;

pub use activity::WaitNote;
pub use children::{Attempts, derive};
pub use comm_id::init_by_id;
pub use environment::Deadline;
pub use ids::{GrowthId, cancel, grow, make_id, make_local_id, make_public_id, release_id};
pub use listeners::{name_of_socket, socket_name};
pub use membership::{Membership, enter, solitary};
pub use rank_state::{Events, RankState};
pub use rank_table::RankTable;
pub use rendezvous::init_by_launcher;
pub use thread::interrupt;
