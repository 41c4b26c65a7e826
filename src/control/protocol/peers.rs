//! The control connections of a process: one to each peer, whatever jobs the two have in common.
//!
//! A peer that something *holds* is kept connected. Other connections are spare: they are made for a
//! message and closed soon after, and only so many exist at once.
//!
//! A connection is cheap, and its loss alone proves nothing about a process on another host. That is
//! dialed again. A refusal then shows a death, and no answer shows a silent host, which is dialed
//! until it answers. Messages may be lost on the way, so their senders repeat them.

use super::output::{ConnectionId, Output};
use crate::error::Error;
use crate::wire::{Address, Departure, Message, Name};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

/// The driver ends a connection or a dial that has had no answer for this long.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// A spare connection is kept this long, for the next message.
const SPARE_LIFE: Duration = Duration::from_secs(3);
/// Beyond this many spare connections, the oldest is closed at once.
const KEPT_SPARES: usize = 18;
/// With this many, closing ones included, others wait their turn.
const MOST_SPARES: usize = 24;
/// Stopped peers never close theirs, so one more is let through this often.
pub const CROWDED_PACE: Duration = Duration::from_millis(250);
/// A silent host is dialed this often.
const REDIAL: Duration = Duration::from_secs(1);
const MOST_BACKLOG: usize = 4096;

/// A process, and on whose behalf it is wanted.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub address: &'a Address,
    pub is_near: Option<bool>,
    pub owner: Owner,
}

/// An overlay or a bootstrap, and the job whose key it dials with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub job: Name,
    pub number: u64,
}

/// How a connection ended.
#[derive(Clone, Debug)]
pub enum Loss {
    /// It was closed or reset, or carried nonsense.
    Closed,
    /// A reset answered what this end had sent. A firewall does that too, and then refuses new
    /// connections, so a death that follows is not certain.
    Rejected,
    /// The other host stopped answering.
    TimedOut(String),
}

/// Why a dial failed. The text lists each address and what became of it.
#[derive(Clone, Debug)]
pub enum Failure {
    /// Nothing listens there.
    Missing(String),
    /// What listens there is not in the job.
    Stranger(String),
    /// It is there, with another key or version.
    Refused(String),
    Silent(String),
    /// This host has no route to any of the addresses.
    NoRoute(String),
    /// This process lacks a resource.
    Local(Error),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        use Failure::*;
        match self {
            Missing(why) | Stranger(why) | Refused(why) | Silent(why) | NoRoute(why) => why.fmt(f),
            Local(error) => error.fmt(f),
        }
    }
}

#[derive(Debug)]
pub enum Event {
    Message(Name, Message),
    /// There is a new connection. If `is_lossy`, earlier messages may not have arrived.
    Connected {
        peer: Name,
        is_lossy: bool,
    },
    /// A process has gone from one job, or from all.
    Gone {
        peer: Name,
        job: Option<Name>,
        how: Departure,
    },
    Silent(Name),
    Shortage(Error),
}

#[derive(Clone, Debug)]
pub struct Silence {
    pub since: Instant,
    /// When this process found out.
    pub noticed: Instant,
    pub why: String,
    pub has_no_route: bool,
}

#[derive(Default)]
struct Peer {
    address: Address,
    is_near: Option<bool>,
    holders: Vec<Owner>,
    backlog: Vec<(Owner, Message)>,
    /// Oldest first.
    connections: Vec<ConnectionId>,
    dialing: Option<(Name, Instant)>,
    /// Whether its last connection ended without a word.
    is_lost: bool,
    watches_process: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unconfirmed,
    Open,
    /// This end has asked to close it, and may still answer what comes.
    Retiring,
    /// The other end has asked, and will close it.
    Retired,
}

struct Connection {
    peer: Name,
    dialed: bool,
    is_local: bool,
    stage: Stage,
    used: Instant,
    said_goodbye: bool,
}

