//! The sums behind the statistics, by index.

use super::entry::Entry;
use super::names::{Name, USUAL_TRANSPORTS};
use super::snapshot::{Statistic, Statistics};
use crate::error::{Error, Result};
use crate::types::Routine;
use std::collections::BTreeMap;
use std::time::Duration;

const LONGEST_NAME: usize = 255;
/// Bounds the memory of a program that puts a counter's value into its names by mistake.
const MOST_NAMES: usize = 1 << 14;

#[derive(Clone, Default)]
struct OfRoutine {
    calls: Statistic,
    /// Sent, then received.
    payload: [Statistic; 2],
    algorithms: Vec<(&'static str, Statistic)>,
}

#[derive(Clone, Default)]
struct OfPeer {
    transport: &'static str,
    /// Over its link, and from device to device.
    payload: [Statistic; 2],
    on_device: [Statistic; 2],
    wait: Statistic,
}

#[derive(Clone)]
pub struct Sums {
    routines: Vec<OfRoutine>,
    peers: Vec<OfPeer>,
    pub wait: Statistic,
    named: BTreeMap<String, Statistic>,
}

impl OfRoutine {
    fn algorithm(&mut self, name: &'static str) -> &mut Statistic {
        let index = self.algorithms.iter().position(|known| known.0 == name).unwrap_or_else(|| {
            self.algorithms.push((name, Statistic::default()));
            self.algorithms.len() - 1
        });
        &mut self.algorithms[index].1
    }
}

impl Sums {
    pub fn new(transports: Vec<&'static str>) -> Self {
        let routines = vec![OfRoutine::default(); Routine::ALL.len()];
        let peer = |transport| OfPeer { transport, ..OfPeer::default() };
        let peers = transports.into_iter().map(peer).collect();
        Self { routines, peers, wait: Statistic::default(), named: BTreeMap::new() }
    }

    /// Adds the entry once for each of `factors`, with its sizes multiplied by that.
    pub fn add(&mut self, entry: &Entry, factors: Statistic) {
        let routine = &mut self.routines[entry.routine as usize];
        if let Some(bytes) = entry.call {
            routine.calls.add(bytes, factors);
        }
        if let Some((name, bytes)) = entry.algorithm {
            routine.algorithm(name).add(bytes, factors);
        }
        for message in &entry.messages {
            let direction = usize::from(message.received);
            routine.payload[direction].add(message.bytes, factors);
            let peer = &mut self.peers[message.peer];
            let payload = if entry.on_device { &mut peer.on_device } else { &mut peer.payload };
            payload[direction].add(message.bytes, factors);
        }
    }

    pub fn wait(&mut self, peers: &[usize], before: Duration, more: Duration) {
        let extend = |wait: &mut Statistic| {
            // A wait may have begun before a reset.
            wait.count += u64::from(before.is_zero() || wait.count == 0);
            wait.value += more.as_nanos() as u64;
            wait.max = wait.max.max(((before + more).as_nanos() as u64).min(wait.value));
        };
        extend(&mut self.wait);
        peers.iter().for_each(|peer| extend(&mut self.peers[*peer].wait));
    }

    /// A user's statistic, which starts at zero.
    pub fn named(&mut self, name: &str) -> Result<&mut Statistic> {
        if !self.named.contains_key(name) {
            let refuse = |why: String| Err(Error::argument(format!("the statistic's name {why}")));
            if name.is_empty() || name.len() > LONGEST_NAME {
                return refuse(format!("has {} bytes; expected 1 to {LONGEST_NAME}", name.len()));
            } else if name.contains('\0') {
                return refuse(format!("{name:?} holds a NUL"));
            } else if Name::parse(name).is_some() {
                return refuse(format!("{name:?} is kept for one that collrs counts"));
            } else if self.named.len() == MOST_NAMES {
                return refuse(format!("{name:?} is new, and there are {MOST_NAMES} already"));
            }
            self.named.insert(name.into(), Statistic::default());
        }
        Ok(self.named.get_mut(name).expect("the name is there"))
    }

    /// The calls, the bytes sent and the nanoseconds waited; and those for each peer.
    pub fn summary(&self) -> ([u64; 3], Vec<u64>) {
        let sum = |part: fn(&OfRoutine) -> u64| {
            self.routines.iter().map(part).fold(0, u64::saturating_add)
        };
        let waits = self.peers.iter().map(|peer| peer.wait.value).collect();
        ([sum(|it| it.calls.count), sum(|it| it.payload[0].value), self.wait.value], waits)
    }

    /// Zeroes every statistic, and keeps its name.
    pub fn reset(&mut self) {
        let zero = Statistic::default();
        for routine in &mut self.routines {
            (routine.calls, routine.payload) = (zero, [zero; 2]);
            routine.algorithms.iter_mut().for_each(|algorithm| algorithm.1 = zero);
        }
        for peer in &mut self.peers {
            *peer = OfPeer { transport: peer.transport, ..OfPeer::default() };
        }
        self.named.values_mut().for_each(|named| *named = zero);
        self.wait = zero;
    }

    pub fn into_statistics(mut self, algorithms: Vec<(Routine, &'static str)>) -> Statistics {
        for (routine, name) in algorithms {
            self.routines[routine as usize].algorithm(name);
        }
        let mut all = Statistics(self.named);
        let mut put = |name: Name, statistic| all.merge_one(name.to_string(), statistic);
        put(Name::Wait, self.wait);
        for (&routine, of) in Routine::ALL.iter().zip(self.routines) {
            // Looking at the statistics does not change them.
            if routine == Routine::MergeStats {
                continue;
            }
            put(Name::Calls(routine), of.calls);
            put(Name::Payload(routine, false), of.payload[0]);
            put(Name::Payload(routine, true), of.payload[1]);
            for (name, runs) in of.algorithms {
                put(Name::Algorithm(routine, name), runs);
            }
        }
        for (peer, of) in self.peers.into_iter().enumerate() {
            put(Name::PeerWait(peer), of.wait);
            for (received, payload) in [false, true].into_iter().zip(of.payload) {
                put(Name::Peer(peer, received), payload);
                for name in USUAL_TRANSPORTS {
                    put(Name::Transport(name, received), Statistic::default());
                }
                put(Name::Transport(of.transport, received), payload);
                put(Name::Peer(peer, received), of.on_device[usize::from(received)]);
                put(Name::Device(received), of.on_device[usize::from(received)]);
            }
        }
        all
    }
}
