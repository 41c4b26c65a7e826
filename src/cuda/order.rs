//! Runs a communicator's batches one after another, whatever their streams and graphs.
//!
//! Each batch waits for one event, and records it at its end. In a graph both are nodes that refer
//! to the outside, so a launch takes its place in the order just as a call does.

use super::backoff::Backoff;
use super::context::Context;
use super::stream::{Capture, Event, EventScope, Stream};
use crate::engine::{Executor, Stop};
use crate::error::Result;
use crate::os::interrupt;
use crate::os::sync::Mutex;
use std::cell::LazyCell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

/// Tells whether a graph, or a copy or launch of it, still exists.
#[derive(Clone)]
pub struct Life(Weak<()>);

impl PartialEq for Life {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Life {
    pub fn is_over(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// A capture that holds batches of this communicator.
struct Graph {
    id: u64,
    life: Life,
    /// Orders them within the graph, where the outside event says nothing.
    last: Event,
}

pub struct Order {
    context: Arc<Context>,
    last: Event,
    graphs: Mutex<Vec<Graph>>,
    used: AtomicBool,
}

impl Order {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (graphs, used) = Default::default();
        Ok(Self { context: context.clone(), last: Event::new(context)?, graphs, used })
    }

    /// Puts `stream` after the last batch. Under capture, gives the life of the graph.
    pub fn begin(&self, stream: Stream, capture: Option<Capture>) -> Result<Option<Life>> {
        self.used.store(true, Relaxed);
        let Some(capture) = capture else {
            return stream.wait(&self.last, EventScope::Ordinary).map(|()| None);
        };
        let mut graphs = self.graphs.lock();
        graphs.retain(|graph| !graph.life.is_over());
        if let Some(graph) = graphs.iter().find(|graph| graph.id == capture.id) {
            return stream
                .wait(&graph.last, EventScope::Ordinary)
                .map(|()| Some(graph.life.clone()));
        }
        let token = Arc::new(());
        let (life, last) = (Life(Arc::downgrade(&token)), Event::new(&self.context)?);
        capture.hold(self.context.driver, token)?;
        stream.wait(&self.last, EventScope::External)?;
        stream.record(&last, EventScope::Ordinary)?;
        graphs.push(Graph { id: capture.id, life: life.clone(), last });
        Ok(Some(life))
    }

    /// Makes all that `stream` has now the last batch.
    pub fn end(&self, stream: Stream, capture: Option<Capture>) -> Result<()> {
        let Some(capture) = capture else {
            return stream.record(&self.last, EventScope::Ordinary);
        };
        stream.record(&self.last, EventScope::External)?;
        let graphs = self.graphs.lock();
        let graph = graphs.iter().find(|graph| graph.id == capture.id);
        graph.map_or(Ok(()), |graph| stream.record(&graph.last, EventScope::Ordinary))
    }

    /// Whether any batch has been given to a stream.
    pub fn is_used(&self) -> bool {
        self.used.load(Relaxed)
    }

    pub fn is_in(&self, context: &Context) -> bool {
        self.context.is_same(context)
    }

    pub fn has_graphs(&self) -> bool {
        self.graphs.lock().iter().any(|graph| !graph.life.is_over())
    }

    /// Whether the streams have passed every batch, those of launched graphs too.
    pub fn is_settled(&self) -> Result<bool> {
        if self.is_used() { self.last.has_passed() } else { Ok(true) }
    }

    /// Waits until that is so, or `hopeless` gives an error.
    pub fn settle(&self, hopeless: impl Fn() -> Result<()>) -> Result<()> {
        let mut backoff = Backoff::default();
        while !self.is_settled()? {
            hopeless()?;
            backoff.pause();
        }
        Ok(())
    }

    /// That wait within a call, which a failure or the thread's interrupt check ends.
    pub fn settle_for_a_call(&self, executor: &Executor) -> Result<()> {
        let since = LazyCell::new(Instant::now);
        self.settle(|| {
            if interrupt::poll(*since) {
                executor.stop(Stop::Interrupt);
            }
            executor.check_failure()
        })
    }
}
