//! The sockets of a process's control plane: it tells the protocol what they did, and does what the
//! protocol asks.

use super::askers::Askers;
use super::channel::{Channel, Received};
use super::dial::{Dial, Endpoint, Request};
use super::listeners::{Arrival, Listeners};
use super::observer::RealObserver;
use super::rank_state::RankState;
use crate::auth::{self, Connection, Greeting, Keyring};
use crate::control::protocol::{Failure, Output, Protocol};
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::os::{Poller, Token};
use crate::transport::{Delivery, Dialed, Network};
use crate::wire::{Address, Attachment, Label, Name, Purpose};
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

/// A data connection to a silent host is dialed again after this long.
const REDIAL: Duration = Duration::from_millis(500);
/// The most processes that `collrs status` is told not to ask too.
const MOST_COVERED: usize = 8192;

/// The communicators that descend from one init. They share a key.
pub struct Job {
    pub keyring: Arc<Keyring>,
    /// Why a peer has refused this process, for the init to report.
    pub refusal: Option<String>,
    pub users: usize,
    /// The listeners at a known address, while its init needs them.
    pub listeners: Vec<Token>,
    /// For an id made here: whether its ranks meet here, and how many of this process wait to hear.
    pub is_shared: Arc<AtomicBool>,
    pub own_holders: usize,
    /// The job of its init, if that is another. A rank that missed the last round still dials with it.
    pub parent: Option<Name>,
}

/// Who wants a connection.
pub enum Requester {
    Protocol(Name),
    /// A rank that looks for the host of its init. It finds the end in [`Driver::found`].
    Init,
    /// A transport, which a silent host keeps waiting until the time given, or for ever.
    Transport {
        rank: Weak<RankState>,
        until: Option<Instant>,
        done: Dialed,
    },
}

pub struct Driver {
    pub protocol: Protocol,
    pub poller: Arc<Poller>,
    pub listeners: Listeners,
    pub jobs: HashMap<Name, Job>,
    pub dials: HashMap<Token, (Dial, Requester)>,
    pub found: HashMap<Token, Result<Address, Failure>>,
    /// By communicator and rank.
    pub ranks: HashMap<(u64, u32), Arc<RankState>>,
    /// Where a host's memory is expected, by communicator, first rank and that rank's process.
    pub memories: HashMap<(u64, u32, Name), Weak<OnceLock<Received>>>,
    pub network: Arc<Network>,
    channels: HashMap<Token, Channel>,
    /// The addresses that have led to the right host.
    reached: HashSet<IpAddr>,
    askers: Askers,
    /// The processes on this host that a query has looked at.
    pids: HashMap<Name, Option<u32>>,
}

impl Driver {
    pub fn new() -> Result<Self> {
        let poller =
            Arc::new(Poller::new().map_err(|error| Error::system("create a poller", error))?);
        let listeners = Listeners::new(poller.clone())?;
        let protocol = Protocol::new(listeners.address.name, Instant::now());
        let network = Network::new(listeners.address.name);
        let (jobs, dials, found, ranks, memories, channels, reached) = Default::default();
        Ok(Self {
            protocol,
            poller,
            listeners,
            jobs,
            dials,
            found,
            ranks,
            memories,
            network,
            channels,
            reached,
            askers: Askers::default(),
            pids: HashMap::new(),
        })
    }

    pub fn name(&self) -> Name {
        self.listeners.address.name
    }

    pub fn job(&mut self, tag: Name) -> &mut Job {
        self.jobs.get_mut(&tag).expect("the job is open")
    }

    /// Closes a job that has no users, unless its init is being hosted here.
    pub fn close_if_done(&mut self, tag: Name) {
        if self.jobs.get(&tag).is_some_and(|job| job.users == 0) && self.protocol.close_job(tag) {
            let parent = self.jobs.remove(&tag).and_then(|job| job.parent);
            self.network.close_job(tag);
            self.dials.retain(|_, (dial, requester)| {
                matches!(requester, Requester::Protocol(_)) || dial.request.keyring.tag != tag
            });
            if let Some(parent) = parent {
                self.job(parent).users -= 1;
                self.close_if_done(parent);
            }
        }
    }

    /// Starts to connect. The requester may hear of the end before this returns.
    pub fn dial(&mut self, request: Request, requester: Requester) -> Token {
        let token = self.poller.token();
        self.dials.insert(token, (Dial::new(request, &self.reached, Instant::now()), requester));
        self.serve_dial(token);
        token
    }

    /// Serves the sockets that are ready, and the timers that are due.
    pub fn serve(&mut self, ready: Vec<Token>) {
        for token in ready {
            if self.channels.contains_key(&token) {
                self.serve_channel(token);
            } else if self.dials.contains_key(&token) {
                self.serve_dial(token);
            } else if !self.askers.serve(token, &self.poller) {
                self.serve_listener(token);
            }
            self.settle();
        }
        let now = self.protocol.peers.now;
        let is_due =
            |dial: &Dial| dial.alarm(now).is_some_and(|at| at <= now) || dial.is_held_up(now);
        for token in
            Vec::from_iter(self.dials.iter().filter(|(_, it)| is_due(&it.0)).map(|it| *it.0))
        {
            self.serve_dial(token);
        }
        self.protocol.handle_timeout();
    }

