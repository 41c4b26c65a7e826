//! The broadcast and the allgather of bytes: first the lengths, then the payload.

use super::blobs::{Blobs, Bytes, Sink};
use super::call::{Call, Prepare, Site, index};
use super::check::{rank_below, refuse};
use super::survey::{Survey, check_length, preliminary};
use crate::engine::{Chain, Operation, Touch, Work};
use crate::error::Result;
use crate::plan::{Extent, Varying};
use crate::types::{Collective, DataType, Routine};
use crate::wire::Fingerprint;

#[derive(Clone, Copy)]
enum Stage {
    Lengths,
    Payload,
    Delivery,
}

/// What a call whose lengths are unknown has in common on all ranks.
pub(super) fn fingerprint(routine: Routine, root: usize) -> Fingerprint {
    Fingerprint::new(routine, 0, DataType::U8.code() as u16, 0, root)
}

/// Hands over the result, and so ends a chain.
pub(super) fn deliver(sink: &mut Option<Sink>, result: &mut Blobs) -> Result<Option<Operation>> {
    sink.take().map_or(Ok(()), |sink| sink.deliver(std::mem::take(result))).map(|()| None)
}

struct BroadcastCall {
    data: Bytes,
    root: i64,
    sink: Option<Sink>,
    /// Whether the root does without its sink, as that holds `data`.
    in_place: bool,
}

struct Broadcast {
    stage: Stage,
    data: Bytes,
    root: usize,
    survey: Survey,
    /// `None` on a root that wants no copy.
    sink: Option<Sink>,
    result: Blobs,
}

impl Prepare for BroadcastCall {
    fn prepare(self: Box<Self>, site: Site) -> Result<Work> {
        let call = Routine::BroadcastBytes.name();
        let root = rank_below(site.ranks, self.root, call, "root")?;
        let (data, sink) = match self.sink {
            sink if site.rank == root => (self.data, sink.filter(|_| !self.in_place)),
            None => return Err(refuse(call, format_args!("result is NULL, and not on the root"))),
            sink => (Bytes { start: std::ptr::null(), len: 0 }, sink),
        };
        data.check(call, "sendbuff")?;
        let (stage, survey) = (Stage::Lengths, Survey::new(site, data.len, 0));
        let chain = Broadcast { stage, data, root, survey, sink, result: Blobs::new() };
        Ok(Work::Chain(Box::new(chain)))
    }
}

impl Chain for Broadcast {
    fn fingerprint(&self) -> Fingerprint {
        fingerprint(Routine::BroadcastBytes, self.root)
    }

    fn next(&mut self) -> Result<Option<Operation>> {
        let routine = Routine::BroadcastBytes;
        match self.stage {
            Stage::Lengths => {
                self.stage = Stage::Payload;
                Ok(Some(self.survey.operation(routine)))
            }
            Stage::Payload => {
                self.stage = Stage::Delivery;
                let (length, input, root) = (self.survey.longest()?, self.data.start, self.root);
                // A root's call in place writes nothing.
                let (mut output, mut count) = (input.cast_mut(), self.data.len);
                if self.sink.is_some() {
                    self.result = Blobs::allocate(1, std::iter::once((root, length)))?;
                    (output, count) = (self.result.start(), self.result.extent(0).count);
                }
                let broadcast = Operation::bytes(Collective::Broadcast);
                Ok(Some(Operation { routine, input, output, count, root, ..broadcast }))
            }
            Stage::Delivery => deliver(&mut self.sink, &mut self.result),
        }
    }

    fn touches(&self) -> Vec<Touch> {
        vec![self.data.touch()]
    }
}

struct AllGather {
    stage: Stage,
    data: Bytes,
    rank: usize,
    /// Each rank's length and limit.
    table: Vec<[u64; 2]>,
    sink: Option<Sink>,
    result: Blobs,
}

