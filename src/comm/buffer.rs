//! Host memory that peers read without a copy.

use crate::error::{Error, Result};
use crate::os::heap;
use crate::types::Element;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

/// A slice that the other ranks of its host can map, so that they reduce and copy straight from it.
/// It serves wherever a slice does, and ranks may mix it with other memory in one call.
///
/// ```
/// use collrs::{Communicator, HostBuffer, ReduceOp};
///
/// let comm = Communicator::from_env()?;
/// let mut gradients = HostBuffer::<f32>::zeroed(1 << 20)?;
/// gradients.fill(1.0);
/// comm.all_reduce_in_place(&mut gradients, ReduceOp::Sum)?;
/// assert_eq!(gradients[7], comm.size() as f32);
/// # Ok::<(), collrs::Error>(())
/// ```
#[derive(Debug)]
pub struct HostBuffer<T: Element> {
    start: NonNull<T>,
    len: usize,
}

// SAFETY: it owns its elements, as a `Box<[T]>` does.
unsafe impl<T: Element> Send for HostBuffer<T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for HostBuffer<T> {}

impl<T: Element> HostBuffer<T> {
    /// `len` zeros. It takes whole pages.
    pub fn zeroed(len: usize) -> Result<Self> {
        let start = match len.checked_mul(size_of::<T>()) {
            None => return Err(Error::argument(format!("{len} elements do not fit in memory"))),
            Some(0) => NonNull::dangling(),
            Some(bytes) => heap::allocate_for_program(bytes)?.cast(),
        };
        Ok(Self { start, len })
    }
}

impl<T: Element> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the allocation holds `len` elements, and any bits are an element.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T: Element> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above. Peers read it only during a call, which borrows it.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T: Element> Drop for HostBuffer<T> {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: this is the allocation's one owner.
            unsafe { heap::free(self.start.as_ptr().cast()) };
        }
    }
}
