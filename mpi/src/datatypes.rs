//! What an MPI datatype holds, where its bytes lie, and how to pack them.

use crate::abi::{BYTE, Constant, Handle, Table, Word};
use crate::mpi::{Mpi, no_copy, no_delete};
use std::ffi::c_int;
use std::sync::{Mutex, OnceLock};

/// What a predefined type's elements are, whatever their size.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Signed,
    Unsigned,
    /// Signed, with no logical operators: Fortran's integers, and addresses.
    Integer,
    Float,
    Complex,
    Bool,
    Logical,
    Byte,
    /// A value and a C `int`.
    FloatInt,
    SignedInt,
    /// Two of a kind.
    TwoFloats,
    TwoIntegers,
    /// Characters and packed data, which are only moved.
    Text,
}
use Class::*;

pub const PREDEFINED: &[(Constant, Class)] = &[
    (BYTE, Byte),
    (("char", 0x4c00_0101, 0x243), Text),
    (("character", 0x4c00_011a, 0x21e), Text),
    (("packed", 0x4c00_010f, 0x207), Text),
    (("signed_char", 0x4c00_0118, 0x244), Signed),
    (("short", 0x4c00_0203, 0x208), Signed),
    (("int", 0x4c00_0405, 0x209), Signed),
    (("long", 0x4c00_0807, 0x20a), Signed),
    (("long_long_int", 0x4c00_0809, 0x20b), Signed),
    (("int8_t", 0x4c00_0137, 0x240), Signed),
    (("int16_t", 0x4c00_0238, 0x248), Signed),
    (("int32_t", 0x4c00_0439, 0x250), Signed),
    (("int64_t", 0x4c00_083a, 0x258), Signed),
    (("unsigned_char", 0x4c00_0102, 0x245), Unsigned),
    (("unsigned_short", 0x4c00_0204, 0x20c), Unsigned),
    (("unsigned", 0x4c00_0406, 0x20d), Unsigned),
    (("unsigned_long", 0x4c00_0808, 0x20e), Unsigned),
    (("unsigned_long_long", 0x4c00_0819, 0x20f), Unsigned),
    (("uint8_t", 0x4c00_013b, 0x241), Unsigned),
    (("uint16_t", 0x4c00_023c, 0x249), Unsigned),
    (("uint32_t", 0x4c00_043d, 0x251), Unsigned),
    (("uint64_t", 0x4c00_083e, 0x259), Unsigned),
    (("aint", 0x4c00_0843, 0x201), Integer),
    (("offset", 0x4c00_0844, 0x203), Integer),
    (("count", 0x4c00_0845, 0x202), Integer),
    (("integer", 0x4c00_041b, 0x219), Integer),
    (("integer1", 0x4c00_012d, 0x2c1), Integer),
    (("integer2", 0x4c00_022f, 0x2c9), Integer),
    (("integer4", 0x4c00_0430, 0x2d1), Integer),
    (("integer8", 0x4c00_0831, 0x2d9), Integer),
    (("float", 0x4c00_040a, 0x210), Float),
    (("double", 0x4c00_080b, 0x214), Float),
    (("real", 0x4c00_041c, 0x21a), Float),
    (("dblprec", 0x4c00_081f, 0x21c), Float),
    (("real4", 0x4c00_0427, 0x2d2), Float),
    (("real8", 0x4c00_0829, 0x2da), Float),
    (("c_float_complex", 0x4c00_0840, 0x212), Complex),
    (("c_double_complex", 0x4c00_1041, 0x216), Complex),
    (("cxx_cplex", 0x4c00_0834, 0x213), Complex),
    (("cxx_dblcplex", 0x4c00_1035, 0x217), Complex),
    (("cplex", 0x4c00_081e, 0x21b), Complex),
    (("dblcplex", 0x4c00_1022, 0x21d), Complex),
    (("complex8", 0x4c00_0828, 0x2db), Complex),
    (("complex16", 0x4c00_102a, 0x2e3), Complex),
    (("c_bool", 0x4c00_013f, 0x238), Bool),
    (("cxx_bool", 0x4c00_0133, 0x239), Bool),
    (("logical", 0x4c00_041d, 0x218), Logical),
    (("logical1", 0x4c00_0147, 0x2c0), Logical),
    (("logical2", 0x4c00_0248, 0x2c8), Logical),
    (("logical4", 0x4c00_0449, 0x2d0), Logical),
    (("logical8", 0x4c00_084a, 0x2d8), Logical),
    (("float_int", 0x8c00_0000, 0x228), FloatInt),
    (("double_int", 0x8c00_0001, 0x229), FloatInt),
    (("long_int", 0x8c00_0002, 0x22a), SignedInt),
    (("short_int", 0x8c00_0003, 0x22c), SignedInt),
    (("2int", 0x4c00_0816, 0x22b), SignedInt),
    (("2real", 0x4c00_0821, 0x230), TwoFloats),
    (("2dblprec", 0x4c00_1023, 0x231), TwoFloats),
    (("2integer", 0x4c00_0820, 0x232), TwoIntegers),
];

