//! A transport for tests, within one process. On a seed it delays frames, cuts them anywhere, refuses
//! sends for a while, and breaks links. It is also the least that a new transport has to do.

use super::interface::{Broken, Frame, LinkId, LinkState, Transport, Wait};
use super::setup::{ControlPlane, Setup};
use crate::cost::Capabilities;
use crate::os::sync::Mutex;
use crate::wire::Header;
use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

/// The bytes that a link holds.
const CAPACITY: usize = 96 << 10;

/// What all the ranks' ends share.
pub struct Fabric {
    seed: u64,
    /// One frame in so many breaks its link. Zero is none.
    failure_period: u64,
    /// By context, sender, and the link at the sender.
    pipes: Mutex<HashMap<(u64, usize, usize), Pipe>>,
}

#[derive(Default)]
struct Pipe {
    /// Each with the number of looks that it stays hidden for.
    frames: VecDeque<(Header, Vec<u8>, u64)>,
    bytes: usize,
    is_broken: bool,
    /// The doorbells of its two ends.
    ends: [Option<Arc<dyn ControlPlane>>; 2],
}

pub struct Memory {
    fabric: Arc<Fabric>,
    context: u64,
    rank: usize,
    control: Arc<dyn ControlPlane>,
    state: u64,
    /// By link, the frame that is being read, and how much of it has been released.
    fronts: HashMap<usize, (Header, Vec<u8>, usize)>,
}

thread_local! {
    /// Takes the network's place for the communicators that this thread makes.
    pub static SUBSTITUTE: RefCell<Option<Arc<Fabric>>> = const { RefCell::new(None) };
}

impl Fabric {
    pub fn new(seed: u64, failure_period: u64) -> Arc<Self> {
        Arc::new(Self { seed, failure_period, pipes: Mutex::default() })
    }

    pub fn open(self: &Arc<Self>, setup: &Setup) -> Memory {
        let Setup { context, rank, .. } = *setup;
        let (fabric, state) = (self.clone(), self.seed << 16 | rank as u64);
        Memory {
            fabric,
            context,
            rank,
            control: setup.control.clone(),
            state,
            fronts: HashMap::new(),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.pipes.lock().values().any(|pipe| pipe.is_broken)
    }
}

impl Memory {
    /// SplitMix64.
    fn below(&mut self, bound: u64) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    fn with_pipe<T>(&self, link: LinkId, reading: bool, action: impl FnOnce(&mut Pipe) -> T) -> T {
        let key = match reading {
            true => (self.context, link.peer(), LinkId::new(self.rank, link.lane()).0),
            false => (self.context, self.rank, link.0),
        };
        let mut pipes = self.fabric.pipes.lock();
        let pipe = pipes.entry(key).or_default();
        pipe.ends[usize::from(reading)].get_or_insert_with(|| self.control.clone());
        action(pipe)
    }
}

impl Transport for Memory {
    fn capabilities(&self) -> &'static Capabilities {
        &super::tcp::CAPABILITIES
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Option<usize> {
        let longest = 1 << self.below(17);
        let (len, delay) = (len.min(1 + self.below(longest) as usize), self.below(4));
        let fails = self.fabric.failure_period > 0 && self.below(self.fabric.failure_period) == 0;
        let is_refused = self.below(4) == 0;
        let bytes = if len == 0 {
            Vec::new()
        } else {
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts(data, len) }.into()
        };
        self.with_pipe(link, false, |pipe| {
            if pipe.is_broken || is_refused || pipe.bytes >= CAPACITY {
                return None;
            }
            // The sender takes the frame that breaks the link for sent.
            pipe.is_broken = fails;
            if !fails {
                pipe.bytes += len;
                pipe.frames.push_back((*header, bytes, delay));
            }
            pipe.ends[1].iter().for_each(|reader| reader.wake());
            Some(len)
        })
    }

    fn lease(&mut self, link: LinkId) -> Result<Option<Frame>, Broken> {
        if !self.fronts.contains_key(&link.0) {
            let next = self.with_pipe(link, true, |pipe| {
                let delay = &mut pipe.frames.front_mut()?.2;
                if let Some(less) = delay.checked_sub(1) {
                    *delay = less;
                    return None;
                }
                let (header, bytes, _) = pipe.frames.pop_front()?;
                pipe.bytes -= bytes.len();
                pipe.ends[0].iter().for_each(|writer| writer.wake());
                Some((link.0, (header, bytes, 0)))
            });
            self.fronts.extend(next);
        }
        let frame = |(header, bytes, at): &(Header, Vec<u8>, usize)| Frame {
            header: *header,
            data: bytes[*at..].as_ptr(),
            len: bytes.len() - at,
        };
        Ok(self.fronts.get(&link.0).map(frame))
    }

    fn release(&mut self, link: LinkId, len: usize) -> bool {
        let (_, bytes, at) = self.fronts.get_mut(&link.0).expect("a frame is leased");
        *at += len;
        if *at == bytes.len() {
            // Whoever reads it after this gets wrong data.
            bytes.fill(0xdd);
            self.fronts.remove(&link.0);
        }
        true
    }

    fn arm(&mut self, waits: &[Wait]) {
        // A delay ends only as it is polled.
        let is_delayed = |wait: &Wait| {
            self.with_pipe(wait.link, wait.reading, |pipe| match wait.reading {
                true => !pipe.frames.is_empty(),
                false => !pipe.is_broken && pipe.bytes < CAPACITY,
            })
        };
        if waits.iter().any(is_delayed) {
            self.control.wake();
        }
    }

    fn state(&self, link: LinkId, reading: bool) -> LinkState {
        self.with_pipe(link, reading, |pipe| match pipe.is_broken {
            _ if reading && !pipe.frames.is_empty() => LinkState::Open,
            true => LinkState::Ended("the seed broke the link".into()),
            false => LinkState::Idle,
        })
    }
}
