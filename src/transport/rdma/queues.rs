//! Keeps receives posted, and posts sends within a limit for each peer.

use super::abi::PeerAddress;
use super::endpoint::{Completion, Endpoint, Piece, Refusal};
use super::mapped::{Mapped, Pin};
use super::message::{Contact, Prefix, StreamId, Token};
use super::pool::{Block, Class, Direction, MOST_BLOCKS, Pool, SMALL_PAYLOAD};
use crate::error::Result;

use crate::wire::Name;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

/// By class, the receives to keep posted, and the sends that one peer may have outstanding. A peer that
/// is stopped or dead then holds few blocks.
const POSTED: [u64; 2] = [32, 8];
const PER_PEER: [usize; 2] = [16, 4];
const MOST_COMMON: usize = 8;
/// How many frames may wait in their blocks. Later ones are copied out.
const MOST_HELD: usize = 24;
/// A notice that the provider does not take for this long is dropped. A query makes up for it.
const NOTICE_LIMIT: Duration = Duration::from_secs(10);
/// The longest pause before a refused send is tried again. Each try may be a new connection.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A longer message is not worth the copy that an injection takes here.
const LARGEST_INJECTION: usize = 1024;

/// A stream, and the number of one of its frames.
pub type FrameId = (StreamId, u32);

struct Outgoing {
    peer: Name,
    block: Block,
    len: usize,
    /// The rest of the message, if it is not in the block.
    mapped: Option<(Pin, Piece)>,
    class: Class,
    frame: Option<FrameId>,
}

enum Posted {
    /// With its place among all receives of its class.
    Receive(u64),
    Send(Outgoing),
}

enum Waiting {
    Send(Outgoing),
    Notice(Vec<u8>, Instant),
}

/// Another process, or this one.
#[derive(Default)]
pub struct Peer {
    address: PeerAddress,
    /// The same, as its contact has it.
    encoded_address: Vec<u8>,
    /// Its latest token, and this process's for the same job.
    pub tokens: [Token; 2],
    /// This process's tokens for the latest jobs that the two have in common.
    pub common: VecDeque<Token>,
    /// Since when it has answered no query, and how many it has been sent.
    pub silence: Option<(Instant, u32)>,
    /// By class, the sends that hold a block.
    sends: [usize; 2],
    /// What the provider has yet to take, in order.
    backlog: VecDeque<Waiting>,
    /// Since when the provider has refused it, and when to try again.
    refused: Option<(Instant, Instant)>,
    /// Whether the provider has ever taken a message for it.
    pub is_reached: bool,
    /// Whether it may still need frames that this process has sent.
    pub is_owed: bool,
    /// Whether it has been sent a goodbye.
    pub is_told: bool,
    /// Whether it has said goodbye.
    pub has_ended: bool,
    /// Whether some communicator has found it dead since its last new stream.
    pub seems_dead: bool,
    pub streams: usize,
}

impl Peer {
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn is_sending(&self) -> bool {
        self.sends != [0; 2] || self.has_backlog()
    }
}

pub enum Event {
    /// A message of this length, in a block that must be given back.
    Arrived(Block, usize),
    /// A frame's send has completed, or failed.
    Sent(FrameId, Result<(), String>),
    /// A send that found no room may find it now.
    Room,
}

/// How a frame has left.
pub enum Dispatch {
    Injected,
    /// With the bytes that were taken, and whether they are read where they lie. An event follows.
    Posted(usize, bool),
}

#[derive(Default)]
struct Receives {
    posted: u64,
    /// Those before this one are complete, or matched. A match may never complete, if its sender dies.
    matched: u64,
}

pub struct Queues {
    pub endpoint: Endpoint,
    /// It is leaked if the endpoint does not close.
    pool: ManuallyDrop<Pool>,
    mapped: Mapped,
    /// By block.
    posted: Vec<Option<Posted>>,
    receives: [Receives; 2],
    held: usize,
    pub peers: BTreeMap<Name, Peer>,
    /// The peers that have a backlog.
    delayed: BTreeSet<Name>,
    pub events: VecDeque<Event>,
    completions: Vec<Completion>,
    injection: Vec<u8>,
    /// The last failure that belonged to no stream.
    pub last_error: Option<String>,
}

