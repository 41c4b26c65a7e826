//! What the detector is told.

use crate::control::protocol::health::{Health, StatusBlocks};
use crate::transport::{LinkState, Wait};
use crate::wire::{Fingerprint, Member, Report};
use std::time::{Duration, Instant};

/// What the engine is stuck on.
pub trait Work {
    fn waits(&self) -> &[Wait];
    fn state(&self, wait: &Wait) -> LinkState;
    /// Whether all of the running collective that passes between this rank and `rank` has done so.
    fn is_through_with(&self, rank: usize) -> bool;
    /// Whether the timeout applies. Finding out takes a look at every message.
    fn is_timed(&self) -> bool;
}

/// The other ranks of the communicator.
pub trait Peers: StatusBlocks {
    fn members(&self) -> &[Member];
    /// Counts up while a rank that shares this one's memory is running in a wait.
    fn pulse(&self, rank: usize) -> Option<u32>;
    /// Where `rank` stands: now, if it shares memory, and otherwise when it last said.
    fn last_report(&self, rank: usize) -> Option<Report>;
    /// Since when `rank` has left a probe unanswered.
    fn asked(&self, rank: usize) -> Option<Instant>;
    /// Asks `at` where `rank` stands.
    fn ask(&self, rank: usize, at: usize);
}

pub struct Situation<'a> {
    pub now: Instant,
    pub rank: usize,
    /// The collective that is running.
    pub call: Option<Fingerprint>,
    pub timeout: Option<Duration>,
    /// Whether a rank that has gone fails only the calls that need it.
    pub fails_on_need: bool,
    /// Whether another thread wants to know who is absent.
    pub is_asked: bool,
    pub health: &'a Health,
    pub work: &'a dyn Work,
    pub peers: &'a dyn Peers,
}

impl Situation<'_> {
    pub fn shares_memory(&self, rank: usize) -> bool {
        self.peers.pulse(rank).is_some()
    }

    /// Whether `rank` is thought to live, and has left a probe unanswered for `time`.
    pub fn is_silent(&self, rank: usize, time: Duration) -> bool {
        let asked = self.peers.asked(rank);
        asked.is_some_and(|asked| self.now.duration_since(asked) >= time)
            && self.health.departure(rank).is_none()
    }

    pub fn awaited(&self) -> impl Iterator<Item = usize> + Clone {
        self.work.waits().iter().map(|wait| wait.link.peer())
    }
}

pub fn has_entered(report: &Report, call: Fingerprint) -> bool {
    report.calls.last().is_some_and(|last| last.sequence() >= call.sequence())
}
