//! The ways to measure a cell. Every result is checked, and a wrong one ends the job.

use super::cell::{Cell, Subject};
use super::distance::Line;
use super::patterns::Pattern;
use super::program::Program;
use crate::runner::buffers::Buffers;
use crate::runner::case::Case;
use crate::runner::communicator::Communicator;
use crate::runner::measure::{Calls, Contender};
use crate::runner::timing::{
    self, Pace, Result, SAMPLE_SECONDS, Start, Stopwatch, Stream, Work, now,
};
use collrs::ReduceOp::{Max, Min};
use serde_json::{Value, json};
use std::time::Duration;

/// How many steps of a pattern have every element checked, before the timing and again after it.
const CHECKED_STEPS: usize = 2;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Method {
    /// Calls or steps back to back; the slowest rank's median.
    Stream,
    /// One call at a time, from a common start to the last rank's end. The ranks must share a kernel.
    Single,
    /// Joining the job, and one call of each cell. The ranks must share a kernel.
    Startup,
    /// The most that a rank holds beyond its buffers, after one call of each cell.
    Memory,
}

pub struct Timer<'a> {
    stream: Stream<'a>,
    buffers: Buffers,
    /// The size of each of the two buffers.
    size: usize,
    line: Option<Line>,
}

/// `case` as work, after one checked call.
fn checked<'a>(case: &Case, comm: &'a Communicator, buffers: &'a mut Buffers) -> Result<Calls<'a>> {
    let mut calls = Calls::new(case, &Contender { comm, root: None }, buffers);
    match calls.check()? {
        0 => Ok(calls),
        wrong => {
            Err(format!("{} of {} bytes: {wrong} wrong elements", case.operation, case.size()))
        }
    }
}

/// One round, and the nanoseconds of a cache line's round trip before and after it.
fn round(
    stream: &Stream,
    line: &mut Option<Line>,
    work: &mut impl Work,
    pace: Pace,
) -> Result<(f64, [f64; 2])> {
    let mut trip =
        || line.as_mut().map_or(Ok(0.0), Line::round_trip).map(|time| (time * 1e9).round());
    // A rank that spins on the line makes no progress in the library, so all calls must have ended.
    stream.world.barrier()?;
    let before = trip()?;
    let seconds = stream.round(work, pace)?;
    Ok((seconds, [before, trip()?]))
}

fn record(cell: &Cell, rewritten: bool, seconds: f64, samples: usize, trips: [f64; 2]) -> Value {
    json!({"operation": cell.name, "size": cell.size, "rewritten": rewritten,
        "microseconds": (seconds * 1e10).round() / 1e4, "samples": samples, "round_trips_ns": trips})
}

fn only_calls(cell: &Cell) -> Result<&Case> {
    cell.case().ok_or_else(|| format!("{} is a pattern, which only `stream` times", cell.name))
}

/// The line `name` of a file in `/proc/self`, in bytes.
fn memory_figure(file: &str, name: &str) -> Result<f64> {
    let text = std::fs::read_to_string(format!("/proc/self/{file}")).unwrap_or_default();
    let figure =
        |line: &str| line.strip_prefix(name)?.split_whitespace().next()?.parse::<f64>().ok();
    Ok(1024.0 * text.lines().find_map(figure).ok_or(format!("/proc/self/{file} has no {name}"))?)
}

impl<'a> Timer<'a> {
    pub fn new(
        world: &'a Communicator,
        cells: &[Cell],
        mapped: bool,
        time: Duration,
        line: Option<Line>,
    ) -> Result<Self> {
        let size = cells.iter().filter_map(Cell::case).map(Case::size).fold(8, usize::max);
        let buffers = Buffers::new([size; 2], mapped.then_some(world.library()), None)?;
        let budget = time.as_secs_f64();
        let stream = Stream { world, budget, sample_seconds: SAMPLE_SECONDS, rounds: 1 };
        Ok(Self { stream, buffers, size, line })
    }

