//! One lane between two ranks, over a TCP connection that is made when one of them first sends.
//!
//! A frame is its header and its length, as little-endian 64-bit words, then its bytes.

use super::DataSocket;
use crate::os::net::{self, Socket};
use crate::transport::{Broken, Frame};
use crate::wire::Header;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::slice;
use std::sync::Arc;

const PREFIX: usize = 32;
/// Up to this size a frame is sent as one piece, which the kernel takes faster than two.
const JOINED: usize = 2048;
/// The most for one system call, so that other links and an abort get their turn.
const LONGEST_CALL: usize = 1 << 20;

enum State {
    Idle,
    Dialing,
    Open(Arc<DataSocket>),
}

pub struct TcpLink {
    state: State,
    /// Why nothing more can be sent, and why nothing more can be read.
    ended: [Option<String>; 2],
    /// Of the frame being sent: the bytes of its prefix, and of its payload, that remain.
    unsent: (usize, usize),
    /// Read ahead; `start..end` of it is unconsumed. Allocated at the first read.
    buffer: Box<[MaybeUninit<u8>]>,
    capacity: usize,
    start: usize,
    end: usize,
    /// The frame being received, and its unconsumed length.
    front: Option<(Header, usize)>,
    /// The headers of the last frame that began to arrive, and of the last that was sent whole.
    last_read: Header,
    last_sent: Header,
}

fn parse_prefix(bytes: &[u8; PREFIX]) -> (Header, u64) {
    let [a, b, c, length] = bytemuck::pod_read_unaligned::<[u64; 4]>(bytes).map(u64::from_le);
    ([a, b, c], length)
}

impl TcpLink {
    pub fn new(capacity: usize) -> Self {
        Self {
            state: State::Idle,
            ended: [None, None],
            unsent: (0, 0),
            buffer: Box::default(),
            capacity,
            start: 0,
            end: 0,
            front: None,
            last_read: [0; 3],
            last_sent: [0; 3],
        }
    }

    pub fn socket(&self) -> Option<&Socket> {
        match &self.state {
            State::Open(socket) => Some(socket),
            _ => None,
        }
    }

    /// True once, for a link that has no connection yet.
    pub fn start_dialing(&mut self) -> bool {
        let idle = matches!(self.state, State::Idle);
        if idle {
            self.state = State::Dialing;
        }
        idle
    }

    /// Takes the connection, or the reason why there is none.
    pub fn connect(&mut self, socket: Result<Arc<DataSocket>, String>) {
        match socket {
            Ok(socket) => (self.state, self.ended) = (State::Open(socket), [None, None]),
            Err(_) if self.socket().is_some() => {}
            Err(why) => self.ended = [Some(why.clone()), Some(why)],
        }
    }

    pub fn ended(&self, reading: bool) -> Option<&str> {
        self.ended[usize::from(reading)].as_deref()
    }

    /// Runs one system call on an open connection. After an error, that direction moves nothing.
    fn transfer(
        &mut self,
        reading: bool,
        call: impl FnOnce(&DataSocket) -> io::Result<usize>,
    ) -> usize {
        let (State::Open(socket), ended @ None) =
            (&self.state, &mut self.ended[usize::from(reading)])
        else {
            return 0;
        };
        call(socket).unwrap_or_else(|error| {
            *ended = Some(error.to_string());
            0
        })
    }

    /// # Safety
    /// `data` is readable for `len` bytes.
    pub unsafe fn send(&mut self, header: &Header, data: *const u8, len: usize) -> Option<usize> {
        let (prefix_left, payload_left) =
            if self.unsent == (0, 0) { (PREFIX, len) } else { self.unsent };
        let words = [header[0], header[1], header[2], payload_left as u64].map(u64::to_le_bytes);
        let prefix = &words.as_flattened()[PREFIX - prefix_left..];
        let payload = match payload_left.min(len).min(LONGEST_CALL) {
            0 => &[][..],
            // SAFETY: the caller's promise.
            len => unsafe { slice::from_raw_parts(data, len) },
        };
        let sent = self.transfer(false, |socket| {
            let total = prefix.len() + payload.len();
            if total > JOINED {
                return net::send(socket, &[IoSlice::new(prefix), IoSlice::new(payload)], None);
            }
            let mut joined = [0; JOINED];
            joined[..prefix.len()].copy_from_slice(prefix);
            joined[prefix.len()..total].copy_from_slice(payload);
            net::send(socket, &[IoSlice::new(&joined[..total])], None)
        });
        if sent == 0 {
            return None;
        }
        let taken = sent.saturating_sub(prefix_left);
        self.unsent = (prefix_left.saturating_sub(sent), payload_left - taken);
        if self.unsent == (0, 0) {
            self.last_sent = *header;
        }
        (taken > 0 || self.unsent == (0, 0)).then_some(taken)
    }

