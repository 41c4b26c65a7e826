//! `libcollrs_jax.so`: the 15 calls of MPI that XLA makes on CPUs, over collrs and with no MPI.
//!
//! jaxlib has MPItrampoline built in, which opens this library and takes from it every function and
//! constant, under names that begin with `MPIABI_`. A communicator's handle is collrs's own.
//! Every `unsafe` function needs the valid buffers that MPI requires.

#[path = "../../src/collrs.rs"]
mod collrs;
mod errors;
mod extremes;
mod unused;

use collrs::{Collrs, Comm};
use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

const WORLD: usize = 1;
const IN_PLACE: usize = 1;

/// A type's handle: collrs's type, and below it a byte with the size.
const fn datatype(datatype: c_int, size: usize) -> usize {
    (datatype as usize) << 8 | size
}

macro_rules! constants {
    ($prefix:literal: $($name:ident = $value:expr,)*) => {$(const _: () = {
        // An `int` is read from the lower half.
        #[unsafe(export_name = concat!($prefix, stringify!($name)))]
        static CONSTANT: usize = $value as usize;
    };)*};
}

constants! { "mpiwrapper_version_": major = 2, minor = 11, patch = 0, }
constants! { "mpiabi_version_": major = 2, minor = 10, patch = 0, }
constants! { "MPIABI_":
    SUCCESS = 0, COMM_NULL = 0, COMM_WORLD = WORLD, IN_PLACE = IN_PLACE, STATUS_IGNORE = 0,
    THREAD_SINGLE = 0, THREAD_FUNNELED = 1, THREAD_SERIALIZED = 2, THREAD_MULTIPLE = 3,
    SUM = collrs::SUM, PROD = collrs::PROD, MAX = collrs::MAX, MIN = collrs::MIN,
    BYTE = datatype(collrs::U8, 1),
    INT8_T = datatype(collrs::I8, 1), UINT8_T = datatype(collrs::U8, 1),
    INT16_T = datatype(collrs::I16, 2), UINT16_T = datatype(collrs::U16, 2),
    INT32_T = datatype(collrs::I32, 4), UINT32_T = datatype(collrs::U32, 4),
    INT64_T = datatype(collrs::I64, 8), UINT64_T = datatype(collrs::U64, 8),
    FLOAT = datatype(collrs::F32, 4), DOUBLE = datatype(collrs::F64, 8),
    C_COMPLEX = datatype(collrs::C64, 8), C_FLOAT_COMPLEX = datatype(collrs::C64, 8),
    C_DOUBLE_COMPLEX = datatype(collrs::C128, 16),
}

/// Whether buffers may be in a GPU's memory.
macro_rules! unsupported {
    ($($kind:literal)*) => {$(const _: () = {
        #[unsafe(export_name = concat!("MPIXABI_Query_", $kind, "_support"))]
        extern "C" fn is_supported() -> c_int {
            0
        }
    };)*};
}

unsupported!("cuda" "hip" "ze");

#[unsafe(export_name = "mpiwrapper_export_fortran_constants_")]
extern "C" fn export_fortran_constants() {}

/// The library and the job's communicator, or why there are none.
fn job() -> &'static Result<(Collrs, Comm), String> {
    static JOB: OnceLock<Result<(Collrs, Comm), String>> = OnceLock::new();
    JOB.get_or_init(|| {
        let (collrs, mut world) = (Collrs::load()?, 0);
        // SAFETY: the pointer is valid.
        let result = unsafe { (collrs.init_from_env)(&mut world) };
        collrs.complete(world, result, || ()).map(|()| (collrs, world))
    })
}

/// Why a communicator could not be made. XLA ignores the codes of those calls, so this is printed,
/// and fails every later call.
static FAILURE: OnceLock<String> = OnceLock::new();

fn or_give_up(result: Result<(), String>) -> c_int {
    let Err(text) = result else { return 0 };
    let first = FAILURE.get_or_init(|| {
        collrs::warn(format_args!("{text}"));
        text
    });
    errors::fail(first.clone())
}

/// Runs `action` on the communicator `comm`.
fn run(comm: usize, action: impl FnOnce(&Collrs, Comm) -> c_int) -> Result<(), String> {
    let (collrs, world) = FAILURE.get().map_or(job().as_ref(), Err)?;
    let comm = if comm == WORLD { *world } else { comm };
    collrs.complete(comm, action(collrs, comm), || ())
}

/// The same, with MPI's code for the result.
fn on(comm: usize, action: impl FnOnce(&Collrs, Comm) -> c_int) -> c_int {
    run(comm, action).map_or_else(errors::fail, |()| 0)
}

/// This process's reductions, gathers and steps of all-to-alls. Every process of a computation makes
/// as many, which is not so of a permutation's messages.
static CALLS: AtomicI32 = AtomicI32::new(0);

