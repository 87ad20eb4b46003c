//! VIA's data path, written once for every transport: frames, matching, protection and
//! acknowledgements. A link joins an endpoint to a pipe, and is used under its VI's lock.

mod delivery;
pub(crate) mod endpoint;
mod frame;
mod inbound;
pub(crate) mod linger;
mod outbound;
mod pause;
mod shortcut;
mod tickets;

use std::fmt;
use std::time::Instant;

use self::endpoint::Endpoint;
use self::frame::{Header, kind};
use self::inbound::{Inbound, Malformed};
use self::linger::{DrainTimeout, Linger};
use self::outbound::Outbound;
use self::pause::Pause;
pub(crate) use self::shortcut::Glance;
use self::tickets::{Awaits, Tickets};
use crate::os::park::{Deadline, earliest};
use crate::transport::shm::ShmPipe;
use crate::transport::{AnyPipe, Failure, Gap, Interest};
use crate::via::attributes::Reliability;
use crate::via::region::MemHandle;
use crate::via::status::{Operation, Status};

/// Why a link is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// A disconnect, by either side.
    Closed,
    BrokenHere,
    BrokenThere,
    Lost(Failure),
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed => "the peer disconnected",
            Self::BrokenHere => "a fault on this side ended it",
            Self::BrokenThere => "a fault on the peer's side ended it",
            Self::Lost(Failure::HungUp) => "the peer's process ended or closed it",
            Self::Lost(Failure::Silent) => "the peer no longer answers",
            Self::Lost(Failure::Malformed) => "the peer broke the protocol",
            Self::Lost(Failure::Device) => "the RDMA device failed",
        })
    }
}

pub(crate) struct Link {
    pipe: AnyPipe,
    /// Nothing is in the way of the shortcut.
    is_clear: bool,
    /// Copies of what the pipe says of itself.
    record_limit: usize,
    batches: bool,
    inbound: Inbound,
    outbound: Outbound,
    tickets: Tickets,
    pause: Pause,
    bulk_written: u64,
    /// The peer may be writing straight into the next receive.
    receive_granted: bool,
    /// The peer has said or shown that it is gone. Held messages may still be delivered.
    peer_ended: Option<End>,
    end: Option<End>,
}

impl Link {
    pub(crate) fn new(pipe: AnyPipe) -> Self {
        let mut link = Self {
            pipe: AnyPipe::Other(Box::new(Gap)),
            is_clear: false,
            record_limit: 0,
            batches: false,
            inbound: Inbound::default(),
            outbound: Outbound::default(),
            tickets: Tickets::default(),
            pause: Pause::default(),
            bulk_written: 0,
            receive_granted: false,
            peer_ended: None,
            end: None,
        };
        link.set_pipe(pipe);
        link
    }

    fn set_pipe(&mut self, pipe: AnyPipe) {
        (self.record_limit, self.batches) = (pipe.record_limit(), pipe.batches());
        (self.pipe, self.is_clear) = (pipe, false);
        self.pipe.landed(self.inbound.landed);
    }

    /// Once this is set, the link must be closed.
    #[inline]
    pub(crate) fn end(&self) -> Option<End> {
        self.end
    }

    #[inline]
    pub(crate) fn batches(&self) -> bool {
        self.batches
    }

    pub(crate) fn has_pipe(&self) -> bool {
        self.record_limit != 0
    }

    /// How many RDMA operations the peer has sent through the pipe that consume no receive.
    pub(crate) fn one_sided(&self) -> u32 {
        self.inbound.one_sided
    }

    /// Whether a message is waiting for a receive.
    #[inline]
    pub(crate) fn is_stalled(&self) -> bool {
        self.inbound.is_stalled()
    }

    /// Starts what has been posted. With `lazily`, it may stay in the pipe until the next progress.
    #[inline]
    pub(crate) fn push(&mut self, endpoint: &mut Endpoint, lazily: bool) {
        if self.peer_ended.is_some() {
            return self.check_end(endpoint);
        }
        self.transmit(endpoint);
        if !lazily {
            self.pipe.flush();
            self.tickets.settle(endpoint, &mut *self.pipe);
            self.check_end(endpoint);
        }
    }

