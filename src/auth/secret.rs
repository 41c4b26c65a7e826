//! The user's secret, and the key file that serves when there is none.

use crate::config::{self, SecretSource, Settings};
use crate::error::{Error, Result};
use crate::os::{self, file};
use crate::wire;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const LONGEST_FILE: u64 = 64 << 10;
const OR_A_SECRET: &str = "; or set the same COLLRS_SECRET on every rank";

/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Secret {
    pub(super) digest: [u8; 32],
    /// Where it came from, for messages.
    pub source: String,
}

impl Secret {
    pub fn new(bytes: &[u8], source: impl Into<String>) -> Self {
        Self { digest: wire::digest(&[b"secret", bytes]), source: source.into() }
    }

    /// The secret that the user has set, if any.
    pub fn of_user(settings: &Settings) -> Result<Option<Self>> {
        let read = |(name, source): &(&str, SecretSource)| match source {
            SecretSource::Text(text) => Ok(Self::new(&normalize(text), *name)),
            SecretSource::File(path) => file::open(File::options().read(true), path)
                .and_then(|file| Self::read(file, format!("{name}, {}", path.display())))
                .map_err(|cause| {
                    Error::argument(format!("{name}: cannot read {}: {cause}", path.display()))
                }),
        };
        settings.secret.as_ref().map(read).transpose()
    }

    /// What the key file holds. The file is made if there is none.
    pub fn of_key_file() -> Result<Self> {
        Self::of_private_file(&key_file_path()?).map_err(|error| error.append(OR_A_SECRET))
    }

    pub(super) fn of_private_file(path: &Path) -> Result<Self> {
        let shown = path.display();
        let failed =
            |action, cause| Error::system(&format!("{action} the key file {shown}"), cause);
        // A named pipe in its place must not block.
        let open = || file::open(File::options().read(true).custom_flags(libc::O_NONBLOCK), path);
        let mut opened = open();
        if opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            create(path).map_err(|cause| failed("make", cause))?;
            opened = open();
        }
        let file = opened.map_err(|cause| failed("read", cause))?;
        let about = file.metadata().map_err(|cause| failed("read", cause))?;
        let (owner, mode) = (about.uid(), about.mode() & 0o7777);
        let flaw = if !about.is_file() {
            "is not a regular file; remove it".into()
        } else if owner != rustix::process::geteuid().as_raw() {
            format!("belongs to another user ({owner}); remove it")
        } else if mode & 0o077 != 0 {
            format!("is open to other users (mode {mode:o}); run chmod 600 on it, or remove it")
        } else {
            match Self::read(file, shown.to_string()) {
                Ok(secret) => return Ok(secret),
                Err(cause) => format!("cannot be used: {cause}; remove it"),
            }
        };
        Err(Error::usage(format!("the key file {shown} {flaw}")))
    }

    fn read(file: File, source: String) -> io::Result<Self> {
        let mut bytes = Vec::new();
        if file.take(LONGEST_FILE + 1).read_to_end(&mut bytes)? as u64 > LONGEST_FILE {
            return Err(io::Error::other("it is longer than 64 KiB"));
        }
        match &normalize(&bytes)[..] {
            [] => Err(io::Error::other("it is empty")),
            bytes => Ok(Self::new(bytes, source)),
        }
    }
}

/// Text loses what editors add: a byte-order mark, CR before LF, and white space at both ends. Other
/// bytes are a binary key, and stay as they are.
fn normalize(bytes: &[u8]) -> Vec<u8> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| match rest.as_chunks() {
        (pairs, []) => String::from_utf16(&Vec::from_iter(pairs.iter().copied().map(unit))).ok(),
        _ => None,
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes.into()).ok(),
    };
    let clean = |text: String| text.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n");
    text.map_or_else(|| bytes.into(), |text| clean(text).into_bytes())
}

/// `collrs/key` in the user's configuration folder.
pub fn key_file_path() -> Result<PathBuf> {
    let folder = |name| config::environment(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let folder = folder("XDG_CONFIG_HOME").or_else(|| Some(folder("HOME")?.join(".config")));
    folder.map(|folder| folder.join("collrs/key")).ok_or_else(|| {
        Error::usage(format!(
            "a job across hosts needs a key, and HOME names no folder to keep one in; set it to a \
             home that the hosts share{OR_A_SECRET}"
        ))
    })
}

/// Writes a temporary, and links it. That is atomic on NFS too, so of many processes one wins, and
/// none sees half a key.
fn create(path: &Path) -> io::Result<()> {
    let random = || os::random().map(u128::from_ne_bytes).map_err(io::Error::other);
    let temporary = path.with_extension(format!("{:032x}", random()?));
    let text = format!("{:032x}{:032x}\n", random()?, random()?);
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let mut file =
        file::open(File::options().write(true).create_new(true).mode(0o600), &temporary)?;
    let written = file::without_write_signals(|| file.write_all(text.as_bytes()));
    let linked = written.and_then(|()| file.sync_all()).and_then(|()| {
        drop(file);
        match fs::hard_link(&temporary, path) {
            // Some file systems have no links.
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Ok(renameat_with(CWD, &temporary, CWD, path, RenameFlags::NOREPLACE)?)
            }
            linked => linked,
        }
    });
    let _ = fs::remove_file(&temporary);
    linked
        .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
