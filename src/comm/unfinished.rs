//! Finds the calls that a rank has long been in, for its statistics and its timeline.
//!
//! A healthy call reads no clock. So a call is timed from the start of its wait, or else from when
//! it was first seen from here.

use crate::control::RankState;
use crate::stats::{Counters, Unfinished};
use crate::wire::status::{Awaited, Transfer, Waiter};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A call is shown once it has lasted this long.
const LONG: Duration = Duration::from_secs(1);
/// A message that moves is among those of a note that is at most this old.
const FRESH: Duration = Duration::from_millis(500);
const MOST_MESSAGES: usize = 256;

#[derive(Default)]
pub(super) struct Sightings {
    /// The number of the collective that was running, and since when.
    collective: Option<(u64, Instant)>,
    /// The same for messages, with how many calls had finished. Another may be just like an earlier.
    messages: (u64, BTreeMap<Transfer, Instant>),
}

/// Whether all that the rank has unfinished is requests for messages which it pays no heed to.
pub(super) fn stands_by(rank: &RankState) -> bool {
    let notes = rank.activity.notes();
    let is_unheeded = notes.wait.as_ref().is_some_and(|note| {
        note.lasts && note.waiter == Waiter::Nobody && matches!(note.on, Awaited::Messages(_))
    });
    is_unheeded && notes.agreement.is_none()
}

impl Sightings {
    /// The calls, and whether they are still going on. After a failure none is.
    pub fn look(
        &mut self,
        rank: &RankState,
        counters: &Counters,
        now: Instant,
    ) -> (Vec<Unfinished>, bool) {
        let (note, agreement) = {
            let notes = rank.activity.notes();
            (notes.wait.clone(), notes.agreement)
        };
        let (report, mut found) = (rank.status_block().report(), Vec::new());
        let has_ended = report.has_failed || rank.status_block().departure().is_some();
        let mut add =
            |call: &str, [since, until]: [Instant; 2], sequence, message: Option<Transfer>| {
                let lasted = until.saturating_duration_since(since);
                found.extend((lasted >= LONG).then(|| Unfinished {
                    call: call.into(),
                    sequence,
                    peer: message.and_then(|it| it.peer),
                    tag: message.map(|it| it.tag),
                    nanoseconds: lasted.as_nanos() as u64,
                }));
            };

        if let Some(call) = report.calls.last().filter(|call| call.sequence() > report.completed) {
            let number = call.sequence();
            let is_its =
                |on: &Awaited| matches!(on, Awaited::Collective(it, _) if it.sequence() == number);
            let wait = note.as_ref().filter(|note| is_its(&note.on));
            let seen = self.collective.filter(|it| it.0 == number).map_or(now, |it| it.1);
            let since = wait.map_or(seen, |wait| wait.since.min(seen));
            self.collective = Some((number, since));
            let until = if has_ended { wait.map_or(since, |wait| wait.noted) } else { now };
            add(call.routine_name(), [since, until], Some(number), None);
        }

        let calls = counters.summary().0[0];
        let (calls_before, before) =
            std::mem::replace(&mut self.messages, (calls, BTreeMap::new()));
        if let Some(note) = note.filter(|it| !has_ended && (it.lasts || now < it.noted + FRESH)) {
            let is_still = note.lasts && matches!(note.on, Awaited::Messages(_));
            for (message, posted) in note.messages.into_iter().take(MOST_MESSAGES) {
                let seen = before.get(&message).copied().filter(|_| calls == calls_before);
                // Unless its wait lasts, a message may have finished since the note was made.
                let posted = posted.filter(|_| note.lasts || seen.is_some());
                let known = [seen, posted, is_still.then_some(note.since)];
                let since = known.into_iter().flatten().fold(now, Instant::min);
                self.messages.1.insert(message, since);
                add(
                    if message.is_send { "send" } else { "recv" },
                    [since, now],
                    None,
                    Some(message),
                );
            }
        }
        agreement.into_iter().for_each(|(name, since)| add(name, [since, now], None, None));
        (found, !has_ended || agreement.is_some())
    }
}
