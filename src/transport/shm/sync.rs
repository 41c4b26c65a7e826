//! The primitives under `ring` and `doorbell`. The loom models compile those two files over their
//! own.

pub use crate::os::futex;
pub(super) use crate::tally;
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