    /// Reads about `wanted` bytes into the buffer, which holds less than a prefix.
    fn fill(&mut self, wanted: usize) {
        if self.buffer.is_empty() && self.socket().is_some() {
            // A failed allocation would end the process, and reading ahead is only for speed.
            let mut room = Vec::new();
            if room.try_reserve_exact(self.capacity).is_err() {
                self.capacity = self.capacity.min(JOINED);
            }
            room.resize_with(self.capacity, MaybeUninit::uninit);
            self.buffer = room.into();
        }
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.copy_within(self.start..self.end, 0);
        let kept = self.end - self.start;
        let stop = self.capacity.min(wanted.saturating_add(2 * PREFIX));
        let read = self.transfer(true, |socket| socket.receive(&mut buffer[kept..stop]));
        (self.buffer, self.start, self.end) = (buffer, 0, kept + read);
    }

    /// The next frame's header and unconsumed length, reading ahead by about `wanted` bytes.
    pub fn front(&mut self, wanted: usize) -> Result<Option<(Header, usize)>, Broken> {
        if self.front.is_none() {
            if self.end - self.start < PREFIX {
                self.fill(wanted);
            }
            if self.end - self.start >= PREFIX {
                // SAFETY: `start..end` has been read into.
                let (header, length) = parse_prefix(unsafe { &*self.unconsumed().cast() });
                (self.start, self.last_read) = (self.start + PREFIX, header);
                self.front = Some((header, isize::try_from(length).map_err(|_| Broken)? as usize));
            }
        }
        Ok(self.front)
    }

    /// The header of the last frame that was sent, unless another has been begun.
    pub fn last_sent(&self) -> Option<Header> {
        (self.unsent == (0, 0)).then_some(self.last_sent)
    }

    /// The header of the peer's very last frame, once its stream has ended with a whole one.
    pub fn last_received(&self) -> Option<Header> {
        let State::Open(socket) = &self.state else { return None };
        // SAFETY: `start..end` has been read into.
        let buffered = unsafe { slice::from_raw_parts(self.unconsumed(), self.end - self.start) };
        let walk = |rest: &[u8]| {
            let byte = |at: usize| buffered.get(at).or_else(|| rest.get(at - buffered.len()));
            let (mut last, mut at) = (self.last_read, self.front.map_or(0, |front| front.1));
            while at != buffered.len() + rest.len() {
                byte(at.checked_add(PREFIX - 1)?)?;
                let prefix = std::array::from_fn(|index| byte(at + index).copied().unwrap_or(0));
                let (header, length) = parse_prefix(&prefix);
                (last, at) = (header, (at + PREFIX).checked_add(length.try_into().ok()?)?);
            }
            Some(last)
        };
        socket.with_rest(walk).flatten()
    }

    fn unconsumed(&self) -> *const u8 {
        self.buffer[self.start..].as_ptr().cast()
    }

    pub fn peek(&mut self, wanted: usize) -> Result<Option<Frame>, Broken> {
        let Some((header, left)) = self.front(wanted)? else { return Ok(None) };
        if left > 0 && self.start == self.end {
            self.fill(wanted);
        }
        let len = left.min(self.end - self.start);
        Ok((len > 0 || left == 0).then(|| Frame { header, data: self.unconsumed(), len }))
    }

    pub fn consume(&mut self, bytes: usize) {
        self.start += bytes;
        self.advance(bytes);
    }

    fn advance(&mut self, bytes: usize) {
        self.front =
            self.front.map(|(header, left)| (header, left - bytes)).filter(|front| front.1 > 0);
    }

    /// Moves up to `len` bytes of the front frame to `into`: from the buffer, or else straight
    /// from the kernel.
    ///
    /// # Safety
    /// `into` is writable for `len` bytes.
    pub unsafe fn read(&mut self, into: *mut u8, len: usize) -> usize {
        let len = len.min(self.front.map_or(0, |front| front.1)).min(LONGEST_CALL);
        let buffered = len.min(self.end - self.start);
        if buffered > 0 || len == 0 {
            // SAFETY: the caller's promise; `start..end` has been read into.
            unsafe { into.copy_from_nonoverlapping(self.unconsumed(), buffered) };
            self.consume(buffered);
            return buffered;
        }
        // SAFETY: the caller's promise.
        let into = unsafe { slice::from_raw_parts_mut(into.cast(), len) };
        let read = self.transfer(true, |socket| socket.receive(into));
        self.advance(read);
        read
    }
}
