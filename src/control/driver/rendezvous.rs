//! Where an init's ranks meet, and how they get there.

use super::dial::{Endpoint, Request};
use super::environment::{Deadline, run, warn_of_no_secret};
use super::interfaces;
use super::job::JobHandle;
use super::listeners::{first_free, socket_name};
use super::membership::Membership;
use super::state::{Driver, Requester};
use super::thread;
use crate::control::protocol::calls::{self, Environment, Timer, check_size};
use crate::control::protocol::{Admission, Failure, Root};
use crate::error::{Error, Result};
use crate::launcher::BootstrapAddress;
use crate::os::{self, net};
use crate::wire::{self, Address, BootstrapId, Key, Maker, Name, Purpose};
use std::cell::Cell;
use std::io::ErrorKind::AddrInUse;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

/// A dial to a known address that gets no answer is started again after this long, and then after
/// twice as long: rank 0 may have thousands in its queue.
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

pub fn init(
    rendezvous: &Rendezvous,
    rank: usize,
    size: usize,
    deadline: &Deadline,
) -> Result<Membership> {
    init_noting(
        rendezvous,
        [rank, size],
        deadline,
        &mut Timer::for_init(deadline, "init"),
        &Cell::default(),
    )
}

/// [`init`], which sets `all_came` once it has found every rank.
pub(super) fn init_noting(
    rendezvous: &Rendezvous,
    [rank, size]: [usize; 2],
    deadline: &Deadline,
    timer: &mut Timer,
    all_came: &Cell<bool>,
) -> Result<Membership> {
    check_size(size)?;
    if rank >= size {
        return Err(Error::argument(format!("rank is {rank}; expected 0 to {}", size - 1)));
    }
    let (_job, root) =
        rendezvous.find(rank, deadline, timer).map_err(|error| error.context("init"))?;
    run(calls::init(deadline, root, [rank as u32, size as u32], timer, all_came))
        .map_err(|error| error.context("init"))
}

impl Rendezvous {
    pub(super) fn at_maker(BootstrapId { key, maker }: &BootstrapId) -> Self {
        let Maker { name, port, addresses, .. } = maker.clone();
        Self::Process { key: *key, address: Address { name, loopback: None, port, addresses } }
    }

    /// Opens the job, and finds its bootstrap server.
    pub(super) fn find(
        &self,
        rank: usize,
        deadline: &Deadline,
        timer: &mut Timer,
    ) -> Result<(JobHandle, Root)> {
        let (job, address, rank) = match self {
            Self::Process { key, address } => {
                (JobHandle::open(tag_of(key), *key, true)?, address.clone(), None)
            }
            Self::Known { job, key, place } => {
                let secret = crate::config::environment(crate::config::SECRET.name);
                let secret = secret.as_deref().map(str::trim).filter(|text| !text.is_empty());
                let tag = wire::digest(&[b"job", job.as_bytes()]);
                let derived = wire::digest(&[b"key", &tag, secret.unwrap_or_default().as_bytes()]);
                let job = JobHandle::open(
                    tag,
                    key.unwrap_or(Key(derived)),
                    key.is_some() || secret.is_some(),
                )?;
                thread::with(|driver| driver.job(tag).far_reaching |= is_far_reaching(place));
                let is_host = rank == 0 && host(tag, place, deadline)?;
                let address = find_host(tag, place, rank, is_host, deadline, timer)?;
                (job, address, Some(0))
            }
        };
        let ticket = thread::with(|driver| driver.job(job.tag).ticket);
        let root = Root { job: job.tag, ticket, address, rank };
        Ok((job, root))
    }
}

/// The Unix socket of a known place. Another job may use the same port on another host, and have
/// its rank 0 here.
fn local_name(job: Name, place: &BootstrapAddress) -> Name {
    match place {
        BootstrapAddress::Local => job,
        BootstrapAddress::Tcp { host, .. } => wire::digest(&[&job, host.as_bytes()]),
    }
}

