//! The model's constants, and the time that they give a formula.
//!
//! A round costs a latency, plus the time of its busiest resource: a rank, a host's cores, or a
//! host's link. Where ranks outnumber cores, it also costs a pass of the scheduler over the host's
//! ranks. The estimates rank the algorithms; they do not predict a call's time.

use super::formulas::Formula;
use super::patterns::{Layout, Stage, doublings};
use super::{Estimate, Exclusion, Machine, Paths};

/// A rank's time to copy a block within its own memory, before the bytes.
const LOCAL_COPY: f64 = 0.03;
/// The same for each byte.
const LOCAL_BYTE: f64 = 1.0 / 10_000.0;
/// A core's time to go from one rank to the next.
const CONTEXT_SWITCH: f64 = 2.5;
/// The interface's speed when no rank reports one: 10 Gbit/s.
const INTERFACE_BYTES_PER_SECOND: u64 = 1_250_000_000;
/// The share of that speed to count on. Links are shaped, shared or virtual; and too little faith
/// costs a few latencies, where too much multiplies the time.
const INTERFACE_SHARE: f64 = 0.1;
/// What the network carries for each message, besides its payload.
const HEADER_BYTES: f64 = 100.0;
/// A stage is *wide* if a rank has more connections than this, times the logarithm of the job.
const PEERS_PER_DOUBLING: f64 = 2.0;
/// A wide stage must move this much through a rank to be worth its connections.
const WIDE_LEAST_BYTES: f64 = 32_768.0;
/// The factor for a wide stage's streams getting in each other's way.
const WIDE_SURCHARGE: f64 = 1.1;
/// So many peers may be polled in any job, and any number for messages larger than this.
const FEW_POLLS: f64 = 8.0;
const SMALL_BYTES: f64 = 256.0;

/// The first segment goes through the rounds in turn. The others follow it at the pace of the
/// busiest resource: a rank, a host's cores, or a host's link.
pub fn estimate(machine: &Machine, layout: &Layout, formula: &Formula) -> Estimate {
    let stages = || formula.stages.iter().filter(|stage| stage.rounds > 0.0);
    let widest = PEERS_PER_DOUBLING * doublings(layout.ranks());
    let mut surcharge = 1.0;
    for stage in stages().filter(|stage| stage.connections > widest) {
        if stage.connections * stage.bytes < WIDE_LEAST_BYTES {
            return Err(Exclusion::Connections(stage.connections as usize));
        }
        surcharge = WIDE_SURCHARGE;
    }

    // The job's polling would grow with the square of its ranks. Ranks that share cores do not spin,
    // and pay more for each further round.
    let swarms = |stage: &&Stage| stage.polls > widest.max(FEW_POLLS) && stage.bytes <= SMALL_BYTES;
    if let Some(stage) = stages().find(swarms).filter(|_| layout.crowding <= 1.0) {
        return Err(Exclusion::Polling(stage.polls as usize));
    }

    // A single round streams, and needs no segments.
    let streams = stages().map(|stage| stage.rounds).sum::<f64>() <= 1.0;
    let segments = if streams {
        1.0
    } else {
        (formula.block / machine.chunk_for(formula.block as usize) as f64).max(1.0)
    };
    let (mut first, mut longest_wait, mut loads) = (0.0, 0.0, [0.0; 3]);
    for stage in stages() {
        let (wait, busy) = round(machine, layout, stage, stage.bytes / segments);
        first += stage.rounds * (wait + most(busy));
        longest_wait = wait.max(longest_wait);
        let [rank, cores, link] = busy;
        loads[0] += rank * stage.turns;
        loads[1] += cores * stage.rounds;
        loads[2] += link * stage.turns;
    }
    Ok(surcharge * (first + (segments - 1.0) * (longest_wait + most(loads))))
}

/// One round's wait, and how long it occupies the busiest rank, host's cores and host's link.
fn round(machine: &Machine, layout: &Layout, stage: &Stage, bytes: f64) -> (f64, [f64; 3]) {
    let Paths { within_host: local, between_hosts: network } = machine.paths;
    let [near, far] =
        [local, network].map(|link| link.message_time + bytes * (1.0 / link.bandwidth));
    let copies = stage.copies * LOCAL_COPY + stage.copies.min(1.0) * bytes * LOCAL_BYTE;
    let rank = stage.local.rank * near + stage.remote.rank * far + copies;
    let average = (stage.local.job * near + stage.remote.job * far) / layout.size + copies;

    let reported = machine.network_bytes_per_second.filter(|&speed| speed > 0);
    let speed = reported.unwrap_or(INTERFACE_BYTES_PER_SECOND) as f64 * INTERFACE_SHARE / 1e6;
    let link = stage.link * (bytes + HEADER_BYTES) / speed;

    // Where ranks share cores, a round takes a pass of the scheduler over all of them. A round that
    // only one rank waits for fits into the next pass.
    let switches = if layout.crowding > 1.0 && !stage.collects { layout.crowding } else { 0.0 };
    let latency = if stage.link > 0.0 { network.latency } else { local.latency };
    (latency + switches * CONTEXT_SWITCH, [rank, average * layout.crowding, link])
}

fn most(times: [f64; 3]) -> f64 {
    times.into_iter().fold(0.0, f64::max)
}
