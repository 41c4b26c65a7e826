//! The bootstrap client: one rank's place in the tree.

use super::children::{Children, ClientId, SERVER, departure, id_of};
use crate::control::protocol::peers::{Owner, Peers};
use crate::error::{Error, Result};
use crate::wire::{self, Address, Client, Departure, Name, Parts, Step};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How long the server has to say why a parent has gone.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);
/// The question of who is absent is passed up at most this often.
const ASK_PAUSE: Duration = Duration::from_millis(250);

/// Where a bootstrap's server is.
#[derive(Clone)]
pub struct Root {
    pub job: Name,
    /// The job of the communicator that it makes. At a known address, `job` is that of every init.
    pub communicator_job: Name,
    /// Follows from the job's key.
    pub ticket: Name,
    pub address: Address,
    /// The rank whose process it is, if that is known.
    pub rank: Option<u32>,
}

pub struct BootstrapClient {
    pub root: Root,
    own: Client,
    /// The server, until that has said otherwise.
    parent: Client,
    children: Children,
    /// What was last sent to the parent, to be repeated if it may be lost.
    sent: Option<Step>,
    /// This rank's part of the current round, and whether that is the last.
    part: Option<(Parts, bool)>,
    /// It has passed up its part of the last round, so its children may leave.
    is_ending: bool,
    pub outcome: Option<Parts>,
    pub failure: Option<Error>,
    /// What the failure seems to be, and until when the server may say better.
    suspicion: Option<(Error, Instant)>,
    pub absent: Option<Vec<u32>>,
    asked: Option<Instant>,
    pub host_timeout: Option<Duration>,
}

/// The children of each rank.
struct Tree(BTreeMap<u32, Vec<Client>>);

impl BootstrapClient {
    pub fn join(
        peers: &mut Peers,
        root: Root,
        own: Client,
        is_near: bool,
        size: u32,
        part: Result<Parts>,
    ) -> Self {
        let join = Step::Join { ticket: root.ticket, client: own.clone(), is_near, size, part };
        let mut client = Self {
            parent: Client { rank: 0, token: SERVER, address: root.address.clone() },
            children: Children::new(Owner { job: root.job, number: own.token }),
            root,
            own,
            sent: None,
            part: None,
            is_ending: false,
            outcome: None,
            failure: None,
            suspicion: None,
            absent: None,
            asked: None,
            host_timeout: None,
        };
        peers.hold(client.children.target(&client.parent), true);
        client.tell_parent(peers, join);
        client
    }

    /// Takes the server's own address, which outlasts a known one.
    pub fn move_server(&mut self, address: &Address) {
        self.root.address = address.clone();
        if self.parent.token == SERVER {
            self.parent.address = address.clone();
        }
    }

    fn tell_parent(&mut self, peers: &mut Peers, step: Step) {
        self.children.send(peers, &self.parent, step.clone());
        self.sent = Some(step);
    }

    /// Gives this rank's part of a round after the first.
    pub fn contribute(&mut self, peers: &mut Peers, part: Parts, is_last: bool) {
        self.part = Some((part, is_last));
        self.pass_up(peers);
    }

    fn pass_up(&mut self, peers: &mut Peers) {
        let Some((below, (own, is_last))) = self.children.parts().zip(self.part.as_ref()) else {
            return;
        };
        let (parts, is_last) = (Parts::concat([own].into_iter().chain(below)), *is_last);
        (self.part, self.is_ending) = (None, is_last);
        self.tell_parent(peers, Step::Up { round: self.children.round, is_last, parts });
    }

    /// Fails the bootstrap for every rank.
    pub fn fail(&mut self, peers: &mut Peers, error: Error) {
        if self.failure.is_none() {
            self.children.tell(peers, &Step::Abort(error.clone()));
            self.children.send(peers, &self.parent, Step::Abort(error.clone()));
            self.failure = Some(error);
        }
    }

    /// A process that has gone may have left because the bootstrap failed. The server then knows why.
    pub fn suspect(&mut self, peers: &mut Peers, guess: Error) {
        if self.suspicion.is_none() && self.failure.is_none() {
            let server = Client { rank: 0, token: SERVER, address: self.root.address.clone() };
            self.children.send(peers, &server, Step::Abort(guess.clone()));
            self.suspicion = Some((guess, peers.now + ANSWER_LIMIT));
            peers.set_alarm(peers.now + ANSWER_LIMIT);
        }
    }

    pub fn ask_absent(&mut self, peers: &mut Peers) {
        if self.asked.is_none_or(|asked| peers.now >= asked + ASK_PAUSE) {
            self.asked = Some(peers.now);
            self.children.send(peers, &self.parent, Step::AskAbsent);
        }
    }

