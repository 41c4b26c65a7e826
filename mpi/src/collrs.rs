//! Loads libcollrs.so, and declares the part of `collrs.h` that the stand-ins use.
//!
//! The library is loaded privately and on demand, so that a preload costs other processes nothing,
//! and does not put our `nccl` names in front of a real NCCL.

#![allow(dead_code, reason = "each stand-in uses a part")]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::ptr;

/// A `collrsComm_t`, or zero.
pub type Comm = usize;
/// A `collrsRequest_t`.
pub type Request = usize;
/// A `collrsReduceFn_t`.
pub type Combine = unsafe extern "C" fn(*mut u8, *const u8, usize, *mut c_void);

pub const REMOTE_ERROR: c_int = 6;
pub const IN_PROGRESS: c_int = 7;

pub const I8: c_int = 0;
pub const U8: c_int = 1;
pub const I32: c_int = 2;
pub const U32: c_int = 3;
pub const I64: c_int = 4;
pub const U64: c_int = 5;
pub const F32: c_int = 7;
pub const F64: c_int = 8;
pub const I16: c_int = 256;
pub const U16: c_int = 257;
pub const BOOL: c_int = 258;
pub const C64: c_int = 260;
pub const C128: c_int = 261;

pub const SUM: c_int = 0;
pub const PROD: c_int = 1;
pub const MAX: c_int = 2;
pub const MIN: c_int = 3;
pub const AND: c_int = -256;
pub const OR: c_int = -257;
pub const XOR: c_int = -258;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// A `collrsConfig_t`, as far as the name.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    unset: [c_int; 4],
    net_name: usize,
    also_unset: [c_int; 2],
    name: *const c_char,
}

impl Config {
    pub fn named(name: &CStr) -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 23207,
            unset: [c_int::MIN; 4],
            net_name: 0,
            also_unset: [c_int::MIN; 2],
            name: name.as_ptr(),
        }
    }
}

type In = *const u8;
type Out = *mut u8;
type Sizes = *const usize;
type Stream = usize;

macro_rules! functions {
    ($($field:ident = $name:literal($($argument:ty),*);)*) => {
        /// The library's functions. Each returns a `collrsResult_t`.
        pub struct Collrs {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Collrs {
            fn of(library: *mut c_void) -> Result<Self, String> {
                Ok(Self { $($field: {
                    // SAFETY: the handle is open, and `collrs.h` gives the function this type.
                    unsafe { function(library, $name) }
                        .ok_or_else(|| format!("libcollrs.so is too old: it lacks {:?}", $name))?
                },)* })
            }
        }
    };
}

functions! {
    unique_id = c"collrsGetUniqueId"(*mut UniqueId);
    init_rank = c"collrsCommInitRankConfig"(*mut Comm, c_int, UniqueId, c_int, *const Config);
    init_all = c"collrsCommInitAll"(*mut Comm, c_int, *const c_int);
    init_from_env = c"collrsCommInitFromEnv"(*mut Comm);
    async_error = c"collrsCommGetAsyncError"(Comm, *mut c_int);
    rank = c"collrsCommUserRank"(Comm, *mut c_int);
    size = c"collrsCommCount"(Comm, *mut c_int);
    split = c"collrsCommSplit"(Comm, c_int, c_int, *mut Comm, *const Config);
    revoke = c"collrsCommRevoke"(Comm, c_int);
    destroy = c"collrsCommDestroy"(Comm);
    create_op = c"collrsRedOpCreateCustom"(*mut c_int, Combine, usize, usize, Comm);
    add_statistic = c"collrsCommAddStatistic"(Comm, *const c_char, u64);
    set_idle_hook = c"collrsSetIdleHook"(Option<unsafe extern "C" fn(usize) -> c_uint>, usize);
    error_details = c"collrsGetErrorDetails"(*mut *const c_char, usize, usize, usize);
    barrier = c"collrsBarrier"(Comm, Stream);
    bcast = c"collrsBcast"(Out, usize, c_int, c_int, Comm, Stream);
    all_reduce = c"collrsAllReduce"(In, Out, usize, c_int, c_int, Comm, Stream);
    reduce = c"collrsReduce"(In, Out, usize, c_int, c_int, c_int, Comm, Stream);
    reduce_scatter = c"collrsReduceScatter"(In, Out, usize, c_int, c_int, Comm, Stream);
    reduce_scatter_v =
        c"collrsReduceScatterV"(In, Sizes, Sizes, Out, usize, c_int, c_int, Comm, Stream);
    gather = c"collrsGather"(In, Out, usize, c_int, c_int, Comm, Stream);
    gather_v = c"collrsGatherV"(In, usize, Out, Sizes, Sizes, c_int, c_int, Comm, Stream);
    scatter = c"collrsScatter"(In, Out, usize, c_int, c_int, Comm, Stream);
    scatter_v = c"collrsScatterV"(In, Sizes, Sizes, Out, usize, c_int, c_int, Comm, Stream);
    all_gather = c"collrsAllGather"(In, Out, usize, c_int, Comm, Stream);
    all_gather_v = c"collrsAllGatherV"(In, usize, Out, Sizes, Sizes, c_int, Comm, Stream);
    all_to_all = c"collrsAlltoAll"(In, Out, usize, c_int, Comm, Stream);
    all_to_all_v = c"collrsAlltoAllV"(In, Sizes, Sizes, Out, Sizes, Sizes, c_int, Comm, Stream);
    send = c"collrsSendTagged"(In, usize, c_int, c_int, c_int, Comm, Stream);
    recv = c"collrsRecvTagged"(Out, usize, c_int, c_int, c_int, *mut c_int, Comm, Stream);
    group_start = c"collrsGroupStart"();
    group_end = c"collrsGroupEnd"();
    group_end_async = c"collrsGroupEndAsync"(*mut Request);
    request_wait = c"collrsRequestWait"(Request, f64);
    request_free = c"collrsRequestFree"(Request);
}

/// The function `name` of an open library.
///
/// # Safety
/// `F` is the function's pointer type.
pub unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the name is terminated, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// The path of the loaded object that holds `address`.
pub fn object_of(address: *const c_void) -> Option<&'static CStr> {
    // SAFETY: `dladdr` fills the struct, whose name lasts while the object is loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_known = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
        is_known.then(|| CStr::from_ptr(info.dli_fname))
    }
}

