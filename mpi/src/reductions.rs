//! The collectives that reduce.

use crate::abi::{Count, Word};
use crate::blocks::Blocks;
use crate::call::{Call, INVALID, Outcome, Stop};
use crate::counts::Reason;
use crate::datatypes::{Class, Layout};
use crate::layer::Layer;
use crate::operators::{Op, Reduction, reduction};
use std::ffi::c_int;
use std::iter::{empty, once};

/// A type and an operator that we take.
pub struct Kind {
    layout: Layout,
    reduction: Reduction,
    class: Class,
    op: Op,
}

impl Kind {
    /// If not, [`Kind::of`] passes the call on.
    #[inline(always)]
    pub fn is_predefined(layer: &Layer, datatype: Word, op: Word) -> bool {
        let abi = &layer.mpi.abi;
        layer.operators.get(abi.handle(op)).is_some()
            && layer.datatypes.predefined.get(abi.handle(datatype)).is_some()
    }

    #[inline(always)]
    pub fn of(layer: &Layer, datatype: Word, op: Word) -> Outcome<Self> {
        let [datatype, op] = [datatype, op].map(|word| layer.mpi.abi.handle(word));
        let op = *layer.operators.get(op).ok_or(Stop::PassOn(Reason::Operator))?;
        let kind = || {
            let predefined = layer.datatypes.predefined.get(datatype)?;
            let (class, layout) = (predefined.class, predefined.layout(&layer.mpi, datatype)?);
            Some(Self { layout, reduction: reduction(op, class, layout.size)?, class, op })
        };
        kind().ok_or(Stop::PassOn(Reason::Type))
    }

    /// Takes the call, and gives collrs's type and operator.
    #[inline(always)]
    fn take(&self, call: &mut Call) -> Outcome<(c_int, c_int)> {
        // The MPI's bits may not be ours. Those of a sum or a product of two real numbers are.
        let is_needed = match self.class {
            Class::Float => call.state.size > 2 || !matches!(self.op, Op::Arithmetic(_)),
            class => class == Class::Complex,
        };
        let collrs = &call.layer.collrs;
        let formed = call.take(is_needed)?;
        match self.reduction {
            Reduction::BuiltIn { datatype, op } => Ok((datatype, op)),
            Reduction::Custom(combine) => {
                match formed.operator(collrs, combine, self.layout.size) {
                    Ok(op) => Ok((crate::collrs::U8, op)),
                    Err(text) => Err(call.fail(&text)),
                }
            }
        }
    }
}

/// A reduction to `root`, or without one, to all ranks.
#[inline(never)]
pub unsafe fn reduce<C: Count>(
    call: &mut Call,
    [send, receive, count]: [Word; 3],
    kind: &Kind,
    root: Option<Word>,
) -> Outcome {
    let root = root.map(|root| call.root(root)).transpose()?;
    let (count, receives) = (C::of(count), root.is_none_or(|(_, is_root)| is_root));
    let is_in_place = receives && call.is_in_place(send);
    let blocks = |buffer| Blocks::even(call, buffer, count, kind.layout, 1);
    let mut input = if is_in_place { Blocks::NONE } else { blocks(send)? };
    let mut output = if receives { blocks(receive)? } else { Blocks::NONE };
    let (datatype, op) = kind.take(call)?;
    // SAFETY: the arguments are the program's, and collrs gets the elements that they describe.
    unsafe {
        input.pack(call, once(0))?;
        output.pack(call, 0..is_in_place.into())?;
        let (to, count) = (output.start(), count as usize);
        let from = if is_in_place { to } else { input.start() };
        call.run(|collrs, comm| match root {
            None => (collrs.all_reduce)(from, to, count, datatype, op, comm, 0),
            Some((root, _)) => (collrs.reduce)(from, to, count, datatype, op, root, comm, 0),
        })?;
        output.unpack(call, once(0))
    }
}

/// `counts` is one count, or if it `varies`, the address of one for each rank.
#[inline(never)]
pub unsafe fn reduce_scatter<C: Count>(
    call: &mut Call,
    [send, receive, counts]: [Word; 3],
    kind: &Kind,
    varies: bool,
) -> Outcome {
    let (rank, size, width) = (call.state.rank, call.state.size, kind.layout.size);
    let count = |count: i64| usize::try_from(count).or(Err(INVALID));
    let mut each = Vec::new();
    let (own, before, total) = if varies {
        for other in 0..size {
            // SAFETY: the program's array has an element for each rank.
            each.push(count(if counts == 0 { -1 } else { unsafe { C::at(counts, other) } })?);
        }
        let sum = |part: &[usize]| part.iter().fold(0_usize, |sum, one| sum.saturating_add(*one));
        (each[rank], sum(&each[..rank]), sum(&each))
    } else {
        let own = count(C::of(counts))?;
        (own, own.saturating_mul(rank), own.saturating_mul(size))
    };
    let is_in_place = call.is_in_place(send);
    let send = if is_in_place { receive } else { send };
    let mut input = Blocks::even(call, send, total as i64, kind.layout, 1)?;
    let mut output = Blocks::even(call, receive, own as i64, kind.layout, 1)?;
    let (datatype, op) = kind.take(call)?;
    // SAFETY: the arguments are the program's, and collrs gets the elements that they describe.
    unsafe {
        input.pack(call, once(0))?;
        output.pack(call, empty())?;
        // In place, collrs leaves the result in this rank's block, and MPI at the buffer's start.
        let from = input.start();
        let to =
            if from == output.start() { from.wrapping_add(before * width) } else { output.start() };
        let (counts, offsets) = (each.as_ptr(), std::ptr::null());
        call.run(|collrs, comm| match varies {
            false => (collrs.reduce_scatter)(from, to, own, datatype, op, comm, 0),
            true => {
                (collrs.reduce_scatter_v)(from, counts, offsets, to, own, datatype, op, comm, 0)
            }
        })?;
        if to != output.start() && own > 0 {
            std::ptr::copy(to, output.start(), own * width);
        }
        output.unpack(call, once(0))
    }
}
