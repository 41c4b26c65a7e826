//! Short ways for the commonest calls. Those that go to collrs as they are block, are on a
//! communicator that is taken, and have even blocks of a dense predefined type.
//!
//! Each function gives `None` for any other call, which [`crate::moves`] or [`crate::reductions`] then
//! looks at. Ranks may differ in which of the two they use, so both make the same call to collrs.

use crate::abi::{Count, Word};
use crate::call::{Call, Outcome};
use crate::collrs::U8;
use crate::communicators::Status;
use crate::layer::Layer;
use crate::operators::{Kind, Reduction};
use std::ffi::c_int;

/// The arguments on which it depends whether a call is taken.
pub enum Subject {
    /// The buffer, the count and the type of a block that this rank must describe, unless in place.
    Moves(Word, Word, Word),
    /// The count of a block, the type and the operator.
    Reduces(Word, Word, Word),
    Other,
}

/// Whether it is known at a glance that the call is passed on. If not, it may still be.
#[inline(always)]
pub unsafe fn is_passed_on<C: Count>(
    layer: &Layer,
    comm: Word,
    subject: Subject,
    blocks: bool,
) -> bool {
    let abi = &layer.mpi.abi;
    // SAFETY: this is a collective call on the communicator.
    let Some(state) = (unsafe { layer.communicators.known(abi.handle(comm)) }) else {
        return false;
    };
    let is_small = |number, size| count::<C>(number).is_some_and(|n| n * size < abi.small_request);
    match (&state.status, subject) {
        (Status::PassedOn(_), _) => true,
        (Status::New { .. }, _) if !blocks => true,
        (_, Subject::Moves(buffer, number, datatype)) if !blocks && buffer != abi.in_place => {
            layer.datatypes.dense_size(abi.handle(datatype)).is_some_and(|it| is_small(number, it))
        }
        (_, Subject::Reduces(number, datatype, op)) => {
            match layer.operators.known(abi.handle(datatype), abi.handle(op)) {
                Some(Some(Kind { layout, differs_from, .. })) => {
                    !blocks && state.size < *differs_from && is_small(number, layout.size)
                }
                known => known.is_some(),
            }
        }
        _ => false,
    }
}

/// The buffer, unless it is missing or says "in place".
#[inline(always)]
fn address(call: &Call, buffer: Word) -> Option<*mut u8> {
    (buffer != 0 && !call.is_in_place(buffer)).then_some(buffer as *mut u8)
}

/// A count that MPI allows, and that is too small to overflow.
#[inline(always)]
fn count<C: Count>(count: Word) -> Option<usize> {
    i32::try_from(C::of(count)).ok().and_then(|count| usize::try_from(count).ok())
}

/// The address and the bytes of the arguments `buffer, count, datatype`.
#[inline(always)]
fn block<C: Count>(call: &Call, [buffer, number, datatype]: [Word; 3]) -> Option<(*mut u8, usize)> {
    let size = call.layer.datatypes.dense_size(call.layer.mpi.abi.handle(datatype))?;
    Some((address(call, buffer)?, count::<C>(number)? * size))
}

/// The address of one more buffer, whose blocks must have these `bytes`.
#[inline(always)]
fn other<C: Count>(call: &Call, arguments: [Word; 3], bytes: usize) -> Option<*mut u8> {
    block::<C>(call, arguments).filter(|block| block.1 == bytes).map(|block| block.0)
}

/// collrs's type and operator.
#[inline(always)]
fn built_in(call: &Call, [datatype, op]: [Word; 2]) -> Option<(c_int, c_int)> {
    let abi = &call.layer.mpi.abi;
    match call.layer.operators.known(abi.handle(datatype), abi.handle(op))??.reduction {
        Reduction::BuiltIn { datatype, op } => Some((datatype, op)),
        Reduction::Custom(_) => None,
    }
}

#[inline(always)]
pub unsafe fn barrier(call: &mut Call) -> Option<Outcome> {
    // SAFETY: the handle is live.
    call.run_plain(|collrs, comm| unsafe { (collrs.barrier)(comm, 0) })
}

