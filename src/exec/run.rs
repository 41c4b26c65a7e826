//! One operation in progress: turns each tick of its plan into tasks, and advances them.

use super::task::{FINISHED, Kind, Port, Task, Workbench};
use super::wires::{Checked, Wires};
use super::work::Operation;
use crate::algorithms;
use crate::cost::Query;
use crate::error::Result;
use crate::os::memory::Mapping;
use crate::plan::{Action, Cut, Layout, Limits, Plan, PlanId, Planner, Varying};
use crate::reduce::{Reducer, Store};
use crate::schedule::{Buffer, Operand, Pipeline, Span, Step};
use crate::stats::Ledger;
use crate::transport::{LinkId, Links};
use crate::wire::{Fingerprint, Lane};

/// An output this large would only push the staging out of the cache.
const STREAMED_OUTPUT_BYTES: usize = 16 << 20;

/// Where the buffers of the operation lie, in the order of [`Buffer`].
#[derive(Clone, Copy)]
struct Buffers {
    bases: [*mut u8; 4],
    widths: [usize; 4],
    /// The distance between the scratch copies of two segments in flight.
    copy_bytes: usize,
}

pub struct Run {
    planner: Planner,
    limits: Limits,
    rank: usize,
    ranks: usize,
    deterministic: bool,
    scratch: Option<Mapping>,
    bench: Workbench,

    plan: PlanId,
    call: Fingerprint,
    buffers: Buffers,
    layout: Layout,
    varying: Option<Box<Varying>>,
    reducer: Option<Reducer>,
    output_store: Store,
    pipeline: Pipeline,
    next_tick: usize,
    payload: bool,

    tasks: Vec<Task>,
    ports: Vec<Port>,
    /// For each step of the round being opened, its first task.
    first_tasks: Vec<usize>,
    /// The tasks before this one are finished.
    oldest: usize,
}

// SAFETY: the pointers lead to the scratch, and to buffers that are lent to the executor.
unsafe impl Send for Run {}

impl Run {
    pub fn new(
        planner: Planner,
        limits: Limits,
        rank: usize,
        ranks: usize,
        deterministic: bool,
    ) -> Self {
        Self {
            planner,
            limits,
            rank,
            ranks,
            deterministic,
            scratch: None,
            bench: Workbench::default(),
            plan: PlanId::default(),
            call: Fingerprint::default(),
            buffers: Buffers { bases: [std::ptr::null_mut(); 4], widths: [1; 4], copy_bytes: 0 },
            layout: Layout::default(),
            varying: None,
            reducer: None,
            output_store: Store::Cached,
            pipeline: Pipeline::default(),
            next_tick: 0,
            payload: false,
            tasks: Vec::new(),
            ports: Vec::new(),
            first_tasks: Vec::new(),
            oldest: 0,
        }
    }

    /// Starts `operation`, whose frames will carry `call`.
    #[inline]
    pub fn start(&mut self, operation: Operation, call: Fingerprint) -> Result<()> {
        let Operation { collective, root, mut count, .. } = operation;
        let element = operation.element_size();
        self.reducer =
            operation.op.as_ref().map(|op| Reducer::new(op, operation.dtype, self.ranks));
        let (partial, premultiplied, order_free) = match &self.reducer {
            Some(reducer) => {
                (reducer.partial_size(), reducer.premultiplies(), reducer.order_free())
            }
            None => (element, false, true),
        };
        self.varying = operation.varying;
        self.payload = operation.payload;
        self.plan = match &mut self.varying {
            None => {
                let widening = if partial == element { 1 } else { partial / element };
                let any_order = order_free || !self.deterministic;
                let algorithm = self.planner.choose(&Query {
                    collective,
                    bytes: count * element,
                    widening,
                    any_order,
                });
                self.planner.find(collective, algorithm, root, premultiplied)
            }
            Some(varying) => {
                count = varying
                    .input
                    .iter()
                    .chain(&varying.output)
                    .map(|block| block.count)
                    .max()
                    .unwrap_or(0);
                match varying.schedule.take() {
                    Some(schedule) => self.planner.adopt(schedule),
                    None => self.planner.find(
                        collective,
                        algorithms::direct(collective),
                        root,
                        premultiplied,
                    ),
                }
            }
        };
        let plan = self.planner.plan(self.plan);
        self.layout = Layout::new(plan, collective, count, partial, &self.limits);
        self.pipeline = Pipeline::new(self.layout.segments, plan.rounds.len(), self.limits.depth);
        (self.call, self.next_tick, self.oldest) = (call, 0, 0);
        self.tasks.clear();
        let output_bytes = (count * element).saturating_mul(if collective.output_per_rank() {
            self.ranks
        } else {
            1
        });
        self.output_store =
            if output_bytes >= STREAMED_OUTPUT_BYTES { Store::Streaming } else { Store::Cached };
        self.buffers.bases[..2].copy_from_slice(&[operation.input.cast_mut(), operation.output]);
        self.buffers.widths = [element, element, element, partial];
        if plan.scratch_bound > 0 {
            self.place_scratch()?;
        }
        Ok(())
    }

