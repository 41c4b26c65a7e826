//! When a wait is looked into, and what comes of it.

use super::causes::{Cause, disagreement, hopeless, is_cut_off, stranded};
use super::situation::Situation;
use super::survey::{Absence, Survey, probe, probe_beside_the_dead, probe_beside_the_silent};
use crate::wire::Fingerprint;
use std::time::{Duration, Instant};

/// A wait is first looked into after this long, and then this often.
const FIRST_LOOK: Duration = Duration::from_millis(50);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Before it names the absent, a rank asks around for this long.
const SURVEY_TIME: Duration = Duration::from_millis(500);
/// The same when another thread asks: long enough for two beats of a running rank's pulse.
const INQUIRY_TIME: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// Look again then.
    Wait(Instant),
    /// This peer made another call, which may have been forgotten.
    Mismatch(usize, Option<Fingerprint>),
    /// The wait cannot end. The list has the messages that cannot finish, by their peers.
    Hopeless(Cause, Vec<(Option<usize>, Cause)>),
    /// It is time to warn, or if `is_over` to give up.
    Late { absent: Vec<Absence>, is_over: bool },
}

pub struct Inspection {
    pub verdict: Verdict,
    /// Whether the rank should show on its status block that it is running.
    pub beats: bool,
    /// The absent ranks, for the thread that asked.
    pub answer: Option<Vec<usize>>,
}

/// What is known of one wait.
struct WaitState {
    since: Instant,
    is_timed: Option<bool>,
    next_look: Instant,
    next_warning: Option<Instant>,
    looks: usize,
    /// Since when the wait has seemed hopeless.
    doubt: Option<Instant>,
    survey: Option<Survey>,
    /// The survey that was begun for another thread.
    inquiry: Option<Survey>,
}

#[derive(Default)]
pub struct Detector {
    warn_interval: Option<Duration>,
    /// Whether there have been events since the last inspection.
    pub has_events: bool,
    wait: Option<WaitState>,
    /// Since when work has waited for a peer that is gone or has failed, whatever else has moved.
    cut_off_since: Option<Instant>,
}

fn after(start: Instant, time: Option<Duration>) -> Option<Instant> {
    start.checked_add(time?)
}

impl Detector {
    pub fn new(warn_interval: Option<Duration>) -> Self {
        Self { warn_interval, ..Self::default() }
    }

    /// Looks into a wait that began at `since`.
    pub fn inspect(&mut self, it: &Situation, since: Instant) -> Inspection {
        self.wait.take_if(|wait| wait.since != since);
        // Other traffic may end every wait before its first look.
        if self.wait.is_none() {
            let is_cut_off = is_cut_off(it);
            self.cut_off_since = is_cut_off.then(|| self.cut_off_since.unwrap_or(it.now));
            self.has_events |= is_cut_off;
        }
        let wait = self.wait.get_or_insert_with(|| WaitState {
            since,
            is_timed: None,
            next_look: since + FIRST_LOOK,
            next_warning: after(since, self.warn_interval),
            looks: 0,
            doubt: self.cut_off_since,
            survey: None,
            inquiry: None,
        });
        let is_due = it.now >= wait.next_look;
        let is_fresh = std::mem::take(&mut self.has_events) || is_due;
        if let Some(verdict) = is_fresh.then(|| wait.find_cause(it)).flatten() {
            return Inspection { verdict, beats: false, answer: None };
        }
        if is_due {
            wait.look(it);
        }
        Inspection {
            answer: wait.answer(it),
            verdict: wait.check_time(it, self.warn_interval),
            beats: is_due,
        }
    }
}

impl WaitState {
    fn find_cause(&mut self, it: &Situation) -> Option<Verdict> {
        if let Some((peer, theirs)) = disagreement(it) {
            return Some(Verdict::Mismatch(peer, theirs));
        }
        let Some((cause, grace)) = hopeless(it) else {
            self.doubt = None;
            return None;
        };
        let cause = if it.health.has_failed() { Cause::Failure } else { cause };
        (it.now >= *self.doubt.get_or_insert(it.now) + grace)
            .then(|| Verdict::Hopeless(cause, stranded(it)))
    }

    fn look(&mut self, it: &Situation) {
        (self.next_look, self.looks) = (it.now + LOOK_EVERY, self.looks + 1);
        probe(it, self.looks);
        if self.doubt.is_some() {
            probe_beside_the_dead(it);
        }
        if self.survey.is_some() {
            probe_beside_the_silent(it);
        }
    }

    fn answer(&mut self, it: &Situation) -> Option<Vec<usize>> {
        let survey = self.inquiry.take().filter(|_| it.is_asked);
        match survey.or_else(|| it.is_asked.then(|| Survey::begin(it)))? {
            survey if it.now >= survey.began + INQUIRY_TIME => {
                Some(survey.absent(it).iter().map(|absence| absence.rank).collect())
            }
            survey => {
                self.inquiry = Some(survey);
                None
            }
        }
    }

    fn check_time(&mut self, it: &Situation, warn_interval: Option<Duration>) -> Verdict {
        let (now, since) = (it.now, self.since);
        if it.timeout.is_some_and(|timeout| now >= since + FIRST_LOOK.min(timeout / 2)) {
            self.is_timed.get_or_insert_with(|| it.work.is_timed());
        }
        let deadline = after(since, it.timeout.filter(|_| self.is_timed != Some(false)));
        let report_at = [self.next_warning, deadline].into_iter().flatten().min();
        let survey_time = report_at.map_or(SURVEY_TIME, |at| SURVEY_TIME.min((at - since) / 2));
        let survey_at = report_at.map(|at| at - survey_time);
        if survey_at.is_some_and(|at| now >= at) && self.survey.is_none() {
            self.survey = Some(Survey::begin(it));
        }
        // If this rank was held up itself, the others still get their time to answer.
        let report_at =
            report_at.max(self.survey.as_ref().map(|survey| survey.began + survey_time / 2));
        if let Some(survey) = self.survey.take_if(|_| report_at.is_some_and(|at| now >= at)) {
            let is_over = deadline.is_some_and(|at| now >= at);
            self.next_warning = after(now, warn_interval);
            return Verdict::Late { absent: survey.absent(it), is_over };
        }
        let coming = [report_at, survey_at.filter(|_| self.survey.is_none())];
        Verdict::Wait(coming.into_iter().flatten().fold(self.next_look, Instant::min))
    }
}
