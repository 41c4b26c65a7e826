//! One row of a benchmark: an operation, and the shape of its buffers.

use clap::ValueEnum;
use collrs::{DataType, ReduceOp};
use std::fmt;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Operation {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    /// Each rank sends to the next, and receives from the one before.
    SendRecv,
    Barrier,
    /// An all-to-all that is made of sends and receives.
    #[value(skip)]
    AllPairs,
}

use Operation::*;

impl Operation {
    pub fn is_rooted(self) -> bool {
        matches!(self, Broadcast | Reduce | Gather | Scatter)
    }

    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter)
    }

    pub fn input_per_rank(self) -> bool {
        matches!(self, ReduceScatter | AllToAll | AllPairs | Scatter)
    }

    pub fn output_per_rank(self) -> bool {
        matches!(self, AllGather | AllToAll | AllPairs | Gather)
    }

    /// Bus bandwidth over algorithm bandwidth, by NCCL's convention: how much of the larger buffer
    /// must cross a rank's link.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * others,
            AllGather | ReduceScatter | AllToAll | AllPairs | Gather | Scatter => others,
            Broadcast | Reduce | SendRecv | Barrier => 1.0,
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub operation: Operation,
    pub data_type: DataType,
    /// `Some` if the operation reduces.
    pub reduction: Option<ReduceOp>,
    /// Elements in a block: the count that the call takes.
    pub count: usize,
    pub ranks: usize,
    /// Whether the smaller buffer is this rank's block of the larger.
    pub in_place: bool,
}

impl Case {
    /// The largest case whose larger buffer fits in `size` bytes, with one element a block at least.
    pub fn new(
        operation: Operation,
        data_type: DataType,
        reduction: ReduceOp,
        size: usize,
        ranks: usize,
    ) -> Self {
        let reduction = operation.reduces().then_some(reduction);
        let unit = Self { operation, data_type, reduction, count: 1, ranks, in_place: false };
        match operation {
            Barrier => Self { data_type: DataType::U8, count: 0, ..unit },
            _ => Self { count: (size / unit.size()).max(1), ..unit },
        }
    }

    /// The same in place, if the operation allows that.
    pub fn in_place(self) -> Self {
        Self {
            in_place: !matches!(self.operation, AllToAll | AllPairs | SendRecv | Barrier),
            ..self
        }
    }

    /// Bytes in a block.
    pub fn block(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// Bytes in the larger buffer.
    pub fn size(&self) -> usize {
        let per_rank = self.operation.input_per_rank() || self.operation.output_per_rank();
        self.block() * if per_rank { self.ranks } else { 1 }
    }

    /// The bytes of its buffer that `rank`'s input takes.
    pub fn input(&self, rank: usize) -> Range<usize> {
        self.span(self.operation.input_per_rank(), rank)
    }

    /// The bytes of its buffer that `rank`'s output takes.
    pub fn output(&self, rank: usize) -> Range<usize> {
        self.span(self.operation.output_per_rank(), rank)
    }

    fn span(&self, per_rank: bool, rank: usize) -> Range<usize> {
        let block = self.block();
        match per_rank {
            true => 0..self.size(),
            false if self.in_place && self.size() > block => rank * block..(rank + 1) * block,
            false => 0..block,
        }
    }
}
