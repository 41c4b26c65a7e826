//! The operators that a caller has created on a communicator.

use crate::os::sync::Mutex;
use crate::reduce::Operator;
use crate::{DataType, Error, ReduceOp, Result};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};

/// Created operators are numbered from here, leaving room for more built-in ones.
const FIRST_CREATED: u32 = 1 << 16;

/// Counts across communicators, so that one refuses the operators of another.
static CREATED: AtomicU32 = AtomicU32::new(0);

/// The operators that were created on one communicator.
#[derive(Default)]
pub(super) struct Operators(Mutex<BTreeMap<c_int, Created>>);

pub(super) enum Created {
    Fixed(Operator),
    /// A pre-multiplied sum whose scalar is read at each use.
    Borrowed(Scalar),
}

pub(super) struct Scalar {
    pub address: *const u8,
    pub dtype: DataType,
}

// SAFETY: the caller keeps the scalar readable, by any thread, while the operator is in use.
unsafe impl Send for Scalar {}

impl Scalar {
    /// # Safety
    /// One element is readable at the address.
    pub unsafe fn read(&self) -> Operator {
        let mut scalar = [0; 16];
        // SAFETY: the caller's promise, and no element exceeds 16 bytes.
        unsafe { self.address.copy_to(scalar.as_mut_ptr(), self.dtype.size()) };
        Operator::PreMulSum { dtype: self.dtype, scalar }
    }
}

impl Operators {
    /// A copy of the operator, which outlives its destruction.
    #[inline(always)]
    pub fn get(&self, op: c_int) -> Result<Operator> {
        match ReduceOp::from_code(op) {
            Some(builtin) => Ok(Operator::Builtin(builtin)),
            None => self.created(op),
        }
    }

    fn created(&self, op: c_int) -> Result<Operator> {
        match self.0.lock().get(&op).ok_or_else(|| unknown(op))? {
            Created::Fixed(operator) => Ok(operator.clone()),
            // SAFETY: whoever created the operator keeps its scalar readable while it is used.
            Created::Borrowed(scalar) => Ok(unsafe { scalar.read() }),
        }
    }

    pub fn remove(&self, op: c_int) -> Result<()> {
        let removed = self.0.lock().remove(&op);
        removed.map(drop).ok_or_else(|| unknown(op))
    }

    pub fn insert(&self, created: Created) -> c_int {
        let mut table = self.0.lock();
        loop {
            let serial = CREATED.fetch_add(1, Ordering::Relaxed);
            let op = (FIRST_CREATED + serial % (c_int::MAX as u32 - FIRST_CREATED)) as c_int;
            if let std::collections::btree_map::Entry::Vacant(entry) = table.entry(op) {
                entry.insert(created);
                return op;
            }
        }
    }
}

#[cold]
fn unknown(op: c_int) -> Error {
    Error::argument(format!("op {op} is neither built in nor a live operator of this communicator"))
}
