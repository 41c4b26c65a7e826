//! The control plane's state machines, fed whatever peers and sockets might do.
//!
//! The process is rank 1 of six on three hosts. It has a communicator and a child of it, hosts a
//! bootstrap, and is a client there. No input may make it panic, loop, or keep anything for good.

use super::records::variants;
use crate::control::protocol::{
    Admission, BootstrapClient, Failure, GroupId, Loss, Output, Protocol, Root, Rule, Table,
};
use crate::wire::{
    self, Address, Client, Gossip, Intent, Member, Message, Name, Notice, Parts, Stance, Step,
    Topic, Word,
};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::{Duration, Instant};

const RANKS: u8 = 6;
const OWN: u8 = 1;
const JOB: Name = [1; 16];
const WORLD: GroupId = GroupId { overlay: 1, context: 1, rank: OWN as u32 };
const MOST_INPUTS: usize = 48;

#[derive(Serialize, Deserialize)]
enum Input {
    Gossip(Gossip),
    Word(Word),
    /// To the server or to the client.
    Step(bool, Step),
    Message(Message),
    Open {
        dialed: bool,
    },
    Close {
        timed_out: bool,
    },
    DialFails {
        is_silent: bool,
    },
    Elapse(u8),
    Vote(u8),
    TakeTurn(u8),
    Contribute(bool),
}

fn address(rank: u8) -> Address {
    Address { name: [rank; 16], ..Address::default() }
}

fn topic(step: u8) -> Topic {
    Topic { attempt: 0, step: step % 3 }
}

struct Process {
    protocol: Protocol,
    /// The latest connection of each rank, and the latest of all.
    connections: [u64; RANKS as usize],
    last: u64,
}

impl Process {
    fn new() -> Self {
        let mut protocol = Protocol::new(address(OWN).name, Instant::now());
        let member = |rank| Member {
            address: address(rank),
            network: usize::from(rank / 2),
            ..Member::default()
        };
        let table = Arc::new(Table::new((0..RANKS).map(member).collect()));
        protocol.open(JOB, WORLD.context, table, WORLD.rank, Some(Duration::from_secs(4)));
        protocol.split(WORLD, 0, [3, 1, 0].into_iter(), 1);
        protocol.with(WORLD, |group, _| {
            group.intents.enter(Intent { list: 0, attempt: 1, round: 0 }, Vec::new())
        });
        protocol.admit(JOB, Admission { ticket: JOB, host_timeout: None });
        let root = Root {
            job: JOB,
            communicator_job: JOB,
            ticket: JOB,
            address: address(OWN),
            rank: None,
        };
        let client = Client { rank: 0, token: 1, address: address(OWN) };
        let client =
            BootstrapClient::join(&mut protocol.peers, root, client, true, 2, Ok(Parts::default()));
        protocol.clients.insert(1, client);
        let mut process = Self { protocol, connections: [0; RANKS as usize], last: 0 };
        [0, 2, 3].into_iter().for_each(|rank| process.feed(rank, Input::Open { dialed: true }));
        process
    }

