//! Allocating and registering buffers, and the memory that a communicator holds.

use super::registry::Comm;
use super::result::guard;
use super::{collrsComm_t, collrsResult_t, required};
use crate::os::heap;
use crate::{Error, Result};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

/// The alignment of what `collrsMemAllocHost` gives.
pub const COLLRS_MEM_ALIGNMENT: usize = 4096;

/// The one flag of `collrsCommSuspend`.
pub const COLLRS_SUSPEND_MEM: c_int = 1;

/// What `collrsCommMemStats` can report. The values are those of NCCL's `ncclStatGpuMem` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum collrsCommMemStat_t {
    /// The bytes that `collrsCommSuspend` would release: none.
    collrsStatMemSuspend = 0,
    /// 1 between `collrsCommSuspend` and `collrsCommResume`, otherwise 0.
    collrsStatMemSuspended = 1,
    /// The bytes that a suspend keeps: all.
    collrsStatMemPersist = 2,
    /// The bytes that this rank sets aside for staging and scratch, on the host and for its device.
    /// Pages that no call has touched are counted, though they cost nothing.
    collrsStatMemTotal = 3,
}

/// A [`collrsCommMemStat_t`] as C passes it: any integer.
pub type RawMemStat = c_int;

/// Stores in `*ptr` the address of `size` zeroed bytes of host memory, or NULL if `size` is zero or
/// the call fails. The other ranks of the host map it, and reduce and copy straight from it. Any
/// other memory serves as a buffer too, and ranks may mix the kinds in one call.
///
/// - It takes whole pages, which `collrsMemFree` gives back to the system.
/// - From 2 MiB it is put on huge pages, where Linux (from 6.1) has them. That makes it resident at
///   once, on the calling thread's NUMA node.
/// - Allocations share a few sealed `memfd` files, so a peer that may read one can read the others
///   in its file. If no file can be made, the memory is ordinary.
/// - A forked child gets its own copy. Shared pages cannot be copied on write, so `fork` copies
///   those in use at once. If the address space has no room for that, the child keeps its own
///   writes but sees its parent's later ones. `posix_spawn` and `vfork` copy nothing.
/// - If this process dies, its pages are released when its peers have destroyed their communicators
///   with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsMemAllocHost(ptr: *mut *mut c_void, size: usize) -> collrsResult_t {
    // SAFETY: the caller's pointer is valid if it is not null.
    guard("collrsMemAllocHost", || unsafe { allocate(ptr, size, host_memory) })
}

/// Stores in `*ptr` the address of `size` bytes, or NULL if `size` is zero or the call fails. They are
/// on the current CUDA device if CUDA has been initialised, and otherwise as from
/// `collrsMemAllocHost`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsMemAlloc(ptr: *mut *mut c_void, size: usize) -> collrsResult_t {
    let source = |size| match crate::cuda::allocate(size)? {
        Some(address) => Ok(std::ptr::without_provenance_mut(address)),
        None => host_memory(size),
    };
    // SAFETY: the caller's pointer is valid if it is not null.
    guard("collrsMemAlloc", || unsafe { allocate(ptr, size, source) })
}

fn host_memory(size: usize) -> Result<*mut c_void> {
    Ok(heap::allocate_for_program(size)?.as_ptr().cast())
}

/// # Safety
/// `ptr` is null or writable.
unsafe fn allocate(
    ptr: *mut *mut c_void,
    size: usize,
    source: fn(usize) -> Result<*mut c_void>,
) -> Result<()> {
    let out = required(ptr, "ptr")?;
    let address = if size == 0 { Ok(null_mut()) } else { source(size) };
    // SAFETY: the caller's promise.
    unsafe { out.write(address.clone().unwrap_or(null_mut())) };
    address.map(drop)
}

/// Frees what `collrsMemAlloc` or `collrsMemAllocHost` gave, once no call uses it. NULL is accepted,
/// and any other address is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsMemFree(ptr: *mut c_void) -> collrsResult_t {
    guard("collrsMemFree", || {
        // SAFETY: the caller is done with the memory.
        if ptr.is_null() || crate::cuda::free(ptr.addr()) || unsafe { heap::free(ptr.cast()) } {
            return Ok(());
        }
        Err(Error::argument(format!("ptr {ptr:p} is not from collrsMemAlloc, or was freed")))
    })
}

/// Checks its arguments and sets `*handle` to NULL. Buffers need no registration.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommRegister(
    comm: collrsComm_t,
    buff: *mut c_void,
    size: usize,
    handle: *mut *mut c_void,
) -> collrsResult_t {
    guard("collrsCommRegister", || {
        Comm::ready(comm)?;
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(handle, "handle")?.write(null_mut()) };
        if size > 0 {
            required(buff, "buff")?;
        }
        Ok(())
    })
}

/// Accepts the NULL `handle` that `collrsCommRegister` gave, and no other.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommDeregister(comm: collrsComm_t, handle: *mut c_void) -> collrsResult_t {
    guard("collrsCommDeregister", || deregister(comm, handle, "handle"))
}

pub(super) fn deregister(comm: collrsComm_t, handle: *mut c_void, name: &str) -> Result<()> {
    Comm::find(comm)?;
    if handle.is_null() {
        return Ok(());
    }
    Err(Error::argument(format!("{name} {handle:p} is not from a registration with collrs")))
}

/// Marks the communicator as suspended. It releases nothing, and stays usable. `flags` is 0 or
/// `COLLRS_SUSPEND_MEM`.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommSuspend(comm: collrsComm_t, flags: c_int) -> collrsResult_t {
    guard("collrsCommSuspend", || {
        let comm = Comm::ready(comm)?;
        if flags & !COLLRS_SUSPEND_MEM != 0 {
            return Err(Error::argument(format!("flags {flags:#x} has an unknown bit")));
        }
        comm.suspended.fetch_or(flags != 0, Relaxed);
        Ok(())
    })
}

/// Takes back the mark of `collrsCommSuspend`.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommResume(comm: collrsComm_t) -> collrsResult_t {
    guard("collrsCommResume", || Comm::ready(comm).map(|comm| comm.suspended.store(false, Relaxed)))
}

/// Stores the figure that `stat` names in `*value`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommMemStats(
    comm: collrsComm_t,
    stat: RawMemStat,
    value: *mut u64,
) -> collrsResult_t {
    guard("collrsCommMemStats", || {
        let comm = Comm::ready(comm)?;
        let figure = match stat {
            0 => 0,
            1 => comm.suspended.load(Relaxed).into(),
            2 | 3 => comm.inner.reserved_bytes()? as u64,
            _ => return Err(Error::argument(format!("stat {stat} is not a known statistic"))),
        };
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(value, "value")?.write(figure) };
        Ok(())
    })
}
