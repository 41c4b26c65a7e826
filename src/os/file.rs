//! Files that are opened clear of descriptors 0 to 2, and writes that raise no signal.

use super::fork;
use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::path::Path;
use std::ptr::null_mut;

pub fn open(options: &OpenOptions, path: impl AsRef<Path>) -> io::Result<File> {
    fork::open_file(|| options.open(path))
}

pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    // `take` hides the file's type, so that nothing asks for its size.
    open(File::options().read(true), path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Bytes that are not UTF-8 are replaced.
pub fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&read(path)?).into_owned())
}

/// The value in the line `name: value` of a file in `/proc`.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

/// Runs `write`. A pipe with no reader, or a file at its size limit, gives an error and no signal.
pub fn without_write_signals<T>(write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    const RAISED: [(i32, i32); 2] = [(libc::EPIPE, libc::SIGPIPE), (libc::EFBIG, libc::SIGXFSZ)];
    // SAFETY: the sets are plain data that these calls initialise, and the mask is put back.
    unsafe {
        let (mut blocked, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigemptyset(&mut blocked);
        RAISED.iter().for_each(|(_, signal)| _ = libc::sigaddset(&mut blocked, *signal));
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        let written = write();
        let code = written.as_ref().err().and_then(io::Error::raw_os_error);
        if let Some((_, signal)) = RAISED.iter().find(|(cause, _)| Some(*cause) == code) {
            libc::sigemptyset(&mut blocked);
            libc::sigaddset(&mut blocked, *signal);
            libc::sigtimedwait(&blocked, null_mut(), &std::mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        written
    }
}
