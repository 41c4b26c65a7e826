//! The most recent calls, messages and waits of one rank, in the Trace Event Format.

use super::entry::Entry;
use super::file::{Origin, Unfinished};
use serde_json::json;
use std::collections::VecDeque;
use std::fmt::{self, Write as _};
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
/// A time that may grow has room for any number, and lies within so many aligned bytes.
const WIDTH: usize = 21;
const ALIGNMENT: usize = 32;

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
    Message {
        peer: Option<usize>,
        received: bool,
        bytes: u64,
    },
    Wait {
        first: [u32; NAMED_PEERS],
        peers: usize,
    },
    /// A call that is no collective, and has not finished.
    Other,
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
    changes: u64,
    running: Option<(Instant, Call)>,
}

impl Timeline {
    pub(super) fn new() -> Self {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let epoch = wall.as_secs() / EPOCH_SECONDS * EPOCH_SECONDS;
        let origin = (Instant::now(), wall - Duration::from_secs(epoch));
        Self { origin, epoch, events: VecDeque::new(), dropped: 0, changes: 0, running: None }
    }

    pub(super) fn without_events(&self) -> Self {
        Self { events: VecDeque::new(), ..*self }
    }

    pub(super) fn length(&self) -> usize {
        self.events.len()
    }

    pub(super) fn reserve(&mut self, events: usize) {
        self.events.reserve(events.next_power_of_two());
    }

    /// Gives `copy` at most `most` more events. True once it has all of them.
    pub(super) fn copy_to(&self, copy: &mut Self, most: usize) -> bool {
        // The last may have grown.
        copy.events.pop_back();
        let dropped = (self.dropped - copy.dropped).min(copy.events.len() as u64);
        copy.events.drain(..dropped as usize);
        copy.events.extend(self.events.range(copy.events.len()..).take(most));
        (copy.dropped, copy.changes, copy.running) = (self.dropped, self.changes, self.running);
        copy.events.len() == self.events.len()
    }

    /// True if that drops any.
    pub fn keep_newest(&mut self, most: usize) -> bool {
        let excess = self.events.len().saturating_sub(most);
        self.events.drain(..excess);
        self.dropped += excess as u64;
        excess > 0
    }

    /// Adds an event that ends now.
    fn push(&mut self, start: Instant, what: What) {
        if self.events.len() == MOST_EVENTS {
            self.events.pop_front();
            self.dropped += 1;
        }
        self.changes += 1;
        self.events.push_back(Event { start, end: Instant::now(), what });
    }

    pub(super) fn begin(&mut self, routine: &'static str, sequence: u64) {
        let call = Call { routine, sequence, algorithm: None, payload: [0; 2], bytes: None };
        (self.running, self.changes) = (Some((Instant::now(), call)), self.changes + 1);
    }

