//! From a call to what a rank does: choose an algorithm, lower its schedule, and cache both.

#[cfg(test)]
mod choice_tests;
mod layout;
mod lower;
mod traffic;

pub use layout::{Cut, Extent, Layout, Limits, Varying};
pub use lower::{Action, Plan};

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
    /// By collective, algorithm, root and pre-multiplication.
    plans: HashMap<(Collective, Algorithm, usize, bool), Arc<Plan>>,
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
        let Cache { plans, steps, .. } = &mut *self.cache.lock();
        if *steps > MOST_STEPS {
            plans.clear();
            *steps = 0;
        }
        let build = || {
            let (rank, topology) = (self.rank, &self.machine.topology);
            let schedule = algorithms::build(
                collective,
                algorithm,
                Place { rank, size: topology.size(), root, topology },
            );
            let schedule = if premultiplied { schedule.premultiplied() } else { schedule };
            *steps += schedule.rounds.iter().map(|round| 1 + round.len()).sum::<usize>();
            Arc::new(Plan {
                algorithm: Some(algorithm),
                ..Plan::lower(schedule, Some(collective), rank)
            })
        };
        plans.entry((collective, algorithm, root, premultiplied)).or_insert_with(build).clone()
    }
}
