//! Gives all NaNs of a result the same bits.
//!
//! x86 and Arm differ in the sign of a NaN that they make, and in which of two they pass on. Where
//! each rank folds for itself, a job on both would otherwise end with results that differ.

use crate::types::DataType::{self, *};

/// Replaces each NaN in `bytes` of `dtype` by the positive quiet one that has no payload.
///
/// # Safety
/// The bytes are readable and writable, at any alignment.
pub unsafe fn unify(dtype: DataType, data: *mut u8, bytes: usize) {
    macro_rules! replace {
        ($bits:ty, above $largest:expr, by $nan:expr) => {
            for index in 0..bytes / size_of::<$bits>() {
                // SAFETY: the caller's promise.
                unsafe {
                    let lane = data.cast::<$bits>().add(index);
                    let bits = lane.read_unaligned();
                    lane.write_unaligned(if bits << 1 >> 1 > $largest { $nan } else { bits });
                }
            }
        };
    }
    match dtype {
        F8E4M3 => replace!(u8, above 0x7e, by 0x7f),
        F8E5M2 => replace!(u8, above 0x7c, by 0x7f),
        F16 | Complex32 => replace!(u16, above 0x7c00, by 0x7e00),
        Bf16 => replace!(u16, above 0x7f80, by 0x7fc0),
        F32 | Complex64 => replace!(u32, above 0x7f80 << 16, by 0x7fc0 << 16),
        F64 | Complex128 => replace!(u64, above 0x7ff0 << 48, by 0x7ff8 << 48),
        I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 | Bool => {}
    }
}
