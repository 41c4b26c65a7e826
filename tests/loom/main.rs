//! Model-checks the library's own files, compiled here over loom's threads and atomics: every
//! protocol in shared memory, the locks and handles, and a communicator's queue. Emulation on x86
//! cannot show a weak memory order, so these are the evidence for Arm.
//!
//! The modules below have the library's names, so that those files find what they import.

#[allow(dead_code)]
mod atomics;
mod primitives;
mod process_models;
mod queue_models;
mod ring_models;
mod status_models;
// The library's files have parts that no model uses.
#[allow(dead_code, clippy::clone_on_copy)]
mod engine;
#[allow(dead_code)]
mod stand_ins;

use stand_ins::{control, cuda, error, ffi, os, stats, wire};

#[path = "../../src"]
mod transport {
    #[path = "transport/shm"]
    #[allow(dead_code)]
    pub mod shm {
        pub mod doorbell;
        pub mod generation;
        pub mod ring;
        pub mod staging;
        pub mod status_block;
        pub mod zero_copy_read;

        pub mod sync {
            pub use crate::atomics::{AtomicU32, AtomicU64, fence};
            pub use crate::primitives::futex;

            pub mod tally {
                pub fn wrote<T>(_: *const T, _: usize) {}
                pub fn polled<T>(_: *const T) {}
            }
        }
    }
}
