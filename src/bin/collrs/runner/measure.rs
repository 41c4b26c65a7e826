//! Checks one case, then times it. Contenders take turns over several rounds, so that a change in
//! the machine's speed hits them alike.

use super::buffers::{Buffers, RUN_IN_BLOCK};
use super::case::Case;
use super::communicator::Communicator;
use super::timing::{Result, SAMPLE_SECONDS, Stopwatch, Stream, Work, median};
use collrs::{ReduceOp, Statistics};
use std::ops::Range;
use std::time::Duration;

/// A sample on a device lasts this long, which hides the cost of waiting for its stream.
const DEVICE_SAMPLE_SECONDS: f64 = 2e-3;
const RUN_IN_BYTES: usize = 6 << 20;

/// One way to make a case's call.
#[derive(Clone, Copy)]
pub struct Contender<'a> {
    pub comm: &'a Communicator,
    /// Without one, each rank takes its turn.
    pub root: Option<usize>,
}

/// A case as work. A step is one call from each of the roots.
pub struct Calls<'a> {
    case: Case,
    comm: &'a Communicator,
    buffers: &'a mut Buffers,
    pub roots: Range<usize>,
    /// Whether the input is written anew before each call.
    pub rewrites: bool,
}

impl<'a> Calls<'a> {
    pub fn new(case: &Case, contender: &Contender<'a>, buffers: &'a mut Buffers) -> Self {
        let roots = match contender.root {
            Some(root) => root..root + 1,
            None => 0..if case.operation.is_rooted() { case.ranks } else { 1 },
        };
        Self { case: *case, comm: contender.comm, buffers, roots, rewrites: false }
    }

    /// Makes one call on known input, and counts the elements that this rank gets wrong.
    pub fn check(&mut self) -> Result<u64> {
        let (rank, root) = (self.comm.rank(), self.roots.end - 1);
        self.buffers.prepare(&self.case, rank)?;
        self.comm.call(&self.case, self.buffers, root)?;
        self.finish()?;
        self.buffers.count_wrong(&self.case, rank, root)
    }
}

impl Work for Calls<'_> {
    #[inline]
    fn step(&mut self, watch: &mut Stopwatch) -> Result {
        let (case, rank) = (&self.case, self.comm.rank());
        self.roots.clone().try_for_each(|root| {
            if self.rewrites {
                watch.leave_out(case.size(), || self.buffers.rewrite(case, rank));
            }
            self.comm.call(case, self.buffers, root)
        })
    }

    fn finish(&mut self) -> Result {
        self.comm.finish(self.buffers)
    }
}

pub struct Measured {
    /// The seconds for one call, in each round.
    pub rounds: Vec<f64>,
    /// How many calls were timed.
    pub calls: usize,
    /// Wrong elements in the checked call, over all ranks.
    pub wrong: u64,
    /// What this rank's statistics say that the checked call ran.
    pub algorithm: Option<String>,
}

impl Measured {
    pub fn seconds(&self) -> f64 {
        median(self.rounds.clone())
    }
}

/// What a job measures with.
pub struct Bench<'a> {
    pub world: &'a Communicator,
    pub buffers: Buffers,
    /// About how long each contender is timed for.
    pub budget: Duration,
}

impl Bench<'_> {
    pub fn measure(
        &mut self,
        case: &Case,
        contenders: &[Contender],
        rounds: usize,
    ) -> Result<Vec<Measured>> {
        let (world, budget) = (self.world, self.budget.as_secs_f64());
        let sample_seconds =
            self.buffers.device().map_or(SAMPLE_SECONDS, |_| DEVICE_SAMPLE_SECONDS);
        let stream = Stream { world, budget, sample_seconds, rounds };
        let (mut all, mut paces) = (Vec::new(), Vec::new());
        for contender in contenders {
            self.run_in(case, contender.comm)?;
            let mut calls = Calls::new(case, contender, &mut self.buffers);
            let before = contender.comm.statistics();
            let wrong = calls.check()?;
            let counts = before.zip(contender.comm.statistics());
            let algorithm = counts.and_then(|(before, after)| algorithm(case, &before, &after));
            let wrong = world.combine(wrong as f64, ReduceOp::Sum)? as u64;
            let pace = stream.warm_up(&mut calls)?;
            let calls = rounds * pace.samples * pace.steps * calls.roots.len();
            all.push(Measured { rounds: Vec::new(), calls, wrong, algorithm });
            paces.push(pace);
        }
        for round in 0..rounds {
            for index in (0..contenders.len()).map(|index| (index + round) % contenders.len()) {
                let mut calls = Calls::new(case, &contenders[index], &mut self.buffers);
                let seconds = stream.round(&mut calls, paces[index])?;
                all[index].rounds.push(seconds / calls.roots.len() as f64);
            }
        }
        Ok(all)
    }

    /// A new communicator is slower until it has touched the staging that it needs. That would favour
    /// whichever contender has been used most.
    fn run_in(&mut self, case: &Case, comm: &Communicator) -> Result {
        let done = comm.run_in.replace(Some(case.operation)) == Some(case.operation);
        if done || self.budget.is_zero() || case.count == 0 {
            return Ok(());
        }
        let case = Case { count: RUN_IN_BLOCK / case.data_type.size(), ..*case };
        let roots = if case.operation.is_rooted() { case.ranks.min(8) } else { 1 };
        let on_host = self.buffers.device().is_none();
        let calls = if on_host { RUN_IN_BYTES.div_ceil(case.size()) * roots } else { 1 };
        (0..calls).try_for_each(|call| comm.call(&case, &mut self.buffers, call % case.ranks))?;
        comm.finish(&self.buffers)
    }
}

/// What ran for `case` between two readings of the statistics.
pub fn algorithm(case: &Case, before: &Statistics, after: &Statistics) -> Option<String> {
    let prefix = format!("{}-calls-", case.operation);
    let mut grown =
        after.iter().filter(|(name, now)| now.count > before.get(name).map_or(0, |it| it.count));
    grown.find_map(|(name, _)| name.strip_prefix(&prefix)).map(String::from)
}
