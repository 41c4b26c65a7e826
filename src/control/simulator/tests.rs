//! `SIMULATOR_SEEDS=A..B` chooses the seeds, and `SIMULATOR_TRACE=1` prints every message.

use super::random::Random;
use super::scenario::{Fault, Kind, Operation, Scenario, Trigger};
use super::world::{Bug, Load, NO_BUG, World};
use crate::control::protocol::{Output, Protocol, Rule, Table};
use crate::wire::{Address, Gossip, Intent, Member, Message, Notice, Parts};
use crate::wire::{Stance, Step, Topic, Word};
use std::time::{Duration, Instant};

fn simulate(seed: u64, bug: Bug) -> World {
    let mut random = Random(seed);
    World::run(Scenario::new(&mut random), random, bug)
}

#[test]
fn every_schedule_keeps_the_invariants() {
    let seeds = std::env::var("SIMULATOR_SEEDS").unwrap_or("0..2000".into());
    let [first, end] =
        <[&str; 2]>::from(seeds.split_once("..").unwrap()).map(|it| it.parse().unwrap());
    let (mut failures, mut faults, mut recoveries) = (Vec::new(), 0, 0);
    for seed in first..end {
        let run = std::panic::catch_unwind(|| {
            let world = simulate(seed, NO_BUG);
            let calls = world.shared.calls.borrow();
            let recovered =
                calls.iter().filter(|call| call.name == "recover" && call.outcome.is_ok());
            if end == first + 1 {
                println!("{:?}", world.shared.scenario);
                for call in &*calls {
                    println!(
                        "{:?} program {} {} {:x?}: {:x?}",
                        call.times[1] - world.start,
                        call.program,
                        call.name,
                        call.occasion,
                        call.outcome
                    );
                }
            }
            (
                world.check().map_err(|why| format!("{:?}: {why}", world.shared.scenario.kind)),
                world.struck.len(),
                recovered.count(),
            )
        });
        let (verdict, struck, recovered) = run.unwrap_or((Err("a panic".into()), 0, 0));
        failures.extend(verdict.err().map(|why| format!("seed {seed}: {why}")));
        (faults, recoveries) = (faults + struck, recoveries + recovered);
    }
    println!(
        "{} schedules, {faults} faults, {recoveries} ranks recovered, {} failed",
        end - first,
        failures.len()
    );
    assert!(failures.is_empty(), "{}", failures[..failures.len().min(40)].join("\n"));
}

/// The schedule has a timeout of 3.3 s, and cuts a path that the recovery does not use.
#[test]
fn a_short_timeout_does_not_hide_a_cut_path() {
    assert_eq!(simulate(45566, NO_BUG).check(), Ok(()));
}

#[test]
fn a_seed_replays_its_run_exactly() {
    let traces = || Vec::from_iter((0..100).map(|seed| simulate(seed, NO_BUG).trace));
    let mut first = traces();
    assert_eq!(first, std::thread::spawn(traces).join().unwrap());
    first.sort_unstable();
    first.dedup();
    assert_eq!(first.len(), 100);
}

/// Drops the messages that match.
macro_rules! mute {
    ($message:pat) => {
        |_, outputs| outputs.retain(|output| !matches!(output, Output::Send(_, $message)))
    };
}

#[test]
fn planted_bugs_are_caught() {
    let loses_votes: Bug = |_, outputs| {
        for output in outputs {
            if let Output::Send(_, Message::Rank { word: Word::Agree(topic, stance), .. }) = output
                && let Stance::Reply { tally, .. } = stance
                && topic.step == 0
            {
                tally.votes = tally.votes.iter().filter(|vote| vote.0 != 2).collect();
            }
        }
    };
    let counts_no_rank_that_ended: Bug = |protocol, _| {
        for id in protocol.ranks() {
            protocol.with(id, |_, scope| {
                scope.view.ended.values_mut().for_each(|end| end.is_certain = true)
            });
        }
    };
    let bugs: [(&str, Bug, &str); 6] = [
        ("peers: no connection is retired", mute!(Message::Retire), "leaks"),
        (
            "bootstrap: a table is not passed down",
            mute!(Message::Bootstrap { step: Step::Down { round: 2, .. }, .. }),
            "harmless",
        ),
        (
            "overlay: a cut is not passed on",
            mute!(Message::Gossip { gossip: Gossip::Cut(..), .. }),
            "never ends",
        ),
        (
            "group: a rank never says that it has left",
            mute!(Message::Rank { word: Word::Gone(_), .. }),
            "never ends",
        ),
        ("agreement: a wave loses a vote", loses_votes, "disagree"),
        ("quorum: a successor's ranks leave the count", counts_no_rank_that_ended, "disagree"),
    ];
    let is_missed = |(name, bug, symptom): &(&str, Bug, &str)| {
        let seed = (0..2000)
            .find(|seed| simulate(*seed, *bug).check().is_err_and(|why| why.contains(symptom)));
        println!("{name}: seed {seed:?}");
        seed.is_none()
    };
    assert_eq!(Vec::from_iter(bugs.into_iter().filter(is_missed).map(|bug| bug.0)), [""; 0]);
}

