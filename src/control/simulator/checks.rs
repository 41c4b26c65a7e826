//! What must hold after a run.

use super::process::{Call, index_of};
use super::scenario::{Fault, Kind};
use super::world::World;
use std::collections::BTreeMap;
use std::time::Duration;

macro_rules! ensure {
    ($holds:expr, $($why:tt)*) => {
        if !$holds {
            return Err(format!($($why)*));
        }
    };
}

impl World {
    pub fn check(&self) -> Result<(), String> {
        self.every_call_ends()?;
        self.survivors_agree()?;
        self.no_healthy_rank_is_left_out()?;
        self.deaths_are_reported_in_a_second()?;
        self.nothing_leaks()
    }

    fn is_harmed(&self, program: u32) -> bool {
        self.nodes[self.programs[program as usize].0].is_harmed
    }

    fn has_had(&self, is_meant: impl Fn(&Fault) -> bool) -> bool {
        self.struck.iter().any(is_meant)
    }

    fn every_call_ends(&self) -> Result<(), String> {
        for (program, (process, end)) in self.programs.iter().enumerate() {
            ensure!(
                end.is_some() || self.nodes[*process].ended.is_some(),
                "a call never ends: program {program}"
            );
        }
        Ok(())
    }

    /// Of all that recover one communicator, at most one group goes on, whatever the network does.
    /// With a whole network and no timeout, every call that makes a communicator is all or none.
    fn survivors_agree(&self) -> Result<(), String> {
        let (calls, mut first) = (self.shared.calls.borrow(), BTreeMap::new());
        let is_whole = matches!(self.shared.scenario.kind, Kind::Harmless | Kind::Crashes);
        for call in calls.iter().filter(|call| !["barrier", "init"].contains(&call.name)) {
            // A rank that aborts in the last step has voted already.
            if call.outcome.is_ok() || (is_whole && !self.is_harmed(call.program)) {
                let other: &Call = first.entry((call.name, call.occasion)).or_insert(call);
                let is_alone = matches!(call.outcome, Ok((0, _))) && other.program != call.program;
                ensure!(
                    call.outcome.as_ref().ok() == other.outcome.as_ref().ok() && !is_alone,
                    "survivors disagree: {other:?}, and {call:?}"
                );
            }
        }
        Ok(())
    }

    fn no_healthy_rank_is_left_out(&self) -> Result<(), String> {
        let (scenario, calls) = (&self.shared.scenario, self.shared.calls.borrow());
        let host = |program: usize| scenario.hosts[self.programs[program].0];
        let has_failed = |program: &usize| !matches!(self.programs[*program].1, Some(Ok(())));
        let lost = Vec::from_iter((0..self.programs.len()).filter(has_failed));
        let mut failures = calls.iter().filter(|call| call.outcome.is_err());
        match (scenario.kind, &self.struck[..]) {
            (Kind::Harmless, _) => ensure!(
                lost.is_empty() && failures.clone().count() == 0,
                "a harmless fault failed {:?}",
                failures.next()
            ),
            (Kind::Crashes, _) => {
                let failed =
                    failures.find(|call| call.name == "recover" && !self.is_harmed(call.program));
                ensure!(failed.is_none(), "a healthy rank was left out: {failed:?}");
            }
            (Kind::OneCut, [Fault::Cut(paths, _)]) => {
                let is_one_end = |end: usize| lost.iter().all(|program| host(*program) == end);
                ensure!(
                    is_one_end(paths[0].0) || is_one_end(paths[0].1),
                    "one cut path lost {lost:?}"
                );
            }
            (Kind::Partition, [Fault::Cut(paths, _)]) => {
                let is_apart = |program: &usize| {
                    paths.contains(&(host(0), host(*program)))
                        || paths.contains(&(host(*program), host(0)))
                };
                let (far, near): (Vec<_>, Vec<_>) = (0..self.programs.len()).partition(is_apart);
                ensure!(
                    lost == if near.len() >= far.len() { &far[..] } else { &near[..] },
                    "of {near:?} and {far:?}, {lost:?} were lost"
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn deaths_are_reported_in_a_second(&self) -> Result<(), String> {
        if self.has_had(|fault| matches!(fault, Fault::Stop(_) | Fault::Cut(..) | Fault::Abort)) {
            return Ok(());
        }
        let (calls, communicators) =
            (self.shared.calls.borrow(), self.shared.communicators.borrow());
        let mut deaths = BTreeMap::new();
        for call in calls.iter().filter(|call| call.name == "barrier") {
            let death = deaths.entry(call.occasion.0).or_insert_with(|| {
                let members = communicators[&call.occasion.0].table.members.iter();
                let nodes = members.map(|member| &self.nodes[index_of(member.address.name)]);
                nodes.filter(|node| node.is_harmed).filter_map(|node| node.ended).min()
            });
            let limit = death.map(|death| death.max(call.times[0]) + Duration::from_secs(1));
            ensure!(
                limit.is_none_or(|limit| call.times[1] <= limit),
                "a death was reported late: {call:?}"
            );
        }
        Ok(())
    }

    fn nothing_leaks(&self) -> Result<(), String> {
        for (index, node) in self.nodes.iter().enumerate() {
            ensure!(
                node.ended.is_some() || node.process.protocol.borrow().is_empty(),
                "process {index} leaks"
            );
        }
        Ok(())
    }
}
