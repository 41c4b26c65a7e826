//! `--nccl`: the environment in which a program gets collrs wherever it asks for NCCL.
//!
//! The *NCCL folder* holds `libnccl.so`, a link to libcollrs, and `libnccl.so.2`, an empty library
//! with that soname which depends on libcollrs. Once that one is loaded, the dynamic linker takes it
//! for every later request for the name, whatever the search paths say. A request by path goes past
//! both, so the folder also holds `redirect.so`, which the linker consults: see `redirect.c`.

use super::installed::{self, check_preloadable, join};
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const LINK: &str = "libnccl.so";
const SONAME: &str = "libnccl.so.2";
const REDIRECT: &str = "redirect.so";

/// The variables to set for the program.
pub fn environment() -> Result<Vec<(&'static str, OsString)>, String> {
    if !cfg!(feature = "nccl") {
        return Err("--nccl needs a build of collrs with the Cargo feature nccl".into());
    }
    let folder = folder()?;
    check_preloadable(&folder)?;
    let (link, soname) = (folder.join(LINK), folder.join(SONAME));

    // libcollrs is named too: as a mere dependency it would come after the user's preloads.
    let preloaded = env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = preloaded.as_bytes().split(|byte| b" :".contains(byte)).filter(|entry| {
        let name = Path::new(OsStr::from_bytes(entry)).file_name().unwrap_or_default();
        !name.as_bytes().starts_with(LINK.as_bytes())
    });
    let ours = [&link, &soname].map(|path| path.as_os_str().as_bytes());
    let searched = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let (redirect, audits) = (folder.join(REDIRECT), env::var_os("LD_AUDIT").unwrap_or_default());
    Ok(vec![
        ("LD_PRELOAD", join(ours.into_iter().chain(others))),
        ("LD_LIBRARY_PATH", join([folder.as_os_str().as_bytes(), searched.as_bytes()])),
        ("LD_AUDIT", join([redirect.as_os_str().as_bytes(), audits.as_bytes()])),
    ])
}

fn is_complete(folder: &Path) -> bool {
    [LINK, SONAME, REDIRECT].iter().all(|name| folder.join(name).exists())
}

/// The NCCL folder of the build tree or the install that this command is in.
fn folder() -> Result<PathBuf, String> {
    let here = installed::command_folder()?;
    if here.join("libcollrs.so").exists() {
        let folder = here.join("nccl");
        if !is_complete(&folder) {
            make(&folder).map_err(|cause| format!("cannot make {}: {cause}", folder.display()))?;
        }
        return Ok(folder);
    }
    installed::find("--nccl", "libcollrs.so", "collrs/nccl", is_complete)
}

/// Makes a build tree's NCCL folder, with the C compiler that Cargo linked the library with.
/// Several commands may do so at once.
fn make(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    match std::os::unix::fs::symlink("../libcollrs.so", folder.join(LINK)) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
        _ => {}
    }
    let naming = format!("-Wl,-soname,{SONAME},--disable-new-dtags,-rpath,$ORIGIN/..");
    compile(folder, SONAME, "", &["-L..", "-Wl,--no-as-needed", "-lcollrs", &naming])?;
    compile(folder, REDIRECT, include_str!("redirect.c"), &[])
}

/// Makes the library `name` of the C in `source`. It appears whole, or not at all.
fn compile(folder: &Path, name: &str, source: &str, flags: &[&str]) -> io::Result<()> {
    let unfinished = format!("{name}.{}", std::process::id());
    let mut cc = Command::new("cc")
        .args(["-shared", "-nostdlib", "-fPIC", "-fno-stack-protector", "-o", &unfinished])
        .args(["-x", "c", "-"])
        .args(flags)
        .current_dir(folder)
        .stdin(Stdio::piped())
        .spawn()
        .map_err(|cause| io::Error::other(format!("cc: {cause}")))?;
    let written = cc.stdin.as_mut().expect("it was piped").write_all(source.as_bytes());
    let status = cc.wait()?;
    if !status.success() {
        return Err(io::Error::other(format!("cc ended with {status}")));
    }
    written?;
    fs::rename(folder.join(unfinished), folder.join(name))
}
