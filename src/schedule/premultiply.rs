//! The form of a reduction in which every rank scales its own contribution.

use super::{Buffer, Operand, Schedule, Span, Step};
use std::collections::BTreeSet;

impl Schedule {
    /// Rewrites a reduction so that no raw contribution crosses a link. A fold multiplies each
    /// operand that is not partial by the local scalar, which is right only for the rank's own
    /// input; so a new first round folds the input blocks that the rank sends into partial blocks,
    /// and those travel instead.
    pub fn premultiplied(mut self) -> Schedule {
        let mut sent = BTreeSet::new();
        for step in self.rounds.iter().flatten() {
            if let Step::Send { span: span @ Span { buffer: Buffer::Input, .. }, .. } = step {
                sent.extend(span.blocks());
            }
        }
        let sent = Vec::from_iter(sent);
        let base = self.partial.len();
        let scaled = |span: Span| Span {
            buffer: Buffer::Partial,
            start: base + sent.partition_point(|&block| block < span.start),
            len: span.len,
        };

        for step in self.rounds.iter_mut().flatten() {
            match step {
                Step::Send { span, .. } if span.buffer == Buffer::Input => *span = scaled(*span),
                Step::Fold { operands, .. } => {
                    for operand in operands {
                        if let Operand::Peer { partial, .. } = operand {
                            *partial = true;
                        }
                    }
                }
                _ => {}
            }
        }
        // A schedule of one round also serves blocks that differ in size and lie apart.
        let scale = sent.chunk_by(|a, b| a + 1 == *b && self.rounds.len() > 1).map(|run| {
            let input = Span { buffer: Buffer::Input, start: run[0], len: run.len() };
            Step::Fold { into: scaled(input), operands: vec![Operand::Local(input)] }
        });
        let scale = scale.collect();
        self.rounds.insert(0, scale);
        self.partial.extend(&sent);
        self.scratch_bound += self.blocks;
        self
    }
}