/// The largest type whose order is found by packing a sample.
const SAMPLE_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// An array of the type is its packed form.
    Dense,
    /// A C struct of a value and an `int`, with padding.
    Pair,
    Scattered,
}

#[derive(Clone, Copy)]
pub struct Layout {
    handle: Handle,
    pub size: usize,
    pub extent: isize,
    pub form: Form,
}

impl Layout {
    pub const EMPTY: Self = Self { handle: 0, size: 0, extent: 0, form: Form::Dense };
    pub const BYTE: Self = Self { size: 1, extent: 1, ..Self::EMPTY };

    /// Takes a handle of our own, if packing needs one. A duplicate would run the program's callbacks.
    pub unsafe fn keep(&mut self, mpi: &Mpi) {
        if self.form == Form::Scattered {
            let theirs = std::mem::take(&mut self.handle);
            // SAFETY: the program's handle is valid.
            unsafe {
                (mpi.call.contiguous)(1, theirs, &mut self.handle);
                (mpi.call.type_commit)(&mut self.handle);
            }
        }
    }

    /// Frees the handle that [`keep`](Self::keep) took.
    pub unsafe fn release(mut self, mpi: &Mpi) {
        if self.form == Form::Scattered {
            // SAFETY: the handle is ours.
            unsafe { (mpi.call.type_free)(&mut self.handle) };
        }
    }
}

pub struct Predefined {
    pub class: Class,
    /// Asked for at the first use: an MPI may refuse a question about a type that it lacks.
    layout: OnceLock<Option<Layout>>,
}

pub struct Datatypes {
    pub predefined: Table<Predefined>,
    /// The attribute that says whether a derived type is dense. Handles are used again after a free.
    key: c_int,
    /// A duplicate of `MPI_COMM_SELF`, once one is needed.
    own: Mutex<Option<Handle>>,
}

impl Datatypes {
    pub fn new(mpi: &Mpi) -> Self {
        let row = |&(constant, class)| (constant, Predefined { class, layout: OnceLock::new() });
        let mut key = 0;
        // SAFETY: the callbacks have the types that MPI gives them.
        unsafe { (mpi.call.type_key)(no_copy, no_delete, &mut key, 0) };
        Self { predefined: Table::new(&mpi.abi, PREDEFINED.iter().map(row)), key, own: None.into() }
    }

    /// The size of a dense predefined type that has been used before.
    #[inline(always)]
    pub fn dense_size(&self, handle: Handle) -> Option<usize> {
        let layout = self.predefined.get(handle)?.layout.get()?.as_ref()?;
        (layout.form == Form::Dense).then_some(layout.size)
    }

    /// `None` if the handle is not a type's.
    #[inline(always)]
    pub unsafe fn layout(&self, mpi: &Mpi, handle: Handle) -> Option<Layout> {
        match self.predefined.get(handle) {
            Some(predefined) => predefined.layout(mpi, handle),
            // SAFETY: as for this function.
            None => unsafe { self.derived(mpi, handle) },
        }
    }

