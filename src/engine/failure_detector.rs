//! Tells the control plane's failure detector what the engine waits for, and words its verdicts.

use super::endpoints::Endpoints;
use super::explain;
use super::shared::SharedState;
use crate::control::Events;
use crate::control::detector::{Cause, Detector, Situation, Verdict, Work};
use crate::control::protocol::Health;
use crate::error::{Error, ErrorKind, Result};
use crate::logging::emit;
use crate::transport::{LinkId, LinkState, Wait};
use crate::wire::{Departure, Fingerprint, Header, Lane};
use std::time::{Duration, Instant};

/// A failure that another rank has announced, or else a death.
pub fn known_failure(shared: &SharedState, call: Option<Fingerprint>) -> Option<Error> {
    let has_timeout = shared.timeout().is_some();
    let events = shared.member.events();
    if let Some((_, error)) = &events.failure {
        // Only a user who set a timeout expects its result code.
        let unasked = error.kind() == ErrorKind::Timeout && !has_timeout;
        return Some(if unasked {
            error.clone().with_kind(ErrorKind::Remote)
        } else {
            error.clone()
        });
    }
    let dead = events.dead();
    (!dead.is_empty()).then(|| explain::departure(shared, call, &dead))
}

struct Stuck<'a> {
    endpoints: &'a Endpoints,
    call: Option<Fingerprint>,
    is_timed: &'a dyn Fn() -> bool,
}

impl Work for Stuck<'_> {
    fn waits(&self) -> &[Wait] {
        &self.endpoints.waits
    }

    fn state(&self, wait: &Wait) -> LinkState {
        self.endpoints.links.state(wait.link, wait.reading)
    }

    fn is_through_with(&self, rank: usize) -> bool {
        let reached = |header: Option<Header>| {
            header
                .zip(self.call)
                .is_some_and(|(header, call)| Fingerprint(header).sequence() >= call.sequence())
        };
        let [sent, received] =
            self.endpoints.links.last_frames(LinkId::new(rank, Lane::Collective));
        reached(received) || (reached(sent) && !self.endpoints.has_ticks_left)
    }

    fn is_timed(&self) -> bool {
        (self.is_timed)()
    }
}

#[derive(Default)]
pub struct FailureDetector {
    detector: Detector,
    /// The events, as they were last read.
    health: Health,
    fails_on_need: bool,
    /// The first collective that is known to be unable to finish.
    pub doomed_from: u64,
    /// Whether some rank has announced a failure that stops sends and receives too.
    pub notified: bool,
    /// The messages that the last inspection gave up on, by their peers.
    pub stranded: Vec<(Option<usize>, Error)>,
    /// When a wait was last noted for queries, and whether that note stands.
    pub noted: Option<Instant>,
    pub has_note: bool,
    warn_interval: Option<Duration>,
    /// The start of the wait that has been warned of, and lacks the job's verdict.
    lacks_verdict: Option<Instant>,
}

impl FailureDetector {
    pub fn new(warn_interval: Option<Duration>) -> Self {
        let detector = Detector::new(warn_interval);
        Self { detector, warn_interval, doomed_from: u64::MAX, ..Self::default() }
    }

    pub fn learn(&mut self, shared: &SharedState, events: &Events) {
        self.health.clone_from(&events.health);
        (self.detector.has_events, self.fails_on_need) = (true, events.fails_on_need);
        self.notified = events.failure.is_some() && events.stops_every_call();
        let unfinished = events.dead().into_iter().filter_map(|(rank, how)| {
            match shared.member.status_block_of(rank) {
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
        is_timed: impl Fn() -> bool,
    ) -> Result<Instant> {
        let (member, now) = (&shared.member, Instant::now());
        let situation = Situation {
            now,
            rank: member.rank_table.rank,
            call,
            timeout: shared.timeout(),
            fails_on_need: self.fails_on_need,
            is_asked: shared.inquiry.is_open(),
            health: &self.health,
            work: &Stuck { endpoints, call, is_timed: &is_timed },
            peers: member,
        };
        let inspection = self.detector.inspect(&situation, since);
        if inspection.beats {
            member.status_block().beat();
            if self.lacks_verdict == Some(since)
                && let Some(verdict) = member.take_verdict()
            {
                verdict.inspect(|verdict| emit!(Warn, "{verdict}"));
                self.lacks_verdict = None;
            }
        }
        inspection.answer.into_iter().for_each(|absent| shared.inquiry.answer(absent));
        let word = |cause, call| match cause {
            Cause::Gone(rank, how) => explain::departure(shared, call, &[(rank, how)]),
            Cause::Failure => known_failure(shared, call).expect("a failure is never forgotten"),
        };
        self.stranded.clear();
        match inspection.verdict {
            Verdict::Wait(until) => Ok(until),
            Verdict::Mismatch(peer, theirs) => {
                Err(explain::call_mismatch(shared, peer, call.expect("only calls differ"), theirs))
            }
            Verdict::Hopeless(cause, stranded) => {
                self.stranded
                    .extend(stranded.into_iter().map(|(peer, cause)| (peer, word(cause, None))));
                Err(word(cause, call))
            }
            Verdict::Late { absent, is_over } => {
                let late = explain::lateness(shared, call, &endpoints.waits, now - since, &absent);
                if is_over {
                    return Err(late);
                }
                emit!(Warn, "{late}");
                // The last verdict is logged first, however short the interval is.
                if self.lacks_verdict.replace(since) == Some(since) {
                    member.take_verdict().flatten().inspect(|verdict| emit!(Warn, "{verdict}"));
                }
                member.want_verdict(self.warn_interval.unwrap_or_default());
                Ok(now)
            }
        }
    }
}
