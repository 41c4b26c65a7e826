//! What patterns are written with: calls whose input is written just before, and whose results are
//! checked just after. Every rank calls the same methods in the same order.
//!
//! Sizes and positions count elements of f32. While a pattern is being timed, only the first and the
//! last element of each block are checked.

use crate::runner::communicator::Communicator;
use crate::runner::library::{Request, needed};
use crate::runner::timing::{Result, Stopwatch, now};
use collrs::{DataType, ReduceOp};
use std::ffi::c_int;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::null_mut;

/// Sums are exact in f32 up to this many ranks.
const MOST_RANKS: usize = 128;
const COMPUTED_BYTES_PER_SECOND: f64 = 10e9;
const F32: c_int = DataType::F32.code();
const SUM: c_int = ReduceOp::Sum.code();

/// Whose data a block holds.
#[derive(Clone, Copy)]
enum Of {
    Rank(usize),
    Sum,
}

/// Element `index` of rank 0's input. Each further rank adds 1024.
#[inline]
fn element(index: usize) -> f32 {
    let index = index as u32;
    (index.wrapping_add(index >> 10) & 1023) as i32 as f32
}

/// Memory that starts on a page. Where `malloc` puts two buffers a few bytes apart within their pages,
/// `memcpy` is several times slower on some processors, and that is no library's merit.
struct Buffer {
    all: Vec<f32>,
    skipped: usize,
}

const PAGE: usize = 4096;

impl Buffer {
    fn new(count: usize) -> Self {
        let all = vec![0.0; count + PAGE / 4];
        Self { skipped: all.as_ptr().addr().wrapping_neg() % PAGE / 4, all }
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.all[self.skipped..][..self.all.len() - PAGE / 4]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        let count = self.len();
        &mut self.all[self.skipped..][..count]
    }
}

/// A message that each rank sends to the rank `shift` further on, round a ring.
#[derive(Clone, Copy)]
pub struct Message {
    pub shift: usize,
    pub count: usize,
}

/// An allreduce that has been started.
pub struct Started {
    request: Request,
    elements: Range<usize>,
    first: usize,
}

pub struct Program<'a> {
    world: &'a Communicator,
    /// Calls go to the last of these, or to the world if there is none.
    pub splits: Vec<Communicator>,
    pub rank: usize,
    pub ranks: usize,
    /// Where in both buffers the next call's data starts. It is 0 at the start of a step.
    pub at: usize,
    /// A step's time is reported divided by this.
    pub parts: usize,
    pub checks_all: bool,
    pub watch: Stopwatch,
    input: Buffer,
    output: Buffer,
    /// What the program computes on.
    state: Vec<f32>,
    /// The index of the input's first element. It changes with each call, so stale data is wrong.
    first: usize,
    seed: u64,
    /// The counts and offsets of a call's input, then those of its output.
    blocks: [Vec<usize>; 4],
}

/// Makes a call of the C ABI, with the communicator and a null stream as its last arguments.
macro_rules! call {
    ($program:ident, $function:expr, $($argument:expr),*) => {{
        let (function, handle) = ($function, $program.comm().handle());
        // SAFETY: `produce` has made room for every block in both buffers. They stay until the
        // call's result has been checked.
        $program.world.library().check(unsafe { function($($argument,)* handle, null_mut()) })?
    }};
}

impl<'a> Program<'a> {
    pub fn new(world: &'a Communicator) -> Result<Self> {
        let (rank, ranks) = (world.rank(), world.size());
        if !(2..=MOST_RANKS).contains(&ranks) {
            return Err(format!("a pattern needs 2 to {MOST_RANKS} ranks"));
        }
        Ok(Self {
            world,
            splits: Vec::new(),
            rank,
            ranks,
            at: 0,
            parts: 1,
            checks_all: false,
            watch: Stopwatch::default(),
            input: Buffer::new(0),
            output: Buffer::new(0),
            state: Vec::new(),
            first: 0,
            seed: 1,
            blocks: std::array::from_fn(|_| vec![0; ranks]),
        })
    }

    pub fn end(self) -> Result {
        self.splits.into_iter().try_for_each(Communicator::destroy)
    }

    #[inline]
    pub fn comm(&self) -> &Communicator {
        self.splits.last().unwrap_or(self.world)
    }

    /// A number in `range`, the same on all ranks and in every run.
    pub fn random(&mut self, range: Range<usize>) -> usize {
        self.seed = self.seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        range.start + (((self.seed >> 32) * range.len() as u64) >> 32) as usize
    }

