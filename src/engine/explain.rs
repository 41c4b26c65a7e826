//! The words for a fault.

use super::endpoints::{Mismatch, Wait};
use super::shared::SharedState;
use crate::algorithms::Algorithm;
use crate::control::detector::{Absence, MOST_NAMED};
use crate::control::list;
use crate::error::{Error, ErrorKind, Fault};
use crate::plan::SEVERAL_COUNTS;
use crate::reduce::Operator;
use crate::types::Routine;
use crate::wire::{Departure, Fingerprint};
use std::time::Duration;

/// The most calls that a message shows of a rank.
const MOST_CALLS: usize = 4;

/// Opens the message with the call and the communicator.
pub fn during(shared: &SharedState, call: Option<Fingerprint>, error: Error) -> Error {
    let call = call.map(|call| format!("{} ", call.title())).unwrap_or_default();
    error.context(format!("{call}on {:?}", shared.name))
}

fn named<T>(items: &[T], rank: impl Fn(&T) -> usize, describe: impl Fn(&T) -> String) -> String {
    let (first, rest) = items.split_at(items.len().min(MOST_NAMED));
    let mut rest: Vec<_> = rest.iter().map(rank).collect();
    rest.sort_unstable();
    let more = (!rest.is_empty()).then(|| format!("also {}", list(&rest)));
    first.iter().map(describe).chain(more).collect::<Vec<_>>().join("; ")
}

/// `gone` starts with the first that was heard of.
pub fn departure(
    shared: &SharedState,
    call: Option<Fingerprint>,
    gone: &[(usize, Departure)],
) -> Error {
    let text = named(
        gone,
        |gone| gone.0,
        |(rank, how)| format!("{} {how}", shared.member.rank_table.describe(*rank)),
    );
    let ranks = gone.iter().map(|gone| gone.0).collect();
    during(shared, call, Error::remote(text).with_fault(gone[0].1.fault(), ranks))
}

fn disagree(shared: &SharedState, peer: usize, theirs: &str, ours: &str) -> Error {
    let rank_table = &shared.member.rank_table;
    let text = format!("{} {theirs}, rank {} {ours}", rank_table.describe(peer), rank_table.rank);
    Error::usage(text)
        .with_fault(Fault::Mismatch, vec![peer.min(rank_table.rank), peer.max(rank_table.rank)])
}

fn algorithm(call: Fingerprint) -> &'static str {
    let known = call.plan().algorithm().and_then(|code| Algorithm::ALL.get(usize::from(code)));
    known.map_or("an unknown algorithm", |algorithm| algorithm.name())
}

/// Two ranks made different calls under one number. The peer's may have been forgotten.
pub fn call_mismatch(
    shared: &SharedState,
    peer: usize,
    ours: Fingerprint,
    theirs: Option<Fingerprint>,
) -> Error {
    // The frames of a call on the device do not show its count.
    let whole = |rank: usize, call: Fingerprint| {
        let report = call.is_on_device().then(|| shared.member.report_of(rank)).flatten();
        let calls = report.map(|report| report.calls).unwrap_or_default();
        calls.into_iter().find(|known| known.sequence() == call.sequence()).unwrap_or(call)
    };
    let (ours, theirs) =
        (whole(shared.member.rank_table.rank, ours), theirs.map(|theirs| whole(peer, theirs)));
    let arguments = |call: Fingerprint| {
        let operator = Operator::name_of(call.operator()).into();
        let memory = if call.is_on_device() { "on the device" } else { "on the host" };
        [
            ("type", call.type_name()),
            ("count", call.elements().to_string()),
            ("operator", operator),
            ("root", call.root().to_string()),
            ("buffers", memory.into()),
        ]
    };
    let error = match theirs {
        None => disagree(
            shared,
            peer,
            "has gone past this call without its part",
            &match ours.count() as usize & SEVERAL_COUNTS {
                0 => format!("passed count {}", ours.elements()),
                _ => "passed counts for it".into(),
            },
        ),
        Some(theirs) if theirs.routine() != ours.routine() => disagree(
            shared,
            peer,
            &format!("called {}", theirs.routine_name()),
            &format!("called {}", ours.routine_name()),
        ),
        Some(theirs) if differs_in_several_counts(theirs, ours) => {
            disagree(shared, peer, "passed one list of counts", "passed another")
        }
        Some(theirs)
            if theirs.plan() != ours.plan() && theirs.planned(ours.plan()).matches(ours) =>
        {
            let (theirs, ours) = (algorithm(theirs), algorithm(ours));
            let segments = if theirs == ours { " with other segments" } else { "" };
            disagree(shared, peer, &format!("chose {theirs}{segments}"), &format!("chose {ours}"))
                .append("; this is a bug in collrs")
        }
        Some(theirs) => {
            let differing = arguments(theirs)
                .into_iter()
                .zip(arguments(ours))
                .filter(|(theirs, ours)| theirs != ours);
            let (theirs, ours): (Vec<_>, Vec<_>) = differing
                .map(|((name, theirs), (_, ours))| (format!("{name} {theirs}"), ours))
                .unzip();
            if ours.is_empty() {
                return mismatch(shared, &Mismatch::Garbled { peer });
            }
            disagree(
                shared,
                peer,
                &format!("passed {}", theirs.join(" and ")),
                &format!("passed {}", ours.join(" and ")),
            )
        }
    };
    let history = [peer, shared.member.rank_table.rank]
        .map(|rank| history(shared, rank, ours.sequence()))
        .concat();
    during(shared, Some(ours), error).append(&history)
}

