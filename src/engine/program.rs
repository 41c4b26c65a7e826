//! The tasks of one shape of call. Programs repeat their calls, so these are kept and run again.

use super::progress_flags::ProgressRef;
use super::task::{Home, Kind, Port, Task};
use crate::plan::{Action, Cut, Layout, Plan, Varying};
use crate::reduce::{Reducer, Store};
use crate::schedule::{Buffer, Operand, Pipeline, Span, Step};
use crate::transport::{LinkId, Links, SMALLEST_ZERO_COPY_READ};
use crate::wire::{Fingerprint, Lane, PlanCode};
use std::sync::Arc;

/// The addresses of a call's input, its output and the scratch, padded so that an index needs no
/// check.
pub type Bases = [*mut u8; 4];
pub const SCRATCH: usize = 2;

/// How a shape of call maps its plan onto memory.
#[derive(Default)]
pub struct Shape {
    pub plan: Arc<Plan>,
    pub layout: Layout,
    pub varying: Option<Box<Varying>>,
    /// The bytes of an element, and of a partial's element.
    pub widths: [usize; 2],
    pub streams_output: bool,
    /// How many segments can be in flight, each with its own copy of the scratch.
    pub depth: usize,
}

#[derive(Default)]
pub struct Program {
    /// Equal for calls that these tasks serve. All zero, it serves no other.
    pub key: [u64; 3],
    /// Whether it has a key, and [fits the fast path](Self::fits_fast_path).
    pub has_fast_path: bool,
    pub plan_code: PlanCode,
    pub shape: Shape,
    pub pipeline: Pipeline,
    pub reducer: Option<Reducer>,
    /// Every tick's, for a call of one segment. Otherwise the current tick's.
    pub tasks: Vec<Task>,
    pub ports: Vec<Port>,
    /// Where each tick that has tasks ends.
    pub ends: Vec<usize>,
    /// For each step of the round being opened, its first task.
    first_tasks: Vec<usize>,
}

impl Shape {
    fn buffer_bytes(&self, blocks: &[usize], width: usize) -> usize {
        (blocks.len() * self.layout.slice * width).next_multiple_of(64)
    }

    /// Where a segment's partials start in its copy of the scratch, and that copy's size.
    fn scratch_copy(&self) -> (usize, usize) {
        let plain = self.buffer_bytes(&self.plan.scratch, self.widths[0]);
        (plain, plain + self.buffer_bytes(&self.plan.partial, self.widths[1]))
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch_copy().1 * self.depth.min(self.layout.segments)
    }
}

impl Program {
    /// Replaces the tasks by those of `ticks`, for buffers that overlap as `bases` do.
    pub fn open(
        &mut self,
        ticks: std::ops::Range<usize>,
        call: Fingerprint,
        bases: &Bases,
        links: &Links,
    ) {
        self.tasks.clear();
        self.ports.clear();
        self.ends.clear();
        let (shape, (partials, copy_bytes)) = (&self.shape, self.shape.scratch_copy());
        for tick in ticks {
            for (segment, round) in self.pipeline.at(tick) {
                let scratch = segment % shape.depth * copy_bytes;
                let opener = Opener {
                    shape,
                    segment,
                    starts: [0, 0, scratch, scratch + partials],
                    call,
                    bases,
                    links,
                };
                self.first_tasks.clear();
                for action in &shape.plan.rounds[round] {
                    self.first_tasks.push(self.tasks.len());
                    let trails = action.trails.map(|send| self.first_tasks[send]);
                    opener.open(action, trails, &mut self.tasks, &mut self.ports);
                }
            }
            if self.tasks.len() > self.ends.last().copied().unwrap_or(0) {
                self.ends.push(self.tasks.len());
            }
        }
    }

    /// Tells `progress_flags` what the ticks before `tick` have finished. True if that one's input
    /// is there.
    pub fn may_open(&self, tick: usize, progress_flags: &ProgressRef) -> bool {
        let bytes = self.shape.layout.advance() * self.shape.widths[0];
        let mut segments = self.pipeline.at(tick).map(|(segment, _)| segment);
        let oldest = segments.next().expect("every tick has a segment");
        progress_flags.written(oldest * bytes);
        progress_flags.readable() >= (segments.last().unwrap_or(oldest) + 1) * bytes
    }

    /// Makes the tasks ready to run again, as `call`.
    #[inline(always)]
    pub fn rewind(&mut self, call: Fingerprint, bases: &Bases) {
        for task in &mut self.tasks {
            (task.data, task.done) = (task.home.address(bases), 0);
            task.call = call.with_count(task.call.count() as usize);
        }
        for port in &mut self.ports {
            (port.data, port.sent) = (port.home.address(bases), 0);
        }
    }
}

