//! Memory mappings, shared and private.

use super::fork::{Birth, Private};
use crate::error::{Error, Result};
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::ptr;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Zeroed, page-aligned memory that costs nothing until it is touched. A forked child lacks it.
pub struct Mapping {
    base: *mut u8,
    len: usize,
    birth: Birth,
}

// SAFETY: this owns the address range; those who use the memory order their own accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// Makes a nameless file that can never shrink, so that no mapping of it faults.
pub fn shared_file(len: usize) -> Result<Private<OwnedFd>> {
    let fail = |error| Error::system(&format!("create {len} bytes of shared memory"), error);
    // Growing a file past this limit raises a signal that would end the program.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if limit.is_some_and(|limit| limit < len as u64) {
        return Err(fail(rustix::io::Errno::FBIG));
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = Private::open(|| fs::memfd_create("collrs", flags)).map_err(fail)?;
    fs::ftruncate(&file, len as u64).map_err(fail)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .map_err(fail)?;
    Ok(file)
}

impl Mapping {
    pub fn private(len: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ACCESS, MapFlags::PRIVATE) };
        Self::adopt(base, len)
    }

    /// Maps the whole of a file from [`shared_file`].
    pub fn shared(file: impl AsFd) -> Result<Self> {
        let fail = |error| Error::system("inspect shared memory", error);
        if !fs::fcntl_get_seals(&file).map_err(fail)?.contains(SealFlags::SHRINK) {
            return Err(Error::remote("a peer's shared memory is not sealed"));
        }
        let len = fs::fstat(&file).map_err(fail)?.st_size as usize;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, ACCESS, MapFlags::SHARED, &file, 0) };
        Self::adopt(base, len)
    }

    fn adopt(base: rustix::io::Result<*mut std::ffi::c_void>, len: usize) -> Result<Self> {
        let base = base.map_err(|error| Error::system(&format!("map {len} bytes"), error))?;
        // SAFETY: the range was just mapped, and a child never uses what it inherited from us.
        let _ = unsafe { mm::madvise(base, len, Advice::LinuxDontFork) };
        Ok(Self { base: base.cast(), len, birth: Birth::now() })
    }

    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            // SAFETY: this owns the range, and its users keep it alive.
            let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
        }
    }
}
