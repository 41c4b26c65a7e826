//! A rank's place in its job, and what its engine and its transports ask of the control thread.

use super::dial::{Endpoint, Request};
use super::job::JobHandle;
use super::rank_state::RankState;
use super::rank_table::RankTable;
use super::state::{Driver, Requester};
use super::thread;
use crate::auth::Keyring;
use crate::config::{Settings, Transport};
use crate::control::protocol::detector::Peers;
use crate::control::protocol::{Group, GroupId, Protocol, Scope, StatusBlocks, Table};
use crate::error::{Error, Result};
use crate::os::{self, heap, host, memory};
use crate::transport::shm::{Segment, StatusBlock};
use crate::transport::{ControlPlane, Dialed, Network, Route};
use crate::wire::{Attachment, Departure, Label, Member, Name, Notice, Purpose, Report, Word};
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a rank that leaves waits for a process that does not answer, such as a stopped one.
const REPORT_LIMIT: Duration = Duration::from_millis(250);
/// A data dial outlasts the host's timeout by this, so that the error names all of that host's ranks.
const DIAL_SLACK: Duration = Duration::from_secs(15);

/// A rank state that the control thread knows of, until this is dropped.
pub struct Membership {
    rank_state: Arc<RankState>,
    /// A rank with no peers has none.
    registration: Option<(JobHandle, GroupId)>,
    /// Where a query finds such a rank.
    shown: Option<(JobHandle, GroupId)>,
}

impl std::ops::Deref for Membership {
    type Target = Arc<RankState>;

    #[inline]
    fn deref(&self) -> &Arc<RankState> {
        &self.rank_state
    }
}

/// A communicator of one rank, outside any job.
pub fn solitary() -> Result<Membership> {
    let member =
        Member { host: host::name(), pid: std::process::id(), cores: 1, ..Member::default() };
    let rank_state =
        RankState::new(0, RankTable::new(vec![member], 0, Transport::Auto), Segment::solitary());
    Ok(Membership { rank_state: Arc::new(rank_state), registration: None, shown: None })
}

/// Registers the communicator of `ranks` of `parent`, with no word to them. They must not use it
/// until all have done so.
pub fn enter(
    parent: &Membership,
    ranks: &[usize],
    context: u64,
    rank_table: RankTable,
    segment: Segment,
) -> Membership {
    let Some((job, parent)) = parent.registration.as_ref().filter(|_| ranks.len() > 1) else {
        return Membership {
            rank_state: Arc::new(RankState::new(0, rank_table, segment)),
            registration: None,
            shown: None,
        };
    };
    thread::with(|driver| {
        let id = driver.protocol.split(
            *parent,
            context,
            ranks.iter().map(|rank| *rank as u32),
            rank_table.rank as u32,
        );
        Membership::register(driver, job.tag, id, RankState::new(context, rank_table, segment))
    })
}

impl Membership {
    pub(super) fn register(
        driver: &mut Driver,
        job: Name,
        id: GroupId,
        rank_state: RankState,
    ) -> Self {
        let rank_state = Arc::new(rank_state);
        driver.ranks.insert((id.context, id.rank), rank_state.clone());
        driver.protocol.with(id, |_, scope| {
            scope.view.status_blocks = Some(rank_state.clone());
            if scope.view.health.failure.is_some() || !scope.view.health.gone.is_empty() {
                scope.changed();
            }
        });
        Self { rank_state, registration: Some((JobHandle::of(driver, job), id)), shown: None }
    }

    /// Lets `collrs status` find a rank with no peers. Where that fails, the rank works all the same.
    pub fn shown(mut self) -> Self {
        if self.registration.is_none() {
            self.shown = self.show().ok().flatten();
        }
        self
    }

    fn show(&self) -> Result<Option<(JobHandle, GroupId)>> {
        let keyring = Keyring::shared(os::random()?, &os::random::<32>()?, None);
        let job = JobHandle::open(&Arc::new(keyring))?;
        let context = u64::from_le_bytes(os::random()?);
        let id = thread::with(|driver| {
            let mut member = self.rank_table.own().clone();
            member.address.name = driver.name();
            let table = Arc::new(Table::new(vec![member]));
            let id = driver.protocol.open(job.tag, context, table, 0, None)?;
            driver.ranks.insert((context, 0), self.rank_state.clone());
            let status_blocks = self.rank_state.clone();
            driver.protocol.with(id, |_, scope| scope.view.status_blocks = Some(status_blocks));
            Some(id)
        });
        Ok(id.map(|id| (job, id)))
    }

