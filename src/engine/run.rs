//! One operation in progress: binds it to its program, and advances that a tick at a time.

mod count;
mod prepare;

use super::autotuner::Autotuner;
use super::binding::{Binding, Piece};
use super::cache::Cache;
use super::endpoints::{Checked, Endpoints, Spin};
use super::progress_flags::ProgressRef;
use super::task::{Turn, Workbench};
use super::tasks::Tasks;
use super::work::{Operation, PlanKey};
use crate::os::scratch::Scratch;
use crate::plan::{Limits, Planner};
use crate::schedule::Pipeline;
use crate::transport::AccessMethod;
use crate::wire::Fingerprint;
use std::ops::Range;

pub struct Run {
    planner: Planner,
    limits: Limits,
    rank: usize,
    ranks: usize,
    deterministic: bool,
    pub mixes_architectures: bool,
    cache: Cache,
    scratch: Scratch,
    bench: Workbench,
    autotuners: Vec<Autotuner>,

    /// The operation's program, and for an even one the first step that is not open yet.
    program: usize,
    next_step: usize,
    binding: Binding,
    tasks: Tasks,
    /// Present unless the operation is even.
    ticks: Option<Ticks>,
    /// Whether it has been [set up](Self::set_up), and has yet to be cleaned up.
    is_set_up: bool,
    timing: Option<Timing>,
}

struct Ticks {
    pipeline: Pipeline,
    /// Those that are not open yet.
    left: Range<usize>,
    progress_flags: Option<ProgressRef>,
}

/// An operation that is timed for an autotuner.
struct Timing {
    autotuner: usize,
    started: u64,
    bytes: usize,
}

// SAFETY: the pointers lead to the scratch, and to buffers that the executor has until a call ends.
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
            mixes_architectures: false,
            cache: Cache::new(ranks),
            scratch: Scratch::default(),
            bench: Workbench::default(),
            autotuners: Vec::new(),
            program: 0,
            next_step: 0,
            binding: Binding::new(AccessMethod::Mapped),
            tasks: Tasks::default(),
            ticks: None,
            is_set_up: false,
            timing: None,
        }
    }

    /// What the operation's frames carry.
    #[inline(always)]
    pub fn call(&self) -> Fingerprint {
        self.binding.call
    }

    /// Notes a call that has no operation yet.
    pub fn set_call(&mut self, call: Fingerprint) {
        self.binding.call = call;
    }

    /// Makes `operation` the current one, as number `sequence` of `epoch`. False if it must also be
    /// [set up](Self::set_up).
    #[inline(always)]
    pub fn bind(
        &mut self,
        (operation, key): (&mut Operation, PlanKey),
        (epoch, sequence): (u16, u64),
        endpoints: &Endpoints,
    ) -> bool {
        self.program = self.cache.hint(key);
        let (call, is_plain) = match self.cache.programs.get(self.program) {
            Some(program) if program.key == key && program.is_plain => (program.call, true),
            _ => {
                let program = self.find_program(operation, key, endpoints);
                (program.call, program.is_plain)
            }
        };
        let binding = &mut self.binding;
        binding.call = call.numbered(epoch, sequence).with_count(operation.count);
        (binding.bases[0], binding.bases[1]) = (operation.input.cast_mut(), operation.output);
        (binding.block, self.next_step) = (operation.count, 0);
        is_plain
    }

    /// Opens the steps of an even operation, up to the end of the first round that leaves a task. It
    /// follows [`bind`](Self::bind), or the end of all tasks. True if the operation is finished.
    #[inline(always)]
    pub fn open(&mut self, endpoints: &mut Endpoints, spin: Spin) -> bool {
        let Self { binding, bench, tasks, .. } = self;
        let program = &self.cache.programs[self.program];
        let turn = &mut Turn { program, binding, bench, endpoints, spin };
        let mut steps = program.steps[self.next_step..].iter();
        while let Some(step) = steps.next() {
            let count = step.region.span.len * binding.block;
            if let Err(sent) = turn.first::<true>(step, (Piece::WHOLE, count), &binding.call.0) {
                let number = program.steps.len() - steps.len() - 1;
                self.next_step = tasks.keep_round(number, sent, &mut turn.reborrow());
                return false;
            }
        }
        true
    }

    #[inline(always)]
    pub fn is_even(&self) -> bool {
        self.ticks.is_none()
    }

    /// Gives every task a turn, and goes on to later ticks while none is left. True at the end.
    pub fn advance(&mut self, endpoints: &mut Endpoints, spin: Spin) -> Checked<bool> {
        loop {
            let Self { binding, bench, tasks, ticks, .. } = self;
            let program = &self.cache.programs[self.program];
            endpoints.links.set_exchanging(program.plan.exchanges);
            let turn = &mut Turn { program, binding, bench, endpoints, spin };
            let Some(ticks) = ticks else {
                turn.endpoints.has_ticks_left = false;
                if !tasks.advance::<true>(turn)? {
                    return Ok(false);
                }
                endpoints.moved = true;
                if self.open(endpoints, Spin::No) {
                    return Ok(true);
                }
                continue;
            };
            let is_cut = binding.layout.segments > 1 || ticks.progress_flags.is_some();
            turn.endpoints.has_ticks_left = is_cut && !ticks.left.is_empty();
            if !tasks.advance::<false>(turn)? {
                return Ok(false);
            }
            turn.endpoints.moved = true;
            if ticks.left.is_empty() {
                return Ok(true);
            }
            // Between the ticks of a long call, peers are woken and the events are read.
            if !ticks.open_next(tasks, turn) || is_cut {
                return Ok(false);
            }
        }
    }

    /// Ends the operation, which has finished and has been counted.
    #[inline(always)]
    pub fn finish(&mut self, endpoints: &Endpoints) {
        if self.is_set_up {
            self.clean_up(endpoints);
        }
    }

    /// Lets go of all that the operation holds, after a failure.
    pub fn abandon(&mut self, endpoints: &Endpoints) {
        self.tasks.clear();
        self.timing = None;
        self.finish(endpoints);
    }
}

impl Ticks {
    /// False if the tick's input is not there yet.
    fn open_next(&mut self, tasks: &mut Tasks, turn: &mut Turn) -> bool {
        let (tick, program) = (self.left.start, turn.program);
        if let Some(progress_flags) = self.progress_flags {
            let bytes = turn.binding.layout.advance() * program.widths[0];
            let mut segments = self.pipeline.at(tick).map(|(segment, _)| segment);
            let oldest = segments.next().expect("every tick has a segment");
            progress_flags.written(oldest * bytes);
            if progress_flags.readable() < (segments.last().unwrap_or(oldest) + 1) * bytes {
                progress_flags.pause();
                return false;
            }
        }
        self.left.start += 1;
        for (segment, round) in self.pipeline.at(tick) {
            for number in program.rounds[round]..program.rounds[round + 1] {
                tasks.open(number, segment, turn);
            }
        }
        true
    }
}
