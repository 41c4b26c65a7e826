//! The safe Rust API.

mod blobs;
mod buffer;
mod bytes;
mod call;
mod check;
mod communicator;
mod diagnosis;
mod group;
mod growth;
mod id;
mod lifecycle;
mod mesh;
mod recovery;
mod request;
mod shorthand;
mod sparse;
mod stats;
mod stats_files;
mod streams;
mod survey;
mod tuned;
mod varying;

pub use blobs::Blobs;
pub(crate) use blobs::{Lent, Sink};
pub use buffer::HostBuffer;
pub use call::{Call, Reduction};
pub use communicator::{Communicator, Config};
pub use diagnosis::{Diagnosis, ExitPolicy};
pub use group::Group;
pub use id::UniqueId;
pub(crate) use mesh::Mesh;
pub use recovery::Recovery;
pub use request::{Request, Scope, scope};
pub use streams::{Stream, StreamCall};
pub(crate) use varying::Side;
