//! An init at a place that every rank can work out: rank 0 listens there, and the others dial it.

use super::dial::{Endpoint, Request};
use super::environment::Deadline;
use super::interfaces;
use super::listeners::{Scope, first_free, socket_name};
use super::state::{Driver, Requester};
use super::thread;
use crate::auth::Keyring;
use crate::config::Settings;
use crate::control::protocol::calls::{Environment, Timer};
use crate::control::protocol::{Admission, Failure};
use crate::error::{Error, Result};
use crate::launcher::BootstrapAddress;
use crate::logging::emit;
use crate::os::{self, net};
use crate::wire::{self, Address, Name, Purpose};
use std::io::ErrorKind::AddrInUse;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A dial to a known address that gets no answer is started again after this long, and then after
/// twice as long: rank 0 may have thousands in its queue.
const DIAL_LIMIT: Duration = Duration::from_secs(5);

pub struct KnownAddress {
    pub place: BootstrapAddress,
    /// Where rank 0 may be, if that is not simply the host of `place`.
    pub hosts: Vec<String>,
    /// Whether some rank is known to be on another host than rank 0.
    pub spans_hosts: bool,
}

impl KnownAddress {
    /// Gives the process that hosts the init, once it is there.
    pub fn find(
        &self,
        keyring: &Arc<Keyring>,
        rank: usize,
        deadline: &Deadline,
        timer: &mut Timer,
    ) -> Result<Address> {
        let scope = match self.place.may_span_hosts() {
            true => Scope::allowed(deadline.settings)?,
            false => Scope::Loopback,
        };
        if rank == 0 && self.host(keyring, scope, deadline.settings)? {
            return Ok(thread::with(|driver| driver.listeners.address.clone()));
        }
        // Ranks on rank 0's host mostly need no name looked up.
        let (unix, mut remote, mut tries) =
            (Endpoint::unix(&self.local_name(keyring)), Vec::new(), 0);
        let endpoints = || {
            tries += 1;
            if tries > 1 && remote.is_empty() {
                remote = self.endpoints().map_err(|why| (why, vec![unix.clone()]))?;
            }
            Ok([std::slice::from_ref(&unix), &remote].concat())
        };
        let verdict = |failure: &Failure| match failure {
            Failure::Refused(why) => {
                Some(Error::usage(format!("rank 0 refused this rank ({why})")))
            }
            _ => None,
        };
        dial_host(keyring, None, ("rank 0", rank), endpoints, verdict, deadline, timer)
    }

    /// Its Unix socket. Another job may use the same port on another host, and have its rank 0 here.
    fn local_name(&self, keyring: &Keyring) -> Name {
        match &self.place {
            BootstrapAddress::Local => keyring.tag,
            BootstrapAddress::Tcp { host, .. } => wire::digest(&[&keyring.tag, host.as_bytes()]),
        }
    }

    /// Makes this process the host. False if another rank 0 is: joining it tells everyone.
    fn host(&self, keyring: &Keyring, scope: Scope, settings: &Settings) -> Result<bool> {
        let mut sockets = match net::listen_unix(&socket_name(&self.local_name(keyring))) {
            Err(error) if error.kind() == AddrInUse => return Ok(false),
            socket => {
                vec![socket.map_err(|error| Error::system("listen on a Unix socket", error))?]
            }
        };
        if let BootstrapAddress::Tcp { ports, .. } = &self.place {
            let scope = match scope {
                Scope::Only(allowed) => Scope::Only(self.with_own(allowed, settings)?),
                scope => scope,
            };
            let action = format!("listen for the other ranks on port {ports:?}");
            let fail = |error| Error::system(&action, error);
            sockets.extend(first_free(ports.iter().copied(), &scope).map_err(fail)?);
        }
        let admission =
            Admission { ticket: keyring.ticket()?, host_timeout: settings.host_timeout };
        thread::with(|driver| {
            let listeners = sockets.into_iter().map(|socket| driver.listeners.add(socket));
            driver.job(keyring.tag).listeners = listeners.collect::<Result<_>>()?;
            driver.protocol.admit(keyring.tag, admission);
            Ok(true)
        })
    }

    /// The addresses to listen on, of which the user has `allowed` only some. The ranks may have been
    /// told of another, which NCCL would listen on as well.
    fn with_own(&self, mut allowed: Vec<IpAddr>, settings: &Settings) -> Result<Vec<IpAddr>> {
        let (own, mut named) = (interfaces::all()?, self.resolve().unwrap_or_default());
        named.retain(|ip| !ip.is_loopback() && interfaces::is_local(*ip, &own));
        if let (Some(named), Some(best)) = (
            named.first().filter(|_| !named.iter().any(|ip| allowed.contains(ip))),
            allowed.first(),
        ) {
            let text = format!(
                "the ranks look for rank 0 at {named}, which COLLRS_SOCKET_IFNAME excludes; set \
                 COLLRS_COMM_ID on every rank to an address that it allows, such as {}",
                SocketAddr::new(*best, 4000)
            );
            match (settings.is_nccls_ifname, self.spans_hosts) {
                (true, _) => allowed.push(*named),
                (false, true) => return Err(Error::argument(text)),
                (false, false) => emit!(Warn, "{text}"),
            }
        }
        allowed.push(Ipv4Addr::LOCALHOST.into());
        Ok(allowed)
    }

