//! Lists a sweep's points, and runs none.

use super::file::Sweep;
use super::memory;
use super::output::{columns, heading, print};
use super::point::{Grid, Point};
use super::units::one_line;
use crate::text::bytes;
use crate::text::counted;
use collrs::internal::config::Settings;

/// The first items and the last, of `count`.
fn abridged(count: usize, most: usize, item: impl Fn(usize) -> String, gap: &str) -> String {
    let shown = if count <= most { count } else { most - 2 };
    let mut items = Vec::from_iter((0..shown).map(&item));
    if shown < count {
        items.extend(["...".into(), item(count - 1)]);
    }
    items.join(gap)
}

/// Such as "{0,2} {1,3}".
fn members(grid: &Grid) -> String {
    let groups = Vec::from_iter(grid.groups());
    let group = |index: usize| {
        let ranks: &[usize] = &groups[index];
        format!("{{{}}}", abridged(ranks.len(), 8, |at| ranks[at].to_string(), ","))
    };
    abridged(groups.len(), 4, group, " ")
}

pub fn list(sweeps: &[Sweep], settings: &Settings, obstacle: impl Fn(&Point) -> Option<String>) {
    let (mut points, mut skipped) = (0, 0);
    for sweep in sweeps {
        print(format!("# {}", one_line(&sweep.name)));
        print(format!("{} {:>10} {:>10}", heading(), "buffers", "job memory"));
        for curve in sweep.points.chunk_by(|a, b| (a.line, &a.grid) == (b.line, &b.grid)) {
            print(format!("# line {}: groups {}", curve[0].line, members(&curve[0].grid)));
            for point in curve {
                let memory = bytes(memory::needed(point, point.grid.ranks(), settings));
                let skip = obstacle(point).map(|reason| format!("  skipped: {reason}"));
                (points, skipped) = (points + 1, skipped + usize::from(skip.is_some()));
                let (buffers, skip) = (bytes(point.buffers()), skip.unwrap_or_default());
                print(format!("{} {buffers:>10} {memory:>10}{skip}", columns(point)));
            }
        }
    }
    print(format!(
        "# {}: {} to run, {skipped} skipped",
        counted(points, "point"),
        points - skipped
    ));
}
