//! The host's part in a collective whose data never leaves the device.
//!
//! A *control-only call* is a call on the executor that has the collective's fingerprint and moves
//! no payload. Through it the collective gets its sequence number and its statistics, and a peer
//! that is late, dead or in another call is found and named as in any other call. Each of its
//! stages tells every peer the count that this rank has for it, and whether this rank's part is
//! finished.

use super::backoff::Backoff;
use super::blocks;
use crate::control::{RankState, list};
use crate::engine::{Chain, Operation, Touch, Work};
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::logging::emit;
use crate::plan::Varying;
use crate::stats::{Entry, Message};
use crate::types::{Collective, DataType};
use crate::wire::Fingerprint;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What the control-only calls of one collective need to know of it. A graph runs it many times.
pub struct Outline {
    member: Arc<RankState>,
    fingerprint: Fingerprint,
    /// For each peer, the count that this rank has for it, and the count that it should have.
    counts: Vec<[u64; 2]>,
    bytes: u64,
    algorithm: &'static str,
    messages: Vec<Message>,
}

/// A rank's part of a collective, which its stream does while the control-only call runs.
pub trait Part: Send {
    fn is_finished(&self) -> bool;

    /// Every rank's part is finished.
    fn close(&self);

    /// How long the streams may take before a warning, and before an error.
    fn deadline(&self) -> [Option<Duration>; 2];
}

struct ControlCall {
    outline: Arc<Outline>,
    part: Option<Box<dyn Part>>,
    /// For each peer, a count and whether the sender has finished. Empty before the first stage.
    told: Vec<[u64; 2]>,
    heard: Vec<[u64; 2]>,
    /// When all ranks were first known to be in the call.
    met: Option<Instant>,
    warnings: u32,
    backoff: Backoff,
}

impl Outline {
    /// `algorithm` and `messages` are for the statistics.
    pub fn new(
        member: &Arc<RankState>,
        operation: &Operation,
        algorithm: &'static str,
        messages: Vec<Message>,
    ) -> Arc<Self> {
        let (rank, varying) = (member.rank_table.rank, operation.varying.as_deref());
        let counts = |peer| match varying {
            None => [operation.count as u64; 2],
            Some(_) => [blocks::given(operation, rank, peer), blocks::taken(operation, peer, rank)]
                .map(|block| block.count as u64),
        };
        let size = varying.map_or(operation.count, Varying::largest_side);
        Arc::new(Self {
            member: member.clone(),
            fingerprint: operation.fingerprint().on_device(),
            counts: (0..member.rank_table.members.len()).map(counts).collect(),
            bytes: (size * operation.element_size()) as u64,
            algorithm,
            messages,
        })
    }

    /// A control-only call that ends once all ranks have made the call, and have finished their
    /// `part`.
    pub fn control_call(self: &Arc<Self>, part: Option<Box<dyn Part>>) -> Work {
        let (outline, told, heard) = (self.clone(), Vec::new(), Vec::new());
        let (met, warnings, backoff) = Default::default();
        Work::Chain(Box::new(ControlCall { outline, part, told, heard, met, warnings, backoff }))
    }
}

impl ControlCall {
    fn compare_counts(&self) -> Result<()> {
        let Outline { member, counts, fingerprint, .. } = &*self.outline;
        let differs = |peer: &usize| self.heard[*peer][0] != counts[*peer][1];
        let Some(peer) = (0..counts.len()).find(differs) else { return Ok(()) };
        let (rank, who) = (member.rank_table.rank, member.rank_table.describe(peer));
        let [theirs, ours] = [self.heard[peer][0], counts[peer][1]]
            .map(|count| fingerprint.with_count(count as usize).elements());
        let error = Error::usage(format!("{who} passed count {theirs}, rank {rank} passed {ours}"));
        Err(error.with_fault(Fault::Mismatch, vec![peer.min(rank), peer.max(rank)]))
    }

    /// Every process answers, so the executor sees nobody late. Their streams still can be.
    fn mind_the_time(&mut self, waited: Duration, unfinished: Vec<usize>) -> Result<()> {
        let [interval, timeout] = self.part.as_ref().map_or([None; 2], |part| part.deadline());
        let Outline { member, fingerprint, .. } = &*self.outline;
        let text = || {
            let (rank, seconds, who) =
                (member.rank_table.rank, waited.as_secs_f64(), list(&unfinished));
            format!("rank {rank} has waited {seconds:.1} s for the CUDA stream of {who}")
        };
        if timeout.is_some_and(|timeout| waited >= timeout) {
            let error = Error::new(ErrorKind::Timeout, text());
            return Err(error.with_fault(Fault::Timeout, unfinished));
        }
        if interval.is_some_and(|interval| waited >= interval.saturating_mul(self.warnings + 1)) {
            self.warnings += 1;
            emit!(Warn, "{}: {}", fingerprint.routine_name(), text());
        }
        Ok(())
    }

    /// Gives this rank's part a moment to finish. The executor is not kept for long.
    fn look(&mut self) -> bool {
        let Some(part) = &self.part else { return true };
        if self.met.is_some() && !part.is_finished() {
            self.backoff.pause();
        }
        part.is_finished()
    }
}

impl Chain for ControlCall {
    fn fingerprint(&self) -> Fingerprint {
        self.outline.fingerprint
    }

    fn next(&mut self) -> Result<Option<Operation>> {
        let ranks = self.outline.counts.len();
        if !self.told.is_empty() {
            self.compare_counts()?;
            let unfinished = Vec::from_iter((0..ranks).filter(|peer| self.heard[*peer][1] == 0));
            if unfinished.is_empty() {
                self.part.iter().for_each(|part| part.close());
                return Ok(None);
            }
            let waited = self.met.get_or_insert_with(Instant::now).elapsed();
            self.mind_the_time(waited, unfinished)?;
        }
        let finished = u64::from(self.look());
        self.told.clear();
        self.told.extend(self.outline.counts.iter().map(|counts| [counts[0], finished]));
        self.heard.resize(ranks, [0; 2]);
        Ok(Some(Operation {
            input: self.told.as_ptr().cast(),
            output: self.heard.as_mut_ptr().cast(),
            count: 2,
            dtype: DataType::U64,
            payload: false,
            ..Operation::bytes(Collective::AllToAll)
        }))
    }

    fn touches(&self) -> Vec<Touch> {
        Vec::new()
    }

    fn describe(&self, entry: &mut Entry) {
        let Outline { bytes, algorithm, ref messages, .. } = *self.outline;
        (entry.call, entry.algorithm) = (Some(bytes), Some((algorithm, bytes)));
        entry.messages.extend(messages);
        entry.on_device = true;
    }
}
