//! The socket of a TCP link, which the executor and the control thread can both read.
//!
//! A rank that has finished closes its sockets with data still queued in its kernel. If the receiver
//! does not read, the kernel drops that data after a few minutes. So when a peer has gone, the
//! control thread reads the rest of its stream into memory, however late the executor is.

use crate::os::net::{self, Socket};
use crate::os::sync::Mutex;
use std::collections::VecDeque;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::ops::Deref;

/// Far more than two kernels buffer for one connection. It stops a peer that goes on sending.
const MOST_KEPT: usize = 1 << 30;
const STEP: usize = 16 << 10;

pub struct DataSocket {
    socket: Socket,
    /// Held for each read, so that the bytes stay in order.
    kept: Mutex<Kept>,
}

/// What the control thread has read.
#[derive(Default)]
struct Kept {
    bytes: VecDeque<u8>,
    /// Why nothing follows them.
    end: Option<String>,
    /// Whether the executor has read from the kernel since the last look.
    has_moved: bool,
}

/// What waits in a socket, in order of how soon it needs another look.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    Empty,
    /// There is data, and nobody has read any since the last look.
    Unread,
    /// The executor has read some since then.
    Moving,
    /// The control thread has just read some.
    Draining,
}

impl DataSocket {
    pub fn new(socket: Socket) -> Self {
        net::avoid_pacing(&socket);
        Self { socket, kept: Mutex::default() }
    }

    /// As [`net::receive`].
    pub fn receive(&self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let mut kept = self.kept.lock();
        if kept.bytes.is_empty() {
            if let Some(why) = &kept.end {
                return Err(io::Error::other(why.clone()));
            }
            let read = net::receive(&self.socket, into);
            match &read {
                Ok(bytes) => kept.has_moved |= *bytes > 0,
                Err(error) => kept.end = Some(error.to_string()),
            }
            return read;
        }
        let len = into.len().min(kept.bytes.len());
        into[..len].fill(MaybeUninit::new(0));
        // SAFETY: those bytes have just been initialised.
        let into = unsafe { std::slice::from_raw_parts_mut(into.as_mut_ptr().cast(), len) };
        let read = kept.bytes.read(into);
        if kept.bytes.is_empty() {
            kept.bytes = VecDeque::new();
        }
        read
    }

    /// Whether the kernel has nothing more to give.
    pub fn has_ended(&self) -> bool {
        self.kept.lock().end.is_some()
    }

    pub fn backlog(&self) -> Backlog {
        if std::mem::take(&mut self.kept.lock().has_moved) {
            Backlog::Moving
        } else if net::is_readable(&self.socket) {
            Backlog::Unread
        } else {
            Backlog::Empty
        }
    }

    /// Moves what has arrived from the kernel into memory.
    pub fn drain(&self) -> Backlog {
        let Kept { bytes, end, .. } = &mut *self.kept.lock();
        let (mut chunk, mut drained) = ([MaybeUninit::uninit(); STEP], Backlog::Unread);
        // Without room the data stays in the kernel, where it may still be read in time.
        while end.is_none() && bytes.len() < MOST_KEPT && bytes.try_reserve(STEP).is_ok() {
            match net::receive(&self.socket, &mut chunk) {
                Ok(0) if drained == Backlog::Unread => return Backlog::Empty,
                Ok(0) => break,
                Ok(read) => {
                    // SAFETY: the kernel has written that many bytes.
                    bytes.extend(unsafe {
                        std::slice::from_raw_parts(chunk.as_ptr().cast::<u8>(), read)
                    });
                    drained = Backlog::Draining;
                }
                Err(error) => {
                    *end = Some(error.to_string());
                    bytes.shrink_to_fit();
                }
            }
        }
        if end.is_some() { Backlog::Empty } else { drained }
    }

    /// Shows `look` the rest of the stream, if all of it has been drained.
    pub fn with_rest<T>(&self, look: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let Kept { bytes, end, .. } = &mut *self.kept.lock();
        end.is_some().then(|| look(bytes.make_contiguous()))
    }
}

impl Deref for DataSocket {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.socket
    }
}

impl Drop for DataSocket {
    /// Closing a socket with unread data resets the connection, which drops what was not yet sent.
    fn drop(&mut self) {
        let mut chunk = [MaybeUninit::uninit(); STEP];
        let read = |_| net::receive(&self.socket, &mut chunk).unwrap_or(0);
        // A peer that is still sending must not keep this rank here.
        (0..1024).map(read).take_while(|read| *read > 0).for_each(drop);
    }
}
