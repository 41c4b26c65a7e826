//! The functions that the library exports, each under its `MPI_` and its `PMPI_` name. Fortran's
//! bindings call the second.
//!
//! Every argument is declared as a word, so it reaches any MPI as it came.

use crate::abi::Word;
use crate::call::{Call, Outcome, Stop};
use crate::counts::{Counts, Reason};
use crate::layer::{self, Layer};
use crate::loader::{self, Next};
use crate::moves::{self, PerRank::*};
use crate::narrow::narrow;
use crate::reductions::{self, Kind};
use std::ffi::c_int;
use std::time::Instant;

/// Exports `$name`. It goes straight to the MPI if `$skips`. Otherwise its `$body` runs, and may call
/// `$real`, the MPI's own function.
macro_rules! export {
    ($name:expr, ($($word:ident),*), $skips:expr, |$real:ident| $body:expr) => { const _: () = {
        type Function = unsafe extern "C" fn($($word: Word),*) -> c_int;

        static REAL: Next = Next::new();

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

        #[unsafe(export_name = concat!("MPI_", $name))]
        unsafe extern "C" fn public($($word: Word),*) -> c_int {
            static FIRST: Next = Next::new();
            let find = || loader::wrapper(concat!("MPI_", $name)).unwrap_or(run as Function as usize);
            // SAFETY: either function takes the arguments that the program passed.
            unsafe { std::mem::transmute::<usize, Function>(FIRST.get(find))($($word),*) }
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
    let Some(layer) = layer::get() else { return real() };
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

/// Exports collectives that we take, and their `_c` forms. `$take` gets the call, the type of its
/// counts, and for a reduction, its kind.
macro_rules! taken {
    ($call:ident, $count:ident;
     $($name:literal $words:tt on $comm:ident $(, $kind:ident of $datatype:ident $op:ident)?
       => $take:expr;)*) => {$(
        taken!(@one $name, i32, $call, $count, $words, $comm, $take $(, $kind $datatype $op)?);
        taken!(@one concat!($name, "_c"), i64, $call, $count, $words, $comm, $take
            $(, $kind $datatype $op)?);
    )*};
    (@one $name:expr, $width:ty, $call:ident, $count:ident, $words:tt, $comm:ident, $take:expr
     $(, $kind:ident $datatype:ident $op:ident)?) => {
        export!($name, $words, skips(|layer| {
            // SAFETY: this is a collective call on the communicator.
            let is_left = unsafe { layer.communicators.is_passed_on(layer.mpi.abi.handle($comm)) };
            is_left $(|| !Kind::is_predefined(layer, $datatype, $op))?
        }), |real| {
            #[allow(dead_code, reason = "a barrier has no count")]
            type $count = $width;
            // SAFETY: the arguments are those of the program's call.
            let take = move |layer| unsafe {
                let $call = &mut Call::new(layer, &$name, $comm)?;
                $(let $kind = &Kind::of(layer, $datatype, $op)?;)?
                $take
            };
            dispatch($name, take, real)
        });
    };
}

taken!(@one "Barrier", i32, call, C, (comm), comm, moves::barrier(call));

// A buffer's arguments are its address, its counts, any displacements, and its type.
taken! {
    call, C;
    "Bcast" (a, an, at, root, comm) on comm => moves::bcast::<C>(call, [a, an, at], root);
    "Gather" (a, an, at, b, bn, bt, root, comm) on comm
        => moves::gather::<C>(call, [a, an, at], Even([b, bn, bt]), Some(root));
    "Gatherv" (a, an, at, b, bn, bd, bt, root, comm) on comm
        => moves::gather::<C>(call, [a, an, at], Varying([b, bn, bd, bt]), Some(root));
    "Allgather" (a, an, at, b, bn, bt, comm) on comm
        => moves::gather::<C>(call, [a, an, at], Even([b, bn, bt]), None);
    "Allgatherv" (a, an, at, b, bn, bd, bt, comm) on comm
        => moves::gather::<C>(call, [a, an, at], Varying([b, bn, bd, bt]), None);
    "Scatter" (a, an, at, b, bn, bt, root, comm) on comm
        => moves::scatter::<C>(call, Even([a, an, at]), [b, bn, bt], root);
    "Scatterv" (a, an, ad, at, b, bn, bt, root, comm) on comm
        => moves::scatter::<C>(call, Varying([a, an, ad, at]), [b, bn, bt], root);
    "Alltoall" (a, an, at, b, bn, bt, comm) on comm
        => moves::alltoall::<C>(call, Even([a, an, at]), Even([b, bn, bt]));
    "Alltoallv" (a, an, ad, at, b, bn, bd, bt, comm) on comm
        => moves::alltoall::<C>(call, Varying([a, an, ad, at]), Varying([b, bn, bd, bt]));
    "Allreduce" (a, b, n, datatype, op, comm) on comm, kind of datatype op
        => reductions::reduce::<C>(call, [a, b, n], kind, None);
    "Reduce" (a, b, n, datatype, op, root, comm) on comm, kind of datatype op
        => reductions::reduce::<C>(call, [a, b, n], kind, Some(root));
    "Reduce_scatter" (a, b, n, datatype, op, comm) on comm, kind of datatype op
        => reductions::reduce_scatter::<C>(call, [a, b, n], kind, true);
    "Reduce_scatter_block" (a, b, n, datatype, op, comm) on comm, kind of datatype op
        => reductions::reduce_scatter::<C>(call, [a, b, n], kind, false);
}

/// Exports collectives that we only count, and their `_c` forms.
///
/// Those with arrays are listed under `@plain`, and get none: on an MPI that lacks it, `narrow` could
/// not tell how long the arrays are, or how long they must last.
macro_rules! passed_on {
    (@plain $reason:ident: $($($name:literal)* => $words:tt;)*) => {$($(
        passed_on!(@one $reason, $name, $words);
    )*)*};
    ($reason:ident: $($($name:literal)* => $words:tt;)*) => {$($(
        passed_on!(@one $reason, $name, $words);
        passed_on!(@one $reason, concat!($name, "_c"), $words);
    )*)*};
    (@one $reason:ident, $name:expr, $words:tt) => {
        export!($name, $words, skips(|_| true), |real| {
            dispatch($name, |_| Err(Stop::PassOn(Reason::$reason)), real)
        });
    };
}

passed_on! { Routine:
    "Scan" "Exscan" => (a, b, c, d, e, f);
    "Neighbor_allgather" "Neighbor_alltoall" => (a, b, c, d, e, f, g);
}

passed_on! { @plain Routine:
    "Neighbor_allgatherv" => (a, b, c, d, e, f, g, h);
    "Alltoallw" "Neighbor_alltoallv" "Neighbor_alltoallw" => (a, b, c, d, e, f, g, h, i);
}

passed_on! { NonBlocking:
    "Ibcast" => (a, b, c, d, e, f);
    "Iallreduce" "Ireduce_scatter_block" "Iscan" "Iexscan" => (a, b, c, d, e, f, g);
    "Ireduce" "Iallgather" "Ialltoall" => (a, b, c, d, e, f, g, h);
    "Igather" "Iscatter" => (a, b, c, d, e, f, g, h, i);
}

passed_on! { @plain NonBlocking:
    "Ibarrier" => (a, b);
    "Ireduce_scatter" => (a, b, c, d, e, f, g);
    "Iallgatherv" => (a, b, c, d, e, f, g, h, i);
    "Igatherv" "Iscatterv" "Ialltoallv" "Ialltoallw" => (a, b, c, d, e, f, g, h, i, j);
}

fn started(code: c_int) -> c_int {
    if code == 0 {
        layer::start();
    }
    code
}

export!("Init", (argc, argv), false, |real| started(real()));
export!("Init_thread", (argc, argv, required, provided), false, |real| started(real()));
