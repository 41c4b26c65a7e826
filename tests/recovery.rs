//! Recovery through the Rust API. Each test runs itself again as the ranks of a job.

#![cfg(feature = "cli")]

#[path = "harness/running.rs"]
mod running;

use collrs::{Communicator, ErrorKind, Fault, ReduceOp, Reduction, UniqueId};
use running::{Running, collrs};

const RANKS: usize = 4;
const LAYOUT: &str = "TEST_LAYOUT";

/// Runs `body` on every rank, over shared memory, over TCP, and on two hosts.
fn on_every_layout(test: &str, body: fn(Communicator)) {
    if std::env::var_os(LAYOUT).is_some() {
        body(Communicator::from_env().unwrap());
        return println!("\nthis rank is done");
    }
    for layout in
        ["true", "export COLLRS_TRANSPORT=tcp", "export COLLRS_HOSTID=$((COLLRS_RANK % 2))"]
    {
        let mut job = collrs(&format!("run -n {RANKS} -- sh -c"));
        job.arg(format!(r#"{layout}; exec "$0" --nocapture --exact {test}"#));
        job.arg(std::env::current_exe().unwrap());
        let output = Running::start(job.env(LAYOUT, layout).env("COLLRS_SOCKET_IFNAME", "lo"));
        assert_eq!(output.succeed().matches("this rank is done").count(), RANKS);
    }
}

fn sum_of_ranks(comm: &Communicator) -> u64 {
    let mut sum = [comm.rank() as u64];
    comm.all_reduce_in_place(&mut sum, ReduceOp::Sum).unwrap();
    sum[0]
}

#[test]
fn a_panic_fails_every_rank_and_all_live_on() {
    on_every_layout("a_panic_fails_every_rank_and_all_live_on", |comm| {
        let is_faulty = comm.rank() == 2;
        let op = Reduction::custom(1, move |left: &mut [u32], right| {
            assert!(!is_faulty, "a broken operator");
            left[0] += right[0];
        });
        // Large, so that every rank has a share to combine.
        let outcome = comm.all_reduce_in_place(&mut vec![1u32; 1 << 20], op);
        let error = outcome.and_then(|()| comm.barrier()).unwrap_err();
        assert_eq!(error.kind(), if is_faulty { ErrorKind::Internal } else { ErrorKind::Remote });
        assert!(error.to_string().contains("a broken operator"), "{error}");
        let diagnosis = comm.diagnose().unwrap();
        assert_eq!((diagnosis.fault, diagnosis.failed), (Some(Fault::Broken), vec![2]));

        let (comm, recovery) = comm.recover().unwrap();
        assert_eq!((recovery.members, recovery.completed), (vec![0, 1, 2, 3], 0));
        assert_eq!(sum_of_ranks(&comm), 6);
    });
}

#[test]
fn a_rank_that_was_shrunk_away_joins_again() {
    on_every_layout("a_rank_that_was_shrunk_away_joins_again", |world| {
        let rest = (world.rank() != 0).then(|| world.shrink(&[0]).unwrap());
        let made =
            rest.as_ref().filter(|rest| rest.rank() == 0).map(|rest| rest.unique_id().unwrap());
        let mut id = made.as_ref().map_or([0; 128], UniqueId::to_bytes);
        world.broadcast(&mut id, 1).unwrap();
        let grown = match rest {
            Some(rest) => rest.grow(made.as_ref(), RANKS),
            None => Communicator::init_rank(&UniqueId::from_bytes(&id).unwrap(), RANKS - 1, RANKS),
        };
        let grown = grown.unwrap();
        assert_eq!(grown.rank(), (world.rank() + RANKS - 1) % RANKS);
        assert_eq!((sum_of_ranks(&grown), grown.completed()), (6, 1));
    });
}
