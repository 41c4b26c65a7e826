//! Ranks disagree on how to go on: they shrink with different lists, or some of them recover.

use crate::harness::*;
use collrs::{Fault, Result};

/// Shrinks without `excluded`, or with none recovers. Gives the size of a child that works.
fn go_on(excluded: Vec<usize>) -> Result<usize> {
    let child = if excluded.is_empty() { comm().recover()?.0 } else { comm().shrink(&excluded)? };
    Op::SMALL.on(&child).map(|()| child.size())
}

/// Starts each rank with its list. The last comes late.
fn start(job: &Job, calls: &[(usize, &[usize])]) -> Vec<Pending<Result<usize>>> {
    let call = |(index, (rank, excluded)): (usize, &(usize, &[usize]))| {
        sleep(if index + 1 == calls.len() { 0.3 } else { 0.0 });
        job[*rank].start(excluded.to_vec(), go_on)
    };
    calls.iter().enumerate().map(call).collect()
}

#[track_caller]
fn assert_all_fail(job: &Job, calls: &[(usize, &[usize])], words: &[&str]) {
    for result in promptly(|| wait_all(start(job, calls))) {
        let error = result.unwrap_err();
        assert_eq!((error.kind(), error.fault()), (MISMATCH.0, Some(Fault::Mismatch)), "{error}");
        assert_eq!(error.ranks().len(), 2, "{error}");
        error.ranks().iter().for_each(|rank| assert_says(&error, &[&job.describe(*rank)]));
        assert_says(&error, words);
    }
}

#[test]
fn different_lists_fail_and_the_same_list_then_works() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 5, &[]);
        job[4].kill();
        let calls: [(usize, &[usize]); 4] = [(0, &[4]), (1, &[3, 4]), (2, &[4]), (3, &[4])];
        assert_all_fail(&job, &calls, &["shrinks without rank 4", "shrinks without ranks 3, 4"]);
        assert_eq!(wait_all(job.start_without(&[4], vec![4], go_on)), vec![Ok(4); 4]);
    });
}

#[test]
fn a_shrink_and_a_recovery_fail_and_a_recovery_then_works() {
    on_each_layout(|layout| {
        for shrinker in [1, 2] {
            let job = Job::start(layout, 4, &[]);
            job[0].kill();
            let list = |rank| (rank, if rank == shrinker { &[0][..] } else { &[] });
            assert_all_fail(&job, &[1, 2, 3].map(list), &["recovers", "shrinks without rank 0"]);
            assert_eq!(wait_all(job.start_without(&[0], vec![], go_on)), vec![Ok(3); 3]);
        }
    });
}

#[test]
fn a_circle_of_lists_fails() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 3, &[]);
        assert_all_fail(&job, &[(0, &[2]), (1, &[0]), (2, &[1])], &["wait for each other"]);
        job.exercise();
    });
}

#[test]
fn different_lists_fail_while_the_first_rank_is_stopped() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 4, &[]);
        job[0].stop();
        assert_all_fail(&job, &[(1, &[3]), (2, &[0, 3])], &["wait for each other"]);
    });
}

#[test]
fn a_rank_that_was_left_out_after_a_fault_is_told() {
    on_each_layout(|layout| {
        for own_list in [vec![3], vec![]] {
            let job = Job::start(layout, 4, &[]);
            job[3].kill();
            let left_out = job[2].start(own_list, go_on);
            assert_eq!(wait_all(job.start_without(&[2, 3], vec![2, 3], go_on)), vec![Ok(2); 2]);
            let error = promptly(|| left_out.wait()).unwrap_err();
            assert_says(&error, &["shrinks without ranks 2, 3", "has gone on already"]);
        }
    });
}

#[test]
fn shrinks_of_a_healthy_parent_may_follow_each_other() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 3, &[]);
        let mut pending = start(&job, &[(2, &[0]), (1, &[2]), (1, &[0]), (0, &[2])]);
        pending.extend(start(&job, &[(0, &[1]), (2, &[1])]));
        assert_eq!(wait_all(pending), vec![Ok(2); 6]);
    });
}

#[test]
fn a_rank_that_has_left_cleanly_does_not_make_the_parent_a_failed_one() {
    on_each_layout(|layout| {
        let job = Job::start(layout, 4, &[]);
        let _ = job[3].start::<_, ()>(0, |code| std::process::exit(code));
        job[3].await_state('Z');
        let calls: [(usize, &[usize]); 5] =
            [(2, &[3]), (1, &[2, 3]), (1, &[3]), (0, &[2, 3]), (0, &[3])];
        assert_eq!(wait_all(start(&job, &calls)), [3, 2, 3, 2, 3].map(Ok));
    });
}

/// No notice of the exit reaches rank 0, which finds out as it dials.
#[test]
fn a_shrink_names_a_rank_that_exited_unseen() {
    let job = Job::start(Layout::Shm, 8, &[]);
    // The channels of the init close.
    sleep(3.5);
    let _ = job[3].start::<_, ()>(0, |code| std::process::exit(code));
    job[3].await_state('Z');
    let error = promptly(|| job[0].call(vec![7], go_on)).unwrap_err();
    assert_eq!(error.ranks(), [3], "{error}");
}