    /// Counts the operation that has just finished, which was a whole call. Out of line, so that a
    /// profiler can show what counting costs.
    #[inline(never)]
    pub fn count_call(&self, ledger: &Ledger) {
        let [_, count, shape] = self.call.0;
        let key = [count, shape, self.plan.number() | (self.buffers.widths[0] as u64) << 32];
        if self.varying.is_some() || !ledger.repeat(&key) {
            self.record(ledger, true, key[2]);
        }
    }

    /// Counts a stage of a chain, and gives its size.
    pub fn count_stage(&self, ledger: &Ledger) -> u64 {
        self.record(ledger, false, 0)
    }

    #[cold]
    #[inline(never)]
    fn record(&self, ledger: &Ledger, whole: bool, variant: u64) -> u64 {
        let ([_, count, shape], [element, .., partial]) = (self.call.0, self.buffers.widths);
        let (plan, varying) = (self.planner.plan(self.plan), self.varying.as_deref());
        let count_of = |varying: &Varying| varying.largest_side() as u64;
        let bytes = varying.map_or(count, count_of) * element as u64 * u64::from(self.payload);
        let key = (whole && varying.is_none()).then_some([count, shape, variant]);
        let routine = self.call.routine().expect("this rank made the fingerprint");
        ledger.record(key, routine, |entry| {
            entry.call = whole.then_some(bytes);
            if self.payload {
                let algorithm = plan.algorithm.unwrap_or(algorithms::Algorithm::Direct);
                entry.algorithm = Some((algorithm.name(), bytes));
                self.layout.messages(plan, varying, [element, partial], &mut entry.messages);
            }
        });
        bytes
    }

    fn place_scratch(&mut self) -> Result<()> {
        let plan = self.planner.plan(self.plan);
        let bytes = |blocks: &[usize], buffer: Buffer| {
            (blocks.len() * self.layout.slice * self.buffers.widths[buffer as usize])
                .next_multiple_of(64)
        };
        let plain = bytes(&plan.scratch, Buffer::Scratch);
        self.buffers.copy_bytes = plain + bytes(&plan.partial, Buffer::Partial);
        let needed = self.buffers.copy_bytes * self.limits.depth.min(self.layout.segments);
        let scratch = match self.scratch.take().filter(|scratch| scratch.size() >= needed) {
            Some(scratch) => scratch,
            None => Mapping::private(needed.max(self.limits.scratch_bytes))?,
        };
        let base = self.scratch.insert(scratch).base();
        self.buffers.bases[2..].copy_from_slice(&[base, base.wrapping_add(plain)]);
        Ok(())
    }

    /// Gives every task a turn, and goes on to later ticks while none is left. True at the end.
    #[inline]
    pub fn advance(&mut self, wires: &mut Wires) -> Checked<bool> {
        let mut opened = 0;
        loop {
            let mut unfinished = false;
            for index in self.oldest..self.tasks.len() {
                if self.tasks[index].done != FINISHED {
                    self.turn(index, wires)?;
                    unfinished |= self.tasks[index].done != FINISHED;
                }
                if !unfinished {
                    self.oldest = index + 1;
                }
            }
            if unfinished {
                return Ok(false);
            }
            if self.next_tick == self.pipeline.ticks() {
                return Ok(true);
            }
            if opened > 0 && self.layout.segments > 1 {
                // Let the caller wake peers and look for an abort.
                wires.moved = true;
                return Ok(false);
            }
            self.open_tick(&wires.links);
            opened += self.tasks.len();
        }
    }

    #[inline]
    fn turn(&mut self, index: usize, wires: &mut Wires) -> Checked<()> {
        let read = self.tasks[index].trails.map_or(FINISHED, |send| self.tasks[send].done);
        let task = &mut self.tasks[index];
        let ports = &mut self.ports[task.ports.clone()];
        let limit = if read == FINISHED { task.total } else { read / task.unit } - task.done;
        match (task.kind, &self.reducer) {
            (Kind::Send | Kind::SharedSend, _) => task.send(ports, wires, self.rank),
            (Kind::Copy, _) => task.copy(&ports[0], limit, wires)?,
            (Kind::Fold { .. }, Some(reducer)) => {
                task.fold(ports, limit, reducer, &mut self.bench, wires)?
            }
            (Kind::Fold { .. }, None) => unreachable!("only a reduction folds"),
        }
        Ok(())
    }

