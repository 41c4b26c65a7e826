//! The control plane of one process: it routes each event to the state machines that it concerns.

use super::bootstrap::{BootstrapClient, BootstrapServer};
use super::group::Group;
use super::health::Health;
use super::output::{GroupId, Output};
use super::overlay::{Overlay, OverlayEvent};
use super::peers::{Event, Owner, Peers};
use super::status::{self, Observer, Queries};
use super::table::{Ranks, Table, list, widen};
use super::view::{Scope, View};
use crate::error::{Error, Fault};
use crate::wire::status::{QueryId, Round};
use crate::wire::{Departure, End, Gossip, Message, Name, Notice, Step, Word};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A silent host is named in a warning after this long.
const WARN_AFTER: Duration = Duration::from_secs(10);
/// While a host is silent, its time is checked this often.
const SILENCE_CHECK: Duration = Duration::from_millis(250);
const MOST_FINISHED: usize = 256;

/// A job whose first bootstrap this process is waiting to host.
#[derive(Clone, Copy)]
pub struct Admission {
    pub ticket: Name,
    pub host_timeout: Option<Duration>,
}

/// Give it the time, then tell [`peers`](Self::peers) what the sockets did, or make a call. Then
/// [`poll`](Self::poll) until that has nothing more, and come back by [`alarm`](Self::alarm).
pub struct Protocol {
    pub peers: Peers,
    pub queries: Queries,
    pub clients: BTreeMap<u64, BootstrapClient>,
    pub admissions: BTreeMap<Name, Admission>,
    servers: BTreeMap<Name, (BootstrapServer, Admission)>,
    overlays: BTreeMap<u64, Overlay>,
    groups: BTreeMap<GroupId, (View, Group)>,
    last_token: u64,
    /// The latest servers and clients that succeeded. A child may have missed their last word.
    finished: VecDeque<(Name, u64)>,
    /// The silent hosts that have been warned of.
    warned: BTreeSet<String>,
    /// The overlays that may have events for their communicators.
    touched: Vec<u64>,
    /// How often this process has lacked a resource for a connection, and the last reason.
    pub shortages: u64,
    shortage: Option<Error>,
}

impl Protocol {
    pub fn new(name: Name, now: Instant) -> Self {
        Self {
            peers: Peers::new(name, now),
            queries: Queries::default(),
            clients: BTreeMap::new(),
            admissions: BTreeMap::new(),
            servers: BTreeMap::new(),
            overlays: BTreeMap::new(),
            groups: BTreeMap::new(),
            last_token: 0,
            finished: VecDeque::new(),
            warned: BTreeSet::new(),
            touched: Vec::new(),
            shortages: 0,
            shortage: None,
        }
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.peers.alarm
    }

    pub fn poll(&mut self) -> Option<Output> {
        loop {
            if let Some(overlay) = self.touched.pop() {
                self.spread_events(overlay);
            } else if let Some(event) = self.peers.events.pop_front() {
                self.handle(event);
            } else {
                self.peers.tidy(false);
                let output = self.peers.outputs.pop_front();
                if let Some(Output::Closed(job)) = &output
                    && self.servers.get(job).is_some_and(|(server, _)| !server.admits())
                {
                    self.admissions.remove(job);
                }
                return output;
            }
        }
    }

    pub fn new_token(&mut self) -> u64 {
        self.last_token += 1;
        self.last_token
    }

    /// Starts to wait for the ranks of a job's init. The job may have had one here before.
    pub fn admit(&mut self, job: Name, admission: Admission) {
        if self.servers.get(&job).is_some_and(|(server, _)| server.is_over()) {
            self.servers.remove(&job);
        }
        self.finished.retain(|finished| *finished != (job, 0));
        self.admissions.insert(job, admission);
    }

    fn note_finished(&mut self, job: Name, token: u64) {
        self.finished.truncate(MOST_FINISHED - 1);
        self.finished.push_front((job, token));
    }

    pub fn close_client(&mut self, token: u64) {
        if let Some(client) = self.clients.remove(&token) {
            if client.failure.is_none() {
                self.note_finished(client.root.job, token);
            }
            client.close(&mut self.peers);
        }
    }

