//! A rank posts its calls to the matcher, and waits for them to be launched.
//!
//! The executor has waited for the collectives, through their control-only calls. What is left is
//! the other ends of messages, whose posting needs nothing of this thread.

use super::Local;
use super::matcher::{Agenda, Outcome, Posting};
use crate::algorithms;
use crate::cuda::blocks;
use crate::cuda::control_call::Outline;
use crate::cuda::stream::Stream;
use crate::engine::{Executor, Operation, Stop, Transfer, Work};
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::logging::emit;
use crate::os::interrupt;
use crate::stats::Message;
use crate::wire::Departure;
use std::time::{Duration, Instant};

/// How often a rank that waits looks for a failure.
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// A rank's calls of one group, which its stream does not wait for yet.
pub struct Pending<'a> {
    local: &'a Local,
    executor: &'a Executor,
    stream: Stream,
    /// Each with its ends of messages; `true` is a receive.
    calls: Vec<(Outcome, Vec<(Transfer, bool)>)>,
    posted: Option<Instant>,
}

impl Local {
    /// Leaves `works` with the matcher, and never blocks. Run the work that this gives on the
    /// executor, then [`finish`](Pending::finish).
    ///
    /// # Safety
    /// The works come from [`sort`](Self::sort), and their buffers are valid in stream order.
    pub unsafe fn post<'a>(
        &'a self,
        executor: &'a Executor,
        stream: Stream,
        works: Vec<(Work, bool)>,
    ) -> Result<(Pending<'a>, Vec<Work>)> {
        let (member, rank) = (executor.member(), self.rank);
        let (ready, posted) = (self.matcher.mark(stream)?, executor.counters().now());
        let mut pending = Pending { local: self, executor, stream, calls: Vec::new(), posted };
        let (mut for_host, mut last_collective) = (Vec::new(), None);
        for (call, on_device) in works {
            if !on_device {
                for_host.push(call);
                continue;
            }
            let (outcome, mut after) = (Outcome::default(), None);
            let transfers = match &call {
                Work::Collective(operation) => {
                    let messages = messages(operation, rank, member.rank_table.members.len());
                    let algorithm = algorithms::direct(operation.collective).name();
                    for_host.push(
                        Outline::new(member, operation, algorithm, messages).control_call(None),
                    );
                    after = last_collective.replace(outcome.clone());
                    Vec::new()
                }
                Work::Send(send) => vec![(*send, false)],
                Work::Receive(receive) => vec![(*receive, true)],
                Work::Local(send, receive) => vec![(*send, false), (*receive, true)],
                Work::Chain(_) => unreachable!("no kernel does a chain"),
            };
            pending.calls.push((outcome.clone(), transfers));
            let posting = Posting { rank, call, ready: ready.clone(), after, outcome };
            // SAFETY: the caller's promise. `pending` withdraws whatever it does not wait for.
            if let Err(mismatch) = unsafe { self.matcher.post(&member.rank_table, posting) } {
                pending.announce(mismatch);
            }
        }
        Ok((pending, for_host))
    }
}

/// What passes between `rank`'s buffers and each peer's.
fn messages(operation: &Operation, rank: usize, ranks: usize) -> Vec<Message> {
    let both = |peer| {
        let blocks = [blocks::given(operation, rank, peer), blocks::taken(operation, peer, rank)];
        blocks.into_iter().zip([false, true]).map(move |(block, received)| Message {
            peer,
            received,
            bytes: (block.count * operation.element_size()) as u64,
        })
    };
    let all = (0..ranks).filter(|peer| *peer != rank).flat_map(both);
    all.filter(|message| message.bytes > 0).collect()
}