    /// Reads and writes `count` elements of the program's own, on the clock.
    pub fn compute_timed(&mut self, count: usize) {
        self.state.resize(self.state.len().max(count), 0.0);
        self.state[..count].iter_mut().for_each(|it| *it = *it * 0.5 + 1.0);
        std::hint::black_box(&mut self.state);
    }

    /// The same off the clock, which still displaces the library from the caches. It is padded to a
    /// fixed time, or a call after it would mostly measure which rank has the faster memory.
    pub fn compute(&mut self, count: usize) {
        let (start, seconds) = (now(), 4.0 * count as f64 / COMPUTED_BYTES_PER_SECOND);
        self.compute_timed(count);
        let end = std::iter::repeat_with(now).find(|&time| time >= start + seconds);
        self.watch.left_out += end.unwrap_or(start) - start;
    }

    /// Keeps `rank` busy for `seconds`, which no rank counts.
    pub fn delay(&mut self, rank: usize, seconds: f64) {
        if rank == self.rank {
            let end = now() + seconds;
            while now() < end {}
        }
        self.watch.left_out += seconds;
    }

    /// Makes both buffers at least this long, off the clock. No call may be under way.
    #[inline]
    pub fn reserve(&mut self, count: usize) {
        if self.input.len() < count {
            self.reallocate(count.next_power_of_two());
            let buffers = [&mut self.input, &mut self.output];
            self.watch.leave_out(usize::MAX, || buffers.into_iter().for_each(|it| it.fill(-1.0)));
        }
    }

    /// Replaces both buffers by new ones from the allocator, and leaves their pages as it gives them.
    pub fn reallocate(&mut self, count: usize) {
        self.watch.leave_out(usize::MAX, || {
            (self.input, self.output) = (Buffer::new(count), Buffer::new(count))
        });
    }

    /// Writes `count` elements of new input, for a call that spans up to `room`. Gives both buffers.
    #[inline]
    fn produce(&mut self, count: usize, room: usize) -> (*mut u8, *mut u8) {
        self.reserve(self.at + room.max(count));
        self.first += 7;
        let (input, first, own) =
            (&mut self.input[self.at..][..count], self.first, 1024.0 * self.rank as f32);
        self.watch.leave_out(size_of_val(input), || {
            input.iter_mut().enumerate().for_each(|(index, it)| *it = element(first + index) + own);
        });
        let start = |buffer: &mut Buffer| buffer.as_mut_ptr().wrapping_add(self.at).cast();
        (start(&mut self.input), start(&mut self.output))
    }

    /// Checks that `got` is the input `of` some rank or all, from element `first` on.
    #[inline]
    fn compare(&self, got: &[f32], of: Of, first: usize) -> Result {
        let (scale, offset) = match of {
            Of::Rank(rank) => (1.0, 1024.0 * rank as f32),
            Of::Sum => (self.ranks as f32, (512 * self.ranks * (self.ranks - 1)) as f32),
        };
        let is_right = |index: usize| got[index] == scale * element(first + index) + offset;
        let right = match got.len() {
            0 => true,
            count if self.checks_all => (0..count).all(is_right),
            count => is_right(0) && is_right(count - 1),
        };
        if right { Ok(()) } else { Err(format!("rank {} got a wrong result", self.rank)) }
    }

    /// Checks `count` elements of the output from `to`, against the input from `from`.
    #[inline]
    fn expect(&self, to: usize, count: usize, of: Of, from: usize) -> Result {
        self.compare(&self.output[self.at + to..][..count], of, self.first + from)
    }

    pub fn all_reduce(&mut self, count: usize) -> Result {
        let (input, output) = self.produce(count, count);
        call!(self, self.world.library().calls.all_reduce, input, output, count, F32, SUM);
        self.expect(0, count, Of::Sum, 0)
    }

    pub fn all_reduce_in_place(&mut self, count: usize) -> Result {
        let (input, _) = self.produce(count, count);
        call!(self, self.world.library().calls.all_reduce, input, input, count, F32, SUM);
        self.compare(&self.input[self.at..][..count], Of::Sum, self.first)
    }

    /// An allreduce of up to 32 values of f64, by sum or maximum.
    pub fn scalars(&mut self, count: usize, op: ReduceOp) -> Result {
        self.first += 7;
        let (base, ranks) = (self.first as f64, self.ranks as f64);
        let values = &mut [base + self.rank as f64; 32][..count];
        self.comm().combine_all(values, op)?;
        let right = if op == ReduceOp::Max {
            base + ranks - 1.0
        } else {
            ranks * (base + (ranks - 1.0) / 2.0)
        };
        if values.iter().all(|&it| it == right) {
            Ok(())
        } else {
            Err(format!("{values:?} is not {right}"))
        }
    }

