//! Device memory that other processes can map. It lives until the last of them lets go, so a peer
//! may die while a kernel reads its staging.

use crate::cuda::context::Context;
use crate::cuda::driver::fetch;
use crate::cuda::driver::sys::{
    CUdevice_attribute, CUdeviceptr, CUmemAccess_flags, CUmemAccessDesc,
    CUmemAllocationGranularity_flags, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationType, CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType,
};
use crate::error::{Error, ErrorKind, Result};
use crate::os::fork::{Private, above_stdio};
use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// One rank's staging, as this process has mapped it.
pub struct Staging {
    context: Arc<Context>,
    pub address: CUdeviceptr,
    pub bytes: usize,
    is_mapped: bool,
}

/// An allocation that has no address yet. A mapping keeps it alive.
struct Handle<'a>(&'a Context, CUmemGenericAllocationHandle);

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        // SAFETY: this owns one reference.
        let _ = unsafe { self.0.driver.mem_release(self.1) };
    }
}

fn location(context: &Context) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: context.device }
}

impl Staging {
    /// At least `bytes` on this rank's device, with the descriptor that peers import.
    pub fn create(context: &Arc<Context>, bytes: usize) -> Result<(Self, Private<OwnedFd>)> {
        use CUdevice_attribute::*;
        let (driver, _entered) = (context.driver, context.enter()?);
        if context.attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? == 0
            || context.attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)?
                == 0
        {
            let text = format!("CUDA device {} cannot share memory by descriptor", context.device);
            return Err(Error::new(ErrorKind::Cuda, text));
        }
        let properties = CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: DESCRIPTOR,
            location: location(context),
            win32HandleMetaData: std::ptr::null_mut(),
            // SAFETY: these are integers, and zero asks for nothing.
            allocFlags: unsafe { std::mem::zeroed() },
        };
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: `fetch` gives a place for each answer. The descriptor is new, and ours.
        unsafe {
            let grain =
                fetch(|grain| driver.mem_get_allocation_granularity(grain, &properties, least))?;
            let bytes = bytes.next_multiple_of(grain);
            let handle = Handle(context, fetch(|it| driver.mem_create(it, bytes, &properties, 0))?);
            let file = fetch(|file: *mut c_int| {
                above_stdio(|| {
                    driver.mem_export_to_shareable_handle(file.cast(), handle.1, DESCRIPTOR, 0)
                })
            })?;
            let file = Private::open(|| Ok::<_, std::io::Error>(OwnedFd::from_raw_fd(file)))
                .map_err(|error| Error::system("export device memory", error))?;
            Ok((Self::map(context, &handle, bytes)?, file))
        }
    }

    /// A peer's staging of `bytes`. It fails if this device cannot reach that one.
    pub fn import(context: &Arc<Context>, file: BorrowedFd, bytes: usize) -> Result<Self> {
        let _entered = context.enter()?;
        let file = std::ptr::without_provenance_mut(file.as_raw_fd() as usize);
        // SAFETY: the driver takes the descriptor as a pointer's value, and checks it.
        let handle = fetch(|handle| unsafe {
            context.driver.mem_import_from_shareable_handle(handle, file, DESCRIPTOR)
        })?;
        Self::map(context, &Handle(context, handle), bytes)
    }

    fn map(context: &Arc<Context>, handle: &Handle, bytes: usize) -> Result<Self> {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let (driver, access) =
            (context.driver, CUmemAccessDesc { location: location(context), flags });
        // SAFETY: the range is reserved for this, and nothing uses it yet.
        unsafe {
            let address = fetch(|address| driver.mem_address_reserve(address, bytes, 0, 0, 0))?;
            let mut staging = Self { context: context.clone(), address, bytes, is_mapped: false };
            driver.mem_map(address, bytes, 0, handle.1, 0).check()?;
            staging.is_mapped = true;
            driver.mem_set_access(address, bytes, &access, 1).check()?;
            Ok(staging)
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: this owns the range, and outlives the streams and graphs that use it.
        self.context.release(|driver| unsafe {
            if self.is_mapped {
                let _ = driver.mem_unmap(self.address, self.bytes);
            }
            let _ = driver.mem_address_free(self.address, self.bytes);
        });
    }
}
