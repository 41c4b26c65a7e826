//! A file that is written again and again, and is whole whenever its process is killed.
//!
//! Each version is written with no name, and then takes the place of the last. Where a file system
//! cannot do that, it is written under a hidden name, which a kill can leave behind.

use super::path::Destination;
use crate::os::{self, file};
use rustix::fs::{AtFlags, CWD, linkat};
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub type Contents<'a> = &'a mut dyn FnMut(&mut BufWriter<&File>) -> io::Result<()>;

pub struct WholeFile {
    pub destination: Destination,
    /// The name that it has taken, and which file that was.
    own: Option<(PathBuf, [u64; 3])>,
}

fn identity(metadata: &Metadata) -> [u64; 3] {
    [metadata.dev(), metadata.ino(), metadata.len()]
}

fn fill(file: &File, contents: Contents) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, file);
    contents(&mut out).and_then(|()| out.flush())
}

/// A version that has yet to get its name.
struct Draft {
    file: File,
    hidden: PathBuf,
    is_hidden: bool,
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.is_hidden {
            let _ = fs::remove_file(&self.hidden);
        }
    }
}

impl Draft {
    fn new(folder: &Path, is_hidden: bool, contents: Contents) -> io::Result<Self> {
        let number = u64::from_le_bytes(os::random().map_err(io::Error::other)?);
        let (hidden, mut options) =
            (folder.join(format!(".collrs-{number:016x}")), File::options());
        let file = match is_hidden {
            true => file::open(options.write(true).create_new(true), &hidden)?,
            false => file::open(options.write(true).custom_flags(libc::O_TMPFILE), folder)?,
        };
        let draft = Self { file, hidden, is_hidden };
        fill(&draft.file, contents).map(|()| draft)
    }

    /// Fails if the name is taken.
    fn link(&self, name: &Path) -> io::Result<()> {
        if !self.is_hidden {
            let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            return Ok(linkat(CWD, own, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        }
        // Some file systems have no links.
        fs::hard_link(&self.hidden, name).or_else(|_| {
            file::open(File::options().write(true).create_new(true), name)?;
            fs::rename(&self.hidden, name)
        })
    }

    fn replace(&mut self, name: &Path) -> io::Result<()> {
        if !self.is_hidden {
            self.link(&self.hidden)?;
            self.is_hidden = true;
        }
        fs::rename(&self.hidden, name).map(|()| self.is_hidden = false)
    }
}

impl WholeFile {
    pub fn new(destination: Destination) -> Self {
        Self { destination, own: None }
    }

    /// Its name, unless someone has since removed the file or put another there.
    fn name(&self) -> Option<&PathBuf> {
        let (name, own) = self.own.as_ref()?;
        fs::symlink_metadata(name).is_ok_and(|found| identity(&found) == *own).then_some(name)
    }

    /// Makes the folder too. The first version takes a name that is free.
    pub fn write(&mut self, contents: Contents) -> io::Result<()> {
        if let Some(stream) = self.destination.open_stream() {
            return fill(&stream?, contents);
        }
        let folder = self.destination.path().parent().unwrap_or(Path::new("/")).to_owned();
        fs::create_dir_all(&folder)?;
        self.write_in(&folder, false, contents).or_else(|error| match error.kind() {
            // A hidden draft would find no more room.
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Err(error)
            }
            _ => self.write_in(&folder, true, contents),
        })
    }

    fn write_in(&mut self, folder: &Path, is_hidden: bool, contents: Contents) -> io::Result<()> {
        let mut draft = Draft::new(folder, is_hidden, contents)?;
        let name = match self.name() {
            Some(name) => draft.replace(name).map(|()| name.clone())?,
            None => {
                let mut tries = self.destination.names().map(|it| draft.link(&it).map(|()| it));
                let is_taken = |error: &io::Error| error.kind() == ErrorKind::AlreadyExists;
                tries.find(|it| !it.as_ref().is_err_and(is_taken)).expect("names never end")?
            }
        };
        self.own = Some((name, identity(&draft.file.metadata()?)));
        Ok(())
    }

    /// Overwrites some bytes. A kill cannot tear a piece that lies within a page.
    pub fn patch(&self, mut pieces: impl Iterator<Item = (u64, String)>) -> io::Result<()> {
        let name = self.name().ok_or(ErrorKind::NotFound)?;
        let file = file::open(File::options().write(true), name)?;
        pieces.try_for_each(|(offset, text)| file.write_all_at(text.as_bytes(), offset))
    }
}

#[test]
fn a_hidden_draft_takes_a_free_name_replaces_only_its_own_file_and_leaves_nothing() {
    let folder = std::env::temp_dir().join(format!("collrs-whole-file-{}", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("a.json"), "theirs").unwrap();
    let mut file = WholeFile::new(Destination::at(folder.join("a.json")));
    for text in ["first", "second"] {
        file.write_in(&folder, true, &mut |out| out.write_all(text.as_bytes())).unwrap();
    }
    assert!(file.write_in(&folder, true, &mut |_| Err(ErrorKind::StorageFull.into())).is_err());
    let read = |name| fs::read_to_string(folder.join(name)).unwrap();
    assert_eq!([read("a.json"), read("a-2.json")], ["theirs", "second"]);
    fs::rename(folder.join("a.json"), folder.join("a-2.json")).unwrap();
    file.write_in(&folder, true, &mut |out| out.write_all(b"third")).unwrap();
    assert_eq!([read("a.json"), read("a-2.json")], ["third", "theirs"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    fs::remove_dir_all(folder).unwrap();
}
