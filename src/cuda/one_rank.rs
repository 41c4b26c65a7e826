//! With one rank, nearly every call is a copy, which the stream makes by itself.
//!
//! The bridge takes the few calls that are more than that: a pre-multiplied sum, a reduction of
//! `bool` or `f8e5m2`, one with pageable memory or only pinned memory, and the rest of their group.

use super::blocks::{given, taken};
use super::context::Context;
use super::control_call::Outline;
use super::driver::sys::CUdeviceptr;
use super::memory::Memory;
use super::stream::Stream;
use crate::algorithms;
use crate::engine::{Executor, Operation, Work};
use crate::error::Result;
use crate::reduce::Operator;
use crate::types::{Collective, DataType};

/// One call's data.
pub struct DeviceCopy {
    into: CUdeviceptr,
    from: CUdeviceptr,
    bytes: usize,
}

/// A reduction turns every true into 1, and an infinity of eight bits into a number.
fn keeps_the_bits(operation: &Operation) -> bool {
    match operation.op {
        None | Some(Operator::Custom(_)) => true,
        Some(Operator::Builtin(_)) => !matches!(operation.dtype, DataType::Bool | DataType::F8E5M2),
        Some(Operator::PreMulSum { .. } | Operator::PreMulSumAt { .. }) => false,
    }
}

fn moves_nothing(operation: &Operation) -> bool {
    operation.is_empty() || operation.collective == Collective::Barrier
}

impl DeviceCopy {
    fn of(work: &Work) -> Option<Self> {
        match work {
            Work::Collective(operation) if moves_nothing(operation) => {
                Some(Self { into: 0, from: 0, bytes: 0 })
            }
            Work::Collective(operation) => {
                let (from, into) = (given(operation, 0, 0), taken(operation, 0, 0));
                let bytes = from.count * operation.element_size();
                let copy = Self { into: into.address, from: from.address, bytes };
                (from.count == into.count && keeps_the_bits(operation)).then_some(copy)
            }
            Work::Local(send, receive) => {
                let [from, into] = [send, receive].map(|end| end.data.addr() as u64);
                Some(Self { into, from, bytes: send.bytes })
            }
            _ => None,
        }
    }

    /// A copy with pageable memory would block, and so would one within the host.
    fn is_asynchronous(&self, context: &Context) -> Result<bool> {
        let kind = |address| Memory::at(context, address as usize, "a buffer at");
        let ends = [kind(self.from)?, kind(self.into)?];
        Ok(!ends.contains(&Memory::Pageable) && ends != [Memory::Pinned; 2])
    }

    /// # Safety
    /// The buffers stay valid until the stream has passed the copy.
    pub unsafe fn enqueue(&self, stream: Stream) -> Result<()> {
        // SAFETY: promised by the caller.
        unsafe { stream.copy(self.into, self.from, self.bytes) }
    }
}

/// The copies that do all of `works`, if there are such. The context must be entered.
pub fn copies(context: &Context, works: &[Work]) -> Result<Option<Vec<DeviceCopy>>> {
    let Some(mut copies) = works.iter().map(DeviceCopy::of).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    copies.retain(|copy| copy.bytes > 0 && copy.into != copy.from);
    for copy in &copies {
        if !copy.is_asynchronous(context)? {
            return Ok(None);
        }
    }
    Ok(Some(copies))
}

/// Counts the messages among `works`, and gives the work that numbers and counts the collectives.
pub fn record(executor: &Executor, works: Vec<Work>) -> Vec<Work> {
    let control_call = |work| match work {
        Work::Collective(operation) if !moves_nothing(&operation) => {
            let algorithm = algorithms::direct(operation.collective).name();
            Some(
                Outline::new(executor.member(), &operation, algorithm, Vec::new())
                    .control_call(None),
            )
        }
        Work::Local(send, receive) => {
            let (counters, bytes) = (executor.counters(), send.bytes as u64);
            // SAFETY: the receive has not finished.
            unsafe { receive.matched(0) };
            for received in [false, true] {
                counters.device_message(None, received, bytes, counters.now());
            }
            None
        }
        other => Some(other),
    };
    works.into_iter().filter_map(control_call).collect()
}
