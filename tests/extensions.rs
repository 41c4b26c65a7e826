//! The Rust API of what NCCL lacks. The C tests cover the same engine across processes and hosts.

use collrs::{
    Blobs, Call, Communicator, Config, ErrorKind, Fault, Group, ReduceOp, Reduction, UniqueId,
};
use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(60);

/// Runs `body` on a thread for each of `size` ranks.
fn on_ranks(size: usize, body: impl Fn(&Communicator, usize) + Sync) {
    if size == 1 {
        return body(&Communicator::local().unwrap(), 0);
    }
    let id = UniqueId::new().unwrap();
    thread::scope(|threads| {
        for rank in 0..size {
            let (id, body, config) = (&id, &body, Config::default().timeout(DEADLINE));
            threads.spawn(move || {
                body(&Communicator::init_rank_with(id, rank, size, config).unwrap(), rank)
            });
        }
    });
}

fn on_every_size(body: impl Fn(&Communicator, usize) + Sync) {
    [1, 2, 5].into_iter().for_each(|size| on_ranks(size, &body));
}

/// Blocks of these lengths, back to back.
fn packed(lengths: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0;
    let next = |length| {
        end += length;
        end - length..end
    };
    lengths.map(next).collect()
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: collrs::Result<T>, text: &str) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.fault()), (ErrorKind::InvalidArgument, None), "{error}");
    assert!(error.to_string().contains(text), "{error}");
}

#[test]
fn blocks_of_differing_sizes() {
    on_every_size(|comm, rank| {
        let (size, root) = (comm.size(), comm.size() / 2);
        let blocks = packed((0..size).map(|rank| (rank + 2) % 4 * 1000));
        let all: Vec<u32> = (0..blocks[size - 1].end as u32).collect();
        let own = &all[blocks[rank].clone()];

        let mut gathered = vec![0; all.len()];
        comm.all_gather_v(own, &mut gathered, &blocks).unwrap();
        assert_eq!(gathered, all);
        gathered.fill(0);
        gathered[blocks[rank].clone()].copy_from_slice(own);
        comm.all_gather_v_in_place(&mut gathered, &blocks).unwrap();
        assert_eq!(gathered, all);

        let (at_root, whole) =
            if rank == root { (&blocks[..], &all[..]) } else { (&[][..], &[][..]) };
        let (mut gathered, mut part) = (vec![0; whole.len()], vec![0; own.len()]);
        comm.gather_v(own, &mut gathered, at_root, root).unwrap();
        comm.scatter_v(whole, at_root, &mut part, root).unwrap();
        assert_eq!((&gathered[..], &part[..]), (whole, own));

        let sums: Vec<u32> = own.iter().map(|value| value * size as u32).collect();
        comm.reduce_scatter_v(&all, &blocks, &mut part, ReduceOp::Sum).unwrap();
        let mut buffer = all.clone();
        comm.reduce_scatter_v_in_place(&mut buffer, &blocks, ReduceOp::Sum).unwrap();
        assert_eq!((&part[..], &buffer[blocks[rank].clone()]), (&sums[..], &sums[..]));

        let (mut copies, received) =
            (vec![0; size * own.len()], packed((0..size).map(|_| own.len())));
        comm.all_to_all_v(&all, &blocks, &mut copies, &received).unwrap();
        assert_eq!(copies, own.repeat(size));
        let mut buffer = vec![rank as u8; size * (size + 2 * rank)];
        let pairs = packed((0..size).map(|peer| rank + peer));
        comm.all_to_all_v_in_place(&mut buffer, &pairs).unwrap();
        for (peer, block) in pairs.into_iter().enumerate() {
            assert_eq!(buffer[block], vec![peer as u8; rank + peer]);
        }
    });
}

#[test]
fn blocks_stay_within_their_slices() {
    on_ranks(2, |comm, _| {
        let (input, mut output) = ([0_u8; 2], [0_u8; 4]);
        refused(comm.all_gather_v(&input, &mut output, &[0..2, 3..5]), "it has 4 items");
        refused(comm.all_gather_v(&input, &mut output, &[0..2, 1..3]), "overlap");
        let backwards = Range { start: 4, end: 2 };
        refused(comm.all_gather_v(&input, &mut output, &[0..2, backwards]), "ends before");
        refused(comm.all_gather_v_in_place(&mut output, &[]), "0 blocks are given");
        refused(comm.all_gather_v(&input, &mut output, &[0..1, 1..2]), "own block");
        let pairs = Reduction::custom(2, |_: &mut [u8], _| {});
        refused(
            comm.reduce_scatter_v_in_place(&mut output, &[0..1, 1..4], pairs),
            "cuts an element",
        );
        comm.barrier().unwrap();
    });
}

