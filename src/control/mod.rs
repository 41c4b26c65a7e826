//! The control plane: how ranks find each other, connect, and learn that one of them is gone.
//!
//! `protocol` has all the logic, as state machines. `driver` runs them in a real process, and
//! `simulator` in thousands of virtual ones. A *job* is all the communicators that descend from one init; they share a key.

mod driver;
pub mod protocol;
#[cfg(test)]
mod simulator;

pub use driver::{Attempts, Deadline, Events, GrowthId, Membership, RankState, RankTable};
pub use driver::{WaitNote, name_of_socket, socket_name};
pub use driver::{
    cancel, derive, enter, grow, init_by_id, init_by_launcher, interfaces, interrupt, solitary,
};
pub use driver::{make_id, make_local_id, make_public_id, release_id};
pub use protocol::{calls::check_size, detector, list};
