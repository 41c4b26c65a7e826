//! Holds the verdicts on stuck jobs to a plain search of who waits for whom.

use super::process::barrier;
use super::random::Random;
use super::scenario::{Fault, Operation, Plan, Scenario, Stall};
use super::world::{NO_BUG, World};
use crate::control::protocol::status::{Job, LONG_WAIT, Liveness, State, Verdict, records};
use crate::wire::Departure;
use crate::wire::status::{Absentee, Awaited, Process, Progress, Recent, Record, Sample, Sign};
use crate::wire::status::{Transfer, Waiter, Waiting};
use std::collections::BTreeSet;
use std::time::Duration;

fn run(plan: Plan, scenario: Scenario, random: Random) -> World {
    let (program, host_timeout) = (vec![Operation::Stall], Duration::from_secs(180));
    World::run(Scenario { plan, program, host_timeout, ..scenario }, random, NO_BUG)
}

/// The answer, which must have come within two seconds.
fn answer(world: &World) -> Job {
    let [(at, answers)] = &world.answers[..] else { panic!("{} answers", world.answers.len()) };
    assert!(*at < world.shared.stalled.asked.borrow().unwrap() + Duration::from_millis(1700));
    Job::new(records(answers))
}

/// A job, and what becomes of each process.
fn draw(random: &mut Random) -> (Plan, Scenario, Vec<Liveness>) {
    let (width, threads) = (random.pick(2..5), if random.one_in(4) { 2 } else { 1 });
    let size = width * 2 * random.pick(1..4);
    let mut scenario = Scenario::plain(size / threads, random.pick(1..5));
    scenario.processes = (0..size).map(|rank| rank / threads).collect();
    scenario.latency = [50, 1000, 30_000][random.pick(0..3)];
    let calm = random.pick(2..6);
    let stall = |rank: usize| match random.pick(0..4) {
        _ if random.one_in(calm) => Stall::Outside,
        3 => Stall::Receive((rank + random.pick(1..size)) % size),
        kind => Stall::Barrier(kind),
    };
    let mut plan =
        Plan { width, stalls: (0..size).map(stall).collect(), warns: true, ..Plan::default() };
    // A barrier that all have entered would end.
    for rank in 0..size {
        if let Stall::Barrier(kind) = plan.stalls[rank]
            && plan.members(kind, rank).iter().all(|it| plan.stalls[*it] == Stall::Barrier(kind))
        {
            plan.stalls[rank] = Stall::Outside;
        }
    }
    let (asker, hosts) = (random.pick(0..size), &scenario.hosts);
    plan.asker = Some((asker, [100, 4500][random.pick(0..2)]));
    let (mut fates, own) = (vec![Liveness::Running; hosts.len()], asker / threads);
    let other = |random: &mut Random| (own + random.pick(1..hosts.len())) % hosts.len();
    let (far, victims) = (hosts[other(random)], [other(random), other(random)]);
    match random.pick(0..5) {
        0 if far != hosts[own] => {
            let paths =
                hosts.iter().filter(|it| **it != far).flat_map(|it| [(*it, far), (far, *it)]);
            plan.faults
                .push((own, Fault::Cut(BTreeSet::from_iter(paths).into_iter().collect(), None)));
            (0..hosts.len())
                .filter(|it| hosts[*it] == far)
                .for_each(|it| fates[it] = Liveness::Unreachable);
        }
        1 | 2 => victims.into_iter().for_each(|victim| {
            plan.faults.push((victim, Fault::Stop(Duration::from_secs(20))));
            fates[victim] = Liveness::Stopped;
        }),
        3 => {
            plan.faults.push((victims[0], Fault::Kill));
            fates[victims[0]] = Liveness::Dead;
        }
        _ => {}
    }
    (plan, scenario, fates)
}

