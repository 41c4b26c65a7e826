//! A rank's place in its job, and what its executor asks of the control thread.

use super::dial::Endpoint;
use super::job::JobHandle;
use super::neighbours::SPARE_LIFE;
use super::node;
use super::rank_state::RankState;
use crate::error::Error;
use crate::os::{heap, memory};
use crate::transport::{ControlPlane, Dialed, Network, Route};
use crate::wire::{Departure, Message, Name, Purpose};
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a rank that leaves waits for a process that does not answer, such as a stopped one.
const REPORT_LIMIT: Duration = Duration::from_millis(250);

struct Registration {
    job: JobHandle,
}

/// A rank state that the control thread knows of, until this is dropped.
pub struct Membership {
    rank_state: Arc<RankState>,
    /// A rank with no peers has none.
    registration: Option<Registration>,
}

impl Deref for Membership {
    type Target = Arc<RankState>;

    #[inline]
    fn deref(&self) -> &Arc<RankState> {
        &self.rank_state
    }
}

impl Membership {
    pub(super) fn solitary(rank_state: RankState) -> Self {
        Self { rank_state: Arc::new(rank_state), registration: None }
    }

    pub(super) fn enter(job: JobHandle, rank_state: RankState) -> Self {
        if rank_state.rank_table.members.len() == 1 {
            return Self::solitary(rank_state);
        }
        let rank_state = Arc::new(rank_state);
        node::with(|node| {
            let here = node.job(job.tag);
            here.ranks.insert((rank_state.context, rank_state.rank_table.rank), rank_state.clone());
            for (name, peer) in &here.peers {
                peer.gone
                    .iter()
                    .filter(|how| **how == Departure::Died)
                    .for_each(|how| rank_state.process_gone(*name, how));
            }
            rank_state.neighbours.dialed.iter().for_each(|name| node.keep_in_touch(job.tag, *name));
        });
        Self { rank_state, registration: Some(Registration { job }) }
    }

    /// Whether the job listens beyond its host with no secret.
    pub fn is_exposed(&self) -> bool {
        self.job().is_some_and(JobHandle::is_exposed)
    }

    pub(super) fn job(&self) -> Option<&JobHandle> {
        self.registration.as_ref().map(|registration| &registration.job)
    }

    fn send(&self, rank: usize, message: Message) {
        if let Some(job) = self.job() {
            node::with(|node| {
                node.send(job.tag, self.rank_table.members[rank].address.name, message, None)
            });
        }
    }

    /// Tells every rank that collectives from number `from_call` cannot finish. The notice has
    /// left this process when this returns.
    pub fn announce_failure(&self, from_call: u64, error: Error) {
        match self.job() {
            Some(_) => self.send(
                self.rank_table.rank,
                Message::Failed { context: self.context, from_call, error },
            ),
            None => drop(self.failed(from_call, &error)),
        }
    }

    /// Tells every rank that this one has revoked the communicator.
    pub fn announce_revoke(&self) {
        self.send(self.rank_table.rank, Message::Revoked { context: self.context });
    }

    /// Gives this rank's report to the adjacent ranks that share no memory with it, and gets theirs.
    /// Their control threads answer, whatever the ranks are doing.
    pub fn swap_reports(&self) {
        let mut ranks = self.rank_table.adjacent();
        ranks.retain(|rank| self.status_block_of(*rank).is_none());
        let Some(job) = self.job().filter(|_| !ranks.is_empty()) else { return };
        node::with(|node| self.report_to(node, job.tag, ranks.clone()));
        ranks.iter().for_each(|rank| self.probe(*rank));
        node::wait(Instant::now() + REPORT_LIMIT, |node| {
            let is_awaited = |rank: &usize| {
                self.is_silent(*rank, Duration::ZERO)
                    && self.departure_of(node, job.tag, *rank).is_none()
            };
            (!ranks.iter().any(is_awaited)).then_some(())
        });
    }

    /// Asks where `rank` stands, unless it has yet to answer. From then on its death is seen too.
    pub fn probe(&self, rank: usize) {
        if let Some(job) = self.job() {
            node::with(|node| self.probe_from(node, job.tag, rank));
        }
    }

    /// Asks where a silent rank of another host stands, at a rank there that sees its status block.
    pub fn probe_beside(&self, rank: usize, is_silent: impl Fn(usize) -> bool) {
        let members = &self.rank_table.members;
        let beside =
            |other: &usize| members[*other].group == members[rank].group && !is_silent(*other);
        if let Some(other) = (rank + 1..members.len()).chain(0..rank).find(beside) {
            self.send(other, Message::Probe { context: self.context, rank });
        }
    }

    /// The process's data connections, for a rank with peers that share no memory with it.
    pub fn network(&self) -> Arc<Network> {
        node::with(|node| node.network.clone()).expect("the init has listened for data")
    }

    /// What this rank's transports may ask for.
    pub fn control_plane(&self) -> Arc<dyn ControlPlane> {
        let job = self.registration.as_ref().map(|it| it.job.tag);
        Arc::new(ForTransports { rank_state: self.rank_state.clone(), job })
    }
}

struct ForTransports {
    rank_state: Arc<RankState>,
    job: Option<Name>,
}

impl ControlPlane for ForTransports {
    fn offer_slab(&self, to: usize, slab: usize) {
        let Some((job, file)) = self.job.zip(heap::file(slab)) else { return };
        let Some(inode) = memory::inode(&*file) else { return };
        let (context, from) = (self.rank_state.context, self.rank_state.rank_table.rank);
        let message = Message::Slab { context, from, to, slab, inode };
        let name = self.rank_state.rank_table.members[to].address.name;
        node::with(|node| node.send(job, name, message, Some(file)));
    }

    fn dial(&self, peer: usize, route: Option<Route>, done: Dialed) {
        let Some(job) = self.job else { return };
        let name = self.rank_state.rank_table.members[peer].address.name;
        node::with(|node| {
            let peer = node.peer(job, name);
            let endpoints = match route {
                None => peer.endpoints(Purpose::Data),
                Some((from, to)) => vec![Endpoint::From(from, (to, peer.address.port).into())],
            };
            let asker = route.is_none().then(|| Arc::downgrade(&self.rank_state));
            node.dial_for(job, Some(name), endpoints, Some((asker, done)));
        });
    }

    fn addresses(&self, rank: usize) -> Vec<IpAddr> {
        self.rank_state.rank_table.members[rank].address.addresses.clone()
    }

    fn wake(&self) {
        self.rank_state.wake();
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some(Registration { job }) =
            self.registration.as_ref().filter(|own| !own.job.is_inherited())
        {
            self.status_block().depart(false);
            node::with(|node| {
                node.job(job.tag).ranks.remove(&(self.context, self.rank_table.rank));
                node.set_alarm(Instant::now() + SPARE_LIFE);
            });
        }
    }
}
