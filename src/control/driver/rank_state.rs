//! One rank of one communicator, as its engine and the control thread share it.

use super::activity::ActivityLog;
use super::rank_table::RankTable;
use crate::control::protocol::{Health, StatusBlocks};
use crate::error::Error;
use crate::os::sync::{Mutex, MutexGuard};
use crate::transport::Delivery;
use crate::transport::shm::{Segment, StatusBlock, doorbell};
use crate::wire::{Departure, Report};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

/// What the control thread has learnt for a rank.
#[derive(Default)]
pub struct Events {
    pub health: Health,
    /// Whether a rank that has gone fails only the calls that need it.
    pub fails_on_need: bool,
    /// This process lacks something that the rank needs.
    pub trouble: Option<Error>,
    /// For the engine to hand to its links.
    pub deliveries: Vec<Delivery>,
}

impl Events {
    /// Whether the failure, if there is one, stops even the calls that could still finish.
    pub fn stops_every_call(&self) -> bool {
        !self.fails_on_need || !self.health.is_only_departure()
    }
}

impl std::ops::Deref for Events {
    type Target = Health;

    fn deref(&self) -> &Health {
        &self.health
    }
}

pub struct RankState {
    /// Tells this communicator from the others of its processes.
    pub context: u64,
    pub rank_table: RankTable,
    pub segment: Segment,
    pub activity: ActivityLog,
    local_rank: usize,
    /// Counts the changes that the engine should look at.
    version: AtomicU32,
    events: Mutex<Events>,
}

impl RankState {
    pub fn new(context: u64, rank_table: RankTable, segment: Segment) -> Self {
        let local_rank =
            rank_table.local_ranks[rank_table.rank].expect("a rank sits in its own segment");
        let (activity, version, events) = Default::default();
        Self { context, rank_table, segment, activity, local_rank, version, events }
    }

    #[inline]
    pub fn status_block(&self) -> &StatusBlock {
        self.segment.status_block(self.local_rank)
    }

    pub fn status_block_of(&self, rank: usize) -> Option<&StatusBlock> {
        self.rank_table.local_ranks[rank].map(|local_rank| self.segment.status_block(local_rank))
    }

    /// Whether some peer shares no memory with it.
    pub fn needs_connections(&self) -> bool {
        self.rank_table.local_ranks.contains(&None)
    }

    #[inline]
    pub fn version(&self) -> u32 {
        // Acquires the release in `alert`.
        self.version.load(Acquire)
    }

    /// The control thread takes this lock under its own, so no call of the control plane may hold it.
    pub fn events(&self) -> MutexGuard<'_, Events> {
        self.events.lock()
    }

    /// Has the engine look at the events, and at whatever else the caller has changed.
    pub fn alert(&self) {
        self.version.fetch_add(1, Release);
        self.wake();
    }

    pub(super) fn wake(&self) {
        doorbell::before_ringing();
        self.status_block().doorbell().ring(doorbell::EVENTS);
    }

    pub(super) fn tell(&self, change: impl FnOnce(&mut Events)) {
        change(&mut self.events());
        self.alert();
    }

    pub fn failure(&self) -> Option<(u64, Error)> {
        self.events().failure.clone()
    }

    pub fn set_fails_on_need(&self, on_need: bool) {
        self.tell(|events| events.fails_on_need = on_need);
    }

    pub fn cannot_go_on(&self, error: Error) {
        self.tell(|events| _ = events.trouble.get_or_insert(error));
    }
}

impl StatusBlocks for RankState {
    fn report(&self, rank: usize) -> Option<Report> {
        self.status_block_of(rank).map(StatusBlock::report)
    }

    fn departure(&self, rank: usize) -> Option<Departure> {
        self.status_block_of(rank)?.departure()
    }
}
