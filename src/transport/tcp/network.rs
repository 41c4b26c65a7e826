//! A process's data connections, and the thread that serves them while no rank does.

use super::buffer;
use super::chunk::{Endpoint, MOST_CONNECTIONS};
use super::connection::Connection;
use super::greeting::{Greeting, PeerKey};
use super::peer::{Dial, Peer};
use super::session::Common;
use crate::auth;
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::os::fork::{ForkCount, PerProcess};
use crate::os::{self, sync::Mutex};
use crate::os::{Poller, Token};
use crate::wire::Name;
use rustix::event::epoll::EventFlags;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// A connection that the leader has kept arrives at about the time that it closes the other.
const REDIAL_AFTER: Duration = Duration::from_millis(50);

/// `exit` may be called from a signal handler that interrupted the holder of a lock.
const LOCK_LIMIT: Duration = Duration::from_millis(20);
/// A receiver that takes nothing for this long is stopped, or out of reach.
const STALL_LIMIT: Duration = Duration::from_millis(300);

pub type SharedPeer = Arc<Mutex<Peer>>;

/// For the exit hook.
static NETWORKS: PerProcess<Mutex<Vec<Weak<Shared>>>> = PerProcess::new();

/// It lasts as long as the process has the same name, so that no peer sees a session end and return.
pub struct Network {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    fork_count: ForkCount,
}

struct Shared {
    name: Name,
    common: Arc<Common>,
    peers: Mutex<HashMap<PeerKey, SharedPeer>>,
    /// The control plane adds to this under its own locks, so no other is taken while it is held.
    arrivals: Mutex<Vec<Arrival>>,
    is_closing: AtomicBool,
}

enum Origin {
    Dialed(SharedPeer, usize),
    Accepted(Name),
}

type Arrival = (Origin, Option<auth::Connection>);

/// A dial that is under way. Dropping it says that it has failed.
pub struct PendingDial {
    shared: Weak<Shared>,
    origin: Option<Origin>,
    pub connection: Option<auth::Connection>,
}

impl Drop for PendingDial {
    fn drop(&mut self) {
        if let Some((shared, origin)) = self.shared.upgrade().zip(self.origin.take()) {
            shared.arrive((origin, self.connection.take()));
        }
    }
}

impl Network {
    pub fn new(name: Name) -> Result<Arc<Self>> {
        let poller = Poller::new().map_err(|error| Error::system("create a poller", error))?;
        let (common, (peers, arrivals, is_closing)) =
            (Arc::new(Common::new(poller)), Default::default());
        let shared = Arc::new(Shared { name, common, peers, arrivals, is_closing });
        let worker = Worker {
            shared: shared.clone(),
            greeted: HashMap::new(),
            connected: HashMap::new(),
            looks: HashMap::new(),
        };
        let thread = Some(os::spawn("collrs-network", move || worker.run())?);
        os::at_exit(prepare_to_exit);
        let mut networks = NETWORKS.get().lock();
        networks.retain(|network| network.strong_count() > 0);
        networks.push(Arc::downgrade(&shared));
        Ok(Arc::new(Self { shared, thread, fork_count: ForkCount::now() }))
    }

    /// Takes a data connection that the process `peer` has made.
    pub fn accept(&self, peer: Name, connection: auth::Connection) {
        self.shared.arrive((Origin::Accepted(peer), Some(connection)));
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.fork_count.is_inherited()
    }

    pub(super) fn name(&self) -> Name {
        self.shared.name
    }

    pub(super) fn common(&self) -> &Common {
        &self.shared.common
    }

    pub(super) fn peer(&self, key: PeerKey) -> SharedPeer {
        self.shared.peer(key)
    }

    pub(super) fn pending_dial(&self, peer: SharedPeer, place: usize) -> PendingDial {
        let (shared, origin) = (Arc::downgrade(&self.shared), Some(Origin::Dialed(peer, place)));
        PendingDial { shared, origin, connection: None }
    }

    /// Drops a rank's streams, and whatever still comes for them.
    pub(super) fn close(&self, endpoint: Endpoint, has_failed: bool) {
        self.shared.common.note_closed(endpoint);
        self.shared.peers.lock().retain(|_, peer| {
            let is_held = Arc::strong_count(peer) > 1;
            let mut peer = peer.lock();
            peer.close(endpoint, has_failed);
            is_held || !peer.is_unused()
        });
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if self.is_inherited() {
            return std::mem::forget((self.thread.take(), self.shared.clone()));
        }
        self.shared.is_closing.store(true, Relaxed);
        self.shared.common.poller.nudge();
        self.thread.take().map(JoinHandle::join);
        self.shared.finish_sending();
        // A dial that has not ended holds its peer.
        self.shared.peers.lock().values().for_each(|peer| peer.lock().session = None);
        buffer::free_spares();
    }
}

extern "C" fn prepare_to_exit() {
    let networks = NETWORKS.existing().and_then(|networks| networks.try_lock_for(LOCK_LIMIT));
    for shared in networks.iter().flat_map(|networks| networks.iter()).filter_map(Weak::upgrade) {
        shared.finish_sending();
    }
}

