//! Puts the answers to a query together. They come from peers, so none is taken on trust.
//!
//! A *rank* here is a process, with its places in all its communicators. Where ranks are threads, it
//! is one thread.

use crate::wire::status::Waiting;
use crate::wire::status::{Absentee, Awaited, Counts, Process, Progress, Record, Sample, Sign};
use crate::wire::{Departure, MOST_RANKS, Name};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// What has become of a rank's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Liveness {
    /// It ended without a goodbye.
    Dead,
    /// It has died or exited.
    Gone,
    /// It has exited, or destroyed its communicators.
    Left,
    /// By a signal or a debugger.
    Stopped,
    /// Its host answers and it does not, and no process beside it could ask the kernel why.
    Silent,
    /// It runs, and did not answer in time.
    Unresponsive,
    /// Its host does not answer.
    Unreachable,
    /// An init waits for it.
    NotJoined,
    /// It has answered.
    Running,
}

/// A rank's place in one communicator.
pub struct Place {
    /// Its index in [`Job::ranks`].
    pub rank: usize,
    pub progress: Option<Progress>,
    /// Whether `progress` is of now, and not of when it was last heard from.
    pub is_current: bool,
    pub departure: Option<Departure>,
    /// If it answered.
    pub sample: Option<Sample>,
}

pub struct Communicator {
    pub id: u64,
    pub name: String,
    pub size: u32,
    /// Whether its ranks are still in their init.
    pub is_forming: bool,
    pub failure: Option<String>,
    pub places: BTreeMap<u32, Place>,
}

pub struct Rank {
    /// `None` if it has not joined.
    pub process: Option<Process>,
    pub liveness: Liveness,
    /// Indexes into [`Job::communicators`], with its number in each. The first gives it its name.
    pub places: Vec<(usize, u32)>,
}

/// The communicators that are linked by their processes.
pub struct Job {
    /// Its name, without arguments.
    pub program: String,
    /// The largest comes first, and of equals the oldest.
    pub communicators: Vec<Communicator>,
    /// Those of the first communicator come first, in order.
    pub ranks: Vec<Rank>,
    /// Whether records were left out, as there were too many.
    pub is_partial: bool,
}

/// What has been said of one communicator.
#[derive(Default)]
struct Heard {
    samples: BTreeMap<u32, Sample>,
    absentees: BTreeMap<u32, Absentee>,
}

impl Heard {
    /// A rank that answered. Each has one.
    fn any(&self) -> &Sample {
        self.samples.values().next().expect("it has a sample")
    }

    fn is_forming(&self) -> bool {
        matches!(&self.any().wait, Some(wait) if wait.on == Awaited::Init)
    }

    fn processes(&self) -> impl Iterator<Item = Name> {
        let absent = self.absentees.values().map(|it| it.process.name);
        self.samples.values().map(|it| it.process.name).chain(absent)
    }

    /// Whether it has failed or lacks a rank, and the job has gone on with another.
    fn is_replaced(&self) -> bool {
        self.samples.values().any(|it| it.has_successor)
            && (self.samples.values().any(|it| it.failure.is_some()) || !self.absentees.is_empty())
    }
}

fn sort(records: impl Iterator<Item = Record>) -> (Vec<Heard>, BTreeMap<Name, Sign>) {
    let (mut samples, mut absentees, mut signs) = (Vec::new(), Vec::new(), BTreeMap::new());
    let mut note = |name, sign: Sign| {
        let known = signs.entry(name).or_insert(sign);
        *known = sign.max(*known);
    };
    for record in records {
        match record {
            Record::Rank(sample) => samples.push(*sample),
            Record::Sign(name, sign) => note(name, sign),
            Record::Omitted(_) => {}
            Record::Absentee(absentee) => {
                match absentee.departure {
                    Some(Departure::Died) => note(absentee.process.name, Sign::Died),
                    Some(Departure::Missing(_)) => note(absentee.process.name, Sign::Missing),
                    _ => {}
                }
                absentees.push(absentee);
            }
        }
    }
    // A process's second answer replaces all of its first.
    let twice = samples.iter().filter(|it| it.round_is_second).map(|it| it.process.name);
    let twice = BTreeSet::from_iter(twice);
    samples.retain(|it| it.round_is_second || !twice.contains(&it.process.name));
    // One that has answered only the first round has been stopped since, or has ended.
    let once = samples.iter().filter(|it| !it.round_is_second && !twice.is_empty());
    for name in once.map(|it| it.process.name) {
        signs.entry(name).or_insert(Sign::Unresponsive);
    }
    let mut all = BTreeMap::<u64, Heard>::new();
    for sample in samples.into_iter().filter(|it| it.rank < it.size) {
        if sample.size as usize <= MOST_RANKS {
            all.entry(sample.context).or_default().samples.insert(sample.rank, sample);
        }
    }
    absentees.sort_by_key(|absentee| absentee.is_current);
    for absentee in absentees {
        if let Some(heard) = all.get_mut(&absentee.context)
            && !heard.samples.contains_key(&absentee.rank)
            && absentee.rank < heard.any().size
        {
            heard.absentees.insert(absentee.rank, absentee);
        }
    }
    (all.into_values().collect(), signs)
}

