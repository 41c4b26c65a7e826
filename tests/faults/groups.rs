//! Several unique ids are alive at once under `COLLRS_COMM_ID`.

use crate::harness::*;
use collrs::{Communicator, ReduceOp, Result, UniqueId};

const ENV: [(&str, &str); 2] =
    [("NCCL_COMM_ID", "192.0.2.1:4000"), ("COLLRS_SECRET", "0123456789abcdef")];

fn sum(value: u32) -> u32 {
    let mut values = [value];
    comm().all_reduce_in_place(&mut values, ReduceOp::Sum).unwrap();
    values[0]
}

/// Each group lists its processes in rank order. A sum shows who is in each.
#[track_caller]
fn assert_groups(job: &Job, joins: Vec<Pending<Result<()>>>, groups: &[&[usize]]) {
    promptly(|| wait_all(joins)).into_iter().for_each(Result::unwrap);
    for group in groups {
        let sums = wait_all(group.iter().map(|at| job[*at].start(1 << at, sum)).collect());
        assert_eq!(sums, vec![group.iter().map(|at| 1 << at).sum::<u32>(); group.len()]);
    }
}

fn join(job: &Job, id: &[u8], group: &[usize], process: usize) -> Pending<Result<()>> {
    let rank = group.iter().position(|at| *at == process).unwrap();
    job[process].start((id.to_vec(), rank, group.len()), join_by_id)
}

#[test]
fn each_id_forms_its_own_group_in_any_order_of_arrival() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    let job = lan.job(&[3, 3], &ENV);
    // The groups, their ids' makers, and the processes that are late. Host `a` has processes 0 to 2.
    type Processes = &'static [usize];
    let cases: [([Processes; 2], [usize; 2], Processes); 6] = [
        ([&[0, 1], &[2, 3]], [0, 2], &[1, 2]),
        ([&[0, 1], &[2, 3]], [0, 2], &[1, 3]),
        ([&[0, 3], &[4, 1]], [0, 4], &[0, 1]),
        ([&[0, 1, 2], &[3, 4]], [0, 4], &[1, 2, 3]),
        ([&[0, 1], &[2, 3]], [1, 3], &[0, 2]),
        ([&[3, 0], &[4, 1]], [5, 5], &[3, 1]),
    ];
    for (groups, makers, late) in cases {
        let ids = makers.map(|maker| job[maker].call((), unique_id));
        assert_ne!(ids[0], ids[1]);
        let mut joins = Vec::new();
        for is_late in [false, true] {
            for (group, id) in groups.iter().zip(&ids) {
                let now = group.iter().filter(|at| late.contains(at) == is_late);
                joins.extend(now.map(|at| join(&job, id, group, *at)));
            }
            sleep(0.3);
        }
        assert_groups(&job, joins, &groups);
    }
    assert!(job.ranks.iter().all(|rank| rank.log().is_empty()));
}

#[test]
fn ranks_that_each_make_an_id_meet_and_can_use_it_again() {
    if !is_root() {
        return;
    }
    let (lan, group) = (Lan::ipv4(2), &[0, 1, 2]);
    let job = lan.job(&[1, 2], &ENV);
    let ids = job.each((), unique_id);
    for _ in 0..2 {
        let joins = group.iter().rev().map(|at| join(&job, &ids[*at], group, *at)).collect();
        assert_groups(&job, joins, &[group]);
    }
    job.each((), |()| drop(take_comm()));
    for rank in &job.ranks {
        eventually(|| (rank.call((), own::sockets) == 0).then_some(()).ok_or("sockets".into()));
    }
}

#[test]
fn an_id_serves_again_and_outlives_its_maker() {
    if !is_root() {
        return;
    }
    let (lan, group) = (Lan::ipv4(2), &[0, 2]);
    let job = lan.job(&[2, 1], &ENV);
    let ids = [0, 2, 1].map(|maker| job[maker].call((), unique_id));
    job[1].kill();
    for id in ids.iter().flat_map(|id| [id, id]) {
        assert_groups(&job, group.iter().map(|at| join(&job, id, group, *at)).collect(), &[group]);
    }
}

#[test]
fn a_rank_number_that_two_own_ids_claim_is_named() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(1);
    let job = lan.job(&[2], &[ENV[0], ENV[1], ("COLLRS_WARN_INTERVAL", "0.5")]);
    let ids = job.each((), unique_id);
    let _joins = [0, 1].map(|at| job[at].start((ids[at].clone(), 0, 2), join_by_id));
    job.ranks.iter().for_each(|rank| _ = rank.await_log(&["rank 0 joined twice"]));
}

/// Makes an id, and joins with it from a thread for each of `ranks`.
fn sums_by_own_id((ranks, size): (Vec<usize>, usize)) -> Vec<u32> {
    let id = &UniqueId::new().unwrap();
    let run = move |rank| {
        let mut values = [1_u32 << rank];
        let comm = Communicator::init_rank(id, rank, size).unwrap();
        comm.all_reduce_in_place(&mut values, ReduceOp::Sum).map(|()| values[0]).unwrap()
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(ranks.into_iter().map(|rank| scope.spawn(move || run(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn a_process_with_several_ranks_can_make_one_id_for_them() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    let job = lan.job(&[1, 1], &ENV);
    let halves = [0, 1].map(|at| job[at].start((vec![2 * at, 2 * at + 1], 4), sums_by_own_id));
    assert_eq!(wait_all(halves.into()), [[15, 15]; 2]);
    assert_eq!(job[1].call((vec![0, 1, 2], 3), sums_by_own_id), [7; 3]);
}
