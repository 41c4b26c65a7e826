//! What a handshake proves, and what its connection is for.

use serde::{Deserialize, Serialize};

/// The secret that a job's ranks share. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(pub [u8; 16]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Control,
    Data,
}
