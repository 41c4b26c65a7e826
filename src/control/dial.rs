//! Making a connection: racing a peer's addresses, and the dialer's side of the handshake.

use super::accept::{read_record, write_record};
use super::interfaces;
use super::node::{Node, Token, socket_name};
use super::rank_state::RankState;
use crate::error::Error;
use crate::os::{self, net, net::Socket};
use crate::transport::Dialed;
use crate::wire::{Address, Challenge, Hello, Key, Name, Purpose, Refusal, Verdict};
use rustix::event::epoll::EventFlags;
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Weak;
use std::time::{Duration, Instant};
use std::{fmt, io};

/// An address has this long to itself before the next one joins the race.
const HEAD_START: Duration = Duration::from_millis(100);
/// A busy listener, which pushed us out or had no room, is tried again this soon and this often.
const RETRY_AFTER: Duration = Duration::from_millis(20);
const MOST_RETRIES: u32 = 500;

#[derive(Clone, Debug)]
pub enum Endpoint {
    Unix(String),
    Tcp(SocketAddr),
    /// The same, from one of this host's addresses.
    From(IpAddr, SocketAddr),
    /// A peer's address that this host has too, as with a container bridge. It is never dialed.
    Decoy(SocketAddr),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(_) => f.write_str("its Unix socket"),
            Self::Tcp(address) | Self::From(_, address) | Self::Decoy(address) => address.fmt(f),
        }
    }
}

impl Endpoint {
    pub fn unix(name: &Name) -> Self {
        Self::Unix(socket_name(name))
    }

    /// Where a process in another network namespace listens.
    pub fn remote(address: &Address) -> Vec<Self> {
        let own = interfaces::all().unwrap_or_default();
        let endpoint = |ip: &_| match SocketAddr::new(*ip, address.port) {
            decoy if interfaces::is_local(*ip, &own) => Self::Decoy(decoy),
            address => Self::Tcp(address),
        };
        address.addresses.iter().map(endpoint).collect()
    }
}

/// Why a dial failed. The text lists each address and what became of it.
#[derive(Clone, Debug)]
pub enum Failure {
    /// Something said that the process is not there.
    Missing(String),
    Unreachable(String),
    /// It is there, with another secret or version.
    Refused(String),
    /// This process lacks a resource.
    Local(Error),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing(why) | Self::Unreachable(why) | Self::Refused(why) => why.fmt(f),
            Self::Local(error) => error.fmt(f),
        }
    }
}

pub struct Connection {
    pub socket: Socket,
    pub endpoint: Endpoint,
    pub listener: Name,
}

enum Stage {
    Connecting,
    Greeted,
    Proved(Name),
}

struct Attempt {
    endpoint: Endpoint,
    socket: Socket,
    hello: Hello,
    stage: Stage,
    input: Vec<u8>,
    started: Instant,
}

enum Setback {
    Io(io::Error),
    Refused(Refusal),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Attempt {
    /// Goes as far as it can without blocking.
    fn step(&mut self, key: &Key, may_prove: bool) -> Result<Option<(Name, Verdict)>, Setback> {
        if let Stage::Connecting = self.stage {
            if !write_record(&self.socket, &self.hello.encode())? {
                let late = self.started.elapsed() >= net::SILENCE_LIMIT;
                return if late {
                    Err(io::Error::from(io::ErrorKind::TimedOut).into())
                } else {
                    Ok(None)
                };
            }
            self.stage = Stage::Greeted;
        }
        if let (Stage::Greeted, true) = (&self.stage, may_prove) {
            read_record(&self.socket, &mut self.input, Challenge::BYTES)?;
            let Some(challenge) = Challenge::decode(&self.input).map_err(Setback::Refused)? else {
                return Ok(None);
            };
            write_record(
                &self.socket,
                &challenge.answer(key, &self.hello).map_err(Setback::Refused)?,
            )?;
            self.input.clear();
            self.stage = Stage::Proved(challenge.listener);
        }
        match self.stage {
            Stage::Proved(listener) if read_record(&self.socket, &mut self.input, 1)? => {
                let verdict =
                    Verdict::decode(self.input[0]).ok_or(Setback::Refused(Refusal::NotCollrs))?;
                Ok(Some((listener, verdict)))
            }
            _ => Ok(None),
        }
    }
}

/// For a data connection: the rank that cannot do without it, and what takes it.
pub type DataDial = (Option<Weak<RankState>>, Dialed);

/// A process that is stopped keeps a dial waiting, and is not taken for dead.
pub struct Dial {
    pub hello: Hello,
    data: Option<DataDial>,
    key: Key,
    untried: VecDeque<Endpoint>,
    next_at: Instant,
    attempts: Vec<Attempt>,
    retries: u32,
    notes: Vec<String>,
    missing: bool,
    refused: bool,
}

impl Dial {
    fn note(&mut self, endpoint: Endpoint, setback: Setback) -> Result<(), Failure> {
        use io::ErrorKind::{
            BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof, WouldBlock,
        };
        self.next_at = Instant::now();
        let is_unix = matches!(endpoint, Endpoint::Unix(_));
        let why = match setback {
            Setback::Refused(refusal) => {
                self.missing |= refusal == Refusal::OtherJob;
                self.refused |= matches!(refusal, Refusal::WrongKey | Refusal::Version(_));
                refusal.to_string()
            }
            Setback::Io(error) => {
                if net::is_shortage(&error) {
                    return Err(Failure::Local(Error::system("connect to a peer", error)));
                }
                let busy = matches!(
                    error.kind(),
                    WouldBlock | UnexpectedEof | ConnectionReset | BrokenPipe
                );
                if busy && self.retries < MOST_RETRIES {
                    self.retries += 1;
                    self.next_at += RETRY_AFTER;
                    self.untried.insert(if is_unix { 0 } else { self.untried.len() }, endpoint);
                    return Ok(());
                }
                // A process on another host has no Unix socket here, so that says nothing.
                let may_be_remote =
                    self.untried.iter().any(|next| matches!(next, Endpoint::Tcp(_)));
                if is_unix && may_be_remote {
                    return Ok(());
                }
                self.missing |= error.kind() == ConnectionRefused;
                error.to_string()
            }
        };
        self.notes.push(format!("{endpoint}: {why}"));
        Ok(())
    }