/// This library's own path.
pub fn own_path() -> &'static CStr {
    object_of(own_path as *const c_void).unwrap_or_default()
}

impl Collrs {
    /// The collrs that the program has loaded, or else the one beside this library.
    pub fn load() -> Result<Self, String> {
        if let Ok(loaded) = Self::of(libc::RTLD_DEFAULT) {
            return Ok(loaded);
        }
        let own = Path::new(OsStr::from_bytes(own_path().to_bytes()));
        // An install has the first, and a build tree the second.
        let paths = ["libcollrs.so.0", "libcollrs.so"].map(|name| own.with_file_name(name));
        let path = paths.into_iter().find(|path| path.exists());
        let path = path.ok_or_else(|| format!("there is no libcollrs.so beside {}", own.display()));
        let path = CString::new(path?.into_os_string().into_vec()).unwrap_or_default();
        // SAFETY: collrs does no work at load time, and a failure leaves a text for `dlerror`.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if library.is_null() {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
            }
            Self::of(library)
        }
    }

    /// The text of this thread's latest failure.
    pub fn last_error(&self) -> String {
        let mut text = ptr::null();
        // SAFETY: the text lasts until this thread's next failure.
        unsafe {
            (self.error_details)(&mut text, 0, 0, 0);
            if text.is_null() { c"" } else { CStr::from_ptr(text) }.to_string_lossy().into_owned()
        }
    }

    pub fn check(&self, result: c_int) -> Result<(), String> {
        if result == 0 { Ok(()) } else { Err(self.last_error()) }
    }

    /// Waits for an init or a split that returned `result`. `COLLRS_COMM_BLOCKING=0` makes them
    /// return early.
    pub fn complete(&self, comm: Comm, mut result: c_int, idle: impl Fn()) -> Result<(), String> {
        while result == IN_PROGRESS {
            idle();
            std::thread::yield_now();
            // SAFETY: collrs checks its handles.
            self.check(unsafe { (self.async_error)(comm, &mut result) })?;
        }
        self.check(result)
    }
}

/// A setting's value, unless it is empty.
pub fn setting(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Writes a line to standard error, in the form of the library's own.
pub fn warn(text: std::fmt::Arguments) {
    if setting("COLLRS_DEBUG").is_none_or(|level| !level.eq_ignore_ascii_case("off")) {
        let line = format!("collrs[{}] WARN: {text}\n", std::process::id());
        drop(std::io::stderr().write_all(line.as_bytes()));
    }
}
