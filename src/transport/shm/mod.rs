//! Links through memory that ranks share.

mod common;
pub mod doorbell;
mod link;
mod ring;
mod segment;
mod status_block;
mod store;
mod sync;
mod zero_copy_read;

pub(super) use common::Common;
pub(super) use link::ShmLink;
pub(super) use ring::INLINE_BYTES;
pub use segment::Segment;
pub use status_block::StatusBlock;
