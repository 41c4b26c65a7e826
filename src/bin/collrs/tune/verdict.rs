//! Tells a gain from noise.
//!
//! Of many candidates, one always looks best by luck. So the timings that pick a candidate count for
//! nothing: it must then win each of several *passes*, made later and on new communicators.

use crate::runner::timing::median;

/// How often two contenders take turns in a pass.
pub const ROUNDS: usize = 7;
pub const PASSES: usize = 3;
/// How many rounds of a pass a winner may lose. Noise alone wins one pass in 16, at the most.
const SLIPS: usize = 1;
/// A smaller gain is not worth a change.
const MARGIN: f64 = 1.05;

fn ratios(old: &[f64], new: &[f64]) -> Vec<f64> {
    old.iter().zip(new).map(|(old, new)| old / new).collect()
}

/// The candidate that deserves the passes, if any. Each has its time in every round.
pub fn favourite<'a, T>(old: &[f64], all: impl Iterator<Item = (T, &'a [f64])>) -> Option<T> {
    let gains = all.map(|(candidate, new)| (candidate, median(ratios(old, new))));
    let best = gains.filter(|it| it.1 >= MARGIN).max_by(|a, b| a.1.total_cmp(&b.1));
    best.map(|it| it.0)
}

/// How many times faster `new` is than `old`, if it has won the pass.
pub fn gain(old: &[f64], new: &[f64]) -> Option<f64> {
    let ratios = ratios(old, new);
    let slips = ratios.iter().filter(|&&ratio| ratio <= 1.0).count();
    Some(median(ratios)).filter(|&gain| gain >= MARGIN && slips <= SLIPS)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 1,000 calls, how many get one of six candidates that take `time` where the default takes 1.
    /// Every round is off by up to `noise`, and one in ten is doubled.
    fn changes(time: f64, noise: f64) -> usize {
        let mut state = 1_u64;
        let mut random = move || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 11) as f64 / (1_u64 << 53) as f64
        };
        let mut pass = |time: f64| -> [f64; ROUNDS] {
            let mut round = || (1.0 + noise * random()) * if random() < 0.1 { 2.0 } else { 1.0 };
            std::array::from_fn(|_| time * round())
        };
        let change = |_: &usize| {
            let (old, all) = (pass(1.0), [time; 6].map(&mut pass));
            favourite(&old, all.iter().map(|rounds| ((), &rounds[..]))).is_some()
                && (0..PASSES).all(|_| gain(&pass(1.0), &pass(time)).is_some())
        };
        (0..1000).filter(change).count()
    }

    #[test]
    fn noise_does_not_pick_a_loser() {
        for noise in [0.05, 0.3, 1.0] {
            assert_eq!(changes(1.03, noise), 0, "{noise}");
        }
    }

    #[test]
    fn a_clear_winner_gets_through_the_same_noise() {
        assert!(changes(0.7, 0.3) > 600 && changes(0.3, 0.3) == 1000);
    }
}
