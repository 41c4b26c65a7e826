//! What each rank runs: the scenario's operations, with a recovery after any failure.

use super::process::{Call, Host, Rank, Thread, barrier, index_of, name_of};
use super::random::mix;
use super::scenario::{Kind, Operation};
use super::stalls::stall;
use crate::control::protocol::calls::{self, Attempts, Environment, Timer};
use crate::control::protocol::detector::{Cause, Detector, Peers, Situation, Verdict, Work};
use crate::control::protocol::{Admission, GroupId, Protocol, Root, StatusBlocks, Table};
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::transport::{LinkId, LinkState, Wait};
use crate::wire::{Address, Departure, Lane, Member, Notice, Report, Word};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A rank that is killed before it comes is waited for this long.
const INIT_LIMIT: Duration = Duration::from_secs(40);

/// Makes a unique id in the thread's process.
pub fn make_id(thread: &Thread, number: u64) -> Root {
    let (job, name) = (u128::from(number).to_le_bytes(), name_of(thread.process.index));
    thread.process.jobs.borrow_mut().push(job);
    thread.with(|protocol| {
        protocol.admit(job, Admission { ticket: job, host_timeout: thread.limits().host })
    });
    Root {
        job,
        communicator_job: job,
        ticket: job,
        address: Address { name, ..Address::default() },
        rank: None,
    }
}

/// A rank in a barrier, as the failure detector sees it.
struct Waiter<'a> {
    thread: &'a Thread,
    id: GroupId,
    host: &'a Host,
    waits: Vec<Wait>,
}

impl Work for Waiter<'_> {
    fn waits(&self) -> &[Wait] {
        &self.waits
    }

    /// What a rank sent as it entered the barrier arrives once the network lets it.
    fn state(&self, wait: &Wait) -> LinkState {
        let entered = |rank: usize| self.host.0.statuses[rank][0].load(Relaxed);
        let has_sent = entered(wait.link.peer()) >= entered(self.id.rank as usize);
        if has_sent && self.thread.shared.scenario.kind == Kind::Harmless {
            LinkState::Open
        } else {
            LinkState::Idle
        }
    }

    fn is_through_with(&self, _: usize) -> bool {
        false
    }

    fn is_timed(&self) -> bool {
        true
    }
}

/// The status blocks, and the process to ask for the rest.
struct Others<'a>(&'a Waiter<'a>);

impl StatusBlocks for Others<'_> {
    fn report(&self, rank: usize) -> Option<Report> {
        self.0.host.report(rank)
    }

    fn departure(&self, rank: usize) -> Option<Departure> {
        self.0.host.departure(rank)
    }
}

impl Peers for Others<'_> {
    fn members(&self) -> &[Member] {
        &self.0.host.0.table.members
    }

    fn pulse(&self, rank: usize) -> Option<u32> {
        self.0.host.status(rank).map(|_| 0)
    }

    fn last_report(&self, rank: usize) -> Option<Report> {
        let protocol = self.0.thread.process.protocol.borrow();
        self.report(rank)
            .or_else(|| protocol.group(self.0.id)?.1.reports.get(&(rank as u32)).cloned())
    }

    fn asked(&self, rank: usize) -> Option<Instant> {
        Some(
            self.0
                .thread
                .process
                .protocol
                .borrow()
                .group(self.0.id)?
                .1
                .asked
                .get(&(rank as u32))?
                .0,
        )
    }

    fn ask(&self, rank: usize, at: usize) {
        self.0.thread.with(|protocol| {
            protocol.with(self.0.id, |group, scope| match rank == at {
                true => group.probe(scope, rank as u32),
                false => scope.send(at as u32, Word::Probe(rank as u32)),
            })
        });
    }
}

