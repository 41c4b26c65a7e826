//! The file that `COLLRS_TUNING` names, as text. The `tuning` module gives it its meaning.

use super::variables::{Lookup, PIPELINE_DEPTH, STAGING_SIZE};
use crate::os::file;
use ring::digest::{SHA256, digest};
use std::fs::File;
use std::io::Read;

const MOST_BYTES: u64 = 4 << 20;

/// A tuning as it was when the settings were read. Splits and shrinks keep to it.
#[derive(Debug)]
pub struct TuningFile {
    /// What messages call it.
    pub name: String,
    /// An error completes a sentence that starts with the name. It waits for the init, which can
    /// pass it on to the other ranks.
    pub text: Result<String, String>,
    /// Whether `COLLRS_STAGING_SIZE` is set, which overrides the file.
    pub keeps_staging_size: bool,
    /// The same for `COLLRS_PIPELINE_DEPTH`.
    pub keeps_pipeline_depth: bool,
}

impl TuningFile {
    /// A tuning that `text` holds, under the variables of `lookup`.
    pub fn new(name: &str, text: Result<String, String>, lookup: Lookup) -> Self {
        Self {
            name: name.into(),
            text: text.map(|text| text.trim_start_matches('\u{feff}').into()),
            keeps_staging_size: STAGING_SIZE.find(lookup).is_some(),
            keeps_pipeline_depth: PIPELINE_DEPTH.find(lookup).is_some(),
        }
    }

    /// Reads the file at `path`.
    pub fn read(path: &str, lookup: Lookup) -> Self {
        let mut bytes = Vec::new();
        let read = file::open(File::options().read(true), path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
        let text = match read {
            Err(error) => Err(format!("cannot be read: {error}")),
            Ok(size) if size as u64 > MOST_BYTES => {
                Err(format!("is larger than {} MiB", MOST_BYTES >> 20))
            }
            Ok(_) => String::from_utf8(bytes).map_err(|_| "is not UTF-8 text".into()),
        };
        Self::new(path, text, lookup)
    }

    /// Equal on ranks that will act alike, wherever each keeps its copy and however that is indented.
    pub(super) fn identity(&self) -> String {
        let words: String = self.text.iter().flat_map(|text| text.split_whitespace()).collect();
        let digest: String = digest(&SHA256, words.as_ref()).as_ref()[..8]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        let note = |kept, name| if kept { format!(", {name} set") } else { String::new() };
        format!(
            "(a file with digest {digest}{}{})",
            note(self.keeps_staging_size, STAGING_SIZE.name),
            note(self.keeps_pipeline_depth, PIPELINE_DEPTH.name)
        )
    }
}
