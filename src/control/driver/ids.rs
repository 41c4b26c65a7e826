//! Unique ids: the process that makes one hosts its init.

use super::environment::{Deadline, run};
use super::interfaces;
use super::job::{JobHandle, open_job};
use super::membership::Membership;
use super::rendezvous::{Rendezvous, init, tag_of};
use super::thread;
use crate::config::Settings;
use crate::control::protocol::Admission;
use crate::control::protocol::calls::{self, Timer};
use crate::error::{Error, Fault, Result};
use crate::wire::{Address, BootstrapId, Key, Maker};
use crate::{launcher, os};
use std::net::IpAddr;

/// Makes a unique id, and starts to wait for its ranks.
pub fn make_id(settings: &Settings) -> Result<BootstrapId> {
    if let Some(text) = &settings.comm_id {
        launcher::parse_comm_id(text)?;
    }
    let offered = interfaces::offered_under(settings)?;
    host(offered.iter().map(|interface| interface.address).collect(), Some(settings))
}

/// Makes a unique id for ranks on this host alone.
pub fn make_local_id() -> Result<BootstrapId> {
    host(Vec::new(), None)
}

fn host(addresses: Vec<IpAddr>, settings: Option<&Settings>) -> Result<BootstrapId> {
    let key = Key(os::random()?);
    thread::start(|driver| {
        if !addresses.is_empty() {
            driver.listeners.listen_tcp(false, settings.and_then(|it| it.port_range.as_ref()))?;
        }
        let ticket = open_job(driver, tag_of(&key), key, true)?.ticket;
        driver.protocol.admit(
            tag_of(&key),
            Admission { ticket, host_timeout: settings.and_then(|it| it.host_timeout) },
        );
        let Address { name, port, .. } = driver.listeners.address;
        let has_comm_id = settings.is_some_and(|settings| settings.comm_id.is_some());
        Ok(BootstrapId { key, maker: Maker { name, has_comm_id, port, addresses } })
    })
}

/// Stops waiting for the ranks of a unique id, if it is this process that waits.
pub fn release_id(id: &BootstrapId) {
    thread::if_running(|driver| {
        if driver.name() == id.maker.name {
            driver.protocol.admissions.remove(&tag_of(&id.key));
            driver.stop_listening_for(tag_of(&id.key));
        }
    });
}

/// If this process made the id and still waits for its ranks, fails them with `error`.
pub fn cancel(id: &BootstrapId, error: Error) {
    thread::if_running(|driver| driver.protocol.cancel(tag_of(&id.key), error));
}

/// An id that this process made for a grow. Until this is dropped, ranks that come to a bootstrap
/// which has failed hear why. Afterwards, nobody is kept waiting.
pub struct GrowthId {
    pub id: BootstrapId,
    _job: JobHandle,
}

impl GrowthId {
    pub fn new(id: BootstrapId) -> Result<Self> {
        Ok(Self { _job: JobHandle::open(tag_of(&id.key), id.key, true)?, id })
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
    let (rendezvous, rank) = (Rendezvous::at_maker(id), parent.rank_table.rank);
    let Some(group) = parent.id() else { return init(&rendezvous, rank, size, deadline) };
    let found = rendezvous.find(rank, deadline, &mut Timer::for_init(deadline, "init"));
    let root = found.as_ref().map(|found| found.1.clone()).map_err(Error::clone);
    run(calls::grow(deadline, root, group, size as u32, parent.status_block().completed()))
}