    #[inline(never)]
    unsafe fn derived(&self, mpi: &Mpi, handle: Handle) -> Option<Layout> {
        let (mut is_dense, mut is_known) = (0, 0);
        // SAFETY: `measure` has found the handle valid.
        unsafe {
            let layout = measure(mpi, handle)?;
            if layout.form == Form::Scattered {
                return Some(layout);
            }
            (mpi.call.type_get)(handle, self.key, &mut is_dense, &mut is_known);
            if is_known == 0 {
                // Equal size and extent do not show that the bytes are in order.
                is_dense = (is_repetition(mpi, handle) || packs_unchanged(mpi, layout)).into();
                (mpi.call.type_set)(handle, self.key, is_dense);
            }
            Some(if is_dense == 0 { Layout { form: Form::Scattered, ..layout } } else { layout })
        }
    }

    /// Copies `count` elements at `user` to `packed`, or if `unpacks`, back. Holes are not touched.
    pub unsafe fn convert(
        &self,
        mpi: &Mpi,
        layout: Layout,
        (user, count): (Word, usize),
        packed: Word,
        unpacks: bool,
    ) -> bool {
        let Layout { handle, size, extent, form } = layout;
        let (bytes, comm, call) = (count * size, mpi.abi.own, &mpi.call);
        let copy = |user: Word, packed: Word, bytes: usize| {
            let (from, to) = if unpacks { (packed, user) } else { (user, packed) };
            // SAFETY: the caller's two ranges are valid.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes) };
        };
        match form {
            _ if bytes == 0 => {}
            Form::Dense => copy(user, packed, bytes),
            Form::Pair => (0..count).for_each(|index| {
                let (user, packed) = (user + index * extent as usize, packed + index * size);
                copy(user, packed, size - 4);
                copy(user + (size - 4).next_multiple_of(4), packed + size - 4, 4);
            }),
            // SAFETY: the caller's two ranges are valid.
            Form::Scattered => unsafe {
                let (count, bytes) = (count as i64, bytes as i64);
                return 0
                    == match (c_int::try_from(bytes), call.pack_c.zip(call.unpack_c), unpacks) {
                        (Ok(bytes), _, false) => {
                            (call.pack)(user, count as c_int, handle, packed, bytes, &mut 0, comm)
                        }
                        (Ok(bytes), _, true) => {
                            (call.unpack)(packed, bytes, &mut 0, user, count as c_int, handle, comm)
                        }
                        (_, Some((pack, _)), false) => {
                            pack(user, count, handle, packed, bytes, &mut 0, comm)
                        }
                        (_, Some((_, unpack)), true) => {
                            unpack(packed, bytes, &mut 0, user, count, handle, comm)
                        }
                        (_, None, _) => self.by_message(
                            mpi,
                            (user, count as c_int, handle),
                            packed,
                            bytes,
                            unpacks,
                        ),
                    };
            },
        }
        true
    }

    /// Before MPI 4, only a message can pack 2 GiB or more.
    unsafe fn by_message(
        &self,
        mpi: &Mpi,
        user: (Word, c_int, Handle),
        packed: Word,
        bytes: i64,
        unpacks: bool,
    ) -> c_int {
        let starts = Vec::from_iter((0..bytes).step_by(1 << 30));
        let lengths = Vec::from_iter(starts.iter().map(|at| (bytes - at).min(1 << 30) as c_int));
        let (mut own, call, mut whole) = (self.own.lock().unwrap(), &mpi.call, 0);
        // SAFETY: the caller's two ranges are valid, and the lock keeps the communicator private.
        unsafe {
            let comm = *own.get_or_insert_with(|| {
                let mut comm = 0;
                (call.dup)(mpi.abi.own, &mut comm);
                comm
            });
            let parts = starts.len() as c_int;
            (call.hindexed)(parts, lengths.as_ptr(), starts.as_ptr(), mpi.abi.packed, &mut whole);
            (call.type_commit)(&mut whole);
            let (a, b) =
                if unpacks { ((packed, 1, whole), user) } else { (user, (packed, 1, whole)) };
            let status = mpi.abi.status_ignore;
            let code = (call.sendrecv)(a.0, a.1, a.2, 0, 0, b.0, b.1, b.2, 0, 0, comm, status);
            (call.type_free)(&mut whole);
            code
        }
    }
}

