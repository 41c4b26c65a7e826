//! One socket as a stream of plain bytes, with what has been read ahead and what is yet to be sent.

use super::buffer::{BLOCK_BYTES, Block, Buffer};
use super::records::{Cipher, LARGEST_CONTENT};
use super::socket;
use crate::auth;
use crate::os::net::{self, Socket};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Up to this size a chunk is sent as one piece, which the kernel takes faster than two.
const JOINED: usize = 2048;
/// The longest pause between retransmissions, and so what an outage costs beyond its length. Linux
/// gives up after 15 unanswered probes, whatever the timeout, and those must outlast a minute.
const LONGEST_BACKOFF: Duration = Duration::from_secs(6);
const GREETING_LIMIT: Duration = Duration::from_secs(90);
const DEFAULT_BACKOFF: Duration = Duration::from_secs(120);

pub struct Connection {
    pub socket: Socket,
    /// For sending, and for receiving.
    ciphers: Option<Box<[Cipher; 2]>>,
    input: Buffer,
    /// The bytes at the end of `input` that are the start of a record.
    sealed: usize,
    /// Why nothing more can be read.
    pub ended: Option<io::Error>,
    output: Buffer,
    /// The bytes that the kernel has taken.
    pub written: u64,
    /// Those of them that came before the last orderly close of a rank that had sent any.
    pub promised: u64,
    /// Whether the kernel has refused bytes since it was last seen to have room.
    is_full: bool,
    /// Since when the peer has been seen not to answer.
    silent_since: Option<Instant>,
}

impl Connection {
    pub fn new(connection: auth::Connection) -> io::Result<Self> {
        let (socket, secrets) = connection.into_parts()?;
        socket::avoid_pacing(&socket);
        // The limit holds until the connection has its place in a session.
        socket::keep_alive(&socket);
        if socket::give_up_after(&socket, GREETING_LIMIT).is_ok() {
            socket::limit_backoff(&socket, LONGEST_BACKOFF);
        }
        Ok(Self {
            socket,
            ciphers: secrets.map(|secrets| Box::new(secrets.map(Cipher::new))),
            input: Buffer::default(),
            sealed: 0,
            ended: None,
            output: Buffer::default(),
            written: 0,
            promised: 0,
            is_full: false,
            silent_since: None,
        })
    }

    pub fn is_encrypted(&self) -> bool {
        self.ciphers.is_some()
    }

    /// Whether nobody on the network can read or change its bytes.
    pub fn is_private(&self) -> bool {
        self.is_encrypted()
            || socket::route(&self.socket).is_some_and(|route| route.1.is_loopback())
    }

    /// Sends all of `prefix` and `payload`, and keeps what the kernel does not take. Gives the value
    /// of [`written`](Self::written) at which they are out.
    pub fn write(&mut self, prefix: &[u8], payload: &[u8]) -> io::Result<u64> {
        if let Some(ciphers) = &mut self.ciphers {
            ciphers[0].seal(prefix, payload, &mut self.output)?;
            self.flush()?;
        } else {
            let total = prefix.len() + payload.len();
            let sent = if !self.output.is_empty() {
                0
            } else if total > JOINED {
                net::send(&self.socket, &[IoSlice::new(prefix), IoSlice::new(payload)], None)?
            } else {
                let mut joined = [0; JOINED];
                joined[..prefix.len()].copy_from_slice(prefix);
                joined[prefix.len()..total].copy_from_slice(payload);
                net::send(&self.socket, &[IoSlice::new(&joined[..total])], None)?
            };
            self.written += sent as u64;
            if sent < total {
                self.is_full = true;
                self.output.append(&prefix[sent.min(prefix.len())..], BLOCK_BYTES)?;
                self.output.append(&payload[sent.saturating_sub(prefix.len())..], BLOCK_BYTES)?;
            }
        }
        Ok(self.written + self.output.len() as u64)
    }

    /// Sends what was kept. True if some of it went.
    pub fn flush(&mut self) -> io::Result<bool> {
        if self.output.is_empty() {
            return Ok(false);
        }
        let sent = net::send(&self.socket, &[IoSlice::new(self.output.bytes())], None)?;
        self.output.consume(sent);
        self.written += sent as u64;
        self.is_full |= !self.output.is_empty();
        Ok(sent > 0)
    }

    /// The bytes that were kept.
    pub fn unsent(&self) -> usize {
        self.output.len()
    }

