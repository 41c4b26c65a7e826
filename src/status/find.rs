//! Finds the processes that use collrs, in `/proc`.

use crate::control::name_of_socket;
use crate::error::{Error, Result};
use crate::os::{file, process};
use crate::wire::Name;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// The flag of a socket that listens.
const ACCEPTS: &str = "00010000";

/// The search for the holders of sockets ends after this long.
const SEARCH_LIMIT: Duration = Duration::from_millis(400);

#[derive(Clone)]
pub struct Listener {
    pub inode: u64,
    pub name: Name,
}

/// The listeners in the network namespace of a process or of `thread-self`, by their inodes.
pub fn listeners(of: &str) -> io::Result<BTreeMap<u64, Name>> {
    let table = file::read_to_string(format!("/proc/{of}/net/unix"))?;
    let listener = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, ACCEPTS, _, _, inode, path] => {
            Some((inode.parse().ok()?, name_of_socket(path.strip_prefix('@')?)?))
        }
        _ => None,
    };
    Ok(table.lines().filter_map(listener).collect())
}

/// `pid`, and then its descendants.
fn family(pid: u32) -> Vec<u32> {
    let mut children = BTreeMap::<u32, Vec<u32>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(child) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Some(parent) = process::stat(child).and_then(|it| it.get(1)?.parse().ok())
        {
            children.entry(parent).or_default().push(child);
        }
    }
    let mut family = vec![pid];
    for next in 0.. {
        let Some(parent) = family.get(next) else { break };
        family.extend(children.remove(parent).unwrap_or_default());
    }
    family
}

fn sockets(pid: u32) -> io::Result<Vec<u64>> {
    let inode = |entry: fs::DirEntry| {
        let target = fs::read_link(entry.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().filter_map(inode).collect())
}

/// A process's effective user.
pub fn owner(pid: u32) -> Option<u32> {
    let status = file::read_to_string(format!("/proc/{pid}/status")).ok()?;
    file::field(&status, "Uid")?.split_whitespace().nth(1)?.parse().ok()
}

/// The processes that hold sockets, by inode, as far as this user may see. That takes a long search,
/// which is made only for a listener that takes no connection.
#[derive(Default)]
pub struct Holders(OnceLock<BTreeMap<u64, u32>>);

impl Holders {
    /// The process and its user.
    pub fn of(&self, listener: &Listener) -> Option<(u32, u32)> {
        let search = || {
            let (start, entries) = (Instant::now(), fs::read_dir("/proc").into_iter().flatten());
            let pids = entries.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok());
            let held = |pid| sockets(pid).into_iter().flatten().map(move |inode| (inode, pid));
            pids.take_while(|_| start.elapsed() < SEARCH_LIMIT).flat_map(held).collect()
        };
        let pid = *self.0.get_or_init(search).get(&listener.inode)?;
        Some((pid, owner(pid)?))
    }
}

/// What a PID stands for.
pub enum Chosen {
    /// The listeners of that process and its descendants. The calling thread is in their namespace.
    Processes(Vec<Name>),
    /// It has ended, or its descriptors are hidden. Only its job can tell.
    Unknown,
}

pub fn choose(pid: u32) -> Result<Chosen> {
    if process::stat(pid).is_none_or(|stat| stat.first().is_some_and(|state| state == "Z")) {
        return Ok(Chosen::Unknown);
    }
    let (mut namespace, mut names, mut tables) = (None, Vec::new(), BTreeMap::new());
    for member in family(pid) {
        let path = format!("/proc/{member}/ns/net");
        let (own, inodes) = match fs::read_link(&path).and_then(|it| Ok((it, sockets(member)?))) {
            Err(error) if member == pid && error.kind() == ErrorKind::PermissionDenied => {
                return Ok(Chosen::Unknown);
            }
            Err(_) => continue,
            Ok(found) => found,
        };
        let list = || listeners(&member.to_string()).unwrap_or_default();
        let table = tables.entry(own.clone()).or_insert_with(list);
        for name in inodes.iter().filter_map(|inode| table.get(inode)) {
            if namespace.get_or_insert((own.clone(), path.clone())).0 == own {
                names.push(*name);
            }
        }
    }
    if let Some((theirs, path)) = namespace
        && fs::read_link("/proc/thread-self/ns/net").is_ok_and(|own| own != theirs)
    {
        let enter = |file: File| {
            Ok(move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?)
        };
        File::open(path).and_then(enter).map_err(|error| {
            Error::system(&format!("enter the network namespace of process {pid}"), error)
                .append("; run this as root, or in that namespace")
        })?;
    }
    Ok(Chosen::Processes(names))
}
