//! `--mpi` and `--jax`: the environments that give a program the libraries of the folder `mpi`.

use super::installed::{self, check_preloadable, join};
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The library `name`, of the build tree or the install that this command is in.
fn library(option: &str, name: &str) -> Result<PathBuf, String> {
    let built = installed::command_folder()?.join(name);
    if built.exists() { Ok(built) } else { installed::find(option, name, name, Path::exists) }
}

/// Adds the MPI layer to the preloads: those in `environment`, or else the user's.
pub fn preload(environment: &mut Vec<(&'static str, OsString)>) -> Result<(), String> {
    let layer = library("--mpi", "libcollrs_mpi.so")?;
    check_preloadable(layer.parent().unwrap_or(&layer))?;
    let chosen = environment.iter().position(|(name, _)| *name == "LD_PRELOAD");
    let others = chosen.map(|at| environment.remove(at).1).or_else(|| env::var_os("LD_PRELOAD"));
    // Last, since a sanitizer or a profiler must come before it.
    let preloads = join([others.unwrap_or_default().as_bytes(), layer.as_os_str().as_bytes()]);
    environment.push(("LD_PRELOAD", preloads));
    Ok(())
}

/// The variables that make JAX use MPI, and our library as that MPI.
pub fn for_jax() -> Result<[(&'static str, OsString); 2], String> {
    Ok([
        ("JAX_CPU_COLLECTIVES_IMPLEMENTATION", "mpi".into()),
        ("MPITRAMPOLINE_LIB", library("--jax", "libcollrs_jax.so")?.into()),
    ])
}
