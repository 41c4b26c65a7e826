//! One lane between two ranks, over a ring in each direction.

use super::bell::{self, Bell};
use super::ring::{INLINE_BYTES, Reader, Ring, Writer};
use super::segment::{CELLS, Segment, Staging};
use super::store::StoreChoice;
use crate::reduce::{self, Store};
use crate::transport::{Broken, Frame};
use crate::wire::{Header, Lane};
use std::sync::atomic::Ordering::Relaxed;

/// A descriptor is a frame's length, with where its bytes are in the top two bits.
const PLACE_SHIFT: u32 = 30;
const INLINE: u32 = 0;
const STAGED: u32 = 1;
const COMMON: u32 = 2;

/// How much of `len` bytes goes in the next frame. A message is cut into several, so that the reader
/// starts while the writer goes on.
#[inline]
pub fn frame_bytes(len: usize, staging: usize) -> usize {
    (len / 4).next_multiple_of(4096).clamp(8 << 10, 32 << 10).min(staging / 2).min(len)
}

/// Its pointers lead into a segment that its owner keeps mapped.
pub struct ShmLink {
    outgoing: *const Ring<CELLS>,
    incoming: *const Ring<CELLS>,
    peer_bell: *const Bell,
    /// The reasons for which the peer's bell has yet to be rung.
    owed: u32,
    reader: Reader,
    /// Bytes of the front frame already consumed.
    offset: usize,
    /// The length of the front frame, as last peeked.
    length: usize,
    /// Where the peer stages for us alone, and for all.
    sources: [Staging; 2],
    staging: Staging,
    store: StoreChoice,
    writer: Writer<CELLS>,
}

impl ShmLink {
    pub fn new(segment: &Segment, seat: usize, peer: usize, lane: Lane) -> Self {
        let (outgoing, staging) = segment.ring(seat, peer, lane);
        let (incoming, source) = segment.ring(peer, seat, lane);
        Self {
            outgoing,
            incoming,
            peer_bell: segment.board(peer).bell(),
            owed: 0,
            reader: Reader::default(),
            offset: 0,
            length: 0,
            sources: [source, segment.common(peer)],
            staging,
            store: StoreChoice::default(),
            writer: Writer::new(staging.bytes),
        }
    }

    #[inline(always)]
    fn rings<'a>(&self) -> (&'a Ring<CELLS>, &'a Ring<CELLS>) {
        // SAFETY: the segment outlives this link, and no reference is kept beyond a method.
        unsafe { (&*self.outgoing, &*self.incoming) }
    }

    #[inline(always)]
    fn post(&mut self, place: u32, len: usize, header: &Header, body: &[u64; 4]) -> u32 {
        self.owed |= bell::DATA;
        self.writer.post(self.rings().0, place << PLACE_SHIFT | len as u32, header, body)
    }

    /// # Safety
    /// `data` is readable for `len` bytes.
    #[inline(always)]
    pub unsafe fn send(&mut self, header: &Header, data: *const u8, len: usize) -> Option<usize> {
        let mut body = [0; 4];
        if len <= INLINE_BYTES {
            self.writer.reserve(self.rings().0, 0)?;
            // SAFETY: the caller's promise; `body` holds `INLINE_BYTES`.
            unsafe { reduce::copy(body.as_mut_ptr().cast(), data, len, Store::Cached) };
            self.post(INLINE, len, header, &body);
            return Some(len);
        }
        let len = frame_bytes(len, self.staging.bytes);
        let offset = self.writer.reserve(self.rings().0, len)?;
        let store = self.store_for(len);
        // SAFETY: the caller's promise; the reserved bytes are in the staging, and ours until posted.
        unsafe { reduce::copy(self.staging.base.add(offset), data, len, store) };
        body[0] = offset as u64;
        self.post(STAGED, len, header, &body);
        Some(len)
    }

    /// The kind of store that gets `bytes` to this peer fastest.
    #[inline(always)]
    pub fn store_for(&mut self, bytes: usize) -> Store {
        let ring = self.rings().0;
        self.store.choose(bytes, || self.writer.refresh(ring))
    }

    /// Whether [`point_to`](Self::point_to) may be called.
    pub fn has_cell(&mut self) -> bool {
        self.writer.reserve(self.rings().0, 0).is_some()
    }

    /// Sends bytes that lie in the common staging. Gives the frame's number.
    pub fn point_to(&mut self, header: &Header, offset: usize, len: usize) -> u32 {
        self.post(COMMON, len, header, &[offset as u64, 0, 0, 0])
    }

    pub fn has_consumed(&mut self, number: u32) -> bool {
        self.writer.is_consumed(number) || {
            self.writer.refresh(self.rings().0);
            self.writer.is_consumed(number)
        }
    }

    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.reader.front(self.rings().1).is_some()
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Frame>, Broken> {
        let Some(cell) = self.reader.front(self.rings().1) else { return Ok(None) };
        let descriptor = cell.descriptor.load(Relaxed);
        let length = (descriptor & ((1 << PLACE_SHIFT) - 1)) as usize;
        let (base, room) = match descriptor >> PLACE_SHIFT {
            INLINE => (cell.body.as_ptr().cast::<u8>(), INLINE_BYTES),
            place => {
                let source = self.sources[usize::from(place != STAGED)];
                let start = cell.body[0].load(Relaxed) as usize;
                (source.base.wrapping_add(start).cast_const(), source.bytes.saturating_sub(start))
            }
        };
        if length > room || length < self.offset {
            return Err(Broken);
        }
        self.length = length;
        let header = std::array::from_fn(|word| cell.header[word].load(Relaxed));
        Ok(Some(Frame { header, data: base.wrapping_add(self.offset), len: length - self.offset }))
    }

    #[inline(always)]
    pub fn consume(&mut self, bytes: usize) {
        self.offset += bytes;
        if self.offset == self.length {
            self.offset = 0;
            self.reader.pop(self.rings().1);
            self.owed |= bell::ROOM;
        }
    }

    #[inline(always)]
    pub fn owes_ring(&self) -> bool {
        self.owed != 0
    }

    /// Follows [`bell::before_ringing`].
    #[inline(always)]
    pub fn ring(&mut self) {
        // SAFETY: the segment outlives this link.
        unsafe { &*self.peer_bell }.ring(std::mem::take(&mut self.owed));
    }
}
