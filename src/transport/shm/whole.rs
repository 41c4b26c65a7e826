//! Messages of one frame in shared memory, for a caller that moves each of them whole.

use super::link::ShmLink;
use super::state::Shm;
use crate::transport::LinkId;
use crate::wire::Header;

/// How often a frame is looked for by a caller that spins: for a few microseconds.
const LOOKS: u32 = 128;

impl Shm {
    /// A send, on a link that [takes `len` whole](Self::takes_whole).
    ///
    /// # Safety
    /// `data` is readable for `len` bytes.
    #[inline(always)]
    pub unsafe fn send_whole(
        &mut self,
        id: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Option<()> {
        // SAFETY: the caller's promise.
        self.with_link(id, |link| unsafe {
            match len {
                _ if !link.has_cell() => None,
                ..=super::ring::INLINE_BYTES => Some(link.send_inline(header, data, len)),
                _ => link.stage(header, data, len, true, false),
            }
        })
        .map(drop)
    }

    /// The bytes of the front frame, if it has this header and length, and is not a zero-copy read.
    #[inline(always)]
    pub fn expect(
        &mut self,
        id: LinkId,
        header: &Header,
        len: usize,
        spins: bool,
    ) -> Option<*const u8> {
        let Some(Some(link)) = self.links.get_mut(id.0) else { return None };
        link.expect(header, len, if spins { LOOKS } else { 1 })
    }

    /// Drops the frame that [`expect`](Self::expect) has shown.
    #[inline(always)]
    pub fn release_whole(&mut self, id: LinkId) {
        self.with_link(id, ShmLink::pop);
    }
}
