//! One link's state at one of its ends. It makes no call to libfabric.

use super::message::{Prefix, Token};
use super::pool::Block;
use crate::transport::ControlPlane;
use crate::wire::{Header, Name};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What a frame costs in credit besides its bytes, for the memory that keeps it.
const FRAME_COST: usize = 256;
const LARGEST_WINDOW: usize = 2 << 20;

/// The bytes that a stream may have sent, and not had credit for. Its receiver may have to keep all.
pub fn window(ranks: usize) -> usize {
    ((32 << 20) / ranks).clamp(128 << 10, LARGEST_WINDOW)
}

/// A receiver returns credit once it owes more than this, unless a frame of its own does so first.
fn most_owed(window: usize) -> usize {
    window / 16 * 9
}

/// A send that has not completed, or that follows one.
struct Flight {
    len: usize,
    is_mapped: bool,
    is_done: bool,
}

#[derive(Default)]
pub struct Sending {
    /// The number of the next frame.
    pub sequence: u32,
    /// All the credit that it has used, and all that has been returned.
    spent: u32,
    returned: u32,
    /// The latest frames. Those before them are *settled*: the provider has read them for good.
    flights: VecDeque<Flight>,
    /// The bytes that have been posted, and that the caller has not been told are taken.
    pub unreported: Option<usize>,
    /// The header of the last message, unless it is unfinished.
    pub last: Option<Header>,
    pub is_used: bool,
    /// Whether the unfinished message has a mapped frame, which a status must follow.
    has_mapped: bool,
    /// No frame is settled after this, since the caller may have changed its bytes.
    pub is_cancelled: bool,
}

impl Sending {
    /// How many of `len` bytes the next frame may have, if there is credit for it.
    pub fn allowance(&self, window: usize, len: usize) -> Option<usize> {
        let len = len.min(window / 4);
        (self.spent.wrapping_sub(self.returned) as usize + len + FRAME_COST <= window)
            .then_some(len)
    }

    /// Whether the receiver has yet to return credit of its own accord.
    pub fn expects_credit(&self, window: usize) -> bool {
        self.spent.wrapping_sub(self.returned) as usize > most_owed(window)
    }

    /// Notices overtake each other, so this may be old.
    pub fn credit(&mut self, returned: u32) {
        if returned.wrapping_sub(self.returned) <= self.spent.wrapping_sub(self.returned) {
            self.returned = returned;
        }
    }

    /// Counts a frame. `flight` says whether it is mapped, unless it was injected.
    pub fn add(&mut self, len: usize, flight: Option<bool>) {
        (self.sequence, self.is_used, self.last) = (self.sequence.wrapping_add(1), true, None);
        self.spent = self.spent.wrapping_add((len + FRAME_COST) as u32);
        *self.unreported.get_or_insert(0) += len;
        self.has_mapped |= flight == Some(true);
        if flight.is_some() || self.is_in_flight() {
            let (is_mapped, is_done) = (flight == Some(true), flight.is_none());
            self.flights.push_back(Flight { len, is_mapped, is_done });
        }
    }

    pub fn is_in_flight(&self) -> bool {
        !self.flights.is_empty()
    }

    /// The number of the first frame that is not settled.
    pub fn settled(&self) -> u32 {
        self.sequence.wrapping_sub(self.flights.len() as u32)
    }

    /// Notes a completion. True if that settles a mapped frame, which its receiver must be told.
    pub fn complete(&mut self, sequence: u32) -> bool {
        let index = sequence.wrapping_sub(self.settled()) as usize;
        let Some(flight) = self.flights.get_mut(index).filter(|_| !self.is_cancelled) else {
            return false;
        };
        flight.is_done = true;
        let done = self.flights.iter().take_while(|flight| flight.is_done).count();
        self.flights.drain(..done).filter(|flight| flight.is_mapped).count() > 0
    }

    /// How many of the `offered` bytes now count as taken. The last of them do only when all are
    /// settled, since the process may end as soon as its call returns. `has_backlog` if the provider
    /// has yet to take some message for the peer.
    pub fn report(&mut self, header: &Header, offered: usize, has_backlog: bool) -> Option<usize> {
        let posted = self.unreported?;
        if has_backlog && (self.is_in_flight() || self.has_mapped) {
            return None;
        } else if posted >= offered && !self.is_in_flight() {
            (self.unreported, self.last, self.has_mapped) = (None, Some(*header), false);
            return Some(posted);
        }
        let pending = self.flights.iter().skip_while(|flight| !flight.is_mapped);
        let taken = posted.saturating_sub(pending.map(|flight| flight.len).sum());
        (0 < taken && taken < offered).then(|| {
            self.unreported = Some(posted - taken).filter(|rest| *rest > 0);
            taken
        })
    }
}

pub enum Storage {
    Block(Block),
    Copy(Vec<u8>),
}

pub struct Arrived {
    pub header: Header,
    pub is_last: bool,
    pub is_mapped: bool,
    pub storage: Storage,
    /// The bytes that have not been released.
    pub data: *const u8,
    pub len: usize,
}

