//! The sparse all-to-all.
//!
//! One small allreduce shows that the ranks' lists agree, and that no message is too long. The rest
//! is between neighbours: how many messages, their lengths, and then the messages, in *waves* that
//! bound the work of one operation. Only lists that disagree cost a message to every rank.

use super::blobs::{Blobs, Bytes, Sink, zeroed};
use super::bytes::{deliver, fingerprint};
use super::call::{Call, Prepare, Site, index};
use super::check::{rank_below, refuse};
use super::survey::{Survey, preliminary};
use crate::algorithms::sparse::exchange;
use crate::engine::{Chain, Operation, Touch, Work};
use crate::error::{Error, Fault, Result};
use crate::plan::{Extent, Varying};
use crate::types::{Collective, DataType, ReduceOp, Routine};
use crate::wire::Fingerprint;
use std::collections::HashSet;
use std::ops::Range;

const ROUTINE: Routine = Routine::SparseAllToAll;
/// The most messages from one rank to another in a wave.
const WAVE: usize = 32;

struct SparseCall {
    /// Each destination, with how many of the messages are for it.
    destinations: Vec<(i64, usize)>,
    messages: Vec<Bytes>,
    sources: Vec<i64>,
    sink: Sink,
}

/// A list of neighbours, with the messages between them and this rank.
#[derive(Default)]
struct Neighbours {
    ranks: Vec<usize>,
    /// By neighbour.
    counts: Vec<u64>,
    /// By message, with each neighbour's together.
    lengths: Vec<u64>,
    /// Each neighbour that has messages left, with their numbers.
    pending: Vec<(usize, Range<usize>)>,
}

#[derive(Clone, Copy)]
enum Stage {
    Survey,
    Counts,
    Lengths,
    Allocation,
    Waves,
    /// The lists disagree, and each rank has told each other whether it is a destination.
    Claims,
    Verdict,
}

struct Sparse {
    stage: Stage,
    site: Site,
    survey: Survey,
    messages: Vec<Bytes>,
    outgoing: Neighbours,
    incoming: Neighbours,
    /// By rank: whether it is a destination here; then, whether this rank is one there.
    claims: Vec<u8>,
    /// The first pair of ranks that disagree: the sender, the receiver, and who lists the other.
    dispute: u64,
    sink: Option<Sink>,
    result: Blobs,
}

