//! One lane between two ranks, over a ring in each direction.

mod zero_copy_reads;

use super::doorbell;
use super::ring::{Cell, INLINE_BYTES, Reader, Ring, Writer};
use super::segment::{CELLS, Segment, Staging};
use super::status_block::StatusBlock;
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
const LENT: u32 = 3;

/// What a link can owe to its peer besides a reason to wake: the end of a pin, and nothing yet.
const UNPIN: u32 = 1 << 31;
const LISTED: u32 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    No,
    /// The front frame is a zero-copy read.
    Yes,
    /// The peer has revoked a zero-copy read that was under way. The link shows no frame any more.
    Spoiled,
}

#[inline(always)]
fn unpack(descriptor: u32) -> (u32, usize) {
    (descriptor >> PLACE_SHIFT, (descriptor & ((1 << PLACE_SHIFT) - 1)) as usize)
}

/// How much of `len` bytes goes in the next frame. A message is cut into several, so that the reader
/// starts while the writer goes on. A reader that is `busy` writing gains nothing by that.
#[inline]
pub fn frame_bytes(len: usize, staging: usize, busy: bool) -> usize {
    let most = match busy {
        true => (staging / 16).clamp(32 << 10, 128 << 10),
        false => (len / 4).next_multiple_of(4096).clamp(8 << 10, 32 << 10),
    };
    most.min(staging / 2).min(len)
}

/// Its pointers lead into a segment that its owner keeps mapped.
pub struct ShmLink {
    outgoing: *const Ring<CELLS>,
    incoming: *const Ring<CELLS>,
    peer: *const StatusBlock,
    /// The reasons for which the peer's doorbell has yet to be rung, [`UNPIN`] and [`LISTED`].
    owed: u32,
    reader: Reader,
    /// Bytes of the front frame already consumed.
    offset: usize,
    /// The length of the front frame, as last peeked.
    length: usize,
    borrowing: Reading,
    /// By place, where the peer stages: for us alone, and for all. The other two are empty.
    sources: [Staging; 4],
    /// The zero-copy read that is out: its frame's number, its first term and its length.
    lent: Option<(u32, u64, usize)>,
    staging: Staging,
    store: StoreChoice,
    writer: Writer<CELLS>,
}

impl ShmLink {
    pub fn new(segment: &Segment, local_rank: usize, peer: usize, lane: Lane) -> Self {
        let (outgoing, staging) = segment.ring(local_rank, peer, lane);
        let (incoming, source) = segment.ring(peer, local_rank, lane);
        let nowhere = Staging { base: std::ptr::null_mut(), bytes: 0 };
        Self {
            outgoing,
            incoming,
            peer: segment.status_block(peer),
            owed: 0,
            reader: Reader::default(),
            offset: 0,
            length: 0,
            borrowing: Reading::No,
            sources: [nowhere, source, segment.common(peer), nowhere],
            lent: None,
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
    fn peer(&self) -> &StatusBlock {
        // SAFETY: the segment outlives this link.
        unsafe { &*self.peer }
    }

    #[inline(always)]
    fn post(&mut self, place: u32, len: usize, header: &Header, body: &[u64; 4]) -> u32 {
        self.owed |= doorbell::DATA;
        self.writer.post(self.rings().0, place << PLACE_SHIFT | len as u32, header, body)
    }

    /// # Safety
    /// `data` is readable for `len` bytes.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        header: &Header,
        data: *const u8,
        len: usize,
        busy: bool,
    ) -> Option<usize> {
        let mut body = [0; 4];
        if len <= INLINE_BYTES {
            self.writer.reserve(self.rings().0, 0)?;
            // SAFETY: the caller's promise; `body` holds `INLINE_BYTES`.
            unsafe { reduce::copy(body.as_mut_ptr().cast(), data, len, Store::Cached) };
            self.post(INLINE, len, header, &body);
            return Some(len);
        }
        let len = frame_bytes(len, self.staging.bytes, busy);
        let offset = self.writer.reserve(self.rings().0, len)?;
        let store = self.store_for(len);
        // SAFETY: the caller's promise; the reserved bytes are in the staging, and ours until posted.
        unsafe { reduce::copy(self.staging.base.add(offset), data, len, store) };
        body[0] = offset as u64;
        self.post(STAGED, len, header, &body);
        Some(len)
    }

    pub fn takes_whole(&self, len: usize) -> bool {
        frame_bytes(len, self.staging.bytes, false) == len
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

    /// Where a frame's bytes are, and how many, unless they overrun their place or are lent.
    #[inline(always)]
    fn locate(&self, cell: &Cell) -> Option<(*const u8, usize)> {
        let (place, length) = unpack(cell.descriptor.load(Relaxed));
        let (base, room) = match place {
            INLINE => (cell.body.as_ptr().cast::<u8>(), INLINE_BYTES),
            place => {
                let source = self.sources[place as usize];
                let start = cell.body[0].load(Relaxed) as usize;
                (source.base.wrapping_add(start).cast_const(), source.bytes.saturating_sub(start))
            }
        };
        (length <= room).then_some((base, length))
    }

    /// The bytes of the front frame, of which none are consumed, if it comes within so many `looks`
    /// and has this header and length.
    #[inline(always)]
    pub fn expect(&self, header: &Header, len: usize, looks: u32) -> Option<*const u8> {
        let look = || self.reader.front(self.rings().1);
        let look_again = |_| {
            std::hint::spin_loop();
            look()
        };
        let cell = look().or_else(|| (1..looks).find_map(look_again))?;
        let (base, length) = self.locate(cell)?;
        let is_same = |word: usize| cell.header[word].load(Relaxed) == header[word];
        (length == len && is_same(0) && is_same(1) && is_same(2)).then_some(base)
    }

    /// A zero-copy read counts as broken here: ask [`zero_copy_read`](Self::zero_copy_read) next.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Frame>, Broken> {
        let Some(cell) = self.reader.front(self.rings().1) else { return Ok(None) };
        let (base, length) =
            self.locate(cell).filter(|(_, len)| *len >= self.offset).ok_or(Broken)?;
        self.length = length;
        let header = std::array::from_fn(|word| cell.header[word].load(Relaxed));
        Ok(Some(Frame { header, data: base.wrapping_add(self.offset), len: length - self.offset }))
    }

    /// False if the bytes were lent, and have been revoked: what was read of them is worthless.
    #[inline(always)]
    pub fn consume(&mut self, bytes: usize) -> bool {
        if self.borrowing != Reading::No {
            return self.consume_lent(bytes);
        }
        self.offset += bytes;
        if self.offset == self.length {
            self.pop();
        }
        true
    }

    #[inline(always)]
    pub fn pop(&mut self) {
        self.offset = 0;
        self.reader.pop(self.rings().1);
        self.owed |= doorbell::ROOM;
    }

    #[inline(always)]
    pub fn owes(&self) -> bool {
        self.owed != 0
    }

    /// Makes the link one that [`owes`](Self::owes). True if it was not.
    #[inline(always)]
    pub fn incur(&mut self) -> bool {
        let owed = self.owed;
        self.owed |= LISTED;
        owed == 0
    }

    /// Follows [`doorbell::before_ringing`].
    #[inline(always)]
    pub fn pay(&mut self) {
        let owed = std::mem::take(&mut self.owed);
        if owed & UNPIN != 0 {
            self.rings().1.receipt().unpin();
        }
        self.peer().doorbell().ring(owed);
    }
}
