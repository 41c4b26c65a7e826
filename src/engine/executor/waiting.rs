//! Notes what an engine waits for, so that `collrs status` and the statistics' files can show it.
//! Nothing here runs before a wait has outlasted its spinning.

use super::Engine;
use crate::control::WaitNote;
use crate::engine::request::Ticket;
use crate::engine::sync::this_thread;
use crate::wire::Lane;
use crate::wire::status::{Awaited, Waiter};
use std::time::{Duration, Instant};

/// A little less than the time between the failure detector's looks.
const NOTE_EVERY: Duration = Duration::from_millis(90);
/// The most requests and messages that a note looks at.
const MOST_SEEN: usize = 4096;

impl Engine {
    /// Notes a wait that began at `since`, unless one has been noted just now.
    pub(super) fn note_wait(&mut self, since: Instant) {
        let noted = Instant::now();
        if self.detector.noted.is_some_and(|last| noted < last + NOTE_EVERY) {
            return;
        }
        (self.detector.noted, self.detector.has_note) = (Some(noted), true);
        let mut awaited = self.order.awaited(MOST_SEEN);
        let awaits_all = self.shared.inquiry.is_draining() || self.shared.inbox.lock().closing;
        let sleepers = awaited.iter().filter_map(|it| it.1);
        let threads = Vec::from_iter(sleepers.chain((self.own > 0).then(this_thread)));
        let is_main = |thread: &u64| self.shared.member.activity.is_main_thread(*thread);
        let waiter = match () {
            _ if awaits_all || threads.iter().any(is_main) => Waiter::MainThread,
            _ if !threads.is_empty() => Waiter::OtherThread,
            _ if !awaited.is_empty() => Waiter::Tester,
            _ => Waiter::Nobody,
        };
        // A thread that waits needs nothing of what is only tested.
        awaited.retain(|it| it.1.is_some() || waiter == Waiter::Tester);
        let is_awaited = |ticket: Ticket| match ticket {
            Ticket::Driver => true,
            Ticket::Batch(number) => {
                awaits_all || awaited.binary_search_by_key(&number, |it| it.0).is_ok()
            }
        };
        let all = Vec::from_iter(self.messages.unfinished(noted).take(MOST_SEEN));
        let needed = Vec::from_iter(all.iter().filter(|it| is_awaited(it.0)).map(|it| it.1));
        let on = match self.call().zip(self.current) {
            Some((call, ticket)) if is_awaited(ticket) || needed.is_empty() => {
                let links = self.endpoints.waits.iter().map(|wait| wait.link);
                let peers = links.filter(|link| link.lane() == Lane::Collective);
                Awaited::Collective(call, peers.map(|link| link.peer() as u32).collect())
            }
            // An awaited request may be held back by earlier ones.
            _ if needed.is_empty() => Awaited::Messages(all.iter().map(|it| it.1).collect()),
            _ => Awaited::Messages(needed),
        };
        let lasts = !matches!(&on, Awaited::Messages(all) if all.is_empty());
        let messages = all.into_iter().map(|(_, message, posted)| (message, posted)).collect();
        let counted = self.shared.counters.waited();
        let note =
            WaitNote { since, noted, counted, lasts, has_failed: false, waiter, on, messages };
        self.shared.member.activity.notes().wait = Some(note);
    }

    /// The wait that has been noted, if any, ends in a failure.
    pub(super) fn note_failure(&self) {
        if self.detector.has_note {
            let wait = &mut self.shared.member.activity.notes().wait;
            wait.iter_mut().for_each(|note| note.has_failed = true);
        }
    }

    /// Something has moved, after a wait that may have been noted.
    #[inline]
    pub fn end_wait(&mut self) {
        if self.detector.has_note {
            self.withdraw_note();
        }
    }

    /// Messages that move do not end the wait of a collective.
    #[cold]
    fn withdraw_note(&mut self) {
        if self.current.is_none() || self.stalled_since.is_none() {
            self.detector.has_note = false;
            self.shared.member.activity.notes().wait.iter_mut().for_each(|note| note.lasts = false);
        }
    }
}
