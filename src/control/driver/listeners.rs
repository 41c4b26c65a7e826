//! Listening, and the connections that have yet to prove themselves.

use super::poller::{Poller, Token};
use crate::auth::{Acceptor, Connection, Failure, Greeting, Identity, Keyring, Step};
use crate::control::protocol::CROWDED_PACE;
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::os::{net, net::Socket};
use crate::wire::{Address, Name};
use rustix::event::epoll::EventFlags;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::RangeInclusive;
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

/// Listens on the first of `ports` that is free.
pub fn first_free(ports: impl IntoIterator<Item = u16>, loopback_only: bool) -> io::Result<Socket> {
    let mut result = Err(io::ErrorKind::AddrInUse.into());
    for port in ports {
        result = net::listen_port(port, loopback_only);
        if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
            break;
        }
    }
    result
}

struct Pending {
    acceptor: Acceptor,
    is_local: bool,
    since: Instant,
}

/// Gives the keys of a job, for a dialer that may ask for its init's host and may be another user.
pub type FindKeys<'a> = &'a dyn Fn(&Name, bool, bool) -> Option<Arc<Keyring>>;

pub enum Arrival {
    /// The flag says that it came by a Unix socket.
    Proved(Greeting, Connection, bool),
    Shortage(Error, bool),
}

pub struct Listeners {
    pub identity: Identity,
    /// This process's name and ports.
    pub address: Address,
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

    pub fn remove(&mut self, token: Token) {
        self.sockets.remove(&token);
    }

    /// Opens this process's TCP listener for loopback, or for other hosts, unless it has one.
    pub fn listen_tcp(
        &mut self,
        loopback_only: bool,
        range: Option<&RangeInclusive<u16>>,
    ) -> Result<()> {
        if if loopback_only { self.address.loopback.is_some() } else { self.address.port != 0 } {
            return Ok(());
        }
        let range = range.filter(|_| !loopback_only);
        let fail = |error| match range {
            Some(range) => Error::system(
                &format!("listen on any port of COLLRS_PORT_RANGE ({range:?})"),
                error,
            ),
            None if loopback_only => Error::system("listen on the loopback interface", error),
            None => Error::system("listen on a TCP port", error),
        };
        let socket = first_free(range.cloned().unwrap_or(0..=0), loopback_only).map_err(fail)?;
        let bound = socket.local_addr().map_err(fail)?.as_socket();
        self.add(socket)?;
        if loopback_only {
            self.address.loopback = bound;
        } else {
            self.address.port = bound.map_or(0, |bound| bound.port());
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
        let is_other_user = is_local && !net::is_same_user(&acceptor.socket);
        match acceptor.step(|job, wants_host| find(job, wants_host, is_other_user)) {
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