#[test]
fn a_minute_of_silence_costs_only_the_wait_and_is_warned_of() {
    let outage = Fault::Cut(vec![(0, 1), (1, 0)], Some(Duration::from_secs(60)));
    let scenario = Scenario {
        program: vec![Operation::Barrier, Operation::Recover, Operation::Barrier],
        faults: vec![(Trigger::InAgreement, 3, outage)],
        host_timeout: Duration::from_secs(180),
        ..Scenario::plain(4, 2)
    };
    let world = World::run(scenario, Random(1), NO_BUG);
    world.check().unwrap();
    let end = world.shared.calls.borrow().last().unwrap().times[1] - world.start;
    assert!((60..62).contains(&end.as_secs()), "{end:?}");
    assert_eq!(world.warnings.len(), 4, "{:?}", world.warnings);
    for (time, text) in &world.warnings {
        assert!((9..12).contains(&time.as_secs()), "{time:?}");
        assert!(
            text.starts_with("host node00000 (ranks 0, 1) ")
                || text.starts_with("host node00001 (ranks 2, 3) "),
            "{text}"
        );
    }
}

/// Forms a job of 8 ranks a host, kills one, and recovers. Gives the most of any process.
fn busiest(ranks: usize) -> Load {
    let scenario = Scenario {
        kind: Kind::Crashes,
        program: vec![Operation::Barrier; 3],
        faults: vec![(Trigger::AfterInit, 0, Fault::Kill)],
        ..Scenario::plain(ranks, 8)
    };
    let world = World::run(scenario, Random(1), NO_BUG);
    world.check().unwrap();
    let recovered =
        world.shared.calls.borrow().iter().filter(|call| call.name == "recover").count();
    assert_eq!(
        (recovered, world.programs.iter().filter(|it| it.1 == Some(Ok(()))).count()),
        (ranks - 1, ranks - 1)
    );
    let most = |measure: fn(&Load) -> usize| {
        world.nodes.iter().map(|node| measure(&node.load)).max().unwrap()
    };
    let load = Load {
        connections: most(|it| it.connections),
        messages: most(|it| it.messages),
        bytes: most(|it| it.bytes),
    };
    let mut messages = Vec::from_iter(world.nodes.iter().map(|node| node.load.messages));
    messages.sort_unstable();
    println!(
        "{ranks} ranks: the most is {load:?}; the second most messages {}, the median {}",
        messages[ranks - 2],
        messages[ranks / 2]
    );
    assert!(load.connections <= 64);
    assert!(load.messages < 10 * ranks && load.bytes < 4000 * ranks);
    load
}

#[test]
fn a_thousand_ranks_form_and_recover() {
    busiest(1024);
}

#[test]
#[ignore = "takes a minute; make test-scale runs it"]
fn sixteen_thousand_ranks_form_and_recover() {
    busiest(16384);
}

#[test]
fn old_attempts_and_their_notices_are_forgotten_unless_a_rank_may_still_ask() {
    let (start, members) = (
        Instant::now(),
        [0, 1].map(|it| Member {
            address: Address { name: [it; 16], ..Address::default() },
            ..Member::default()
        }),
    );
    let mut protocol = Protocol::new([0; 16], start);
    let id = protocol.open([9; 16], 1, Table::new(members.into()).into(), 0, None).unwrap();
    let topic = |attempt| Topic { attempt, step: 2 };
    for attempt in 0..3000 {
        protocol.peers.now = start + Duration::from_secs(attempt);
        protocol.with(id, |group, scope| {
            // Only the first has another rank.
            let (ranks, rule) =
                (&[0, 1][..if attempt == 0 { 2 } else { 1 }], Rule::Commit { needs_quorum: false });
            group.vote(scope, topic(attempt), ranks.into(), rule, Parts::one(0, &()));
            scope.publish(Notice::Intent(Intent { list: 1, attempt, round: 0 }, vec![1]));
            group.forget_attempts(scope, &[0]);
        });
    }
    protocol.with(id, |group, scope| {
        assert!(group.agreements.keys().copied().eq([0].into_iter().chain(2970..3000).map(topic)));
        assert!(scope.overlay.notices(1).count() <= 1024);
    });
}
