//! Where rows go as they finish: two files for each sweep, a table, and a progress bar.

use super::file::Sweep;
use super::point::Point;
use super::row::{Row, Verdict, bus_bytes, upstream_bytes};
use super::units::{joined, one_line};
use crate::text::{Outcome, bytes, counted};
use indicatif::{ProgressBar, ProgressStyle};
use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

/// Prints a line. A reader that has gone is no reason to stop a sweep.
pub fn print(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// The heading of [`columns`].
pub fn heading() -> String {
    layout(["operation", "type", "mesh", "mask", "groups", "each group", "input"])
}

/// What tells a point from the others, in a table.
pub fn columns(point: &Point) -> String {
    let grid = &point.grid;
    let operation = match point.pair {
        Some([source, target]) => format!("send {source} to {target}"),
        None => point.operation.to_string(),
    };
    let (groups, each) = (grid.group_count().to_string(), grid.group_name());
    let (mesh, mask, input) =
        (joined(&grid.shape), joined(&grid.mask()), bytes(point.input_bytes()));
    layout([&operation, point.data_type.name(), &mesh, &mask, &groups, &each, &input])
}

fn layout([operation, data_type, mesh, mask, groups, each, input]: [&str; 7]) -> String {
    format!("{operation:13} {data_type:6} {mesh:8} {mask:8} {groups:>6}  {each:18} {input:>9}")
}

pub fn make_folder(folder: &Path) -> Result<(), String> {
    std::fs::create_dir_all(folder)
        .map_err(|error| format!("cannot make the folder {}: {error}", folder.display()))
}

struct Sink {
    path: PathBuf,
    file: File,
}

impl Sink {
    fn create(path: PathBuf) -> Result<Self, String> {
        match File::create(&path) {
            Ok(file) => Ok(Self { path, file }),
            Err(error) => Err(format!("cannot write {}: {error}", path.display())),
        }
    }

    /// One write for each line, so that a sweep that is stopped leaves whole rows.
    fn write(&mut self, line: &str) -> Result<(), String> {
        let written = self.file.write_all(line.as_bytes());
        written.map_err(|error| format!("cannot write {}: {error}", self.path.display()))
    }
}

pub struct Output {
    folder: PathBuf,
    /// The simulated machine, if there is one.
    machine: Option<String>,
    stems: HashSet<String>,
    /// The TSV and the JSON Lines of the current sweep, from its first row on.
    sinks: Option<[Sink; 2]>,
    bar: ProgressBar,
    skipped: usize,
    wrong: usize,
}

impl Output {
    pub fn new(folder: &Path, sweeps: &[Sweep], machine: Option<String>) -> Result<Self, String> {
        make_folder(folder)?;
        // The bar draws only on a terminal.
        let bar = ProgressBar::new(sweeps.iter().map(|sweep| sweep.points.len() as u64).sum());
        let style = ProgressStyle::with_template("[{bar:30}] {pos}/{len} {elapsed} {wide_msg}");
        bar.set_style(style.expect("the template is valid").progress_chars("=> "));
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_secs(1));
        }
        let (folder, stems) = (folder.into(), HashSet::new());
        Ok(Self { folder, machine, stems, sinks: None, bar, skipped: 0, wrong: 0 })
    }

    fn print(&self, line: String) {
        self.bar.suspend(|| print(line));
    }

    pub fn begin_sweep(&mut self, sweep: &Sweep) {
        self.sinks = None;
        let machine = self.machine.as_ref().map(|machine| format!(", simulated on {machine}"));
        self.print(one_line(&format!("# {}{}", sweep.name, machine.unwrap_or_default())));
        self.print(format!(
            "{} {:>13} {:>9} {:>9}  algorithm",
            heading(),
            "p50 us",
            "bus GB/s",
            "upstream"
        ));
    }

    pub fn begin_point(&self, point: &Point) {
        let (operation, input) = (point.operation, bytes(point.input_bytes()));
        self.bar.set_message(format!("{operation} of {input} over {}", point.grid.group_name()));
    }

    /// Makes a sweep's files. Sweeps of one name get `-2`, `-3` and so on.
    fn open(&mut self, sweep: &Sweep, first: &Row) -> Result<[Sink; 2], String> {
        let name = Path::new(&sweep.name).file_stem().unwrap_or_default().to_string_lossy();
        let mut stem = name.to_string();
        for copy in 2.. {
            if self.stems.insert(stem.clone()) {
                break;
            }
            stem = format!("{name}-{copy}");
        }
        let mark = if self.machine.is_some() { ".simulated" } else { "" };
        let create = |ending| Sink::create(self.folder.join(format!("{stem}{mark}.{ending}")));
        let mut sinks = [create("tsv")?, create("jsonl")?];
        sinks[0].write(&first.tsv_header()).map(|()| sinks)
    }

    pub fn write(&mut self, sweep: &Sweep, point: &Point, verdict: &Verdict) -> Result<(), String> {
        let row = Row::new(&sweep.name, point, verdict, self.machine.as_deref());
        let mut sinks = self.sinks.take().map_or_else(|| self.open(sweep, &row), Ok)?;
        sinks[0].write(&row.tsv())?;
        sinks[1].write(&(serde_json::to_string(&row).expect("a row is plain data") + "\n"))?;
        self.sinks = Some(sinks);

        let outcome = match verdict {
            Verdict::Skipped(reason) => {
                self.skipped += 1;
                format!(" skipped: {reason}")
            }
            Verdict::Measured(measured) => {
                self.wrong += usize::from(measured.is_wrong());
                let time = measured.microseconds().median();
                let [bus, upstream] = [bus_bytes(point), upstream_bytes(point)]
                    .map(|bytes| measured.bandwidth(bytes).median());
                let algorithm = measured.algorithm().unwrap_or("-".into());
                let alarm = if measured.is_wrong() { "  WRONG RESULTS" } else { "" };
                format!("{time:>13.1} {bus:>9.3} {upstream:>9.3}  {algorithm}{alarm}")
            }
        };
        self.print(format!("{} {outcome}", columns(point)));
        self.bar.inc(1);
        Ok(())
    }

    pub fn end(self) -> Outcome {
        self.bar.finish_and_clear();
        let (points, skipped) = (self.bar.position() as usize, self.skipped);
        let done = if self.machine.is_some() { "simulated" } else { "measured" };
        let (all, folder) = (counted(points, "point"), self.folder.display());
        print(format!(
            "# {all}: {} {done}, {skipped} skipped; rows are in {folder}",
            points - skipped
        ));
        match self.wrong {
            0 => Ok(ExitCode::SUCCESS),
            wrong => Err(format!("{wrong} of {all} had wrong results").into()),
        }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
