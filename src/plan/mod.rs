//! From a call to what a rank does: choose an algorithm, lower its schedule, and cache both.

#[cfg(test)]
mod choice_tests;
mod layout;
mod lower;
mod traffic;
mod varying;

pub use layout::{Cut, Layout, Limits};
pub use lower::{Action, Plan};
pub use varying::{Extent, SEVERAL_COUNTS, Varying};

use crate::algorithms::{self, Algorithm, Forced};
use crate::cost::{self, Machine, Query};
use crate::logging::emit;
use crate::os::sync::Mutex;
use crate::schedule::Place;
use crate::tuning::Rules;
use crate::types::Collective;
use std::collections::HashMap;
use std::sync::Arc;

/// The cache is emptied when it holds more steps than this, which many roots of a large job can do.
const MOST_STEPS: usize = 1 << 14;

/// Its clones share what they have worked out.
#[derive(Clone)]
pub struct Planner {
    pub machine: Arc<Machine>,
    rank: usize,
    forced: Forced,
    rules: Rules,
    cache: Arc<Mutex<Cache>>,
}

#[derive(Default)]
struct Cache {
    choices: HashMap<Query, Algorithm>,
    /// By collective, algorithm, root, pre-multiplication, and whether the blocks vary.
    plans: HashMap<(Collective, Algorithm, usize, [bool; 2]), Arc<Plan>>,
    steps: usize,
}

impl Planner {
    pub fn new(machine: Machine, rank: usize, forced: Forced) -> Self {
        let (rules, cache) = Default::default();
        Self { machine: Arc::new(machine), rank, forced, rules, cache }
    }

    /// A tuning's rules come after the user's names, and before the cost model.
    pub fn with_rules(self, rules: Rules) -> Self {
        Self { rules, ..self }
    }

    pub fn choose(&self, query: &Query) -> Algorithm {
        *self.cache.lock().choices.entry(query.rounded()).or_insert_with_key(|query| {
            let Query { collective, bytes, .. } = *query;
            let given = self.forced.get(collective).or_else(|| self.rules.find(query));
            let algorithm = given.unwrap_or_else(|| cost::choose(&self.machine, query));
            emit!(
                Debug,
                "rank {}: {collective} of up to {bytes} bytes uses {algorithm}",
                self.rank
            );
            algorithm
        })
    }

    /// [`choose`](Self::choose), for an operator that no setting may take off the fixed tree.
    pub fn choose_in_order(&self, query: &Query) -> Algorithm {
        let query = Query { any_order: false, ..*query };
        match self.choose(&query) {
            algorithm if algorithm.keeps_order(query.collective) => algorithm,
            _ => cost::choose(&self.machine, &query.rounded()),
        }
    }

    pub fn find(
        &self,
        collective: Collective,
        algorithm: Algorithm,
        root: usize,
        premultiplied: bool,
    ) -> Arc<Plan> {
        self.cached(collective, algorithm, root, [premultiplied, false])
    }

    /// The plan of a call whose blocks vary. If every rank knows the largest, `choose` gives the choice
    /// for a call in which all are that large, which takes no less time.
    pub fn find_varying(
        &self,
        collective: Collective,
        choose: impl FnOnce() -> Algorithm,
        root: usize,
        premultiplied: bool,
    ) -> Arc<Plan> {
        let chosen = algorithms::varying::all_know_the_sizes(collective)
            .then(choose)
            .or(self.forced.get(collective));
        let allowed =
            chosen.filter(|&chosen| algorithms::varying::allows(collective, chosen, premultiplied));
        let algorithm = allowed.unwrap_or(algorithms::direct(collective));
        self.cached(collective, algorithm, root, [premultiplied, true])
    }

    fn cached(
        &self,
        collective: Collective,
        algorithm: Algorithm,
        root: usize,
        form @ [premultiplied, varies]: [bool; 2],
    ) -> Arc<Plan> {
        let Cache { plans, steps, .. } = &mut *self.cache.lock();
        if *steps > MOST_STEPS {
            plans.clear();
            *steps = 0;
        }
        let build = || {
            let (rank, topology) = (self.rank, &self.machine.topology);
            let build = if varies { algorithms::varying::build } else { algorithms::build };
            let schedule =
                build(collective, algorithm, Place { rank, size: topology.size(), root, topology });
            let schedule = if premultiplied { schedule.premultiplied() } else { schedule };
            *steps += schedule.rounds.iter().map(|round| 1 + round.len()).sum::<usize>();
            Arc::new(Plan {
                algorithm: Some(algorithm),
                ..Plan::lower(schedule, Some(collective), rank)
            })
        };
        plans.entry((collective, algorithm, root, form)).or_insert_with(build).clone()
    }
}
