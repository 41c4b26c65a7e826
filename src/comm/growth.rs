//! Growing a communicator: a fresh init, in which its members keep their ranks.

use super::call::Call;
use super::communicator::Communicator;
use super::id::UniqueId;
use super::recovery::{commit, topic};
use super::state::Formed;
use crate::config::Settings;
use crate::control::{self, Agreement, Deadline, Offer, Watchdog};
use crate::error::{Error, Result};
use crate::wire::ID_BYTES;
use std::sync::atomic::Ordering::Relaxed;

impl Communicator {
    /// Makes the id for one [`grow`](Self::grow). One member calls this, and hands the id to the
    /// newcomers. It is good until this communicator is dropped.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let settings = Settings { comm_id: None, ..self.state.usable()?.settings.clone() };
        let invitation = control::invite(&settings)?;
        self.state.offers.lock().push(Offer::new(invitation.clone())?);
        Ok(UniqueId(invitation))
    }

    /// Makes a communicator of `size` ranks, in which the members of this one keep their numbers.
    ///
    /// All members call, as for a collective, and at least one passes the `id`. Each newcomer calls
    /// [`init_rank`](Self::init_rank) with that id, a number from [`size`](Self::size) on, and
    /// `size`. Either all members that survive get the new communicator, or none does. This one
    /// stays usable, unless one of its own ranks failed.
    pub fn grow(&self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        self.check_growth(size)?;
        let child = self.unformed_growth(self.config())?;
        child.join_grow(self, id, size).map(|()| child)
    }

    pub(crate) fn check_growth(&self, size: usize) -> Result<()> {
        let present = self.state.usable()?.size;
        if size <= present {
            let text = format!("nranks is {size}; to grow, it must be more than {present}");
            return Err(Error::argument(text));
        }
        control::check_size(size)
    }

    pub(crate) fn join_grow(
        &self,
        parent: &Self,
        id: Option<&UniqueId>,
        size: usize,
    ) -> Result<()> {
        let formed = parent.state.usable()?;
        let name = formed.executor.name();
        let mut used = id.cloned();
        let outcome = share_id(parent, formed, id)
            .and_then(|id| self.meet_newcomers(parent, formed, used.insert(id), size))
            .map_err(|error| error.context(format!("grow of {name:?}")));
        if let Some(UniqueId(used)) = used {
            if let Err(error) = &outcome {
                control::cancel(&used, error.clone());
            }
            parent.state.offers.lock().retain(|offer| offer.invitation.key != used.key);
        }
        self.form(outcome?, name.into(), &self.state.settings, None)
    }

    fn meet_newcomers(
        &self,
        parent: &Self,
        formed: &Formed,
        id: &UniqueId,
        size: usize,
    ) -> Result<control::Membership> {
        let (member, settings) = (formed.executor.member(), &self.state.settings);
        let (ranks, call) = (&Vec::from_iter(0..formed.size), member.status_block().completed());
        let aborted = || self.state.aborted.load(Relaxed) || parent.state.aborted.load(Relaxed);
        let deadline = Deadline::new(settings, &aborted)
            .on(self.gpu())
            .within(formed.executor.timeout())
            .watching(Watchdog { parent: member, ranks, call });
        let child = control::init_by_id(&id.0, formed.rank, size, &deadline);
        let agreement = Agreement { member, ranks, topic: topic("grow", &call.to_le_bytes()) };
        self.with_deadline(&parent.state, "grow", |deadline| commit(&agreement, child, &deadline))
    }
}

/// Gives every member the id that one of them has.
fn share_id(parent: &Communicator, formed: &Formed, id: Option<&UniqueId>) -> Result<UniqueId> {
    const NONE: [u8; ID_BYTES] = [0; ID_BYTES];
    let mut ids = vec![NONE; formed.size];
    ids[formed.rank] = id.map_or(NONE, UniqueId::to_bytes);
    parent.run(Call::all_gather_in_place(ids.as_flattened_mut()))?;
    let mut given = ids.iter().enumerate().filter(|(_, id)| **id != NONE);
    let (first, id) = given.next().ok_or_else(|| {
        Error::argument("no member passed the unique id (uniqueId); the one that made it must")
    })?;
    match given.find(|(_, other)| *other != id) {
        Some((rank, _)) => Err(Error::argument(format!(
            "ranks {first} and {rank} passed different unique ids (uniqueId)"
        ))),
        None => UniqueId::from_bytes(id),
    }
}
