//! Decides when a wait can never end, and says who is late while it still can.
//!
//! A rank that has gone away does not fail the calls that it had done its part of. So a call fails
//! only when it is shown to need something that will not come.

use super::endpoints::{Endpoints, Wait};
use super::explain::{self, Absence};
use super::inquiry::INQUIRY_TIME;
use super::shared::SharedState;
use crate::control::Events;
use crate::error::{Error, ErrorKind, Result};
use crate::logging::emit;
use crate::transport::LinkId;
use crate::transport::shm::StatusBlock;
use crate::types::Routine;
use crate::wire::{Departure, Fingerprint, Header, Lane, Report};
use std::time::{Duration, Instant};

/// A wait is first looked into after this long, and then this often.
const FIRST_LOOK: Duration = Duration::from_millis(50);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A rank that left may have done so over another's fault. The notice of that has this long to come.
const GRACE: Duration = Duration::from_millis(250);
/// After a death, a connection or a rank that stays silent for this long is given up on.
const LONG_GRACE: Duration = Duration::from_millis(750);
/// Before it names the absent, a rank asks around for this long, among at most so many.
const SURVEY_TIME: Duration = Duration::from_millis(500);
const SURVEY_RANKS: usize = 256;
/// How many peers a routine look asks after.
const PROBES: usize = 4;

/// What is known of one wait.
struct WaitState {
    since: Instant,
    /// Whether the timeout applies.
    is_timed: bool,
    next_look: Instant,
    next_warning: Option<Instant>,
    looks: usize,
    /// Since when the wait has seemed hopeless.
    doubt: Option<Instant>,
    survey: Option<Survey>,
    /// When to tell another thread who is absent, and the survey that was begun for that.
    inquiry: Option<(Instant, Survey)>,
}

/// The asking around that comes before a warning.
struct Survey {
    began: Instant,
    /// The pulse of each rank in shared memory then.
    pulses: Vec<Option<u32>>,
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
            is_timed: is_timed(),
            next_look: since + FIRST_LOOK,
            next_warning: after(since, self.warn_interval),
            looks: 0,
            doubt: self.cut_off_since,
            survey: None,
            inquiry: None,
        });
        let deadline = after(since, shared.timeout().filter(|_| wait_state.is_timed));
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

fn has_entered(report: &Report, call: Fingerprint) -> bool {
    report.calls.last().is_some_and(|last| last.sequence() >= call.sequence())
}

/// Finds a peer that is waited for and made another call under this number.
fn disagreement(shared: &SharedState, call: Fingerprint, endpoints: &Endpoints) -> Option<Error> {
    endpoints.waits.iter().filter(|wait| wait.link.lane() == Lane::Collective).find_map(|wait| {
        let peer = wait.link.peer();
        let report = shared.member.report_of(peer)?;
        // Over a connection, its frames may still be on their way.
        let drained = wait.reading && endpoints.links.live_socket(wait.link, true).is_none();
        match report.calls.iter().find(|theirs| theirs.sequence() == call.sequence()) {
            Some(theirs) => (!theirs.agrees(call))
                .then(|| explain::call_mismatch(shared, peer, call, Some(*theirs))),
            None => (drained && report.completed > call.sequence())
                .then(|| explain::call_mismatch(shared, peer, call, None)),
        }
    })
}

/// The peer of `wait`, and how it went, if nothing more can come from it.
fn lost(
    shared: &SharedState,
    endpoints: &Endpoints,
    gone: &[(usize, Departure)],
    wait: &Wait,
) -> Option<(usize, Departure)> {
    let peer = wait.link.peer();
    let heard = gone.iter().find(|(rank, _)| *rank == peer).map(|(_, how)| how.clone());
    let how = heard.or_else(|| shared.member.status_block_of(peer)?.departure());
    match (how, endpoints.links.ended(wait.link, wait.reading)) {
        // The kernel still delivers what a rank had sent, and closes the connection after it.
        (
            Some(Departure::Left | Departure::Aborted | Departure::Died | Departure::Missing(_)),
            None,
        ) if wait.reading && endpoints.links.live_socket(wait.link, true).is_some() => None,
        (Some(how), _) => Some((peer, how)),
        (None, why) => why.map(|why| (peer, Departure::Unreachable(why.into()))),
    }
}

