//! Which operators go with which types, and custom operators.

use super::STORES;
use super::harness::{Case, Random};
use super::reference::{partial_type, tree};
use crate::error::ErrorKind;
use crate::reduce::level::Level;
use crate::reduce::{CustomOp, Operator, Reducer};
use crate::types::DataType::{self, *};
use crate::types::ReduceOp;
use std::sync::Arc;

fn all_operators(dtype: DataType) -> impl Iterator<Item = Operator> {
    let others = [Operator::PreMulSum { dtype, scalar: [0; 16] }, custom(3, mix)];
    ReduceOp::ALL.iter().map(|op| Operator::Builtin(*op)).chain(others)
}

#[test]
fn refusals_name_the_operator_and_the_type() {
    for &dtype in DataType::ALL {
        let mut refused = Vec::new();
        for op in all_operators(dtype) {
            if let Err(error) = op.check(dtype) {
                let name = Operator::name_of(op.code());
                assert_eq!(error.kind(), ErrorKind::InvalidArgument);
                assert_eq!(
                    error.to_string(),
                    format!("operator {name} is not defined for type {dtype}")
                );
                refused.push(name);
            }
        }
        let expected = match dtype {
            Bool => "avg premulsum",
            Complex32 | Complex64 | Complex128 => "max min band bor bxor",
            F16 | Bf16 | F32 | F64 | F8E4M3 | F8E5M2 => "band bor bxor",
            _ => "",
        };
        assert_eq!(refused.join(" "), expected, "{dtype}");
    }
    let error = Operator::PreMulSum { dtype: F32, scalar: [0; 16] }.check(F64).unwrap_err();
    assert_eq!(error.to_string(), "operator premulsum was made for type f32, not for type f64");
}

#[test]
fn codes_name_their_operators() {
    let names: Vec<_> = all_operators(F32).map(|op| Operator::name_of(op.code())).collect();
    assert_eq!(names.join(" "), "sum prod max min avg band bor bxor premulsum custom");
    assert_eq!([Operator::name_of(0), Operator::name_of(255)], ["none", "unknown"]);
}

#[test]
fn a_reducer_describes_itself() {
    fn assert_send(_: &impl Send) {}
    for &dtype in DataType::ALL {
        for op in all_operators(dtype).filter(|op| op.check(dtype).is_ok()) {
            let reducer = Reducer::new(&op, dtype, 2);
            assert_send(&reducer);
            let sizes = (reducer.element_size(), reducer.partial_size());
            match op {
                Operator::Custom(_) => assert!(sizes == (3, 3) && !reducer.order_free()),
                _ => assert_eq!(sizes, (dtype.size(), partial_type(dtype).size())),
            }
            assert_eq!(reducer.premultiplies(), Operator::name_of(op.code()) == "premulsum");
        }
    }
}

/// An operator that applies `combine` to each pair of elements.
fn custom(element_size: usize, combine: fn(&mut [u8], &[u8])) -> Operator {
    let combine = Box::new(move |left: &mut [u8], right: &[u8]| {
        let (bytes, [a, b]) = (left.len(), [left.as_ptr().addr(), right.as_ptr().addr()]);
        assert!(a.is_multiple_of(16) && b.is_multiple_of(16) && a.abs_diff(b) >= bytes);
        assert!(bytes > 0 && bytes == right.len() && bytes.is_multiple_of(element_size));
        let pairs = left.chunks_mut(element_size).zip(right.chunks(element_size));
        pairs.for_each(|(x, y)| combine(x, y));
    });
    Operator::Custom(Arc::new(CustomOp { element_size, combine }))
}

/// Neither commutative nor associative, and it shows where an element starts.
fn mix(left: &mut [u8], right: &[u8]) {
    for (x, y) in left.iter_mut().zip(right.iter().rev()) {
        *x = x.rotate_left(3).wrapping_mul(5).wrapping_sub(*y);
    }
}

#[test]
fn a_custom_operator_sees_the_fixed_tree() {
    let mut random = Random::new();
    let shapes = [(1, 0), (1, 70_001), (3, 25_000), (12, 1), (16, 2049), (4001, 19), (200_001, 2)];
    let shapes = shapes.into_iter().flat_map(|shape| [1, 2, 3, 4, 7, 8, 11].map(|n| (shape, n)));
    for ((size, count), sources) in shapes.chain([((24, 9), 1024), ((24, 9), 1031)]) {
        let leaves: Vec<_> = (0..sources).map(|_| random.bytes(size * count)).collect();
        let expected = tree(leaves.clone(), |mut left, right| {
            left.chunks_mut(size).zip(right.chunks(size)).for_each(|(x, y)| mix(x, y));
            left
        });
        let mut case = Case::new(&custom(size, mix), F16, leaves);
        for (offset, alias) in [(0, None), (0, Some(0)), (0, Some(sources - 1)), (5, None)] {
            (case.offset, case.alias, case.store) = (offset, alias, random.pick(&STORES));
            case.sources[0].1 = random.pick(&[false, true]);
            assert!(case.run(Level::best()) == expected, "{sources} of {count} x {size} bytes");
        }
    }
}

#[test]
fn a_callback_may_itself_reduce() {
    let nested = custom(4, |left, right| {
        let inner = Case::new(&custom(4, mix), U8, vec![left.to_vec(), right.to_vec()]);
        left.copy_from_slice(&inner.run(Level::best()));
    });
    let mut random = Random::new();
    let leaves: Vec<_> = (0..5).map(|_| random.bytes(40)).collect();
    let direct = Case::new(&custom(4, mix), U8, leaves.clone()).run(Level::best());
    assert_eq!(Case::new(&nested, U8, leaves).run(Level::best()), direct);
}
