//! The two ends of a handshake, on a socket that does not block.
//!
//! After the opening and TLS's handshake, the dialer sends a request with its proof, and the listener
//! a reply with its own. A proof covers the TLS session, so it cannot be replayed or relayed. The
//! dialer goes first, so a stranger that dials gets nothing to test guesses against.

use super::connection::Connection;
use super::identity::{Claim, Identity};
use super::keyring::Keyring;
use super::records::{self, OPENING_BYTES, Proof, RECORD_BYTES, Refusal, Reply, Request};
use super::tls::{Session, corrupt};
use crate::error::Error;
use crate::os::{self, net, net::Socket};
use crate::wire::{self, Key, Name, Purpose};
use ring::hmac::{self, HMAC_SHA256};
use std::io::{self, IoSlice};
use std::sync::Arc;

const TLS_HEADER_BYTES: usize = 5;
/// A handshake takes under 1 KiB each way.
const MOST_BYTES: usize = 2048;

/// Why a handshake has ended without a connection.
#[derive(Debug)]
pub enum Failure {
    Io(io::Error),
    Refused(Refusal),
    /// This process has no key to prove.
    NoKey(Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// The other end of a connection, and what the connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub job: Name,
    pub peer: Name,
    pub purpose: Purpose,
}

/// What the two ends do alike. It reads no byte past the handshake.
struct Stream {
    identity: Identity,
    /// The socket is a Unix one, and our user runs its other end.
    is_private: bool,
    tls: Option<Box<Session>>,
    is_opened: bool,
    /// What has come of the opening, or of a TLS record.
    input: Vec<u8>,
    plain: Vec<u8>,
    received: usize,
}

impl Stream {
    fn new(identity: Identity) -> Self {
        let (input, plain) = Default::default();
        Self { identity, is_private: false, tls: None, is_opened: false, input, plain, received: 0 }
    }

    /// Reads towards `length` bytes in `input`. True once they are there.
    fn fill(&mut self, socket: &Socket, length: usize) -> io::Result<bool> {
        let start = self.input.len();
        if start < length {
            if self.received + length - start > MOST_BYTES {
                return Err(corrupt("the handshake is too long"));
            }
            let mut bytes = [0; MOST_BYTES];
            let (read, _) = net::receive_with_file(socket, &mut bytes[..length - start])?;
            self.input.extend(&bytes[..read]);
            self.received += read;
        }
        Ok(self.input.len() >= length)
    }

    /// Reads the peer's opening and `extra` bytes after it, which stay in `input`.
    fn read_opening(&mut self, socket: &Socket, extra: usize) -> Result<bool, Failure> {
        self.is_opened = self.fill(socket, OPENING_BYTES + extra)?;
        records::check_opening(&self.input)?;
        if self.is_opened {
            self.input.drain(..OPENING_BYTES);
        }
        Ok(self.is_opened)
    }

    /// Reads one TLS record, or without TLS the peer's request or reply. False if it has not come.
    fn read_record(&mut self, socket: &Socket) -> io::Result<bool> {
        let length = if self.tls.is_none() {
            RECORD_BYTES
        } else if !self.fill(socket, TLS_HEADER_BYTES)? {
            return Ok(false);
        } else {
            TLS_HEADER_BYTES + usize::from(u16::from_be_bytes([self.input[3], self.input[4]]))
        };
        if !self.fill(socket, length)? {
            return Ok(false);
        }
        let record = std::mem::take(&mut self.input);
        match &mut self.tls {
            Some(tls) => tls.decrypt(&record, &mut self.plain)?,
            None => self.plain = record,
        }
        Ok(true)
    }

    fn is_handshaking(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.state.is_handshaking())
    }

    /// Sends `clear`, what TLS has to say, and `plain`. So new a connection has room for them.
    fn write(&mut self, socket: &Socket, mut clear: Vec<u8>, plain: &[u8]) -> io::Result<()> {
        match &mut self.tls {
            Some(tls) => tls.encrypt(plain, &mut clear)?,
            None => clear.extend(plain),
        }
        if !clear.is_empty() && net::send(socket, &[IoSlice::new(&clear)], None)? < clear.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        Ok(())
    }

    /// The peer's request or reply, once it has come.
    fn read(&mut self, socket: &Socket) -> io::Result<Option<&[u8]>> {
        while self.plain.len() < RECORD_BYTES {
            if !self.read_record(socket)? {
                return Ok(None);
            }
            self.write(socket, Vec::new(), &[])?;
        }
        Ok(Some(&self.plain))
    }

