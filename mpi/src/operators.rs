//! MPI's predefined operators, as collrs's own or as custom ones.

use crate::abi::{Abi, Constant, Handle, Table};
use crate::collrs::{self, Combine};
use crate::counts::Reason;
use crate::datatypes::Class::{self, *};
use crate::datatypes::{self, Datatypes, Layout};
use crate::mpi::Mpi;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

#[derive(Clone, Copy, PartialEq)]
enum Op {
    Arithmetic(c_int),
    Order(c_int),
    Bits(c_int),
    Logic(c_int),
    Location { is_max: bool },
}

const PREDEFINED: [(Constant, Op); 12] = [
    (("op_max", 0x5800_0001, 0x23), Op::Order(collrs::MAX)),
    (("op_min", 0x5800_0002, 0x22), Op::Order(collrs::MIN)),
    (("op_sum", 0x5800_0003, 0x21), Op::Arithmetic(collrs::SUM)),
    (("op_prod", 0x5800_0004, 0x24), Op::Arithmetic(collrs::PROD)),
    (("op_land", 0x5800_0005, 0x30), Op::Logic(collrs::AND)),
    (("op_band", 0x5800_0006, 0x28), Op::Bits(collrs::AND)),
    (("op_lor", 0x5800_0007, 0x31), Op::Logic(collrs::OR)),
    (("op_bor", 0x5800_0008, 0x29), Op::Bits(collrs::OR)),
    (("op_lxor", 0x5800_0009, 0x32), Op::Logic(collrs::XOR)),
    (("op_bxor", 0x5800_000a, 0x2a), Op::Bits(collrs::XOR)),
    (("op_minloc", 0x5800_000b, 0x38), Op::Location { is_max: false }),
    (("op_maxloc", 0x5800_000c, 0x39), Op::Location { is_max: true }),
];

/// A type and an operator that we take.
pub struct Kind {
    pub layout: Layout,
    pub reduction: Reduction,
    /// From how many ranks on the MPI's bits may not be ours.
    pub differs_from: usize,
}

pub struct Operators {
    /// Each one's place in [`PREDEFINED`].
    places: Table<u8>,
    /// For each predefined type, its kinds in that order. They are worked out at its first use.
    kinds: Table<OnceLock<Box<[Option<Kind>; PREDEFINED.len()]>>>,
}

impl Operators {
    pub fn new(abi: &Abi) -> Self {
        let places = Table::new(abi, PREDEFINED.iter().map(|row| row.0).zip(0..));
        let kinds = datatypes::PREDEFINED.iter().map(|row| (row.0, OnceLock::new()));
        Self { places, kinds: Table::new(abi, kinds) }
    }

    /// The kind, or that there is none. `None` before a predefined type's first reduction.
    #[inline(always)]
    pub fn known(&self, datatype: Handle, op: Handle) -> Option<Option<&Kind>> {
        let Some(place) = self.places.get(op) else { return Some(None) };
        let Some(kinds) = self.kinds.get(datatype) else { return Some(None) };
        Some(kinds.get()?.get(*place as usize)?.as_ref())
    }

    #[inline(always)]
    pub fn kind(
        &self,
        (mpi, datatypes): (&Mpi, &Datatypes),
        datatype: Handle,
        op: Handle,
    ) -> Result<&Kind, Reason> {
        let place = *self.places.get(op).ok_or(Reason::Operator)?;
        let kinds = self.kinds.get(datatype).ok_or(Reason::Type)?.get_or_init(|| {
            Box::new(PREDEFINED.map(|(_, op)| {
                let predefined = datatypes.predefined.get(datatype)?;
                let (class, layout) = (predefined.class, predefined.layout(mpi, datatype)?);
                let differs_from = match (class, op) {
                    // Two real numbers have only one sum, and one product.
                    (Float, Op::Arithmetic(_)) => 3,
                    (Float | Complex, _) => 2,
                    _ => usize::MAX,
                };
                Some(Kind { layout, reduction: reduction(op, class, layout.size)?, differs_from })
            }))
        });
        kinds[place as usize].as_ref().ok_or(Reason::Type)
    }
}

/// How collrs reduces packed elements.
#[derive(Clone, Copy)]
pub enum Reduction {
    BuiltIn { datatype: c_int, op: c_int },
    Custom(Combine),
}

