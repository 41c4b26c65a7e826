//! Floods a question over the job's connections, and brings the answers back to the asker.
//!
//! A process takes the neighbour that asks it first as its parent, and asks all its others. Answers
//! flow up to the parents. A stopped process passes nothing on, so it is nobody's parent, and the
//! question finds every way round it or round a cut path. Each connection carries one question in
//! each round, so a process's load is its few neighbours and the records of those below it.
//!
//! Nothing is dialed. A dial that fails is evidence against a rank, and asking must not fail a job.
//!
//! The second round lists the ranks that did not answer the first, and others speak for them.

use super::job::Job;
use super::verdict::{LONG_WAIT, Verdict};
use crate::control::protocol::output::Output;
use crate::control::protocol::peers::Peers;
use crate::wire::status::{Gap, Query, QueryId, Record, Round};
use crate::wire::{self, MOST_RANKS, Message, Name, Parts};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::panic::catch_unwind;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// From the first round to the second.
const WINDOW: Duration = Duration::from_millis(800);
/// A query ends after this long if some rank has not answered, and at the latest.
const GRACE: Duration = Duration::from_millis(1300);
const LIMIT: Duration = Duration::from_millis(1650);
/// A neighbour that has said nothing for this long is not asked again until it does. So no socket
/// of a stopped process fills up.
const SILENCE: Duration = Duration::from_millis(600);
/// Answers are held this long, so that they go up together.
const HOLD: Duration = Duration::from_millis(10);
const LARGEST_BATCH: usize = 256 << 10;
/// A process forgets a round after this long, and takes part in only so many at once: enough for a
/// collector on each of 256 hosts.
const ROUND_LIFE: Duration = Duration::from_millis(2500);
const MOST_ROUNDS: usize = 512;
/// So many rounds are remembered for longer, as a process that goes on reads its old questions.
const MOST_SEEN: usize = 2048;
const MOST_GAPS: usize = 4096;
/// What an asker keeps of the answers.
const MOST_BYTES: usize = 64 << 20;

/// A rank's counters in the first round: its calls and so on, and its wait for each peer.
pub type Baseline = BTreeMap<(u64, u32), (Instant, u64, wire::status::Counts, Vec<u64>)>;

/// This process's part in one round.
pub(super) struct Relay {
    /// `None` at the origin.
    parent: Option<Name>,
    /// The neighbours that have yet to finish, and this process until it has answered.
    awaited: BTreeSet<Name>,
    batch: Vec<Parts>,
    flush_at: Option<Instant>,
    expires: Instant,
    pub gaps: Vec<Gap>,
    pub baseline: Baseline,
}

/// A query that this process began.
struct Own {
    began: Instant,
    round: Round,
    has_gaps: bool,
    answers: Vec<Parts>,
    bytes: usize,
    /// For a shared one: how long a wait must have lasted to count.
    stuck_after: Duration,
}

#[derive(Default)]
pub struct Queries {
    pub(super) relays: BTreeMap<(QueryId, Round), Relay>,
    own: BTreeMap<QueryId, Own>,
    last_number: u64,
    /// `None` stands for the verdict.
    seen: VecDeque<(QueryId, Option<Round>)>,
    /// Since when each neighbour has left a question unanswered.
    owing: BTreeMap<Name, Instant>,
    /// The shared query that is running, and until when it is believed to be.
    leader: Option<(QueryId, Instant)>,
    /// The last shared verdict, when it came, and whether it has been taken.
    verdict: Option<(Arc<str>, Instant, bool)>,
}

/// The records that can be read.
pub fn records(answers: &[Parts]) -> impl Iterator<Item = Record> {
    answers.iter().flat_map(Parts::iter).filter_map(|(_, bytes)| wire::decode(bytes).ok())
}

/// The ranks that have no record, in the communicators that have any.
fn gaps(answers: &[Parts]) -> Vec<Gap> {
    let mut present = BTreeMap::<u64, BTreeSet<u32>>::new();
    for record in records(answers) {
        if let Record::Rank(sample) = record {
            let end = sample.size.min(MOST_RANKS as u32);
            present.entry(sample.context).or_default().extend([sample.rank.min(end), end]);
        }
    }
    let of = |(context, ranks): (u64, BTreeSet<u32>)| {
        let mut next = 0;
        let gap =
            move |end: u32| Gap { context, start: std::mem::replace(&mut next, end + 1), end };
        ranks.into_iter().map(gap).filter(|gap| gap.start < gap.end)
    };
    present.into_iter().flat_map(of).take(MOST_GAPS).collect()
}

fn send(peers: &mut Peers, to: Name, id: QueryId, query: Query) {
    peers.reply(to, Message::Query(id, query));
}

impl Queries {
    /// Has [`Output::Status`] come within two seconds. Those who ask meanwhile share it.
    pub fn ask(&mut self, peers: &mut Peers) {
        if self.own.keys().all(|id| id.is_shared) {
            self.begin(peers, false, LONG_WAIT);
        }
    }

