//! Every algorithm and messages, over a transport that delays, cuts and loses frames.

use super::{Executor, Operation, Setup, Transfer, Work};
use crate::algorithms::{Algorithm, Forced};
use crate::config::{Settings, Transport};
use crate::control::{Deadline, init_by_id, make_local_id};
use crate::error::{ErrorKind, Result};
use crate::plan::Planner;
use crate::reduce::Operator;
use crate::transport::memory::{Fabric, SUBSTITUTE};
use crate::types::Collective::{self, *};
use crate::types::{DataType, ReduceOp};
use std::sync::{Arc, Barrier};
use std::time::Duration;

/// The host of each rank. Ranks of one host share memory, unless there is no other host.
const LAYOUTS: [&[u8]; 4] = [&[0, 0], &[0, 1, 2], &[0, 0, 1, 1], &[0, 1, 1, 0, 2]];
/// Elements of 8 bytes, which most frames cut in two. The last takes several segments.
const COUNTS: [usize; 4] = [0, 1, 67, 3001];

fn value(rank: usize, index: usize) -> u64 {
    ((rank as u64) << 32 | index as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 4
}

/// What element `index` of `rank`'s output must be, where it has one.
fn expected(
    collective: Collective,
    [rank, ranks, root, count]: [usize; 4],
    index: usize,
) -> Option<u64> {
    let sum = |index| (0..ranks).map(|rank| value(rank, index)).sum();
    let (block, within) = (index / count, index % count);
    match collective {
        Reduce | Gather if rank != root => None,
        AllReduce | Reduce => Some(sum(index)),
        ReduceScatter => Some(sum(rank * count + index)),
        Broadcast => Some(value(root, index)),
        Scatter => Some(value(root, rank * count + index)),
        AllGather | Gather => Some(value(block, within)),
        AllToAll => Some(value(block, rank * count + within)),
        Collective::Barrier => None,
    }
}

struct Rank {
    executor: Executor,
    rank: usize,
    ranks: usize,
}

impl Rank {
    fn collective(&self, collective: Collective, count: usize) -> Result<()> {
        let (rank, ranks, is_empty) = (self.rank, self.ranks, collective == Collective::Barrier);
        let (root, count) = (count % ranks, if is_empty { 0 } else { count });
        let length = |per_rank: bool| count * if per_rank { ranks } else { 1 };
        let input =
            Vec::from_iter((0..length(collective.input_per_rank())).map(|at| value(rank, at)));
        let mut output = vec![0_u64; length(collective.output_per_rank())];
        let operation = Operation {
            input: input.as_ptr().cast(),
            output: output.as_mut_ptr().cast(),
            count,
            dtype: DataType::U64,
            op: collective.reduces().then_some(Operator::Builtin(ReduceOp::Sum)),
            root: if matches!(collective, Broadcast | Reduce | Gather | Scatter) {
                root
            } else {
                0
            },
            ..Operation::bytes(collective)
        };
        // SAFETY: the buffers outlive the call.
        unsafe { self.executor.run(Work::Collective(operation)) }?;
        for (index, found) in output.into_iter().enumerate() {
            let wanted = expected(collective, [rank, ranks, root, count], index);
            assert!(
                wanted.is_none_or(|it| it == found),
                "{collective} of {count}: rank {rank}, at {index}"
            );
        }
        Ok(())
    }

    /// Each rank in turn sends to the next.
    fn messages(&self, count: usize) -> Result<()> {
        let transfer = |data: &mut [u64], peer| Transfer {
            data: data.as_mut_ptr().cast(),
            bytes: 8 * count,
            dtype: None,
            peer: Some(peer),
            tag: 0,
            source: std::ptr::null_mut(),
            options: None,
            progress_flags: None,
        };
        let of = |rank| Vec::from_iter((0..count).map(|at| value(rank, at)));
        if let Some(previous) = self.rank.checked_sub(1) {
            let mut data = vec![0; count];
            // SAFETY: the buffer outlives the call.
            unsafe { self.executor.run(Work::Receive(transfer(&mut data, previous))) }?;
            assert!(data == of(previous), "a message of {count} to rank {}", self.rank);
        }
        match self.rank + 1 {
            // SAFETY: as above.
            next if next < self.ranks => unsafe {
                self.executor.run(Work::Send(transfer(&mut of(self.rank), next)))
            },
            _ => Ok(()),
        }
    }
}

/// Runs `body` on each rank of a job. No rank leaves before all have ended.
fn job(
    hosts: &[u8],
    fabric: &Arc<Fabric>,
    forced: &str,
    body: impl Fn(&Rank) -> Result<()> + Sync,
) -> Vec<Result<()>> {
    let (id, ranks, ended) = (make_local_id().unwrap(), hosts.len(), Barrier::new(hosts.len()));
    let transport =
        if hosts.iter().all(|host| *host == 0) { Transport::Tcp } else { Transport::Auto };
    let run = |rank: usize| {
        let (hostid, chunk_size) = (Some(hosts[rank].to_string()), Some(4096));
        let settings =
            Settings { transport, hostid, chunk_size, ..Settings::read(&|_| None).unwrap() };
        let member = init_by_id(&id, rank, ranks, &Deadline::new(&settings, &|| false)).unwrap();
        let planner =
            Planner::new(super::machine(&member, &settings), rank, Forced::parse(forced).unwrap());
        let timeout = Some(Duration::from_secs(60));
        SUBSTITUTE.set(Some(fabric.clone()));
        let executor = Executor::new(
            member,
            Setup { name: "test".into(), timeout, settings: &settings, planner },
        );
        let own = Rank { executor, rank, ranks };
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&own)));
        ended.wait();
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..ranks).map(|rank| scope.spawn(move || run(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Each algorithm, with the collectives that have it.
fn algorithms() -> Vec<(Algorithm, Vec<Collective>)> {
    let mut all: Vec<(Algorithm, Vec<_>)> = Vec::new();
    for &collective in Collective::ALL.iter() {
        for algorithm in Algorithm::of(collective) {
            match all.iter_mut().find(|known| known.0 == algorithm) {
                Some(known) => known.1.push(collective),
                None => all.push((algorithm, vec![collective])),
            }
        }
    }
    all
}

fn everything(rank: &Rank, collectives: &[Collective]) -> Result<()> {
    for count in COUNTS {
        collectives.iter().try_for_each(|collective| rank.collective(*collective, count))?;
        rank.messages(3 * count)?;
    }
    Ok(())
}

#[test]
fn delayed_and_cut_frames_give_the_right_data() {
    for (seed, (algorithm, collectives)) in algorithms().into_iter().enumerate() {
        for hosts in LAYOUTS {
            let fabric = Fabric::new(seed as u64, 0);
            let results =
                job(hosts, &fabric, algorithm.name(), |rank| everything(rank, &collectives));
            assert_eq!(results, vec![Ok(()); hosts.len()], "{algorithm} on {hosts:?}");
        }
    }
}

#[test]
fn a_lost_frame_is_an_error_on_every_rank_and_never_wrong_data() {
    // Each job waits a moment for the cause of its fault, so they run at once.
    std::thread::scope(|scope| {
        for (seed, (algorithm, collectives)) in algorithms().into_iter().enumerate() {
            scope.spawn(move || {
                let fabric = Fabric::new(seed as u64, 10 << (seed % 4));
                let body = |rank: &Rank| {
                    (0..1000).try_for_each(|_| {
                        everything(rank, &collectives).and_then(|()| rank.collective(AllReduce, 1))
                    })
                };
                for result in job(LAYOUTS[seed % LAYOUTS.len()], &fabric, algorithm.name(), body) {
                    let error = result.unwrap_err();
                    assert!(
                        fabric.has_failed() && error.kind() == ErrorKind::Remote,
                        "{algorithm}: {error}"
                    );
                }
            });
        }
    });
}
