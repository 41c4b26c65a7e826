//! One operation in progress: finds or makes its program, and advances that a tick at a time.

mod count;
mod prepare;

use super::autotuner::Autotuner;
use super::endpoints::{Checked, Endpoints};
use super::program::{Bases, Program, SCRATCH};
use super::progress_flags::ProgressRef;
use super::task::{FINISHED, Kind, Workbench};
use super::work::{Key, Operation, Repeat};
use crate::error::Result;
use crate::os::{self, memory::Mapping};
use crate::plan::{Limits, Planner};
use crate::transport::{AccessMethod, Links, SMALLEST_ZERO_COPY_READ};
use crate::wire::{Fingerprint, PlanCode};

/// How many programs are kept: a power of two, and at most the bits that a status block has for
/// their ways.
const PROGRAMS: usize = 32;

/// Where the program for `key` is kept. Calls that differ only in their root are neighbours.
#[inline(always)]
fn place(key: &Key) -> usize {
    let hash = (key[0] ^ key[1] << 32 ^ key[2] << 24).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58;
    (hash + Fingerprint([0, key[0], key[1]]).root()) as usize % PROGRAMS
}

/// `==` would compare through memory.
#[inline(always)]
fn is_same(left: &Key, right: &Key) -> bool {
    (left[0] ^ right[0]) | (left[1] ^ right[1]) | (left[2] ^ right[2]) == 0
}

pub struct Run {
    planner: Planner,
    limits: Limits,
    rank: usize,
    ranks: usize,
    deterministic: bool,
    scratch: Option<Mapping>,
    bench: Workbench,
    programs: Box<[Program; PROGRAMS]>,
    autotuners: Box<[Autotuner; PROGRAMS]>,

