//! The three binary interfaces: Open MPI's, MPICH's (which is also Intel MPI's), and the standard's.

use crate::loader::Library;
use std::ffi::{CStr, CString, c_char, c_int};

/// An argument as it was passed, in a register or a slot of the stack. The upper half of an `int`
/// is undefined.
pub type Word = usize;
/// A handle of any interface, with no undefined bits.
pub type Handle = usize;

#[derive(Clone, Copy, PartialEq)]
enum Family {
    OpenMpi,
    Mpich,
    Standard,
}

/// A predefined handle: Open MPI's variable less `ompi_mpi_`, MPICH's value, and the standard's.
pub type Constant = (&'static str, u32, u32);

pub const BYTE: Constant = ("byte", 0x4c00_010d, 0x247);

pub struct Abi {
    family: Family,
    library: &'static Library,
    /// The bits of a word that are a handle.
    mask: Word,
    pub world: Handle,
    pub own: Handle,
    pub comm_null: Handle,
    pub type_null: Handle,
    pub byte: Handle,
    pub packed: Handle,
    pub bit_and: Handle,
    pub in_place: Word,
    pub status_ignore: Word,
    pub error_other: c_int,
    pub error_in_status: c_int,
    /// `MPI_COMBINER_NAMED`. Those of a duplicate and of a contiguous type follow it.
    pub named: c_int,
    /// The MPI's own non-blocking collectives are faster for blocks of fewer bytes.
    pub small_request: usize,
}

/// The first line of the library's description of itself.
fn version(library: &Library) -> Option<String> {
    type Get = unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int;
    let mut text = vec![0; 1 << 14];
    // SAFETY: the standard gives the function this type, and no MPI's limit exceeds the buffer.
    let text = unsafe {
        let get = std::mem::transmute::<usize, Get>(library.address(c"PMPI_Get_library_version")?);
        (get(text.as_mut_ptr(), &mut 0) == 0).then(|| CStr::from_ptr(text.as_ptr()))?
    };
    let line = text.to_string_lossy();
    Some(line.lines().next()?.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// MPICH's own interface has this function too, and gives -1.
fn is_standard(library: &Library) -> bool {
    type Get = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let mut major = 0;
    library.address(c"PMPI_Abi_get_version").is_some_and(|get| {
        // SAFETY: the standard gives the function this type.
        unsafe { std::mem::transmute::<usize, Get>(get)(&mut major, &mut 0) == 0 && major == 1 }
    })
}

impl Abi {
    /// The interface of `library`, or else what that calls itself.
    pub fn of(library: &'static Library) -> Result<Self, String> {
        let version = version(library).ok_or_else(|| library.path.to_string_lossy())?;
        let is_mpich = ["MPICH Version", "Intel(R) MPI"].iter().any(|it| version.starts_with(it));
        // A library that translates to another interface repeats the description of the one below.
        let family = if is_standard(library) {
            Family::Standard
        } else if version.starts_with("Open MPI") {
            Family::OpenMpi
        } else if is_mpich && library.address(c"MPIR_Dup_fn").is_some() {
            Family::Mpich
        } else {
            return Err(version);
        };
        let handle = |constant| family.handle(library, constant).ok_or_else(|| version.clone());
        let is_mpich = family == Family::Mpich;
        Ok(Self {
            family,
            library,
            mask: if is_mpich { u32::MAX as Word } else { Word::MAX },
            world: handle(("comm_world", 0x4400_0000, 0x101))?,
            own: handle(("comm_self", 0x4400_0001, 0x102))?,
            comm_null: handle(("comm_null", 0x0400_0000, 0x100))?,
            type_null: handle(("datatype_null", 0x0c00_0000, 0x200))?,
            byte: handle(BYTE)?,
            packed: handle(("packed", 0x4c00_010f, 0x207))?,
            bit_and: handle(("op_band", 0x5800_0006, 0x28))?,
            in_place: if is_mpich { Word::MAX } else { 1 },
            status_ignore: is_mpich.into(),
            error_other: if is_mpich { 15 } else { 16 },
            error_in_status: [18, 17, 19][family as usize],
            named: [0, 1, 101][family as usize],
            // MPI-IO starts calls of up to 8 bytes, at points that differ among the ranks.
            small_request: if version.starts_with("MPICH") { 9 } else { 4096 },
        })
    }

    #[inline(always)]
    pub fn handle(&self, word: Word) -> Handle {
        word & self.mask
    }

    /// Element `index` of an array of handles.
    pub unsafe fn at(&self, array: Word, index: usize) -> Handle {
        // SAFETY: the caller's array has that element.
        unsafe {
            match self.family {
                Family::Mpich => (array as *const u32).add(index).read() as Handle,
                _ => (array as *const Handle).add(index).read(),
            }
        }
    }

    /// Sets `MPI_ERROR` in element `index` of an array of statuses.
    pub unsafe fn set_error(&self, statuses: Word, index: usize, code: c_int) {
        let (ints, field) = [(6, 2), (5, 4), (8, 2)][self.family as usize];
        // SAFETY: the caller's array has that element.
        unsafe { (statuses as *mut c_int).add(index * ints + field).write(code) };
    }

    /// A predefined handle, if this MPI has it.
    pub fn constant(&self, constant: Constant) -> Option<Handle> {
        self.family.handle(self.library, constant)
    }
}

impl Family {
    fn handle(self, library: &Library, (name, mpich, standard): Constant) -> Option<Handle> {
        match self {
            Self::OpenMpi => library.variable(&CString::new(format!("ompi_mpi_{name}")).ok()?),
            Self::Mpich => Some(mpich as Handle),
            Self::Standard => Some(standard as Handle),
        }
    }
}

/// The counts and displacements of one form of the calls: `i32`, or `i64` in the `_c` forms.
pub trait Count: Copy + Into<i64> {
    fn of(word: Word) -> i64;

    /// Element `index` of the array at `array`.
    unsafe fn at(array: Word, index: usize) -> i64 {
        // SAFETY: the program's array has an element for each rank.
        unsafe { (array as *const Self).add(index).read() }.into()
    }
}

impl Count for i32 {
    #[inline(always)]
    fn of(word: Word) -> i64 {
        (word as i32).into()
    }
}

impl Count for i64 {
    #[inline(always)]
    fn of(word: Word) -> i64 {
        word as i64
    }
}

/// What is known of each of some predefined handles.
pub struct Table<T>([Option<(Handle, T)>; 256]);

/// The top `bits` of a hash of `handle`.
#[inline(always)]
pub fn slot(handle: Handle, bits: u32) -> usize {
    ((handle as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as usize
}

impl<T> Table<T> {
    pub fn new(abi: &Abi, rows: impl IntoIterator<Item = (Constant, T)>) -> Self {
        let mut slots = [const { None }; 256];
        for (constant, value) in rows {
            let Some(handle) = abi.constant(constant) else { continue };
            let mut at = slot(handle, 8) as u8;
            while slots[at as usize].is_some() {
                at = at.wrapping_add(1);
            }
            slots[at as usize] = Some((handle, value));
        }
        Self(slots)
    }

    #[inline(always)]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        let mut at = slot(handle, 8) as u8;
        loop {
            let (key, value) = self.0[at as usize].as_ref()?;
            if *key == handle {
                return Some(value);
            }
            at = at.wrapping_add(1);
        }
    }
}
