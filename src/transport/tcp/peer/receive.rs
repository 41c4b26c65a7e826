//! Receiving: each connection's bytes go to the stream that they belong to.
//!
//! The bytes of the stream that is reading stay where they are, in the connection's buffer or in the
//! kernel. Those of any other are copied to its chunks.

use super::state::{Owner, Peer};
use crate::reduce::{self, Store};
use crate::transport::Frame;
use crate::transport::tcp::balance::LEAST_BYTES;
use crate::transport::tcp::buffer::{BLOCK_BYTES, Block};
use crate::transport::tcp::chunk::{Kind, NOTICES, PREFIX, Prefix, StreamId};
use crate::transport::tcp::session::Path;
use crate::transport::tcp::stream::Chunk;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

/// When the bytes go straight to their destination, a larger read-ahead would cost more to copy
/// than the system call that it saves.
const SHORT_READ_AHEAD: usize = (16 << 10) + 2 * PREFIX;
/// The most reads in one call, so that other links and an abort get their turn.
const MOST_READS: usize = 4;

fn nonsense() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent a frame that makes no sense")
}

impl Path {
    /// Counts `len` bytes of the front chunk as gone from the connection.
    fn advance(&mut self, len: usize) {
        self.front =
            self.front.map(|(chunk, left)| (chunk, left - len)).filter(|front| front.1 > 0);
    }
}

impl Peer {
    fn path(&mut self, place: usize) -> Option<&mut Path> {
        self.session.as_mut()?.path(place)
    }

    /// Reads from the kernel. True if something came.
    fn fill(&mut self, place: usize, most: usize) -> bool {
        let has_read = self.path(place).is_some_and(|path| path.connection.fill(most));
        self.check_end(place);
        has_read
    }

    fn check_end(&mut self, place: usize) {
        if let Some(error) = self.path(place).and_then(|path| path.connection.ended.as_ref()) {
            let (why, is_corrupt) = (error.to_string(), error.kind() == io::ErrorKind::InvalidData);
            // What was spoiled may have been the first chunk of any stream.
            self.streams.values_mut().for_each(|stream| stream.is_used |= is_corrupt);
            self.fail(why);
        }
    }

    /// Takes the next prefix, or the front chunk's bytes, out of a connection's buffer. False if
    /// there are none. `caller` is awake.
    fn dispatch(&mut self, place: usize, caller: Option<StreamId>) -> bool {
        self.try_dispatch(place, caller).unwrap_or_else(|error| {
            if let Some(Path { connection, front, .. }) = self.path(place) {
                connection.consume(connection.input().len());
                (connection.ended, *front) = (Some(error), None);
            }
            self.check_end(place);
            false
        })
    }

    fn try_dispatch(&mut self, place: usize, caller: Option<StreamId>) -> io::Result<bool> {
        let Some(path) = self.session.as_mut().and_then(|it| it.path(place)) else {
            return Ok(false);
        };
        let input = path.connection.input();
        let stream = if let Some((target, left)) = path.front {
            let bytes = &input[..left.min(input.len())];
            let len = bytes.len();
            if len == 0 {
                return Ok(false);
            }
            let chunk = target
                .and_then(|(id, sequence)| self.streams.get_mut(&id)?.receiving.find(sequence));
            if let Some(Chunk { kept, unread, .. }) = chunk {
                kept.append(bytes, (*unread).min(4 * len))?;
            }
            path.connection.consume(len);
            path.advance(len);
            target.map(|target| target.0)
        } else {
            let Some(bytes) = input.first_chunk() else { return Ok(false) };
            let prefix = Prefix::decode(bytes).ok_or_else(nonsense)?;
            path.connection.consume(PREFIX);
            self.accept(place, prefix)?;
            Some(prefix.stream).filter(|_| {
                !matches!(
                    prefix.kind,
                    Kind::Padding | Kind::Query | Kind::Open | Kind::Ping | Kind::Pong
                )
            })
        };
        if let Some(id) = stream.filter(|id| caller != Some(*id)) {
            self.wake(id);
        }
        Ok(true)
    }

