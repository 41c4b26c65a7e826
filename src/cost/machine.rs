//! What the model is given, and what it answers.

use crate::schedule::Topology;
use crate::types::Collective;

/// What a transport's links cost, and what they can do. Times are in microseconds.
#[derive(Debug)]
pub struct Capabilities {
    /// In statistics and settings.
    pub name: &'static str,
    /// In sentences.
    pub title: &'static str,
    /// From a send until the peer sees it.
    pub latency: f64,
    /// A core's time to write a message, or to read one.
    pub message_time: f64,
    /// The bytes that a core writes or reads in a microsecond.
    pub bandwidth: f64,
    /// Whether a receiver can read a send's buffer where it lies.
    pub zero_copy_reads: bool,
    /// Whether a send to several peers costs as much as a send to one.
    pub writes_once_for_many: bool,
    /// Whether a link is memory that its reader polls. If not, each peer needs a connection.
    pub polls_memory: bool,
    /// Whether the control plane makes its connections.
    pub dials: bool,
}

/// The links between two ranks, by where those are.
#[derive(Clone, Copy, Debug)]
pub struct Paths {
    pub within_host: &'static Capabilities,
    pub between_hosts: &'static Capabilities,
}

/// What the ranks agreed at init.
#[derive(Clone, Debug)]
pub struct Machine {
    pub topology: Topology,
    /// The usable cores of each host.
    pub cores: Vec<usize>,
    pub paths: Paths,
    /// The slowest interface speed that the ranks reported, if any.
    pub network_bytes_per_second: Option<u64>,
    /// The bytes of a block in one segment, if the user has set that.
    pub chunk: Option<usize>,
}

impl Machine {
    /// The bytes in one segment of a block of `bytes`. Between hosts every hop adds a segment's time
    /// on the wire, so a block is cut finely; on one host a segment only has to stay in the cache.
    pub fn chunk_for(&self, bytes: usize) -> usize {
        const MOST: usize = 128 << 10;
        // Larger segments come in bursts that a slow link drops: 16 KiB for each 10 Gbit/s.
        let tens =
            self.network_bytes_per_second.map_or(1, |speed| speed / 1_250_000_000).clamp(1, 8);
        let fine =
            (bytes / 128).clamp((bytes / 16).clamp(8 << 10, 16 << 10), (16 << 10) * tens as usize);
        self.chunk.unwrap_or(if self.topology.hosts().len() > 1 { fine } else { MOST })
    }
}

/// A call, as far as the choice depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Query {
    pub collective: Collective,
    /// The count times the element size: one rank's block, where a buffer has one for each rank.
    pub bytes: usize,
    /// The size of a partial result's element over that of the call's.
    pub widening: usize,
    /// Whether ranks may combine in any order.
    pub any_order: bool,
}

impl Query {
    /// The query that a call's algorithm is chosen by: sizes up to one power of two share a choice.
    pub fn rounded(&self) -> Self {
        Self { bytes: self.bytes.min(1 << 48).next_power_of_two(), ..*self }
    }
}

/// An algorithm's estimated microseconds for a call, or why it may not be chosen.
pub type Estimate = Result<f64, Exclusion>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exclusion {
    /// With one rank, every algorithm is the first.
    Alone,
    /// It does not follow the fixed tree, and the order matters.
    Order,
    /// It is hierarchical, and there is one host, or one rank on each.
    NoHierarchy,
    /// A rank would connect to this many peers, for a small call.
    Connections(usize),
    /// Every rank would poll this many peers, for small messages.
    Polling(usize),
}
