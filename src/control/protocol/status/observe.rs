//! One process's answer to a query: its own ranks, and what it knows of those that are silent.
//!
//! Each silent rank is spoken for by the next rank that has answered. The next one that shares its
//! memory adds its status block, and the next one on its host asks the kernel about its process.

use super::queries::{Baseline, Queries};
use crate::control::protocol::group::Group;
use crate::control::protocol::output::{ConnectionId, GroupId};
use crate::control::protocol::peers::Peers;
use crate::control::protocol::view::View;
use crate::wire::status::{Absentee, Awaited, Counts, Gap, Process, Progress, QueryId};
use crate::wire::status::{Recent, Record, Round, Sample, Sign, Waiting};
use crate::wire::{self, Member, Name, Parts, Report};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// These bound an answer.
const MOST_RECORDS: usize = 16 << 10;
const MOST_PEERS: usize = 256;
const MOST_AWAITED: usize = 4;
const LONGEST_TEXT: usize = 400;

/// What a rank's engine shows of itself.
#[derive(Default)]
pub struct Activity {
    pub name: String,
    pub owner: u32,
    pub age: Duration,
    pub has_successor: bool,
    pub wait: Option<Waiting>,
    pub totals: Counts,
    /// The nanoseconds that it has waited for each rank.
    pub waited_for: Vec<u64>,
}

/// What only the driver knows.
pub trait Observer {
    fn program(&self) -> String;
    /// `None` until the rank can make calls.
    fn activity(&self, id: GroupId) -> Option<Activity>;
    /// The ranks that are in an init.
    fn joining(&self) -> Vec<Sample>;
    /// What the kernel says of a process on this host.
    fn look_at(&mut self, process: Name) -> Option<Sign>;
    /// Whether the other host has acknowledged all that was sent on a connection.
    fn is_acknowledged(&self, connection: ConnectionId) -> bool;
}

fn shortened(text: &str) -> String {
    text.chars().take(LONGEST_TEXT).collect()
}

fn process(Member { address, host, pid, .. }: &Member) -> Process {
    Process { name: address.name, host: shortened(host), pid: *pid }
}

fn progress(report: &Report) -> Progress {
    Progress { completed: report.completed, last_call: report.calls.last().copied() }
}

fn sample(view: &View, group: &Group, activity: &mut Activity) -> Option<Sample> {
    let (GroupId { context, rank, .. }, blocks) = (view.id, view.status_blocks.as_ref()?);
    let report = blocks.report(rank as usize)?;
    let (progress, departure) = (progress(&report), blocks.departure(rank as usize));
    let mut wait = activity.wait.take();
    match wait.as_mut().map(|wait| &mut wait.on) {
        Some(Awaited::Collective(call, _)) if call.sequence() <= progress.completed => wait = None,
        Some(Awaited::Collective(_, peers)) => peers.truncate(MOST_PEERS),
        Some(Awaited::Messages(messages)) => messages.truncate(MOST_PEERS),
        Some(Awaited::Agreement(_, absent)) => absent.extend(group.absent().take(MOST_PEERS)),
        Some(Awaited::Init) | None => {}
    }
    // That a rank has gone is a failure only once a call has needed it.
    let has_failed = !view.health.is_only_departure() || (report.has_failed && departure.is_none());
    let failure = view.health.failure.as_ref().filter(|_| has_failed);
    Some(Sample {
        process: process(view.ranks.member(rank)),
        context,
        name: shortened(&activity.name),
        rank,
        size: view.ranks.size(),
        owner: activity.owner,
        age: activity.age,
        progress,
        departure,
        failure: failure
            .map(|(_, error)| shortened(error.to_string().lines().next().unwrap_or_default())),
        has_successor: activity.has_successor,
        wait,
        totals: activity.totals,
        ..Sample::default()
    })
}

/// What has changed since the first round. Counters may have been reset or switched off.
fn recent(before: &Baseline, sample: &Sample, waited_for: &[u64], now: Instant) -> Option<Recent> {
    let (then, completed, old, old_waits) = before.get(&(sample.context, sample.rank))?;
    let (new, collectives) = (sample.totals, sample.progress.completed.saturating_sub(*completed));
    let waits = waited_for.iter().zip(old_waits).map(|(new, old)| new.saturating_sub(*old));
    let mut awaited = Vec::from_iter((0..).zip(waits).filter(|(_, time)| *time > 0));
    awaited.sort_by_key(|(_, time)| Reverse(*time));
    awaited.truncate(MOST_AWAITED);
    let counts = Counts {
        calls: new.calls.saturating_sub(old.calls).max(collectives),
        bytes_sent: new.bytes_sent.saturating_sub(old.bytes_sent),
        nanoseconds_waited: new.nanoseconds_waited.saturating_sub(old.nanoseconds_waited),
    };
    Some(Recent { window: now - *then, counts, awaited })
}

