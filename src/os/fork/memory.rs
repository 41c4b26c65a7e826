//! Gives a forked child its own copy of the heap's allocations, as `fork` does with other memory.
//!
//! The kernel cannot copy shared pages on write: a private mapping of the same file still shows the
//! parent's later changes. So the parent makes the copy before it forks, and the child moves it into
//! place.

use rustix::fd::{BorrowedFd, RawFd};
use rustix::fs::{SeekFrom, seek};
use rustix::io::{Errno, pread};
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

struct Slab {
    range: Range<usize>,
    /// The file that it maps whole, while it is shared.
    file: Option<RawFd>,
    /// The address of its copy, during a fork.
    copy: Option<usize>,
}

pub struct Memory {
    slabs: Vec<Slab>,
    /// The allocations that a child can use, each as its address and length.
    allocations: BTreeMap<usize, usize>,
}

/// Reads the parts of `range` that are not holes, to the same offsets from `into`.
///
/// # Safety
/// Those bytes from `into` are writable.
unsafe fn read_data(file: BorrowedFd, range: Range<usize>, into: usize) -> rustix::io::Result<()> {
    let mut at = range.start;
    while at < range.end {
        at = match seek(file, SeekFrom::Data(at as u64)) {
            Err(Errno::NXIO) => break,
            found => found? as usize,
        };
        let end = range.end.min(seek(file, SeekFrom::Hole(at as u64))? as usize);
        while at < end {
            let start = with_exposed_provenance_mut::<MaybeUninit<u8>>(into + at);
            // SAFETY: the caller's promise.
            let part = unsafe { std::slice::from_raw_parts_mut(start, end - at) };
            at += pread(file, part, at as u64)?.0.len().max(1);
        }
    }
    Ok(())
}

impl Slab {
    /// `None` if no copy is needed, or none can be made.
    fn copy(&self, allocations: &BTreeMap<usize, usize>) -> Option<usize> {
        let mut live = allocations.range(self.range.clone()).peekable();
        live.peek()?;
        // SAFETY: a slab's file stays open. The kernel picks the address of the copy, which is as
        // long as the slab, and nothing else knows of it.
        unsafe {
            let file = BorrowedFd::borrow_raw(self.file?);
            let copy = mm::mmap_anonymous(null_mut(), self.range.len(), ACCESS, PRIVATE).ok()?;
            let read = live.try_for_each(|(address, len)| {
                let offset = address - self.range.start;
                read_data(file, offset..offset + len, copy.expose_provenance())
            });
            read.inspect_err(|_| _ = mm::munmap(copy, self.range.len())).ok()?;
            Some(copy.addr())
        }
    }
}

impl Memory {
    pub const NONE: Self = Self { slabs: Vec::new(), allocations: BTreeMap::new() };

    /// Adds memory that stays mapped for good. If it maps a file, that stays open.
    pub fn add_slab(&mut self, range: Range<usize>, file: Option<RawFd>) {
        self.slabs.push(Slab { range, file, copy: None });
    }

    /// Whether `address` is in a slab of this process or an ancestor.
    pub fn contains(&self, address: usize) -> bool {
        self.slabs.iter().any(|slab| slab.range.contains(&address))
    }

    pub fn add_allocation(&mut self, address: usize, len: usize) {
        self.allocations.insert(address, len);
    }

    pub fn remove_allocation(&mut self, address: usize) {
        self.allocations.remove(&address);
    }

    pub(super) fn before_fork(&mut self) {
        for slab in &mut self.slabs {
            slab.copy = slab.copy(&self.allocations);
        }
    }

    pub(super) fn in_parent(&mut self) {
        for slab in &mut self.slabs {
            if let Some(copy) = slab.copy.take() {
                // SAFETY: the copy was for the child alone.
                let _ = unsafe { mm::munmap(with_exposed_provenance_mut(copy), slab.range.len()) };
            }
        }
    }

    /// Makes every slab private. One that has no copy maps its file privately, or at worst is made
    /// read-only, so that the child never writes to the parent's memory.
    pub(super) fn in_child(&mut self) {
        for slab in &mut self.slabs {
            let Some(file) = slab.file.take() else { continue };
            let (start, len) = (with_exposed_provenance_mut(slab.range.start), slab.range.len());
            // SAFETY: the child has one thread, and the file is still open. The slab is replaced by
            // memory in which its allocations have the same contents.
            unsafe {
                let moved = slab.copy.take().is_some_and(|copy| {
                    let copy = with_exposed_provenance_mut(copy);
                    mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, start).is_ok()
                });
                let (file, flags) = (BorrowedFd::borrow_raw(file), PRIVATE | MapFlags::FIXED);
                if !moved && mm::mmap(start, len, ACCESS, flags, file, 0).is_err() {
                    let _ = mm::mprotect(start, len, MprotectFlags::READ);
                }
            }
        }
    }
}
