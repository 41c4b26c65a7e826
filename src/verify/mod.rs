//! The checker: runs the schedules of all ranks together, and finds what is wrong with them.
//!
//! It shares no code with the algorithms, and has its own statement of the fixed tree.

mod deadlock;
mod ranks;
mod rules;
mod sizes;
mod values;

mod rejects;
mod sweep;
mod traffic;

use crate::schedule::Topology;
use ranks::{Ranks, Verdict};

impl Ranks {
    /// Checks the rules, the results and the absence of deadlock, out of place and in place.
    fn check(&self) -> Verdict {
        rules::shapes(self)?;
        let messages = rules::messages(self)?;
        for in_place in [false, true] {
            let placed = || {
                let trails = rules::trails(self, in_place)?;
                deadlock::unbuffered(self, &messages, &trails)?;
                values::check(self, &messages, in_place)
            };
            placed().map_err(|why| if in_place { format!("in place, {why}") } else { why })?;
        }
        Ok(())
    }

    /// Runs the call in place and in segments, over links with few slots.
    fn check_pipelined(&self, segments: usize, depth: usize) -> Verdict {
        deadlock::pipelined(self, &rules::trails(self, true)?, segments, depth)
    }
}

/// Consecutive ranks on hosts of these sizes.
fn hosts(sizes: &[usize]) -> Topology {
    Topology::new(sizes.iter().enumerate().flat_map(|(host, &size)| vec![host; size]))
}

/// Ranks dealt to `hosts` hosts in turn.
fn interleaved(size: usize, hosts: usize) -> Topology {
    Topology::new((0..size).map(|rank| rank % hosts))
}