#[test]
fn waits_are_traced_to_their_roots_and_cycles() {
    let mut seen = BTreeSet::new();
    for seed in 0..400 {
        let mut random = Random(seed);
        let (plan, scenario, fates) = draw(&mut random);
        let (processes, size) = (scenario.processes.clone(), plan.stalls.len());
        let runs = |rank: usize| fates[processes[rank]] == Liveness::Running;
        let needs = |rank: usize| match plan.stalls[rank] {
            Stall::Receive(peer) if runs(rank) => vec![peer],
            Stall::Barrier(kind) if runs(rank) => {
                let is_late = |it: &usize| !runs(*it) || plan.stalls[*it] != Stall::Barrier(kind);
                plan.members(kind, rank).into_iter().filter(is_late).collect()
            }
            _ => Vec::new(),
        };
        let reach = |rank: usize| {
            let first = BTreeSet::from_iter(needs(rank));
            (0..size).fold(first, |all, _| {
                all.iter().flat_map(|it| needs(*it)).chain(all.clone()).collect()
            })
        };
        let reach = Vec::from_iter((0..size).map(reach));
        let roots =
            BTreeSet::from_iter(reach.iter().flatten().copied().filter(|it| needs(*it).is_empty()));
        let expected = match () {
            _ if (0..size).any(|rank| reach[rank].contains(&rank)) => State::Deadlock,
            _ if !roots.is_empty() => State::Stuck,
            _ if fates.contains(&Liveness::Dead) => State::Failed,
            _ if (0..size).all(runs) => State::Healthy,
            _ => State::Stuck,
        };

        let world = run(plan.clone(), scenario, random);
        let job = answer(&world);
        let verdict = Verdict::of(&job, LONG_WAIT);
        let about = format!("seed {seed}: {plan:?}\n{}", verdict.lines.join("\n"));
        assert_eq!((verdict.state, job.ranks.len()), (expected, size), "{about}");
        assert_eq!(BTreeSet::from_iter(verdict.trace.roots.keys().copied()), roots, "{about}");
        for (rank, found) in job.ranks.iter().enumerate() {
            // Only a process on its host can tell for certain.
            let hosts = &world.shared.scenario.hosts;
            let is_seen =
                (0..size).any(|it| runs(it) && hosts[processes[it]] == hosts[processes[rank]]);
            let fate = fates[processes[rank]];
            let fate = if fate == Liveness::Stopped && !is_seen { Liveness::Silent } else { fate };
            assert_eq!(found.liveness, fate, "rank {rank}, {about}");
            seen.insert((expected, fate));
        }
        for root in &roots {
            let waiting = BTreeSet::from_iter((0..size).filter(|it| reach[*it].contains(root)));
            assert_eq!(verdict.trace.waiting_for(&[*root]), waiting, "{about}");
        }
        for cycle in &verdict.trace.cycles {
            let steps = cycle.iter().zip(cycle.iter().cycle().skip(1));
            assert!(steps.into_iter().all(|(it, next)| needs(it.0).contains(&next.0)), "{about}");
        }
        // Every process that waits gets the same verdict for its warning.
        let warnings = world.shared.stalled.warnings.borrow();
        let asker = &warnings.get(&processes[plan.asker.unwrap().0]);
        for rank in (0..size).filter(|rank| !needs(*rank).is_empty()) {
            let warning =
                warnings.get(&processes[rank]).unwrap_or_else(|| panic!("{rank}, {about}"));
            assert_eq!(Some(warning), *asker, "{about}");
            assert_eq!(warning.contains(", which "), !roots.is_empty(), "{warning}\n{about}");
            assert_eq!(warning.contains("deadlock"), expected == State::Deadlock, "{about}");
        }
        let mut living = world.nodes.iter().filter(|node| node.ended.is_none());
        assert!(living.all(|node| node.process.protocol.borrow().queries.is_idle()), "{about}");
    }
    assert!(seen.len() >= 11, "{seen:?}");
}

/// All ranks but the last wait in the world.
fn large(size: usize, asker: Option<(usize, usize)>, warns: bool) -> World {
    let mut stalls = vec![Stall::Barrier(0); size];
    stalls[size - 1] = Stall::Outside;
    let plan = Plan { width: 8, stalls, asker, warns, ..Plan::default() };
    run(plan, Scenario::plain(size, 8), Random(1))
}

#[test]
fn a_query_dials_nobody_and_costs_each_process_a_few_messages() {
    let size = 256;
    let [quiet, asked, warned] =
        [(None, false), (Some((5, 0)), false), (None, true)].map(|it| large(size, it.0, it.1));
    let verdict = Verdict::of(&answer(&asked), LONG_WAIT);
    assert!(verdict.lines[1].starts_with("255 of 256 ranks wait for rank 255 (host node00031, "));
    assert_eq!(warned.shared.stalled.warnings.borrow().len(), size);
    assert_eq!(quiet.nodes.iter().map(|node| node.queries.messages).max(), Some(0));
    for (name, world, limit) in [("one asker", asked, 60), ("a warning on every rank", warned, 250)]
    {
        let messages = world.nodes.iter().map(|node| node.queries.messages).max().unwrap();
        let bytes = world.nodes.iter().map(|node| node.queries.bytes).max().unwrap();
        println!("{name}: a process sends at most {messages} messages, and {bytes} bytes");
        assert!(messages < limit && bytes < 600 * size && world.dialed <= quiet.dialed + 8);
    }
}