/// A peer's failure dooms the collectives that it had not finished, but only its own messages.
fn has_failed(shared: &SharedState, wait: &Wait) -> bool {
    wait.link.lane() == Lane::Message
        && shared.member.report_of(wait.link.peer()).is_some_and(|peer| peer.has_failed)
}

fn is_cut_off(shared: &SharedState, endpoints: &Endpoints) -> bool {
    let (gone, has_failure) = {
        let events = shared.member.events();
        (events.gone.clone(), events.failure.is_some())
    };
    let mut needed = endpoints.waits.iter().filter(|wait| !wait.optional);
    needed.any(|wait| {
        lost(shared, endpoints, &gone, wait).is_some() || (has_failure && has_failed(shared, wait))
    })
}

/// For a hopeless wait: the peers whose messages cannot finish, each with why. `None` stands for the
/// receives from any rank.
fn stranded(shared: &SharedState, endpoints: &Endpoints) -> Vec<(Option<usize>, Error)> {
    let gone = shared.member.events().gone.clone();
    let why = |wait: &Wait| match lost(shared, endpoints, &gone, wait) {
        Some(culprit) => Some(explain::departure(shared, None, &[culprit])),
        None if shared.member.report_of(wait.link.peer())?.has_failed => {
            known_failure(shared, None)
        }
        None => None,
    };
    let waits = || endpoints.waits.iter().filter(|wait| wait.link.lane() == Lane::Message);
    let needed = || waits().filter(|wait| !wait.optional);
    let mut found: Vec<_> =
        needed().filter_map(|wait| Some((Some(wait.link.peer()), why(wait)?))).collect();
    if found.is_empty() {
        // A dead rank's child may be holding its connection open.
        let is_needed = |rank: usize| needed().any(|wait| wait.link.peer() == rank);
        let dead = gone.iter().filter(|(rank, how)| how.is_death() && is_needed(*rank));
        found.extend(dead.map(|dead| {
            (Some(dead.0), explain::departure(shared, None, std::slice::from_ref(dead)))
        }));
    }
    if needed().next().is_none() {
        let all = waits().map(why).collect::<Option<Vec<_>>>();
        found.extend(all.and_then(|mut errors| Some((None, errors.pop()?))));
    }
    found
}

