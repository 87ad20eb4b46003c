//! Requests that cannot take effect yet, as the first of them has found no receive.
//!
//! Such a request first stays in the pipe, which costs nothing. Once we need what may lie behind
//! it, it and the requests after it move to the unexpected queue, which the window bounds.

use std::collections::VecDeque;
use std::time::Instant;

use super::endpoint::{Endpoint, Leniency};
use super::flow::WINDOW;
use super::frame::{Header, Malformed, kind};
use crate::heuristic::Heuristic;
use crate::os::heap;
use crate::os::park::Deadline;

/// After this many polls, the program is not about to post its receive.
const POLLS_BEFORE_QUEUEING: u32 = 64;

/// The wait of a message whose receiver is not ready (RNR, as verbs has it).
#[derive(Clone, Copy, Debug, Default)]
enum RnrWait {
    #[default]
    None,
    /// The clock is read by `handle_timeout`, and not on the data path.
    Since(Option<Instant>),
    /// Until a receive is posted, no message waits again.
    Expired,
}

#[derive(Debug, Default)]
pub(super) struct Unexpected {
    queue: VecDeque<(Header, Vec<u8>)>,
    /// How much of the window the queue holds, with any request that is still arriving for it.
    cost: u32,
    wait: RnrWait,
    /// The length that the request which waits needs of its receive.
    waiting_len: usize,
    polls: u32,
}

impl Unexpected {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether a message is waiting for a receive, here or in the pipe.
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.wait, RnrWait::Since(_))
    }

    pub(super) fn waiting_len(&self) -> Option<usize> {
        if self.is_waiting() { Some(self.waiting_len) } else { None }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.is_empty() && matches!(self.wait, RnrWait::None)
    }

    #[inline]
    pub(super) fn on_receive_found(&mut self) {
        (self.wait, self.polls) = (RnrWait::None, 0);
    }

    /// Whether a request has to wait. If not, it takes effect or fails now.
    #[inline]
    pub(super) fn must_wait(&mut self, endpoint: &mut Endpoint, request: &Header) -> bool {
        if !request.needs_receive() {
            return false;
        }
        if endpoint.next_receive().is_some() {
            self.on_receive_found();
        } else if matches!(self.wait, RnrWait::None)
            && (endpoint.attributes.flow_control || !endpoint.is_strict())
        {
            self.wait = RnrWait::Since(None);
        }
        self.waiting_len = if request.kind == kind::SEND { request.len() } else { 0 };
        self.is_waiting()
    }

    /// Counts a poll that finds a request waiting, and says whether that has gone on too long.
    pub(super) fn is_overdue(&mut self) -> bool {
        self.polls = self.polls.saturating_add(1);
        self.polls > POLLS_BEFORE_QUEUEING || !Heuristic::WaitingInPipe.is_on()
    }

    /// Room for the payload of a request that will then be pushed. `None` if memory is short.
    pub(super) fn reserve(&mut self, request: &Header) -> Result<Option<Vec<u8>>, Malformed> {
        if self.cost >= WINDOW {
            return Err(Malformed);
        }
        let room =
            heap::reserve(&mut self.queue).and_then(|()| heap::zeroed(request.payload_len()));
        let Ok(payload) = room else { return Ok(None) };
        self.cost += request.cost();
        Ok(Some(payload))
    }

    pub(super) fn push(&mut self, request: Header, payload: Vec<u8>) {
        self.queue.push_back((request, payload));
    }

    pub(super) fn front(&self) -> Option<Header> {
        self.queue.front().map(|&(request, _)| request)
    }

    /// Gives the payload of `front`.
    pub(super) fn pop(&mut self) -> Vec<u8> {
        let (request, payload) = self.queue.pop_front().expect("there is a front");
        self.cost -= request.cost();
        if self.queue.is_empty() {
            self.queue = VecDeque::new();
        }
        payload
    }

    /// The time that has passed so far does not count against the message.
    pub(super) fn restart_wait(&mut self) {
        if self.is_waiting() {
            self.wait = RnrWait::Since(None);
        }
    }

    /// Times the wait for a receive.
    pub(super) fn handle_timeout(&mut self, endpoint: &Endpoint, now: Instant) -> Deadline {
        let (RnrWait::Since(since), Leniency::Lenient { rnr_timeout }, false) =
            (&mut self.wait, endpoint.leniency, endpoint.attributes.flow_control)
        else {
            return None;
        };
        let limit = since.get_or_insert(now).checked_add(rnr_timeout)?;
        if now >= limit {
            self.wait = RnrWait::Expired;
        }
        Some(limit)
    }
}
