//! Who is in a communicator, and what messages call them.

use crate::config::{Settings, Transport};
use crate::control::protocol;
use crate::error::Result;
use crate::tuning::{self, Shape, Tuned};
use crate::wire::Member;
use std::collections::BTreeSet;

/// A communicator's ranks, as one of them sees them.
pub struct RankTable {
    pub members: Vec<Member>,
    pub rank: usize,
    /// For each rank that shares this one's segment, its local rank there.
    pub local_ranks: Vec<Option<usize>>,
}

impl RankTable {
    pub fn new(members: Vec<Member>, rank: usize, transport: Transport) -> Self {
        let mut next = 0..;
        let paths = crate::transport::capabilities_for(transport, members[rank].is_only_host);
        let shares = |other: usize| {
            other == rank
                || (paths.within_host.polls_memory && members[other].group == members[rank].group)
        };
        let local_ranks = (0..members.len())
            .map(|other| if shares(other) { next.next() } else { None })
            .collect();
        Self { members, rank, local_ranks }
    }

    pub fn own(&self) -> &Member {
        &self.members[self.rank]
    }

    /// The ranks before and after this one, around the circle.
    pub fn adjacent(&self) -> BTreeSet<usize> {
        let size = self.members.len();
        let ranks = [1, size - 1].map(|step| (self.rank + step) % size);
        ranks.into_iter().filter(|rank| *rank != self.rank).collect()
    }

    /// What a communicator of these ranks runs with.
    pub(crate) fn tuned(&self, settings: &Settings) -> Result<Tuned> {
        tuning::apply(settings, &Shape::of(&self.members, settings))
    }

    /// `rank 2 (host b, pid 4411)`
    pub fn describe(&self, rank: usize) -> String {
        protocol::describe(rank, &self.members[rank])
    }
}
