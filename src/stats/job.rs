//! The files of many ranks, merged: the totals, who sent to whom, and who was waited for.

use super::file::{self, Origin, Unfinished};
use super::names::Name;
use super::report::{bytes, printable, table, time};
use super::snapshot::Statistics;
use crate::error::{Error, Result};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// A larger communicator's tables show only this many of the busiest pairs and the latest ranks.
const SHOWN: usize = 16;
/// A rank that was late by less is no straggler: a few samples could make it seem so.
const NOTICEABLE_NANOSECONDS: u64 = 10_000_000;

/// What the files of one rank say.
#[derive(Default)]
struct Rank {
    host: String,
    waited: u64,
    unfinished: Vec<Unfinished>,
}

#[derive(Default)]
struct Communicator {
    size: usize,
    ranks: BTreeMap<usize, Rank>,
    /// By sender and receiver: the bytes that each of the two counted.
    traffic: BTreeMap<(usize, usize), [u64; 2]>,
    /// By the rank that was waited for and the rank that waited.
    waits: BTreeMap<(usize, usize), u64>,
}

/// Merges statistics files, and displays as the report of `collrs stats`.
#[derive(Default)]
pub struct JobStatistics {
    merged: Statistics,
    /// By name, id and size.
    communicators: BTreeMap<(String, String, usize), Communicator>,
    /// The file that each rank came from.
    sources: BTreeMap<Origin, String>,
    /// Sets of statistics that do not say whose they are.
    anonymous: usize,
}

/// The payload that the ranks of one communicator sent each other.
pub struct Traffic {
    /// The communicator's name.
    pub name: String,
    /// Its size.
    pub ranks: usize,
    /// How many of its ranks have a file.
    pub files: usize,
    /// The sender, the receiver and the bytes.
    pub pairs: Vec<(usize, usize, u64)>,
}

impl JobStatistics {
    /// Adds the file called `source`, which holds `text`.
    pub fn add(&mut self, source: &str, text: &str) -> Result<()> {
        let documents =
            file::read(text).map_err(|error| Error::argument(format!("{source} {error}")))?;
        for file::Document { origin, unfinished, statistics } in documents {
            match origin {
                None => self.anonymous += 1,
                Some(origin) => {
                    if let Some(first) = self.sources.insert(origin.clone(), source.into()) {
                        let (rank, name) = (origin.rank, &origin.communicator);
                        return Err(Error::argument(format!(
                            "{source} repeats rank {rank} of {name:?} from {first}; give it once"
                        )));
                    }
                    let key = (origin.communicator.clone(), origin.id.clone(), origin.size);
                    self.communicators.entry(key).or_default().add(
                        &origin,
                        unfinished,
                        &statistics,
                    );
                }
            }
            self.merged.merge(&statistics);
        }
        Ok(())
    }

    /// The sums of all files, with the larger max.
    pub fn merged(&self) -> &Statistics {
        &self.merged
    }

    /// Who sent to whom, in each communicator.
    pub fn traffic(&self) -> Vec<Traffic> {
        let of = |((name, _, size), it): (&(String, String, usize), &Communicator)| {
            let pairs = it.traffic.iter().map(|(&(from, to), counted)| (from, to, moved(counted)));
            Traffic {
                name: name.clone(),
                ranks: *size,
                files: it.ranks.len(),
                pairs: pairs.collect(),
            }
        };
        self.communicators.iter().map(of).collect()
    }

    /// How many sets of statistics did not say whose they are.
    pub fn anonymous(&self) -> usize {
        self.anonymous
    }
}

/// How late a straggler is at the least, beside the longest waiting of any rank and the latest rank.
pub fn least_straggler(longest: u64, latest: u64) -> u64 {
    NOTICEABLE_NANOSECONDS.max(longest / 4).max(latest / 2)
}

/// Either end's file will do, if the other is missing.
fn moved(counted: &[u64; 2]) -> u64 {
    counted[0].max(counted[1])
}

fn grow(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}

impl Communicator {
    fn add(&mut self, origin: &Origin, unfinished: Vec<Unfinished>, statistics: &Statistics) {
        let Origin { rank, size, .. } = *origin;
        self.size = size;
        let own = self.ranks.entry(rank).or_default();
        (own.host, own.unfinished) = (printable(&origin.host), unfinished);
        for (name, statistic) in statistics.built_in().filter(|(_, it)| it.value > 0) {
            let sum = match name {
                Name::Wait => &mut own.waited,
                Name::Peer(to, false) => &mut self.traffic.entry((rank, to)).or_default()[0],
                Name::Peer(from, true) => &mut self.traffic.entry((from, rank)).or_default()[1],
                Name::PeerWait(peer) => self.waits.entry((peer, rank)).or_default(),
                _ => continue,
            };
            grow(sum, statistic.value);
        }
    }

    /// The most that any one rank waited for `rank`.
    fn waited_for(&self, rank: usize) -> u64 {
        self.waits.range((rank, 0)..=(rank, usize::MAX)).map(|(_, time)| *time).max().unwrap_or(0)
    }

    /// A rank that only passes a delay on waits as long as it is waited for, so it is not late.
    fn lateness(&self, rank: usize) -> u64 {
        self.waited_for(rank).saturating_sub(self.ranks.get(&rank).map_or(0, |own| own.waited))
    }

