//! One collective call of the program: its communicator, and how it ends.

use crate::abi::{Count, Handle, Word};
use crate::blocks::Blocks;
use crate::collrs::{Collrs, Comm};
use crate::communicators::{Communicator, Status};
use crate::counts::Reason;
use crate::failures::Origin;
use crate::formation::Formed;
use crate::layer::Layer;
use crate::progress::with_progress;
use crate::requests::Running;
use std::ffi::c_int;

/// Why a call did not succeed on collrs.
pub enum Stop {
    PassOn(Reason),
    /// The error handler has been called with this code.
    Failed(c_int),
}

pub type Outcome<T = ()> = Result<T, Stop>;

pub const INVALID: Stop = Stop::PassOn(Reason::Argument);

pub struct Call<'a> {
    pub layer: &'static Layer,
    routine: &'static &'static str,
    comm: Handle,
    /// Where the request of a non-blocking call goes.
    request: Option<Word>,
    pub state: &'a mut Communicator,
}

impl Call<'_> {
    #[inline(always)]
    pub unsafe fn new(
        layer: &'static Layer,
        routine: &'static &'static str,
        comm: Word,
        request: Option<Word>,
    ) -> Outcome<Self> {
        let comm = layer.mpi.abi.handle(comm);
        // SAFETY: this is a collective call on `comm`.
        let state = unsafe { layer.communicators.find(&layer.mpi, comm) }.map_err(Stop::PassOn)?;
        match state.status {
            Status::PassedOn(reason) => Err(Stop::PassOn(reason)),
            // The ranks must wait for each other to take a communicator.
            Status::New { .. } if request.is_some() => Err(Stop::PassOn(Reason::New)),
            _ if request == Some(0) => Err(INVALID),
            _ => Ok(Self { layer, routine, comm, request, state }),
        }
    }

    #[inline(always)]
    pub fn is_in_place(&self, buffer: Word) -> bool {
        buffer == self.layer.mpi.abi.in_place
    }

    /// The root, and whether this rank is it.
    #[inline(always)]
    pub fn root(&self, root: Word) -> Outcome<(c_int, bool)> {
        let root = usize::try_from(i32::of(root)).ok().filter(|&root| root < self.state.size);
        root.map(|root| (root as c_int, root == self.state.rank)).ok_or(INVALID)
    }

    /// Takes the call, if the communicator is taken. Do this after the checks of the arguments.
    /// A block has `bytes` on every rank, and collrs `is_needed` if the MPI's bits may differ.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize, is_needed: bool) -> Outcome<&mut Formed> {
        if self.request.is_some() && bytes < self.layer.mpi.abi.small_request && !is_needed {
            return Err(Stop::PassOn(Reason::Small));
        }
        if let Status::New { .. } = self.state.status {
            // SAFETY: all ranks of the communicator are in this call.
            unsafe { self.layer.consider(self.comm, self.state, is_needed) };
        }
        match &mut self.state.status {
            Status::Taken(formed) => Ok(formed),
            Status::PassedOn(reason) => Err(Stop::PassOn(*reason)),
            Status::New { .. } => Err(Stop::PassOn(Reason::New)),
        }
    }

    /// Makes the call to collrs, if it blocks and the communicator is taken already.
    #[inline(always)]
    pub fn run_plain(&mut self, action: impl FnOnce(&Collrs, Comm) -> c_int) -> Option<Outcome> {
        let (Status::Taken(Formed { comm, .. }), None) = (&self.state.status, self.request) else {
            return None;
        };
        let Layer { mpi, collrs, .. } = self.layer;
        Some(match with_progress(mpi, collrs, || action(collrs, *comm)) {
            0 => Ok(()),
            result => Err(self.fail_in_collrs(result)),
        })
    }

    /// Makes the call to collrs, or starts it. When it has ended, `output` is unpacked.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        input: Blocks,
        output: Blocks,
        action: impl FnOnce(&Collrs, Comm) -> c_int,
    ) -> Outcome {
        let (layer @ Layer { mpi, collrs, .. }, request) = (self.layer, self.request);
        let comm = self.take(usize::MAX, false)?.comm;
        if request.is_some() {
            // SAFETY: `start` ends the group.
            unsafe { (collrs.group_start)() };
        }
        let result = with_progress(mpi, collrs, || action(collrs, comm));
        // SAFETY: the buffers and the room for a request are the program's.
        unsafe {
            match (request, result) {
                (Some(place), _) => self.start(input, output, place),
                (None, 0) => output.unpack(layer).map_err(|why| self.fail(&why)),
                (None, _) => Err(self.fail_in_collrs(result)),
            }
        }
    }

    /// Starts the open group. Its end also reports a call that collrs refused.
    #[inline(never)]
    unsafe fn start(&mut self, input: Blocks, mut output: Blocks, place: Word) -> Outcome {
        let (layer, routine, comm, mut request) = (self.layer, *self.routine, self.comm, 0);
        // SAFETY: the program leaves its buffers to us until the request is complete.
        unsafe {
            let result = (layer.collrs.group_end_async)(&mut request);
            layer.collrs.check(result).map_err(|_| self.fail_in_collrs(result))?;
            output.keep_type(&layer.mpi);
            let origin = self.state.origin.get_or_insert_with(|| Origin::new(comm)).clone();
            let running = Running { request, routine, origin, _input: input, output };
            match layer.started.add(layer, running, place) {
                0 => Ok(()),
                code => Err(Stop::Failed(code)),
            }
        }
    }

    /// Fails the call, on this rank and on those that wait for it.
    #[cold]
    pub fn fail(&mut self, text: &str) -> Stop {
        self.fail_as(0, text)
    }

    #[cold]
    #[inline(never)]
    fn fail_in_collrs(&mut self, result: c_int) -> Stop {
        self.fail_as(result, &self.layer.collrs.last_error())
    }

    #[cold]
    fn fail_as(&mut self, result: c_int, text: &str) -> Stop {
        let text = format!("MPI_{}: {text}", self.routine);
        let Layer { mpi, collrs, .. } = self.layer;
        if let Status::Taken(formed) = &mut self.state.status
            && !std::mem::replace(&mut formed.has_failed, true)
        {
            mpi.report(result, &text);
            if formed.works(collrs) {
                // SAFETY: the handle is live.
                unsafe { (collrs.revoke)(formed.comm, 0) };
            }
        }
        // SAFETY: the communicator is valid.
        Stop::Failed(unsafe { mpi.raise(self.comm, &text) })
    }
}
