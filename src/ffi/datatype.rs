//! Element types.

use crate::{DataType, Error, Result};
use std::ffi::c_int;

/// The type of a buffer's elements. Values from 256 up are not in NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum collrsDataType_t {
    /// Signed 8-bit integer.
    collrsInt8 = 0,
    /// Unsigned 8-bit integer.
    collrsUint8 = 1,
    /// Signed 32-bit integer.
    collrsInt32 = 2,
    /// Unsigned 32-bit integer.
    collrsUint32 = 3,
    /// Signed 64-bit integer.
    collrsInt64 = 4,
    /// Unsigned 64-bit integer.
    collrsUint64 = 5,
    /// IEEE half precision.
    collrsFloat16 = 6,
    /// IEEE single precision.
    collrsFloat32 = 7,
    /// IEEE double precision.
    collrsFloat64 = 8,
    /// bfloat16.
    collrsBfloat16 = 9,
    /// 8-bit float with 4 exponent bits and no infinity.
    collrsFloat8e4m3 = 10,
    /// 8-bit float with 5 exponent bits.
    collrsFloat8e5m2 = 11,
    /// The number of NCCL's types. Not a type.
    collrsNumTypes = 12,
    /// Signed 16-bit integer.
    collrsInt16 = 256,
    /// Unsigned 16-bit integer.
    collrsUint16 = 257,
    /// One byte: zero is false, anything else true.
    collrsBool = 258,
    /// Two half-precision floats: real, then imaginary.
    collrsComplex32 = 259,
    /// Laid out as `float _Complex` and `std::complex<float>`.
    collrsComplex64 = 260,
    /// Laid out as `double _Complex` and `std::complex<double>`.
    collrsComplex128 = 261,
}

/// A [`collrsDataType_t`] as C passes it: any integer.
pub type RawDataType = c_int;

#[inline(always)]
pub(super) fn parse(datatype: RawDataType) -> Result<DataType> {
    DataType::from_code(datatype).ok_or_else(|| unknown(datatype))
}

#[cold]
fn unknown(datatype: RawDataType) -> Error {
    Error::argument(format!("datatype {datatype} is not a known type"))
}
