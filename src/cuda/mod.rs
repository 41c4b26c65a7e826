//! Calls on CUDA buffers, in stream order.
//!
//! Streams wait on words of host memory, never in a kernel. They are given only constants, so a
//! call and the replay of a graph are one and the same. Only the caller's thread talks to the driver.

mod access;
mod allocations;
mod backoff;
mod blocks;
mod bridge;
mod context;
mod control_call;
mod device;
mod direct;
mod driver;
mod flag;
mod hold;
mod host_staging;
mod kernels;
mod launch;
mod live;
mod local;
mod memory;
mod need;
mod one_rank;
mod order;
mod pinning;
mod siblings;
mod stream;
mod supply;

pub use allocations::{allocate, free};
pub use context::Context;
pub use device::{Attachment, Shrink};
pub use driver::Driver;
pub use host_staging::HostPages;
pub use launch::{Batch, launch};
pub use memory::Memory;
pub use need::Ordered;
pub use siblings::await_other_gpus;
