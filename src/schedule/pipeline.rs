//! The order in which the rounds of a call's segments run.

/// Segment `s` runs round `r` at tick `s * stride + r`. A rank finishes a tick before it starts the
/// next. All ranks use the same stride, so they agree on the order of messages on every link.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pipeline {
    segments: usize,
    rounds: usize,
    stride: usize,
}

impl Pipeline {
    /// Keeps at most `depth` segments in flight, so segment `s` can use scratch copy `s % depth`.
    #[inline]
    pub fn new(segments: usize, rounds: usize, depth: usize) -> Self {
        let stride = if segments == 1 { rounds } else { rounds.div_ceil(depth) };
        Self { segments, rounds, stride: stride.max(1) }
    }

    #[inline]
    pub fn ticks(&self) -> usize {
        (self.segments - 1) * self.stride + self.rounds
    }

    /// The `(segment, round)` pairs of `tick`, oldest segment first. Links serve them in this order.
    #[inline]
    pub fn at(&self, tick: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let stride = self.stride;
        let segments = if self.segments == 1 {
            0..1
        } else {
            let first = (tick + 1).saturating_sub(self.rounds).div_ceil(stride);
            first..self.segments.min(tick / stride + 1)
        };
        segments.map(move |segment| (segment, tick - segment * stride))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_segment_runs_its_rounds_in_order_within_the_depth() {
        for (segments, rounds, depth) in [(1, 3, 2), (5, 1, 4), (7, 2, 4), (9, 7, 3), (4, 6, 1)] {
            let pipeline = Pipeline::new(segments, rounds, depth);
            let mut next = vec![0; segments];
            for tick in 0..pipeline.ticks() {
                for (segment, round) in pipeline.at(tick) {
                    assert_eq!(next[segment], round);
                    assert!(segment < depth || next[segment - depth] == rounds);
                    next[segment] += 1;
                }
                assert!(pipeline.at(tick).count() <= depth);
            }
            assert_eq!(next, vec![rounds; segments]);
        }
    }
}
