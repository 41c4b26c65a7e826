//! Finds the program's MPI library, and the functions that ours are in front of.

use crate::collrs::{function, object_of, own_path, warn};
use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A loaded shared library.
pub struct Library {
    handle: usize,
    pub path: CString,
}

/// The paths of the loaded shared libraries, in the order of loading.
fn loaded() -> Vec<CString> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the dynamic linker passes a valid entry, and the vector below.
        unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: `add` gets the vector that it expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
    paths.retain(|path| !path.is_empty() && **path != *own_path());
    paths
}

fn is_named(path: &CStr, prefixes: &[&str]) -> bool {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// Whether a GPU's driver is loaded. Only then can a buffer be in a device's memory.
pub fn has_gpu_driver() -> bool {
    let drivers = ["libcuda.so", "libamdhip64.so", "libhsa-runtime64.so", "libze_loader.so"];
    loaded().iter().any(|path| is_named(path, &drivers))
}

impl Library {
    /// The first that defines `name` itself. It may have been opened privately, as Python does.
    fn defining(name: &CStr) -> Option<Self> {
        let mut paths = loaded();
        // Other libraries may have an MPI's names built in.
        paths.sort_by_key(|path| !is_named(path, &["libmpi"]));
        paths.into_iter().find_map(|path| {
            // SAFETY: the library is loaded already, so none of its code runs.
            let handle =
                unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            let library = (!handle.is_null()).then_some(Self { handle: handle as usize, path })?;
            let owner = library.address(name).and_then(|at| object_of(at as *const c_void));
            if owner != Some(&library.path) {
                // SAFETY: this gives back the reference that was taken above.
                unsafe { libc::dlclose(handle) };
                return None;
            }
            Some(library)
        })
    }

    /// The program's MPI.
    pub fn mpi() -> Option<&'static Self> {
        static MPI: OnceLock<Library> = OnceLock::new();
        MPI.get().or_else(|| Self::defining(c"PMPI_Init").map(|found| MPI.get_or_init(|| found)))
    }

    pub fn address(&self, name: &CStr) -> Option<usize> {
        // SAFETY: any address is a `usize`.
        unsafe { function(self.handle as *mut c_void, name) }
    }

    /// The address of a variable. A program may have its own copy, which is then the one in use.
    pub fn variable(&self, name: &CStr) -> Option<usize> {
        // SAFETY: any address is a `usize`.
        unsafe { function(libc::RTLD_DEFAULT, name) }.or_else(|| self.address(name))
    }
}

/// Where the calls of one of our functions go next. It is looked up at the first call.
pub struct Next(AtomicUsize);

impl Next {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    #[inline(always)]
    pub fn get(&self, find: fn() -> usize) -> usize {
        match self.0.load(Acquire) {
            0 => self.fill(find),
            address => address,
        }
    }

    #[inline(always)]
    pub fn known(&self) -> Option<usize> {
        Some(self.0.load(Acquire)).filter(|&address| address != 0)
    }

    #[cold]
    fn fill(&self, find: fn() -> usize) -> usize {
        let address = find();
        // A thread that jumps there must also see the library as it was loaded.
        self.0.store(address, Release);
        address
    }
}

/// The MPI's own function of that `PMPI_` name.
pub fn find(name: &str) -> Option<usize> {
    Library::mpi()?.address(&CString::new(name).ok()?)
}

/// The same, where the program cannot go on without it.
pub fn real(name: &str) -> usize {
    find(name).unwrap_or_else(|| {
        warn(format_args!(
            "the program called {name}, which no library that it has loaded defines"
        ));
        std::process::abort()
    })
}

/// The function of that `MPI_` name, if a library other than the MPI has one: a profiler, whose own
/// `PMPI_` calls come back to us, or an MPI with no profiling interface.
pub fn wrapper(name: &str) -> Option<usize> {
    let symbol = CString::new(name).ok()?;
    let Some(mpi) = Library::mpi() else { return Library::defining(&symbol)?.address(&symbol) };
    // SAFETY: any address is a `usize`.
    let next: usize = unsafe { function(libc::RTLD_NEXT, &symbol) }?;
    let owner = object_of(next as *const c_void)?;
    // Another copy of this library, or a second MPI, has both names.
    let has_both = || {
        // SAFETY: the library is loaded already, so none of its code runs.
        let handle = unsafe { libc::dlopen(owner.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        let library = Library { handle: handle as usize, path: owner.into() };
        library.address(c"PMPI_Init").and_then(|at| object_of(at as *const c_void)) == Some(owner)
    };
    (*owner != *mpi.path && !has_both()).then_some(next)
}
