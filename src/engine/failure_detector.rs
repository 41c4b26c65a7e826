//! Decides when a wait can never end, and says who is late while it still can.

mod causes;
mod survey;

use super::endpoints::Endpoints;
use super::explain;
use super::inquiry::INQUIRY_TIME;
use super::shared::SharedState;
use crate::control::Events;
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::wire::{Departure, Fingerprint};
use causes::{disagreement, hopeless, is_cut_off, stranded};
use std::time::{Duration, Instant};
use survey::{Survey, absent, probe, probe_beside_the_dead, probe_beside_the_silent, survey};

pub use causes::known_failure;

/// A wait is first looked into after this long, and then this often.
const FIRST_LOOK: Duration = Duration::from_millis(50);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Before it names the absent, a rank asks around for this long.
const SURVEY_TIME: Duration = Duration::from_millis(500);

/// What is known of one wait.
struct WaitState {
    since: Instant,
    /// Whether the timeout applies. Finding out takes a look at every message, so it is put off.
    is_timed: Option<bool>,
    next_look: Instant,
    next_warning: Option<Instant>,
    looks: usize,
    /// Since when the wait has seemed hopeless.
    doubt: Option<Instant>,
    survey: Option<Survey>,
    /// When to tell another thread who is absent, and the survey that was begun for that.
    inquiry: Option<(Instant, Survey)>,
}

#[derive(Default)]
pub struct FailureDetector {
    pub spins: u32,
    warn_interval: Option<Duration>,
    /// The first collective that is known to be unable to finish.
    pub doomed_from: u64,
    /// Whether some rank has announced a failure that stops sends and receives too.
    pub notified: bool,
    /// Whether events have been read since the last inspection.
    fresh: bool,
    wait_state: Option<WaitState>,
    /// Since when work has waited for a peer that is gone or has failed, whatever else has moved.
    cut_off_since: Option<Instant>,
    /// The messages that the last inspection gave up on, by their peers.
    pub stranded: Vec<(Option<usize>, Error)>,
}

impl FailureDetector {
    pub fn new(spins: u32, warn_interval: Option<Duration>) -> Self {
        Self { spins, warn_interval, doomed_from: u64::MAX, ..Self::default() }
    }

    pub fn learn(&mut self, shared: &SharedState, events: &Events) {
        self.fresh = true;
        self.notified = events.failure.is_some() && events.stops_every_call();
        let unfinished =
            events.gone.iter().filter(|(_, how)| how.is_death()).filter_map(|(rank, how)| {
                match shared.member.status_block_of(*rank) {
                    Some(status_block) => Some(status_block.completed().saturating_add(1)),
                    // What a silent host had sent may never arrive.
                    None => matches!(how, Departure::Unreachable(_)).then_some(0),
                }
            });
        self.doomed_from = unfinished
            .chain(events.failure.as_ref().map(|failure| failure.0))
            .min()
            .unwrap_or(u64::MAX);
    }

    /// Looks into a wait that began at `since`. Gives the time to look again, or why to give up.
    pub fn inspect(
        &mut self,
        shared: &SharedState,
        call: Option<Fingerprint>,
        endpoints: &Endpoints,
        since: Instant,
        is_timed: impl FnOnce() -> bool,
    ) -> Result<Instant> {
        self.stranded.clear();
        let now = Instant::now();
        let after = |start: Instant, time: Option<Duration>| start.checked_add(time?);
        self.wait_state.take_if(|wait_state| wait_state.since != since);
        // Other traffic may end every wait before its first look.
        if self.wait_state.is_none() {
            let is_cut_off = is_cut_off(shared, endpoints);
            self.cut_off_since = is_cut_off.then(|| self.cut_off_since.unwrap_or(now));
            self.fresh |= is_cut_off;
        }
        let wait_state = self.wait_state.get_or_insert_with(|| WaitState {
            since,
            is_timed: None,
            next_look: since + FIRST_LOOK,
            next_warning: after(since, self.warn_interval),
            looks: 0,
            doubt: self.cut_off_since,
            survey: None,
            inquiry: None,
        });
        let timeout = shared.timeout();
        if timeout.is_some_and(|timeout| now >= since + FIRST_LOOK.min(timeout / 2)) {
            wait_state.is_timed.get_or_insert_with(is_timed);
        }
        let deadline = after(since, timeout.filter(|_| wait_state.is_timed != Some(false)));
        let due = now >= wait_state.next_look;
        if std::mem::take(&mut self.fresh) || due {
            if let Some(mismatch) = call.and_then(|call| disagreement(shared, call, endpoints)) {
                return Err(mismatch);
            }
            match hopeless(shared, call, endpoints) {
                Some((error, grace)) if now >= *wait_state.doubt.get_or_insert(now) + grace => {
                    self.stranded = stranded(shared, endpoints);
                    return Err(known_failure(shared, call).unwrap_or(error));
                }
                Some(_) => {}
                None => wait_state.doubt = None,
            }
        }
        if !shared.inquiry.is_open() {
            wait_state.inquiry = None;
        } else if let Some((_, survey)) = wait_state.inquiry.take_if(|inquiry| now >= inquiry.0) {
            let absent = absent(shared, call, endpoints, &survey);
            shared.inquiry.answer(absent.iter().map(|absence| absence.rank).collect());
        } else if wait_state.inquiry.is_none() {
            wait_state.inquiry = Some((now + INQUIRY_TIME, survey(shared, call, endpoints)));
        }
        let report_at = [wait_state.next_warning, deadline].into_iter().flatten().min();
        let survey_time = report_at.map_or(SURVEY_TIME, |at| SURVEY_TIME.min((at - since) / 2));
        let survey_at = report_at.map(|at| at - survey_time);
        if survey_at.is_some_and(|at| now >= at) && wait_state.survey.is_none() {
            wait_state.survey = Some(survey(shared, call, endpoints));
        }
        // If this rank was held up itself, the others still get their time to answer.
        let answered_at = wait_state.survey.as_ref().map(|survey| survey.began + survey_time / 2);
        let report_at = report_at.max(answered_at);
        if let Some(survey) = wait_state.survey.take_if(|_| report_at.is_some_and(|at| now >= at)) {
            let absent = absent(shared, call, endpoints, &survey);
            let late = explain::lateness(shared, call, &endpoints.waits, now - since, &absent);
            if deadline.is_some_and(|at| now >= at) {
                return Err(late);
            }
            emit!(Warn, "{late}");
            wait_state.next_warning = after(now, self.warn_interval);
            return Ok(now);
        }
        if due {
            wait_state.next_look = now + LOOK_EVERY;
            wait_state.looks += 1;
            shared.member.status_block().beat();
            probe(shared, endpoints, wait_state.looks);
            if wait_state.doubt.is_some() {
                probe_beside_the_dead(shared);
            }
            if wait_state.survey.is_some() {
                probe_beside_the_silent(shared, call, endpoints);
            }
        }
        let coming = [report_at, survey_at.filter(|_| wait_state.survey.is_none())];
        Ok(coming.into_iter().flatten().fold(wait_state.next_look, Instant::min))
    }
}
