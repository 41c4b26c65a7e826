//! What the server and a client have in common: their children in the tree.

use crate::control::protocol::peers::{Owner, Peers, Target};
use crate::control::protocol::table::list;
use crate::error::Error;
use crate::wire::{Client, Departure, Message, Name, Parts, Step};
use std::collections::BTreeMap;

pub const SERVER: u64 = 0;

/// A client's process and token.
pub type ClientId = (Name, u64);

pub fn id_of(client: &Client) -> ClientId {
    (client.address.name, client.token)
}

pub fn departure(ranks: Vec<usize>, how: &Departure) -> Error {
    Error::remote(format!("{} {how}", list(&ranks))).with_fault(how.fault(), ranks)
}

struct Child {
    client: Client,
    /// Its subtree's parts of the current round.
    parts: Option<Parts>,
    asks_absent: bool,
}

pub struct Children {
    /// The job, and the token of their parent.
    pub owner: Owner,
    /// The round whose parts are being gathered.
    pub round: u8,
    children: BTreeMap<ClientId, Child>,
    /// The end of the round before, for children that have missed it.
    last: Option<Step>,
}

impl Children {
    pub fn new(owner: Owner) -> Self {
        Self { owner, round: 0, children: BTreeMap::new(), last: None }
    }

    pub fn message(&self, to: u64, step: Step) -> Message {
        Message::Bootstrap { job: self.owner.job, from: self.owner.number, to, step }
    }

    pub fn target<'a>(&self, client: &'a Client) -> Target<'a> {
        Target { address: &client.address, is_near: None, owner: self.owner }
    }

    pub fn send(&self, peers: &mut Peers, to: &Client, step: Step) {
        peers.send(self.target(to), self.message(to.token, step));
    }

    pub fn contains(&self, id: &ClientId) -> bool {
        self.children.contains_key(id)
    }

    pub fn add(&mut self, peers: &mut Peers, client: Client) {
        peers.hold(self.target(&client), true);
        self.children.entry(id_of(&client)).or_insert(Child {
            client,
            parts: None,
            asks_absent: false,
        });
    }

    pub fn tell(&self, peers: &mut Peers, step: &Step) {
        self.children.values().for_each(|child| self.send(peers, &child.client, step.clone()));
    }

    /// Tells the children in other processes, and lets them go.
    pub fn dismiss(&mut self, peers: &mut Peers, step: &Step) {
        for id in Vec::from_iter(self.children.keys().copied().filter(|id| id.0 != peers.name)) {
            peers.reply(id.0, self.message(id.1, step.clone()));
            self.children.remove(&id);
        }
        peers.forget(self.owner);
    }

    pub fn end_round(&mut self, peers: &mut Peers, down: Step) {
        self.tell(peers, &down);
        self.children.values_mut().for_each(|child| child.parts = None);
        (self.round, self.last) = (self.round.saturating_add(1), Some(down));
    }

    /// Says again what the children in `process` may have missed.
    pub fn repeat(&self, peers: &mut Peers, process: Name) {
        for child in self.children.values().filter(|child| child.client.address.name == process) {
            self.last.iter().for_each(|down| self.send(peers, &child.client, down.clone()));
        }
    }

    pub fn hear_up(&mut self, id: &ClientId, round: u8, parts: Parts) {
        if let Some(child) = self.children.get_mut(id).filter(|_| round == self.round) {
            child.parts = Some(parts);
        }
    }

    /// Their parts, once all are in.
    pub fn parts(&self) -> Option<Vec<&Parts>> {
        self.children.values().map(|child| child.parts.as_ref()).collect()
    }

    /// The ranks of those that have yet to give their parts.
    pub fn absent(&self) -> Vec<u32> {
        let open = self.children.values().filter(|child| child.parts.is_none());
        let mut ranks = Vec::from_iter(open.map(|child| child.client.rank));
        ranks.sort_unstable();
        ranks
    }

    pub fn note_question(&mut self, id: &ClientId) {
        self.children.get_mut(id).into_iter().for_each(|child| child.asks_absent = true);
    }

    pub fn answer(&mut self, peers: &mut Peers, absent: &[u32]) {
        for child in self.children.values().filter(|child| child.asks_absent) {
            self.send(peers, &child.client, Step::Absent(absent.to_vec()));
        }
        self.children.values_mut().for_each(|child| child.asks_absent = false);
    }

    /// The error to give if `process` has any of them.
    pub fn lost(&self, process: Name, how: &Departure) -> Option<Error> {
        let lost = self.children.values().filter(|child| child.client.address.name == process);
        let mut ranks = Vec::from_iter(lost.map(|child| child.client.rank as usize));
        ranks.sort_unstable();
        (!ranks.is_empty()).then(|| departure(ranks, how))
    }
}