/// The same as [`on`] for a reduction, whose `action` also gets collrs's operator.
fn reduce(
    comm: usize,
    datatype: c_int,
    op: usize,
    action: impl FnOnce(&Collrs, Comm, c_int) -> c_int,
) -> c_int {
    CALLS.fetch_add(1, Relaxed);
    on(comm, |collrs, comm| {
        let op = extremes::operator(collrs, comm, datatype, op as c_int);
        op.map_or_else(|result| result, |op| action(collrs, comm, op))
    })
}

/// collrs's count, which it refuses if MPI's is negative, and its type.
fn elements(count: c_int, datatype: usize) -> (usize, c_int) {
    (count as usize, (datatype >> 8) as c_int)
}

#[unsafe(export_name = "MPIABI_Init_thread")]
unsafe extern "C" fn init(_: usize, _: usize, required: c_int, provided: *mut c_int) -> c_int {
    // SAFETY: the pointer is valid.
    unsafe { *provided = required };
    or_give_up(job().as_ref().map(drop).map_err(String::clone))
}

/// XLA frees communicators after this call. Those that it does not free end with the process.
#[unsafe(export_name = "MPIABI_Finalize")]
extern "C" fn finalize() -> c_int {
    0
}

/// XLA refuses any other answer, though it calls from a pool of threads. Any thread may call collrs.
#[unsafe(export_name = "MPIABI_Is_thread_main")]
unsafe extern "C" fn is_thread_main(flag: *mut c_int) -> c_int {
    // SAFETY: the pointer is valid.
    unsafe { *flag = 1 };
    0
}

#[unsafe(export_name = "MPIABI_Comm_rank")]
unsafe extern "C" fn rank(comm: usize, rank: *mut c_int) -> c_int {
    // SAFETY: the pointer is valid.
    unsafe {
        *rank = 0;
        on(comm, |collrs, comm| (collrs.rank)(comm, rank))
    }
}

#[unsafe(export_name = "MPIABI_Comm_size")]
unsafe extern "C" fn size(comm: usize, size: *mut c_int) -> c_int {
    // SAFETY: the pointer is valid.
    unsafe {
        *size = 1;
        on(comm, |collrs, comm| (collrs.size)(comm, size))
    }
}

/// XLA makes a group of devices by a split of the whole job. The color is the group's first device,
/// and the key is the caller's place in it. So a group with a place missing is not the one meant,
/// and its sums would be wrong.
///
/// XLA does not pass the group's size, and makes no split for a group that it has already. A process
/// that skips one in that way brings its next split to the others, and the places may well fit. But it
/// has made more calls than they have.
fn check_groups(comm: usize, color: c_int, key: c_int) -> Result<(), String> {
    let own = [color, key, CALLS.load(Relaxed)];
    let mut ranks = 0;
    // SAFETY: the pointer is valid.
    run(comm, |collrs, comm| unsafe { (collrs.size)(comm, &mut ranks) })?;
    let mut all = vec![own; ranks as usize];
    let (from, to) = (own.as_ptr().cast(), all.as_mut_ptr().cast());
    // SAFETY: there is room for three integers of each rank.
    run(comm, |collrs, comm| unsafe { (collrs.all_gather)(from, to, 3, collrs::I32, comm, 0) })?;
    if let Some(rank) = all.iter().position(|it| it[2] != all[0][2]) {
        return Err(format!(
            "processes 0 and {rank} ask for new groups of devices at different points, after {} and \
             {} collectives. Under --jax, a new mesh must not repeat only some groups of an earlier \
             one, and every process must run the same collectives",
            all[0][2], all[rank][2]
        ));
    }
    all.sort_unstable();
    let is_whole = |group: &[[c_int; 3]]| group.iter().map(|it| it[1] as usize).eq(0..group.len());
    if all.chunk_by(|a, b| a[0] == b[0]).all(is_whole) {
        return Ok(());
    }
    Err("the processes ask for groups of devices that do not fit together. Under --jax, each \
         process must have one CPU device, and take part in every computation that has collectives"
        .into())
}

#[unsafe(export_name = "MPIABI_Comm_split")]
unsafe extern "C" fn split(comm: usize, color: c_int, key: c_int, child: *mut Comm) -> c_int {
    /// Each device of a process calls from a thread of its own.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    // SAFETY: the pointer is valid.
    unsafe {
        *child = 0;
        or_give_up(check_groups(comm, color, key).and_then(|()| {
            run(comm, |collrs, comm| (collrs.split)(comm, color, key, child, std::ptr::null()))
        }))
    }
}

#[unsafe(export_name = "MPIABI_Comm_free")]
unsafe extern "C" fn free(comm: *mut Comm) -> c_int {
    // SAFETY: the pointer is valid, and collrs checks its handles.
    unsafe {
        extremes::forget(*comm);
        on(comm.replace(0), |collrs, comm| (collrs.destroy)(comm))
    }
}

