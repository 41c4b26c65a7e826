//! One pass over a sum of up to eight sources, which also widens, divides and rounds.
//!
//! The number of sources and their widths are tested at run time, once for several vectors. The
//! branches go the same way throughout a call, and one kernel a format keeps the code small.

use super::format::Format;
use super::vector::{Vector, piece};
use super::zip::{LINE, to_next_line};
use super::{Source, Store};

pub const MAX_SOURCES: usize = 8;

/// Vectors in each turn of the main loop.
const UNROLL: usize = 4;

/// An instance of [`sum`].
pub type Pass = unsafe fn(&Output, &[Source], usize);

/// Where a fold's result goes, and how.
#[derive(Clone, Copy)]
pub struct Output {
    pub data: *mut u8,
    pub partial: bool,
    /// The rank count if this finishes an average, else one.
    pub divisor: usize,
    pub store: Store,
}

impl Output {
    /// Partials that will soon be read again.
    pub fn scratch(data: *mut u8) -> Output {
        Output { data, partial: true, divisor: 1, store: Store::Cached }
    }
}

/// The fixed tree over the first `$count` of eight operands.
macro_rules! tree {
    ($count:expr, $add:expr, |$index:ident| $operand:expr) => {{
        macro_rules! pair {
            ($first:literal) => {{
                let $index = $first;
                let left = $operand;
                let $index = $first + 1;
                if $count > $index { $add(left, $operand) } else { left }
            }};
        }
        let mut low = pair!(0);
        if $count > 2 {
            low = $add(low, pair!(2));
        }
        if $count > 4 {
            let mut high = pair!(4);
            if $count > 6 {
                high = $add(high, pair!(6));
            }
            low = $add(low, high);
        }
        low
    }};
}

/// An array of `UNROLL` values. A closure would not inherit the caller's instruction set.
macro_rules! unrolled {
    (|$index:ident| $value:expr) => {
        unrolled!(|$index| $value, 0 1 2 3)
    };
    (|$index:ident| $value:expr, $($each:literal)*) => {
        [$({
            let $index: usize = $each;
            $value
        }),*]
    };
}

#[inline(always)]
fn add_all<V: Vector, F: Format>(left: [V; UNROLL], right: [V; UNROLL]) -> [V; UNROLL] {
    unrolled!(|i| F::add(left[i], right[i]))
}

/// Reads accumulators for `UNROLL` vectors, starting at lane `at`.
#[inline(always)]
unsafe fn read_all<V: Vector, F: Format>(source: Source, at: usize) -> [V; UNROLL] {
    let lanes = V::BYTES / F::WIDE_SIZE;
    // SAFETY: the caller's source holds these lanes.
    unsafe {
        if source.partial || F::SIZE == F::WIDE_SIZE {
            let from = source.data.add(at * F::WIDE_SIZE);
            unrolled!(|i| V::load(from.add(i * V::BYTES), V::BYTES))
        } else {
            let (from, bytes) = (source.data.add(at * F::SIZE), lanes * F::SIZE);
            unrolled!(|i| F::widen(V::load(from.add(i * bytes), bytes)))
        }
    }
}

/// [`read_all`] for bf16 leaves, with the lanes in the order of [`Vector::split_bf16`].
#[inline(always)]
unsafe fn read_split<V: Vector>(source: Source, at: usize) -> [V; UNROLL] {
    // SAFETY: the caller's source holds these lanes.
    unsafe {
        let from = source.data.add(2 * at);
        let [a, b] = V::load(from, V::BYTES).split_bf16();
        let [c, d] = V::load(from.add(V::BYTES), V::BYTES).split_bf16();
        [a, b, c, d]
    }
}

/// Finishes an average, if `output` is one.
#[inline(always)]
fn divide_all<V: Vector, F: Format>(total: [V; UNROLL], output: &Output) -> [V; UNROLL] {
    if output.divisor == 1 { total } else { unrolled!(|i| F::divide(total[i], output.divisor)) }
}

