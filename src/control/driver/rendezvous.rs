//! Where an init's ranks meet, and with which keys.

use super::dial::Endpoint;
use super::environment::{Deadline, run_in_job};
use super::interfaces;
use super::job::JobHandle;
use super::known_address::{KnownAddress, dial_host};
use super::membership::{Membership, solitary};
use super::observer::Joining;
use super::thread;
use crate::auth::{self, Keyring, Secret};
use crate::config::{self, Settings};
use crate::control::protocol::calls::{self, Environment, Timer, check_size};
use crate::control::protocol::{Failure, Root};
use crate::error::{Error, Fault, Result};
use crate::launcher::{self, BootstrapAddress, Launch, Offer};
use crate::logging::emit;
use crate::os::interrupt;
use crate::wire::{self, Address, BootstrapId, Maker, Name};
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Instant;

pub struct Rendezvous {
    keyring: Arc<Keyring>,
    server: Server,
}

enum Server {
    /// The process that made a unique id.
    Maker(Address),
    /// Rank 0, at a place that every rank can work out.
    Known(KnownAddress),
}

pub(super) fn tag_of(id: &BootstrapId) -> Name {
    wire::digest(&[b"id", &id.key.0])
}

/// The keys of an id's job. Only the maker of a public id lists the `ranks` that it admits.
pub(super) fn keyring_of(
    id: &BootstrapId,
    ranks: &[auth::PublicKey],
    settings: &Settings,
) -> Result<Arc<Keyring>> {
    let secret = Secret::of_user(settings)?;
    Ok(Arc::new(match id.maker.is_public {
        true => Keyring::of_public_keys(tag_of(id), None, ranks, secret),
        false => Keyring::shared(tag_of(id), &id.key.0, secret),
    }))
}

/// Joins the job that launched this process. With no launcher, that has one rank.
pub fn init_by_launcher(deadline: &Deadline) -> Result<Membership> {
    let (settings, timer) = (deadline.settings, RefCell::new(Timer::for_init(deadline, "init")));
    let check = || {
        interrupt::poll(interrupt::last());
        let aborted = |_| Error::usage("init: aborted").with_fault(Fault::Aborted, Vec::new());
        deadline.check(0).map_err(aborted)?;
        let mut timer = timer.borrow_mut();
        match Instant::now() >= timer.due {
            true => timer.look(deadline, "the other ranks' keys from the launcher", Vec::new()),
            false => Ok(()),
        }
    };
    let chosen =
        settings.socket_ifname.as_ref().and_then(|_| interfaces::offered_under(settings).ok());
    let addresses = Vec::from_iter(chosen.iter().flatten().map(|interface| interface.address));
    let offer = Offer { key: auth::public_key()?, addresses: &addresses, check: &check };
    let launch = launcher::detect(&config::environment, Some(offer))?;
    let Some(launch) = launch else { return solitary() };
    if launch.size == 1 {
        return solitary().map(Membership::shown);
    }
    let Launch { rank, size, launcher, .. } = launch;
    emit!(Info, "joining as rank {rank} of {size}, launched by {launcher}");
    let rendezvous = Rendezvous::of_launch(launch, settings)?;
    init_noting(&rendezvous, [rank, size], deadline, &mut timer.into_inner(), &Cell::default())
}

pub(super) fn init(
    rendezvous: &Rendezvous,
    rank: usize,
    size: usize,
    deadline: &Deadline,
) -> Result<Membership> {
    let timer = &mut Timer::for_init(deadline, "init");
    init_noting(rendezvous, [rank, size], deadline, timer, &Cell::default())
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
    let _joining = rendezvous.show_joining([rank, size], deadline);
    let (_job, root) =
        rendezvous.find(rank, deadline, timer).map_err(|error| error.context("init"))?;
    let tag = root.job;
    run_in_job(calls::init(deadline, root, [rank as u32, size as u32], timer, all_came)).map_err(
        |error| {
            let refusal = thread::with(|driver| driver.job(tag).refusal.take());
            refusal.map_or(error, refused_by_maker).context("init")
        },
    )
}

fn refused_by_maker(why: String) -> Error {
    Error::usage(format!("the process that made the unique id refused this rank ({why})"))
}

