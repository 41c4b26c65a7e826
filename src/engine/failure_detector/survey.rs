//! Asks the peers where they stand, and picks those that hold a wait up.

use super::LOOK_EVERY;
use super::causes::has_entered;
use crate::engine::endpoints::Endpoints;
use crate::engine::explain::{self, Absence};
use crate::engine::shared::SharedState;
use crate::transport::shm::StatusBlock;
use crate::wire::{Departure, Fingerprint};
use std::time::Instant;

/// The most ranks without a status block here that a survey asks.
const SURVEY_RANKS: usize = 256;
/// How many peers a routine look asks after.
const PROBES: usize = 4;

/// The asking around that comes before a warning.
pub struct Survey {
    pub began: Instant,
    /// The pulse of each rank in shared memory then.
    pulses: Vec<Option<u32>>,
}

/// Asks after a few of the peers that are waited for, in turn. A status block tells all but a
/// death, and deaths are passed on, so a peer that has one is asked only in case that notice was
/// lost.
pub fn probe(shared: &SharedState, endpoints: &Endpoints, looks: usize) {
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

/// The ranks on a dead one's host can read on its status block how far it came.
pub fn probe_beside_the_dead(shared: &SharedState) {
    let gone = shared.member.events().gone.clone();
    let remote = |(rank, how): &&(usize, Departure)| {
        how.is_death() && shared.member.status_block_of(*rank).is_none()
    };
    for (rank, _) in gone.iter().filter(remote).take(explain::MOST_NAMED) {
        shared.member.probe_beside(*rank, |other| gone.iter().any(|gone| gone.0 == other));
    }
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
pub fn survey(shared: &SharedState, call: Option<Fingerprint>, endpoints: &Endpoints) -> Survey {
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

pub fn probe_beside_the_silent(
    shared: &SharedState,
    call: Option<Fingerprint>,
    endpoints: &Endpoints,
) {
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
pub fn absent(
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