impl Pending<'_> {
    /// Waits until every call has been launched, and has the stream wait for them all. After a
    /// failure, it waits for those that were.
    pub fn finish(&self) -> Result<()> {
        let mut result = self.wait().inspect_err(|_| self.local.withdraw());
        for (outcome, transfers) in &self.calls {
            match outcome.get() {
                Some(Ok(launched)) => {
                    result = result.and(launched.end.precede(self.stream));
                    let peer = Some(launched.peer).filter(|peer| *peer != self.local.rank);
                    for (transfer, received) in transfers {
                        // SAFETY: the receive has not finished.
                        unsafe { transfer.matched(launched.peer) };
                        let bytes = transfer.bytes as u64;
                        self.executor.counters().device_message(
                            peer,
                            *received,
                            bytes,
                            self.posted,
                        );
                    }
                }
                Some(Err(error)) => result = result.and(Err(error.clone())),
                None => {}
            }
        }
        // Some of a call's kernels may have been launched, so there is no way back.
        result.inspect_err(|error| {
            if error.kind() == ErrorKind::Cuda {
                self.executor.break_down(error.clone());
                self.local.withdraw();
            }
            if let Err(failure) = self.executor.status() {
                self.local.fail(self.stream, &failure);
            }
        })
    }

    /// Fails the communicator on every rank.
    fn announce(&self, error: Error) -> Error {
        let (member, error) = (self.executor.member(), self.in_context(error));
        member.announce_failure(member.status_block().completed() + 1, error.clone());
        error
    }

    fn in_context(&self, error: Error) -> Error {
        error.context(format!("on {:?}", self.executor.name()))
    }

    fn open(&self) -> impl Iterator<Item = &[(Transfer, bool)]> {
        self.calls.iter().filter(|call| call.0.get().is_none()).map(|call| &call.1[..])
    }

    fn wait(&self) -> Result<()> {
        let (executor, matcher) = (self.executor, &self.local.matcher);
        let (began, mut booked, mut warnings) = (Instant::now(), Duration::ZERO, 0);
        loop {
            let status = executor.status();
            let mut agenda = matcher.agenda.lock();
            // What was launched before a failure still counts.
            if self.open().next().is_none() {
                return Ok(());
            }
            status?;
            let awaited = match self.awaited(&agenda) {
                Ok(awaited) => awaited,
                Err(gone) => {
                    drop(agenda);
                    // It may have stopped over a failure that it announced just before.
                    return executor
                        .status()
                        .and_then(|()| Err(self.announce(self.departure(gone))));
                }
            };
            let has_timed_out = executor.timeout().is_some_and(|timeout| booked >= timeout);
            let is_due = |interval: Duration| booked >= interval.saturating_mul(warnings + 1);
            if !has_timed_out && !self.local.warn_interval.is_some_and(is_due) {
                matcher.changed.wait_for(&mut agenda, LOOK_EVERY);
                drop(agenda);
                let more = began.elapsed() - booked;
                executor.counters().wait(&awaited, booked, more);
                booked += more;
                if interrupt::poll(began) {
                    executor.stop(Stop::Interrupt);
                }
                continue;
            }
            drop(agenda);
            let late = self.lateness(awaited, booked);
            if has_timed_out {
                return Err(self.announce(late));
            }
            emit!(Warn, "{}", self.in_context(late));
            warnings += 1;
        }
    }

    /// The ranks that could end the wait, or else one that is needed and has stopped.
    fn awaited(&self, agenda: &Agenda) -> Result<Vec<usize>, usize> {
        let member = self.executor.member();
        let ranks = member.rank_table.members.len();
        // A rank may have gone before this one came to the matcher.
        let has_left = |rank| {
            member
                .status_block_of(rank)
                .is_some_and(|status_block| status_block.departure().is_some())
        };
        let mut awaited = Vec::new();
        for (transfer, _) in self.open().flatten() {
            let fits =
                |rank: &usize| transfer.peer.map_or(*rank != self.local.rank, |peer| peer == *rank);
            let (gone, live): (Vec<_>, Vec<_>) = (0..ranks)
                .filter(fits)
                .partition(|rank| agenda.has_stopped(*rank) || has_left(*rank));
            if let (Some(gone), []) = (gone.first(), &live[..]) {
                return Err(*gone);
            }
            awaited.extend(live);
        }
        awaited.sort_unstable();
        awaited.dedup();
        Ok(awaited)
    }

    fn departure(&self, rank: usize) -> Error {
        let member = self.executor.member();
        let how = member.status_block_of(rank).and_then(|status_block| status_block.departure());
        let how = how.unwrap_or(Departure::Left);
        let error = Error::remote(format!("{} {how}", member.rank_table.describe(rank)));
        error.with_fault(how.fault(), vec![rank])
    }

    fn lateness(&self, awaited: Vec<usize>, waited: Duration) -> Error {
        let rank_table = &self.executor.member().rank_table;
        let names =
            Vec::from_iter(awaited.iter().map(|rank| rank_table.describe(*rank))).join("; ");
        let (rank, seconds) = (rank_table.rank, waited.as_secs_f64());
        let text = format!(
            "rank {rank} has waited {seconds:.1} s to send or receive on the device, for {names}"
        );
        Error::new(ErrorKind::Timeout, text).with_fault(Fault::Timeout, awaited)
    }
}
