//! The real world, as the protocol's calls see it. They block the calling thread.

use super::channel::Received;
use super::interfaces;
use super::listeners::socket_name;
use super::membership::{self, Membership};
use super::rank_state::RankState;
use super::rank_table::RankTable;
use super::thread;
use crate::config::{Settings, Transport};
use crate::control::protocol::calls::{Environment, Formed, Introduction, Limits};
use crate::control::protocol::{GroupId, Protocol};
use crate::error::{Error, Fault, Result};
use crate::logging::emit;
use crate::os::{self, host, interrupt, net};
use crate::transport::shm::{Offer, Reservation, Segment};
use crate::transport::{self, Joining, Prepared};
use crate::tuning;
use crate::wire::{self, Address, Attachment, Gpu, Label, Member, Name};
use std::cell::Cell;
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// Runs a call. Its waits block, so it never yields.
pub fn run<T>(call: impl Future<Output = T>) -> T {
    match std::pin::pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("a wait of a real process blocks"),
    }
}

/// Where a call stands with the job's verdict, which follows each of its warnings.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Needless,
    Wanted,
    Coming,
}

thread_local! {
    /// `None` while an init looks for its bootstrap server, as no rank then knows another.
    static VERDICT: Cell<Option<Verdict>> = const { Cell::new(None) };
}

/// As [`run`], for a call among ranks that have found each other.
pub fn run_in_job<T>(call: impl Future<Output = T>) -> T {
    VERDICT.set(Some(Verdict::Needless));
    let result = run(call);
    VERDICT.set(None);
    result
}

/// The thread that makes a communicator: how long it waits for the others, and what stops it sooner.
#[derive(Clone)]
pub struct Deadline<'a> {
    pub settings: &'a Settings,
    gpu: Option<Gpu>,
    timeout: Option<Duration>,
    aborted: &'a dyn Fn() -> bool,
    /// Turns true when the rank is needed at another bootstrap.
    called_away: Option<&'a AtomicBool>,
}

impl<'a> Deadline<'a> {
    /// Whoever makes `aborted` true then calls [`interrupt`](thread::interrupt).
    pub fn new(settings: &'a Settings, aborted: &'a dyn Fn() -> bool) -> Self {
        interrupt::reset();
        Self { settings, gpu: None, timeout: None, aborted, called_away: None }
    }

    /// Gives up no later than after a communicator's `timeout`.
    pub fn within(self, timeout: Option<Duration>) -> Self {
        Self { timeout, ..self }
    }

    /// Sets what the other ranks are told of this one's device.
    pub fn on(self, gpu: Option<Gpu>) -> Self {
        Self { gpu, ..self }
    }

    pub(super) fn unless(self, called_away: &'a AtomicBool) -> Self {
        Self { called_away: Some(called_away), ..self }
    }

    /// Opens TCP listeners, and gives the address with the speed of its best interface.
    fn open_listeners(&self, is_near: bool, is_far: bool) -> Result<(Address, Option<u64>)> {
        let offered = if is_far { interfaces::offered_under(self.settings)? } else { Vec::new() };
        let addresses = Vec::from_iter(offered.iter().map(|interface| interface.address));
        let address = thread::with(|driver| -> Result<_> {
            if is_near {
                driver.listeners.listen_on_loopback()?;
            }
            driver.listeners.listen_on(&addresses, self.settings)?;
            Ok(driver.listeners.address.clone())
        })?;
        Ok((
            Address { addresses, ..address },
            offered.first().and_then(|interface| interface.speed()),
        ))
    }
}

/// The shared memory of a rank whose communicator is forming.
pub struct Memory {
    /// The ranks that share it, and their processes.
    sharers: Vec<usize>,
    processes: Vec<Name>,
    budget: usize,
    offers: Vec<Offer>,
    /// Given up once the offers are known.
    reservation: Option<Reservation>,
    /// Either they have an arena already, or the first of them makes one and passes it on.
    segment: Option<Segment>,
    arena: Arc<OnceLock<Received>>,
}

