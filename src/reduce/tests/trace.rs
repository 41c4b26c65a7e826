//! Folds for `tests/arm/instructions.py`, which follows them through the emulator's trace.

use super::each_kernel;
use crate::reduce::{Level, Operator, Reducer, Source, Store};
use crate::types::DataType::{Bf16, F16, F32};
use crate::types::ReduceOp::Sum;
use std::hint::black_box;

const COUNT: usize = 512;
const BYTES: usize = 2 * COUNT * 16;

#[repr(align(64))]
struct Buffer([u8; BYTES]);

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn trace_mark() {
    black_box("a body that no other function has");
}

/// Each printed line stands for two folds between three marks. The second is longer by `COUNT`.
#[test]
#[ignore = "only its trace is of use"]
fn folds_between_marks() {
    let (input, mut output) = (Buffer([1; BYTES]), Buffer([0; BYTES]));
    let sources = [Source { data: input.0.as_ptr(), partial: false }; 4];
    each_kernel(|_, op, dtype| {
        let is_main = matches!((op, dtype), (Operator::Builtin(Sum), F32 | Bf16 | F16));
        let levels = Level::available().skip(usize::from(!is_main));
        for level in levels.take(if is_main || dtype == Bf16 { 3 } else { 1 }) {
            for ranks in [2, 4].into_iter().take(1 + usize::from(is_main)) {
                let name = Operator::name_of(op.code());
                println!("fold {} {name} {dtype} {ranks} {COUNT}", level.name());
                let reducer = Reducer::at_level(level, op, dtype, ranks);
                for count in black_box([COUNT, 2 * COUNT]) {
                    trace_mark();
                    let into = output.0.as_mut_ptr();
                    // SAFETY: both buffers hold `count` of the largest element.
                    unsafe { reducer.fold(into, false, &sources[..ranks], count, Store::Cached) };
                }
                trace_mark();
            }
        }
    });
}
