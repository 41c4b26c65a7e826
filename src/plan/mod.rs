//! From a call to what a rank does: choose an algorithm, lower its schedule, and cache both.

mod layout;
mod lower;
mod traffic;

pub use layout::{Cut, Extent, Layout, Limits, Varying};
pub use lower::{Action, Plan};

use crate::algorithms::{self, Algorithm, Forced};
use crate::cost::{self, Machine, Query};
use crate::logging::emit;
use crate::schedule::{Place, Schedule};
use crate::types::Collective;

/// The cache is emptied when it holds more steps than this, which many roots of a large job can do.
const MOST_STEPS: usize = 1 << 14;
const COLLECTIVES: usize = Collective::ALL.len();

/// Names a plan until the planner is next asked for one.
#[derive(Clone, Copy, Default)]
pub struct PlanId(usize);

impl PlanId {
    #[inline]
    pub fn number(self) -> u64 {
        self.0 as u64
    }
}

pub struct Planner {
    machine: Machine,
    rank: usize,
    forced: Forced,
    /// By collective, by widening and order, and by size class.
    choices: Vec<[[Option<Algorithm>; 65]; 6]>,
    /// By collective, algorithm and pre-multiplication, then by root. Zero is none.
    index: Vec<Vec<usize>>,
    /// The first is the last plan that a caller brought.
    plans: Vec<Plan>,
    steps: usize,
}

/// Sizes up to the same power of two get the same algorithm. This is that power's exponent.
#[inline]
pub fn size_class(bytes: usize) -> usize {
    (usize::BITS - bytes.saturating_sub(1).leading_zeros()).min(48) as usize
}

impl Planner {
    pub fn new(machine: Machine, rank: usize, forced: Forced) -> Self {
        let choices = vec![[[None; 65]; 6]; COLLECTIVES];
        let index = vec![Vec::new(); COLLECTIVES * Algorithm::ALL.len() * 2];
        Self { machine, rank, forced, choices, index, plans: vec![Plan::default()], steps: 0 }
    }

    #[inline]
    pub fn choose(&mut self, query: &Query) -> Algorithm {
        let class = size_class(query.bytes);
        let variant = query.widening / 2 * 2 + usize::from(query.any_order);
        match self.choices[query.collective as usize][variant][class] {
            Some(algorithm) => algorithm,
            None => self.choose_anew(query, variant, class),
        }
    }

    #[cold]
    fn choose_anew(&mut self, query: &Query, variant: usize, class: usize) -> Algorithm {
        let query = Query { bytes: 1 << class, ..*query };
        let algorithm = self
            .forced
            .get(query.collective)
            .unwrap_or_else(|| cost::choose(&self.machine, &query));
        emit!(
            Debug,
            "rank {}: {} of up to {} bytes uses {algorithm}",
            self.rank,
            query.collective,
            query.bytes
        );
        *self.choices[query.collective as usize][variant][class].insert(algorithm)
    }

    #[inline]
    pub fn find(
        &mut self,
        collective: Collective,
        algorithm: Algorithm,
        root: usize,
        premultiplied: bool,
    ) -> PlanId {
        let row = (collective as usize * Algorithm::ALL.len() + algorithm as usize) * 2
            + usize::from(premultiplied);
        match self.index[row].get(root) {
            Some(&found) if found != 0 => PlanId(found),
            _ => self.build(row, collective, algorithm, root, premultiplied),
        }
    }

    #[cold]
    fn build(
        &mut self,
        row: usize,
        collective: Collective,
        algorithm: Algorithm,
        root: usize,
        premultiplied: bool,
    ) -> PlanId {
        if self.steps > MOST_STEPS {
            self.index.iter_mut().for_each(Vec::clear);
            self.plans.truncate(1);
            self.steps = 0;
        }
        let topology = &self.machine.topology;
        let schedule = algorithms::build(
            collective,
            algorithm,
            Place { rank: self.rank, size: topology.size(), root, topology },
        );
        let schedule = if premultiplied { schedule.premultiplied() } else { schedule };
        let plan = Plan {
            algorithm: Some(algorithm),
            ..Plan::lower(schedule, Some(collective), self.rank)
        };
        self.steps += plan.rounds.iter().map(|round| 1 + round.len()).sum::<usize>();
        let roots = &mut self.index[row];
        roots.resize(roots.len().max(root + 1), 0);
        roots[root] = self.plans.len();
        self.plans.push(plan);
        PlanId(roots[root])
    }

    #[inline]
    pub fn plan(&self, id: PlanId) -> &Plan {
        &self.plans[id.0]
    }

    /// Takes a schedule that depends on one call's arguments, and so is not cached. No step of it
    /// writes what another reads.
    pub fn adopt(&mut self, schedule: Schedule) -> PlanId {
        self.plans[0] = Plan::lower(schedule, None, self.rank);
        PlanId(0)
    }
}
