//! Prices calls on a described machine, for `collrs sweep --simulate`. It is pure.
//!
//! The algorithm, its schedules and its segments are those that a job would get. `trace` lists
//! their messages, `network` routes them, and `walk` gives them times.
//!
//! Groups that lie alike on the nodes are walked together, and unlike ones get fixed shares of the
//! links that they have in common. A test holds the byte counts to those of real ranks.

mod network;
#[cfg(test)]
mod tests;
mod trace;
mod walk;

pub use network::{Speeds, Wiring};

use crate::algorithms::{Algorithm, Forced, find};
use crate::config::Settings;
use crate::cost::{Capabilities, Machine, Paths, Query};
use crate::engine::LARGEST_EAGER;
use crate::error::{Error, Result};
use crate::plan::{Layout, Limits, Plan, Planner};
use crate::reduce::{Operator, Reducer};
use crate::schedule::{Span, Topology};
use crate::tuning::{self, Shape, Tuned};
use crate::types::{Collective, DataType, ReduceOp};
use network::Network;
use std::sync::Arc;
use trace::Trace;
use walk::Walk;

/// What one call costs, when all groups make it at once.
#[derive(Clone, Debug, Default)]
pub struct Price {
    /// Until the last rank has finished.
    pub seconds: f64,
    /// The names of the groups' algorithms. Groups that lie differently on the nodes may differ.
    pub algorithms: Vec<&'static str>,
    /// The payload that all ranks send within their nodes.
    pub local_bytes: u128,
    /// The payload that all ranks send to other nodes.
    pub remote_bytes: u128,
}

/// A described machine, and the settings of a job on it.
pub struct Simulator {
    network: Network,
    settings: Settings,
    forced: Forced,
    /// Those of the last call. A sweep's next size will mostly want them again.
    traces: Vec<(Choice, Trace)>,
}

/// All that a trace depends on.
#[derive(Clone, PartialEq)]
struct Choice {
    collective: Collective,
    algorithm: Algorithm,
    topology: Topology,
}

/// The groups that lie alike on the nodes, and so run the same schedules.
struct Class<'a> {
    groups: Vec<&'a [usize]>,
    choice: Choice,
    plan: Arc<Plan>,
    layout: Layout,
    depth: usize,
    /// The size of an element, and of a partial's.
    widths: [usize; 2],
}

impl Class<'_> {
    /// The elements of `block`, over all segments.
    fn elements(&self, block: usize) -> usize {
        let cut = |segment| self.layout.cut(&self.plan, None, Span::input(block), segment).count;
        let last = self.layout.segments - 1;
        cut(0) * last + cut(last)
    }

    /// What all groups send, if each sends its blocks this many `times`: plain, and partial.
    fn bytes(&self, times: &[Vec<u64>; 2]) -> u128 {
        let mut bytes = 0;
        for (times, width) in times.iter().zip(self.widths) {
            for (block, &times) in times.iter().enumerate() {
                bytes += u128::from(times) * self.elements(block) as u128 * width as u128;
            }
        }
        bytes * self.groups.len() as u128
    }

    fn walk<'a>(&'a self, network: &'a Network, trace: &'a Trace) -> Walk<'a> {
        let (segments, blocks) = (self.layout.segments, self.plan.blocks);
        let all: f64 = (0..blocks).map(|block| self.elements(block) as f64).sum();
        let block = self.widths.map(|width| all / blocks as f64 / segments as f64 * width as f64);
        Walk { network, trace, groups: &self.groups, segments, depth: self.depth, block }
    }
}

fn paths(settings: &Settings) -> Paths {
    crate::transport::capabilities(settings.transport)
}

impl Simulator {
    /// A machine with a core for each rank.
    pub fn new(wiring: &Wiring, speeds: Speeds, settings: &Settings) -> Result<Self> {
        if let links @ Capabilities { polls_memory: false, .. } = paths(settings).within_host {
            let name = links.name;
            let text =
                format!("COLLRS_TRANSPORT is {name}, but a simulated node always shares memory");
            return Err(Error::argument(text));
        }
        Ok(Self {
            network: Network::new(wiring, speeds)?,
            forced: Forced::parse(settings.algo.as_deref().unwrap_or_default())?,
            settings: settings.clone(),
            traces: Vec::new(),
        })
    }

    /// The machine's rank count.
    pub fn ranks(&self) -> usize {
        self.network.topology.size()
    }

    /// Each of `groups` makes the collective `operation` with this `count`. A reduction is a sum.
    ///
    /// # Panics
    /// If a group is empty, or has a rank that the machine lacks.
    pub fn collective(
        &mut self,
        operation: &str,
        dtype: DataType,
        count: usize,
        groups: &[Vec<usize>],
    ) -> Result<Price> {
        let all = Collective::ALL.iter().copied();
        let collective = find("operation", operation, all, Collective::name)?;
        let mut classes: Vec<Class> = Vec::new();
        for group in groups {
            let topology = Topology::new(group.iter().map(|&r| self.network.topology.host_of(r)));
            match classes.iter_mut().find(|class| class.choice.topology == topology) {
                Some(class) => class.groups.push(group),
                None => classes.push(self.plan(collective, dtype, count, topology, group)?),
            }
        }

        // The old traces go first, as each may take hundreds of megabytes.
        self.traces.retain(|(choice, _)| classes.iter().any(|class| class.choice == *choice));
        for (index, Class { choice, .. }) in classes.iter().enumerate() {
            let kept = self.traces.iter().position(|(kept, _)| kept == choice);
            let entry = kept.map(|kept| self.traces.remove(kept)).unwrap_or_else(|| {
                (choice.clone(), Trace::of(collective, choice.algorithm, &choice.topology))
            });
            self.traces.insert(index, entry);
        }

        let (mut price, mut walks) = (Price::default(), Vec::new());
        for (class, (_, trace)) in classes.iter().zip(&self.traces) {
            price.algorithms.push(class.choice.algorithm.name());
            price.local_bytes += class.bytes(&trace.sends[0]);
            price.remote_bytes += class.bytes(&trace.sends[1]);
            walks.push(class.walk(&self.network, trace));
        }
        Ok(Price { seconds: self.together(&walks), ..price })
    }