pub struct Peers {
    pub name: Name,
    pub now: Instant,
    pub outputs: VecDeque<Output>,
    pub events: VecDeque<Event>,
    /// Changes whenever a message may have been lost.
    pub generation: u64,
    pub silent: BTreeMap<Name, Silence>,
    pub alarm: Option<Instant>,
    peers: BTreeMap<Name, Peer>,
    connections: BTreeMap<ConnectionId, Connection>,
    /// The peers to dial, each not before its time, and those that are being dialed.
    queue: VecDeque<(Instant, Name)>,
    dials: Vec<Name>,
    last_dial: Instant,
    is_exiting: bool,
    needs_tidying: bool,
}

impl Peers {
    pub fn new(name: Name, now: Instant) -> Self {
        Self {
            name,
            now,
            outputs: VecDeque::new(),
            events: VecDeque::new(),
            generation: 0,
            silent: BTreeMap::new(),
            alarm: None,
            peers: BTreeMap::new(),
            connections: BTreeMap::new(),
            queue: VecDeque::new(),
            dials: Vec::new(),
            last_dial: now,
            is_exiting: false,
            needs_tidying: false,
        }
    }

    /// Has the timers run at `at`, or sooner. Each sets its alarm again then.
    pub fn set_alarm(&mut self, at: Instant) {
        self.alarm = Some(self.alarm.map_or(at, |alarm| alarm.min(at)));
    }

    pub fn open(&self, name: &Name) -> Option<ConnectionId> {
        let newest_first = self.peers.get(name)?.connections.iter().rev();
        newest_first.copied().find(|id| self.connections[id].stage == Stage::Open)
    }

    pub fn is_connected(&self, name: &Name) -> bool {
        self.open(name).is_some()
    }

    pub fn connected(&self) -> Vec<Name> {
        let newest = self.connections.iter().filter(|(id, it)| self.open(&it.peer) == Some(**id));
        newest.map(|(_, connection)| connection.peer).collect()
    }

    /// The processes that are kept connected.
    pub fn held(&self) -> impl Iterator<Item = Name> {
        self.peers.iter().filter(|(_, peer)| !peer.holders.is_empty()).map(|(name, _)| *name)
    }

    fn learn(&mut self, Target { address, is_near, .. }: Target) -> &mut Peer {
        let peer = self.peers.entry(address.name).or_default();
        if (is_near.is_some() || peer.is_near.is_none())
            && (peer.is_near, &peer.address) != (is_near, address)
        {
            (peer.address, peer.is_near) = (address.clone(), is_near);
            // Only a Unix socket carries descriptors, and a rank may have come to an init by TCP.
            for id in peer.connections.clone() {
                if is_near == Some(true) && !self.connections[&id].is_local {
                    self.retire(id);
                }
            }
        }
        self.peers.entry(address.name).or_default()
    }

    /// Keeps a process connected. Unless `dials`, the first connection is left to that process.
    pub fn hold(&mut self, target: Target, dials: bool) {
        let name = target.address.name;
        if name != self.name {
            let holders = &mut self.learn(target).holders;
            if let Err(place) = holders.binary_search(&target.owner) {
                holders.insert(place, target.owner);
            }
            if dials {
                self.want(name, self.now);
            }
        }
    }

    /// For a process on this host that is held: sees it end even if a child keeps its sockets.
    pub fn watch_process(&mut self, name: Name) {
        let Some(peer) = self.peers.get_mut(&name) else { return };
        if !std::mem::replace(&mut peer.watches_process, true) {
            self.outputs.extend(self.open(&name).map(Output::WatchProcess));
        }
    }

    /// Ends a hold. A connection that nothing else holds is closed at once.
    pub fn release(&mut self, owner: Owner, name: Name) {
        let Some(peer) = self.peers.get_mut(&name) else { return };
        let Ok(place) = peer.holders.binary_search(&owner) else { return };
        peer.holders.remove(place);
        if peer.holders.is_empty() {
            for id in peer.connections.clone() {
                if self.connections[&id].dialed {
                    self.retire(id);
                }
            }
        }
        self.drop_if_unused(name);
    }

    /// Ends all holds of `owner`, and drops its unsent messages.
    pub fn forget(&mut self, owner: Owner) {
        for name in Vec::from_iter(self.peers.keys().copied()) {
            self.peers.entry(name).or_default().backlog.retain(|entry| entry.0 != owner);
            self.release(owner, name);
            self.drop_if_unused(name);
        }
    }

