//! Making a connection: racing a peer's addresses, and saying what their failures show.

use super::channel::watch_host;
use super::interfaces;
use super::listeners::socket_name;
use crate::auth::{self, Connection, Dialer, Identity, Keyring, Refusal, Step};
use crate::control::protocol::{ANSWER_LIMIT, Failure};
use crate::error::Error;
use crate::os::net;
use crate::os::{Poller, Token};
use crate::wire::{Address, Name, Purpose};
use rustix::event::epoll::EventFlags;
use std::collections::{HashSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

/// An address has this long to itself before the next one joins the race.
const HEAD_START: Duration = Duration::from_millis(100);
/// A busy listener, which pushed us out or had no room, is tried again this soon and this often.
const RETRY_AFTER: Duration = Duration::from_millis(20);
const MOST_RETRIES: u32 = 100;

#[derive(Clone, Debug)]
pub enum Endpoint {
    Unix(String),
    /// With the local address to use, if that matters.
    Tcp(SocketAddr, Option<IpAddr>),
    /// A peer's address that this host has too, as with a container bridge. It is never dialed.
    Decoy(SocketAddr),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(_) => f.write_str("its Unix socket"),
            Self::Tcp(address, _) | Self::Decoy(address) => address.fmt(f),
        }
    }
}

impl Endpoint {
    pub fn unix(name: &Name) -> Self {
        Self::Unix(socket_name(name))
    }

    /// Where a process in another network namespace listens.
    pub fn remote(address: &Address) -> Vec<Self> {
        let own = if address.addresses.is_empty() {
            Vec::new()
        } else {
            interfaces::all().unwrap_or_default()
        };
        let endpoint = |ip: &_| match SocketAddr::new(*ip, address.port) {
            decoy if interfaces::is_local(*ip, &own) => Self::Decoy(decoy),
            address => Self::Tcp(address, None),
        };
        address.addresses.iter().map(endpoint).collect()
    }

    pub fn ip(&self) -> Option<IpAddr> {
        if let Self::Tcp(address, _) = self { Some(address.ip()) } else { None }
    }
}

/// Whom to dial, and why.
#[derive(Clone)]
pub struct Request {
    pub keyring: Arc<Keyring>,
    /// `None` asks for whichever process hosts the job's init.
    pub listener: Option<Name>,
    pub purpose: Purpose,
    /// Whether bytes over TCP are encrypted after the handshake.
    pub encrypts: bool,
    pub endpoints: Vec<Endpoint>,
}

struct Attempt {
    endpoint: Endpoint,
    dialer: Dialer,
    started: Instant,
}

/// What the failures so far show. The greatest counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    NoRoute,
    /// These two come from an address that may be another host's.
    Missing,
    Stranger,
    Silent,
    Refused,
}

/// A process that is stopped keeps a dial waiting, and is not taken for dead.
pub struct Dial {
    pub request: Request,
    untried: VecDeque<Endpoint>,
    /// The addresses among them that have led to the right host before.
    proven: Vec<IpAddr>,
    next_at: Instant,
    attempts: Vec<Attempt>,
    retries: u32,
    notes: Vec<String>,
    evidence: Evidence,
}

impl Dial {
    pub fn new(request: Request, reached: &HashSet<IpAddr>, start: Instant) -> Self {
        let proven = Vec::from_iter(
            request.endpoints.iter().filter_map(Endpoint::ip).filter(|ip| reached.contains(ip)),
        );
        let mut untried = request.endpoints.clone();
        untried.sort_by_key(|endpoint| {
            !matches!(endpoint, Endpoint::Unix(_))
                && endpoint.ip().is_none_or(|ip| !proven.contains(&ip))
        });
        let (attempts, notes) = Default::default();
        Self {
            request,
            untried: untried.into(),
            proven,
            next_at: start,
            attempts,
            retries: 0,
            notes,
            evidence: Evidence::NoRoute,
        }
    }

