//! One rank of one communicator, as its executor and the control thread share it.

use super::agreement::Ballot;
use super::deadlock::Intents;
use super::neighbours::Neighbours;
use super::node::Node;
use super::rank_table::RankTable;
use crate::error::{Error, Fault};
use crate::os::memory::Mapping;
use crate::os::sync::{Mutex, MutexGuard};
use crate::transport::Delivery;
use crate::transport::shm::{Segment, StatusBlock, doorbell};
use crate::wire::{Departure, Member, Message, Name, Report};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

/// What the control thread has learnt for a rank.
#[derive(Default)]
pub struct Events {
    /// The first collective that cannot finish, and the first reason that was heard.
    pub failure: Option<(u64, Error)>,
    /// Whether some rank has revoked the communicator.
    pub is_revoked: bool,
    /// Whether a rank that has gone fails only the calls that need it.
    pub fails_on_need: bool,
    /// This process lacks something that the rank needs.
    pub trouble: Option<Error>,
    /// The ranks that are gone, in the order of hearing.
    pub gone: Vec<(usize, Departure)>,
    /// The latest answers of ranks that share no memory with this one.
    reports: HashMap<usize, Report>,
    /// The ranks that have been asked, and have not answered, and when they were.
    pub(super) asked: HashMap<usize, Instant>,
    /// For the executor to hand to its links.
    pub deliveries: Vec<Delivery>,
    /// Its agreements, by topic.
    pub(super) ballots: HashMap<u64, Ballot>,
    pub(super) intents: Intents,
}

impl Events {
    /// The ranks that are known to have died, in the order of hearing.
    pub fn dead(&self) -> Vec<(usize, Departure)> {
        self.gone.iter().filter(|(_, how)| how.is_death()).cloned().collect()
    }

    /// Whether the failure, if there is one, stops even the calls that could still finish.
    pub fn stops_every_call(&self) -> bool {
        let is_departure = |(_, error): &(u64, Error)| {
            matches!(error.fault(), Some(Fault::Died | Fault::Left | Fault::Aborted))
        };
        !self.fails_on_need || self.is_revoked || !self.failure.iter().all(is_departure)
    }

    fn depart(&mut self, rank: usize, how: &Departure) {
        match self.gone.iter_mut().find(|(gone, _)| *gone == rank) {
            Some((_, guess @ Departure::Missing(_))) => *guess = how.clone(),
            Some(_) => {}
            None => self.gone.push((rank, how.clone())),
        }
    }
}

pub struct RankState {
    /// Tells this communicator from the others of its job.
    pub context: u64,
    pub rank_table: RankTable,
    pub segment: Segment,
    pub(super) neighbours: Neighbours,
    local_rank: usize,
    /// Counts the changes that the executor should look at.
    version: AtomicU32,
    events: Mutex<Events>,
}

impl RankState {
    pub fn new(context: u64, rank_table: RankTable, segment: Segment) -> Self {
        let local_rank =
            rank_table.local_ranks[rank_table.rank].expect("a rank sits in its own segment");
        let neighbours = Neighbours::new(&rank_table.members, rank_table.own());
        let (version, events) = Default::default();
        Self { context, rank_table, segment, neighbours, local_rank, version, events }
    }

    #[inline]
    pub fn status_block(&self) -> &StatusBlock {
        self.segment.status_block(self.local_rank)
    }

    pub fn status_block_of(&self, rank: usize) -> Option<&StatusBlock> {
        self.rank_table.local_ranks[rank].map(|local_rank| self.segment.status_block(local_rank))
    }

    /// Where `rank` stands: now, if it has a status block here, and otherwise when it last said.
    pub fn report_of(&self, rank: usize) -> Option<Report> {
        self.status_block_of(rank)
            .map(StatusBlock::report)
            .or_else(|| self.events().reports.get(&rank).cloned())
    }

    /// Whether `rank` is thought to live, and has left a probe unanswered for `time`.
    pub fn is_silent(&self, rank: usize, time: Duration) -> bool {
        let events = self.events();
        events.asked.get(&rank).is_some_and(|asked| asked.elapsed() >= time)
            && events.gone.iter().all(|gone| gone.0 != rank)
    }

