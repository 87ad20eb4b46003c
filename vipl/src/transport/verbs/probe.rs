//! Shows that a path works before a connection is accepted on it.
//!
//! The acceptor sends a short message and one that fills a packet, by the pipe's own means. The
//! requester sends both back, and the acceptor compares the bytes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::messages::Messages;
use crate::os::park::Deadline;
use crate::os::span::Span;

/// Long enough for the device to send a packet four times, and short enough for a connect timeout.
const FOR_THE_DEVICE: Duration = Duration::from_secs(2);

/// The requester has been reached, and may only be slow.
const FOR_THE_PEER: Duration = Duration::from_secs(4);

const SHORT: usize = 8;

const UNREACHABLE: &str = "the queue pair cannot reach its peer; check that both ports are on one \
                           fabric and partition, and that UDP port 4791 is open for RoCE";

/// What is known of a path.
pub(crate) enum Probed {
    /// Ask again when the attempt's token is reported, or at that time.
    Pending(Deadline),
    Works,
    Fails(String),
}

/// How far a probe has come. Each phase has its own timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ProbePhase {
    /// Without a shared buffer, the long message would go in pieces.
    AwaitBuffer,
    Sending,
    /// All that was sent has been acknowledged.
    Sent,
    Returning,
}

/// Messages that wait for credit.
#[derive(Default)]
struct Backlog(VecDeque<Vec<u8>>);

impl Backlog {
    fn send(&mut self, messages: &mut Messages) {
        while let Some(next) = self.0.front_mut()
            && let Some(room) = messages.room(1, next.len())
        {
            // SAFETY: the pipe has lent the room.
            let count = unsafe { room.copy_from(Span::of(next)) };
            messages.fill(count);
            messages.flush();
            next.drain(..count);
            if next.is_empty() {
                self.0.pop_front();
            }
        }
    }
}

/// The requester's part.
pub(super) struct Echo {
    backlog: Backlog,
    /// What comes after these bytes is the connection's.
    missing: usize,
}

impl Echo {
    pub(super) fn new(packet: usize) -> Self {
        Self { backlog: Backlog::default(), missing: SHORT + packet }
    }

    pub(super) fn advance(&mut self, messages: &mut Messages) -> Probed {
        while self.missing != 0
            && let Some(bytes) = take_message(messages)
        {
            self.missing = self.missing.saturating_sub(bytes.len());
            self.backlog.0.push_back(bytes);
        }
        self.backlog.send(messages);
        match messages.failure {
            Some(_) => Probed::Fails(UNREACHABLE.into()),
            None if self.missing == 0 && self.backlog.0.is_empty() => Probed::Works,
            None => Probed::Pending(None),
        }
    }
}

fn take_message(messages: &mut Messages) -> Option<Vec<u8>> {
    let input = messages.input()?;
    let mut bytes = vec![0; input.len];
    // SAFETY: the device is done with the buffer.
    messages.advance(unsafe { Span::of_mut(&mut bytes).copy_from(input) });
    Some(bytes)
}

/// The acceptor's part.
pub(super) struct Probe {
    backlog: Backlog,
    expected: Vec<u8>,
    returned: Vec<u8>,
    phase: (ProbePhase, Instant),
}

impl Probe {
    /// `seed` keeps what an earlier probe left in a buffer from passing for this one.
    pub(super) fn new(packet: usize, seed: u32, now: Instant) -> Self {
        let byte = |index: u32| (seed.wrapping_add(index).wrapping_mul(0x9e37_79b1) >> 24) as u8;
        let expected: Vec<_> = (0..(SHORT + packet) as u32).map(byte).collect();
        let backlog = Backlog([expected[..SHORT].into(), expected[SHORT..].into()].into());
        Self { backlog, expected, returned: Vec::new(), phase: (ProbePhase::AwaitBuffer, now) }
    }

    /// An overdue probe fails only if `can_give_up`. Otherwise, waiting loses nothing.
    pub(super) fn advance(
        &mut self,
        messages: &mut Messages,
        now: Instant,
        can_give_up: bool,
    ) -> Probed {
        let (phase, since) = self.phase;
        if phase == ProbePhase::AwaitBuffer
            && !messages.has_large_buffer()
            && now < since + FOR_THE_DEVICE
        {
            return Probed::Pending(Some(now + Duration::from_millis(1)));
        }
        self.backlog.send(messages);
        while self.returned.len() < self.expected.len()
            && let Some(bytes) = take_message(messages)
        {
            self.returned.extend(bytes);
        }
        let is_sent = self.backlog.0.is_empty() && messages.is_idle();
        let next = match (is_sent, self.returned.is_empty()) {
            _ if !self.expected.starts_with(&self.returned) => {
                return Probed::Fails("the bytes of a test message were changed on their way; check the RDMA device's driver and firmware".into());
            }
            (true, _) if self.returned == self.expected => return Probed::Works,
            (false, _) => ProbePhase::Sending,
            (true, true) => ProbePhase::Sent,
            (true, false) => ProbePhase::Returning,
        };
        if next != phase {
            self.phase = (next, now);
        }
        let limit =
            self.phase.1 + if next == ProbePhase::Sent { FOR_THE_PEER } else { FOR_THE_DEVICE };
        match messages.failure {
            None if now < limit => Probed::Pending(Some(limit)),
            None if !can_give_up => Probed::Pending(None),
            _ => Probed::Fails(self.diagnosis(next, messages)),
        }
    }

    fn diagnosis(&self, phase: ProbePhase, messages: &Messages) -> String {
        match phase {
            ProbePhase::Sent => {
                "a test message reached the peer and did not come back; see its log".into()
            }
            _ if messages.completed() == 0 && self.returned.is_empty() => UNREACHABLE.into(),
            _ => format!(
                "a short packet gets through and one of {} bytes does not; give every port and switch on the path the same MTU",
                self.expected.len() - SHORT
            ),
        }
    }
}
