//! Logs the replay of a graph whose communicator has stopped.
//!
//! Nothing can refuse such a launch, and there may be no handle left to report it on. So a captured
//! batch ends by raising `replayed` and waiting for `permit`. That is always given, except from the
//! communicator's end until the warning has been written.

use super::flags::Flags;
use crate::cuda::backoff::Backoff;
use crate::cuda::flag::Signal;
use crate::cuda::order::Life;
use crate::logging::emit;
use crate::os::{self, sync::Mutex};
use std::sync::Arc;
use std::thread::JoinHandle;

#[derive(Default)]
struct State {
    graphs: Vec<Life>,
    has_stopped: bool,
    thread: Option<JoinHandle<()>>,
}

pub struct Replays {
    flags: Arc<Flags>,
    name: String,
    state: Mutex<State>,
}

impl State {
    fn has_graphs(&mut self) -> bool {
        self.graphs.retain(|graph| !graph.is_over());
        !self.graphs.is_empty()
    }

    fn is_watched(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }
}

impl Replays {
    pub fn new(flags: Arc<Flags>, name: &str) -> Arc<Self> {
        flags.permit().set(1);
        Arc::new(Self { flags, name: name.into(), state: Mutex::default() })
    }

    /// The last steps of a batch in `graph`.
    pub fn steps(self: &Arc<Self>, graph: &Life) -> [Signal; 3] {
        let mut state = self.state.lock();
        if !state.graphs.contains(graph) {
            state.graphs.retain(|graph| !graph.is_over());
            state.graphs.push(graph.clone());
        }
        if state.has_stopped {
            self.start_watching(&mut state);
        }
        let [.., replayed, permit] = self.flags.addresses();
        [Signal::Set(replayed, 1), Signal::Await(permit, 1), Signal::Set(replayed, 0)]
    }

    pub fn has_graphs(&self) -> bool {
        self.state.lock().has_graphs()
    }

    pub fn is_watched(&self) -> bool {
        self.state.lock().is_watched()
    }

    /// Call this before the other waits are ended.
    pub fn stop(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.has_stopped, true) {
            self.start_watching(&mut state);
        }
    }

    fn start_watching(self: &Arc<Self>, state: &mut State) {
        if state.is_watched() || !state.has_graphs() {
            return;
        }
        self.flags.permit().set(0);
        let own = self.clone();
        state.thread = os::spawn("collrs-cuda", move || own.watch()).ok();
        if state.thread.is_none() {
            emit!(Warn, "{:?} has stopped, so its CUDA graphs now give garbage", self.name);
            self.flags.permit().set(1);
        }
    }

    fn watch(&self) {
        let mut backoff = Backoff::default();
        while self.has_graphs() {
            if self.flags.replayed().get() != 0 {
                let name = &self.name;
                emit!(
                    Warn,
                    "a CUDA graph was replayed on {name:?}, which has failed or been aborted; its \
                     outputs hold garbage, as will those of later replays"
                );
                break;
            }
            backoff.pause();
        }
        self.flags.permit().set(1);
    }
}
