//! Finds CUDA's memory in the calls of a communicator that was made before CUDA was initialised.
//!
//! The executor would fault on device memory, and read other kinds before a stream had filled them.
//! Nothing is loaded for this. Until CUDA starts, a buffer that was seen lately costs a look at the
//! coarse clock.

use super::driver::Driver;
use super::memory::Memory;
use crate::engine::Work;
use crate::error::{Error, Result};
use rustix::time::{ClockId, Timespec, clock_gettime};
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// No page is smaller, so all of one is the host's or all the device's.
const PAGE_BYTES: usize = 4096;
const SLOT_BITS: u32 = 6;
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
/// A heap that ends further than this from the program may not be next to it.
const LARGEST_PROGRAM: usize = 1 << 32;

/// Addresses that are known not to be the device's.
pub struct HostPages {
    /// Where the program's own image starts, and how far it and the heap behind it reach. No driver
    /// puts memory there.
    program: usize,
    program_bytes: AtomicUsize,
    /// Pages that a call used while CUDA had not started, each mixed with the time. A page can be
    /// freed and become the device's, but CUDA takes longer to start than the clock does to tick.
    recent: [AtomicU64; 1 << SLOT_BITS],
}

impl Default for HostPages {
    fn default() -> Self {
        // SAFETY: it only reads what the kernel gave the process.
        let program = unsafe { libc::getauxval(libc::AT_PHDR) } as usize;
        let recent = [const { AtomicU64::new(0) }; 1 << SLOT_BITS];
        Self { program, program_bytes: AtomicUsize::new(0), recent }
    }
}

/// # Safety
/// If `address` is pinned or managed memory, `stream` is null or a stream.
unsafe fn ask(driver: &Driver, address: usize, name: &str, stream: *mut c_void) -> Result<()> {
    // SAFETY: promised by the caller.
    let drain = || unsafe { driver.stream_synchronize(stream.cast()) }.check();
    match Memory::locate(driver, address).map(|found| found.0) {
        Ok(Memory::Device) => Err(Error::argument(format!(
            "{name} {address:#x} is CUDA device memory, but the communicator takes only host \
             memory, as CUDA was not initialised when it was made; call cudaSetDevice before the init"
        ))),
        Ok(Memory::Pinned | Memory::Managed) if !stream.is_null() => drain(),
        // A thread with no context has no default stream.
        Ok(Memory::Managed) => drain().or(Ok(())),
        _ => Ok(()),
    }
}

impl HostPages {
    /// Refuses device memory, and waits for `stream` if that may be using the memory. `name` is the
    /// argument's.
    ///
    /// # Safety
    /// If `address` is pinned or managed memory, `stream` is null or a stream.
    #[inline(always)]
    pub unsafe fn admit(&self, address: usize, name: &str, stream: *mut c_void) -> Result<()> {
        // SAFETY: promised by the caller.
        unsafe { self.admit_at(address, name, stream, &mut None) }
    }

    /// The buffers of one call share `now`, so that it reads the clock at most once.
    ///
    /// # Safety
    /// As for [`admit`](Self::admit).
    #[inline(always)]
    unsafe fn admit_at(
        &self,
        address: usize,
        name: &str,
        stream: *mut c_void,
        now: &mut Option<Timespec>,
    ) -> Result<()> {
        let in_program = address.wrapping_sub(self.program) < self.program_bytes.load(Relaxed);
        if address < PAGE_BYTES || (in_program && stream.is_null()) {
            return Ok(());
        }
        // Large buffers are often a power of two apart.
        let hash = ((address / PAGE_BYTES) as u64).wrapping_mul(SCATTER);
        let slot = &self.recent[(hash >> (u64::BITS - SLOT_BITS)) as usize];
        let now = now.get_or_insert_with(|| clock_gettime(ClockId::MonotonicCoarse));
        let entry = hash ^ ((now.tv_sec as u64) << 32 | now.tv_nsec as u64);
        if slot.load(Relaxed) == entry {
            return Ok(());
        }
        match self.started_driver() {
            // SAFETY: promised by the caller.
            Some(driver) => return unsafe { ask(driver, address, name, stream) },
            None => slot.store(entry, Relaxed),
        }
        Ok(())
    }

    /// It also notes how far the heap has grown.
    #[cold]
    fn started_driver(&self) -> Option<&'static Driver> {
        // SAFETY: an increment of zero changes nothing.
        let bytes = unsafe { libc::sbrk(0) }.addr().wrapping_sub(self.program);
        if bytes < LARGEST_PROGRAM {
            self.program_bytes.store(bytes, Relaxed);
        }
        Driver::linked().filter(|driver| driver.has_started())
    }

    /// [`admit`](Self::admit) for both buffers of a collective.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub unsafe fn admit_both(
        &self,
        input: *const u8,
        output: *const u8,
        stream: *mut c_void,
    ) -> Result<()> {
        let now = &mut None;
        // SAFETY: promised by the caller.
        unsafe {
            self.admit_at(input.addr(), "sendbuff", stream, now)?;
            if output == input {
                Ok(())
            } else {
                self.admit_at(output.addr(), "recvbuff", stream, now)
            }
        }
    }

    /// [`admit`](Self::admit) for each buffer of `work`.
    ///
    /// # Safety
    /// As there.
    #[inline]
    pub unsafe fn admit_work(&self, work: &Work, ranks: usize, stream: *mut c_void) -> Result<()> {
        // SAFETY: promised by the caller.
        let admit = |address, name| unsafe { self.admit(address, name, stream) };
        match work {
            Work::Collective(operation) if !operation.is_empty() => {
                // SAFETY: as above.
                unsafe { self.admit_both(operation.input, operation.output, stream) }
            }
            Work::Send(send) if send.bytes > 0 => admit(send.data.addr(), "sendbuff"),
            Work::Receive(receive) if receive.bytes > 0 => admit(receive.data.addr(), "recvbuff"),
            Work::Chain(_) => {
                let mut buffers = super::need::buffers(work, ranks).into_iter();
                buffers.try_for_each(|(address, name)| admit(address, name))
            }
            _ => Ok(()),
        }
    }
}
