//! The patterns of messages that algorithms are made of, counted on a layout of ranks.

use super::{Capabilities, Machine};
use crate::algorithms::tree::{self, Node};
use crate::schedule::Topology;

/// Rounds that are alike. Counts are for one round.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stage {
    pub rounds: f64,
    /// How many rounds' worth of work falls on one rank or link, when segments follow each other.
    pub turns: f64,
    /// The size of a message.
    pub bytes: f64,
    /// Messages within hosts.
    pub local: Ends,
    /// Messages between hosts.
    pub remote: Ends,
    /// Messages through the busiest host's link, in its busier direction.
    pub link: f64,
    /// The most connections of a rank, where that can grow with the job.
    pub connections: f64,
    /// The peers in shared memory that every rank waits for, where that can grow with the job.
    pub polls: f64,
    /// How many blocks each rank copies within its own memory; they add up to one message.
    pub copies: f64,
    /// Whether only one rank of a host waits.
    pub collects: bool,
}

/// How many times a message is written or read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ends {
    /// By the busiest rank.
    pub rank: f64,
    /// By all ranks.
    pub job: f64,
}

impl Stage {
    fn new(bytes: f64) -> Self {
        Self { rounds: 1.0, turns: 1.0, bytes, ..Self::default() }
    }

    pub fn times(self, rounds: f64) -> Self {
        Self { rounds, turns: rounds, ..self }
    }

    /// Rounds that each fall on another rank.
    pub fn relayed(self, rounds: f64) -> Self {
        Self { rounds, turns: 1.0, ..self }
    }
}

/// How a rank serves several peers.
#[derive(Clone, Copy, PartialEq)]
pub enum Fan {
    /// It sends each its own message.
    Out,
    /// It sends all the same message, which shared memory holds once.
    Shared,
    /// It receives from each.
    In,
}

/// `lg count`, rounded up.
pub fn doublings(count: usize) -> f64 {
    count.next_power_of_two().ilog2().into()
}

/// What the formulas need to know of a machine.
pub struct Layout<'a> {
    topology: &'a Topology,
    within_host: &'static Capabilities,
    /// The ranks of the largest host, which stands for all.
    largest: &'a [usize],
    pub subtrees: Vec<Node>,
    pub size: f64,
    pub hosts: f64,
    /// The most ranks for each core of a host.
    pub crowding: f64,
}

impl<'a> Layout<'a> {
    pub fn new(machine: &'a Machine) -> Self {
        let Machine { topology, cores, paths, .. } = machine;
        let hosts = topology.hosts();
        let crowding =
            |(ranks, &cores): (&Vec<_>, &usize)| ranks.len() as f64 / cores.max(1) as f64;
        Self {
            topology,
            within_host: paths.within_host,
            largest: hosts.iter().rev().max_by_key(|ranks| ranks.len()).expect("a job has a host"),
            subtrees: tree::subtrees(topology),
            size: topology.size() as f64,
            hosts: hosts.len() as f64,
            crowding: hosts.iter().zip(cores).map(crowding).fold(0.0, f64::max),
        }
    }

    pub fn ranks(&self) -> usize {
        self.topology.size()
    }

    /// Every rank sends to every other.
    pub fn exchange(&self, fan: Fan, bytes: f64) -> Stage {
        let (near, far) = (self.host_size() - 1.0, self.size - self.host_size());
        Stage {
            local: self.everyone(self.writes(fan, near) + near),
            remote: self.everyone(2.0 * far),
            link: self.host_size() * far,
            polls: if self.within_host.polls_memory { near } else { 0.0 },
            connections: self.connections(near, far),
            ..Stage::new(bytes)
        }
    }

    /// One rank and `peers` of the others.
    pub fn star(&self, fan: Fan, peers: f64, bytes: f64) -> Stage {
        let far = peers * (self.size - self.size / self.hosts) / (self.size - 1.0).max(1.0);
        let (near, writes) = (peers - far, self.writes(fan, peers - far));
        Stage {
            local: Ends { rank: writes, job: writes + near },
            remote: Ends { rank: far, job: 2.0 * far },
            link: far,
            connections: self.connections(near, far),
            collects: fan == Fan::In,
            ..Stage::new(bytes)
        }
    }

    /// Each host's leader and its neighbours.
    pub fn host_stars(&self, fan: Fan, bytes: f64) -> Stage {
        self.local_stars(fan, self.hosts, self.host_size() - 1.0, bytes)
    }

    /// Each subtree's ranks send to its holder.
    pub fn subtree_stars(&self, bytes: f64) -> Stage {
        self.local_stars(Fan::In, self.subtrees.len() as f64, self.subtree_size() - 1.0, bytes)
    }

    /// Every rank swaps a message with its like in the sibling node at `distance`.
    pub fn swap(&self, distance: usize, bytes: f64) -> Stage {
        let crossing = self.crossing(|rank| rank ^ distance);
        self.pairs(2.0, self.size, crossing / self.host_size(), crossing, bytes)
    }

    /// Every rank sends to the one `distance` after it.
    pub fn shift(&self, distance: usize, bytes: f64) -> Stage {
        let crossing = self.crossing(|rank| rank + distance);
        self.pairs(2.0, self.size, crossing / self.host_size(), crossing, bytes)
    }

