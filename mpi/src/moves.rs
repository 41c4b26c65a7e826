//! The collectives that only move data.

use crate::abi::{Count, Word};
use crate::blocks::{ALL, Blocks};
use crate::call::{Call, Outcome};
use crate::collrs::U8;

/// The arguments that describe a buffer with a block for each rank.
#[derive(Clone, Copy)]
pub enum PerRank {
    /// The buffer, the count and the type.
    Even([Word; 3]),
    /// The buffer, the counts, the displacements and the type.
    Varying([Word; 4]),
}

impl PerRank {
    #[inline(always)]
    unsafe fn blocks<C: Count>(self, call: &Call) -> Outcome<Blocks> {
        // SAFETY: the arguments are the program's.
        unsafe {
            match self {
                Self::Even(arguments) => Blocks::of::<C>(call, arguments, call.state.size),
                Self::Varying(arguments) => Blocks::varying::<C>(call, arguments),
            }
        }
    }

    #[inline(always)]
    fn buffer(self) -> Word {
        let (Self::Even([buffer, ..]) | Self::Varying([buffer, ..])) = self;
        buffer
    }

    #[inline(always)]
    fn is_even(self) -> bool {
        matches!(self, Self::Even(_))
    }
}

/// A rank's block to itself has two descriptions, which collrs sees only one of.
#[inline(always)]
fn check_own(call: &mut Call, sent: usize, received: usize) -> Outcome {
    #[cold]
    fn refuse(call: &mut Call, sent: usize, received: usize) -> Outcome {
        let rank = call.state.rank;
        Err(call.fail(&format!("rank {rank} sends itself {sent} bytes, but expects {received}")))
    }
    if sent == received { Ok(()) } else { refuse(call, sent, received) }
}

#[inline(never)]
pub unsafe fn barrier(call: &mut Call) -> Outcome {
    // SAFETY: the handle is live.
    unsafe { call.run(Blocks::NONE, Blocks::NONE, |collrs, comm| (collrs.barrier)(comm, 0)) }
}

#[inline(never)]
pub unsafe fn bcast<C: Count>(call: &mut Call, buffer: [Word; 3], root: Word) -> Outcome {
    let (root, is_root) = call.root(root)?;
    // SAFETY: the arguments are the program's, and collrs gets the bytes that they describe.
    unsafe {
        let mut data = Blocks::of::<C>(call, buffer, 1)?;
        call.take(data.bytes(), false)?;
        data.pack(call, 0..is_root.into())?;
        let (start, bytes) = (data.start(), data.bytes());
        let (input, output) = if is_root { (data, Blocks::NONE) } else { (Blocks::NONE, data) };
        call.run(input, output, |collrs, comm| (collrs.bcast)(start, bytes, U8, root, comm, 0))
    }
}

/// A gather to `root`, or without one, to all ranks.
#[inline(never)]
pub unsafe fn gather<C: Count>(
    call: &mut Call,
    send: [Word; 3],
    receive: PerRank,
    root: Option<Word>,
) -> Outcome {
    let root = root.map(|root| call.root(root)).transpose()?;
    let (rank, receives) = (call.state.rank, root.is_none_or(|(_, is_root)| is_root));
    let is_in_place = receives && call.is_in_place(send[0]);
    // SAFETY: the arguments are the program's, and collrs gets the bytes that they describe.
    unsafe {
        let mut own = if is_in_place { Blocks::NONE } else { Blocks::of::<C>(call, send, 1)? };
        let mut all = if receives { receive.blocks::<C>(call)? } else { Blocks::NONE };
        call.take(own.bytes().max(all.bytes()), false)?;
        let is_even = receive.is_even() || (root.is_none() && all.make_even());
        own.pack(call, ALL)?;
        all.pack(call, rank..rank + usize::from(is_in_place))?;
        let (from, bytes) = if is_in_place { all.block(rank) } else { own.block(0) };
        if receives {
            check_own(call, bytes, all.block(rank).1)?;
        }
        let (to, (counts, offsets)) = (all.start(), all.arrays());
        call.run(own, all, |collrs, comm| match (root, is_even) {
            (None, true) => (collrs.all_gather)(from, to, bytes, U8, comm, 0),
            (None, false) => (collrs.all_gather_v)(from, bytes, to, counts, offsets, U8, comm, 0),
            (Some((root, _)), true) => (collrs.gather)(from, to, bytes, U8, root, comm, 0),
            (Some((root, _)), false) => {
                (collrs.gather_v)(from, bytes, to, counts, offsets, U8, root, comm, 0)
            }
        })
    }
}

#[inline(never)]
pub unsafe fn scatter<C: Count>(
    call: &mut Call,
    send: PerRank,
    receive: [Word; 3],
    root: Word,
) -> Outcome {
    let ((root, is_root), rank) = (call.root(root)?, call.state.rank);
    let is_in_place = is_root && call.is_in_place(receive[0]);
    // SAFETY: the arguments are the program's, and collrs gets the bytes that they describe.
    unsafe {
        let mut all = if is_root { send.blocks::<C>(call)? } else { Blocks::NONE };
        let mut own = if is_in_place { Blocks::NONE } else { Blocks::of::<C>(call, receive, 1)? };
        call.take(own.bytes().max(all.bytes()), false)?;
        all.pack(call, ALL)?;
        own.pack(call, 0..0)?;
        let (to, bytes) = if is_in_place { all.block(rank) } else { own.block(0) };
        if is_root {
            check_own(call, all.block(rank).1, bytes)?;
        }
        let (from, (counts, offsets)) = (all.start(), all.arrays());
        call.run(all, own, |collrs, comm| match send.is_even() {
            true => (collrs.scatter)(from, to, bytes, U8, root, comm, 0),
            false => (collrs.scatter_v)(from, counts, offsets, to, bytes, U8, root, comm, 0),
        })
    }
}

#[inline(never)]
pub unsafe fn alltoall<C: Count>(call: &mut Call, send: PerRank, receive: PerRank) -> Outcome {
    let (rank, is_in_place) = (call.state.rank, call.is_in_place(send.buffer()));
    // SAFETY: the arguments are the program's, and collrs gets the bytes that they describe.
    unsafe {
        let mut sent = if is_in_place { Blocks::NONE } else { send.blocks::<C>(call)? };
        let mut received = receive.blocks::<C>(call)?;
        call.take(received.bytes(), false)?;
        sent.pack(call, ALL)?;
        received.pack(call, if is_in_place { ALL } else { 0..0 })?;
        let source = if is_in_place { &received } else { &sent };
        check_own(call, source.block(rank).1, received.block(rank).1)?;
        let (from, to, bytes) = (source.start(), received.start(), source.bytes());
        let (a, b) = (source.arrays(), received.arrays());
        call.run(sent, received, |collrs, comm| match receive.is_even() {
            true => (collrs.all_to_all)(from, to, bytes, U8, comm, 0),
            false => (collrs.all_to_all_v)(from, a.0, a.1, to, b.0, b.1, U8, comm, 0),
        })
    }
}