impl Rendezvous {
    pub(super) fn show_joining(&self, rank_and_size: [usize; 2], deadline: &Deadline) -> Joining {
        Joining::new(self.keyring.tag, rank_and_size, deadline.settings)
    }

    pub(super) fn at_maker(id: &BootstrapId, settings: &Settings) -> Result<Self> {
        let Maker { name, port, addresses, .. } = id.maker.clone();
        let server = Server::Maker(Address { name, port, addresses, ..Address::default() });
        Ok(Self { keyring: keyring_of(id, &[], settings)?, server })
    }

    /// For ranks that share an `id`, or else only the job's name.
    pub(super) fn at(
        place: BootstrapAddress,
        job: &str,
        id: Option<&BootstrapId>,
        settings: &Settings,
    ) -> Result<Self> {
        let tag = wire::digest(&[b"job", job.as_bytes()]);
        let keyring = match (id, Secret::of_user(settings)?) {
            (None, None) => Keyring::of_user(tag, place.may_span_hosts()),
            (id, secret) => Keyring::shared(tag, id.map_or(&[], |id| &id.key.0), secret),
        };
        let server = Server::Known(KnownAddress { place, hosts: Vec::new(), spans_hosts: false });
        Ok(Self { keyring: Arc::new(keyring), server })
    }

    fn of_launch(launch: Launch, settings: &Settings) -> Result<Self> {
        let Launch { job, bootstrap: place, hosts, spans_hosts, keys, secret: invented, .. } =
            launch;
        let tag = wire::digest(&[b"job", job.as_bytes()]);
        let invented = invented.map(|text| Secret::new(text.as_bytes(), "collrs run"));
        let keyring = match (keys.first(), Secret::of_user(settings)?.or(invented)) {
            (Some(host), secret) => Keyring::of_public_keys(tag, Some(*host), &keys, secret),
            (None, secret @ Some(_)) => Keyring::shared(tag, &[], secret),
            (None, None) if spans_hosts => Keyring::of_user(tag, true).with_key_file()?,
            (None, None) => Keyring::of_user(tag, place.may_span_hosts()),
        };
        let server = Server::Known(KnownAddress { place, hosts, spans_hosts });
        Ok(Self { keyring: Arc::new(keyring), server })
    }

    /// Opens the job, finds its bootstrap server, and gets the job's key from there if need be.
    pub(super) fn find(
        &self,
        rank: usize,
        deadline: &Deadline,
        timer: &mut Timer,
    ) -> Result<(JobHandle, Root)> {
        let job = JobHandle::open(&self.keyring)?;
        let keyring = thread::with(|driver| driver.job(job.tag).keyring.clone());
        let (address, rank) = match &self.server {
            Server::Known(known) => (known.find(&keyring, rank, deadline, timer)?, Some(0)),
            Server::Maker(address) => {
                if keyring.wants_key(false) {
                    ask_maker_for_key(&keyring, address, rank, deadline, timer)?;
                }
                (address.clone(), None)
            }
        };
        let job = match keyring.for_communicators() {
            Some(own) => job.open_child(own)?,
            None => job,
        };
        let ticket = keyring.ticket()?;
        let root = Root { job: keyring.tag, communicator_job: job.tag, ticket, address, rank };
        Ok((job, root))
    }
}

fn ask_maker_for_key(
    keyring: &Arc<Keyring>,
    maker: &Address,
    rank: usize,
    deadline: &Deadline,
    timer: &mut Timer,
) -> Result<()> {
    const MAKER: &str = "the process that made the unique id";
    let endpoints = || Ok([vec![Endpoint::unix(&maker.name)], Endpoint::remote(maker)].concat());
    let verdict = |failure: &Failure| {
        match failure {
        Failure::Refused(why) => Some(refused_by_maker(why.clone())),
        Failure::Silent(_) => None,
        _ => Some(Error::remote(format!("{MAKER} cannot be reached ({failure}); an id serves one init, while its maker lives")).with_fault(Fault::Died, Vec::new())),
    }
    };
    dial_host(keyring, Some(maker.name), (MAKER, rank), endpoints, verdict, deadline, timer)
        .map(drop)
}