    /// One message between each two nodes that join at `distance`.
    pub fn branch(&self, distance: usize, bytes: f64) -> Stage {
        let rights = (distance..self.ranks()).step_by(2 * distance);
        let crosses = |&right: &usize| {
            self.topology.host_of(right) != self.topology.host_of(right - distance)
        };
        let messages = rights.len() as f64;
        let link = (2.0 * rights.filter(crosses).count() as f64 / self.hosts).ceil();
        self.pairs(1.0, messages, link.min(1.0), link, bytes)
    }

    /// Every rank sends to the next in the order of hosts.
    pub fn ring(&self, bytes: f64) -> Stage {
        let link = f64::from(self.hosts > 1.0);
        self.pairs(2.0, self.size, link * self.hosts / self.size, link, bytes)
    }

    /// A rank passes a message on, to another host or within its own.
    pub fn hop(&self, remote: bool, bytes: f64) -> Stage {
        self.pairs(2.0, 1.0, f64::from(remote), f64::from(remote), bytes)
    }

    /// The leaders of hosts swap messages, or go down a tree.
    pub fn leaders(&self, swap: bool, bytes: f64) -> Stage {
        let rounds = doublings(self.topology.hosts().len());
        let (ends, messages) =
            if swap { (2.0, self.hosts) } else { (1.0, (self.hosts - 1.0) / rounds) };
        self.pairs(ends, messages, 1.0, 1.0, bytes).times(rounds)
    }

    /// Each subtree reduces every block, and sends it to its owner.
    pub fn subtree_exchange(&self, raw: f64, partial: f64) -> [Stage; 2] {
        let (size, subtrees) = (self.subtree_size(), self.subtrees.len() as f64);
        let within = Stage {
            local: self.everyone(2.0 * self.size * (size - 1.0) / size),
            connections: self.connections(size - 1.0, 0.0),
            ..Stage::new(raw)
        };
        let home = self.topology.host_of(self.largest[0]);
        let here = self.subtrees.iter().filter(|node| self.topology.host_of(node.start) == home);
        let (here, owners) = (here.count() as f64, self.host_size());
        let smallest = self.subtrees.iter().map(Node::len).min().unwrap_or(1) as f64;
        let (sent, received) = ((self.size - owners) / smallest, subtrees - here);
        let between = Stage {
            local: self.everyone(2.0 * (here - 1.0)),
            remote: Ends { rank: sent + received, job: 2.0 * self.size * received },
            link: (here * (self.size - owners)).max(owners * received),
            connections: self.connections(here - 1.0, sent.max(received)),
            ..Stage::new(if size > 1.0 { partial } else { raw })
        };
        [within, between]
    }

    /// Each block goes to one rank of each host, which shares it there.
    pub fn relay_exchange(&self, bytes: f64) -> [Stage; 2] {
        let (near, far) = (self.host_size() - 1.0, self.size - self.host_size());
        let (writes, relayed) = (self.writes(Fan::Shared, near), far / self.host_size());
        let between = Stage {
            local: self.everyone(writes + near),
            remote: self.everyone(self.hosts - 1.0 + relayed),
            link: self.host_size() * (self.hosts - 1.0),
            connections: self.connections(near, self.hosts - 1.0),
            ..Stage::new(bytes)
        };
        [between, Stage { local: self.everyone(relayed * (writes + near)), ..Stage::new(bytes) }]
    }

    /// `messages` between pairs of ranks, of which the share `remote` cross hosts.
    fn pairs(&self, ends: f64, messages: f64, remote: f64, link: f64, bytes: f64) -> Stage {
        let share = |share: f64| Ends { rank: ends * share, job: 2.0 * messages * share };
        Stage { local: share(1.0 - remote), remote: share(remote), link, ..Stage::new(bytes) }
    }

    fn local_stars(&self, fan: Fan, stars: f64, peers: f64, bytes: f64) -> Stage {
        let (writes, leaves) = (self.writes(fan, peers), self.size - stars);
        Stage {
            local: Ends { rank: writes, job: leaves + leaves.min(stars * writes) },
            connections: self.connections(peers, 0.0),
            collects: fan == Fan::In,
            ..Stage::new(bytes)
        }
    }

    /// How many ranks of the largest host have their `partner` on another.
    fn crossing(&self, partner: impl Fn(usize) -> usize) -> f64 {
        if self.hosts == 1.0 {
            return 0.0;
        }
        let host = |rank| self.topology.host_of(rank % self.ranks());
        self.largest.iter().filter(|&&rank| host(partner(rank)) != host(rank)).count() as f64
    }

    fn writes(&self, fan: Fan, neighbours: f64) -> f64 {
        if fan == Fan::Shared && self.within_host.writes_once_for_many {
            neighbours.min(1.0)
        } else {
            neighbours
        }
    }

    fn connections(&self, near: f64, far: f64) -> f64 {
        if self.within_host.polls_memory { far } else { near + far }.round()
    }

    fn everyone(&self, rank: f64) -> Ends {
        Ends { rank, job: rank * self.size }
    }

    fn host_size(&self) -> f64 {
        self.largest.len() as f64
    }

    fn subtree_size(&self) -> f64 {
        self.subtrees.iter().map(Node::len).max().unwrap_or(1) as f64
    }
}
