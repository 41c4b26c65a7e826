//! Calls that a rank makes, with their results checked against a formula.

use super::comm;
use collrs::{Call, Communicator, Element, Group, ReduceOp, Result};
use serde::{Deserialize, Serialize};
use std::fmt::Debug;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Barrier,
    /// To or from the rank in `root`.
    Send,
    Receive,
    /// Each rank sends to the next, and receives from the one before.
    Shift,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Type {
    F32,
    I32,
    F64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Op {
    pub kind: Kind,
    pub count: usize,
    pub dtype: Type,
    /// The operator: the maximum, or else the sum.
    pub max: bool,
    pub root: usize,
}

/// Elements on each side of an output that no call may write.
const GUARD: usize = 1024;
const UNTOUCHED: u16 = u16::MAX;

impl Op {
    pub const BARRIER: Self = Self::new(Kind::Barrier, 0);
    pub const SMALL: Self = Self::new(Kind::AllReduce, 10);
    /// More than the staging and the sockets hold.
    pub const LARGE: Self = Self::new(Kind::AllReduce, 2 << 20);

    pub const fn new(kind: Kind, count: usize) -> Self {
        Self { kind, count, dtype: Type::F32, max: false, root: 0 }
    }

    pub const fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    pub fn on(self, comm: &Communicator) -> Result<()> {
        match self.dtype {
            Type::F32 => self.typed::<f32>(comm),
            Type::I32 => self.typed::<i32>(comm),
            Type::F64 => self.typed::<f64>(comm),
        }
    }

    fn typed<T: Element + From<u16> + PartialEq + Debug>(self, comm: &Communicator) -> Result<()> {
        use Kind::*;
        let (Self { kind, count, root, .. }, rank, size) = (self, comm.rank(), comm.size());
        let value = |rank: usize, index: usize| ((index + 31 * rank) % 251 + rank) as u16;
        let blocks = |many: &[Kind]| if many.contains(&kind) { size * count } else { count };
        let input: Vec<T> =
            (0..blocks(&[ReduceScatter, AllToAll])).map(|i| value(rank, i).into()).collect();
        let length = blocks(&[AllGather, AllToAll]);
        let mut guarded = vec![T::from(UNTOUCHED); length + 2 * GUARD];
        let output = &mut guarded[GUARD..][..length];
        let op = if self.max { ReduceOp::Max } else { ReduceOp::Sum };
        let before = (rank + size - 1) % size;
        if kind == Broadcast && rank == root {
            output.copy_from_slice(&input);
        }
        let result = match kind {
            AllReduce => comm.all_reduce(&input, output, op),
            Broadcast => comm.broadcast(output, root),
            Reduce => comm.reduce(&input, output, op, root),
            AllGather => comm.all_gather(&input, output),
            ReduceScatter => comm.reduce_scatter(&input, output, op),
            AllToAll => comm.all_to_all(&input, output),
            Barrier => comm.barrier(),
            Send => comm.send(&input, root),
            Receive => comm.recv(output, root),
            Shift => {
                let mut group = Group::new();
                group.add(comm, Call::send(&input, (rank + 1) % size))?;
                group.add(comm, Call::recv(output, before))?;
                group.run()
            }
        };
        let mut guards = guarded[..GUARD].iter().chain(&guarded[GUARD + length..]);
        assert!(
            guards.all(|guard| *guard == UNTOUCHED.into()),
            "{self:?} wrote outside its buffer"
        );
        result?;
        let reduce = |index: usize| {
            let values = (0..size).map(|rank| value(rank, index));
            if self.max { values.max().unwrap() } else { values.sum() }
        };
        let reduced: Vec<u16> = (0..251).map(reduce).collect();
        for (index, got) in guarded[GUARD..][..length].iter().enumerate() {
            let expected = match kind {
                Reduce if rank != root => UNTOUCHED,
                AllReduce | Reduce => reduced[index % 251],
                ReduceScatter => reduced[(rank * count + index) % 251],
                Broadcast | Receive => value(root, index),
                AllGather => value(index / count, index % count),
                AllToAll => value(index / count, rank * count + index % count),
                Shift => value(before, index),
                Barrier | Send => UNTOUCHED,
            };
            assert_eq!(*got, expected.into(), "element {index} of {self:?} on rank {rank}");
        }
        Ok(())
    }
}

pub fn perform(op: Op) -> Result<()> {
    op.on(&comm())
}

/// Makes the call again and again, until it fails.
pub fn repeat(op: Op) -> Result<()> {
    std::iter::repeat(op).try_for_each(perform)
}

pub fn exercise((): ()) -> Result<()> {
    use Kind::*;
    for count in [3, 40_001] {
        for kind in [AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, AllToAll, Shift] {
            perform(Op::new(kind, count).root(count % comm().size()))?;
        }
    }
    perform(Op::BARRIER)
}