#[test]
fn lengths_that_only_the_sender_knows() {
    on_every_size(|comm, rank| {
        let size = comm.size();
        let blob = |rank: usize| vec![rank as u8 + 1; rank % 3 * 50_000];
        for root in 0..size {
            let mut data = blob(rank);
            comm.broadcast_bytes(&mut data, root).unwrap();
            assert_eq!(data, blob(root));
        }
        let blobs = comm.all_gather_bytes(&blob(rank)).unwrap();
        let copied = blobs.iter().map(|(source, bytes)| (source, bytes.to_vec()));
        assert!(copied.eq((0..size).map(|rank| (rank, blob(rank)))));
        assert_eq!(blobs.get(size), None);

        let (right, left) = ((rank + 1) % size, (rank + size - 1) % size);
        let blobs = comm.sparse_all_to_all(&[(right, &[b"a", b"", &blob(rank)])], &[left]).unwrap();
        assert!(blobs.iter().eq([(left, &b"a"[..]), (left, b""), (left, &blob(left))]));

        comm.set_length_limit(if rank == size - 1 { 3 } else { usize::MAX });
        let mut data = vec![rank as u8; 4];
        refused(comm.broadcast_bytes(&mut data, 0), "length limit of 3");
        assert_eq!(data, [rank as u8; 4]);
        comm.barrier().unwrap();
    });
}

#[test]
fn tags_and_any_source() {
    on_ranks(3, |comm, rank| {
        if rank > 0 {
            comm.send_tagged(&[rank as u8], 0, u32::MAX).unwrap();
            return comm.send_tagged(&[rank as u64 * 10], 0, 4).unwrap();
        }
        let mut seen = [0, 1].map(|_| {
            let mut value = [0_u64];
            (comm.recv_any(&mut value, 4).unwrap(), value[0])
        });
        seen.sort_unstable();
        assert_eq!(seen, [(1, 10), (2, 20)]);
        let (mut first, mut second, mut source) = ([0_u8], [0_u8], usize::MAX);
        comm.recv_tagged(&mut first, 1, u32::MAX).unwrap();
        comm.run(Call::recv_any(&mut second, u32::MAX, &mut source)).unwrap();
        assert_eq!((first, second, source), ([1], [2], 2));
    });
}

#[test]
fn a_closure_sees_the_tree() {
    let brackets = Reduction::custom(24, |left: &mut [u8], right| {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
        left.copy_from_slice(
            format!("{:24}", format!("({}+{})", text(left), text(right))).as_bytes(),
        );
    });
    on_ranks(5, |comm, rank| {
        let mut text = format!("{rank:<24}").repeat(3).into_bytes();
        comm.all_reduce_in_place(&mut text, brackets.clone()).unwrap();
        assert_eq!(text, format!("{:24}", "(((0+1)+(2+3))+4)").repeat(3).into_bytes());
        refused(comm.all_reduce_in_place(&mut text[1..], brackets.clone()), "whole elements");
        let empty = Reduction::custom(0, |_: &mut [u8], _| {});
        refused(comm.all_reduce_in_place(&mut text, empty), "0 bytes");
    });
}

#[test]
fn a_closure_that_panics_fails_the_communicator() {
    let comms = Communicator::init_all(2).unwrap();
    let failing = Reduction::custom(1, |_: &mut [f32], _| panic!("no such sum"));
    let (mut buffers, mut group) = ([[1.0_f32]; 2], Group::new());
    for (comm, buffer) in comms.iter().zip(&mut buffers) {
        group.add(comm, Call::all_reduce_in_place(buffer, failing.clone())).unwrap();
    }
    let error = group.run().unwrap_err();
    assert_eq!(error.fault(), Some(Fault::Broken));
    assert!(error.to_string().contains("no such sum"), "{error}");
}

/// Panics when it is dropped.
struct Fragile;

impl Drop for Fragile {
    fn drop(&mut self) {
        panic!("a destructor panics");
    }
}

