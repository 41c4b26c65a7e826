//! The reasons for which a wait can never end.
//!
//! A rank that has gone away does not fail the calls that it had done its part of. So a call fails
//! only when it is shown to need something that will not come.

use super::situation::{Situation, has_entered};
use crate::transport::{LinkState, Wait};
use crate::wire::{Departure, Fingerprint, Lane};
use std::time::Duration;

/// A rank that left may have done so over another's fault. The notice of that has this long to come.
const GRACE: Duration = Duration::from_millis(250);
/// After a death, a connection or a rank that stays silent for this long is given up on.
const LONG_GRACE: Duration = Duration::from_millis(750);

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Gone(usize, Departure),
    /// A failure that some rank has announced, or else the deaths that are known.
    Failure,
}

/// Finds a peer that is waited for and made another call under this number, and that call if it is
/// remembered.
pub fn disagreement(it: &Situation) -> Option<(usize, Option<Fingerprint>)> {
    let call = it.call?;
    it.work.waits().iter().filter(|wait| wait.link.lane() == Lane::Collective).find_map(|wait| {
        let peer = wait.link.peer();
        let report = it.peers.last_report(peer)?;
        // Over a connection, its frames may still be on their way.
        let is_drained = || wait.reading && it.work.state(wait) != LinkState::Open;
        match report.calls.iter().find(|theirs| theirs.sequence() == call.sequence()) {
            Some(theirs) => (!theirs.agrees(call)).then_some((peer, Some(*theirs))),
            None => (report.completed > call.sequence() && is_drained()).then_some((peer, None)),
        }
    })
}

/// How the peer of `wait` went, if nothing more can come from it.
fn lost(it: &Situation, wait: &Wait) -> Option<Cause> {
    let peer = wait.link.peer();
    let how = it.health.departure(peer).cloned().or_else(|| it.peers.departure(peer));
    match (how, it.work.state(wait)) {
        // What a rank had sent still arrives.
        (Some(how), LinkState::Open)
            if wait.reading && !matches!(how, Departure::Unreachable(_)) =>
        {
            None
        }
        (Some(how), _) => Some(Cause::Gone(peer, how)),
        (None, LinkState::Ended(why)) => Some(Cause::Gone(peer, Departure::Unreachable(why))),
        (None, _) => None,
    }
}

/// A peer's failure dooms the collectives that it had not finished, but only its own messages.
fn has_failed(it: &Situation, wait: &Wait) -> bool {
    wait.link.lane() == Lane::Message
        && it.peers.last_report(wait.link.peer()).is_some_and(|peer| peer.has_failed)
}

fn is_dead(it: &Situation, rank: usize) -> bool {
    it.health.departure(rank).is_some_and(Departure::is_death)
}

pub fn is_cut_off(it: &Situation) -> bool {
    let mut needed = it.work.waits().iter().filter(|wait| !wait.optional);
    needed.any(|wait| {
        lost(it, wait).is_some() || (it.health.failure.is_some() && has_failed(it, wait))
    })
}

/// For a hopeless wait: the peers whose messages cannot finish, each with why. `None` stands for the
/// receives from any rank.
pub fn stranded(it: &Situation) -> Vec<(Option<usize>, Cause)> {
    let failure =
        |wait: &Wait| (it.health.has_failed() && has_failed(it, wait)).then_some(Cause::Failure);
    let why = |wait: &Wait| lost(it, wait).or_else(|| failure(wait));
    let waits = || it.work.waits().iter().filter(|wait| wait.link.lane() == Lane::Message);
    let needed = || waits().filter(|wait| !wait.optional);
    let mut found =
        Vec::from_iter(needed().filter_map(|wait| Some((Some(wait.link.peer()), why(wait)?))));
    if found.is_empty() {
        // A dead rank's child may be holding its connection open.
        let dead = it
            .health
            .dead()
            .into_iter()
            .filter(|dead| needed().any(|wait| wait.link.peer() == dead.0));
        found.extend(dead.map(|(rank, how)| (Some(rank), Cause::Gone(rank, how))));
    }
    if needed().next().is_none() {
        let all = waits().map(why).collect::<Option<Vec<_>>>();
        found.extend(all.and_then(|mut causes| Some((None, causes.pop()?))));
    }
    found
}

/// Why the wait cannot end, and for how long that must stay so before it is believed.
pub fn hopeless(it: &Situation) -> Option<(Cause, Duration)> {
    let waits = it.work.waits();
    let (optional, needed): (Vec<&Wait>, Vec<&Wait>) = waits.iter().partition(|wait| wait.optional);
    let all_sources = || {
        let causes = optional.iter().map(|wait| lost(it, wait)).collect::<Option<Vec<_>>>();
        causes.filter(|_| needed.is_empty())?.pop()
    };
    if let Some(cause) = needed.iter().find_map(|wait| lost(it, wait)).or_else(all_sources) {
        let is_certain = matches!(cause, Cause::Gone(rank, _) if is_dead(it, rank));
        return Some((cause, if is_certain { Duration::ZERO } else { GRACE }));
    }
    let is_over = |wait: &&Wait| has_failed(it, wait) || lost(it, wait).is_some();
    if needed.iter().any(|wait| has_failed(it, wait))
        || (needed.is_empty() && !optional.is_empty() && optional.iter().all(is_over))
    {
        return it.health.has_failed().then_some((Cause::Failure, GRACE));
    }
    let dead = Some(it.health.dead()).filter(|dead| !dead.is_empty())?;
    // After a death, messages between the living get the grace and no more. A collective that no
    // rank can finish before all have entered it is lost if one has not. So is any other, unless
    // the dead were seen to do their part.
    let call_in_doubt = it.call.filter(|call| {
        let has_done_its_part = |&(rank, _): &(usize, Departure)| {
            it.peers.last_report(rank).is_some_and(|report| report.completed >= call.sequence())
                || it.work.is_through_with(rank)
        };
        call.needs_all() || !(it.fails_on_need || dead.iter().all(has_done_its_part))
    });
    let is_stuck = waits.iter().any(|wait| match (wait.link.lane(), call_in_doubt) {
        (Lane::Message, _) => !it.fails_on_need,
        (Lane::Collective, Some(call)) => {
            it.peers.last_report(wait.link.peer()).is_some_and(|report| !has_entered(&report, call))
        }
        (Lane::Collective, None) => false,
    });
    // A dead rank's connection that does not close is held by its child, and a rank that does not
    // answer may never enter the call.
    let is_silent = needed.iter().map(|wait| wait.link.peer()).any(|peer| {
        is_dead(it, peer)
            || (call_in_doubt.is_some()
                && it.peers.last_report(peer).is_none()
                && it.is_silent(peer, Duration::ZERO))
    });
    let grace = if is_stuck { Some(GRACE) } else { is_silent.then_some(LONG_GRACE) };
    grace.map(|grace| (Cause::Failure, grace))
}