    fn accept(&mut self, place: usize, prefix: Prefix) -> io::Result<()> {
        let Prefix { stream: id, kind, sequence, amount, .. } = prefix;
        if (place == NOTICES) == matches!(kind, Kind::Data | Kind::Padding) {
            return Err(nonsense());
        }
        if let (Kind::Ping | Kind::Pong, Some(session)) = (kind, &mut self.session) {
            if kind == Kind::Ping {
                session.post(NOTICES, Prefix { kind: Kind::Pong, ..prefix }, &[]);
            } else if session.pings.take_if(|pings| pings.1 as u32 == sequence).is_some() {
                self.wake_all();
            }
            return Ok(());
        }
        // A stream may come before its rank has made the communicator.
        let is_wanted = kind != Kind::Padding
            && (self.streams.contains_key(&id) || !self.common.is_closed(id.own));
        if kind == Kind::Query {
            // A rank that is known to have gone may have closed too long ago to be remembered.
            let is_owned = self.streams.get(&id).is_some_and(|stream| stream.owner.is_some());
            self.answer(id, if prefix.is_last { is_owned } else { is_wanted });
            return Ok(());
        }
        let is_reply = matches!(kind, Kind::Credit | Kind::Open);
        let is_wanted = is_wanted && (!is_reply || self.streams.contains_key(&id));
        let stream =
            is_wanted.then(|| self.streams.entry(id).or_default()).filter(|it| it.lost.is_none());
        let mut target = None;
        match (kind, stream) {
            (Kind::Data, Some(stream)) => {
                (stream.is_used, target) = (true, Some((id, sequence)));
                stream.receiving.insert(prefix, place).then_some(()).ok_or_else(nonsense)?;
            }
            (Kind::Credit, Some(stream)) => stream.sending.granted += u64::from(amount),
            (Kind::End, Some(stream)) => _ = stream.receiving.end.get_or_insert(sequence),
            (Kind::Lost, Some(stream)) => stream.lost = Some("the connection was reset".into()),
            (Kind::Open, Some(stream)) => stream.receiving.awaits_answer = false,
            _ => {}
        }
        let len = amount as usize;
        if place != NOTICES
            && len > 0
            && let Some(session) = &mut self.session
        {
            session.paths[place].iter_mut().for_each(|path| path.front = Some((target, len)));
            if len >= LEAST_BYTES {
                session.bulk.iter_mut().for_each(|bulk| *bulk = bulk.saturating_add(len));
            }
        }
        Ok(())
    }

    pub(super) fn dispatch_all(&mut self, place: usize, caller: Option<StreamId>) {
        while self.dispatch(place, caller) {}
    }

    /// Hands out what a connection has, in at most so many reads. True if the kernel had something.
    pub(super) fn drain(&mut self, place: usize, reads: usize, caller: Option<StreamId>) -> bool {
        self.dispatch_all(place, caller);
        let read = |_: &usize| {
            let has_read = self.fill(place, BLOCK_BYTES);
            self.dispatch_all(place, caller);
            has_read
        };
        (0..reads).take_while(read).count() > 0
    }

    /// A rank's read from the kernel. The poller cannot see what is then in the buffer, so it is handed
    /// out at once if some of it may be a sleeper's.
    fn fill_for(&mut self, id: StreamId, place: usize, most: usize) -> bool {
        let Some(path) = self.path(place) else { return false };
        path.is_polled = true;
        let has_read = self.fill(place, most);
        if !self.sleepers.is_empty() {
            self.dispatch_all(place, Some(id));
        }
        if !has_read && let Some(session) = &mut self.session {
            session.sample_backlogs();
        }
        has_read
    }

    fn chunk(&mut self, id: StreamId) -> Option<&mut Chunk> {
        self.streams.get_mut(&id)?.receiving.front()
    }

    /// The stream's front frame, without its bytes. If it is `copying`, it may then read them from the
    /// kernel.
    pub fn front(&mut self, id: StreamId, owner: &Owner, copying: bool) -> Option<Frame> {
        let place = self.enter(id, owner).receiving.connection;
        let mut reads = 0..MOST_READS;
        loop {
            if let Some(chunk) = self.chunk(id) {
                return Some(Frame {
                    header: chunk.prefix.header,
                    data: std::ptr::null(),
                    len: chunk.unread,
                });
            }
            if !self.dispatch(place, Some(id)) {
                let is_next = copying && self.path(place)?.front.is_none();
                reads.next()?;
                self.fill_for(id, place, if is_next { SHORT_READ_AHEAD } else { BLOCK_BYTES })
                    .then_some(())?;
            }
        }
    }

