//! The C ABI, as the benchmark uses it: one table of entry points, filled with collrs's own or with
//! those of a library that has NCCL's names. Both then go through the same code.

use super::buffers::Buffers;
use super::case::{Case, Operation};
use collrs::internal::config::Settings;
use collrs::internal::ffi::{self, collrsComm_t as Handle, collrsUniqueId};
use collrs::internal::tuning::Shape;
use collrs::{DataType, ReduceOp, Statistics};
use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

type Input = *const u8;
type Output = *mut u8;
type Stream = *mut c_void;

/// Declares [`Calls`]. A result is an integer here, as another library may have other codes.
macro_rules! calls {
    ($($field:ident = $own:ident, $theirs:literal, ($($argument:ty),*) -> $result:ty;)*
     @optional $($extra:ident = $own_extra:ident, $their_extra:literal, ($($more:ty),*);)*) => {
        struct Calls {
            $($field: unsafe extern "C" fn($($argument),*) -> $result,)*
            $($extra: Option<unsafe extern "C" fn($($more),*) -> c_int>,)*
        }

        impl Calls {
            /// # Safety
            /// Given our address and NCCL's name for a call, `find` gives null or a function with
            /// that call's signature.
            unsafe fn new(find: impl Fn(*const (), &CStr) -> *const ()) -> Result<Self, String> {
                // SAFETY: the caller promises the signatures, and null becomes `None`.
                unsafe {
                    Ok(Self {
                        $($field: cast::<Option<_>>(find(ffi::$own as _, $theirs))
                            .ok_or(format!("it has no {}", $theirs.to_string_lossy()))?,)*
                        $($extra: cast(find(ffi::$own_extra as _, $their_extra)),)*
                    })
                }
            }
        }
    };
}

calls! {
    get_version = collrsGetVersion, c"ncclGetVersion", (*mut c_int) -> c_int;
    error_string = collrsGetErrorString, c"ncclGetErrorString", (c_int) -> *const c_char;
    last_error = collrsGetLastError, c"ncclGetLastError", (Handle) -> *const c_char;
    unique_id = collrsGetUniqueId, c"ncclGetUniqueId", (*mut collrsUniqueId) -> c_int;
    init_rank = collrsCommInitRank, c"ncclCommInitRank",
        (*mut Handle, c_int, collrsUniqueId, c_int) -> c_int;
    async_error = collrsCommGetAsyncError, c"ncclCommGetAsyncError", (Handle, *mut c_int) -> c_int;
    destroy = collrsCommDestroy, c"ncclCommDestroy", (Handle) -> c_int;
    group_start = collrsGroupStart, c"ncclGroupStart", () -> c_int;
    group_end = collrsGroupEnd, c"ncclGroupEnd", () -> c_int;
    send = collrsSend, c"ncclSend", (Input, usize, c_int, c_int, Handle, Stream) -> c_int;
    recv = collrsRecv, c"ncclRecv", (Output, usize, c_int, c_int, Handle, Stream) -> c_int;
    all_reduce = collrsAllReduce, c"ncclAllReduce",
        (Input, Output, usize, c_int, c_int, Handle, Stream) -> c_int;
    broadcast = collrsBroadcast, c"ncclBroadcast",
        (Input, Output, usize, c_int, c_int, Handle, Stream) -> c_int;
    reduce = collrsReduce, c"ncclReduce",
        (Input, Output, usize, c_int, c_int, c_int, Handle, Stream) -> c_int;
    all_gather = collrsAllGather, c"ncclAllGather",
        (Input, Output, usize, c_int, Handle, Stream) -> c_int;
    reduce_scatter = collrsReduceScatter, c"ncclReduceScatter",
        (Input, Output, usize, c_int, c_int, Handle, Stream) -> c_int;
    @optional
    all_to_all = collrsAlltoAll, c"ncclAlltoAll", (Input, Output, usize, c_int, Handle, Stream);
    gather = collrsGather, c"ncclGather", (Input, Output, usize, c_int, c_int, Handle, Stream);
    scatter = collrsScatter, c"ncclScatter", (Input, Output, usize, c_int, c_int, Handle, Stream);
    barrier = collrsBarrier, c"collrsBarrier", (Handle, Stream);
}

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

pub struct Library {
    calls: Calls,
    /// What the user called it, unless it is our own.
    path: Option<String>,
}