    /// For a rank that has waited for `interval`: sees to it that there will be a fresh verdict.
    pub fn want_verdict(&mut self, peers: &mut Peers, interval: Duration) {
        let life = (interval / 2).min(Duration::from_secs(10));
        if self.verdict.as_ref().is_none_or(|(_, at, _)| peers.now >= *at + life) {
            self.verdict = None;
            if self.leader.is_none_or(|(_, until)| peers.now >= until) {
                self.begin(peers, true, interval.min(LONG_WAIT));
            }
        }
    }

    /// `None` until the verdict has come. Only the first rank of a process to ask gets its text.
    pub fn take_verdict(&mut self) -> Option<Option<Arc<str>>> {
        let (text, _, is_taken) = self.verdict.as_mut()?;
        Some((!std::mem::replace(is_taken, true) && !text.is_empty()).then(|| text.clone()))
    }

    fn begin(&mut self, peers: &mut Peers, is_shared: bool, stuck_after: Duration) {
        self.last_number += 1;
        let id = QueryId { origin: peers.name, number: self.last_number, is_shared };
        let (began, round, answers) = (peers.now, Round::First, Vec::new());
        self.own.insert(id, Own { began, round, has_gaps: false, answers, bytes: 0, stuck_after });
        self.follow(id, peers.now);
        peers.set_alarm(began + WINDOW);
        self.join(peers, id, round, None, Vec::new());
    }

    /// Of shared queries that meet, the one with the least id goes on. False if that is another.
    fn follow(&mut self, id: QueryId, now: Instant) -> bool {
        if id.is_shared {
            match self.leader.filter(|(other, until)| *other != id && now < *until) {
                Some((other, _)) if other < id && other.origin != id.origin => return false,
                Some((other, _)) => {
                    self.own.remove(&other);
                    self.relays.retain(|key, _| key.0 != other);
                }
                None => {}
            }
            self.leader = Some((id, now + ROUND_LIFE));
        }
        true
    }

    fn note_seen(&mut self, id: QueryId, round: Option<Round>) {
        self.seen.truncate(MOST_SEEN - 1);
        self.seen.push_front((id, round));
    }

    /// The neighbours that have long left a question unanswered.
    pub(super) fn silent(&self, now: Instant) -> impl Iterator<Item = Name> {
        self.owing.iter().filter(move |(_, since)| now >= **since + SILENCE).map(|(name, _)| *name)
    }

    fn neighbours(&mut self, peers: &Peers, except: Option<Name>) -> BTreeSet<Name> {
        let mut names = BTreeSet::from_iter(peers.held().filter(|name| peers.is_connected(name)));
        self.owing.retain(|name, _| names.contains(name));
        self.silent(peers.now).chain(except).for_each(|name| _ = names.remove(&name));
        names
    }

    fn join(
        &mut self,
        peers: &mut Peers,
        id: QueryId,
        round: Round,
        parent: Option<Name>,
        gaps: Vec<Gap>,
    ) {
        let mut awaited = self.neighbours(peers, parent);
        for name in &awaited {
            self.owing.entry(*name).or_insert(peers.now);
            send(peers, *name, id, Query::Ask(round, gaps.clone()));
        }
        awaited.insert(peers.name);
        let (expires, batch, baseline) = (peers.now + ROUND_LIFE, Vec::new(), Baseline::new());
        let relay = Relay { parent, awaited, batch, flush_at: None, expires, gaps, baseline };
        self.relays.insert((id, round), relay);
        self.note_seen(id, Some(round));
        peers.set_alarm(expires);
        peers.outputs.push_back(Output::Observe(id, round));
    }

    /// A new connection has carried no question.
    pub fn connected(&mut self, name: Name) {
        self.owing.remove(&name);
    }

    pub fn hear(&mut self, peers: &mut Peers, from: Name, id: QueryId, query: Query) {
        self.owing.remove(&from);
        match query {
            Query::Ask(round, mut gaps) => {
                let relay = self.relays.get(&(id, round));
                if relay.is_some_and(|relay| relay.awaited.contains(&from)) {
                    // Two questions that cross answer each other.
                    self.add(peers, from, id, round, Parts::default(), true);
                } else if relay.is_none()
                    && id.origin != peers.name
                    && self.relays.len() < MOST_ROUNDS
                    && !self.seen.contains(&(id, Some(round)))
                    && !self.seen.contains(&(id, None))
                    && self.follow(id, peers.now)
                {
                    gaps.truncate(MOST_GAPS);
                    self.join(peers, id, round, Some(from), gaps);
                } else {
                    let records = Parts::default();
                    send(peers, from, id, Query::Answer { round, records, is_last: true });
                }
            }
            Query::Answer { round, records, is_last } => {
                self.add(peers, from, id, round, records, is_last)
            }
            Query::Verdict(text) if !self.seen.contains(&(id, None)) => {
                self.spread(peers, id, text, Some(from))
            }
            Query::Verdict(_) => {}
        }
    }

