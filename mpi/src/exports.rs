//! The functions that the library exports, each under its `MPI_` and its `PMPI_` name. Fortran's
//! bindings call the second.
//!
//! Every argument is declared as a word, so it reaches any MPI as it came.

use crate::abi::Word;
use crate::call::{Call, Outcome, Stop};
use crate::counts::{Counts, Reason};
use crate::failures::Answer::*;
use crate::layer::{self, Layer};
use crate::loader::{self, Next};
use crate::moves::{self, PerRank::*};
use crate::narrow::narrow;
use crate::plain::{self, Subject::*};
use crate::progress::{self, WINDOWS};
use crate::reductions;
use crate::requests::{Look, Requests::*};
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// Exports `$name`. It goes straight to the MPI if `$skips`. Otherwise its `$body` runs, and may call
/// `$real`, the MPI's own function.
macro_rules! export {
    ($name:expr, ($($word:ident),*), $skips:expr, |$real:ident| $body:expr) => { const _: () = {
        type Function = unsafe extern "C" fn($($word: Word),*) -> c_int;

        static REAL: Next = Next::new();
        /// A profiler's function, or else `run`.
        static FIRST: Next = Next::new();

        // It only jumps, and so saves no registers.
        #[inline(never)]
        unsafe extern "C" fn run($($word: Word),*) -> c_int {
            let next = match REAL.known() {
                Some(real) if $skips => real,
                _ => decide as Function as usize,
            };
            // SAFETY: either function takes the arguments that the program passed.
            unsafe { std::mem::transmute::<usize, Function>(next)($($word),*) }
        }

        // Stands in for a function that the MPI lacks.
        unsafe extern "C" fn missing($($word: Word),*) -> c_int {
            let mut words = [$($word),*];
            // SAFETY: the arguments are the program's, and both forms have as many.
            unsafe {
                let call = narrow($name, &mut words);
                let [$($word),*] = words;
                std::mem::transmute::<usize, Function>(call.function)($($word),*)
            }
        }

        #[inline(never)]
        unsafe extern "C" fn decide($($word: Word),*) -> c_int {
            let $real = move || {
                let real = REAL.get(|| {
                    loader::find(concat!("PMPI_", $name)).unwrap_or(missing as Function as usize)
                });
                // SAFETY: the MPI gets the arguments that the program passed.
                unsafe { std::mem::transmute::<usize, Function>(real)($($word),*) }
            };
            $body
        }

        #[unsafe(export_name = concat!("PMPI_", $name))]
        unsafe extern "C" fn profiled($($word: Word),*) -> c_int {
            // SAFETY: the arguments are the program's.
            unsafe { run($($word),*) }
        }

        #[inline(never)]
        unsafe extern "C" fn first_call($($word: Word),*) -> c_int {
            let find = || loader::wrapper(concat!("MPI_", $name)).unwrap_or(run as Function as usize);
            // SAFETY: either function takes the arguments that the program passed.
            unsafe { std::mem::transmute::<usize, Function>(FIRST.get(find))($($word),*) }
        }

        // This one only jumps too.
        #[unsafe(export_name = concat!("MPI_", $name))]
        unsafe extern "C" fn public($($word: Word),*) -> c_int {
            let next = FIRST.known().unwrap_or(first_call as Function as usize);
            // SAFETY: either function takes the arguments that the program passed.
            unsafe { std::mem::transmute::<usize, Function>(next)($($word),*) }
        }
    }; };
}

/// Whether a call can go straight to the MPI: it is not counted, and `is_passed_on`.
#[inline(always)]
fn skips(is_passed_on: impl FnOnce(&Layer) -> bool) -> bool {
    layer::get().is_none_or(|layer| layer.counts.is_none() && is_passed_on(layer))
}