    fn drop_if_unused(&mut self, name: Name) {
        let Some(peer) = self.peers.get_mut(&name) else { return };
        let jobs = peer.holders.iter().chain(peer.backlog.iter().map(|entry| &entry.0));
        let (mut jobs, is_wanted) = (jobs.clone().map(|owner| owner.job), jobs.count() > 0);
        if peer.dialing.take_if(|dial| !jobs.any(|job| job == dial.0)).is_some() {
            self.dials.retain(|dialed| *dialed != name);
            self.outputs.push_back(Output::CancelDial(name));
            self.queue.push_front((self.now, name));
            self.needs_tidying = true;
        }
        if !is_wanted {
            self.silent.remove(&name);
            if peer.connections.is_empty() {
                self.peers.remove(&name);
            }
        }
    }

    fn want(&mut self, name: Name, at: Instant) {
        let is_idle = self.peers.get(&name).is_some_and(|peer| peer.dialing.is_none());
        if is_idle && !self.is_connected(&name) {
            // Those that are held do not wait their turn.
            let is_held = !self.peers[&name].holders.is_empty();
            if is_held {
                self.queue.push_front((at, name))
            } else {
                self.queue.push_back((at, name))
            }
            self.needs_tidying = true;
        }
    }

    /// Sends to any process, this one too.
    pub fn send(&mut self, target: Target, message: Message) {
        let name = target.address.name;
        if name == self.name {
            return self.events.push_back(Event::Message(name, message));
        }
        self.learn(target);
        if let Some(id) = self.open(&name) {
            return self.push(id, message);
        }
        let backlog = &mut self.peers.entry(name).or_default().backlog;
        let (is_first, entry) = (backlog.is_empty(), (target.owner, message));
        if backlog.len() < MOST_BACKLOG && !backlog.contains(&entry) {
            backlog.push(entry);
        }
        if is_first && !self.silent.contains_key(&name) {
            self.want(name, self.now);
        }
    }

    /// Sends to a process if that takes no dial.
    pub fn reply(&mut self, name: Name, message: Message) {
        let retiring = || {
            let mut all = self.peers.get(&name)?.connections.iter().copied();
            all.find(|id| self.connections[id].stage == Stage::Retiring)
        };
        if name == self.name {
            self.events.push_back(Event::Message(name, message));
        } else if let Some(id) = self.open(&name).or_else(retiring) {
            self.push(id, message);
        }
    }

    fn push(&mut self, id: ConnectionId, message: Message) {
        self.connections.get_mut(&id).into_iter().for_each(|it| it.used = self.now);
        self.outputs.push_back(Output::Send(id, message));
    }

    fn retire(&mut self, id: ConnectionId) {
        if let Some(open) = self.connections.get_mut(&id).filter(|it| it.stage == Stage::Open) {
            open.stage = Stage::Retiring;
            self.push(id, Message::Retire);
        }
    }

    pub fn say_goodbye(&mut self) {
        self.is_exiting = true;
        self.outputs.extend(self.connections.keys().map(|id| Output::Send(*id, Message::Goodbye)));
    }

    /// A connection has been authenticated.
    pub fn opened(&mut self, id: ConnectionId, name: Name, dialed: bool, is_local: bool) {
        let (stage, used) = (Stage::Unconfirmed, self.now);
        let connection =
            Connection { peer: name, dialed, is_local, stage, used, said_goodbye: false };
        self.connections.insert(id, connection);
        let peer = self.peers.entry(name).or_default();
        peer.connections.push(id);
        if dialed {
            peer.dialing = None;
            self.dials.retain(|dialed| *dialed != name);
            self.push(id, Message::Ready);
            self.confirm(id, name);
        }
        if self.is_exiting {
            self.push(id, Message::Goodbye);
        }
        self.needs_tidying = true;
    }

