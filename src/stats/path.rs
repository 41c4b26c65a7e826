//! Where a rank's statistics or timeline go. No file is ever overwritten.

use super::file::Origin;
use crate::config::Variable;
use crate::error::{Error, Result};
use crate::os::file;
use rustix::stdio;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

/// All ranks may append to these.
const STREAMS: [&str; 3] = ["/dev/stdout", "/dev/stderr", "/dev/null"];

pub struct Destination(PathBuf);

/// Puts `suffix` before the extension.
fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(suffix);
    if let Some(extension) = path.extension() {
        name.push(".");
        name.push(extension);
    }
    path.with_file_name(name)
}

/// Replaces each `%` and its letter by what `value` gives for the letter.
fn expand(
    variable: &Variable,
    pattern: &str,
    mut value: impl FnMut(char) -> String,
) -> Result<String> {
    let (mut text, mut letters) = (String::new(), pattern.chars());
    while let Some(letter) = letters.next() {
        match (letter == '%').then(|| letters.next()) {
            None | Some(Some('%')) => text.push(letter),
            Some(Some(code @ ('r' | 'h' | 'p'))) => text.push_str(&value(code)),
            Some(_) => {
                let Variable { name, expected, .. } = variable;
                let text = format!("{name} is {pattern:?}; expected {expected}, and %% for %");
                return Err(Error::argument(text));
            }
        }
    }
    Ok(text)
}

impl Destination {
    /// Refuses a pattern that [`new`](Self::new) would.
    pub fn check(variable: &Variable, pattern: &str) -> Result<()> {
        expand(variable, pattern, |_| String::new()).map(drop)
    }

    /// `pattern` is the value of `variable`. If it names a folder, the file there is `default`.
    pub fn new(variable: &Variable, pattern: &str, default: &str, origin: &Origin) -> Result<Self> {
        let mut tells_ranks_apart = origin.size == 1 || STREAMS.contains(&pattern);
        let text = expand(variable, pattern, |code| {
            tells_ranks_apart |= code != 'h';
            match code {
                'r' => origin.rank.to_string(),
                'p' => origin.pid.to_string(),
                _ => origin.host.replace('/', "_"),
            }
        })?;
        // The program may change its folder later.
        let mut path = std::path::absolute(&text).unwrap_or_else(|_| text.as_str().into());
        if text.ends_with('/') || path.is_dir() {
            path.push(default);
        }
        Ok(Self(if tells_ranks_apart {
            path
        } else {
            with_suffix(&path, &format!(".{}", origin.rank))
        }))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    #[cfg(test)]
    pub(super) fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// The names to try in turn: its own, and then with `-2`, `-3` and so on.
    pub(super) fn names(&self) -> impl Iterator<Item = PathBuf> {
        let others = (2_u64..).map(|number| with_suffix(&self.0, &format!("-{number}")));
        std::iter::once(self.0.clone()).chain(others)
    }

    pub fn is_stream(&self) -> bool {
        self.0.to_str().is_some_and(|path| STREAMS.contains(&path))
    }

    pub(super) fn open_stream(&self) -> Option<io::Result<File>> {
        // Opened by its name, a stream would have an offset of its own, and the program's output
        // would overwrite ours.
        let copy = |stream| Ok(rustix::io::fcntl_dupfd_cloexec(stream, 3)?.into());
        self.is_stream().then(|| match self.0.to_str() {
            Some("/dev/stdout") => copy(stdio::stdout()),
            Some("/dev/stderr") => copy(stdio::stderr()),
            _ => file::open(File::options().write(true), &self.0),
        })
    }
}
