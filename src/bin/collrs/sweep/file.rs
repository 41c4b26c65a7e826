//! Turns a sweep file into its points.

use super::point::{Grid, Point};
use super::values::{self, MOST_RANKS, whole};
use super::yaml::{self, Mistake, Node, Value};
use crate::runner::case::Operation;
use collrs::DataType;
use serde::{Deserialize, Serialize};
use std::io::Read;
use std::path::Path;

const VERSION: usize = 1;
const MOST_BYTES: u64 = 1 << 20;
const MOST_POINTS: usize = 10_000;
const MOST_CHARACTERS: usize = 200;
const MOST_RUNS: usize = 100_000;
/// The largest input of a rank. An all-gather of it over the largest mesh still has a size.
const MOST_INPUT: usize = 1 << 46;

/// The keys of a row. The first few may also be given for a whole benchmark.
const PARAMETERS: [&str; 13] = [
    "label",
    "num_runs",
    "n_repeats",
    "warmup_tries",
    "matrix_dim",
    "num_elements",
    "dtype",
    "mesh_shape",
    "sharding_strategy",
    "ici_size",
    "op_dimension",
    "source_id",
    "target_id",
];
const INHERITED: usize = 4;
const ROW_LISTS: [&str; 2] = ["benchmark_sweep_params", "benchmark_params"];
/// Output goes where the command line says.
const IGNORED: [&str; 4] = ["trace_dir", "csv_path", "xlml_metrics_dir", "xla_dump_dir"];

/// A sweep file's name and text.
#[derive(Serialize, Deserialize)]
pub struct Source {
    pub name: String,
    pub text: String,
}

pub struct Sweep {
    pub name: String,
    pub points: Vec<Point>,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, String> {
        let (name, mut bytes) = (path.display().to_string(), Vec::new());
        std::fs::File::open(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| format!("cannot read {name}: {error}"))?;
        if bytes.len() as u64 > MOST_BYTES {
            return Err(format!("{name} is larger than {} MiB", MOST_BYTES >> 20));
        }
        Ok(Self { text: crate::text::decode(&name, &bytes)?, name })
    }

    pub fn parse(&self) -> Result<Sweep, String> {
        let points = yaml::parse(&self.text).and_then(|root| points(&root)).map_err(|bad| {
            // Text pasted from a web page has these, and they look like spaces.
            let pasted = self.text.lines().position(|line| line.contains('\u{a0}'));
            let hint = pasted.map(|index| format!(" (line {} has a no-break space)", index + 1));
            format!("{}:{}: {}{}", self.name, bad.line, bad.message, hint.unwrap_or_default())
        })?;
        Ok(Sweep { name: self.name.clone(), points })
    }
}

/// A value, and the key that it was given under.
#[derive(Clone, Copy)]
struct Entry<'a> {
    /// The key as we know it, and as it was written.
    name: &'static str,
    key: &'a str,
    line: u64,
    node: &'a Node,
}

fn mistake<T>(line: u64, key: &str, message: impl std::fmt::Display) -> Result<T, Mistake> {
    Err(Mistake { line, message: format!("{}: {message}", key.escape_debug()) })
}

/// Which of `known` a key is, whatever its case and suffix.
fn recognise(key: &str, known: &[&'static str]) -> Result<&'static str, String> {
    let key = key.trim().to_lowercase().replace(['-', ' '], "_");
    let stem = key.strip_suffix("_range").or(key.strip_suffix("_list")).unwrap_or(&key);
    known.iter().copied().find(|&name| name == stem).ok_or_else(|| {
        let close = |name: &&&str| stem.len() < 40 && strsim::damerau_levenshtein(name, stem) <= 2;
        match known.iter().find(close) {
            Some(name) => format!("unknown key; did you mean {name}?"),
            None => format!("unknown key; here the keys are {}", known.join(", ")),
        }
    })
}

struct Map<'a> {
    line: u64,
    entries: Vec<Entry<'a>>,
}

impl<'a> Map<'a> {
    fn new(node: &'a Node, what: &str, known: &[&'static str]) -> Result<Self, Mistake> {
        let Value::Map(pairs) = &node.value else {
            return mistake(node.line, what, format!("expected a map of {}", known.join(", ")));
        };
        let mut map = Self { line: node.line, entries: Vec::new() };
        for (key, node) in pairs {
            let (line, key) = (key.defined.line(), key.value.as_str());
            let name = recognise(key, known).or_else(|why| mistake(line, key, why))?;
            let name = if name == "n_repeats" { "num_runs" } else { name };
            if let Some(first) = map.get(name) {
                return mistake(line, key, format!("{} has set this already", first.key));
            }
            map.entries.push(Entry { name, key, line, node });
        }
        Ok(map)
    }

    fn get(&self, name: &str) -> Option<Entry<'a>> {
        self.entries.iter().copied().find(|entry| entry.name == name)
    }

    fn need(&self, name: &str) -> Result<Entry<'a>, Mistake> {
        self.get(name).map_or_else(|| mistake(self.line, name, "this key is missing"), Ok)
    }
}