    /// Fails the ranks of a job that is being admitted, those that have yet to come too.
    pub fn cancel(&mut self, job: Name, error: Error) {
        if let Some(admission) = self.admissions.get(&job) {
            let (server, _) =
                self.servers.entry(job).or_insert_with(|| (BootstrapServer::new(job), *admission));
            server.fail(&mut self.peers, error);
        }
    }

    /// Whether this process hosts a bootstrap of the job that has ranks on other hosts.
    pub fn serves_other_hosts(&self, job: Name) -> bool {
        self.servers.get(&job).is_some_and(|(server, _)| server.spans_hosts())
    }

    /// Forgets the job's bootstrap and gives true, unless this process is still hosting it.
    pub fn close_job(&mut self, job: Name) -> bool {
        let is_serving = self.servers.get(&job).is_some_and(|(server, _)| !server.is_over());
        let is_done = !is_serving && !self.admissions.contains_key(&job);
        if is_done {
            self.servers.remove(&job);
        }
        is_done
    }

    /// Adds this process's `rank` of a table that a bootstrap has made, and dials its neighbours.
    pub fn open(
        &mut self,
        job: Name,
        context: u64,
        table: Arc<Table>,
        rank: u32,
        host_timeout: Option<Duration>,
    ) -> Option<GroupId> {
        let place = table.place_of(&self.peers.name)?;
        for client in self.clients.values_mut().filter(|it| it.root.communicator_job == job) {
            if let Some(place) = table.place_of(&client.root.address.name) {
                client.move_server(&table.at(place).address);
            }
        }
        let owner = Owner { job, number: context };
        let new = || Overlay::new(owner, table, place, host_timeout, &mut self.peers);
        let table = self.overlays.entry(context).or_insert_with(new).table.clone();
        let id = GroupId { overlay: context, context, rank };
        table.processes[table.place_of(&self.peers.name)? as usize]
            .contains(&rank)
            .then(|| self.insert(id, Ranks::all(table)))
    }

    /// Adds this process's `rank` of a communicator of some `ranks` of `parent`. Nothing is sent.
    pub fn split(
        &mut self,
        parent: GroupId,
        context: u64,
        ranks: impl Iterator<Item = u32>,
        rank: u32,
    ) -> GroupId {
        let ranks = self.groups[&parent].0.ranks.select(ranks);
        self.insert(GroupId { overlay: parent.overlay, context, rank }, ranks)
    }

    fn insert(&mut self, id: GroupId, ranks: Ranks) -> GroupId {
        let view = View {
            id,
            ranks,
            health: Health::default(),
            ended: BTreeMap::new(),
            status_blocks: None,
        };
        let is_new = self.groups.insert(id, (view, Group::default())).is_none();
        self.with(id, |group, scope| {
            *scope.overlay.contexts.entry(id.context).or_default() += usize::from(is_new);
            for (place, end) in scope.overlay.ended.clone() {
                scope.process_ended(place, &end);
            }
            for path in Vec::from_iter(scope.overlay.cuts.keys().copied()) {
                scope.path_changed(path);
            }
            for notice in Vec::from_iter(scope.overlay.notices(id.context).cloned()) {
                group.hear_notice(scope, &notice);
            }
        });
        id
    }

