//! Sends and writes on an RDMA device. Unlike those in shared memory, they stay unfinished until the
//! device has had its acknowledgement.

use crate::link::direct::{Ahead, NextAction, Route};
use crate::link::endpoint::Endpoint;
use crate::link::flow::Flow;
use crate::link::frame::{SHORT_HEADER, flag};
use crate::link::in_flight::{CompletesOn, InFlight};
use crate::link::rules;
use crate::link::send::Sender;
use crate::link::state::{Link, LinkState};
use crate::os::span::Span;
use crate::transport::{AnyPipe, Flush, NetworkPipe, RecordFlags};
use crate::via::descriptor::CheckedDescriptor;
use crate::via::path::Path;
use crate::via::queue::Posted;
use crate::via::status::Operation;

impl Link {
    #[inline(always)]
    pub(crate) fn has_device(&self) -> bool {
        self.has_device
    }

    /// Starts and queues a short send or a direct write of one buffer, if no descriptor is waiting to
    /// start. If this says false, it has not been queued.
    #[inline(always)]
    pub(crate) fn post_on_device(
        &mut self,
        endpoint: &mut Endpoint,
        (posted, descriptor): (Posted, CheckedDescriptor),
        flush: impl FnOnce() -> Flush,
    ) -> bool {
        let Self {
            state: LinkState::Open { pipe: AnyPipe::Network(pipe), pause: None },
            flow,
            sender,
            ..
        } = self
        else {
            return false;
        };
        // What is owed to the peer goes first, and in the same message.
        let is_next = sender.has_started_all(endpoint)
            && !flow.owes_peer()
            && flow.offer_due(endpoint).is_none();
        if !is_next || !endpoint.send.has_room() || !sender.can_start() {
            return false;
        }
        let is_started = match (posted.operation, posted.segments) {
            (Operation::Send, 1) => send(sender, endpoint, flow, &mut **pipe, (posted, descriptor)),
            (Operation::RdmaWrite, 2) => {
                write(sender, endpoint, flow, &mut **pipe, (posted, descriptor))
            }
            _ => false,
        };
        if is_started {
            endpoint.send.push_in_room(posted);
            self.is_idle = false;
            if flush() == Flush::Now {
                pipe.flush();
            }
        }
        is_started
    }

    /// Completes the descriptors that the device has finished, where none has anything left to write.
    /// False if there were none.
    #[inline(always)]
    pub(crate) fn reap_sends(&mut self, endpoint: &mut Endpoint) -> bool {
        let Self { state: LinkState::Open { pipe, pause: None }, sender, .. } = self else {
            return false;
        };
        let Some(network) = pipe.network() else { return false };
        // Input must not wait for good behind sends that keep finishing.
        if !sender.has_started_all(endpoint)
            || sender.direct.has_frames_ahead()
            || network.has_read_ahead()
        {
            return false;
        }
        network.flush();
        let before = endpoint.send.unfinished();
        if sender.in_flight.started.is_empty() {
            sender.direct.collect(pipe);
            while let Some(&Ahead { request, route: Route::Whole, is_moving: false, .. }) =
                sender.direct.ahead().front()
                && complete(endpoint, request.length.get())
            {
                sender.direct.pop();
            }
        } else {
            let in_flight = &mut sender.in_flight;
            in_flight.departed = network.departed();
            while let Some(&InFlight {
                completes_on: CompletesOn::Departure(position),
                outcome: Ok(length),
                ..
            }) = in_flight.started.front()
                && position <= in_flight.departed
                && complete(endpoint, length)
            {
                in_flight.started.pop_front();
            }
        }
        self.is_idle =
            !self.flow.has_refused() && !self.has_output(endpoint) && self.receiver.is_idle();
        endpoint.send.unfinished() != before
    }
}

/// Completes the oldest unfinished descriptor, unless its own memory is out of reach.
#[inline(always)]
fn complete(endpoint: &mut Endpoint, length: u32) -> bool {
    let Some(&Posted { address, region, operation, .. }) = endpoint.send.waiting(0) else {
        return false;
    };
    let Some(descriptor) = endpoint.pins.descriptor(address, region, 0, Path::Inline) else {
        return false;
    };
    endpoint.complete_send(descriptor, operation, length);
    true
}

#[inline(always)]
fn send(
    sender: &mut Sender,
    endpoint: &mut Endpoint,
    flow: &mut Flow,
    pipe: &mut dyn NetworkPipe,
    (posted, descriptor): (Posted, CheckedDescriptor),
) -> bool {
    let mut data = Span::EMPTY;
    let checked =
        rules::check_send(endpoint, posted, descriptor, Path::Inline, |_, span| data = span);
    let Ok(rules::Work { mut request, is_fenced: false }) = checked else { return false };
    let len = SHORT_HEADER + data.len;
    if !sender.direct.ahead().is_empty() || !flow.has_credit() || len > pipe.record_limit() {
        return false;
    }
    let Some(room) = pipe.reserve(len) else { return false };
    request.flags |=
        if endpoint.needs_ack() { flag::ACKNOWLEDGE } else { sender.direct.flags(false) };
    // SAFETY: the buffer is pinned, and the pipe has lent the room.
    unsafe {
        request.write_short(room);
        room.skip(SHORT_HEADER).copy_from(data);
    }
    pipe.commit(len, RecordFlags::empty());
    flow.on_request_sent(&request);
    let completes_on = if endpoint.needs_ack() {
        CompletesOn::Ack
    } else {
        CompletesOn::Departure(pipe.written())
    };
    sender.started(completes_on, Some(flow.requests()), Ok(data.len as u32));
    sender.direct.on_written(flow, &request, false);
    true
}

#[inline(always)]
fn write(
    sender: &mut Sender,
    endpoint: &mut Endpoint,
    flow: &Flow,
    pipe: &mut dyn NetworkPipe,
    (posted, descriptor): (Posted, CheckedDescriptor),
) -> bool {
    let (mut regions, mut spans) = ([0], [Span::EMPTY]);
    let list = |region, span| (regions, spans) = ([region], [span]);
    let checked = rules::check_send(endpoint, posted, descriptor, Path::Inline, list);
    let (Ok(rules::Work { request, is_fenced: false }), Some(device)) =
        (checked, pipe.key_exchange())
    else {
        return false;
    };
    let direct = &mut sender.direct;
    if direct.rules_out(&request) || direct.has_frames_ahead() {
        return false;
    }
    // SAFETY: the buffer is pinned, and `Link::unpin` tells the pipe before a pin goes.
    let next = unsafe { direct.start(endpoint, flow, device, &request, (&spans, &regions)) };
    // If the peer must be asked, the general path finds that out again.
    matches!(next, NextAction::Ahead)
}
