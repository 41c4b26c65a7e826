//! Operators, and the rule for which goes with which type.

use crate::error::{Error, Result};
use crate::types::{DataType, ReduceOp};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// Called with left operands, which it replaces with the results, and as many right operands.
type Combine = dyn Fn(&mut [u8], &[u8]) + Send + Sync;

/// A caller's operator. It need be neither commutative nor associative.
pub struct CustomOp {
    pub element_size: usize,
    /// Gets whole elements, at least one, in buffers that are aligned to 16 bytes.
    pub combine: Box<Combine>,
}

/// An executor drops operators while it lets go of buffers, which a panic must not cut short.
impl Drop for CustomOp {
    fn drop(&mut self) {
        let combine = std::mem::replace(&mut self.combine, Box::new(|_, _| {}));
        catch_unwind(AssertUnwindSafe(|| drop(combine))).unwrap_or_else(std::mem::forget);
    }
}

#[derive(Clone)]
pub enum Operator {
    Builtin(ReduceOp),
    /// The sum of each rank's input times its own scalar, whose bytes come first in `scalar`.
    PreMulSum {
        dtype: DataType,
        scalar: [u8; 16],
    },
    /// That sum, with a scalar that is to be read from CUDA's memory in stream order. It becomes a
    /// `PreMulSum` before the executor sees it.
    PreMulSumAt {
        dtype: DataType,
        address: usize,
    },
    Custom(Arc<CustomOp>),
}

/// Keeps the size of a few elements for each rank from overflowing.
const LARGEST_ELEMENT: usize = u32::MAX as usize;

const PRE_MUL_SUM: u8 = 0x40;
const CUSTOM: u8 = 0x41;

impl Operator {
    /// Refuses a type that this operator cannot reduce. A custom operator ignores the type.
    #[inline(always)]
    pub fn check(&self, dtype: DataType) -> Result<()> {
        use DataType::*;
        use ReduceOp::*;
        let accepted = match *self {
            Self::Builtin(Sum | Prod) => true,
            Self::Custom(ref custom) => (1..=LARGEST_ELEMENT).contains(&custom.element_size),
            Self::Builtin(Avg) => dtype != Bool,
            Self::Builtin(Max | Min) => !matches!(dtype, Complex32 | Complex64 | Complex128),
            Self::Builtin(BitAnd | BitOr | BitXor) => {
                matches!(dtype, I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 | Bool)
            }
            Self::PreMulSum { dtype: made_for, .. } | Self::PreMulSumAt { dtype: made_for, .. } => {
                dtype == made_for && dtype != Bool
            }
        };
        if accepted { Ok(()) } else { Err(self.refusal(dtype)) }
    }

    #[cold]
    fn refusal(&self, dtype: DataType) -> Error {
        let name = Self::name_of(self.code());
        Error::argument(match *self {
            Self::PreMulSum { dtype: made_for, .. } | Self::PreMulSumAt { dtype: made_for, .. }
                if made_for != dtype =>
            {
                format!("operator {name} was made for type {made_for}, not for type {dtype}")
            }
            Self::Custom(ref custom) => format!(
                "a custom operator's elements have {} bytes; expected 1 to {LARGEST_ELEMENT}",
                custom.element_size
            ),
            _ => format!("operator {name} is not defined for type {dtype}"),
        })
    }

    /// A nonzero number that is equal on all ranks of a matching call.
    #[inline(always)]
    pub fn code(&self) -> u8 {
        match self {
            Self::Builtin(op) => *op as u8 + 1,
            Self::PreMulSum { .. } | Self::PreMulSumAt { .. } => PRE_MUL_SUM,
            Self::Custom(_) => CUSTOM,
        }
    }

    /// The name of the operator with this [`code`](Self::code), which may come from a peer.
    pub fn name_of(code: u8) -> &'static str {
        match code {
            0 => "none",
            PRE_MUL_SUM => "premulsum",
            CUSTOM => "custom",
            _ => ReduceOp::ALL.get(usize::from(code) - 1).map_or("unknown", |op| op.name()),
        }
    }
}
