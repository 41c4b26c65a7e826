//! The bootstrap server: it checks each arrival, gives it a parent, and ends each round.

use super::children::{Children, ClientId, SERVER, id_of};
use crate::control::protocol::output::Output;
use crate::control::protocol::peers::{Owner, Peers};
use crate::error::{Error, Fault, Result};
use crate::wire::{Client, Departure, MOST_RANKS, Name, Parts, Step};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const FAN_OUT: usize = 8;
/// When ranks disagree, those that are about to come get this long to come and hear of it.
const STRAGGLER_GRACE: Duration = Duration::from_secs(2);

pub struct BootstrapServer {
    children: Children,
    /// The size, and the rank that first gave it.
    size: Option<(u32, u32)>,
    largest_size: u32,
    parts: BTreeMap<u32, Parts>,
    /// Each arrival, and its parent.
    arrivals: BTreeMap<ClientId, (Client, Option<Client>)>,
    /// The first client of each process, in order of arrival: on other hosts, and on this one. Each
    /// list makes a tree, since a process here need not listen for those of other hosts.
    trees: [Vec<ClientId>; 2],
    /// A rank of this process.
    host_rank: Option<u32>,
    failure: Option<Error>,
    /// When to announce the failure, if that has yet to be done.
    announce_at: Option<Instant>,
    /// This process is out of descriptors. Ranks hear so as they come, and leave room for the next.
    overflows: bool,
    is_over: bool,
}

impl BootstrapServer {
    pub fn new(job: Name) -> Self {
        Self {
            children: Children::new(Owner { job, number: SERVER }),
            size: None,
            largest_size: 0,
            parts: BTreeMap::new(),
            arrivals: BTreeMap::new(),
            trees: Default::default(),
            host_rank: None,
            failure: None,
            announce_at: None,
            overflows: false,
            is_over: false,
        }
    }

    pub fn is_over(&self) -> bool {
        self.is_over
    }

    pub fn has_succeeded(&self) -> bool {
        self.is_over && self.failure.is_none()
    }

    pub fn spans_hosts(&self) -> bool {
        !self.trees[0].is_empty()
    }

    pub fn admits(&self) -> bool {
        !self.is_over && self.children.round == 0
    }

    /// The answer to a rank that comes too late.
    pub fn refusal(server: Option<&Self>) -> Step {
        let text = "the unique id (commId) has been used; make one for each communicator";
        let used = || Error::usage(text).with_fault(Fault::Left, Vec::new());
        Step::Abort(server.and_then(|server| server.failure.clone()).unwrap_or_else(used))
    }

    pub fn hear(&mut self, peers: &mut Peers, from: ClientId, step: Step) {
        let is_open = !self.is_over && !self.overflows;
        match step {
            Step::Join { client, is_near, size, part, .. }
                if id_of(&client) == from && !self.is_over =>
            {
                self.join(peers, client, is_near, size, part);
            }
            Step::Abort(error) if is_open && self.arrivals.contains_key(&from) => {
                self.fail(peers, error);
                peers.reply(from.0, self.children.message(from.1, Self::refusal(Some(self))));
            }
            Step::Up { round, is_last, parts } if is_open && round > 0 => {
                self.children.hear_up(&from, round, parts);
                if let Some(parts) = self.children.parts().filter(|_| round == self.children.round)
                {
                    let (parts, tree) = (Parts::concat(parts), Parts::default());
                    self.children.end_round(peers, Step::Down { round, parts, tree });
                    if is_last {
                        self.close(peers);
                    }
                }
            }
            Step::AskAbsent if is_open => {
                let everyone = 0..self.size.map_or(0, |(size, _)| size);
                let absent = match self.children.round {
                    0 => everyone.filter(|rank| !self.parts.contains_key(rank)).collect(),
                    _ => self.children.absent(),
                };
                self.children.note_question(&from);
                self.children.answer(peers, &absent);
            }
            Step::Join { .. } | Step::Abort(_)
                if self.failure.is_some() || matches!(step, Step::Join { .. }) =>
            {
                peers.reply(from.0, self.children.message(from.1, Self::refusal(Some(self))));
            }
            Step::Unknown if self.children.contains(&from) => {
                self.lose(peers, from.0, &Departure::Left)
            }
            Step::Up { .. } => peers.reply(from.0, self.children.message(from.1, Step::Unknown)),
            _ => {}
        }
    }