    fn confirm(&mut self, id: ConnectionId, name: Name) {
        let other = self.open(&name);
        self.connections.get_mut(&id).into_iter().for_each(|new| new.stage = Stage::Open);
        let peer = self.peers.entry(name).or_default();
        if peer.is_near == Some(true) && !self.connections[&id].is_local {
            return self.retire(id);
        }
        let is_lossy = std::mem::take(&mut peer.is_lost) || other.is_some();
        self.outputs.extend(peer.watches_process.then_some(Output::WatchProcess(id)));
        for (_, message) in std::mem::take(&mut peer.backlog) {
            self.push(id, message);
        }
        self.silent.remove(&name);
        self.events.push_back(Event::Connected { peer: name, is_lossy });
        // Of two that cross, the one that the lower name dialed stays.
        for (one, other) in other.into_iter().flat_map(|other| [(other, id), (id, other)]) {
            let Connection { dialed, stage, .. } = self.connections[&other];
            if self.connections[&one].dialed && stage == Stage::Open && (dialed || self.name > name)
            {
                self.retire(one);
            }
        }
    }

    pub fn received(&mut self, id: ConnectionId, message: Message) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let name = connection.peer;
        match (message, connection.stage) {
            (Message::Ready, Stage::Unconfirmed) => self.confirm(id, name),
            (Message::Goodbye, _) => connection.said_goodbye = true,
            (Message::Retire, Stage::Retiring) => {
                self.outputs.push_back(Output::Close(id));
                self.closed(id, Loss::Closed);
            }
            (Message::Retire, Stage::Open) => {
                connection.stage = Stage::Retired;
                self.push(id, Message::Retire);
            }
            (Message::Ready | Message::Retire, _) => {}
            (message, _) => {
                connection.used = self.now;
                self.events.push_back(Event::Message(name, message));
            }
        }
    }

    pub fn closed(&mut self, id: ConnectionId, loss: Loss) {
        let Some(Connection { peer: name, stage, is_local, said_goodbye, .. }) =
            self.connections.remove(&id)
        else {
            return;
        };
        self.generation += 1;
        self.needs_tidying = true;
        let peer = self.peers.entry(name).or_default();
        peer.connections.retain(|open| *open != id);
        let is_last = peer.connections.is_empty();
        if said_goodbye {
            if is_last {
                self.gone(name, None, Departure::Left);
            }
        } else if stage == Stage::Open && is_local {
            self.gone(name, None, Departure::Died);
        } else if self.is_connected(&name) {
            if stage == Stage::Open {
                self.events.push_back(Event::Connected { peer: name, is_lossy: true });
            }
        } else {
            self.peers.entry(name).or_default().is_lost |= stage == Stage::Open;
            if let Loss::TimedOut(why) = loss {
                let since = self.now.checked_sub(ANSWER_LIMIT).unwrap_or(self.now);
                self.fall_silent(name, since, why, false);
            } else if matches!(loss, Loss::Rejected) && stage == Stage::Open {
                self.events.push_back(Event::Silent(name));
            }
            self.want(name, self.now);
        }
        self.drop_if_unused(name);
    }

    fn gone(&mut self, name: Name, job: Option<Name>, how: Departure) {
        let peer = self.peers.entry(name).or_default();
        let stays = |owner: &Owner| job.is_some_and(|job| job != owner.job);
        peer.holders.retain(stays);
        peer.backlog.retain(|entry| stays(&entry.0));
        self.silent.remove(&name);
        self.events.push_back(Event::Gone { peer: name, job, how });
    }

    fn fall_silent(&mut self, name: Name, since: Instant, why: String, has_no_route: bool) {
        let peer = &self.peers[&name];
        if peer.is_near != Some(true) && !(peer.holders.is_empty() && peer.backlog.is_empty()) {
            let (since, noticed) =
                self.silent.get(&name).map_or((since, self.now), |old| (old.since, old.noticed));
            self.silent.insert(name, Silence { since, noticed, why, has_no_route });
            self.events.push_back(Event::Silent(name));
        }
    }

    pub fn dial_failed(&mut self, name: Name, failure: Failure) {
        let Some(peer) = self.peers.get_mut(&name) else { return };
        let Some((job, started)) = peer.dialing.take() else { return };
        let (was_lost, mut again) = (peer.is_lost, self.now);
        self.dials.retain(|dialed| *dialed != name);
        self.needs_tidying = true;
        match failure {
            _ if self.is_connected(&name) => {}
            // During an outage it may have said goodbye unheard.
            Failure::Missing(_) if was_lost && !self.silent.contains_key(&name) => {
                self.gone(name, None, Departure::Died)
            }
            Failure::Missing(why) => self.gone(name, None, Departure::Missing(why)),
            Failure::Stranger(why) | Failure::Refused(why) => {
                self.gone(name, Some(job), Departure::Missing(why));
            }
            Failure::Silent(ref why) | Failure::NoRoute(ref why) => {
                self.fall_silent(
                    name,
                    started,
                    why.clone(),
                    matches!(failure, Failure::NoRoute(_)),
                );
                again = started + REDIAL;
            }
            Failure::Local(error) => {
                self.events.push_back(Event::Shortage(error));
                again += REDIAL;
            }
        }
        self.want(name, again);
        self.drop_if_unused(name);
    }

    /// A dial has reached the host, and waits for a process that may be stopped.
    pub fn host_answered(&mut self, name: Name) {
        self.silent.remove(&name);
    }

    fn spares(&self) -> usize {
        let names = self.connections.values().map(|connection| &connection.peer).chain(&self.dials);
        names.filter(|name| self.peers[*name].holders.is_empty()).count()
    }

    /// Whether another connection is welcome beside `pending` ones that are being authenticated.
    pub fn has_room(&self, pending: usize) -> bool {
        self.connections.len() + self.dials.len() + pending < MOST_SPARES
            || self.spares() + pending < MOST_SPARES
    }

    /// Closes spare connections and starts dials, if something has changed or `is_due`.
    pub fn tidy(&mut self, is_due: bool) {
        if !std::mem::take(&mut self.needs_tidying) && !is_due {
            return;
        }
        let is_spare =
            |it: &Connection| it.stage == Stage::Open && self.peers[&it.peer].holders.is_empty();
        let spare = self.connections.iter().filter(|(_, it)| is_spare(it));
        let mut spare = Vec::from_iter(spare.map(|(id, it)| (it.used, *id, it.dialed)));
        spare.sort_unstable();
        let excess = spare.len().saturating_sub(KEPT_SPARES);
        for (index, (used, id, dialed)) in spare.into_iter().enumerate() {
            // The dialer goes first, since it knows what the connection is for.
            let due = used + SPARE_LIFE * if dialed { 1 } else { 2 };
            if index < excess || due <= self.now { self.retire(id) } else { self.set_alarm(due) }
        }

        self.start_dials();
    }

    fn start_dials(&mut self) {
        let mut later = Vec::new();
        while let Some((at, name)) = self.queue.pop_front() {
            let Some(peer) = self.peers.get(&name).filter(|peer| peer.dialing.is_none()) else {
                continue;
            };
            let owner = peer.backlog.first().map(|entry| &entry.0).or(peer.holders.first());
            let Some(&Owner { job, .. }) = owner.filter(|_| !self.is_connected(&name)) else {
                continue;
            };
            let turn = self.last_dial + CROWDED_PACE;
            if at > self.now {
                later.push((at, name));
                self.set_alarm(at);
            } else if peer.holders.is_empty() && self.now < turn && !self.has_room(0) {
                self.set_alarm(turn);
                later.push((at, name));
                break;
            } else {
                self.outputs.push_back(Output::Dial {
                    address: peer.address.clone(),
                    is_near: peer.is_near,
                    job,
                });
                self.peers.entry(name).or_default().dialing = Some((job, self.now));
                self.dials.push(name);
                self.last_dial = self.now;
            }
        }
        later.into_iter().rev().for_each(|entry| self.queue.push_front(entry));
    }

    #[cfg(any(test, fuzzing))]
    pub fn is_empty(&self) -> bool {
        self.peers.is_empty()
            && self.connections.is_empty()
            && self.silent.is_empty()
            && self.dials.is_empty()
    }
}
