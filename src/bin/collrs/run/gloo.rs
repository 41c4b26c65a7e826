//! `--gloo`: sets `COLLRS_GLOO`, and tells the user if it has no effect.
//!
//! The Python package acts on the variable when torch is imported: see `python/_collrs_autoload.py`.
//! A Python without the package would stay on Gloo in silence. So the program's Python is checked
//! before the start, if it is known; and each process that does act sends this command a datagram.

use super::system::random_name;
use crate::text::say;
use collrs::internal::config;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Names the socket for the datagrams. It is no setting: only this command and the package use it.
const REPORT: &str = "_COLLRS_GLOO_REPORT";
const AUTOLOAD: &str = "TORCH_DEVICE_BACKEND_AUTOLOAD";
const NOT_INSTALLED: i32 = 3;

pub struct StandIn {
    /// Whether the program is a Python that has the package.
    pub is_checked: bool,
    /// The socket's name, and the socket.
    reports: Option<(String, UnixDatagram)>,
}

impl StandIn {
    /// Refuses a command under which `--gloo` cannot take effect.
    pub fn new(command: &[OsString]) -> Result<Self, String> {
        if env::var_os(AUTOLOAD).is_some_and(|value| value != "1") {
            return Err(format!("--gloo needs torch to load its extensions; unset {AUTOLOAD}"));
        }
        let missing = |python: &OsStr| {
            format!("--gloo needs the Python package collrs, which {} lacks", python.display())
        };
        let found = has_package(command);
        if found == Some(false) {
            let (lack, python) = (missing(&command[0]), command[0].display());
            return Err(format!(
                "{lack}; install it with `{python} -m pip install git+URL`, or from a wheel"
            ));
        }
        // A script is not refused: it may start another Python, as `conda run` does.
        if let Some(python) = interpreter(&command[0])
            && has_package(&python) == Some(false)
        {
            let script = command[0].display();
            say(format_args!("{}; {script} runs in that Python", missing(&python[0])));
        }
        Ok(Self { is_checked: found.is_some(), reports: listen() })
    }

    pub fn environment(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        let report = self.reports.as_ref().map(|(name, _)| (REPORT, name.into()));
        [(config::GLOO.name, "1".into())].into_iter().chain(report)
    }

    /// Call this when the program has ended.
    pub fn conclude(&self, succeeded: bool) {
        let is_silent = self.reports.as_ref().is_some_and(|(_, from)| from.recv(&mut [0]).is_err());
        // A Python that has the package may fail before it imports torch.
        if is_silent && (succeeded || !self.is_checked) {
            say(
                "--gloo had no effect on this host: no process imported torch in a Python that has \
                 the package collrs",
            );
        }
    }
}

fn listen() -> Option<(String, UnixDatagram)> {
    let name = format!("collrs/gloo/{}", random_name().ok()?);
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).ok()?).ok()?;
    socket.set_nonblocking(true).ok()?;
    Some((name, socket))
}

/// Whether the Python that `command` starts has the package. `None` if it starts no Python.
fn has_package(command: &[OsString]) -> Option<bool> {
    let (program, arguments) = command.split_first()?;
    let version = Path::new(program).file_name()?.to_str()?.strip_prefix("python")?;
    if !version.trim_end_matches('t').chars().all(|c| c.is_ascii_digit() || c == '.') {
        return None;
    }
    // Some of these change where Python looks for packages.
    let switches = arguments.iter().take_while(|argument| {
        let letters = argument.to_str().and_then(|text| text.strip_prefix('-')).unwrap_or_default();
        !letters.is_empty() && letters.chars().all(|letter| "BEIOPSsu".contains(letter))
    });
    let check = format!(
        "import sys\n\
         if sys.version_info >= (3, 10):\n \
         from importlib.metadata import entry_points\n \
         if entry_points(group='torch.backends', name='collrs'): sys.exit(0)\n\
         sys.exit({NOT_INSTALLED})"
    );
    let mut python = Command::new(program);
    python.args(switches).args(["-c", &check]).stdin(Stdio::null());
    match python.output().ok()?.status.code()? {
        0 => Some(true),
        NOT_INSTALLED => Some(false),
        _ => None,
    }
}

/// The command in the `#!` line of `program`, less a leading `env`.
fn interpreter(program: &OsStr) -> Option<Vec<OsString>> {
    let path = if program.as_encoded_bytes().contains(&b'/') {
        PathBuf::from(program)
    } else {
        let folders = env::var_os("PATH")?;
        env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.is_file())?
    };
    let mut line = String::new();
    let file = path.is_file().then(|| File::open(&path))?.ok()?;
    BufReader::new(file.take(256)).read_line(&mut line).ok()?;
    let words = line.strip_prefix("#!")?.split_whitespace();
    Some(words.skip_while(|word| word.ends_with("/env") || *word == "-S").map(Into::into).collect())
}
