//! Host memory that other processes can map.
//!
//! Allocations are runs of pages in a few *slabs*. A slab is a sparse sealed file that is never
//! unmapped, so a peer maps each once, and a read of freed memory finds zeros and does not fault.

use super::fork::{self, PerProcess, Private};
use super::memory;
use crate::error::{Error, Result};
use crate::os::sync::Mutex;
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use std::collections::{BTreeMap, HashMap};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

/// Each slab is twice as large as the last, or more, while the address space allows it.
pub const MOST_SLABS: usize = 32;
const FIRST_SLAB: usize = 64 << 20;

struct Slab {
    base: usize,
    len: usize,
    /// `None` if no file could be made. The memory is then private, and peers get copies of it.
    file: Option<Arc<Private<OwnedFd>>>,
}

/// Runs of pages, each as its address and length.
#[derive(Default)]
struct Runs {
    /// For each slab, with no two that touch.
    free: Vec<BTreeMap<usize, usize>>,
    taken: HashMap<usize, usize>,
}

#[derive(Default)]
struct Heap {
    slabs: [OnceLock<Slab>; MOST_SLABS],
    runs: Mutex<Runs>,
    frees: AtomicU64,
}

static HEAP: PerProcess<Heap> = PerProcess::new();

/// Where bytes lie in the heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub slab: usize,
    pub offset: usize,
}

impl Slab {
    fn new(len: usize) -> rustix::io::Result<Self> {
        let (file, access) = (memory::shared_file(len).ok(), ProtFlags::READ | ProtFlags::WRITE);
        let base = match &file {
            Some(file) => memory::map_file(file, len),
            // SAFETY: the kernel picks the address, so nothing is replaced.
            None => unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) },
        }?
        .expose_provenance();
        let descriptor = file.as_ref().map(|file| file.as_raw_fd());
        fork::with_memory(|memory| memory.add_slab(base..base + len, descriptor));
        Ok(Self { base, len, file: file.map(Arc::new) })
    }
}

impl Heap {
    fn slabs(&self) -> impl Iterator<Item = &Slab> {
        self.slabs.iter().map_while(OnceLock::get)
    }

    fn slab_of(&self, address: usize) -> Option<(usize, &Slab)> {
        self.slabs().enumerate().find(|(_, slab)| address.wrapping_sub(slab.base) < slab.len)
    }

    /// The first free pages that hold `len` bytes, from the start of a huge page if they fill one.
    fn take(&self, len: usize) -> rustix::io::Result<usize> {
        let alignment = memory::alignment_for(len);
        let Runs { free, taken } = &mut *self.runs.lock();
        loop {
            for runs in free.iter_mut() {
                let mut ends = runs.iter().map(|(address, run)| (*address, address + run));
                let fit = ends.find(|(first, end)| first.next_multiple_of(alignment) + len <= *end);
                let Some((first, end)) = fit else { continue };
                let address = first.next_multiple_of(alignment);
                runs.remove(&first);
                let rests = [(first, address - first), (address + len, end - address - len)];
                runs.extend(rests.into_iter().filter(|(_, rest)| *rest > 0));
                taken.insert(address, len);
                return Ok(address);
            }
            let slot = self.slabs.get(free.len()).ok_or(Errno::NOMEM)?;
            let least = len + alignment;
            let roomy = self.slabs().last().map_or(FIRST_SLAB, |last| 2 * last.len).max(least);
            let slab = Slab::new(roomy).or_else(|_| Slab::new(least))?;
            free.push(BTreeMap::from([(slab.base, slab.len)]));
            slot.get_or_init(|| slab);
        }
    }
}

/// A sparse file takes any size, and fails only when it is touched. So refuse what `malloc` would.
fn fits_the_machine(len: usize) -> bool {
    len <= FIRST_SLAB || len as u128 <= super::host::memory()
}

/// As [`allocate`], for the program's own data. A forked child gets a copy.
pub fn allocate_for_program(bytes: usize) -> Result<NonNull<u8>> {
    let start = allocate(bytes)?;
    fork::with_memory(|memory| memory.add_allocation(start.addr().get(), bytes));
    Ok(start)
}

