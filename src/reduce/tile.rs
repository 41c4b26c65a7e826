//! Any built-in fold: walks the tree once for each tile, a stretch small enough that the tree's
//! intermediate values stay in the first-level cache.

use super::kernel::Kernel;
use super::operands::{Source, Store, split};
use super::sum::{MAX_SOURCES, Output};
use super::zip::{LINE, to_next_line};
use std::mem::MaybeUninit;

/// Bytes of partials in a tile. The walk keeps one on the stack for each level of the tree.
const TILE: usize = 2048;

#[repr(align(64))]
struct Buffer(MaybeUninit<[u8; TILE]>);

impl Buffer {
    fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    fn data(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// The walk over one tile: `count` elements from element `start`.
struct Walk<'a> {
    kernel: &'a Kernel,
    /// A line of the scalar or the divisor, repeated.
    constant: *const u8,
    start: usize,
    count: usize,
}

/// # Safety
/// As for [`Reducer::fold`](super::Reducer::fold). A fence follows streaming stores.
pub unsafe fn fold(
    kernel: &Kernel,
    scalar: Option<&[u8; 16]>,
    output: &Output,
    sources: &[Source],
    count: usize,
) {
    let constant = match scalar {
        Some(scalar) => repeat_widened(kernel, scalar),
        None => bytemuck::cast([output.divisor as u64; LINE / 8]),
    };
    let tile = TILE >> (kernel.element_size * kernel.growth).ilog2();
    let size = kernel.element_size * if output.partial { kernel.growth } else { 1 };
    // A short first tile lets the others write whole cache lines.
    let mut length = match to_next_line(output.data, size) {
        Some(head @ 1..) if count > tile => head / size,
        _ => tile,
    };
    let mut start = 0;
    while start < count {
        let count = length.min(count - start);
        let walk = Walk { kernel, constant: constant.as_ptr(), start, count };
        // SAFETY: the tile lies within the caller's buffers.
        unsafe { walk.root(&Output { data: output.data.add(start * size), ..*output }, sources) };
        start += count;
        length = tile;
    }
}

/// A line full of `scalar`, in the accumulator's type.
fn repeat_widened(kernel: &Kernel, scalar: &[u8; 16]) -> [u8; LINE] {
    let mut wide = *scalar;
    if let Some(convert) = kernel.convert {
        let leaf = Source { data: scalar.as_ptr(), partial: false };
        // SAFETY: sixteen bytes hold any one element, and any one partial.
        unsafe { convert(&Output::scratch(wide.as_mut_ptr()), &[leaf], kernel.parts) };
    }
    let size = kernel.element_size * kernel.growth;
    std::array::from_fn(|index| wide[index & (size - 1) & 15])
}

impl Walk<'_> {
    fn partial_bytes(&self) -> usize {
        self.count * self.kernel.element_size * self.kernel.growth
    }

    /// This tile's part of `source`.
    unsafe fn slice(&self, source: Source) -> Source {
        let size = self.kernel.element_size * if source.partial { self.kernel.growth } else { 1 };
        // SAFETY: the tile starts within every source.
        Source { data: unsafe { source.data.add(self.start * size) }, ..source }
    }

    /// Folds the tile into `output`, which only the last pass writes: it may be one of `sources`.
    unsafe fn root(&self, output: &Output, sources: &[Source]) {
        let kernel = self.kernel;
        let (bytes, store) = (self.partial_bytes(), output.store);
        let finishes = output.divisor != 1 || (kernel.growth != 1 && !output.partial);
        let mut buffer = Buffer::new();
        // SAFETY: the buffer holds a tile of partials, and `output` a tile of its own width.
        unsafe {
            if !finishes && sources.len() > 1 {
                return self.combine(sources, buffer.data(), output.data, store);
            }
            let total = self.partials(sources, buffer.data());
            match (kernel.convert, kernel.divide) {
                (Some(convert), _) if finishes => {
                    let total = Source { data: total, partial: true };
                    convert(output, &[total], self.count * kernel.parts)
                }
                (_, Some(divide)) if finishes => {
                    divide(output.data, total, self.constant, bytes, store)
                }
                _ => {
                    kernel.normalise.unwrap_or(kernel.copy)(output.data, total, total, bytes, store)
                }
            }
        }
    }

    /// The partials of a subtree: in `buffer`, or in a lone source that needs no work.
    #[inline]
    unsafe fn partials(&self, sources: &[Source], buffer: *mut u8) -> *const u8 {
        let kernel = self.kernel;
        // SAFETY: `buffer` holds a tile of partials.
        unsafe {
            let &[source] = sources else {
                self.subtree(sources, buffer);
                return buffer;
            };
            let source = self.slice(source);
            let mut value = source.data;
            if source.partial {
                return value;
            }
            if let Some(convert) = kernel.convert.filter(|_| kernel.growth != 1) {
                convert(&Output::scratch(buffer), &[source], self.count * kernel.parts);
                value = buffer;
            }
            if let Some(scale) = kernel.scale {
                scale(buffer, value, self.constant, self.partial_bytes(), Store::Cached);
                value = buffer;
            }
            value
        }
    }

    /// Puts the partials of two or more sources in `buffer`.
    unsafe fn subtree(&self, sources: &[Source], buffer: *mut u8) {
        // SAFETY: `buffer` holds a tile of partials.
        unsafe {
            match self.kernel.sum {
                Some(sum) if sources.len() <= MAX_SOURCES => {
                    let mut slices = [sources[0]; MAX_SOURCES];
                    for (slice, source) in slices.iter_mut().zip(sources) {
                        *slice = self.slice(*source);
                    }
                    let lanes = self.count * self.kernel.parts;
                    sum(&Output::scratch(buffer), &slices[..sources.len()], lanes)
                }
                _ => self.combine(sources, buffer, buffer, Store::Cached),
            }
        }
    }

    /// Combines the two sides of `sources` into `into`, working on the left one in `buffer`.
    unsafe fn combine(&self, sources: &[Source], buffer: *mut u8, into: *mut u8, store: Store) {
        let (left, right) = split(sources);
        let mut other = Buffer::new();
        // SAFETY: both buffers and `into` hold a tile of partials.
        unsafe {
            let (left, right) = (self.partials(left, buffer), self.partials(right, other.data()));
            (self.kernel.combine)(into, left, right, self.partial_bytes(), store)
        }
    }
}
