//! Growing a communicator: a fresh init, in which its members keep their ranks.

use super::call::Call;
use super::communicator::Communicator;
use super::id::UniqueId;
use super::state::Formed;
use crate::config::Settings;
use crate::control::{self, GrowthId};
use crate::error::{Error, Result};
use crate::wire::ID_BYTES;

impl Communicator {
    /// Makes the id for one [`grow`](Self::grow). One member calls this, and hands the id to the
    /// newcomers. It is good until this communicator is dropped.
    pub fn unique_id(&self) -> Result<UniqueId> {
        self.state.usable()?;
        let settings = Settings { comm_id: None, ..self.state.settings.clone() };
        let id = control::make_id(&settings)?;
        self.state.growth_ids.lock().push(GrowthId::new(id.clone(), &settings)?);
        Ok(UniqueId(id))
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
            .and_then(|id| {
                let UniqueId(id) = used.insert(id);
                self.among(&parent.state, |member, deadline| {
                    control::grow(member, id, size, deadline)
                })
            })
            .map_err(|error| error.context(format!("grow of {name:?}")));
        if let Some(UniqueId(used)) = used {
            if let Err(error) = &outcome {
                control::cancel(&used, error.clone());
            }
            parent.state.growth_ids.lock().retain(|made| made.id.key != used.key);
        }
        self.form(outcome?, name.into(), None)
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
