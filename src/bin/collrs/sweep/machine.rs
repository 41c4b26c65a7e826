//! The options that describe a machine, and points priced on it.

use super::point::Point;
use super::row::Measured;
use super::units::{joined, parse_rate, parse_time};
use super::values;
use crate::text::counted;
use collrs::internal::config::Settings;
use collrs::internal::simulate::{Price, Simulator, Speeds, Wiring};

#[derive(clap::Args)]
#[group(id = "machine")]
#[command(next_help_heading = "Simulation")]
pub struct Args {
    /// Price the points on a described machine, and start no ranks.
    ///
    /// It takes the algorithm, schedules and segments that a job would under the same COLLRS_
    /// settings, and walks every message with clocks. That choice knows hosts but not a torus; try
    /// others with COLLRS_ALGO. A machine has up to 4096 ranks. Bytes within a node count as shm,
    /// and the others as tcp.
    ///
    /// Messages share the links that they cross, whichever group they belong to. On a torus they
    /// take the axes in order, each the shorter way round. A switch is never the bottleneck. Each
    /// rank has a core, and arithmetic and caches cost nothing. A call of many segments is
    /// extrapolated from its first ones, so the simulator's own time follows the number of messages
    /// and not their size.
    #[arg(long, requires = "wiring", conflicts_with = "ranks")]
    simulate: bool,

    /// Hosts on one switch: 8x4 for eight hosts of four ranks, 7+8, or each rank's host (a,b,a,b).
    #[arg(long, group = "wiring", requires = "simulate")]
    hosts: Option<String>,

    /// Nodes in a grid that wraps round, such as 4x4x8.
    #[arg(long, value_name = "SHAPE", group = "wiring", requires = "simulate")]
    #[arg(value_parser = values::shape)]
    torus: Option<Shape>,

    /// The ranks on each node of the torus.
    #[arg(
        long,
        value_name = "N",
        default_value_t = 2,
        requires = "torus",
        conflicts_with = "hosts"
    )]
    ranks_per_node: usize,

    /// From host to host, or of one hop on a torus.
    #[arg(long, value_name = "TIME", default_value = "5us", requires = "simulate")]
    #[arg(value_parser = parse_time)]
    link_latency: f64,

    /// The payload that a link carries in each direction.
    #[arg(long, value_name = "RATE", default_value = "100Gbit/s", requires = "simulate")]
    #[arg(value_parser = parse_rate)]
    link_bandwidth: f64,

    /// How fast a rank copies within its node.
    #[arg(long, value_name = "RATE", default_value = "10GB/s", requires = "simulate")]
    #[arg(value_parser = parse_rate)]
    memory_bandwidth: f64,

    /// A rank's own time to send a message over a link, or to receive one.
    #[arg(long, value_name = "TIME", default_value = "1us", requires = "simulate")]
    #[arg(value_parser = parse_time)]
    overhead: f64,

    /// The extra time of a link on which long TCP streams between different nodes meet.
    ///
    /// Only algorithms of one round, such as direct, make those, with blocks over 64 KiB.
    #[arg(long, value_name = "PERCENT", default_value_t = 0, requires = "simulate")]
    #[arg(value_parser = clap::value_parser!(u32).range(0..=1000))]
    congestion: u32,
}

/// Under its own name, clap would take a `Vec` for an option that repeats.
type Shape = Vec<usize>;

pub struct Machine {
    simulator: Simulator,
    pub description: String,
}

impl Machine {
    /// The machine that the options describe, if they do.
    pub fn new(args: &Args, settings: &Settings) -> collrs::Result<Option<Self>> {
        let Args {
            ranks_per_node, link_latency, link_bandwidth, memory_bandwidth, overhead, ..
        } = *args;
        let (wiring, name) = match (args.hosts.clone(), args.torus.clone()) {
            (Some(hosts), _) => (Wiring::Hosts(hosts.clone()), format!("hosts {hosts}")),
            (_, Some(shape)) => {
                let name =
                    format!("torus {}, {} a node", joined(&shape), counted(ranks_per_node, "rank"));
                (Wiring::Torus { shape, ranks_per_node }, name)
            }
            (None, None) => return Ok(None),
        };
        let congestion = f64::from(args.congestion) / 100.0;
        let speeds =
            Speeds { link_latency, link_bandwidth, memory_bandwidth, overhead, congestion };
        let [latency, overhead] = [link_latency, overhead].map(|time| (time * 1e6) as f32);
        let [link, memory] = [link_bandwidth, memory_bandwidth].map(|rate| (rate / 1e9) as f32);
        let description = format!(
            "{name}; links {link} GB/s, {latency} us, congestion {}%; memory {memory} GB/s; \
             overhead {overhead} us",
            args.congestion
        );
        Ok(Some(Self { simulator: Simulator::new(&wiring, speeds, settings)?, description }))
    }

    pub fn lack_of_ranks(&self, point: &Point) -> Option<String> {
        point.lack_of_ranks(self.simulator.ranks(), "the machine")
    }

    /// The price of a point that the machine has the ranks for.
    pub fn price(&mut self, point: &Point) -> collrs::Result<Measured> {
        let (case, groups) = (point.case(), Vec::from_iter(point.grid.groups()));
        let Price { seconds, algorithms, local_bytes, remote_bytes } = match point.pair {
            Some(pair) => {
                let pairs = Vec::from_iter(groups.iter().map(|group| pair.map(|end| group[end])));
                self.simulator.transfer(case.size(), &pairs)
            }
            None => {
                let operation = case.operation.to_string();
                self.simulator.collective(&operation, case.data_type, case.count, &groups)?
            }
        };
        let sent = local_bytes + remote_bytes;
        Ok(Measured {
            seconds: vec![seconds],
            algorithms: algorithms.into_iter().map(Into::into).collect(),
            traffic: [sent, sent, local_bytes, remote_bytes],
            wrong: None,
        })
    }
}