    /// Whether the peer holds the key pair that it names. Our own user is believed.
    fn is_true(&self, claim: &Claim) -> bool {
        self.tls.as_ref().map_or(self.is_private, |tls| tls.peer() == Some(claim.public))
    }

    fn binding(&self, nonce: &[u8]) -> io::Result<[u8; 32]> {
        self.tls.as_ref().map_or_else(|| Ok(wire::digest(&[nonce])), |tls| tls.binding())
    }

    fn finish(self, socket: Socket, request: &Request, dialed: bool) -> Connection {
        Connection { socket, dialed, tls: self.tls.filter(|_| request.encrypted) }
    }
}

fn prove(key: &Key, binding: &[u8; 32], role: &[u8]) -> Proof {
    let tag = hmac::sign(&hmac::Key::new(HMAC_SHA256, &key.0), &[binding, role].concat());
    tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

fn is_proof(proof: &Proof, key: &Key, binding: &[u8; 32], role: &[u8]) -> bool {
    hmac::verify(&hmac::Key::new(HMAC_SHA256, &key.0), &[binding, role].concat(), proof).is_ok()
}

/// A handshake that is under way, or its outcome.
pub enum Step<T> {
    Pending(T),
    Done(Greeting, Connection),
}

pub struct Dialer {
    pub socket: Socket,
    stream: Stream,
    keyring: Arc<Keyring>,
    request: Request,
    is_connected: bool,
    /// The key of the proof that we have sent.
    proved: Option<Key>,
}

impl Dialer {
    /// Asks for `listener`, or else for the process that hosts the job's init. Unless `encrypted`,
    /// bytes go in the clear after the handshake.
    pub fn new(
        socket: Socket,
        identity: Identity,
        keyring: Arc<Keyring>,
        listener: Option<Name>,
        purpose: Purpose,
        encrypted: bool,
    ) -> io::Result<Self> {
        let request = Request {
            job: keyring.tag,
            dialer: identity.claim,
            listener,
            purpose,
            encrypted,
            wants_key: keyring.wants_key(listener.is_none()),
            nonce: os::random().map_err(io::Error::other)?,
            proof: Proof::default(),
        };
        let stream = Stream::new(identity);
        Ok(Self { socket, stream, keyring, request, is_connected: false, proved: None })
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// Whether the listener may have taken the connection into use.
    pub fn has_proved(&self) -> bool {
        self.proved.is_some()
    }

    /// Goes as far as it can without blocking, but short of the proof unless it `may_prove`.
    pub fn step(mut self, may_prove: bool) -> Result<Step<Self>, Failure> {
        match self.advance(may_prove)? {
            Some(peer) => {
                let Request { job, purpose, .. } = self.request;
                let connection = self.stream.finish(self.socket, &self.request, true);
                Ok(Step::Done(Greeting { job, peer, purpose }, connection))
            }
            None => Ok(Step::Pending(self)),
        }
    }

    fn advance(&mut self, may_prove: bool) -> Result<Option<Name>, Failure> {
        let Self { socket, stream, keyring, request, .. } = self;
        if !self.is_connected {
            if let Some(error) = socket.take_error()? {
                return Err(error.into());
            }
            if socket.peer_addr().is_err() {
                return Ok(None);
            }
            self.is_connected = true;
            stream.is_private = net::is_same_user(socket);
            if request.encrypted || !stream.is_private {
                stream.tls = Some(Session::new(stream.identity.pair, true)?);
            }
            let opening = [records::opening(), vec![stream.tls.is_some().into()]].concat();
            stream.write(socket, opening, &[])?;
        }
        while stream.is_handshaking() {
            if !(stream.is_opened || stream.read_opening(socket, 0)?)
                || !stream.read_record(socket)?
            {
                return Ok(None);
            }
        }
        let binding = stream.binding(&request.nonce)?;
        let key = match self.proved {
            Some(key) => key,
            None if !may_prove => return Ok(None),
            None => {
                // A process that cannot be the init's host gets no proof, and no say.
                let peer = stream.tls.as_ref().and_then(|tls| tls.peer());
                if request.listener.is_none() && peer.is_some_and(|it| keyring.has_other_host(&it))
                {
                    return Err(Refusal::OtherJob.into());
                }
                let key = keyring.proof_key(request.wants_key, stream.is_private);
                let key = *self.proved.insert(key.map_err(Failure::NoKey)?);
                request.proof = prove(&key, &binding, b"dialer");
                stream.write(socket, Vec::new(), &records::encode(request))?;
                key
            }
        };
        if !(stream.is_opened || stream.read_opening(socket, 0)?) {
            return Ok(None);
        }
        let Some(reply) = stream.read(socket)? else { return Ok(None) };
        let wrong_key = || Failure::from(Refusal::WrongKey(keyring.cure()));
        let (listener, accepted) = match records::decode(reply)? {
            Reply::Accepted { listener, proof, key } => (listener, Some((proof, key))),
            Reply::OtherJob => return Err(Refusal::OtherJob.into()),
            Reply::WrongKey { listener } => (listener, None),
        };
        if !stream.is_true(&listener)
            || request.listener.is_some_and(|name| name != listener.name())
        {
            return Err(Refusal::OtherJob.into());
        }
        let (proof, job_key) = accepted.ok_or_else(wrong_key)?;
        if !is_proof(&proof, &key, &binding, b"listener")
            || (request.wants_key
                && !job_key.is_some_and(|key| keyring.take(Key(key), &listener.public)))
        {
            return Err(wrong_key());
        }
        Ok(Some(listener.name()))
    }
}

pub struct Acceptor {
    pub socket: Socket,
    stream: Stream,
}

impl Acceptor {
    pub fn new(socket: Socket, identity: Identity) -> Self {
        Self { socket, stream: Stream::new(identity) }
    }

    /// How far the dialer has come. When too many wait, one that has sent least is dropped.
    pub fn progress(&self) -> usize {
        self.stream.received - self.stream.input.len()
    }

    /// Goes as far as it can without blocking. `find` gives the keys of a job that this process
    /// holds, or with its second argument, of one whose init it hosts.
    pub fn step(
        mut self,
        find: impl FnOnce(&Name, bool) -> Option<Arc<Keyring>>,
    ) -> Result<Step<Self>, Failure> {
        let Some(request) = self.read_request()? else { return Ok(Step::Pending(self)) };
        let Self { socket, mut stream } = self;
        let binding = stream.binding(&request.nonce)?;
        let is_meant = request.listener.is_none_or(|name| name == stream.identity.name());
        let keyring = find(&request.job, request.listener.is_none()).filter(|_| is_meant);
        let (reply, refusal) = match keyring {
            None => (Reply::OtherJob, Some(Refusal::OtherJob)),
            Some(keyring) => match Self::admit(&stream, &keyring, &request, &binding) {
                Some(reply) => (reply, None),
                None => {
                    keyring.note_refusal(&socket);
                    (
                        Reply::WrongKey { listener: stream.identity.claim },
                        Some(Refusal::WrongKey(keyring.cure())),
                    )
                }
            },
        };
        stream.write(&socket, Vec::new(), &records::encode(&reply))?;
        refusal.map_or(Ok(()), Err)?;
        let Request { job, purpose, dialer, .. } = request;
        let connection = stream.finish(socket, &request, false);
        Ok(Step::Done(Greeting { job, peer: dialer.name(), purpose }, connection))
    }

    fn read_request(&mut self) -> Result<Option<Request>, Failure> {
        let Self { socket, stream } = self;
        if !stream.is_opened {
            let opened = stream.read_opening(socket, 1);
            if matches!(opened, Ok(true) | Err(Failure::Refused(Refusal::Version(_)))) {
                stream.write(socket, records::opening(), &[])?;
            }
            if !opened? {
                return Ok(None);
            }
            stream.is_private = net::is_same_user(socket);
            match stream.input.pop() {
                Some(1) => stream.tls = Some(Session::new(stream.identity.pair, false)?),
                Some(0) if stream.is_private => {}
                _ => return Err(Refusal::NotCollrs.into()),
            }
        }
        Ok(stream.read(socket)?.map(records::decode).transpose()?)
    }

    fn admit(
        stream: &Stream,
        keyring: &Keyring,
        request: &Request,
        binding: &[u8; 32],
    ) -> Option<Reply> {
        let Request { dialer, wants_key, proof, .. } = request;
        let key = keyring.proof_key(*wants_key, stream.is_private);
        let key = key.inspect_err(|error| keyring.note_lack_of_key(error)).ok()?;
        if !is_proof(proof, &key, binding, b"dialer") || !stream.is_true(dialer) {
            return None;
        }
        let job_key = match wants_key {
            true => Some(keyring.give(stream.identity.pair, &dialer.public)?.0),
            false => None,
        };
        let proof = prove(&key, binding, b"listener");
        Some(Reply::Accepted { listener: stream.identity.claim, proof, key: job_key })
    }
}