impl Predefined {
    #[inline(always)]
    pub fn layout(&self, mpi: &Mpi, handle: Handle) -> Option<Layout> {
        *self.layout.get_or_init(|| {
            // SAFETY: the handle is predefined.
            let layout = unsafe { measure(mpi, handle) }?;
            let is_padded =
                layout.form != Form::Dense && matches!(self.class, FloatInt | SignedInt);
            Some(if is_padded { Layout { form: Form::Pair, ..layout } } else { layout })
        })
    }
}

/// The type's size and extent. It is called dense if it has no holes.
unsafe fn measure(mpi: &Mpi, handle: Handle) -> Option<Layout> {
    let [mut size, mut extent, mut start, mut span] = [0; 4];
    // SAFETY: the handle is a type's, or the MPI refuses it.
    let is_valid = handle != mpi.abi.type_null
        && handle != 0
        && unsafe {
            (mpi.call.type_size)(handle, &mut size) == 0
                && (mpi.call.extent)(handle, &mut 0, &mut extent) == 0
                && (mpi.call.true_extent)(handle, &mut start, &mut span) == 0
        };
    let form = if [extent, start, span] == [size, 0, size] { Form::Dense } else { Form::Scattered };
    let size = usize::try_from(size).ok().filter(|_| is_valid)?;
    Some(Layout { handle, size, extent: extent as isize, form })
}

/// How the type was made: 0 if it is predefined, 1 as a duplicate, 2 as a contiguous type.
///
/// The type of a Fortran kind has a combiner of its own, but is predefined too, and cannot be freed.
/// It is made of no other type.
unsafe fn combiner(mpi: &Mpi, handle: Handle) -> c_int {
    let (mut combiner, mut types, mut wide_types) = (-1, 0, 0);
    // SAFETY: the handle is valid. Only the `_c` form takes a type that was made with large counts.
    unsafe {
        match mpi.call.envelope_c {
            Some(envelope) => {
                envelope(handle, &mut 0, &mut 0, &mut 0, &mut wide_types, &mut combiner)
            }
            None => (mpi.call.envelope)(handle, &mut 0, &mut 0, &mut types, &mut combiner),
        }
    };
    if combiner >= 0 && (types, wide_types) == (0, 0) { 0 } else { combiner - mpi.abi.named }
}

/// Whether a type with no holes only repeats a predefined one.
unsafe fn is_repetition(mpi: &Mpi, handle: Handle) -> bool {
    let mut inner = 0;
    // SAFETY: the handle is valid, and a type of these two kinds has at most one of each argument.
    unsafe {
        match (combiner(mpi, handle), mpi.call.contents_c) {
            (1 | 2, Some(contents)) => {
                contents(handle, 1, 1, 1, 1, &mut 0, &mut 0, &mut 0, &mut inner)
            }
            (1 | 2, None) => (mpi.call.contents)(handle, 1, 1, 1, &mut 0, &mut 0, &mut inner),
            (other, _) => return other == 0,
        };
        let repeats = is_repetition(mpi, inner);
        if combiner(mpi, inner) != 0 {
            (mpi.call.type_free)(&mut inner);
        }
        repeats
    }
}

/// Whether packing leaves each byte of a small type with no holes at its offset.
unsafe fn packs_unchanged(mpi: &Mpi, Layout { handle, size, .. }: Layout) -> bool {
    // Each sample has one byte of every offset.
    (1..=SAMPLE_BYTES).contains(&size)
        && [0, 8].into_iter().all(|shift| {
            let sample = Vec::from_iter((0..size).map(|offset| (offset >> shift) as u8));
            let mut packed = vec![0_u8; size];
            let (from, to) = (sample.as_ptr() as Word, packed.as_mut_ptr() as Word);
            // SAFETY: the type spans exactly `size` bytes from its start.
            let code =
                unsafe { (mpi.call.pack)(from, 1, handle, to, size as c_int, &mut 0, mpi.abi.own) };
            code == 0 && packed == sample
        })
}
