//! Carries a batch that the pinned pool has no room for.
//!
//! Its stand-ins are then in ordinary memory, which no stream can reach without blocking. The data
//! goes there in *chunks*, through the two halves of a pinned *window* in turn, and comes back the
//! same way. The stream counts the chunks that it has copied in `copied`, and the proxy thread those
//! that it has in `done`. Neither waits for a peer while the input goes.
//!
//! A call puts three steps on its stream for each half of the window. CUDA queues only about a
//! thousand steps, so a call with too many blocks its caller until the peers have made theirs.

use super::flags::Flags;
use super::pool::Overflow;
use super::timetable::{Piece, copy};
use crate::cuda::backoff::Backoff;
use crate::cuda::flag::Signal;
use crate::cuda::stream::Stream;
use crate::engine::Executor;
use crate::error::Result;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;

pub struct Relay {
    /// Each piece has its address in the window. The chunks of input come first.
    chunks: Vec<Vec<(Piece, usize)>>,
    inbound: usize,
    overflow: Overflow,
}

impl Relay {
    pub fn new(input: &[Piece], output: &[Piece], overflow: Overflow) -> Self {
        let mut relay = Self { chunks: Vec::new(), inbound: 0, overflow };
        relay.cut(input);
        relay.inbound = relay.chunks.len();
        relay.cut(output);
        relay
    }

    fn cut(&mut self, pieces: &[Piece]) {
        let (window, mut room) = (&self.overflow.window, 0..0);
        let half = window.len() / 2;
        for &Piece { device, host, bytes: total } in pieces {
            let mut offset = 0;
            while offset < total {
                if room.is_empty() {
                    let start = window.start + self.chunks.len() % 2 * half;
                    room = start..start + half;
                    self.chunks.push(Vec::new());
                }
                let bytes = room.len().min(total - offset);
                let piece = Piece { device: device + offset, host: host + offset, bytes };
                self.chunks.last_mut().expect("one was pushed").push((piece, room.start));
                (offset, room.start) = (offset + bytes, room.start + bytes);
            }
        }
    }

    /// What the proxy thread signals when the work has ended.
    pub fn finish(&self) -> u32 {
        self.chunks.len() as u32 + 1
    }

    fn numbers(&self, to_host: bool) -> Range<usize> {
        if to_host { 0..self.inbound } else { self.inbound..self.chunks.len() }
    }

    /// How many chunks the other side must have done, before this side copies chunk `number`.
    fn awaited(number: usize, fills: bool) -> u32 {
        (if fills { number.saturating_sub(1) } else { number + 1 }) as u32
    }

    /// Enqueues the stream's side of the input, or of the output.
    ///
    /// # Safety
    /// The buffers stay valid until the stream has passed these steps, and it has rung for the job.
    pub unsafe fn enqueue(&self, stream: Stream, flags: &Flags, to_host: bool) -> Result<()> {
        let [_, copied, done, ..] = flags.addresses();
        for number in self.numbers(to_host) {
            let in_window = |&(piece, host): &(Piece, usize)| Piece { host, ..piece };
            let pieces = Vec::from_iter(self.chunks[number].iter().map(in_window));
            // SAFETY: the caller answers for the buffers; the pool and the flags outlast the streams.
            unsafe {
                stream.signal(&[Signal::Await(done, Self::awaited(number, to_host))])?;
                copy(stream, &pieces, to_host)?;
                stream.signal(&[Signal::Set(copied, number as u32 + 1)])?;
            }
        }
        Ok(())
    }

    /// Does the proxy thread's side of the same.
    pub fn run(&self, executor: &Executor, flags: &Flags, to_host: bool) -> Result<()> {
        for number in self.numbers(to_host) {
            let mut backoff = Backoff::default();
            while flags.copied().get() < Self::awaited(number, !to_host) {
                executor.check_failure()?;
                backoff.pause();
            }
            for &(Piece { host, bytes, .. }, window) in &self.chunks[number] {
                let (into, from) = if to_host { (host, window) } else { (window, host) };
                // SAFETY: one is in the overflow, and the other in the half of the window that the
                // stream has left to this thread.
                unsafe { pointer::<u8>(into).copy_from_nonoverlapping(pointer(from), bytes) };
            }
            // A stream that no longer waits may have written to the window meanwhile.
            executor.check_failure()?;
            flags.done().set(number as u32 + 1);
        }
        Ok(())
    }
}
