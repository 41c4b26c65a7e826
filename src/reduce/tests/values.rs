//! Particular values: every narrow code, rounding boundaries, extremes, NaN and signed zero.

use super::harness::{Case, Random};
use super::reference::{self, Value};
use super::{each_kernel, leaves};
use crate::reduce::level::Level;
use crate::reduce::{Operator, Reducer, Source, Store};
use crate::types::DataType::{self, *};
use crate::types::ReduceOp::{self, *};

const NARROW: [DataType; 4] = [F16, Bf16, F8E4M3, F8E5M2];

fn every_code(dtype: DataType) -> Vec<u8> {
    match dtype.size() {
        1 => (0..=u8::MAX).collect(),
        _ => (0..=u16::MAX).flat_map(u16::to_le_bytes).collect(),
    }
}

/// Checks that `op` of one value from each rank is `result`, in the vector body and in the tail.
fn assert_folds(op: ReduceOp, dtype: DataType, values: &[f32], result: f32) {
    let repeated = |x: f32| {
        let value = match dtype {
            F64 => Value::Double(f64::from(x).into()),
            _ => Value::Single(x.into()),
        };
        let mut bytes = Vec::new();
        reference::encode(dtype, value, &mut bytes);
        bytes.repeat(199)
    };
    let leaves = values.iter().map(|x| repeated(*x)).collect();
    Case::new(&Operator::Builtin(op), dtype, leaves).check_against(&repeated(result));
}

#[test]
fn narrow_floats_round_once() {
    assert_folds(Sum, Bf16, &[256.0, 1.0, 1.0, 1.0, 1.0], 260.0);
    assert_folds(Avg, F16, &[60000.0; 4], 60000.0);
    assert_folds(Sum, F8E4M3, &[448.0, 448.0, -448.0], 448.0);
}

#[test]
fn only_fp8_saturates() {
    assert_folds(Sum, F16, &[60000.0; 2], f32::INFINITY);
    for (dtype, code) in [(F8E4M3, 0x7e), (F8E4M3, 0xfe), (F8E5M2, 0x7b), (F8E5M2, 0xfb)] {
        Case::new(&Operator::Builtin(Sum), dtype, vec![vec![code]; 2]).check_against(&[code]);
    }
    let infinities = vec![vec![0x7c, 0xfc]; 2];
    Case::new(&Operator::Builtin(Sum), F8E5M2, infinities).check_against(&[0x7b, 0xfb]);
}

#[test]
fn the_tree_is_not_a_chain() {
    let big = 16_777_216.0;
    assert_folds(Sum, F32, &[big, 1.0, 1.0, 1.0, -big], 2.0);
}

#[test]
fn nan_loses_and_zeros_are_ordered() {
    let nan = f32::NAN;
    for dtype in NARROW.into_iter().chain([F32, F64]) {
        for op in [Max, Min] {
            assert_folds(op, dtype, &[nan, -3.0], -3.0);
            assert_folds(op, dtype, &[3.0, -nan, nan], 3.0);
            assert_folds(op, dtype, &[nan, nan], nan);
        }
        for zeros in [[0.0, -0.0], [-0.0, 0.0]] {
            assert_folds(Max, dtype, &zeros, 0.0);
            assert_folds(Min, dtype, &zeros, -0.0);
        }
        for sources in 1..=9 {
            assert_folds(Avg, dtype, &vec![-0.0; sources], -0.0);
        }
    }
}

/// Signalling and quiet NaNs, infinities, zeros, subnormals and the ends of the normal numbers.
#[test]
fn every_pair_of_special_floats() {
    for (dtype, mantissa_bits) in [(F16, 10), (Bf16, 7), (F32, 23), (F64, 52)] {
        let (size, least_normal) = (dtype.size(), 1u64 << mantissa_bits);
        let sign = 1 << (8 * size - 1);
        let (infinity, quiet) = (sign - least_normal, least_normal / 2);
        let finite = [0, 1, least_normal - 1, least_normal, sign / 2, infinity - 1];
        let others = [0, 1, quiet - 1, quiet, quiet + 1].map(|mantissa| infinity | mantissa);
        let values = finite.into_iter().chain(others).flat_map(|bits| [bits, bits | sign]);
        let values = Vec::from_iter(values.map(|bits| bits.to_le_bytes()[..size].to_vec()));
        let left = Vec::from_iter(values.iter().flat_map(|value| value.repeat(values.len())));
        let right = values.concat().repeat(values.len());
        for op in Random::new().operators(dtype) {
            let case = Case::new(&op, dtype, vec![left.clone(), right.clone()]);
            case.check();
            // These two define their NaN as well.
            if matches!(op, Operator::Builtin(Max | Min)) {
                let results = Vec::from_iter(Level::available().map(|level| case.run(level)));
                assert!(results.iter().all(|result| *result == results[0]), "{dtype}");
            }
        }
    }
}

