//! What one rank knows of its communicator's trouble.

use crate::error::{Error, Fault};
use crate::wire::{Departure, Report};

#[derive(Clone, Debug, Default)]
pub struct Health {
    /// The first collective that cannot finish, and the first reason that was heard.
    pub failure: Option<(u64, Error)>,
    /// Whether some rank has revoked the communicator.
    pub is_revoked: bool,
    /// The ranks that are gone or were given up, in the order of hearing.
    pub gone: Vec<(usize, Departure)>,
}

impl Health {
    pub fn departure(&self, rank: usize) -> Option<&Departure> {
        self.gone.iter().find(|gone| gone.0 == rank).map(|gone| &gone.1)
    }

    /// The ranks that are known to have died, in the order of hearing.
    pub fn dead(&self) -> Vec<(usize, Departure)> {
        self.gone.iter().filter(|(_, how)| how.is_death()).cloned().collect()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some() || self.gone.iter().any(|(_, how)| how.is_death())
    }

    /// Whether the failure, if there is one, is only that a rank has gone.
    pub fn is_only_departure(&self) -> bool {
        let is_departure = |(_, error): &(u64, Error)| {
            matches!(error.fault(), Some(Fault::Died | Fault::Left | Fault::Aborted))
        };
        !self.is_revoked && self.failure.iter().all(is_departure)
    }

    pub fn fail(&mut self, from_call: u64, error: &Error) {
        let (known, _) = self.failure.get_or_insert_with(|| (from_call, error.clone()));
        *known = from_call.min(*known);
    }

    /// A dial that found nothing is a guess, which a witness overrides.
    pub fn depart(&mut self, rank: usize, how: Departure) {
        match self.gone.iter_mut().find(|(gone, _)| *gone == rank) {
            Some((_, guess @ Departure::Missing(_))) => *guess = how,
            Some(_) => {}
            None => self.gone.push((rank, how)),
        }
    }
}

/// What a rank can read without asking: its own status, and that of ranks which share its memory,
/// even if they are stopped or dead.
pub trait StatusBlocks {
    fn report(&self, rank: usize) -> Option<Report>;
    fn departure(&self, rank: usize) -> Option<Departure>;
}