    /// The first rank of each pair sends `bytes` to the second.
    ///
    /// # Panics
    /// If the machine lacks one of the ranks.
    pub fn transfer(&self, bytes: usize, pairs: &[[usize; 2]]) -> Price {
        let network = &self.network;
        let trace = &Trace::transfer(bytes > LARGEST_EAGER);
        let groups = &Vec::from_iter(pairs.iter().map(|pair| &pair[..]));
        let walk = Walk { network, trace, groups, segments: 1, depth: 1, block: [bytes as f64; 2] };
        let node = |rank| network.topology.host_of(rank);
        let near = pairs.iter().filter(|&&[from, to]| node(from) == node(to)).count();
        Price {
            seconds: self.together(&[walk]),
            algorithms: Vec::new(),
            local_bytes: near as u128 * bytes as u128,
            remote_bytes: (pairs.len() - near) as u128 * bytes as u128,
        }
    }

    /// Chooses and cuts as the executor does.
    fn plan<'a>(
        &self,
        collective: Collective,
        dtype: DataType,
        count: usize,
        topology: Topology,
        group: &'a [usize],
    ) -> Result<Class<'a>> {
        let shape = Shape::new(&topology, paths(&self.settings), false);
        let Tuned { settings, rules } = tuning::apply(&self.settings, &shape)?;
        let (element, depth) = (dtype.size(), settings.pipeline_depth);
        let (mut partial, mut any_order) = (element, true);
        if collective.reduces() {
            let sum = Operator::Builtin(ReduceOp::Sum);
            sum.check(dtype)?;
            let reducer = Reducer::new(&sum, dtype, group.len());
            partial = reducer.partial_size();
            any_order = reducer.order_free() || !settings.deterministic;
        }
        let machine = Machine {
            cores: topology.hosts().iter().map(Vec::len).collect(),
            topology: topology.clone(),
            paths: paths(&settings),
            network_bytes_per_second: Some(self.network.speeds.link_bandwidth as u64),
            chunk: settings.chunk_size,
        };
        let planner =
            Planner::new(machine, 0, self.forced.clone()).with_rules(rules.unwrap_or_default());
        let (bytes, widening) = (count * element, partial / element);
        let algorithm = planner.choose(&Query { collective, bytes, widening, any_order });
        let plan = planner.find(collective, algorithm, 0, false);
        let limits = Limits { scratch_bytes: settings.staging_size, depth };
        // A call that only moves data is cut by bytes.
        let (count, element, partial) =
            if collective.reduces() { (count, element, partial) } else { (bytes, 1, 1) };
        let layout = Layout::new(&plan, collective, count, partial, &limits, &planner.machine);
        let choice = Choice { collective, algorithm, topology };
        Ok(Class { groups: vec![group], choice, plan, layout, depth, widths: [element, partial] })
    }

    /// Each link's seconds for a byte.
    fn pace(&self, walks: &[Walk]) -> Vec<f64> {
        let Speeds { link_bandwidth, congestion, .. } = self.network.speeds;
        let mut pace = vec![1.0 / link_bandwidth; self.network.links()];
        let mut first_stream = vec![None; pace.len()];
        for walk in walks.iter().filter(|_| congestion > 0.0) {
            walk.long_streams(|link, nodes| {
                if *first_stream[link].get_or_insert(nodes) != nodes {
                    pace[link] = (1.0 + congestion) / link_bandwidth;
                }
            });
        }
        pace
    }

    /// When the last of `walks` ends. They do not keep step with each other, so each gets a fixed
    /// share of a link: its share of the bytes, but no less than its share of the groups there.
    fn together(&self, walks: &[Walk]) -> f64 {
        let pace = self.pace(walks);
        if let [only] = walks {
            return only.seconds(&pace);
        }
        let mut total = vec![(0.0, 0.0); pace.len()];
        for usage in walks.iter().map(Walk::usage) {
            for (total, (bytes, groups)) in total.iter_mut().zip(usage) {
                *total = (total.0 + bytes, total.1 + groups);
            }
        }
        let seconds = |walk: &Walk| {
            let mut pace = pace.clone();
            for ((pace, all), (bytes, groups)) in pace.iter_mut().zip(&total).zip(walk.usage()) {
                if groups > 0.0 {
                    *pace *= f64::min(all.0 / bytes, all.1 / groups);
                }
            }
            walk.seconds(&pace)
        };
        walks.iter().map(seconds).fold(0.0, f64::max)
    }
}
