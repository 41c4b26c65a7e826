//! Model-checks the library's own files, compiled here over loom's threads and atomics: the
//! shared-memory ring, the doorbell, and a communicator's queue with its hand-over.
//!
//! The modules below have the library's names, so that those files find what they import.

mod primitives;
mod queue_models;
mod ring_models;
// The library's files have parts that no model uses.
#[allow(dead_code, clippy::clone_on_copy)]
mod engine;
#[allow(dead_code)]
mod stand_ins;

use stand_ins::{control, error, os, stats, wire};

#[path = "../../src"]
mod transport {
    #[path = "transport/shm"]
    #[allow(dead_code)]
    pub mod shm {
        pub mod doorbell;
        pub mod generation;
        pub mod ring;
        pub mod staging;
        pub mod zero_copy_read;

        pub mod sync {
            pub use crate::primitives::futex;
            pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

            pub mod tally {
                pub fn wrote<T>(_: *const T, _: usize) {}
                pub fn polled<T>(_: *const T) {}
            }
        }
    }
}