/// Leaves out the communicators that the job has recovered from, and the idle ones that have a rank
/// which it went on without.
fn leave_out_the_past(all: &mut Vec<Heard>) {
    let is_idle = |heard: &Heard| heard.samples.values().all(|it| it.wait.is_none());
    let is_past = |heard: &Heard| heard.is_replaced() && is_idle(heard);
    if all.iter().all(is_past) {
        return;
    }
    let past = Vec::from_iter(all.extract_if(.., |heard| is_past(heard)));
    let lost = past.iter().flat_map(|heard| heard.absentees.values().map(|it| it.process.name));
    let mut lost = BTreeSet::from_iter(lost);
    for sample in all.iter().flat_map(|heard| heard.samples.values()) {
        lost.remove(&sample.process.name);
    }
    let is_whole = |heard: &Heard| !heard.processes().any(|name| lost.contains(&name));
    if all.iter().any(is_whole) {
        all.retain(|heard| is_whole(heard) || !is_idle(heard));
    }
}

/// The processes that have two ranks in one communicator.
fn with_threads(all: &[Heard]) -> BTreeSet<Name> {
    let repeated = |heard: &Heard| {
        let mut seen = BTreeSet::new();
        Vec::from_iter(heard.processes().filter(|name| !seen.insert(*name)))
    };
    all.iter().flat_map(repeated).collect()
}

impl Job {
    /// It has no ranks if none has answered.
    pub fn new(records: impl Iterator<Item = Record>) -> Self {
        let mut is_partial = false;
        let (mut all, signs) =
            sort(records.inspect(|it| is_partial |= matches!(it, Record::Omitted(_))));
        let samples = all.iter().flat_map(|heard| heard.samples.values());
        let samples =
            samples.filter(|it| it.round_is_second || !signs.contains_key(&it.process.name));
        let answered = BTreeSet::from_iter(samples.map(|it| it.process.name));
        leave_out_the_past(&mut all);
        all.sort_by_cached_key(|heard| {
            let age = heard.samples.values().map(|it| it.age).max();
            (heard.is_forming(), Reverse((heard.any().size, age)))
        });
        let program = all.first().map(|heard| heard.any().program.clone()).unwrap_or_default();
        let mut job = Self { program, communicators: Vec::new(), ranks: Vec::new(), is_partial };
        let (threaded, mut known) = (with_threads(&all), BTreeMap::new());
        let mut room_for_absent = 0..MOST_RANKS;
        for (index, mut heard) in all.into_iter().enumerate() {
            let Sample { context: id, name, size, .. } = heard.any().clone();
            let failure = heard.samples.values().find_map(|it| it.failure.clone());
            let (is_forming, mut places) = (heard.is_forming(), BTreeMap::new());
            let mut numbers =
                BTreeSet::from_iter(heard.samples.keys().chain(heard.absentees.keys()).copied());
            if is_forming {
                numbers.extend((0..size).zip(&mut room_for_absent).map(|(number, _)| number));
            }
            for number in numbers {
                let (who, mut place) =
                    Place::of(heard.samples.remove(&number), heard.absentees.remove(&number));
                let key = who
                    .as_ref()
                    .map(|(it, owner)| (it.name, threaded.contains(&it.name).then_some(*owner)));
                let next = job.ranks.len();
                place.rank = key.map_or(next, |key| *known.entry(key).or_insert(next));
                // Two ranks of one communicator are never one thread.
                if job
                    .ranks
                    .get(place.rank)
                    .is_some_and(|it| it.places.last().is_some_and(|last| last.0 == index))
                {
                    place.rank = next;
                }
                if place.rank == next {
                    let process = who.map(|(process, _)| process);
                    job.ranks.push(Rank {
                        process,
                        liveness: Liveness::NotJoined,
                        places: Vec::new(),
                    });
                }
                job.ranks[place.rank].places.push((index, number));
                places.insert(number, place);
            }
            job.communicators.push(Communicator { id, name, size, is_forming, failure, places });
        }
        job.judge_liveness(&answered, &signs);
        job
    }