/// Why the wait cannot end, and for how long that must stay so before it is believed.
fn hopeless(
    shared: &SharedState,
    call: Option<Fingerprint>,
    endpoints: &Endpoints,
) -> Option<(Error, Duration)> {
    let (gone, on_need) = {
        let events = shared.member.events();
        (events.gone.clone(), events.fails_on_need)
    };
    let lost = |wait: &Wait| lost(shared, endpoints, &gone, wait);
    let (optional, needed): (Vec<&Wait>, Vec<&Wait>) =
        endpoints.waits.iter().partition(|wait| wait.optional);
    let all_sources = || {
        optional
            .iter()
            .map(|wait| lost(wait))
            .collect::<Option<Vec<_>>>()
            .filter(|_| needed.is_empty())?
            .pop()
    };
    if let Some(culprit) = needed.iter().find_map(|wait| lost(wait)).or_else(all_sources) {
        let certain = gone.iter().any(|(rank, how)| *rank == culprit.0 && how.is_death());
        return Some((
            explain::departure(shared, call, &[culprit]),
            if certain { Duration::ZERO } else { GRACE },
        ));
    }
    let has_failed = |wait: &&Wait| has_failed(shared, wait);
    let is_over = |wait: &&Wait| has_failed(wait) || lost(wait).is_some();
    if needed.iter().any(has_failed)
        || (needed.is_empty() && !optional.is_empty() && optional.iter().all(is_over))
    {
        return known_failure(shared, call).zip(Some(GRACE));
    }
    let mut dead = gone.iter().filter(|(_, how)| how.is_death()).map(|gone| gone.0).peekable();
    dead.peek()?;
    // After a death, messages between the living get the grace and no more. A collective that no
    // rank can finish before all have entered it is lost if one has not. So is any other, unless
    // the dead were seen to do their part.
    let call_in_doubt = call.filter(|call| {
        needs_all(*call)
            || !(on_need || dead.all(|rank| has_done_its_part(shared, *call, endpoints, rank)))
    });
    let stuck = endpoints.waits.iter().any(|wait| match (wait.link.lane(), call_in_doubt) {
        (Lane::Message, _) => !on_need,
        (Lane::Collective, Some(call)) => shared
            .member
            .report_of(wait.link.peer())
            .is_some_and(|report| !has_entered(&report, call)),
        (Lane::Collective, None) => false,
    });
    // A dead rank's connection that does not close is held by its child, and a rank that does not
    // answer may never enter the call.
    let silent = endpoints.waits.iter().filter(|wait| !wait.optional).any(|wait| {
        let peer = wait.link.peer();
        gone.iter().any(|(rank, how)| *rank == peer && how.is_death())
            || (call_in_doubt.is_some()
                && shared.member.report_of(peer).is_none()
                && shared.member.is_silent(peer, Duration::ZERO))
    });
    let grace = if stuck { Some(GRACE) } else { silent.then_some(LONG_GRACE) };
    known_failure(shared, call).zip(grace)
}

fn needs_all(call: Fingerprint) -> bool {
    use Routine::*;
    matches!(
        call.routine(),
        Some(AllReduce | AllGather | ReduceScatter | AllToAll | Barrier | Split)
            | Some(AllGatherV | ReduceScatterV | AllToAllV)
            | Some(BroadcastBytes | AllGatherBytes | SparseAllToAll | MergeStats)
    )
}

/// Whether a dead rank is known to have finished `call`, or all of it that passes through this rank.
fn has_done_its_part(
    shared: &SharedState,
    call: Fingerprint,
    endpoints: &Endpoints,
    rank: usize,
) -> bool {
    let reached = |header: Option<Header>| {
        header.is_some_and(|header| Fingerprint(header).sequence() >= call.sequence())
    };
    let [sent, received] = endpoints.links.last_frames(LinkId::new(rank, Lane::Collective));
    shared.member.report_of(rank).is_some_and(|report| report.completed >= call.sequence())
        || reached(received)
        || (reached(sent) && !endpoints.has_ticks_left)
}

/// The ranks on a dead one's host can read on its status block how far it came.
fn probe_beside_the_dead(shared: &SharedState) {
    let gone = shared.member.events().gone.clone();
    let remote = |(rank, how): &&(usize, Departure)| {
        how.is_death() && shared.member.status_block_of(*rank).is_none()
    };
    for (rank, _) in gone.iter().filter(remote).take(explain::MOST_NAMED) {
        shared.member.probe_beside(*rank, |other| gone.iter().any(|gone| gone.0 == other));
    }
}

/// Asks after a few of the peers that are waited for, in turn. A status block tells all but a
/// death, and deaths are passed on, so a peer that has one is asked only in case that notice was
/// lost.
fn probe(shared: &SharedState, endpoints: &Endpoints, looks: usize) {
    let peers = endpoints.waits.iter().map(|wait| wait.link.peer());
    let remote: Vec<_> =
        peers.clone().filter(|peer| shared.member.status_block_of(*peer).is_none()).collect();
    let turn = remote
        .iter()
        .cycle()
        .skip(looks * PROBES % remote.len().max(1))
        .take(PROBES.min(remote.len()));
    let lowest = peers.min().filter(|_| looks.is_multiple_of(5));
    turn.copied().chain(lowest).for_each(|peer| shared.member.probe(peer));
}

