//! A buffer of the program's, as the bytes that collrs moves.
//!
//! Ranks may describe the same data by different types. So every rank moves bytes, and one whose
//! type is not dense packs them first, or unpacks them afterwards.

use crate::abi::{Count, Word};
use crate::call::{Call, INVALID, Outcome};
use crate::datatypes::{Form, Layout};
use crate::layer::Layer;
use crate::mpi::Mpi;
use crate::room::Room;
use std::ops::Range;

/// The blocks of a buffer: one, or one for each rank. The usual ones are two words in registers.
pub struct Blocks {
    /// Where the bytes are for collrs.
    start: Word,
    /// The bytes of each block, if all have the same and lie back to back.
    bytes: usize,
    /// Only if the blocks vary, or collrs does not use them where they are.
    details: Option<Box<Details>>,
}

struct Details {
    user: Word,
    layout: Layout,
    number: usize,
    /// The elements of each block, if all have the same.
    count: usize,
    /// Otherwise each block's bytes, its offset from the start, its elements, and its address.
    columns: Vec<usize>,
    /// Where the bytes are for collrs, if that is not in the program's blocks.
    elsewhere: Option<Word>,
    needs_room: bool,
    room: Room,
}

/// A copy of so many bytes costs less than a varying call.
const FEW_BYTES: usize = 4096;

/// Every block, as a range of ranks.
pub const ALL: Range<usize> = 0..usize::MAX;

impl Blocks {
    /// A buffer that the call does not use on this rank.
    pub const NONE: Self = Self { start: 0, bytes: 0, details: None };

    /// `number` blocks of `count` elements.
    #[inline(always)]
    pub fn even(
        call: &Call,
        user: Word,
        count: i64,
        layout: Layout,
        number: usize,
    ) -> Outcome<Self> {
        let bytes = checked_bytes(call, user, count, layout)?;
        bytes.checked_mul(number).ok_or(INVALID)?;
        let details = (layout.form != Form::Dense)
            .then(|| Details::new(user, layout, number, count as usize, Vec::new()));
        Ok(Self { start: user, bytes, details })
    }

    /// Those of the arguments `buffer, count, datatype`.
    #[inline(always)]
    pub unsafe fn of<C: Count>(
        call: &Call,
        [user, count, datatype]: [Word; 3],
        number: usize,
    ) -> Outcome<Self> {
        // SAFETY: the handle is the program's.
        let layout = match unsafe { layout(call, datatype) } {
            // Some MPIs take any type with no elements, and so the other ranks take this call.
            Err(_) if C::of(count) == 0 => Layout::EMPTY,
            layout => layout?,
        };
        Self::even(call, user, C::of(count), layout, number)
    }

    /// Those of the arguments `buffer, counts, displacements, datatype`.
    pub unsafe fn varying<C: Count>(call: &Call, arguments: [Word; 4]) -> Outcome<Self> {
        let ([user, counts, displacements, datatype], number) = (arguments, call.state.size);
        if counts == 0 || displacements == 0 {
            return Err(INVALID);
        }
        // SAFETY: the handle is the program's, and its arrays have an element for each rank.
        let (layout, at) = unsafe { (layout(call, datatype), |array, rank| C::at(array, rank)) };
        let is_empty = || (0..number).all(|rank| at(counts, rank) == 0);
        let layout = layout.or_else(|stop| is_empty().then_some(Layout::EMPTY).ok_or(stop))?;
        // Not zeros, as `calloc` is slower than `malloc`.
        let mut columns = vec![1; 4 * number];
        let (mut start, mut total) = (Word::MAX, 0_usize);
        for rank in 0..number {
            let shift = (at(displacements, rank) as isize).wrapping_mul(layout.extent);
            let (address, count) = (user.wrapping_add_signed(shift), at(counts, rank));
            let bytes = checked_bytes(call, address, count, layout)?;
            // Displacements may be negative, so offsets count from the lowest block.
            start = if bytes > 0 { start.min(address) } else { start };
            for (column, value) in [bytes, total, count as usize, address].into_iter().enumerate() {
                columns[column * number + rank] = value;
            }
            total = total.checked_add(bytes).ok_or(INVALID)?;
        }
        for rank in (0..number).filter(|_| layout.form == Form::Dense) {
            let address = if columns[rank] > 0 { columns[3 * number + rank] } else { start };
            columns[number + rank] = address - start;
        }
        let details = Some(Details::new(user, layout, number, 0, columns));
        Ok(Self { start: if total > 0 { start } else { 0 }, bytes: 0, details })
    }

    /// Whether varying blocks all have the same few bytes. If so, they lie back to back for collrs,
    /// whose even calls are quicker. The answer does not depend on this rank's displacements.
    pub fn make_even(&mut self) -> bool {
        let Some(Details { columns, number, needs_room, .. }) = self.details.as_deref_mut() else {
            return false;
        };
        let (sizes, offsets) = columns[..2 * *number].split_at_mut(*number);
        let is_even = sizes[0] <= FEW_BYTES && sizes.iter().all(|&bytes| bytes == sizes[0]);
        for (rank, offset) in offsets.iter_mut().enumerate().filter(|_| is_even) {
            *needs_room |= std::mem::replace(offset, rank * sizes[0]) != *offset;
        }
        is_even
    }

