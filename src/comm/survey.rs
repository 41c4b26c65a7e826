//! What the ranks learn of each other before a payload of unknown size moves. All learn the same,
//! so all refuse a call alike, and the communicator stays usable.

use super::call::{Reduction, Site};
use crate::engine::Operation;
use crate::error::{Error, Result};
use crate::types::{Collective, Routine};

/// A value, and the rank that gave it.
type Record = [u64; 2];

/// The longest length, the least limit, and a sum.
pub struct Survey(Vec<u64>);

/// A stage that moves lengths or lists, not payload.
pub fn preliminary(routine: Routine, collective: Collective) -> Operation {
    Operation { routine, payload: false, ..Operation::bytes(collective) }
}

/// Refuses a length above the limit.
pub fn check_length([length, sender]: Record, [limit, setter]: Record) -> Result<()> {
    if length <= limit {
        return Ok(());
    }
    Err(Error::argument(format!(
        "rank {sender} sends {length} bytes, above the length limit of {limit} on rank {setter}; \
         raise the limit on every rank (collrsCommSetLengthLimit)"
    )))
}

impl Survey {
    /// This rank's answers: its longest length, and its term of the sum.
    pub fn new(site: Site, length: usize, term: u64) -> Self {
        let rank = site.rank as u64;
        Self(vec![length as u64, rank, site.length_limit as u64, rank, term])
    }

    /// The allreduce that turns this rank's answers into the job's. Ties go to the lower rank.
    pub fn operation(&mut self, routine: Routine) -> Operation {
        let merge = Reduction::custom(self.0.len(), |left: &mut [u64], right: &[u64]| {
            if right[0] > left[0] {
                left[..2].copy_from_slice(&right[..2]);
            }
            if right[2] < left[2] {
                left[2..4].copy_from_slice(&right[2..4]);
            }
            left[4] = left[4].wrapping_add(right[4]);
        });
        let answers = self.0.as_mut_ptr().cast::<u8>();
        Operation {
            input: answers,
            output: answers,
            count: 1,
            op: Some(merge.0),
            ..preliminary(routine, Collective::AllReduce)
        }
    }

    /// The longest length, if every rank allows it.
    pub fn longest(&self) -> Result<u64> {
        check_length([self.0[0], self.0[1]], [self.0[2], self.0[3]]).map(|()| self.0[0])
    }

    pub fn sum(&self) -> u64 {
        self.0[4]
    }
}
