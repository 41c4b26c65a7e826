//! The library's kernels and its clock with their tests, as a crate of their own. That compiles with
//! full optimisation in a fraction of the library's time.

#![allow(dead_code, unused_imports)]

#[path = "../../src/os/clock.rs"]
mod clock;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/float_mode.rs"]
mod float_mode;
#[path = "../../src/reduce/mod.rs"]
mod reduce;
#[path = "../../src/types.rs"]
mod types;

#[path = "../../src/os"]
mod os {
    pub mod prefetch;
    pub mod processor;
}

mod tally {
    pub fn moved(_: *mut u8, _: usize) {}
}
