//! An init: ranks that know nothing of each other learn who is where.

use super::client::{BootstrapClient, Deadline};
use super::form::{complete, gathered};
use super::interfaces;
use super::membership::Membership;
use super::node::{self, socket_name};
use super::rank_state::RankState;
use super::rank_table::RankTable;
use super::rendezvous::{Rendezvous, warn_of_no_secret};
use crate::config::{Settings, Transport};
use crate::error::{Error, Fault, Result};
use crate::os::{self, host, net};
use crate::transport::Network;
use crate::transport::shm::Segment;
use crate::tuning;
use crate::wire::{self, Address, Gpu, Member, Name};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::io::ErrorKind::WouldBlock;

pub const MOST_RANKS: usize = 1 << 16;

/// What a rank says of itself first.
#[derive(Serialize, Deserialize)]
pub struct Introduction {
    process: Name,
    nonce: [u8; 8],
    hostid: Option<String>,
    hostname: String,
    pid: u32,
    kernel: [u8; 8],
    core_mask: Vec<u64>,
    core_quota: Option<f64>,
    settings: [u8; 8],
    gpu: Option<Gpu>,
}

/// A communicator of one rank, outside any job.
pub fn solitary() -> Result<Membership> {
    let member =
        Member { host: host::name(), pid: std::process::id(), cores: 1, ..Member::default() };
    Ok(Membership::solitary(RankState::new(
        0,
        RankTable::new(vec![member], 0, Transport::Auto),
        Segment::solitary(),
    )))
}

pub fn check_size(size: usize) -> Result<()> {
    if !(1..=MOST_RANKS).contains(&size) {
        return Err(Error::argument(format!("nranks is {size}; expected 1 to {MOST_RANKS}")));
    }
    Ok(())
}

pub fn init(
    rendezvous: &Rendezvous,
    rank: usize,
    size: usize,
    deadline: &Deadline,
) -> Result<Membership> {
    init_noting(rendezvous, rank, size, deadline, &mut false)
}

/// [`init`], which sets `all_came` once it has found every rank.
pub(super) fn init_noting(
    rendezvous: &Rendezvous,
    rank: usize,
    size: usize,
    deadline: &Deadline,
    all_came: &mut bool,
) -> Result<Membership> {
    check_size(size)?;
    if rank >= size {
        return Err(Error::argument(format!("rank is {rank}; expected 0 to {}", size - 1)));
    }
    let client = rendezvous.attend(rank, size, deadline).map_err(|error| error.context("init"))?;
    gathered(client, |client| {
        let introduced = introduce(client);
        *all_came = client.homes.len() == size;
        let (members, context) = introduced?;
        complete(client, members, context)
    })
    .map_err(|error| error.context("init"))
}

fn introduce(client: &mut BootstrapClient) -> Result<(Vec<Member>, u64)> {
    let settings = client.deadline.settings;
    let process = node::with(|node| node.address.name);
    // Checked only now, so that every rank hears of a file that one of them cannot use.
    let own = tuning::load(settings).and_then(|_| os::random()).map(|nonce| Introduction {
        process,
        nonce,
        hostid: settings.hostid.clone(),
        hostname: host::name(),
        pid: std::process::id(),
        kernel: wire::digest(&[host::kernel_id().as_bytes()]),
        core_mask: host::core_mask(),
        core_quota: host::core_quota(),
        settings: wire::digest(&[&wire::encode(&settings.shared())]),
        gpu: client.deadline.gpu,
    });
    let ranks = client.exchange(own, false)?;
    client.homes = ranks.iter().map(|rank| rank.process).collect();
    if ranks.iter().any(|rank| rank.settings != ranks[0].settings) {
        return Err(disagreement(&client.exchange(Ok(settings.shared()), false)?));
    }

    let networks = client.exchange(find_network(&client.homes, process), false)?;
    let mut members = locate(&ranks, &networks);
    let remote = members.iter().position(|member| member.group != 0);
    if let (Transport::Shm, Some(remote)) = (settings.transport, remote) {
        let text =
            format!("COLLRS_TRANSPORT is shm, but ranks 0 and {remote} are on different hosts");
        return Err(Error::usage(text).with_fault(Fault::Mismatch, vec![0, remote]));
    }
    if remote.is_some() || settings.transport == Transport::Tcp {
        let offers = client.exchange(listen(client, &members, settings), false)?;
        for (member, (address, link_speed)) in members.iter_mut().zip(offers) {
            (member.address, member.link_speed) = (address, link_speed);
        }
    }
    Ok((members, u64::from_le_bytes(ranks[0].nonce)))
}

