//! Watches for ranks of a parent that will never come to the bootstrap of its child.
//!
//! The bootstrap server sees a rank go only once it has come.

use super::job::JobHandle;
use super::membership::Membership;
use super::node;
use super::rank_table::list;
use super::rendezvous::tag_of;
use super::server::INIT_BOOTSTRAP;
use crate::error::{Error, Fault, Result};
use crate::wire::{Invitation, Message};

#[derive(Clone, Copy)]
pub struct Watchdog<'a> {
    pub parent: &'a Membership,
    /// The parent's ranks that are expected, in the child's order.
    pub ranks: &'a [usize],
    /// The collective on the parent that a rank must finish before it can come, or zero.
    pub call: u64,
}

impl Watchdog<'_> {
    /// Fails if one of the ranks cannot come, naming it by its number in the child.
    pub(super) fn look(&self) -> Result<()> {
        let Self { parent, ranks, call } = *self;
        let Some(job) = parent.job() else { return Ok(()) };
        if let Some((_, error)) = parent.failure().filter(|failure| call > 0 && failure.0 <= call) {
            return Err(error);
        }
        // Its ranks are the parent's, so they are left out.
        parent.check_intent().map_err(|error| error.with_fault(Fault::Mismatch, Vec::new()))?;
        let own = parent.rank_table.rank;
        // The first asks after all the others, and they after it.
        let asked = if ranks[0] == own { &ranks[1..] } else { &ranks[..1] };
        asked.iter().for_each(|rank| parent.probe(*rank));
        let gone = node::with(|node| {
            for rank in asked {
                node.connect(job.tag, parent.rank_table.members[*rank].address.name);
            }
            let mut others = ranks.iter().enumerate().filter(|(_, rank)| **rank != own);
            others.find_map(|(new, rank)| Some((new, parent.departure_of(node, job.tag, *rank)?)))
        });
        gone.map_or(Ok(()), |(rank, how)| {
            let error = Error::remote(format!("{} {how}", list(&[rank])));
            Err(error.with_fault(how.fault(), vec![rank]))
        })
    }
}

/// An id that this process made for a grow. Until this is dropped, ranks that come to a bootstrap
/// which has failed hear why. Afterwards, nobody is kept waiting.
pub struct Offer {
    pub invitation: Invitation,
    _job: JobHandle,
}

impl Offer {
    pub fn new(invitation: Invitation) -> Result<Self> {
        let job = JobHandle::open(tag_of(&invitation.key), invitation.key, true)?;
        Ok(Self { invitation, _job: job })
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        let error = Error::remote("the communicator that the unique id was made for is gone");
        cancel(&self.invitation, error.with_fault(Fault::Left, Vec::new()));
    }
}

/// If this process made the id and still waits for its ranks, fails them with `error`.
pub fn cancel(invitation: &Invitation, error: Error) {
    let tag = tag_of(&invitation.key);
    node::if_running(|node| {
        if let Some(job) = node.jobs.get_mut(&tag).filter(|job| job.admits) {
            job.servers.entry(INIT_BOOTSTRAP).or_default();
            let withdrawal = Message::Withdraw { bootstrap: INIT_BOOTSTRAP, error };
            node.send(tag, node.address.name, withdrawal, None);
        }
    });
}
