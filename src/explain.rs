//! Says which algorithm a call would get and why, for `collrs explain`.

use crate::algorithms::{self, Algorithm, Forced, find};
use crate::config::{Settings, Transport};
use crate::cost::{self, Estimate, Exclusion, Machine, Paths, Query};
use crate::error::{Error, Result};
use crate::reduce::{Operator, Reducer};
use crate::schedule::{Place, Schedule, Topology};
use crate::tuning::{self, Shape, Size, Tuned};
use crate::types::{Collective, DataType, ReduceOp};
use crate::units::counted;
use std::fmt;

const MOST_RANKS: usize = Topology::MOST_DESCRIBED;

/// A call on a described job, in the user's words.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    /// The collective's name.
    pub operation: &'a str,
    /// The count times the element size.
    pub bytes: usize,
    /// The element type's name.
    pub dtype: &'a str,
    /// The operator's name, or `premulsum`.
    pub operator: &'a str,
    /// The rank count. It may be left to `hosts`.
    pub ranks: Option<usize>,
    /// Ranks on each host, as `7+8` or `8x4`, or each rank's host, as `a,b,a,b`.
    pub hosts: Option<&'a str>,
    /// The cores of each host; one for each rank if not given.
    pub cores: Option<usize>,
    /// The speed that the interfaces report, in megabits a second.
    pub link_megabits: Option<u64>,
    /// The rank whose schedule is shown.
    pub rank: usize,
    /// The root of a rooted call.
    pub root: usize,
}

/// The answer to a [`Request`], to be displayed.
pub struct Explanation {
    machine: Machine,
    query: Query,
    /// The type, the operator and the root, as far as they matter.
    details: String,
    algorithm: Algorithm,
    /// Completes "because ...".
    why: &'static str,
    /// What the tuning, if there is one, says of the job.
    tuning: Option<String>,
    rank: usize,
    schedule: Schedule,
}

/// Chooses as a communicator with these settings would.
pub fn explain(request: &Request, settings: &Settings) -> Result<Explanation> {
    let all = Collective::ALL.iter().copied();
    let collective = find("operation", request.operation, all, Collective::name)?;
    let dtype = find("type", request.dtype, DataType::ALL.iter().copied(), DataType::name)?;
    let (operator_name, operator) = operator(request.operator, dtype)?;
    let mut machine = machine(request, settings)?;
    let mut hosts = machine.topology.hosts().iter().zip(&machine.cores);
    let crowded = hosts.any(|(ranks, &cores)| ranks.len() > cores);
    let shape = Shape::new(&machine.topology, machine.paths, crowded);
    let tuned = tuning::apply(settings, &shape)?;
    machine.chunk = tuned.settings.chunk_size;
    let (topology, size) = (&machine.topology, machine.topology.size());
    for (what, rank) in [("rank", request.rank), ("root", request.root)] {
        if rank >= size {
            return Err(Error::argument(format!("{what} {rank} is not below the {size} ranks")));
        }
    }

    let bytes = if collective == Collective::Barrier { 0 } else { request.bytes };
    let mut query = Query { collective, bytes, widening: 1, any_order: !settings.deterministic };
    let (mut details, mut premultiplies) = (String::new(), false);
    if collective.reduces() {
        operator.check(dtype)?;
        if !bytes.is_multiple_of(dtype.size()) {
            return Err(Error::argument(format!("{bytes} bytes is no whole number of {dtype}")));
        }
        let reducer = Reducer::new(&operator, dtype, size);
        query.widening = reducer.partial_size() / reducer.element_size();
        query.any_order |= reducer.order_free();
        premultiplies = reducer.premultiplies();
        details = format!(", {dtype} {operator_name}");
    }
    let root = if collective.is_rooted() { request.root } else { 0 };
    if collective.is_rooted() {
        details += &format!(", root {root}");
    }

    let forced = Forced::parse(settings.algo.as_deref().unwrap_or_default())?.get(collective);
    let (algorithm, why) = match (forced, tuned.rules.as_ref().and_then(|it| it.find(&query))) {
        (Some(algorithm), _) => (algorithm, "COLLRS_ALGO asks for it"),
        (_, Some(algorithm)) => (algorithm, "COLLRS_TUNING has a rule for it"),
        _ => (cost::choose(&machine, &query.rounded()), "it has the lowest estimate"),
    };
    let tuning = describe(&tuned, &shape);
    let rank = request.rank;
    let schedule = algorithms::build(collective, algorithm, Place { rank, size, root, topology });
    let schedule = if premultiplies { schedule.premultiplied() } else { schedule };
    Ok(Explanation { machine, query, details, algorithm, why, tuning, rank, schedule })
}