    #[inline]
    fn open_tick(&mut self, links: &Links) {
        self.tasks.clear();
        self.ports.clear();
        self.oldest = 0;
        let plan = self.planner.plan(self.plan);
        for (segment, round) in self.pipeline.at(self.next_tick) {
            let mut buffers = self.buffers;
            if segment > 0 {
                let copy = segment % self.limits.depth * buffers.copy_bytes;
                buffers.bases[2..].iter_mut().for_each(|base| *base = base.wrapping_add(copy));
            }
            let opener = Opener {
                plan,
                layout: &self.layout,
                varying: self.varying.as_deref(),
                buffers: &buffers,
                segment,
                call: self.call,
                output_store: self.output_store,
                links,
            };
            self.first_tasks.clear();
            for action in &plan.rounds[round] {
                self.first_tasks.push(self.tasks.len());
                let trails = action.trails.map(|send| self.first_tasks[send]);
                opener.open(action, trails, &mut self.tasks, &mut self.ports);
            }
        }
        self.next_tick += 1;
    }
}

/// Makes the tasks of one segment's steps.
struct Opener<'a> {
    plan: &'a Plan,
    layout: &'a Layout,
    varying: Option<&'a Varying>,
    buffers: &'a Buffers,
    segment: usize,
    call: Fingerprint,
    output_store: Store,
    links: &'a Links,
}

impl Opener<'_> {
    #[inline]
    fn cut(&self, span: Span) -> Cut {
        self.layout.cut(self.plan, self.varying, span, self.segment)
    }

    #[inline]
    fn address(&self, span: Span, cut: &Cut, piece: usize) -> *mut u8 {
        let buffer = span.buffer as usize;
        self.buffers.bases[buffer]
            .wrapping_add((cut.offset + piece * cut.stride) * self.buffers.widths[buffer])
    }

    #[inline]
    fn port(&self, operand: &Operand, piece: usize) -> Port {
        let (peer, data, partial) = match *operand {
            Operand::Local(span) => {
                (None, self.address(span, &self.cut(span), piece), span.buffer == Buffer::Partial)
            }
            Operand::Peer { rank, partial } => (Some(rank), std::ptr::null_mut(), partial),
        };
        let buffer = if partial { Buffer::Partial } else { Buffer::Input };
        Port { peer, data, width: self.buffers.widths[buffer as usize], partial, sent: 0 }
    }

    #[inline]
    fn open(
        &self,
        action: &Action,
        trails: Option<usize>,
        tasks: &mut Vec<Task>,
        ports: &mut Vec<Port>,
    ) {
        let (Step::Send { span, .. }
        | Step::Copy { into: span, .. }
        | Step::Fold { into: span, .. }) = action.step;
        let cut = self.cut(span);
        // An empty message is sent once, so that its ends still compare their calls.
        if cut.count == 0 && self.segment > 0 {
            return;
        }
        let width = self.buffers.widths[span.buffer as usize];
        for piece in 0..cut.pieces {
            let (data, first_port) = (self.address(span, &cut, piece), ports.len());
            let (kind, unit, total) = match &action.step {
                Step::Send { peers, .. } => {
                    (self.destinations(peers, cut.count * width, ports), 1, cut.count * width)
                }
                Step::Copy { from, .. } => {
                    let from = self.port(from, piece);
                    if from.peer.is_none() && from.data == data.cast_const() {
                        continue;
                    }
                    ports.push(from);
                    (Kind::Copy, 1, cut.count * width)
                }
                Step::Fold { operands, .. } => {
                    ports.extend(operands.iter().map(|operand| self.port(operand, piece)));
                    (Kind::Fold { into_partial: span.buffer == Buffer::Partial }, width, cut.count)
                }
            };
            // The two spans are the same memory only if the call is in place.
            let same =
                |send: &usize| total > 0 && tasks.get(*send).is_some_and(|send| send.data == data);
            let trails = trails.map(|first| first + piece).filter(same);
            let store = if action.is_last_use { self.output_store } else { Store::Cached };
            let call = self.call.with_count(cut.declared);
            tasks.push(Task {
                kind,
                data,
                unit,
                total,
                done: 0,
                ports: first_port..ports.len(),
                trails,
                store,
                call,
            });
        }
    }

    #[inline]
    fn destinations(&self, peers: &[usize], bytes: usize, ports: &mut Vec<Port>) -> Kind {
        let port = |peer: &usize| Port {
            peer: Some(*peer),
            data: std::ptr::null(),
            width: 1,
            partial: false,
            sent: 0,
        };
        let shares =
            |peer: &&usize| self.links.is_shared_memory(LinkId::new(**peer, Lane::Collective));
        if peers.len() < 2
            || !Links::is_worth_sharing(bytes)
            || peers.iter().filter(shares).count() < 2
        {
            ports.extend(peers.iter().map(port));
            return Kind::Send;
        }
        ports.extend(
            peers.iter().filter(shares).chain(peers.iter().filter(|peer| !shares(peer))).map(port),
        );
        Kind::SharedSend
    }
}
