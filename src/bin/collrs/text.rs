//! Text that several subcommands read or write.

use crate::Outcome;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;

/// The largest file that is read.
const MOST_BYTES: u64 = 256 << 20;

/// Such as "1 rank" or "2 ranks".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The text of the file called `name`: UTF-8, or what its byte order mark says.
pub fn decode(name: &str, bytes: &[u8]) -> Result<String, String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into()),
        (_, encoding, true) => Err(format!("{name} is not {} text", encoding.name())),
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::other(format!("it has more than {} MiB", MOST_BYTES >> 20));
    let file = match path == Path::new("-") {
        true => File::from(io::stdin().as_fd().try_clone_to_owned()?),
        false => File::open(path)?,
    };
    if file.metadata()?.len() > MOST_BYTES {
        return Err(too_large());
    }
    // A pipe or a device has no length.
    let mut bytes = Vec::new();
    let length = file.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    if length as u64 > MOST_BYTES { Err(too_large()) } else { Ok(bytes) }
}

/// A file's text, or for `-` that of standard input.
pub fn read_text(path: &Path) -> Result<String, String> {
    let name = path.display().to_string();
    let bytes = read(path).map_err(|error| format!("cannot read {name}: {error}"))?;
    decode(&name, &bytes)
}

/// Ends a subcommand with its output. A reader that has left is no error.
pub fn print_result(text: &str) -> Outcome {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