/// Writes the low `bytes` of each vector, one after another.
#[inline(always)]
unsafe fn write_all<V: Vector, const N: usize>(
    values: [V; N],
    to: *mut u8,
    bytes: usize,
    streaming: bool,
) {
    // SAFETY: the caller's buffer holds them, and is aligned if `streaming`.
    unsafe {
        if streaming {
            for (i, value) in values.iter().enumerate() {
                value.stream(to.add(i * bytes), bytes);
            }
        } else {
            for (i, value) in values.iter().enumerate() {
                value.store(to.add(i * bytes), bytes);
            }
        }
    }
}

/// Sums `count` lanes from lane `at`: a power of two of them, up to a vector's worth.
#[inline(always)]
unsafe fn sum_piece<V: Vector, F: Format>(
    output: &Output,
    sources: &[Source],
    at: usize,
    count: usize,
) {
    let mut operands = [const { std::mem::MaybeUninit::<V>::uninit() }; MAX_SOURCES];
    // SAFETY: the caller's buffers hold these lanes, and the tree reads only the operands written.
    unsafe {
        for (operand, source) in operands.iter_mut().zip(sources) {
            let size = if source.partial { F::WIDE_SIZE } else { F::SIZE };
            let value = V::load(source.data.add(at * size), count * size);
            operand.write(if source.partial { value } else { F::widen(value) });
        }
        let mut total = tree!(sources.len(), F::add, |i| operands[i].assume_init());
        if output.divisor != 1 {
            total = F::divide(total, output.divisor);
        }
        let (total, size) =
            if output.partial { (total, F::WIDE_SIZE) } else { (F::narrow(total), F::SIZE) };
        total.store(output.data.add(at * size), count * size);
    }
}

/// Sums `count` lanes of each source.
///
/// # Safety
/// As for [`Reducer::fold`](super::Reducer::fold), with at most [`MAX_SOURCES`]. The processor has
/// `V`, and a fence follows streaming stores.
#[inline(always)]
pub unsafe fn sum<V: Vector, F: Format>(output: &Output, sources: &[Source], count: usize) {
    let output = *output;
    let lanes = V::BYTES / F::WIDE_SIZE;
    let wide = output.partial || F::SIZE == F::WIDE_SIZE;
    let size = if wide { F::WIDE_SIZE } else { F::SIZE };

    // A long pass goes in pieces up to a line of the output, unrolled, then in pieces again.
    let mut head = None;
    if count >= LINE / F::SIZE + UNROLL * lanes {
        head = Some(to_next_line(output.data, size).unwrap_or(0) / size);
    }
    let mut at = 0;
    // SAFETY: every access lies in lanes below `count`, and the tree names only sources that exist.
    // Streaming starts at a line and moves by whole stores, so it is aligned.
    unsafe {
        loop {
            let stop = head.unwrap_or(count);
            while at < stop {
                let length = piece(stop - at, lanes);
                sum_piece::<V, F>(&output, sources, at, length);
                at += length;
            }
            if head.take().is_none() {
                return;
            }
            let streaming = output.store == Store::Streaming
                && output.data.add(at * size).addr().is_multiple_of(LINE);
            if F::IS_BF16 && !wide && sources.iter().all(|source| !source.partial) {
                while at + UNROLL * lanes <= count {
                    let total = tree!(sources.len(), add_all::<V, F>, |i| {
                        read_split::<V>(*sources.get_unchecked(i), at)
                    });
                    let [a, b, c, d] = divide_all::<V, F>(total, &output);
                    let joined = [V::join_bf16(a, b), V::join_bf16(c, d)];
                    write_all(joined, output.data.add(at * size), V::BYTES, streaming);
                    at += UNROLL * lanes;
                }
            }
            while at + UNROLL * lanes <= count {
                let total = tree!(sources.len(), add_all::<V, F>, |i| {
                    read_all::<V, F>(*sources.get_unchecked(i), at)
                });
                let total = divide_all::<V, F>(total, &output);
                let to = output.data.add(at * size);
                if wide {
                    write_all(total, to, V::BYTES, streaming);
                } else {
                    write_all(unrolled!(|i| F::narrow(total[i])), to, lanes * F::SIZE, streaming);
                }
                at += UNROLL * lanes;
            }
        }
    }
}
