//! A rank's links, with what one pass over its work has learnt of them.

use crate::os::prefetch;
pub use crate::transport::Wait;
use crate::transport::{LinkId, Links};
use crate::wire::{Content, Envelope, Fingerprint, Header};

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

/// How long a first turn waits for its frame. To note the wait, and come back to it, takes longer
/// than a peer that is in step does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spin {
    No,
    /// A microsecond or two, as other work may be waiting to start.
    Brief,
    /// Some ten microseconds, as the thread has nothing else to do.
    Long,
}

const BRIEF_SPINS: u32 = 8;
const PREFETCHED_OUTPUT: usize = 2048;

impl Spin {
    #[inline(always)]
    pub fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::No }
    }
}

pub struct Endpoints {
    pub links: Links,
    /// What this pass is stuck on.
    pub waits: Vec<Wait>,
    /// Whether this pass has moved anything.
    pub moved: bool,
    /// Whether the running operation has ticks that it has not opened.
    pub has_ticks_left: bool,
    /// Whether peers read in place all that they can, without the autotuner.
    pub always_zero_copy: bool,
    /// How many polls a wait spins for: now, and when this thread has its core to itself.
    pub spins: u32,
    pub most_spins: u32,
    /// For each peer and direction of the collective lane, the last pass in which an unfinished
    /// step held it. That keeps later steps off it.
    holds: Vec<[u64; 2]>,
    /// The same for the staging that a send to several peers is written to.
    common_hold: u64,
    pass: u64,
}

impl Endpoints {
    pub fn new(links: Links, ranks: usize) -> Self {
        Self {
            links,
            waits: Vec::new(),
            moved: false,
            has_ticks_left: false,
            always_zero_copy: false,
            spins: 0,
            most_spins: 0,
            common_hold: 0,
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

    /// Spins for a moment. If the pass is stuck on one frame, it ends as soon as that is there, and
    /// then says so.
    #[inline]
    pub fn spin(&self) -> bool {
        let has_come =
            matches!(self.waits[..], [Wait { link, reading: true, .. }] if self.links.watch(link));
        if !has_come {
            std::hint::spin_loop();
        }
        has_come
    }

    /// The bytes of a frame that is known in advance. They are going to be written to `into`.
    #[inline(always)]
    pub fn expect(
        &mut self,
        link: LinkId,
        header: &Header,
        (into, len): (*mut u8, usize),
        spin: Spin,
    ) -> Option<*const u8> {
        match self.links.expect(link, header, len) {
            None if spin != Spin::No => self.expect_soon(link, header, (into, len), spin),
            found => found,
        }
    }

    #[inline(never)]
    fn expect_soon(
        &mut self,
        link: LinkId,
        header: &Header,
        (into, len): (*mut u8, usize),
        spin: Spin,
    ) -> Option<*const u8> {
        // A program's output is often not in the cache.
        prefetch::lines(into, len.min(PREFETCHED_OUTPUT), prefetch::for_writing);
        let comes = |links: &Links, spins| (0..spins).any(|_| links.watch(link));
        let mut has_come = comes(&self.links, self.spins.min(BRIEF_SPINS));
        if !has_come && spin == Spin::Long && self.spins > 0 {
            self.links.progress();
            has_come = comes(&self.links, self.spins);
        }
        self.links.expect(link, header, len).filter(|_| has_come)
    }

    #[inline]
    pub fn is_held(&self, link: LinkId, reading: bool) -> bool {
        self.holds[link.peer()][usize::from(reading)] == self.pass
    }

    #[inline]
    pub fn hold(&mut self, link: LinkId, reading: bool) {
        self.holds[link.peer()][usize::from(reading)] = self.pass;
    }

    #[inline]
    pub fn is_common_held(&self) -> bool {
        self.common_hold == self.pass
    }

    #[inline]
    pub fn hold_common(&mut self) {
        self.common_hold = self.pass;
    }

    #[inline]
    pub fn wait(&mut self, link: LinkId, reading: bool) {
        self.waits.push(Wait { link, reading, optional: false });
    }
}