// SAFETY: the pointer leads to the storage.
unsafe impl Send for Arrived {}

/// The place of one frame, which may not be here yet.
#[derive(Default)]
struct Slot {
    frame: Option<Arrived>,
    is_settled: bool,
}

impl Slot {
    fn visible(&self) -> Option<&Arrived> {
        self.frame.as_ref().filter(|frame| self.is_settled || !frame.is_mapped)
    }
}

#[derive(Default)]
pub struct Receiving {
    slots: VecDeque<Slot>,
    /// The number of the front slot.
    sequence: u32,
    /// The cost of the frames that are here.
    kept: usize,
    /// All the credit that has been freed, and all that the sender has been told of.
    freed: u32,
    told: u32,
    /// The header of the last frame that was consumed, if that ended a message.
    last: Option<Header>,
}

impl Receiving {
    /// The slots up to a frame's. `None` if it has been consumed, or no sender could have sent it.
    fn reach(&mut self, sequence: u32) -> Option<usize> {
        let index = sequence.wrapping_sub(self.sequence) as usize;
        (index < LARGEST_WINDOW / FRAME_COST).then(|| {
            self.slots.resize_with(self.slots.len().max(index + 1), Slot::default);
            index
        })
    }

    /// Gives the frame back if the sender had no credit for it, or has sent it before.
    pub fn insert(&mut self, prefix: &Prefix, frame: Arrived) -> Result<(), Arrived> {
        let kept = self.kept + frame.len + FRAME_COST;
        let index = if kept <= LARGEST_WINDOW { self.reach(prefix.sequence) } else { None };
        match index.map(|index| &mut self.slots[index]) {
            Some(slot) if slot.frame.is_none() => {
                (slot.frame, self.kept) = (Some(frame), kept);
                Ok(())
            }
            _ => Err(frame),
        }
    }

    /// The frames before this one are settled.
    pub fn settle(&mut self, sequence: u32) {
        if let Some(last) = self.reach(sequence.wrapping_sub(1)) {
            self.slots.range_mut(..=last).for_each(|slot| slot.is_settled = true);
        }
    }

    pub fn front(&self) -> Option<&Arrived> {
        self.slots.front()?.visible()
    }

    /// Whether the provider has sent the front frame, and it is not here.
    pub fn is_missing(&self) -> bool {
        self.slots.front().is_some_and(|slot| slot.is_settled && slot.frame.is_none())
    }

    /// Consumes `len` bytes of the front frame, and gives its storage if that was all.
    pub fn advance(&mut self, len: usize) -> Option<Storage> {
        let frame = self.slots.front_mut()?.frame.as_mut()?;
        (frame.data, frame.len) = (frame.data.wrapping_add(len), frame.len - len);
        let cost = len + if frame.len == 0 { FRAME_COST } else { 0 };
        (self.kept, self.freed) = (self.kept - cost, self.freed.wrapping_add(cost as u32));
        if frame.len > 0 {
            return None;
        }
        let frame = self.slots.pop_front()?.frame?;
        if self.slots.is_empty() {
            self.slots.shrink_to(16);
        }
        (self.sequence, self.last) =
            (self.sequence.wrapping_add(1), frame.is_last.then_some(frame.header));
        Some(frame.storage)
    }

    /// Whether the sender may run short before a frame in the other direction brings it credit.
    pub fn owes_credit(&self, window: usize) -> bool {
        self.freed.wrapping_sub(self.told) as usize > most_owed(window)
    }

    pub fn credit(&self) -> u32 {
        self.freed
    }

    pub fn note_told(&mut self) {
        self.told = self.freed;
    }

    /// The header of the last message, if all of it and all before it is here or has been consumed.
    pub fn last_whole(&self) -> Option<Header> {
        let follow =
            |_, slot: &Slot| slot.visible().map(|frame| frame.is_last.then_some(frame.header));
        self.slots.iter().try_fold(self.last, follow)?
    }

    pub fn into_storage(self) -> impl Iterator<Item = Storage> {
        self.slots.into_iter().filter_map(|slot| Some(slot.frame?.storage))
    }
}

/// What a stream has once its own rank has used it.
pub struct Owner {
    pub control: Arc<dyn ControlPlane>,
    pub window: usize,
    /// The other end's process, and its token.
    pub peer: Name,
    pub token: Token,
}

#[derive(Default)]
pub struct Stream {
    pub owner: Option<Owner>,
    pub sending: Sending,
    pub receiving: Receiving,
    /// Why nothing more moves.
    pub lost: Option<String>,
    /// Whether the other end has answered that it has closed.
    pub is_closed: bool,
    /// Since when a frame that may be the last, or one that is missing, has been waited for.
    pub quiet_since: Option<Instant>,
    /// When to ask about a stream that is waited for in vain, and the pause before that.
    pub query: Option<(Instant, Duration)>,
    /// The count of polls when its rank last found it stuck.
    pub polls: u64,
}
