//! Listening, and the connections that have yet to prove themselves.

use super::interfaces;
use crate::auth::{self, Acceptor, Connection, Failure, Greeting, Identity, Keyring, Step};
use crate::config::Settings;
use crate::control::protocol::CROWDED_PACE;
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::os::{Poller, Token};
use crate::os::{net, net::Socket};
use crate::wire::{Address, Name};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// One more pushes one out; a rank then dials again.
const MOST_PENDING: usize = 128;
const PENDING_LIMIT: Duration = Duration::from_secs(10);
/// How long the listeners rest after the process ran out of descriptors.
const REST: Duration = Duration::from_millis(100);

pub fn socket_name(name: &Name) -> String {
    format!("collrs-{:032x}", u128::from_be_bytes(*name))
}

pub fn name_of_socket(socket: &str) -> Option<Name> {
    let name = u128::from_str_radix(socket.strip_prefix("collrs-")?, 16).ok()?.to_be_bytes();
    (socket_name(&name) == socket).then_some(name)
}

/// The addresses to listen on.
#[derive(PartialEq)]
pub enum Scope {
    Loopback,
    All,
    Only(Vec<IpAddr>),
}

impl Scope {
    /// What `COLLRS_SOCKET_IFNAME` allows, for other hosts.
    pub fn allowed(settings: &Settings) -> Result<Self> {
        if settings.socket_ifname.is_none() {
            return Ok(Self::All);
        }
        let offered = interfaces::offered_under(settings)?;
        Ok(Self::Only(offered.iter().map(|interface| interface.address).collect()))
    }

    /// With port 0, all get the one that the kernel gives the first.
    fn listen(&self, mut port: u16) -> io::Result<Vec<Socket>> {
        let Self::Only(addresses) = self else {
            return Ok(vec![net::listen_port(port, *self == Self::Loopback)?]);
        };
        let distinct =
            addresses.iter().enumerate().filter(|(at, ip)| !addresses[..*at].contains(ip));
        let listen = |(_, ip): (_, &IpAddr)| {
            let socket = net::listen_tcp(SocketAddr::new(*ip, port), true)?;
            port = port_of(&socket);
            Ok(socket)
        };
        distinct.map(listen).collect()
    }
}

fn port_of(socket: &Socket) -> u16 {
    socket.local_addr().ok().and_then(|address| address.as_socket()).map_or(0, |it| it.port())
}

/// Listens on the first of `ports` that is free.
pub fn first_free(ports: impl IntoIterator<Item = u16>, scope: &Scope) -> io::Result<Vec<Socket>> {
    let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    let mut results = ports.into_iter().map(|port| scope.listen(port));
    results
        .find(|result| !result.as_ref().is_err_and(is_taken))
        .unwrap_or(Err(Errno::ADDRINUSE.into()))
}

struct Pending {
    acceptor: Acceptor,
    is_local: bool,
    since: Instant,
}

/// Gives the keys of a job, for a dialer that may ask for its init's host.
pub type FindKeys<'a> = &'a dyn Fn(&Name, bool) -> Option<Arc<Keyring>>;

pub enum Arrival {
    /// The flag says that it came by a Unix socket.
    Proved(Greeting, Connection, bool),
    /// `collrs status`, run by this process's user or root.
    Asker(Socket),
    Shortage(Error, bool),
}

pub struct Listeners {
    pub identity: Identity,
    /// This process's name and ports.
    pub address: Address,
    /// Where the port for other hosts is open.
    bound: Scope,
    poller: Arc<Poller>,
    /// Each with whether it is a Unix one.
    sockets: HashMap<Token, (Socket, bool)>,
    /// Oldest first.
    pending: BTreeMap<Token, Pending>,
    /// Until when new connections are left in the kernel's queues, and whether room ends that sooner.
    pause: Option<(Instant, bool)>,
    last_accept: Instant,
}

impl Listeners {
    pub fn new(poller: Arc<Poller>) -> Result<Self> {
        let identity = Identity::new()?;
        let address = Address { name: identity.name(), ..Address::default() };
        let socket = net::listen_unix(&socket_name(&address.name));
        let (sockets, pending) = Default::default();
        let mut listeners = Self {
            identity,
            address,
            bound: Scope::Only(Vec::new()),
            poller,
            sockets,
            pending,
            pause: None,
            last_accept: Instant::now(),
        };
        listeners.add(socket.map_err(|error| Error::system("listen on a Unix socket", error))?)?;
        Ok(listeners)
    }

    pub fn add(&mut self, socket: Socket) -> Result<Token> {
        let token = self.poller.token();
        let fail = |error: io::Error| Error::system("watch a listening socket", error);
        let is_local = socket.local_addr().map_err(fail)?.is_unix();
        self.poller.watch(&socket, token, EventFlags::IN).map_err(|error| fail(error.into()))?;
        self.sockets.insert(token, (socket, is_local));
        Ok(token)
    }

    pub fn is_unix(&self, token: Token) -> bool {
        self.sockets.get(&token).is_some_and(|(_, is_unix)| *is_unix)
    }

    pub fn remove(&mut self, token: Token) {
        self.sockets.remove(&token);
    }

    /// Opens this process's listener on loopback, unless it has one.
    pub fn listen_on_loopback(&mut self) -> Result<()> {
        if self.address.loopback.is_none() {
            let fail = |error| Error::system("listen on the loopback interface", error);
            let socket = net::listen_port(0, true).map_err(fail)?;
            let address = socket.local_addr().map_err(fail)?.as_socket();
            self.add(socket)?;
            self.address.loopback = address;
        }
        Ok(())
    }

