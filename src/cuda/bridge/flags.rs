//! The words of host memory through which a stream and the proxy thread signal each other.

use crate::cuda::driver::sys::CUdeviceptr;
use crate::cuda::flag::Flag;
use crate::cuda::memory::Registered;

/// The memory is ours, so the proxy thread can read it even if CUDA has shut down.
pub struct Flags(pub Registered);

impl Flags {
    fn all(&self) -> &[Flag; 5] {
        // SAFETY: the page is aligned and starts as zeros, and a flag is all atomics.
        unsafe { &*self.0.mapping.base().cast() }
    }

    pub fn doorbell(&self) -> &Flag {
        &self.all()[0]
    }

    pub fn copied(&self) -> &Flag {
        &self.all()[1]
    }

    pub fn done(&self) -> &Flag {
        &self.all()[2]
    }

    pub fn replayed(&self) -> &Flag {
        &self.all()[3]
    }

    pub fn permit(&self) -> &Flag {
        &self.all()[4]
    }

    /// Where the device finds them, in the order above.
    pub fn addresses(&self) -> [CUdeviceptr; 5] {
        [0, 1, 2, 3, 4].map(|index| self.0.address + (index * size_of::<Flag>()) as u64)
    }
}