impl Library {
    fn own() -> Rc<Self> {
        // SAFETY: each of our calls has the signature of NCCL's.
        let calls = unsafe { Calls::new(|own, _| own) }.expect("no function is at address zero");
        Rc::new(Self { calls, path: None })
    }

    /// Loads a library with NCCL's ABI, for good. A bare name is searched for as `dlopen` does.
    pub fn open(path: &str) -> Result<Rc<Self>, String> {
        let refuse = |why: String| format!("cannot use --against {path}: {why}");
        let here = !path.contains('/') && std::path::Path::new(path).is_file();
        let name = CString::new(if here { format!("./{path}") } else { path.into() });
        let name = name.map_err(|error| refuse(error.to_string()))?;
        // SAFETY: the user vouches for the library, and for what NCCL's names mean in it.
        let calls = unsafe {
            let library = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if library.is_null() {
                return Err(refuse(copy_text(libc::dlerror())));
            }
            Calls::new(|_, theirs| libc::dlsym(library, theirs.as_ptr()).cast_const().cast())
        };
        Ok(Rc::new(Self { calls: calls.map_err(refuse)?, path: Some(path.into()) }))
    }

    /// The version code that it reports.
    pub fn version(&self) -> Result<i32, String> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        self.check(unsafe { (self.calls.get_version)(&mut version) }).map(|()| version)
    }

    #[inline]
    fn check(&self, result: c_int) -> Result<(), String> {
        if result == 0 { Ok(()) } else { Err(self.explain(result)) }
    }

    #[cold]
    fn explain(&self, result: c_int) -> String {
        let Calls { error_string, last_error, .. } = self.calls;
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

/// A live communicator. After an error the process exits, which its peers notice.
pub struct Communicator {
    library: Rc<Library>,
    handle: Handle,
    rank: usize,
    size: usize,
    /// The operation that it has last been run in for.
    pub run_in: Cell<Option<Operation>>,
}

impl Communicator {
    /// Joins the job that launched this process.
    pub fn from_env() -> Result<Self, String> {
        let (library, mut handle, mut rank, mut size) = (Library::own(), null_mut(), 0, 0);
        // SAFETY: each pointer is to a local, and the handle is used only once it has been made.
        unsafe {
            library.check(ffi::collrsCommInitFromEnv(&mut handle) as c_int)?;
            library.check(ffi::collrsCommUserRank(handle, &mut rank) as c_int)?;
            library.check(ffi::collrsCommCount(handle, &mut size) as c_int)?;
        }
        Ok(Self { library, handle, rank: rank as usize, size: size as usize, run_in: None.into() })
    }

    /// The same ranks, under other settings.
    pub fn duplicate(&self, name: &str, settings: Settings) -> collrs::Result<Self> {
        let handle = ffi::bench::duplicate(self.handle, name, settings)?;
        Ok(Self { library: self.library.clone(), handle, run_in: None.into(), ..*self })
    }

    /// The same ranks, in another library.
    pub fn through(&self, library: Rc<Library>) -> Result<Self, String> {
        let (mut id, mut handle) = (collrsUniqueId { internal: [0; _] }, null_mut());
        let (place, byte) = ((&raw mut id).cast::<u8>(), DataType::U8.code());
        let (broadcast, calls) = (self.library.calls.broadcast, &library.calls);
        // SAFETY: our handle is live, and each pointer is to a local of the size that is given.
        unsafe {
            if self.rank == 0 {
                library.check((calls.unique_id)(place.cast()))?;
            }
            let size = size_of::<collrsUniqueId>();
            self.library.check(broadcast(place, place, size, byte, 0, self.handle, null_mut()))?;
            library.check((calls.init_rank)(&mut handle, self.size as _, id, self.rank as _))?;
        }
        Ok(Self { library, handle, run_in: None.into(), ..*self })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// For the calls of [`ffi::bench`], which refuse another library's.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    pub fn shape(&self) -> collrs::Result<Shape> {
        ffi::bench::shape(self.handle)
    }

    /// `None` in another library.
    pub fn statistics(&self) -> Option<Statistics> {
        self.library.path.is_none().then(|| ffi::bench::statistics(self.handle).ok())?
    }

    /// Makes the call that `case` describes. On a device, [`finish`](Self::finish) must follow.
    #[inline]
    pub fn call(&self, case: &Case, buffers: &mut Buffers, root: usize) -> Result<(), String> {
        assert_eq!(case.ranks, self.size);
        let (input, output) = buffers.pointers(case, self.rank);
        let (count, kind, root) = (case.count, case.data_type.code(), root as c_int);
        let op = case.reduction.unwrap_or(ReduceOp::Sum).code();
        let (calls, comm, stream) = (&self.library.calls, self.handle, buffers.stream());
        // SAFETY: the handle is live. Both buffers hold what this case needs on this many ranks, and
        // a word at least. They are ours again when the call, its group or its stream has finished.
        let result = unsafe {
            match (case.operation, calls) {
                (Operation::AllReduce, _) => {
                    (calls.all_reduce)(input, output, count, kind, op, comm, stream)
                }
                (Operation::Broadcast, _) => {
                    (calls.broadcast)(input, output, count, kind, root, comm, stream)
                }
                (Operation::Reduce, _) => {
                    (calls.reduce)(input, output, count, kind, op, root, comm, stream)
                }
                (Operation::AllGather, _) => {
                    (calls.all_gather)(input, output, count, kind, comm, stream)
                }
                (Operation::ReduceScatter, _) => {
                    (calls.reduce_scatter)(input, output, count, kind, op, comm, stream)
                }
                (Operation::AllToAll, Calls { all_to_all: Some(all_to_all), .. }) => {
                    all_to_all(input, output, count, kind, comm, stream)
                }
                (Operation::Gather, Calls { gather: Some(gather), .. }) => {
                    gather(input, output, count, kind, root, comm, stream)
                }
                (Operation::Scatter, Calls { scatter: Some(scatter), .. }) => {
                    scatter(input, output, count, kind, root, comm, stream)
                }
                (Operation::Barrier, Calls { barrier: Some(barrier), .. }) => barrier(comm, stream),
                (Operation::Barrier, _) => {
                    (calls.all_reduce)(input, output, 1, kind, op, comm, stream)
                }
                _ => return self.exchange(case, buffers, root as usize),
            }
        };
        self.library.check(result)
    }

    /// A group of sends and receives: `sendrecv`, or a collective that older NCCLs lack.
    fn exchange(&self, case: &Case, buffers: &mut Buffers, root: usize) -> Result<(), String> {
        let Self { rank, size, handle, ref library, .. } = *self;
        let (only, all) = (|peer: usize| peer % size..peer % size + 1, 0..size);
        let of_root = if rank == root { 0..size } else { 0..0 };
        let (to, from) = match case.operation {
            Operation::AllToAll => (all.clone(), all),
            Operation::Gather => (only(root), of_root),
            Operation::Scatter => (of_root, only(root)),
            _ => (only(rank + 1), only(rank + size - 1)),
        };
        let (input, output) = buffers.pointers(case, rank);
        let (count, kind, stream) = (case.count, case.data_type.code(), buffers.stream());
        let Calls { group_start, send, recv, group_end, .. } = library.calls;
        // SAFETY: as in `call`; a buffer has a block for each of the peers that it is used with.
        unsafe {
            library.check(group_start())?;
            for (block, peer) in to.enumerate() {
                let data = input.wrapping_add(block * case.block());
                library.check(send(data, count, kind, peer as c_int, handle, stream))?;
            }
            for (block, peer) in from.enumerate() {
                let data = output.wrapping_add(block * case.block());
                library.check(recv(data, count, kind, peer as c_int, handle, stream))?;
            }
            library.check(group_end())
        }
    }

    /// Waits for the calls that are on a stream.
    #[inline]
    pub fn finish(&self, buffers: &Buffers) -> Result<(), String> {
        let Some(device) = buffers.device() else { return Ok(()) };
        device.synchronize()?;
        let mut result = 0;
        // SAFETY: the handle is live, and the pointer is to a local.
        let asked = unsafe { (self.library.calls.async_error)(self.handle, &mut result) };
        self.library.check(asked)?;
        self.library.check(result)
    }

    /// The reduction of every rank's `value`.
    pub fn combine(&self, mut value: f64, op: ReduceOp) -> Result<f64, String> {
        let (place, kind) = ((&raw mut value).cast(), DataType::F64.code());
        // SAFETY: the handle is live, and `place` is one `f64`.
        self.library.check(unsafe {
            (self.library.calls.all_reduce)(
                place,
                place,
                1,
                kind,
                op.code(),
                self.handle,
                null_mut(),
            )
        })?;
        Ok(value)
    }

    pub fn destroy(self) -> Result<(), String> {
        // SAFETY: the handle is live, and is not used again.
        self.library.check(unsafe { (self.library.calls.destroy)(self.handle) })
    }
}
