//! One lane between two ranks, over a ring in each direction.
//!
//! A message is cut into frames of up to 32 KiB, so that the reader starts while the writer goes
//! on. Where both ends are sending, that gains nothing, and frames have up to 128 KiB. A frame of
//! up to 32 bytes travels in its cell, and a larger one in staging. A send to several peers is
//! written once, to staging that they all read.

mod zero_copy_reads;

use super::arena::{CELLS, LARGEST_BLOCK, Region};
use super::copies::SideCopy;
use super::doorbell;
use super::lookahead::{self, Guess};
use super::ring::{Cell, INLINE_BYTES, Reader, Ring, Writer};
use super::segment::Slots;
use super::staging::{Blocks, Posting, Room, Sender};
use super::status_block::StatusBlock;
use super::store::{SMALLEST_STREAMED, StoreChoice};
use crate::os::prefetch;
use crate::reduce::{self, Store};
use crate::transport::{Broken, Frame, LinkId};
use crate::wire::Header;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

/// A descriptor is a frame's length, with where its bytes are in the top two bits.
const PLACE_SHIFT: u32 = 30;
const INLINE: u32 = 0;
const STAGED: u32 = 1;
const IN_PLACE: u32 = 2;
/// Staged past the caches.
const STREAMED: u32 = 3;

/// What a link can have pending besides a reason to wake its peer: the end of a pin.
const UNPIN: u32 = 1 << 31;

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
pub fn frame_bytes(len: usize, share: usize, region: &Region, busy: bool) -> usize {
    let most = match busy {
        true => (share / 16).clamp(32 << 10, 128 << 10),
        false => (len / 4).next_multiple_of(4096).clamp(8 << 10, 32 << 10),
    };
    most.min(share / 2).min(region.block_bytes()).min(len)
}

/// Its pointers lead into a segment that its owner keeps.
pub struct ShmLink {
    outgoing: *const Ring<CELLS>,
    incoming: *const Ring<CELLS>,
    peer: *const StatusBlock,
    /// The reasons for which the peer's doorbell has yet to be rung, and [`UNPIN`].
    pending: u32,
    /// While it has some, the next link in the list of those that have.
    next_pending: LinkId,
    reader: Reader,
    writer: Writer<CELLS>,
    /// Bytes of the front frame already consumed.
    offset: usize,
    /// The length of the front frame, as last peeked.
    length: usize,
    reading: Reading,
    /// Whether it has sent a frame since it last took one.
    has_sent_last: bool,
    next_frame: Guess,
    region: *const Region,
    /// The number of its staging in the region.
    staging: usize,
    sender: Sender,
    store: StoreChoice,
    peer_rank: u32,
    /// The zero-copy read that is out: its frame's number, its terms and its length.
    offered: Option<(u32, [u64; 4], usize)>,
}

impl ShmLink {
    /// The link between two local ranks, which may have `share` bytes staged.
    pub fn new(slots: &Slots, [own, peer]: [usize; 2], id: LinkId, share: usize) -> Self {
        let link = Self {
            outgoing: slots.ring(own, peer, id.lane()),
            incoming: slots.ring(peer, own, id.lane()),
            peer: slots.status_block(peer),
            pending: 0,
            next_pending: id,
            reader: Reader::default(),
            writer: Writer::default(),
            offset: 0,
            length: 0,
            reading: Reading::No,
            has_sent_last: false,
            next_frame: Guess::NONE,
            region: &*slots.region,
            staging: slots.staging_for(peer, id.lane()),
            sender: Sender { slot: slots.own, share, wants_cold_lines: true },
            store: StoreChoice::default(),
            peer_rank: id.peer() as u32,
            offered: None,
        };
        // A read fault would map the pages around these too, and add them to the resident memory.
        link.rings().1.receipt().unpin();
        link.peer().doorbell().touch();
        link
    }

    /// At least as many cells as it has written.
    pub fn cells_used(&self) -> u32 {
        // The count wraps, and so does not show a full ring.
        if self.rings().0.has_wrapped() { CELLS as u32 } else { self.writer.next() - 1 }
    }