impl<'a> Entry<'a> {
    fn refuse<T>(&self, message: impl std::fmt::Display) -> Result<T, Mistake> {
        mistake(self.line, self.key, message)
    }

    fn text(&self) -> Result<&'a str, Mistake> {
        match &self.node.value {
            Value::Text(text) if text.chars().count() <= MOST_CHARACTERS => Ok(text),
            Value::Text(_) => {
                self.refuse(format!("a value has at most {MOST_CHARACTERS} characters"))
            }
            Value::Nothing => self.refuse("the value is missing"),
            _ => self.refuse("expected a single value"),
        }
    }

    fn read<T>(&self, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, Mistake> {
        parse(self.text()?).or_else(|why| self.refuse(why))
    }

    /// The items of a list. Anything else is a list of one.
    fn items(&self) -> Result<Vec<Self>, Mistake> {
        match &self.node.value {
            Value::List(items) if items.is_empty() => self.refuse("the list is empty"),
            Value::List(items) => {
                Ok(items.iter().map(|node| Self { line: node.line, node, ..*self }).collect())
            }
            _ => Ok(vec![*self]),
        }
    }

    /// What a parameter takes in turn, each with its line. A long range stops past the limit.
    fn values(&self) -> Result<Vec<(u64, String)>, Mistake> {
        let Value::Map(_) = self.node.value else {
            let value = |item: &Self| Ok((item.line, item.text()?.to_owned()));
            return self.items()?.iter().map(value).collect();
        };
        let range = Map::new(self.node, self.key, &["start", "end", "multiplier", "increase_by"]);
        let within = |bad: Mistake| mistake(bad.line, self.key, bad.message);
        let numbers = range.and_then(|range| {
            let number = |entry: Entry| entry.read(|text| whole(text, 0..=MOST_INPUT));
            let step = |name| range.get(name).map(number).transpose();
            let (start, end) = (number(range.need("start")?)?, number(range.need("end")?)?);
            Ok((start, end, step("multiplier")?, step("increase_by")?))
        });
        let (start, end, times, plus) = match numbers.or_else(within)? {
            (start, end, ..) if start > end => {
                return self.refuse(format!("the range starts at {start}, past its end, {end}"));
            }
            (start, end, Some(times), None) => (start, end, times, 0),
            (start, end, None, Some(plus)) => (start, end, 1, plus),
            _ => return self.refuse("a range needs either multiplier or increase_by"),
        };
        let next = |value: &usize| value.checked_mul(times)?.checked_add(plus);
        if let Some(second) = next(&start).filter(|&second| second <= start) {
            return self.refuse(format!("the range never ends: after {start} comes {second}"));
        }
        let values = std::iter::successors(Some(start), next).take_while(|&value| value <= end);
        Ok(values.take(MOST_POINTS + 1).map(|value| (self.line, value.to_string())).collect())
    }
}

/// This comes before the other keys, as another version may have others.
fn check_version(root: &Node) -> Result<(), Mistake> {
    let Value::Map(pairs) = &root.value else { return Ok(()) };
    for (key, node) in pairs {
        let Ok(name) = recognise(&key.value, &["version"]) else { continue };
        let entry = Entry { name, key: &key.value, line: key.defined.line(), node };
        if entry.read(|text| whole(text, 1..=1 << 16))? != VERSION {
            return entry.refuse(format!("this collrs reads version {VERSION} only"));
        }
    }
    Ok(())
}

fn points(root: &Node) -> Result<Vec<Point>, Mistake> {
    if let Value::Nothing = root.value {
        return mistake(1, "benchmarks", "this key is missing, as the file is empty");
    }
    check_version(root)?;
    let file = Map::new(root, "the file", &["benchmarks", "version"])?;
    let keys = [&["benchmark_name"][..], &ROW_LISTS, &PARAMETERS[..INHERITED], &IGNORED].concat();
    let mut points = Vec::new();
    for item in file.need("benchmarks")?.items()? {
        let benchmark = Map::new(item.node, item.key, &keys)?;
        let operation = benchmark.need("benchmark_name")?.read(values::operation)?;
        if benchmark.get(ROW_LISTS[1]).is_none() {
            benchmark.need(ROW_LISTS[0])?;
        }
        for list in benchmark.entries.iter().filter(|entry| ROW_LISTS.contains(&entry.name)) {
            for item in list.items()? {
                let mut row = Map::new(item.node, item.key, &PARAMETERS)?;
                for name in &PARAMETERS[..INHERITED] {
                    row.entries.extend(benchmark.get(name).filter(|_| row.get(name).is_none()));
                }
                expand(operation, &row, &mut points)?;
            }
        }
    }
    Ok(points)
}

