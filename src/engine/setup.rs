//! Makes a rank's engine, from its membership and its settings.

use super::endpoints::Endpoints;
use super::executor::Engine;
use super::failure_detector::FailureDetector;
use super::run::Run;
use super::shared::SharedState;
use super::{idle, stopwatch};
use crate::algorithms::Algorithm;
use crate::config::{Settings, ZeroCopy};
use crate::control::{Membership, RankTable};
use crate::cost::Machine;
use crate::plan::{Limits, Planner};
use crate::schedule::Topology;
use crate::stats::Counters;
use crate::transport::{self, LinkId, Links};
use crate::types::Collective;
use crate::wire::Lane;
use std::sync::Arc;
use std::time::Duration;

pub struct Setup<'a> {
    pub name: String,
    pub timeout: Option<Duration>,
    pub settings: &'a Settings,
    pub planner: Planner,
}

impl Setup<'_> {
    pub(super) fn engine(self, member: Membership) -> Engine {
        let Self { name, timeout, settings, planner } = self;
        let rank_table = &member.rank_table;
        let (rank, ranks) = (rank_table.rank, rank_table.members.len());
        let mut endpoints = Endpoints::new(links(&member, settings), ranks);
        endpoints.always_zero_copy = settings.zero_copy == ZeroCopy::Always;
        endpoints.most_spins =
            idle::spins(rank_table.own().crowded, endpoints.links.polls_slowly());
        endpoints.spins = endpoints.most_spins;
        let limits =
            Limits { scratch_bytes: settings.staging_size, depth: settings.pipeline_depth };
        let mut run = Run::new(planner, limits, rank, ranks, settings.deterministic);
        let own = rank_table.own().architecture;
        run.mixes_architectures = rank_table.members.iter().any(|it| it.architecture != own);
        let detector = FailureDetector::new(settings.warn_interval);
        let counters = counters(&endpoints.links, ranks, settings);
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
        paths: transport::capabilities_for(settings.transport, members[0].is_only_host),
        network_bytes_per_second: members.iter().filter_map(|member| member.link_speed).min(),
        chunk: settings.chunk_size,
    }
}

fn links(member: &Membership, settings: &Settings) -> Links {
    let RankTable { members, rank, local_ranks } = &member.rank_table;
    let control = member.control_plane(settings);
    let setup = transport::Setup {
        context: member.context,
        members,
        rank: *rank,
        local_ranks,
        settings,
        control,
    };
    Links::open(member.segment.clone(), &setup, || member.network())
}

fn counters(links: &Links, ranks: usize, settings: &Settings) -> Counters {
    stopwatch::calibrate();
    let algorithms = || {
        let of = |it: Collective| Algorithm::of(it).map(move |its| (it.routine(), its.name()));
        Collective::ALL.iter().copied().flat_map(of).collect()
    };
    let transport = |peer| links.capabilities(LinkId::new(peer, Lane::Collective)).name;
    Counters::new((0..ranks).map(transport).collect(), algorithms, settings.trace.is_some())
}