    /// One group of `calls` allreduces.
    pub fn grouped_all_reduces(&mut self, calls: usize, count: usize) -> Result {
        let (input, output) = self.produce(calls * count, 0);
        self.group(|this| {
            for offset in (0..calls).map(|call| call * count * size_of::<f32>()) {
                let (input, output) = (input.wrapping_add(offset), output.wrapping_add(offset));
                call!(this, this.world.library().calls.all_reduce, input, output, count, F32, SUM);
            }
            Ok(())
        })?;
        self.expect(0, calls * count, Of::Sum, 0)
    }

    /// # Safety
    /// Until [`wait`](Self::wait), the buffers do not grow, and no call uses these elements.
    pub unsafe fn start_all_reduce(&mut self, count: usize) -> Result<Started> {
        let ((input, _), library, mut request) =
            (self.produce(count, count), self.world.library(), null_mut());
        // SAFETY: it takes no argument.
        library.check(unsafe { (library.calls.group_start)() })?;
        call!(self, library.calls.all_reduce, input, input, count, F32, SUM);
        // SAFETY: the pointer is to a local.
        library.check(unsafe { needed!(library, group_end_async)(&mut request) })?;
        Ok(Started { request, elements: self.at..self.at + count, first: self.first })
    }

    pub fn wait(&mut self, Started { request, elements, first }: Started) -> Result {
        let library = self.world.library();
        // SAFETY: the request is live until it is freed, and is not used again.
        unsafe {
            library.check(needed!(library, request_wait)(request, -1.0))?;
            library.check(needed!(library, request_free)(request))?;
        }
        self.compare(&self.input[elements], Of::Sum, first)
    }

    pub fn broadcast(&mut self, count: usize, root: usize) -> Result {
        let (input, output) = self.produce(count, count);
        let data = if root == self.rank { input } else { output };
        call!(self, self.world.library().calls.broadcast, data, data, count, F32, root as c_int);
        if root == self.rank { Ok(()) } else { self.expect(0, count, Of::Rank(root), 0) }
    }

    pub fn reduce(&mut self, count: usize, root: usize) -> Result {
        let (input, output) = self.produce(count, count);
        call!(
            self,
            self.world.library().calls.reduce,
            input,
            output,
            count,
            F32,
            SUM,
            root as c_int
        );
        if root == self.rank { self.expect(0, count, Of::Sum, 0) } else { Ok(()) }
    }

    /// Here and below, `total` is the larger buffer's size.
    pub fn all_gather(&mut self, total: usize) -> Result {
        let count = total.div_ceil(self.ranks);
        let (input, output) = self.produce(count, count * self.ranks);
        call!(self, self.world.library().calls.all_gather, input, output, count, F32);
        (0..self.ranks).try_for_each(|rank| self.expect(rank * count, count, Of::Rank(rank), 0))
    }

    pub fn reduce_scatter(&mut self, total: usize) -> Result {
        let count = total.div_ceil(self.ranks);
        let (input, output) = self.produce(count * self.ranks, 0);
        call!(self, self.world.library().calls.reduce_scatter, input, output, count, F32, SUM);
        self.expect(0, count, Of::Sum, self.rank * count)
    }

    pub fn all_to_all(&mut self, total: usize) -> Result {
        let count = total.div_ceil(self.ranks);
        let (input, output) = self.produce(count * self.ranks, 0);
        call!(self, needed!(self.world.library(), all_to_all), input, output, count, F32);
        let from = self.rank * count;
        (0..self.ranks).try_for_each(|rank| self.expect(rank * count, count, Of::Rank(rank), from))
    }

    /// Lays the blocks of the input (0) or the output (1) end to end. Gives their total.
    fn lay_out(&mut self, side: usize, count: impl Fn(usize) -> usize) -> usize {
        (0..self.ranks).fold(0, |offset, rank| {
            (self.blocks[2 * side][rank], self.blocks[2 * side + 1][rank]) = (count(rank), offset);
            offset + count(rank)
        })
    }

