//! A simulated process, and the environment of its ranks' calls.

use super::network::{Event, Network};
use super::scenario::{self, Scenario};
use crate::control::protocol::calls::{Environment, Formed, Introduction, Limits};
use crate::control::protocol::{GroupId, Output, Protocol, Root, StatusBlocks, Table};
use crate::error::{Error, Fault, Result};
use crate::types::Routine;
use crate::wire::status::Awaited;
use crate::wire::{Address, Attachment, Departure, Fingerprint, Gpu, Label, Member, Name, Report};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

/// The order of names differs from that of the processes.
pub fn name_of(process: usize) -> Name {
    (u128::from(super::random::mix(process as u64)) | (process as u128) << 64).to_le_bytes()
}

pub fn index_of(name: Name) -> usize {
    (u128::from_le_bytes(name) >> 64) as usize
}

pub struct Process {
    pub index: usize,
    pub protocol: RefCell<Protocol>,
    pub outbox: RefCell<Vec<Output>>,
    pub jobs: RefCell<Vec<Name>>,
    /// The communicators whose memory has come.
    pub memories: RefCell<Vec<u64>>,
    pub is_aborted: Cell<bool>,
    /// When its ranks next want to run.
    pub wake_at: Cell<Option<Instant>>,
}

impl Process {
    pub fn new(index: usize, now: Instant) -> Self {
        let (outbox, jobs, memories, is_aborted, wake_at) = Default::default();
        Self {
            index,
            protocol: Protocol::new(name_of(index), now).into(),
            outbox,
            jobs,
            memories,
            is_aborted,
            wake_at,
        }
    }

    pub fn with<T>(&self, now: Instant, action: impl FnOnce(&mut Protocol) -> T) -> T {
        let protocol = &mut *self.protocol.borrow_mut();
        protocol.peers.now = now;
        let result = action(protocol);
        self.outbox.borrow_mut().extend(std::iter::from_fn(|| protocol.poll()));
        result
    }
}

/// What the data plane would hold of a communicator. A member's `pid` is the number of its program.
pub struct Communicator {
    pub table: Arc<Table>,
    /// For each rank: the last barrier that it entered, and that it completed, and whether it has left.
    pub statuses: Vec<[AtomicU64; 3]>,
}

pub fn barrier(number: u64) -> Fingerprint {
    Fingerprint::new(Routine::Barrier, 0, 0, 0, 0).numbered(0, number)
}

/// The status blocks of one host.
pub struct Host(pub Arc<Communicator>, pub usize);

impl Host {
    pub fn status(&self, rank: usize) -> Option<[u64; 3]> {
        (self.0.table.members[rank].network == self.1)
            .then(|| self.0.statuses[rank].each_ref().map(|it| it.load(Relaxed)))
    }
}

impl StatusBlocks for Host {
    fn report(&self, rank: usize) -> Option<Report> {
        let [entered, completed, _] = self.status(rank)?;
        Some(Report {
            completed,
            calls: Vec::from_iter((entered > 0).then(|| barrier(entered))),
            has_failed: false,
        })
    }

    fn departure(&self, rank: usize) -> Option<Departure> {
        (self.status(rank)?[2] > 0).then_some(Departure::Left)
    }
}

/// What a program has seen of one call.
#[derive(Debug)]
pub struct Call {
    pub program: u32,
    pub name: &'static str,
    /// The communicator that it was made on, and the barriers that had passed there.
    pub occasion: (u64, u64),
    pub times: [Instant; 2],
    /// The communicator that it made, and the step of the program from which that goes on.
    pub outcome: Result<(u64, u64)>,
}

/// A rank's number in the world, and its wait with the start.
type Standing = (u32, Option<(Instant, Awaited)>);

/// What the ranks that get stuck on purpose have done so far.
#[derive(Default)]
pub struct Stalled {
    /// By communicator and rank.
    pub ranks: RefCell<BTreeMap<(u64, u32), Standing>>,
    pub faults: RefCell<Vec<(usize, scenario::Fault)>>,
    pub asked: RefCell<Option<Instant>>,
    pub warnings: RefCell<BTreeMap<usize, Arc<str>>>,
}

/// What all programs share.
pub struct Shared {
    pub scenario: Scenario,
    pub network: RefCell<Network>,
    pub communicators: RefCell<BTreeMap<u64, Arc<Communicator>>>,
    /// How many ranks have entered each barrier.
    pub arrivals: RefCell<BTreeMap<(u64, u64), usize>>,
    /// The id of each grow, and the newcomers that have yet to start: their rank, and first step.
    pub ids: RefCell<BTreeMap<(u64, u64), Root>>,
    pub newcomers: RefCell<Vec<(Root, u32, u64)>>,
    pub calls: RefCell<Vec<Call>>,
    pub stalled: Stalled,
}

/// One rank's thread.
#[derive(Clone)]
pub struct Thread {
    pub shared: Rc<Shared>,
    pub process: Rc<Process>,
    pub program: u32,
    /// Only an init has a limit of its own here, so that any other wait which cannot end shows.
    pub init_limit: Option<Duration>,
}

pub struct Rank {
    thread: Thread,
    /// `None` for a rank with no peers.
    pub member: Option<(GroupId, Arc<Host>)>,
}

impl Drop for Rank {
    fn drop(&mut self) {
        if let Some((id, host)) = &self.member {
            host.0.statuses[id.rank as usize][2].store(1, Relaxed);
            self.thread.with(|protocol| protocol.leave(*id));
        }
    }
}

