//! Makes a `_c` call on an MPI that has only the form with `int` counts.
//!
//! A program may look for the `_c` forms at run time, as mpi4py does. It then finds ours.

use crate::abi::Word;
use crate::collrs::warn;
use crate::loader;
use std::cell::Cell;
use std::ffi::c_int;

/// The call in its `int` form.
pub struct Narrowed {
    pub function: usize,
    /// What the new arguments point to.
    _arrays: Vec<Vec<c_int>>,
}

/// What an MPI's `function` says of `comm`.
unsafe fn ask(function: &str, comm: Word) -> c_int {
    type Ask = unsafe extern "C" fn(Word, *mut c_int) -> c_int;
    let mut answer = 0;
    // SAFETY: the caller names a function of this type.
    unsafe { std::mem::transmute::<usize, Ask>(loader::real(function))(comm, &mut answer) };
    answer
}

/// The length of the call's arrays, and the indices of those that this rank's MPI reads.
unsafe fn arrays(routine: &str, words: &[Word]) -> (c_int, &'static [usize]) {
    let comm = words[words.len() - 1];
    // SAFETY: the last argument is the program's communicator.
    let ask = |function| unsafe { ask(function, comm) };
    let is_inter = ask("PMPI_Comm_test_inter") != 0;
    // Between two groups, the root and the rest of its group name negative roots.
    let root = words[words.len() - 2] as c_int;
    let is_root = if is_inter { root < 0 } else { root == ask("PMPI_Comm_rank") };
    let indices: &[usize] = match routine {
        "Reduce_scatter" => return (ask("PMPI_Comm_size"), &[2]),
        "Gatherv" | "Scatterv" if !is_root => &[],
        "Gatherv" | "Allgatherv" => &[4, 5],
        "Scatterv" => &[1, 2],
        // These are the interfaces' values of `MPI_IN_PLACE`.
        _ if matches!(words[0], 1 | Word::MAX) => &[5, 6],
        _ => &[1, 2, 5, 6],
    };
    (ask(if is_inter { "PMPI_Comm_remote_size" } else { "PMPI_Comm_size" }), indices)
}

/// `MPI_ERR_OTHER` in two of the interfaces, and `MPI_ERR_INTERN` in MPICH's.
extern "C" fn refuse() -> c_int {
    16
}

/// Changes `words`, the arguments of the routine `name`, to those of its `int` form.
#[cold]
pub unsafe fn narrow(name: &str, words: &mut [Word]) -> Narrowed {
    let routine = name.trim_end_matches("_c");
    if routine.starts_with("Request_get_status_") {
        warn(format_args!("the program's MPI lacks MPI_{name}"));
        return Narrowed {
            function: refuse as extern "C" fn() -> c_int as usize,
            _arrays: Vec::new(),
        };
    }
    let function = loader::real(&format!("PMPI_{routine}"));
    let too_large = Cell::new(None);
    let fit = |count: i64| {
        c_int::try_from(count).inspect_err(|_| too_large.set(Some(count))).unwrap_or(0)
    };
    let counts: &[usize] = match routine {
        "Alltoallv" | "Reduce_scatter" => &[],
        "Bcast" | "Ibcast" | "Gatherv" | "Allgatherv" => &[1],
        "Scatterv" => &[5],
        "Win_create" => &[2],
        "Win_allocate" | "Win_allocate_shared" => &[1],
        _ if routine.to_lowercase().contains("reduce") => &[2],
        "Scan" | "Exscan" | "Iscan" | "Iexscan" => &[2],
        _ => &[1, 4],
    };
    counts.iter().for_each(|&at| words[at] = fit(words[at] as i64) as Word);
    let mut narrowed = Vec::new();
    if routine.ends_with('v') || routine == "Reduce_scatter" {
        // SAFETY: the arguments are the program's, whose arrays have an element for each rank.
        unsafe {
            let (length, indices) = arrays(routine, words);
            for &at in indices {
                if words[at] != 0 {
                    let wide = std::slice::from_raw_parts(words[at] as *const i64, length as usize);
                    let array = Vec::from_iter(wide.iter().copied().map(fit));
                    words[at] = array.as_ptr() as Word;
                    narrowed.push(array);
                }
            }
        }
    }
    if let Some(count) = too_large.get() {
        warn(format_args!("the program's MPI lacks MPI_{name}, and {count} exceeds an int"));
        return Narrowed {
            function: refuse as extern "C" fn() -> c_int as usize,
            _arrays: narrowed,
        };
    }
    Narrowed { function, _arrays: narrowed }
}
