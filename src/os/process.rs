//! What `/proc` says of a process.

use super::file;

/// The fields of `/proc/PID/stat` that follow the program's name: the state, the parent and so on.
pub fn stat(pid: u32) -> Option<Vec<String>> {
    let text = file::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(text.rsplit_once(')')?.1.split_whitespace().map(String::from).collect())
}

/// Whether `/proc` numbers processes as this one does. After an `unshare`, it may be that of another
/// PID namespace.
pub fn has_own_numbers() -> bool {
    let own = std::fs::read_link("/proc/self");
    own.is_ok_and(|link| link.as_os_str() == std::process::id().to_string().as_str())
}

/// Whether a signal or a debugger has stopped it. `None` if that cannot be seen from here.
pub fn is_stopped(pid: u32) -> Option<bool> {
    has_own_numbers().then_some(())?;
    Some(matches!(stat(pid)?.first()?.as_str(), "T" | "t"))
}

/// The name of this process's program, without its arguments.
pub fn program() -> String {
    let path = std::env::args_os().next().map(std::path::PathBuf::from).unwrap_or_default();
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
