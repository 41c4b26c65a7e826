//! Shapes of fold: lengths, alignments, source counts, partials and aliasing.

mod harness;
mod operators;
mod reference;
#[cfg(target_arch = "aarch64")]
mod trace;
mod values;

use super::level::Level;
use super::{Operator, Store, copy};
use crate::types::DataType;
use harness::{Case, Guarded, Random};

const STORES: [Store; 2] = [Store::Cached, Store::Streaming];

fn leaves(
    random: &mut Random,
    op: &Operator,
    dtype: DataType,
    sources: usize,
    count: usize,
) -> Case {
    let leaves = (0..sources).map(|_| random.elements(dtype, count, 3 * sources));
    Case::new(op, dtype, leaves.collect())
}

/// Calls `test` for every type and every operator that it accepts.
fn each_kernel(mut test: impl FnMut(&mut Random, &Operator, DataType)) {
    let mut random = Random::new();
    for &dtype in DataType::ALL {
        for op in random.operators(dtype) {
            test(&mut random, &op, dtype);
        }
    }
}

#[test]
fn every_length() {
    each_kernel(|random, op, dtype| {
        for sources in [2, 3] {
            // Past the point where every level has a head, a body and a tail.
            let longest = (200 / dtype.size()).max(400 / reference::partial_type(dtype).size());
            let whole = leaves(random, op, dtype, sources, longest);
            let expected = whole.expected();
            for bytes in (0..=expected.len()).step_by(dtype.size()) {
                let mut case = whole.clone();
                case.sources.iter_mut().for_each(|(source, _)| source.truncate(bytes));
                case.offset = random.below(64) / dtype.size() * dtype.size();
                case.store = random.pick(&STORES);
                case.check_against(&expected[..bytes]);
            }
        }
    });
}

#[test]
fn every_alignment() {
    each_kernel(|random, op, dtype| {
        for sources in [2, 3] {
            let mut case = leaves(random, op, dtype, sources, 600 / dtype.size());
            let expected = case.expected();
            for offset in 0..64 {
                for store in STORES {
                    (case.offset, case.store) = (offset, store);
                    case.check_against(&expected);
                }
            }
        }
    });
}

#[test]
fn every_source_count() {
    each_kernel(|random, op, dtype| {
        for sources in (1..=19).chain([31, 33]) {
            leaves(random, op, dtype, sources, 131).check();
        }
        for sources in [255, 256, 1024, 1031] {
            leaves(random, op, dtype, sources, 5).check();
        }
    });
}

#[test]
fn partials_and_aliases_across_tiles() {
    each_kernel(|random, op, dtype| {
        for round in 0..40 {
            let sources = random.pick(&[1, 1, 2, 2, 2, 3, 4, 5, 7, 8, 9, 13]);
            let longest = if round % 4 == 0 { 7000 } else { 700 };
            let count = random.below(longest / reference::partial_type(dtype).size());
            let mut case = leaves(random, op, dtype, sources, count);
            for source in &mut case.sources {
                if random.below(3) == 0 {
                    let partials = random.elements(reference::partial_type(dtype), count, 20);
                    *source = (partials, true);
                }
            }
            case.into_partial = random.below(3) == 0;
            case.ranks = random.pick(&[1, 2, 3, 7, 8, 100, 256, 1000]);
            case.store = random.pick(&STORES);
            case.offset = random.below(64) & random.pick(&[63, 48]);
            let alias = random.below(sources);
            let fits = case.type_of(case.sources[alias].1) == case.type_of(case.into_partial);
            case.alias = (fits && round % 3 != 0).then_some(alias);
            case.check();
        }
    });
}

#[test]
fn folding_subtrees_first_changes_nothing() {
    each_kernel(|random, op, dtype| {
        let whole = leaves(random, op, dtype, 13, 100);
        let expected = whole.expected();
        for group in [1, 2, 4, 8] {
            let subtrees = whole.sources.chunks(group).map(|sources| {
                let case = Case { sources: sources.to_vec(), into_partial: true, ..whole.clone() };
                (case.run(Level::best()), true)
            });
            Case { sources: subtrees.collect(), ..whole.clone() }.check_against(&expected);
        }
    });
}

#[test]
fn no_read_strays_past_the_end() {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
    /// A multiple of every page size.
    const HALF: usize = 64 << 10;
    // SAFETY: the mapping is this test's own, and each fold lies within its readable half.
    unsafe {
        let map =
            mmap_anonymous(std::ptr::null_mut(), 2 * HALF, ProtFlags::READ, MapFlags::PRIVATE);
        let map = map.unwrap();
        mprotect(map.byte_add(HALF), HALF, MprotectFlags::empty()).unwrap();
        let end = map.cast::<u8>().add(HALF);
        each_kernel(|_, op, dtype| {
            for level in Level::available() {
                let reducer = super::Reducer::at_level(level, op, dtype, 3);
                for (sources, count) in (1..=3).flat_map(|n| (0..200).map(move |count| (n, count)))
                {
                    let zeros =
                        super::Source { data: end.sub(count * dtype.size()), partial: false };
                    let mut out = vec![1; count * dtype.size()];
                    reducer.fold(
                        out.as_mut_ptr(),
                        false,
                        &[zeros; 3][..sources],
                        count,
                        Store::Cached,
                    );
                    // A negative scalar leaves sign bits.
                    assert!(out.iter().all(|byte| byte & 0x7f == 0));
                }
            }
        });
        munmap(map, 2 * HALF).unwrap();
    }
}

#[test]
fn copies_at_every_length_and_alignment() {
    let data = Random::new().bytes(5000);
    for (bytes, offset) in (0..300).chain([4096, 4999]).flat_map(|n| (0..64).map(move |o| (n, o))) {
        let from = data[1..].as_ptr();
        let check = |copy: &dyn Fn(*mut u8)| {
            let mut to = Guarded::new(&vec![0; bytes], offset);
            copy(to.data());
            assert_eq!(to.contents(), &data[1..][..bytes]);
        };
        for store in STORES {
            // SAFETY: both buffers hold `bytes`.
            check(&|to| unsafe { copy(to, from, bytes, store) });
        }
        for level in Level::available() {
            check(&|to| {
                // SAFETY: both buffers hold `bytes`.
                unsafe { level.copy()(to, from, from, bytes, Store::Streaming) };
                Store::Streaming.fence();
            });
        }
    }
}