impl Shared {
    /// Waits while the kernel sends what it holds. Once a socket is closed, any byte from its peer
    /// would reset it and drop the rest.
    fn finish_sending(&self) {
        let (mut least, mut moved) = (u64::MAX, Instant::now());
        while let Some(peers) = self.peers.try_lock_for(LOCK_LIMIT) {
            let locked = peers.values().filter_map(|peer| peer.try_lock_for(LOCK_LIMIT));
            let unsent: u64 = locked.map(|mut peer| peer.prepare_to_exit()).sum();
            drop(peers);
            if unsent < least {
                (least, moved) = (unsent, Instant::now());
            }
            if unsent == 0 || moved.elapsed() > STALL_LIMIT {
                return;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn arrive(&self, arrival: Arrival) {
        self.arrivals.lock().push(arrival);
        self.common.poller.nudge();
    }

    fn peer(&self, key: PeerKey) -> SharedPeer {
        let new = || Arc::new(Mutex::new(Peer::new(self.common.clone(), key)));
        self.peers.lock().entry(key).or_insert_with(new).clone()
    }
}

/// The network's thread.
struct Worker {
    shared: Arc<Shared>,
    /// The connections on which a greeting is due.
    greeted: HashMap<Token, (Origin, Connection)>,
    /// The peers that have a session, and when to look at some of them, by their first tokens.
    connected: HashMap<Token, SharedPeer>,
    looks: HashMap<Token, Instant>,
}

impl Worker {
    fn run(mut self) {
        while !self.shared.is_closing.load(Relaxed) {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.turn())) {
                emit!(Error, "the network thread failed: {}", Error::from_panic(&*panic));
                self.connected
                    .values()
                    .for_each(|peer| peer.lock().fail("an internal error".into()));
            }
        }
    }

    fn turn(&mut self) {
        for token in self.shared.common.poller.wait(self.looks.values().min().copied()) {
            let place = token % MOST_CONNECTIONS as u64;
            match self.greeted.remove(&token) {
                Some((origin, connection)) => self.hear(origin, connection),
                None => self.visit(token - place, |peer| peer.serve(place as usize)),
            }
        }
        let arrivals = std::mem::take(&mut *self.shared.arrivals.lock());
        for (origin, connection) in arrivals {
            match connection.map(Connection::new) {
                Some(Ok(connection)) => self.greet(origin, connection),
                _ => self.end_dial(origin, Dial::None),
            }
        }
        let now = Instant::now();
        for (token, _) in self.looks.extract_if(|_, at| *at <= now).collect::<Vec<_>>() {
            self.visit(token, Peer::look);
        }
    }

    fn visit(&mut self, token: Token, action: impl FnOnce(&mut Peer) -> Option<Duration>) {
        let Some(mut peer) = self.connected.get(&token).map(|peer| peer.lock()) else { return };
        if let Some(at) = action(&mut peer).map(|pause| Instant::now() + pause) {
            self.looks.entry(token).and_modify(|planned| *planned = at.min(*planned)).or_insert(at);
        } else if peer.session.is_none() {
            drop(peer);
            self.connected.remove(&token);
        }
    }

    fn end_dial(&mut self, origin: Origin, next: Dial) {
        if let Origin::Dialed(peer, place) = origin {
            let mut peer = peer.lock();
            peer.dials[place] = next;
            peer.wake_all();
        }
    }

    fn place(&mut self, peer: &SharedPeer, action: impl FnOnce(&mut Peer)) {
        let mut locked = peer.lock();
        action(&mut locked);
        self.connected.insert(locked.token, peer.clone());
    }

    fn greet(&mut self, origin: Origin, mut connection: Connection) {
        if let Origin::Dialed(peer, place) = &origin {
            if peer.lock().key.leads {
                self.place(peer, |peer| peer.decide(*place, connection, 0));
                return self.end_dial(origin, Dial::None);
            }
            let request = peer.lock().request(*place);
            // An error shows again as the end of the connection.
            let _ = connection.write(&request.encode(), &[]);
        }
        self.hear(origin, connection);
    }

    fn hear(&mut self, origin: Origin, mut connection: Connection) {
        connection.fill(Greeting::BYTES - connection.input().len());
        let Some(bytes) = connection.input().first_chunk() else {
            let common = &self.shared.common;
            let token = common.next_number() * MOST_CONNECTIONS as u64;
            if connection.ended.is_none()
                && common.poller.arm(&connection.socket, token, EventFlags::IN).is_ok()
            {
                return drop(self.greeted.insert(token, (origin, connection)));
            }
            return self.end_dial(origin, Dial::NotBefore(Instant::now() + REDIAL_AFTER));
        };
        // On a clear connection, anyone on the path could have written the greeting.
        let is_honest = |greeting: &Greeting| !greeting.encrypts || connection.is_private();
        if let Some(greeting) = Greeting::decode(bytes).filter(is_honest) {
            connection.consume(Greeting::BYTES);
            let Greeting { place, is_from_leader, encrypts, session } = greeting;
            let peer = match &origin {
                Origin::Dialed(peer, _) => peer.clone(),
                Origin::Accepted(name) => {
                    self.shared.peer(PeerKey { name: *name, leads: !is_from_leader, encrypts })
                }
            };
            self.place(&peer, |peer| match peer.key.leads {
                true => peer.decide(place, connection, session),
                false => peer.add(greeting, connection),
            });
        }
        self.end_dial(origin, Dial::None);
    }
}
