//! A completion queue: the operations that have finished, and that the program has yet to read.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use vipl::provider::{Handle, Status};

use crate::signal::Signal;

#[derive(Clone, Copy)]
pub struct Completion {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub data: u32,
    /// That of its first descriptor to fail, or else of its last.
    pub status: Status,
}

pub struct Completions {
    /// vipl's CQ, which names the VIs that have finished descriptors.
    pub cq: Handle,
    pub ready: VecDeque<Completion>,
    /// The keys of the other queues on which endpoints receive that send on this one. A long receive
    /// goes on only as its pieces are reaped, so whoever waits here serves those queues too.
    /// Otherwise two ends that both wait for a long send would wait for ever.
    pub partners: Vec<usize>,
    /// The wait object, from `fi_trywait` until it is raised.
    pub sleeper: Option<Arc<Signal>>,
    /// The objects of closed endpoints that still have entries here. `ofi_rxm` reads those entries
    /// after the close, and posts the receives again, so the objects stay to refuse that.
    pub closed: Vec<Box<dyn Any + Send>>,
}

impl Completions {
    pub fn new(cq: Handle) -> Self {
        Self { cq, ready: VecDeque::new(), partners: Vec::new(), sleeper: None, closed: Vec::new() }
    }

    #[inline]
    pub fn push(&mut self, completion: Completion) {
        self.ready.push_back(completion);
        if let Some(signal) = self.sleeper.take() {
            signal.raise();
        }
    }
}
