//! The part of an executor that needs no hold on its engine.

use super::inquiry::Inquiry;
use super::order::Batch;
use super::request::Completions;
use super::sync::{AtomicUsize, Condvar, JoinHandle, Mutex};
use crate::control::Membership;
use crate::error::Error;
use crate::stats::Counters;
use crate::wire::Report;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// How long a peer has to say what it called, for an error's text.
const ANSWER_LIMIT: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// This rank stops. Peers fail when they need it.
    Abort,
    /// Every rank stops.
    Revoke,
    /// A blocked caller gave up. Every rank fails, and this one can still take part in a recovery.
    Interrupt,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub batches: Vec<Batch>,
    pub completions: Completions,
    stop: Option<Stop>,
    pub timeout: Option<Duration>,
    /// The progress thread, and whether it should end.
    pub thread: Option<JoinHandle<()>>,
    pub closing: bool,
    /// Whether it will soon look at the queue without being told.
    pub is_napping: bool,
    /// Whether the queued work is left to it, and not to the threads that start and test requests.
    pub is_delegated: bool,
    /// Whether a batch has come since it last looked.
    pub has_new_batch: bool,
}

/// What other threads may touch while one holds the engine.
pub struct SharedState {
    pub member: Membership,
    pub name: String,
    pub counters: Arc<Counters>,
    pub(super) inquiry: Inquiry,
    failure: OnceLock<Error>,
    pub(super) inbox: Mutex<Inbox>,
    /// Tells the progress thread of work, or of the end.
    pub(super) posted: Condvar,
    /// Batches that are not finished. It rises with the inbox locked, and falls with the engine
    /// locked.
    pub(super) queued: AtomicUsize,
    /// The thread that is driving the engine, or zero.
    pub(super) driver: AtomicU64,
}

impl SharedState {
    pub(super) fn new(
        member: Membership,
        name: String,
        counters: Counters,
        timeout: Option<Duration>,
    ) -> Self {
        Self {
            member,
            name,
            counters: Arc::new(counters),
            inquiry: Inquiry::default(),
            failure: OnceLock::new(),
            inbox: Mutex::new(Inbox { timeout, ..Inbox::default() }),
            posted: Condvar::default(),
            queued: AtomicUsize::new(0),
            driver: AtomicU64::new(0),
        }
    }

    pub(super) fn ranks(&self) -> usize {
        self.member.rank_table.members.len()
    }

    pub(super) fn take_batches(&self) -> Vec<Batch> {
        std::mem::take(&mut self.inbox.lock().batches)
    }

    /// Has the progress thread do the queued work now.
    pub(super) fn delegate(&self) {
        let mut inbox = self.inbox.lock();
        if self.queued.load(Relaxed) > 0 && !std::mem::replace(&mut inbox.is_delegated, true) {
            drop(inbox);
            self.posted.notify_one();
        }
    }

    pub(super) fn batch_done(&self) {
        // Released to the acquire in `Executor::finish_requests`, whose caller uses the buffers next.
        self.queued.fetch_sub(1, Release);
    }

    pub(super) fn stop(&self) -> Option<Stop> {
        self.inbox.lock().stop
    }

    /// Has whoever holds the engine end all work.
    pub(super) fn post(&self, stop: Stop) {
        self.inbox.lock().stop.get_or_insert(stop);
        self.member.alert();
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        self.inbox.lock().timeout
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    pub(super) fn record_failure(&self, error: Error) {
        self.failure.get_or_init(|| error);
    }

    /// Waits briefly for a report in which `rank` has finished call `number`.
    pub(super) fn ask(&self, rank: usize, number: u64) -> Option<Report> {
        let deadline = Instant::now() + ANSWER_LIMIT;
        while Instant::now() < deadline && self.stop().is_none() {
            if let Some(report) =
                self.member.report_of(rank).filter(|report| report.completed >= number)
            {
                return Some(report);
            }
            self.member.probe(rank);
            std::thread::sleep(Duration::from_millis(2));
        }
        None
    }
}