    /// Has this process's one port for other hosts listen on the `offered` addresses, and on no
    /// others if the user has chosen those.
    pub fn listen_on(&mut self, offered: &[IpAddr], settings: &Settings) -> Result<()> {
        let port = self.address.port;
        let missing = Vec::from_iter(
            offered
                .iter()
                .copied()
                .filter(|ip| matches!(&self.bound, Scope::Only(bound) if !bound.contains(ip))),
        );
        if missing.is_empty() {
            return Ok(());
        }
        let scope = if port == 0 && settings.socket_ifname.is_none() {
            Scope::All
        } else {
            Scope::Only(missing)
        };
        let (ports, action) = match &settings.port_range {
            _ if port != 0 => (vec![port], format!("listen on port {port}")),
            Some(range) => (
                range.clone().collect(),
                format!("listen on any port of COLLRS_PORT_RANGE ({range:?})"),
            ),
            // The port that one address gets may be taken on another.
            None => (vec![0; 16], "listen on a TCP port".into()),
        };
        for socket in first_free(ports, &scope).map_err(|error| Error::system(&action, error))? {
            self.address.port = port_of(&socket);
            self.add(socket)?;
        }
        match (&mut self.bound, scope) {
            (Scope::Only(bound), Scope::Only(more)) => bound.extend(more),
            (bound, scope) => *bound = scope,
        }
        Ok(())
    }

    /// The handshakes that are about to add a connection. A stranger's soon stops counting.
    pub fn busy(&self, now: Instant) -> usize {
        let recent = self.pending.values().rev().take_while(|it| now < it.since + CROWDED_PACE);
        recent.filter(|it| it.acceptor.progress() > 0).count()
    }

    /// Serves a listener or a pending connection. With no room, connections are taken only slowly.
    pub fn serve(&mut self, token: Token, has_room: bool, find: FindKeys) -> Option<Arrival> {
        let now = Instant::now();
        let Some((socket, is_local)) = self.sockets.get(&token) else {
            return self.step(token, find);
        };
        let is_local = *is_local;
        if !has_room && now < self.last_accept + CROWDED_PACE {
            self.rest(self.last_accept + CROWDED_PACE, true);
            return None;
        }
        match net::accept(socket) {
            Ok(socket) => {
                if self.pending.len() >= MOST_PENDING {
                    self.evict(usize::MAX);
                }
                let token = self.poller.token();
                if !is_local {
                    net::tune_tcp(&socket).ok()?;
                }
                self.poller.watch(&socket, token, EventFlags::IN).ok()?;
                self.pending.insert(
                    token,
                    Pending {
                        acceptor: Acceptor::new(socket, self.identity),
                        is_local,
                        since: now,
                    },
                );
                self.last_accept = now;
                self.step(token, find)
            }
            // Linux reports a full table before it looks for a connection.
            Err(error)
                if net::is_shortage(&error) && net::is_readable(socket) && !self.evict(0) =>
            {
                self.rest(now + REST, false);
                Some(Arrival::Shortage(Error::system("accept a connection", error), is_local))
            }
            Err(_) => None,
        }
    }

    /// Drops the pending connection that has come least far, unless that is beyond `progress`.
    fn evict(&mut self, progress: usize) -> bool {
        let least = self.pending.iter().map(|(token, it)| (it.acceptor.progress(), *token)).min();
        least
            .filter(|least| least.0 <= progress)
            .and_then(|least| self.pending.remove(&least.1))
            .is_some()
    }

    fn rest(&mut self, until: Instant, ends_with_room: bool) {
        self.sockets.values().for_each(|(socket, _)| self.poller.forget(socket));
        self.pause = Some((until, ends_with_room));
    }

    fn step(&mut self, token: Token, find: FindKeys) -> Option<Arrival> {
        let Pending { acceptor, is_local, since } = self.pending.remove(&token)?;
        if is_local && acceptor.progress() == 0 {
            match net::take_if(&acceptor.socket, &auth::status_request()) {
                // The handshake must not read what comes a moment from now.
                None => {
                    self.pending.insert(token, Pending { acceptor, is_local, since });
                    return None;
                }
                Some(true) if net::is_user_or_root(&acceptor.socket) => {
                    return Some(Arrival::Asker(acceptor.socket));
                }
                Some(true) => {
                    let _ = net::send(&acceptor.socket, &[IoSlice::new(&auth::opening())], None);
                    return None;
                }
                Some(false) => {}
            }
        }
        match acceptor.step(find) {
            Ok(Step::Done(greeting, connection)) => {
                return Some(Arrival::Proved(greeting, connection, is_local));
            }
            Ok(Step::Pending(acceptor)) => {
                drop(self.pending.insert(token, Pending { acceptor, is_local, since }))
            }
            Err(Failure::Io(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            Err(Failure::Io(error)) => emit!(Debug, "refused a connection: {error}"),
            Err(Failure::Refused(refusal)) => emit!(Debug, "refused a connection: {refusal}"),
            Err(Failure::NoKey(error)) => emit!(Debug, "refused a connection: {error}"),
        }
        None
    }

    /// Ends a pause and drops pending connections, if it is time. Gives when to come back.
    pub fn tend(&mut self, now: Instant, has_room: impl FnOnce(&Self) -> bool) -> Option<Instant> {
        if self.pause.is_some_and(|(until, ends_with_room)| {
            until <= now || (ends_with_room && has_room(self))
        }) {
            self.pause = None;
            for (token, (socket, _)) in &self.sockets {
                let _ = self.poller.watch(socket, *token, EventFlags::IN);
            }
        }
        while self.pending.first_key_value().is_some_and(|(_, it)| it.since + PENDING_LIMIT <= now)
        {
            self.pending.pop_first();
        }
        let oldest = self.pending.values().next().map(|it| it.since + PENDING_LIMIT);
        oldest.into_iter().chain(self.pause.map(|pause| pause.0)).min()
    }
}
