//! Buffers that something else is still filling, or is waiting to empty, while the work runs.
//!
//! A position counts bytes from the start of each block: of a rank's block where a buffer has one
//! for each rank, and otherwise of the whole buffer. Peers see no difference.

use std::ops::Deref;
use std::ptr::NonNull;

/// The bytes of a block that a plan of one round moves between two looks at its progress flags.
pub const STEP_BYTES: usize = 256 << 10;

pub trait ProgressFlags: Sync {
    /// How far the input is there. The rest comes without any help from the executor.
    fn readable(&self) -> usize;

    /// Lets a moment pass, when more input is needed. No doorbell rings for that.
    fn pause(&self);

    /// The output is final as far as `position`.
    fn written(&self, position: usize);
}

/// Progress flags that the executor may use until the work ends, as it may the buffers.
#[derive(Clone, Copy)]
pub struct ProgressRef(NonNull<dyn ProgressFlags>);

// SAFETY: it stands for a shared reference to something that is `Sync`.
unsafe impl Send for ProgressRef {}

impl ProgressRef {
    /// # Safety
    /// `progress_flags` stays where it is until the work that gets this has finished.
    pub unsafe fn new(progress_flags: &(dyn ProgressFlags + 'static)) -> Self {
        Self(progress_flags.into())
    }
}

impl Deref for ProgressRef {
    type Target = dyn ProgressFlags;

    fn deref(&self) -> &Self::Target {
        // SAFETY: promised to `new`; only unfinished work looks at its progress flags.
        unsafe { self.0.as_ref() }
    }
}
