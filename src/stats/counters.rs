//! One communicator's counters, shared by the thread that drives it and any that ask.
//!
//! Calls of one kind move the same messages, but for their size. So the counters keep an [`Entry`] for
//! each kind, and a call only adds its size to that entry's [`Series`], however many peers it has.
//! *Settling* adds what is new in the series to the sums, under the lock. A query, a reset and a
//! switch all settle first.

use super::entry::Entry;
use super::series::{Cells, Series};
use super::snapshot::{Statistic, Statistics};
use super::sums::Sums;
use super::timeline::Timeline;
use crate::error::Result;
use crate::os::sync::{Mutex, MutexGuard};
use crate::types::Routine;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What counts once, at the sizes in its entry.
const ONCE: Statistic = Statistic { count: 1, value: 1, max: 1 };

/// Lists the algorithms that have statistics even before they have run.
type Algorithms = fn() -> Vec<(Routine, &'static str)>;

/// A series, with what it counts and how much of it has been settled.
struct Counted {
    cells: Arc<Cells>,
    entry: Entry,
    settled: Statistic,
}

struct Books {
    on: bool,
    /// Counts the changes of the sums.
    changes: u64,
    /// Those of them that only added to a wait.
    waits: u64,
    sums: Sums,
    series: Vec<Counted>,
    /// For work that has no series.
    spare: Entry,
    timeline: Option<Timeline>,
}

pub struct Counters {
    tracing: bool,
    algorithms: Algorithms,
    books: Mutex<Books>,
}

impl Books {
    /// If it `restarts`, the greatest size so far has no bearing on later ones.
    fn settle(&mut self, index: usize, restarts: bool) {
        let Counted { cells, entry, settled } = &mut self.series[index];
        let now = cells.read();
        if restarts {
            cells.forget_max();
        }
        let (count, value) = (now.count - settled.count, now.value.wrapping_sub(settled.value));
        *settled = now;
        if self.on && count > 0 {
            // A call that raced with a restart may have lost its place as the greatest.
            let max = now.max.clamp(value.div_ceil(count), value);
            self.sums.add(entry, Statistic { count, value, max });
            self.changes += 1;
        }
    }

    fn timeline(&mut self) -> Option<&mut Timeline> {
        self.timeline.as_mut().filter(|_| self.on)
    }
}

impl Counters {
    /// `transports` names the way to each rank.
    pub fn new(transports: Vec<&'static str>, algorithms: Algorithms, tracing: bool) -> Self {
        let books = Books {
            on: true,
            changes: 0,
            waits: 0,
            sums: Sums::new(transports),
            series: Vec::new(),
            spare: Entry::new(Routine::SendRecv),
            timeline: tracing.then(Timeline::new),
        };
        Self { tracing, algorithms, books: Mutex::new(books) }
    }

    /// A new series, to be [described](Self::describe). A timeline sees nothing of one.
    pub fn series(&self) -> Series {
        let (cells, series) = (Arc::<Cells>::default(), &mut self.books.lock().series);
        let (entry, settled) = (Entry::new(Routine::SendRecv), Statistic::default());
        series.push(Counted { cells: cells.clone(), entry, settled });
        Series { cells, index: series.len() - 1 }
    }

    /// Says what `series` counts from now on: the work that `fill` gives, for a factor of one.
    pub fn describe(&self, series: &mut Series, routine: Routine, fill: impl FnOnce(&mut Entry)) {
        let mut books = self.books.lock();
        books.settle(series.index, true);
        let entry = &mut books.series[series.index].entry;
        entry.clear(routine);
        fill(entry);
    }

    /// Counts the work that `fill` gives.
    pub fn record(&self, routine: Routine, fill: impl FnOnce(&mut Entry)) {
        let Books { on: true, changes, sums, spare: entry, timeline, .. } = &mut *self.books.lock()
        else {
            return;
        };
        entry.clear(routine);
        fill(entry);
        sums.add(entry, ONCE);
        *changes += 1;
        if let Some(timeline) = timeline.as_mut().filter(|_| routine != Routine::SendRecv) {
            timeline.progress(entry);
        }
    }

    /// Counts a finished send or receive, posted at [`now`](Self::now). With no `peer`, it was a
    /// copy within this rank. Any thread may.
    pub fn message(
        &self,
        peer: Option<usize>,
        received: bool,
        bytes: u64,
        posted: Option<Instant>,
    ) {
        self.record(Routine::SendRecv, |entry| entry.set_message(peer, received, bytes));
        self.trace_message(peer, received, bytes, posted);
    }

    /// As [`message`](Self::message), for one that went from device to device.
    pub fn device_message(
        &self,
        peer: Option<usize>,
        received: bool,
        bytes: u64,
        posted: Option<Instant>,
    ) {
        self.record(Routine::SendRecv, |entry| {
            entry.set_message(peer, received, bytes);
            entry.on_device = true;
        });
        self.trace_message(peer, received, bytes, posted);
    }

    fn trace_message(&self, peer: Option<usize>, received: bool, bytes: u64, at: Option<Instant>) {
        if let Some(posted) = at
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
            books.waits += 1;
            books.changes += 1;
        }
        if let Some(timeline) = books.timeline() {
            timeline.wait(peers, before, more);
        }
    }

    /// Adds one value to the user's statistic `name`.
    pub fn add(&self, name: &str, value: u64) -> Result<()> {
        let mut books = self.books.lock();
        let on = books.on;
        books.changes += 1;
        books.sums.named(name)?.add(value, if on { ONCE } else { Statistic::default() });
        Ok(())
    }

    fn settled(&self, restarts: bool) -> MutexGuard<'_, Books> {
        let mut books = self.books.lock();
        (0..books.series.len()).for_each(|index| books.settle(index, restarts));
        books
    }

    pub fn snapshot(&self) -> Statistics {
        // Naming the sums takes far longer than copying them, so the lock is let go first.
        let sums = self.settled(false).sums.clone();
        sums.into_statistics((self.algorithms)())
    }

    /// The nanoseconds of all waits.
    pub fn waited(&self) -> u64 {
        self.books.lock().sums.wait.value
    }

    /// As [`Sums::summary`].
    pub fn summary(&self) -> ([u64; 3], Vec<u64>) {
        self.settled(false).sums.summary()
    }

    pub fn reset(&self) {
        let mut books = self.settled(true);
        books.sums.reset();
        books.changes += 1;
    }

    pub fn switch(&self, on: bool) {
        let mut books = self.settled(true);
        if let Some(timeline) = books.timeline().filter(|_| !on) {
            timeline.pause();
        }
        books.on = on;
    }

    /// A number that differs once a snapshot would.
    pub fn changes(&self) -> u64 {
        self.settled(false).changes
    }

    /// The same, but waiting does not change it.
    pub fn changes_by_work(&self) -> u64 {
        let books = self.settled(false);
        books.changes - books.waits
    }

    /// A copy, made in pieces so that no call waits long for the lock.
    pub fn timeline(&self) -> Option<Timeline> {
        const PIECE: usize = 512;
        const MOST_PIECES: usize = 1024;
        let mut copy = self.with_timeline(Timeline::without_events)?;
        copy.reserve(self.with_timeline(Timeline::length)?);
        // If calls add events faster than they are copied, the last piece takes all the rest.
        let mut pieces = std::iter::repeat_n(PIECE, MOST_PIECES).chain([usize::MAX]);
        pieces.find(|most| self.with_timeline(|it| it.copy_to(&mut copy, *most)) == Some(true));
        Some(copy)
    }

    /// False if the lock stays taken, as when a signal handler has interrupted its holder.
    pub fn is_free(&self) -> bool {
        self.books.try_lock_for(Duration::from_millis(200)).is_some()
    }

    /// Calls wait for `look`.
    pub fn with_timeline<T>(&self, look: impl FnOnce(&Timeline) -> T) -> Option<T> {
        self.books.lock().timeline.as_ref().map(look)
    }
}