#[unsafe(export_name = "MPIABI_Allreduce")]
unsafe extern "C" fn allreduce(
    from: *const u8,
    to: *mut u8,
    count: c_int,
    datatype: usize,
    op: usize,
    comm: usize,
) -> c_int {
    let from = if from as usize == IN_PLACE { to } else { from };
    let (count, datatype) = elements(count, datatype);
    // SAFETY: the buffers are valid.
    reduce(comm, datatype, op, |collrs, comm, op| unsafe {
        (collrs.all_reduce)(from, to, count, datatype, op, comm, 0)
    })
}

#[unsafe(export_name = "MPIABI_Allgather")]
unsafe extern "C" fn allgather(
    from: *const u8,
    _: c_int,
    _: usize,
    to: *mut u8,
    count: c_int,
    datatype: usize,
    comm: usize,
) -> c_int {
    let (width, (count, datatype), mut rank) = (datatype & 0xff, elements(count, datatype), 0);
    CALLS.fetch_add(1, Relaxed);
    // SAFETY: the buffers are valid.
    on(comm, |collrs, comm| unsafe {
        (collrs.rank)(comm, &mut rank);
        let own = to.wrapping_add(count.wrapping_mul(rank as usize * width));
        let from = if from as usize == IN_PLACE { own } else { from };
        (collrs.all_gather)(from, to, count, datatype, comm, 0)
    })
}

#[unsafe(export_name = "MPIABI_Reduce_scatter")]
unsafe extern "C" fn reduce_scatter(
    from: *const u8,
    to: *mut u8,
    counts: *const c_int,
    datatype: usize,
    op: usize,
    comm: usize,
) -> c_int {
    let mut ranks = 0;
    // SAFETY: the buffers are valid, and there is a count for each rank.
    unsafe {
        size(comm, &mut ranks);
        let counts = std::slice::from_raw_parts(counts, ranks as usize);
        if from as usize == IN_PLACE || counts.iter().any(|count| *count != counts[0]) {
            return errors::fail(
                "a reduce-scatter for JAX has equal counts and two buffers".into(),
            );
        }
        let (count, datatype) = elements(counts[0], datatype);
        reduce(comm, datatype, op, |collrs, comm, op| {
            (collrs.reduce_scatter)(from, to, count, datatype, op, comm, 0)
        })
    }
}

struct Message {
    is_send: bool,
    buffer: *mut u8,
    elements: (usize, c_int),
    peer: c_int,
    tag: c_int,
    comm: usize,
}

thread_local! {
    /// XLA posts an exchange's messages and then waits for each, so the first wait runs them all.
    static POSTED: RefCell<Vec<Message>> = const { RefCell::new(Vec::new()) };
}

macro_rules! post {
    ($function:ident, $name:literal, $is_send:literal) => {
        #[unsafe(export_name = $name)]
        unsafe extern "C" fn $function(
            buffer: *mut u8,
            count: c_int,
            datatype: usize,
            peer: c_int,
            tag: c_int,
            comm: usize,
            request: *mut usize,
        ) -> c_int {
            let elements = elements(count, datatype);
            let message = Message { is_send: $is_send, buffer, elements, peer, tag, comm };
            POSTED.with_borrow_mut(|posted| posted.push(message));
            // SAFETY: the pointer is valid.
            unsafe { *request = 1 };
            0
        }
    };
}

post!(isend, "MPIABI_Isend", true);
post!(irecv, "MPIABI_Irecv", false);

#[unsafe(export_name = "MPIABI_Wait")]
unsafe extern "C" fn wait(_: *mut usize, _: usize) -> c_int {
    // SAFETY: the posted buffers are valid until their wait.
    on(WORLD, |collrs, world| unsafe {
        (collrs.group_start)();
        for Message { is_send, buffer, elements: (count, datatype), peer, tag, comm } in
            POSTED.take()
        {
            let comm = if comm == WORLD { world } else { comm };
            // The group's end reports a refusal.
            match is_send {
                true => (collrs.send)(buffer, count, datatype, peer, tag, comm, 0),
                false => {
                    (collrs.recv)(buffer, count, datatype, peer, tag, std::ptr::null_mut(), comm, 0)
                }
            };
        }
        (collrs.group_end)()
    })
}

#[unsafe(export_name = "MPIABI_Sendrecv")]
unsafe extern "C" fn sendrecv(
    from: *mut u8,
    sent: c_int,
    sent_type: usize,
    destination: c_int,
    sent_tag: c_int,
    to: *mut u8,
    received: c_int,
    received_type: usize,
    source: c_int,
    received_tag: c_int,
    comm: usize,
    status: usize,
) -> c_int {
    CALLS.fetch_add(1, Relaxed);
    // SAFETY: the buffers are valid.
    unsafe {
        isend(from, sent, sent_type, destination, sent_tag, comm, &mut 0);
        irecv(to, received, received_type, source, received_tag, comm, &mut 0);
        wait(&mut 0, status)
    }
}