    /// Whether the next write should go out at once. After a full socket, that means a third of its
    /// buffer is free, so few writes in the clear need a copy.
    pub fn has_room(&mut self) -> bool {
        self.is_full =
            self.is_full && !(self.output.is_empty() && socket::is_writable(&self.socket));
        !self.is_full
    }

    /// What has been read, and not consumed.
    pub fn input(&self) -> &[u8] {
        &self.input.bytes()[..self.input.len() - self.sealed]
    }

    pub fn lease(&self) -> Option<Arc<Block>> {
        self.input.lease()
    }

    pub fn consume(&mut self, len: usize) {
        self.input.consume(len);
    }

    /// Reads into the buffer: in the clear, at most `most` bytes. True if some came, or the end.
    pub fn fill(&mut self, most: usize) -> bool {
        if self.ended.is_some() {
            return false;
        }
        let read = self.try_fill(most).unwrap_or_else(|error| {
            self.ended = Some(error);
            true
        });
        self.input.consume(0);
        read
    }

    fn try_fill(&mut self, most: usize) -> io::Result<bool> {
        let room = self.input.room(4 * LARGEST_CONTENT, BLOCK_BYTES)?;
        let most = if self.ciphers.is_some() { room.len() } else { most.min(room.len()) };
        let read = net::receive(&self.socket, &mut room[..most])?;
        // SAFETY: the kernel has written that many bytes.
        unsafe { self.input.filled(read) };
        if let (Some(ciphers), 1..) = (&mut self.ciphers, read) {
            let len = self.sealed + read;
            // SAFETY: `input` never shows the bytes that are sealed.
            let (plain, rest) = ciphers[1].open(unsafe { self.input.tail(len) });
            self.sealed = *rest.as_ref().unwrap_or(&0);
            self.input.shorten(len - plain - self.sealed);
            rest?;
        }
        Ok(read > 0)
    }

    /// On a clear connection with no input: reads straight into `into`, and up to `ahead` bytes more
    /// into the buffer. Gives the number in `into`.
    pub fn read(&mut self, into: &mut [MaybeUninit<u8>], ahead: usize) -> usize {
        if self.ended.is_some() {
            return 0;
        }
        let (socket, len) = (&self.socket, into.len());
        let read = (self.input.room(ahead, BLOCK_BYTES))
            .and_then(|room| socket::receive_both(socket, [into, &mut room[..ahead]]))
            .unwrap_or_else(|error| {
                self.ended = Some(error);
                0
            });
        // SAFETY: the kernel has written what did not fit in `into`.
        unsafe { self.input.filled(read.saturating_sub(len)) };
        self.input.consume(0);
        read.min(len)
    }

    /// For how long the peer has not answered. It must be asked every second or so.
    pub fn silence(&mut self) -> Duration {
        let (mut info, now) = (socket::info(&self.socket), Instant::now());
        // Data that found no route is sent by probes. Trying here does not count as one of them.
        if info.tcpi_probes > 0 {
            let _ = self.socket.set_tcp_nodelay(true);
            info = socket::info(&self.socket);
        }
        // Probes must be rare, to last. Once the data has left, its retransmissions inherit their back-off.
        if info.tcpi_probes > 0 && info.tcpi_unacked == 0 {
            socket::limit_backoff(&self.socket, DEFAULT_BACKOFF);
        } else if self.silent_since.is_some() {
            socket::limit_backoff(&self.socket, LONGEST_BACKOFF);
        }
        let last_answer = Duration::from_millis(info.tcpi_last_ack_recv.into());
        let since = self.silent_since.filter(|since| now - *since <= last_answer).unwrap_or(now);
        self.silent_since = (info.tcpi_retransmits > 0 || info.tcpi_probes > 0).then_some(since);
        self.silent_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// For a socket that is about to be closed. The kernel then gives up on a full receiver as soon as
    /// the back-off has reached its limit.
    pub fn restore_defaults(&self) {
        let _ = self.socket.set_tcp_user_timeout(None);
        socket::limit_backoff(&self.socket, DEFAULT_BACKOFF);
    }
}

impl Drop for Connection {
    /// Closing a socket with unread data resets the connection, which drops what was not yet sent.
    fn drop(&mut self) {
        self.restore_defaults();
        let mut chunk = [MaybeUninit::uninit(); 16 << 10];
        let read = |_| net::receive(&self.socket, &mut chunk).unwrap_or(0);
        // A peer that is still sending must not keep this process here.
        (0..1024).map(read).take_while(|read| *read > 0).for_each(drop);
    }
}