/// The reduction of elements of `size` bytes, if MPI defines it and we can do it exactly.
fn reduction(op: Op, class: Class, size: usize) -> Option<Reduction> {
    use Op::*;
    use collrs::*;
    let integer = |signed: bool| match size {
        1 => Some(if signed { I8 } else { U8 }),
        2 => Some(if signed { I16 } else { U16 }),
        4 => Some(if signed { I32 } else { U32 }),
        8 => Some(if signed { I64 } else { U64 }),
        _ => None,
    };
    let (datatype, op) = match (op, class, size) {
        (Arithmetic(op) | Order(op), Float, 4) => (F32, op),
        (Arithmetic(op) | Order(op), Float, 8) => (F64, op),
        (Arithmetic(op), Complex, 8) => (C64, op),
        (Arithmetic(op), Complex, 16) => (C128, op),
        (Arithmetic(op) | Order(op) | Bits(op), Signed | Integer, _) => (integer(true)?, op),
        (Arithmetic(op) | Order(op) | Bits(op), Unsigned, _) => (integer(false)?, op),
        // A Fortran compiler's true is 1 or -1. Bitwise operators keep either.
        (Bits(op), Byte, _) | (Logic(op), Logical, _) => (integer(false)?, op),
        (Logic(op), Bool | Signed | Unsigned, 1) => (BOOL, op),
        (Logic(AND), Signed | Unsigned, _) => return logic_of::<AND>(size),
        (Logic(OR), Signed | Unsigned, _) => return logic_of::<OR>(size),
        (Logic(_), Signed | Unsigned, _) => return logic_of::<XOR>(size),
        (Location { is_max: true }, ..) => return location_of::<true>(class, size),
        (Location { is_max: false }, ..) => return location_of::<false>(class, size),
        _ => return None,
    };
    Some(Reduction::BuiltIn { datatype, op })
}

fn logic_of<const OP: c_int>(size: usize) -> Option<Reduction> {
    Some(Reduction::Custom(match size {
        2 => logic::<u16, OP>,
        4 => logic::<u32, OP>,
        8 => logic::<u64, OP>,
        _ => return None,
    }))
}

fn location_of<const IS_MAX: bool>(class: Class, size: usize) -> Option<Reduction> {
    Some(Reduction::Custom(match (class, size) {
        (FloatInt, 8) => location::<f32, i32, IS_MAX>,
        (FloatInt, 12) => location::<f64, i32, IS_MAX>,
        (SignedInt, 6) => location::<i16, i32, IS_MAX>,
        (SignedInt | TwoIntegers, 8) => location::<i32, i32, IS_MAX>,
        (SignedInt, 12) => location::<i64, i32, IS_MAX>,
        (TwoIntegers, 16) => location::<i64, i64, IS_MAX>,
        (TwoFloats, 8) => location::<f32, f32, IS_MAX>,
        (TwoFloats, 16) => location::<f64, f64, IS_MAX>,
        _ => return None,
    }))
}

/// Replaces each of `count` elements at `left` with `combine` of it and the one at `right`.
unsafe fn zip<T: Copy>(left: *mut u8, right: *const u8, count: usize, combine: impl Fn(T, T) -> T) {
    // SAFETY: collrs passes two aligned arrays of `count` elements that do not overlap.
    let (left, right) = unsafe {
        let left = std::slice::from_raw_parts_mut(left.cast::<T>(), count);
        (left, std::slice::from_raw_parts(right.cast::<T>(), count))
    };
    left.iter_mut().zip(right).for_each(|(left, right)| *left = combine(*left, *right));
}

unsafe extern "C" fn logic<T: Copy + PartialEq + From<bool>, const OP: c_int>(
    left: *mut u8,
    right: *const u8,
    count: usize,
    _: *mut c_void,
) {
    let combine = |left: T, right: T| {
        let (left, right) = (left != false.into(), right != false.into());
        T::from(match OP {
            collrs::AND => left & right,
            collrs::OR => left | right,
            _ => left ^ right,
        })
    };
    // SAFETY: the operator was made for elements of this type.
    unsafe { zip(left, right, count, combine) }
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Located<V: Copy, I: Copy>(V, I);

/// Of equal values, the one with the lesser index wins. A NaN loses to a number.
unsafe extern "C" fn location<V: Copy + PartialOrd, I: Copy + PartialOrd, const IS_MAX: bool>(
    left: *mut u8,
    right: *const u8,
    count: usize,
    _: *mut c_void,
) {
    let combine = |left: Located<V, I>, right: Located<V, I>| {
        let (Located(a, i), Located(b, j)) = (left, right);
        let right_wins = match a.partial_cmp(&b) {
            Some(std::cmp::Ordering::Equal) => j < i,
            Some(order) => order.is_lt() == IS_MAX,
            None => b.partial_cmp(&b).is_some(),
        };
        if right_wins { right } else { left }
    };
    // SAFETY: the operator was made for elements of this type.
    unsafe { zip(left, right, count, combine) }
}