    /// Takes this process's own answer.
    pub fn answer(
        &mut self,
        peers: &mut Peers,
        id: QueryId,
        round: Round,
        records: Parts,
        baseline: Baseline,
    ) {
        self.relays.entry((id, round)).and_modify(|relay| relay.baseline = baseline);
        self.add(peers, peers.name, id, round, records, true);
    }

    /// Takes the records of a neighbour, or of this process.
    fn add(
        &mut self,
        peers: &mut Peers,
        from: Name,
        id: QueryId,
        round: Round,
        records: Parts,
        is_last: bool,
    ) {
        let relay = self.relays.get_mut(&(id, round));
        let Some(relay) = relay.filter(|relay| relay.awaited.contains(&from)) else { return };
        if is_last {
            relay.awaited.remove(&from);
        }
        if let Some(own) = self.own.get_mut(&id) {
            if (own.bytes..own.bytes + records.size()).contains(&MOST_BYTES) {
                own.answers.push(Parts::one(0, &Record::Omitted(peers.name)));
            }
            own.bytes += records.size();
            own.answers.extend(Some(records).filter(|it| it.size() > 0 && own.bytes <= MOST_BYTES));
            return self.advance(peers, id);
        }
        relay.batch.extend(Some(records).filter(|records| records.size() > 0));
        let is_full = relay.batch.iter().map(Parts::size).sum::<usize>() >= LARGEST_BATCH;
        if relay.awaited.is_empty() || is_full {
            relay.flush(peers, id, round);
        } else if !relay.batch.is_empty() {
            peers.set_alarm(*relay.flush_at.get_or_insert(peers.now + HOLD));
        }
    }

    /// Takes a query of this process to its next round, or to its end, if it is time.
    fn advance(&mut self, peers: &mut Peers, id: QueryId) {
        let Some(own) = self.own.get_mut(&id) else { return };
        let is_whole = self.relays.get(&(id, own.round)).is_none_or(|it| it.awaited.is_empty());
        let due = own.began
            + match (own.round, is_whole, own.has_gaps) {
                (Round::First, ..) | (Round::Second, true, false) => WINDOW,
                (Round::Second, true, true) => GRACE,
                (Round::Second, false, _) => LIMIT,
            };
        if peers.now < due {
            peers.set_alarm(due);
        } else if own.round == Round::First {
            let gaps = gaps(&own.answers);
            // A process that was itself held up gives the second round its full time.
            own.began = own.began.max(peers.now.checked_sub(GRACE).unwrap_or(own.began));
            (own.round, own.has_gaps) = (Round::Second, !gaps.is_empty());
            peers.set_alarm(own.began + LIMIT);
            self.join(peers, id, Round::Second, None, gaps);
        } else if let Some(Own { answers, stuck_after, .. }) = self.own.remove(&id) {
            self.relays.retain(|key, _| key.0 != id);
            if id.is_shared {
                // A panic of the control thread would fail the job that is only being looked at.
                let verdict = || Verdict::of(&Job::new(records(&answers)), stuck_after).warning();
                self.spread(peers, id, catch_unwind(verdict).unwrap_or_default(), None);
            } else {
                peers.outputs.push_back(Output::Status(answers));
            }
        }
    }

    fn spread(&mut self, peers: &mut Peers, id: QueryId, text: String, source: Option<Name>) {
        self.note_seen(id, None);
        self.leader.take_if(|leader| leader.0 == id);
        for name in self.neighbours(peers, source) {
            send(peers, name, id, Query::Verdict(text.clone()));
        }
        self.verdict = Some((text.into(), peers.now, false));
    }

    pub fn handle_timeout(&mut self, peers: &mut Peers) {
        let now = peers.now;
        for (&(id, round), relay) in &mut self.relays {
            if relay.flush_at.is_some_and(|at| at <= now) {
                relay.flush(peers, id, round);
            }
        }
        for id in Vec::from_iter(self.own.keys().copied()) {
            self.advance(peers, id);
        }
        self.relays.retain(|(id, _), relay| now < relay.expires || self.own.contains_key(id));
        for relay in self.relays.values().filter(|relay| now < relay.expires) {
            peers.set_alarm(relay.flush_at.unwrap_or(relay.expires));
        }
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.relays.is_empty() && self.own.is_empty()
    }
}

impl Relay {
    fn flush(&mut self, peers: &mut Peers, id: QueryId, round: Round) {
        let (records, is_last) = (Parts::concat(&self.batch), self.awaited.is_empty());
        (self.batch, self.flush_at) = (Vec::new(), None);
        if let Some(parent) = self.parent {
            send(peers, parent, id, Query::Answer { round, records, is_last });
        }
    }
}
