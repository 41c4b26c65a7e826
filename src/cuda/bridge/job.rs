//! The host's half of a batch: work on the stand-ins, run each time that a stream rings for it.

use super::relay::Relay;
use super::timetable::Pace;
use super::{Flags, Request};
use crate::cuda::backoff::Backoff;
use crate::error::Result;
use crate::exec::{Chain, Executor, Gate, LentGate, Operation, Touch, Transfer, Work};
use crate::os::sync::Mutex;
use crate::reduce::Operator;
use crate::wire::Fingerprint;
use std::sync::Arc;

pub struct Job {
    pub requests: Vec<(Request, Option<Pace>)>,
    /// What to signal at the end.
    pub finish: u32,
    pub relay: Option<Arc<Relay>>,
}

/// How far one run of a job has come.
struct Progress {
    flags: Arc<Flags>,
    /// For each chunk of output, whether it is final; and how many at the start are.
    finished: Mutex<(Vec<bool>, usize)>,
    /// The count of input chunks at the last pause, and the wait for more.
    stall: Mutex<(u32, Backoff)>,
}

/// One piece of work's view of that.
struct ChunkGate {
    progress: Arc<Progress>,
    pace: Pace,
}

impl Gate for ChunkGate {
    fn readable(&self) -> usize {
        let Pace { chunk_bytes, inbound, .. } = &self.pace;
        match (self.progress.flags.copied().get() as usize).saturating_sub(inbound.start) {
            chunks if chunks >= inbound.len() => usize::MAX,
            chunks => chunks * chunk_bytes,
        }
    }

    fn pause(&self) {
        let (copied, mut stall) = (self.progress.flags.copied().get(), self.progress.stall.lock());
        if stall.0 != copied {
            *stall = (copied, Backoff::default());
        }
        stall.1.pause();
    }

    fn written(&self, position: usize) {
        let Pace { chunk_bytes, outbound, output_bytes, .. } = &self.pace;
        let chunks =
            if position >= *output_bytes { outbound.len() } else { position / chunk_bytes };
        let (finished, signalled) = &mut *self.progress.finished.lock();
        finished[outbound.clone()][..chunks].fill(true);
        let more = finished[*signalled..].iter().take_while(|finished| **finished).count();
        if more > 0 {
            *signalled += more;
            self.progress.flags.done().set(*signalled as u32);
        }
    }
}

/// A collective behind a gate.
struct Paced {
    work: Option<Work>,
    call: Fingerprint,
    gate: LentGate,
    ranks: usize,
}

impl Chain for Paced {
    fn fingerprint(&self) -> Fingerprint {
        self.call
    }

    fn next(&mut self) -> Result<Option<Operation>> {
        if let Some(Work::Collective(operation)) = self.work.take() {
            return Ok(Some(operation));
        }
        self.gate.written(usize::MAX);
        Ok(None)
    }

    fn touches(&self) -> Vec<Touch> {
        self.work.iter().flat_map(|work| work.touches(self.ranks)).collect()
    }

    fn gate(&self) -> Option<LentGate> {
        Some(self.gate)
    }
}

/// A copy of `work` for one run. The stream has rung, so a scalar is in its place.
fn instance(work: &Work, gate: Option<LentGate>, ranks: usize) -> Work {
    match work {
        Work::Collective(operation) => {
            let mut operation = operation.clone();
            if let Some(Operator::PreMulSumAt { dtype, address }) = operation.op {
                let (from, mut scalar) =
                    (std::ptr::with_exposed_provenance::<u8>(address), [0; 16]);
                // SAFETY: it is in the pool or in the caller's pinned memory; none exceeds 16 bytes.
                unsafe { from.copy_to(scalar.as_mut_ptr(), dtype.size()) };
                operation.op = Some(Operator::PreMulSum { dtype, scalar });
            }
            let (call, work) = (operation.fingerprint(), Work::Collective(operation));
            match gate {
                Some(gate) => Work::Chain(Box::new(Paced { work: Some(work), call, gate, ranks })),
                None => work,
            }
        }
        Work::Send(send) => Work::Send(Transfer { gate, ..*send }),
        Work::Receive(receive) => Work::Receive(Transfer { gate, ..*receive }),
        Work::Local(send, receive) => Work::Local(*send, *receive),
        Work::Chain(_) => unreachable!("a chain is refused before it is staged"),
    }
}

impl Job {
    /// Its collectives get their sequence numbers now.
    pub fn run(&self, executor: &Executor, flags: &Arc<Flags>) -> Result<()> {
        self.relay.iter().try_for_each(|relay| relay.run(executor, flags, true))?;
        let progress = Arc::new(Progress {
            flags: flags.clone(),
            finished: Mutex::new((vec![false; self.finish as usize - 1], 0)),
            stall: Mutex::default(),
        });
        let gate = |pace: &Pace| ChunkGate { progress: progress.clone(), pace: pace.clone() };
        let gates: Vec<_> = self.requests.iter().map(|(_, pace)| pace.as_ref().map(gate)).collect();
        let ranks = executor.member().rank_table.members.len();
        let works = self.requests.iter().zip(&gates).map(|((request, _), gate)| match request {
            Request::Made(make) => make(),
            Request::Staged(work) => {
                // SAFETY: the gates stay until `run_all` has returned, which is after the work.
                instance(work, gate.as_ref().map(|gate| unsafe { LentGate::new(gate) }), ranks)
            }
        });
        // SAFETY: the work is on the job's own staging, or on buffers that last as long as its stream
        // waits for it.
        unsafe { Executor::run_all(vec![(executor, works.collect())]) }?;
        self.relay.iter().try_for_each(|relay| relay.run(executor, flags, false))
    }
}