/// A number for the edge between two ranks, such that different sets of edges have different sums,
/// but for a chance of 2^-64. This is SplitMix64's output function.
fn checksum(from: usize, to: usize) -> u64 {
    let mut x = ((from as u64) << 32 | to as u64).wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

impl Neighbours {
    fn checked(listed: impl Iterator<Item = i64>, site: Site, name: &str) -> Result<Self> {
        let (call, mut seen) = (ROUTINE.name(), HashSet::new());
        let check = |peer| match rank_below(site.ranks, peer, call, name)? {
            peer if seen.insert(peer) => Ok(peer),
            peer => Err(refuse(call, format_args!("rank {peer} is listed twice as {name}"))),
        };
        Ok(Self { ranks: listed.map(check).collect::<Result<_>>()?, ..Self::default() })
    }

    /// Numbers the messages, once their counts are known, and gives the total.
    fn number(&mut self) -> usize {
        let mut end = 0_usize;
        for (&rank, &count) in self.ranks.iter().zip(&self.counts).filter(|(_, count)| **count > 0)
        {
            let start = end;
            end = end.saturating_add(count.try_into().unwrap_or(usize::MAX));
            self.pending.push((rank, start..end));
        }
        end
    }

    fn count_blocks(&self) -> Blocks {
        self.ranks
            .iter()
            .zip((0..).map(|offset| Extent { offset, count: 1 }))
            .map(|(rank, block)| (*rank, block))
            .unzip()
    }

    fn length_blocks(&self) -> Blocks {
        let block = |numbers: &Range<usize>| Extent { offset: numbers.start, count: numbers.len() };
        self.pending.iter().map(|(rank, numbers)| (*rank, block(numbers))).unzip()
    }

    /// Takes the next wave. Both ends leave out the empty messages.
    fn wave(&mut self, place: impl Fn(usize) -> Extent) -> Blocks {
        let mut blocks = Blocks::default();
        self.pending.retain_mut(|(rank, numbers)| {
            let places = numbers.by_ref().map(&place).filter(|place| place.count > 0);
            blocks.extend(places.take(WAVE).map(|place| (*rank, place)));
            numbers.start < numbers.end
        });
        blocks
    }
}

/// For each block of a stage, the neighbour and the place.
type Blocks = (Vec<usize>, Vec<Extent>);

impl Prepare for SparseCall {
    fn prepare(self: Box<Self>, site: Site) -> Result<Work> {
        let Self { destinations, messages, sources, sink } = *self;
        let listed = destinations.iter().map(|destination| destination.0);
        let mut outgoing = Neighbours::checked(listed, site, "a destination")?;
        let incoming = Neighbours::checked(sources.into_iter(), site, "a source")?;
        for (number, message) in messages.iter().enumerate() {
            message.check(ROUTINE.name(), format_args!("message {number}"))?;
        }
        outgoing.counts = destinations.iter().map(|destination| destination.1 as u64).collect();
        outgoing.lengths = messages.iter().map(|message| message.len as u64).collect();
        outgoing.number();
        let sent = outgoing.ranks.iter().map(|&to| checksum(site.rank, to));
        let expected = incoming.ranks.iter().map(|&from| checksum(from, site.rank).wrapping_neg());
        let balance = sent.chain(expected).fold(0, u64::wrapping_add);
        let longest = messages.iter().map(|message| message.len).max().unwrap_or(0);
        Ok(Work::Chain(Box::new(Sparse {
            stage: Stage::Survey,
            site,
            survey: Survey::new(site, longest, balance),
            messages,
            outgoing,
            incoming,
            claims: Vec::new(),
            dispute: u64::MAX,
            sink: Some(sink),
            result: Blobs::new(),
        })))
    }
}

impl Sparse {
    fn blocks(&self, (to, input): Blocks, (from, output): Blocks) -> Option<Box<Varying>> {
        let schedule = Some(exchange(self.site.rank, &to, &from));
        Some(Box::new(Varying::new(input, output, schedule)))
    }

    fn counts(&mut self) -> Operation {
        self.incoming.counts = vec![0; self.incoming.ranks.len()];
        Operation {
            input: self.outgoing.counts.as_ptr().cast(),
            output: self.incoming.counts.as_mut_ptr().cast(),
            dtype: DataType::U64,
            varying: self.blocks(self.outgoing.count_blocks(), self.incoming.count_blocks()),
            ..preliminary(ROUTINE, Collective::AllToAll)
        }
    }

    fn lengths(&mut self) -> Result<Operation> {
        self.incoming.lengths = zeroed(self.incoming.number())?;
        Ok(Operation {
            input: self.outgoing.lengths.as_ptr().cast(),
            output: self.incoming.lengths.as_mut_ptr().cast(),
            dtype: DataType::U64,
            varying: self.blocks(self.outgoing.length_blocks(), self.incoming.length_blocks()),
            ..preliminary(ROUTINE, Collective::AllToAll)
        })
    }

    fn allocate(&mut self) -> Result<()> {
        let Neighbours { pending, lengths, .. } = &self.incoming;
        let blobs = pending.iter().flat_map(|(rank, numbers)| {
            lengths[numbers.clone()].iter().map(|length| (*rank, *length))
        });
        let longest = self.survey.longest()?;
        if let Some((rank, length)) = blobs.clone().find(|(_, length)| *length > longest) {
            let text = format!("rank {rank} announced {length} bytes, after at most {longest}");
            return Err(Error::remote(text).with_fault(Fault::Broken, vec![rank]));
        }
        self.result = Blobs::allocate(lengths.len(), blobs)?;
        Ok(())
    }

    fn wave(&mut self) -> Result<Option<Operation>> {
        if self.outgoing.pending.is_empty() && self.incoming.pending.is_empty() {
            return deliver(&mut self.sink, &mut self.result);
        }
        // The messages lie anywhere, so the input is all of memory.
        let sent = self.outgoing.wave(|number| {
            let Bytes { start, len } = self.messages[number];
            Extent { offset: start.expose_provenance(), count: len }
        });
        let received = self.incoming.wave(|number| self.result.extent(number));
        Ok(Some(Operation {
            routine: ROUTINE,
            input: std::ptr::with_exposed_provenance(0),
            output: self.result.start(),
            varying: self.blocks(sent, received),
            ..Operation::bytes(Collective::AllToAll)
        }))
    }

    fn claims(&mut self) -> Operation {
        self.claims = vec![0; self.site.ranks];
        self.outgoing.ranks.iter().for_each(|&rank| self.claims[rank] = 1);
        let claims = self.claims.as_mut_ptr();
        let operation = preliminary(ROUTINE, Collective::AllToAll);
        Operation { input: claims, output: claims, count: 1, ..operation }
    }

    /// Finds the first dispute in which this rank receives, and then the first of all.
    fn disputes(&mut self) -> Operation {
        self.incoming.ranks.iter().for_each(|&rank| self.claims[rank] |= 2);
        if let Some(sender) = self.claims.iter().position(|claim| matches!(claim, 1 | 2)) {
            let (receiver, unexpected) = (self.site.rank as u64, self.claims[sender] == 1);
            self.dispute = (sender as u64) << 32 | receiver << 1 | u64::from(unexpected);
        }
        let dispute = (&raw mut self.dispute).cast::<u8>();
        Operation {
            input: dispute,
            output: dispute,
            count: 1,
            dtype: DataType::U64,
            op: Some(crate::reduce::Operator::Builtin(ReduceOp::Min)),
            ..preliminary(ROUTINE, Collective::AllReduce)
        }
    }

    fn verdict(&self) -> Error {
        let (sender, receiver) = (self.dispute >> 32, self.dispute as u32 >> 1);
        let (first, second, listed, missing) = match self.dispute & 1 {
            1 => (sender, receiver.into(), "destination", "source"),
            _ => (receiver.into(), sender, "source", "destination"),
        };
        Error::usage(format!(
            "the lists disagree: rank {first} lists rank {second} as a {listed}, but rank {second} \
             does not list rank {first} as a {missing}"
        ))
    }
}

impl Chain for Sparse {
    fn fingerprint(&self) -> Fingerprint {
        fingerprint(ROUTINE, 0)
    }

    fn next(&mut self) -> Result<Option<Operation>> {
        let (operation, next) = match self.stage {
            Stage::Survey => (Some(self.survey.operation(ROUTINE)), Stage::Counts),
            Stage::Counts if self.survey.sum() != 0 => (Some(self.claims()), Stage::Claims),
            Stage::Counts => {
                self.survey.longest()?;
                (Some(self.counts()), Stage::Lengths)
            }
            Stage::Lengths => (Some(self.lengths()?), Stage::Allocation),
            Stage::Allocation => {
                self.allocate()?;
                (self.wave()?, Stage::Waves)
            }
            Stage::Waves => (self.wave()?, Stage::Waves),
            Stage::Claims => (Some(self.disputes()), Stage::Verdict),
            Stage::Verdict => return Err(self.verdict()),
        };
        self.stage = next;
        Ok(operation)
    }

    fn touches(&self) -> Vec<Touch> {
        self.messages.iter().map(|message| message.touch()).collect()
    }
}

impl<'a> Call<'a> {
    /// Sends each of `destinations` its messages, and receives all that `sources` send this rank.
    /// `output` gets them in the order of `sources`, and each rank's in the order sent.
    ///
    /// All ranks make the call. A rank lists another as a source exactly if the other lists it as
    /// a destination, with or without messages; otherwise all get an error that names such a pair.
    pub fn sparse_all_to_all(
        destinations: &[(usize, &[&'a [u8]])],
        sources: &[usize],
        output: &'a mut Blobs,
    ) -> Self {
        let messages = destinations.iter().flat_map(|(_, messages)| messages.iter());
        // SAFETY: the call borrows the messages and the output.
        unsafe {
            Self::raw_sparse_all_to_all(
                destinations
                    .iter()
                    .map(|(rank, messages)| (index(*rank), messages.len()))
                    .collect(),
                messages.map(|message| Bytes::from(*message)).collect(),
                sources.iter().copied().map(index).collect(),
                Sink::replacing(output, |blobs| blobs),
            )
        }
    }

    /// # Safety
    /// The messages, as many as the destinations count, are valid until the call has finished.
    pub(crate) unsafe fn raw_sparse_all_to_all(
        destinations: Vec<(i64, usize)>,
        messages: Vec<Bytes>,
        sources: Vec<i64>,
        sink: Sink,
    ) -> Self {
        Self::boxed(SparseCall { destinations, messages, sources, sink })
    }
}
