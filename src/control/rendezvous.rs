//! Where an init's ranks meet, and how they get there.

use super::accept::first_free;
use super::client::{BootstrapClient, Deadline};
use super::dial::{Dial, Endpoint, Failure};
use super::interfaces;
use super::job::JobHandle;
use super::membership::Membership;
use super::node::{self, Node, socket_name};
use super::server::INIT_BOOTSTRAP;
use super::{bootstrap, comm_id};
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::launcher::{self, BootstrapAddress};
use crate::logging::emit;
use crate::os::{self, net};
use crate::wire::{self, Address, Invitation, Key, Name, Venue};
use std::io::ErrorKind::AddrInUse;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// A dial to a known address that gets no answer is started again after this long.
const DIAL_LIMIT: Duration = Duration::from_secs(5);

pub enum Rendezvous {
    /// In the process that made a unique id.
    Process { key: Key, address: Address },
    /// In rank 0, at a place that every rank can work out. With no `key`, `COLLRS_SECRET` makes one.
    Known { job: String, key: Option<Key>, place: BootstrapAddress },
}

pub(super) fn tag_of(key: &Key) -> Name {
    wire::digest(&[b"id", &key.0])
}

/// Makes a unique id, and starts to wait for its ranks.
pub fn invite(settings: &Settings) -> Result<Invitation> {
    if let Some(text) = &settings.comm_id {
        launcher::parse_comm_id(text)?;
    }
    let offered = interfaces::offered_under(settings)?;
    let addresses = offered.iter().map(|interface| interface.address).collect();
    let mut invitation = host(addresses, settings.port_range.as_ref())?;
    invitation.venue.has_comm_id = settings.comm_id.is_some();
    Ok(invitation)
}

/// Makes a unique id for ranks on this host alone.
pub fn invite_here() -> Result<Invitation> {
    host(Vec::new(), None)
}

/// Stops waiting for the ranks of a unique id, if it is this process that waits.
pub fn uninvite(invitation: &Invitation) {
    let (name, tag) = (invitation.venue.name, tag_of(&invitation.key));
    node::if_running(|node| {
        if node.address.name == name && node.jobs.contains_key(&tag) {
            node.stop_admitting(tag);
            node.close_if_done(tag);
        }
    });
}

fn host(addresses: Vec<IpAddr>, ports: Option<&RangeInclusive<u16>>) -> Result<Invitation> {
    let key = Key(os::random()?);
    node::start(|node| {
        if !addresses.is_empty() {
            node.listen_tcp(false, ports)?;
        }
        node.open_job(tag_of(&key), key, true).admits = true;
        let Address { name, port, .. } = node.address;
        Ok(Invitation { key, venue: Venue { name, has_comm_id: false, port, addresses } })
    })
}

/// Joins the ranks that hold `invitation`.
pub fn init_by_id(
    invitation: &Invitation,
    rank: usize,
    size: usize,
    deadline: &Deadline,
) -> Result<Membership> {
    match deadline.settings.comm_id.as_ref().filter(|_| invitation.venue.has_comm_id) {
        Some(address) => comm_id::init(invitation, address, rank, size, deadline),
        None => bootstrap::init(&Rendezvous::at_maker(invitation), rank, size, deadline),
    }
}

impl Rendezvous {
    pub(super) fn at_maker(Invitation { key, venue }: &Invitation) -> Self {
        let Venue { name, port, addresses, .. } = venue.clone();
        Self::Process { key: *key, address: Address { name, loopback: None, port, addresses } }
    }

    /// Finds the bootstrap server, and joins it.
    pub(super) fn attend<'a>(
        &self,
        rank: usize,
        size: usize,
        deadline: &'a Deadline,
    ) -> Result<BootstrapClient<'a>> {
        match self {
            Self::Process { key, address } => {
                let job = JobHandle::open(tag_of(key), *key, true)?;
                node::with(|node| {
                    let host = node.peer(job.tag, address.name);
                    if host.near.is_none() {
                        host.address = address.clone();
                    }
                });
                Ok(BootstrapClient::new(job, address.name, INIT_BOOTSTRAP, rank, size, deadline))
            }
            Self::Known { job, key, place } => {
                let secret = crate::config::environment(crate::config::SECRET.name);
                let secret = secret.as_deref().map(str::trim).filter(|text| !text.is_empty());
                let tag = wire::digest(&[b"job", job.as_bytes()]);
                let derived = wire::digest(&[b"key", &tag, secret.unwrap_or_default().as_bytes()]);
                let has_secret = key.is_some() || secret.is_some();
                let job = JobHandle::open(tag, key.unwrap_or(Key(derived)), has_secret)?;
                node::with(|node| node.job(job.tag).far_reaching |= is_far_reaching(place));
                let hosting = rank == 0 && open_doors(&job, place)?;
                let host = find_host(&job, place, rank, hosting, deadline)?;
                let mut client =
                    BootstrapClient::new(job, host, INIT_BOOTSTRAP, rank, size, deadline);
                client.homes = vec![host];
                Ok(client)
            }
        }
    }
}

pub(super) fn warn_of_no_secret() {
    emit!(
        Warn,
        "this job listens beyond its host with no secret, so anyone who reaches it can join; set COLLRS_SECRET on every rank"
    );
}

