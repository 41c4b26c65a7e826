//! How the peers on this host can reach each other's memory.

use crate::os::{memory::Mapping, sandbox::ReadPermission};
use std::sync::{Arc, OnceLock};

/// Who a peer on this host is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Neighbour {
    /// It is in this process, and any address will do.
    Thread,
    /// It can map the heap. With a process id, the two may also *pull*: have the kernel copy.
    Process(Option<u32>),
}

/// What a rank knows of zero-copy reads between itself and one peer.
#[derive(Default)]
pub struct Peer {
    /// `None` if there are none.
    pub neighbour: Option<Neighbour>,
    /// Our slabs that it has been offered, a bit each.
    pub offered: u32,
    /// Its slabs that we have mapped, as far as this communicator has needed them.
    pub slabs: Vec<Option<Arc<Mapping>>>,
    /// Frames to stage before a slab is tried again, and how many tries in a row have failed.
    pub shunned: u32,
    pub failures: u32,
    pub cannot_pull: bool,
}

pub struct Peers {
    pub each: Vec<Peer>,
    /// Whether any peer is in this process.
    pub has_threads: bool,
    /// Present if this rank and some peer may pull from each other.
    pub pulling: Option<ReadPermission>,
}

impl Peers {
    pub fn new(ranks: usize) -> Self {
        Self {
            each: (0..ranks).map(|_| Peer::default()).collect(),
            has_threads: false,
            pulling: None,
        }
    }

    pub fn introduce(
        &mut self,
        peer: usize,
        neighbour: Neighbour,
        permission: &OnceLock<ReadPermission>,
    ) {
        self.each[peer].neighbour = Some(neighbour);
        self.has_threads |= neighbour == Neighbour::Thread;
        if matches!(neighbour, Neighbour::Process(Some(_))) {
            self.pulling.get_or_insert_with(|| permission.get_or_init(ReadPermission::new).clone());
        }
    }
}