    /// A process with no sign of its own shares the fate of its host.
    fn judge_liveness(&mut self, answered: &BTreeSet<Name>, signs: &BTreeMap<Name, Sign>) {
        let shows_host = |process: &&Process| {
            answered.contains(&process.name) || signs.get(&process.name) == Some(&Sign::Silent)
        };
        let processes = self.ranks.iter().filter_map(|rank| rank.process.as_ref());
        let living_hosts =
            BTreeSet::from_iter(processes.filter(shows_host).map(|it| it.host.clone()));
        for index in 0..self.ranks.len() {
            let has_left = self.places(index).all(|(_, place)| {
                matches!(place.departure, Some(Departure::Left | Departure::Aborted))
            });
            let Some(Process { name, host, .. }) = &self.ranks[index].process else { continue };
            self.ranks[index].liveness = match signs.get(name) {
                Some(Sign::Died) => Liveness::Dead,
                _ if answered.contains(name) => Liveness::Running,
                Some(Sign::Left) => Liveness::Left,
                _ if has_left => Liveness::Left,
                Some(Sign::Missing) => Liveness::Gone,
                Some(Sign::Stopped) => Liveness::Stopped,
                Some(Sign::Unresponsive) => Liveness::Unresponsive,
                Some(Sign::Silent) => Liveness::Silent,
                None if self.is_partial => Liveness::Unresponsive,
                None if living_hosts.contains(host) => Liveness::Silent,
                Some(Sign::Unreachable) | None => Liveness::Unreachable,
            };
        }
    }

    /// A rank's place in each of its communicators.
    pub fn places(&self, rank: usize) -> impl Iterator<Item = (&Communicator, &Place)> {
        self.ranks[rank].places.iter().map(|(index, number)| {
            let communicator = &self.communicators[*index];
            (communicator, &communicator.places[number])
        })
    }

    /// What a rank has said of itself.
    pub fn samples(&self, rank: usize) -> impl Iterator<Item = &Sample> {
        self.places(rank).filter_map(|(_, place)| place.sample.as_ref())
    }

    /// A rank's counts in all its communicators.
    pub fn totals(&self, rank: usize) -> Counts {
        sum(self.samples(rank).map(|sample| sample.totals))
    }

    /// The same between the two rounds, with the nanoseconds between them.
    pub fn recent(&self, rank: usize) -> Option<(Counts, u64)> {
        let recent = || self.samples(rank).filter_map(|sample| sample.recent.as_ref());
        let window =
            recent().map(|it| it.window.as_nanos().try_into().unwrap_or(u64::MAX)).max()?;
        Some((sum(recent().map(|it| it.counts)), window.max(1)))
    }

    /// Whether a call of the rank finished between the two rounds.
    pub fn is_busy(&self, rank: usize) -> bool {
        self.recent(rank).is_some_and(|(counts, _)| counts.calls > 0)
    }
}

impl Place {
    pub fn wait(&self) -> Option<&Waiting> {
        self.sample.as_ref()?.wait.as_ref()
    }

    /// With its process and owner, if those are known.
    fn of(sample: Option<Sample>, absentee: Option<Absentee>) -> (Option<(Process, u32)>, Self) {
        let (who, progress, is_current, departure) = match (&sample, absentee) {
            (Some(it), _) => {
                let who = (it.process.clone(), it.owner);
                (Some(who), Some(it.progress.clone()), true, it.departure.clone())
            }
            (None, Some(it)) => {
                (Some((it.process, it.owner)), it.progress, it.is_current, it.departure)
            }
            (None, None) => (None, None, false, None),
        };
        (who, Self { rank: 0, progress, is_current, departure, sample })
    }
}

fn sum(all: impl Iterator<Item = Counts>) -> Counts {
    all.fold(Counts::default(), |sum, more| Counts {
        calls: sum.calls.saturating_add(more.calls),
        bytes_sent: sum.bytes_sent.saturating_add(more.bytes_sent),
        nanoseconds_waited: sum.nanoseconds_waited.saturating_add(more.nanoseconds_waited),
    })
}
