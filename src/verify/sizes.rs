//! What a schedule must also keep to if its blocks differ in size and lie apart.

use super::ranks::{Ranks, Verdict};
use super::rules;
use crate::schedule::{Buffer, Span};
use crate::types::Collective::{AllGather, AllToAll, ReduceScatter};

/// Names the size of each block of `span`. Two blocks are sure to be as long only if their names are
/// equal: those of the rank that the block belongs to, or of its sender and its receiver.
fn sizes(job: &Ranks, rank: usize, span: Span) -> Vec<[usize; 2]> {
    let (collective, schedule) = (job.collective, &job.schedules[rank]);
    let name = |block: usize| match span.buffer {
        Buffer::Input if collective == AllToAll => [rank, block],
        Buffer::Output if collective == AllToAll => [block, rank],
        Buffer::Input if collective.input_per_rank() => [block; 2],
        Buffer::Output if collective.output_per_rank() => [block; 2],
        Buffer::Input | Buffer::Output => [rank; 2],
        Buffer::Scratch => [schedule.scratch[block]; 2],
        Buffer::Partial => [schedule.partial[block]; 2],
    };
    span.blocks().map(name).collect()
}

pub fn check(job: &Ranks) -> Verdict {
    for (round, messages) in rules::messages(job)?.iter().enumerate() {
        for message in messages {
            let end = |rank, step: usize| sizes(job, rank, job.steps(rank, round)[step].span());
            if end(message.from, message.send) != end(message.to, message.receive) {
                return Err(job.at(message.to, round, message.receive, "is sent other sizes"));
            }
        }
        for rank in 0..job.size() {
            for (index, step) in job.steps(rank, round).iter().enumerate() {
                let fail = |why| Err(job.at(rank, round, index, why));
                for span in step.spans_read().chain([step.span()]) {
                    let is_callers = matches!(span.buffer, Buffer::Input | Buffer::Output);
                    if is_callers && span.len > 1 {
                        return fail("spans blocks that may lie apart");
                    }
                    if !is_callers && !matches!(job.collective, AllGather | ReduceScatter) {
                        return fail("keeps a block whose size it is not given");
                    }
                    if sizes(job, rank, span) != sizes(job, rank, step.span()) {
                        return fail("has operands of other sizes");
                    }
                }
            }
        }
    }
    Ok(())
}