impl Waiter<'_> {
    /// Whether data cannot pass between this rank and `rank`.
    fn is_cut_from(&self, rank: usize) -> bool {
        let network = self.thread.shared.network.borrow();
        let host = network.hosts[index_of(self.host.0.table.members[rank].address.name)];
        network.blocked_since(network.hosts[self.thread.process.index], host).is_some()
    }

    /// The ranks that this one is cut off from.
    fn cut_off(&self) -> impl Iterator<Item = usize> {
        let is_whole = self.thread.shared.network.borrow().is_whole();
        (0..if is_whole { 0 } else { self.host.0.statuses.len() })
            .filter(|rank| self.is_cut_from(*rank))
    }

    /// Ends once all ranks have entered and this one can reach them all.
    async fn barrier(&mut self) -> Result<()> {
        let (thread, id, communicator) = (self.thread, self.id, &self.host.0);
        let (own, size, since) = (id.rank as usize, communicator.statuses.len(), thread.now());
        let number = communicator.statuses[own][0].fetch_add(1, Relaxed) + 1;
        *thread.shared.arrivals.borrow_mut().entry((id.context, number)).or_default() += 1;
        let all_came = || thread.shared.arrivals.borrow()[&(id.context, number)] == size;
        if all_came() {
            communicator
                .table
                .members
                .iter()
                .for_each(|member| thread.wake(index_of(member.address.name)));
        }
        let (mut detector, mut seen) = (Detector::new(None), (false, 0));
        loop {
            thread.check(own)?;
            if all_came() && self.cut_off().next().is_none() {
                communicator.statuses[own][1].store(number, Relaxed);
                return Ok(());
            }
            let health =
                thread.with(|protocol| protocol.with(id, |_, scope| scope.view.health.clone()));
            if let Some((_, error)) = health.failure.as_ref().filter(|failure| failure.0 <= number)
            {
                return Err(error.clone());
            }
            // It waits for the nearest rank before it that has not come, or that it cannot reach.
            let before = (1..size).map(|step| (own + size - step) % size);
            let late =
                before.take(32).find(|rank| communicator.statuses[*rank][0].load(Relaxed) < number);
            let awaited = late.into_iter().chain(self.cut_off().take(1));
            self.waits = awaited
                .map(|rank| Wait {
                    link: LinkId::new(rank, Lane::Collective),
                    reading: true,
                    optional: false,
                })
                .collect();
            detector.has_events =
                std::mem::replace(&mut seen, (health.failure.is_some(), health.gone.len())) != seen;
            let situation = Situation {
                now: thread.now(),
                rank: own,
                call: Some(barrier(number)),
                timeout: thread.limits().timeout,
                fails_on_need: false,
                is_asked: false,
                health: &health,
                work: self,
                peers: &Others(self),
            };
            let error = match detector.inspect(&situation, since).verdict {
                Verdict::Wait(until) => {
                    let has_events = |protocol: &mut Protocol| {
                        let health = &protocol.group(id)?.0.health;
                        let is_over = thread.check(own).is_err()
                            || (all_came() && self.cut_off().next().is_none());
                        (is_over || seen != (health.failure.is_some(), health.gone.len()))
                            .then_some(())
                    };
                    thread.wait(until, has_events).await;
                    continue;
                }
                Verdict::Mismatch(peer, _) => {
                    panic!("rank {peer} was taken to have made another call")
                }
                Verdict::Hopeless(Cause::Gone(rank, how), _) => {
                    Error::remote(format!("rank {rank} {how}"))
                }
                Verdict::Hopeless(Cause::Failure, _) => Error::remote(format!("{:?}", health.gone)),
                Verdict::Late { .. } => Error::new(ErrorKind::Timeout, "late"),
            };
            thread.with(|protocol| {
                protocol.with(id, |_, scope| scope.publish(Notice::Failed(number, error.clone())))
            });
            return Err(error);
        }
    }
}

struct Program {
    thread: Thread,
    id: GroupId,
    host: Arc<Host>,
    attempts: Attempts<Rank>,
}

impl Thread {
    /// Runs a call that gives a communicator and the next step, and notes its outcome.
    async fn record(
        &self,
        name: &'static str,
        occasion: (u64, u64),
        call: impl Future<Output = Result<(Option<Rank>, u64)>>,
    ) -> Result<(Option<Rank>, u64)> {
        let (start, end) = (self.now(), call.await);
        let context = |rank: &Option<Rank>| {
            rank.as_ref().and_then(|rank| Some(rank.member.as_ref()?.0.context))
        };
        let outcome = end
            .as_ref()
            .map(|(rank, step)| (context(rank).unwrap_or(0), *step))
            .map_err(Error::clone);
        self.shared.calls.borrow_mut().push(Call {
            program: self.program,
            name,
            occasion,
            times: [start, self.now()],
            outcome,
        });
        end
    }
}

impl Program {
    fn occasion(&self) -> (u64, u64) {
        (self.id.context, self.host.0.statuses[self.id.rank as usize][0].load(Relaxed))
    }

    async fn barrier(&self, step: u64) -> Result<()> {
        let mut waiter =
            Waiter { thread: &self.thread, id: self.id, host: &self.host, waits: Vec::new() };
        let call = async { waiter.barrier().await.map(|()| (None, step)) };
        self.thread.record("barrier", self.occasion(), call).await.map(drop)
    }

