//! Makes a rank's engine, from its membership and its settings.

use super::endpoints::Endpoints;
use super::executor::Engine;
use super::failure_detector::FailureDetector;
use super::run::Run;
use super::shared::SharedState;
use super::{idle, stopwatch};
use crate::algorithms::{Algorithm, Forced};
use crate::config::{Settings, Transport, ZeroCopy};
use crate::control::Membership;
use crate::cost::Machine;
use crate::plan::{Limits, Planner};
use crate::schedule::Topology;
use crate::stats::Counters;
use crate::transport::{Links, Neighbour};
use crate::tuning::Rules;
use crate::types::Collective;
use std::sync::Arc;
use std::time::Duration;

pub struct Setup<'a> {
    pub name: String,
    pub timeout: Option<Duration>,
    pub settings: &'a Settings,
    pub forced: Forced,
    pub rules: Rules,
}

impl Setup<'_> {
    pub(super) fn engine(self, member: Membership) -> Engine {
        let Self { name, timeout, settings, forced, rules } = self;
        let rank_table = &member.rank_table;
        let (rank, ranks) = (rank_table.rank, rank_table.members.len());
        let mut endpoints = Endpoints::new(links(&member, settings), ranks);
        endpoints.always_lends = settings.zero_copy == ZeroCopy::Always;
        let limits =
            Limits { scratch_bytes: settings.staging_size, depth: settings.pipeline_depth };
        let planner = Planner::new(machine(&member, settings), rank, forced).with_rules(rules);
        let run = Run::new(planner, limits, rank, ranks, settings.deterministic);
        let detector = FailureDetector::new(
            idle::spins(rank_table.own().crowded, member.uses_tcp()),
            settings.warn_interval,
        );
        let counters = counters(&member, settings);
        Engine::new(
            Arc::new(SharedState::new(member, name, counters, timeout)),
            endpoints,
            run,
            detector,
        )
    }
}

pub fn machine(member: &Membership, settings: &Settings) -> Machine {
    let members = &member.rank_table.members;
    let topology = Topology::new(members.iter().map(|member| member.group));
    // Ranks that a split left out still compete for a crowded host's cores.
    let cores = |ranks: &Vec<usize>| match &members[ranks[0]] {
        host if host.crowded => host.cores.min(ranks.len().saturating_sub(1)).max(1),
        host => host.cores,
    };
    Machine {
        cores: topology.hosts().iter().map(cores).collect(),
        topology,
        shared_memory: settings.transport != Transport::Tcp,
        network_bytes_per_second: members.iter().filter_map(|member| member.link_speed).min(),
        chunk: settings.chunk_size,
    }
}

fn links(member: &Membership, settings: &Settings) -> Links {
    let rank_table = &member.rank_table;
    let mut links = Links::new(
        member.segment.clone(),
        &rank_table.local_ranks,
        rank_table.rank,
        settings.staging_size,
    );
    for (rank, peer) in rank_table.members.iter().enumerate() {
        let neighbour = match settings.zero_copy {
            ZeroCopy::Off => break,
            _ if peer.address.name == rank_table.own().address.name => Neighbour::Thread,
            ZeroCopy::Mapped => Neighbour::Process(None),
            ZeroCopy::Auto | ZeroCopy::Always => Neighbour::Process(Some(peer.pid)),
        };
        links.introduce(rank, neighbour);
    }
    links
}

fn counters(member: &Membership, settings: &Settings) -> Counters {
    stopwatch::calibrate();
    let algorithms = Collective::ALL.iter().flat_map(|&collective| {
        Algorithm::of(collective).map(move |algorithm| (collective.routine(), algorithm.name()))
    });
    let shared_memory = member.rank_table.local_ranks.iter().map(Option::is_some).collect();
    Counters::new(shared_memory, algorithms, settings.trace.is_some())
}
