//! Text that several subcommands read or write.

use collrs::internal::units;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;

pub use units::counted;

/// An error is printed, and the exit status is 1.
pub type Result<T = (), E = Box<dyn std::error::Error>> = std::result::Result<T, E>;
/// What a subcommand ends with.
pub type Outcome = Result<ExitCode>;

/// The largest file that is read.
const MOST_BYTES: u64 = 256 << 20;

/// The text of the file called `name`: UTF-8, or what its byte order mark says.
pub fn decode(name: &str, bytes: &[u8]) -> Result<String, String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into()),
        (_, encoding, true) => Err(format!("{name} is not {} text", encoding.name())),
    }
}

/// Such as "4 KiB" or "1.5 GiB".
pub fn bytes(count: impl TryInto<u128>) -> String {
    units::bytes(count).to_string()
}

fn open(path: &Path) -> io::Result<File> {
    match path == Path::new("-") {
        true => Ok(io::stdin().as_fd().try_clone_to_owned()?.into()),
        false => File::open(path),
    }
}

fn check_length(path: &Path, length: io::Result<u64>) -> Result<(), String> {
    let why = match length {
        Ok(..=MOST_BYTES) => return Ok(()),
        Ok(_) => format!("it has more than {}", bytes(MOST_BYTES)),
        Err(error) => error.to_string(),
    };
    Err(format!("cannot read {}: {why}", path.display()))
}

/// Refuses a missing or oversized file before any time goes on the others. It opens no pipe.
pub fn check_files<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Result<(), String> {
    paths.into_iter().try_for_each(|path| {
        let found = if path == Path::new("-") {
            open(path).and_then(|it| it.metadata())
        } else {
            path.metadata()
        };
        check_length(path, found.map(|it| it.len()))
    })
}

/// A file's text, or for `-` that of standard input. A pipe has no length, so it is cut off.
pub fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let length = open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
    check_length(path, length.map(|length| length as u64))?;
    decode(&path.display().to_string(), &bytes)
}

/// Prints a line on standard error in one write, so that the lines of several ranks do not mix.
pub fn say(message: impl std::fmt::Display) {
    // A closed terminal is no reason to stop looking after a job.
    let _ = io::stderr().write_all(format!("collrs: {message}\n").as_bytes());
}

/// Ends a subcommand with its output. A reader that has left is no error.
pub fn print_result(text: &str) -> Outcome {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
