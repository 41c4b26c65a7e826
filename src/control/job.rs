//! A job at one node: its peers, what is sent to them, and what is done with what they send.

use super::channel::File;
use super::client::Mail;
use super::dial::{Connection, DataDial, Endpoint, Failure};
use super::node::{self, Node, Token};
use super::rank_state::RankState;
use super::server::{BootstrapServer, INIT_BOOTSTRAP};
use crate::auth;
use crate::error::{Error, Fault, Result};
use crate::os::{fork::ForkCount, memory::Mapping};
use crate::wire::{Address, Departure, Hello, Key, Message, Name, Purpose};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// Another process of the job.
#[derive(Default)]
pub struct Peer {
    pub address: Address,
    /// Whether its Unix socket can be reached from here, if that is known.
    pub near: Option<bool>,
    /// Messages go over the first that is not retiring.
    pub channels: Vec<Token>,
    /// Present while it is being dialed.
    backlog: Option<Vec<(Message, Option<File>)>>,
    pub gone: Option<Departure>,
}

pub struct Job {
    pub key: Key,
    /// Without a secret, the key is no proof: a Unix connection must then come from our user.
    pub has_secret: bool,
    /// Whether any of its processes is known to listen beyond its host.
    pub far_reaching: bool,
    users: usize,
    /// Whether ranks may come here for the job's first bootstrap, and the listeners kept for that.
    pub admits: bool,
    pub doors: Vec<Token>,
    /// For an id made here: whether its ranks meet here, and how many of this process wait to hear.
    pub is_shared: Arc<AtomicBool>,
    pub own_holders: usize,
    pub peers: HashMap<Name, Peer>,
    /// The bootstraps that this node hosts.
    pub servers: HashMap<u64, BootstrapServer>,
    /// What has come for this node's clients at bootstraps.
    pub mail: HashMap<Token, Mail>,
    /// The ends of dials to an init's bootstrap server, whose name is unknown.
    pub found: HashMap<Token, Result<Name, Failure>>,
    /// This node's ranks, by communicator and rank.
    pub ranks: HashMap<(u64, usize), Arc<RankState>>,
}

/// Keeps a job, and so the node, alive.
pub struct JobHandle {
    pub tag: Name,
    fork_count: ForkCount,
}

impl JobHandle {
    pub fn open(tag: Name, key: Key, has_secret: bool) -> Result<Self> {
        node::start(|node| {
            let job = node.open_job(tag, key, has_secret);
            if job.key != key {
                return Err(Error::argument("COLLRS_SECRET changed while this job is running"));
            }
            job.users += 1;
            Ok(Self { tag, fork_count: ForkCount::now() })
        })
    }

    /// Whether anyone on the network may have joined.
    pub fn is_exposed(&self) -> bool {
        node::with(|node| {
            let job = node.job(self.tag);
            job.far_reaching && !job.has_secret
        })
    }

    pub fn is_inherited(&self) -> bool {
        self.fork_count.is_inherited()
    }
}

impl Clone for JobHandle {
    fn clone(&self) -> Self {
        node::with(|node| node.job(self.tag).users += 1);
        Self { ..*self }
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        if !self.is_inherited() {
            node::with(|node| {
                node.job(self.tag).users -= 1;
                node.maybe_done.push(self.tag);
            });
        }
    }
}

impl Peer {
    /// Data goes over TCP even to a process that is near; the others use shared memory.
    pub fn endpoints(&self, purpose: Purpose) -> Vec<Endpoint> {
        let unix = Endpoint::unix(&self.address.name);
        match (self.near, purpose) {
            (Some(true), Purpose::Control) => vec![unix],
            (Some(true), _) => self.address.loopback.map(Endpoint::Tcp).into_iter().collect(),
            (Some(false), _) => Endpoint::remote(&self.address),
            (None, _) => [vec![unix], Endpoint::remote(&self.address)].concat(),
        }
    }
}