/// Speaks for the ranks in `gaps` that fall to this one. Gives the processes to ask the kernel about.
fn speak_for(view: &View, group: &Group, gaps: &[Gap], records: &mut Vec<Record>) -> Vec<Name> {
    let (GroupId { context, rank: own, .. }, size) = (view.id, view.ranks.size());
    let gaps = Vec::from_iter(gaps.iter().filter(|gap| gap.context == context));
    let is_absent = |rank: u32| {
        let next = gaps.get(gaps.partition_point(|gap| gap.end <= rank));
        next.is_some_and(|gap| gap.start <= rank)
    };
    let (here, mut near) = (view.ranks.member(own), Vec::new());
    let (mut is_next, mut is_next_in_memory, mut is_next_on_host) = (true, true, true);
    let before = (1..if gaps.is_empty() { 0 } else { size }).map(|step| (own + size - step) % size);
    for rank in before {
        let member = view.ranks.member(rank);
        let (is_near, may_share) = (member.network == here.network, member.group == here.group);
        if !is_absent(rank) {
            is_next = false;
            is_next_in_memory &= !may_share;
            is_next_on_host &= !is_near;
            if !is_next_in_memory {
                break;
            }
            continue;
        }
        near.extend((is_near && is_next_on_host).then_some(member.address.name));
        let blocks = view.status_blocks.as_ref().filter(|_| may_share);
        let current = blocks.and_then(|blocks| blocks.report(rank as usize));
        if is_next || current.is_some() {
            let own_word = blocks.and_then(|blocks| blocks.departure(rank as usize));
            records.push(Record::Absentee(Absentee {
                process: process(member),
                context,
                rank,
                owner: view.ranks.in_table(rank),
                progress: current.as_ref().or(group.reports.get(&rank)).map(progress),
                is_current: current.is_some(),
                departure: own_word.or_else(|| view.health.departure(rank as usize).cloned()),
            }));
        }
    }
    near
}

/// What the protocol knows.
pub struct Known<'a> {
    pub queries: &'a Queries,
    pub peers: &'a Peers,
    pub groups: &'a BTreeMap<GroupId, (View, Group)>,
    /// The processes that have said goodbye.
    pub left: Vec<Name>,
}

impl Known<'_> {
    /// What is known of the neighbours that do not answer, and of the `near` processes.
    fn signs(&self, near: BTreeSet<Name>, observer: &mut dyn Observer) -> Vec<(Name, Sign)> {
        let peers = self.peers;
        let mut signs = Vec::from_iter(self.queries.silent(peers.now).filter_map(|name| {
            let is_acknowledged = observer.is_acknowledged(peers.open(&name)?);
            Some((name, if is_acknowledged { Sign::Silent } else { Sign::Unreachable }))
        }));
        signs.extend(peers.silent.keys().map(|name| (*name, Sign::Unreachable)));
        signs.extend(self.left.iter().map(|name| (*name, Sign::Left)));
        let near = near.into_iter().filter(|name| *name != peers.name);
        signs.extend(near.filter_map(|name| Some((name, observer.look_at(name)?))));
        signs
    }

    /// This process's records, and in the first round what the second is compared with.
    pub fn answer(
        &self,
        id: QueryId,
        round: Round,
        observer: &mut dyn Observer,
    ) -> Option<(Parts, Baseline)> {
        let (relays, now, is_second) =
            (&self.queries.relays, self.peers.now, round == Round::Second);
        let gaps = &relays.get(&(id, round))?.gaps;
        let first = relays.get(&(id, Round::First)).filter(|_| is_second);
        let (mut samples, mut others) = (observer.joining(), Vec::new());
        let (mut baseline, mut near) = (Baseline::new(), BTreeSet::new());
        for (view, group) in self.groups.values() {
            let Some(mut activity) = observer.activity(view.id) else { continue };
            let Some(mut sample) = sample(view, group, &mut activity) else { continue };
            sample.recent =
                first.and_then(|it| recent(&it.baseline, &sample, &activity.waited_for, now));
            if !is_second {
                let counters = (now, sample.progress.completed, sample.totals, activity.waited_for);
                baseline.insert((sample.context, sample.rank), counters);
            }
            samples.push(sample);
            if others.len() < MOST_RECORDS {
                near.extend(speak_for(view, group, gaps, &mut others));
            }
        }
        let mut signs = if is_second { self.signs(near, observer) } else { Vec::new() };
        // Its ranks of the first round are gone, which must not look like silence.
        let had_ranks = first.is_some_and(|it| !it.baseline.is_empty());
        signs.extend((had_ranks && samples.is_empty()).then_some((self.peers.name, Sign::Left)));
        let is_partial = samples.len().max(signs.len() + others.len()) > MOST_RECORDS;
        let signs = signs.into_iter().map(|(name, sign)| Record::Sign(name, sign));
        // If there are too many, those that wait come first.
        samples.sort_by_key(|sample| sample.wait.is_none());
        let program = shortened(&observer.program());
        let own = samples.into_iter().take(MOST_RECORDS).map(|sample| {
            let program = program.clone();
            Record::Rank(Box::new(Sample { round_is_second: is_second, program, ..sample }))
        });
        let all = own.chain(signs.chain(others).take(MOST_RECORDS));
        let all = all.chain(is_partial.then_some(Record::Omitted(self.peers.name)));
        Some((all.map(|record| (0, wire::encode(&record))).collect(), baseline))
    }
}
