//! The part of a VI that the data path works on, and the rules for its descriptors.

use crate::os::span::{Cursor, Span};
use crate::transport::Grant;
use crate::via::attributes::{Access, Reliability, ViAttributes, WorkQueue};
use crate::via::descriptor::{DescriptorAddress, Pinned, control};
use crate::via::error::ErrorCode;
use crate::via::limits::MAX_SEGMENTS;
use crate::via::path::Path::{self, General};
use crate::via::pins::Pins;
use crate::via::queue::{Posted, Queue};
use crate::via::region::MemHandle;
use crate::via::status::{Fault, Operation, Status};

/// A shared receive queue, as a VI sees it.
pub(crate) trait ReceivePool: Send {
    /// If there is no descriptor, the VI is served again once there is.
    fn take(&mut self) -> Option<Posted>;
}

/// An error for the NIC's error handler.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AsyncError {
    pub(crate) code: ErrorCode,
    pub(crate) operation: Operation,
    pub(crate) descriptor: Option<DescriptorAddress>,
}

/// What a VI has done since it was created.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    /// Descriptors of the send queue that succeeded, and their bytes.
    pub(crate) sent: u64,
    pub(crate) bytes_sent: u64,
    /// Descriptors of the receive queue that succeeded, and their bytes.
    pub(crate) received: u64,
    pub(crate) bytes_received: u64,
    /// Descriptors that failed other than by a flush, and alarms.
    pub(crate) errors: u64,
}

impl Counters {
    #[inline]
    pub(super) fn count_sent(&mut self, length: u32) {
        self.sent += 1;
        self.bytes_sent += u64::from(length);
    }

    #[inline]
    pub(super) fn count_received(&mut self, length: u32) {
        self.received += 1;
        self.bytes_received += u64::from(length);
    }
}

/// The buffers of a descriptor, with the region that each is in.
#[derive(Debug, Default)]
pub(super) struct Buffers {
    pub(super) cursor: Cursor,
    pub(super) regions: Vec<MemHandle>,
}

impl Buffers {
    #[inline]
    pub(super) fn clear(&mut self) {
        self.cursor.clear();
        self.regions.clear();
    }

    #[inline]
    pub(super) fn push(&mut self, region: MemHandle, span: Span) {
        if span.len != 0 {
            self.cursor.push(span);
            self.regions.push(region);
        }
    }
}

/// A descriptor of the send queue, copied and checked.
pub(super) struct Work {
    pub(super) operation: Operation,
    pub(super) immediate: u32,
    pub(super) flags_immediate: bool,
    pub(super) fenced: bool,
    pub(super) region: MemHandle,
    /// For a send, only the length counts.
    pub(super) remote: Span,
}

pub(crate) struct Endpoint {
    pub(crate) attributes: ViAttributes,
    pub(crate) strict: bool,
    pub(crate) send: Queue,
    pub(crate) recv: Queue,
    pub(crate) pool: Option<Box<dyn ReceivePool>>,
    pub(crate) pins: Pins,
    pub(crate) alarms: Vec<AsyncError>,
    pub(crate) counters: Counters,
}

/// Checks a descriptor that is being posted, and clears its status. `None` if it may not be touched.
#[inline(always)]
pub(crate) fn admit(
    pins: &mut Pins,
    address: DescriptorAddress,
    region: u64,
    queue: WorkQueue,
    path: Path,
) -> Option<Posted> {
    let head = pins.descriptor(address, region, 0, path)?;
    let segments = head.segment_count();
    // With too many segments, none is read: the descriptor fails for its format.
    if usize::from(segments) <= MAX_SEGMENTS + 1 {
        pins.descriptor(address, region, segments, path)?;
    }
    let operation = match (queue, head.control() & control::OP_MASK) {
        (WorkQueue::Recv, _) => Operation::Receive,
        (_, control::OP_RDMA_WRITE) => Operation::RdmaWrite,
        (_, control::OP_RDMA_READ) => Operation::RdmaRead,
        _ => Operation::Send,
    };
    head.set_status(Status(0));
    Some(Posted { address, region, segments, operation, status: Status(0) })
}