    /// Does a bounded amount of work in both directions, and says whether there was any. `drain` is
    /// for callers that are about to stop polling.
    #[inline(always)]
    pub(crate) fn progress(&mut self, endpoint: &mut Endpoint, drain: bool) -> bool {
        let landed = self.inbound.landed;
        // What was sent lazily must not wait for a read.
        self.pipe.flush();
        let mut worked = self.receive(endpoint, drain).unwrap_or_else(|Malformed| {
            self.end = Some(End::Lost(Failure::Malformed));
            true
        });
        if self.inbound.landed != landed {
            self.pipe.landed(self.inbound.landed);
        }
        if self.peer_ended.is_none() && self.has_output(endpoint) {
            worked |= self.advance_output(endpoint);
        }
        self.check_end(endpoint);
        worked
    }

    #[inline(never)]
    fn advance_output(&mut self, endpoint: &mut Endpoint) -> bool {
        let written = self.transmit(endpoint);
        self.pipe.flush();
        let settled = self.tickets.settle(endpoint, &mut *self.pipe);
        written | settled | (self.pause.has_begun() && self.try_to_part())
    }

    /// Whether there is anything to write, or any descriptor of the send queue to finish.
    #[inline]
    pub(crate) fn has_output(&self, endpoint: &Endpoint) -> bool {
        endpoint.send.unfinished() != 0
            || self.owes_peer()
            || self.outbound.is_writing()
            || self.pause.has_begun()
    }

    #[inline]
    fn check_end(&mut self, endpoint: &mut Endpoint) {
        self.update_shortcut(endpoint);
        if let Some(end) = self.peer_ended {
            self.outlive_peer(endpoint, end);
        } else if self.tickets.failed
            || (self.inbound.refused.is_some() && self.outbound.replies.is_empty())
        {
            // A paused link waits for its next pipe, so that the peer hears of the fault.
            if !self.pause.has_begun() {
                self.end.get_or_insert(End::BrokenHere);
            }
        }
    }

    /// Sends that completed at the peer must still be delivered, so the link lasts while any is held.
    #[cold]
    fn outlive_peer(&mut self, endpoint: &mut Endpoint, end: End) {
        self.land_direct();
        self.tickets.settle(endpoint, &mut *self.pipe);
        self.set_pipe(AnyPipe::Other(Box::new(Gap)));
        self.outbound = Outbound::default();
        self.inbound
            .arrival
            .take_if(|arrival| arrival.verdict.is_none() || arrival.header.kind == kind::REPLY);
        if self.inbound.stash.is_empty()
            || endpoint.attributes.reliability == Reliability::Reception
        {
            self.end.get_or_insert(end);
        } else {
            self.tickets.abandon(endpoint, matches!(end, End::Lost(_)));
        }
    }

    /// Asks for an event at the poller when there is work. If this says true, the caller must then
    /// make progress once more.
    pub(crate) fn arm(&mut self) -> bool {
        let wants = self.wants();
        self.pipe.arm(wants)
    }

    #[inline]
    fn wants(&self) -> Interest {
        let departure = matches!(self.tickets.head_awaits(), Some(Awaits::Departure(_)))
            || self.pause.is_mutual();
        Interest { room: self.outbound.blocked, departure }
    }

    /// Whether a pipe that is armed only for input could leave work undone.
    #[inline]
    pub(crate) fn needs_more_than_input(&self) -> bool {
        let Interest { room, departure } = self.wants();
        room || departure
    }

    /// The pipe, if it is shared memory.
    pub(crate) fn shm(&mut self) -> Option<&mut ShmPipe> {
        if let AnyPipe::Shm(pipe) = &mut self.pipe { Some(pipe) } else { None }
    }

