//! The rules of the schedule format, which hold whatever the values are.

use super::ranks::{Message, Messages, Ranks, Trail, Trails, Verdict};
use crate::schedule::{Buffer, Operand, Span, Step};

/// What all ranks must agree on, and what each step must be like by itself.
pub fn shapes(job: &Ranks) -> Verdict {
    let first = &job.schedules[0];
    if first.blocks == 0 || !job.is_cut() && first.blocks != job.size() {
        return Err(format!("{} is the wrong number of blocks", first.blocks));
    }
    // The last step that named each rank.
    let mut named = vec![None; job.size()];
    for (rank, schedule) in job.schedules.iter().enumerate() {
        let rules = [
            (schedule.rounds.is_empty(), "has no rounds"),
            (schedule.rounds.len() != first.rounds.len(), "has another number of rounds"),
            (schedule.blocks != first.blocks, "has another number of blocks"),
            (schedule.scratch_bound != first.scratch_bound, "has another scratch bound"),
            (
                schedule.scratch.len() + schedule.partial.len() > first.scratch_bound,
                "exceeds the scratch bound",
            ),
            (
                schedule.scratch.iter().chain(&schedule.partial).any(|&like| like >= first.blocks),
                "sizes scratch by a block that does not exist",
            ),
        ];
        if let Some((_, why)) = rules.iter().find(|(broken, _)| *broken) {
            return Err(format!("rank {rank} {why}"));
        }
        for (round, steps) in schedule.rounds.iter().enumerate() {
            for (index, step) in steps.iter().enumerate() {
                let fail = |why| job.at(rank, round, index, why);
                step_shape(job, rank, step).map_err(fail)?;
                let origins = step.origins().map(|(peer, _)| peer);
                for peer in step.destinations().iter().copied().chain(origins) {
                    if peer == rank || peer >= job.size() {
                        return Err(fail("names a rank that is no peer"));
                    }
                    if named[peer].replace((rank, round, index)) == Some((rank, round, index)) {
                        return Err(fail("names a peer twice"));
                    }
                }
            }
        }
    }
    Ok(())
}

fn step_shape(job: &Ranks, rank: usize, step: &Step) -> Result<(), &'static str> {
    for span in step.spans_read().chain([step.span()]) {
        span_shape(job, rank, span)?;
        if span.len != step.span().len {
            return Err("has operands of another length");
        }
    }
    match step {
        Step::Send { peers, .. } if peers.is_empty() => Err("sends to nobody"),
        Step::Send { .. } => Ok(()),
        _ if step.span().buffer == Buffer::Input => Err("writes the input"),
        Step::Fold { operands, .. } if operands.is_empty() => Err("folds nothing"),
        Step::Fold { .. } if !job.collective.reduces() => Err("folds without an operator"),
        Step::Fold { .. } => Ok(()),
        Step::Copy { into, from } => {
            let partial = match *from {
                Operand::Local(span) => span.is_partial(),
                Operand::Peer { partial, .. } => partial,
            };
            if partial == into.is_partial() { Ok(()) } else { Err("copies to another form") }
        }
    }
}

fn span_shape(job: &Ranks, rank: usize, span: Span) -> Result<(), &'static str> {
    if !job.has(rank, span.buffer) {
        return Err("uses a buffer that only the root has");
    }
    if span.len == 0 || span.blocks().end > job.blocks(rank, span.buffer) {
        return Err("has a span that is empty or out of bounds");
    }
    let sizes = match span.buffer {
        Buffer::Scratch if job.is_cut() => &job.schedules[rank].scratch[span.blocks()],
        Buffer::Partial if job.is_cut() => &job.schedules[rank].partial[span.blocks()],
        _ => &[],
    };
    if sizes.windows(2).any(|pair| pair[0] + 1 != pair[1]) {
        return Err("spans blocks whose sizes are not consecutive");
    }
    Ok(())
}