/// `bytes` zeros, which must be more than none, at the start of a page. A forked child must not use
/// them.
pub fn allocate(bytes: usize) -> Result<NonNull<u8>> {
    let len = bytes.checked_next_multiple_of(memory::page_size());
    let len = len.filter(|len| fits_the_machine(*len)).ok_or(Errno::NOMEM);
    let address = len
        .and_then(|len| HEAP.get().take(len))
        .map_err(|error| Error::system(&format!("allocate {bytes} bytes"), error))?;
    let start = ptr::with_exposed_provenance_mut(address);
    // SAFETY: the run is mapped, and not yet handed out.
    unsafe { memory::make_huge(start, bytes) };
    Ok(NonNull::new(start).expect("a mapping is not at zero"))
}

/// Gives an allocation's pages back to the system. False if `start` is not that of a live one.
/// What a forked child has inherited is accepted, and stays mapped.
///
/// # Safety
/// This process does not use the allocation again.
pub unsafe fn free(start: *mut u8) -> bool {
    let (heap, mut address) = (HEAP.get(), start.addr());
    let Some((index, slab)) = heap.slab_of(address) else {
        return fork::with_memory(|memory| memory.contains(address));
    };
    let Some(mut len) = heap.runs.lock().taken.remove(&address) else { return false };
    fork::with_memory(|memory| memory.remove_allocation(address));
    let advice = if slab.file.is_some() { libc::MADV_REMOVE } else { libc::MADV_DONTNEED };
    // SAFETY: the run is in no list, so it is this thread's alone.
    unsafe {
        // The kernel refuses for pages that are locked in memory. The call goes through the C library,
        // where libfabric's cache of registrations looks for it.
        if libc::madvise(start.cast(), len, advice) != 0 {
            start.write_bytes(0, len);
        }
    }
    heap.frees.fetch_add(1, SeqCst);
    let free = &mut heap.runs.lock().free[index];
    len += free.remove(&(address + len)).unwrap_or(0);
    if let Some((before, run)) = free.range(..address).next_back()
        && before + run == address
    {
        (address, len) = (*before, run + len);
    }
    free.insert(address, len);
    true
}

/// How many allocations have been freed. While this stays the same, the heap keeps its pages.
pub fn frees() -> u64 {
    HEAP.get().frees.load(SeqCst)
}

/// Where peers can find `len` bytes at `start`, if they can. It takes no lock.
#[inline]
pub fn find(start: *const u8, len: usize) -> Option<Allocation> {
    let (index, slab) = HEAP.get().slab_of(start.addr())?;
    let offset = start.addr() - slab.base;
    (slab.file.is_some() && len <= slab.len - offset).then_some(Allocation { slab: index, offset })
}

/// The file of a slab that [`find`] has named.
pub fn file(slab: usize) -> Option<Arc<Private<OwnedFd>>> {
    HEAP.get().slabs[slab].get()?.file.clone()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

    #[test]
    fn allocations_are_zeroed_apart_and_reused() {
        let steps = prop::collection::vec((1usize..24 << 20, any::<prop::sample::Index>()), 1..24);
        let config = Config { cases: 24, failure_persistence: None, ..Config::default() };
        let random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let run = |steps: Vec<(usize, prop::sample::Index)>| {
            let mut live: Vec<(*mut u8, usize)> = Vec::new();
            for (len, victim) in steps {
                let start = allocate(len).unwrap().as_ptr();
                let apart = |&(other, size): &(*mut u8, usize)| {
                    other.addr() + size <= start.addr() || start.addr() + len <= other.addr()
                };
                assert!(live.iter().all(apart) && find(start, len).is_some());
                // SAFETY: the allocation has `len` bytes, and each is freed once.
                unsafe {
                    assert_eq!((start.replace(1), start.add(len / 2).replace(1)), (0, 0));
                    live.push((start, len));
                    if live.len() > 4 {
                        assert!(free(live.swap_remove(victim.index(5)).0));
                    }
                }
            }
            // SAFETY: as above.
            assert!(live.into_iter().all(|(start, _)| unsafe { free(start) }));
            Ok(())
        };
        TestRunner::new_with_rng(config, random).run(&steps, run).unwrap();
        // Gigabytes have been taken, and never more than 120 MiB at once.
        assert!(HEAP.get().slabs().count() <= 3);
    }
}
