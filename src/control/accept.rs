//! Listening, and the listener's side of the handshake.

use super::node::{Node, Token};
use crate::auth;
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::os::{self, net, net::Socket};
use crate::wire::{Challenge, Hello, Proof, Purpose, Refusal, Verdict};
use rustix::event::epoll::EventFlags;
use std::io::{self, IoSlice};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// Connections that have proved nothing yet. One more pushes one out; a rank then dials again.
const MOST_PENDING_CONNECTIONS: usize = 128;
const VISIT_LIMIT: Duration = Duration::from_secs(10);
/// How long a listener rests after the process ran out of descriptors.
const REST: Duration = Duration::from_millis(100);

pub struct Listener {
    socket: Socket,
    unix: bool,
    resting_until: Option<Instant>,
}

pub struct PendingConnection {
    socket: Socket,
    unix: bool,
    input: Vec<u8>,
    challenged: Option<(Hello, Challenge)>,
    deadline: Instant,
}

/// Reads towards `length` bytes in `input`, and no further. True once they are there.
pub fn read_record(socket: &Socket, input: &mut Vec<u8>, length: usize) -> io::Result<bool> {
    let mut bytes = [0; 128];
    let (read, _) = net::receive_with_file(socket, &mut bytes[..length - input.len()])?;
    input.extend(&bytes[..read]);
    Ok(input.len() == length)
}