    fn serve_channel(&mut self, token: Token) {
        let Some(channel) = self.channels.get_mut(&token) else { return };
        channel.flush(&self.poller);
        match channel.receive() {
            // The protocol acts on each message before it hears what follows.
            Ok(messages) => {
                for message in messages {
                    self.protocol.peers.received(token, message);
                    self.settle();
                }
            }
            Err(loss) => {
                self.close_channel(token);
                self.protocol.peers.closed(token, loss);
            }
        }
    }

    fn open_channel(&mut self, peer: Name, connection: Connection, is_local: bool) {
        if peer != self.name() {
            let (token, dialed) = (self.poller.token(), connection.dialed);
            self.channels.insert(token, Channel::new(connection, is_local, &self.poller, token));
            self.protocol.peers.opened(token, peer, dialed, is_local);
        }
    }

    fn close_channel(&mut self, token: Token) {
        self.channels.remove(&token).into_iter().for_each(|channel| channel.close(&self.poller));
    }

    fn serve_listener(&mut self, token: Token) {
        let Self { protocol, jobs, listeners, .. } = self;
        let find = |tag: &Name, wants_host: bool| {
            let job = jobs.get(tag)?;
            (!wants_host || protocol.admissions.contains_key(tag)).then(|| job.keyring.clone())
        };
        match listeners.serve(
            token,
            protocol.peers.has_room(listeners.busy(protocol.peers.now)),
            &find,
        ) {
            Some(Arrival::Proved(
                Greeting { peer, purpose: Purpose::Control, .. },
                connection,
                is_local,
            )) => {
                let from = connection.socket.peer_addr().ok().and_then(|it| it.as_socket());
                self.reached.extend(from.map(|from| from.ip().to_canonical()));
                self.open_channel(peer, connection, is_local);
            }
            Some(Arrival::Proved(Greeting { peer, .. }, connection, _)) => {
                self.poller.forget(&connection.socket);
                self.network.accept(peer, connection);
            }
            Some(Arrival::Asker(socket)) => {
                let Protocol { queries, peers, .. } = &mut self.protocol;
                queries.ask(peers);
                let covered =
                    self.protocol.acquaintances().into_iter().take(MOST_COVERED).collect();
                self.askers.add(socket, &auth::opening(), covered, &self.poller);
            }
            Some(Arrival::Shortage(error, is_local)) => {
                self.protocol.run_short(&error);
                // A Unix connection is only for asking after a rank.
                let needy =
                    self.ranks.values().filter(|rank| !is_local && rank.needs_connections());
                needy.for_each(|rank| rank.cannot_go_on(error.clone()));
            }
            None => {}
        }
    }

    fn serve_dial(&mut self, token: Token) {
        let Some((mut dial, requester)) = self.dials.remove(&token) else { return };
        let now = Instant::now();
        let Some(end) = dial.advance(self.listeners.identity, &self.poller, token).transpose()
        else {
            if let (Requester::Protocol(peer), true) = (&requester, dial.is_held_up(now)) {
                self.protocol.peers.host_answered(*peer);
            }
            return drop(self.dials.insert(token, (dial, requester)));
        };
        self.reached.extend(end.as_ref().ok().and_then(|end| end.2.ip()));
        match (requester, end) {
            (Requester::Protocol(peer), Ok((_, connection, endpoint))) => {
                self.open_channel(peer, connection, endpoint.ip().is_none())
            }
            (Requester::Protocol(peer), Err(failure)) => {
                if let (Failure::Refused(why), Some(job)) =
                    (&failure, self.jobs.get_mut(&dial.request.keyring.tag))
                {
                    job.refusal = Some(why.clone());
                }
                self.protocol.peers.dial_failed(peer, failure)
            }
            (Requester::Init, Ok((name, connection, endpoint))) => {
                self.open_channel(name, connection, endpoint.ip().is_none());
                let port =
                    if let Endpoint::Tcp(address, _) = endpoint { address.port() } else { 0 };
                self.found.insert(
                    token,
                    Ok(Address {
                        name,
                        port,
                        addresses: Vec::from_iter(endpoint.ip()),
                        ..Address::default()
                    }),
                );
            }
            (Requester::Init, Err(failure)) => drop(self.found.insert(token, Err(failure))),
            (Requester::Transport { done, .. }, Ok((_, connection, _))) => {
                self.poller.forget(&connection.socket);
                done(Ok(connection));
            }
            (requester @ Requester::Transport { until, .. }, Err(failure))
                if dial.may_be_an_outage(&failure) && until.is_none_or(|until| now < until) =>
            {
                self.dials.insert(
                    token,
                    (Dial::new(dial.request, &self.reached, now + REDIAL), requester),
                );
            }
            (Requester::Transport { rank, done, .. }, Err(failure)) => {
                if let (Failure::Local(error), Some(rank)) = (&failure, rank.upgrade()) {
                    rank.cannot_go_on(error.clone());
                }
                done(Err(failure.to_string()));
            }
        }
    }