    pub fn uses_tcp(&self) -> bool {
        self.rank_table.local_ranks.contains(&None)
    }

    #[inline]
    pub fn version(&self) -> u32 {
        // Acquires the release in `alert`.
        self.version.load(Acquire)
    }

    pub fn events(&self) -> MutexGuard<'_, Events> {
        self.events.lock()
    }

    /// Has the executor look at the events, and at whatever else the caller has changed.
    pub fn alert(&self) {
        self.version.fetch_add(1, Release);
        self.wake();
    }

    pub(super) fn wake(&self) {
        doorbell::before_ringing();
        self.status_block().doorbell().ring(doorbell::EVENTS);
    }

    fn tell(&self, change: impl FnOnce(&mut Events)) {
        change(&mut self.events());
        self.alert();
    }

    pub fn failure(&self) -> Option<(u64, Error)> {
        self.events().failure.clone()
    }

    /// True if this is new.
    pub(super) fn failed(&self, from_call: u64, error: &Error) -> bool {
        match &mut self.events().failure {
            Some((known, _)) if *known <= from_call => return false,
            Some((known, _)) => *known = from_call,
            none => *none = Some((from_call, error.clone())),
        }
        self.alert();
        true
    }

    /// True if this is new.
    pub(super) fn revoked(&self) -> bool {
        let is_new = !std::mem::replace(&mut self.events().is_revoked, true);
        self.alert();
        is_new
    }

    pub fn set_fails_on_need(&self, on_need: bool) {
        self.tell(|events| events.fails_on_need = on_need);
    }

    /// Asks where `rank` stands, unless it has yet to answer.
    pub(super) fn probe_from(&self, node: &mut Node, job: Name, rank: usize) {
        let now = Instant::now();
        if *self.events().asked.entry(rank).or_insert(now) == now {
            let probe = Message::Probe { context: self.context, rank };
            node.send(job, self.rank_table.members[rank].address.name, probe, None);
        }
    }

    /// Tells those of `ranks` that cannot read this one's status block where it stands.
    pub(super) fn report_to(&self, node: &mut Node, job: Name, ranks: BTreeSet<usize>) {
        let remote = ranks.into_iter().filter(|rank| self.rank_table.local_ranks[*rank].is_none());
        let names: BTreeSet<Name> =
            remote.map(|rank| self.rank_table.members[rank].address.name).collect();
        for name in names {
            let (report, departure) =
                (Some(self.status_block().report()), self.status_block().departure());
            let (context, rank) = (self.context, self.rank_table.rank);
            node.send(job, name, Message::Status { context, rank, report, departure }, None);
        }
    }

    pub fn cannot_go_on(&self, error: Error) {
        self.tell(|events| _ = events.trouble.get_or_insert(error));
    }

    pub(super) fn process_gone(&self, name: Name, how: &Departure) {
        let members = &self.rank_table.members;
        // A host that goes silent takes all its ranks with it.
        let silent = members.iter().find(|member| member.address.name == name).filter(|member| {
            matches!(how, Departure::Unreachable(_))
                && member.network != self.rank_table.own().network
        });
        let lost = |member: &Member| {
            member.address.name == name || silent.is_some_and(|host| host.network == member.network)
        };
        if members.iter().any(lost) {
            self.tell(|events| {
                for rank in (0..members.len()).filter(|&rank| lost(&members[rank])) {
                    let own_word = self.status_block_of(rank).and_then(StatusBlock::departure);
                    events.depart(rank, own_word.as_ref().unwrap_or(how));
                }
            });
        }
    }

    pub(super) fn reported(
        &self,
        from: Name,
        rank: usize,
        report: Option<Report>,
        departure: Option<Departure>,
    ) {
        if let Some(member) = self.rank_table.members.get(rank) {
            self.tell(|events| {
                events.reports.extend(report.map(|report| (rank, report)));
                if member.address.name == from {
                    events.asked.remove(&rank);
                    departure.inspect(|how| events.depart(rank, how));
                }
            });
        }
    }

    pub(super) fn give_slab(&self, peer: usize, slab: usize, mapping: Arc<Mapping>) {
        mapping.forbid_writes();
        self.tell(|events| events.deliveries.push(Delivery::Slab { peer, slab, mapping }));
    }
}