    pub(crate) fn disarm(&mut self) {
        self.pipe.disarm();
    }

    pub(crate) fn on_event(&mut self) {
        self.pipe.on_event();
    }

    /// Does what depends on time, and says when that is next needed. Progress must follow.
    pub(crate) fn handle_timeout(&mut self, endpoint: &Endpoint, now: Instant) -> Deadline {
        // The time that we are away does not count against a held message.
        let is_away = self.pause.is_ours() && self.peer_ended.is_none();
        let grace = if is_away { None } else { self.inbound.handle_timeout(endpoint, now) };
        let deadline = earliest(grace, self.pipe.handle_timeout(now));
        if self.pipe.failure().is_some() && self.end.is_none() && !self.pause.is_mutual() {
            Some(now)
        } else {
            deadline
        }
    }

    pub(crate) fn bulk_written(&self) -> u64 {
        self.bulk_written
    }

    /// Whether nothing is left to do or to time, if that was so at that count of bulk bytes.
    pub(crate) fn is_settled_since(&self, bulk_written: u64) -> bool {
        self.is_clear && self.bulk_written == bulk_written
    }

    /// A number that changes while output gets anywhere.
    pub(crate) fn output_mark(&self, endpoint: &Endpoint) -> u64 {
        self.bulk_written + self.outbound.requests + self.tickets.departed + endpoint.counters.sent
    }

    /// Whether the link needs its pin on a region to stay.
    pub(crate) fn relies_on(&self, region: MemHandle) -> bool {
        self.outbound.payload.regions.contains(&region)
            || self.inbound.target.regions.contains(&region)
            || self.pipe.relies_on(region)
    }

    /// Releases the pin on one region or on all, and stops touching what is no longer allowed.
    pub(crate) fn unpin(
        &mut self,
        endpoint: &mut Endpoint,
        region: Option<MemHandle>,
        change: impl FnOnce(&mut Endpoint),
    ) {
        if self.outbound.is_writing()
            && region.is_none_or(|region| self.outbound.payload.regions.contains(&region))
        {
            self.outbound.spill();
        }
        self.pipe.revoke(region);
        change(endpoint);
        self.recheck_arrival(endpoint);
    }

    /// Ends the link. Its started descriptors finish, and the send queue is flushed.
    pub(crate) fn close(
        mut self,
        endpoint: &mut Endpoint,
        end: End,
        timeout: DrainTimeout,
    ) -> Linger {
        let last = match (end, self.inbound.refused) {
            (End::Closed | End::BrokenHere, Some((request, fault))) => Some(Header {
                number: request.into(),
                region: Status::new(Operation::Send, Some(fault)).0.into(),
                ..Header::new(kind::BREAK)
            }),
            (End::BrokenHere, None) => Some(self.inbound.report(kind::BREAK)),
            (End::Closed, None) => Some(self.inbound.report(kind::CLOSE)),
            _ => None,
        };
        // A frame that a disconnect gave up on is never finished, so nothing can follow it.
        let last = last
            .filter(|_| self.has_pipe() && (end == End::BrokenHere || !self.outbound.is_writing()));
        match last {
            Some(_) => self.outbound.spill(),
            None => self.outbound.payload.clear(),
        }
        self.pipe.revoke(None);
        if self.peer_ended.is_some() {
            self.cut_arrival(endpoint);
        }
        self.tickets.abandon(endpoint, matches!(end, End::Lost(_)));
        let pipe =
            if matches!(end, End::Lost(_)) { AnyPipe::Other(Box::new(Gap)) } else { self.pipe };
        Linger { pipe, rest: (self.outbound.payload.cursor, self.outbound.spill), last, timeout }
    }

    /// Ends the link without touching any descriptor or buffer.
    pub(crate) fn abandon(mut self, endpoint: &mut Endpoint) -> Linger {
        (endpoint.send, endpoint.recv) = Default::default();
        self.inbound.arrival = None;
        self.close(endpoint, End::Closed, DrainTimeout::new())
    }
}
