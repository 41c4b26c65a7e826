//! The id by which ranks find each other.

use super::{collrsResult_t, required, result::guard};
use crate::{Error, Result, UniqueId};
use std::ffi::{c_char, c_int};

/// The size of a `collrsUniqueId`.
pub const COLLRS_UNIQUE_ID_BYTES: usize = 128;

/// Where the ranks of one communicator meet, and the secret that lets them in. Copy it as bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct collrsUniqueId {
    /// Opaque.
    pub internal: [c_char; COLLRS_UNIQUE_ID_BYTES],
}

impl collrsUniqueId {
    pub(super) fn parse(&self) -> Result<UniqueId> {
        UniqueId::from_bytes(&bytemuck::cast(self.internal))
            .map_err(|error| error.context("commId"))
    }
}

/// Makes the id for one new communicator. Call it once, hand `*uniqueId` to every rank, and keep
/// this process alive until they have all joined. Under `COLLRS_COMM_ID`, each rank may instead make
/// an id for itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsGetUniqueId(uniqueId: *mut collrsUniqueId) -> collrsResult_t {
    guard("collrsGetUniqueId", || {
        let out = required(uniqueId, "uniqueId")?;
        let internal = bytemuck::cast(UniqueId::new()?.to_bytes());
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { out.write(collrsUniqueId { internal }) };
        Ok(())
    })
}

/// The size of a `collrsPublicKey`.
pub const COLLRS_PUBLIC_KEY_BYTES: usize = 32;

/// Names a process to `collrsGetUniqueIdForKeys`. It is no secret. Copy it as bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct collrsPublicKey {
    /// Opaque.
    pub internal: [c_char; COLLRS_PUBLIC_KEY_BYTES],
}

/// Stores this process's public key, which never changes. A forked child has another.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsGetPublicKey(key: *mut collrsPublicKey) -> collrsResult_t {
    guard("collrsGetPublicKey", || {
        let (out, internal) = (required(key, "key")?, bytemuck::cast(UniqueId::public_key()?));
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { out.write(collrsPublicKey { internal }) };
        Ok(())
    })
}

/// Like `collrsGetUniqueId`, but the id holds no secret, so it may pass where others can read it. It
/// admits this process, and those whose public keys are among the `count` at `keys`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsGetUniqueIdForKeys(
    uniqueId: *mut collrsUniqueId,
    count: c_int,
    keys: *const collrsPublicKey,
) -> collrsResult_t {
    guard("collrsGetUniqueIdForKeys", || {
        let out = required(uniqueId, "uniqueId")?;
        let keys = match count {
            ..0 => return Err(Error::argument(format!("count is {count}; it cannot be negative"))),
            0 => &[],
            // SAFETY: the caller's pointer is valid for `count` keys, which are plain bytes.
            _ => unsafe {
                std::slice::from_raw_parts(
                    required(keys.cast_mut(), "keys")?.as_ptr().cast(),
                    count as usize,
                )
            },
        };
        let internal = bytemuck::cast(UniqueId::for_keys(keys)?.to_bytes());
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { out.write(collrsUniqueId { internal }) };
        Ok(())
    })
}
