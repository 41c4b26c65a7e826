//! One pass over two operands of the result's width.

use super::Store;
use super::vector::{Vector, piece};
use crate::os::prefetch;

/// The size of the widest vector, and of the smallest cache line. Larger lines only change the speed.
pub const LINE: usize = 64;

/// How far ahead sources are prefetched. Without that, an operator of many instructions keeps too
/// few lines on their way from another core.
const AHEAD: usize = 512;

/// An instance of [`zip`]: result, left, right, bytes.
pub type Zip = unsafe fn(*mut u8, *const u8, *const u8, usize, Store);

pub trait Op {
    /// Bytes in an element; a power of two, up to 16.
    const SIZE: usize;
    /// How many times wider the elements get while they are worked on.
    const GROWTH: usize = 1;
    /// Whether the right operand is one [`LINE`] of bytes, used again and again.
    const CONSTANT: bool = false;
    /// Whether it is common enough to earn a shortcut in short calls and prefetching in long ones.
    const COMMON: bool = false;

    fn apply<V: Vector>(left: V, right: V) -> V;
}

/// How many bytes of whole elements lie between `address` and the next cache line, if any do.
#[inline(always)]
pub fn to_next_line(address: *mut u8, element_size: usize) -> Option<usize> {
    let bytes = address.addr().wrapping_neg() % LINE;
    (bytes & (element_size - 1) == 0).then_some(bytes)
}

/// Writes `O` of `left` and `right` to `into`, which may be either of them.
///
/// # Safety
/// The processor has `V`. The buffers hold `bytes`, in whole elements; but see [`Op::CONSTANT`].
/// A fence follows streaming stores.
#[inline(always)]
pub unsafe fn zip<V: Vector, O: Op>(
    into: *mut u8,
    left: *const u8,
    right: *const u8,
    bytes: usize,
    store: Store,
) {
    let width = V::BYTES / O::GROWTH;
    // SAFETY: every access lies in `at..at + length`, which ends at or before `bytes`. Streaming
    // starts at a line and moves by whole widths, so it is aligned.
    unsafe {
        let constant = if O::CONSTANT { Some(V::load(right, V::BYTES)) } else { None };
        macro_rules! step {
            ($write:ident, $at:expr, $length:expr) => {{
                let y = match constant {
                    Some(constant) => constant,
                    None => V::load(right.add($at), $length),
                };
                O::apply(V::load(left.add($at), $length), y).$write(into.add($at), $length)
            }};
        }

        if O::COMMON && bytes <= width && bytes.is_power_of_two() {
            std::hint::assert_unchecked(bytes >= O::SIZE);
            return step!(store, 0, bytes);
        }

        // A long pass goes in pieces up to a line of `into`, in whole lines, then in pieces again.
        let mut head = None;
        if bytes >= 2 * LINE {
            head = Some(to_next_line(into, O::SIZE).unwrap_or(0));
        }
        let mut at = 0;
        loop {
            let stop = head.unwrap_or(bytes);
            while at < stop {
                let length = piece(stop - at, width);
                std::hint::assert_unchecked(length >= O::SIZE);
                step!(store, at, length);
                at += length;
            }
            if head.take().is_none() {
                return;
            }
            let end = bytes - (bytes - at) % LINE;
            let stride = if O::COMMON { LINE } else { width };
            macro_rules! lines {
                ($write:ident) => {
                    while at < end {
                        if O::COMMON && O::GROWTH > 1 {
                            // Not past the end: another core may be writing there.
                            let ahead = (at + AHEAD).min(bytes - 1);
                            prefetch::for_reading(left.add(ahead));
                            prefetch::for_reading(right.add(ahead));
                        }
                        for part in 0..stride / width {
                            step!($write, at + part * width, width);
                        }
                        at += stride;
                    }
                };
            }
            if store == Store::Streaming && into.add(at).addr().is_multiple_of(LINE) {
                lines!(stream);
            } else {
                lines!(store);
            }
        }
    }
}
