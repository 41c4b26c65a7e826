//! The socket of a control connection: messages to bytes, and back.

use crate::auth::Connection;
use crate::control::protocol::{ANSWER_LIMIT, Loss};
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::os::{Poller, Token};
use crate::os::{fork::Private, memory::Mapping, net, net::Socket};
use crate::wire::{Attachment, Label, Message};
use rustix::event::epoll::EventFlags;
use rustix::fd::{AsFd, OwnedFd};
use socket2::TcpKeepalive;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Duration;

/// What a [`Message::File`] has attached when it is sent, and when it has come.
pub type File = Private<OwnedFd>;
pub type Received = Result<Arc<Mapping>>;

/// A peer that sends more descriptors than messages for them gets no more mapped.
const MOST_MAPPINGS: usize = 16;

/// Has the kernel end a TCP connection whose host has been silent for [`ANSWER_LIMIT`]. Its probes
/// wake no thread at either end, and are answered for a process that is stopped.
pub fn watch_host(socket: &Socket) -> io::Result<()> {
    let second = Duration::from_secs(1);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second))?;
    socket.set_tcp_user_timeout(Some(ANSWER_LIMIT))
}

pub struct Channel {
    connection: Connection,
    token: Token,
    /// Turns readable when the peer's process has ended.
    process: Option<File>,
    input: Vec<u8>,
    /// The memory that came with the messages in `input`.
    mappings: VecDeque<Received>,
    /// Frames that the socket had no room for, each with the file to go with its first byte.
    output: VecDeque<(Vec<u8>, Option<Arc<File>>)>,
    /// How much of the first has gone.
    sent: usize,
    awaits_room: bool,
    /// What a write has met. The kernel tells that only once.
    failure: Option<io::Error>,
}

impl Channel {
    /// The socket is in the poller already, and changing its entry cannot fail.
    pub fn new(connection: Connection, is_local: bool, poller: &Poller, token: Token) -> Self {
        if !is_local {
            let _ = watch_host(&connection.socket);
        }
        let _ = poller.watch(&connection.socket, token, EventFlags::IN);
        let (input, mappings, output) = Default::default();
        Self {
            connection,
            token,
            process: None,
            input,
            mappings,
            output,
            sent: 0,
            awaits_room: false,
            failure: None,
        }
    }

    pub fn send(&mut self, message: &Message, poller: &Poller) {
        let file = match message {
            Message::File { file: Attachment(Some(file)), .. } => file.clone().downcast().ok(),
            _ => None,
        };
        self.output.extend(self.connection.seal(message.frame()).map(|bytes| (bytes, file)));
        self.flush(poller);
    }

    /// A write's error is left for the reading side to meet, after what the peer still sent.
    pub fn flush(&mut self, poller: &Poller) {
        while let Some((bytes, file)) = self.output.front_mut() {
            let rest = [IoSlice::new(&bytes[self.sent..])];
            match net::send(&self.connection.socket, &rest, file.as_ref().map(|file| file.as_fd()))
            {
                Ok(0) => break,
                Ok(sent) if self.sent + sent < bytes.len() => {
                    (self.sent, *file) = (self.sent + sent, None)
                }
                Ok(_) => (self.sent, _) = (0, self.output.pop_front()),
                // The message then arrives without its memory, and the receiver reports that.
                Err(error)
                    if error.kind() != io::ErrorKind::BrokenPipe && file.take().is_some() =>
                {
                    emit!(Warn, "{}", Error::system("pass shared memory", error));
                }
                Err(error) => {
                    (self.sent, self.output) = Default::default();
                    self.failure.get_or_insert(error);
                }
            }
        }
        if self.awaits_room == self.output.is_empty() {
            self.awaits_room = !self.awaits_room;
            let room = if self.awaits_room { EventFlags::OUT } else { EventFlags::empty() };
            let _ = poller.watch(&self.connection.socket, self.token, EventFlags::IN | room);
        }
    }

    /// Gives the messages that have come, or how the connection has ended.
    pub fn receive(&mut self) -> Result<Vec<Message>, Loss> {
        use io::ErrorKind::{
            BrokenPipe, ConnectionAborted, ConnectionReset, InvalidData, UnexpectedEof,
        };
        if let Err(error) = self.read() {
            let error = self.failure.take().unwrap_or(error);
            return Err(match error.kind() {
                ConnectionReset if net::is_unacknowledged(&self.connection.socket) => {
                    Loss::Rejected
                }
                BrokenPipe | ConnectionAborted | ConnectionReset | InvalidData | UnexpectedEof => {
                    Loss::Closed
                }
                _ => Loss::TimedOut(error.to_string()),
            });
        }
        let (mut messages, mut used) = (Vec::new(), 0);
        while let Some((mut message, length)) =
            Message::unframe(&self.input[used..]).map_err(|_| Loss::Closed)?
        {
            used += length;
            if let Message::File { label, file } = &mut message {
                // Its descriptor may not have been sent, and then this one is a later message's.
                let is_later = matches!((*label, self.mappings.front()), (Label::Slab { inode, .. }, Some(Ok(next))) if next.inode != Some(inode));
                let mapping = if is_later { None } else { self.mappings.pop_front() };
                *file = Attachment(mapping.map(|mapping| Arc::new(mapping) as _));
            }
            messages.push(message);
        }
        if used > 0 {
            self.input = self.input[used..].to_vec();
        }
        Ok(messages)
    }

    fn read(&mut self) -> io::Result<()> {
        let mut bytes = [0; 16 << 10];
        let has_ended = self.process.as_ref().is_some_and(net::is_readable);
        let (read, file) = net::receive_with_file(&self.connection.socket, &mut bytes)?;
        if read == 0 && has_ended {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if let Some(file) = file.filter(|_| self.mappings.len() < MOST_MAPPINGS) {
            let file = file.map_err(|error| Error::system("receive shared memory", error));
            self.mappings.push_back(file.and_then(Mapping::shared).map(Arc::new));
        }
        self.connection.open(&bytes[..read], &mut self.input)
    }

    /// Has a Unix connection end with its peer's process, where the kernel can tell. A child that was
    /// made without the C library's `fork` keeps its parent's sockets open.
    pub fn watch_process(&mut self, poller: &Poller) {
        let process = self.process.take().or_else(|| net::peer_process(&self.connection.socket));
        self.process =
            process.filter(|process| poller.watch(process, self.token, EventFlags::IN).is_ok());
    }

    /// Whether the other host has taken all that was sent. It does so for a stopped process too.
    pub fn is_acknowledged(&self) -> bool {
        let socket = &self.connection.socket;
        socket.local_addr().is_ok_and(|it| it.is_unix()) || !net::is_unacknowledged(socket)
    }

    /// Such a child also keeps a closed socket in the poller.
    pub fn close(self, poller: &Poller) {
        self.process.iter().for_each(|process| poller.forget(process));
        poller.forget(&self.connection.socket);
    }
}
