//! Reductions and copies on the device, with the host's tree and bits. The source is beside this.
//!
//! There is a reduction for each type, with the operator as an argument, and one copy. They use no
//! stack, local or shared memory. Buffers that are aligned alike move 16 bytes at a time, or 8 for
//! the 8-bit floats. Other buffers, and reductions of more than eight operands, go an element at a
//! time. A launch has as many blocks as it has work for, up to `COLLRS_CUDA_GRID`, and a whole
//! number of clusters.
//!
//! `make ptx` regenerates `kernels.ptx` with the pinned NVRTC wheel. `make test-cuda` fails if that
//! file is stale, or if `ptxas` gives a kernel a stack or a spill. It also compares every type,
//! operator and conversion with the host's reducer, under ASan and UBSan too. That runs the source
//! compiled for the host: only the GPU check runs the PTX.

mod arguments;
mod module;

pub use arguments::MOST_OPERANDS;

use super::context::Context;
use super::driver::sys::{self, CUdevice_attribute, CUdeviceptr, CUfunction};
use super::stream::Stream;
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::reduce::Operator;
use crate::types::{DataType, ReduceOp};
use arguments::{Combine, MOST_COPIES, MOST_MOVES, Move, Moves};
use bytemuck::Zeroable;
use module::Module;
use std::ptr::null_mut;
use std::sync::Arc;

/// The kernels are compiled for blocks of at most this many threads.
const THREADS: usize = 256;
/// Four or six blocks fit on a multiprocessor, by the kernel; this many leaves no ragged last wave.
const BLOCKS_PER_MULTIPROCESSOR: usize = 12;
/// The bytes that a thread handles in one turn of a fold's loop, and of a copy's.
const FOLD_BYTES: usize = 16;
const COPY_BYTES: usize = 64;

/// One operand of a fold.
pub struct Source<'a> {
    pub address: CUdeviceptr,
    /// For a leaf, the operator of the rank that gives it, which may scale it. A partial has none.
    pub leaf_of: Option<&'a Operator>,
}

/// As [`Reducer::fold`](crate::reduce::Reducer::fold), with several targets.
pub struct Fold<'a> {
    pub op: &'a Operator,
    pub dtype: DataType,
    pub ranks: usize,
    pub count: usize,
    pub sources: &'a [Source<'a>],
    pub targets: &'a [CUdeviceptr],
    pub into_partial: bool,
}

/// Copies that may run at once: none touches what another writes.
#[derive(Default)]
pub struct Copies(Vec<Move>);

impl Copies {
    /// A target that is `from` itself is left out.
    pub fn add(
        &mut self,
        from: CUdeviceptr,
        targets: impl IntoIterator<Item = CUdeviceptr>,
        bytes: usize,
    ) {
        let targets = Vec::from_iter(targets.into_iter().filter(|to| *to != from && bytes > 0));
        for targets in targets.chunks(MOST_COPIES) {
            let (bytes, count) = (bytes as u64, targets.len());
            let mut step = Move { bytes, from, targets: count as u64, ..Move::default() };
            step.target[..count].copy_from_slice(targets);
            self.0.push(step);
        }
    }

