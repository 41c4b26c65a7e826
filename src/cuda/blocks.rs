//! A collective as its callers see it: which block of whose input bears on which of whose output.

use super::driver::sys::CUdeviceptr;
use crate::engine::Operation;
use crate::plan::Extent;
use crate::types::Collective;

/// Elements of one of the caller's buffers.
#[derive(Clone, Copy, Default)]
pub struct Block {
    pub address: CUdeviceptr,
    pub count: usize,
}

/// What `from` gives to `to`, in the input of `from`'s `operation`. Empty if it gives nothing.
pub fn given(operation: &Operation, from: usize, to: usize) -> Block {
    let index = if operation.collective.input_per_rank() { to } else { 0 };
    let extents = operation.varying.as_ref().map(|varying| &varying.input[..]);
    block(operation, (from, to), operation.input, extents, index)
}

/// Where that goes, in the output of `to`'s `operation`.
pub fn taken(operation: &Operation, from: usize, to: usize) -> Block {
    let index = if operation.collective.output_per_rank() { from } else { 0 };
    let extents = operation.varying.as_ref().map(|varying| &varying.output[..]);
    block(operation, (from, to), operation.output, extents, index)
}

fn block(
    operation: &Operation,
    (from, to): (usize, usize),
    buffer: *const u8,
    extents: Option<&[Extent]>,
    index: usize,
) -> Block {
    let Operation { collective, root, count, .. } = *operation;
    match collective {
        Collective::Broadcast | Collective::Scatter if from != root => Block::default(),
        Collective::Reduce | Collective::Gather if to != root => Block::default(),
        _ => {
            let even = Extent { offset: index * count, count };
            let Extent { offset, count } = extents.map_or(even, |extents| extents[index]);
            Block { address: (buffer.addr() + offset * operation.element_size()) as u64, count }
        }
    }
}
