//! The part of a VI that the data path works on: its two work queues. Only this file completes a
//! descriptor.

use std::time::Duration;

use super::counters::Counters;
use crate::via::attributes::{Reliability, ViAttributes, WorkQueue};
use crate::via::descriptor::{CheckedDescriptor, DescriptorAddress};
use crate::via::error::ErrorCode;
use crate::via::path::{Path, unlikely};
use crate::via::queue::{Posted, Queue};
use crate::via::status::{Fault, Operation, Status};
use crate::via::tables::pins::Pins;

/// A shared receive queue, as a VI sees it.
pub(crate) trait SharedReceives: Send {
    /// If there is no descriptor, the VI is served again once there is.
    fn take(&mut self) -> Option<Posted>;
}

/// An error that no descriptor can carry, for the NIC's error handler.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AsyncError {
    pub(crate) code: ErrorCode,
    pub(crate) operation: Operation,
    pub(crate) descriptor: Option<DescriptorAddress>,
}

/// The allowances for old programs that a VI makes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Leniency {
    Strict,
    /// Without flow control, a message waits this long for a receive.
    Lenient {
        rnr_timeout: Duration,
    },
}

/// The first fault on each side since the VI last began to connect.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Faults {
    pub(crate) ours: Option<Fault>,
    pub(crate) theirs: Option<Fault>,
}

pub(crate) struct Endpoint {
    pub(crate) attributes: ViAttributes,
    pub(crate) leniency: Leniency,
    pub(crate) send: Queue,
    pub(crate) recv: Queue,
    pub(crate) srq: Option<Box<dyn SharedReceives>>,
    pub(crate) pins: Pins,
    /// Raised, and not yet passed to the NIC.
    pub(crate) errors: Vec<AsyncError>,
    pub(crate) counters: Counters,
    pub(crate) faults: Faults,
}

impl Endpoint {
    pub(crate) fn new(attributes: ViAttributes, leniency: Leniency, pins: Pins) -> Self {
        Self {
            attributes,
            leniency,
            send: Queue::default(),
            recv: Queue::default(),
            srq: None,
            pins,
            errors: Vec::new(),
            counters: Counters::default(),
            faults: Faults::default(),
        }
    }

    #[inline]
    pub(crate) fn queue(&mut self, queue: WorkQueue) -> &mut Queue {
        match queue {
            WorkQueue::Send => &mut self.send,
            WorkQueue::Recv => &mut self.recv,
        }
    }

    #[inline]
    pub(crate) fn is_strict(&self) -> bool {
        matches!(self.leniency, Leniency::Strict)
    }

    #[inline]
    pub(super) fn is_reliable(&self) -> bool {
        self.attributes.reliability != Reliability::Unreliable
    }

    /// Whether a send completes only once the peer has acknowledged it.
    #[inline]
    pub(super) fn needs_ack(&self) -> bool {
        self.attributes.reliability == Reliability::Reception
    }

    #[cold]
    pub(crate) fn raise(
        &mut self,
        code: ErrorCode,
        operation: Operation,
        descriptor: Option<DescriptorAddress>,
    ) {
        self.errors.push(AsyncError { code, operation, descriptor });
    }

    /// The receive that the next message will consume.
    #[inline]
    pub(super) fn next_receive(&mut self) -> Option<Posted> {
        if self.recv.unfinished() == 0
            && let Some(srq) = &mut self.srq
        {
            self.recv.make_room().ok()?;
            self.recv.push_in_room(srq.take()?);
        }
        self.recv.waiting(0).copied()
    }

    /// Queues a descriptor that has succeeded as it was posted. There is room, and none is unfinished.
    #[inline(always)]
    pub(super) fn post_completed(
        &mut self,
        descriptor: CheckedDescriptor,
        region: u64,
        operation: Operation,
        length: u32,
    ) {
        let (address, status) =
            (descriptor.address(), self.note_sent(descriptor, operation, length));
        self.send.push_finished(Posted { address, region, segments: 0, operation, status });
    }

    #[inline(always)]
    fn note_sent(
        &mut self,
        descriptor: CheckedDescriptor,
        operation: Operation,
        length: u32,
    ) -> Status {
        self.counters.on_sent(operation, length);
        // Programs expect a send's fields to be left alone, so this only corrects a wrong one.
        if descriptor.length() != length {
            unlikely();
            descriptor.set_length(length);
        }
        let status = Status::new(operation, None);
        descriptor.set_status(status);
        status
    }

