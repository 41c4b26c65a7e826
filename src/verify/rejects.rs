//! The checker refuses each kind of broken schedule, for the right reason.

use super::Ranks;
use crate::algorithms::Algorithm::{self, *};
use crate::schedule::{Buffer, Operand, Span, Step, Topology};
use crate::types::Collective::{self, *};

/// Breaks a sound job.
fn broken(
    collective: Collective,
    algorithm: Algorithm,
    size: usize,
    edit: fn(&mut Ranks),
) -> Ranks {
    let mut job = Ranks::new(collective, algorithm, &Topology::single_host(size), 0);
    job.check().unwrap();
    edit(&mut job);
    job
}

fn steps(job: &mut Ranks, rank: usize, round: usize) -> &mut Vec<Step> {
    &mut job.schedules[rank].rounds[round]
}

/// The destination and the operands of the first fold of a round.
fn fold(job: &mut Ranks, rank: usize, round: usize) -> (&mut Span, &mut Vec<Operand>) {
    let fold = steps(job, rank, round).iter_mut().find_map(|step| match step {
        Step::Fold { into, operands } => Some((into, operands)),
        _ => None,
    });
    fold.unwrap()
}

fn send(span: Span, peers: &[usize]) -> Step {
    Step::Send { span, peers: peers.to_vec() }
}

fn copy(into: Span, from: Span) -> Step {
    Step::Copy { into, from: Operand::Local(from) }
}

fn peer(rank: usize) -> Operand {
    Operand::Peer { rank, partial: false }
}

macro_rules! rejects {
    ($($name:ident: $collective:ident, $algorithm:ident, $size:literal, $why:literal, $edit:expr;)*) => {$(
        #[test]
        fn $name() {
            let why = broken($collective, $algorithm, $size, $edit).check().unwrap_err();
            assert!(why.contains($why), "{why}");
        }
    )*};
}

rejects! {
    unequal_rounds: AllReduce, OneShot, 3, "number of rounds",
        |job| job.schedules[1].rounds.push(Vec::new());
    unequal_blocks: AllReduce, TwoShot, 3, "number of blocks", |job| job.schedules[1].blocks = 4;
    unequal_bounds: Reduce, Binomial, 4, "another scratch bound",
        |job| job.schedules[2].scratch_bound += 1;
    too_much_scratch: AllReduce, OneShot, 2, "exceeds", |job| job.schedules[1].scratch.push(0);
    a_send_to_itself: AllReduce, OneShot, 2, "no peer",
        |job| steps(job, 0, 0)[0] = send(Span::input(0), &[0]);
    a_peer_named_twice: AllReduce, OneShot, 2, "twice",
        |job| steps(job, 0, 0)[0] = send(Span::input(0), &[1, 1]);
    a_span_out_of_bounds: AllReduce, OneShot, 2, "out of bounds",
        |job| *fold(job, 0, 0).0 = Span::output(1);
    a_write_to_the_input: AllReduce, OneShot, 2, "writes the input",
        |job| *fold(job, 0, 0).0 = Span::input(0);
    a_write_to_an_absent_output: Reduce, Direct, 2, "only the root",
        |job| steps(job, 1, 0).push(copy(Span::output(0), Span::input(0)));
    scattered_scratch: AllReduce, HalvingDoubling, 4, "not consecutive",
        |job| job.schedules[0].partial.reverse();
    a_copy_that_would_round: Reduce, Binomial, 4, "copies to another form",
        |job| steps(job, 0, 1).push(copy(Span::output(0), Span::new(Buffer::Partial, 0..1)));

    a_missing_send: Gather, Direct, 3, "not sent", |job| steps(job, 2, 0).clear();
    a_missing_receive: Scatter, Direct, 3, "does not receive", |job| steps(job, 2, 0).clear();
    a_message_across_rounds: Broadcast, Ring, 3, "not sent in this round",
        |job| job.schedules[2].rounds.swap(0, 1);
    a_message_of_another_length: Scatter, Direct, 2, "another number of blocks",
        |job| steps(job, 0, 0)[0] = send(Span::new(Buffer::Input, 0..2), &[1]);
    a_partial_read_as_raw: Reduce, Binomial, 4, "sent another form",
        |job| fold(job, 0, 1).1[1] = peer(2);

    two_writes: AllGather, Direct, 2, "another step writes",
        |job| steps(job, 0, 0).push(copy(Span::output(1), Span::input(0)));
    a_write_listed_before_its_send: AllToAll, Direct, 2, "in place, rank 0",
        |job| steps(job, 0, 0).reverse();
    a_write_under_two_sends: AllReduce, OneShot, 3, "trails two sends", |job| {
        steps(job, 0, 0).splice(..1, [1, 2].map(|peer| send(Span::input(0), &[peer])));
    };
    a_write_under_a_part_of_a_send: AllGather, Flat, 2, "a part of",
        |job| steps(job, 0, 1).push(copy(Span::output(1), Span::input(0)));
    input_overwritten_in_an_earlier_round: AllToAll, Direct, 2, "in place, rank 0: output[1]", |job| {
        job.schedules.iter_mut().for_each(|schedule| schedule.rounds.push(Vec::new()));
        let (late_receive, late_send) = (steps(job, 0, 0).remove(2), steps(job, 1, 0).remove(0));
        steps(job, 0, 1).push(late_receive);
        steps(job, 1, 1).push(late_send);
    };

    another_order: AllReduce, OneShot, 3, "((1+0)+2), not Final block 0 of ((0+1)+2)",
        |job| fold(job, 2, 0).1.swap(0, 1);
    a_ring_that_claims_the_tree: AllReduce, Ring, 4, "not Final block 0 of ((0+1)+(2+3))",
        |job| job.ordered = true;
    a_ring_that_drops_a_rank: AllReduce, Ring, 4, "not Final", |job| fold(job, 0, 1).1.truncate(1);
    a_ring_that_repeats_a_rank: Reduce, Ring, 3, "not Final",
        |job| fold(job, 0, 1).1.push(Operand::Local(Span::input(0)));
    ranks_with_different_bits: AllReduce, OneShot, 3, "rank 2: output[0]", |job| {
        job.ordered = false;
        fold(job, 2, 0).1.reverse();
    };
    the_wrong_block: Scatter, Direct, 3, "is Raw block 2 of 0, not Raw block 1 of 0",
        |job| steps(job, 0, 0)[0] = send(Span::input(2), &[1]);
    a_fold_of_different_blocks: ReduceScatter, Direct, 2, "different blocks",
        |job| steps(job, 0, 0)[0] = send(Span::input(0), &[1]);
    a_block_of_another_size: Reduce, TwoShot, 3, "another size",
        |job| job.schedules[1].scratch[0] = 2;
    an_unwritten_output: Broadcast, Flat, 2, "never written", |job| steps(job, 0, 0).truncate(1);
    a_read_of_nothing: Broadcast, Flat, 2, "holds nothing", |job| {
        steps(job, 0, 0).truncate(1);
        steps(job, 0, 0)[0] = send(Span::output(0), &[1]);
    };
    rounding_twice: Reduce, Binomial, 3, "folds a final", |job| {
        *fold(job, 0, 0).0 = Span::output(0);
        fold(job, 0, 1).1[0] = Operand::Local(Span::output(0));
    };
    an_unfinished_result: AllReduce, OneShot, 1, "is Raw",
        |job| steps(job, 0, 0)[0] = copy(Span::output(0), Span::input(0));
    the_wrong_scalar: AllReduce, TwoShot, 2, "scales another", |job| job.premultiplied = true;
    a_leaky_barrier: Barrier, Dissemination, 5, "may leave before",
        |job| job.schedules.iter_mut().for_each(|schedule| schedule.rounds.truncate(2));
}

