//! Chooses a call's algorithm, from values that are equal on all ranks.

use crate::algorithms::{self, Algorithm};
use crate::schedule::Topology;
use crate::types::Collective;

/// What the ranks agreed at init.
#[derive(Clone, Debug)]
pub struct Machine {
    pub topology: Topology,
    /// The usable cores of each host.
    pub cores: Vec<usize>,
    /// False when ranks use TCP even within a host.
    pub shared_memory: bool,
    /// The slowest interface speed that the ranks reported, if any.
    pub network_bytes_per_second: Option<u64>,
    /// The bytes of a block in one segment.
    pub chunk: usize,
}

/// A call, as far as the choice depends on it.
#[derive(Clone, Copy, Debug)]
pub struct Query {
    pub collective: Collective,
    /// The count times the element size: one rank's block, where a buffer has one for each rank.
    pub bytes: usize,
    /// The size of a partial result's element over that of the call's.
    pub widening: usize,
    /// Whether ranks may combine in any order.
    pub any_order: bool,
}

pub fn choose(machine: &Machine, query: &Query) -> Algorithm {
    match query.collective {
        Collective::AllReduce if machine.topology.size() > 2 && query.bytes > 4096 => {
            Algorithm::TwoShot
        }
        collective => algorithms::direct(collective),
    }
}