    /// The calls that ranks were in when their files were last written. Ranks that are alike share a line.
    fn show_unfinished(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut calls = BTreeMap::<_, (BTreeSet<usize>, u64)>::new();
        for (rank, own) in &self.ranks {
            for call in &own.unfinished {
                let (ranks, longest) = calls.entry(call.key()).or_default();
                ranks.insert(*rank);
                *longest = call.nanoseconds.max(*longest);
            }
        }
        for ((call, sequence, peer, _), (ranks, longest)) in calls.into_iter().take(SHOWN) {
            let sequence = sequence.map(|number| format!(" #{number}")).unwrap_or_default();
            let peer = peer.map(|peer| format!(" with rank {peer}")).unwrap_or_default();
            let named = Vec::from_iter(ranks.iter().take(SHOWN).map(usize::to_string)).join(", ");
            let more = if ranks.len() > SHOWN { ", ..." } else { "" };
            let (call, lasted) = (printable(call), time(longest));
            writeln!(
                f,
                "unfinished after {lasted}: {call}{sequence}{peer}, on rank {named}{more}"
            )?;
        }
        Ok(())
    }

    fn show_traffic(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.size <= SHOWN {
            let cell =
                |from, to| self.traffic.get(&(from, to)).map_or("-".into(), |it| bytes(moved(it)));
            let row = |from: usize| {
                std::iter::once(from.to_string())
                    .chain((0..self.size).map(|to| cell(from, to)))
                    .collect()
            };
            let mut heading = vec![String::from("from\\to")];
            heading.extend((0..self.size).map(|rank| rank.to_string()));
            table(f, &heading, (0..self.size).filter(|_| !self.traffic.is_empty()).map(row))?;
        } else {
            let mut pairs: Vec<_> = self.traffic.iter().collect();
            pairs.sort_by_key(|(_, counted)| Reverse(moved(counted)));
            let heading = [format!("busiest of {} pairs", pairs.len()), "payload".into()];
            let rows = pairs.iter().take(SHOWN).map(|((from, to), counted)| {
                vec![format!("{from} to {to}"), bytes(moved(counted))]
            });
            table(f, &heading, rows)?;
        }
        let uneven = self.traffic.iter().find(|((from, to), [sent, received])| {
            sent != received && self.ranks.contains_key(from) && self.ranks.contains_key(to)
        });
        if let Some(((from, to), [sent, received])) = uneven {
            writeln!(
                f,
                "rank {from} sent {sent} B to rank {to}, which received {received} B: a call did \
                 not finish on both, or they did not count over the same calls"
            )?;
        }
        Ok(())
    }

    fn show_waits(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // Only a rank that was waited for can be late, whatever size the files declare.
        let awaited = self.waits.keys().map(|(rank, _)| *rank);
        let known = (0..SHOWN).chain(awaited).filter(|rank| *rank < self.size);
        let mut ranks = Vec::from_iter(BTreeSet::from_iter(known));
        ranks.sort_by_cached_key(|rank| Reverse(self.lateness(*rank)));
        let row = |&rank: &usize| {
            let own = self.ranks.get(&rank);
            vec![
                rank.to_string(),
                own.map_or("?".into(), |own| own.host.clone()),
                own.map_or("?".into(), |own| time(own.waited)),
                time(self.waited_for(rank)),
                time(self.lateness(rank)),
            ]
        };
        let heading = ["rank", "host", "waited", "waited for", "late by"];
        table(f, &heading, ranks.iter().take(SHOWN).map(row))?;

        let longest = self.ranks.values().map(|rank| rank.waited).max().unwrap_or(0);
        let least = least_straggler(longest, self.lateness(ranks[0]));
        ranks.retain(|rank| self.lateness(*rank) >= least);
        writeln!(f)?;
        for &rank in ranks.iter().take(SHOWN) {
            let place =
                self.ranks.get(&rank).map_or("(no file)".into(), |it| format!("on {}", it.host));
            writeln!(f, "straggler: rank {rank} {place}, late by {}", time(self.lateness(rank)))?;
        }
        if ranks.is_empty() { writeln!(f, "straggler: none stands out") } else { Ok(()) }
    }
}

impl fmt::Display for JobStatistics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.merged.summarise(f)?;
        for ((name, id, size), communicator) in &self.communicators {
            let (name, id, ranks) = (printable(name), printable(id), &communicator.ranks);
            writeln!(f, "\ncommunicator {name} ({id}): {} of {size} ranks", ranks.len())?;
            let missing = (0..*size).filter(|rank| !ranks.contains_key(rank));
            let missing: Vec<_> = missing.take(SHOWN).map(|rank| rank.to_string()).collect();
            if !missing.is_empty() {
                let more = if size - ranks.len() > SHOWN { ", ..." } else { "" };
                writeln!(f, "no file for rank {}{more}", missing.join(", "))?;
            }
            communicator.show_unfinished(f)?;
            if *size > 1 {
                communicator.show_traffic(f)?;
                communicator.show_waits(f)?;
            }
        }
        if self.anonymous > 0 {
            let count = self.anonymous;
            writeln!(
                f,
                "\nwithout an \"origin\", and so in the totals only: {count} of the files"
            )?;
        }
        Ok(())
    }
}
