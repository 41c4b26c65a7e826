//! The calls that the layer itself makes to the program's MPI.
//!
//! A handle that the MPI stores goes to a zeroed word, of which MPICH writes the lower half.

use crate::abi::{Abi, Handle, Word};
use crate::collrs::{REMOTE_ERROR, warn};
use crate::loader::Library;
use std::ffi::{c_char, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

const _: () = assert!(cfg!(all(target_endian = "little", target_pointer_width = "64")));

/// How long a rank that has lost a peer waits before it says so. After `MPI_Abort` or a crash, the
/// launcher ends the job meanwhile, with the status of the rank that was the cause.
const LAUNCHERS_TIME: Duration = Duration::from_secs(2);

/// What the MPI calls when it deletes an attribute: with the handle, the key, the value and a zero.
pub type Delete = unsafe extern "C" fn(Word, c_int, Word, Word) -> c_int;
type Callback = extern "C" fn() -> c_int;
type Int = *mut c_int;
type Wide = *mut i64;
type New = *mut Handle;

macro_rules! functions {
    ($($field:ident = $name:literal($($argument:ty),*);)*
     @optional $($extra:ident = $extra_name:literal($($extra_argument:ty),*);)*) => {
        pub struct Functions {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
            $(pub $extra: Option<unsafe extern "C" fn($($extra_argument),*) -> c_int>,)*
        }

        impl Functions {
            #[allow(clippy::missing_transmute_annotations, reason = "the fields give the types")]
            fn of(library: &Library) -> Option<Self> {
                // SAFETY: the standard gives each function its type.
                Some(unsafe { Self {
                    $($field: std::mem::transmute(library.address($name)?),)*
                    $($extra: library.address($extra_name).map(|at| std::mem::transmute(at)),)*
                } })
            }
        }
    };
}

functions! {
    rank = c"PMPI_Comm_rank"(Handle, Int);
    size = c"PMPI_Comm_size"(Handle, Int);
    is_inter = c"PMPI_Comm_test_inter"(Handle, Int);
    dup = c"PMPI_Comm_dup"(Handle, New);
    split = c"PMPI_Comm_split"(Handle, c_int, c_int, New);
    comm_free = c"PMPI_Comm_free"(New);
    handler_get = c"PMPI_Comm_get_errhandler"(Handle, New);
    handler_set = c"PMPI_Comm_set_errhandler"(Handle, Handle);
    handler_free = c"PMPI_Errhandler_free"(New);
    group = c"PMPI_Comm_group"(Handle, New);
    group_free = c"PMPI_Group_free"(New);
    translate = c"PMPI_Group_translate_ranks"(Handle, c_int, *const c_int, Handle, Int);
    comm_key = c"PMPI_Comm_create_keyval"(NoCopy, Delete, Int, Word);
    comm_get = c"PMPI_Comm_get_attr"(Handle, c_int, *mut Word, Int);
    comm_set = c"PMPI_Comm_set_attr"(Handle, c_int, Word);
    type_key = c"PMPI_Type_create_keyval"(NoCopy, Delete, Int, Word);
    type_get = c"PMPI_Type_get_attr"(Handle, c_int, *mut Word, Int);
    type_set = c"PMPI_Type_set_attr"(Handle, c_int, Word);
    type_size = c"PMPI_Type_size_x"(Handle, Wide);
    extent = c"PMPI_Type_get_extent_x"(Handle, Wide, Wide);
    true_extent = c"PMPI_Type_get_true_extent_x"(Handle, Wide, Wide);
    envelope = c"PMPI_Type_get_envelope"(Handle, Int, Int, Int, Int);
    contents = c"PMPI_Type_get_contents"(Handle, c_int, c_int, c_int, Int, Wide, New);
    hindexed = c"PMPI_Type_create_hindexed"(c_int, *const c_int, *const i64, Handle, New);
    contiguous = c"PMPI_Type_contiguous"(c_int, Handle, New);
    type_commit = c"PMPI_Type_commit"(New);
    type_free = c"PMPI_Type_free"(New);
    pack = c"PMPI_Pack"(Word, c_int, Handle, Word, c_int, Int, Handle);
    unpack = c"PMPI_Unpack"(Word, c_int, Int, Word, c_int, Handle, Handle);
    sendrecv = c"PMPI_Sendrecv"(
        Word, c_int, Handle, c_int, c_int, Word, c_int, Handle, c_int, c_int, Handle, Word);
    allreduce = c"PMPI_Allreduce"(Word, Word, c_int, Handle, Handle, Handle);
    allgather = c"PMPI_Allgather"(Word, c_int, Handle, Word, c_int, Handle, Handle);
    request_start = c"PMPI_Grequest_start"(Callback, Callback, Callback, Word, New);
    request_complete = c"PMPI_Grequest_complete"(Handle);
    request_free = c"PMPI_Request_free"(New);
    test_all = c"PMPI_Testall"(Word, Word, Int, Word);
    test_any = c"PMPI_Testany"(Word, Word, Word, Int, Word);
    test_some = c"PMPI_Testsome"(Word, Word, Word, Word, Word);
    test = c"PMPI_Test"(New, Int, Word);
    add_error_code = c"PMPI_Add_error_code"(c_int, Int);
    add_error_string = c"PMPI_Add_error_string"(c_int, *const c_char);
    call_errhandler = c"PMPI_Comm_call_errhandler"(Handle, c_int);
    @optional
    envelope_c = c"PMPI_Type_get_envelope_c"(Handle, Wide, Wide, Wide, Wide, Int);
    contents_c = c"PMPI_Type_get_contents_c"(Handle, i64, i64, i64, i64, Int, Wide, Wide, New);
    pack_c = c"PMPI_Pack_c"(Word, i64, Handle, Word, i64, Wide, Handle);
    unpack_c = c"PMPI_Unpack_c"(Word, i64, Wide, Word, i64, Handle, Handle);
}

type NoCopy = unsafe extern "C" fn(Word, c_int, Word, Word, Word, Int) -> c_int;

/// Keeps an attribute off a duplicate.
pub unsafe extern "C" fn no_copy(_: Word, _: c_int, _: Word, _: Word, _: Word, flag: Int) -> c_int {
    // SAFETY: the MPI passes a place for the flag.
    unsafe { *flag = 0 };
    0
}

pub extern "C" fn no_delete(_: Word, _: c_int, _: Word, _: Word) -> c_int {
    0
}

extern "C" fn succeed() -> c_int {
    0
}

pub struct Mpi {
    pub abi: Abi,
    pub call: Functions,
    /// A request that is not completed before the end. A test of it drives the MPI's messages,
    /// which a probe does not while an unreceived message is waiting.
    pending: Mutex<Handle>,
    /// The error code that has our text, once there is one.
    code: AtomicUsize,
    /// The group of `MPI_COMM_WORLD`.
    everyone: Handle,
}

impl Mpi {
    /// Call this once the MPI is initialised. The error is what an unknown MPI calls itself.
    pub fn new() -> Result<Self, String> {
        let library = Library::mpi().ok_or("it has no profiling interface")?;
        let abi = Abi::of(library)?;
        let call = Functions::of(library).ok_or("it is older than MPI 3")?;
        let (mut request, mut everyone) = (0, 0);
        // SAFETY: the callbacks may ignore their arguments, and the communicator is predefined.
        unsafe {
            (call.request_start)(succeed, succeed, succeed, 0, &mut request);
            (call.group)(abi.world, &mut everyone);
        }
        Ok(Self { abi, call, pending: Mutex::new(request), code: AtomicUsize::new(0), everyone })
    }

    /// Stores at `place` a request that only we complete.
    pub unsafe fn start_request(&self, place: Word) -> c_int {
        // SAFETY: the callbacks may ignore their arguments, and there is room for a handle.
        unsafe { (self.call.request_start)(succeed, succeed, succeed, 0, place as New) }
    }

    /// Moves the program's own messages on. Gives false if another thread is doing so, which serves all.
    pub fn progress(&self) -> bool {
        let Ok(mut request) = self.pending.try_lock() else { return false };
        // SAFETY: the request is live, and no other thread is testing it.
        unsafe { (self.call.test)(&mut *request, &mut 0, self.abi.status_ignore) };
        true
    }

    pub fn finish(&self) {
        let mut request = self.pending.lock().unwrap();
        // SAFETY: the request and the group are live, and are not used again.
        unsafe {
            (self.call.request_complete)(*request);
            (self.call.request_free)(&mut *request);
            (self.call.group_free)(&mut { self.everyone });
        }
    }

    /// This process's rank in `comm`, and its size.
    pub unsafe fn position(&self, comm: Handle) -> (usize, usize) {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: `comm` is valid.
        unsafe { ((self.call.rank)(comm, &mut rank), (self.call.size)(comm, &mut size)) };
        (rank as usize, size as usize)
    }

    /// The rank in `MPI_COMM_WORLD` of each of the `size` ranks of `comm`, if all have one.
    pub unsafe fn world_ranks(&self, comm: Handle, size: usize) -> Option<Vec<c_int>> {
        let (mut group, world) = (0, self.everyone);
        let (ranks, mut found) = (Vec::from_iter(0..size as c_int), vec![-1; size]);
        // SAFETY: `comm` is valid, and both arrays have `size` elements.
        unsafe {
            (self.call.group)(comm, &mut group);
            (self.call.translate)(group, size as c_int, ranks.as_ptr(), world, found.as_mut_ptr());
            (self.call.group_free)(&mut group);
        }
        found.iter().all(|&rank| rank >= 0).then_some(found)
    }

    /// Replaces `bytes` with the bitwise and of all ranks'. If the MPI fails, that is all zeros.
    pub unsafe fn and(&self, comm: Handle, bytes: &mut [u8]) {
        let Abi { in_place, byte, bit_and, .. } = self.abi;
        let (buffer, count) = (bytes.as_mut_ptr() as Word, bytes.len() as c_int);
        // SAFETY: `comm` is valid, and all its ranks make this call.
        if unsafe { (self.call.allreduce)(in_place, buffer, count, byte, bit_and, comm) } != 0 {
            bytes.fill(0);
        }
    }

    /// Prints the `text` of a call that ended with collrs's `result`.
    #[cold]
    pub fn report(&self, result: c_int, text: &str) {
        let began = Instant::now();
        while result == REMOTE_ERROR && began.elapsed() < LAUNCHERS_TIME {
            self.progress();
            std::thread::sleep(Duration::from_millis(1));
        }
        warn(format_args!("{text}"));
    }

    /// Raises `text` with the `handler` of a freed communicator. A new one stands in for that.
    #[cold]
    pub unsafe fn raise_with(&self, handler: Handle, text: &str) -> c_int {
        /// Threads must not make collective calls on one communicator at once.
        static TURN: Mutex<()> = Mutex::new(());
        let mut comm = 0;
        // SAFETY: the handler is live, and the new communicator is ours.
        unsafe {
            let turn = TURN.lock();
            if (self.call.split)(self.abi.own, 0, 0, &mut comm) != 0 {
                return self.abi.error_other;
            }
            drop(turn);
            (self.call.handler_set)(comm, handler);
            let code = self.raise(comm, text);
            (self.call.comm_free)(&mut comm);
            code
        }
    }

    /// Calls the error handler of `comm`, with a code of class `MPI_ERR_OTHER` whose string is `text`.
    #[cold]
    pub unsafe fn raise(&self, comm: Handle, text: &str) -> c_int {
        // The least of the MPIs' limits on an error's string is 256, with the terminator.
        let bytes = text.bytes().map(|byte| if byte.is_ascii() { byte } else { b'?' });
        let text = Vec::from_iter(bytes.take(254).chain([0]));
        let mut code = self.code.load(Relaxed) as c_int;
        // SAFETY: `comm` is valid, and the text is terminated.
        unsafe {
            if code != 0 || (self.call.add_error_code)(self.abi.error_other, &mut code) == 0 {
                self.code.store(code as usize, Relaxed);
                (self.call.add_error_string)(code, text.as_ptr().cast());
            } else {
                code = self.abi.error_other;
            }
            (self.call.call_errhandler)(comm, code);
        }
        code
    }
}
