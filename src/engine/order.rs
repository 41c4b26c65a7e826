//! Keeps queued batches in order where the order can be seen.
//!
//! A batch starts beside earlier ones, as a later receive may be what lets an earlier send finish.
//! It is held back only
//! - until an earlier one has finished, if either writes memory that the other touches, or
//! - until an earlier one has started, if both have collectives, or messages that could swap places.
//!
//! A held batch is listed with one batch that it waits for, and is looked at again when that one has
//! got far enough. The search goes on from where it stopped.

use super::hazards::{Access, Hazards, Window};
use super::request::Completion;
use super::work::Work;
use crate::error::Error;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;
use std::sync::Arc;

/// How many lists are kept for later batches, and the most items that such a list has room for.
const SPARE_LISTS: usize = 64;
const LONGEST_SPARE: usize = 256;

/// The part of a group that is for one communicator.
pub struct Batch {
    pub works: Vec<Work>,
    pub completion: Arc<Completion>,
}

/// Work that must start in the order given.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Channel {
    Collectives,
    /// With one tag, and one peer or any.
    Sends(u32, Option<usize>),
    Receives(u32, Option<usize>),
    /// With one tag, whatever their peer.
    AllReceives(u32),
}

impl Channel {
    /// The channels that `work` is in.
    fn of(work: &Work) -> impl Iterator<Item = Self> {
        let channels = match work {
            Work::Collective(_) | Work::Chain(_) => [Some(Self::Collectives), None],
            Work::Send(send) => [Some(Self::Sends(send.tag, send.peer)), None],
            Work::Receive(receive) => {
                [Self::Receives(receive.tag, receive.peer), Self::AllReceives(receive.tag)]
                    .map(Some)
            }
            Work::Local(..) => [None; 2],
        };
        channels.into_iter().flatten()
    }

    /// The channels whose earlier work `work` must not overtake.
    fn ahead_of(work: &Work) -> impl Iterator<Item = Self> {
        let from_any = matches!(work, Work::Receive(receive) if receive.peer.is_none());
        Self::of(work).map(move |channel| match channel {
            Self::AllReceives(tag) if !from_any => Self::Receives(tag, None),
            channel => channel,
        })
    }
}

/// A batch that is not finished.
struct Entry {
    /// Until it starts.
    works: Vec<Work>,
    accesses: Vec<Access>,
    has_messages: bool,
    unfinished: usize,
    error: Option<Error>,
    completion: Arc<Completion>,
    /// How many of its works and of its accesses are known to wait for nothing, and how far the
    /// search has come for the next access.
    clear_works: usize,
    clear_accesses: usize,
    cursor: Window,
    /// The batches that wait for its start, and for its end.
    after_start: Vec<u64>,
    after_end: Vec<u64>,
}

#[derive(Default)]
pub struct Order {
    entries: BTreeMap<u64, Entry>,
    /// How many of them have messages. Collectives alone never hold each other back.
    with_messages: usize,
    last_number: u64,
    /// The memory of the entries up to number `indexed`. It is brought up to date only on need.
    hazards: Hazards,
    indexed: u64,
    /// The channels of the entries that are held.
    held: BTreeSet<(Channel, u64)>,
    /// The held entries that are to be looked at again.
    woken: VecDeque<u64>,
    /// What may start, in the order in which it must.
    ready: VecDeque<(u64, Vec<Work>)>,
    /// Empty lists, for the next batches.
    pub spare_works: Vec<Work>,
    spare_accesses: Vec<Vec<Access>>,
}

