//! One communicator's counters, shared by the thread that drives it and any that ask.
//!
//! Programs repeat their calls, and a repeated call moves the same messages. So the counters keep an
//! [`Entry`] for each recent shape of call, and a repeat only bumps that entry's counter, however
//! many peers it has. The counters have one writer, the holder of the engine, and never go back.
//! *Settling* adds the repeats not yet seen to the sums, under the lock; a query, a reset and a
//! switch all settle first, so none of them writes anything that the driver does.

use super::entry::{Entry, Message};
use super::snapshot::Statistics;
use super::sums::Sums;
use super::timeline::Timeline;
use crate::error::Result;
use crate::os::sync::{Mutex, MutexGuard};
use crate::types::Routine;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const SLOT_BITS: u32 = 7;
const SLOTS: usize = 1 << SLOT_BITS;

/// Equal only for calls with equal entries. Never all zero.
pub type Key = [u64; 3];

#[derive(Default)]
#[repr(align(32))]
struct Slot {
    key: [AtomicU64; 3],
    repeats: AtomicU64,
}

struct Books {
    on: bool,
    sums: Sums,
    /// For each slot, its entry and the repeats that have been settled.
    entries: Vec<(Entry, u64)>,
    /// For work that has no key.
    spare: Entry,
    timeline: Option<Timeline>,
}

pub struct Counters {
    slots: [Slot; SLOTS],
    tracing: bool,
    books: Mutex<Books>,
}

#[inline]
fn place(key: &Key) -> usize {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let hash = key.iter().fold(0, |hash: u64, word| (hash ^ word).wrapping_mul(GOLDEN));
    (hash >> (u64::BITS - SLOT_BITS)) as usize
}

impl Books {
    fn settle(&mut self, index: usize, slot: &Slot) {
        let (entry, settled) = &mut self.entries[index];
        let repeats = slot.repeats.load(Relaxed);
        let times = repeats - std::mem::replace(settled, repeats);
        if self.on && times > 0 {
            self.sums.add(entry, times);
        }
    }

    fn timeline(&mut self) -> Option<&mut Timeline> {
        self.timeline.as_mut().filter(|_| self.on)
    }
}

impl Counters {
    /// `transports` names the way to each rank. `algorithms` are listed
    /// even before they have run.
    pub fn new(
        transports: Vec<&'static str>,
        algorithms: impl Iterator<Item = (Routine, &'static str)>,
        tracing: bool,
    ) -> Self {
        let blank = || Entry::new(Routine::SendRecv);
        let books = Books {
            on: true,
            sums: Sums::new(transports, algorithms),
            entries: (0..SLOTS).map(|_| (blank(), 0)).collect(),
            spare: blank(),
            timeline: tracing.then(Timeline::new),
        };
        Self { slots: std::array::from_fn(|_| Slot::default()), tracing, books: Mutex::new(books) }
    }

    /// Counts work whose entry is still kept. False if it must be [recorded](Self::record).
    #[inline]
    pub fn repeat(&self, key: &Key) -> bool {
        let slot = &self.slots[place(key)];
        let differs = |word: usize| slot.key[word].load(Relaxed) ^ key[word];
        if differs(0) | differs(1) | differs(2) != 0 {
            return false;
        }
        slot.repeats.store(slot.repeats.load(Relaxed) + 1, Relaxed);
        true
    }

    /// Counts the work that `describe` fills in, and keeps it for repeats of `key`.
    pub fn record(&self, key: Option<Key>, routine: Routine, describe: impl FnOnce(&mut Entry)) {
        let books = &mut *self.books.lock();
        // A timeline needs to see every call.
        let entry = match key.filter(|_| !self.tracing) {
            Some(key) => {
                let index = place(&key);
                let slot = &self.slots[index];
                books.settle(index, slot);
                slot.key.iter().zip(key).for_each(|(word, value)| word.store(value, Relaxed));
                &mut books.entries[index].0
            }
            None if books.on => &mut books.spare,
            None => return,
        };
        entry.clear(routine);
        describe(entry);
        if books.on {
            books.sums.add(entry, 1);
            if let Some(timeline) = books.timeline.as_mut().filter(|_| routine != Routine::SendRecv)
            {
                timeline.progress(entry);
            }
        }
    }

    /// Counts a finished send or receive, posted at [`now`](Self::now). With no `peer`, it was a
    /// copy within this rank.
    pub fn message(
        &self,
        peer: Option<usize>,
        received: bool,
        bytes: u64,
        posted: Option<Instant>,
    ) {
        let key = [bytes, peer.map_or(0, |peer| peer as u64 + 1) << 1 | u64::from(received), !0];
        if !self.repeat(&key) {
            self.record_message(Some(key), peer, received, bytes, posted);
        }
    }

    /// As [`message`](Self::message), for one that went from device to device. Any thread may.
    pub fn device_message(
        &self,
        peer: Option<usize>,
        received: bool,
        bytes: u64,
        posted: Option<Instant>,
    ) {
        self.record_message(None, peer, received, bytes, posted);
    }

    /// Only a message between devices has no `key`.
    fn record_message(
        &self,
        key: Option<Key>,
        peer: Option<usize>,
        received: bool,
        bytes: u64,
        posted: Option<Instant>,
    ) {
        self.record(key, Routine::SendRecv, |entry| {
            (entry.call, entry.on_device) = (Some(bytes), key.is_none());
            let message = peer.map(|peer| Message { peer, received, bytes });
            entry.messages.extend(message.filter(|_| bytes > 0));
        });
        if let Some(posted) = posted
            && let Some(timeline) = self.books.lock().timeline()
        {
            timeline.message(posted, peer, received, bytes);
        }
    }

    #[inline]
    pub fn is_tracing(&self) -> bool {
        self.tracing
    }

    /// The time, if a timeline needs it.
    #[inline]
    pub fn now(&self) -> Option<Instant> {
        self.tracing.then(Instant::now)
    }

    /// Marks the start of collective number `sequence` on the timeline.
    #[cold]
    pub fn begin(&self, routine: &'static str, sequence: u64) {
        if let Some(timeline) = self.books.lock().timeline() {
            timeline.begin(routine, sequence);
        }
    }

    /// Adds `more` to a wait for `peers`, which had lasted for `before`.
    pub fn wait(&self, peers: &[usize], before: Duration, more: Duration) {
        let mut books = self.books.lock();
        if books.on {
            books.sums.wait(peers, before, more);
        }
        if let Some(timeline) = books.timeline() {
            timeline.wait(peers, before, more);
        }
    }

    /// Adds one value to the user's statistic `name`.
    pub fn add(&self, name: &str, value: u64) -> Result<()> {
        let mut books = self.books.lock();
        let on = books.on;
        books.sums.named(name)?.add(value, u64::from(on));
        Ok(())
    }

    fn settled(&self) -> MutexGuard<'_, Books> {
        let mut books = self.books.lock();
        self.slots.iter().enumerate().for_each(|(index, slot)| books.settle(index, slot));
        books
    }

    pub fn snapshot(&self) -> Statistics {
        // Naming the sums takes far longer than copying them, so the lock is let go first.
        let sums = self.settled().sums.clone();
        sums.into_statistics()
    }

    pub fn reset(&self) {
        self.settled().sums.reset();
    }

    pub fn switch(&self, on: bool) {
        let mut books = self.settled();
        if let Some(timeline) = books.timeline().filter(|_| !on) {
            timeline.pause();
        }
        books.on = on;
    }

    pub fn timeline(&self) -> Option<Timeline> {
        self.books.lock().timeline.clone()
    }
}
