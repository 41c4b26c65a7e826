//! A whole collective as kernels over all ranks' own buffers, with nothing staged.

use crate::cuda::blocks::{Block, given, taken};
use crate::cuda::kernels::{Copies, Fold, Kernels, Source};
use crate::cuda::stream::Stream;
use crate::engine::Operation;
use crate::error::Result;
use crate::types::Collective;

/// Whether the ranks' `calls` are the same collective.
pub fn agree(calls: &[&Operation]) -> bool {
    let fingerprint = calls[0].fingerprint();
    let fit = |from: usize, to: usize| {
        given(calls[from], from, to).count == taken(calls[to], from, to).count
    };
    let ranks = || 0..calls.len();
    calls.iter().all(|call| call.fingerprint().matches(fingerprint))
        && (calls[0].varying.is_none() || ranks().all(|from| ranks().all(|to| fit(from, to))))
}

/// # Safety
/// The `calls` [`agree`], and their buffers stay valid until `stream` has passed the kernels.
pub unsafe fn collective(kernels: &Kernels, stream: Stream, calls: &[&Operation]) -> Result<()> {
    let Operation { collective, dtype, ref op, .. } = *calls[0];
    let ranks = calls.len();
    let Some(op) = op else {
        // SAFETY: the caller's promise.
        return unsafe { kernels.copy(stream, &copies(calls)) };
    };
    let everyone = Vec::from_iter(0..ranks);
    // The ranks that get the same result.
    for takers in everyone.chunks(if collective == Collective::AllReduce { ranks } else { 1 }) {
        let source = |(from, call): (usize, &&'_ Operation)| given(call, from, takers[0]).address;
        let addresses = calls.iter().enumerate().map(source);
        let sources = addresses.zip(calls);
        let sources = sources.map(|(address, call)| Source { address, leaf_of: call.op.as_ref() });
        let sources = &Vec::from_iter(sources);
        let targets = &Vec::from_iter(takers.iter().map(|&to| taken(calls[to], 0, to).address));
        let count = taken(calls[takers[0]], 0, takers[0]).count;
        let fold = Fold { op, dtype, ranks, count, sources, targets, into_partial: false };
        // SAFETY: the caller's promise. In place, a target is exactly its own rank's source.
        unsafe { kernels.fold(stream, &fold) }?;
    }
    Ok(())
}

fn copies(calls: &[&Operation]) -> Copies {
    let (collective, width) = (calls[0].collective, calls[0].element_size());
    let ends = |from: usize, to: usize| (given(calls[from], from, to), taken(calls[to], from, to));
    let (ranks, mut copies) = (0..calls.len(), Copies::default());
    for from in ranks.clone() {
        let blocks = ranks.clone().map(|to| ends(from, to));
        if !collective.input_per_rank() {
            let (sources, targets): (Vec<_>, Vec<_>) =
                blocks.filter(|(source, _)| source.count > 0).unzip();
            if let Some(Block { address, count }) = sources.first() {
                copies.add(*address, targets.iter().map(|block| block.address), count * width);
            }
            continue;
        }
        for (to, (source, target)) in blocks.enumerate() {
            let (back, home) = ends(to, from);
            let crosses = from != to
                && source.count > 0
                && back.count > 0
                && (target.address == back.address || home.address == source.address);
            // In place, a block arrives where its counterpart lies, so one thread moves both.
            if !crosses {
                copies.add(source.address, [target.address], source.count * width);
            } else if from < to {
                let pairs = [(source.address, target.address), (back.address, home.address)];
                copies.exchange(pairs, source.count * width);
            }
        }
    }
    copies
}