impl Node {
    pub fn open_job(&mut self, tag: Name, key: Key, has_secret: bool) -> &mut Job {
        self.jobs.entry(tag).or_insert_with(|| Job {
            key,
            has_secret,
            far_reaching: false,
            users: 0,
            admits: false,
            doors: Vec::new(),
            is_shared: Arc::default(),
            own_holders: 0,
            peers: HashMap::new(),
            servers: HashMap::new(),
            mail: HashMap::new(),
            found: HashMap::new(),
            ranks: HashMap::new(),
        })
    }

    /// A job that is known to be open: its handle, channels, dials and mail do not outlive it.
    pub fn job(&mut self, tag: Name) -> &mut Job {
        self.jobs.get_mut(&tag).expect("the job is open")
    }

    pub fn peer(&mut self, job: Name, name: Name) -> &mut Peer {
        self.job(job).peers.entry(name).or_default()
    }

    pub(super) fn close_if_done(&mut self, tag: Name) {
        let busy = |job: &Job| {
            job.users > 0 || job.admits || job.servers.values().any(BootstrapServer::is_open)
        };
        if self.jobs.get(&tag).is_none_or(busy) {
            return;
        }
        let peers = self.jobs.remove(&tag).into_iter().flat_map(|job| job.peers.into_values());
        for token in peers.flat_map(|peer| peer.channels) {
            self.push(token, &Message::Goodbye, None);
            self.remove_channel(token);
        }
        self.dials.retain(|_, dial| dial.hello.job != tag);
    }

    pub fn channel_to(&self, job: Name, name: Name) -> Option<Token> {
        let channels = &self.jobs.get(&job)?.peers.get(&name)?.channels;
        channels.iter().copied().find(|token| !self.channels[token].retiring)
    }

    /// Dials `name`, unless it is connected, being dialed or gone.
    pub fn connect(&mut self, job: Name, name: Name) {
        if name != self.address.name && self.channel_to(job, name).is_none() {
            let peer = self.peer(job, name);
            if peer.gone.is_none() && peer.backlog.is_none() && peer.address.name == name {
                peer.backlog = Some(Vec::new());
                let endpoints = peer.endpoints(Purpose::Control);
                self.dial_for(job, Some(name), endpoints, None);
            }
        }
    }

    /// Sends to any process of the job, this one too. A message for one that is gone is dropped.
    pub fn send(&mut self, job: Name, to: Name, message: Message, file: Option<File>) {
        if to == self.address.name {
            return self.own_mail.push_back((job, message));
        }
        self.connect(job, to);
        if let Some(token) = self.channel_to(job, to) {
            self.push(token, &message, file);
        } else if let Some(backlog) = &mut self.peer(job, to).backlog {
            backlog.push((message, file));
        }
    }

    /// Sends to every connected process but `except`.
    fn pass_on(&mut self, job: Name, message: &Message, except: Name) {
        let names: Vec<Name> =
            self.job(job).peers.keys().copied().filter(|name| *name != except).collect();
        for name in names {
            if let Some(token) = self.channel_to(job, name) {
                self.push(token, message, None);
            }
        }
    }

    pub(super) fn connected(&mut self, job: Name, name: Name, token: Token) {
        let peer = self.peer(job, name);
        peer.channels.push(token);
        // A job that meets at a known address may be joined again by a process that had left it.
        peer.gone.take_if(|how| matches!(how, Departure::Left | Departure::Missing(_)));
        for (message, file) in peer.backlog.take().into_iter().flatten() {
            self.push(token, &message, file);
        }
        self.keep_in_touch(job, name);
        self.changed = true;
    }

    pub(super) fn disconnected(
        &mut self,
        job: Name,
        name: Name,
        token: Token,
        how: Option<Departure>,
    ) {
        let peer = self.peer(job, name);
        peer.channels.retain(|open| *open != token);
        match how {
            Some(Departure::Left) if peer.channels.is_empty() => {
                self.mark_gone(job, name, Departure::Left);
            }
            Some(Departure::Left) => {}
            None => self.keep_in_touch(job, name),
            Some(how) => self.receive(job, name, Message::Vanished { process: name, how }, None),
        }
    }