    /// What to call the parent, and its rank. Only the server can have none.
    pub fn name_parent(&self) -> (String, Vec<usize>) {
        match if self.parent.token == SERVER { self.root.rank } else { Some(self.parent.rank) } {
            Some(rank) => (format!("rank {rank}"), vec![rank as usize]),
            None => ("the process that made the unique id".into(), Vec::new()),
        }
    }

    pub fn hear(&mut self, peers: &mut Peers, from: ClientId, step: Step) {
        let (is_parent, is_server) =
            (from == id_of(&self.parent), from == (self.root.address.name, SERVER));
        match step {
            Step::Attach(child, ticket) if id_of(&child) == from && ticket == self.root.ticket => {
                match &self.failure {
                    Some(error) => self.children.send(peers, &child, Step::Abort(error.clone())),
                    None => {
                        self.children.add(peers, child);
                        self.children.repeat(peers, from.0);
                    }
                }
            }
            _ if self.failure.is_some() => {}
            Step::Placed(Some(parent)) if is_parent && is_server => {
                peers.release(self.children.owner, from.0);
                peers.hold(self.children.target(&parent), true);
                self.parent = parent;
                self.tell_parent(peers, Step::Attach(self.own.clone(), self.root.ticket));
            }
            Step::Host(rank) if is_server => self.root.rank = Some(rank),
            Step::Up { round, parts, .. } => {
                self.children.hear_up(&from, round, parts);
                self.pass_up(peers);
            }
            // A parent knows its children from the first round's tree, maybe before they know it.
            Step::Down { round, parts, tree } if is_parent && round == self.children.round => {
                let children = tree.shared(|| {
                    let mut children = BTreeMap::<_, Vec<_>>::new();
                    for (parent, client) in tree.iter() {
                        children.entry(parent).or_default().push(wire::decode(client)?);
                    }
                    Ok(Tree(children))
                });
                let children = match children {
                    Ok(children) => children,
                    Err(error) => return self.fail(peers, error),
                };
                for child in children.0.get(&self.own.rank).into_iter().flatten() {
                    self.children.add(peers, child.clone());
                }
                self.outcome = Some(parts.clone());
                self.children.end_round(peers, Step::Down { round, parts, tree });
            }
            // The last round's end is on its way to the others, or else their failure is.
            Step::Abort(_) if self.is_ending && self.outcome.is_some() => {}
            Step::Abort(error) if is_parent || is_server || self.children.contains(&from) => {
                self.fail(peers, error)
            }
            Step::AskAbsent => {
                self.children.note_question(&from);
                self.ask_absent(peers);
            }
            Step::Absent(mut absent) if is_parent => {
                // After the first round, each rank knows only of its own children.
                if self.children.round > 0 && absent.contains(&self.own.rank) && self.part.is_some()
                {
                    absent = self.children.absent();
                }
                self.children.answer(peers, &absent);
                (self.absent, self.asked) = (Some(absent), None);
            }
            Step::Unknown if is_parent || self.children.contains(&from) => {
                self.lose(peers, from.0, &Departure::Left)
            }
            _ => {}
        }
    }

    pub fn repeat(&self, peers: &mut Peers, process: Name) {
        self.children.repeat(peers, process);
        for step in self.sent.iter().filter(|_| process == self.parent.address.name) {
            self.children.send(peers, &self.parent, step.clone());
        }
    }

    pub fn lose(&mut self, peers: &mut Peers, process: Name, how: &Departure) {
        if self.is_ending && self.outcome.is_some() {
            return;
        }
        if let Some((guess, _)) = self.suspicion.take_if(|_| process == self.root.address.name) {
            self.fail(peers, guess);
        } else if process == self.parent.address.name {
            let (who, ranks) = self.name_parent();
            if self.parent.token != SERVER {
                return self.suspect(peers, departure(ranks, how));
            }
            let is_unknown = ranks.is_empty() && !matches!(how, Departure::Unreachable(_));
            let hint =
                if is_unknown { "; an id serves one init, while its maker lives" } else { "" };
            self.fail(
                peers,
                Error::remote(format!("{who} {how}{hint}")).with_fault(how.fault(), ranks),
            );
        } else if let Some(error) = self.children.lost(process, how).filter(|_| !self.is_ending) {
            if how.is_death() { self.fail(peers, error) } else { self.suspect(peers, error) }
        }
    }

    pub fn handle_timeout(&mut self, peers: &mut Peers) {
        match self.suspicion.take_if(|suspicion| suspicion.1 <= peers.now) {
            Some((guess, _)) => self.fail(peers, guess),
            None => self.suspicion.iter().for_each(|suspicion| peers.set_alarm(suspicion.1)),
        }
    }

    pub fn close(self, peers: &mut Peers) {
        peers.forget(self.children.owner);
    }
}