    pub(super) fn id(&self) -> Option<GroupId> {
        self.registration.as_ref().map(|registration| registration.1)
    }

    fn act<T>(&self, action: impl FnOnce(&mut Group, &mut Scope) -> T) -> Option<T> {
        self.id().map(|id| thread::with(|driver| driver.protocol.with(id, action)))
    }

    fn read<T>(&self, look: impl FnOnce(&Group) -> Option<T>) -> Option<T> {
        let id = self.id()?;
        thread::read(|driver| look(&driver.protocol.group(id)?.1))
    }

    /// Has a silent host given up after `timeout`, if that is the shorter limit.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.act(|group, _| group.timeout = timeout);
    }

    /// Tells every rank that collectives from number `from_call` cannot finish. The notice has
    /// left this process when this returns.
    pub fn announce_failure(&self, from_call: u64, error: Error) {
        match self.id() {
            Some(_) => drop(self.act(|_, scope| scope.publish(Notice::Failed(from_call, error)))),
            None => self.tell(|events| events.health.fail(from_call, &error)),
        }
    }

    /// Tells every rank that this one has revoked the communicator.
    pub fn announce_revoke(&self) {
        self.act(|_, scope| scope.publish(Notice::Revoked));
    }

    /// Gives this rank's report to the adjacent ranks that share no memory with it, and gets theirs.
    /// Their control threads answer, whatever the ranks are doing.
    pub fn swap_reports(&self) {
        let adjacent = self.rank_table.adjacent().into_iter();
        let ranks = Vec::from_iter(
            adjacent.filter(|rank| self.status_block_of(*rank).is_none()).map(|rank| rank as u32),
        );
        let Some(id) = self.id().filter(|_| !ranks.is_empty()) else { return };
        self.act(|group, scope| {
            for &rank in &ranks {
                Group::report(scope, id.rank, rank);
                group.probe(scope, rank);
            }
        });
        thread::wait(Instant::now() + REPORT_LIMIT, |driver| {
            let (view, group) = driver.protocol.group(id)?;
            let is_awaited = |rank: &u32| {
                group.asked.contains_key(rank) && view.health.departure(*rank as usize).is_none()
            };
            (!ranks.iter().any(is_awaited)).then_some(())
        });
    }

    /// Asks where `rank` stands, unless it has yet to answer. From then on its death is seen too.
    pub fn probe(&self, rank: usize) {
        self.act(|group, scope| group.probe(scope, rank as u32));
    }

    /// Where `rank` stands: now, if it has a status block here, and otherwise when it last said.
    pub fn report_of(&self, rank: usize) -> Option<Report> {
        self.report(rank).or_else(|| self.read(|group| group.reports.get(&(rank as u32)).cloned()))
    }

    /// For a rank that warns every `interval`: has the job find out who holds it up.
    pub fn want_verdict(&self, interval: Duration) {
        thread::if_running(|driver| {
            let Protocol { queries, peers, .. } = &mut driver.protocol;
            queries.want_verdict(peers, interval);
        });
    }

    /// `None` until that is known. Then the text, unless another rank of this process has taken it.
    pub fn take_verdict(&self) -> Option<Option<Arc<str>>> {
        thread::if_running(|driver| driver.protocol.queries.take_verdict()).flatten()
    }

    /// The ranks that hold up an agreement in which this one has voted.
    pub fn absent_from_agreement(&self) -> Vec<usize> {
        let absent = self.read(|group| Some(BTreeSet::from_iter(group.absent())));
        absent.into_iter().flatten().map(|rank| rank as usize).collect()
    }

    /// The process's data connections, for a rank with peers that share no memory with it.
    pub fn network(&self) -> Arc<Network> {
        thread::read(|driver| Some(driver.network.clone())).expect("a job keeps the driver alive")
    }

    /// What this rank's transports may ask for.
    pub fn control_plane(&self, settings: &Settings) -> Arc<dyn ControlPlane> {
        let place = self.registration.as_ref().map(|(job, id)| (job.tag, *id));
        let (host_timeout, encrypts) = (settings.host_timeout, settings.encrypt);
        Arc::new(ForTransports {
            rank_state: self.rank_state.clone(),
            place,
            host_timeout,
            encrypts,
        })
    }
}

