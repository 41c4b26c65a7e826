//! Measured choices that take the place of the defaults: what `COLLRS_TUNING` loads.
//!
//! A tuning has an entry for each [`Shape`] of communicator that was measured. It holds sizes, and
//! rules that name an algorithm for a range of calls. A communicator of any other shape is not tuned.

mod file;
mod shape;
#[cfg(test)]
mod tests;

pub use file::{Entry, Reduction, Rule, Size, Tuning};
pub use shape::Shape;

use crate::algorithms::{Algorithm, Forced};
use crate::config::{self, Settings};
use crate::cost::Query;
use crate::error::{Error, Result};
use crate::types::Collective;

/// The rules of one communicator.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rules(Vec<(Rule, Collective, Algorithm)>);

impl Rules {
    /// The algorithm of the first rule that covers `query`.
    pub fn find(&self, query: &Query) -> Option<Algorithm> {
        let reduction = match query {
            Query { any_order: true, .. } => Reduction::OrderFree,
            Query { widening: 1, .. } => Reduction::Ordered,
            _ => Reduction::Widened,
        };
        let bytes = query.rounded().bytes;
        let covers = |(rule, collective, _): &&(Rule, Collective, Algorithm)| {
            *collective == query.collective
                && rule.reduction.is_none_or(|own| own == reduction)
                && rule.above.is_none_or(|above| bytes > above.0)
                && rule.up_to.is_none_or(|most| bytes <= most.0)
        };
        self.0.iter().find(covers).map(|found| found.2)
    }
}

/// What a communicator runs with.
pub(crate) struct Tuned {
    pub settings: Settings,
    /// `None` if no tuning has an entry for it.
    pub rules: Option<Rules>,
}

/// The tuning that `settings` name, if any. An error names the file and the cause.
pub fn load(settings: &Settings) -> Result<Option<Tuning>> {
    let Some(file) = &settings.tuning else { return Ok(None) };
    let tuning = file.text.as_deref().map_err(String::clone).and_then(Tuning::parse);
    let refuse = |why| Error::argument(format!("{}: {} {why}", config::TUNING.name, file.name));
    tuning.map(Some).map_err(refuse)
}

/// Whether the user has let reductions leave the fixed tree. Their bits then depend on the algorithm
/// and on the segments, so a tuning must leave both alone.
pub fn leaves_the_tree(settings: &Settings) -> Result<bool> {
    let forced = Forced::parse(settings.algo.as_deref().unwrap_or_default())?;
    let leaves = |&collective: &Collective| {
        forced.get(collective).is_some_and(|algorithm| !algorithm.keeps_order(collective))
    };
    Ok(!settings.deterministic || Collective::ALL.iter().any(leaves))
}

/// `settings`, with what their tuning says of a communicator of this shape.
pub(crate) fn apply(settings: &Settings, shape: &Shape) -> Result<Tuned> {
    let (tuning, mut tuned) = (load(settings)?, settings.clone());
    let entry = tuning.as_ref().and_then(|tuning| tuning.entry(shape));
    let (Some(entry), Some(file)) = (entry, &settings.tuning) else {
        return Ok(Tuned { settings: tuned, rules: None });
    };
    let loose = leaves_the_tree(settings)?;
    if !loose {
        tuned.chunk_size = tuned.chunk_size.or(entry.chunk_size.map(|size| size.0));
        if let Some(size) = entry.staging_size.filter(|_| !file.keeps_staging_size) {
            tuned.staging_size = size.0;
        }
        if let Some(depth) = entry.pipeline_depth.filter(|_| !file.keeps_pipeline_depth) {
            tuned.pipeline_depth = depth;
        }
    }
    let mut rules = Vec::new();
    for rule in &entry.rules {
        let (collective, algorithm) = rule.resolve().map_err(Error::argument)?;
        if !(loose && collective.reduces()) {
            rules.push((rule.clone(), collective, algorithm));
        }
    }
    Ok(Tuned { settings: tuned, rules: Some(Rules(rules)) })
}
