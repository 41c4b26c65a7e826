//! Turns a plan into steps on a stream: waits, kernels and signals, all with constant arguments.
//!
//! Segment `s` uses slot `s % depth`. In each tick a rank first does all its sends: it waits until
//! the slot's last readers have said `Empty`, fills it, and tells the new ones `Full`. Then it
//! waits for `Full` from its senders, copies and folds straight from their slots, and says `Empty`.
//! A tick's sends need only the receives of earlier ticks, so no cycle of waits can form. They also
//! read their blocks before any step overwrites them, which a call in place needs.

use super::flags::Events;
use super::{Course, Direct, SLOT_ALIGNMENT};
use crate::cuda::driver::sys::CUdeviceptr;
use crate::cuda::flag::Signal;
use crate::cuda::kernels::{Copies, Fold, Source};
use crate::cuda::stream::Stream;
use crate::error::Result;
use crate::plan::{Action, Cut};
use crate::schedule::{Buffer, Operand, Pipeline, Span, Step};
use std::collections::BTreeSet;

impl Direct {
    /// Enqueues the steps of a batch's collectives.
    ///
    /// # Safety
    /// Their buffers stay valid until the stream has passed them. It has rung for their
    /// control-only calls, and will wait for those.
    pub unsafe fn enqueue(&self, courses: &[Course], stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        let write = |(course, number)| unsafe { Writer::write(self, course, stream, number) };
        courses.iter().zip(1..).try_for_each(write)
    }
}

/// A span within one segment.
struct Stretch {
    start: CUdeviceptr,
    cut: Cut,
    width: usize,
}

impl Stretch {
    fn piece_bytes(&self) -> usize {
        self.cut.count * self.width
    }

    fn piece(&self, index: usize) -> CUdeviceptr {
        self.start + (index * self.cut.stride * self.width) as u64
    }
}

/// Where a step finds an operand.
enum Origin {
    Own(Stretch),
    /// In a peer's slot, where the pieces are this many bytes apart.
    Staged(CUdeviceptr, usize),
}

impl Origin {
    fn piece(&self, index: usize) -> CUdeviceptr {
        match self {
            Self::Own(stretch) => stretch.piece(index),
            Self::Staged(start, apart) => start + (index * apart) as u64,
        }
    }
}

struct Writer<'a> {
    direct: &'a Direct,
    course: &'a Course,
    stream: Stream,
    /// Flag steps that have yet to be enqueued, as one batch.
    signals: Vec<Signal>,
    /// For each slot, the ranks whose `Empty` has not been waited for.
    readers: Vec<BTreeSet<usize>>,
}

impl<'a> Writer<'a> {
    /// Enqueues all of `course`, and then sets the rank's progress to `number`.
    ///
    /// # Safety
    /// The buffers stay valid until the stream has passed this, and it follows the rank's last
    /// call.
    unsafe fn write(
        direct: &'a Direct,
        course: &'a Course,
        stream: Stream,
        number: u32,
    ) -> Result<()> {
        let readers = vec![BTreeSet::new(); direct.depth];
        let mut writer = Self { direct, course, stream, signals: Vec::new(), readers };
        let rounds = course.route.plan.rounds.len();
        let pipeline = Pipeline::new(course.layout.segments, rounds, direct.depth);
        for tick in 0..pipeline.ticks() {
            pipeline.at(tick).try_for_each(|(segment, round)| writer.send(segment, round))?;
            pipeline.at(tick).try_for_each(|(segment, round)| writer.receive(segment, round))?;
        }
        (0..direct.depth).for_each(|slot| writer.reclaim(slot));
        writer.signals.push(Signal::Set(direct.flags.progress().1, number));
        writer.flush()
    }

    fn flush(&mut self) -> Result<()> {
        // SAFETY: the flags outlast the streams.
        unsafe { self.stream.signal(&std::mem::take(&mut self.signals)) }
    }

    fn tell(&mut self, peer: usize, slot: usize, events: Events) {
        let flag = self.direct.flags.between(self.direct.rank, peer, slot, events);
        self.signals.push(Signal::Set(flag, 1));
    }

    fn hear(&mut self, peer: usize, slot: usize, events: Events) {
        let flag = self.direct.flags.between(peer, self.direct.rank, slot, events);
        self.signals.extend([Signal::Await(flag, 1), Signal::Set(flag, 0)]);
    }

    fn reclaim(&mut self, slot: usize) {
        for reader in std::mem::take(&mut self.readers[slot]) {
            self.hear(reader, slot, Events::Empty);
        }
    }

