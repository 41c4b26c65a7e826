//! What a seed stands for.

use super::random::Random;
use std::time::Duration;

pub const HOST_TIMEOUT: Duration = Duration::from_secs(8);

/// What all ranks do next, each after a barrier. They recover from any failure, and go on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Barrier,
    /// By parity, with no control message. The parent may be kept.
    Split {
        keeps_parent: bool,
    },
    /// The same through a bootstrap.
    Derive,
    /// Without the last rank.
    Shrink,
    Grow,
    Recover,
    /// Gets stuck, by the scenario's plan.
    Stall,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    Kill,
    /// Every process of the victim's host.
    KillHost,
    Abort,
    Stop(Duration),
    /// One connection between hosts.
    Reset,
    /// Blocks these directions between hosts, for a time or for ever.
    Cut(Vec<(usize, usize)>, Option<Duration>),
}

/// The messages that count towards a fault. The process that sends the last is its victim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    SentBy(usize),
    InAgreement,
    /// It strikes once the last rank has finished the init.
    AfterInit,
}

/// What must come of a run, beyond what must hold in all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// No call fails.
    Harmless,
    /// Processes end, and the network stays whole: every other rank finishes, unless the init fails.
    Crashes,
    /// One path is cut for good: the ranks of at most one host are lost.
    OneCut,
    /// The hosts split for good: exactly the side with the quorum finishes.
    Partition,
    Anything,
}

/// Where a rank gets stuck.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stall {
    Outside,
    /// In the world, its row or its column.
    Barrier(usize),
    Receive(usize),
}

/// For [`Operation::Stall`].
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub width: usize,
    pub stalls: Vec<Stall>,
    /// By the process that each strikes.
    pub faults: Vec<(usize, Fault)>,
    /// The rank that `collrs status` asks, and so many milliseconds after the faults.
    pub asker: Option<(usize, usize)>,
    /// Whether every rank that waits wants the verdict for its warning, at that time.
    pub warns: bool,
}

impl Plan {
    /// The ranks of the world, of the row of `rank` or of its column.
    pub fn members(&self, kind: usize, rank: usize) -> Vec<usize> {
        let line = |rank: usize| [0, rank / self.width, rank % self.width][kind];
        (0..self.stalls.len()).filter(|other| line(*other) == line(rank)).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub kind: Kind,
    /// The host of each process, and the process of each rank.
    pub hosts: Vec<usize>,
    pub processes: Vec<usize>,
    pub program: Vec<Operation>,
    pub faults: Vec<(Trigger, usize, Fault)>,
    pub timeout: Option<Duration>,
    pub host_timeout: Duration,
    /// Whether processes stay after their ranks have finished, as if they had another job.
    pub stays: bool,
    /// How often a rank without a quorum tries again.
    pub retries: usize,
    /// The most that a message takes, in microseconds.
    pub latency: usize,
    pub plan: Plan,
}

/// Both ways between the hosts in `side` and the others, or one way.
fn partition(random: &mut Random, hosts: usize) -> Vec<(usize, usize)> {
    let (side, is_one_way) = (random.pick(1..(1 << hosts) - 1), random.one_in(3));
    let pairs = (0..hosts).flat_map(|from| (0..hosts).map(move |to| (from, to)));
    let has = |host: usize| side >> host & 1 == 1;
    pairs.filter(|(from, to)| has(*from) != has(*to) && (has(*from) || !is_one_way)).collect()
}

fn one_path(random: &mut Random, hosts: usize) -> Vec<(usize, usize)> {
    let from = random.pick(0..hosts);
    let to = (from + random.pick(1..hosts)) % hosts;
    [(from, to), (to, from)][..random.pick(1..3)].into()
}

impl Scenario {
    /// `ranks` ranks, each in a process, that make a barrier and meet no fault.
    pub fn plain(ranks: usize, per_host: usize) -> Self {
        Self {
            kind: Kind::Harmless,
            hosts: (0..ranks).map(|rank| rank / per_host).collect(),
            processes: (0..ranks).collect(),
            program: vec![Operation::Barrier],
            faults: Vec::new(),
            timeout: None,
            host_timeout: HOST_TIMEOUT,
            stays: false,
            retries: 0,
            latency: 200,
            plan: Plan::default(),
        }
    }

    pub fn new(random: &mut Random) -> Self {
        use {Kind::*, Operation::*};
        let kind =
            [Harmless, Crashes, Crashes, Crashes, Crashes, OneCut, Partition, Anything, Anything]
                [random.pick(0..9)];
        let count = if random.one_in(24) { random.pick(10..22) } else { random.pick(2..7) };
        let hosts = random.pick(if kind == Crashes { 1 } else { 2 }..count.min(5) + 1);
        let mut scenario = Self {
            kind,
            stays: random.one_in(3),
            retries: random.pick(0..3),
            ..Self::plain(count, 1)
        };
        scenario.latency = [50, 1000, 30_000][random.pick(0..3)];
        scenario.hosts = (0..count)
            .map(|process| if process < hosts { process } else { random.pick(0..hosts) })
            .collect();
        scenario.processes.extend(random.one_in(5).then(|| random.pick(0..count)));
        for rank in 1..scenario.processes.len() {
            scenario.processes.swap(rank, random.pick(0..rank + 1));
        }
        if matches!(kind, OneCut | Partition) {
            let paths =
                if kind == OneCut { one_path(random, hosts) } else { partition(random, hosts) };
            scenario.faults.push((Trigger::AfterInit, 0, Fault::Cut(paths, None)));
            scenario.program = vec![Barrier; 2];
            return scenario;
        }
        // The sides recover while the network is split, and those that lack a quorum try again after.
        if kind == Anything && random.one_in(3) {
            let cut = Fault::Cut(partition(random, hosts), Some(random.millis(9000..14_000)));
            scenario.faults.push((Trigger::AfterInit, 0, cut));
            scenario.retries = 2;
        }
        let operations = [
            Split { keeps_parent: false },
            Split { keeps_parent: true },
            Derive,
            Shrink,
            Grow,
            Recover,
            Recover,
        ];
        scenario.program = (0..random.pick(1..3))
            .map(|_| operations[random.pick(0..7)])
            .chain([Barrier])
            .collect();
        scenario.timeout = (kind == Anything && random.one_in(5)).then(|| random.millis(500..6000));
        for index in 0..random.pick(1..4) {
            let paths = |random: &mut Random| {
                if random.one_in(3) { one_path(random, hosts) } else { partition(random, hosts) }
            };
            let fault = match (kind, random.pick(0..8)) {
                (Harmless | Crashes | Anything, 0) => Fault::Stop(random.millis(1..2000)),
                (Harmless | Crashes | Anything, 1) | (Harmless, 2..5) => Fault::Reset,
                (Harmless, _) if index == 0 => {
                    Fault::Cut(paths(random), Some(random.millis(1..5000)))
                }
                (Harmless, _) => Fault::Reset,
                (Crashes, 2) => Fault::KillHost,
                (Crashes, 3) => Fault::Abort,
                (Crashes, _) | (Anything, 2) => Fault::Kill,
                (_, choice) => {
                    Fault::Cut(paths(random), (choice > 4).then(|| random.millis(1000..16_000)))
                }
            };
            let (trigger, messages) = match random.pick(0..2) {
                0 => (Trigger::InAgreement, 12 * count),
                _ => (Trigger::SentBy(random.pick(0..count)), 40 * scenario.program.len()),
            };
            scenario.faults.push((trigger, random.pick(0..messages), fault));
        }
        scenario
    }
}
