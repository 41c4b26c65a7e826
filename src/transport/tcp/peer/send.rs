//! Sending a stream's chunks.

use super::state::{Owner, Peer};
use crate::transport::tcp::balance::LEAST_BYTES;
use crate::transport::tcp::chunk::{Kind, LARGEST_CHUNK, NOTICES, Prefix, StreamId};
use crate::transport::tcp::session::Session;
use crate::transport::tcp::stream::{CHUNK_COST, Sending};
use crate::wire::Header;

/// An encrypted chunk is written twice before the kernel reads it, and should stay in the cache.
const LARGEST_SEALED: usize = 128 << 10;
/// A stream that finds a connection full of another's data queues this much behind it, and so gets
/// its turn.
const TURN_BYTES: usize = 64 << 10;
/// A longer message waits for credit for this much, so that it is not cut into crumbs.
const LEAST_CHUNK: usize = 32 << 10;

impl Sending {
    /// How many of `len` bytes the credit allows in the next chunk.
    pub(super) fn allowance(&self, owner: &Owner, len: usize) -> Option<usize> {
        let credit = (owner.first_window as u64 + self.granted - self.spent) as usize;
        credit
            .checked_sub(CHUNK_COST)
            .filter(|most| *most >= len.min(LEAST_CHUNK))
            .map(|most| most.min(len))
    }

    pub(super) fn needs_credit(&self, owner: &Owner) -> bool {
        self.allowance(owner, LEAST_CHUNK).is_none()
    }
}

impl Peer {
    /// Whether a stream that cannot send is waiting for a session.
    pub fn lacks_session(&self, id: StreamId) -> bool {
        let is_lost = self.streams.get(&id).is_some_and(|stream| {
            stream.lost.is_some()
                || (stream.is_used && self.session.as_ref().is_some_and(|it| it.broken.is_some()))
        });
        !is_lost && !self.session.as_ref().is_some_and(|session| session.is_ready())
    }

    pub fn send(
        &mut self,
        id: StreamId,
        owner: &Owner,
        header: &Header,
        data: &[u8],
    ) -> Option<usize> {
        let sending = &self.enter(id, owner).sending;
        if let Some((place, ..)) = sending.unflushed {
            self.flush(place);
            return self.confirm(id, header, data.len());
        }
        let (place, wanted) = (sending.connection, data.len().min(LARGEST_CHUNK));
        let is_short = sending.allowance(owner, wanted) != Some(wanted);
        let is_new = sending.spent == 0;
        let is_in_doubt = |session: &Session| is_new && session.is_in_doubt_for(owner.number);
        if is_short || self.session.as_ref().is_some_and(is_in_doubt) {
            self.poll_notices(id);
        }
        let stream = self.streams.get_mut(&id).filter(|stream| stream.lost.is_none())?;
        let session =
            self.session.as_mut().filter(|session| session.is_ready() && !is_in_doubt(session))?;
        let Some(mut len) = stream.sending.allowance(owner, wanted) else {
            session.sample_backlogs();
            return None;
        };
        let path = session.path(place)?;
        if path.connection.is_encrypted() {
            len = len.min(LARGEST_SEALED);
        }
        if !path.connection.has_room() {
            if path.writer == id && len >= LEAST_BYTES {
                session.sample_backlogs();
                self.flush(place);
                return None;
            }
            len = len.min(TURN_BYTES);
        }
        let (next, sending) = (session.choose(place, len), &mut stream.sending);
        let prefix = Prefix {
            stream: id,
            kind: Kind::Data,
            next: next as u8,
            is_last: len == data.len(),
            sequence: sending.sequence,
            amount: len as u32,
            header: *header,
        };
        (stream.is_used, sending.last, sending.connection) = (true, None, next);
        sending.sequence = sending.sequence.wrapping_add(1);
        sending.spent += (len + CHUNK_COST) as u64;
        let path = session.path(place)?;
        (path.writer, path.is_unpadded) = (id, true);
        let was_kept = path.connection.unsent() > 0;
        match path.connection.write(&prefix.encode(), &data[..len]) {
            Ok(end) => sending.unflushed = Some((place, end, len)),
            Err(error) => self.fail(error.to_string()),
        }
        if len >= LEAST_BYTES
            && let Some(session) = &mut self.session
        {
            session.bulk.iter_mut().for_each(|bulk| *bulk = bulk.saturating_add(len));
            session.sample(place);
        }
        if was_kept {
            self.flush(place);
            self.wake_writers();
        }
        self.confirm(id, header, data.len())
    }

    /// The length of the stream's last chunk, once the kernel has all of it.
    fn confirm(&mut self, id: StreamId, header: &Header, offered: usize) -> Option<usize> {
        let stream = self.streams.get_mut(&id).filter(|stream| stream.lost.is_none())?;
        let (place, end, len) = stream.sending.unflushed?;
        if self.session.as_mut()?.path(place)?.connection.written < end {
            return None;
        }
        stream.sending.unflushed = None;
        stream.sending.last = (len == offered).then_some(*header);
        Some(len)
    }

    pub(super) fn flush(&mut self, place: usize) {
        let session = self.session.as_mut().filter(|session| session.broken.is_none());
        match session.and_then(|session| session.path(place)).map(|path| path.connection.flush()) {
            Some(Ok(true)) => self.wake_writers(),
            Some(Err(error)) => self.fail(error.to_string()),
            _ => {}
        }
    }

    pub(super) fn wake_writers(&mut self) {
        while let Some(&(id, _)) = self.sleepers.iter().find(|(_, reading)| !reading) {
            self.wake(id);
        }
    }

    fn poll_notices(&mut self, id: StreamId) {
        if let Some(path) = self.session.as_mut().and_then(|session| session.path(NOTICES)) {
            path.is_polled = true;
            self.drain(NOTICES, 1, Some(id));
        }
    }
}
