//! Asks the peers where they stand, and picks those that hold a wait up.

use super::situation::{Situation, has_entered};
use crate::wire::Fingerprint;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// The most ranks that a message describes one by one.
pub const MOST_NAMED: usize = 8;
/// The most ranks without a status block here that a survey asks.
const SURVEY_RANKS: usize = 256;
/// How many peers a routine look asks after.
const PROBES: usize = 4;
/// A rank that has not answered in this time is asked after at another on its host.
const SILENCE: Duration = Duration::from_millis(50);

#[derive(Debug, PartialEq)]
pub struct Absence {
    pub rank: usize,
    pub last_call: Option<Fingerprint>,
    /// Whether its process shows no sign of running.
    pub silent: bool,
    /// Whether anything is known of its calls.
    pub known: bool,
}

/// The asking around that comes before a warning.
pub struct Survey {
    pub began: Instant,
    /// The pulse of each rank in shared memory then.
    pulses: Vec<Option<u32>>,
}

/// Asks after a few of the peers that are waited for, in turn. A status block tells all but a
/// death, and deaths are passed on, so a peer that has one is asked only in case that notice was
/// lost.
pub fn probe(it: &Situation, looks: usize) {
    let remote = Vec::from_iter(it.awaited().filter(|peer| !it.shares_memory(*peer)));
    let turn = remote.iter().cycle().skip(looks * PROBES % remote.len().max(1));
    let lowest = it.awaited().min().filter(|_| looks.is_multiple_of(5));
    turn.take(PROBES.min(remote.len()))
        .copied()
        .chain(lowest)
        .for_each(|peer| it.peers.ask(peer, peer));
}

/// Asks where `rank` stands at another rank of its host, which can read its status block.
fn probe_beside(it: &Situation, rank: usize, is_useless: impl Fn(usize) -> bool) {
    let members = it.peers.members();
    let is_beside =
        |other: &usize| members[*other].group == members[rank].group && !is_useless(*other);
    if let Some(other) = (rank + 1..members.len()).chain(0..rank).find(is_beside) {
        it.peers.ask(rank, other);
    }
}

pub fn probe_beside_the_dead(it: &Situation) {
    let dead = it.health.dead().into_iter().filter(|dead| !it.shares_memory(dead.0));
    for (rank, _) in dead.take(MOST_NAMED) {
        probe_beside(it, rank, |other| it.health.departure(other).is_some());
    }
}

pub fn probe_beside_the_silent(it: &Situation) {
    let is_silent = |rank: usize| it.is_silent(rank, SILENCE);
    let remote = suspects(it).into_iter().filter(|rank| !it.shares_memory(*rank));
    remote
        .filter(|rank| is_silent(*rank))
        .take(MOST_NAMED)
        .for_each(|rank| probe_beside(it, rank, is_silent));
}

/// The ranks that may be the cause of a wait, those that are waited for first.
fn suspects(it: &Situation) -> Vec<usize> {
    let everyone = 0..if it.call.is_some() { it.peers.members().len() } else { 0 };
    let (mut seen, mut asked) = (BTreeSet::from([it.rank]), 0..SURVEY_RANKS);
    let all = it.awaited().chain(everyone).filter(|rank| seen.insert(*rank));
    all.filter(|rank| it.shares_memory(*rank) || asked.next().is_some()).collect()
}

impl Survey {
    /// A status block does not show whether a rank that is late has been stopped, so some of those
    /// are asked.
    pub fn begin(it: &Situation) -> Self {
        let mut named = 0..MOST_NAMED;
        for rank in suspects(it) {
            let is_late = |report| it.call.is_none_or(|call| !has_entered(&report, call));
            if it.peers.report(rank).is_none_or(|report| is_late(report) && named.next().is_some())
            {
                it.peers.ask(rank, rank);
            }
        }
        Self {
            began: it.now,
            pulses: (0..it.peers.members().len()).map(|rank| it.peers.pulse(rank)).collect(),
        }
    }

    /// The ranks that have not made the call; failing those, the ones that have stopped in it;
    /// failing those too, the ones that are waited for.
    pub fn absent(&self, it: &Situation) -> Vec<Absence> {
        let (mut late, mut stalled, mut awaited) = (Vec::new(), Vec::new(), Vec::new());
        for rank in suspects(it) {
            let (report, pulse) = (it.peers.last_report(rank), it.peers.pulse(rank));
            let last_call = report.as_ref().and_then(|report| report.calls.last().copied());
            // The probes left a moment after the survey began.
            let silent = it.is_silent(rank, (it.now - self.began) / 2);
            let (entered, finished) = match (it.call, &report) {
                (Some(call), Some(report)) => {
                    (has_entered(report, call), report.completed >= call.sequence())
                }
                _ => (!silent, true),
            };
            let absence = |silent| Absence { rank, last_call, silent, known: report.is_some() };
            if !entered {
                late.push(absence(silent));
            } else if !finished && (silent || (pulse.is_some() && self.pulses[rank] == pulse)) {
                stalled.push(absence(true));
            } else if it.awaited().any(|peer| peer == rank) {
                awaited.push(absence(silent));
            }
        }
        let mut absent =
            [late, stalled, awaited].into_iter().find(|list| !list.is_empty()).unwrap_or_default();
        absent.sort_by_key(|absence| absence.rank);
        absent
    }
}
