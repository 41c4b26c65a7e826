//! The safe Rust API.

mod call;
mod check;
mod communicator;
mod group;
mod id;
mod lifecycle;
mod shorthand;

pub use call::{Call, Reduction};
pub use communicator::{Communicator, Config};
pub use group::Group;
pub use id::UniqueId;