    /// Gives the communicator to go on with, unless that is this one.
    async fn perform(&mut self, operation: Operation, step: u64) -> Result<(Option<Rank>, u64)> {
        let (thread, id, size) = (self.thread.clone(), self.id, self.host.0.statuses.len() as u32);
        let (before, number) = (self.occasion(), mix(id.context ^ self.occasion().1));
        if operation == Operation::Grow && id.rank == 0 {
            let root = make_id(&thread, number);
            thread.shared.newcomers.borrow_mut().push((root.clone(), size, step + 1));
            thread.shared.ids.borrow_mut().insert(before, root);
        }
        if operation == Operation::Stall {
            stall(&thread, id).await;
            return Ok((None, step + 1));
        }
        self.barrier(step).await?;
        let (occasion, next) = (self.occasion(), |rank| (Some(rank), step + 1));
        let half = Vec::from_iter((0..size).rev().filter(|rank| rank % 2 == id.rank % 2));
        let number = number ^ u64::from(id.rank % 2);
        match operation {
            Operation::Barrier | Operation::Stall => Ok((None, step + 1)),
            Operation::Split { .. } => {
                let own =
                    half.iter().position(|rank| *rank == id.rank).expect("it is there") as u32;
                let child =
                    thread.with(|protocol| protocol.split(id, number, half.iter().copied(), own));
                let members =
                    half.iter().map(|rank| self.host.0.table.members[*rank as usize].clone());
                let child = thread.register(child, || Arc::new(Table::new(members.collect())));
                self.barrier(step).await.map(|()| next(child))
            }
            Operation::Derive => {
                let call =
                    async { calls::derive(&thread, id, &half, number, occasion.1).await.map(next) };
                thread.record(["even half", "odd half"][id.rank as usize % 2], occasion, call).await
            }
            Operation::Shrink if id.rank + 1 == size => Ok(next(thread.solitary()?)),
            Operation::Shrink => {
                let call = async {
                    self.attempts.shrink(&thread, id, (0..size - 1).collect(), size).await.map(next)
                };
                thread.record("shrink", occasion, call).await
            }
            Operation::Grow => {
                let root = thread.shared.ids.borrow()[&before].clone();
                let thread = Thread { init_limit: Some(INIT_LIMIT), ..thread };
                thread.process.jobs.borrow_mut().push(root.job);
                let call = async {
                    calls::grow(&thread, Ok(root), id, size + 1, occasion.1).await.map(next)
                };
                thread.record("grow", occasion, call).await
            }
            Operation::Recover => self.recover(step + 1).await,
        }
    }

    /// The survivors go on from the lowest `step` that any of them gives.
    async fn recover(&mut self, step: u64) -> Result<(Option<Rank>, u64)> {
        let (thread, id, completed) =
            (&self.thread, self.id, self.host.0.statuses[self.id.rank as usize][1].load(Relaxed));
        let revoked = Notice::Failed(completed + 1, Error::usage("revoked"));
        thread.with(|protocol| protocol.with(id, |_, scope| scope.publish(revoked)));
        let mut retries = 0..thread.shared.scenario.retries;
        loop {
            let call = async {
                self.attempts
                    .recover(thread, id, step)
                    .await
                    .map(|(rank, all)| (Some(rank), all.completed))
            };
            match thread.record("recover", (id.context, 0), call).await {
                Err(error) if error.fault() == Some(Fault::Timeout) => {}
                Err(error) if error.fault() == Some(Fault::Died) && retries.next().is_some() => {
                    thread.sleep(0..8000).await
                }
                end => return end,
            }
        }
    }
}

/// Joins as `rank` of `size`, and runs the scenario's program from `step`.
pub async fn run(thread: Thread, root: Root, [rank, size]: [u32; 2], mut step: u64) -> Result<()> {
    thread.sleep(0..20).await;
    thread.process.jobs.borrow_mut().push(root.job);
    let joining = Thread { init_limit: Some(INIT_LIMIT), ..thread.clone() };
    let init = async {
        let mut timer = Timer::for_init(&joining, "init");
        calls::init(&joining, root, [rank, size], &mut timer, &Default::default())
            .await
            .map(|rank| (Some(rank), step))
    };
    let (mut current, mut kept) = (thread.record("init", (step, 0), init).await?.0, Vec::new());
    while let Some((id, host)) = current.as_ref().and_then(|rank| rank.member.clone()) {
        let mut program =
            Program { thread: thread.clone(), id, host, attempts: Attempts::default() };
        loop {
            let Some(&operation) = thread.shared.scenario.program.get(step as usize) else {
                return Ok(());
            };
            let next;
            (next, step) = match program.perform(operation, step).await {
                Err(error)
                    if thread.check(0).is_err()
                        || (operation == Operation::Recover && program.has_recovered()) =>
                {
                    return Err(error);
                }
                Err(_) => {
                    program.cancel_id();
                    program.recover(step).await?
                }
                Ok(end) => end,
            };
            if let Some(next) = next {
                kept.extend(
                    current
                        .replace(next)
                        .filter(|_| operation == Operation::Split { keeps_parent: true }),
                );
                break;
            }
        }
    }
    Ok(())
}

impl Program {
    /// Whether this rank's last call was a recovery.
    fn has_recovered(&self) -> bool {
        let calls = self.thread.shared.calls.borrow();
        calls
            .iter()
            .rfind(|call| call.program == self.thread.program)
            .is_some_and(|call| call.name == "recover")
    }

    fn cancel_id(&self) {
        let ids = self.thread.shared.ids.borrow();
        for (_, root) in ids.iter().filter(|(occasion, _)| occasion.0 == self.id.context) {
            self.thread
                .with(|protocol| protocol.cancel(root.job, Error::remote("the grow has failed")));
        }
    }
}