/// Makes the tasks of one segment's steps.
struct Opener<'a> {
    shape: &'a Shape,
    segment: usize,
    /// The offset of each [`Buffer`] from its base.
    starts: [usize; 4],
    call: Fingerprint,
    bases: &'a Bases,
    links: &'a Links,
}

impl Opener<'_> {
    fn cut(&self, span: Span) -> Cut {
        let Shape { plan, layout, varying, .. } = self.shape;
        layout.cut(plan, varying.as_deref(), span, self.segment)
    }

    fn width(&self, partial: bool) -> usize {
        self.shape.widths[usize::from(partial)]
    }

    fn home(&self, span: Span, cut: &Cut, piece: usize) -> Home {
        let offset = (cut.offset + piece * cut.stride) * self.width(span.buffer == Buffer::Partial);
        Home {
            base: SCRATCH.min(span.buffer as usize) as u8,
            offset: self.starts[span.buffer as usize] + offset,
        }
    }

    fn port(&self, operand: &Operand, piece: usize) -> Port {
        let (peer, home, partial) = match *operand {
            Operand::Local(span) => {
                (None, self.home(span, &self.cut(span), piece), span.buffer == Buffer::Partial)
            }
            Operand::Peer { rank, partial } => (Some(rank), Home::default(), partial),
        };
        Port {
            peer,
            home,
            data: home.address(self.bases),
            width: self.width(partial),
            partial,
            sent: 0,
        }
    }

    fn open(
        &self,
        action: &Action,
        trails: Option<usize>,
        tasks: &mut Vec<Task>,
        ports: &mut Vec<Port>,
    ) {
        let span = action.span();
        let cut = self.cut(span);
        // An empty message is sent once, so that its ends still compare their calls.
        if cut.count == 0 && self.segment > 0 {
            return;
        }
        let partial = span.buffer == Buffer::Partial;
        let (width, bytes) = (self.width(partial), cut.count * self.width(partial));
        for piece in 0..cut.pieces {
            let (home, first_port) = (self.home(span, &cut, piece), ports.len());
            let data = home.address(self.bases);
            let (kind, unit, total) = match &action.step {
                Step::Send { peers, .. } => (self.destinations(peers, bytes, ports), 1, bytes),
                Step::Copy { from, .. } => {
                    let from = self.port(from, piece);
                    if from.peer.is_none() && from.data == data.cast_const() {
                        continue;
                    }
                    ports.push(from);
                    (Kind::Copy, 1, bytes)
                }
                Step::Fold { operands, .. } => {
                    ports.extend(operands.iter().map(|operand| self.port(operand, piece)));
                    (Kind::Fold { into_partial: partial }, width, cut.count)
                }
            };
            // The two spans are the same memory only if the call is in place.
            let same =
                |send: &usize| total > 0 && tasks.get(*send).is_some_and(|send| send.data == data);
            let trails = trails.map(|first| first + piece).filter(same);
            // Two ranks that each overwrite what the other has borrowed would wait for each other.
            if let Some(send) = trails {
                tasks[send].kind = match tasks[send].kind {
                    Kind::BulkSend { shared: true, .. } => {
                        Kind::BulkSend { shared: true, lendable: false }
                    }
                    _ => Kind::Send,
                };
            }
            // What is overwritten in place has just been read, and so is in the cache already.
            let read_first = trails.is_some()
                || ports[first_port..]
                    .iter()
                    .any(|port| port.peer.is_none() && port.data == data.cast_const());
            let store = if self.shape.streams_output && action.is_last_use && !read_first {
                Store::Streaming
            } else {
                Store::Cached
            };
            let (call, ports) = (self.call.with_count(cut.declared), first_port..ports.len());
            tasks.push(Task { kind, home, data, unit, total, done: 0, ports, trails, store, call });
        }
    }

    fn destinations(&self, peers: &[usize], bytes: usize, ports: &mut Vec<Port>) -> Kind {
        let port = |peer: &usize| self.port(&Operand::Peer { rank: *peer, partial: false }, 0);
        let shares = |peer: &&usize| {
            self.links.capabilities(LinkId::new(**peer, Lane::Collective)).writes_once_for_many
        };
        ports.extend(
            peers.iter().filter(shares).chain(peers.iter().filter(|peer| !shares(peer))).map(port),
        );
        let near = peers.iter().filter(shares).count();
        let shared = near > 1 && Links::is_worth_sharing(bytes);
        let reads = |peer: &usize| {
            self.links.capabilities(LinkId::new(*peer, Lane::Collective)).zero_copy_reads
        };
        let lendable = bytes >= SMALLEST_ZERO_COPY_READ && peers.iter().any(reads);
        if shared || lendable { Kind::BulkSend { shared, lendable } } else { Kind::Send }
    }
}
