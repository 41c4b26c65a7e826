//! What comes before an operation's first step: its program, its segments, its scratch, and which of
//! its memory peers read in place.

use super::{Run, Ticks, Timing};
use crate::algorithms::Algorithm;
use crate::algorithms::varying::all_know_the_sizes;
use crate::cost::Query;
use crate::engine::autotuner::Autotuner;
use crate::engine::endpoints::Endpoints;
use crate::engine::program::Program;
use crate::engine::progress_flags::{ProgressRef, STEP_BYTES};
use crate::engine::work::{Operation, PlanKey};
use crate::error::Result;
use crate::os;
use crate::plan::{Layout, Plan};
use crate::reduce::{Operator, Reducer};
use crate::schedule::Pipeline;
use crate::transport::{AccessMethod, SMALLEST_ZERO_COPY_READ};
use crate::types::Collective;
use crate::wire::{Fingerprint, PlanCode};
use std::sync::Arc;

/// An output this large would only push the staging out of the cache.
const STREAMED_OUTPUT_BYTES: usize = 16 << 20;
/// From this size, the blocks of an all-to-all on a crowded host are better read in place.
const CROWDED_READ_BYTES: usize = 256 << 10;
/// A status block has a bit for each.
const AUTOTUNERS: usize = 32;

fn plan_code(plan: &Plan, segments: [usize; 3]) -> PlanCode {
    PlanCode::new(plan.algorithm.unwrap_or(Algorithm::Direct) as u8, segments)
}

/// Where a segment's partials start in its copy of the scratch, and that copy's size.
fn scratch_copy(Program { plan, widths, .. }: &Program, layout: &Layout) -> (usize, usize) {
    let bytes =
        |blocks: &[usize], width: usize| (blocks.len() * layout.slice * width).next_multiple_of(64);
    let plain = bytes(&plan.scratch, widths[0]);
    (plain, plain + bytes(&plan.partial, widths[1]))
}

impl Run {
    #[inline(never)]
    pub(super) fn find_program(
        &mut self,
        operation: &mut Operation,
        key: PlanKey,
        endpoints: &Endpoints,
    ) -> &Program {
        // A key does not tell apart all sizes of a caller's elements, nor a caller's schedules.
        let fits = |cache: &super::Cache, index: usize| {
            cache.programs[index].widths[0] == operation.element_size()
                && operation.varying.as_ref().is_none_or(|varying| varying.schedule.is_none())
        };
        self.program = match self.cache.find(key) {
            Some(index) if fits(&self.cache, index) => index,
            _ => self.make_program(operation, key, endpoints),
        };
        &self.cache.programs[self.program]
    }

    #[inline]
    fn reducer(&self, op: &Operator, operation: &Operation) -> Reducer {
        Reducer::among(op, operation.dtype, self.ranks, self.mixes_architectures)
    }

    #[cold]
    fn make_program(
        &mut self,
        operation: &mut Operation,
        key: PlanKey,
        endpoints: &Endpoints,
    ) -> usize {
        let Operation { collective, root, count, .. } = *operation;
        let element = operation.element_size();
        let reducer = operation.op.as_ref().map(|op| self.reducer(op, operation));
        let (partial, premultiplied, order_free) =
            reducer.as_ref().map_or((element, false, true), |reducer| {
                (reducer.partial_size(), reducer.premultiplies(), reducer.order_free())
            });
        let (widening, any_order) = (partial / element, order_free || !self.deterministic);
        let block =
            operation.varying.as_ref().map_or(count, |it| it.largest_known_block(collective));
        let query = Query { collective, bytes: block * element, widening, any_order };
        let choose = || match operation.op {
            Some(Operator::Custom(_)) => self.planner.choose_in_order(&query),
            _ => self.planner.choose(&query),
        };
        let plan = match operation.varying.as_mut().map(|varying| varying.schedule.take()) {
            Some(Some(schedule)) => Arc::new(Plan::lower(*schedule, None, self.rank)),
            Some(None) => self.planner.find_varying(collective, choose, root, premultiplied),
            None => self.planner.find(collective, choose(), root, premultiplied),
        };
        // What holds for the largest call with this key holds for the others.
        let largest = if count == 0 { 0 } else { query.rounded().bytes / element };
        let layout = self.layout(&plan, operation, largest, partial);
        let block = if operation.varying.is_some() { usize::MAX } else { layout.slice };
        let mut program = Program::new(key, plan, [element, partial], block, &endpoints.links);
        program.call = operation.fingerprint();
        // A scalar or a callback may differ between calls with one key.
        if matches!(operation.op, None | Some(Operator::Builtin(_))) {
            program.reducer = reducer;
            program.is_plain = operation.varying.is_none()
                && !endpoints.always_zero_copy
                && largest * element < SMALLEST_ZERO_COPY_READ
                && (layout.segments, layout.slice) == (1, largest)
                && (program.plan.blocks == 1
                    || collective.input_per_rank()
                    || collective.output_per_rank()
                    || count == 0)
                && scratch_copy(&program, &layout).1 == 0;
        }
        if program.is_plain {
            program.call = program.call.planned(plan_code(&program.plan, [0; 3]));
        }
        self.cache.insert(program)
    }

    fn layout(&self, plan: &Plan, operation: &Operation, count: usize, width: usize) -> Layout {
        Layout::new(plan, operation.collective, count, width, &self.limits, &self.planner.machine)
    }

