//! Finds the calls that a rank has long been in, for its statistics and its timeline.
//!
//! A healthy call reads no clock. So a call is timed from the start of its wait, or else from when
//! it was first seen from here.

use crate::control::RankState;
use crate::stats::Unfinished;
use crate::wire::status::{Awaited, Transfer, Waiter};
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
        now: Instant,
        is_last: bool,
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

        // Unless its wait lasts, a message may have finished since the note was made.
        let until = note.as_ref().and_then(|note| match has_ended {
            true => note.has_failed.then_some(note.noted),
            false if note.lasts => Some(now),
            false => (!is_last && now < note.noted + FRESH).then_some(note.noted),
        });
        if let Some((note, until)) = note.zip(until) {
            let is_still = matches!(note.on, Awaited::Messages(_));
            for (message, posted) in note.messages.into_iter().take(MOST_MESSAGES) {
                let since = if is_still { posted.min(note.since) } else { posted };
                let name = if message.is_send { "send" } else { "recv" };
                add(name, [since, until], None, Some(message));
            }
        }
        agreement.into_iter().for_each(|(name, since)| add(name, [since, now], None, None));
        (found, !has_ended || agreement.is_some())
    }
}
