//! Frames that are known in advance, and taken whole.

use super::link::ShmLink;
use super::state::Shm;
use crate::transport::LinkId;
use crate::wire::Header;

impl Shm {
    /// The bytes of the front frame, if it is untouched, has this header and length, and is not a
    /// zero-copy read. `None` for a link that is not in shared memory.
    #[inline(always)]
    pub fn expect(&mut self, id: LinkId, header: &Header, len: usize) -> Option<*const u8> {
        self.links.get_mut(id.0)?.as_mut()?.expect(header, len)
    }

    /// Drops the frame that [`expect`](Self::expect) has shown.
    #[inline(always)]
    pub fn release_whole(&mut self, id: LinkId) {
        self.with_link(id, ShmLink::pop);
    }
}
