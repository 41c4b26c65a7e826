//! Makes a communicator of ranks that know where the others are: shares each host's memory, and
//! connects each process to the few others that it watches.

use super::client::{BootstrapClient, Deadline};
use super::membership::Membership;
use super::neighbours::Neighbours;
use super::node;
use super::rank_state::RankState;
use super::rank_table::RankTable;
use super::server::INIT_BOOTSTRAP;
use crate::error::Result;
use crate::logging::emit;
use crate::transport::shm::{Reservation, Segment};
use crate::wire::{Member, Message};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

/// Forms the communicator of `ranks` of `parent`, in that order. Only they call, with the same
/// `context`, which no other communicator of the job has.
pub fn derive(
    parent: &Membership,
    ranks: &[usize],
    context: u64,
    deadline: &Deadline,
) -> Result<Membership> {
    let Some(job) = parent.job().filter(|_| ranks.len() > 1) else { return super::solitary() };
    let rank_table = &parent.rank_table;
    let mut members: Vec<Member> =
        ranks.iter().map(|&rank| rank_table.members[rank].clone()).collect();
    let rank = ranks.iter().position(|&rank| rank == rank_table.rank).expect("only members call");
    let mut client = BootstrapClient::new(
        job.clone(),
        members[0].address.name,
        context | 1,
        rank,
        ranks.len(),
        deadline,
    );
    client.homes = members.iter().map(|member| member.address.name).collect();
    gathered(client, |client| {
        // Memory may be sent only to ranks that have joined the bootstrap.
        let gpus = client.exchange(Ok(deadline.gpu), false)?;
        members.iter_mut().zip(gpus).for_each(|(member, gpu)| member.gpu = gpu);
        complete(client, members, context)
    })
}

/// Registers the communicator of `_ranks` of `parent`, with no word to them. They must not use it
/// until all have done so.
pub fn enter(
    parent: &Membership,
    _ranks: &[usize],
    context: u64,
    rank_table: RankTable,
    segment: Segment,
) -> Membership {
    match parent.job().filter(|_| rank_table.members.len() > 1) {
        Some(job) => Membership::enter(job.clone(), RankState::new(context, rank_table, segment)),
        None => Membership::solitary(RankState::new(0, rank_table, segment)),
    }
}

/// Runs a bootstrap. If this rank fails, so does every other, with its reason.
pub(super) fn gathered(
    mut client: BootstrapClient,
    body: impl FnOnce(&mut BootstrapClient) -> Result<Membership>,
) -> Result<Membership> {
    let formed = body(&mut client).inspect_err(|error| client.withdraw(error))?;
    let is_init = client.bootstrap == INIT_BOOTSTRAP;
    drop(client);
    // The host would otherwise keep a socket for every process.
    if is_init && formed.job().is_some() {
        node::with(|node| node.retire_spares(Duration::ZERO));
    }
    Ok(formed)
}

pub(super) fn complete(
    client: &mut BootstrapClient,
    members: Vec<Member>,
    context: u64,
) -> Result<Membership> {
    let rank_table = RankTable::new(members, client.rank, client.deadline.settings.transport);
    let watched = Neighbours::new(&rank_table.members, rank_table.own()).dialed;
    let tag = client.job.tag;
    node::with(|node| {
        for member in &rank_table.members {
            let peer = node.peer(tag, member.address.name);
            peer.near = Some(member.network == rank_table.own().network);
            // A split passes on what the job's init learnt; the address that worked stays first.
            if (peer.address.name, peer.address.port, peer.address.loopback)
                != (member.address.name, member.address.port, member.address.loopback)
                || peer.address.addresses.len() != member.address.addresses.len()
            {
                peer.address = member.address.clone();
            }
            if peer.near == Some(true) {
                node.insist_on_unix(tag, member.address.name);
            }
        }
        watched.iter().for_each(|name| node.connect(tag, *name));
    });
    let segment = share_memory(client, &rank_table, context)?;
    for name in watched {
        client
            .wait(|node| {
                node.connect(tag, name);
                node.channel_to(tag, name)
                    .map(|_| Ok(()))
                    .or_else(|| client.gone(node, name).map(Err))
            })?
            .map_err(|guess| client.hear_the_host_out(guess))?;
    }
    let membership =
        Membership::enter(client.job.clone(), RankState::new(context, rank_table, segment));
    client.exchange(Ok(()), true)?;
    let rank_table = &membership.rank_table;
    let sharing = rank_table.local_ranks.iter().flatten().count() - 1;
    emit!(
        Info,
        "rank {} of {} joined communicator {context:016x}: {sharing} peers over shared memory, {} over TCP",
        rank_table.rank,
        client.size,
        client.size - 1 - sharing
    );
    Ok(membership)
}

/// Unless the ranks of a host share an arena already, the lowest makes one, and passes it over the
/// others' Unix sockets.
fn share_memory(
    client: &mut BootstrapClient,
    rank_table: &RankTable,
    context: u64,
) -> Result<Segment> {
    let sharers: Vec<usize> =
        (0..client.size).filter(|&rank| rank_table.local_ranks[rank].is_some()).collect();
    let budget = rank_table.tuned(client.deadline.settings)?.settings.staging_size;
    let proof = context ^ sharers[0] as u64;
    let own = rank_table.local_ranks[client.rank].expect("a rank sits in its own segment");
    let names = Vec::from_iter(sharers.iter().map(|&rank| rank_table.members[rank].address.name));
    let reservation = Reservation::new(&names, own, budget);
    let offers = client.exchange(Ok(reservation.offer()), false)?;
    let offers = Vec::from_iter(sharers.iter().map(|&rank| offers[rank]));
    if let Ok(segment) = reservation.join(&offers) {
        return Ok(segment);
    }
    let tag = client.job.tag;
    if sharers[0] == client.rank {
        let (mapping, file) = Segment::create(&offers, budget, proof)?;
        let (file, message) = (Arc::new(file), Message::Memory { bootstrap: client.bootstrap });
        node::with(|node| {
            for name in sharers.iter().map(|&rank| client.homes[rank]).collect::<BTreeSet<_>>() {
                if name == node.address.name {
                    node.deliver(tag, message.clone(), Some(Ok(mapping.clone())));
                } else {
                    node.send(tag, name, message.clone(), Some(file.clone()));
                }
            }
        });
    }
    let mapping = client.wait(|node| client.mail(node).memory.take())?;
    Segment::attach(mapping?, &names, own, &offers, budget, proof)
}
