//! What a rank shows of itself: its doorbell, how far it has come, and its last calls.
//!
//! Peers on its host read this directly, so it speaks for a rank that is stopped or dead too.

use super::doorbell::Doorbell;
use super::sync::{AtomicU32, AtomicU64, fence};
use super::zero_copy_read::Revocation;
use crate::wire::{Departure, Fingerprint, Report};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A rank can be ahead of a peer by as many calls as a link has cells; this remembers more.
const HISTORY: usize = 64;

#[derive(Default)]
#[repr(C, align(256))]
struct Apart<T>(T);

#[derive(Default)]
#[repr(C)]
struct ZeroCopyReads {
    revoke: Revocation,
    /// A bit for each slot of [`StatusBlock::is_unusual`].
    unusual: AtomicU32,
}

/// All zeros is a rank that has made no call. Only that rank writes it, the doorbell aside.
#[repr(C)]
pub struct StatusBlock {
    doorbell: Apart<Doorbell>,
    /// Seldom written.
    zero_copy_reads: Apart<ZeroCopyReads>,
    completed: AtomicU64,
    departure: AtomicU32,
    pulse: AtomicU32,
    failed: AtomicU32,
    calls: [[AtomicU64; 3]; HISTORY],
}

impl Default for StatusBlock {
    fn default() -> Self {
        // SAFETY: it is made of atomics.
        unsafe { std::mem::zeroed() }
    }
}

impl StatusBlock {
    /// Makes it that of a rank which has made no call. Its readers have gone for good.
    pub fn clear(&self) {
        let calls = self.completed.swap(0, Relaxed).saturating_add(2).min(HISTORY as u64);
        self.calls[..calls as usize].iter().for_each(|entry| entry[0].store(0, Relaxed));
        for word in [&self.departure, &self.pulse, &self.failed, &self.zero_copy_reads.0.unusual] {
            word.store(0, Relaxed);
        }
        self.revoke().clear();
        self.doorbell().disarm();
    }

    #[inline]
    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell.0
    }

    pub fn revoke(&self) -> &Revocation {
        &self.zero_copy_reads.0.revoke
    }

    /// On a host's first status block: whether the calls in this slot should read in place what is
    /// usually staged, and the reverse. It is only advice, so it needs no ordering.
    pub fn is_unusual(&self, slot: usize) -> bool {
        self.zero_copy_reads.0.unusual.load(Relaxed) >> slot & 1 != 0
    }

    pub fn set_unusual(&self, slot: usize, unusual: bool) {
        if self.is_unusual(slot) != unusual {
            self.zero_copy_reads.0.unusual.fetch_xor(1 << slot, Relaxed);
        }
    }

    #[inline]
    pub fn begin(&self, call: Fingerprint) {
        let entry = &self.calls[call.sequence() as usize % HISTORY];
        entry[0].store(0, Relaxed);
        // Released to the fence in `report`: who sees a new word also sees the entry withdrawn.
        fence(Release);
        entry[1].store(call.0[1], Relaxed);
        entry[2].store(call.0[2], Relaxed);
        // Released to the first load in `report`.
        entry[0].store(call.0[0], Release);
    }

    /// Replaces the plan of the call that began last. A reader may get either one.
    #[inline]
    pub fn amend(&self, call: Fingerprint) {
        self.calls[call.sequence() as usize % HISTORY][2].store(call.0[2], Relaxed);
    }

    #[inline]
    pub fn complete(&self, sequence: u64) {
        // Released to `completed`: who sees the number also sees every frame of the call.
        self.completed.store(sequence, Release);
    }

    pub fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    /// Shows that a rank which waits is still running.
    pub fn beat(&self) {
        self.pulse.fetch_add(1, Relaxed);
    }

    pub fn pulse(&self) -> u32 {
        self.pulse.load(Relaxed)
    }

    /// Says that the rank will send no more. The first word stands.
    pub fn depart(&self, aborted: bool) {
        // Released to `departure`: who sees this also sees every frame that was sent.
        let _ = self.departure.compare_exchange(0, 1 + u32::from(aborted), Release, Relaxed);
    }

    /// Says that the rank's calls fail from now on.
    pub fn fail(&self) {
        // Released to `report`: who sees this also sees every frame that was sent.
        self.failed.store(1, Release);
    }

    pub fn departure(&self) -> Option<Departure> {
        match self.departure.load(Acquire) {
            0 => None,
            1 => Some(Departure::Left),
            _ => Some(Departure::Aborted),
        }
    }

    pub fn report(&self) -> Report {
        let completed = self.completed();
        let read = |entry: &[AtomicU64; 3]| {
            let words = [entry[0].load(Acquire), entry[1].load(Relaxed), entry[2].load(Relaxed)];
            fence(Acquire);
            (words[0] != 0 && entry[0].load(Relaxed) == words[0]).then_some(Fingerprint(words))
        };
        let mut calls: Vec<_> = self.calls.iter().filter_map(read).collect();
        calls.sort_by_key(|call| call.sequence());
        Report { completed, calls, has_failed: self.failed.load(Acquire) != 0 }
    }
}
