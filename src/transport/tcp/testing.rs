//! The receiving end of a session, with no thread and no job, for the fuzzer.

use super::chunk::{Kind, MOST_CONNECTIONS, NOTICES, PRIMARY, Prefix, StreamId};
use super::connection::Connection;
use super::greeting::{Greeting, PeerKey};
use super::peer::{Owner, Peer};
use super::session::Common;
use crate::auth;
use crate::os::Poller;
use crate::os::fork::Private;
use crate::reduce::Store;
use crate::wire::Header;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

/// Rank 1 of the communicator with context 7. The peer holds rank 0.
pub struct Receiver {
    peer: Peer,
    owner: Owner,
}

/// What rank 0 sends ahead of a chunk of `len` bytes; or for `None`, to end the stream.
pub fn prefix(lane: u8, sequence: u32, header: Header, len: Option<u32>) -> Vec<u8> {
    let stream = StreamId { own: (7, 0), other: 1, lane };
    let kind = if len.is_some() { Kind::Data } else { Kind::End };
    let (next, amount) = (PRIMARY as u8, len.unwrap_or(0));
    Prefix { stream, kind, next, is_last: true, sequence, amount, header }.encode().into()
}

impl Receiver {
    /// Also gives the peer's ends of the connections for notices and for data.
    pub fn new() -> (Self, [UnixStream; 2]) {
        let key = PeerKey { name: [0; 16], leads: false, encrypts: false };
        let mut peer = Peer::new(Arc::new(Common::new(Poller::new().unwrap())), key);
        let ends = [NOTICES, PRIMARY].map(|place| {
            let (theirs, own) = UnixStream::pair().unwrap();
            own.set_nonblocking(true).unwrap();
            let socket = Private::open(|| std::io::Result::Ok(socket2::Socket::from(own))).unwrap();
            let connection = Connection::new(auth::Connection::clear(socket, true)).unwrap();
            peer.add(
                Greeting { place, is_from_leader: true, encrypts: false, session: 1 },
                connection,
            );
            theirs
        });
        (
            Self { peer, owner: Owner { control: Arc::new(()), first_window: 1 << 20, number: 0 } },
            ends,
        )
    }

    /// Does what the network's thread would.
    pub fn serve(&mut self) {
        (0..MOST_CONNECTIONS).for_each(|place| _ = self.peer.serve(place));
        self.peer.look();
    }

    /// Takes at most `most` bytes of a lane's front frame. Also says whether that was all of a chunk.
    pub fn take(
        &mut self,
        lane: u8,
        most: usize,
        copying: bool,
    ) -> Option<(Header, Vec<u8>, bool)> {
        let (id, owner) = (StreamId { own: (7, 1), other: 0, lane }, &self.owner);
        let front = self.peer.front(id, owner, copying)?;
        let mut bytes = Vec::with_capacity(most);
        if copying {
            let read =
                self.peer.read(id, owner, &mut bytes.spare_capacity_mut()[..most], Store::Cached);
            // SAFETY: that many have been written.
            unsafe { bytes.set_len(read) };
        } else {
            let (frame, _lease) = self.peer.lease(id, owner)?;
            // SAFETY: the frame shows that many bytes.
            bytes.extend(unsafe { std::slice::from_raw_parts(frame.data, frame.len.min(most)) });
            self.peer.release(id, owner, bytes.len());
        }
        let is_whole = bytes.len() == front.len;
        (is_whole || !bytes.is_empty()).then_some((front.header, bytes, is_whole))
    }
}