    /// This process `began` to join the job at that time.
    pub fn run(
        &mut self,
        method: Method,
        cells: &[Cell],
        rewrites: &[bool],
        began: f64,
    ) -> Result<Vec<Value>> {
        let (world, mut records) = (self.stream.world, Vec::new());
        for cell in cells {
            match (method, &cell.subject) {
                (Method::Stream, Subject::Call(case)) => {
                    records.extend(self.calls(cell, case, rewrites)?)
                }
                (Method::Stream, Subject::Pattern(pattern)) => {
                    records.push(
                        self.pattern(cell, pattern)
                            .map_err(|why| format!("{}: {why}", cell.name))?,
                    );
                }
                (Method::Single, _) => records.push(self.single(cell, only_calls(cell)?)?),
                _ => _ = checked(only_calls(cell)?, world, &mut self.buffers)?,
            }
        }
        match method {
            Method::Startup => {
                let end = world.combine(now(), Max)?;
                let since = |op| world.combine(began, op).map(|began| (end - began) * 1e3);
                records.push(json!({"from_first_ms": since(Min)?, "from_last_ms": since(Max)?}));
            }
            Method::Memory => {
                world.barrier()?;
                let most = |file, name| {
                    let beyond = memory_figure(file, name)? - 2.0 * self.size as f64;
                    world.combine(beyond / f64::from(1 << 20), Max)
                };
                let (peak, share) = (most("status", "VmHWM:")?, most("smaps_rollup", "Pss:")?);
                records.push(json!({"peak_resident_mib": peak, "proportional_mib": share}));
            }
            Method::Stream | Method::Single => {}
        }
        Ok(records)
    }

    fn calls(&mut self, cell: &Cell, case: &Case, rewrites: &[bool]) -> Result<Vec<Value>> {
        let mut calls = checked(case, self.stream.world, &mut self.buffers)?;
        let pace = self.stream.warm_up(&mut calls)?;
        let measure = |&rewritten: &bool| {
            calls.rewrites = rewritten;
            let (seconds, trips) = round(&self.stream, &mut self.line, &mut calls, pace)?;
            Ok(record(cell, rewritten, seconds / calls.roots.len() as f64, pace.samples, trips))
        };
        rewrites.iter().map(measure).collect()
    }

    fn pattern(&mut self, cell: &Cell, pattern: &Pattern) -> Result<Value> {
        let mut program = Program::new(self.stream.world)?;
        let mut steps = Steps { program: &mut program, pattern, size: cell.size };
        let pace = match pattern.first_steps {
            Some(steps) => Pace { steps, samples: 1 },
            None => steps.check().and_then(|()| self.stream.warm_up(&mut steps))?,
        };
        let (seconds, trips) = round(&self.stream, &mut self.line, &mut steps, pace)?;
        steps.check()?;
        let record = record(cell, true, seconds / program.parts as f64, pace.samples, trips);
        program.end().map(|()| record)
    }

    fn single(&mut self, cell: &Cell, case: &Case) -> Result<Value> {
        let Stream { world, budget, .. } = self.stream;
        // Libraries connect on demand, so every root has a turn before the clock matters.
        let small = Case { count: case.count.min(1), ..*case };
        timing::sample(&mut checked(&small, world, &mut self.buffers)?, 1)?;

        let (rank, mut root) = (world.rank(), 0);
        self.buffers.prepare(case, rank)?;
        let mut first_call = |_: &mut Stopwatch| world.call(case, &mut self.buffers, root);
        let mut seconds = timing::one_by_one(world, Start::Clock, &mut first_call, 1)?;
        if let wrong @ 1.. = self.buffers.count_wrong(case, rank, root)? {
            return Err(format!("{} of {} bytes: {wrong} wrong elements", cell.name, cell.size));
        }
        // A large call that overruns the budget by itself is the only sample.
        if seconds[0] < budget || cell.size < 4 << 20 {
            let runs = ((budget / (seconds[0] + 2e-3)) as usize).max(3);
            let mut call = |_: &mut Stopwatch| {
                root = (root + 1) % case.ranks;
                world.call(case, &mut self.buffers, root)
            };
            seconds = timing::one_by_one(world, Start::Clock, &mut call, runs)?;
        }
        Ok(record(cell, false, timing::median(seconds.clone()), seconds.len(), [0.0; 2]))
    }
}

/// A pattern as work.
struct Steps<'a, 'b> {
    program: &'a mut Program<'b>,
    pattern: &'a Pattern,
    size: usize,
}

impl Steps<'_, '_> {
    fn check(&mut self) -> Result {
        self.program.checks_all = true;
        timing::sample(self, CHECKED_STEPS)?;
        self.program.checks_all = false;
        Ok(())
    }
}

impl Work for Steps<'_, '_> {
    #[inline]
    fn step(&mut self, watch: &mut Stopwatch) -> Result {
        self.program.at = 0;
        (self.pattern.step)(self.program, self.size.div_ceil(size_of::<f32>()))?;
        watch.left_out += std::mem::take(&mut self.program.watch.left_out);
        Ok(())
    }
}
