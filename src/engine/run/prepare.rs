//! Makes the program of an operation that has none: its algorithm, layout, scratch and first tasks.

use super::Run;
use crate::algorithms::{self, Algorithm};
use crate::cost::Query;
use crate::engine::program::{SCRATCH, Shape};
use crate::engine::progress_flags::{ProgressRef, STEP_BYTES};
use crate::engine::work::Operation;
use crate::error::Result;
use crate::os::memory::Mapping;
use crate::plan::{Layout, Plan};
use crate::reduce::{Operator, Reducer};
use crate::schedule::Pipeline;
use crate::transport::Links;
use crate::wire::PlanCode;
use std::sync::Arc;

/// An output this large would only push the staging out of the cache.
const STREAMED_OUTPUT_BYTES: usize = 16 << 20;

impl Run {
    #[inline(never)]
    pub(super) fn prepare(
        &mut self,
        operation: &mut Operation,
        links: &Links,
        progress_flags: Option<ProgressRef>,
    ) -> Result<()> {
        self.progress_flags = progress_flags;
        let Operation { collective, root, mut count, .. } = *operation;
        let element = operation.element_size();
        let reducer = operation.op.as_ref().map(|op| Reducer::new(op, operation.dtype, self.ranks));
        let (partial, premultiplied, order_free) = match &reducer {
            Some(reducer) => {
                (reducer.partial_size(), reducer.premultiplies(), reducer.order_free())
            }
            None => (element, false, true),
        };
        let mut varying = operation.varying.take();
        let plan = match &mut varying {
            None => {
                let (widening, any_order) = (partial / element, order_free || !self.deterministic);
                let query = Query { collective, bytes: count * element, widening, any_order };
                let algorithm = match operation.op {
                    Some(Operator::Custom(_)) => self.planner.choose_in_order(&query),
                    _ => self.planner.choose(&query),
                };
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
                    Some(schedule) => Arc::new(Plan::lower(schedule, None, self.rank)),
                    None => self.planner.find(
                        collective,
                        algorithms::direct(collective),
                        root,
                        premultiplied,
                    ),
                }
            }
        };
        let layout =
            Layout::new(&plan, collective, count, partial, &self.limits, &self.planner.machine);
        let depth = self.limits.depth;
        // Ranks with different counts each size their own segments, and so does one behind progress
        // flags.
        let is_cut = varying.is_none() && layout.segments > 1;
        let segments = if is_cut { [layout.slice, layout.segments, depth] } else { [0; 3] };
        let plan_code = PlanCode::new(plan.algorithm.unwrap_or(Algorithm::Direct) as u8, segments);
        self.call = self.call.planned(plan_code.at_stage(self.stage));
        let step = self.planner.machine.chunk.unwrap_or(STEP_BYTES).div_ceil(element);
        let layout = if progress_flags.is_some() { layout.in_steps(&plan, step) } else { layout };
        let output_bytes = (count * element).saturating_mul(if collective.output_per_rank() {
            self.ranks
        } else {
            1
        });
        // A scalar or a callback may differ between calls that look the same.
        let repeatable = layout.segments == 1
            && varying.is_none()
            && progress_flags.is_none()
            && matches!(operation.op, None | Some(Operator::Builtin(_)));
        let program = &mut self.programs[self.current];
        program.plan_code = plan_code;
        (program.key, program.has_fast_path, program.reducer) = ([0; 3], false, reducer);
        program.pipeline = Pipeline::new(layout.segments, plan.rounds.len(), depth);
        let streams_output = output_bytes >= STREAMED_OUTPUT_BYTES;
        program.shape =
            Shape { plan, layout, varying, widths: [element, partial], streams_output, depth };

        let needed = program.shape.scratch_bytes();
        if needed > self.scratch.as_ref().map_or(0, Mapping::size) {
            let scratch = Mapping::private(needed.max(self.limits.scratch_bytes))?;
            self.bases[SCRATCH] = self.scratch.insert(scratch).base();
        }
        let ticks = program.pipeline.ticks();
        self.ticks_left = if progress_flags.is_some() {
            0
        } else if layout.segments == 1 {
            ticks
        } else {
            1
        }..ticks;
        program.open(0..self.ticks_left.start, self.call, &self.bases, links);
        if repeatable {
            (program.key, program.has_fast_path) = (self.key, program.fits_fast_path(links));
        }
        Ok(())
    }
}
