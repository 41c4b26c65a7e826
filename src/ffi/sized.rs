//! Structs that start with their size, a magic number and a version, and only grow.

use super::COLLRS_API_MAGIC;
use crate::{Error, Result};
use std::ffi::c_uint;

#[repr(C)]
struct Prefix {
    size: usize,
    magic: c_uint,
    version: c_uint,
}

/// How many bytes of a `T` the caller's struct has. `what` and `initializer` are for the error.
///
/// # Safety
/// `theirs` starts with its size, and is readable that far.
pub unsafe fn extent<T>(theirs: *const T, what: &str, initializer: &str) -> Result<usize> {
    let prefix = theirs.cast::<Prefix>();
    // SAFETY: the magic is read only if the size covers it.
    let size = unsafe { (*prefix).size };
    // SAFETY: as above.
    if size < size_of::<Prefix>() || unsafe { (*prefix).magic } != COLLRS_API_MAGIC {
        let text = format!("{what} has a wrong size or magic; start from {initializer}");
        return Err(Error::argument(text));
    }
    Ok(size.min(size_of::<T>()))
}

/// Copies the caller's struct, which may be shorter or longer than ours. What it lacks is zero.
///
/// # Safety
/// As for [`extent`], and all zeros are a valid `T`.
pub unsafe fn read<T>(theirs: *const T, what: &str, initializer: &str) -> Result<T> {
    // SAFETY: promised by the caller; both structs have at least `known` bytes.
    unsafe {
        let known = extent(theirs, what, initializer)?;
        let mut ours: T = std::mem::zeroed();
        theirs.cast::<u8>().copy_to((&raw mut ours).cast(), known);
        Ok(ours)
    }
}

/// Copies all but the prefix of `ours` into the caller's struct, as far as that reaches.
///
/// # Safety
/// `theirs` starts with its size, and is readable and writable that far.
pub unsafe fn write<T>(ours: &T, theirs: *mut T, what: &str, initializer: &str) -> Result<()> {
    let skipped = size_of::<Prefix>();
    // SAFETY: promised by the caller; both structs have at least `known` bytes.
    unsafe {
        let known = extent(theirs, what, initializer)?;
        let source = std::ptr::from_ref(ours).cast::<u8>().add(skipped);
        source.copy_to(theirs.cast::<u8>().add(skipped), known - skipped);
    }
    Ok(())
}
