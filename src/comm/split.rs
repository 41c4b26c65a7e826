//! A split, as one collective call on the parent.
//!
//! An allgather carries each rank's colour and key, and its offer of a slot in the memory that its
//! host's ranks share already. Each rank then registers its child with its own control plane, and a
//! barrier shows that all have. So no control message is sent, and no thread is woken.
//!
//! The ranks of a child go through a bootstrap instead if one of them has no slot left, or is on
//! another GPU than in the parent, or if the parent is revoked.

use super::communicator::Communicator;
use super::lifecycle::context_of_child;
use super::state::{Formed, State};
use super::survey::preliminary;
use crate::config::Transport;
use crate::control::{self, Membership, RankTable};
use crate::cuda::await_other_gpus;
use crate::engine::{Chain, Operation, Touch, Work};
use crate::error::{Error, Fault, Result};
use crate::transport::shm::{Offer, Reservation};
use crate::types::{Collective, Routine};
use crate::wire::{self, Fingerprint};
use std::sync::atomic::Ordering::Relaxed;

/// A rank's colour, which is negative if it has none, and its key.
pub(super) type Choice = [i64; 2];

/// A rank's choice and its offer. It fits in a cell of a ring.
type Record = [[u64; 2]; 2];

/// What a rank brings to a split, and what it learns.
struct Split<'a> {
    parent: &'a Membership,
    transport: Transport,
    occasion: &'a [u8],
    records: Vec<Record>,
    reservation: Option<Reservation>,
    child: Option<Membership>,
}

/// The call's stages. Its caller waits for it, and so keeps the split alive.
struct Stages {
    split: *mut Split<'static>,
    started: u8,
}

// SAFETY: the caller leaves the split alone until the call has ended, and its parts are `Send`.
unsafe impl Send for Stages {}

/// The parent's ranks that have the colour of rank `own`, in the child's order.
fn ranks_beside(own: usize, choices: &[Choice]) -> Vec<usize> {
    let has_color = |rank: &usize| choices[*rank][0] == choices[own][0];
    let mut ranks = Vec::from_iter((0..choices.len()).filter(has_color));
    ranks.sort_by_key(|&rank| choices[rank][1]);
    ranks
}

impl Split<'_> {
    fn choices(&self) -> Vec<Choice> {
        self.records.iter().map(|record| record[0].map(u64::cast_signed)).collect()
    }

    /// Registers this rank's child, if all its ranks have a slot.
    fn enter(&mut self) -> Result<()> {
        let (parent, own) = (self.parent, self.parent.rank_table.rank);
        let Some(reservation) = self.reservation.take() else { return Ok(()) };
        let ranks = ranks_beside(own, &self.choices());
        let offer = |rank: &usize| Offer(self.records[*rank][1]);
        if !ranks.iter().all(|rank| offer(rank).is_ready()) {
            return Ok(());
        }
        let members = ranks.iter().map(|&rank| parent.rank_table.members[rank].clone()).collect();
        let rank = ranks.iter().position(|&rank| rank == own).expect("it has its own colour");
        let rank_table = RankTable::new(members, rank, self.transport);
        let local = ranks.iter().filter(|rank| parent.rank_table.local_ranks[**rank].is_some());
        let segment = reservation.join(&Vec::from_iter(local.map(offer))).map_err(|_| {
            let error = Error::remote("a peer offered memory that is not this communicator's");
            error.with_fault(Fault::Broken, vec![own])
        })?;
        let context = context_of_child(parent, &ranks, self.occasion);
        self.child = Some(control::enter(parent, &ranks, context, rank_table, segment));
        Ok(())
    }
}

impl Chain for Stages {
    fn fingerprint(&self) -> Fingerprint {
        preliminary(Routine::Split, Collective::Barrier).fingerprint()
    }