    /// An error only if no name resolves.
    fn resolve(&self) -> Result<Vec<IpAddr>, String> {
        let BootstrapAddress::Tcp { host, .. } = &self.place else { return Ok(Vec::new()) };
        let hosts = if self.hosts.is_empty() { std::slice::from_ref(host) } else { &self.hosts };
        let (mut addresses, mut failure) = (Vec::new(), None);
        for host in hosts {
            match os::fork::above_stdio(|| (host.as_str(), 0).to_socket_addrs()) {
                Ok(found) => addresses.extend(found.map(|it| it.ip())),
                Err(error) => _ = failure.get_or_insert(format!("{host}: {error}")),
            }
        }
        failure.filter(|_| addresses.is_empty()).map_or(Ok(addresses), Err)
    }

    /// An address of this host is reached through loopback.
    fn endpoints(&self) -> Result<Vec<Endpoint>, String> {
        let BootstrapAddress::Tcp { ports, .. } = &self.place else { return Ok(Vec::new()) };
        let (own, mut addresses) = (interfaces::all().unwrap_or_default(), self.resolve()?);
        for ip in
            addresses.iter_mut().filter(|ip| !ip.is_loopback() && interfaces::is_local(**ip, &own))
        {
            *ip = Ipv4Addr::LOCALHOST.into();
        }
        addresses.dedup();
        let at = |port: u16| {
            addresses.iter().map(move |ip| Endpoint::Tcp(SocketAddr::new(*ip, port), None))
        };
        Ok(ports.iter().copied().flat_map(at).collect())
    }
}

/// Dials the host of an init, which warnings call `who`, until it answers or there is a `verdict`.
/// With the `endpoints` may come a reason why some are missing.
pub fn dial_host(
    keyring: &Arc<Keyring>,
    listener: Option<Name>,
    (who, rank): (&str, usize),
    mut endpoints: impl FnMut() -> Result<Vec<Endpoint>, (String, Vec<Endpoint>)>,
    verdict: impl Fn(&Failure) -> Option<Error>,
    deadline: &Deadline,
    timer: &mut Timer,
) -> Result<Address> {
    let (mut pause, mut dial_limit) = (Duration::from_millis(1), DIAL_LIMIT);
    let mut stalls = 0;
    let absent = || Vec::from_iter(listener.is_none().then_some(0));
    loop {
        let own = |driver: &mut Driver| {
            driver
                .protocol
                .admissions
                .contains_key(&keyring.tag)
                .then(|| driver.listeners.address.clone())
        };
        if let Some(own) = thread::with(own) {
            return Ok(own);
        }
        let (unresolved, mut endpoints) = match endpoints() {
            Ok(all) => (String::new(), all),
            Err((why, some)) => (format!("; {why}"), some),
        };
        // A listener that stalls holds up the addresses after it, so they take turns to go first.
        if let [_unix, remote @ ..] = &mut endpoints[..] {
            remote.rotate_left(stalls % remote.len().max(1));
        }
        let (keyring, purpose) = (keyring.clone(), Purpose::Control);
        let request = Request { keyring, listener, purpose, encrypts: true, endpoints };
        let token = thread::with(|driver| driver.dial(request, Requester::Init));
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
                looked = timer.look(deadline, &format!("{who} ({so_far})"), absent());
            }
        }
        let end = thread::with(|driver| match driver.dials.remove(&token) {
            Some((unfinished, _)) => {
                dial_limit *= 2;
                stalls += 1;
                Err(match unfinished.failure() {
                    refused @ Failure::Refused(_) => refused,
                    so_far => Failure::Silent(so_far.to_string()),
                })
            }
            None => driver.found.remove(&token).expect("a finished dial has an end"),
        });
        let tried = match looked.map(|()| end)? {
            Ok(host) => return Ok(host),
            Err(Failure::Local(error)) => return Err(error),
            Err(failure) => failure,
        };
        deadline.check(rank)?;
        verdict(&tried).map_or(Ok(()), Err)?;
        if Instant::now() >= timer.due {
            timer.look(deadline, &format!("{who} ({tried}{unresolved})"), absent())?;
        }
        thread::wait(Instant::now() + pause, |_| deadline.check(rank).err());
        deadline.check(rank)?;
        pause = (pause + pause / 2).min(Duration::from_millis(200));
    }
}
