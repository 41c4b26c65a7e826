//! A queue that gives its oldest entry with some tag and source.
//!
//! Most matches are near the front, and cost a short scan. An entry that a longer search passes
//! over moves to an index, once, so no order of posting and matching is quadratic.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// How many entries a search looks at before it starts to index them.
const SCANNED: usize = 8;

/// A rank, or `None`, which matches every rank.
type Source = Option<usize>;

pub struct MatchQueue<T> {
    /// Oldest first, and all younger than those in the index.
    recent: VecDeque<(u64, Source, T)>,
    /// The index, in two orders. Each key has a tag, a source and the entry's place in the queue.
    by_source: BTreeMap<(u64, Source, u64), T>,
    by_age: BTreeSet<(u64, u64, Source)>,
    next_place: u64,
}

impl<T> Default for MatchQueue<T> {
    fn default() -> Self {
        let (recent, by_source, by_age) = Default::default();
        Self { recent, by_source, by_age, next_place: 0 }
    }
}

#[inline]
fn matches<T>(entry: &(u64, Source, T), tag: u64, source: Source) -> bool {
    entry.0 == tag && (entry.1 == source || entry.1.is_none() || source.is_none())
}

impl<T> MatchQueue<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.by_source.is_empty()
    }

    #[inline]
    pub fn push(&mut self, tag: u64, source: Source, value: T) {
        self.recent.push_back((tag, source, value));
    }

    /// In no order.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.by_source.values().chain(self.recent.iter().map(|entry| &entry.2))
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.recent.retain(|entry| keep(&entry.2));
        self.by_source.retain(|_, value| keep(value));
        self.by_age
            .retain(|&(tag, place, source)| self.by_source.contains_key(&(tag, source, place)));
    }

    /// Removes the oldest entry that matches.
    #[inline]
    pub fn take(&mut self, tag: u64, source: Source) -> Option<T> {
        if self.by_source.is_empty() && matches(self.recent.front()?, tag, source) {
            return self.recent.pop_front().map(|entry| entry.2);
        }
        self.search(tag, source)
    }

    #[inline(never)]
    fn search(&mut self, tag: u64, source: Source) -> Option<T> {
        if let Some((place, source)) = self.oldest_indexed(tag, source) {
            self.by_age.remove(&(tag, place, source));
            return self.by_source.remove(&(tag, source, place));
        }
        let near = self.recent.iter().take(SCANNED).position(|entry| matches(entry, tag, source));
        if near.is_some() || self.recent.len() <= SCANNED {
            return self.recent.remove(near?).map(|entry| entry.2);
        }
        loop {
            let entry = self.recent.pop_front()?;
            if matches(&entry, tag, source) {
                return Some(entry.2);
            }
            self.by_age.insert((entry.0, self.next_place, entry.1));
            self.by_source.insert((entry.0, entry.1, self.next_place), entry.2);
            self.next_place += 1;
        }
    }

    /// The place and the source of the oldest match in the index.
    fn oldest_indexed(&self, tag: u64, source: Source) -> Option<(u64, Source)> {
        if source.is_none() {
            let &(found, place, source) = self.by_age.range((tag, 0, None)..).next()?;
            return (found == tag).then_some((place, source));
        }
        let oldest = |source| {
            let (key, _) = self.by_source.range((tag, source, 0)..).next()?;
            ((key.0, key.1) == (tag, source)).then_some((key.2, source))
        };
        oldest(source).into_iter().chain(oldest(None)).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn it_gives_what_a_scan_of_a_list_would(
            steps in prop::collection::vec((0..5, 0..6_u64, prop::option::of(0..3_usize)), 0..300),
        ) {
            let (mut queue, mut list) = (MatchQueue::default(), Vec::new());
            for (number, (action, tag, source)) in steps.into_iter().enumerate() {
                // The queue grows at first, and then shrinks.
                if action < if number < 150 { 4 } else { 1 } {
                    queue.push(tag, source, number);
                    list.push((tag, source, number));
                } else {
                    let oldest = list.iter().position(|entry| {
                        entry.0 == tag && entry.1.zip(source).is_none_or(|(a, b)| a == b)
                    });
                    prop_assert_eq!(queue.take(tag, source), oldest.map(|at| list.remove(at).2));
                }
                prop_assert_eq!(queue.is_empty(), list.is_empty());
            }
        }
    }
}