    current: usize,
    /// The key of the call, even if its program is not kept.
    key: Key,
    call: Fingerprint,
    /// How many operations of the call came before this one.
    pub stage: u8,
    bases: Bases,
    access: AccessMethod,
    /// When the call began, if it is timed for the autotuner.
    started: Option<u64>,
    /// The tasks of this tick from the first that is unfinished.
    window: std::ops::Range<usize>,
    /// The next of the program's ends, and the next tick that has no tasks yet.
    next_end: usize,
    ticks_left: std::ops::Range<usize>,
    /// What paces the operation that was last prepared.
    progress_flags: Option<ProgressRef>,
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
            programs: Box::default(),
            autotuners: Box::default(),
            access: AccessMethod::Nothing,
            started: None,
            current: 0,
            key: [0; 3],
            call: Fingerprint::default(),
            stage: 0,
            bases: [std::ptr::null_mut(); 4],
            window: 0..0,
            next_end: 0,
            ticks_left: 0..0,
            progress_flags: None,
        }
    }

    /// Makes the operation with `key` and these buffers the current one.
    #[inline(always)]
    fn select(&mut self, key: Key, call: Fingerprint, input: *const u8, output: *mut u8) {
        (self.current, self.key, self.call) = (place(&key), key, call);
        (self.bases[0], self.bases[1]) = (input.cast_mut(), output);
    }

    /// Goes back to before the first tick.
    #[inline(always)]
    fn reset(&mut self) {
        (self.window, self.next_end, self.ticks_left) = (0..0, 0, 0..0);
        self.access = AccessMethod::Nothing;
    }

    /// Whether a program is kept for `key` that fits the fast path.
    #[inline(always)]
    pub fn fits_fast_path(&self, key: &Key) -> bool {
        let program = &self.programs[place(key)];
        program.has_fast_path && is_same(&program.key, key)
    }

    /// The fingerprint of an operation that [fits the fast path](Self::fits_fast_path), with no
    /// number yet.
    #[inline(always)]
    pub fn repeated(&self, key: &Key) -> Fingerprint {
        Fingerprint([0, key[0], key[1]]).planned(self.programs[place(key)].plan_code)
    }

    /// How the current operation runs.
    #[inline(always)]
    pub fn plan_code(&self) -> PlanCode {
        self.call.plan()
    }

    /// Starts an operation that [fits the fast path](Self::fits_fast_path). True if that has
    /// finished it.
    #[inline(always)]
    pub fn fast_path(
        &mut self,
        &Repeat { key, input, output }: &Repeat,
        call: Fingerprint,
        links: &mut Links,
        lingers: bool,
    ) -> bool {
        self.select(key, call, input, output);
        let program = &mut self.programs[self.current % PROGRAMS];
        let Err(stall) = program.fast_path(call, &self.bases, links, lingers) else { return true };
        program.resume(call, &self.bases, stall);
        self.reset();
        false
    }

    /// As [`start`](Self::start), for buffers that are behind `progress_flags`.
    pub fn start_paced(
        &mut self,
        operation: &mut Operation,
        call: Fingerprint,
        links: &Links,
        progress_flags: ProgressRef,
    ) -> Result<()> {
        self.select(operation.key(self.rank), call, operation.input, operation.output);
        self.reset();
        // What a device has written is in no core's cache, so lending it needs no timing.
        self.access = AccessMethod::Mapped;
        self.prepare(operation, links, Some(progress_flags))
    }

    /// Starts `operation`, whose frames will carry `call`.
    #[inline(always)]
    pub fn start(
        &mut self,
        operation: &mut Operation,
        call: Fingerprint,
        endpoints: &Endpoints,
    ) -> Result<()> {
        let key = operation.key(self.rank);
        self.select(key, call, operation.input, operation.output);
        self.reset();
        let program = &mut self.programs[self.current];
        if !is_same(&program.key, &key) || operation.varying.is_some() {
            self.prepare(operation, &endpoints.links, None)?;
        } else {
            self.call = call.planned(program.plan_code.at_stage(self.stage));
            program.rewind(self.call, &self.bases);
        }
        self.access = AccessMethod::Mapped;
        let bytes = operation.count * operation.element_size();
        if bytes >= SMALLEST_ZERO_COPY_READ || endpoints.always_lends {
            self.choose_access(bytes, endpoints);
        }
        Ok(())
    }

    /// Decides what a call with blocks of `bytes` lends, and starts its clock if this rank runs the
    /// autotuner.
    #[inline(never)]
    fn choose_access(&mut self, bytes: usize, endpoints: &Endpoints) {
        let folds = self.programs[self.current].reducer.is_some();
        let most = if folds { AccessMethod::Mapped } else { AccessMethod::Anything };
        if endpoints.always_lends {
            self.access = most;
            return;
        }
        let needed = endpoints.links.access_for(&self.bases[..SCRATCH], bytes);
        let needed = if needed <= most { needed } else { AccessMethod::Nothing };
        let (mapped, slot) = (needed == AccessMethod::Mapped, self.current);
        let (lead, is_leader) = endpoints.links.lead();
        if is_leader {
            let key = [self.key[0], self.key[1], self.key[2] << 1 | u64::from(mapped)];
            let autotuner = &mut self.autotuners[slot];
            if autotuner.key != key {
                *autotuner = Autotuner::new(key, bytes);
            }
            lead.set_unusual(slot, autotuner.is_unusual());
            self.started = (needed != AccessMethod::Nothing).then(os::ticks);
        }
        let lends = needed != AccessMethod::Nothing && mapped != lead.is_unusual(slot);
        self.access = if lends { needed } else { AccessMethod::Nothing };
    }

    /// Gives every task a turn, and goes on to later ticks while none is left. True at the end.
    #[inline(always)]
    pub fn advance(&mut self, endpoints: &mut Endpoints) -> Checked<bool> {
        let Program { tasks, ports, ends, reducer, key, shape, .. } =
            &mut self.programs[self.current % PROGRAMS];
        endpoints.links.set_exchanging(shape.plan.exchanges);
        loop {
            let mut finished = true;
            for index in self.window.clone() {
                if tasks[index].done != FINISHED {
                    let read = tasks[index].trails.map_or(FINISHED, |send| tasks[send].done);
                    let task = &mut tasks[index];
                    let ports = &mut ports[task.ports.clone()];
                    let limit =
                        if read == FINISHED { task.total } else { read / task.unit } - task.done;
                    match (task.kind, &*reducer) {
                        (Kind::Send, _) => task.send(ports, endpoints),
                        // A reader learns only after a fold that the sender had failed and reused
                        // its buffer. A caller's operator must never see such bytes.
                        (Kind::BulkSend { .. }, Some(reducer)) if reducer.is_custom() => {
                            task.send_bulk(ports, endpoints, self.rank, AccessMethod::Nothing)
                        }
                        (Kind::BulkSend { .. }, _) => {
                            task.send_bulk(ports, endpoints, self.rank, self.access)
                        }
                        (Kind::Copy, _) => task.copy(&ports[0], limit, endpoints)?,
                        (Kind::Fold { .. }, Some(reducer)) => {
                            task.fold(ports, limit, reducer, &mut self.bench, endpoints)?
                        }
                        (Kind::Fold { .. }, None) => unreachable!("only a reduction folds"),
                    }
                    finished &= task.done == FINISHED;
                }
                self.window.start += usize::from(finished);
            }
            match ends.get(self.next_end) {
                _ if !finished => {
                    endpoints.has_ticks_left = !self.ticks_left.is_empty();
                    return Ok(false);
                }
                Some(&end) => (self.window.end, self.next_end) = (end, self.next_end + 1),
                None if self.ticks_left.is_empty() => {
                    // A caller's operator, and all that it holds, must not outlive the call.
                    if key[2] == 0 {
                        *reducer = None;
                    }
                    if let Some(started) = self.started.take() {
                        let autotuner = &mut self.autotuners[self.current];
                        autotuner.record(os::ticks().wrapping_sub(started));
                        endpoints.links.lead().0.set_unusual(self.current, autotuner.is_unusual());
                    }
                    return Ok(true);
                }
                None => {
                    self.open_next_tick(endpoints);
                    return Ok(false);
                }
            }
        }
    }

    /// Lets go of the caller's operator, after a failure.
    pub fn abandon(&mut self) {
        self.programs[self.current] = Program::default();
    }

    /// The tasks get their turn in the next pass, after peers are woken and the events are read.
    #[inline(never)]
    fn open_next_tick(&mut self, endpoints: &mut Endpoints) {
        let program = &mut self.programs[self.current];
        while let Some(tick) = self.ticks_left.clone().next() {
            if let Some(progress_flags) = self.progress_flags
                && !program.may_open(tick, &progress_flags)
            {
                endpoints.moved = true;
                return progress_flags.pause();
            }
            self.ticks_left.start += 1;
            program.open(tick..tick + 1, self.call, &self.bases, &endpoints.links);
            if !program.tasks.is_empty() {
                break;
            }
        }
        (self.window, self.next_end, endpoints.moved) = (0..0, 0, true);
    }
}