/// Tries `take`, and passes the call on to `real` if that says so.
#[inline(always)]
fn dispatch(
    routine: &'static str,
    take: impl FnOnce(&'static Layer) -> Outcome,
    real: impl FnOnce() -> c_int,
) -> c_int {
    let Some(layer) = layer::get() else {
        layer::explain_absence();
        return real();
    };
    let counting = layer.counts.as_deref().map(|counts| (counts, Instant::now()));
    let (code, passed_on) = match take(layer) {
        Ok(()) => (0, None),
        Err(Stop::Failed(code)) => return code,
        Err(Stop::PassOn(reason)) => (real(), Some(reason)),
    };
    if let Some((counts, began)) = counting {
        Counts::add(counts, routine, passed_on, began);
    }
    code
}

/// Exports collectives that we take, and their `_c` forms. A non-blocking form has one more argument,
/// its request. `$plain`, and then `$take`, get the call and the type of its counts.
macro_rules! taken {
    ($call:ident, $count:ident;
     $($name:literal $(or $started:literal)? ($($word:ident),*) on $comm:ident, $subject:expr
       => $plain:expr, $take:expr;)*) => {$(
        taken!(@forms [$name $($started)?] ($($word),*),
            ($call, $count, $comm, $subject, $plain, $take));
    )*};
    (@forms [$name:literal $started:literal] ($($word:ident),*), $rest:tt) => {
        taken!(@forms [$name] ($($word),*), $rest);
        taken!(@one $started, i32, ($($word,)* request), Some(request), $rest);
        taken!(@one concat!($started, "_c"), i64, ($($word,)* request), Some(request), $rest);
    };
    (@forms [$name:literal] $words:tt, $rest:tt) => {
        taken!(@one $name, i32, $words, None, $rest);
        taken!(@one concat!($name, "_c"), i64, $words, None, $rest);
    };
    (@one $name:expr, $width:ty, $words:tt, $request:expr,
     ($call:ident, $count:ident, $comm:ident, $subject:expr, $plain:expr, $take:expr)) => {
        // SAFETY: the arguments are those of the program's call.
        export!($name, $words, skips(#[inline(always)] |layer| unsafe {
            plain::is_passed_on::<$width>(layer, $comm, $subject, Option::<Word>::is_none(&$request))
        }), |real| {
            #[allow(dead_code, reason = "a barrier has no count")]
            type $count = $width;
            // SAFETY: the arguments are those of the program's call.
            dispatch($name, #[inline(always)] move |layer| unsafe {
                let $call = &mut Call::new(layer, &$name, $comm, $request)?;
                if let Some(outcome) = $plain { outcome } else { $take }
            }, real)
        });
    };
}

taken!(@one "Barrier", i32, (comm), None,
    (call, C, comm, Other, plain::barrier(call), moves::barrier(call)));

// A buffer's arguments are its address, its counts, any displacements, and its type.
taken! {
    call, C;
    "Bcast" or "Ibcast" (a, an, at, root, comm) on comm, Moves(a, an, at)
        => plain::bcast::<C>(call, [a, an, at], root),
           moves::bcast::<C>(call, [a, an, at], root);
    "Gather" or "Igather" (a, an, at, b, bn, bt, root, comm) on comm, Moves(a, an, at)
        => plain::rooted::<C>(call, [[a, an, at], [b, bn, bt]], root, false),
           moves::gather::<C>(call, [a, an, at], Even([b, bn, bt]), Some(root));
    "Gatherv" (a, an, at, b, bn, bd, bt, root, comm) on comm, Other
        => None, moves::gather::<C>(call, [a, an, at], Varying([b, bn, bd, bt]), Some(root));
    "Allgather" or "Iallgather" (a, an, at, b, bn, bt, comm) on comm, Moves(b, bn, bt)
        => plain::allgather::<C>(call, [[a, an, at], [b, bn, bt]]),
           moves::gather::<C>(call, [a, an, at], Even([b, bn, bt]), None);
    "Allgatherv" (a, an, at, b, bn, bd, bt, comm) on comm, Other
        => None, moves::gather::<C>(call, [a, an, at], Varying([b, bn, bd, bt]), None);
    "Scatter" or "Iscatter" (a, an, at, b, bn, bt, root, comm) on comm, Moves(b, bn, bt)
        => plain::rooted::<C>(call, [[b, bn, bt], [a, an, at]], root, true),
           moves::scatter::<C>(call, Even([a, an, at]), [b, bn, bt], root);
    "Scatterv" (a, an, ad, at, b, bn, bt, root, comm) on comm, Other
        => None, moves::scatter::<C>(call, Varying([a, an, ad, at]), [b, bn, bt], root);
    "Alltoall" or "Ialltoall" (a, an, at, b, bn, bt, comm) on comm, Moves(b, bn, bt)
        => plain::alltoall::<C>(call, [[a, an, at], [b, bn, bt]]),
           moves::alltoall::<C>(call, Even([a, an, at]), Even([b, bn, bt]));
    "Alltoallv" (a, an, ad, at, b, bn, bd, bt, comm) on comm, Other
        => None, moves::alltoall::<C>(call, Varying([a, an, ad, at]), Varying([b, bn, bd, bt]));
    "Allreduce" or "Iallreduce" (a, b, n, t, op, comm) on comm, Reduces(n, t, op)
        => plain::reduce::<C>(call, [a, b, n], [t, op], None),
           reductions::reduce::<C>(call, [a, b, n], [t, op], None);
    "Reduce" or "Ireduce" (a, b, n, t, op, root, comm) on comm, Reduces(n, t, op)
        => plain::reduce::<C>(call, [a, b, n], [t, op], Some(root)),
           reductions::reduce::<C>(call, [a, b, n], [t, op], Some(root));
    "Reduce_scatter" (a, b, n, t, op, comm) on comm, Reduces(n, t, op)
        => None, reductions::reduce_scatter::<C>(call, [a, b, n], [t, op], true);
    "Reduce_scatter_block" or "Ireduce_scatter_block" (a, b, n, t, op, comm) on comm,
        Reduces(n, t, op)
        => plain::reduce_scatter::<C>(call, [a, b, n], [t, op]),
           reductions::reduce_scatter::<C>(call, [a, b, n], [t, op], false);
}

