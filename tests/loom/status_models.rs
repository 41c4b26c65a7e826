//! The status block, which peers read while its rank goes on; and the counters' sequence lock.

use crate::atomics::{AtomicU32, Plain, check_orderings, fence, race};
use crate::stats::series::Series;
use crate::transport::shm::status_block::StatusBlock;
use crate::wire::Fingerprint;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The words of a status block that a report reads or a call writes.
const WORDS: usize = 200;

fn call(sequence: u64) -> Fingerprint {
    Fingerprint([sequence; 3])
}

/// A status block, and a frame that its rank sends.
#[derive(Default)]
struct Rank(StatusBlock, Plain);

/// Whoever sees what `say` says also sees the frame that came before.
macro_rules! covers_frames {
    (|$block:ident| $say:expr, $is_seen:expr) => {{
        let say = |Rank($block, frame): &Rank| {
            frame.write(1);
            $say;
        };
        let look = |Rank($block, frame): &Rank| assert!(!$is_seen || frame.read() == 1);
        race(WORDS, Rank::default, [say, look], |_| ());
    }};
}

#[test]
fn a_report_has_whole_calls_and_covers_the_frames_before_it() {
    check_orderings(&["shm/status_block.rs"], || {
        covers_frames!(|block| block.complete(1), block.completed() == 1);
        covers_frames!(|block| block.depart(false), block.departure().is_some());
        covers_frames!(|block| block.fail(), block.report().has_failed);
        let after_one_call = || {
            let block = StatusBlock::default();
            block.begin(call(1));
            block
        };
        // This call takes the entry of the first.
        let begin = |block: &StatusBlock| block.begin(call(65));
        let read = |block: &StatusBlock| {
            assert!(block.report().calls.iter().all(|it| it.0 == [it.sequence(); 3]))
        };
        race(WORDS, after_one_call, [begin, read], |_| ());
    });
}

#[derive(Default)]
struct Leavers {
    blocks: [StatusBlock; 2],
    comparisons: AtomicU32,
}

/// The steps of `engine::last_calls::compare`.
fn leave<const RANK: usize>(Leavers { blocks, comparisons }: &Leavers) {
    blocks[RANK].complete(1);
    fence(SeqCst);
    comparisons.fetch_add(blocks[1 - RANK].completed() as u32, Relaxed);
}

#[test]
fn of_two_ranks_that_leave_one_sees_the_others_last_call() {
    check_orderings(&["status_models.rs"], || {
        let someone_compared = |it: &Leavers| assert!(it.comparisons.load(Relaxed) > 0);
        race(2, Leavers::default, [leave::<0>, leave::<1>], someone_compared);
    });
}

#[test]
fn a_count_and_its_sum_are_read_together() {
    check_orderings(&["stats/series.rs"], || {
        let read = |series: &Series| {
            let read = crate::stats::read(series);
            assert_eq!((read.value, read.max), (7 * read.count, 7 * read.count));
        };
        race(0, crate::stats::new_series, [|series| series.add(7), read], |_| ());
    });
}