    fn join(
        &mut self,
        peers: &mut Peers,
        client: Client,
        is_near: bool,
        size: u32,
        part: Result<Parts>,
    ) {
        let (id, rank) = (id_of(&client), client.rank);
        let is_new = !self.arrivals.contains_key(&id);
        if is_new && self.children.round > 0 {
            return peers.reply(id.0, self.children.message(id.1, Self::refusal(None)));
        }
        if is_new {
            let parent = self.place(id, is_near, peers.name);
            if parent.is_none() {
                self.children.add(peers, client.clone());
            }
            self.arrivals.insert(id, (client, parent));
        }
        let parent = self.arrivals[&id].1.clone();
        let is_child = parent.is_none();
        peers.reply(id.0, self.children.message(id.1, Step::Placed(parent)));
        match self.host_rank {
            None if id.0 == peers.name => {
                self.children.tell(peers, &Step::Host(*self.host_rank.insert(rank)))
            }
            Some(host) if is_child => {
                peers.reply(id.0, self.children.message(id.1, Step::Host(host)))
            }
            _ => {}
        }
        if !is_new {
            return self.children.repeat(peers, id.0);
        }
        self.largest_size = self.largest_size.max(size);
        match self.failure.clone().map_or(part, Err).and_then(|part| self.add(rank, size, part)) {
            Ok(()) if self.parts.len() < size as usize => {}
            Ok(()) => {
                let parts = Parts::concat(std::mem::take(&mut self.parts).values());
                let placed = self
                    .arrivals
                    .values()
                    .filter_map(|(client, parent)| Some((parent.as_ref()?.rank, client)));
                self.children
                    .end_round(peers, Step::Down { round: 0, parts, tree: Parts::of(placed) });
                peers.outputs.push_back(Output::Closed(self.children.owner.job));
            }
            Err(error) if self.arrivals.len() < self.largest_size as usize => {
                self.failure = Some(error);
                peers.set_alarm(*self.announce_at.get_or_insert(peers.now + STRAGGLER_GRACE));
                if self.overflows {
                    self.turn_away(peers);
                }
            }
            Err(error) => self.fail(peers, error),
        }
    }

    /// Chooses a parent, unless it is this server.
    fn place(&mut self, id: ClientId, is_near: bool, own: Name) -> Option<Client> {
        if id.0 == own || self.overflows {
            return None;
        }
        if let Some((_, (sibling, _))) = self.arrivals.range((id.0, 0)..=(id.0, u64::MAX)).next() {
            return Some(sibling.clone());
        }
        let tree = &mut self.trees[usize::from(is_near)];
        tree.push(id);
        let parent = ((tree.len() - 1) / FAN_OUT).checked_sub(1)?;
        Some(self.arrivals[&tree[parent]].0.clone())
    }

    fn add(&mut self, rank: u32, size: u32, part: Parts) -> Result<()> {
        let mismatch = |text, ranks: &[u32]| {
            let ranks = ranks.iter().map(|rank| *rank as usize).collect();
            Err(Error::usage(text).with_fault(Fault::Mismatch, ranks))
        };
        if rank >= size || size as usize > MOST_RANKS {
            return mismatch(format!("rank {rank} gave a world size of {size}"), &[rank]);
        }
        let (agreed, first) = *self.size.get_or_insert((size, rank));
        if size != agreed {
            let text =
                format!("rank {rank} gave a world size of {size}, and rank {first} gave {agreed}");
            return mismatch(text, &[first, rank]);
        }
        if self.parts.insert(rank, part).is_some() {
            return mismatch(
                format!("rank {rank} joined twice; every rank needs a number of its own"),
                &[rank],
            );
        }
        Ok(())
    }

    /// The first error stands. The server stays, to tell those who come later.
    pub fn fail(&mut self, peers: &mut Peers, error: Error) {
        if !self.is_over {
            let error = self.failure.get_or_insert(error).clone();
            self.children.tell(peers, &Step::Abort(error));
            self.close(peers);
        }
    }

    fn close(&mut self, peers: &mut Peers) {
        let owner = self.children.owner;
        *self = Self { failure: self.failure.take(), is_over: true, ..Self::new(owner.job) };
        peers.forget(owner);
        // The port must be free before a rank hears of the end, and starts another init there.
        peers.outputs.push_front(Output::Closed(owner.job));
    }

    pub fn run_short(&mut self, peers: &mut Peers, error: &Error) {
        let error = error.clone().context("the process that hosts the init");
        if self.children.round > 0 {
            self.fail(peers, error);
        } else if !self.is_over && !std::mem::replace(&mut self.overflows, true) {
            self.failure.get_or_insert(error);
            self.turn_away(peers);
        }
    }

    /// Tells the other processes. This one's ranks hear last: it must live until stragglers have come.
    fn turn_away(&mut self, peers: &mut Peers) {
        peers.set_alarm(*self.announce_at.insert(peers.now + STRAGGLER_GRACE));
        self.children.dismiss(peers, &Self::refusal(Some(self)));
    }

    pub fn repeat(&self, peers: &mut Peers, process: Name) {
        self.children.repeat(peers, process);
    }

    pub fn lose(&mut self, peers: &mut Peers, process: Name, how: &Departure) {
        self.children.lost(process, how).into_iter().for_each(|error| self.fail(peers, error));
    }

    pub fn handle_timeout(&mut self, peers: &mut Peers) {
        match (self.announce_at, self.failure.clone()) {
            (Some(at), Some(error)) if at <= peers.now => self.fail(peers, error),
            (at, _) => at.into_iter().for_each(|at| peers.set_alarm(at)),
        }
    }
}
