//! Tunes the chunk size, the pipeline depth and the staging size, one after another.
//!
//! They act on every call, so a value must gain over all operations and sizes, and lose in none.

use super::tuner::Tuner;
use super::verdict::{self, PASSES, ROUNDS};
use crate::runner::case::{Case, Operation};
use crate::runner::communicator::Communicator;
use crate::runner::timing::geometric_mean;
use crate::text::Result;
use clap::ValueEnum;
use collrs::internal::config::{self, Variable, environment};
use collrs::internal::tuning::{Entry, Size};
use collrs::{DataType, ReduceOp};

/// Smaller calls alone say too little of these settings.
const LEAST_END: usize = 1 << 20;

struct Setting {
    variable: Variable,
    values: &'static [usize],
    set: fn(&mut Entry, usize),
}

const SETTINGS: [Setting; 3] = [
    Setting {
        variable: config::CHUNK_SIZE,
        values: &[8 << 10, 32 << 10, 128 << 10, 512 << 10],
        set: |entry, size| entry.chunk_size = Some(Size(size)),
    },
    Setting {
        variable: config::PIPELINE_DEPTH,
        values: &[1, 4, 8],
        set: |entry, depth| entry.pipeline_depth = Some(depth),
    },
    Setting {
        variable: config::STAGING_SIZE,
        values: &[1 << 20, 16 << 20],
        set: |entry, size| entry.staging_size = Some(Size(size)),
    },
];

/// The calls that the settings are judged by. There are none if `end` is too small.
pub fn cases(end: usize, ranks: usize) -> Vec<Case> {
    let first = Some(end).filter(|&end| end >= LEAST_END);
    let sizes = std::iter::successors(first, |size| Some(size / 8).filter(|&size| size >= 1 << 10));
    let operations = Operation::value_variants().iter().filter(|&&it| it != Operation::Barrier);
    let of = |&operation| {
        sizes
            .clone()
            .map(move |size| Case::new(operation, DataType::F32, ReduceOp::Sum, size, ranks))
    };
    operations.flat_map(of).collect()
}

/// The rounds of each case.
type Times = Vec<Vec<f64>>;

/// Each round's mean over the cases.
fn overall(times: &Times) -> Vec<f64> {
    (0..ROUNDS).map(|round| geometric_mean(times.iter().map(|case| case[round]))).collect()
}

fn race(tuner: &mut Tuner, entries: &[&Entry], cases: &[Case], pass: usize) -> Result<Vec<Times>> {
    let comms = tuner.communicators(entries, pass)?;
    let mut times = vec![Times::new(); comms.len()];
    for case in cases {
        let all = tuner.measure(case, &Vec::from_iter(&comms))?;
        times.iter_mut().zip(all).for_each(|(times, measured)| times.push(measured.rounds));
    }
    comms.into_iter().try_for_each(Communicator::destroy)?;
    Ok(times)
}

/// The least gain of `new` in any pass, if it wins them all.
fn confirm(tuner: &mut Tuner, old: &Entry, new: &Entry, cases: &[Case]) -> Result<Option<f64>> {
    let (mut least, mut losses) = (f64::MAX, vec![0; cases.len()]);
    for pass in 0..PASSES {
        let times = race(tuner, &[old, new], cases, pass)?;
        for ((old, new), losses) in times[0].iter().zip(&times[1]).zip(&mut losses) {
            *losses += usize::from(verdict::gain(new, old).is_some());
        }
        match verdict::gain(&overall(&times[0]), &overall(&times[1])) {
            // Among so many cases, noise alone loses one of them once.
            Some(gain) if losses.iter().all(|&losses| losses < 2) => least = least.min(gain),
            _ => return Ok(None),
        }
    }
    Ok(Some(least))
}

pub fn tune(tuner: &mut Tuner, entry: &mut Entry, cases: &[Case]) -> Result {
    for Setting { variable, values, set } in SETTINGS {
        let name = variable.name;
        if variable.find(&environment).is_some() {
            tuner.tell(format!("{name}: as the environment sets it"))?;
            continue;
        }
        let mut changed = vec![entry.clone(); values.len()];
        changed.iter_mut().zip(values).for_each(|(entry, &value)| set(entry, value));
        let entries = Vec::from_iter([&*entry].into_iter().chain(&changed));
        let times = Vec::from_iter(race(tuner, &entries, cases, 0)?.iter().map(overall));
        let best = verdict::favourite(&times[0], times[1..].iter().map(Vec::as_slice).enumerate());
        let mut outcome = "the default".into();
        if let Some(best) = best
            && let Some(gain) = confirm(tuner, entry, &changed[best], cases)?
        {
            outcome = format!("{}, {gain:.2} times as fast", Size(values[best]));
            *entry = changed.swap_remove(best);
        }
        tuner.tell(format!("{name}: {outcome}"))?;
    }
    Ok(())
}
