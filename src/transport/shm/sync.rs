//! The primitives under the shared words. The loom models compile those files over their own.

pub use crate::os::futex;
pub(super) use crate::tally;
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
