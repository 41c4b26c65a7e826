//! Finds the calls for which another algorithm beats the cost model's.
//!
//! Calls whose blocks round up to one power of two share an algorithm. That range is a *band*.

use super::tuner::Tuner;
use super::verdict::{self, PASSES};
use crate::runner::case::{Case, Operation};
use crate::runner::communicator::Communicator;
use crate::text::Result;
use collrs::internal::ffi::bench::{algorithms, candidates};
use collrs::internal::tuning::{Entry, Reduction, Rule, Size};
use collrs::{DataType, ReduceOp};
use std::ops::RangeInclusive;

/// A sum of each type stands for its kind of reduction.
const KINDS: [(DataType, Reduction); 3] = [
    (DataType::F32, Reduction::Ordered),
    (DataType::Bf16, Reduction::Widened),
    (DataType::I32, Reduction::OrderFree),
];

fn kind(case: &Case) -> Option<Reduction> {
    case.reduction.and(KINDS.iter().find(|kind| kind.0 == case.data_type)).map(|kind| kind.1)
}

/// The largest call of each band whose larger buffer is within `sizes`.
pub fn cases(operations: &[Operation], sizes: RangeInclusive<usize>, ranks: usize) -> Vec<Case> {
    let mut cases = Vec::new();
    for &operation in operations {
        for (data_type, _) in &KINDS[..if operation.reduces() { KINDS.len() } else { 1 }] {
            let unit = Case::new(operation, *data_type, ReduceOp::Sum, 0, ranks);
            let bands = (0..40).map(|power| Case { count: unit.count << power, ..unit });
            for case in bands.take_while(|case| case.size() <= *sizes.end()) {
                if (case.count == 0 || sizes.contains(&case.size())) && !cases.contains(&case) {
                    cases.push(case);
                }
            }
        }
    }
    cases
}

/// The rule for `case`'s band.
fn rule(case: &Case, algorithm: &str) -> Rule {
    let size = |bytes| Some(Size(bytes)).filter(|_| case.count > 0);
    Rule {
        operation: case.operation.to_string(),
        reduction: kind(case),
        above: size(case.block() / 2),
        up_to: size(case.block()),
        algorithm: algorithm.into(),
        speedup: None,
    }
}

/// The bands of one operation in which some algorithm looks better.
fn propose(tuner: &mut Tuner, entry: &Entry, cases: &[Case]) -> Result<Vec<(Case, Rule)>> {
    let (world, operation) = (tuner.bench.world.handle(), cases[0].operation.to_string());
    let default = tuner.communicator(entry)?;
    let forced = |name| Ok((name, tuner.forced(entry, &format!("{operation}:{name}"))?));
    let forced = algorithms(world, &operation)?.into_iter().map(forced);
    let forced = forced.collect::<Result<Vec<_>>>()?;
    let mut proposals = Vec::new();
    for case in cases {
        let any_order = kind(case).is_none_or(|kind| kind == Reduction::OrderFree);
        let allowed = candidates(world, &operation, case.block(), any_order)?;
        let rivals = Vec::from_iter(forced.iter().filter(|it| allowed.contains(&it.0)));
        let comms = Vec::from_iter([&default].into_iter().chain(rivals.iter().map(|it| &it.1)));
        let all = tuner.measure(case, &comms)?;
        let others = rivals.iter().zip(&all[1..]).map(|(rival, own)| (rival.0, &own.rounds[..]));
        let others = others.filter(|other| all[0].algorithm.as_deref() != Some(other.0));
        let best = verdict::favourite(&all[0].rounds, others);
        proposals.extend(best.map(|best| (*case, rule(case, best))));
    }
    forced.into_iter().map(|it| it.1).chain([default]).try_for_each(Communicator::destroy)?;
    Ok(proposals)
}

/// Keeps the proposals that win a pass, loaded as a job would load them.
fn confirm(tuner: &mut Tuner, entry: &Entry, all: &mut Vec<(Case, Rule)>, pass: usize) -> Result {
    let tuned = Entry { rules: all.iter().map(|it| it.1.clone()).collect(), ..entry.clone() };
    let comms = tuner.communicators(&[entry, &tuned], pass)?;
    for (case, mut rule) in std::mem::take(all) {
        // A rule covers its whole band, so every other pass is near the bottom of that.
        let count = if pass % 2 == 1 { (case.count * 5).div_ceil(8) } else { case.count };
        let times = tuner.measure(&Case { count, ..case }, &[&comms[0], &comms[1]])?;
        if let Some(gain) = verdict::gain(&times[0].rounds, &times[1].rounds) {
            rule.speedup =
                Some(rule.speedup.unwrap_or(f64::MAX).min((gain * 100.0).floor() / 100.0));
            all.push((case, rule));
        }
    }
    Ok(comms.into_iter().try_for_each(Communicator::destroy)?)
}

/// Joins the rules of neighbouring bands that agree.
fn merge(mut rules: Vec<Rule>) -> Vec<Rule> {
    rules.dedup_by(|next, rule| {
        let what = |it: &Rule| (it.operation.clone(), it.reduction, it.algorithm.clone());
        let joins = what(rule) == what(next) && rule.up_to == next.above;
        if joins {
            rule.up_to = next.up_to;
            rule.speedup = rule.speedup.zip(next.speedup).map(|(a, b)| a.min(b));
        }
        joins
    });
    rules
}

pub fn tune(tuner: &mut Tuner, entry: &mut Entry, cases: &[Case]) -> Result {
    let mut proposals = Vec::new();
    for cases in cases.chunk_by(|case, next| case.operation == next.operation) {
        let (own, operation) = (propose(tuner, entry, cases)?, cases[0].operation);
        tuner.tell(format!("{operation}: {} of {} calls may gain", own.len(), cases.len()))?;
        proposals.extend(own);
    }
    for pass in 0..PASSES {
        confirm(tuner, entry, &mut proposals, pass)?;
        tuner.tell(format!("check {} of {PASSES}: {} still gain", pass + 1, proposals.len()))?;
    }
    entry.rules = merge(proposals.into_iter().map(|it| it.1).collect());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_neighbouring_bands_with_one_algorithm_are_joined() {
        let bands = cases(&[Operation::AllGather], 96..=1536, 3);
        assert_eq!(Vec::from_iter(bands.iter().map(Case::block)), [32, 64, 128, 256, 512]);
        let found = [(0, "ring", 1.5), (1, "ring", 1.2), (3, "ring", 2.0), (4, "flat", 1.1)];
        let rules = found
            .map(|(band, name, gain)| Rule { speedup: Some(gain), ..rule(&bands[band], name) });
        let summary = |it: Rule| (it.above.unwrap().0, it.up_to.unwrap().0, it.speedup.unwrap());
        let merged = Vec::from_iter(merge(rules.into()).into_iter().map(summary));
        assert_eq!(merged, [(16, 64, 1.2), (128, 256, 2.0), (256, 512, 1.1)]);
    }
}