/// The ranks that may be the cause of a wait, those that are waited for first.
fn suspects(shared: &SharedState, call: Option<Fingerprint>, endpoints: &Endpoints) -> Vec<usize> {
    let rank_table = &shared.member.rank_table;
    let everyone = 0..if call.is_some() { rank_table.members.len() } else { 0 };
    let mut seen = std::collections::HashSet::from([rank_table.rank]);
    let all = endpoints
        .waits
        .iter()
        .map(|wait| wait.link.peer())
        .chain(everyone)
        .filter(|rank| seen.insert(*rank));
    let mut asked = 0..SURVEY_RANKS;
    all.filter(|rank| rank_table.local_ranks[*rank].is_some() || asked.next().is_some()).collect()
}

/// A status block does not show whether a rank that is late has been stopped, so some of those are
/// asked.
fn survey(shared: &SharedState, call: Option<Fingerprint>, endpoints: &Endpoints) -> Survey {
    let member = &shared.member;
    let mut named = 0..explain::MOST_NAMED;
    for rank in suspects(shared, call, endpoints) {
        let is_late = |status_block: &StatusBlock| {
            call.is_none_or(|call| !has_entered(&status_block.report(), call))
        };
        if member
            .status_block_of(rank)
            .is_none_or(|status_block| is_late(status_block) && named.next().is_some())
        {
            member.probe(rank);
        }
    }
    let ranks = 0..member.rank_table.members.len();
    let pulses = ranks.map(|rank| member.status_block_of(rank).map(StatusBlock::pulse)).collect();
    Survey { began: Instant::now(), pulses }
}

fn probe_beside_the_silent(shared: &SharedState, call: Option<Fingerprint>, endpoints: &Endpoints) {
    let member = &shared.member;
    let is_silent = |rank: usize| member.is_silent(rank, LOOK_EVERY / 2);
    let remote = suspects(shared, call, endpoints)
        .into_iter()
        .filter(|rank| member.status_block_of(*rank).is_none());
    for rank in remote.filter(|rank| is_silent(*rank)).take(explain::MOST_NAMED) {
        member.probe_beside(rank, is_silent);
    }
}

/// The ranks that have not made the call; failing those, the ones that have stopped in it; failing
/// those too, the ones that are waited for.
fn absent(
    shared: &SharedState,
    call: Option<Fingerprint>,
    endpoints: &Endpoints,
    Survey { began, pulses }: &Survey,
) -> Vec<Absence> {
    let member = &shared.member;
    let (mut late, mut stalled, mut awaited) = (Vec::new(), Vec::new(), Vec::new());
    for rank in suspects(shared, call, endpoints) {
        let report = member.report_of(rank);
        let last_call = report.as_ref().and_then(|report| report.calls.last().copied());
        let pulse = member.status_block_of(rank).map(|status_block| status_block.pulse());
        let silent = member.is_silent(rank, began.elapsed());
        let (entered, finished) = match (call, &report) {
            (Some(call), Some(report)) => {
                (has_entered(report, call), report.completed >= call.sequence())
            }
            _ => (!silent, true),
        };
        let absence = |silent| Absence { rank, last_call, silent, known: report.is_some() };
        if !entered {
            late.push(absence(silent));
        } else if !finished && (silent || (pulse.is_some() && pulses.get(rank) == Some(&pulse))) {
            stalled.push(absence(true));
        } else if endpoints.waits.iter().any(|wait| wait.link.peer() == rank) {
            awaited.push(absence(silent));
        }
    }
    let mut absent =
        [late, stalled, awaited].into_iter().find(|list| !list.is_empty()).unwrap_or_default();
    absent.sort_by_key(|absence| absence.rank);
    absent
}