fn describe(Tuned { settings, rules }: &Tuned, shape: &Shape) -> Option<String> {
    let name = &settings.tuning.as_ref()?.name;
    if rules.is_none() {
        return Some(format!("{name} has no entry for {shape}"));
    }
    let chunk = settings.chunk_size.map_or("the default".into(), |size| Size(size).to_string());
    let (staging, depth) = (Size(settings.staging_size), settings.pipeline_depth);
    Some(format!("{name}; chunk size {chunk}, staging size {staging}, pipeline depth {depth}"))
}

fn operator(text: &str, dtype: DataType) -> Result<(&'static str, Operator)> {
    let choices = ReduceOp::ALL.iter().copied().map(Some).chain([None]);
    let name = |op: Option<ReduceOp>| op.map_or("premulsum", ReduceOp::name);
    let op = find("operator", text, choices, name)?;
    Ok((name(op), op.map_or(Operator::PreMulSum { dtype, scalar: [0; 16] }, Operator::Builtin)))
}

fn machine(request: &Request, settings: &Settings) -> Result<Machine> {
    let topology = match (request.hosts, request.ranks) {
        (Some(text), _) => Topology::parse(text).ok_or_else(|| {
            Error::argument(format!(
                "hosts is {text:?}; expected ranks on each host, such as 7+8 or 8x4, or each \
                 rank's host, such as a,b,a,b, with at most {MOST_RANKS} ranks"
            ))
        })?,
        (None, Some(ranks @ 1..=MOST_RANKS)) => Topology::single_host(ranks),
        (None, _) => {
            return Err(Error::argument(format!("give hosts, or 1 to {MOST_RANKS} ranks")));
        }
    };
    let (size, hosts) = (topology.size(), topology.hosts());
    if let Some(ranks) = request.ranks.filter(|&ranks| ranks != size) {
        return Err(Error::argument(format!("the hosts have {size} ranks, not {ranks}")));
    }
    if settings.transport == Transport::Shm && hosts.len() > 1 {
        return Err(Error::argument("COLLRS_TRANSPORT is shm, but there are several hosts"));
    }
    Ok(Machine {
        cores: hosts.iter().map(|ranks| request.cores.unwrap_or(ranks.len())).collect(),
        paths: crate::transport::capabilities_for(settings.transport, hosts.len() == 1),
        network_bytes_per_second: request.link_megabits.map(|speed| speed.saturating_mul(125_000)),
        chunk: settings.chunk_size,
        topology,
    })
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { machine, query, details, algorithm, why, tuning, rank, schedule } = self;
        let Query { collective, bytes, .. } = *query;
        let (size, hosts) = (machine.topology.size(), machine.topology.hosts().len());
        let per_rank = collective.input_per_rank() || collective.output_per_rank();
        let each = if per_rank { " a block" } else { "" };
        let Paths { within_host, between_hosts } = machine.paths;
        let used = [(hosts < size, within_host), (hosts > 1, between_hosts)];
        let mut titles: Vec<_> = used.iter().filter(|it| it.0).map(|it| it.1.title).collect();
        titles.dedup();
        let links =
            if size == 1 { String::new() } else { format!(", over {}", titles.join(" and ")) };
        writeln!(f, "call:      {collective} of {}{each}{details}", counted(bytes, "byte"))?;
        writeln!(f, "job:       {} on {}{links}", counted(size, "rank"), counted(hosts, "host"))?;
        if let Some(tuning) = tuning {
            writeln!(f, "tuning:    {tuning}")?;
        }
        writeln!(f, "algorithm: {algorithm}, because {why}\n")?;
        if query.rounded().bytes > bytes.max(1) {
            writeln!(
                f,
                "estimates are for {} bytes, the next power of two",
                query.rounded().bytes
            )?;
        }

        for (candidate, estimate) in cost::estimates(machine, &query.rounded()) {
            let mark = if candidate == *algorithm { '*' } else { ' ' };
            writeln!(f, "{mark} {candidate:<22}{}", verdict(estimate))?;
        }
        let (rounds, blocks) =
            (counted(schedule.rounds.len(), "round"), counted(schedule.blocks, "block"));
        let scratch = schedule.scratch.len() + schedule.partial.len();
        writeln!(f, "\nschedule of rank {rank}: {rounds}, {blocks}, {scratch} of scratch")?;
        schedule.fmt(f)
    }
}

fn verdict(estimate: Estimate) -> String {
    let why = match estimate {
        Ok(microseconds) => return format!("{microseconds:>12.1} us"),
        Err(Exclusion::Alone) => "one rank has nobody to talk to".into(),
        Err(Exclusion::Order) => "it changes the bits (COLLRS_DETERMINISTIC=0 allows it)".into(),
        Err(Exclusion::NoHierarchy) => "it needs several hosts, and ranks that share one".into(),
        Err(Exclusion::Polling(peers)) => {
            format!("{peers} peers are too many to poll for a small call")
        }
        Err(Exclusion::Connections(peers)) => {
            format!("{peers} TCP peers are too many for a small call")
        }
    };
    format!("excluded: {why}")
}
