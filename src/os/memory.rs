//! Memory mappings, shared and private.

use super::fork::{ForkCount, Private};
use crate::error::{Error, Result};
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::ffi::c_void;
use std::ptr;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Zeroed, page-aligned memory that costs nothing until it is touched. A forked child lacks it.
pub struct Mapping {
    base: *mut u8,
    len: usize,
    /// The [`inode`] of the file that it maps, if it maps one.
    pub inode: Option<u64>,
    fork_count: ForkCount,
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

/// The least of the limits on this process's address space and on the size of its files.
pub fn mapping_limit() -> u64 {
    use rustix::process::{Resource, getrlimit};
    let limits = [Resource::As, Resource::Fsize].map(|limit| getrlimit(limit).current);
    limits.into_iter().flatten().min().unwrap_or(u64::MAX)
}

/// Gives back the pages of a range in a shared file, if it is made of whole ones.
///
/// # Safety
/// Nothing needs the contents of the range.
pub unsafe fn discard(start: *mut u8, len: usize) {
    if (start.addr() | len).is_multiple_of(page_size()) {
        // SAFETY: the caller's promise.
        let _ = unsafe { mm::madvise(start.cast(), len, Advice::LinuxRemove) };
    }
}

/// Tells a file of [`shared_file`] from the others, in any process.
pub fn inode(file: impl AsFd) -> Option<u64> {
    fs::fstat(file).ok().map(|status| status.st_ino)
}

pub fn page_size() -> usize {
    // SAFETY: it only reads a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// What one page of eight-byte table entries maps: 2 MiB with pages of 4 KiB, and 512 MiB with 64 KiB.
pub fn huge_page_size() -> usize {
    page_size().pow(2) / 8
}

/// Where `len` bytes should start: on a huge page if they fill one, and otherwise on a page.
pub fn alignment_for(len: usize) -> usize {
    if len >= huge_page_size() { huge_page_size() } else { page_size() }
}

/// Maps a file from its start, where its huge pages can stay huge.
pub fn map_file(file: impl AsFd, len: usize) -> rustix::io::Result<*mut c_void> {
    let (len, spare) = (len.next_multiple_of(page_size()), alignment_for(len));
    // SAFETY: the kernel picks a range with room to spare, and only parts of that are replaced or
    // unmapped.
    unsafe {
        let (nothing, private) = (ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        let room = mm::mmap_anonymous(ptr::null_mut(), len + spare, nothing, private)?;
        let before = room.addr().wrapping_neg() % spare;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        let base = mm::mmap(room.byte_add(before), len, ACCESS, flags, file, 0)
            .inspect_err(|_| _ = mm::munmap(room, len + spare))?;
        if before > 0 {
            let _ = mm::munmap(room, before);
        }
        let _ = mm::munmap(base.byte_add(len), spare - before);
        Ok(base)
    }
}

/// Asks for huge pages behind as much of a mapped range as they fit, which makes that resident.
/// Linux does it from version 6.1 on, even where shared memory gets none by default.
///
/// # Safety
/// The range is readable.
pub unsafe fn make_huge(start: *mut u8, len: usize) {
    const MADV_COLLAPSE: i32 = 25;
    let huge = huge_page_size();
    let first = start.addr().wrapping_neg() % huge;
    for offset in (first..len.saturating_sub(huge - 1)).step_by(huge) {
        // SAFETY: the caller's promise, and the contents stay as they are. The kernel wants one
        // page to be there.
        unsafe {
            start.add(offset).read_volatile();
            if libc::madvise(start.add(offset).cast(), huge, MADV_COLLAPSE) != 0 {
                return;
            }
        }
    }
}

/// Has the kernel copy from process `pid`. Each piece is a destination here, an address there and a
/// length. True if all of it came.
///
/// # Safety
/// Each destination is writable for its length.
pub unsafe fn read_process<const N: usize>(pid: u32, pieces: [(*mut u8, usize, usize); N]) -> bool {
    let here = pieces.map(|(into, _, iov_len)| libc::iovec { iov_base: into.cast(), iov_len });
    let there = pieces.map(|(_, from, iov_len)| libc::iovec { iov_base: from as _, iov_len });
    // SAFETY: the caller's promise. The kernel checks the other process's addresses.
    let read = unsafe {
        libc::process_vm_readv(pid as _, here.as_ptr(), N as _, there.as_ptr(), N as _, 0)
    };
    usize::try_from(read) == Ok(pieces.iter().map(|piece| piece.2).sum())
}

impl Mapping {
    pub fn private(len: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ACCESS, MapFlags::PRIVATE) };
        Self::adopt(base, len, None)
    }

    /// Maps the whole of a file from [`shared_file`].
    pub fn shared(file: impl AsFd) -> Result<Self> {
        let fail = |error| Error::system("inspect shared memory", error);
        if !fs::fcntl_get_seals(&file).map_err(fail)?.contains(SealFlags::SHRINK) {
            return Err(Error::remote("a peer's shared memory is not sealed"));
        }
        let len = fs::fstat(&file).map_err(fail)?.st_size as usize;
        let mapping = Self::adopt(map_file(&file, len), len, inode(&file))?;
        // SAFETY: it only keeps the range out of a core dump, which would fill in all its holes.
        let _ = unsafe { mm::madvise(mapping.base.cast(), len, Advice::LinuxDontDump) };
        Ok(mapping)
    }

    fn adopt(
        base: rustix::io::Result<*mut c_void>,
        len: usize,
        inode: Option<u64>,
    ) -> Result<Self> {
        let base = base.map_err(|error| Error::system(&format!("map {len} bytes"), error))?;
        // SAFETY: the range was just mapped, and a child never uses what it inherited from us.
        let _ = unsafe { mm::madvise(base, len, Advice::LinuxDontFork) };
        Ok(Self { base: base.cast(), len, inode, fork_count: ForkCount::now() })
    }

    /// Makes a stray write of this process fault, where it would have changed another's memory.
    pub fn forbid_writes(&self) {
        // SAFETY: this owns the range, and its users only read.
        let _ = unsafe { mm::mprotect(self.base.cast(), self.len, mm::MprotectFlags::READ) };
    }

    /// Whether this is a forked child, which lacks the memory.
    pub fn is_inherited(&self) -> bool {
        self.fork_count.is_inherited()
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
        if !self.fork_count.is_inherited() {
            // SAFETY: this owns the range, and its users keep it alive.
            let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
        }
    }
}