    /// Follows [`bind`](Self::bind). The operation is number `stage` of `call`, counted from zero.
    #[inline(never)]
    pub fn set_up(
        &mut self,
        operation: &mut Operation,
        (call, stage): (Fingerprint, u8),
        progress_flags: Option<ProgressRef>,
        endpoints: &Endpoints,
    ) -> Result<()> {
        self.is_set_up = true;
        let mut varying = operation.varying.take();
        let program = &self.cache.programs[self.program];
        let (plan, [element, partial], depth) = (&*program.plan, program.widths, self.limits.depth);
        let count = varying.as_ref().map_or(operation.count, |varying| varying.largest_block());
        let mut layout = self.layout(plan, operation, count, partial);
        match &mut varying {
            // Ranks that know different counts would cut the call differently.
            Some(_) if !all_know_the_sizes(operation.collective) => layout = layout.uncut(),
            Some(varying) if plan.scratch_bound > 0 => varying.pack(plan, layout.slice),
            _ => {}
        }
        // A rank behind progress flags goes on to size segments of its own.
        let is_cut = layout.segments > 1;
        let segments = if is_cut { [layout.slice, layout.segments, depth] } else { [0; 3] };
        self.binding.call = call.planned(plan_code(plan, segments).at_stage(stage));
        if progress_flags.is_some() {
            let step = self.planner.machine.chunk.unwrap_or(STEP_BYTES).div_ceil(element);
            layout = layout.in_steps(plan, step);
        }
        let is_even = layout.segments == 1 && layout.advance() == count && varying.is_none();
        if !is_even || progress_flags.is_some() {
            let pipeline = Pipeline::new(layout.segments, plan.rounds.len(), depth);
            self.ticks = Some(Ticks { pipeline, left: 0..pipeline.ticks(), progress_flags });
        }
        let (binding, (partials, copy_bytes)) = (&mut self.binding, scratch_copy(program, &layout));
        if copy_bytes > 0 {
            let scratch = self.scratch.take(copy_bytes * depth.min(layout.segments))?;
            (binding.bases[2], binding.bases[3]) = (scratch, scratch.wrapping_add(partials));
        }
        let outputs = if operation.collective.output_per_rank() { self.ranks } else { 1 };
        binding.streams_output = (count * element).saturating_mul(outputs) >= STREAMED_OUTPUT_BYTES;
        (binding.block, binding.layout, binding.varying) = (layout.slice, layout, varying);
        binding.scratch_copies = (depth, copy_bytes);

        let bytes = operation.count * element;
        let most =
            if operation.op.is_some() { AccessMethod::Mapped } else { AccessMethod::Anything };
        self.binding.access = match &operation.op {
            // A reader learns only after a fold that the sender had failed and reused its buffer. A
            // caller's operator must never see such bytes.
            Some(Operator::Custom(_)) => AccessMethod::Nothing,
            // What a device has written is in no core's cache, so reading it needs no timing.
            _ if progress_flags.is_some() => AccessMethod::Mapped,
            _ if endpoints.always_zero_copy => most,
            _ if bytes < SMALLEST_ZERO_COPY_READ => AccessMethod::Mapped,
            _ => self.tune(operation, bytes, most, endpoints),
        };
        if let Some(op) = operation.op.as_ref().filter(|op| !matches!(op, Operator::Builtin(_))) {
            let reducer = self.reducer(op, operation);
            self.cache.programs[self.program].reducer = Some(reducer);
        }
        Ok(())
    }

    /// Decides what the peers of a call with blocks of `bytes` read in place, and starts its clock if
    /// this rank runs the autotuner.
    fn tune(
        &mut self,
        operation: &Operation,
        bytes: usize,
        most: AccessMethod,
        endpoints: &Endpoints,
    ) -> AccessMethod {
        let needed = endpoints.links.access_for(&self.binding.bases[..2], bytes);
        let needed = if needed <= most { needed } else { AccessMethod::Nothing };
        // Ranks that share cores gain by every copy that is saved, and their times say little.
        let saves_a_copy =
            operation.collective == Collective::AllToAll && bytes >= CROWDED_READ_BYTES;
        if saves_a_copy && endpoints.most_spins == 0 {
            return needed;
        }
        let mapped = needed == AccessMethod::Mapped;
        let key = self.cache.programs[self.program].key;
        let key = key.with_buffers(operation.is_in_place(self.rank));
        let (slot, (lead, is_leader)) = (key.hash(AUTOTUNERS), endpoints.links.lead());
        if is_leader && needed == AccessMethod::Nothing {
            lead.set_unusual(slot, false);
        } else if is_leader {
            self.autotuners.resize(AUTOTUNERS, Autotuner::default());
            let (autotuner, key) = (&mut self.autotuners[slot], key.with_mapping(mapped));
            if autotuner.key != key {
                *autotuner = Autotuner::new(key, bytes);
            }
            lead.set_unusual(slot, autotuner.is_unusual());
            self.timing = Some(Timing { autotuner: slot, started: os::ticks(), bytes });
        }
        if mapped != lead.is_unusual(slot) { needed } else { AccessMethod::Nothing }
    }

    /// Undoes [`set_up`](Self::set_up).
    #[inline(never)]
    pub(super) fn clean_up(&mut self, endpoints: &Endpoints) {
        (self.is_set_up, self.ticks, self.binding.varying) = (false, None, None);
        (self.binding.access, self.binding.streams_output) = (AccessMethod::Mapped, false);
        self.scratch.give_back();
        // A caller's operator, and all that it holds, must not outlive the call.
        self.cache.programs[self.program].reducer.take_if(|reducer| reducer.is_custom());
        if let Some(Timing { autotuner: slot, started, bytes }) = self.timing.take() {
            // Calls of one key differ in size, so their times are compared for each megabyte.
            let time = os::ticks().wrapping_sub(started).saturating_mul(1 << 20) / bytes as u64;
            let autotuner = &mut self.autotuners[slot];
            autotuner.record(time);
            endpoints.links.lead().0.set_unusual(slot, autotuner.is_unusual());
        }
    }
}
