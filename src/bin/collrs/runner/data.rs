//! Inputs whose results are known, worked out without the library's help.
//!
//! A buffer repeats a short pattern. Reductions get small whole numbers, few enough that every
//! partial result is exact in the element type; the other operations get arbitrary bytes.

use super::case::{Case, Operation};
use collrs::DataType::{self, *};
use collrs::ReduceOp::{self, *};

/// NCCL's types and reductions.
pub const TYPES: &[DataType] = &[I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2];
pub const REDUCTIONS: &[ReduceOp] = &[Sum, Prod, Max, Min, Avg];

/// Elements in a pattern. It is prime, so data moved by a power of two does not match.
const PERIOD: usize = 1021;

/// Writes `rank`'s input.
pub fn fill(case: &Case, rank: usize, input: &mut [u8]) {
    let pattern = input_pattern(case, rank);
    for piece in input.chunks_mut(pattern.len()) {
        piece.copy_from_slice(&pattern[..piece.len()]);
    }
}

/// How many elements of `rank`'s output differ from the right ones.
pub fn count_wrong(case: &Case, rank: usize, root: usize, output: &[u8]) -> u64 {
    let operation = case.operation;
    if case.count == 0
        || (matches!(operation, Operation::Reduce | Operation::Gather) && rank != root)
    {
        return 0;
    }
    let width = case.data_type.size();
    let first = if operation.input_per_rank() { rank * case.count } else { 0 };
    let mut wrong = 0;
    for (index, block) in output.chunks(case.block()).enumerate() {
        let mut pattern = match case.reduction {
            Some(reduction) => pattern(case, |i| reduced(case, reduction, i)),
            None if operation.output_per_rank() => input_pattern(case, index),
            None if operation.is_rooted() => input_pattern(case, root),
            None => input_pattern(case, (rank + case.ranks - 1) % case.ranks),
        };
        pattern.rotate_left(first % PERIOD * width);
        for piece in block.chunks(pattern.len()).filter(|piece| !pattern.starts_with(piece)) {
            let pairs = piece.chunks(width).zip(pattern.chunks(width));
            wrong += pairs.filter(|(got, expected)| got != expected).count() as u64;
        }
    }
    wrong
}

fn input_pattern(case: &Case, rank: usize) -> Vec<u8> {
    match case.reduction {
        Some(reduction) => pattern(case, |i| operand(case, reduction, rank, i)),
        None => (0..PERIOD * case.data_type.size()).map(|i| hash(rank, i) as u8).collect(),
    }
}

fn pattern(case: &Case, value: impl Fn(usize) -> f64) -> Vec<u8> {
    let width = case.data_type.size();
    let mut bytes = Vec::with_capacity(PERIOD * width);
    for i in 0..PERIOD {
        let bits = encode(case.data_type, value(i)).to_ne_bytes();
        bytes.extend(if cfg!(target_endian = "big") { &bits[8 - width..] } else { &bits[..width] });
    }
    bytes
}

fn hash(a: usize, b: usize) -> usize {
    let mix = |x: u64| (x ^ (x >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(((a as u64) << 32 | b as u64) + 1)) >> 33) as usize
}

/// Element `i` of `rank`'s input. Which ranks hold a value that matters changes with `i`.
fn operand(case: &Case, reduction: ReduceOp, rank: usize, i: usize) -> f64 {
    let (neutral, values, contributors) = match (reduction, case.data_type) {
        (Prod, _) => (1, 2, 6),
        (Max, _) => (0, 6, 2),
        (Min, _) => (7, 6, 2),
        (_, F8E4M3 | F8E5M2) => (0, 3, 2),
        (_, I8 | U8 | Bf16 | F16) => (0, 3, 40),
        _ => (0, 100, case.ranks),
    };
    let matters = (rank + hash(0, i)) % case.ranks < contributors;
    (if matters { 1 + hash(rank + 1, i) % values } else { neutral }) as f64
}

fn reduced(case: &Case, reduction: ReduceOp, i: usize) -> f64 {
    let operands = (0..case.ranks).map(|rank| operand(case, reduction, rank, i));
    match reduction {
        Prod => operands.product(),
        Max => operands.fold(f64::MIN, f64::max),
        Min => operands.fold(f64::MAX, f64::min),
        Avg => operands.sum::<f64>() / case.ranks as f64,
        _ => operands.sum(),
    }
}

/// The bits of a small number that is not negative. Integers truncate; floats round to even.
fn encode(data_type: DataType, value: f64) -> u64 {
    match data_type {
        F64 => value.to_bits(),
        F32 => (value as f32).to_bits().into(),
        F16 => half::f16::from_f32(value as f32).to_bits().into(),
        Bf16 => half::bf16::from_f32(value as f32).to_bits().into(),
        F8E4M3 => encode_fp8(value, 3, 7),
        F8E5M2 => encode_fp8(value, 2, 15),
        _ => value as u64,
    }
}

fn encode_fp8(value: f64, fraction_bits: i32, bias: i32) -> u64 {
    let exponent = ((value.to_bits() >> 52) as i32 - 1023).max(1 - bias);
    // The leading one, and a carry out of the fraction, land in the exponent's field.
    let steps = (value * 2f64.powi(fraction_bits - exponent)).round_ties_even() as u64;
    (((exponent + bias - 1) as u64) << fraction_bits) + steps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_matches_the_float8_crate() {
        for value in (0..4096).map(|n| f64::from(n) / 512.0) {
            assert_eq!(encode(F8E4M3, value), u64::from(float8::F8E4M3::from_f64(value).to_bits()));
            assert_eq!(encode(F8E5M2, value), u64::from(float8::F8E5M2::from_f64(value).to_bits()));
        }
    }

    #[test]
    fn the_check_counts_wrong_sums() {
        let case = Case::new(Operation::AllReduce, U32, Sum, 12_000, 3);
        let sum_of = |ranks: &[usize]| {
            let (mut sum, mut input) = (vec![0u32; 3000], vec![0u32; 3000]);
            for &rank in ranks {
                fill(&case, rank, bytemuck::cast_slice_mut(&mut input));
                sum.iter_mut().zip(&input).for_each(|(sum, term)| *sum += term);
            }
            sum
        };
        let wrong = |sum: &[u32]| count_wrong(&case, 1, 0, bytemuck::cast_slice(sum));
        let mut sum = sum_of(&[0, 1, 2]);
        assert_eq!(wrong(&sum), 0);
        sum[2999] += 1;
        assert_eq!(wrong(&sum), 1);
        assert_eq!(wrong(&sum_of(&[0, 1])), 3000);
        assert!(wrong(&sum_of(&[0, 1, 1])) > 2900);
    }

    #[test]
    fn the_check_sees_blocks_out_of_order() {
        let case = Case::new(Operation::AllGather, F32, Sum, 64, 2);
        let mut output = [0; 64];
        output.chunks_mut(32).enumerate().for_each(|(rank, block)| fill(&case, rank, block));
        assert_eq!(count_wrong(&case, 0, 0, &output), 0);
        output.rotate_left(32);
        assert_eq!(count_wrong(&case, 0, 0, &output), 16);
    }
}