/// Runs a call of each rank in one group, with an operator that nothing else holds.
fn reduce_in_a_group(counts: [usize; 2], op: fn() -> Reduction) -> collrs::Result<[Vec<u8>; 2]> {
    let comms = Communicator::init_all(2)?;
    let (mut buffers, mut group) = (counts.map(|count| vec![1_u8; count]), Group::new());
    for (comm, buffer) in comms.iter().zip(&mut buffers) {
        group.add(comm, Call::all_reduce_in_place(buffer, op()))?;
    }
    group.run().map(|()| buffers)
}

/// Unwinding out of a group would free buffers that its other communicator still uses.
#[test]
fn destructors_that_panic_do_not_unwind_out_of_a_call() {
    let fragile_sum = || {
        let fragile = Fragile;
        Reduction::custom(1, move |left: &mut [u8], right| {
            let _held = &fragile;
            left[0] += right[0];
        })
    };
    assert_eq!(reduce_in_a_group([3, 3], fragile_sum), Ok([vec![2; 3], vec![2; 3]]));
    let error = reduce_in_a_group([3, 4], fragile_sum).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidUsage);
    let throwing = || Reduction::custom(1, |_: &mut [u8], _| std::panic::panic_any(Fragile));
    assert_eq!(reduce_in_a_group([3, 3], throwing).unwrap_err().fault(), Some(Fault::Broken));
}

#[test]
fn a_logger_that_panics_does_not_unwind_out_of_a_call() {
    thread_local!(static RECORDS: Cell<Option<usize>> = const { Cell::new(None) });
    /// Panics only on the thread that counts its records.
    struct Logger;
    impl log::Log for Logger {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, _: &log::Record) {
            RECORDS.set(RECORDS.get().map(|count| count + 1));
            assert!(RECORDS.get().is_none(), "the logger panics");
        }
        fn flush(&self) {}
    }
    log::set_logger(&Logger).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    RECORDS.set(Some(0));
    let error = reduce_in_a_group([3, 4], || ReduceOp::Sum.into()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidUsage);
    assert!(RECORDS.take() > Some(0));
}

#[test]
fn requests_are_tested_awaited_and_called_back() {
    let gate = Barrier::new(2);
    on_ranks(2, |comm, rank| {
        let (mut sum, mut blobs) = ([1_u32; 100], Blobs::new());
        let (own, (sender, called)) = ([rank as u8], mpsc::channel());
        collrs::scope(|scope| {
            if rank == 1 {
                gate.wait();
            }
            let first = scope.start(comm, Call::all_reduce_in_place(&mut sum, ReduceOp::Sum))?;
            let mut group = Group::new();
            group.add(comm, Call::all_gather_bytes(&own, &mut blobs))?;
            group.add(comm, Call::barrier())?;
            let second = scope.start_group(group)?;
            second.on_complete(move |result| sender.send(result).unwrap())?;
            if rank == 0 {
                assert_eq!(second.wait_timeout(Duration::from_millis(20)), None);
                assert_eq!(first.test(), None);
                gate.wait();
            }
            second.wait()?;
            assert_eq!(first.test(), Some(Ok(())));
            Ok(())
        })
        .unwrap();
        assert_eq!(called.recv_timeout(DEADLINE), Ok(Ok(())));
        assert_eq!((sum, blobs.into_bytes()), ([2; 100], vec![0, 1]));
    });
}

#[test]
fn a_scope_outlasts_its_calls_whatever_its_body_does() {
    on_ranks(2, |comm, rank| {
        for panics in [false, true] {
            let mut sum = vec![1_u32; 100_000];
            if rank == 1 {
                thread::sleep(Duration::from_millis(50));
            }
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                collrs::scope(|scope| {
                    let call = Call::all_reduce_in_place(&mut sum, ReduceOp::Sum);
                    std::mem::forget(scope.start(comm, call)?);
                    assert!(!panics, "the body panics");
                    Ok(())
                })
            }));
            assert_eq!(outcome.ok(), (!panics).then_some(Ok(())));
            assert!(sum.iter().all(|value| *value == 2));
        }
    });
}

#[test]
fn a_scope_gives_the_error_of_a_request_that_nobody_awaited() {
    let comms = Communicator::init_all(2).unwrap();
    let outcome = collrs::scope(|scope| {
        scope.start(&comms[0], Call::barrier())?;
        comms[0].abort();
        Ok(())
    });
    assert_eq!(outcome.unwrap_err().fault(), Some(Fault::Aborted));
}
