//! The device memory that the program has asked collrs for.

use super::context::Context;
use super::memory::Allocation;
use crate::error::Result;
use crate::os::fork::PerProcess;
use crate::os::sync::Mutex;
use std::collections::BTreeMap;

static LIVE: PerProcess<Mutex<BTreeMap<usize, Allocation>>> = PerProcess::new();

/// The address of new memory on the current device; `None` unless CUDA has been initialised.
pub fn allocate(bytes: usize) -> Result<Option<usize>> {
    let Some(context) = Context::current()? else { return Ok(None) };
    let allocation = Allocation::new(&context, bytes)?;
    let address = allocation.address as usize;
    LIVE.get().lock().insert(address, allocation);
    Ok(Some(address))
}

/// False if `address` is not from [`allocate`].
pub fn free(address: usize) -> bool {
    let allocation = LIVE.get().lock().remove(&address);
    allocation.is_some()
}
