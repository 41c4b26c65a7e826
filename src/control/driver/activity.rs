//! What a rank shows of itself to a query, and to the writer of its statistics.
//!
//! A healthy call writes none of it. An engine notes a wait once that has been looked into, at most
//! ten times a second.

use crate::control::protocol::status::Activity;
use crate::os::sync::{Mutex, MutexGuard};
use crate::stats::Counters;
use crate::wire::status::{Awaited, Counts, Transfer, Waiter, Waiting};
use std::cell::Cell;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// A note that its engine has not renewed for this long is not believed.
const NOTE_LIFE: Duration = Duration::from_secs(3);

thread_local! {
    /// This thread's rank in the first init that it made.
    static OWNER: Cell<Option<u32>> = const { Cell::new(None) };
}

/// An engine's word on its wait.
#[derive(Clone)]
pub struct WaitNote {
    pub since: Instant,
    pub noted: Instant,
    /// The nanoseconds of waiting that had been counted by then.
    pub counted: u64,
    /// False once something has moved.
    pub lasts: bool,
    /// Whether the wait ended in a failure, so that its messages never finished.
    pub has_failed: bool,
    pub waiter: Waiter,
    pub on: Awaited,
    /// All unfinished sends and receives, and since when each is known to have been.
    pub messages: Vec<(Transfer, Instant)>,
}

#[derive(Default)]
pub struct Notes {
    pub wait: Option<WaitNote>,
    /// A call that waits in the control plane, and since when.
    pub agreement: Option<(&'static str, Instant)>,
    pub has_successor: bool,
}

struct About {
    name: String,
    counters: Arc<Counters>,
    owner: u32,
    /// `None` where ranks are threads, as any thread may have been given the rank.
    main_thread: Option<u64>,
    started: Instant,
}

#[derive(Default)]
pub struct ActivityLog {
    about: OnceLock<About>,
    notes: Mutex<Notes>,
}

impl ActivityLog {
    /// The rank can make calls from now on. It belongs to the thread that its `parent` does.
    pub fn open(
        &self,
        name: &str,
        counters: &Arc<Counters>,
        (rank, main_thread): (usize, Option<u64>),
        parent: Option<&Self>,
    ) {
        let parent = parent.and_then(|parent| parent.about.get());
        let main_thread = parent.map_or(main_thread, |about| about.main_thread);
        let owner = parent.map(|about| about.owner).unwrap_or_else(|| {
            let first = |owner: &Cell<Option<u32>>| {
                owner.set(owner.get().or(Some(rank as u32)));
                owner.get()
            };
            OWNER.try_with(first).ok().flatten().unwrap_or(rank as u32)
        });
        let (name, counters) = (name.into(), counters.clone());
        let _ =
            self.about.set(About { name, counters, owner, main_thread, started: Instant::now() });
    }

    pub fn is_main_thread(&self, thread: u64) -> bool {
        self.about.get().is_some_and(|about| about.main_thread.is_none_or(|main| main == thread))
    }

    /// The control thread takes this lock under its own, so no call of the control plane may hold it.
    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock()
    }

    /// Shows the rank as being in `name` while `call` runs.
    pub(super) fn during<T>(&self, name: &'static str, call: impl FnOnce() -> T) -> T {
        self.notes().agreement = Some((name, Instant::now()));
        let result = call();
        self.notes().agreement = None;
        result
    }

    pub(super) fn read(&self, now: Instant) -> Option<Activity> {
        let About { name, counters, owner, started, .. } = self.about.get()?;
        let ([calls, bytes_sent, mut waited], mut waited_for) = counters.summary();
        let notes = self.notes();
        let note = notes.wait.as_ref().filter(|it| it.lasts && now < it.noted + NOTE_LIFE);
        // A sleeping engine counts its wait only as it wakes.
        if let Some(WaitNote { noted, counted, on, .. }) = note {
            let since_then = waited.saturating_sub(*counted);
            let uncounted = ((now - *noted).as_nanos() as u64).saturating_sub(since_then);
            let peers = match on {
                Awaited::Collective(_, peers) => peers.clone(),
                Awaited::Messages(all) => all.iter().filter_map(|it| it.peer).collect(),
                _ => Vec::new(),
            };
            waited += uncounted;
            for peer in std::collections::BTreeSet::from_iter(peers) {
                waited_for[peer as usize] += uncounted;
            }
        }
        let in_agreement = notes.agreement.map(|(name, since)| Waiting {
            waited: now - since,
            waiter: Waiter::MainThread,
            on: Awaited::Agreement(name.into(), Vec::new()),
        });
        let in_engine =
            note.map(|it| Waiting { waited: now - it.since, waiter: it.waiter, on: it.on.clone() });
        Some(Activity {
            name: name.clone(),
            owner: *owner,
            age: now - *started,
            has_successor: notes.has_successor,
            wait: in_agreement.or(in_engine),
            totals: Counts { calls, bytes_sent, nanoseconds_waited: waited },
            waited_for,
        })
    }
}