impl StatusBlocks for Membership {
    fn report(&self, rank: usize) -> Option<Report> {
        self.rank_state.report(rank)
    }

    fn departure(&self, rank: usize) -> Option<Departure> {
        self.rank_state.departure(rank)
    }
}

impl Peers for Membership {
    fn members(&self) -> &[Member] {
        &self.rank_table.members
    }

    fn pulse(&self, rank: usize) -> Option<u32> {
        self.status_block_of(rank).map(StatusBlock::pulse)
    }

    fn last_report(&self, rank: usize) -> Option<Report> {
        self.report_of(rank)
    }

    fn asked(&self, rank: usize) -> Option<Instant> {
        self.read(|group| Some(group.asked.get(&(rank as u32))?.0))
    }

    fn ask(&self, rank: usize, at: usize) {
        if rank == at {
            return self.probe(rank);
        }
        self.act(|_, scope| scope.send(at as u32, Word::Probe(rank as u32)));
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let place = self.registration.as_ref().or(self.shown.as_ref());
        if let Some((_, id)) = place.filter(|(job, _)| !job.is_inherited()) {
            self.status_block().depart(false);
            thread::with(|driver| {
                driver.ranks.remove(&(id.context, id.rank));
                driver.protocol.leave(*id);
            });
        }
    }
}

struct ForTransports {
    rank_state: Arc<RankState>,
    place: Option<(Name, GroupId)>,
    host_timeout: Option<Duration>,
    encrypts: bool,
}

impl ControlPlane for ForTransports {
    fn dial(&self, peer: usize, route: Option<Route>, done: Dialed) {
        let (rank_table, now) = (&self.rank_state.rank_table, Instant::now());
        let Member { address, network, group, .. } = &rank_table.members[peer];
        let endpoints = match route {
            _ if *network == rank_table.own().network => {
                Vec::from_iter(address.loopback.map(|it| Endpoint::Tcp(it, None)))
            }
            Some((source, ip)) => {
                vec![Endpoint::Tcp(SocketAddr::new(ip, address.port), Some(source))]
            }
            None => Endpoint::remote(address),
        };
        // A further route is tried once, and its failure fails no rank.
        let (rank, until) = match route {
            Some(_) => (std::sync::Weak::new(), Some(now)),
            None => (
                Arc::downgrade(&self.rank_state),
                self.host_timeout.and_then(|limit| (now + DIAL_SLACK).checked_add(limit)),
            ),
        };
        thread::if_running(|driver| {
            let keyring = driver.jobs.get(&self.place?.0)?.keyring.clone();
            let request = Request {
                keyring,
                listener: Some(address.name),
                purpose: Purpose::Data,
                encrypts: self.encrypts && *group != rank_table.own().group,
                endpoints,
            };
            Some(driver.dial(request, Requester::Transport { rank, until, done }))
        });
    }

    fn offer_slab(&self, to: usize, slab: usize) {
        let Some(((_, id), file)) = self.place.zip(heap::file(slab)) else { return };
        let Some(inode) = memory::inode(&*file) else { return };
        let label = Label::Slab { context: id.context, from: id.rank, to: to as u32, slab, inode };
        thread::if_running(|driver| {
            if driver.protocol.group(id).is_some() {
                driver
                    .protocol
                    .with(id, |_, scope| scope.send_file(to as u32, label, Attachment(Some(file))));
            }
        });
    }

    fn has_died(&self, rank: usize) -> bool {
        self.rank_state.events().departure(rank).is_some_and(Departure::is_death)
    }

    fn is_running(&self, rank: usize) -> bool {
        let asked = |driver: &Driver| {
            Some(driver.protocol.group(self.place?.1)?.1.asked.get(&(rank as u32))?.0)
        };
        thread::read(asked).is_none_or(|since| since.elapsed() < REPORT_LIMIT)
    }

    fn wake(&self) {
        self.rank_state.wake();
    }

    fn addresses(&self, rank: usize) -> Vec<IpAddr> {
        self.rank_state.rank_table.members[rank].address.addresses.clone()
    }
}
