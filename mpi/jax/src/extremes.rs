//! The maximum and the minimum of floats. In JAX a NaN wins, while in collrs it loses.

use crate::collrs::{Collrs, Combine, Comm, F32, F64, MAX, MIN};
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

/// The custom operators that have been made, by communicator, type and operator.
static MADE: Mutex<BTreeMap<(Comm, c_int, c_int), c_int>> = Mutex::new(BTreeMap::new());

unsafe extern "C" fn extreme<T: Copy + PartialOrd, const OP: c_int>(
    left: *mut u8,
    right: *const u8,
    count: usize,
    _: *mut c_void,
) {
    // SAFETY: collrs passes two aligned arrays of `count` elements that do not overlap.
    let (left, right) = unsafe {
        let left = std::slice::from_raw_parts_mut(left.cast::<T>(), count);
        (left, std::slice::from_raw_parts(right.cast::<T>(), count))
    };
    for (left, &right) in left.iter_mut().zip(right) {
        let is_beyond = if OP == MAX { right > *left } else { right < *left };
        *left = if is_beyond || right.partial_cmp(&right).is_none() { right } else { *left };
    }
}

/// The operator that does JAX's `op` on `comm`, or else collrs's result.
pub fn operator(collrs: &Collrs, comm: Comm, datatype: c_int, op: c_int) -> Result<c_int, c_int> {
    let (combine, size): (Combine, _) = match (datatype, op) {
        (F32, MAX) => (extreme::<f32, MAX>, 4),
        (F32, MIN) => (extreme::<f32, MIN>, 4),
        (F64, MAX) => (extreme::<f64, MAX>, 8),
        (F64, MIN) => (extreme::<f64, MIN>, 8),
        _ => return Ok(op),
    };
    let (mut made, mut custom) = (MADE.lock().unwrap(), 0);
    if let Some(custom) = made.get(&(comm, datatype, op)) {
        return Ok(*custom);
    }
    // SAFETY: `combine` takes elements of `size` bytes, and no context.
    match unsafe { (collrs.create_op)(&mut custom, combine, 0, size, comm) } {
        0 => Ok(*made.entry((comm, datatype, op)).or_insert(custom)),
        result => Err(result),
    }
}

pub fn forget(comm: Comm) {
    MADE.lock().unwrap().retain(|key, _| key.0 != comm);
}