    fn note(&mut self, endpoint: Endpoint, failure: auth::Failure) -> Result<(), Failure> {
        use io::ErrorKind::*;
        self.next_at = Instant::now();
        let is_unix = matches!(endpoint, Endpoint::Unix(_));
        let is_proven = self.request.listener.is_some()
            && endpoint.ip().is_some_and(|ip| self.proven.contains(&ip));
        let (evidence, why) = match failure {
            auth::Failure::NoKey(error) => return Err(Failure::Local(error)),
            auth::Failure::Refused(refusal @ (Refusal::OtherJob | Refusal::NotCollrs)) => {
                (Evidence::Stranger, refusal.to_string())
            }
            auth::Failure::Refused(refusal) => (Evidence::Refused, refusal.to_string()),
            auth::Failure::Io(error) if net::is_shortage(&error) => {
                return Err(Failure::Local(Error::system("connect to a peer", error)));
            }
            auth::Failure::Io(error) => {
                let is_busy = matches!(
                    error.kind(),
                    WouldBlock | UnexpectedEof | ConnectionReset | BrokenPipe
                );
                if is_busy && self.retries < MOST_RETRIES {
                    self.retries += 1;
                    self.next_at += RETRY_AFTER;
                    self.untried.insert(
                        if is_unix || is_proven { 0 } else { self.untried.len() },
                        endpoint,
                    );
                    return Ok(());
                }
                // A process on another host has no Unix socket here, so that says nothing.
                if is_unix && !is_busy && self.untried.iter().any(|next| next.ip().is_some()) {
                    return Ok(());
                }
                let has_no_route =
                    matches!(error.kind(), NetworkUnreachable | AddrNotAvailable | Unsupported)
                        || error.raw_os_error() == Some(libc::EAFNOSUPPORT);
                let evidence = match error.kind() {
                    ConnectionRefused => Evidence::Missing,
                    _ if has_no_route && !is_proven => Evidence::NoRoute,
                    _ => Evidence::Silent,
                };
                (evidence, error.to_string())
            }
        };
        self.notes.push(format!("{endpoint}: {why}"));
        self.evidence = self.evidence.max(evidence);
        if is_proven && evidence != Evidence::Silent {
            (self.evidence, self.attempts, self.untried) = (evidence, Vec::new(), VecDeque::new());
        }
        Ok(())
    }

    /// Whether another address should join the race. A process that has a Unix socket here is
    /// reached no other way.
    fn wants_another(&self) -> bool {
        let is_settled =
            |it: &Attempt| matches!(it.endpoint, Endpoint::Unix(_)) || it.dialer.has_proved();
        !self.untried.is_empty() && !self.attempts.iter().any(is_settled)
    }

    fn begin(
        &self,
        endpoint: &Endpoint,
        identity: Identity,
        poller: &Poller,
        token: Token,
    ) -> io::Result<Dialer> {
        let Request { keyring, listener, purpose, encrypts, .. } = &self.request;
        let socket = match endpoint {
            Endpoint::Unix(name) => net::connect_unix(name)?,
            Endpoint::Tcp(address, source) => net::connect_tcp(*source, *address)?,
            Endpoint::Decoy(_) => {
                return Err(io::Error::new(
                    io::ErrorKind::AddrNotAvailable,
                    "this host has the same address",
                ));
            }
        };
        if endpoint.ip().is_some() && *purpose == Purpose::Control {
            watch_host(&socket)?;
        }
        poller.watch(&socket, token, EventFlags::IN | EventFlags::OUT | EventFlags::ET)?;
        let encrypts = *encrypts && endpoint.ip().is_some();
        Dialer::new(socket, identity, keyring.clone(), *listener, *purpose, encrypts)
    }

    /// Whether rank 0 has opened its Unix socket since we tried that. By TCP we would need the key file.
    fn has_come_here(&self, endpoint: &Endpoint) -> bool {
        let is_own =
            self.request.listener.is_none() && endpoint.ip().is_some_and(|ip| ip.is_loopback());
        let is_open = |name| net::connect_unix(name).is_ok();
        is_own && matches!(&self.request.endpoints[0], Endpoint::Unix(name) if is_open(name))
    }