impl Endpoint {
    pub(crate) fn new(attributes: ViAttributes, strict: bool, pins: Pins) -> Self {
        let (send, recv) = Default::default();
        Self {
            attributes,
            strict,
            send,
            recv,
            pool: None,
            pins,
            alarms: Vec::new(),
            counters: Counters::default(),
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
    pub(super) fn is_reliable(&self) -> bool {
        self.attributes.reliability != Reliability::Unreliable
    }

    #[cold]
    pub(crate) fn raise(
        &mut self,
        code: ErrorCode,
        operation: Operation,
        descriptor: Option<DescriptorAddress>,
    ) {
        self.alarms.push(AsyncError { code, operation, descriptor });
    }

    /// The descriptor and its control field, if it is well formed for its operation.
    #[inline]
    fn open(&mut self, posted: Posted) -> Result<(Pinned, u16), Fault> {
        let (code, address_segments) = match posted.operation {
            Operation::RdmaWrite => (control::OP_RDMA_WRITE, 1),
            Operation::RdmaRead if self.is_reliable() => (control::OP_RDMA_READ, 1),
            Operation::RdmaRead => return Err(Fault::Format),
            _ => (control::OP_SENDRECV, 0),
        };
        if usize::from(posted.segments).wrapping_sub(address_segments) > MAX_SEGMENTS {
            return Err(Fault::Format);
        }
        let descriptor = self
            .pins
            .descriptor(posted.address, posted.region, posted.segments, General)
            .ok_or(Fault::Protection)?;
        let control = descriptor.control();
        if control & (control::OP_MASK | control::RESERVED) != code {
            return Err(Fault::Format);
        }
        Ok((descriptor, control))
    }

    /// Checks a descriptor of the send queue, and lists its buffers.
    #[inline]
    pub(super) fn read_work(
        &mut self,
        posted: Posted,
        buffers: &mut Buffers,
    ) -> Result<Work, Fault> {
        let (descriptor, control) = self.open(posted)?;
        let is_rdma = posted.operation != Operation::Send;
        let target = if is_rdma { descriptor.segment(0) } else { Default::default() };
        let mut covered = true;
        buffers.clear();
        for index in u16::from(is_rdma)..posted.segments {
            let segment = descriptor.segment(index);
            let span = segment.span();
            covered &= self.pins.covers(segment.region, span, General);
            buffers.push(segment.region, span);
        }
        let length = buffers.cursor.remaining();
        if length > self.attributes.max_transfer_size
            || (self.strict && descriptor.length() as usize != length)
        {
            return Err(Fault::Length);
        }
        if !covered {
            return Err(Fault::Protection);
        }
        Ok(Work {
            operation: posted.operation,
            immediate: descriptor.immediate(),
            flags_immediate: control & control::IMMEDIATE != 0
                && posted.operation != Operation::RdmaRead,
            fenced: control & control::FENCE != 0,
            region: target.region,
            remote: Span::new(target.address as usize, length),
        })
    }

    /// The receive that the next message will consume.
    #[inline]
    pub(super) fn next_receive(&mut self) -> Option<Posted> {
        self.recv.waiting(0).copied().or_else(|| {
            let posted = self.pool.as_mut()?.take()?;
            self.recv.push(posted);
            Some(posted)
        })
    }

    /// Lists where a message goes. Only the bytes that it really fills must be registered.
    #[inline]
    pub(super) fn read_receive(
        &mut self,
        posted: Posted,
        mut length: usize,
        buffers: &mut Buffers,
    ) -> Result<(), Fault> {
        let (descriptor, _) = self.open(posted)?;
        let mut covered = true;
        for index in 0..posted.segments {
            let segment = descriptor.segment(index);
            let span = segment.span().take(length);
            covered &= self.pins.covers(segment.region, span, General);
            buffers.push(segment.region, span);
            length -= span.len;
        }
        match (length, covered) {
            (1.., _) => Err(Fault::Length),
            (0, false) => Err(Fault::Protection),
            (0, true) => Ok(()),
        }
    }

    /// What the peer may do to a region through this VI.
    #[inline]
    pub(super) fn grant(&mut self, region: MemHandle) -> Option<Grant> {
        let pin = self.pins.get(region, General)?;
        let access = pin.access.shared_with(self.attributes.access);
        (access != Access::NONE).then_some(Grant {
            region,
            span: pin.span,
            access,
            for_receive: false,
        })
    }

    /// Whether the peer may do that to `span`. For no bytes at all, only the VI must allow it.
    #[inline]
    pub(super) fn permits(&mut self, access: Access, region: MemHandle, span: Span) -> bool {
        if span.len == 0 {
            return self.attributes.access.allows(access);
        }
        self.grant(region)
            .is_some_and(|grant| grant.access.allows(access) && grant.span.contains(span))
    }

    /// Finishes the oldest unfinished descriptor of the send queue. False if it failed.
    #[inline]
    pub(super) fn finish_send(&mut self, outcome: Result<u32, Fault>) -> bool {
        let posted = *self.send.waiting(0).expect("a ticket has a descriptor");
        if let Ok(length) = outcome {
            self.counters.count_sent(length);
        }
        self.finish(
            WorkQueue::Send,
            posted,
            Status::new(posted.operation, outcome.err()),
            |descriptor| {
                // Programs expect a send's fields to be left alone, so this only corrects a wrong one.
                if let Ok(length) = outcome
                    && descriptor.length() != length
                {
                    descriptor.set_length(length);
                }
            },
        )
    }

    /// Finishes the oldest unfinished receive. False if it failed.
    #[inline]
    pub(super) fn finish_receive(&mut self, status: Status, length: u32, immediate: u32) -> bool {
        let posted = *self.recv.waiting(0).expect("a message has a receive");
        let length = if status.is_ok() { length } else { 0 };
        if status.is_ok() {
            self.counters.count_received(length);
        }
        self.finish(WorkQueue::Recv, posted, status, |descriptor| {
            descriptor.set_length(length);
            descriptor.set_immediate(immediate);
        })
    }

    #[inline]
    fn finish(
        &mut self,
        queue: WorkQueue,
        posted: Posted,
        mut status: Status,
        fill: impl FnOnce(Pinned),
    ) -> bool {
        match self.pins.descriptor(posted.address, posted.region, 0, General) {
            Some(descriptor) => {
                fill(descriptor);
                descriptor.set_status(status);
            }
            // A program may well free its descriptors before it disconnects.
            None if status.fault() == Some(Fault::Flushed) => {}
            None => {
                self.raise(ErrorCode::CompletionProtection, posted.operation, Some(posted.address));
                status = Status::new(posted.operation, Some(Fault::Protection));
            }
        }
        if let Some(fault) = status.fault().filter(|&fault| fault != Fault::Flushed) {
            self.count_fault(posted.address, fault);
        }
        self.queue(queue).finish(status);
        status.is_ok()
    }

    #[cold]
    fn count_fault(&mut self, descriptor: DescriptorAddress, fault: Fault) {
        self.counters.errors += 1;
        tracing::info!(
            "VI {}: the descriptor at {:#x} failed: {fault}",
            self.pins.vi(),
            descriptor.0
        );
    }

    /// Finishes every unfinished descriptor of a queue as flushed.
    pub(crate) fn flush(&mut self, queue: WorkQueue) {
        while let Some(&posted) = self.queue(queue).waiting(0) {
            self.finish(queue, posted, Status::new(posted.operation, Some(Fault::Flushed)), |_| {});
        }
    }
}
