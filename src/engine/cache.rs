//! The programs that a rank has made, by their keys.

use super::program::Program;
use super::work::PlanKey;

const HINTS: usize = 256;

pub struct Cache {
    pub programs: Vec<Program>,
    /// By a key's hash, where it was last found.
    hints: [u16; HINTS],
    capacity: usize,
    /// The program that makes room next.
    oldest: usize,
}

impl Cache {
    /// A program has a few steps for each rank, so a large job keeps fewer.
    pub fn new(ranks: usize) -> Self {
        let capacity = ((16 << 10) / ranks).clamp(16, 512);
        Self { programs: Vec::new(), hints: [0; HINTS], capacity, oldest: 0 }
    }

    /// The first place to look.
    #[inline(always)]
    pub fn hint(&self, key: PlanKey) -> usize {
        self.hints[key.hash(HINTS)].into()
    }

    pub fn find(&mut self, key: PlanKey) -> Option<usize> {
        let is_there = |index: &usize| self.programs.get(*index).is_some_and(|it| it.key == key);
        let index = [self.hint(key)].into_iter().chain(0..self.programs.len()).find(is_there)?;
        self.hints[key.hash(HINTS)] = index as u16;
        Some(index)
    }

    pub fn insert(&mut self, program: Program) -> usize {
        let key = program.key;
        let index = self.find(key).unwrap_or_else(|| {
            if self.programs.len() < self.capacity {
                return self.programs.len();
            }
            self.oldest = (self.oldest + 1) % self.capacity;
            self.oldest
        });
        match self.programs.get_mut(index) {
            // The counters keep every series for good, so this one is used again.
            Some(old) => *old = Program { series: old.series.take(), ..program },
            None => self.programs.push(program),
        }
        self.hints[key.hash(HINTS)] = index as u16;
        index
    }
}
