//! Sends, writes and atomics that are done as they are posted, on a pipe in shared memory.

use crate::link::direct::NextAction;
use crate::link::endpoint::Endpoint;
use crate::link::flow::Flow;
use crate::link::frame::{HEADER, Header, LONGEST_SHORT_SEND, SHORT_HEADER};
use crate::link::send::Sender;
use crate::link::{atomic, rules};
use crate::os::span::{Cursor, Span};
use crate::transport::{Flush, InlinePipe, PublishedGrants};
use crate::via::descriptor::{CheckedDescriptor, DescriptorAddress};
use crate::via::path::Path;
use crate::via::queue::Posted;
use crate::via::region::MemHandle;
use crate::via::status::{Operation, Status};

/// A send of one buffer, which has been checked.
struct ShortSend {
    region: u64,
    descriptor: CheckedDescriptor,
    request: Header,
    data: Span,
}

impl ShortSend {
    /// Like `finish`, for a longer payload, which may follow as bulk bytes by way of `cursor`. It is
    /// not inlined, so that the code for short messages stays small.
    #[inline(never)]
    fn finish_long(
        self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut impl InlinePipe,
        cursor: &mut Cursor,
        (flush, path): (Flush, Path),
    ) -> bool {
        if let Some(room) = pipe.reserve_inline(HEADER + self.data.len, path) {
            // SAFETY: the buffer is pinned, and the pipe has lent the room.
            unsafe {
                room.skip(HEADER).copy_from(self.data);
                self.request.write(room);
            }
            self.commit(endpoint, flow, pipe, room, flush);
            return true;
        }
        let is_bulk = HEADER + self.data.len > pipe.record_limit();
        if !(is_bulk && pipe.has_bulk_room(self.data.len) && self.request.put(pipe, 0, |_| ())) {
            return false;
        }
        cursor.clear();
        cursor.push(self.data);
        // SAFETY: the buffer is pinned.
        unsafe { pipe.write_bulk(cursor) };
        debug_assert_eq!(cursor.remaining(), 0);
        self.complete(endpoint, flow);
        pipe.flush_inline(HEADER, flush);
        true
    }

    /// For a short record. False if it needs more room than the pipe has at once.
    #[inline(always)]
    fn finish(
        &self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut impl InlinePipe,
        flush: Flush,
        path: Path,
    ) -> bool {
        let Some(room) = pipe.reserve_inline(SHORT_HEADER + self.data.len, path) else {
            return false;
        };
        // The header shares its cache line with the word that the peer polls, so it goes last.
        // SAFETY: the buffer is pinned, and the pipe has lent the room.
        unsafe {
            room.skip(SHORT_HEADER).copy_short(self.data);
            self.request.write_short(room);
        }
        self.commit(endpoint, flow, pipe, room, flush);
        true
    }

    #[inline(always)]
    fn commit(
        &self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut impl InlinePipe,
        room: Span,
        flush: Flush,
    ) {
        pipe.commit_inline(room.len);
        self.complete(endpoint, flow);
        pipe.flush_inline(room.len, flush);
    }

    #[inline(always)]
    fn complete(&self, endpoint: &mut Endpoint, flow: &mut Flow) {
        flow.on_request_sent(&self.request);
        let length = self.data.len as u32;
        endpoint.post_completed(self.descriptor, self.region, Operation::Send, length);
    }
}

impl Sender {
    /// Does a short send, or a direct RDMA write or atomic, that is being posted, and queues it as finished.
    /// Nothing may be ahead of it. If this says false, it has not been queued: a fault, like all
    /// else that is unusual, is left to `transmit`.
    #[inline(always)]
    pub(super) fn post_inline(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &mut Flow,
        pipe: &mut (impl InlinePipe + PublishedGrants),
        (posted, descriptor): (Posted, CheckedDescriptor),
        flush: Flush,
        path: Path,
    ) -> bool {
        match (posted.operation, posted.segments) {
            _ if !endpoint.send.has_room() => return false,
            (Operation::Send, 1) if !endpoint.needs_ack() && flow.has_credit() => {}
            (Operation::RdmaWrite, 2) => {
                // Passing a whole `Posted` would put it on the stack, and slow sends too.
                let place = (descriptor.address(), posted.region);
                return self.write_inline(endpoint, flow, pipe, place, path);
            }
            (Operation::FetchAdd | Operation::CompareSwap, _) if path == Path::General => {
                return self.atomic_inline(endpoint, flow, pipe, posted, descriptor);
            }
            _ => return false,
        }
        let mut data = Span::EMPTY;
        let checked = rules::check_send(endpoint, posted, descriptor, path, |_, span| data = span);
        let Ok(rules::Work { request, .. }) = checked else { return false };
        let region = posted.region;
        // Each branch builds its own `ShortSend`, so that the short one stays in registers.
        if data.len > LONGEST_SHORT_SEND {
            let send = ShortSend { region, descriptor, request, data };
            return send.finish_long(endpoint, flow, pipe, &mut self.staging.cursor, (flush, path));
        }
        ShortSend { region, descriptor, request, data }.finish(endpoint, flow, pipe, flush, path)
    }

    #[inline(never)]
    fn write_inline(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &Flow,
        pipe: &mut impl PublishedGrants,
        (address, region): (DescriptorAddress, u64),
        path: Path,
    ) -> bool {
        let operation = Operation::RdmaWrite;
        let posted = Posted { address, region, segments: 2, operation, status: Status(0) };
        let Ok(descriptor) = rules::reopen(endpoint, posted, path) else { return false };
        let mut local = (0, Span::EMPTY);
        let list = |handle, span| local = (handle, span);
        let Ok(work) = rules::check_send(endpoint, posted, descriptor, path, list) else {
            return false;
        };
        let request = &work.request;
        let is_done = !request.needs_receive()
            && (path == Path::General || pipe.is_mapped(request.region.get()))
            && self.transfer_at_once(flow, pipe, request, local);
        if is_done {
            endpoint.post_completed(descriptor, region, operation, request.length.get());
        }
        is_done
    }

    #[inline(never)]
    fn atomic_inline(
        &mut self,
        endpoint: &mut Endpoint,
        flow: &Flow,
        pipe: &mut impl PublishedGrants,
        posted: Posted,
        descriptor: CheckedDescriptor,
    ) -> bool {
        let mut operands = Span::EMPTY;
        let Ok((request, _)) =
            atomic::check(endpoint, posted, descriptor, |_, span| operands = span)
        else {
            return false;
        };
        let is_done = self.transfer_at_once(flow, pipe, &request, (0, operands));
        if is_done {
            let length = request.length.get();
            endpoint.post_completed(descriptor, posted.region, posted.operation, length);
        }
        is_done
    }

    /// Does a request by direct access, if the pipe can. Its one local buffer has been checked.
    #[inline(always)]
    fn transfer_at_once(
        &mut self,
        flow: &Flow,
        pipe: &mut impl PublishedGrants,
        request: &Header,
        (region, data): (MemHandle, Span),
    ) -> bool {
        if self.direct.rules_out(request) {
            return false;
        }
        // SAFETY: the buffer is pinned, and such a pipe is done with it on return.
        let next = unsafe { self.direct.copy(pipe, flow, request, (&[data], &[region])) };
        matches!(next, NextAction::Done)
    }
}
