//! The C ABI, as the benchmark uses it: the same entry points that a C program calls.

use super::case::{Case, Operation};
use collrs::ffi::*;
use collrs::{DataType, ReduceOp};
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

/// A rank's two buffers, aligned for every type.
pub struct Buffers {
    input: Vec<u64>,
    output: Vec<u64>,
}

impl Buffers {
    pub fn new(size: usize) -> Result<Self, String> {
        let allocate = || {
            let (mut words, count) = (Vec::new(), size.div_ceil(8));
            let reserved = words.try_reserve_exact(count);
            reserved
                .map_err(|_| format!("cannot allocate a buffer of {size} bytes: lower --end"))?;
            words.resize(count, 0);
            Ok::<_, String>(words)
        };
        Ok(Self { input: allocate()?, output: allocate()? })
    }

    pub fn input(&mut self, case: &Case, rank: usize) -> &mut [u8] {
        let words = if case.in_place { &mut self.output } else { &mut self.input };
        &mut bytemuck::cast_slice_mut(words)[case.input(rank)]
    }

    pub fn output(&mut self, case: &Case, rank: usize) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.output)[case.output(rank)]
    }

    /// The input and the output, which may overlap. Panics if they do not fit.
    fn pointers(&mut self, case: &Case, rank: usize) -> (*const u8, *mut u8) {
        assert!(rank < case.ranks && case.size() <= 8 * self.output.len());
        let output = self.output.as_mut_ptr().cast::<u8>();
        let input = if case.in_place { output.cast_const() } else { self.input.as_ptr().cast() };
        (input.wrapping_add(case.input(rank).start), output.wrapping_add(case.output(rank).start))
    }
}

/// A live communicator. After an error the process exits, which its peers notice.
pub struct Communicator {
    handle: collrsComm_t,
    rank: usize,
    size: usize,
}

impl Communicator {
    /// Joins the job that launched this process.
    pub fn from_env() -> Result<Self, String> {
        let (mut handle, mut rank, mut size) = (null_mut(), 0, 0);
        // SAFETY: each pointer is to a local, and the handle is used only once it has been made.
        unsafe {
            check(collrsCommInitFromEnv(&mut handle))?;
            check(collrsCommUserRank(handle, &mut rank))?;
            check(collrsCommCount(handle, &mut size))?;
        }
        Ok(Self { handle, rank: rank as usize, size: size as usize })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Makes the call that `case` describes.
    pub fn call(&mut self, case: &Case, buffers: &mut Buffers, root: usize) -> Result<(), String> {
        assert_eq!(case.ranks, self.size);
        let (input, output) = buffers.pointers(case, self.rank);
        let (input, output) = (input.cast(), output.cast());
        let (count, kind, root) = (case.count, case.data_type.code(), root as c_int);
        let op = case.reduction.unwrap_or(ReduceOp::Sum).code();
        let (comm, stream) = (self.handle, null_mut());
        // SAFETY: the handle is live. Both buffers hold what this case needs on this many ranks,
        // and with no stream they are ours again when the call, or its group, returns.
        check(unsafe {
            match case.operation {
                Operation::AllReduce => {
                    collrsAllReduce(input, output, count, kind, op, comm, stream)
                }
                Operation::Broadcast => {
                    collrsBroadcast(input, output, count, kind, root, comm, stream)
                }
                Operation::Reduce => {
                    collrsReduce(input, output, count, kind, op, root, comm, stream)
                }
                Operation::AllGather => collrsAllGather(input, output, count, kind, comm, stream),
                Operation::ReduceScatter => {
                    collrsReduceScatter(input, output, count, kind, op, comm, stream)
                }
                Operation::AllToAll => collrsAlltoAll(input, output, count, kind, comm, stream),
                Operation::Gather => collrsGather(input, output, count, kind, root, comm, stream),
                Operation::Scatter => collrsScatter(input, output, count, kind, root, comm, stream),
                Operation::Barrier => collrsBarrier(comm, stream),
                Operation::SendRecv => {
                    let peer = |step| ((self.rank + step) % self.size) as c_int;
                    // The end of a group reports any error inside it.
                    check(collrsGroupStart())?;
                    collrsSend(input, count, kind, peer(1), comm, stream);
                    collrsRecv(output, count, kind, peer(self.size - 1), comm, stream);
                    collrsGroupEnd()
                }
            }
        })
    }

    /// The reduction of every rank's `value`.
    pub fn combine(&mut self, mut value: f64, op: ReduceOp) -> Result<f64, String> {
        let (place, kind) = ((&raw mut value).cast(), DataType::F64.code());
        // SAFETY: the handle is live, and `place` is one `f64`.
        check(unsafe {
            collrsAllReduce(place, place, 1, kind, op.code(), self.handle, null_mut())
        })?;
        Ok(value)
    }

    pub fn destroy(self) -> Result<(), String> {
        check(collrsCommDestroy(self.handle))
    }
}

fn check(result: collrsResult_t) -> Result<(), String> {
    if result == collrsResult_t::collrsSuccess {
        return Ok(());
    }
    // SAFETY: the text ends in a zero, and is copied before the next call.
    Err(unsafe { CStr::from_ptr(collrsGetLastError(null_mut())) }.to_string_lossy().into_owned())
}