    #[inline(always)]
    fn region<'a>(&self) -> &'a Region {
        // SAFETY: the segment outlives this link, and no reference is kept beyond a method.
        unsafe { &*self.region }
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
        self.pending |= doorbell::DATA;
        let ring = self.rings().0;
        let number = self.writer.post(ring, place << PLACE_SHIFT | len as u32, header, body);
        if std::mem::replace(&mut self.has_sent_last, true) {
            prefetch::for_writing(std::ptr::from_ref(self.writer.ahead(ring)).cast());
        }
        number
    }

    /// # Safety
    /// `data` is readable for `len` bytes, and the side copy is valid.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        header: &Header,
        data: *const u8,
        len: usize,
        busy: bool,
        side_copy: &mut SideCopy,
    ) -> Option<usize> {
        if !self.has_cell() {
            return None;
        }
        if len > INLINE_BYTES {
            // SAFETY: the caller's promise.
            return unsafe { self.stage(header, data, len, busy, side_copy) };
        }
        // SAFETY: the caller's promise.
        Some(unsafe { self.send_inline(header, data, len) })
    }

    /// Sends as much as fits in a cell. Follows [`has_cell`](Self::has_cell).
    ///
    /// # Safety
    /// `data` is readable for `len` bytes.
    #[inline(always)]
    pub unsafe fn send_inline(&mut self, header: &Header, data: *const u8, len: usize) -> usize {
        let (mut body, len) = ([0; 4], len.min(INLINE_BYTES));
        // SAFETY: the caller's promise; `body` holds `INLINE_BYTES`.
        unsafe { reduce::copy(body.as_mut_ptr().cast(), data, len, Store::Cached) };
        self.post(INLINE, len, header, &body);
        len
    }

    /// Sends a frame through the staging. If other communicators hold all of that, the message
    /// still moves, a cell at a time. Follows [`has_cell`](Self::has_cell).
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn stage(
        &mut self,
        header: &Header,
        data: *const u8,
        len: usize,
        busy: bool,
        side_copy: &mut SideCopy,
    ) -> Option<usize> {
        let region = self.region();
        let len = frame_bytes(len, self.sender.share, region, busy);
        let (readers, store) = (std::iter::once(self.posting()), self.store_for(len));
        let sender =
            Sender { wants_cold_lines: super::store::wants_cold_lines(store), ..self.sender };
        let room = region.stage(self.staging, len, sender, readers);
        match room {
            Room::At(offset) => {
                // SAFETY: the caller's promise; the room is in the arena, and ours until posted.
                let store = unsafe { side_copy.fill((region.at(offset), data), len, store) };
                if self.has_sent_last && store == Some(Store::Cached) {
                    lookahead::claim_ahead(region.at(offset), len, sender.share);
                }
                self.point_to(header, offset, len, store);
                Some(len)
            }
            // SAFETY: the caller's promise.
            Room::Exhausted => Some(unsafe { self.send_inline(header, data, len) }),
            Room::HeldBy(_) => None,
        }
    }

    /// The frame that is sent next.
    #[inline]
    pub fn posting(&self) -> Posting<CELLS> {
        Posting { ring: self.outgoing, number: self.writer.next(), peer: self.peer_rank }
    }

    /// The kind of store that gets `bytes` to this peer fastest.
    #[inline(always)]
    pub fn store_for(&mut self, bytes: usize) -> Store {
        let ring = self.rings().0;
        self.store.choose(bytes, || ring.echo())
    }

    #[inline(always)]
    pub fn has_cell(&mut self) -> bool {
        self.writer.has_cell(self.rings().0)
    }

    /// Sends bytes that are staged. Follows [`has_cell`](Self::has_cell).
    #[inline(always)]
    pub fn point_to(&mut self, header: &Header, offset: usize, len: usize, store: Option<Store>) {
        let place = if store == Some(Store::Streaming) { STREAMED } else { STAGED };
        self.post(place, len, header, &[offset as u64, 0, 0, 0]);
    }

    pub fn has_consumed(&mut self, number: u32) -> bool {
        self.writer.is_consumed(number) || {
            self.writer.refresh(self.rings().0);
            self.writer.is_consumed(number)
        }
    }

    /// Whether the front frame was written past the caches.
    pub fn is_streamed(&self) -> bool {
        let front = self.reader.front(self.rings().1);
        front.is_some_and(|cell| unpack(cell.descriptor.load(Relaxed)).0 == STREAMED)
    }

    /// Looks for a frame a few hundred times. True if one came.
    #[inline(always)]
    pub fn watch(&self) -> bool {
        (0..16).any(|_| {
            self.next_frame.poll();
            (0..16).any(|_| self.reader.front(self.rings().1).is_some())
        })
    }

    /// Where a frame's bytes are, and how many, unless they overrun their place or are read in place.
    #[inline(always)]
    fn locate(&mut self, cell: &Cell) -> Option<(*const u8, usize)> {
        let descriptor = cell.descriptor.load(Relaxed);
        if descriptor as usize <= INLINE_BYTES {
            return Some((cell.body.as_ptr().cast(), descriptor as usize));
        }
        let ((place, length), region) = (unpack(descriptor), self.region());
        let start = cell.body[0].load(Relaxed) as usize;
        self.next_frame = Guess::after(region.at(start), length, self.sender.share);
        (matches!(place, STAGED | STREAMED)
            && length <= region.size().saturating_sub(start).min(LARGEST_BLOCK))
        .then(|| (region.at(start).cast_const(), length))
    }

    /// The front cell, if it has this header and none of its bytes are consumed.
    #[inline(always)]
    fn front_with<'a>(&self, header: &Header) -> Option<&'a Cell> {
        let cell = self.reader.front(self.rings().1)?;
        let is_same = |word: usize| cell.header[word].load(Relaxed) == header[word];
        (self.offset == 0 && is_same(0) && is_same(1) && is_same(2)).then_some(cell)
    }

    /// The bytes of the front frame, if none are consumed and it has this header and length.
    #[inline(always)]
    pub fn expect(&mut self, header: &Header, len: usize) -> Option<*const u8> {
        if len > INLINE_BYTES {
            return self.expect_staged(header, len).map(|start| start.as_ptr().cast_const());
        }
        let cell = self.front_with(header)?;
        (cell.descriptor.load(Relaxed) as usize == len).then_some(cell.body.as_ptr().cast())
    }

    #[inline(never)]
    fn expect_staged(&mut self, header: &Header, len: usize) -> Option<NonNull<u8>> {
        self.next_frame.len = len;
        self.next_frame.poll();
        let (base, length) = self.locate(self.front_with(header)?)?;
        if length >= SMALLEST_STREAMED {
            self.reader.echo(self.rings().1);
        }
        NonNull::new(base.cast_mut()).filter(|_| length == len)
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

    /// False if the bytes were the peer's own, and it has revoked them: what was read of them is worthless.
    #[inline(always)]
    pub fn consume(&mut self, bytes: usize) -> bool {
        if self.reading != Reading::No {
            return self.consume_in_place(bytes);
        }
        self.offset += bytes;
        if self.offset == self.length {
            if self.length >= SMALLEST_STREAMED {
                self.reader.echo(self.rings().1);
            }
            self.pop();
        }
        true
    }

    #[inline(always)]
    pub fn pop(&mut self) {
        self.offset = 0;
        self.reader.pop(self.rings().1);
        self.pending |= doorbell::ROOM;
        (self.has_sent_last, self.next_frame.len) = (false, 0);
    }

    /// Runs `action`. If the peer may then need waking, this link, which is `id`, is in the list that
    /// starts at `first`.
    #[inline(always)]
    pub fn listed<T>(
        &mut self,
        id: LinkId,
        first: &mut LinkId,
        action: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let was_listed = self.pending != 0;
        let result = action(self);
        if !was_listed && self.pending != 0 {
            self.next_pending = std::mem::replace(first, id);
        }
        result
    }

    /// Follows [`doorbell::before_ringing`]. Gives the rest of its list.
    #[inline(always)]
    pub fn notify(&mut self) -> LinkId {
        let pending = std::mem::take(&mut self.pending);
        if pending & UNPIN != 0 {
            self.rings().1.receipt().unpin();
        }
        self.peer().doorbell().ring(pending);
        self.next_pending
    }
}