    fn feed(&mut self, rank: u8, input: Input) {
        let (protocol, name, id) =
            (&mut self.protocol, address(rank).name, self.connections[usize::from(rank)]);
        let GroupId { overlay, context, rank: to } = WORLD;
        match input {
            Input::Gossip(gossip) => {
                protocol.peers.received(id, Message::Gossip { overlay, gossip })
            }
            Input::Word(word) => protocol
                .peers
                .received(id, Message::Rank { overlay, context, from: rank.into(), to, word }),
            Input::Step(to, step) => protocol
                .peers
                .received(id, Message::Bootstrap { job: JOB, from: 1, to: to.into(), step }),
            Input::Message(message) => protocol.peers.received(id, message),
            Input::Open { .. } if rank == OWN => {}
            Input::Open { dialed } => {
                self.last += 1;
                self.connections[usize::from(rank)] = self.last;
                protocol.peers.opened(self.last, name, dialed, rank == 0);
            }
            Input::Close { timed_out } => protocol
                .peers
                .closed(id, if timed_out { Loss::TimedOut(String::new()) } else { Loss::Closed }),
            Input::DialFails { is_silent } => protocol.peers.dial_failed(
                name,
                if is_silent { Failure::Silent } else { Failure::Missing }(String::new()),
            ),
            Input::Elapse(tenths) => {
                protocol.peers.now += Duration::from_millis(100) * tenths.into();
                protocol.handle_timeout();
            }
            Input::Vote(step) => protocol.with(WORLD, |group, scope| {
                let rule = [Rule::Survivors, Rule::Gather, Rule::Commit { needs_quorum: true }]
                    [usize::from(step % 3)];
                group.vote(
                    scope,
                    topic(step),
                    scope.view.ranks.everyone(),
                    rule,
                    Parts::one(to, &()),
                );
            }),
            Input::TakeTurn(step) => protocol.with(WORLD, |group, scope| {
                group.intents.look(scope);
                group
                    .agreements
                    .get_mut(&topic(step))
                    .into_iter()
                    .for_each(|it| it.take_turn(scope, topic(step)));
            }),
            Input::Contribute(is_last) => protocol
                .clients
                .values_mut()
                .for_each(|it| it.contribute(&mut protocol.peers, Parts::default(), is_last)),
        }
        self.settle();
    }

    fn settle(&mut self) {
        for count in 0.. {
            assert!(count < 10_000, "one input leads to outputs without end");
            match self.protocol.poll() {
                Some(Output::Send(_, message)) => {
                    assert!(Message::unframe(&message.frame()).is_ok_and(|it| it.is_some()))
                }
                Some(_) => {}
                None => return,
            }
        }
    }

    fn leave(mut self) {
        let protocol = &mut self.protocol;
        protocol.ranks().into_iter().for_each(|id| protocol.leave(id));
        protocol.close_client(1);
        protocol.cancel(JOB, crate::Error::usage("cancelled"));
        protocol.fail_everything(&crate::Error::usage("failed"));
        (1..=self.last).for_each(|id| protocol.peers.closed(id, Loss::Closed));
        self.settle();
        assert!(self.protocol.close_job(JOB) && self.protocol.is_empty());
    }
}

pub fn run(mut input: &[u8]) -> bool {
    let mut process = Process::new();
    for _ in 0..MOST_INPUTS {
        let Ok(((rank, next), rest)) = postcard::take_from_bytes::<(u8, Input)>(input) else {
            break;
        };
        process.feed(rank % RANKS, next);
        input = rest;
    }
    process.leave();
    input.is_empty()
}

/// Every kind of input, some after this rank has become the coordinator.
pub fn scripts() -> Vec<Vec<u8>> {
    let stances = variants::<Stance>().into_iter().map(|it| Input::Word(Word::Agree(topic(0), it)));
    let notices =
        variants::<Notice>().into_iter().map(|it| Input::Gossip(Gossip::Notice(WORLD.context, it)));
    let steps = [false, true]
        .into_iter()
        .flat_map(|to| variants().into_iter().map(move |it| Input::Step(to, it)));
    let client = Client { rank: 1, token: 1, address: address(2) };
    let join =
        Step::Join { ticket: JOB, client, is_near: false, size: 2, part: Ok(Parts::default()) };
    let all = Vec::from_iter(stances.chain(notices).chain(steps).chain(variants()));
    let opening = [
        (0_u8, Input::Close { timed_out: false }),
        (0, Input::Vote(0)),
        (2, Input::Step(false, join)),
    ];
    let opening = opening.iter().flat_map(wire::encode).collect::<Vec<_>>();
    let script = |(index, inputs): (usize, &[Input])| {
        let inputs = inputs.iter().flat_map(|input| wire::encode(&(2_u8, input)));
        opening.iter().copied().filter(|_| index % 2 == 0).chain(inputs).collect()
    };
    all.chunks(8).enumerate().map(script).collect()
}