    /// Whether another address should join the race. A process that has a Unix socket here is
    /// reached no other way.
    fn wants_another(&self) -> bool {
        let settled = |attempt: &Attempt| {
            matches!(attempt.endpoint, Endpoint::Unix(_))
                || matches!(attempt.stage, Stage::Proved(_))
        };
        !self.untried.is_empty() && !self.attempts.iter().any(settled)
    }

    fn begin(&self, endpoint: &Endpoint, node: &Node, token: Token) -> io::Result<Attempt> {
        let (socket, flags) = match endpoint {
            Endpoint::Unix(name) => (net::connect_unix(name)?, EventFlags::IN),
            Endpoint::Tcp(address) => {
                (net::connect_tcp(*address)?, EventFlags::IN | EventFlags::OUT)
            }
            Endpoint::From(source, address) => {
                (net::connect_tcp_from(Some(*source), *address)?, EventFlags::IN | EventFlags::OUT)
            }
            Endpoint::Decoy(_) => return Err(io::Error::other("this host has the same address")),
        };
        node.poller.watch(&socket, token, flags | EventFlags::ET)?;
        let hello = Hello { nonce: os::random().map_err(io::Error::other)?, ..self.hello };
        let (endpoint, started) = (endpoint.clone(), Instant::now());
        Ok(Attempt {
            endpoint,
            socket,
            hello,
            stage: Stage::Connecting,
            input: Vec::new(),
            started,
        })
    }

    fn advance(&mut self, node: &Node, token: Token) -> Result<Option<Connection>, Failure> {
        let mut index = 0;
        loop {
            // Only one attempt may finish, or the listener would have two connections for one link.
            let proving =
                self.attempts.iter().any(|attempt| matches!(attempt.stage, Stage::Proved(_)));
            if let Some(attempt) = self.attempts.get_mut(index) {
                match attempt.step(&self.key, !proving) {
                    Ok(None) => index += 1,
                    Ok(Some((listener, _))) => {
                        let Attempt { socket, endpoint, .. } = self.attempts.remove(index);
                        return Ok(Some(Connection { socket, endpoint, listener }));
                    }
                    Err(setback) => {
                        let endpoint = self.attempts.remove(index).endpoint;
                        self.note(endpoint, setback)?;
                        index = 0;
                    }
                }
            } else if self.wants_another() && self.next_at <= Instant::now() {
                let endpoint = self.untried.pop_front().expect("another is wanted");
                self.next_at = Instant::now() + HEAD_START;
                match self.begin(&endpoint, node, token) {
                    Ok(attempt) => self.attempts.push(attempt),
                    Err(error) => self.note(endpoint, error.into())?,
                }
            } else if self.attempts.is_empty() && self.untried.is_empty() {
                return Err(self.failure());
            } else {
                return Ok(None);
            }
        }
    }

    /// What has been learnt so far.
    pub fn failure(&self) -> Failure {
        let pending =
            self.attempts.iter().map(|attempt| format!("{}: no answer", attempt.endpoint));
        let notes: Vec<_> = self.notes.iter().cloned().chain(pending).collect();
        match notes.join("; ") {
            none if none.is_empty() => Failure::Unreachable(
                "it offers no address but loopback; see COLLRS_SOCKET_IFNAME".into(),
            ),
            text if self.refused => Failure::Refused(text),
            text if self.missing => Failure::Missing(text),
            text => Failure::Unreachable(text),
        }
    }
}

impl Node {
    /// Starts to connect to `listener`, or to whoever holds the job's first bootstrap. The end comes
    /// through [`dialed`](Self::dialed), perhaps before this returns.
    pub fn dial_for(
        &mut self,
        job: Name,
        listener: Option<Name>,
        endpoints: Vec<Endpoint>,
        data: Option<DataDial>,
    ) -> Token {
        let token = self.token();
        let dial = Dial {
            hello: Hello {
                job,
                dialer: self.address.name,
                listener,
                nonce: Name::default(),
                purpose: if data.is_some() { Purpose::Data } else { Purpose::Control },
            },
            data,
            key: self.jobs[&job].key,
            untried: endpoints.into(),
            next_at: Instant::now(),
            attempts: Vec::new(),
            retries: 0,
            notes: Vec::new(),
            missing: false,
            refused: false,
        };
        self.dials.insert(token, dial);
        self.serve_dial(token);
        token
    }

    pub(super) fn serve_dial(&mut self, token: Token) {
        let Some(mut dial) = self.dials.remove(&token) else { return };
        if let Some(end) = dial.advance(self, token).transpose() {
            return self.dialed(token, &dial.hello, dial.data, end);
        }
        let connecting =
            dial.attempts.iter().filter(|attempt| matches!(attempt.stage, Stage::Connecting));
        let limits = connecting.map(|attempt| attempt.started + net::SILENCE_LIMIT);
        if let Some(next) = limits.chain(dial.wants_another().then_some(dial.next_at)).min() {
            self.set_alarm(next);
        }
        self.dials.insert(token, dial);
    }
}
