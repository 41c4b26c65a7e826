//! The host's half of a batch: work on the stand-ins, run each time that a stream rings for it.

use super::flags::Flags;
use super::relay::Relay;
use super::timetable::Pace;
use crate::cuda::backoff::Backoff;
use crate::engine::{
    Chain, Executor, Operation, ProgressFlags, ProgressRef, Touch, Transfer, Work,
};
use crate::error::Result;
use crate::os::sync::Mutex;
use crate::reduce::Operator;
use crate::wire::Fingerprint;
use std::sync::Arc;

/// A part of a batch.
pub enum Request {
    /// Work whose device buffers get stand-ins. It is not a chain.
    Staged(Work),
    /// Makes work on host memory, anew for each run.
    Made(Box<dyn Fn() -> Work + Send + Sync>),
}

pub struct BridgeCall {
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
struct ChunkFlags {
    progress: Arc<Progress>,
    pace: Pace,
}

impl ProgressFlags for ChunkFlags {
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

/// A collective behind progress flags.
struct Paced {
    work: Option<Work>,
    call: Fingerprint,
    progress_flags: ProgressRef,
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
        self.progress_flags.written(usize::MAX);
        Ok(None)
    }

    fn touches(&self) -> Vec<Touch> {
        self.work.iter().flat_map(|work| work.touches(self.ranks)).collect()
    }

    fn progress_flags(&self) -> Option<ProgressRef> {
        Some(self.progress_flags)
    }
}

/// A copy of `work` for one run. The stream has rung, so a scalar is in its place.
fn instance(work: &Work, progress_flags: Option<ProgressRef>, ranks: usize) -> Work {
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
            match progress_flags {
                Some(progress_flags) => {
                    Work::Chain(Box::new(Paced { work: Some(work), call, progress_flags, ranks }))
                }
                None => work,
            }
        }
        Work::Send(send) => Work::Send(Transfer { progress_flags, ..*send }),
        Work::Receive(receive) => Work::Receive(Transfer { progress_flags, ..*receive }),
        Work::Local(send, receive) => Work::Local(*send, *receive),
        Work::Chain(_) => unreachable!("a chain is refused before it is staged"),
    }
}

impl BridgeCall {
    /// Its collectives get their sequence numbers now.
    pub fn run(&self, executor: &Executor, flags: &Arc<Flags>) -> Result<()> {
        self.relay.iter().try_for_each(|relay| relay.run(executor, flags, true))?;
        let progress = Arc::new(Progress {
            flags: flags.clone(),
            finished: Mutex::new((vec![false; self.finish as usize - 1], 0)),
            stall: Mutex::default(),
        });
        let progress_flags =
            |pace: &Pace| ChunkFlags { progress: progress.clone(), pace: pace.clone() };
        let all_flags: Vec<_> =
            self.requests.iter().map(|(_, pace)| pace.as_ref().map(progress_flags)).collect();
        let ranks = executor.member().rank_table.members.len();
        let works =
            self.requests.iter().zip(&all_flags).map(
                |((request, _), progress_flags)| match request {
                    Request::Made(make) => make(),
                    Request::Staged(work) => {
                        // SAFETY: the flags stay until `run_all` has returned, which is after the work.
                        instance(
                            work,
                            progress_flags
                                .as_ref()
                                .map(|progress_flags| unsafe { ProgressRef::new(progress_flags) }),
                            ranks,
                        )
                    }
                },
            );
        // SAFETY: the work is on the job's own staging, or on buffers that last as long as its stream
        // waits for it.
        unsafe { Executor::run_all(vec![(executor, works.collect())]) }?;
        self.relay.iter().try_for_each(|relay| relay.run(executor, flags, false))
    }
}