    fn next(&mut self) -> Result<Option<Operation>> {
        // SAFETY: the split outlives the call, and no stage is running.
        let split = unsafe { &mut *self.split };
        self.started += 1;
        Ok(match self.started {
            1 => {
                let records = split.records.as_mut_ptr();
                Some(Operation {
                    input: records.wrapping_add(split.parent.rank_table.rank).cast(),
                    output: records.cast(),
                    count: size_of::<Record>(),
                    ..preliminary(Routine::Split, Collective::AllGather)
                })
            }
            2 => Some(split.enter().map(|()| preliminary(Routine::Split, Collective::Barrier))?),
            _ => None,
        })
    }

    fn touches(&self) -> Vec<Touch> {
        Vec::new()
    }
}

impl Communicator {
    /// Makes a communicator of each set of ranks that give the same `color`, ordered by `key` and
    /// then by their rank here. All ranks call it; one with no colour gets `None`.
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        let child = self.unformed_child(self.config())?;
        Ok(child.join_split(self, color, key)?.then_some(child))
    }

    /// False if this rank has no colour, and so stays unformed.
    pub(crate) fn join_split(&self, parent: &Self, color: Option<u32>, key: i32) -> Result<bool> {
        self.join_by_choice(parent, [color.map_or(-1, i64::from), key.into()], |_| Ok(()))
    }

    /// A split by this rank's `own` colour and key, if `vet` accepts those of all ranks.
    pub(super) fn join_by_choice(
        &self,
        parent: &Self,
        own: Choice,
        vet: impl FnOnce(&[Choice]) -> Result<()>,
    ) -> Result<bool> {
        let ((choices, occasion), child, call) = if parent.is_revoked() {
            (self.agree_on_choices(&parent.state, own)?, None, 0)
        } else {
            let occasion = wire::encode(&("split", parent.state.children.load(Relaxed)));
            let (choices, child) = self.gather_choices(&parent.state, own, &occasion)?;
            // A call that was refused on this rank alone must not count.
            parent.state.children.fetch_add(1, Relaxed);
            ((choices, occasion), child, parent.completed())
        };
        vet(&choices)?;
        let Formed { executor, rank, .. } = parent.state.formed()?;
        let bootstrap = || {
            let ranks = &ranks_beside(*rank, &choices);
            let number = context_of_child(executor.member(), ranks, &occasion);
            self.among(&parent.state, |member, deadline| {
                control::derive(member, ranks, number, call, deadline)
            })
            .map_err(|error| error.context("split"))
        };
        let join = |color| {
            let child = child.map_or_else(bootstrap, Ok)?;
            self.form_child(child, format!("{}/{color}", executor.name()), &parent.state)
        };
        let joined = if own[0] < 0 { Ok(false) } else { join(own[0]).map(|()| true) };
        // Ranks of other colours pin memory too.
        let is_aborted = || self.state.aborted.load(Relaxed);
        await_other_gpus(executor, &occasion, self.state.settings.init_timeout, is_aborted);
        joined
    }

    /// Gives every rank's choice, and this rank's child unless that needs a bootstrap.
    fn gather_choices(
        &self,
        parent: &State,
        own: Choice,
        occasion: &[u8],
    ) -> Result<(Vec<Choice>, Option<Membership>)> {
        let formed = parent.usable()?;
        formed.settle()?;
        let member = formed.executor.member();
        let has_place = own[0] >= 0 && self.gpu() == member.rank_table.own().gpu;
        let reservation = has_place.then(|| member.segment.reserve());
        let offer = reservation.as_ref().map(Reservation::offer).unwrap_or_default();
        let mut records = vec![Record::default(); formed.size];
        records[formed.rank] = [own.map(i64::cast_unsigned), offer.0];
        let transport = parent.settings.transport;
        let mut split =
            Split { parent: member, transport, occasion, records, reservation, child: None };
        let stages = Stages { split: (&raw mut split).cast(), started: 0 };
        // SAFETY: the work is on the split alone, which stays until the call has returned.
        unsafe { formed.executor.run(Work::Chain(Box::new(stages))) }?;
        Ok((split.choices(), split.child))
    }
}
