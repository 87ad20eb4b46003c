//! The descriptors of the send queue that have been started, and what each still waits for.

use std::collections::VecDeque;

use super::endpoint::Endpoint;
use crate::transport::Batched;
use crate::via::queue::Posted;
use crate::via::status::{Fault, Operation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CompletesOn {
    Nothing,
    /// The rest of its payload being written.
    Payload,
    /// The pipe having sent everything before this position.
    Departure(u64),
    Ack,
    Reply,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct InFlight {
    pub(super) completes_on: CompletesOn,
    /// The number of its request, if it has gone through the pipe.
    pub(super) request: Option<u64>,
    /// What a device has placed of it may have taken effect, whatever becomes of its request.
    pub(super) is_placed: bool,
    /// Its length, or why it failed.
    pub(super) outcome: Result<u32, Fault>,
}

/// Entry `i` belongs to unfinished descriptor `i`.
#[derive(Debug, Default)]
pub(super) struct InFlightQueue {
    pub(super) started: VecDeque<InFlight>,
    /// The pipe's last known `departed`.
    pub(super) departed: u64,
    /// A descriptor of a reliable VI has failed, so no later one may succeed.
    has_failed: bool,
    /// The first request that the peer has not carried out, once its last frame has said so.
    first_undone: Option<u64>,
}

impl InFlightQueue {
    /// The next descriptor to start.
    #[inline]
    pub(super) fn next(&self, endpoint: &Endpoint) -> Option<Posted> {
        endpoint.send.waiting(self.started.len()).copied()
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    #[inline]
    pub(super) fn oldest(&self) -> Option<CompletesOn> {
        self.started.front().map(|entry| entry.completes_on)
    }

    /// Finishes, in order, the descriptors that wait for nothing more. Says whether there were any.
    #[inline]
    pub(super) fn complete_ready(
        &mut self,
        endpoint: &mut Endpoint,
        acknowledged: u64,
        mut pipe: Option<&mut dyn Batched>,
    ) -> bool {
        let before = self.started.len();
        while !self.has_failed
            && let Some(&InFlight { completes_on, request, outcome, .. }) = self.started.front()
        {
            let is_acknowledged = request.is_some_and(|request| request <= acknowledged);
            let is_ready = match completes_on {
                CompletesOn::Nothing => true,
                CompletesOn::Ack => is_acknowledged,
                CompletesOn::Departure(position) => {
                    // Asking may cost a system call, so it is done once.
                    if position > self.departed
                        && let Some(pipe) = pipe.take()
                    {
                        self.departed = pipe.departed();
                    }
                    position <= self.departed || is_acknowledged
                }
                CompletesOn::Payload | CompletesOn::Reply => false,
            };
            if !is_ready {
                break;
            }
            self.started.pop_front();
            self.has_failed = !endpoint.finish_send(outcome) && endpoint.is_reliable();
        }
        self.started.len() != before
    }

    /// The peer has ended the connection, having carried out this many requests.
    pub(super) fn on_last_report(&mut self, landed: u64) {
        self.first_undone = Some(landed + 1);
    }

    /// The peer refused a request. Only a descriptor that waits for the peer's word is told.
    pub(super) fn on_refusal(&mut self, request: u64, fault: Fault) {
        let entry = self.started.iter_mut().find(|entry| entry.request == Some(request));
        // A read can be refused when its reply is due, after later requests have been carried out.
        if entry.as_ref().is_none_or(|entry| entry.completes_on != CompletesOn::Reply) {
            self.first_undone = Some(request);
        }
        if let Some(entry) = entry
            && matches!(entry.completes_on, CompletesOn::Ack | CompletesOn::Reply)
        {
            (entry.completes_on, entry.outcome) = (CompletesOn::Nothing, Err(fault));
        }
    }

    /// The oldest read without its reply, and its place among the unfinished descriptors.
    pub(super) fn oldest_read(&mut self) -> Option<(usize, &mut InFlight)> {
        let mut entries = self.started.iter_mut().enumerate();
        entries.find(|(_, entry)| entry.completes_on == CompletesOn::Reply)
    }

    /// What has not left the pipe never will. Only the peer's last frame can now finish it.
    pub(super) fn on_output_lost(&mut self, pipe: Option<&mut dyn Batched>) {
        let departed = pipe.map_or(0, Batched::departed);
        for entry in &mut self.started {
            match entry.completes_on {
                CompletesOn::Departure(position) if position <= departed => {}
                CompletesOn::Departure(_) | CompletesOn::Payload => {
                    entry.completes_on = CompletesOn::Ack
                }
                CompletesOn::Nothing | CompletesOn::Ack | CompletesOn::Reply => {}
            }
        }
    }

    /// The pipe is about to be replaced, and all that was written to it has arrived.
    pub(super) fn on_all_departed(&mut self) {
        self.departed = 0;
        for entry in &mut self.started {
            if let CompletesOn::Departure(_) = entry.completes_on {
                entry.completes_on = CompletesOn::Nothing;
            }
        }
    }

    /// Nothing more will be sent or answered. A descriptor is flushed only if it has changed nothing
    /// at the peer, so that the program can safely post it again. The others fail for their transport.
    /// `may_be_placed` tells of the descriptors that have been started ahead of their turn.
    pub(super) fn fail_all(
        &mut self,
        endpoint: &mut Endpoint,
        is_lost: bool,
        mut may_be_placed: impl Iterator<Item = bool>,
    ) {
        // The standard gives a loss to the oldest descriptor, if that waits for the peer's word.
        let mut takes_loss = is_lost && !self.has_failed;
        while let Some(&Posted { operation, .. }) = endpoint.send.waiting(0) {
            let may_be_done = match self.started.pop_front() {
                Some(entry) => self.may_have_changed_peer(entry, operation),
                None => may_be_placed.next().unwrap_or(false),
            };
            let needs_answer =
                operation == Operation::RdmaRead || operation.is_atomic() || endpoint.needs_ack();
            let is_in_doubt = (std::mem::take(&mut takes_loss) && needs_answer) || may_be_done;
            endpoint.finish_send(Err(if is_in_doubt { Fault::Transport } else { Fault::Flushed }));
        }
    }

    fn may_have_changed_peer(&self, entry: InFlight, operation: Operation) -> bool {
        if entry.outcome.is_err() || operation == Operation::RdmaRead {
            return false;
        }
        let (Some(request), Some(first_undone)) = (entry.request, self.first_undone) else {
            return true;
        };
        // A write's bytes land as they arrive, so the peer may have stopped in the middle of one.
        entry.is_placed
            || request < first_undone
            || (request == first_undone && operation == Operation::RdmaWrite)
    }
}
