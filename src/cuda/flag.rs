//! Words of host memory by which a stream and a thread, or two streams, signal to each other.
//!
//! A stream's wait cannot be cancelled, only satisfied, and steps that are already queued would
//! clear a signal again. So a flag has two halves. Signals go to the low one. The high one is a
//! mark that only the host sets, and nothing clears. A wait reads both, so the mark ends all
//! waits: those that are queued, and those of any later replay of a graph.

use super::driver::sys::{self, CUdeviceptr, CUstreamBatchMemOpParams, CUstreamBatchMemOpType};
use crate::os::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

/// All zeros is a flag with no signal. It has a cache line to itself.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Flag {
    signal: AtomicU32,
    mark: AtomicU32,
}

/// Orders earlier accesses before a store, as a device sees them. A release covers neither x86's
/// non-temporal stores, nor on Arm an observer that is not a processor.
fn before_writing() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes nothing.
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags))
    }
}

/// Orders a load of what a device has written before later accesses.
fn after_reading() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes nothing.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags))
    }
}

impl Flag {
    /// The signal. What its writer did before is visible afterwards.
    pub fn get(&self) -> u32 {
        let signal = self.signal.load(Acquire);
        after_reading();
        signal
    }

    /// Signals, after all this thread's stores, the non-temporal ones too.
    pub fn set(&self, value: u32) {
        before_writing();
        self.signal.store(value, Release);
    }

    /// Ends every wait on this flag, for good. Record the error first: the outputs will be garbage.
    pub fn abort(&self) {
        before_writing();
        self.mark.store(1, Release);
    }

    pub fn is_aborted(&self) -> bool {
        self.mark.load(Acquire) != 0
    }
}

/// A step of a stream, on the flag at a device address.
#[derive(Clone, Copy)]
pub enum Signal {
    /// Waits until the signal is at least this, or the flag is aborted.
    Await(CUdeviceptr, u32),
    /// Sets the signal, once the stream's earlier work is visible to the whole system.
    Set(CUdeviceptr, u32),
}

impl Signal {
    pub(super) fn encode(self) -> CUstreamBatchMemOpParams {
        use CUstreamBatchMemOpType::*;
        let mut step = CUstreamBatchMemOpParams { pad: [0; 6] };
        match self {
            Self::Await(address, value) => {
                step.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
                step.waitValue.address = address;
                step.waitValue.__bindgen_anon_1.value64 = value.into();
                step.waitValue.flags =
                    sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
            }
            Self::Set(address, value) => {
                step.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
                step.writeValue.address = address;
                step.writeValue.__bindgen_anon_1.value = value;
            }
        }
        step
    }
}
