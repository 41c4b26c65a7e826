//! A large job under a small limit on descriptors. The test runs itself again as the ranks.

#![cfg(feature = "cli")]

#[path = "harness/running.rs"]
mod running;

use collrs::{Communicator, ReduceOp};
use running::{Running, collrs};
use rustix::process::{Resource, Rlimit, setrlimit};

const RANKS: u64 = 1024;
const TEST: &str = "a_thousand_ranks_start_and_recover_with_256_descriptors";

fn sum_of_ranks(comm: &Communicator) -> u64 {
    let mut sum = [comm.rank() as u64];
    comm.all_reduce_in_place(&mut sum, ReduceOp::Sum).unwrap();
    sum[0]
}

fn be_a_rank() {
    let world = Communicator::from_env().unwrap();
    println!("\nthis rank has joined");
    assert_eq!(sum_of_ranks(&world), RANKS * (RANKS - 1) / 2);
    // A recovery stops the calls of ranks that are behind, so the first of them must be over.
    let _ = world.barrier();
    println!("\nthis rank has summed");
    if world.rank() > 0 {
        let (rest, recovery) = world.recover().unwrap();
        println!("\nthis rank has recovered");
        assert_eq!(recovery.members, Vec::from_iter(1..RANKS as usize));
        assert_eq!(sum_of_ranks(&rest), (RANKS - 1) * (RANKS - 2) / 2);
    }
    println!("\nthis rank is done");
}

#[test]
#[ignore = "starts 1,024 processes; make test-scale runs it"]
fn a_thousand_ranks_start_and_recover_with_256_descriptors() {
    if std::env::var_os("COLLRS_RANK").is_some() {
        return be_a_rank();
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
    let mut job = collrs(&format!("run -n {RANKS} --"));
    job.arg(std::env::current_exe().unwrap()).args(["--nocapture", "--ignored", "--exact", TEST]);
    let mut running = Running::start(job.env("COLLRS_SOCKET_IFNAME", "lo"));
    // Each line has a deadline of its own, since a host with few cores takes long over the whole.
    let lines = running.lines(usize::MAX);
    let output = lines.join("\n") + &running.succeed();
    assert_eq!(output.matches("this rank is done").count() as u64, RANKS);
}