impl Thread {
    pub fn register(&self, id: GroupId, table: impl FnOnce() -> Arc<Table>) -> Rank {
        let mut communicators = self.shared.communicators.borrow_mut();
        let communicator = communicators.entry(id.context).or_insert_with(|| {
            let table = table();
            Arc::new(Communicator {
                statuses: table.members.iter().map(|_| Default::default()).collect(),
                table,
            })
        });
        let own = &communicator.table.members[id.rank as usize];
        assert_eq!(own.pid, self.program, "ranks disagree on who is in a communicator");
        let host = Arc::new(Host(communicator.clone(), own.network));
        self.with(|protocol| {
            protocol.with(id, |group, scope| {
                (group.timeout, scope.view.status_blocks) =
                    (self.shared.scenario.timeout, Some(host.clone() as _));
            })
        });
        Rank { thread: self.clone(), member: Some((id, host)) }
    }

    pub fn wake(&self, process: usize) {
        let network = &mut *self.shared.network.borrow_mut();
        let at = network.later();
        network.schedule(at, process, Event::Wake);
    }

    pub async fn sleep(&self, millis: std::ops::Range<usize>) {
        let time = self.shared.network.borrow_mut().random.millis(millis);
        self.wait(self.now() + time, |_| None::<()>).await;
    }
}

impl Environment for Thread {
    /// The communicator.
    type Memory = u64;
    type Rank = Rank;

    fn now(&self) -> Instant {
        self.shared.network.borrow().now
    }

    fn limits(&self) -> Limits {
        let Scenario { timeout, host_timeout, .. } = self.shared.scenario;
        Limits { init: self.init_limit, timeout, warn_interval: None, host: Some(host_timeout) }
    }

    fn warn(&self, _: String) {}

    fn check(&self, rank: usize) -> Result<()> {
        let aborted = || Error::usage("aborted").with_fault(Fault::Aborted, vec![rank]);
        if self.process.is_aborted.get() { Err(aborted()) } else { Ok(()) }
    }

    fn with<T>(&self, action: impl FnOnce(&mut Protocol) -> T) -> T {
        self.process.with(self.now(), action)
    }

    async fn wait<T>(
        &self,
        until: Instant,
        mut ready: impl FnMut(&mut Protocol) -> Option<T>,
    ) -> Option<T> {
        let poll = |_: &mut std::task::Context| {
            let found = ready(&mut self.process.protocol.borrow_mut());
            if found.is_some() || self.now() >= until {
                return Poll::Ready(found);
            }
            self.process
                .wake_at
                .set(Some(self.process.wake_at.get().map_or(until, |at| at.min(until))));
            Poll::Pending
        };
        std::future::poll_fn(poll).await
    }

    fn introduce(&self) -> Result<Introduction> {
        let network = &mut *self.shared.network.borrow_mut();
        Ok(Introduction {
            process: name_of(self.process.index),
            nonce: network.random.next().to_le_bytes(),
            hostname: format!("node{:05}", network.hosts[self.process.index]),
            pid: self.program,
            architecture: [0; 2],
            core_mask: vec![255; 16],
            ..Introduction::default()
        })
    }

    fn shared_settings(&self) -> String {
        String::new()
    }

    fn gpu(&self) -> Option<Gpu> {
        None
    }

    fn find_near(&self, processes: &[Name]) -> Result<Option<usize>> {
        let hosts = &self.shared.network.borrow().hosts[..];
        let own = hosts[self.process.index];
        Ok(processes.iter().position(|name| hosts[index_of(*name)] == own))
    }

    fn listen(&self, _: bool) -> Result<Address> {
        Ok(Address {
            name: name_of(self.process.index),
            port: 50000,
            addresses: vec![[192, 0, 2, 1].into()],
            ..Address::default()
        })
    }

    fn listen_among(&self, _: Name, _: &[Member], _: usize) -> Result<(Address, Option<u64>)> {
        Ok((self.listen(true)?, None))
    }

    fn reserve(
        &self,
        context: u64,
        _: usize,
        _: impl FnOnce() -> Vec<Member>,
    ) -> Result<(u64, Vec<u8>)> {
        Ok((context, vec![0; 16]))
    }

    fn share(&self, context: &mut u64, id: GroupId, Formed { table, .. }: &Formed) -> Result<()> {
        let places = &table.hosts[&table.members[id.rank as usize].network];
        let mut ranks = places.iter().map(|place| table.processes[*place as usize][0]);
        if ranks.next() == Some(id.rank) {
            self.process.memories.borrow_mut().push(*context);
            self.wake(self.process.index);
            let label = Label::Memory { context: *context, first: id.rank };
            self.with(|protocol| {
                protocol.with(id, |_, scope| {
                    ranks.for_each(|rank| scope.send_file(rank, label, Attachment(None)))
                })
            });
        }
        Ok(())
    }

    fn is_shared(&self, context: &u64) -> bool {
        self.process.memories.borrow().contains(context)
    }

    fn enter(&self, _: u64, _: Name, id: GroupId, formed: &Formed) -> Result<Rank> {
        Ok(self.register(id, || formed.table.clone()))
    }

    fn solitary(&self) -> Result<Rank> {
        Ok(Rank { thread: self.clone(), member: None })
    }
}
