//! Chooses a call's algorithm, from values that are equal on all ranks.
//!
//! `formulas` states each algorithm as a few stages, built from the `patterns` of messages that
//! algorithms share, and `price` turns stages into time. No schedule is built.
//!
//! Ranks must reach the same choice. So the arithmetic runs in the default floating-point mode, and
//! uses only the operations that IEEE 754 defines to the bit: no `log2`, `exp` or `powf`.

mod formulas;
mod patterns;
mod price;
#[cfg(test)]
mod tests;

use crate::algorithms::Algorithm;
use crate::float_mode;
use crate::schedule::Topology;
use crate::types::Collective;
use patterns::Layout;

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
    /// The bytes of a block in one segment, if the user has set that.
    pub chunk: Option<usize>,
}

impl Machine {
    /// The bytes in one segment of a block of `bytes`. Between hosts every hop adds a segment's time
    /// on the wire, so a block is cut finely; on one host a segment only has to stay in the cache.
    pub fn chunk_for(&self, bytes: usize) -> usize {
        const MOST: usize = 128 << 10;
        // Larger segments come in bursts that a slow link drops: 16 KiB for each 10 Gbit/s.
        let tens =
            self.network_bytes_per_second.map_or(1, |speed| speed / 1_250_000_000).clamp(1, 8);
        let fine =
            (bytes / 128).clamp((bytes / 16).clamp(8 << 10, 16 << 10), (16 << 10) * tens as usize);
        self.chunk.unwrap_or(if self.topology.hosts().len() > 1 { fine } else { MOST })
    }
}

/// A call, as far as the choice depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Query {
    pub collective: Collective,
    /// The count times the element size: one rank's block, where a buffer has one for each rank.
    pub bytes: usize,
    /// The size of a partial result's element over that of the call's.
    pub widening: usize,
    /// Whether ranks may combine in any order.
    pub any_order: bool,
}

impl Query {
    /// The query that a call's algorithm is chosen by: sizes up to one power of two share a choice.
    pub fn rounded(&self) -> Self {
        Self { bytes: self.bytes.min(1 << 48).next_power_of_two(), ..*self }
    }
}

/// An algorithm's estimated microseconds for a call, or why it may not be chosen.
pub type Estimate = Result<f64, Exclusion>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exclusion {
    /// With one rank, every algorithm is the first.
    Alone,
    /// It does not follow the fixed tree, and the order matters.
    Order,
    /// It is hierarchical, and there is one host, or one rank on each.
    NoHierarchy,
    /// A rank would open sockets to this many peers, for a small call.
    Sockets(usize),
    /// Every rank would poll this many peers in shared memory, for small messages.
    Polling(usize),
}

/// Estimates within this factor differ by rounding alone, and the simpler algorithm wins.
const TIE: f64 = 1.0 + 1e-9;

pub fn choose(machine: &Machine, query: &Query) -> Algorithm {
    let estimates = estimates(machine, query);
    let times = estimates.iter().filter_map(|&(algorithm, time)| Some((algorithm, time.ok()?)));
    let better = |best: (_, f64), next: (_, f64)| if next.1 * TIE < best.1 { next } else { best };
    let best = float_mode::in_default(|| times.reduce(better));
    best.expect("every collective has an algorithm that is never excluded").0
}

/// Every algorithm of the call's collective, simplest first.
pub fn estimates(machine: &Machine, query: &Query) -> Vec<(Algorithm, Estimate)> {
    float_mode::in_default(|| estimate_each(machine, query))
}

fn estimate_each(machine: &Machine, query: &Query) -> Vec<(Algorithm, Estimate)> {
    use Algorithm::{Hierarchical, HierarchicalRing, HierarchicalTwoShot};
    let (size, hosts) = (machine.topology.size(), machine.topology.hosts().len());
    let layout = Layout::new(machine);
    let estimate = |index, algorithm: Algorithm| match algorithm {
        _ if size == 1 && index > 0 => Err(Exclusion::Alone),
        _ if !query.any_order && !algorithm.keeps_order(query.collective) => Err(Exclusion::Order),
        Hierarchical | HierarchicalRing | HierarchicalTwoShot if hosts == 1 || hosts == size => {
            Err(Exclusion::NoHierarchy)
        }
        _ => price::estimate(machine, &layout, &formulas::formula(&layout, query, algorithm)),
    };
    let algorithms = Algorithm::of(query.collective).enumerate();
    algorithms.map(|(index, algorithm)| (algorithm, estimate(index, algorithm))).collect()
}