/// Records that contradict each other, as those of a job that changes, or of a faulty peer.
#[test]
fn any_records_give_a_verdict() {
    let mut states = BTreeSet::new();
    for seed in 0..3000 {
        let random = &mut Random(seed);
        let count = random.pick(0..12);
        let mut small = || [0, 0, 1, 1, 2, 3, 4, u32::MAX][random.pick(0..8)];
        let mut record = |_| {
            let [name, context, rank, size, owner, kind, other, time] = [(); 8].map(|()| small());
            let process = Process { name: [name as u8; 16], host: owner.to_string(), pid: name };
            let (call, context) = (barrier(other.into()), u64::from(context % 2));
            let progress = Progress { completed: (time % 2).into(), last_call: Some(call) };
            let on = match kind {
                0 => Awaited::Collective(call, vec![other, owner]),
                1 => Awaited::Messages(vec![Transfer {
                    is_send: false,
                    peer: other.checked_sub(1),
                    tag: 0,
                }]),
                2 => Awaited::Agreement("shrink".into(), vec![other]),
                _ => Awaited::Init,
            };
            let waited = Duration::from_secs(time.into());
            let waiter = match owner {
                0 | 1 => Waiter::MainThread,
                2 => Waiter::OtherThread,
                3 => Waiter::Tester,
                _ => Waiter::Nobody,
            };
            match small() {
                3 => Record::Sign(process.name, Sign::Stopped),
                2 => Record::Absentee(Absentee {
                    process,
                    context,
                    rank,
                    owner,
                    progress: Some(progress),
                    is_current: true,
                    departure: Some(Departure::Died),
                }),
                _ => Record::Rank(Box::new(Sample {
                    wait: (time > 0).then_some(Waiting { waited, waiter, on }),
                    recent: Some(Recent { awaited: vec![(other, u64::MAX)], ..Recent::default() }),
                    has_successor: other == 2,
                    size: size.saturating_add(1),
                    process,
                    context,
                    rank,
                    owner,
                    progress,
                    ..Sample::default()
                })),
            }
        };
        let verdict = Verdict::of(&Job::new((0..count).map(&mut record)), LONG_WAIT);
        assert_eq!(verdict.warning().is_empty(), verdict.state == State::Healthy, "seed {seed}");
        states.insert(verdict.state);
    }
    assert_eq!(states.len(), 4);
}

/// The record of one of three ranks that wait for nothing.
fn at_ease(context: u64, rank: u32, size: u32) -> Sample {
    let process = Process { name: [rank as u8; 16], host: "a".into(), pid: rank };
    Sample { round_is_second: true, process, context, rank, size, ..Sample::default() }
}

fn verdict_on(samples: Vec<Sample>, more: Vec<Record>) -> Verdict {
    let samples = samples.into_iter().map(|it| Record::Rank(it.into()));
    Verdict::of(&Job::new(samples.chain(more)), LONG_WAIT)
}

#[test]
fn a_rank_that_misses_the_second_round_is_not_taken_to_run() {
    let once = Sample { round_is_second: false, ..at_ease(1, 2, 3) };
    let samples = vec![at_ease(1, 0, 3), at_ease(1, 1, 3), once];
    let verdict = verdict_on(samples.clone(), Vec::new());
    assert_eq!((verdict.state, verdict.culprits), (State::Stuck, [2].into()));
    let has_left = verdict_on(samples.clone(), vec![Record::Sign([2; 16], Sign::Left)]);
    assert_eq!(has_left.state, State::Healthy);
    // Its record may be among those that were left out.
    let partial = verdict_on(samples, vec![Record::Omitted([0; 16])]);
    assert_eq!(partial.state, State::Healthy);
    assert!(partial.lines.iter().any(|it| it.starts_with("this answer is partial")));
}

#[test]
fn a_job_that_has_shrunk_a_stopped_rank_away_is_healthy() {
    let Sample { process, .. } = at_ease(1, 2, 3);
    let (progress, departure) = (None, None);
    let stopped =
        Absentee { process, context: 1, rank: 2, owner: 2, progress, is_current: false, departure };
    for (has_successor, state) in [(false, State::Stuck), (true, State::Healthy)] {
        let parent = [0, 1].map(|rank| Sample { has_successor, ..at_ease(1, rank, 3) });
        let samples = [parent, [0, 1].map(|rank| at_ease(2, rank, 2))].concat();
        let more = vec![Record::Absentee(stopped.clone()), Record::Sign([2; 16], Sign::Stopped)];
        assert_eq!(verdict_on(samples, more).state, state);
    }
}
