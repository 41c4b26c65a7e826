//! The one timing loop, and the two ways to use it. All ranks make the same calls, and get the same
//! answers.
//!
//! A *step* is what is timed, and a *sample* is a rank's mean time over some steps. With steps back
//! to back, a *round* is the slowest rank's median sample.

use super::communicator::Communicator;
use collrs::ReduceOp::Max;
use rustix::time::{ClockId, clock_gettime};

pub type Result<T = ()> = std::result::Result<T, String>;

/// A sample lasts this long, which hides the cost of the clock.
pub const SAMPLE_SECONDS: f64 = 100e-6;
/// The fewest samples over all rounds, and the most in one.
const SAMPLES: (usize, usize) = (3, 100_000);
/// How far ahead, at least, ranks set a common start.
const START_DELAY_SECONDS: f64 = 2e-3;
/// Writing up to this many bytes costs less than stopping the clock for it would.
const TINY_BYTES: usize = 1024;

/// Seconds on a clock that all processes of one kernel share.
#[inline]
pub fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + 1e-9 * time.tv_nsec as f64
}

/// Lets a step keep some of its time out of the sample.
#[derive(Default)]
pub struct Stopwatch {
    pub left_out: f64,
}

impl Stopwatch {
    /// Leaves out `work` on `bytes` of memory, unless they are tiny.
    #[inline]
    pub fn leave_out(&mut self, bytes: usize, work: impl FnOnce()) {
        let start = (bytes > TINY_BYTES).then(now);
        work();
        self.left_out += start.map_or(0.0, |start| now() - start);
    }
}

pub trait Work {
    fn step(&mut self, watch: &mut Stopwatch) -> Result;

    /// Waits for whatever the steps only started.
    fn finish(&mut self) -> Result {
        Ok(())
    }
}

impl<F: FnMut(&mut Stopwatch) -> Result> Work for F {
    fn step(&mut self, watch: &mut Stopwatch) -> Result {
        self(watch)
    }
}

/// This rank's mean seconds for one of `steps` steps.
pub fn sample(work: &mut impl Work, steps: usize) -> Result<f64> {
    let (mut watch, start) = (Stopwatch::default(), now());
    for _ in 0..steps {
        work.step(&mut watch)?;
    }
    work.finish()?;
    Ok((now() - start - watch.left_out) / steps as f64)
}

/// This rank's median of `samples` samples.
pub fn median_sample(work: &mut impl Work, Pace { steps, samples }: Pace) -> Result<f64> {
    Ok(median((0..samples).map(|_| sample(work, steps)).collect::<Result<_>>()?))
}

/// The steps in a sample, and the samples in a round.
#[derive(Clone, Copy)]
pub struct Pace {
    pub steps: usize,
    pub samples: usize,
}

/// Steps back to back.
pub struct Stream<'a> {
    /// Carries the ranks' agreement on times.
    pub world: &'a Communicator,
    /// The seconds for all rounds together, and for a sample.
    pub budget: f64,
    pub sample_seconds: f64,
    pub rounds: usize,
}

impl Stream<'_> {
    /// Doubles the steps until they take a fair part of the budget, and so learns their pace.
    pub fn warm_up(&self, work: &mut impl Work) -> Result<Pace> {
        let (budget, mut steps, mut each) = (self.budget, 1, f64::MAX);
        loop {
            // The budget also pays for what a sample leaves out.
            let start = now();
            sample(work, steps)?;
            each = each.min(self.world.combine((now() - start) / steps as f64, Max)?.max(1e-9));
            if each * steps as f64 >= budget / 8.0 && (steps > 1 || each > budget / 4.0) {
                break;
            }
            steps *= 2;
        }
        let steps = (self.sample_seconds / each).ceil();
        let samples = (budget / self.rounds as f64 / (each * steps)) as usize;
        let samples = samples.clamp(SAMPLES.0.div_ceil(self.rounds), SAMPLES.1);
        Ok(Pace { steps: steps as usize, samples })
    }

    /// The seconds for a step.
    pub fn round(&self, work: &mut impl Work, pace: Pace) -> Result<f64> {
        self.world.combine(median_sample(work, pace)?, Max)
    }
}

/// How the ranks start a step together.
#[derive(Clone, Copy)]
pub enum Start {
    Barrier,
    /// At an agreed time, which is exact even where a barrier is slow. It needs one kernel.
    Clock,
}

/// One step at a time: the slowest rank's seconds for each of `runs`.
pub fn one_by_one(
    world: &Communicator,
    start: Start,
    work: &mut impl Work,
    runs: usize,
) -> Result<Vec<f64>> {
    let run = |_| {
        let late = match start {
            Start::Barrier => world.barrier().map(|()| 0.0)?,
            Start::Clock => {
                // Every rank must hear of the start in time, however slowly the news spreads.
                let asked = world.combine(now(), Max)?;
                let lag = world.combine(now(), Max)? - asked;
                let agreed = world.combine(now(), Max)? + START_DELAY_SECONDS + 2.0 * lag;
                while now() < agreed {
                    std::thread::yield_now();
                }
                now() - agreed
            }
        };
        Ok(late + sample(work, 1)?)
    };
    let mut seconds = (0..runs).map(run).collect::<Result<Vec<_>>>()?;
    // No rank leaves this, and turns to other work, while another is still being timed.
    world.combine_all(&mut seconds, Max).map(|()| seconds)
}

/// A percentile lies on the line between its two neighbours among the `sorted` values.
pub fn percentile(sorted: &[f64], fraction: f64) -> f64 {
    let position = fraction * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
    below + (above - below) * position.fract()
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    percentile(&values, 0.5)
}

pub fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

#[test]
fn a_sample_is_the_mean_step_without_what_it_leaves_out() {
    let pause = |milliseconds| std::thread::sleep(std::time::Duration::from_millis(milliseconds));
    let mut step = |watch: &mut Stopwatch| {
        watch.leave_out(1 << 20, || pause(300));
        watch.leave_out(8, || pause(2));
        Ok(())
    };
    let seconds = sample(&mut step, 2).unwrap();
    assert!((0.002..0.25).contains(&seconds), "{seconds}");
}
