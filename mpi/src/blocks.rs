//! A buffer of the program's, as the bytes that collrs moves.
//!
//! Ranks may describe the same data by different types. So every rank moves bytes, and one whose
//! type is not dense packs them first, or unpacks them afterwards.

use crate::abi::{Count, Word};
use crate::call::{Call, INVALID, Outcome};
use crate::datatypes::{Form, Layout};

/// The blocks of a buffer: one, or one for each rank.
pub struct Blocks {
    user: Word,
    layout: Layout,
    number: usize,
    /// The elements of each block, if all have the same and lie back to back.
    count: usize,
    /// Otherwise each block's bytes, its offset from `start`, its elements, and its address.
    columns: Vec<usize>,
    /// Where the bytes are for collrs.
    start: Word,
    /// The packed bytes, unless the type is dense.
    packed: Vec<u128>,
}

impl Blocks {
    /// A buffer that the call does not use on this rank.
    pub const NONE: Self = Self {
        user: 0,
        layout: Layout::EMPTY,
        number: 0,
        count: 0,
        columns: Vec::new(),
        start: 0,
        packed: Vec::new(),
    };

    /// `number` blocks of `count` elements.
    #[inline(always)]
    pub fn even(
        call: &Call,
        user: Word,
        count: i64,
        layout: Layout,
        number: usize,
    ) -> Outcome<Self> {
        let count = usize::try_from(count).or(Err(INVALID))?;
        let bytes = count.checked_mul(layout.size).and_then(|one| one.checked_mul(number));
        let is_missing = call.is_in_place(user) || (user == 0 && layout.form != Form::Scattered);
        if bytes.ok_or(INVALID)? > 0 && is_missing {
            return Err(INVALID);
        }
        Ok(Self { user, layout, number, count, start: user, ..Self::NONE })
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
        let mut columns = vec![0; 4 * number];
        let (mut start, mut total) = (Word::MAX, 0_usize);
        for rank in 0..number {
            let shift = (at(displacements, rank) as isize).wrapping_mul(layout.extent);
            let address = user.wrapping_add_signed(shift);
            let block = Self::even(call, address, at(counts, rank), layout, 1)?;
            let bytes = block.bytes();
            // Displacements may be negative, so offsets count from the lowest block.
            start = if bytes > 0 { start.min(address) } else { start };
            for (column, value) in [bytes, total, block.count, address].into_iter().enumerate() {
                columns[column * number + rank] = value;
            }
            total = total.checked_add(bytes).ok_or(INVALID)?;
        }
        for rank in (0..number).filter(|_| layout.form == Form::Dense) {
            let address = if columns[rank] > 0 { columns[3 * number + rank] } else { start };
            columns[number + rank] = address - start;
        }
        let start = if total > 0 { start } else { 0 };
        Ok(Self { user, layout, number, count: 0, columns, start, packed: Vec::new() })
    }

    /// The bytes of each even block.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.count * self.layout.size
    }

    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.start as *mut u8
    }

    /// The address and the bytes of one block, for collrs.
    #[inline(always)]
    pub fn block(&self, rank: usize) -> (*mut u8, usize) {
        let (offset, bytes) = match self.columns.is_empty() {
            true => (rank * self.bytes(), self.bytes()),
            false => (self.columns[self.number + rank], self.columns[rank]),
        };
        (self.start().wrapping_add(offset), bytes)
    }

    /// The bytes of varying blocks, and their offsets.
    pub fn arrays(&self) -> (*const usize, *const usize) {
        match self.columns.is_empty() {
            true => (std::ptr::null(), std::ptr::null()),
            false => (self.columns.as_ptr(), self.columns[self.number..].as_ptr()),
        }
    }

    /// Makes room for the packed form, and packs the blocks of `ranks`.
    #[inline(always)]
    pub unsafe fn pack(&mut self, call: &mut Call, ranks: impl Iterator<Item = usize>) -> Outcome {
        if self.layout.form == Form::Dense {
            return Ok(());
        }
        let bytes: usize = (0..self.number).map(|rank| self.block(rank).1).sum();
        if self.packed.try_reserve_exact(bytes.div_ceil(16)).is_err() {
            return Err(call.fail(&format!("no memory for {bytes} bytes of packed data")));
        }
        self.start = self.packed.as_mut_ptr() as Word;
        // SAFETY: the program's buffer is valid.
        unsafe { self.convert(call, ranks, false) }
    }

    /// Puts the blocks of `ranks` into the program's buffer.
    #[inline(always)]
    pub unsafe fn unpack(&self, call: &mut Call, ranks: impl Iterator<Item = usize>) -> Outcome {
        if self.layout.form == Form::Dense {
            return Ok(());
        }
        // SAFETY: the program's buffer is valid.
        unsafe { self.convert(call, ranks, true) }
    }

    #[inline(never)]
    unsafe fn convert(
        &self,
        call: &mut Call,
        ranks: impl Iterator<Item = usize>,
        unpacks: bool,
    ) -> Outcome {
        let (layer, layout) = (call.layer, self.layout);
        for rank in ranks.take_while(|&rank| rank < self.number) {
            let user = if self.columns.is_empty() {
                let shift = ((rank * self.count) as isize).wrapping_mul(layout.extent);
                (self.user.wrapping_add_signed(shift), self.count)
            } else {
                (self.columns[3 * self.number + rank], self.columns[2 * self.number + rank])
            };
            let packed = self.block(rank).0 as Word;
            // SAFETY: the program's block is valid, and `pack` made room for it.
            if !unsafe { layer.datatypes.convert(&layer.mpi, layout, user, packed, unpacks) } {
                return Err(call.fail("the MPI cannot pack the datatype"));
            }
        }
        Ok(())
    }
}

#[inline(always)]
unsafe fn layout(call: &Call, datatype: Word) -> Outcome<Layout> {
    let mpi = &call.layer.mpi;
    // SAFETY: the handle is the program's.
    unsafe { call.layer.datatypes.layout(mpi, mpi.abi.handle(datatype)) }.ok_or(INVALID)
}