pub fn disagreement(settings: &[Vec<String>]) -> Error {
    let differs = |(rank, theirs): (usize, &Vec<String>)| {
        let (theirs, ours) =
            theirs.iter().zip(&settings[0]).find(|(theirs, ours)| theirs != ours)?;
        let text =
            format!("rank {rank} has {theirs}, and rank 0 has {ours}; all ranks need the same");
        Some(Error::usage(text).with_fault(Fault::Mismatch, vec![0, rank]))
    };
    settings
        .iter()
        .enumerate()
        .find_map(differs)
        .unwrap_or_else(|| Error::usage("the ranks' settings differ"))
}

/// The lowest rank whose Unix socket can be reached from here. Its name is random, so reaching it
/// proves a shared kernel and network namespace, which no host name could.
fn find_network(homes: &[Name], own: Name) -> Result<usize> {
    for (rank, home) in homes.iter().enumerate() {
        match (*home != own).then(|| net::connect_unix(&socket_name(home))) {
            Some(Err(error)) if error.raw_os_error() == Some(libc::ECONNREFUSED) => {}
            Some(Err(error)) if error.kind() != WouldBlock => {
                return Err(Error::system("look for ranks on this host", error));
            }
            _ => return Ok(rank),
        }
    }
    Err(Error::remote("the init's host left this rank out"))
}

pub fn locate(ranks: &[Introduction], networks: &[usize]) -> Vec<Member> {
    // Each kernel's ranks, and the cores that any of them may use.
    let mut kernels: HashMap<_, (usize, Vec<u64>)> = HashMap::new();
    // Each host's lowest rank, and its ranks.
    let mut groups = HashMap::new();
    for (index, rank) in ranks.iter().enumerate() {
        let (count, mask) = kernels.entry(rank.kernel).or_default();
        *count += 1;
        mask.resize(mask.len().max(rank.core_mask.len()), 0);
        mask.iter_mut().zip(&rank.core_mask).for_each(|(all, own)| *all |= own);
        groups.entry((networks[index], &rank.hostid)).or_insert((index, 0)).1 += 1;
    }
    let member = |(rank, &network): (&Introduction, &usize)| {
        let (neighbours, mask) = &kernels[&rank.kernel];
        let cores = mask.iter().map(|word| word.count_ones() as usize).sum::<usize>();
        let cores = rank.core_quota.map_or(cores, |quota| cores.min(quota as usize)).max(1);
        let (group, on_host) = groups[&(network, &rank.hostid)];
        Member {
            address: Address { name: rank.process, ..Address::default() },
            host: rank.hostid.clone().unwrap_or_else(|| rank.hostname.clone()),
            pid: rank.pid,
            network,
            group,
            cores: (cores * on_host).div_ceil(*neighbours),
            crowded: *neighbours > cores,
            link_speed: None,
            gpu: rank.gpu,
        }
    };
    ranks.iter().zip(networks).map(member).collect()
}

/// Opens the TCP listeners that this rank needs, and no others.
fn listen(
    client: &BootstrapClient,
    members: &[Member],
    settings: &Settings,
) -> Result<(Address, Option<u64>)> {
    let own = &members[client.rank];
    let apart = |other: &Member| other.group != own.group || settings.transport == Transport::Tcp;
    let near = members
        .iter()
        .enumerate()
        .any(|(rank, other)| rank != client.rank && other.network == own.network && apart(other));
    let far = members.iter().any(|other| other.network != own.network);
    let offered = if far { interfaces::offered_under(settings)? } else { Vec::new() };
    let address = node::with(|node| -> Result<_> {
        if (near || far) && node.network.is_none() {
            node.network = Some(Network::new(node.address.name)?);
        }
        if near {
            node.listen_tcp(true, None)?;
        }
        if far {
            node.listen_tcp(false, settings.port_range.as_ref())?;
            node.job(client.job.tag).far_reaching = true;
            // Rank 0 has said so already.
            if !node.job(client.job.tag).has_secret
                && client.rank != 0
                && client.rank == own.network
            {
                warn_of_no_secret();
            }
        }
        Ok(node.address.clone())
    })?;
    let addresses = offered.iter().map(|interface| interface.address).collect();
    Ok((Address { addresses, ..address }, offered.first().and_then(|interface| interface.speed())))
}
