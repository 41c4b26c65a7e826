//! A step's first turn, which it gets as it is opened if no earlier one is unfinished.
//!
//! A small step mostly ends in it, and then never becomes a task. Nothing can hold it back, so there
//! is nothing to note; and a frame that is late, or odd in any way, is left for the task.

use super::binding::Piece;
use super::program::{Kind, Port, Step};
use super::task::Turn;
use crate::reduce::{self, Reducer, Source, Store};
use crate::schedule::Buffer;
use crate::transport::{Links, SMALLEST_ZERO_COPY_READ};
use crate::wire::Header;

impl Turn<'_> {
    /// Does `step` on `count` elements. If it cannot, the error is the bytes that it has sent.
    #[inline(always)]
    pub fn first<const EVEN: bool>(
        &mut self,
        step: &Step,
        (piece, count): (Piece, usize),
        header: &Header,
    ) -> Result<(), usize> {
        let Self { program, binding, .. } = *self;
        let data = binding.address::<EVEN>(program, &step.region, piece);
        let bytes = count * step.region.width;
        if bytes >= SMALLEST_ZERO_COPY_READ {
            return Err(0);
        }
        let links = &mut self.endpoints.links;
        // SAFETY: each region has `count` elements, and a frame those that it was expected to have. The
        // schedule lets the step's region overlap only an operand that is exactly the same.
        let sent = unsafe {
            match &step.kind {
                Kind::Send(link) => links.send(*link, header, data, bytes),
                Kind::SendToAll(all) if Links::is_worth_sharing(bytes) => {
                    links.send_to_all(all.iter().copied(), header, data, bytes).ok()
                }
                Kind::SendToAll(_) => None,
                Kind::Receive(link) => {
                    let spin = self.spin.only_if(step.may_spin);
                    let from =
                        self.endpoints.expect(*link, header, (data, bytes), spin).ok_or(0_usize)?;
                    reduce::copy(data, from, bytes, Store::Cached);
                    self.endpoints.links.release_whole(*link);
                    return Ok(());
                }
                Kind::Copy(from) => {
                    let from = binding.address::<EVEN>(program, from, piece);
                    if from != data {
                        reduce::copy(data, from, bytes, Store::Cached);
                    }
                    return Ok(());
                }
                Kind::Fold(ports) => {
                    let fold = || Fold { step, piece, data, count, header };
                    let done = match &ports[..] {
                        [left, right] => fold().pair::<EVEN>(left, right, self),
                        ports => fold().any::<EVEN>(ports, &mut self.reborrow()),
                    };
                    return done.ok_or(0);
                }
            }
        };
        if sent == Some(bytes) { Ok(()) } else { Err(sent.unwrap_or(0)) }
    }
}

/// Its methods need `data`, and each local operand, to have `count` elements.
#[derive(Clone, Copy)]
struct Fold<'a> {
    step: &'a Step,
    piece: Piece,
    data: *mut u8,
    count: usize,
    header: &'a Header,
}

impl Fold<'_> {
    /// Most folds have two operands.
    #[inline(always)]
    unsafe fn pair<const EVEN: bool>(
        self,
        left: &Port,
        right: &Port,
        turn: &mut Turn,
    ) -> Option<()> {
        let sources = (self.source::<EVEN>(left, turn)?, self.source::<EVEN>(right, turn)?);
        if let Some((reducer, into_partial)) = self.reducer(turn) {
            // SAFETY: the caller's promise, and each source has been found for `count` elements.
            unsafe {
                reducer.fold_two(self.data, into_partial, sources, self.count, Store::Cached)
            };
        }
        release(left, turn);
        release(right, turn);
        Some(())
    }

    #[inline(never)]
    unsafe fn any<const EVEN: bool>(self, ports: &[Port], turn: &mut Turn) -> Option<()> {
        turn.bench.sources.clear();
        for port in ports {
            let source = self.source::<EVEN>(port, turn)?;
            turn.bench.sources.push(source);
        }
        if let Some((reducer, into_partial)) = self.reducer(turn) {
            let sources = &turn.bench.sources;
            // SAFETY: as above.
            unsafe { reducer.fold(self.data, into_partial, sources, self.count, Store::Cached) };
        }
        ports.iter().for_each(|port| release(port, turn));
        Some(())
    }

    #[inline(always)]
    fn source<const EVEN: bool>(self, port: &Port, turn: &mut Turn) -> Option<Source> {
        let data = match port.link {
            None => {
                turn.binding.address::<EVEN>(turn.program, &port.region, self.piece).cast_const()
            }
            Some(link) => {
                let (bytes, spin) =
                    (self.count * port.region.width, turn.spin.only_if(self.step.may_spin));
                turn.endpoints.expect(link, self.header, (self.data, bytes), spin)?
            }
        };
        Some(Source { data, partial: port.partial })
    }

    /// Unless there is nothing to fold: the reducer, and whether the result is a partial.
    #[inline(always)]
    fn reducer<'a>(self, turn: &Turn<'a>) -> Option<(&'a Reducer, bool)> {
        let reducer = || turn.program.reducer.as_ref().expect("only a reduction folds");
        (self.count > 0).then(|| (reducer(), self.step.region.span.buffer == Buffer::Partial))
    }
}

#[inline(always)]
fn release(port: &Port, turn: &mut Turn) {
    if let Some(link) = port.link {
        turn.endpoints.links.release_whole(link);
    }
}