    /// Forgets the running collective, whose end will not be told.
    pub(super) fn pause(&mut self) {
        (self.running, self.changes) = (None, self.changes + 1);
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

    /// A number that differs once there are other events, and not only longer ones.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// The events that may grow: the running collective, the other `calls`, and the last wait.
    fn growing<'a>(
        &'a self,
        calls: &'a [Unfinished],
        now: Instant,
    ) -> Vec<(Event, Option<&'a Unfinished>)> {
        // A wait may have grown since `now`, and must stay within its call.
        let end = self.events.back().map_or(now, |last| last.end.max(now));
        let running =
            self.running.map(|(start, call)| (Event { start, end, what: What::Call(call) }, None));
        let other = |call: &'a Unfinished| {
            let start =
                now.checked_sub(Duration::from_nanos(call.nanoseconds)).unwrap_or(self.origin.0);
            (Event { start, end, what: What::Other }, Some(call))
        };
        let others = calls.iter().filter(|call| call.sequence.is_none()).map(other);
        let wait = self.events.back().filter(|last| matches!(last.what, What::Wait { .. }));
        running.into_iter().chain(others).chain(wait.map(|wait| (*wait, None))).collect()
    }

    /// A slice's duration, or the end of an asynchronous one.
    fn last_time(&self, event: &Event) -> Micros {
        let is_slice = matches!(event.what, What::Call(_) | What::Wait { .. });
        let start = if is_slice { self.nanos(event.start) } else { 0 };
        Micros(self.nanos(event.end).saturating_sub(start))
    }

    /// The text for each offset that [`write`](Self::write) has given.
    pub fn growing_times(&self, calls: &[Unfinished], now: Instant) -> Vec<String> {
        let text =
            |(event, _): &(Event, _)| format!("{:>WIDTH$}", self.last_time(event).to_string());
        self.growing(calls, now).iter().map(text).collect()
    }

    /// The records of one event, up to their last time. Messages overlap, so each is an asynchronous
    /// pair. All names are collrs's own, and need no escapes.
    fn open_records(
        &self,
        text: &mut String,
        (event, other): &(Event, Option<&Unfinished>),
        track: &Track,
        number: usize,
    ) -> fmt::Result {
        let (Track { ids, number: id, rank }, start) = (track, Micros(self.nanos(event.start)));
        let pair = |text: &mut String, name: &str, category: &str, args: fmt::Arguments| {
            let both = format_args!(
                "{ids},\"name\":\"{name}\",\"cat\":\"{category}\",\"id\":\"{id}.{number}\""
            );
            write!(
                text,
                ",\n{{\"ph\":\"b\",{both},\"args\":{{{args}}},\"ts\":{start}}},\n{{\"ph\":\"e\",{both},\"ts\":"
            )
        };
        match (event.what, other) {
            (What::Call(Call { routine, sequence, algorithm, payload, bytes }), _) => {
                write!(
                    text,
                    ",\n{{\"ph\":\"X\",{ids},\"name\":\"{routine}\",\"cat\":\"collective\","
                )?;
                write!(
                    text,
                    "\"args\":{{\"sequence\":{sequence},\"finished\":{}",
                    bytes.is_some()
                )?;
                if let (Some(bytes), [sent, received]) = (bytes, payload) {
                    write!(text, ",\"bytes\":{bytes},\"sent\":{sent},\"received\":{received}")?;
                }
                algorithm.map_or(Ok(()), |name| write!(text, ",\"algorithm\":\"{name}\""))?;
            }
            (What::Wait { first, peers }, _) => {
                write!(text, ",\n{{\"ph\":\"X\",{ids},\"name\":\"wait\",\"cat\":\"wait\",")?;
                write!(
                    text,
                    "\"args\":{{\"ranks\":{:?},\"peers\":{peers}",
                    &first[..peers.min(NAMED_PEERS)]
                )?;
            }
            (What::Message { peer, received, bytes }, _) => {
                let (name, peer) = (if received { "recv" } else { "send" }, peer.unwrap_or(*rank));
                return pair(
                    text,
                    name,
                    "message",
                    format_args!("\"peer\":{peer},\"bytes\":{bytes}"),
                );
            }
            (What::Other, Some(Unfinished { call, peer, tag: Some(tag), .. })) => {
                let peer = json!(peer);
                return pair(
                    text,
                    call,
                    "message",
                    format_args!("\"peer\":{peer},\"tag\":{tag},\"finished\":false"),
                );
            }
            (What::Other, other) => {
                let name = other.map_or("", |other| &other.call);
                return pair(text, name, "membership", format_args!("\"finished\":false"));
            }
        }
        write!(text, "}},\"ts\":{start},\"dur\":")
    }

    /// Writes the file as of `now`, with the unfinished `calls`. Gives the offsets of the times that
    /// may grow, none of which crosses a page.
    pub fn write(
        &self,
        out: &mut impl Write,
        origin: &Origin,
        calls: &[Unfinished],
        now: Instant,
    ) -> io::Result<Vec<u64>> {
        let Origin { rank, communicator, host, pid, id, .. } = origin;
        let title = format!("{communicator}: rank {rank} ({host}, pid {pid})");
        // Each rank of each communicator is a process of its own, so that files can be joined.
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((id, communicator));
        let number = ((hash as u32 % 0x3fff + 1) << 16) + *rank as u32;
        let track =
            Track { ids: format!("\"pid\":{number},\"tid\":{number}"), number, rank: *rank };
        let label = json!({
            "ph": "M", "name": "process_name", "pid": number, "tid": number,
            "args": { "name": title },
        });
        let about = json!({
            "version": VERSION, "dropped": self.dropped, "epoch": self.epoch, "origin": origin,
        });
        let mut text = format!(
            "{{\"otherData\":{about},\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{label}"
        );
        let (growing, times) = (self.growing(calls, now), self.growing_times(calls, now));
        let has_last = growing.last().is_some_and(|it| matches!(it.0.what, What::Wait { .. }));
        let settled = self.events.iter().take(self.events.len() - usize::from(has_last));
        let all = growing
            .iter()
            .map(|(event, other)| (event, *other))
            .chain(settled.map(|it| (it, None)));
        let mut all = Vec::from_iter(all.enumerate());
        // A call comes before the waits within it.
        all.sort_by_key(|(_, (event, _))| (event.start, std::cmp::Reverse(event.end)));
        let (mut offsets, mut written) = (vec![0; growing.len()], 0);
        for (number, (event, other)) in all {
            self.open_records(&mut text, &(*event, other), &track, number)
                .map_err(io::Error::other)?;
            if let Some(time) = times.get(number) {
                let padding =
                    (written + text.len()).next_multiple_of(ALIGNMENT) - written - text.len();
                text += &" ".repeat(padding);
                offsets[number] = (written + text.len()) as u64;
                text += time;
            } else {
                write!(text, "{}", self.last_time(event)).map_err(io::Error::other)?;
            }
            text.push('}');
            out.write_all(text.as_bytes())?;
            written += text.len();
            text.clear();
        }
        writeln!(out, "{text}\n]}}").map(|()| offsets)
    }
}

/// What every record of a file has.
struct Track {
    ids: String,
    number: u32,
    rank: usize,
}

/// Nanoseconds, shown as microseconds.
struct Micros(u64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

#[test]
fn a_copy_in_pieces_is_exact_while_events_come_and_go() {
    let (mut timeline, now, mut next) = (Timeline::new(), Instant::now(), 0..);
    let mut add = |timeline: &mut Timeline, count: usize| {
        next.by_ref().take(count).for_each(|bytes| timeline.message(now, None, false, bytes));
    };
    add(&mut timeline, MOST_EVENTS - 1000);
    let (mut copy, mut bursts) = (timeline.without_events(), [10, 5000, 0, 70_000].into_iter());
    while !timeline.copy_to(&mut copy, 3000) {
        add(&mut timeline, bursts.next().unwrap_or(700));
    }
    assert!(copy.dropped == timeline.dropped && copy.dropped > 70_000);
    assert!(copy.events.iter().map(|it| it.what).eq(timeline.events.iter().map(|it| it.what)));
}
