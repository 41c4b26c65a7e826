//! A rank's links, with what one pass over its work has learnt of them.

pub use crate::transport::Wait;
use crate::transport::{LinkId, Links};
use crate::wire::{Content, Envelope, Fingerprint};

/// What a peer sent that this rank cannot accept.
pub enum Mismatch {
    /// A frame of another call, or of this call with other arguments.
    Call {
        peer: usize,
        ours: Fingerprint,
        theirs: Fingerprint,
    },
    /// A message whose size or type is not that of its receive.
    Message {
        peer: usize,
        ours: Content,
        theirs: Envelope,
    },
    Garbled {
        peer: usize,
    },
}

/// Boxed to keep the good case small.
pub type Checked<T> = Result<T, Box<Mismatch>>;

#[cold]
pub fn garbled(link: LinkId) -> Box<Mismatch> {
    Box::new(Mismatch::Garbled { peer: link.peer() })
}

pub struct Endpoints {
    pub links: Links,
    /// What this pass is stuck on.
    pub waits: Vec<Wait>,
    /// Whether this pass has moved anything.
    pub moved: bool,
    /// Whether the running operation has ticks that it has not opened.
    pub has_ticks_left: bool,
    /// Whether to lend all that can be, without the autotuner.
    pub always_lends: bool,
    /// For each peer and direction of the collective lane, the last pass in which an unfinished
    /// step held it. That keeps later steps off it.
    holds: Vec<[u64; 2]>,
    pass: u64,
}

impl Endpoints {
    pub fn new(links: Links, ranks: usize) -> Self {
        Self {
            links,
            waits: Vec::with_capacity(ranks),
            moved: false,
            has_ticks_left: false,
            always_lends: false,
            holds: vec![[0; 2]; ranks],
            pass: 0,
        }
    }

    #[inline]
    pub fn begin_pass(&mut self) {
        self.pass += 1;
        self.moved = false;
        self.waits.clear();
    }

    /// Spins for a moment. If the pass is stuck on one frame, it ends as soon as that is there.
    #[inline]
    pub fn linger(&self) {
        if !matches!(self.waits[..], [Wait { link, reading: true, .. }] if self.links.watch(link)) {
            std::hint::spin_loop();
        }
    }

    #[inline]
    pub fn is_held(&self, peer: usize, reading: bool) -> bool {
        self.holds[peer][usize::from(reading)] == self.pass
    }

    #[inline]
    pub fn hold(&mut self, peer: usize, reading: bool) {
        self.holds[peer][usize::from(reading)] = self.pass;
    }

    #[inline]
    pub fn wait(&mut self, link: LinkId, reading: bool) {
        self.waits.push(Wait { link, reading, optional: false });
    }
}
