//! The JSON form of a tuning, and what makes one valid.

use super::shape::Shape;
use crate::algorithms::{Algorithm, find};
use crate::config::{self, Settings, parse_size};
use crate::schedule::Topology;
use crate::types::Collective;
use serde::de::{self, Deserializer, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use std::fmt;

const FORMAT: &str = "collrs-tuning";
const VERSION: u64 = 1;
const MOST_ENTRIES: usize = 256;

/// A whole file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tuning {
    format: String,
    version: u64,
    /// One for each shape of communicator.
    pub entries: Vec<Entry>,
}

/// Read before the rest, which another version may lay out differently.
#[derive(Deserialize)]
#[serde(expecting = "an object with a format, a version and entries")]
struct Heading {
    format: Option<String>,
    version: Option<u64>,
}

/// What was found for one [`Shape`]. What is missing keeps its default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "each field is the shape's, or the setting, of the same name")]
pub struct Entry {
    pub hosts: String,
    pub shared_memory: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
    pub crowded: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chunk_size: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub staging_size: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pipeline_depth: Option<usize>,
    /// The first that covers a call counts.
    #[serde(default)]
    pub rules: Vec<Rule>,
}

/// An algorithm for a range of calls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// The collective's name.
    pub operation: String,
    /// The kind of reduction that it covers; `None` for all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reduction: Option<Reduction>,
    /// It covers calls whose count times element size is more than this power of two.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub above: Option<Size>,
    /// And no more than this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub up_to: Option<Size>,
    /// The algorithm's name.
    pub algorithm: String,
    /// The least gain that was measured. It is for the reader only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speedup: Option<f64>,
}

/// The kinds of reduction, which differ in the algorithms that they allow and in what they send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reduction {
    /// The order matters, as in a sum of `f32`.
    Ordered,
    /// The same, and partial results are wider than the elements, as in a sum of `bf16`.
    Widened,
    /// Any order gives the same bits, as in a sum of integers.
    OrderFree,
}

/// Bytes, written as `4096` or as `"4K"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(30, "G"), (20, "M"), (10, "K")].into_iter();
        let mut whole = units.filter(|unit| self.0 > 0 && self.0.trailing_zeros() >= unit.0);
        let (shift, unit) = whole.next().unwrap_or((0, ""));
        f.pad(&format!("{}{unit}", self.0 >> shift))
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Bytes;
        impl Visitor<'_> for Bytes {
            type Value = Size;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a size, such as 4096 or \"64K\"")
            }

            fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<Size, E> {
                self.visit_str(&bytes.to_string())
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
                let size = parse_size(text).map(Size);
                size.ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
            }
        }
        input.deserialize_any(Bytes)
    }
}

impl Default for Tuning {
    fn default() -> Self {
        Self { format: FORMAT.into(), version: VERSION, entries: Vec::new() }
    }
}

impl Tuning {
    /// An error completes a sentence that starts with the file's name.
    pub fn parse(text: &str) -> Result<Self, String> {
        let refuse = |error: serde_json::Error| match error.classify() {
            _ if text.trim().is_empty() => "is empty".into(),
            serde_json::error::Category::Eof => format!("is cut short: {error}"),
            serde_json::error::Category::Data => format!("is not a valid tuning: {error}"),
            _ => format!("is not JSON: {error}"),
        };
        let heading: Heading = serde_json::from_str(text).map_err(refuse)?;
        if heading.format.as_deref() != Some(FORMAT) {
            return Err(format!("is not a tuning: its \"format\" is not {FORMAT:?}"));
        }
        if let Some(version) = heading.version.filter(|&version| version != VERSION) {
            return Err(format!(
                "has version {version}, and this collrs reads version {VERSION}; run collrs tune \
                 again"
            ));
        }
        let Self { entries, .. } = serde_json::from_str(text).map_err(refuse)?;
        if entries.len() > MOST_ENTRIES {
            return Err(format!("has {} entries; the most is {MOST_ENTRIES}", entries.len()));
        }
        let mut tuning = Self::default();
        for (mut entry, number) in entries.into_iter().zip(1..) {
            entry.check().map_err(|why| format!("has a bad entry {number}: {why}"))?;
            if tuning.entry(&entry.shape()).is_some() {
                return Err(format!("has two entries for {}", entry.shape()));
            }
            tuning.entries.push(entry);
        }
        Ok(tuning)
    }

