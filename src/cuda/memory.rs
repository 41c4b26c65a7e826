//! The kinds of memory, and allocations of them. Freeing one can wait for all the context's work.

use super::context::Context;
use super::driver::sys::{self, CUdeviceptr, CUmemorytype, CUpointer_attribute};
use super::driver::{Driver, fetch};
use crate::error::{Error, Result};
use crate::os::memory::Mapping;
use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

/// What an address leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// Ordinary host memory, which CUDA does not know.
    Pageable,
    /// Host memory that the host and the device can both use.
    Pinned,
    Managed,
    Device,
}

impl Memory {
    /// Refuses the memory of another device than the context's, which must be entered.
    pub fn at(context: &Context, address: usize, name: &str) -> Result<Self> {
        match Self::locate(context.driver, address)? {
            (_, Some(device)) if device != context.device => Err(Error::argument(format!(
                "{name} {address:#x} is memory of CUDA device {device}, but this rank is on device {}",
                context.device
            ))),
            (memory, _) => Ok(memory),
        }
    }

    /// With the device that it belongs to, if only one can use it.
    pub fn locate(driver: &Driver, address: usize) -> Result<(Self, Option<c_int>)> {
        use CUpointer_attribute::*;
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_HOST_POINTER,
        ];
        let (mut kind, mut managed, mut device, mut host): (c_uint, c_uint, c_int, usize) =
            (0, 0, 0, 0);
        let mut values: [*mut c_void; 4] = [
            (&raw mut kind).cast(),
            (&raw mut managed).cast(),
            (&raw mut device).cast(),
            (&raw mut host).cast(),
        ];
        let (names, values) = (attributes.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: each value has room for its attribute. The address is not dereferenced.
        unsafe { driver.pointer_get_attributes(4, names, values, address as u64) }.check()?;
        let on_host = kind == CUmemorytype::CU_MEMORYTYPE_HOST as c_uint;
        Ok(match kind {
            0 => (Self::Pageable, None),
            _ if managed != 0 => (Self::Managed, None),
            _ if on_host && host == address => (Self::Pinned, None),
            // Host memory under an address that only the device knows is treated as the device's.
            _ => (Self::Device, (!on_host).then_some(device)),
        })
    }

    /// Whether the executor can use it as it is.
    pub fn is_on_host(self) -> bool {
        matches!(self, Self::Pageable | Self::Pinned)
    }
}

/// Host memory that is held for as long as this lives.
pub trait Region: Send + Sync {
    fn base(&self) -> *mut u8;
    fn size(&self) -> usize;
}

impl Region for Mapping {
    fn base(&self) -> *mut u8 {
        self.base()
    }

    fn size(&self) -> usize {
        self.size()
    }
}

/// Page-locked host memory, whose address is the same on the device. It is not cleared.
pub struct Pinned {
    context: Arc<Context>,
    base: *mut u8,
    len: usize,
}

// SAFETY: this owns the allocation; those who use the memory order their own accesses.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: `fetch` gives a place for the answer.
        let base = fetch(|base| unsafe { context.driver.mem_host_alloc(base, len, flags) })
            .map_err(|error| error.context(format!("cannot pin {len} bytes of host memory")))?;
        Ok(Self { context: context.clone(), base: base.cast(), len })
    }
}

impl Region for Pinned {
    fn base(&self) -> *mut u8 {
        self.base
    }

    fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this owns the allocation, and its users keep it alive.
        self.context.release(|driver| _ = unsafe { driver.mem_free_host(self.base.cast()) });
    }
}

/// Host memory of ours that is pinned, and mapped into the device, for as long as this lives.
pub struct Registered<R: Region = Mapping> {
    context: Arc<Context>,
    pub mapping: R,
    /// Where the device finds it.
    pub address: CUdeviceptr,
}

impl<R: Region> Registered<R> {
    pub fn new(context: &Arc<Context>, mapping: R) -> Result<Self> {
        let (driver, _entered) = (context.driver, context.enter()?);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        let base = mapping.base().cast();
        // SAFETY: the mapping stays until it has been unregistered.
        unsafe { driver.mem_host_register(base, mapping.size(), flags) }.check()?;
        let mut registered = Self { context: context.clone(), mapping, address: 0 };
        // SAFETY: `fetch` gives a place for the answer.
        registered.address =
            fetch(|address| unsafe { driver.mem_host_get_device_pointer(address, base, 0) })?;
        Ok(registered)
    }
}

impl<R: Region> Region for Registered<R> {
    fn base(&self) -> *mut u8 {
        self.mapping.base()
    }

    fn size(&self) -> usize {
        self.mapping.size()
    }
}

impl<R: Region> Drop for Registered<R> {
    fn drop(&mut self) {
        let base = self.mapping.base().cast();
        // SAFETY: this registered it, and its users keep it alive.
        self.context.release(|driver| _ = unsafe { driver.mem_host_unregister(base) });
    }
}

/// Device memory.
pub struct Allocation {
    context: Arc<Context>,
    pub address: CUdeviceptr,
}

impl Allocation {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: `fetch` gives a place for the answer.
        let address = fetch(|address| unsafe { context.driver.mem_alloc(address, len) })
            .map_err(|error| error.context(format!("cannot allocate {len} bytes on the device")))?;
        Ok(Self { context: context.clone(), address })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this owns the allocation, and its users keep it alive.
        self.context.release(|driver| _ = unsafe { driver.mem_free(self.address) });
    }
}

/// The pinned memory that a communicator starts with.
pub struct PinnedMemory {
    /// All zeros.
    pub flags: Registered,
    pub slab: Pinned,
}