/// Whether two calls with varying sizes differ in what all their counts decide together: the plan, or
/// the hash that a message of several blocks shows.
fn differs_in_several_counts(theirs: Fingerprint, ours: Fingerprint) -> bool {
    let is_hashed = (theirs.count() | ours.count()) as usize & SEVERAL_COUNTS != 0;
    matches!(ours.routine(), Some(Routine::AllGatherV | Routine::ReduceScatterV))
        && theirs.with_count(ours.count() as usize).planned(ours.plan()).matches(ours)
        && (is_hashed || theirs.plan() != ours.plan())
}

/// A line with the calls of `rank` that led up to number `until`, if they are known.
fn history(shared: &SharedState, rank: usize, until: u64) -> String {
    let calls = shared.member.report_of(rank).map(|report| report.calls).unwrap_or_default();
    let calls = &calls[..calls.partition_point(|call| call.sequence() <= until)];
    let show = |call: &Fingerprint| match call.elements() {
        0 => call.title(),
        count => format!("{} ({count} x {})", call.title(), call.type_name()),
    };
    let shown: Vec<_> = calls[calls.len().saturating_sub(MOST_CALLS)..].iter().map(show).collect();
    if shown.len() < 2 {
        String::new()
    } else {
        format!("\n  last calls of rank {rank}: {}", shown.join(", "))
    }
}

pub fn mismatch(shared: &SharedState, mismatch: &Mismatch) -> Error {
    let member = &shared.member;
    match *mismatch {
        Mismatch::Call { peer, ours, theirs } => {
            // A frame of an earlier call was sent where this rank expected none, and one of a later
            // call means that the peer sent none here. Either way the earlier call is the cause.
            let number = ours.sequence().min(theirs.sequence());
            let recall = |rank: usize| {
                shared.ask(rank, number)?.calls.into_iter().find(|call| call.sequence() == number)
            };
            let framed = |call: Fingerprint| Some(call).filter(|call| call.sequence() == number);
            match (
                framed(ours).or_else(|| recall(member.rank_table.rank)),
                framed(theirs).or_else(|| recall(peer)),
            ) {
                (Some(ours), theirs) => call_mismatch(shared, peer, ours, theirs),
                (None, _) => {
                    let sent = format!(
                        "sent count {} of {} to this rank",
                        theirs.elements(),
                        theirs.type_name()
                    );
                    during(
                        shared,
                        Some(theirs),
                        disagree(shared, peer, &sent, "made a call that expected nothing from it"),
                    )
                }
            }
        }
        Mismatch::Message { peer, ours, theirs } => {
            let error = disagree(
                shared,
                peer,
                &format!("sent {}", theirs.content()),
                &format!("expected {ours}"),
            );
            error.context(format!(
                "message #{} with tag {} on {:?}",
                theirs.number, theirs.tag, shared.name
            ))
        }
        Mismatch::Garbled { peer } => {
            let error = Error::remote(format!(
                "{} sent a malformed frame",
                member.rank_table.describe(peer)
            ));
            during(shared, None, error.with_fault(Fault::Broken, vec![peer]))
        }
    }
}

/// The warning for a long wait, which is also the error of a timeout.
pub fn lateness(
    shared: &SharedState,
    call: Option<Fingerprint>,
    waits: &[Wait],
    waited: Duration,
    absent: &[Absence],
) -> Error {
    let rank_table = &shared.member.rank_table;
    let describe = |absence: &Absence| {
        let dated = absence.silent && rank_table.local_ranks[absence.rank].is_none();
        let last = match absence.last_call {
            Some(call) if dated => format!(", whose last known call was {}", call.title()),
            Some(call) => format!(", whose last call was {}", call.title()),
            None if dated || !absence.known => String::new(),
            None => ", which has made no collective call".into(),
        };
        let silent = if absence.silent { ", which seems to be stopped" } else { "" };
        format!("{}{last}{silent}", rank_table.describe(absence.rank))
    };
    let what = match call {
        Some(_) => "",
        None if waits.iter().all(|wait| wait.optional) => " to receive from any rank,",
        None => " to send or receive,",
    };
    let names = named(absent, |absence| absence.rank, describe);
    let text = format!(
        "rank {} has waited {:.1} s{what} for {names}",
        rank_table.rank,
        waited.as_secs_f64()
    );
    let ranks = absent.iter().map(|absence| absence.rank).collect();
    during(shared, call, Error::new(ErrorKind::Timeout, text).with_fault(Fault::Timeout, ranks))
}
