//! Links through memory that ranks share.

mod arena;
mod copies;
pub mod doorbell;
mod generation;
mod link;
mod lookahead;
mod peers;
mod ring;
mod segment;
mod staging;
mod state;
mod status_block;
mod store;
mod sync;
#[cfg(test)]
mod tests;
mod transport;
mod whole;
mod zero_copy;
mod zero_copy_read;

#[cfg(test)]
pub use peers::Neighbour;
pub use segment::{Offer, Reservation, Segment};
pub use state::Shm;
pub use status_block::StatusBlock;
pub use transport::CAPABILITIES;
pub use zero_copy::SMALLEST_ZERO_COPY_READ;
