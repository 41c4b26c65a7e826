//! Ranks that run one call differently fail, whatever made them differ.

use super::{Executor, Operation, Setup, Work};
use crate::algorithms::{Algorithm, Forced};
use crate::config::{Settings, Transport};
use crate::control::{Deadline, init_by_id, make_local_id};
use crate::error::{Fault, Result};
use crate::reduce::Operator;
use crate::types::{Collective, DataType, ReduceOp};
use std::time::Duration;

const RANKS: usize = 4;
const COUNT: usize = 4096;

/// An allreduce in which each rank has its own algorithm and segment size.
fn sum(
    transport: Transport,
    choose: impl Fn(usize) -> (Algorithm, usize) + Sync,
) -> Vec<Result<u32>> {
    let id = make_local_id().unwrap();
    let run = |rank| {
        let (algorithm, chunk) = choose(rank);
        let agreed = Settings { transport, ..Settings::read(&|_| None).unwrap() };
        let member = init_by_id(&id, rank, RANKS, &Deadline::new(&agreed, &|| false))?;
        let settings = Settings { chunk_size: Some(chunk), ..agreed };
        let setup = Setup {
            name: "test".into(),
            timeout: Some(Duration::from_secs(30)),
            settings: &settings,
            planner: crate::plan::Planner::new(
                super::machine(&member, &settings),
                member.rank_table.rank,
                Forced::parse(&format!("allreduce:{algorithm}"))?,
            ),
        };
        let (input, mut output) = (vec![1_u32 << rank; COUNT], vec![0_u32; COUNT]);
        let operation = Operation {
            input: input.as_ptr().cast(),
            output: output.as_mut_ptr().cast(),
            count: COUNT,
            dtype: DataType::U32,
            op: Some(Operator::Builtin(ReduceOp::Sum)),
            ..Operation::bytes(Collective::AllReduce)
        };
        // SAFETY: the buffers outlive the call.
        let result = unsafe { Executor::new(member, setup).run(Work::Collective(operation)) };
        result.map(|()| output[COUNT - 1])
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..RANKS).map(|rank| scope.spawn(move || run(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_all_fail(results: Vec<Result<u32>>, words: &str) {
    for error in results.into_iter().map(Result::unwrap_err) {
        assert_eq!(error.fault(), Some(Fault::Mismatch), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn another_algorithm_or_other_segments_are_a_mismatch() {
    use Algorithm::{Binomial, Flat, OneShot, RecursiveDoubling, Ring, TwoShot};
    for transport in [Transport::Auto, Transport::Tcp] {
        assert_eq!(sum(transport, |_| (Ring, 1024)), vec![Ok(15); RANKS]);
        for (usual, odd) in [(OneShot, RecursiveDoubling), (Flat, Binomial), (Ring, TwoShot)] {
            let choose = |rank| (if rank == 2 { odd } else { usual }, 1 << 20);
            assert_all_fail(sum(transport, choose), &format!("chose {odd}"));
        }
        assert_all_fail(sum(transport, |rank| (Ring, 1024 << (rank / 3))), "with other segments");
    }
}
