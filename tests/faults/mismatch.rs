//! One rank makes another call than the others.

use crate::harness::{Kind::*, *};
use collrs::Result;

const ODD: usize = 2;

/// Makes `op` call number 3. A rank that finishes its part early hears at a later call. If all do,
/// the call that meets the stray data reports it, and an all-to-all reads from every peer.
fn among_others(op: Op) -> Result<()> {
    let calls = [Op::BARRIER, Op::SMALL, op, Op::BARRIER, Op::new(AllToAll, 8192), Op::BARRIER];
    calls.into_iter().try_for_each(perform)
}

/// What a rank's side of the message says: `passed count 11`, or `called barrier`.
fn check(job: &Job, usual: Op, odd: Op, usual_words: &str, odd_words: &str) {
    job.init(Way::Id);
    let start = |rank| job[rank].start(if rank == ODD { odd } else { usual }, among_others);
    for result in promptly(|| wait_all((0..job.size()).map(start).collect())) {
        let error = result.clone().expect_err(&format!("{usual:?} against {odd:?}"));
        let other = *error.ranks().iter().find(|rank| **rank != ODD).expect("two ranks");
        assert_fault(&result, MISMATCH, &[other.min(ODD), other.max(ODD)], &["#3 on \"world\": "]);
        // The rank that noticed comes second, and does not repeat what the value is of.
        let brief = |words: &str| {
            let words: Vec<_> = words.split(' ').collect();
            format!("{} {}", words[0], words[words.len() - 1])
        };
        let either = [
            format!("{} {odd_words}, rank {other} {}", job.describe(ODD), brief(usual_words)),
            format!("{} {usual_words}, rank {ODD} {}", job.describe(other), brief(odd_words)),
        ];
        let headline = error.to_string().lines().next().unwrap().to_owned();
        assert!(either.iter().any(|text| headline.ends_with(text)), "{error}\nis not {either:?}");
        assert_says(&error, &["last calls of rank", "barrier #1, allreduce #2 (10 x f32)"]);
    }
    // The error stays.
    assert!(job.each(Op::SMALL, perform).iter().all(Result::is_err));
}

#[test]
fn counts_differ_also_across_algorithms() {
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 4, &[]);
        for kind in [AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, AllToAll] {
            for (usual, odd) in [(10, 11), (4, 100_000), (100_000, 4), (100_000, 50_000), (9, 0)] {
                let words = [usual, odd].map(|count| format!("passed count {count}"));
                check(&job, Op::new(kind, usual), Op::new(kind, odd), &words[0], &words[1]);
            }
        }
    });
}

#[test]
fn types_operators_or_operations_differ() {
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 5, &[]);
        for count in [10, 100_000] {
            let op = Op::new(AllReduce, count);
            check(&job, op, Op { dtype: Type::I32, ..op }, "passed type f32", "passed type i32");
            check(&job, op, Op { dtype: Type::F64, ..op }, "passed type f32", "passed type f64");
            check(&job, op, Op { max: true, ..op }, "passed operator sum", "passed operator max");
            check(&job, op, Op::new(AllGather, count), "called allreduce", "called allgather");
            check(&job, op, Op::BARRIER, "called allreduce", "called barrier");
            let (spread, gather) = (Op::new(Broadcast, count), Op::new(Reduce, count));
            check(&job, spread, gather, "called broadcast", "called reduce");
            check(&job, gather, spread, "called reduce", "called broadcast");
        }
    });
}

#[test]
fn roots_differ_also_when_all_wait_or_none_does() {
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 4, &[]);
        for op in
            [Broadcast, Reduce].into_iter().flat_map(|kind| [5, 100_000].map(|n| Op::new(kind, n)))
        {
            // In the first pair, nobody takes itself for the root. In the second, two ranks do.
            for (usual, odd) in [(ODD, 0), (0, ODD), (0, 1)] {
                let words = [usual, odd].map(|root| format!("passed root {root}"));
                check(&job, op.root(usual), op.root(odd), &words[0], &words[1]);
            }
        }
    });
}

#[test]
fn a_message_differs_from_its_receive() {
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 2, &[]);
        for (sent, expected) in [(11, 10), (10, 11), (100_000, 10), (10, 100_000)] {
            job.init(Way::Id);
            let send = job[0].start(Op::new(Send, sent).root(1), among_others);
            let receive = job[1].start(Op::new(Receive, expected), among_others);
            let text = format!(
                "{} sent count {sent} of f32, rank 1 expected count {expected} of f32",
                job.describe(0)
            );
            for result in promptly(|| wait_all(vec![send, receive])) {
                assert_fault(&result, MISMATCH, &[0, 1], &["message #1 ", &text]);
            }
        }
    });
}

fn last_call(op: Op) -> Result<()> {
    // The check of the result is for calls that match.
    let mut data = vec![0.0_f32; op.count];
    match op.kind {
        Broadcast => comm().broadcast(&mut data, op.root),
        _ => comm().reduce_in_place(&mut data, collrs::ReduceOp::Sum, op.root),
    }
}

#[test]
fn a_last_call_that_no_rank_waits_in_is_reported_by_a_finalize() {
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 2, &[]);
        let (spread, gather) = (Op::new(Broadcast, 4), Op::new(Reduce, 4));
        let cases = [
            ([spread, spread.root(1)], "passed root"),
            ([gather.root(1), gather], "passed root"),
            ([spread, Op::new(Broadcast, 0)], "passed count"),
            ([spread, gather], "called reduce"),
        ];
        for ((ops, words), at_once) in
            cases.into_iter().flat_map(|case| [(case, true), (case, false)])
        {
            job.init(Way::Id);
            job.succeed(Op::SMALL, perform);
            let end = |op| last_call(op).and_then(|()| take_comm().unwrap().finalize());
            let results = match at_once {
                true => wait_all(vec![job[0].start(ops[0], end), job[1].start(ops[1], end)]),
                // The first must not wait for the second's call.
                false => [0, 1].map(|rank| promptly(|| job[rank].call(ops[rank], end))).into(),
            };
            let reported = results.iter().find(|result| result.is_err());
            let reported = reported.unwrap_or_else(|| panic!("nobody reported {ops:?}"));
            assert_fault(reported, MISMATCH, &[0, 1], &["#2 on \"world\"", words]);
        }
    });
}

#[test]
fn a_drop_logs_a_mismatch_with_a_rank_that_has_exited() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 2, &[]);
        job[0].call(Op::new(Broadcast, 4), last_call).unwrap();
        let _ = job[0].start::<_, ()>(0, |code| std::process::exit(code));
        job[0].await_state('Z');
        job[1].call(Op::new(Broadcast, 0), last_call).unwrap();
        job[1].call((), |()| drop(take_comm()));
        job[1].await_log(&["broadcast #1", "passed count 4, rank 1 passed 0"]);
    });
}
