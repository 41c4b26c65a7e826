//! Results as tables, printed line by line.

use super::results::{Document, Row};
use crate::runner::timing::geometric_mean;
use std::io::{self, Write};

/// More variants than this get a line each, and not a column.
const MOST_COLUMNS: usize = 11;

/// Takes the rows of one case at a time, one for each variant.
#[derive(Default)]
pub struct Table {
    /// What the lines so far are about, which a heading has said.
    subject: String,
    /// The heading of each column but the first, and its ratios so far.
    ratios: Vec<(String, Vec<f64>)>,
}

fn print(line: impl AsRef<str>) -> io::Result<()> {
    writeln!(io::stdout(), "{}", line.as_ref().trim_end())
}

fn width(variant: &str) -> usize {
    variant.chars().count().clamp(17, 64)
}

impl Table {
    pub fn begin(
        Document { collrs, ranks, root, memory, against, .. }: &Document,
    ) -> io::Result<Self> {
        let root = root.map_or("each rank in turn".into(), |root| format!("rank {root}"));
        let against =
            against.as_ref().map(|it| format!("; against: {} ({})", it.library, it.version));
        let against = against.unwrap_or_default();
        print(format!(
            "# collrs {collrs}; ranks: {ranks}; root: {root}; memory: {memory}{against}"
        ))?;
        Ok(Self::default())
    }

    pub fn add(&mut self, rows: &[Row]) -> io::Result<()> {
        match rows.len() {
            2..=MOST_COLUMNS => self.add_columns(rows),
            _ => rows.iter().try_for_each(|row| self.add_line(row, rows.len() > 1)),
        }
    }

    /// Whether `subject` is new. The last one is then summed up.
    fn turn_to(&mut self, subject: String) -> io::Result<bool> {
        if subject == self.subject {
            return Ok(false);
        }
        self.end()?;
        self.subject = subject;
        Ok(true)
    }

    fn add_line(&mut self, row: &Row, compared: bool) -> io::Result<()> {
        let line = |cells: [&str; 13]| {
            let [operation, data_type, op, place, bytes, count, time, rest @ ..] = cells;
            let [rate, bus, wrong, algorithm, ratio, variant] = rest;
            let more = if compared { format!("{ratio:>6}  {variant}") } else { String::new() };
            print(format!(
                "{operation:13} {data_type:6} {op:4} {place:5} {bytes:>11} {count:>11} {time:>12} \
                 {rate:>9} {bus:>9} {wrong:>6}  {algorithm:21} {more}"
            ))
        };
        if self.turn_to(format!("{} {compared}", row.suite))? {
            let heading = "operation,type,op,place,bytes,count,time us,alg GB/s,bus GB/s,wrong,\
                           algorithm,ratio,variant";
            line(Vec::from_iter(heading.split(',')).try_into().expect("a word for each cell"))?;
        }
        line([
            &row.operation,
            row.data_type.unwrap_or("-"),
            row.reduction.unwrap_or("-"),
            if row.in_place { "in" } else { "out" },
            &row.bytes.to_string(),
            &row.count.to_string(),
            &format!("{:.2}", row.time_us),
            &format!("{:.3}", row.algorithm_gb_per_s),
            &format!("{:.3}", row.bus_gb_per_s),
            &row.wrong.to_string(),
            row.algorithm.as_deref().unwrap_or("-"),
            &format!("{:.2}", row.ratio),
            &row.variant,
        ])
    }

    fn add_columns(&mut self, rows: &[Row]) -> io::Result<()> {
        let (first, others) = (&rows[0], &rows[1..]);
        let call = [Some(&first.operation[..]), first.data_type, first.reduction];
        let call = call.into_iter().chain([first.in_place.then_some("in place")]).flatten();
        let subject = format!("{}: {}", first.suite, Vec::from_iter(call).join(" "));
        let name = &first.variant;
        if self.turn_to(subject)? {
            let subject = &self.subject;
            print(format!("\n# {subject}; microseconds, and (that time over the time of {name})"))?;
            let heading = |row: &Row| format!(" {:>1$}", row.variant, width(&row.variant));
            let headings = String::from_iter(others.iter().map(heading));
            print(format!("{:>11} {name:>10} {:>9}{headings}  algorithm", "bytes", "bus GB/s"))?;
            self.ratios = others.iter().map(|row| (row.variant.clone(), Vec::new())).collect();
        }
        let or_wrong =
            |row: &Row, text| if row.wrong > 0 { format!("{} wrong", row.wrong) } else { text };
        let time = or_wrong(first, format!("{:.2}", first.time_us));
        let mut line = format!("{:>11} {time:>10} {:>9.3}", first.bytes, first.bus_gb_per_s);
        for (row, (_, ratios)) in others.iter().zip(&mut self.ratios) {
            let cell = or_wrong(row, format!("{:.2} ({:.2})", row.time_us, row.ratio));
            line += &format!(" {cell:>0$}", width(&row.variant));
            ratios.extend((row.wrong + first.wrong == 0).then_some(row.ratio));
        }
        print(format!("{line}  {}", first.algorithm.as_deref().unwrap_or("-")))
    }

    /// Sums up the last subject.
    pub fn end(&mut self) -> io::Result<()> {
        let cell = |(variant, ratios): (String, Vec<f64>)| {
            let mean = format!("({:.2})", geometric_mean(ratios.iter().copied()));
            format!(" {:>1$}", if ratios.is_empty() { "-" } else { &mean }, width(&variant))
        };
        match String::from_iter(self.ratios.drain(..).map(cell)) {
            cells if cells.is_empty() => Ok(()),
            cells => print(format!("{:32}{cells}", "# geometric mean")),
        }
    }
}
