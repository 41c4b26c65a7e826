//! The primitives of the files that `tests/loom` compiles over its own.

pub use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence};
pub use std::thread::yield_now;
