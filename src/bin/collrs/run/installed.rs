//! Finds the libraries that go with this command, and names them to the dynamic linker.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

pub fn command_folder() -> Result<PathBuf, String> {
    let command = env::current_exe().map_err(|cause| format!("cannot find myself: {cause}"))?;
    Ok(command.parent().unwrap_or(&command).to_owned())
}

/// The path `name` in the library folder of the install that this command is in. The error says
/// that `option` needs `library`.
pub fn find(
    option: &str,
    library: &str,
    name: &str,
    is_complete: impl Fn(&Path) -> bool,
) -> Result<PathBuf, String> {
    let here = command_folder()?;
    let prefix = here.parent().unwrap_or(&here);
    let by_architecture = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let folders = ["lib", "lib64"].map(|name| prefix.join(name)).into_iter();
    let mut paths =
        folders.chain(by_architecture.map(|entry| entry.path())).map(|folder| folder.join(name));
    paths.find(|path| is_complete(path)).ok_or_else(|| {
        format!(
            "{option} needs the shared library {library}, which `cargo install` does not install. \
             Install the Python package, whose `collrs` command has it: `pip install git+URL`, or \
             a wheel. Or run `make install PREFIX={}` in a checkout of collrs",
            prefix.display()
        )
    })
}

pub fn check_preloadable(folder: &Path) -> Result<(), String> {
    if folder.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte)) {
        return Err(format!(
            "LD_PRELOAD cannot hold a space, colon, semicolon or dollar sign; move collrs out of {}",
            folder.display()
        ));
    }
    Ok(())
}

/// A list for the linker. An empty entry would stand for the working directory.
pub fn join<'a>(entries: impl IntoIterator<Item = &'a [u8]>) -> OsString {
    let entries: Vec<_> = entries.into_iter().filter(|entry| !entry.is_empty()).collect();
    OsString::from_vec(entries.join(&b':'))
}