#[test]
fn among_architectures_all_nans_are_the_same() {
    each_kernel(|random, op, dtype| {
        let (part, count) = (reference::part_type(dtype), 300);
        let leaves = Vec::from_iter((0..2).map(|_| random.elements(dtype, count, 1)));
        let sources = [0, 1].map(|at| Source { data: leaves[at].as_ptr(), partial: false });
        let mut result = vec![0; count * dtype.size()];
        let reducer = Reducer::among(op, dtype, 2, true);
        // SAFETY: each buffer holds `count` elements.
        unsafe { reducer.fold(result.as_mut_ptr(), false, &sources, count, Store::Streaming) };
        let case = Case::new(op, dtype, leaves);
        case.compare(0, &result, &case.expected());
        // The reference takes any two NaNs for the same, and all ones is one.
        let is_nan = |lane: &&[u8]| reference::same(part, lane, &[0xff; 8][..part.size()]);
        let nans =
            std::collections::HashSet::<_>::from_iter(result.chunks(part.size()).filter(is_nan));
        assert!(nans.len() <= 1, "{dtype} has the NaNs {nans:02x?}");
    });
}

#[test]
fn order_free_means_the_same_bits_in_any_order() {
    each_kernel(|random, op, dtype| {
        let extreme = matches!(op, Operator::Builtin(Max | Min));
        let order_free = Reducer::new(op, dtype, 2).order_free();
        assert_eq!(order_free, extreme || !reference::is_float(dtype));
        for sources in [2, 3, 7].into_iter().filter(|_| order_free) {
            let mut case = leaves(random, op, dtype, sources, 0);
            case.sources.iter_mut().for_each(|source| source.0 = random.elements(dtype, 500, 1));
            let first = case.run(Level::best());
            for level in Level::available() {
                case.sources.rotate_left(1);
                assert!(case.run(level) == first, "{} {dtype}", Operator::name_of(op.code()));
            }
        }
    });
}

#[test]
fn every_pair_of_bytes() {
    let left: Vec<u8> = (0..=255).flat_map(|x| [x; 256]).collect();
    let right = every_code(U8).repeat(256);
    for dtype in [I8, U8, Bool, F8E4M3, F8E5M2] {
        for op in Random::new().operators(dtype) {
            Case::new(&op, dtype, vec![left.clone(), right.clone()]).check();
        }
    }
}

#[test]
fn every_narrow_code_widens_and_combines() {
    let mut random = Random::new();
    for dtype in NARROW {
        let codes = every_code(dtype);
        let alone = Case::new(&Operator::Builtin(Sum), dtype, vec![codes.clone()]);
        alone.check();
        Case { into_partial: true, ..alone }.check();
        for op in random.operators(dtype) {
            // Itself, its neighbour (which makes ties), and anything.
            let mut next = codes.clone();
            next.rotate_left(dtype.size());
            for other in [codes.clone(), next, random.bytes(codes.len())] {
                Case::new(&op, dtype, vec![codes.clone(), other]).check();
            }
        }
    }
}

#[test]
fn every_rounding_boundary() {
    for (dtype, mantissa_bits) in [(F16, 10), (Bf16, 7), (F8E4M3, 3), (F8E5M2, 2)] {
        // Every f32 with one more mantissa bit than the type, and the two beside it.
        let marks = (0..=u32::MAX).step_by(1 << (22 - mantissa_bits));
        let around = marks.flat_map(|x| [x.wrapping_sub(1), x, x + 1]);
        let mut case = Case::new(&Operator::Builtin(Sum), dtype, vec![Vec::new()]);
        case.sources = vec![(around.flat_map(u32::to_le_bytes).collect(), true)];
        case.check();
    }
}

#[test]
fn integer_averages_truncate_for_any_rank_count() {
    let mut random = Random::new();
    for dtype in [I8, U8, I16, U16, I32, U32, I64, U64] {
        let sums =
            if dtype.size() <= 2 { every_code(dtype) } else { random.elements(dtype, 4000, 2) };
        for ranks in [1, 2, 3, 7, 127, 128, 255, 256, 257, 32768, 65535, 65536, i32::MAX as usize] {
            Case { ranks, ..Case::new(&Operator::Builtin(Avg), dtype, vec![sums.clone()]) }.check();
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn the_callers_float_mode_is_ignored_and_kept() {
    use crate::float_mode::register;
    for mode in register::OTHER_MODES {
        // Arm's DN would replace the payload.
        let [nan, one] = [0x7fc1_2345_u32, 0x3f80_0000].map(|bits| bits.to_le_bytes().repeat(99));
        let case = Case::new(&Operator::Builtin(Sum), F32, vec![nan.clone(), one]);
        register::write(mode);
        let result = case.run(Level::best());
        register::write(register::DEFAULT);
        assert!(result == nan, "mode {mode:#x}");
        each_kernel(|random, op, dtype| {
            for sources in [2, 3] {
                let mut case = leaves(random, op, dtype, sources, 0);
                case.sources
                    .iter_mut()
                    .for_each(|source| source.0 = random.elements(dtype, 200, 1));
                let expected = case.expected();
                for (number, level) in Level::available().enumerate() {
                    register::write(mode);
                    let before = register::read();
                    let result = case.run(level);
                    let after = register::read();
                    register::write(register::DEFAULT);
                    assert_eq!(after, before);
                    case.compare(number, &result, &expected);
                }
            }
        });
    }
}