#[inline(always)]
pub unsafe fn bcast<C: Count>(call: &mut Call, buffer: [Word; 3], root: Word) -> Option<Outcome> {
    let ((data, bytes), (root, _)) = (block::<C>(call, buffer)?, call.root(root).ok()?);
    // SAFETY: collrs gets the bytes that the program's arguments describe.
    call.run_plain(|collrs, comm| unsafe { (collrs.bcast)(data, bytes, U8, root, comm, 0) })
}

/// A gather, or if it `scatters`, the reverse. Only the root has `all`.
#[inline(always)]
pub unsafe fn rooted<C: Count>(
    call: &mut Call,
    [own, all]: [[Word; 3]; 2],
    root: Word,
    scatters: bool,
) -> Option<Outcome> {
    let ((own, bytes), (root, is_root)) = (block::<C>(call, own)?, call.root(root).ok()?);
    let all = if is_root { other::<C>(call, all, bytes)? } else { std::ptr::null_mut() };
    // SAFETY: collrs gets the bytes that the program's arguments describe.
    call.run_plain(|collrs, comm| unsafe {
        match scatters {
            true => (collrs.scatter)(all, own, bytes, U8, root, comm, 0),
            false => (collrs.gather)(own, all, bytes, U8, root, comm, 0),
        }
    })
}

#[inline(always)]
pub unsafe fn allgather<C: Count>(
    call: &mut Call,
    [send, receive]: [[Word; 3]; 2],
) -> Option<Outcome> {
    let (to, bytes) = block::<C>(call, receive)?;
    let own = to.wrapping_add(call.state.rank * bytes);
    let from = if call.is_in_place(send[0]) { own } else { other::<C>(call, send, bytes)? };
    // SAFETY: collrs gets the bytes that the program's arguments describe.
    call.run_plain(|collrs, comm| unsafe { (collrs.all_gather)(from, to, bytes, U8, comm, 0) })
}

#[inline(always)]
pub unsafe fn alltoall<C: Count>(
    call: &mut Call,
    [send, receive]: [[Word; 3]; 2],
) -> Option<Outcome> {
    let (to, bytes) = block::<C>(call, receive)?;
    let from = if call.is_in_place(send[0]) { to } else { other::<C>(call, send, bytes)? };
    // SAFETY: collrs gets the bytes that the program's arguments describe.
    call.run_plain(|collrs, comm| unsafe { (collrs.all_to_all)(from, to, bytes, U8, comm, 0) })
}

/// A reduction to `root`, or without one, to all ranks.
#[inline(always)]
pub unsafe fn reduce<C: Count>(
    call: &mut Call,
    [send, receive, number]: [Word; 3],
    how: [Word; 2],
    root: Option<Word>,
) -> Option<Outcome> {
    let ((datatype, op), count) = (built_in(call, how)?, count::<C>(number)?);
    let root = root.map(|root| call.root(root)).transpose().ok()?;
    let receives = root.is_none_or(|(_, is_root)| is_root);
    let to = if receives { address(call, receive)? } else { std::ptr::null_mut() };
    let from = if receives && call.is_in_place(send) { to } else { address(call, send)? };
    // SAFETY: collrs gets the elements that the program's arguments describe.
    call.run_plain(|collrs, comm| unsafe {
        match root {
            None => (collrs.all_reduce)(from, to, count, datatype, op, comm, 0),
            Some((root, _)) => (collrs.reduce)(from, to, count, datatype, op, root, comm, 0),
        }
    })
}

#[inline(always)]
pub unsafe fn reduce_scatter<C: Count>(
    call: &mut Call,
    [send, receive, number]: [Word; 3],
    how: [Word; 2],
) -> Option<Outcome> {
    let ((datatype, op), count) = (built_in(call, how)?, count::<C>(number)?);
    let (from, to) = (address(call, send).filter(|_| send != receive)?, address(call, receive)?);
    // SAFETY: collrs gets the elements that the program's arguments describe.
    call.run_plain(|it, comm| unsafe {
        (it.reduce_scatter)(from, to, count, datatype, op, comm, 0)
    })
}
