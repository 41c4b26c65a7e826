//! The order, against its rules applied to every pair of batches.

use crate::engine::order::{Batch, Order};
use crate::engine::request::Completion;
use crate::engine::{Operation, Transfer, Work};
use crate::types::{Collective, DataType};
use proptest::prelude::*;

/// A kind of work, two addresses, a size, a tag and a peer.
type Sample = (u8, usize, usize, usize, u32, Option<usize>);

fn work(&(kind, first, second, bytes, tag, peer): &Sample) -> Work {
    let transfer = |address, peer| Transfer {
        data: std::ptr::without_provenance_mut(address),
        bytes,
        dtype: Some(DataType::U8),
        peer,
        tag,
        source: std::ptr::null_mut(),
        progress_flags: None,
        options: None,
    };
    match kind {
        0 | 1 => Work::Send(transfer(first, peer.or(Some(0)))),
        2 | 3 => Work::Receive(transfer(first, peer)),
        4 => Work::Local(transfer(first, None), transfer(second, None)),
        _ => Work::Collective(Operation {
            input: std::ptr::without_provenance(first),
            output: std::ptr::without_provenance_mut(second),
            count: bytes,
            ..Operation::bytes(Collective::AllReduce)
        }),
    }
}

fn share_memory(a: &Work, b: &Work) -> bool {
    let conflict = a.touches(2).iter().any(|a| b.touches(2).iter().any(|b| a.conflicts(b)));
    conflict && !(a.is_collective() && b.is_collective())
}

fn could_swap(a: &Work, b: &Work) -> bool {
    match (a, b) {
        (Work::Send(a), Work::Send(b)) | (Work::Receive(a), Work::Receive(b)) => {
            a.tag == b.tag && a.peer.zip(b.peer).is_none_or(|(a, b)| a == b)
        }
        _ => a.is_collective() && b.is_collective(),
    }
}

struct Known {
    works: Vec<Work>,
    started: bool,
    unfinished: usize,
}

fn may_start(batches: &[Known], index: usize) -> bool {
    batches[..index].iter().all(|earlier| {
        let any = |rule: fn(&Work, &Work) -> bool| {
            earlier.works.iter().any(|a| batches[index].works.iter().any(|b| rule(a, b)))
        };
        (earlier.unfinished == 0 || !any(share_memory)) && (earlier.started || !any(could_swap))
    })
}

fn sample() -> impl Strategy<Value = Sample> {
    let bytes = prop_oneof![0..6_usize, 0..70_usize];
    (0..7_u8, 1..120_usize, 1..120_usize, bytes, 0..2_u32, prop::option::of(0..2_usize))
}

proptest! {
    /// Each step may add a batch, finish a work, and take what is ready.
    #[test]
    fn a_batch_starts_exactly_when_it_may(
        steps in prop::collection::vec(
            (prop::collection::vec(sample(), 0..3), any::<Option<usize>>(), any::<bool>()),
            0..60,
        ),
    ) {
        let (mut order, mut batches) = (Order::default(), Vec::<Known>::new());
        for (samples, finished, releases) in steps {
            if !samples.is_empty() {
                let works = || samples.iter().map(work).collect();
                order.add(Batch { works: works(), completion: Completion::new(1) }, 2);
                batches.push(Known { works: works(), started: false, unfinished: samples.len() });
            }
            let is_running = |index: &usize| batches[*index].started && batches[*index].unfinished > 0;
            let running: Vec<_> = (0..batches.len()).filter(is_running).collect();
            if let Some(pick) = finished.filter(|_| !running.is_empty()) {
                let index = running[pick % running.len()];
                batches[index].unfinished -= 1;
                let ended = order.finish(index as u64 + 1, None).is_some();
                prop_assert_eq!(ended, batches[index].unfinished == 0);
            }
            if releases {
                while let Some((number, _)) = order.release() {
                    let index = number as usize - 1;
                    prop_assert!(!batches[index].started && may_start(&batches, index));
                    batches[index].started = true;
                }
                for index in 0..batches.len() {
                    prop_assert!(batches[index].started || !may_start(&batches, index));
                }
            }
            prop_assert_eq!(order.is_idle(), batches.iter().all(|batch| batch.unfinished == 0));
        }
    }
}