    /// The entry for `shape`, if there is one.
    pub fn entry(&self, shape: &Shape) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.shape() == *shape)
    }

    /// Adds `entry`, in the place of any for the same shape.
    pub fn insert(&mut self, entry: Entry) {
        self.entries.retain(|old| old.shape() != entry.shape());
        self.entries.push(entry);
    }

    /// One rule a line, so that the file is easy to edit and to compare.
    pub fn to_json(&self) -> String {
        let entries = serde_json::to_string(&self.entries).expect("plain data has a JSON form");
        let entries = entries.replace("{\"hosts\"", "\n  {\"hosts\"");
        let entries = entries.replace("{\"operation\"", "\n    {\"operation\"");
        let entries = entries.replace("\":", "\": ").replace(",\"", ", \"");
        format!("{{\"format\": {FORMAT:?}, \"version\": {VERSION}, \"entries\": {entries}}}\n")
    }
}

impl Entry {
    /// An entry that changes nothing.
    pub fn new(Shape { hosts, shared_memory, network, crowded }: Shape) -> Self {
        let (chunk_size, staging_size, pipeline_depth, rules) = Default::default();
        Self {
            hosts,
            shared_memory,
            network,
            crowded,
            chunk_size,
            staging_size,
            pipeline_depth,
            rules,
        }
    }

    /// The communicators that it is for.
    pub fn shape(&self) -> Shape {
        let Self { shared_memory, crowded, .. } = *self;
        Shape { hosts: self.hosts.clone(), shared_memory, network: self.network.clone(), crowded }
    }

    /// Also puts the hosts in the form that a [`Shape`] has.
    fn check(&mut self) -> Result<(), String> {
        self.hosts = Topology::normal_form(&self.hosts).ok_or_else(|| {
            format!("hosts is {:?}; expected ranks on each host, such as 4, 7+8 or 8x4", self.hosts)
        })?;
        let sizes = [
            ("chunk_size", config::CHUNK_SIZE, self.chunk_size.map(|size| size.0)),
            ("staging_size", config::STAGING_SIZE, self.staging_size.map(|size| size.0)),
            ("pipeline_depth", config::PIPELINE_DEPTH, self.pipeline_depth),
        ];
        for (key, variable, value) in sizes {
            let Some(value) = value else { continue };
            Settings::read(&|name| (name == variable.name).then(|| value.to_string()))
                .map_err(|_| format!("{key} is {value}; expected {}", variable.expected))?;
        }
        for (rule, number) in self.rules.iter().zip(1..) {
            rule.resolve().map_err(|why| format!("rule {number}: {why}"))?;
        }
        Ok(())
    }
}

impl Rule {
    /// What its names stand for, if it makes sense and keeps the bits.
    pub(super) fn resolve(&self) -> Result<(Collective, Algorithm), String> {
        let all = Collective::ALL.iter().copied();
        let collective = find("operation", &self.operation, all, Collective::name);
        let collective = collective.map_err(|error| error.to_string())?;
        let what = format!("{collective} algorithm");
        let algorithm = find(&what, &self.algorithm, Algorithm::of(collective), Algorithm::name);
        let algorithm = algorithm.map_err(|error| error.to_string())?;
        if self.reduction.is_some() && !collective.reduces() {
            return Err(format!("{collective} has no reduction"));
        }
        if !algorithm.keeps_order(collective) && self.reduction != Some(Reduction::OrderFree) {
            return Err(format!(
                "{algorithm} would change the bits of {collective}; it needs \"reduction\": \
                 \"order-free\""
            ));
        }
        for (key, size) in [("above", self.above), ("up_to", self.up_to)] {
            if let Some(size) = size.filter(|size| size.0 > 0 && !size.0.is_power_of_two()) {
                return Err(format!("{key} is {size}; expected a power of two"));
            }
        }
        match (self.above.unwrap_or(Size(0)), self.up_to) {
            (above, Some(most)) if above.0 >= most.0 => {
                Err(format!("no size is above {above} and up to {most}"))
            }
            _ => Ok((collective, algorithm)),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.operation)?;
        f.write_str(match self.reduction {
            None => "",
            Some(Reduction::Ordered) => " (ordered)",
            Some(Reduction::Widened) => " (widened)",
            Some(Reduction::OrderFree) => " (order-free)",
        })?;
        self.above.iter().try_for_each(|size| write!(f, " above {size}"))?;
        self.up_to.iter().try_for_each(|size| write!(f, " up to {size}"))?;
        write!(f, ": {}", self.algorithm)?;
        self.speedup.iter().try_for_each(|gain| write!(f, ", {gain:.2} times as fast"))
    }
}