// SAFETY: the pointers lead to the pool and to the heap, which any thread may use.
unsafe impl Send for Queues {}

impl Queues {
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        let (mapped, receives, held, peers, delayed, events, completions, injection, last_error) =
            Default::default();
        let (pool, posted) = (
            ManuallyDrop::new(Pool::new(&endpoint.device().provider)),
            (0..MOST_BLOCKS).map(|_| None).collect(),
        );
        let mut it = Self {
            endpoint,
            pool,
            mapped,
            posted,
            receives,
            held,
            peers,
            delayed,
            events,
            completions,
            injection,
            last_error,
        };
        for class in Class::ALL {
            it.pool.grow(&mut it.endpoint, class, Direction::Send)?;
            it.pool.grow(&mut it.endpoint, class, Direction::Receive)?;
        }
        it.post_receives().map_err(|why| it.endpoint.error("post a receive", &why))?;
        Ok(it)
    }

    /// The process of `contact`, which shares the job that has this `token` here.
    pub fn peer(&mut self, contact: &Contact, token: Token) -> Result<&mut Peer, String> {
        self.meet(contact, token)?;
        let peer = self.peers.get_mut(&contact.process).expect("it has been met");
        if peer.encoded_address != contact.address {
            peer.address = self.endpoint.insert(&contact.address)?;
            peer.encoded_address.clone_from(&contact.address);
        }
        (peer.tokens, peer.seems_dead) = ([contact.token, token], false);
        if !peer.common.contains(&token) {
            peer.common.push_front(token);
            peer.common.truncate(MOST_COMMON);
        }
        Ok(peer)
    }

    /// The same on a message's word alone, which changes nothing of a peer that is known.
    pub fn meet(&mut self, contact: &Contact, token: Token) -> Result<&mut Peer, String> {
        Ok(match self.peers.entry(contact.process) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Peer {
                address: self.endpoint.insert(&contact.address)?,
                encoded_address: contact.address.clone(),
                tokens: [contact.token, token],
                ..Peer::default()
            }),
        })
    }

    /// The classes share the provider's queue, which small receives could fill by their replacements. So
    /// those get only the room that the large ones do not want.
    fn post_receives(&mut self) -> Result<(), String> {
        for class in [Class::Large, Class::Small] {
            let receives = &mut self.receives[class as usize];
            while receives.posted - receives.matched < POSTED[class as usize]
                && let Some(block) = self.pool.take(&mut self.endpoint, class, Direction::Receive)
            {
                let (piece, context) = (self.pool.piece(block), self.pool.context(block));
                // SAFETY: the block is free, and stays out of the pool until its completion.
                if let Err(refusal) = unsafe { self.endpoint.receive(piece, class as u64, context) }
                {
                    self.pool.give_back(block);
                    match refusal {
                        Refusal::Busy => return Ok(()),
                        Refusal::Failed(why) => return Err(why),
                    }
                }
                self.posted[block.0] = Some(Posted::Receive(receives.posted));
                receives.posted += 1;
            }
        }
        Ok(())
    }

    /// Posts new receives, in case those that are posted wait for senders that have stopped. Half of
    /// the blocks are kept for the replacements that completions show to be needed.
    pub fn replace_receives(&mut self, class: Class) {
        let is_its = |(index, it): &(usize, &Option<Posted>)| {
            matches!(it, Some(Posted::Receive(_))) && self.pool.class(Block(*index)) == class
        };
        if self.posted.iter().enumerate().filter(is_its).count() < self.pool.most_blocks(class) / 2
        {
            let receives = &mut self.receives[class as usize];
            receives.matched = receives.posted;
        }
    }

    /// Makes progress, and adds to the events. False if nothing completed.
    pub fn poll(&mut self) -> Result<bool, String> {
        self.post_receives()?;
        let mut completions = std::mem::take(&mut self.completions);
        self.endpoint.read(&mut completions)?;
        let has_moved = !completions.is_empty();
        for Completion { context, result } in completions.drain(..) {
            let Some(block) = self.pool.find(context) else {
                self.last_error = result.err();
                continue;
            };
            match self.posted[block.0].take() {
                Some(Posted::Receive(place)) => {
                    let receives = &mut self.receives[self.pool.class(block) as usize];
                    receives.matched = receives.matched.max(place + 1);
                    // A failed receive names no sender. Its stream finds the gap.
                    match result {
                        Ok(len) => self.events.push_back(Event::Arrived(block, len)),
                        Err(_) => self.pool.give_back(block),
                    }
                }
                Some(Posted::Send(send)) => self.finish(send, result.map(drop)),
                None => {}
            }
        }
        self.completions = completions;
        if !self.delayed.is_empty() {
            let now = Instant::now();
            let is_due = |name: &&Name| self.peers[*name].refused.is_none_or(|(_, at)| at <= now);
            for name in Vec::from_iter(self.delayed.iter().filter(is_due).copied()) {
                self.flush(name);
            }
        }
        Ok(has_moved)
    }

    pub fn payload(&self, class: Class) -> usize {
        self.pool.payload(class)
    }

    /// When a refused send should be tried again.
    pub fn next_try(&self) -> Option<Instant> {
        self.delayed.iter().filter_map(|name| Some(self.peers[name].refused?.1)).min()
    }

    /// Unpins the heap's unused windows. True if any is left.
    pub fn trim(&mut self) -> bool {
        self.mapped.trim(&mut self.endpoint)
    }

    /// The message in a block that has arrived, and has not been given back.
    pub fn message(&self, block: Block, len: usize) -> *const [u8] {
        let piece = self.pool.piece(block);
        std::ptr::slice_from_raw_parts(piece.data, len.min(piece.len))
    }

    /// Lets a frame stay in its block until [`release`](Self::release), if blocks are not scarce.
    pub fn hold(&mut self, block: Block) -> bool {
        let may = self.pool.class(block) == Class::Large
            && self.held < MOST_HELD
            && self.pool.room(Class::Large, Direction::Receive) > POSTED[1] as usize;
        self.held += usize::from(may);
        may
    }

    pub fn release(&mut self, block: Block) {
        self.held -= 1;
        self.pool.give_back(block);
    }

    pub fn give_back(&mut self, block: Block) {
        self.pool.give_back(block);
    }

    /// Sends the first bytes of `data` as a frame. `prefix` is told their number, and whether they are
    /// read where they lie. `None` if there is no room.
    ///
    /// # Safety
    /// `data` is readable for `len` bytes, which fit in a large block.
    pub unsafe fn send(
        &mut self,
        name: Name,
        frame: Option<FrameId>,
        (data, mut len): (*const u8, usize),
        may_map: bool,
        prefix: impl Fn(usize, bool) -> Prefix,
    ) -> Option<Dispatch> {
        let peer = self.peers.get_mut(&name)?;
        // An injection that waited behind other sends could be lost by a process that then exits.
        if Prefix::BYTES + len <= self.endpoint.inject_size.min(LARGEST_INJECTION)
            && !peer.is_sending()
        {
            self.injection.clear();
            self.injection.extend(prefix(len, false).bytes());
            if len > 0 {
                // SAFETY: the caller's promise.
                self.injection.extend(unsafe { std::slice::from_raw_parts(data, len) });
            }
            if self.endpoint.inject(peer.address, &self.injection, Class::Small as u64) {
                peer.is_reached = true;
                return Some(Dispatch::Injected);
            }
        }
        let mut class = Class::of(len);
        if peer.sends[class as usize] >= PER_PEER[class as usize] {
            return None;
        }
        let mapped = may_map.then(|| self.mapped.pin(&mut self.endpoint, data, len)).flatten();
        // The last blocks are for peers that have none, as the others may have stopped.
        let is_first = peer.sends == [0; 2];
        let mut take = |class| {
            let is_plentiful =
                self.pool.room(class, Direction::Send) > self.pool.most_blocks(class) / 4;
            (is_first || is_plentiful)
                .then(|| self.pool.take(&mut self.endpoint, class, Direction::Send))?
        };
        let block = match mapped {
            Some((pin, piece)) => {
                len = piece.len;
                take(Class::Small).or_else(|| {
                    self.mapped.unpin(pin);
                    None
                })?
            }
            // Peers that have stopped may hold all the large blocks.
            None => take(class).or_else(|| {
                (class, len) = (Class::Small, len.min(SMALL_PAYLOAD));
                (peer.sends[Class::Large as usize] == 0 && peer.sends[0] < PER_PEER[0])
                    .then(|| take(class))?
            })?,
        };
        let (into, copied) = (self.pool.piece(block).data, if mapped.is_some() { 0 } else { len });
        // SAFETY: the caller's promise, and the block is free and large enough.
        unsafe {
            into.cast::<Prefix>().write(prefix(len, mapped.is_some()));
            if copied > 0 {
                into.add(Prefix::BYTES).copy_from_nonoverlapping(data, copied);
            }
        }
        peer.sends[class as usize] += 1;
        let send =
            Outgoing { peer: name, block, len: Prefix::BYTES + copied, mapped, class, frame };
        self.enqueue(name, Waiting::Send(send));
        Some(Dispatch::Posted(len, mapped.is_some()))
    }

    /// Sends a notice, now or later.
    pub fn notify(&mut self, name: Name, prefix: &Prefix, rest: &[u8]) {
        let Some(peer) = self.peers.get_mut(&name) else { return };
        let message = [prefix.bytes(), rest].concat();
        if !peer.has_backlog() && self.endpoint.inject(peer.address, &message, Class::Small as u64)
        {
            peer.is_reached = true;
        } else {
            self.enqueue(name, Waiting::Notice(message, Instant::now()));
        }
    }

    fn enqueue(&mut self, name: Name, waiting: Waiting) {
        let Some(peer) = self.peers.get_mut(&name) else { return };
        peer.backlog.push_back(waiting);
        if peer.backlog.len() == 1 {
            self.flush(name);
        }
    }

    /// Posts as much of a peer's backlog as the provider takes.
    fn flush(&mut self, name: Name) {
        while let Some(peer) = self.peers.get_mut(&name) {
            let send = match peer.backlog.pop_front() {
                None => {
                    peer.refused = None;
                    return self.events.extend(self.delayed.remove(&name).then_some(Event::Room));
                }
                Some(Waiting::Send(send)) => send,
                Some(Waiting::Notice(_, since)) if since.elapsed() > NOTICE_LIMIT => continue,
                Some(Waiting::Notice(message, since)) => {
                    let block = (peer.sends[0] <= PER_PEER[0])
                        .then(|| self.pool.take(&mut self.endpoint, Class::Small, Direction::Send));
                    let Some(block) = block.flatten() else {
                        return self.delay(name, Waiting::Notice(message, since));
                    };
                    let len = message.len().min(self.pool.piece(block).len);
                    // SAFETY: the block is free, and has that many bytes.
                    unsafe { self.pool.piece(block).data.copy_from(message.as_ptr(), len) };
                    peer.sends[0] += 1;
                    let send = Outgoing {
                        peer: name,
                        block,
                        len,
                        mapped: None,
                        class: Class::Small,
                        frame: None,
                    };
                    match self.post(send) {
                        // It waits without a block, and so can expire.
                        Some(send) => {
                            self.free(&send);
                            return self.delay(name, Waiting::Notice(message, since));
                        }
                        None => continue,
                    }
                }
            };
            if let Some(send) = self.post(send) {
                return self.delay(name, Waiting::Send(send));
            }
        }
    }

    /// Gives the send back if the provider is busy.
    fn post(&mut self, send: Outgoing) -> Option<Outgoing> {
        let Some(peer) = self.peers.get_mut(&send.peer) else { return Some(send) };
        let (block, rest) = (send.block, send.mapped.map(|mapped| mapped.1));
        let pieces = (Piece { len: send.len, ..self.pool.piece(block) }, rest);
        // SAFETY: the block and the window are kept until the completion.
        match unsafe {
            self.endpoint.send(peer.address, pieces, send.class as u64, self.pool.context(block))
        } {
            Ok(()) => {
                (peer.is_reached, peer.refused) = (true, None);
                self.posted[block.0] = Some(Posted::Send(send));
            }
            Err(Refusal::Busy) => return Some(send),
            Err(Refusal::Failed(why)) => self.finish(send, Err(why)),
        }
        None
    }

    fn delay(&mut self, name: Name, waiting: Waiting) {
        let (Some(peer), now) = (self.peers.get_mut(&name), Instant::now()) else { return };
        let since = peer.refused.map_or(now, |(since, _)| since);
        peer.refused = Some((since, now + LONGEST_PAUSE.min((now - since) / 4)));
        peer.backlog.push_front(waiting);
        self.delayed.insert(name);
    }

    fn free(&mut self, send: &Outgoing) {
        self.pool.give_back(send.block);
        send.mapped.into_iter().for_each(|(pin, _)| self.mapped.unpin(pin));
        self.peers
            .get_mut(&send.peer)
            .into_iter()
            .for_each(|it| it.sends[send.class as usize] -= 1);
    }

    fn finish(&mut self, send: Outgoing, result: Result<(), String>) {
        self.free(&send);
        if let (None, Err(why)) = (send.frame, &result) {
            self.last_error = Some(why.clone());
        }
        self.events.extend(send.frame.map(|frame| Event::Sent(frame, result)));
        self.events.push_back(Event::Room);
    }

    /// Drops the frames of a stream that the provider has not taken.
    pub fn withdraw(&mut self, name: Name, id: StreamId) {
        let Some(peer) = self.peers.get_mut(&name).filter(|peer| peer.has_backlog()) else {
            return;
        };
        let is_its = |waiting: &Waiting| matches!(waiting, Waiting::Send(Outgoing { frame: Some((stream, _)), .. }) if *stream == id);
        let withdrawn: VecDeque<_>;
        (withdrawn, peer.backlog) = std::mem::take(&mut peer.backlog).into_iter().partition(is_its);
        for waiting in withdrawn {
            if let Waiting::Send(send) = waiting {
                self.finish(send, Err("it was cancelled".into()));
            }
        }
    }

    /// Forgets the processes that have ended, if nothing refers to them, and writes off their blocks.
    pub fn forget_ended(&mut self) {
        let mut lost = [0; 2];
        if self
            .peers
            .values()
            .any(|peer| (peer.has_ended || peer.seems_dead) && peer.sends != [0; 2])
        {
            for posted in &self.posted {
                if let Some(Posted::Send(send)) = posted
                    && self.peers.get(&send.peer).is_some_and(|it| it.has_ended || it.seems_dead)
                {
                    lost[self.pool.class(send.block) as usize] += 1;
                }
            }
        }
        Class::ALL.into_iter().for_each(|class| self.pool.write_off(class, lost[class as usize]));
        self.peers.retain(|name, peer| {
            let is_kept =
                !(peer.has_ended || peer.seems_dead) || peer.streams > 0 || peer.sends != [0; 2];
            _ = is_kept || self.delayed.remove(name);
            is_kept
        });
    }

    #[cfg(test)]
    pub fn registered_bytes(&self) -> usize {
        self.pool.bytes()
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        if self.endpoint.close() {
            // SAFETY: this is its one drop, and the provider has let go of it.
            unsafe { ManuallyDrop::drop(&mut self.pool) };
        }
    }
}