    /// This dense block, which collrs leaves at `start` instead.
    pub fn left_at(self, start: Word) -> Self {
        let mut details = Details::new(self.start, Layout::BYTE, 1, self.bytes, Vec::new());
        details.elsewhere = Some(start);
        Self { start, bytes: self.bytes, details: Some(details) }
    }

    /// The bytes of each even block.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.start as *mut u8
    }

    /// The address and the bytes of one block, for collrs.
    #[inline(always)]
    pub fn block(&self, rank: usize) -> (*mut u8, usize) {
        let even = (rank * self.bytes, self.bytes);
        let (offset, bytes) = self.details.as_ref().map_or(even, |details| details.block(rank));
        (self.start().wrapping_add(offset), bytes)
    }

    /// The bytes of varying blocks, and their offsets.
    #[inline(always)]
    pub fn arrays(&self) -> (*const usize, *const usize) {
        match self.details.as_deref() {
            Some(Details { columns, number, .. }) if !columns.is_empty() => {
                (columns.as_ptr(), columns[*number..].as_ptr())
            }
            _ => (std::ptr::null(), std::ptr::null()),
        }
    }

    /// Makes room for the packed form, and packs the blocks of `ranks`.
    #[inline(always)]
    pub unsafe fn pack(&mut self, call: &mut Call, ranks: Range<usize>) -> Outcome {
        if let Some(details) = self.details.as_mut().filter(|it| it.needs_room) {
            // SAFETY: the program's buffer is valid.
            self.start =
                unsafe { details.pack(call.layer, ranks) }.map_err(|why| call.fail(&why))?;
        }
        Ok(())
    }

    /// Puts every block into the program's buffer.
    #[inline(always)]
    pub unsafe fn unpack(&self, layer: &Layer) -> Result<(), String> {
        // SAFETY: the program's buffer is valid.
        self.details.as_ref().map_or(Ok(()), |it| unsafe { it.convert(layer, ALL, true) })
    }

    /// Lets the program free its type before [`unpack`](Self::unpack).
    pub unsafe fn keep_type(&mut self, mpi: &Mpi) {
        // SAFETY: the type is still valid.
        self.details.iter_mut().for_each(|details| unsafe { details.layout.keep(mpi) });
    }

    pub unsafe fn release_type(self, mpi: &Mpi) {
        // SAFETY: `keep_type` has been called.
        self.details.into_iter().for_each(|details| unsafe { details.layout.release(mpi) });
    }
}

impl Details {
    #[inline(never)]
    fn new(
        user: Word,
        layout: Layout,
        number: usize,
        count: usize,
        columns: Vec<usize>,
    ) -> Box<Self> {
        let (needs_room, room) = (layout.form != Form::Dense, Room::default());
        Box::new(Self { user, layout, number, count, columns, elsewhere: None, needs_room, room })
    }

    /// A block's offset and its bytes.
    fn block(&self, rank: usize) -> (usize, usize) {
        let bytes = self.count * self.layout.size;
        match self.columns.is_empty() {
            true => (rank * bytes, bytes),
            false => (self.columns[self.number + rank], self.columns[rank]),
        }
    }

    #[inline(never)]
    unsafe fn pack(&mut self, layer: &Layer, ranks: Range<usize>) -> Result<Word, String> {
        let bytes: usize = (0..self.number).map(|rank| self.block(rank).1).sum();
        self.room =
            Room::new(bytes).ok_or_else(|| format!("no memory for {bytes} packed bytes"))?;
        let start = *self.elsewhere.insert(self.room.start());
        // SAFETY: the program's buffer is valid.
        unsafe { self.convert(layer, ranks, false) }.map(|()| start)
    }

    #[inline(never)]
    unsafe fn convert(
        &self,
        layer: &Layer,
        ranks: Range<usize>,
        unpacks: bool,
    ) -> Result<(), String> {
        let Some(start) = self.elsewhere else { return Ok(()) };
        for rank in ranks.start..ranks.end.min(self.number) {
            let user = if self.columns.is_empty() {
                let shift = ((rank * self.count) as isize).wrapping_mul(self.layout.extent);
                (self.user.wrapping_add_signed(shift), self.count)
            } else {
                (self.columns[3 * self.number + rank], self.columns[2 * self.number + rank])
            };
            let packed = start + self.block(rank).0;
            // SAFETY: the program's block is valid, and `pack` made room for it.
            if !unsafe { layer.datatypes.convert(&layer.mpi, self.layout, user, packed, unpacks) } {
                return Err("the MPI cannot pack the datatype".into());
            }
        }
        Ok(())
    }
}

/// The bytes of a block, if MPI allows it.
#[inline(always)]
fn checked_bytes(call: &Call, user: Word, count: i64, layout: Layout) -> Outcome<usize> {
    let bytes = usize::try_from(count).ok().and_then(|count| count.checked_mul(layout.size));
    let is_missing = call.is_in_place(user) || (user == 0 && layout.form != Form::Scattered);
    bytes.filter(|&bytes| bytes == 0 || !is_missing).ok_or(INVALID)
}

#[inline(always)]
unsafe fn layout(call: &Call, datatype: Word) -> Outcome<Layout> {
    let mpi = &call.layer.mpi;
    // SAFETY: the handle is the program's.
    unsafe { call.layer.datatypes.layout(mpi, mpi.abi.handle(datatype)) }.ok_or(INVALID)
}