    /// Two copies, as (from, into), of which each may overwrite the other's source.
    pub fn exchange(&mut self, [first, second]: [(CUdeviceptr, CUdeviceptr); 2], bytes: usize) {
        let (bytes, from, other) = (bytes as u64, first.0, second.0);
        let mut step = Move { bytes, from, other, targets: 2, ..Move::default() };
        step.target[..2].copy_from_slice(&[first.1, second.1]);
        self.0.extend((bytes > 0).then_some(step));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The kernels of a context, and how one communicator launches them. The context must be entered.
pub struct Kernels {
    module: Arc<Module>,
    most_blocks: usize,
    cluster: usize,
}

impl Kernels {
    /// If not, to make them can wait for all the context's work.
    pub fn are_loaded(context: &Context) -> bool {
        Module::is_loaded(context)
    }

    pub fn new(context: &Arc<Context>, settings: &Settings) -> Result<Self> {
        use CUdevice_attribute::*;
        let multiprocessors = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let mut cluster = settings.cuda_cluster;
        if cluster > 1 && context.attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? == 0 {
            emit!(Info, "CUDA device {} has no clusters, so kernels use none", context.device);
            cluster = 1;
        }
        let most_blocks = settings.cuda_grid.unwrap_or(multiprocessors * BLOCKS_PER_MULTIPROCESSOR);
        Ok(Self { module: Module::of(context)?, most_blocks, cluster })
    }

    /// # Safety
    /// As for [`Reducer::fold`](crate::reduce::Reducer::fold), until `stream` has passed the
    /// kernel. There are 1 to [`MOST_OPERANDS`] sources, and as many targets at most.
    pub unsafe fn fold(&self, stream: Stream, fold: &Fold) -> Result<()> {
        if fold.count == 0 {
            return Ok(());
        }
        let averages = matches!(fold.op, Operator::Builtin(ReduceOp::Avg));
        let mut argument = arguments::Fold {
            count: fold.count as u64,
            sources: fold.sources.len() as u32,
            targets: fold.targets.len() as u32,
            combine: combine(fold.op)? as u32,
            divisor: if averages { fold.ranks as u32 } else { 1 },
            into_partial: fold.into_partial.into(),
            ..Zeroable::zeroed()
        };
        argument.target[..fold.targets.len()].copy_from_slice(fold.targets);
        for (index, source) in fold.sources.iter().enumerate() {
            argument.source[index] = source.address;
            match source.leaf_of {
                None => argument.partial |= 1 << index,
                Some(Operator::PreMulSum { scalar, .. }) => {
                    argument.scaled |= 1 << index;
                    argument.scalar[index] = bytemuck::cast(*scalar);
                }
                Some(Operator::PreMulSumAt { address, .. }) => {
                    argument.scaled |= 1 << index;
                    argument.indirect |= 1 << index;
                    argument.scalar[index][0] = *address as u64;
                }
                Some(_) => {}
            }
        }
        let turns = (fold.count * fold.dtype.size()).div_ceil(FOLD_BYTES);
        // SAFETY: this is the kernel's parameter, and the caller answers for its addresses.
        unsafe { self.launch(stream, self.module.fold(fold.dtype), turns, 1, &mut argument) }
    }

    /// # Safety
    /// The memory stays valid until `stream` has passed the kernels.
    pub unsafe fn copy(&self, stream: Stream, copies: &Copies) -> Result<()> {
        copies.0.chunks(MOST_MOVES).try_for_each(|moves| {
            let mut argument = Moves::default();
            argument[..moves.len()].copy_from_slice(moves);
            let longest = moves.iter().map(|step| step.bytes as usize).max().unwrap_or(0);
            let turns = longest.div_ceil(COPY_BYTES);
            // SAFETY: this is the kernel's parameter, and the caller answers for its addresses.
            unsafe { self.launch(stream, self.module.copy(), turns, moves.len(), &mut argument) }
        })
    }

    /// Launches `rows` rows of blocks, each of which has work for `turns` turns of one thread.
    unsafe fn launch<T>(
        &self,
        stream: Stream,
        function: CUfunction,
        turns: usize,
        rows: usize,
        argument: &mut T,
    ) -> Result<()> {
        let most_clusters = (self.most_blocks / rows / self.cluster).max(1);
        let clusters = turns.div_ceil(THREADS * self.cluster).min(most_clusters);
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        attribute.value.clusterDim.x = self.cluster as u32;
        (attribute.value.clusterDim.y, attribute.value.clusterDim.z) = (1, 1);
        let config = sys::CUlaunchConfig {
            gridDimX: (clusters * self.cluster) as u32,
            gridDimY: rows as u32,
            gridDimZ: 1,
            blockDimX: THREADS as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream.handle,
            attrs: &mut attribute,
            numAttrs: u32::from(self.cluster > 1),
        };
        let mut parameters = [std::ptr::from_mut(argument).cast()];
        // SAFETY: the driver copies the parameter before it returns.
        unsafe {
            stream.driver.launch_kernel(&config, function, parameters.as_mut_ptr(), null_mut())
        }
        .check()
    }
}

fn combine(op: &Operator) -> Result<Combine> {
    Ok(match op {
        Operator::Builtin(ReduceOp::Prod) => Combine::Multiply,
        Operator::Builtin(ReduceOp::Max) => Combine::Greatest,
        Operator::Builtin(ReduceOp::Min) => Combine::Least,
        Operator::Builtin(ReduceOp::BitAnd) => Combine::BitAnd,
        Operator::Builtin(ReduceOp::BitOr) => Combine::BitOr,
        Operator::Builtin(ReduceOp::BitXor) => Combine::BitXor,
        Operator::Builtin(ReduceOp::Sum | ReduceOp::Avg)
        | Operator::PreMulSum { .. }
        | Operator::PreMulSumAt { .. } => Combine::Add,
        Operator::Custom(_) => return Err(Error::internal("a custom operator has no kernel")),
    })
}