    /// Completes the oldest unfinished receive.
    #[inline(always)]
    pub(super) fn complete_recv(
        &mut self,
        descriptor: CheckedDescriptor,
        status: Status,
        length: u32,
        immediate: u32,
    ) {
        let length = if status.is_ok() { length } else { 0 };
        self.counters.received += u64::from(status.is_ok());
        if status.operation() == Operation::Receive {
            self.counters.bytes_received += u64::from(length);
        }
        descriptor.set_length(length);
        descriptor.set_immediate(immediate);
        self.complete(WorkQueue::Recv, descriptor, status);
    }

    #[inline(always)]
    fn complete(&mut self, queue: WorkQueue, descriptor: CheckedDescriptor, status: Status) {
        descriptor.set_status(status);
        self.record(queue, descriptor.address(), status);
    }

    #[inline(always)]
    fn record(&mut self, queue: WorkQueue, address: DescriptorAddress, status: Status) {
        if !status.is_ok() {
            self.count_fault(address, status);
        }
        self.queue(queue).finish(status);
    }

    #[cold]
    fn count_fault(&mut self, address: DescriptorAddress, status: Status) {
        if let Some(fault) = status.fault()
            && fault != Fault::Flushed
        {
            self.counters.errors += 1;
            self.faults.ours.get_or_insert(fault);
            let vi = self.pins.vi();
            tracing::info!("VI {vi}: the descriptor at {:#x} failed: {fault}", address.0);
        }
    }

    /// The oldest unfinished descriptor. If its own memory may no longer be touched, it has now
    /// finished without a status: for the end of its connection, or else with a protection fault.
    #[inline(always)]
    fn reopen_head(
        &mut self,
        queue: WorkQueue,
        fault: Option<Fault>,
    ) -> Option<(Posted, CheckedDescriptor)> {
        let posted = *self.queue(queue).waiting(0).expect("a descriptor is waiting");
        let descriptor = self.pins.descriptor(posted.address, posted.region, 0, Path::General);
        if descriptor.is_none() {
            // A program may well free its descriptors before it disconnects.
            let fault = match fault {
                Some(fault @ (Fault::Flushed | Fault::Transport)) => fault,
                _ => {
                    let code = ErrorCode::CompletionProtection;
                    self.raise(code, posted.operation, Some(posted.address));
                    Fault::Protection
                }
            };
            self.record(queue, posted.address, Status::new(posted.operation, Some(fault)));
        }
        Some((posted, descriptor?))
    }

    /// Finishes the oldest unfinished descriptor of the send queue. False if it failed.
    #[inline(always)]
    pub(super) fn finish_send(&mut self, outcome: Result<u32, Fault>) -> bool {
        let length = match outcome {
            Ok(length) => length,
            Err(fault) => {
                self.fail(WorkQueue::Send, fault);
                return false;
            }
        };
        let Some((posted, descriptor)) = self.reopen_head(WorkQueue::Send, None) else {
            return false;
        };
        self.complete_send(descriptor, posted.operation, length);
        true
    }

    /// Completes the oldest unfinished descriptor of the send queue, which has succeeded.
    #[inline(always)]
    pub(super) fn complete_send(
        &mut self,
        descriptor: CheckedDescriptor,
        operation: Operation,
        length: u32,
    ) {
        let status = self.note_sent(descriptor, operation, length);
        self.send.finish(status);
    }

    /// Finishes the oldest unfinished receive. False if it failed.
    #[inline]
    pub(super) fn finish_recv(&mut self, status: Status, length: u32, immediate: u32) -> bool {
        let Some((_, descriptor)) = self.reopen_head(WorkQueue::Recv, status.fault()) else {
            return false;
        };
        self.complete_recv(descriptor, status, length, immediate);
        status.is_ok()
    }

    fn fail(&mut self, queue: WorkQueue, fault: Fault) {
        if let Some((posted, descriptor)) = self.reopen_head(queue, Some(fault)) {
            self.complete(queue, descriptor, Status::new(posted.operation, Some(fault)));
        }
    }

    /// Finishes every unfinished descriptor of a queue as flushed.
    pub(crate) fn flush(&mut self, queue: WorkQueue) {
        while self.queue(queue).unfinished() != 0 {
            self.fail(queue, Fault::Flushed);
        }
    }
}