impl Order {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.entries.is_empty()
    }

    /// Of the first and the last `most` batches, the numbers of those that a thread waits for or
    /// tests, with the thread if it waits.
    pub fn awaited(&self, most: usize) -> Vec<(u64, Option<u64>)> {
        let last = self.entries.iter().skip(most.max(self.entries.len().saturating_sub(most)));
        let entries = self.entries.iter().take(most).chain(last);
        let awaited = entries.filter(|(_, it)| it.completion.is_awaited());
        awaited.map(|(number, it)| (*number, it.completion.sleeper())).collect()
    }

    pub fn add(&mut self, Batch { works, completion }: Batch, ranks: usize) {
        let mut accesses = self.spare_accesses.pop().unwrap_or_default();
        for work in &works {
            work.each_touch(ranks, |touch| {
                if let Some(access) = Access::new(touch, work.is_collective()) {
                    accesses.push(access);
                }
            });
        }
        let entry = Entry {
            accesses,
            has_messages: !works.iter().all(Work::is_collective),
            unfinished: works.len(),
            works,
            error: None,
            completion,
            clear_works: 0,
            clear_accesses: 0,
            cursor: Window::default(),
            after_start: Vec::new(),
            after_end: Vec::new(),
        };
        self.with_messages += usize::from(entry.has_messages);
        let may_wait = (self.with_messages > 0 && !self.is_idle()) || !self.held.is_empty();
        if may_wait {
            for (number, earlier) in self.entries.range(self.indexed + 1..) {
                self.hazards.insert(&earlier.accesses, *number);
            }
            self.indexed = self.last_number;
        }
        self.last_number += 1;
        let number = self.last_number;
        self.entries.insert(number, entry);
        if may_wait && self.must_wait(number) {
            let channels = self.entries[&number].works.iter().flat_map(Channel::of);
            self.held.extend(channels.map(|channel| (channel, number)));
        } else {
            self.start(number);
        }
    }

    fn entry(&mut self, number: u64) -> &mut Entry {
        self.entries.get_mut(&number).expect("the batch is not finished")
    }

    /// Lists batch `number` with an earlier one that it must wait for, if there is any.
    fn must_wait(&mut self, number: u64) -> bool {
        let entry = self.entries.get_mut(&number).expect("the batch has not started");
        while let Some(work) = entry.works.get(entry.clear_works) {
            let latest = |channel| self.held.range((channel, 0)..(channel, number)).next_back();
            if let Some(earlier) = Channel::ahead_of(work).filter_map(latest).map(|at| at.1).max() {
                self.entry(earlier).after_start.push(number);
                return true;
            }
            entry.clear_works += 1;
        }
        while let Some(access) = entry.accesses.get(entry.clear_accesses) {
            if let Some(earlier) = self.hazards.find(access, number, &mut entry.cursor) {
                self.entry(earlier).after_end.push(number);
                return true;
            }
            (entry.clear_accesses, entry.cursor) = (entry.clear_accesses + 1, Window::default());
        }
        false
    }

    fn start(&mut self, number: u64) {
        let entry = self.entry(number);
        let (works, woken) = (take(&mut entry.works), take(&mut entry.after_start));
        if !self.held.is_empty() {
            works.iter().flat_map(Channel::of).for_each(|at| _ = self.held.remove(&(at, number)));
        }
        woken.into_iter().for_each(|later| self.woken.push_back(later));
        self.ready.push_back((number, works));
    }

    /// The next batch that may start, with its number.
    #[inline]
    pub fn release(&mut self) -> Option<(u64, Vec<Work>)> {
        while let Some(number) = self.woken.pop_front() {
            if !self.must_wait(number) {
                self.start(number);
            }
        }
        self.ready.pop_front()
    }

    /// Takes back the list of a batch that has started.
    pub fn recycle(&mut self, mut works: Vec<Work>) {
        if works.capacity() <= LONGEST_SPARE {
            works.clear();
            self.spare_works = works;
        }
    }

    /// Notes the end of one work. If it was its batch's last, gives what to complete, and how.
    pub fn finish(
        &mut self,
        number: u64,
        error: Option<Error>,
    ) -> Option<(Arc<Completion>, Option<Error>)> {
        let entry = self.entries.get_mut(&number)?;
        entry.error = entry.error.take().or(error);
        entry.unfinished -= 1;
        if entry.unfinished > 0 {
            return None;
        }
        let mut entry = self.entries.remove(&number)?;
        self.with_messages -= usize::from(entry.has_messages);
        if number <= self.indexed {
            self.hazards.remove(&entry.accesses, number);
        }
        entry.after_end.into_iter().for_each(|later| self.woken.push_back(later));
        if self.spare_accesses.len() < SPARE_LISTS && entry.accesses.capacity() <= LONGEST_SPARE {
            entry.accesses.clear();
            self.spare_accesses.push(entry.accesses);
        }
        Some((entry.completion, entry.error))
    }

    /// Gives up every batch.
    pub fn drain(&mut self) -> Vec<Arc<Completion>> {
        take(self).entries.into_values().map(|entry| entry.completion).collect()
    }
}