    /// True if this is new. A dial that found nothing is a guess, which a witness overrides.
    fn mark_gone(&mut self, job: Name, name: Name, how: Departure) -> bool {
        let peer = self.peer(job, name);
        if !matches!(peer.gone, None | Some(Departure::Missing(_))) {
            return false;
        }
        (peer.gone, peer.backlog) = (Some(how.clone()), None);
        self.job(job).ranks.values().for_each(|rank_state| rank_state.process_gone(name, &how));
        self.leave_bootstraps(job, name, &how);
        self.changed = true;
        true
    }

    pub(super) fn dialed(
        &mut self,
        token: Token,
        hello: &Hello,
        data: Option<DataDial>,
        end: Result<Connection, Failure>,
    ) {
        let job = hello.job;
        if let Ok(Connection { endpoint: Endpoint::Tcp(winner), listener, .. }) = &end {
            self.peer(job, *listener)
                .address
                .addresses
                .sort_by_key(|address| *address != winner.ip());
        }
        match (hello.purpose, hello.listener, end) {
            (Purpose::Data, name, end) => {
                let Some((asker, done)) = data else { return };
                match (&end, name, &asker) {
                    (Ok(connection), ..) => self.poller.forget(&connection.socket),
                    (Err(Failure::Unreachable(why)), Some(name), Some(_)) => {
                        self.mark_gone(job, name, Departure::Unreachable(why.clone()));
                    }
                    (Err(Failure::Local(error)), _, Some(asker)) => {
                        asker.upgrade().inspect(|asker| asker.cannot_go_on(error.clone()));
                    }
                    _ => {}
                }
                let clear = |it: Connection| auth::Connection::clear(it.socket, [0; 32], true);
                done(end.map(clear).map_err(|failure| failure.to_string()));
            }
            (Purpose::Control, None, end) => {
                let host = end.map(|connection| self.adopt(job, connection));
                self.job(job).found.insert(token, host);
                self.changed = true;
            }
            (Purpose::Control, Some(_), Ok(connection)) => drop(self.adopt(job, connection)),
            (Purpose::Control, Some(name), Err(failure)) => {
                self.peer(job, name).backlog = None;
                match failure {
                    Failure::Local(error) => self.fail_for_want_of(&error, true),
                    _ if self.channel_to(job, name).is_some() => {}
                    Failure::Missing(why) => {
                        self.mark_gone(job, name, Departure::Missing(why));
                    }
                    Failure::Unreachable(why) | Failure::Refused(why) => {
                        self.mark_gone(job, name, Departure::Unreachable(why));
                    }
                }
            }
        }
    }

    fn adopt(
        &mut self,
        job: Name,
        Connection { socket, endpoint, listener, .. }: Connection,
    ) -> Name {
        if listener != self.address.name {
            self.open_channel(job, listener, socket, matches!(endpoint, Endpoint::Unix(_)), true);
        }
        listener
    }

    /// This process lacks a resource. Every init fails, and every communicator too, unless the
    /// connection was only one for asking after a peer.
    pub(super) fn fail_for_want_of(&mut self, error: &Error, control_only: bool) {
        for job in self.jobs.values_mut() {
            // The ranks of an init that is still being joined here hear through its bootstrap.
            let hears_later = |mail: &&mut Mail| job.admits && mail.bootstrap == INIT_BOOTSTRAP;
            for mail in job.mail.values_mut().filter(|mail| !hears_later(mail)) {
                mail.trouble = Some(error.clone());
            }
            for rank_state in
                job.ranks.values().filter(|rank_state| !control_only && rank_state.uses_tcp())
            {
                rank_state.cannot_go_on(error.clone());
            }
        }
        self.fail_hosted_bootstraps(error);
        self.changed = true;
    }

