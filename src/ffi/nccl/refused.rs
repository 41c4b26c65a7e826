//! Requests that collrs cannot honour, though they need no GPU.

use crate::Error;
use crate::ffi::result::guard;
use crate::ffi::{collrsResult_t, group, sized};
use std::ffi::{c_char, c_int, c_uint, c_void};

/// `ncclEncryptionConfig_t`.
#[repr(C)]
struct Encryption {
    size: usize,
    magic: c_uint,
    version: c_uint,
    mode: c_int,
    key: *const c_char,
}

twins!(ncclSetEncryption(config: *const Encryption) -> collrsResult_t {
    guard("ncclSetEncryption", || {
        if config.is_null() {
            return Ok(());
        }
        // SAFETY: the caller's struct is valid; zero is a valid integer and a valid pointer.
        match unsafe { sized::read(config, "config", "NCCL_ENCRYPTION_CONFIG_INITIALIZER") }?.mode {
            0 => Ok(()),
            1 => Err(Error::usage("not supported by collrs: traffic is never encrypted")),
            mode => Err(Error::argument(format!("config.mode {mode} is not a known mode"))),
        }
    })
});

// It stands in for `ncclGroupEnd`, so it closes the group that it cancels.
twins!(ncclGroupSimulateEnd(_: *mut c_void) -> collrsResult_t {
    let code = group::guard("ncclGroupSimulateEnd", || {
        Err(Error::usage("not supported by collrs: a group's time is not estimated"))
    });
    if group::is_open() {
        group::collrsGroupEnd();
    }
    code
});