impl Environment for Deadline<'_> {
    type Memory = Memory;
    type Rank = Membership;

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn limits(&self) -> Limits {
        let Settings { init_timeout, warn_interval, host_timeout, .. } = *self.settings;
        Limits { init: init_timeout, timeout: self.timeout, warn_interval, host: host_timeout }
    }

    fn warn(&self, text: String) {
        emit!(Warn, "{text}");
        VERDICT.set(VERDICT.get().and(Some(Verdict::Wanted)));
    }

    fn check(&self, rank: usize) -> Result<()> {
        if (self.aborted)() || interrupt::is_raised() {
            let error = Error::usage(format!("rank {rank} aborted the communicator"));
            return Err(error.with_fault(Fault::Aborted, vec![rank]));
        }
        if self.called_away.is_some_and(|flag| flag.load(Relaxed)) {
            let error = Error::remote(format!("rank {rank} belongs to another group"));
            return Err(error.with_fault(Fault::Left, vec![rank]));
        }
        Ok(())
    }

    fn with<T>(&self, action: impl FnOnce(&mut Protocol) -> T) -> T {
        thread::with(|driver| action(&mut driver.protocol))
    }

    async fn wait<T>(
        &self,
        until: Instant,
        mut ready: impl FnMut(&mut Protocol) -> Option<T>,
    ) -> Option<T> {
        if VERDICT.get() == Some(Verdict::Wanted) {
            let interval = self.settings.warn_interval.unwrap_or_default();
            self.with(|Protocol { queries, peers, .. }| queries.want_verdict(peers, interval));
            VERDICT.set(Some(Verdict::Coming));
        }
        if VERDICT.get() == Some(Verdict::Coming) {
            let either = thread::wait(until, |driver| {
                let value = ready(&mut driver.protocol).map(Ok);
                value.or_else(|| driver.protocol.queries.take_verdict().map(Err))
            });
            match either? {
                Ok(value) => return Some(value),
                Err(verdict) => verdict.into_iter().for_each(|text| emit!(Warn, "{text}")),
            }
            VERDICT.set(Some(Verdict::Needless));
        }
        thread::wait(until, |driver| ready(&mut driver.protocol))
    }

    fn introduce(&self) -> Result<Introduction> {
        // Checked only now, so that every rank hears of a setting that one of them cannot use.
        tuning::load(self.settings)?;
        transport::check_settings(self.settings)?;
        Ok(Introduction {
            process: thread::with(|driver| driver.name()),
            nonce: os::random()?,
            hostid: self.settings.hostid.clone(),
            hostname: host::name(),
            pid: std::process::id(),
            kernel: wire::digest(&[host::kernel_id().as_bytes()]),
            architecture: wire::digest(&[std::env::consts::ARCH.as_bytes()]),
            core_mask: host::core_mask().iter().flat_map(|word| word.to_le_bytes()).collect(),
            core_quota: host::core_quota(),
            settings: wire::digest(&[self.shared_settings().as_bytes()]),
        })
    }

    fn shared_settings(&self) -> String {
        Vec::from_iter(self.settings.shared().iter().map(|setting| setting.replace('\n', " ")))
            .join("\n")
    }

    fn gpu(&self) -> Option<Gpu> {
        self.gpu
    }

    /// A process's Unix socket has a random name, so reaching it proves a shared kernel and network
    /// namespace, which no host name could.
    fn find_near(&self, processes: &[Name]) -> Result<Option<usize>> {
        let own = thread::with(|driver| driver.name());
        for (index, process) in processes.iter().enumerate() {
            match (*process != own).then(|| net::connect_unix(&socket_name(process))) {
                Some(Err(error)) if error.raw_os_error() == Some(libc::ECONNREFUSED) => {}
                Some(Err(error)) if error.kind() != std::io::ErrorKind::WouldBlock => {
                    return Err(Error::system("look for ranks on this host", error));
                }
                _ => return Ok(Some(index)),
            }
        }
        Ok(None)
    }

    fn listen(&self, is_far: bool) -> Result<Address> {
        Ok(self.open_listeners(false, is_far)?.0)
    }

    fn listen_among(
        &self,
        job: Name,
        members: &[Member],
        rank: usize,
    ) -> Result<(Address, Option<u64>)> {
        let (own, transport) = (&members[rank], self.settings.transport);
        if let (Transport::Shm, Some(remote)) =
            (transport, members.iter().position(|member| member.group != 0))
        {
            let text =
                format!("COLLRS_TRANSPORT is shm, but ranks 0 and {remote} are on different hosts");
            return Err(Error::usage(text).with_fault(Fault::Mismatch, vec![0, remote]));
        }
        let paths = transport::capabilities_for(transport, own.is_only_host);
        let is_apart = |other: &Member| other.group != own.group || !paths.within_host.polls_memory;
        let mut others = members[..rank].iter().chain(&members[rank + 1..]);
        let is_near = others.any(|other| other.network == own.network && is_apart(other));
        let is_far = members.iter().any(|other| other.network != own.network);
        let (mut address, speed) =
            self.open_listeners(is_near && paths.between_hosts.dials, is_far)?;
        if !is_near && !is_far {
            return Ok((address, speed));
        }
        let network = thread::with(|driver| driver.network.clone());
        let joining = Joining { job, members, rank, address: &address, settings: self.settings };
        let Prepared { endpoint, link_speed } = network.prepare(&joining)?;
        address.endpoint = endpoint;
        Ok((address, link_speed.or(speed)))
    }

    fn reserve(
        &self,
        context: u64,
        rank: usize,
        members: impl FnOnce() -> Vec<Member>,
    ) -> Result<(Memory, Vec<u8>)> {
        let rank_table = RankTable::new(members(), rank, self.settings.transport);
        let budget = rank_table.tuned(self.settings)?.settings.staging_size;
        let sharers = Vec::from_iter(
            (0..rank_table.members.len()).filter(|rank| rank_table.local_ranks[*rank].is_some()),
        );
        let processes =
            Vec::from_iter(sharers.iter().map(|rank| rank_table.members[*rank].address.name));
        let reservation =
            Reservation::new(&processes, sharers.partition_point(|other| *other < rank), budget);
        let arena = thread::with(|driver| {
            driver.memories.retain(|_, slot| slot.strong_count() > 0);
            let known =
                driver.memories.entry((context, sharers[0] as u32, processes[0])).or_default();
            let arena = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&arena);
            arena
        });
        let offer = wire::encode(&reservation.offer());
        Ok((
            Memory {
                sharers,
                processes,
                budget,
                offers: Vec::new(),
                reservation: Some(reservation),
                segment: None,
                arena,
            },
            offer,
        ))
    }

    fn share(&self, memory: &mut Memory, id: GroupId, formed: &Formed) -> Result<()> {
        transport::check_peers(self.settings.transport, &formed.table.members)?;
        let offers = memory.sharers.iter().map(|rank| wire::decode(&formed.offers[*rank]));
        memory.offers = offers.collect::<Result<_>>()?;
        memory.segment = memory.reservation.take().and_then(|it| it.join(&memory.offers).ok());
        let first = memory.sharers[0] as u32;
        if memory.segment.is_none() && first == id.rank {
            let (mapping, file) =
                Segment::create(&memory.offers, memory.budget, id.context ^ u64::from(first))?;
            let _ = memory.arena.set(Ok(mapping));
            let (label, file) =
                (Label::Memory { context: id.context, first }, Attachment(Some(Arc::new(file))));
            let mut seen = HashSet::from([memory.processes[0]]);
            let others = memory
                .sharers
                .iter()
                .zip(&memory.processes)
                .filter(|(_, process)| seen.insert(**process));
            self.with(|protocol| {
                protocol.with(id, |_, scope| {
                    others.for_each(|(rank, _)| scope.send_file(*rank as u32, label, file.clone()))
                })
            });
        }
        Ok(())
    }

    fn is_shared(&self, memory: &Memory) -> bool {
        memory.segment.is_some() || memory.arena.get().is_some()
    }

    fn enter(&self, memory: Memory, job: Name, id: GroupId, formed: &Formed) -> Result<Membership> {
        let Memory { sharers, processes, budget, offers, segment, arena, .. } = memory;
        let (rank, size, sharing) = (id.rank as usize, formed.offers.len(), sharers.len());
        let attach = || {
            let (mapping, own) =
                (arena.wait().clone()?, sharers.partition_point(|other| *other < rank));
            Segment::attach(
                mapping,
                &processes,
                own,
                &offers,
                budget,
                id.context ^ sharers[0] as u64,
            )
        };
        let rank_table =
            RankTable::new(formed.table.members.clone(), rank, self.settings.transport);
        let rank_state = RankState::new(id.context, rank_table, segment.map_or_else(attach, Ok)?);
        emit!(
            Info,
            "rank {rank} of {size} joined communicator {:016x}: {} peers over shared memory, {} over {}",
            id.context,
            sharing - 1,
            size - sharing,
            transport::capabilities(self.settings.transport).between_hosts.title
        );
        Ok(thread::with(|driver| Membership::register(driver, job, id, rank_state)))
    }

    fn solitary(&self) -> Result<Membership> {
        membership::solitary()
    }
}