/// Exports collectives that we only count, and their `_c` forms.
///
/// Those with arrays are listed under `@plain`, and get none: on an MPI that lacks it, `narrow` could
/// not tell how long the arrays are, or how long they must last.
macro_rules! passed_on {
    (@plain $($($name:literal)* => $words:tt;)*) => {$($(passed_on!(@one $name, $words);)*)*};
    (@one $name:expr, $words:tt) => {
        export!($name, $words, skips(|_| true), |real| {
            dispatch($name, |_| Err(Stop::PassOn(Reason::Routine)), real)
        });
    };
    ($($($name:literal)* => $words:tt;)*) => {$($(
        passed_on!(@one $name, $words);
        passed_on!(@one concat!($name, "_c"), $words);
    )*)*};
}

passed_on! {
    "Scan" "Exscan" => (a, b, c, d, e, f);
    "Iscan" "Iexscan" "Neighbor_allgather" "Neighbor_alltoall" => (a, b, c, d, e, f, g);
}

passed_on! { @plain
    "Ibarrier" => (a, b);
    "Ireduce_scatter" => (a, b, c, d, e, f, g);
    "Neighbor_allgatherv" => (a, b, c, d, e, f, g, h);
    "Iallgatherv" "Alltoallw" => (a, b, c, d, e, f, g, h, i);
    "Neighbor_alltoallv" "Neighbor_alltoallw" => (a, b, c, d, e, f, g, h, i);
    "Igatherv" "Iscatterv" "Ialltoallv" "Ialltoallw" => (a, b, c, d, e, f, g, h, i, j);
}

type Never = fn(&Layer) -> Option<c_int>;
const TEST: Look<Never> = Look::Test;
const WAIT: Look<Never> = Look::WaitForAll(|_| None);

macro_rules! looking {
    ($([$($name:literal)*] $words:tt => $requests:expr, $answer:expr, $how:expr;)*) => {$($(
        export!($name, $words, layer::get().is_none_or(|layer| layer.started.is_empty()), |real| {
            let Some(layer) = layer::get() else { return real() };
            // SAFETY: the arguments are the program's.
            unsafe { layer.started.look(layer, ($requests, $answer), $how, real) }
        });
    )*)*};
}

