//! The library's version.

use super::{collrsResult_t, required, result::guard};
use std::ffi::c_int;

/// The major version of this header.
pub const COLLRS_MAJOR: c_int = 0;
/// The minor version of this header.
pub const COLLRS_MINOR: c_int = 1;
/// The patch level of this header.
pub const COLLRS_PATCH: c_int = 0;
/// The version of this header, as one number.
pub const COLLRS_VERSION_CODE: c_int = COLLRS_MAJOR * 10000 + COLLRS_MINOR * 100 + COLLRS_PATCH;

/// Stores the version of the loaded library in `*version`, in the form of `COLLRS_VERSION_CODE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsGetVersion(version: *mut c_int) -> collrsResult_t {
    guard("collrsGetVersion", || {
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(version, "version")?.write(COLLRS_VERSION_CODE) };
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_the_package_version() {
        let version = format!("{COLLRS_MAJOR}.{COLLRS_MINOR}.{COLLRS_PATCH}");
        assert_eq!(version, env!("CARGO_PKG_VERSION"));
    }
}
