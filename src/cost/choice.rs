//! Prices every algorithm of a call, and takes the cheapest.

use super::machine::{Estimate, Exclusion, Machine, Query};
use super::patterns::Layout;
use super::{formulas, price};
use crate::algorithms::Algorithm;
use crate::float_mode;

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