    fn copy(&mut self, copies: &Copies) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }
        self.flush()?;
        // SAFETY: `write` has the promise for the buffers, and the flags guard the slots.
        unsafe { self.direct.kernels.copy(self.stream, copies) }
    }

    fn stretch(&self, span: Span, segment: usize) -> Stretch {
        let Course { operation, route, layout, widths, .. } = self.course;
        let Direct { scratch, slot_bytes, depth, .. } = self.direct;
        let scratch = scratch.address + (segment % depth * (slot_bytes + SLOT_ALIGNMENT)) as u64;
        let leaves = route.plan.scratch.len() * layout.slice * widths[0];
        let base = match span.buffer {
            Buffer::Input => operation.input.addr() as u64,
            Buffer::Output => operation.output.addr() as u64,
            Buffer::Scratch => scratch,
            Buffer::Partial => scratch + leaves.next_multiple_of(SLOT_ALIGNMENT) as u64,
        };
        let cut = layout.cut(&route.plan, operation.varying.as_deref(), span, segment);
        let width = widths[usize::from(span.is_partial())];
        Stretch { start: base + (cut.offset * width) as u64, cut, width }
    }

    /// Where the message that is number `index` of [`Route::places`] lies in the slot of `sender`.
    fn staged(&self, sender: usize, (segment, round): (usize, usize), index: usize) -> CUdeviceptr {
        let Course { route, widths, pitch, .. } = self.course;
        let slot = segment % self.direct.depth * self.direct.slot_bytes;
        let before = route.places[round][sender][index].bytes(*widths) * pitch;
        self.direct.stagings[sender].address + (slot + before) as u64
    }

    fn actions(&self, round: usize) -> &'a [Action] {
        &self.course.route.plan.rounds[round]
    }

    fn send(&mut self, segment: usize, round: usize) -> Result<()> {
        let (mut copies, mut readers) = (Copies::default(), BTreeSet::new());
        let sends = self.actions(round).iter().filter_map(|action| match &action.step {
            Step::Send { span, peers } => Some((span, peers)),
            _ => None,
        });
        for (index, (span, peers)) in sends.enumerate() {
            let from = self.stretch(*span, segment);
            let start = self.staged(self.direct.rank, (segment, round), index);
            let into = Origin::Staged(start, self.course.pitch * from.width);
            for piece in 0..from.cut.pieces {
                copies.add(from.piece(piece), [into.piece(piece)], from.piece_bytes());
            }
            // Both ends know that a message is empty, and leave it out.
            readers.extend(peers.iter().filter(|_| from.cut.count > 0));
        }
        if readers.is_empty() {
            return Ok(());
        }
        let slot = segment % self.direct.depth;
        self.reclaim(slot);
        self.copy(&copies)?;
        readers.iter().for_each(|reader| self.tell(*reader, slot, Events::Full));
        self.readers[slot] = readers;
        Ok(())
    }

    fn receive(&mut self, segment: usize, round: usize) -> Result<()> {
        let Course { operation, widths, pitch, .. } = self.course;
        let ranks = self.direct.stagings.len();
        let (mut taken, mut senders) = (vec![0; ranks], BTreeSet::new());
        let (mut copies, mut folds) = (Copies::default(), Vec::new());
        for Action { step, .. } in self.actions(round) {
            let (span, operands) = match step {
                Step::Send { .. } => continue,
                Step::Copy { into, from } => (into, std::slice::from_ref(from)),
                Step::Fold { into, operands } => (into, &operands[..]),
            };
            let into = self.stretch(*span, segment);
            let mut locate = |operand: &Operand| match *operand {
                Operand::Local(span) => {
                    (Origin::Own(self.stretch(span, segment)), span.is_partial())
                }
                Operand::Peer { rank, partial } => {
                    senders.extend((into.cut.count > 0).then_some(rank));
                    let start = self.staged(rank, (segment, round), taken[rank]);
                    taken[rank] += 1;
                    (Origin::Staged(start, pitch * widths[usize::from(partial)]), partial)
                }
            };
            let origins = Vec::from_iter(operands.iter().map(&mut locate));
            for piece in (0..into.cut.pieces).filter(|_| into.cut.count > 0) {
                if let Step::Copy { .. } = step {
                    copies.add(origins[0].0.piece(piece), [into.piece(piece)], into.piece_bytes());
                    continue;
                }
                let source = |(origin, partial): &(Origin, bool)| Source {
                    address: origin.piece(piece),
                    leaf_of: operation.op.as_ref().filter(|_| !partial),
                };
                let sources = Vec::from_iter(origins.iter().map(source));
                folds.push((sources, [into.piece(piece)], into.cut.count, span.is_partial()));
            }
        }
        let slot = segment % self.direct.depth;
        senders.iter().for_each(|sender| self.hear(*sender, slot, Events::Full));
        self.copy(&copies)?;
        for &(ref sources, ref targets, count, into_partial) in &folds {
            let (op, dtype) =
                (operation.op.as_ref().expect("only a reduction folds"), operation.dtype);
            let fold = Fold { op, dtype, ranks, count, sources, targets, into_partial };
            self.flush()?;
            // SAFETY: as in `copy`. A fold writes none of its operands, or exactly one.
            unsafe { self.direct.kernels.fold(self.stream, &fold) }?;
        }
        senders.iter().for_each(|sender| self.tell(*sender, slot, Events::Empty));
        Ok(())
    }
}