#[test]
fn a_deadlock_between_lock_step_sends_and_folds() {
    // Rank 1 sends to rank 3 first, and rank 2 to rank 0 first, each in lock step with rank 4.
    let job = broken(ReduceScatter, Direct, 5, |job| {
        for (rank, blocks) in [(1, [3, 0]), (2, [0, 3])] {
            let steps = steps(job, rank, 0);
            steps.retain(|step| !matches!(step.destinations(), [0 | 3]));
            steps.splice(..0, blocks.map(|block| send(Span::input(block), &[block, 4])));
        }
        job.schedules.iter_mut().for_each(|schedule| schedule.scratch_bound = 4);
        job.schedules[4].scratch = vec![0; 4];
        let sink = |(block, rank)| Step::Copy {
            into: Span::new(Buffer::Scratch, block..block + 1),
            from: peer(rank),
        };
        steps(job, 4, 0).splice(..0, [1, 1, 2, 2].into_iter().enumerate().map(sink));
    });
    let why = job.check().unwrap_err();
    assert!(why.contains("deadlocks without buffering"), "{why}");
    let why = job.check_pipelined(3, 2).unwrap_err();
    assert!(why.contains("deadlocks with bounded slots"), "{why}");
}

#[test]
fn a_deadlock_between_a_trailing_write_and_the_order_of_a_link() {
    // In place, each rank's first receive trails its second send.
    let job = broken(AllReduce, OneShot, 2, |job| {
        for rank in [0, 1] {
            let fold = |block| {
                let mut operands = vec![peer(0), peer(1)];
                operands[rank] = Operand::Local(Span::input(block));
                Step::Fold { into: Span::output(block), operands }
            };
            let send = |block| send(Span::input(block), &[1 - rank]);
            job.schedules[rank].blocks = 2;
            *steps(job, rank, 0) = vec![send(rank), send(1 - rank), fold(1 - rank), fold(rank)];
        }
    });
    let why = job.check().unwrap_err();
    assert!(why.starts_with("in place") && why.contains("deadlocks without buffering"), "{why}");
    let why = job.check_pipelined(1, 1).unwrap_err();
    assert!(why.contains("deadlocks with bounded slots"), "{why}");
}
