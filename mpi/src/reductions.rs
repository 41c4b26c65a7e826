//! The collectives that reduce.

use crate::abi::{Count, Word};
use crate::blocks::{ALL, Blocks};
use crate::call::{Call, INVALID, Outcome, Stop};
use crate::collrs::U8;
use crate::operators::{Kind, Reduction};
use std::ffi::c_int;

#[inline(always)]
fn kind(call: &Call, [datatype, op]: [Word; 2]) -> Outcome<&'static Kind> {
    let (layer, abi) = (call.layer, &call.layer.mpi.abi);
    let known = (&layer.mpi, &layer.datatypes);
    layer.operators.kind(known, abi.handle(datatype), abi.handle(op)).map_err(Stop::PassOn)
}

/// Takes the call, and gives collrs's type and operator.
#[inline(always)]
fn take(call: &mut Call, kind: &Kind, count: usize) -> Outcome<(c_int, c_int)> {
    let collrs = &call.layer.collrs;
    let formed = call.take(count * kind.layout.size, call.state.size >= kind.differs_from)?;
    match kind.reduction {
        Reduction::BuiltIn { datatype, op } => Ok((datatype, op)),
        Reduction::Custom(combine) => match formed.operator(collrs, combine, kind.layout.size) {
            Ok(op) => Ok((U8, op)),
            Err(text) => Err(call.fail(&text)),
        },
    }
}

/// A reduction to `root`, or without one, to all ranks.
#[inline(never)]
pub unsafe fn reduce<C: Count>(
    call: &mut Call,
    [send, receive, count]: [Word; 3],
    how: [Word; 2],
    root: Option<Word>,
) -> Outcome {
    let kind = kind(call, how)?;
    let root = root.map(|root| call.root(root)).transpose()?;
    let (count, receives) = (C::of(count), root.is_none_or(|(_, is_root)| is_root));
    let is_in_place = receives && call.is_in_place(send);
    let (mut input, mut output) = (Blocks::NONE, Blocks::NONE);
    if !is_in_place {
        input = Blocks::even(call, send, count, kind.layout, 1)?;
    }
    if receives {
        output = Blocks::even(call, receive, count, kind.layout, 1)?;
    }
    let (datatype, op) = take(call, kind, count as usize)?;
    // SAFETY: the arguments are the program's, and collrs gets the elements that they describe.
    unsafe {
        input.pack(call, ALL)?;
        output.pack(call, 0..is_in_place.into())?;
        let (to, count) = (output.start(), count as usize);
        let from = if is_in_place { to } else { input.start() };
        call.run(input, output, |collrs, comm| match root {
            None => (collrs.all_reduce)(from, to, count, datatype, op, comm, 0),
            Some((root, _)) => (collrs.reduce)(from, to, count, datatype, op, root, comm, 0),
        })
    }
}

/// `counts` is one count, or if it `varies`, the address of one for each rank.
#[inline(never)]
pub unsafe fn reduce_scatter<C: Count>(
    call: &mut Call,
    [send, receive, counts]: [Word; 3],
    how: [Word; 2],
    varies: bool,
) -> Outcome {
    let kind = kind(call, how)?;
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
    let (datatype, op) = take(call, kind, own)?;
    // SAFETY: the arguments are the program's, and collrs gets the elements that they describe.
    unsafe {
        input.pack(call, ALL)?;
        output.pack(call, 0..0)?;
        // In place, collrs leaves the result in this rank's block, and MPI at the buffer's start.
        let from = input.start();
        if from == output.start() && before > 0 {
            output = output.left_at(from as Word + before * width);
        }
        let to = output.start();
        let varies = each.iter().any(|&count| count != own);
        let (counts, offsets) = (each.as_ptr(), std::ptr::null());
        call.run(input, output, |collrs, comm| match varies {
            false => (collrs.reduce_scatter)(from, to, own, datatype, op, comm, 0),
            true => {
                (collrs.reduce_scatter_v)(from, counts, offsets, to, own, datatype, op, comm, 0)
            }
        })
    }
}
