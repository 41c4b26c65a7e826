//! Statistics as tables with units.

use super::names::{Name, USUAL_TRANSPORTS};
use super::snapshot::{Statistic, Statistics};
use crate::types::Routine;
use crate::units;
use comfy_table::{CellAlignment, ColumnConstraint, Table, Width, presets};
use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;

/// A longer cell wraps.
const WIDEST: u16 = 256;
/// Line separators, and the characters that change the direction of what follows.
const STEERS_TEXT: [RangeInclusive<char>; 2] = ['\u{2028}'..='\u{202e}', '\u{2066}'..='\u{2069}'];

pub(super) fn bytes(value: u64) -> String {
    format!("{:.2}", units::bytes(value))
}

pub(super) fn time(nanoseconds: u64) -> String {
    format!("{:.2}", units::scaled(nanoseconds as f64, 1000.0, &["ns", "us", "ms", "s"]))
}

/// Text from a user or a file, without the characters that would break a line or steer a terminal.
pub fn printable(text: &str) -> String {
    let show = |c: char| {
        if c.is_control() || STEERS_TEXT.iter().any(|it| it.contains(&c)) {
            c.escape_default().collect()
        } else {
            String::from(c)
        }
    };
    text.chars().map(show).collect()
}

/// A blank line and aligned columns, unless there are no rows.
pub fn table(
    f: &mut fmt::Formatter,
    heading: &[impl ToString],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> fmt::Result {
    let mut table = Table::new();
    if table.load_style(presets::NOTHING).add_rows(rows).is_empty() {
        return Ok(());
    }
    table.set_header(heading.iter().map(ToString::to_string));
    for column in table.column_iter_mut() {
        column.set_constraint(ColumnConstraint::UpperBoundary(Width::Fixed(WIDEST)));
        match column.index {
            0 => _ = column.set_padding((0, 0)),
            _ => column.set_padding((2, 0)).set_cell_alignment(CellAlignment::Right),
        }
    }
    writeln!(f, "\n{}", table.trim_fmt())
}

fn traffic(payload: [Statistic; 2]) -> [String; 5] {
    let [sent, received] = payload;
    let largest = bytes(sent.max.max(received.max));
    let (out, into) = (sent.count.to_string(), received.count.to_string());
    [bytes(sent.value), out, bytes(received.value), into, largest]
}

impl Statistics {
    /// All of the report but the peers.
    pub(super) fn summarise(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let totals = self.totals();
        writeln!(f, "calls:    {}", totals.calls.count)?;
        for (label, received, all, shm, tcp, device) in [
            ("sent:    ", false, totals.sent, totals.shm_sent, totals.tcp_sent, totals.device_sent),
            (
                "received:",
                true,
                totals.received,
                totals.shm_received,
                totals.tcp_received,
                totals.device_received,
            ),
        ] {
            let [sum, shm, tcp] = [all, shm, tcp].map(|part| bytes(part.value));
            let others = String::from_iter(self.built_in().filter_map(|(name, part)| match name {
                Name::Transport(name, way)
                    if way == received && !USUAL_TRANSPORTS.contains(&name) =>
                {
                    Some(format!(", {} {}", name.to_uppercase(), bytes(part.value)))
                }
                _ => None,
            }));
            let device = match device.count {
                0 => String::new(),
                _ => format!(", device to device {}", bytes(device.value)),
            };
            writeln!(
                f,
                "{label} {sum} in {} messages (shared memory {shm}, TCP {tcp}{others}{device})",
                all.count
            )?;
        }
        let Statistic { count, value, max } = totals.wait;
        writeln!(f, "waiting:  {} in {count} waits (longest {})", time(value), time(max))?;

        let heading =
            ["operation", "calls", "size", "sent", "messages", "received", "messages", "largest"];
        table(f, &heading, Routine::ALL.iter().flat_map(|&routine| self.rows_of(routine)))?;

        let named = self.iter().filter(|(name, _)| Name::parse(name).is_none());
        let row = |(name, Statistic { count, value, max })| {
            vec![printable(name), count.to_string(), value.to_string(), max.to_string()]
        };
        table(f, &["statistic", "count", "value", "max"], named.map(row))
    }

    /// A routine that was used, and under it the algorithms that were.
    fn rows_of(&self, routine: Routine) -> Vec<Vec<String>> {
        let calls = self.of(Name::Calls(routine));
        let payload = [false, true].map(|received| self.of(Name::Payload(routine, received)));
        if calls.count == 0 && payload == [Statistic::default(); 2] {
            return Vec::new();
        }
        let row = |label: String, calls: Statistic, traffic: [String; 5]| {
            [label, calls.count.to_string(), bytes(calls.value)]
                .into_iter()
                .chain(traffic)
                .collect()
        };
        let algorithms = self.built_in().filter_map(|(name, runs)| match name {
            Name::Algorithm(of, name) if of == routine && runs.count > 0 => {
                Some(row(format!("  {}", printable(name)), runs, Default::default()))
            }
            _ => None,
        });
        std::iter::once(row(routine.to_string(), calls, traffic(payload)))
            .chain(algorithms)
            .collect()
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.summarise(f)?;
        let peers = self.built_in().filter_map(|(name, statistic)| match name {
            Name::Peer(peer, _) | Name::PeerWait(peer) if statistic.count > 0 => Some(peer),
            _ => None,
        });
        let row = |peer: usize| {
            let [to, from] = [false, true].map(|received| self.of(Name::Peer(peer, received)));
            let wait = self.of(Name::PeerWait(peer));
            vec![
                peer.to_string(),
                bytes(to.value),
                bytes(from.value),
                time(wait.value),
                time(wait.max),
            ]
        };
        let heading = ["peer", "sent to", "received from", "waited for", "longest wait"];
        table(f, &heading, peers.collect::<BTreeSet<_>>().into_iter().map(row))
    }
}
