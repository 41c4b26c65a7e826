//! Unique ids: the process that makes one hosts its init.

use super::environment::{Deadline, run_in_job};
use super::interfaces;
use super::job::{JobHandle, open_job};
use super::membership::Membership;
use super::rendezvous::{Rendezvous, init, keyring_of, tag_of};
use super::thread;
use crate::auth::PublicKey;
use crate::config::Settings;
use crate::control::protocol::Admission;
use crate::control::protocol::calls::{self, Timer};
use crate::error::{Error, Fault, Result};
use crate::wire::{BootstrapId, Key, Maker, Name};
use crate::{launcher, os};
use std::net::IpAddr;

/// Makes a unique id, and starts to wait for its ranks.
pub fn make_id(settings: &Settings) -> Result<BootstrapId> {
    if let Some(text) = &settings.comm_id {
        launcher::parse_comm_id(text)?;
    }
    host(offered(settings)?, None, settings)
}

/// Makes an id that holds no secret, and admits the processes with these keys.
pub fn make_public_id(ranks: &[PublicKey], settings: &Settings) -> Result<BootstrapId> {
    host(offered(settings)?, Some(ranks), settings)
}

/// Makes a unique id for ranks on this host alone.
pub fn make_local_id() -> Result<BootstrapId> {
    host(Vec::new(), None, &Settings { comm_id: None, ..Settings::from_env()? })
}

fn offered(settings: &Settings) -> Result<Vec<IpAddr>> {
    Ok(interfaces::offered_under(settings)?.iter().map(|interface| interface.address).collect())
}

fn host(
    addresses: Vec<IpAddr>,
    ranks: Option<&[PublicKey]>,
    settings: &Settings,
) -> Result<BootstrapId> {
    let (is_public, has_comm_id) = (ranks.is_some(), ranks.is_none() && settings.comm_id.is_some());
    let maker = Maker { name: Name::default(), is_public, has_comm_id, port: 0, addresses };
    let mut id = BootstrapId { key: Key(os::random()?), maker };
    let keyring = keyring_of(&id, ranks.unwrap_or_default(), settings)?;
    let admission = Admission { ticket: keyring.ticket()?, host_timeout: settings.host_timeout };
    thread::start(|driver| {
        driver.listeners.listen_on(&id.maker.addresses, settings)?;
        open_job(driver, &keyring)?;
        driver.protocol.admit(keyring.tag, admission);
        (id.maker.name, id.maker.port) = (driver.name(), driver.listeners.address.port);
        Ok(id)
    })
}

/// Stops waiting for the ranks of a unique id, if it is this process that waits.
pub fn release_id(id: &BootstrapId) {
    thread::if_running(|driver| {
        if driver.name() == id.maker.name {
            driver.protocol.admissions.remove(&tag_of(id));
            driver.stop_listening_for(tag_of(id));
        }
    });
}

/// If this process made the id and still waits for its ranks, fails them with `error`.
pub fn cancel(id: &BootstrapId, error: Error) {
    thread::if_running(|driver| driver.protocol.cancel(tag_of(id), error));
}

/// An id that this process made for a grow. Until this is dropped, ranks that come to a bootstrap
/// which has failed hear why. Afterwards, nobody is kept waiting.
pub struct GrowthId {
    pub id: BootstrapId,
    _job: JobHandle,
}

impl GrowthId {
    pub fn new(id: BootstrapId, settings: &Settings) -> Result<Self> {
        Ok(Self { _job: JobHandle::open(&keyring_of(&id, &[], settings)?)?, id })
    }
}

impl Drop for GrowthId {
    fn drop(&mut self) {
        let error = Error::remote("the communicator that the unique id was made for is gone");
        cancel(&self.id, error.with_fault(Fault::Left, Vec::new()));
    }
}

/// A member's part of a grow to `size` ranks, right after the collective that gave it the id.
pub fn grow(
    parent: &Membership,
    id: &BootstrapId,
    size: usize,
    deadline: &Deadline,
) -> Result<Membership> {
    let (rendezvous, rank) = (Rendezvous::at_maker(id, deadline.settings)?, parent.rank_table.rank);
    let Some(group) = parent.id() else { return init(&rendezvous, rank, size, deadline) };
    let _joining = rendezvous.show_joining([rank, size], deadline);
    let found = rendezvous.find(rank, deadline, &mut Timer::for_init(deadline, "init"));
    let root = found.as_ref().map(|found| found.1.clone()).map_err(Error::clone);
    run_in_job(calls::grow(deadline, root, group, size as u32, parent.status_block().completed()))
}
