//! Which passes make up each operator on each type.

use super::format::Format;
use super::ops::{Add, And, ByConstant, Divide, Left, Max, Min, Mul, Or, Sum, Xor};
use super::sum::{Output, Pass};
use super::zip::{Op, Zip};
use super::{Source, Store};
use crate::types::{DataType, F8E4M3, F8E5M2, ReduceOp};
use half::{bf16, f16};
use num_complex::Complex;

/// The passes, compiled for one instruction set.
pub trait Target {
    /// # Safety
    /// As for [`zip`](super::zip::zip).
    unsafe fn zip<O: Op>(to: *mut u8, x: *const u8, y: *const u8, bytes: usize, store: Store);

    /// # Safety
    /// As for [`sum`](super::sum::sum).
    unsafe fn sum<F: Format>(output: &Output, sources: &[Source], count: usize);
}

/// One operator on one type.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub element_size: usize,
    /// How many times wider a partial is than a leaf.
    pub growth: usize,
    /// Lanes in an element: two if it is complex.
    pub parts: usize,
    pub order_free: bool,
    pub averages: bool,
    /// The whole fold of two sources, where they and the result have the element's width.
    pub pair: Option<Zip>,
    /// The whole fold of a few sources.
    pub sum: Option<Pass>,
    /// For floats: with one source, it widens, or divides and rounds.
    pub convert: Option<Pass>,
    /// Multiplies widened leaves by the scalar.
    pub scale: Option<Zip>,
    /// Combines two partials.
    pub combine: Zip,
    /// Makes a lone truth value 0 or 1, given it twice. `combine` takes any bytes.
    pub normalise: Option<Zip>,
    /// Finishes an integer average.
    pub divide: Option<Zip>,
    pub copy: Zip,
}

/// A row has a column for each built-in operator, then this one.
pub const PRE_MUL_SUM: usize = ReduceOp::ALL.len();

/// The kernels of one instruction set, by type and operator.
pub type Table = [[Kernel; PRE_MUL_SUM + 1]; DataType::ALL.len()];

/// The entries for pairs that [`Operator::check`](super::Operator::check) refuses are never used.
pub const fn table<T: Target>() -> Table {
    let mut table = [[plain::<T>(DataType::U8); PRE_MUL_SUM + 1]; DataType::ALL.len()];
    let mut row = 0;
    while row < table.len() {
        table = with_row::<T>(table, DataType::ALL[row]);
        row += 1;
    }
    table
}

/// `table`, with the kernels of `T` for one type.
pub const fn with_row<T: Target>(mut table: Table, dtype: DataType) -> Table {
    let (row, passes) = (&mut table[dtype as usize], Passes::of::<T>(dtype));
    let mut column = 0;
    while column < PRE_MUL_SUM {
        row[column] = builtin::<T>(dtype, ReduceOp::ALL[column], &passes);
        column += 1;
    }
    let sum = builtin::<T>(dtype, ReduceOp::Sum, &passes);
    row[PRE_MUL_SUM] = Kernel { pair: None, sum: None, scale: passes.scale, ..sum };
    table
}

/// A kernel that does no arithmetic.
pub const fn plain<T: Target>(dtype: DataType) -> Kernel {
    use DataType::*;
    Kernel {
        element_size: dtype.size(),
        growth: match dtype {
            F8E4M3 | F8E5M2 => 4,
            F16 | Bf16 | Complex32 => 2,
            _ => 1,
        },
        parts: if matches!(dtype, Complex32 | Complex64 | Complex128) { 2 } else { 1 },
        order_free: false,
        averages: false,
        pair: None,
        sum: None,
        convert: None,
        scale: None,
        combine: T::zip::<Left>,
        normalise: None,
        divide: None,
        copy: T::zip::<Left>,
    }
}