/// The Unix socket of a known place. Another job may use the same port on another host, and have
/// its rank 0 here.
fn door_name(job: &JobHandle, place: &BootstrapAddress) -> Name {
    match place {
        BootstrapAddress::Local => job.tag,
        BootstrapAddress::Tcp { host, .. } => wire::digest(&[&job.tag, host.as_bytes()]),
    }
}

/// Whether rank 0 listens on every address. A host's name may map to loopback here and to its real
/// address elsewhere.
fn is_far_reaching(place: &BootstrapAddress) -> bool {
    let BootstrapAddress::Tcp { host, .. } = place else { return false };
    host != "localhost" && !host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Makes this process the host. False if another rank 0 is: joining it tells everyone.
fn open_doors(job: &JobHandle, place: &BootstrapAddress) -> Result<bool> {
    let mut doors = match net::listen_unix(&socket_name(&door_name(job, place))) {
        Err(error) if error.kind() == AddrInUse => return Ok(false),
        door => vec![door.map_err(|error| Error::system("listen on a Unix socket", error))?],
    };
    let exposed = is_far_reaching(place);
    if let BootstrapAddress::Tcp { ports, .. } = place {
        let fail =
            |error| Error::system(&format!("listen for the other ranks on port {ports:?}"), error);
        doors.push(first_free(ports.iter().copied(), !exposed).map_err(fail)?);
    }
    node::with(|node| {
        let doors = doors.into_iter().map(|door| node.listen(door)).collect::<Result<_>>()?;
        let job = node.job(job.tag);
        (job.admits, job.doors) = (true, doors);
        if exposed && !job.has_secret {
            warn_of_no_secret();
        }
        Ok(true)
    })
}

/// The TCP endpoints of a known place. An address of this host is reached through loopback.
fn resolve(place: &BootstrapAddress) -> Result<Vec<Endpoint>, String> {
    let BootstrapAddress::Tcp { host, ports } = place else { return Ok(Vec::new()) };
    let own = interfaces::all().unwrap_or_default();
    let found = os::fork::above_stdio(|| (host.as_str(), 0).to_socket_addrs());
    let found = found.map_err(|error| format!("{host}: {error}"))?;
    let mut addresses: Vec<IpAddr> = found
        .map(|found| found.ip())
        .map(|ip| {
            if !ip.is_loopback() && interfaces::is_local(ip, &own) {
                Ipv4Addr::LOCALHOST.into()
            } else {
                ip
            }
        })
        .collect();
    addresses.dedup();
    let endpoints = ports
        .iter()
        .flat_map(|port| addresses.iter().map(|ip| Endpoint::Tcp(SocketAddr::new(*ip, *port))));
    Ok(endpoints.collect())
}

/// Dials until rank 0 is there.
fn find_host(
    job: &JobHandle,
    place: &BootstrapAddress,
    rank: usize,
    hosting: bool,
    deadline: &Deadline,
) -> Result<Name> {
    let mut pause = Duration::from_millis(1);
    let mut next_look = deadline.next_look();
    let mut remote = Ok(Vec::new());
    loop {
        if let Some(name) =
            node::with(|node| (hosting || node.job(job.tag).admits).then_some(node.address.name))
        {
            return Ok(name);
        }
        let door = Endpoint::unix(&door_name(job, place));
        let endpoints = [&[door], remote.as_deref().unwrap_or_default()].concat();
        let token = node::with(|node| node.dial_for(job.tag, None, endpoints, None));
        let limit = Instant::now() + DIAL_LIMIT;
        let has_ended = |node: &mut Node| {
            (deadline.check(rank).is_err() || !node.dials.contains_key(&token)).then_some(())
        };
        // A warning is no reason to give up on a slow handshake.
        while node::wait(next_look.min(limit), has_ended).is_none() && next_look < limit {
            if let Some(so_far) = node::with(|node| node.dials.get(&token).map(Dial::failure)) {
                deadline.look(&format!("rank 0 ({so_far})"), vec![0]).inspect_err(|_| {
                    node::with(|node| node.dials.remove(&token));
                })?;
            }
            next_look = deadline.next_look();
        }
        let end = node::with(|node| match node.dials.remove(&token) {
            Some(unfinished) => Err(unfinished.failure()),
            None => node.job(job.tag).found.remove(&token).expect("a finished dial has an end"),
        });
        let tried = match end {
            Ok(host) => return Ok(host),
            Err(Failure::Local(error)) => return Err(error),
            Err(Failure::Refused(why)) => {
                return Err(Error::usage(format!("rank 0 refused this rank ({why})")));
            }
            Err(Failure::Missing(why) | Failure::Unreachable(why)) => why,
        };
        if Instant::now() >= next_look {
            let unresolved =
                remote.as_ref().err().map(|why| format!("; {why}")).unwrap_or_default();
            deadline.look(&format!("rank 0 ({tried}{unresolved})"), vec![0])?;
            next_look = deadline.next_look();
        }
        node::wait(Instant::now() + pause, |_| deadline.check(rank).err());
        deadline.check(rank)?;
        pause = (pause + pause / 2).min(Duration::from_millis(200));
        if !remote.as_ref().is_ok_and(|endpoints| !endpoints.is_empty()) {
            remote = resolve(place);
        }
    }
}