/// Whether rank 0 listens on every address. A host's name may map to loopback here and to its real
/// address elsewhere.
fn is_far_reaching(place: &BootstrapAddress) -> bool {
    let BootstrapAddress::Tcp { host, .. } = place else { return false };
    host != "localhost" && !host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Makes this process the host. False if another rank 0 is: joining it tells everyone.
fn host(tag: Name, place: &BootstrapAddress, deadline: &Deadline) -> Result<bool> {
    let mut sockets = match net::listen_unix(&socket_name(&local_name(tag, place))) {
        Err(error) if error.kind() == AddrInUse => return Ok(false),
        socket => vec![socket.map_err(|error| Error::system("listen on a Unix socket", error))?],
    };
    let exposed = is_far_reaching(place);
    if let BootstrapAddress::Tcp { ports, .. } = place {
        let fail =
            |error| Error::system(&format!("listen for the other ranks on port {ports:?}"), error);
        sockets.push(first_free(ports.iter().copied(), !exposed).map_err(fail)?);
    }
    thread::with(|driver| {
        let listeners = sockets
            .into_iter()
            .map(|socket| driver.listeners.add(socket))
            .collect::<Result<_>>()?;
        let job = driver.job(tag);
        job.listeners = listeners;
        if exposed && !job.has_secret {
            warn_of_no_secret();
        }
        let admission =
            Admission { ticket: job.ticket, host_timeout: deadline.settings.host_timeout };
        driver.protocol.admit(tag, admission);
        Ok(true)
    })
}

/// The TCP endpoints of a known place. An address of this host is reached through loopback.
fn resolve(place: &BootstrapAddress) -> Result<Vec<Endpoint>, String> {
    let BootstrapAddress::Tcp { host, ports } = place else { return Ok(Vec::new()) };
    let own = interfaces::all().unwrap_or_default();
    let found = os::fork::above_stdio(|| (host.as_str(), 0).to_socket_addrs());
    let found = found.map_err(|error| format!("{host}: {error}"))?;
    let is_own = |ip: IpAddr| !ip.is_loopback() && interfaces::is_local(ip, &own);
    let mut addresses = Vec::from_iter(
        found.map(|it| if is_own(it.ip()) { Ipv4Addr::LOCALHOST.into() } else { it.ip() }),
    );
    addresses.dedup();
    Ok(ports
        .iter()
        .flat_map(|port| {
            addresses.iter().map(|ip| Endpoint::Tcp(SocketAddr::new(*ip, *port), None))
        })
        .collect())
}

/// Dials until rank 0 is there.
fn find_host(
    tag: Name,
    place: &BootstrapAddress,
    rank: usize,
    is_host: bool,
    deadline: &Deadline,
    timer: &mut Timer,
) -> Result<Address> {
    let (mut pause, mut dial_limit, mut remote) =
        (Duration::from_millis(1), DIAL_LIMIT, Ok(Vec::new()));
    loop {
        let is_here =
            |driver: &mut Driver| is_host || driver.protocol.admissions.contains_key(&tag);
        if let Some(own) =
            thread::with(|driver| is_here(driver).then(|| driver.listeners.address.clone()))
        {
            return Ok(own);
        }
        let endpoints =
            [&[Endpoint::unix(&local_name(tag, place))], remote.as_deref().unwrap_or_default()]
                .concat();
        let token = thread::with(|driver| {
            let keyring = driver.job(tag).keyring.clone();
            driver.dial(
                Request {
                    keyring,
                    listener: None,
                    purpose: Purpose::Control,
                    encrypts: true,
                    endpoints,
                },
                Requester::Init,
            )
        });
        let limit = Instant::now() + dial_limit;
        let has_ended = |driver: &mut Driver| {
            (deadline.check(rank).is_err() || !driver.dials.contains_key(&token)).then_some(())
        };
        // A warning is no reason to give up on a slow handshake.
        let mut looked = Ok(());
        while looked.is_ok()
            && thread::wait(timer.due.min(limit), has_ended).is_none()
            && timer.due < limit
        {
            if let Some(so_far) = thread::read(|driver| Some(driver.dials.get(&token)?.0.failure()))
            {
                looked = timer.look(deadline, &format!("rank 0 ({so_far})"), vec![0]);
            }
        }
        let end = thread::with(|driver| match driver.dials.remove(&token) {
            Some((unfinished, _)) => {
                dial_limit *= 2;
                Err(unfinished.failure())
            }
            None => driver.found.remove(&token).expect("a finished dial has an end"),
        });
        let tried = match looked.map(|()| end)? {
            Ok(host) => return Ok(host),
            Err(Failure::Local(error)) => return Err(error),
            Err(Failure::Refused(why)) => {
                return Err(Error::usage(format!("rank 0 refused this rank ({why})")));
            }
            Err(failure) => failure,
        };
        if Instant::now() >= timer.due {
            let unresolved =
                remote.as_ref().err().map(|why| format!("; {why}")).unwrap_or_default();
            timer.look(deadline, &format!("rank 0 ({tried}{unresolved})"), vec![0])?;
        }
        thread::wait(Instant::now() + pause, |_| deadline.check(rank).err());
        deadline.check(rank)?;
        pause = (pause + pause / 2).min(Duration::from_millis(200));
        if !remote.as_ref().is_ok_and(|endpoints| !endpoints.is_empty()) {
            remote = resolve(place);
        }
    }
}
