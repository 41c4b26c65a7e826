//! A program that gets stuck on purpose, and asks who holds it up.
//!
//! The ranks stand in a grid, and make a communicator of each row and column. Each then waits in one
//! of those, or stays outside. The engines are a model; the queries and their verdicts are real.

use super::process::{Rank, Shared, Thread, barrier};
use super::scenario::Stall;
use crate::control::protocol::calls::Environment;
use crate::control::protocol::status::Activity;
use crate::control::protocol::{GroupId, Protocol, Table};
use crate::wire::status::{Awaited, Transfer, Waiter, Waiting};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

impl Shared {
    pub fn activity(&self, id: GroupId, now: Instant) -> Option<Activity> {
        let (owner, wait) = self.stalled.ranks.borrow().get(&(id.context, id.rank))?.clone();
        let is_world = id.context == id.overlay;
        Some(Activity {
            name: if is_world { "world".into() } else { id.context.to_string() },
            owner,
            age: Duration::from_secs(is_world.into()),
            wait: wait.map(|(since, on)| Waiting {
                waited: now - since,
                waiter: Waiter::MainThread,
                on,
            }),
            ..Activity::default()
        })
    }
}

pub async fn stall(thread: &Thread, world: GroupId) {
    let (Shared { scenario, stalled, communicators, .. }, own) =
        (&*thread.shared, world.rank as usize);
    let (plan, table) = (&scenario.plan, communicators.borrow()[&world.context].table.clone());
    let sleep = |millis: usize| thread.sleep(millis..millis + 1);
    let (mut ids, mut children) = (vec![world], Vec::<Rank>::new());
    for kind in [1, 2] {
        let members = plan.members(kind, own);
        let (context, rank) =
            ((2 * members[0] + kind) as u64, members.binary_search(&own).unwrap());
        let ranks = members.iter().map(|rank| *rank as u32);
        ids.push(thread.with(|protocol| protocol.split(world, context, ranks, rank as u32)));
        let members = members.iter().map(|rank| table.members[*rank].clone());
        children.push(thread.register(ids[kind], || Arc::new(Table::new(members.collect()))));
    }
    let wait = match plan.stalls[own] {
        Stall::Outside => None,
        Stall::Barrier(kind) => {
            let statuses = &communicators.borrow()[&ids[kind].context].statuses;
            let number = statuses[ids[kind].rank as usize][0].fetch_add(1, Relaxed) + 1;
            Some((kind, Awaited::Collective(barrier(number), Vec::new())))
        }
        Stall::Receive(peer) => Some((
            0,
            Awaited::Messages(vec![Transfer { is_send: false, peer: Some(peer as u32), tag: 0 }]),
        )),
    };
    for (kind, id) in ids.iter().enumerate() {
        let wait = wait.clone().filter(|wait| wait.0 == kind).map(|wait| (thread.now(), wait.1));
        stalled.ranks.borrow_mut().insert((id.context, id.rank), (world.rank, wait));
    }
    sleep(2000).await;
    if own == 0 {
        stalled.faults.replace(plan.faults.clone());
    }
    sleep(plan.asker.map_or(0, |asker| asker.1)).await;
    thread.with(|Protocol { queries, peers, .. }| {
        if plan.asker.is_some_and(|asker| asker.0 == own) {
            stalled.asked.replace(Some(peers.now));
            queries.ask(peers);
        }
        if plan.warns && wait.is_some() {
            queries.want_verdict(peers, Duration::from_secs(60));
        }
    });
    sleep(3000).await;
    let warning = thread.with(|protocol| protocol.queries.take_verdict()).flatten();
    stalled.warnings.borrow_mut().extend(warning.map(|text| (thread.process.index, text)));
    sleep(3000).await;
}
