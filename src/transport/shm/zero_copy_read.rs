//! The words by which a rank can take back the memory that its peers read, at any time.
//!
//! A reader in another process cannot fault on that memory, so it reads first and then checks that
//! the sender has not revoked it. One in the sender's own process could, so it also *pins* the
//! memory while it reads, and the sender waits for that.

use super::sync::{AtomicU32, fence};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// The sender's word, for all its zero-copy reads on a communicator. They are revoked once, and
/// for good.
#[derive(Default)]
#[repr(transparent)]
pub struct Revocation(AtomicU32);

/// The reader's words, on one link.
#[derive(Default)]
#[repr(C)]
pub struct Receipt {
    pinned: AtomicU32,
    /// The bytes of the last zero-copy read that it took. The release of that read's cell
    /// covers it.
    pub taken: AtomicU32,
}

impl Revocation {
    /// For the next communicator to use the word.
    pub fn clear(&self) {
        self.0.store(0, Relaxed);
    }

    /// After this, the sender may write its buffers; and unmap them, once no receipt is pinned.
    pub fn announce(&self) {
        self.0.store(1, Relaxed);
        // Ordered with the fence in `Receipt::pin`, and released to the one in `spoils`.
        fence(SeqCst);
    }

    /// Whether what was read before this call may be stale.
    #[inline]
    pub fn spoils(&self) -> bool {
        fence(Acquire);
        self.0.load(Relaxed) != 0
    }
}

impl Receipt {
    /// True if the memory stays mapped until [`unpin`](Self::unpin), which must follow in
    /// any case.
    pub fn pin(&self, revoke: &Revocation) -> bool {
        self.pinned.store(1, Relaxed);
        fence(SeqCst);
        revoke.0.load(Relaxed) == 0
    }

    pub fn unpin(&self) {
        // Released to `is_pinned`: the reads are over.
        self.pinned.store(0, Release);
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned.load(Acquire) != 0
    }
}