/// Writes a record to a connection so new that it has room. False if it is not yet connected.
pub fn write_record(socket: &Socket, record: &[u8]) -> io::Result<bool> {
    match net::send(socket, &[IoSlice::new(record)], None)? {
        0 => Ok(false),
        sent if sent == record.len() => Ok(true),
        _ => Err(io::ErrorKind::WriteZero.into()),
    }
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

impl Node {
    pub fn listen(&mut self, socket: Socket) -> Result<Token> {
        let token = self.token();
        let fail = |error: io::Error| Error::system("watch a listening socket", error);
        let unix = socket.local_addr().map_err(fail)?.is_unix();
        self.poller.watch(&socket, token, EventFlags::IN).map_err(|error| fail(error.into()))?;
        self.listeners.insert(token, Listener { socket, unix, resting_until: None });
        Ok(token)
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
        self.listen(socket)?;
        if loopback_only {
            self.address.loopback = bound;
        } else {
            self.address.port = bound.map_or(0, |bound| bound.port());
        }
        Ok(())
    }

    pub(super) fn serve_listener(&mut self, token: Token) {
        // A few at a time, so that pending connections get to answer before they are pushed out.
        for _ in 0..MOST_PENDING_CONNECTIONS / 8 {
            let Some(listener) = self.listeners.get_mut(&token) else { return };
            let unix = listener.unix;
            let error = match net::accept(&listener.socket) {
                Ok(socket) => {
                    self.admit(socket, unix);
                    continue;
                }
                Err(error) => error,
            };
            if net::is_shortage(&error) {
                // Linux reports a full table before it looks for a connection.
                if !net::is_readable(&listener.socket) {
                    return;
                }
                if self.evict_stranger() {
                    continue;
                }
                self.rest(token);
                self.fail_for_want_of(&Error::system("accept a connection", error), unix);
            }
            return;
        }
    }

    fn rest(&mut self, token: Token) {
        let until = Instant::now() + REST;
        if let Some(listener) = self.listeners.get_mut(&token) {
            self.poller.forget(&listener.socket);
            listener.resting_until = Some(until);
        }
        self.set_alarm(until);
    }

    /// Drops the oldest pending connection that has not even named a job.
    fn evict_stranger(&mut self) -> bool {
        let silent = self
            .pending_connections
            .iter()
            .find(|(_, pending_connection)| pending_connection.challenged.is_none());
        silent
            .map(|(token, _)| *token)
            .and_then(|token| self.pending_connections.remove(&token))
            .is_some()
    }

    fn admit(&mut self, socket: Socket, unix: bool) {
        if self.pending_connections.len() >= MOST_PENDING_CONNECTIONS && !self.evict_stranger() {
            self.pending_connections.pop_first();
        }
        let (token, deadline) = (self.token(), Instant::now() + VISIT_LIMIT);
        if (unix || net::tune_tcp(&socket).is_ok())
            && self.poller.watch(&socket, token, EventFlags::IN).is_ok()
        {
            self.pending_connections.insert(
                token,
                PendingConnection { socket, unix, input: Vec::new(), challenged: None, deadline },
            );
            self.set_alarm(deadline);
            self.serve_pending_connection(token);
        }
    }

    pub(super) fn serve_pending_connection(&mut self, token: Token) {
        let Some(mut pending_connection) = self.pending_connections.remove(&token) else { return };
        match self.question(&mut pending_connection) {
            Ok(None) => drop(self.pending_connections.insert(token, pending_connection)),
            Ok(Some(hello)) => self.welcome(pending_connection, &hello),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            Err(error) => emit!(Debug, "refused a connection: {error}"),
        }
    }

    /// Takes the handshake one step on. Gives the pending connection's hello once it has proved the
    /// key.
    fn question(&self, pending_connection: &mut PendingConnection) -> io::Result<Option<Hello>> {
        let refused = |refusal: Refusal| io::Error::other(refusal.to_string());
        let PendingConnection { socket, input, .. } = pending_connection;
        if let Some((hello, challenge)) = &pending_connection.challenged {
            if !read_record(socket, input, size_of::<Proof>())? {
                return Ok(None);
            }
            let proved = self
                .jobs
                .get(&hello.job)
                .is_some_and(|job| challenge.accepts(&job.key, hello, input));
            return if proved { Ok(Some(*hello)) } else { Err(refused(Refusal::WrongKey)) };
        }
        read_record(socket, input, Hello::BYTES)?;
        let known = Hello::decode(input).and_then(|hello| {
            let Some(hello) = hello else { return Ok(None) };
            let job = self.jobs.get(&hello.job).filter(|job| {
                hello.listener.map_or(job.admits, |name| name == self.address.name)
                    && (job.has_secret || !pending_connection.unix || net::is_same_user(socket))
            });
            Ok(Some((hello, job.ok_or(Refusal::OtherJob)?.key)))
        });
        match known {
            Ok(None) => {}
            Ok(Some((hello, key))) => {
                let nonce = os::random().map_err(io::Error::other)?;
                let challenge = Challenge::new(&key, &hello, self.address.name, nonce);
                write_record(socket, &challenge.encode())?;
                input.clear();
                pending_connection.challenged = Some((hello, challenge));
            }
            Err(refusal) => {
                if refusal != Refusal::NotCollrs {
                    write_record(socket, &Challenge::STRANGER.encode())?;
                }
                return Err(refused(refusal));
            }
        }
        Ok(None)
    }

    fn welcome(
        &mut self,
        PendingConnection { socket, unix, .. }: PendingConnection,
        hello: &Hello,
    ) {
        let say = |socket: &Socket, verdict: Verdict| {
            write_record(socket, &[verdict as u8]).unwrap_or(false)
        };
        match hello.purpose {
            Purpose::Control if say(&socket, Verdict::Accepted) => {
                self.open_channel(hello.job, hello.dialer, socket, unix, false);
            }
            Purpose::Control => {}
            Purpose::Data => {
                self.poller.forget(&socket);
                if let Some(network) =
                    self.network.as_ref().filter(|_| say(&socket, Verdict::Accepted))
                {
                    network.accept(hello.dialer, auth::Connection::clear(socket, [0; 32], false));
                }
            }
        }
    }

    pub(super) fn time_listeners(&mut self, now: Instant) {
        self.pending_connections.retain(|_, pending_connection| pending_connection.deadline > now);
        for (token, listener) in &mut self.listeners {
            if listener.resting_until.take_if(|until| *until <= now).is_some() {
                let _ = self.poller.watch(&listener.socket, *token, EventFlags::IN);
            }
        }
        let resting = self.listeners.values().filter_map(|listener| listener.resting_until);
        if let Some(next) = resting
            .chain(
                self.pending_connections
                    .values()
                    .map(|pending_connection| pending_connection.deadline),
            )
            .min()
        {
            self.set_alarm(next);
        }
    }
}