    /// Removes a rank. From now on, those who ask hear that it has left.
    pub fn leave(&mut self, id: GroupId) {
        let Some((_, overlay)) = self.groups.remove(&id).zip(self.overlays.get_mut(&id.overlay))
        else {
            return;
        };
        match overlay.contexts.get_mut(&id.context) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(overlay.contexts.remove(&id.context)),
        }
        if overlay.contexts.is_empty() {
            self.overlays.remove(&id.overlay).into_iter().for_each(|it| it.close(&mut self.peers));
        }
    }

    pub fn ranks(&self) -> Vec<GroupId> {
        self.groups.keys().copied().collect()
    }

    pub fn group(&self, id: GroupId) -> Option<&(View, Group)> {
        self.groups.get(&id)
    }

    /// The processes on this host that are in a job with this one, and its other neighbours.
    pub fn acquaintances(&self) -> BTreeSet<Name> {
        let near = self.overlays.values().flat_map(|Overlay { table, host, .. }| {
            table.hosts[host].iter().map(|place| table.at(*place).address.name)
        });
        near.chain(self.peers.held()).chain([self.peers.name]).collect()
    }

    /// Answers [`Output::Observe`].
    pub fn observe(&mut self, id: QueryId, round: Round, observer: &mut dyn Observer) {
        // All hear of a death, and it is told with the rank. Only neighbours hear of an exit.
        let left = self.overlays.values().flat_map(|overlay| {
            let left = overlay.ended.iter().filter(|(_, end)| end.how == Departure::Left);
            left.map(|(place, _)| overlay.table.at(*place).address.name)
        });
        let Self { queries, peers, groups, .. } = &*self;
        let known = status::Known { queries, peers, groups, left: left.collect() };
        if let Some((records, baseline)) = known.answer(id, round, observer) {
            self.queries.answer(&mut self.peers, id, round, records, baseline);
        }
    }

    /// Acts as a rank that has been added, and has not left.
    pub fn with<T>(&mut self, id: GroupId, action: impl FnOnce(&mut Group, &mut Scope) -> T) -> T {
        let (view, group) = self.groups.get_mut(&id).expect("the rank has not left");
        let overlay = self.overlays.get_mut(&id.overlay).expect("a rank keeps its overlay");
        let result = action(group, &mut Scope { view, overlay, peers: &mut self.peers });
        self.touched.extend((!overlay.events.is_empty()).then_some(id.overlay));
        result
    }

    fn ranks_in(&self, overlay: u64, context: Option<u64>) -> Vec<GroupId> {
        let first = GroupId { overlay, context: context.unwrap_or(0), rank: 0 };
        let last = GroupId { overlay, context: context.unwrap_or(u64::MAX), rank: u32::MAX };
        self.groups.range(first..=last).map(|(id, _)| *id).collect()
    }

    fn spread_events(&mut self, overlay: u64) {
        while let Some(event) = self.overlays.get_mut(&overlay).and_then(|it| it.events.pop_front())
        {
            let context =
                if let OverlayEvent::Notice(context, _) = &event { Some(*context) } else { None };
            for id in self.ranks_in(overlay, context) {
                self.with(id, |group, scope| {
                    match &event {
                        OverlayEvent::Ended(place, end) => scope.process_ended(*place, end),
                        OverlayEvent::Cut(path) => scope.path_changed(*path),
                        OverlayEvent::Notice(_, notice) => return group.hear_notice(scope, notice),
                    }
                    group.advance(scope);
                });
            }
        }
    }

    /// Acts on each overlay that has the process `name`, at its place there.
    fn overlays_with(&mut self, name: Name, mut action: impl FnMut(&mut Overlay, u32, &mut Peers)) {
        for (number, overlay) in &mut self.overlays {
            if let Some(place) = overlay.table.place_of(&name) {
                action(overlay, place, &mut self.peers);
                self.touched.extend((!overlay.events.is_empty()).then_some(*number));
            }
        }
    }

    fn handle(&mut self, event: Event) {
        let peers = &mut self.peers;
        match event {
            Event::Message(from, message) => self.receive(from, message),
            Event::Connected { peer, is_lossy } => {
                self.queries.connected(peer);
                if is_lossy {
                    self.servers.values().for_each(|(server, _)| server.repeat(peers, peer));
                    self.clients.values().for_each(|client| client.repeat(peers, peer));
                }
                self.overlays_with(peer, |overlay, place, peers| overlay.connected(place, peers));
            }
            Event::Gone { peer, job, how } => {
                let concerns = |own: Name| job.is_none_or(|job| job == own);
                for (_, (server, _)) in self.servers.iter_mut().filter(|(job, _)| concerns(**job)) {
                    server.lose(peers, peer, &how);
                }
                for client in self.clients.values_mut().filter(|client| concerns(client.root.job)) {
                    client.lose(peers, peer, &how);
                }
                self.overlays_with(peer, |overlay, place, peers| {
                    if concerns(overlay.owner.job) {
                        overlay.saw_go(place, &how, peers);
                    }
                });
            }
            Event::Silent(peer) => {
                self.overlays_with(peer, |overlay, place, _| overlay.fell_silent(place));
                self.check_silence(peer);
            }
            Event::Shortage(error) => self.run_short(&error),
        }
    }

    fn receive(&mut self, from: Name, message: Message) {
        let peers = &mut self.peers;
        match message {
            Message::Bootstrap { job, from: token, to, step } => {
                let answer = |step| Message::Bootstrap { job, from: to, to: token, step };
                if let (Step::Join { ticket, .. }, 0) = (&step, to) {
                    match self.admissions.get(&job) {
                        Some(admission) if admission.ticket == *ticket => {
                            self.servers
                                .entry(job)
                                .or_insert_with(|| (BootstrapServer::new(job), *admission));
                            peers.outputs.push_back(Output::Joined(job));
                        }
                        _ if self.servers.get(&job).is_some_and(|it| it.1.ticket == *ticket) => {}
                        // A moment later, its dial would have failed in the same way.
                        _ if from != peers.name => {
                            let text = "the process that made the unique id no longer waits for \
                                        it; an id serves one init, while its maker lives";
                            let error = Error::remote(text).with_fault(Fault::Left, Vec::new());
                            return peers.reply(from, answer(Step::Abort(error)));
                        }
                        _ => return peers.reply(from, answer(BootstrapServer::refusal(None))),
                    }
                }
                if let Step::Up { round, is_last: true, .. } = step
                    && self.finished.contains(&(job, to))
                {
                    let (parts, tree) = Default::default();
                    return peers.reply(from, answer(Step::Down { round, parts, tree }));
                }
                match (self.servers.get_mut(&job), self.clients.get_mut(&to)) {
                    (Some((server, _)), _) if to == 0 && !server.is_over() => {
                        server.hear(peers, (from, token), step);
                        if server.has_succeeded() {
                            self.note_finished(job, to);
                        }
                    }
                    (Some((server, _)), _) if to == 0 => server.hear(peers, (from, token), step),
                    (_, Some(client)) if client.root.job == job => {
                        client.hear(peers, (from, token), step)
                    }
                    _ if matches!(step, Step::Attach(..) | Step::Up { .. } | Step::Down { .. }) => {
                        peers.reply(from, answer(Step::Unknown))
                    }
                    _ => {}
                }
            }
            Message::Gossip { overlay: number, gossip } => match self.overlays.get_mut(&number) {
                Some(overlay) => {
                    if let Some(place) = overlay.table.place_of(&from) {
                        overlay.hear(gossip, Some(place), peers);
                        self.touched.push(number);
                    }
                }
                None if gossip == Gossip::Synced => {
                    peers.reply(
                        from,
                        Message::Gossip { overlay: number, gossip: Gossip::Left(false) },
                    );
                }
                None => {}
            },
            Message::Rank { overlay, context, from: rank, to, word } => {
                let id = GroupId { overlay, context, rank: to };
                match self.groups.get(&id) {
                    Some((View { ranks, .. }, _))
                        if rank < ranks.size() && ranks.member(rank).address.name == from =>
                    {
                        self.with(id, |group, scope| group.hear(scope, rank, word));
                    }
                    None if matches!(word, Word::Probe(_) | Word::Agree(..)) => {
                        let is_certain = self
                            .overlays
                            .get(&overlay)
                            .is_some_and(|it| !it.divided.contains(&context));
                        let word = Word::Gone(End { how: Departure::Left, is_certain });
                        peers.reply(
                            from,
                            Message::Rank { overlay, context, from: to, to: rank, word },
                        );
                    }
                    _ => {}
                }
            }
            Message::File { label, file } => {
                peers.outputs.push_back(Output::File(from, label, file))
            }
            Message::Query(id, query) => self.queries.hear(peers, from, id, query),
            Message::Ready | Message::Goodbye | Message::Retire => {}
        }
    }

    /// This process lacks a resource for a connection. Every bootstrap that it is in fails.
    pub fn run_short(&mut self, error: &Error) {
        for (job, admission) in &self.admissions {
            // The id of a rank that is waiting here, unlike one that may never be used.
            if self.clients.values().any(|client| client.root.job == *job) {
                self.servers
                    .entry(*job)
                    .or_insert_with(|| (BootstrapServer::new(*job), *admission));
            }
        }
        self.servers.values_mut().for_each(|(server, _)| server.run_short(&mut self.peers, error));
        (self.shortages, self.shortage) = (self.shortages + 1, Some(error.clone()));
    }

    pub fn shortage_since(&self, shortages: u64) -> Option<Error> {
        self.shortage.clone().filter(|_| self.shortages > shortages)
    }

    /// After a panic: fails all that is going on.
    pub fn fail_everything(&mut self, error: &Error) {
        self.run_short(error);
        let error = error.clone().with_fault(Fault::Broken, Vec::new());
        for id in self.ranks() {
            self.with(id, |_, scope| scope.publish(Notice::Failed(0, error.clone())));
        }
    }

    /// Warns of the host of a silent process, and gives it up, when it is time.
    fn check_silence(&mut self, name: Name) {
        let Some(silence) = self.peers.silent.get(&name).cloned() else { return };
        let (peers, mut who) = (&mut self.peers, None);
        let waited = peers.now.duration_since(silence.since);
        peers.set_alarm(peers.now + SILENCE_CHECK);
        let how = Departure::Unreachable(silence.why.clone());
        let is_over =
            |limit: Option<Duration>| silence.has_no_route || limit.is_some_and(|it| waited >= it);
        for (server, _) in self.servers.values_mut().filter(|it| is_over(it.1.host_timeout)) {
            server.lose(peers, name, &how);
        }
        for client in self.clients.values_mut().filter(|client| is_over(client.host_timeout)) {
            client.lose(peers, name, &how);
        }
        self.overlays_with(name, |overlay, place, peers| {
            overlay.consider_giving_up(place, &silence, None, overlay.host_timeout, peers);
            if waited >= WARN_AFTER && who.is_none() {
                let member = overlay.table.at(place);
                let ranks = Ranks::all(overlay.table.clone()).of_host(member.network);
                who = Some(format!("host {} ({})", member.host, list(&widen(&ranks))));
            }
        });
        let timed = self.groups.iter().filter_map(|(id, (_, group))| Some((*id, group.timeout?)));
        for (id, timeout) in Vec::from_iter(timed.filter(|(_, timeout)| waited >= *timeout)) {
            self.with(id, |_, Scope { view, overlay, peers }| {
                let place = overlay.table.place_of(&name);
                if let Some(place) = place.filter(|place| !view.ranks.of_process(*place).is_empty())
                {
                    overlay.consider_giving_up(
                        place,
                        &silence,
                        Some(id.context),
                        Some(timeout),
                        peers,
                    );
                }
            });
        }
        let who = who.unwrap_or_else(|| "a host of this init".into());
        if waited >= WARN_AFTER && self.warned.insert(who.clone()) {
            let (seconds, why) = (waited.as_secs(), &silence.why);
            let text = format!(
                "{who} has been silent for {seconds} s ({why}); it is waited for until COLLRS_HOST_TIMEOUT has passed"
            );
            self.peers.outputs.push_back(Output::Warning(text));
        }
    }

    /// Runs the timers, if the alarm is due.
    pub fn handle_timeout(&mut self) {
        let peers = &mut self.peers;
        let now = peers.now;
        if peers.alarm.take_if(|alarm| *alarm <= now).is_none() {
            return;
        }
        self.servers.values_mut().for_each(|(server, _)| server.handle_timeout(peers));
        self.clients.values_mut().for_each(|client| client.handle_timeout(peers));
        self.overlays.values_mut().for_each(|overlay| overlay.handle_timeout(peers));
        self.queries.handle_timeout(peers);
        if peers.silent.is_empty() {
            self.warned.clear();
        }
        for name in Vec::from_iter(peers.silent.keys().copied()) {
            self.check_silence(name);
        }
        self.peers.tidy(true);
    }

    /// Whether nothing is left of any job.
    #[cfg(any(test, fuzzing))]
    pub fn is_empty(&self) -> bool {
        self.clients.is_empty()
            && self.admissions.is_empty()
            && self.servers.is_empty()
            && self.overlays.is_empty()
            && self.groups.is_empty()
            && self.peers.is_empty()
    }
}
