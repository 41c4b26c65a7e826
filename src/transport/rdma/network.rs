//! What an init does: it opens the process's endpoint, and checks that the ranks' endpoints match.

use super::device::Place;
use super::fabric::Fabric;
use super::message::Contact;
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::os::{self, sync::Mutex};
use crate::transport::{Joining, Prepared};
use crate::wire::{self, Member, Name};
use std::collections::BTreeSet;
use std::sync::Arc;

pub fn check_settings(settings: &Settings) -> Result<()> {
    if settings.has_programs_secret() {
        return Err(Error::usage(
            "COLLRS_TRANSPORT is rdma, whose data is not encrypted, but ncclSetEncryption has set a \
             key; unset COLLRS_TRANSPORT",
        ));
    }
    Ok(())
}

pub fn contact_of(endpoint: &[u8]) -> Result<Contact> {
    wire::decode(endpoint)
}

pub fn check_peers(members: &[Member]) -> Result<()> {
    let first = contact_of(&members[0].address.endpoint)?;
    for (rank, member) in members.iter().enumerate() {
        let Contact { provider, protocol, .. } = contact_of(&member.address.endpoint)?;
        let difference = match first.provider {
            ref ours if *ours != provider => {
                format!("rank {rank} has libfabric's provider {provider}, and rank 0 has {ours}")
            }
            _ if first.protocol != protocol => {
                format!(
                    "ranks 0 and {rank} differ in the protocol or the address family of {provider}"
                )
            }
            _ => continue,
        };
        let text = format!(
            "{difference}; give all ranks the same libfabric, FI_PROVIDER and kind of address"
        );
        return Err(Error::usage(text).with_fault(Fault::Mismatch, vec![0, rank]));
    }
    Ok(())
}

/// A process's endpoint. With a provider that has no card it may have two, since a job that stays on
/// its host listens on loopback alone.
pub struct Network {
    name: Name,
    /// Held while an endpoint is opened, which takes too long for the control plane to wait.
    opening: Mutex<()>,
    /// Each with whether it was opened for a job with other hosts.
    fabrics: Mutex<Vec<(Arc<Fabric>, bool)>>,
}

impl Network {
    pub fn new(name: Name) -> Self {
        Self { name, opening: Mutex::default(), fabrics: Mutex::default() }
    }

    pub fn prepare(&self, joining: &Joining) -> Result<Prepared> {
        let Joining { job, members, rank, address, .. } = *joining;
        let own = &members[rank];
        let is_far = members.iter().any(|other| other.network != own.network);
        let fabric = self.fabric(is_far, || {
            let before = members.iter().take_while(|other| other.address.name != own.address.name);
            let near = before.filter(|other| other.network == own.network);
            let local_rank = BTreeSet::from_iter(near.map(|other| other.address.name)).len();
            Fabric::open(
                self.name,
                &Place { addresses: is_far.then_some(&address.addresses), local_rank },
            )
        });
        let (fabric, token) =
            (fabric.map_err(|error| error.context("COLLRS_TRANSPORT is rdma"))?, os::random()?);
        fabric.check_stdio();
        let contact = fabric.with(|protocol| match &protocol.failure {
            None => Ok(protocol.open_job(job, token)),
            Some(why) => Err(Error::new(
                ErrorKind::System,
                format!("{why}; destroy every communicator to start anew"),
            )),
        })?;
        let link_speed = fabric.device.speed.filter(|_| !fabric.device.is_software());
        Ok(Prepared { endpoint: wire::encode(&contact), link_speed })
    }

    fn fabric(&self, is_far: bool, open: impl FnOnce() -> Result<Fabric>) -> Result<Arc<Fabric>> {
        let _turn = self.opening.lock();
        let serves = |(fabric, was_far): &&(Arc<Fabric>, bool)| {
            *was_far == is_far || !fabric.device.is_software()
        };
        if let Some((fabric, _)) = self.fabrics.lock().iter().find(serves) {
            return Ok(fabric.clone());
        }
        let fabric = Arc::new(open()?);
        self.fabrics.lock().push((fabric.clone(), is_far));
        Ok(fabric)
    }

    /// The one that [`prepare`](Self::prepare) gave this contact for.
    pub(super) fn fabric_of(&self, contact: &Contact) -> Option<Arc<Fabric>> {
        let fabrics = self.fabrics.lock();
        fabrics.iter().find(|(fabric, _)| fabric.address == contact.address).map(|it| it.0.clone())
    }

    pub fn close_job(&self, job: Name) {
        for (fabric, _) in self.fabrics.lock().iter() {
            fabric.with(|protocol| protocol.close_job(job));
        }
    }
}