/// Adds the product of a row's values. Sizes vary fastest, so that a curve's points are together.
fn expand(operation: Operation, row: &Map, points: &mut Vec<Point>) -> Result<(), Mistake> {
    let mut entries = row.entries.clone();
    entries.sort_by_key(|entry| matches!(entry.name, "matrix_dim" | "num_elements"));
    let (mut lists, mut count) = (Vec::new(), 1);
    for entry in &entries {
        let values = entry.values()?;
        count *= values.len();
        if points.len() + count > MOST_POINTS {
            return entry.refuse(format!("the file has more than {MOST_POINTS} points"));
        }
        lists.push(values);
    }
    for mut index in 0..count {
        let mut chosen = Vec::new();
        for (entry, values) in entries.iter().zip(&lists).rev() {
            let (line, text) = &values[index % values.len()];
            chosen.push((Entry { line: *line, ..*entry }, text.as_str()));
            index /= values.len();
        }
        points.push(Choice { line: row.line, chosen }.point(operation)?);
    }
    Ok(())
}

/// One value for each key of a row.
struct Choice<'a> {
    line: u64,
    chosen: Vec<(Entry<'a>, &'a str)>,
}

impl<'a> Choice<'a> {
    fn find(&self, name: &str) -> Option<(Entry<'a>, &'a str)> {
        self.chosen.iter().copied().find(|(entry, _)| entry.name == name)
    }

    fn refuse<T>(&self, name: &str, message: impl std::fmt::Display) -> Result<T, Mistake> {
        match self.find(name) {
            Some((entry, _)) => entry.refuse(message),
            None => mistake(self.line, name, message),
        }
    }

    /// The value of `name`, if it has one, at the end of any `SAME_AS_` that leads on from it.
    fn read<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Mistake> {
        let Some((entry, mut text)) = self.find(name) else { return Ok(None) };
        for _ in &self.chosen {
            let other = match text.split_at_checked("SAME_AS_".len()) {
                Some((start, other)) if start.eq_ignore_ascii_case("SAME_AS_") => other,
                _ => return parse(text).map(Some).or_else(|why| entry.refuse(why)),
            };
            let other =
                recognise(other, &PARAMETERS).map(|name| name.replace("n_repeats", "num_runs"));
            match other.ok().and_then(|name| self.find(&name)) {
                Some((_, next)) => text = next,
                None => return entry.refuse(format!("{text:?} names no key of this row")),
            }
        }
        entry.refuse("SAME_AS_ leads round in a circle")
    }

    fn number(&self, name: &str, least: usize, most: usize) -> Result<Option<usize>, Mistake> {
        self.read(name, |text| whole(text, least..=most))
    }

    fn point(&self, operation: Operation) -> Result<Point, Mistake> {
        let least_ranks = self.number("ici_size", 1, MOST_RANKS)?;
        let pair = self.pair(operation)?;
        let shape = match (self.read("mesh_shape", values::shape)?, pair, least_ranks) {
            (Some(shape), ..) => shape,
            (None, Some([source, target]), _) => {
                vec![least_ranks.unwrap_or(0).max(source.max(target) + 1)]
            }
            (None, None, Some(ranks)) => vec![ranks],
            (None, None, None) => return self.refuse("mesh_shape", "this key is missing"),
        };
        let mask = self.read("sharding_strategy", values::shape)?.unwrap_or_else(|| shape.clone());
        let grid = Grid::new(shape, &mask).or_else(|why| self.refuse("sharding_strategy", why))?;
        for (name, rank) in ["source_id", "target_id"].into_iter().zip(pair.into_iter().flatten()) {
            if rank >= grid.group_ranks() {
                let last = grid.group_ranks() - 1;
                return self.refuse(name, format!("{rank} is past a group's last rank, {last}"));
            }
        }

        let data_type = self.read("dtype", values::data_type)?.unwrap_or(DataType::F32);
        let most = MOST_INPUT / data_type.size();
        let row = match operation {
            Operation::ReduceScatter => mask.iter().product::<usize>() * 256,
            _ => 8 * 128,
        };
        let matrix_dim = self.number("matrix_dim", 1, most / row)?;
        let elements = match (matrix_dim, self.number("num_elements", 1, most)?) {
            (Some(rows), None) => rows * row,
            (None, Some(elements)) => elements,
            _ => return self.refuse("matrix_dim", "a row needs either this key or num_elements"),
        };
        let text = |name| self.read(name, |text| Ok(text.to_owned()));
        Ok(Point {
            line: self.line,
            label: text("label")?.unwrap_or_default(),
            op_dimension: text("op_dimension")?,
            operation,
            data_type,
            ranks: grid.ranks().max(least_ranks.unwrap_or(0)),
            grid,
            matrix_dim,
            elements,
            pair,
            runs: self.number("num_runs", 1, MOST_RUNS)?.unwrap_or(10),
            warm_ups: self.number("warmup_tries", 0, MOST_RUNS)?.unwrap_or(2),
        })
    }

    fn pair(&self, operation: Operation) -> Result<Option<[usize; 2]>, Mistake> {
        let end = |name| match (self.number(name, 0, MOST_RANKS - 1)?, operation) {
            (None, Operation::SendRecv) => self.refuse(name, "send_recv needs this key"),
            (rank, Operation::SendRecv) | (rank @ None, _) => Ok(rank),
            (Some(_), _) => self.refuse(name, "only send_recv has this key"),
        };
        Ok(end("source_id")?.zip(end("target_id")?).map(Into::into))
    }
}
