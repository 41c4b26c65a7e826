//! Reduction operators, built in and made by the caller.

use super::operators::{Created, Scalar};
use super::registry::Comm;
use super::result::guard;
use super::{RawDataType, collrsComm_t, collrsResult_t, datatype, required};
use crate::cuda::Memory;
use crate::reduce::{CustomOp, Operator};
use crate::{DataType, Error, ReduceOp};
use std::ffi::{c_int, c_void};
use std::sync::Arc;

/// A reduction: one of these, or a created one. The negative ones are not in NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum collrsRedOp_t {
    /// The sum. Integers wrap.
    collrsSum = 0,
    /// The product. Integers wrap.
    collrsProd = 1,
    /// The greatest. A NaN loses to a number. Not for complex types.
    collrsMax = 2,
    /// The least. A NaN loses to a number. Not for complex types.
    collrsMin = 3,
    /// The sum divided by the rank count. Integers wrap, then truncate toward zero.
    collrsAvg = 4,
    /// The number of NCCL's built-in operators. Not an operator.
    collrsNumOps = 5,
    /// Bitwise and, for integers and bool.
    collrsBitAnd = -256,
    /// Bitwise or, for integers and bool.
    collrsBitOr = -257,
    /// Bitwise exclusive or, for integers and bool.
    collrsBitXor = -258,
    /// The greatest value that a created operator can have.
    collrsMaxRedOp = 0x7fff_ffff,
}

/// A [`collrsRedOp_t`] as C passes it: any integer.
pub type RawRedOp = c_int;

/// When the scalar of a pre-multiplied sum is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum collrsScalarResidence_t {
    /// By each call that uses the operator: in stream order, if the scalar is in CUDA's memory.
    collrsScalarDevice = 0,
    /// Once, when the operator is created.
    collrsScalarHostImmediate = 1,
}

/// A [`collrsScalarResidence_t`] as C passes it: any integer.
pub type RawScalarResidence = c_int;

/// Creates in `*op` a sum in which this rank's input is first multiplied by `*scalar`, one element
/// of `datatype`. Each rank has its own scalar. The operator serves only `comm` and `datatype`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsRedOpCreatePreMulSum(
    op: *mut RawRedOp,
    scalar: *const c_void,
    datatype: RawDataType,
    residence: RawScalarResidence,
    comm: collrsComm_t,
) -> collrsResult_t {
    use collrsScalarResidence_t::*;
    guard("collrsRedOpCreatePreMulSum", || {
        let comm = Comm::ready(comm)?;
        let out = required(op, "op")?;
        let address: *const u8 = required(scalar.cast_mut(), "scalar")?.as_ptr().cast();
        let dtype = datatype::parse(datatype)?;
        Operator::PreMulSum { dtype, scalar: [0; 16] }.check(dtype)?;
        let scalar = Scalar { address, dtype };
        let address = address.expose_provenance();
        let memory = comm.inner.memory_at(address, "scalar")?;
        let created = if residence == collrsScalarHostImmediate as c_int {
            if memory == Memory::Device {
                return Err(Error::argument(
                    "scalar is device memory, but residence says the host's",
                ));
            }
            // SAFETY: the caller's pointer is valid, and leads to host memory.
            Created::Fixed(unsafe { scalar.read() })
        } else if residence != collrsScalarDevice as c_int {
            return Err(Error::argument(format!("residence {residence} is not 0 or 1")));
        } else if memory == Memory::Pageable {
            Created::Borrowed(scalar)
        } else {
            Created::Fixed(Operator::PreMulSumAt { dtype, address })
        };
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { out.write(comm.operators.insert(created)) };
        Ok(())
    })
}

/// Combines `count` pairs of elements: each of `left`, which stands for lower ranks, is replaced by
/// its result with that of `right`. The arrays are private copies, aligned to 16 bytes. It may run
/// on any thread, and must not throw. A blocking call from it on the same communicator is refused.
pub type collrsReduceFn_t = Option<
    unsafe extern "C" fn(
        left: *mut c_void,
        right: *const c_void,
        count: usize,
        context: *mut c_void,
    ),
>;

/// Creates in `*op` an operator over elements of `elementSize` bytes, which serves only `comm`. A
/// call that uses it counts in these elements, whatever its `datatype`. `combine` sees the ranks in
/// the fixed tree, so it need be neither commutative nor associative. `context` is passed to it, and
/// must stay valid until those calls have ended.
///
/// An element has from 1 byte to 4 GiB - 1. The order is the same whatever `COLLRS_ALGO` and
/// `COLLRS_DETERMINISTIC` say. `combine` must compute the same on every rank, which no library can
/// check. One reduction may call it many times, each with a batch of whole elements, and a
/// communicator of one rank never does. Its communicator is busy until it returns, so a request
/// there cannot complete meanwhile. It may abort the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsRedOpCreateCustom(
    op: *mut RawRedOp,
    combine: collrsReduceFn_t,
    context: *mut c_void,
    elementSize: usize,
    comm: collrsComm_t,
) -> collrsResult_t {
    guard("collrsRedOpCreateCustom", || {
        let comm = Comm::ready(comm)?;
        let out = required(op, "op")?;
        let combine = combine.ok_or_else(|| Error::argument("combine is null"))?;
        let context = context.expose_provenance();
        let combine = Box::new(move |left: &mut [u8], right: &[u8]| {
            let count = left.len() / elementSize;
            let context = std::ptr::with_exposed_provenance_mut(context);
            // SAFETY: the caller lets any thread make this call while the operator is in use.
            unsafe { combine(left.as_mut_ptr().cast(), right.as_ptr().cast(), count, context) }
        });
        let operator = Operator::Custom(Arc::new(CustomOp { element_size: elementSize, combine }));
        operator.check(DataType::U8).map_err(|error| error.context("elementSize"))?;
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { out.write(comm.operators.insert(Created::Fixed(operator))) };
        Ok(())
    })
}

/// Frees a created operator. Calls that a group has already queued are not affected. Freeing the
/// communicator frees its operators too.
#[unsafe(no_mangle)]
pub extern "C" fn collrsRedOpDestroy(op: RawRedOp, comm: collrsComm_t) -> collrsResult_t {
    guard("collrsRedOpDestroy", || {
        let comm = Comm::find(comm)?;
        if let Some(builtin) = ReduceOp::from_code(op) {
            return Err(Error::argument(format!("op is the built-in {builtin}")));
        }
        comm.operators.remove(op)
    })
}