    /// Goes as far as it can without blocking. Gives the listener's name and its connection at last.
    pub fn advance(
        &mut self,
        identity: Identity,
        poller: &Poller,
        token: Token,
    ) -> Result<Option<(Name, Connection, Endpoint)>, Failure> {
        let mut index = 0;
        loop {
            if index < self.attempts.len() {
                // Only one attempt may finish, or the listener would have two connections.
                let may_prove = !self.attempts.iter().any(|attempt| attempt.dialer.has_proved());
                let Attempt { endpoint, dialer, started } = self.attempts.remove(index);
                let failure = match dialer.step(may_prove) {
                    Ok(Step::Done(greeting, connection)) => {
                        return Ok(Some((greeting.peer, connection, endpoint)));
                    }
                    Ok(Step::Pending(dialer))
                        if dialer.is_connected() || started.elapsed() < ANSWER_LIMIT =>
                    {
                        self.attempts.insert(index, Attempt { endpoint, dialer, started });
                        index += 1;
                        continue;
                    }
                    Ok(Step::Pending(_)) => io::Error::from(io::ErrorKind::TimedOut).into(),
                    Err(failure) => failure,
                };
                self.note(endpoint, failure)?;
                index = 0;
            } else if self.wants_another() && self.next_at <= Instant::now() {
                let (endpoint, started) =
                    (self.untried.pop_front().expect("another is wanted"), Instant::now());
                self.next_at = started + HEAD_START;
                match self.begin(&endpoint, identity, poller, token) {
                    Ok(_) if self.has_come_here(&endpoint) => {
                        self.untried.push_front(self.request.endpoints[0].clone());
                        self.next_at = started;
                    }
                    Ok(dialer) => self.attempts.push(Attempt { endpoint, dialer, started }),
                    Err(error) => self.note(endpoint, error.into())?,
                }
            } else if self.attempts.is_empty() && self.untried.is_empty() {
                return Err(self.failure());
            } else {
                return Ok(None);
            }
        }
    }

    /// Whether a host has taken the connection, and its process has been slow to answer.
    pub fn is_held_up(&self, now: Instant) -> bool {
        self.attempts.iter().any(|it| it.dialer.is_connected() && now >= it.started + ANSWER_LIMIT)
    }

    pub fn alarm(&self, now: Instant) -> Option<Instant> {
        let limits =
            self.attempts.iter().map(|it| (it.started + ANSWER_LIMIT, it.dialer.is_connected()));
        let limits =
            limits.filter(|(at, is_connected)| *at > now || !is_connected).map(|limit| limit.0);
        limits.chain(self.wants_another().then_some(self.next_at)).min()
    }

    /// A route to another host goes with its link, and comes back. One to this host does not.
    pub fn may_be_an_outage(&self, failure: &Failure) -> bool {
        let mut ips = self.request.endpoints.iter().filter_map(Endpoint::ip);
        match failure {
            Failure::NoRoute(_) => ips.any(|ip| !ip.is_loopback()),
            failure => matches!(failure, Failure::Silent(_)),
        }
    }

    /// What has been learnt so far.
    pub fn failure(&self) -> Failure {
        let pending =
            self.attempts.iter().map(|attempt| format!("{}: no answer", attempt.endpoint));
        let mut text = Vec::from_iter(self.notes.iter().cloned().chain(pending)).join("; ");
        if text.is_empty() {
            text = "it offers no address but loopback; see COLLRS_SOCKET_IFNAME".into();
        }
        match self.evidence {
            Evidence::NoRoute => Failure::NoRoute(text),
            Evidence::Missing => Failure::Missing(text),
            Evidence::Stranger => Failure::Stranger(text),
            Evidence::Silent => Failure::Silent(text),
            Evidence::Refused => Failure::Refused(text),
        }
    }
}
