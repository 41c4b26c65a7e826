//! Membership: the processes of one bootstrap watch each other, and spread what they find.
//!
//! They stand in a circle, and each stays connected to those a few fixed steps away, passing over any
//! that have gone. Events flood along those connections. All of it is kept, and said again on each new
//! connection, so it reaches every process that has a path to its source, after an outage too.
//! Communicators that are split from the bootstrap's use its overlay, and cost nothing here.

use super::peers::{Owner, Peers, Silence, Target};
use super::table::Table;
use crate::wire::{Cut, CutState, Departure, End, Gossip, Intent, Message, Name, Notice, Path};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The distances to a process's neighbours. An event takes a few hops for each.
const STEPS: [usize; 7] = [1, 2, 4, 16, 128, 1024, 8192];
/// The processes of a job tend to leave together, so one that has left is not replaced at once.
const REPAIR_DELAY: Duration = Duration::from_millis(250);
/// Beyond this many notices, those of communicators with no rank here are kept only this long. So
/// are those that a waiting rank repeats, or is told when it asks.
const MOST_NOTICES: usize = 1024;
const NOTICE_LIFE: Duration = Duration::from_secs(30);
/// A host is not given up sooner than this after its silence was noticed. By then it has noticed too,
/// and takes no later end of a process here for certain.
const LEAST_WAIT: Duration = Duration::from_secs(2);

/// What a notice is about. A second one about the same adds nothing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Failure,
    Revoke,
    Attempt(u64),
    Intent(Intent),
    Wait(Intent, Intent),
    Conflict(Option<Intent>),
}

fn subject(notice: &Notice) -> Subject {
    match notice {
        Notice::Failed(..) => Subject::Failure,
        Notice::Revoked => Subject::Revoke,
        Notice::Withdrawn(attempt, _) => Subject::Attempt(*attempt),
        Notice::Intent(intent, _) => Subject::Intent(*intent),
        Notice::Waits { waiting, on, .. } => Subject::Wait(*waiting, *on),
        Notice::Conflict(intents, _) => Subject::Conflict(intents.first().copied()),
    }
}

/// What the overlay's communicators have yet to be told.
pub enum OverlayEvent {
    Ended(u32, End),
    Cut(Path),
    Notice(u64, Notice),
}

pub struct Overlay {
    pub owner: Owner,
    pub table: Arc<Table>,
    pub host: usize,
    pub host_timeout: Option<Duration>,
    /// The processes that have gone, by place.
    pub ended: BTreeMap<u32, End>,
    pub cuts: BTreeMap<Path, Cut>,
    pub cuts_changed: Option<Instant>,
    pub divided: BTreeSet<u64>,
    pub events: VecDeque<OverlayEvent>,
    /// How many ranks of each communicator this process has.
    pub contexts: BTreeMap<u64, usize>,
    /// Whether every process is known to have opened this overlay.
    pub is_established: bool,
    place: u32,
    /// The neighbours, and whether it is this process that dials each.
    neighbours: BTreeMap<u32, bool>,
    repair_at: Option<Instant>,
    /// The processes whose present connection has brought all that they know.
    in_touch: BTreeSet<u32>,
    /// Those that fell silent, and have not been in touch since.
    out_of_touch: BTreeSet<u32>,
    /// The paths that this process gave up, each with the process that it goes on dialing.
    given_up: BTreeMap<Path, u32>,
    notices: BTreeMap<(u64, Subject), (Instant, Notice)>,
}

impl Overlay {
    pub fn new(
        owner: Owner,
        table: Arc<Table>,
        place: u32,
        host_timeout: Option<Duration>,
        peers: &mut Peers,
    ) -> Self {
        let mut overlay = Self {
            owner,
            host: table.at(place).network,
            table,
            host_timeout,
            ended: BTreeMap::new(),
            cuts: BTreeMap::new(),
            cuts_changed: None,
            divided: BTreeSet::new(),
            events: VecDeque::new(),
            contexts: BTreeMap::new(),
            is_established: false,
            place,
            neighbours: BTreeMap::new(),
            repair_at: None,
            in_touch: BTreeSet::new(),
            out_of_touch: BTreeSet::new(),
            given_up: BTreeMap::new(),
            notices: BTreeMap::new(),
        };
        overlay.choose_neighbours(peers);
        overlay
    }