impl Prepare for AllGather {
    fn prepare(mut self: Box<Self>, site: Site) -> Result<Work> {
        self.data.check(Routine::AllGatherBytes.name(), "sendbuff")?;
        self.rank = site.rank;
        self.table = vec![[self.data.len as u64, site.length_limit as u64]; site.ranks];
        Ok(Work::Chain(self))
    }
}

impl AllGather {
    fn payload(&mut self) -> Result<Operation> {
        let column = |column: usize| {
            self.table.iter().enumerate().map(move |(rank, row)| [row[column], rank as u64])
        };
        let longest = column(0).rev().max_by_key(|record| record[0]).unwrap_or_default();
        check_length(longest, column(1).min().unwrap_or_default())?;
        let lengths = self.table.iter().map(|row| row[0]).enumerate();
        let equal = lengths.clone().all(|(_, length)| length == longest[0]);
        self.result = Blobs::allocate(self.table.len(), lengths)?;
        let operation = Operation {
            routine: Routine::AllGatherBytes,
            input: self.data.start,
            output: self.result.start(),
            ..Operation::bytes(Collective::AllGather)
        };
        if equal {
            return Ok(Operation { count: self.data.len, ..operation });
        }
        let output = (0..self.result.len()).map(|rank| self.result.extent(rank)).collect();
        let blocks = Varying::new(vec![Extent { offset: 0, count: self.data.len }], output, None);
        Ok(Operation { varying: Some(Box::new(blocks)), ..operation })
    }
}

impl Chain for AllGather {
    fn fingerprint(&self) -> Fingerprint {
        fingerprint(Routine::AllGatherBytes, 0)
    }

    fn next(&mut self) -> Result<Option<Operation>> {
        match self.stage {
            Stage::Lengths => {
                self.stage = Stage::Payload;
                let table = self.table.as_mut_ptr();
                Ok(Some(Operation {
                    input: table.wrapping_add(self.rank).cast(),
                    output: table.cast(),
                    count: size_of::<[u64; 2]>(),
                    ..preliminary(Routine::AllGatherBytes, Collective::AllGather)
                }))
            }
            Stage::Payload => {
                self.stage = Stage::Delivery;
                self.payload().map(Some)
            }
            Stage::Delivery => deliver(&mut self.sink, &mut self.result),
        }
    }

    fn touches(&self) -> Vec<Touch> {
        vec![self.data.touch()]
    }
}

/// The forms whose lengths only the sender knows. A length above any rank's
/// [limit](super::Communicator::set_length_limit) is refused on every rank. A call that fails
/// leaves its output as it was.
impl<'a> Call<'a> {
    /// Every rank's `data` is replaced by the root's, whatever its length.
    pub fn broadcast_bytes(data: &'a mut Vec<u8>, root: usize) -> Self {
        let bytes = Bytes { start: data.as_mut_ptr(), len: data.len() };
        // SAFETY: the call borrows the vector.
        let sink = Some(unsafe { Sink::replacing(data, Blobs::into_bytes) });
        Self::boxed(BroadcastCall { data: bytes, root: index(root), sink, in_place: true })
    }

    /// Blob `i` of every rank's `output` is rank `i`'s `input`. The lengths may differ.
    pub fn all_gather_bytes(input: &'a [u8], output: &'a mut Blobs) -> Self {
        // SAFETY: the call borrows both.
        unsafe { Self::raw_all_gather_bytes(input.into(), Sink::replacing(output, |blobs| blobs)) }
    }

    /// # Safety
    /// On the root, `data` is valid until the call has finished.
    pub(crate) unsafe fn raw_broadcast_bytes(data: Bytes, root: i32, sink: Option<Sink>) -> Self {
        Self::boxed(BroadcastCall { data, root: root.into(), sink, in_place: false })
    }

    /// # Safety
    /// `data` is valid until the call has finished.
    pub(crate) unsafe fn raw_all_gather_bytes(data: Bytes, sink: Sink) -> Self {
        let (stage, sink, result) = (Stage::Lengths, Some(sink), Blobs::new());
        Self::boxed(AllGather { stage, data, rank: 0, table: Vec::new(), sink, result })
    }
}