looking! {
    ["Test"] (one, flag, status) => Array(1, one), One { flag: Some(flag) }, TEST;
    ["Request_get_status"] (one, flag, status) => Value(one), One { flag: Some(flag) }, TEST;
    ["Testall" "Request_get_status_all"] (n, all, flag, statuses)
        => Array(n, all), All { flag: Some(flag), statuses }, TEST;
    ["Testany" "Request_get_status_any"] (n, all, index, flag, status)
        => Array(n, all), Any { index }, TEST;
    ["Testsome" "Request_get_status_some"] (n, all, done, which, statuses)
        => Array(n, all), Several { done, which, statuses }, TEST;
    ["Wait"] (one, status) => Array(1, one), One { flag: None }, WAIT;
    // The requests of MPI-IO move only when they are tested.
    ["Waitall"] (n, all, statuses)
        => Array(n, all), All { flag: None, statuses }, Look::WaitForAll(|layer: &Layer| {
            Some((layer.mpi.call.test_all)(n, all, &mut 0, statuses))
        });
    ["Waitany"] (n, all, index, status)
        => Array(n, all), Any { index }, Look::WaitForAny(|layer: &Layer| {
            let mut is_done = 0;
            let code = (layer.mpi.call.test_any)(n, all, index, &mut is_done, status);
            (code != 0 || is_done != 0).then_some(code)
        });
    ["Waitsome"] (n, all, done, which, statuses)
        => Array(n, all), Several { done, which, statuses }, Look::WaitForAny(|layer: &Layer| {
            let code = (layer.mpi.call.test_some)(n, all, done, which, statuses);
            (code != 0 || *(done as *const c_int) != 0).then_some(code)
        });
}

/// Exports the calls that make or free a window.
macro_rules! windows {
    ($([$($name:literal)*] $words:tt => $change:ident;)*) => {$($(
        export!($name, $words, false, |real| {
            let code = real();
            WINDOWS.$change((code == 0).into(), Relaxed);
            code
        });
    )*)*};
}

windows! {
    ["Win_create" "Win_allocate" "Win_allocate_shared"] (a, b, c, d, e, f) => fetch_add;
    ["Win_create_c" "Win_allocate_c" "Win_allocate_shared_c"] (a, b, c, d, e, f) => fetch_add;
    ["Win_create_dynamic"] (a, b, c) => fetch_add;
    ["Win_free"] (a) => fetch_sub;
}

/// Calls `real`, which frees the communicator at `place`.
fn free(place: Word, real: impl FnOnce() -> c_int) -> c_int {
    let Some(layer) = layer::get().filter(|_| place != 0) else { return real() };
    // SAFETY: the program passes the address of a handle.
    layer.communicators.freeing(unsafe { layer.mpi.abi.at(place, 0) }, real)
}

/// Calls `real`, which makes a communicator at `place` in a collective call on `parent`.
fn make([parent, place]: [Word; 2], real: impl FnOnce() -> c_int) -> c_int {
    let code = real();
    if let Some(layer) = layer::get().filter(|_| code == 0) {
        let abi = &layer.mpi.abi;
        // SAFETY: the call has succeeded, and so has left a handle.
        unsafe { layer.welcome(abi.handle(parent), abi.at(place, 0)) };
    }
    code
}

export!("Iprobe", (a, b, c, flag, d), !progress::is_behind(), |real| progress::probe(flag, real));
export!("Improbe", (a, b, c, flag, d, e), !progress::is_behind(), |real| progress::probe(
    flag, real
));
export!("Comm_dup", (old, new), false, |real| make([old, new], real));
export!("Comm_dup_with_info", (old, a, new), false, |real| make([old, new], real));
export!("Comm_create", (old, a, new), false, |real| make([old, new], real));
export!("Comm_split", (old, a, b, new), false, |real| make([old, new], real));
export!("Comm_split_type", (old, a, b, c, new), false, |real| make([old, new], real));
export!("Cart_create", (old, a, b, c, d, new), false, |real| make([old, new], real));
export!("Cart_sub", (old, a, new), false, |real| make([old, new], real));
export!("Comm_free", (place), false, |real| free(place, real));
export!("Comm_disconnect", (place), false, |real| free(place, real));
export!("Init", (argc, argv), false, |real| layer::start(real));
export!("Init_thread", (argc, argv, required, provided), false, |real| layer::start(real));
