//! The most recent calls, messages and waits of one rank, in the Trace Event Format.

use super::entry::Entry;
use super::file::Origin;
use serde_json::{Value, json};
use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::time::{Duration, Instant, SystemTime};

/// Older events are dropped.
const MOST_EVENTS: usize = 1 << 16;
/// A wait's event names at most this many peers.
const NAMED_PEERS: usize = 4;
/// Viewers read times as doubles, which would lose the nanoseconds of a Unix time. So times count
/// from a multiple of this, about 12 days, which ranks that start together share.
const EPOCH_SECONDS: u64 = 1 << 20;
const VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
struct Call {
    routine: &'static str,
    sequence: u64,
    algorithm: Option<&'static str>,
    /// Payload sent, then received.
    payload: [u64; 2],
    /// `None` until it has finished.
    bytes: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum What {
    Call(Call),
    Message { peer: Option<usize>, received: bool, bytes: u64 },
    Wait { first: [u32; NAMED_PEERS], peers: usize },
}

#[derive(Clone, Copy)]
struct Event {
    start: Instant,
    end: Instant,
    what: What,
}

#[derive(Clone)]
pub struct Timeline {
    /// One moment on both clocks. The wall clock lines up the ranks' files.
    origin: (Instant, Duration),
    /// The Unix time, in seconds, from which the wall clock is counted.
    epoch: u64,
    events: VecDeque<Event>,
    dropped: u64,
    running: Option<(Instant, Call)>,
}

impl Timeline {
    pub(super) fn new() -> Self {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let epoch = wall.as_secs() / EPOCH_SECONDS * EPOCH_SECONDS;
        let origin = (Instant::now(), wall - Duration::from_secs(epoch));
        Self { origin, epoch, events: VecDeque::new(), dropped: 0, running: None }
    }

    /// Adds an event that ends now.
    fn push(&mut self, start: Instant, what: What) {
        if self.events.len() == MOST_EVENTS {
            self.events.pop_front();
            self.dropped += 1;
        }
        self.events.push_back(Event { start, end: Instant::now(), what });
    }

    pub(super) fn begin(&mut self, routine: &'static str, sequence: u64) {
        let call = Call { routine, sequence, algorithm: None, payload: [0; 2], bytes: None };
        self.running = Some((Instant::now(), call));
    }

    /// Forgets the running collective, whose end will not be told.
    pub(super) fn pause(&mut self) {
        self.running = None;
    }

    /// Adds to the running collective, and ends it if `entry` does.
    pub(super) fn progress(&mut self, entry: &Entry) {
        let Some((_, call)) = &mut self.running else { return };
        call.algorithm = entry.algorithm.map(|(name, _)| name).or(call.algorithm);
        call.bytes = entry.call;
        for message in &entry.messages {
            call.payload[usize::from(message.received)] += message.bytes;
        }
        if let Some((start, call)) = self.running.take_if(|_| entry.call.is_some()) {
            self.push(start, What::Call(call));
        }
    }

    pub(super) fn message(
        &mut self,
        posted: Instant,
        peer: Option<usize>,
        received: bool,
        bytes: u64,
    ) {
        self.push(posted, What::Message { peer, received, bytes });
    }

    pub(super) fn wait(&mut self, peers: &[usize], before: Duration, more: Duration) {
        let now = Instant::now();
        let first = std::array::from_fn(|at| peers.get(at).map_or(0, |peer| *peer as u32));
        let what = What::Wait { first, peers: peers.len() };
        match self.events.back_mut() {
            Some(last) if last.what == what && !before.is_zero() => last.end = now,
            last => {
                // Waits are timed by another clock, whose error must not make slices overlap.
                let earliest = last.map_or(self.origin.0, |last| last.end);
                let earliest = self.running.map_or(earliest, |(start, _)| start.max(earliest));
                let start = now.checked_sub(more).map_or(earliest, |start| start.max(earliest));
                self.push(start, what);
            }
        }
    }

    /// Nanoseconds since the epoch.
    fn nanos(&self, at: Instant) -> u64 {
        (self.origin.1 + at.saturating_duration_since(self.origin.0)).as_nanos() as u64
    }

    /// The records of one event. Messages overlap, so each is an asynchronous pair.
    fn records(&self, event: &Event, id: String, rank: usize) -> Vec<Value> {
        let (start, end) = (self.nanos(event.start), self.nanos(event.end));
        let [start, end, duration] = [start, end, end - start].map(|nanos| nanos as f64 / 1e3);
        let slice = |name: &str, category: &str, args: Value| {
            vec![json!({
                "ph": "X", "name": name, "cat": category, "ts": start, "dur": duration,
                "args": args,
            })]
        };
        match event.what {
            What::Call(Call { routine, sequence, algorithm, payload, bytes }) => {
                let mut args = json!({ "sequence": sequence, "finished": bytes.is_some() });
                if let Some(bytes) = bytes {
                    args["bytes"] = bytes.into();
                    (args["sent"], args["received"]) = (payload[0].into(), payload[1].into());
                }
                if let Some(algorithm) = algorithm {
                    args["algorithm"] = algorithm.into();
                }
                slice(routine, "collective", args)
            }
            What::Wait { first, peers } => {
                let args = json!({ "ranks": first[..peers.min(NAMED_PEERS)], "peers": peers });
                slice("wait", "wait", args)
            }
            What::Message { peer, received, bytes } => {
                let name = if received { "recv" } else { "send" };
                let mark = |phase: &str, ts: f64| json!({ "ph": phase, "name": name, "cat": "message", "id": id, "ts": ts });
                let mut begin = mark("b", start);
                begin["args"] = json!({ "peer": peer.unwrap_or(rank), "bytes": bytes });
                vec![begin, mark("e", end)]
            }
        }
    }

    pub fn write(&self, out: &mut impl Write, origin: &Origin) -> io::Result<()> {
        let Origin { rank, communicator, host, pid, id, .. } = origin;
        let title = format!("{communicator}: rank {rank} ({host}, pid {pid})");
        // Each rank of each communicator is a process of its own, so that files can be joined.
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((id, communicator));
        let track = ((hash as u32 % 0x3fff + 1) << 16) + *rank as u32;
        let label = json!({
            "ph": "M", "name": "process_name", "pid": track, "tid": track,
            "args": { "name": title },
        });
        let about = json!({
            "version": VERSION, "dropped": self.dropped, "epoch": self.epoch, "origin": origin,
        });
        write!(
            out,
            "{{\"otherData\":{about},\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{label}"
        )?;
        let end = Instant::now();
        let running =
            self.running.map(|(start, call)| Event { start, end, what: What::Call(call) });
        let mut events: Vec<_> = self.events.iter().chain(&running).collect();
        // A call comes before the waits within it.
        events.sort_by_key(|event| (event.start, std::cmp::Reverse(event.end)));
        for (number, event) in events.into_iter().enumerate() {
            for mut record in self.records(event, format!("{track}.{number}"), *rank) {
                (record["pid"], record["tid"]) = (track.into(), track.into());
                write!(out, ",\n{record}")?;
            }
        }
        writeln!(out, "\n]}}")
    }
}