    pub fn target(&self, place: u32) -> Target<'_> {
        let member = self.table.at(place);
        let is_near = Some(member.network == self.host);
        Target { address: &member.address, is_near, owner: self.owner }
    }

    fn name(&self, place: u32) -> Name {
        self.table.at(place).address.name
    }

    fn choose_neighbours(&mut self, peers: &mut Peers) {
        let (count, own) = (self.table.processes.len(), self.place as usize);
        let is_here = |place: &u32| !self.ended.contains_key(place);
        let mut chosen = BTreeMap::new();
        for (dials, sign) in [(false, count - 1), (true, 1)] {
            for step in STEPS.into_iter().filter(|step| *step < count) {
                let mut places = (step..count).map(|step| ((own + step * sign) % count) as u32);
                chosen.extend(places.find(is_here).map(|place| (place, dials)));
            }
        }
        // The next process on this host is watched by the kernel too.
        let here = &self.table.hosts[&self.host];
        let index = here.partition_point(|place| *place < self.place);
        let mut others = here[index + 1..].iter().chain(&here[..index]).copied().filter(is_here);
        let (previous, next) = (others.clone().next_back(), others.next());
        previous.into_iter().for_each(|place| _ = chosen.entry(place).or_insert(false));
        chosen.extend(next.map(|place| (place, true)));
        for (place, dials) in &chosen {
            peers.hold(self.target(*place), *dials);
        }
        next.into_iter().for_each(|place| peers.watch_process(self.name(place)));
        self.neighbours = chosen;
    }

    /// The neighbours that this process dials, and has yet to reach.
    pub fn unreached<'a>(&'a self, peers: &'a Peers) -> impl Iterator<Item = u32> + 'a {
        let dialed = self.neighbours.iter().filter(|(_, dials)| **dials).map(|(place, _)| *place);
        dialed.filter(|place| !peers.is_connected(&self.name(*place)))
    }

    fn message(&self, gossip: Gossip) -> Message {
        Message::Gossip { overlay: self.owner.number, gossip }
    }

    fn flood(&self, gossip: &Gossip, source: Option<Name>, peers: &mut Peers) {
        for name in peers.connected() {
            if Some(name) != source && self.table.place_of(&name).is_some() {
                peers.reply(name, self.message(gossip.clone()));
            }
        }
    }

    /// Tells a process all that this one knows.
    fn sync(&self, name: Name, peers: &mut Peers) {
        let divided = self.divided.iter().map(|context| Gossip::Divided(*context));
        let notices = self.notices.iter().map(|(key, (_, it))| Gossip::Notice(key.0, it.clone()));
        let dead = self.ended.iter().filter(|(_, end)| end.how == Departure::Died);
        let dead = dead.map(|(&process, end)| Gossip::Died { process, is_certain: end.is_certain });
        let cuts = self.cuts.iter().map(|(path, cut)| Gossip::Cut(*path, cut.clone()));
        let synced = self.is_established.then_some(Gossip::Synced);
        for gossip in divided.chain(notices).chain(dead).chain(cuts).chain(synced) {
            peers.reply(name, self.message(gossip));
        }
    }

    pub fn establish(&mut self, peers: &mut Peers) {
        if !std::mem::replace(&mut self.is_established, true) {
            for name in peers.connected() {
                self.table.place_of(&name).into_iter().for_each(|_| self.sync(name, peers));
            }
        }
    }

    pub fn close(self, peers: &mut Peers) {
        if self.is_established {
            self.flood(&Gossip::Left(true), None, peers);
        }
        peers.forget(self.owner);
    }

    pub fn connected(&mut self, place: u32, peers: &mut Peers) {
        self.in_touch.remove(&place);
        self.sync(self.name(place), peers);
        self.restore(place, peers);
    }

    pub fn fell_silent(&mut self, place: u32) {
        self.in_touch.remove(&place);
        if !self.ended.contains_key(&place) {
            self.out_of_touch.insert(place);
        }
    }

    /// This process has seen another go.
    pub fn saw_go(&mut self, place: u32, how: &Departure, peers: &mut Peers) {
        let is_certain = self.in_touch.contains(&place) && !matches!(how, Departure::Missing(_));
        self.restore(place, peers);
        match how {
            Departure::Died => self.hear(Gossip::Died { process: place, is_certain }, None, peers),
            _ => _ = self.end(place, End { how: how.clone(), is_certain }, peers),
        }
    }

    /// True if this is new. A dial that found nothing is a guess, which a witness overrides.
    fn end(&mut self, place: u32, mut end: End, peers: &mut Peers) -> bool {
        match self.ended.get(&place) {
            _ if place == self.place || place as usize >= self.table.processes.len() => {
                return false;
            }
            Some(End { how: Departure::Missing(_), .. })
                if !matches!(end.how, Departure::Missing(_)) => {}
            Some(old) if end.is_certain && !old.is_certain => end.how = old.how.clone(),
            Some(_) => return false,
            None => {}
        }
        if self.neighbours.contains_key(&place) {
            let delay = if end.how == Departure::Died { Duration::ZERO } else { REPAIR_DELAY };
            peers.set_alarm(*self.repair_at.get_or_insert(peers.now + delay));
        }
        self.ended.insert(place, end.clone());
        self.events.push_back(OverlayEvent::Ended(place, end));
        peers.release(self.owner, self.name(place));
        true
    }

    /// Takes in what a process says, or with no `source` what this one has found, and passes it on.
    pub fn hear(&mut self, gossip: Gossip, source: Option<u32>, peers: &mut Peers) {
        let is_new = match (&gossip, source) {
            (Gossip::Synced, Some(source)) => {
                self.in_touch.insert(source);
                self.out_of_touch.remove(&source);
                return self.establish(peers);
            }
            (&Gossip::Left(is_certain), Some(source)) => {
                self.end(source, End { how: Departure::Left, is_certain }, peers);
                false
            }
            (Gossip::Synced | Gossip::Left(_), None) => false,
            (&Gossip::Died { process, is_certain }, _) => {
                self.end(process, End { how: Departure::Died, is_certain }, peers)
            }
            (Gossip::Divided(context), _) => self.divided.insert(*context),
            (Gossip::Cut(path, cut), _) => {
                if path.to == self.host && cut.state == CutState::Reported {
                    let confirmed = Cut { state: CutState::Confirmed, ..cut.clone() };
                    return self.hear(Gossip::Cut(*path, confirmed), None, peers);
                }
                self.note_cut(*path, cut, peers.now)
            }
            (Gossip::Notice(context, notice), _) => self.note(*context, notice, peers.now),
        };
        if is_new {
            self.flood(&gossip, source.map(|place| self.name(place)), peers);
        }
    }

    fn note_cut(&mut self, path: Path, cut: &Cut, now: Instant) -> bool {
        let is_later = |old: &Cut| (cut.number, cut.state) > (old.number, old.state);
        let is_path = [path.from, path.to].iter().all(|host| self.table.hosts.contains_key(host));
        let is_new = is_path && path.from != path.to && self.cuts.get(&path).is_none_or(is_later);
        if is_new {
            self.cuts.insert(path, cut.clone());
            self.cuts_changed = Some(now);
            self.events.push_back(OverlayEvent::Cut(path));
        }
        is_new
    }

    fn note(&mut self, context: u64, notice: &Notice, now: Instant) -> bool {
        let key = (context, subject(notice));
        match (self.notices.get_mut(&key), notice) {
            // The first reason stands.
            (Some((_, Notice::Failed(known, _))), Notice::Failed(call, _)) if call < known => {
                *known = *call;
            }
            (Some(_), _) => return false,
            (None, _) => {
                if self.notices.len() >= MOST_NOTICES {
                    let contexts = &self.contexts;
                    self.notices.retain(|key, (at, _)| {
                        let lasts = matches!(
                            key.1,
                            Subject::Failure | Subject::Revoke | Subject::Conflict(_)
                        );
                        now < *at + NOTICE_LIFE || (lasts && contexts.contains_key(&key.0))
                    });
                }
                // One that is not kept is not passed on, or it could circle for ever.
                if self.notices.len() >= MOST_NOTICES && !self.contexts.contains_key(&context) {
                    return false;
                }
                self.notices.insert(key, (now, notice.clone()));
            }
        }
        self.events.push_back(OverlayEvent::Notice(context, notice.clone()));
        true
    }

    pub fn notices(&self, context: u64) -> impl Iterator<Item = &Notice> {
        let from = self.notices.range((context, Subject::Failure)..);
        from.take_while(move |(key, _)| key.0 == context).map(|(_, entry)| &entry.1)
    }

    /// The paths that are cut for the communicator with `context`.
    pub fn cuts(&self, context: u64) -> impl Iterator<Item = (&Path, &Cut)> + Clone {
        self.cuts.iter().filter(move |(path, cut)| {
            cut.state != CutState::Restored && path.context.is_none_or(|own| own == context)
        })
    }

    /// Whether ranks of that communicator may have gone on without this process hearing of it.
    pub fn has_doubt(&self, context: u64) -> bool {
        !self.out_of_touch.is_empty()
            || self.divided.contains(&context)
            || self.cuts(context).next().is_some()
    }

    /// Gives up on the host of a silent process if `limit` has passed, or if another host has.
    pub fn consider_giving_up(
        &mut self,
        place: u32,
        silence: &Silence,
        context: Option<u64>,
        limit: Option<Duration>,
        peers: &mut Peers,
    ) {
        let path = Path { context, from: self.host, to: self.table.at(place).network };
        let is_cut = |cut: &Cut| cut.state != CutState::Restored;
        let mut others =
            self.cuts.iter().filter(|(other, cut)| other.context == context && is_cut(cut));
        let is_over = limit.is_some_and(|limit| peers.now.duration_since(silence.since) >= limit)
            || others.any(|(other, _)| other.to == path.to);
        let is_hopeless = silence.has_no_route && !self.is_established;
        let old = self.cuts.get(&path);
        if (is_hopeless || (is_over && peers.now >= silence.noticed + LEAST_WAIT))
            && !old.is_some_and(is_cut)
            && !self.ended.contains_key(&place)
        {
            let number = old.map_or(0, |old| old.number.saturating_add(1));
            let cut = Cut { number, state: CutState::Reported, why: silence.why.clone() };
            self.given_up.insert(path, place);
            peers.hold(self.target(place), false);
            self.hear(Gossip::Cut(path, cut), None, peers);
        }
    }

    /// The host of the process at `place` has answered.
    fn restore(&mut self, place: u32, peers: &mut Peers) {
        let paths = self.given_up.iter().filter(|(_, dialed)| **dialed == place);
        for path in Vec::from_iter(paths.map(|(path, _)| *path)) {
            self.given_up.remove(&path);
            if let Some(cut) = self.cuts.get(&path) {
                let restored = Cut { state: CutState::Restored, ..cut.clone() };
                self.hear(Gossip::Cut(path, restored), None, peers);
            }
        }
    }

    pub fn handle_timeout(&mut self, peers: &mut Peers) {
        match self.repair_at {
            Some(at) if at > peers.now => peers.set_alarm(at),
            Some(_) => {
                self.repair_at = None;
                self.choose_neighbours(peers);
            }
            None => {}
        }
    }
}
