//! The id by which ranks find each other.

use super::{collrsResult_t, required, result::guard};
use crate::{Result, UniqueId};
use std::ffi::c_char;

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
