//! The C ABI, as one table of entry points. It is filled from this program, from a library with
//! collrs's names, or from one with NCCL's. All then go through the same code.

use collrs::internal::ffi::{self, collrsUniqueId};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

pub type Handle = ffi::collrsComm_t;
pub type Request = *mut c_void;
type Input = *const u8;
type Output = *mut u8;
type Sizes = *const usize;
type Stream = *mut c_void;

/// Declares [`EntryPoints`]. A result is an integer here, as another library may have other codes.
macro_rules! entry_points {
    ($($field:ident = $name:ident($($argument:ty),*) -> $result:ty;)*
     @optional $($extra:ident = $extra_name:ident($($more:ty),*);)*) => {
        pub struct EntryPoints {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
            $(pub $extra: Option<unsafe extern "C" fn($($more),*) -> c_int>,)*
        }

        impl EntryPoints {
            /// # Safety
            /// Given our address and our name for a call, `find` gives null or a function with that
            /// call's signature. The error is the name of a call that is needed, and null.
            unsafe fn new(find: impl Fn(*const (), &str) -> *const ()) -> Result<Self, &'static str> {
                // SAFETY: the caller promises the signatures, and null becomes `None`.
                unsafe {
                    Ok(Self {
                        $($field: cast::<Option<_>>(find(ffi::$name as _, stringify!($name)))
                            .ok_or(stringify!($name))?,)*
                        $($extra: cast(find(ffi::$extra_name as _, stringify!($extra_name))),)*
                    })
                }
            }
        }
    };
}

entry_points! {
    get_version = collrsGetVersion(*mut c_int) -> c_int;
    error_string = collrsGetErrorString(c_int) -> *const c_char;
    last_error = collrsGetLastError(Handle) -> *const c_char;
    destroy = collrsCommDestroy(Handle) -> c_int;
    group_start = collrsGroupStart() -> c_int;
    group_end = collrsGroupEnd() -> c_int;
    send = collrsSend(Input, usize, c_int, c_int, Handle, Stream) -> c_int;
    recv = collrsRecv(Output, usize, c_int, c_int, Handle, Stream) -> c_int;
    all_reduce = collrsAllReduce(Input, Output, usize, c_int, c_int, Handle, Stream) -> c_int;
    broadcast = collrsBroadcast(Input, Output, usize, c_int, c_int, Handle, Stream) -> c_int;
    reduce = collrsReduce(Input, Output, usize, c_int, c_int, c_int, Handle, Stream) -> c_int;
    all_gather = collrsAllGather(Input, Output, usize, c_int, Handle, Stream) -> c_int;
    reduce_scatter = collrsReduceScatter(Input, Output, usize, c_int, c_int, Handle, Stream) -> c_int;
    @optional
    unique_id = collrsGetUniqueId(*mut collrsUniqueId);
    init_rank = collrsCommInitRank(*mut Handle, c_int, collrsUniqueId, c_int);
    init_from_env = collrsCommInitFromEnv(*mut Handle);
    split = collrsCommSplit(Handle, c_int, c_int, *mut Handle, *const c_void);
    rank = collrsCommUserRank(Handle, *mut c_int);
    count = collrsCommCount(Handle, *mut c_int);
    async_error = collrsCommGetAsyncError(Handle, *mut c_int);
    allocate = collrsMemAllocHost(*mut *mut u64, usize);
    all_to_all = collrsAlltoAll(Input, Output, usize, c_int, Handle, Stream);
    gather = collrsGather(Input, Output, usize, c_int, c_int, Handle, Stream);
    scatter = collrsScatter(Input, Output, usize, c_int, c_int, Handle, Stream);
    barrier = collrsBarrier(Handle, Stream);
    all_gather_v = collrsAllGatherV(Input, usize, Output, Sizes, Sizes, c_int, Handle, Stream);
    reduce_scatter_v =
        collrsReduceScatterV(Input, Sizes, Sizes, Output, usize, c_int, c_int, Handle, Stream);
    all_to_all_v = collrsAlltoAllV(Input, Sizes, Sizes, Output, Sizes, Sizes, c_int, Handle, Stream);
    group_end_async = collrsGroupEndAsync(*mut Request);
    request_wait = collrsRequestWait(Request, f64);
    request_free = collrsRequestFree(Request);
}

