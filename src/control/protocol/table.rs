//! Who is in a communicator, and what messages call them.

use crate::wire::{Member, Name};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The ranks that one bootstrap has brought together, indexed by process and by host.
pub struct Table {
    pub members: Vec<Member>,
    /// Each process's ranks. A process's *place* is its index here.
    pub processes: Vec<Vec<u32>>,
    /// The places on each host, by [`Member::network`].
    pub hosts: BTreeMap<usize, Vec<u32>>,
    pub everyone: Arc<[u32]>,
    places: BTreeMap<Name, u32>,
}

impl Table {
    pub fn new(members: Vec<Member>) -> Self {
        let (mut processes, mut places) = (Vec::<Vec<u32>>::new(), BTreeMap::new());
        let mut hosts = BTreeMap::<_, Vec<u32>>::new();
        for (member, rank) in members.iter().zip(0..) {
            let place = *places.entry(member.address.name).or_insert_with(|| {
                hosts.entry(member.network).or_default().push(processes.len() as u32);
                processes.push(Vec::new());
                processes.len() as u32 - 1
            });
            processes[place as usize].push(rank);
        }
        Self { everyone: (0..members.len() as u32).collect(), members, processes, hosts, places }
    }

    pub fn place_of(&self, name: &Name) -> Option<u32> {
        self.places.get(name).copied()
    }

    /// The first rank of the process at `place`.
    pub fn at(&self, place: u32) -> &Member {
        &self.members[self.processes[place as usize][0] as usize]
    }
}

/// The ranks of a communicator: those of a table, or after a split some of them in any order.
#[derive(Clone)]
pub struct Ranks {
    pub table: Arc<Table>,
    subset: Option<Arc<[u32]>>,
}

impl Ranks {
    pub fn all(table: Arc<Table>) -> Self {
        Self { table, subset: None }
    }

    pub fn in_table(&self, rank: u32) -> u32 {
        self.subset.as_ref().map_or(rank, |subset| subset[rank as usize])
    }

    pub fn select(&self, ranks: impl Iterator<Item = u32>) -> Self {
        Self {
            table: self.table.clone(),
            subset: Some(ranks.map(|it| self.in_table(it)).collect()),
        }
    }

    pub fn size(&self) -> u32 {
        self.subset.as_ref().map_or(self.table.members.len(), |subset| subset.len()) as u32
    }

    pub fn everyone(&self) -> Arc<[u32]> {
        match self.subset {
            Some(_) => (0..self.size()).collect(),
            None => self.table.everyone.clone(),
        }
    }

    pub fn member(&self, rank: u32) -> &Member {
        &self.table.members[self.in_table(rank) as usize]
    }

    pub fn of_process(&self, place: u32) -> Vec<u32> {
        let ranks = &self.table.processes[place as usize];
        match self.subset {
            Some(_) => (0..self.size()).filter(|it| ranks.contains(&self.in_table(*it))).collect(),
            None => ranks.clone(),
        }
    }

    /// They ascend.
    pub fn of_host(&self, host: usize) -> Vec<u32> {
        if self.subset.is_some() {
            return (0..self.size()).filter(|rank| self.member(*rank).network == host).collect();
        }
        let places = self.table.hosts.get(&host).into_iter().flatten();
        let mut ranks = Vec::from_iter(places.flat_map(|place| self.of_process(*place)));
        ranks.sort_unstable();
        ranks
    }

    pub fn describe(&self, rank: u32) -> String {
        describe(rank as usize, self.member(rank))
    }
}

/// `rank 2 (host b, pid 4411)`
pub fn describe(rank: usize, Member { host, pid, .. }: &Member) -> String {
    format!("rank {rank} (host {host}, pid {pid})")
}

/// Ranks as errors hold them.
pub fn widen(ranks: &[u32]) -> Vec<usize> {
    ranks.iter().map(|rank| *rank as usize).collect()
}

/// `rank 3`, or `ranks 0, 2-5`. `ranks` ascend.
pub fn list(ranks: &[usize]) -> String {
    let runs =
        ranks.chunk_by(|rank, next| rank.checked_add(1) == Some(*next)).map(|run| match run {
            [first, _, .., last] => format!("{first}-{last}"),
            [first, second] => format!("{first}, {second}"),
            _ => run[0].to_string(),
        });
    format!(
        "rank{} {}",
        if ranks.len() == 1 { "" } else { "s" },
        runs.collect::<Vec<_>>().join(", ")
    )
}
