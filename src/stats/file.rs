//! The JSON form of statistics.

use super::snapshot::{Statistic, Statistics};
use crate::error::{Error, Result};
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fmt;

const VERSION: u64 = 1;
/// More ranks than any communicator has.
const MOST_RANKS: usize = 1 << 20;

/// Whose statistics or timeline a file holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub communicator: String,
    /// Equal on all ranks of the communicator.
    pub id: String,
    pub rank: usize,
    pub size: usize,
    pub host: String,
    pub pid: u32,
    /// When the rank joined, in microseconds since the Unix epoch.
    pub started: u64,
}

/// A call that had lasted for long when a file was written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unfinished {
    pub call: String,
    /// Of a collective.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequence: Option<u64>,
    /// Of a send or a receive. One from any rank has no peer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<u32>,
    /// At least this long.
    pub nanoseconds: u64,
}

impl Unfinished {
    /// All but its time.
    pub fn key(&self) -> (&str, Option<u64>, Option<u32>, Option<u32>) {
        (&self.call, self.sequence, self.peer, self.tag)
    }
}

/// Read before the rest, which another version may lay out differently.
#[derive(Deserialize)]
#[serde(expecting = "an object with a version and statistics")]
struct Heading {
    version: Option<Value>,
    #[serde(rename = "traceEvents")]
    trace_events: Option<IgnoredAny>,
}

#[derive(Deserialize)]
pub(super) struct Document {
    pub origin: Option<Origin>,
    #[serde(default)]
    pub unfinished: Vec<Unfinished>,
    #[serde(deserialize_with = "distinct_names")]
    pub statistics: Statistics,
}

fn distinct_names<'de, D: Deserializer<'de>>(input: D) -> Result<Statistics, D::Error> {
    struct Names;
    impl<'de> Visitor<'de> for Names {
        type Value = Statistics;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object with a statistic for each name")
        }

        fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Statistics, M::Error> {
            let mut all = BTreeMap::new();
            while let Some((name, statistic)) = map.next_entry::<String, Statistic>()? {
                if all.contains_key(&name) {
                    return Err(de::Error::custom(format!("{name:?} is given twice")));
                }
                all.insert(name, statistic);
            }
            Ok(Statistics(all))
        }
    }
    input.deserialize_map(Names)
}

/// The values of a file: one, several in a row as `cat` joins them, or an array as `jq -s` does.
fn values<'a, T: Deserialize<'a>>(text: &'a str) -> Result<Vec<T>> {
    let values = if text.trim_start().starts_with('[') {
        serde_json::from_str(text)
    } else {
        serde_json::Deserializer::from_str(text).into_iter().collect()
    };
    values.map_err(|error: serde_json::Error| {
        let what = match error.classify() {
            serde_json::error::Category::Eof => "is cut short",
            serde_json::error::Category::Data => "is not a statistics file",
            _ => "is not JSON",
        };
        Error::argument(format!("{what}: {error}"))
    })
}

/// An error completes a sentence that starts with the file's name.
pub(super) fn read(text: &str) -> Result<Vec<Document>> {
    let refuse = |why: String| Err(Error::argument(why));
    for heading in values::<Heading>(text)? {
        match heading.version {
            Some(version) if version == VERSION => {}
            Some(version) => {
                return refuse(format!(
                    "has version {version}; this collrs reads version {VERSION}"
                ));
            }
            None if heading.trace_events.is_some() => {
                return refuse("is a timeline (COLLRS_TRACE); open it in Perfetto".into());
            }
            None => return refuse("is not a statistics file: it has no \"version\"".into()),
        }
    }
    let documents = values::<Document>(text)?;
    for Origin { rank, size, .. } in documents.iter().filter_map(|it| it.origin.as_ref()) {
        if rank >= size || *size > MOST_RANKS {
            return refuse(format!("has an impossible origin: rank {rank} of {size}"));
        }
    }
    if documents.is_empty() { refuse("is empty".into()) } else { Ok(documents) }
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("strings and integers have a JSON form")
}

impl Statistics {
    /// One statistic a line, so that `grep` and `diff` work.
    pub(crate) fn to_file(&self, origin: Option<&Origin>, unfinished: &[Unfinished]) -> String {
        let origin = origin.map(|origin| format!("\"origin\": {},\n", json(origin)));
        let calls =
            (!unfinished.is_empty()).then(|| format!("\"unfinished\": {},\n", json(&unfinished)));
        let line = |(name, statistic)| format!("\n  {}: {}", json(&name), json(&statistic));
        format!(
            "{{\"version\": {VERSION},\n{}\"statistics\": {{{}\n}}}}\n",
            origin.unwrap_or_default() + &calls.unwrap_or_default(),
            self.iter().map(line).collect::<Vec<_>>().join(",")
        )
    }
}
