//! `ncclSetEncryption`. Its key is the process's secret. Traffic is encrypted with or without one.

use crate::ffi::result::guard;
use crate::ffi::{collrsResult_t, sized};
use crate::{Error, config};
use std::ffi::{CStr, c_char, c_int, c_uint};

/// As in NCCL.
const SHORTEST_KEY: usize = 32;

/// `ncclEncryptionConfig_t`.
#[repr(C)]
struct Encryption {
    size: usize,
    magic: c_uint,
    version: c_uint,
    mode: c_int,
    psk: *const c_char,
}

twins!(ncclSetEncryption(config: *const Encryption) -> collrsResult_t {
    guard("ncclSetEncryption", || {
        // SAFETY: the caller's struct is valid; zero is a valid integer and a valid pointer.
        let read = || unsafe { sized::read(config, "config", "NCCL_ENCRYPTION_CONFIG_INITIALIZER") };
        let secret = match (!config.is_null()).then(read).transpose()? {
            None | Some(Encryption { mode: 0, .. }) => None,
            Some(Encryption { mode: 1, psk, .. }) => {
                // SAFETY: the caller's key ends in a zero.
                let key = (!psk.is_null()).then(|| unsafe { CStr::from_ptr(psk) }.to_bytes());
                let short = || Error::argument(format!("config.psk must have {SHORTEST_KEY} bytes or more"));
                Some(key.filter(|key| key.len() >= SHORTEST_KEY).ok_or_else(short)?.to_vec())
            }
            Some(Encryption { mode, .. }) => {
                return Err(Error::argument(format!("config.mode {mode} is not a known mode")));
            }
        };
        config::set_programs_secret(secret);
        Ok(())
    })
});