    /// Does all that the protocol asks.
    pub fn settle(&mut self) {
        while let Some(output) = self.protocol.poll() {
            match output {
                Output::Dial { address, is_near, job } => {
                    let unix = (is_near != Some(false)).then(|| Endpoint::unix(&address.name));
                    let remote =
                        if is_near == Some(true) { Vec::new() } else { Endpoint::remote(&address) };
                    let (listener, endpoints) =
                        (Some(address.name), unix.into_iter().chain(remote).collect());
                    if let Some(keyring) = self.jobs.get(&job).map(|job| job.keyring.clone()) {
                        let request = Request {
                            keyring,
                            listener,
                            purpose: Purpose::Control,
                            encrypts: true,
                            endpoints,
                        };
                        self.dial(request, Requester::Protocol(address.name));
                    } else {
                        self.protocol
                            .peers
                            .dial_failed(address.name, Failure::Stranger("the job is over".into()));
                    }
                }
                Output::CancelDial(name) => self
                    .dials
                    .retain(|_, dial| !matches!(dial.1, Requester::Protocol(peer) if peer == name)),
                Output::Send(token, message) => self
                    .channels
                    .get_mut(&token)
                    .into_iter()
                    .for_each(|it| it.send(&message, &self.poller)),
                Output::Close(token) => self.close_channel(token),
                Output::WatchProcess(token) => self
                    .channels
                    .get_mut(&token)
                    .into_iter()
                    .for_each(|it| it.watch_process(&self.poller)),
                Output::Changed(id) => {
                    if let Some((rank, (view, _))) =
                        self.ranks.get(&(id.context, id.rank)).zip(self.protocol.group(id))
                    {
                        rank.tell(|events| events.health.clone_from(&view.health));
                    }
                }
                Output::File(sender, label, file) => self.deliver(sender, label, file),
                Output::Joined(tag) => self
                    .jobs
                    .get(&tag)
                    .into_iter()
                    .for_each(|job| job.is_shared.store(true, Relaxed)),
                Output::Closed(tag) => self.stop_listening_for(tag),
                Output::Warning(text) => emit!(Warn, "{text}"),
                Output::Observe(id, round) => {
                    let Self { protocol, ranks, channels, pids, .. } = self;
                    let name = protocol.peers.name;
                    protocol.observe(id, round, &mut RealObserver { name, ranks, channels, pids });
                }
                Output::Status(records) => self.askers.answer(records, &self.poller),
            }
        }
    }

    /// Closes the listeners of a job that admits no more ranks, and the job if that was all. Ranks
    /// on other hosts know only the TCP port, so that stays for them until the bootstrap is over.
    pub fn stop_listening_for(&mut self, tag: Name) {
        if let Some(job) =
            self.jobs.get_mut(&tag).filter(|_| !self.protocol.admissions.contains_key(&tag))
        {
            let keeps_tcp = self.protocol.serves_other_hosts(tag);
            job.listeners.retain(|token| {
                let stays = keeps_tcp && !self.listeners.is_unix(*token);
                if !stays {
                    self.listeners.remove(*token);
                }
                stays
            });
        }
        self.close_if_done(tag);
    }

    fn deliver(&self, sender: Name, label: Label, Attachment(file): Attachment) {
        let lost = || Err(Error::system("receive shared memory", rustix::io::Errno::TOOMANYREFS));
        let mapping =
            file.and_then(|file| file.downcast_ref::<Received>().cloned()).unwrap_or_else(lost);
        match label {
            Label::Memory { context, first } => {
                self.memories
                    .get(&(context, first, sender))
                    .and_then(Weak::upgrade)
                    .map(|slot| slot.set(mapping));
            }
            Label::Slab { context, from, to, slab, .. } => {
                let rank = self.ranks.get(&(context, to)).filter(|rank| {
                    let member = rank.rank_table.members.get(from as usize);
                    member.is_some_and(|member| member.address.name == sender)
                });
                if let (Some(rank), Ok(mapping)) = (rank, mapping) {
                    mapping.forbid_writes();
                    rank.tell(|events| {
                        events.deliveries.push(Delivery::Slab {
                            peer: from as usize,
                            slab,
                            mapping,
                        })
                    });
                }
            }
        }
    }

    /// When the thread next has work that no socket will announce.
    pub fn alarm(&mut self) -> Option<Instant> {
        let (peers, now) = (&self.protocol.peers, self.protocol.peers.now);
        let listeners = self.listeners.tend(now, |listeners| peers.has_room(listeners.busy(now)));
        let dials = self.dials.values().filter_map(|(dial, _)| dial.alarm(now));
        dials
            .chain(listeners)
            .chain(self.askers.tend(now, &self.poller))
            .chain(self.protocol.alarm())
            .min()
    }
}