/// Gives an optional entry point of a [`Library`], or returns the error.
macro_rules! needed {
    ($library:expr, $field:ident) => {
        $library.calls.$field.ok_or_else(|| $library.lacks(stringify!($field)))?
    };
}
pub(crate) use needed;

/// # Safety
/// `F` is an optional pointer to a function, and `address` is null or such a function.
unsafe fn cast<F>(address: *const ()) -> F {
    // SAFETY: promised by the caller.
    unsafe { std::mem::transmute_copy(&address) }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn copy_text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: promised by the caller.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

/// The names that a loaded library is called by.
#[derive(Clone, Copy)]
pub enum Names {
    Collrs,
    Nccl,
}

pub struct Library {
    pub calls: EntryPoints,
    /// What the user called it, unless it is this program's own.
    pub path: Option<String>,
    /// What an adapter of `benches/adapters` says is behind it.
    pub description: Option<String>,
}

impl Library {
    pub fn own() -> Rc<Self> {
        // SAFETY: these are the calls themselves.
        let calls = unsafe { EntryPoints::new(|own, _| own) }.expect("no function is at zero");
        Rc::new(Self { calls, path: None, description: None })
    }

    /// Loads a library, for good. A bare name is searched for as `dlopen` does.
    pub fn open(path: &str, names: Names) -> Result<Rc<Self>, String> {
        let here = !path.contains('/') && std::path::Path::new(path).is_file();
        let file = CString::new(if here { format!("./{path}") } else { path.into() });
        let file = file.map_err(|error| error.to_string())?;
        // An MPI's plug-ins look for its symbols in the whole process.
        let (prefix, scope) = match names {
            Names::Collrs => ("collrs", libc::RTLD_GLOBAL),
            Names::Nccl => ("nccl", libc::RTLD_LOCAL),
        };
        // NCCL has no barrier.
        let theirs =
            |name: &str| name.replace("collrs", prefix).replace("ncclBarrier", "collrsBarrier");
        // SAFETY: the user vouches for the library, and for what these names mean in it.
        unsafe {
            let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | scope);
            if library.is_null() {
                return Err(copy_text(libc::dlerror()));
            }
            let find = |name: &str| {
                let name = CString::new(name).expect("a name has no NUL");
                libc::dlsym(library, name.as_ptr()).cast_const().cast()
            };
            let calls = EntryPoints::new(|_, name| find(&theirs(name)));
            let calls = calls.map_err(|name| format!("it has no {}", theirs(name)))?;
            let describe: Option<unsafe extern "C" fn() -> *const c_char> =
                cast(find("adapterDescription"));
            let description = describe.map(|describe| copy_text(describe()));
            Ok(Rc::new(Self { calls, path: Some(path.into()), description }))
        }
    }

    /// The version code that it reports.
    pub fn version(&self) -> Result<i32, String> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        self.check(unsafe { (self.calls.get_version)(&mut version) }).map(|()| version)
    }

    /// Zeroed words from its own allocator, for good.
    pub fn allocate(&self, words: usize) -> Result<&'static mut [u64], String> {
        let (allocate, mut start) = (needed!(self, allocate), null_mut());
        // SAFETY: on success, `start` has that many aligned words, which nothing frees.
        unsafe {
            self.check(allocate(&mut start, 8 * words.max(1)))?;
            start.write_bytes(0, words);
            Ok(std::slice::from_raw_parts_mut(start, words))
        }
    }

    #[cold]
    pub fn lacks(&self, call: &str) -> String {
        format!("{} has no call for {call}", self.path.as_deref().unwrap_or_default())
    }

    #[inline]
    pub fn check(&self, result: c_int) -> Result<(), String> {
        if result == 0 { Ok(()) } else { Err(self.explain(result)) }
    }

    #[cold]
    fn explain(&self, result: c_int) -> String {
        let EntryPoints { error_string, last_error, .. } = self.calls;
        // SAFETY: both give C strings, which are copied before the next call.
        let (kind, cause) =
            unsafe { (copy_text(error_string(result)), copy_text(last_error(null_mut()))) };
        match &self.path {
            None => cause,
            Some(path) if cause.is_empty() => format!("{path}: {kind}"),
            Some(path) => format!("{path}: {kind}: {cause}"),
        }
    }
}