const fn builtin<T: Target>(dtype: DataType, op: ReduceOp, passes: &Passes) -> Kernel {
    use ReduceOp as R;
    let plain = plain::<T>(dtype);
    let boolean = matches!(dtype, DataType::Bool);
    let float = passes.divide.is_none() && !boolean;
    let combine: Zip = match op {
        R::Sum | R::Avg => passes.add,
        R::Prod => passes.mul,
        R::Max => passes.max,
        R::Min => passes.min,
        R::BitAnd if boolean => T::zip::<And<bool>>,
        R::BitOr if boolean => T::zip::<Or<bool>>,
        R::BitXor if boolean => T::zip::<Xor<bool>>,
        R::BitAnd => T::zip::<And<u8>>,
        R::BitOr => T::zip::<Or<u8>>,
        R::BitXor => T::zip::<Xor<u8>>,
    };
    Kernel {
        order_free: !float || matches!(op, R::Max | R::Min),
        averages: matches!(op, R::Avg),
        pair: match op {
            R::Avg => None,
            _ if plain.growth == 1 => Some(combine),
            R::Sum => passes.narrow_pair,
            _ => None,
        },
        sum: match op {
            R::Sum => passes.sum,
            R::Avg if float => passes.sum,
            _ => None,
        },
        convert: if float { passes.sum } else { None },
        combine,
        normalise: if boolean { Some(T::zip::<Or<bool>>) } else { None },
        divide: passes.divide,
        ..plain
    }
}

/// What one type has to offer. The first four work on partials.
struct Passes {
    add: Zip,
    mul: Zip,
    max: Zip,
    min: Zip,
    scale: Option<Zip>,
    divide: Option<Zip>,
    sum: Option<Pass>,
    /// The finished sum of two leaves that are narrower than their accumulator.
    narrow_pair: Option<Zip>,
}

impl Passes {
    const fn of<T: Target>(dtype: DataType) -> Passes {
        macro_rules! integer {
            ($type:ty, $unsigned:ty, $add:ty, $sum:expr) => {
                Passes {
                    add: T::zip::<$add>,
                    mul: T::zip::<Mul<$unsigned>>,
                    max: T::zip::<Max<$type>>,
                    min: T::zip::<Min<$type>>,
                    scale: Some(T::zip::<ByConstant<Mul<$unsigned>>>),
                    divide: Some(T::zip::<Divide<$type>>),
                    sum: $sum,
                    narrow_pair: None,
                }
            };
        }
        macro_rules! float {
            ($format:ty, $lane:ty, $accumulator:ty, $narrow_pair:expr) => {
                Passes {
                    add: T::zip::<Sum<$lane>>,
                    mul: T::zip::<Mul<$accumulator>>,
                    max: T::zip::<Max<$lane>>,
                    min: T::zip::<Min<$lane>>,
                    scale: Some(T::zip::<ByConstant<Mul<$accumulator>>>),
                    divide: None,
                    sum: Some(T::sum::<$format>),
                    narrow_pair: $narrow_pair,
                }
            };
        }
        match dtype {
            DataType::I8 => integer!(i8, u8, Add<u8>, None),
            DataType::U8 => integer!(u8, u8, Add<u8>, None),
            DataType::I16 => integer!(i16, u16, Add<u16>, None),
            DataType::U16 => integer!(u16, u16, Add<u16>, None),
            DataType::I32 => integer!(i32, u32, Sum<u32>, Some(T::sum::<u32>)),
            DataType::U32 => integer!(u32, u32, Sum<u32>, Some(T::sum::<u32>)),
            DataType::I64 => integer!(i64, u64, Sum<u64>, Some(T::sum::<u64>)),
            DataType::U64 => integer!(u64, u64, Sum<u64>, Some(T::sum::<u64>)),
            DataType::F8E4M3 => float!(F8E4M3, f32, f32, None),
            DataType::F8E5M2 => float!(F8E5M2, f32, f32, None),
            DataType::F16 => float!(f16, f32, f32, Some(T::zip::<Sum<f16>>)),
            DataType::Bf16 => float!(bf16, f32, f32, Some(T::zip::<Add<bf16>>)),
            DataType::F32 => float!(f32, f32, f32, None),
            DataType::F64 => float!(f64, f64, f64, None),
            DataType::Complex32 => float!(f16, f32, Complex<f32>, Some(T::zip::<Sum<f16>>)),
            DataType::Complex64 => float!(f32, f32, Complex<f32>, None),
            DataType::Complex128 => float!(f64, f64, Complex<f64>, None),
            DataType::Bool => Passes {
                add: T::zip::<Or<bool>>,
                mul: T::zip::<And<bool>>,
                max: T::zip::<Or<bool>>,
                min: T::zip::<And<bool>>,
                scale: None,
                divide: None,
                sum: None,
                narrow_pair: None,
            },
        }
    }
}