    pub(super) fn fail_everything(&mut self, error: &Error) {
        self.fail_for_want_of(error, true);
        let error = error.clone().with_fault(Fault::Broken, Vec::new());
        for (tag, job) in &self.jobs {
            let failed = |key: &(u64, usize)| Message::Failed {
                context: key.0,
                from_call: 0,
                error: error.clone(),
            };
            self.own_mail.extend(job.ranks.keys().map(|key| (*tag, failed(key))));
        }
    }

    pub(super) fn receive(
        &mut self,
        job: Name,
        from: Name,
        message: Message,
        memory: Option<Result<Arc<Mapping>>>,
    ) {
        let Some(here) = self.jobs.get_mut(&job) else { return };
        let ranks_of = |context: u64| {
            here.ranks.values().filter(move |rank_state| rank_state.context == context)
        };
        match message {
            Message::Probe { context, rank } => {
                let is_ours = |rank_state: &&Arc<RankState>| rank_state.rank_table.rank == rank;
                let departure =
                    ranks_of(context).find(is_ours).map_or(Some(Departure::Left), |rank_state| {
                        rank_state.status_block().departure()
                    });
                // A rank that is stopped is asked after at another that shares its memory.
                let status_block = ranks_of(context)
                    .filter(|rank_state| rank < rank_state.rank_table.members.len())
                    .find_map(|rank_state| rank_state.status_block_of(rank));
                let status = Message::Status {
                    context,
                    rank,
                    report: status_block.map(|status_block| status_block.report()),
                    departure,
                };
                // The asker may have missed the notice, if its neighbours had left.
                if let Some((from_call, error)) =
                    ranks_of(context).find_map(|rank_state| rank_state.failure())
                {
                    self.send(job, from, Message::Failed { context, from_call, error }, None);
                }
                self.send(job, from, status, None);
            }
            Message::Status { context, rank, report, departure } => {
                ranks_of(context).for_each(|rank_state| {
                    rank_state.reported(from, rank, report.clone(), departure.clone())
                });
                self.changed = true;
            }
            Message::Failed { context, from_call, ref error } => {
                if ranks_of(context)
                    .filter(|rank_state| rank_state.failed(from_call, error))
                    .count()
                    > 0
                {
                    self.pass_on(job, &message, from);
                }
            }
            Message::Revoked { context } => {
                if ranks_of(context).filter(|rank_state| rank_state.revoked()).count() > 0 {
                    self.pass_on(job, &message, from);
                }
            }
            Message::Claim { context, from, to, claim } => {
                if let Some(rank_state) = here.ranks.get(&(context, to)).cloned() {
                    rank_state.hear_claim(self, job, from, claim);
                }
            }
            Message::Conflict { context, to, conflict } => {
                if let Some(rank_state) = here.ranks.get(&(context, to)).cloned() {
                    rank_state.spread(self, job, conflict);
                }
            }
            Message::Vanished { process, ref how } => {
                if process != self.address.name && self.mark_gone(job, process, how.clone()) {
                    self.pass_on(job, &message, from);
                }
            }
            Message::Contribute { .. } | Message::Withdraw { .. } | Message::AskAbsent { .. } => {
                self.host_bootstrap(job, from, message);
            }
            Message::Outcome { .. }
            | Message::Absent { .. }
            | Message::Hosting { .. }
            | Message::Memory { .. } => {
                self.deliver(job, message, memory);
            }
            Message::Slab { context, from, to, slab, .. } => {
                if let (Some(rank_state), Some(Ok(mapping))) =
                    (here.ranks.get(&(context, to)), memory)
                {
                    rank_state.give_slab(from, slab, mapping);
                }
            }
            Message::Agree { .. } => self.hear_stance(job, from, message),
            Message::Ready | Message::Goodbye | Message::Retire => {}
        }
    }
}
