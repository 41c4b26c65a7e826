//! The C ABI. `include/collrs.h` is generated from this module, whose public items therefore carry
//! C names and are documented for C programmers.
//!
//! # Safety
//!
//! These rules hold for every function, and the header opens with them:
//! - A handle may be anything at all: null, stale, or in use by another thread. It is looked up,
//!   never dereferenced.
//! - Enums arrive as integers and are checked.
//! - Any other pointer is null, or valid for what its parameter describes until the call returns.
//!   In a group, buffers and a split's `newcomm` stay valid until the outermost end returns; in a
//!   non-blocking split, `newcomm` stays valid until the parent is no longer in progress.
//! - The library owns the strings that it returns, and frees nothing that the caller allocated.
#![allow(non_camel_case_types, non_snake_case, clippy::missing_safety_doc)]

// The header follows this order, which the blank lines keep from rustfmt.
mod result;

mod version;

mod unique_id;

mod config;

mod init;

mod registry;

mod comm;

mod recovery;

mod properties;

mod memory;

mod datatype;

mod redop;

mod collectives;

mod messages;

mod configured;

mod varying;

mod blobs;

mod group;

mod stats;

mod request;

mod binding;

/// cbindgen:ignore
pub mod bench;
/// cbindgen:ignore
mod formation;
/// cbindgen:ignore
mod handle;
#[cfg(test)]
mod handle_tests;
/// cbindgen:ignore
#[cfg(feature = "nccl")]
mod nccl;
/// cbindgen:ignore
mod operators;
/// cbindgen:ignore
mod sized;
/// cbindgen:ignore
mod thread;

pub use {
    binding::*, blobs::*, collectives::*, comm::*, config::*, configured::*, datatype::*, group::*,
    init::*, memory::*, messages::*, properties::*, recovery::*, redop::*, registry::*, request::*,
    result::*, stats::*, unique_id::*, varying::*, version::*,
};

use crate::{Error, Result};
use std::ptr::NonNull;

/// The caller's array, which may be null if it is empty.
///
/// # Safety
/// Unless it is null, `start` leads to `len` items that last for `'a`.
unsafe fn array<'a, T>(
    start: *const T,
    len: usize,
    name: impl std::fmt::Display,
) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() => Err(Error::argument(format!("{name} is null"))),
        _ if std::alloc::Layout::array::<T>(len).is_err() => {
            Err(Error::argument(format!("{name} would have {len} entries, which overflows")))
        }
        // SAFETY: the caller promises it.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}

/// Refuses a null pointer, by its parameter's name.
fn required<T>(pointer: *mut T, name: &str) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| Error::argument(format!("{name} is null")))
}

/// Stores `value`, unless `out` is null.
///
/// # Safety
/// `out` is null or valid.
unsafe fn store<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: the caller's promise.
        unsafe { out.write(value) };
    }
}

/// # Safety
/// `out` is null, or has room for `ranks`.
unsafe fn store_ranks(out: *mut std::ffi::c_int, ranks: &[usize]) {
    for (index, rank) in ranks.iter().enumerate().filter(|_| !out.is_null()) {
        // SAFETY: the caller's promise.
        unsafe { out.add(index).write(*rank as std::ffi::c_int) };
    }
}
