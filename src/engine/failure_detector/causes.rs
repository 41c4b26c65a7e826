//! The reasons for which a wait can never end.
//!
//! A rank that has gone away does not fail the calls that it had done its part of. So a call fails
//! only when it is shown to need something that will not come.

use crate::engine::endpoints::{Endpoints, Wait};
use crate::engine::explain;
use crate::engine::shared::SharedState;
use crate::error::{Error, ErrorKind};
use crate::transport::{LinkId, LinkState};
use crate::types::Routine;
use crate::wire::{Departure, Fingerprint, Header, Lane, Report};
use std::time::Duration;

/// A rank that left may have done so over another's fault. The notice of that has this long to come.
const GRACE: Duration = Duration::from_millis(250);
/// After a death, a connection or a rank that stays silent for this long is given up on.
const LONG_GRACE: Duration = Duration::from_millis(750);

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

pub fn has_entered(report: &Report, call: Fingerprint) -> bool {
    report.calls.last().is_some_and(|last| last.sequence() >= call.sequence())
}

/// Finds a peer that is waited for and made another call under this number.
pub fn disagreement(
    shared: &SharedState,
    call: Fingerprint,
    endpoints: &Endpoints,
) -> Option<Error> {
    endpoints.waits.iter().filter(|wait| wait.link.lane() == Lane::Collective).find_map(|wait| {
        let peer = wait.link.peer();
        let report = shared.member.report_of(peer)?;
        // Over a connection, its frames may still be on their way.
        let drained = wait.reading && endpoints.links.state(wait.link, true) != LinkState::Open;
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
    match (how, endpoints.links.state(wait.link, wait.reading)) {
        // What a rank had sent still arrives.
        (
            Some(Departure::Left | Departure::Aborted | Departure::Died | Departure::Missing(_)),
            LinkState::Open,
        ) if wait.reading => None,
        (Some(how), _) => Some((peer, how)),
        (None, LinkState::Ended(why)) => Some((peer, Departure::Unreachable(why))),
        (None, _) => None,
    }
}

/// A peer's failure dooms the collectives that it had not finished, but only its own messages.
fn has_failed(shared: &SharedState, wait: &Wait) -> bool {
    wait.link.lane() == Lane::Message
        && shared.member.report_of(wait.link.peer()).is_some_and(|peer| peer.has_failed)
}

pub fn is_cut_off(shared: &SharedState, endpoints: &Endpoints) -> bool {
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
pub fn stranded(shared: &SharedState, endpoints: &Endpoints) -> Vec<(Option<usize>, Error)> {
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
pub fn hopeless(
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