    pub fn all_gather_v(&mut self, count: impl Fn(usize) -> usize) -> Result {
        let (own, total) = (count(self.rank), self.lay_out(1, &count));
        let (input, output) = self.produce(own, total);
        let [.., counts, offsets] = &self.blocks;
        let function = needed!(self.world.library(), all_gather_v);
        call!(self, function, input, own, output, counts.as_ptr(), offsets.as_ptr(), F32);
        (0..self.ranks)
            .try_for_each(|rank| self.expect(offsets[rank], counts[rank], Of::Rank(rank), 0))
    }

    pub fn reduce_scatter_v(&mut self, count: impl Fn(usize) -> usize) -> Result {
        let (own, total) = (count(self.rank), self.lay_out(0, &count));
        let (input, output) = self.produce(total, 0);
        let [counts, offsets, ..] = &self.blocks;
        let function = needed!(self.world.library(), reduce_scatter_v);
        call!(self, function, input, counts.as_ptr(), offsets.as_ptr(), output, own, F32, SUM);
        self.expect(0, own, Of::Sum, offsets[self.rank])
    }

    /// `count` gives the size of the block from one rank to another.
    pub fn all_to_all_v(&mut self, count: impl Fn(usize, usize) -> usize) -> Result {
        let own = self.rank;
        let (sent, received) =
            (self.lay_out(0, |to| count(own, to)), self.lay_out(1, |from| count(from, own)));
        let (input, output) = self.produce(sent, received);
        let [a, b, c, d] = self.blocks.each_ref().map(|list| list.as_ptr());
        call!(self, needed!(self.world.library(), all_to_all_v), input, a, b, output, c, d, F32);
        (0..self.ranks).try_for_each(|rank| {
            let from = (0..own).map(|to| count(rank, to)).sum();
            self.expect(self.blocks[3][rank], self.blocks[2][rank], Of::Rank(rank), from)
        })
    }

    #[inline]
    fn group(&self, calls: impl FnOnce(&Self) -> Result) -> Result {
        let library = self.world.library();
        // SAFETY: it takes no argument.
        library.check(unsafe { (library.calls.group_start)() })?;
        calls(self)?;
        // SAFETY: as above.
        library.check(unsafe { (library.calls.group_end)() })
    }

    /// One group with all the receives, and then all the sends.
    #[inline]
    pub fn exchange(&mut self, messages: &[Message]) -> Result {
        let (input, output) = self.produce(messages.iter().map(|it| it.count).sum(), 0);
        let (calls, rank, ranks) = (&self.world.library().calls, self.rank, self.ranks);
        let wrap = |rank: usize| if rank < ranks { rank } else { rank - ranks };
        let mut offset = 0;
        let all = messages.iter().map(move |&Message { shift, count }| {
            offset += count;
            (offset - count, count, wrap(rank + shift), wrap(rank + ranks - shift))
        });
        self.group(|this| {
            for (offset, count, _, from) in all.clone() {
                call!(this, calls.recv, output.wrapping_add(4 * offset), count, F32, from as c_int);
            }
            for (offset, count, to, _) in all.clone() {
                call!(this, calls.send, input.wrapping_add(4 * offset), count, F32, to as c_int);
            }
            Ok(())
        })?;
        all.clone().try_for_each(|(offset, count, _, from)| {
            self.expect(offset, count, Of::Rank(from), offset)
        })
    }

    /// Between ranks 0 and 1, 2 and 3 and so on: `there` blocking messages one way, then `back` the
    /// other. Each is a number of messages and their size.
    #[inline]
    pub fn round_trip(&mut self, there: (usize, usize), back: (usize, usize)) -> Result {
        let (peer, leads) = (self.rank ^ 1, self.rank.is_multiple_of(2));
        let (sent, received) = if leads { (there, back) } else { (back, there) };
        // Both ranks write as much, so that neither waits for the other's writing.
        let (input, output) = self.produce((there.0 * there.1).max(back.0 * back.1), 0);
        if peer == self.ranks {
            return Ok(());
        }
        let calls = &self.world.library().calls;
        for sends in [leads, !leads] {
            let (messages, count) = if sends { sent } else { received };
            for offset in (0..messages).map(|message| 4 * message * count) {
                match sends {
                    true => call!(
                        self,
                        calls.send,
                        input.wrapping_add(offset),
                        count,
                        F32,
                        peer as c_int
                    ),
                    false => call!(
                        self,
                        calls.recv,
                        output.wrapping_add(offset),
                        count,
                        F32,
                        peer as c_int
                    ),
                }
            }
        }
        self.expect(0, received.0 * received.1, Of::Rank(peer), 0)
    }
}