    /// The bytes of the front chunk that are in memory, and what keeps them there.
    fn at_hand(&mut self, id: StreamId) -> Option<(&[u8], Option<Arc<Block>>)> {
        let stream = self.streams.get_mut(&id)?;
        let chunk = stream.receiving.front()?;
        if chunk.unread == 0 || !chunk.kept.is_empty() {
            return Some((chunk.kept.bytes(), chunk.kept.lease()));
        }
        let path = self.session.as_mut()?.path(chunk.connection)?;
        let (_, left) = path.front.filter(|front| front.0 == Some((id, chunk.prefix.sequence)))?;
        let input = path.connection.input();
        (!input.is_empty()).then(|| (&input[..left.min(input.len())], path.connection.lease()))
    }

    /// The front frame's bytes that have arrived. They stay in place while the block is held.
    pub fn lease(&mut self, id: StreamId, owner: &Owner) -> Option<(Frame, Option<Arc<Block>>)> {
        let header = self.front(id, owner, false)?.header;
        if self.at_hand(id).is_none() {
            let place = self.chunk(id)?.connection;
            self.fill_for(id, place, BLOCK_BYTES);
        }
        let (bytes, block) = self.at_hand(id)?;
        Some((Frame { header, data: bytes.as_ptr(), len: bytes.len() }, block))
    }

    /// Drops `len` bytes that were at hand. Another reader may have moved them to the chunk since.
    pub fn release(&mut self, id: StreamId, owner: &Owner, len: usize) {
        let Some(chunk) = self.chunk(id) else { return };
        let (kept, place) = (len.min(chunk.kept.len()), chunk.connection);
        if kept > 0 {
            chunk.kept.consume(kept);
        } else if let Some(path) = self.path(place).filter(|path| len > 0 && path.front.is_some()) {
            path.connection.consume(len);
            path.advance(len);
        }
        self.consumed(id, owner, len);
    }

    /// Moves bytes of the front frame to `into`: from memory, or else straight from the kernel.
    pub fn read(
        &mut self,
        id: StreamId,
        owner: &Owner,
        into: &mut [MaybeUninit<u8>],
        store: Store,
    ) -> usize {
        let Some(&mut Chunk { prefix, connection: place, unread, .. }) = self.chunk(id) else {
            return 0;
        };
        let len = into.len().min(unread);
        if len > 0 && self.at_hand(id).is_none() {
            let is_shared = !self.sleepers.is_empty();
            let is_front =
                |path: &&mut Path| path.front.is_some_and(|it| it.0 == Some((id, prefix.sequence)));
            let Some(path) = self.path(place).filter(is_front) else { return 0 };
            if path.connection.is_encrypted() {
                self.fill_for(id, place, BLOCK_BYTES);
            } else {
                // The next prefix comes in the same system call.
                let ahead = if len == unread && !is_shared { PREFIX } else { 0 };
                let read = path.connection.read(&mut into[..len], ahead);
                path.is_polled = true;
                path.advance(read);
                self.check_end(place);
                if read > 0 {
                    self.consumed(id, owner, read);
                }
                return read;
            }
        }
        let Some((bytes, _)) = self.at_hand(id) else { return 0 };
        let len = len.min(bytes.len());
        // SAFETY: both have `len` bytes.
        unsafe { reduce::copy(into.as_mut_ptr().cast(), bytes.as_ptr(), len, store) };
        self.release(id, owner, len);
        len
    }

    fn consumed(&mut self, id: StreamId, owner: &Owner, len: usize) {
        self.streams.get_mut(&id).into_iter().for_each(|stream| stream.receiving.advance(len));
        self.return_credit(id, owner);
    }

    /// Returns credit after a quarter of the window. The window grows with the kernel's buffers, so a
    /// stream has as much in flight as it would on connections of its own.
    pub(super) fn return_credit(&mut self, id: StreamId, owner: &Owner) {
        let (Some(stream), Some(session)) = (self.streams.get_mut(&id), &mut self.session) else {
            return;
        };
        let receiving = &mut stream.receiving;
        let window = owner.first_window + receiving.growth;
        if receiving.freed >= window / 4 && stream.lost.is_none() {
            let growth = session.receive_buffers().min(1 << 30).saturating_sub(window);
            let amount = (receiving.freed + growth) as u32;
            if session.post(NOTICES, Prefix { amount, ..Prefix::notice(id, Kind::Credit) }, &[]) {
                receiving.held -= std::mem::take(&mut receiving.freed);
                receiving.growth += growth;
            }
        }
    }
}