/// Pairs each round's sends with its receives.
pub fn messages(job: &Ranks) -> Verdict<Messages> {
    (0..job.rounds()).map(|round| round_messages(job, round)).collect()
}

fn round_messages(job: &Ranks, round: usize) -> Verdict<Vec<Message>> {
    // For each rank, the `(sender, step)` of the messages sent to it, in that order.
    let mut inboxes = vec![Vec::new(); job.size()];
    for from in 0..job.size() {
        for (send, step) in job.steps(from, round).iter().enumerate() {
            step.destinations().iter().for_each(|&to| inboxes[to].push((from, send)));
        }
    }
    let mut messages = Vec::new();
    for (to, inbox) in inboxes.iter().enumerate() {
        let mut taken = vec![None; inbox.len()];
        for (receive, step) in job.steps(to, round).iter().enumerate() {
            for (from, partial) in step.origins() {
                let fail = |why| Err(job.at(to, round, receive, why));
                let first = inbox.partition_point(|entry| entry.0 < from);
                let next = (first..inbox.len()).find(|&index| taken[index].is_none());
                let Some(index) = next.filter(|&index| inbox[index].0 == from) else {
                    return fail("waits for a message that is not sent in this round");
                };
                let send = inbox[index].1;
                let sent = job.steps(from, round)[send].span();
                if sent.len != step.span().len {
                    return fail("is sent another number of blocks");
                }
                if sent.is_partial() != partial {
                    return fail("is sent another form");
                }
                taken[index] = Some(messages.len());
                let after = if index > first { taken[index - 1] } else { None };
                messages.push(Message { from, to, send, receive, after });
            }
        }
        if let Some(index) = taken.iter().position(Option::is_none) {
            let (from, send) = inbox[index];
            return Err(job.at(from, round, send, &format!("rank {to} does not receive it")));
        }
    }
    Ok(messages)
}

/// Finds the steps that trail a send, and refuses any other overlap of steps on a written block. A
/// copy of blocks onto themselves writes nothing.
pub fn trails(job: &Ranks, in_place: bool) -> Verdict<Trails> {
    let mut trails = vec![Vec::new(); job.rounds()];
    // The `(rank, round, step)` that last wrote each cell.
    let mut writers = vec![(usize::MAX, 0, 0); job.cell_count()];
    for (rank, schedule) in job.schedules.iter().enumerate() {
        let cells = |span| job.cells(rank, span, in_place);
        for (round, steps) in schedule.rounds.iter().enumerate() {
            let fail = |step, why| Err(job.at(rank, round, step, why));
            for (index, step) in steps.iter().enumerate() {
                match step {
                    Step::Send { .. } => continue,
                    Step::Copy { into, from: Operand::Local(from) }
                        if cells(*into) == cells(*from) =>
                    {
                        continue;
                    }
                    _ => {}
                }
                for writer in &mut writers[cells(step.span())] {
                    if (writer.0, writer.1) == (rank, round) {
                        return fail(index, "writes what another step writes");
                    }
                    *writer = (rank, round, index);
                }
            }
            let mut trailing = vec![false; steps.len()];
            for (index, step) in steps.iter().enumerate() {
                for read in step.spans_read().map(cells) {
                    let mut met = writers[read.clone()].iter();
                    let Some(&(_, _, writer)) = met.find(|w| (w.0, w.1) == (rank, round)) else {
                        continue;
                    };
                    if cells(steps[writer].span()) != read {
                        return fail(writer, "writes a part of what is being read");
                    }
                    if writer == index {
                        continue;
                    }
                    if !matches!(step, Step::Send { .. }) || writer < index {
                        return fail(writer, "writes what another step reads");
                    }
                    if std::mem::replace(&mut trailing[writer], true) {
                        return fail(writer, "trails two sends");
                    }
                    trails[round].push(Trail { rank, step: writer, send: index });
                }
            }
        }
    }
    Ok(trails)
}
