//! One connection's order, acknowledgements and credits. It does no I/O.
//!
//! A provider's completion does not show that a message would outlive its sender, and word of a
//! peer's death comes by another path than its last messages. So a message has departed only once
//! the peer has acknowledged it.

use std::collections::VecDeque;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How many messages may be on their way, or wait at the receiver.
pub(super) const WINDOW: u64 = 32;

/// It starts each message. One that has nothing else only reports, and has no number.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    /// The receiver's name for the connection. It is random, and travels first in the handshake.
    pub(super) connection: U64,
    number: U64,
    /// How many of the receiver's own messages have come without a gap, and how many have been taken.
    arrived: U64,
    taken: U64,
}

/// The peer has broken the rules of the window.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Malformed;

#[derive(Clone, Copy, Default)]
struct Counts {
    arrived: u64,
    taken: u64,
}

pub(super) struct Window<M> {
    sent: u64,
    /// The peer's last word on our messages.
    ours: Counts,
    /// The peer's messages, and our last word on them.
    theirs: Counts,
    reported: Counts,
    /// The first is the next to be taken.
    inbox: VecDeque<Option<M>>,
}

impl<M> Window<M> {
    pub(super) fn new() -> Self {
        let zero = Counts::default();
        Self { sent: 0, ours: zero, theirs: zero, reported: zero, inbox: VecDeque::new() }
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.ours.arrived
    }

    /// How many more messages may be sent.
    pub(super) fn credits(&self) -> u64 {
        self.ours.taken + WINDOW - self.sent
    }

    pub(super) fn has_input(&self) -> bool {
        self.theirs.arrived != self.theirs.taken
    }

    pub(super) fn owes_acknowledgement(&self) -> bool {
        self.theirs.arrived != self.reported.arrived
    }

    /// With half a window returned at a time, the peer need not stop.
    pub(super) fn owes_credits(&self) -> bool {
        self.theirs.taken - self.reported.taken >= WINDOW / 2
    }

    /// For the next message.
    pub(super) fn header(&self, connection: u64) -> Header {
        let Counts { arrived, taken } = self.theirs;
        let [connection, number, arrived, taken] =
            [connection, self.sent, arrived, taken].map(U64::new);
        Header { connection, number, arrived, taken }
    }

    /// The provider has taken a message with that header.
    pub(super) fn on_sent(&mut self, has_data: bool) {
        self.sent += u64::from(has_data);
        self.reported = self.theirs;
    }

    /// Reports pass each other too, so an older one changes nothing.
    pub(super) fn on_report(&mut self, header: &Header) -> Result<(), Malformed> {
        let (arrived, taken) = (header.arrived.get(), header.taken.get());
        if arrived > self.sent || taken > arrived {
            return Err(Malformed);
        }
        self.ours =
            Counts { arrived: self.ours.arrived.max(arrived), taken: self.ours.taken.max(taken) };
        Ok(())
    }

    /// A peer that hangs up may have read more than it has acknowledged. So all messages count that
    /// have left, as on TCP.
    pub(super) fn on_hang_up(&mut self) {
        self.ours.arrived = self.sent;
    }

    /// Gives the message back if the peer had no credit for it, or has used its number before.
    pub(super) fn on_message(&mut self, header: &Header, message: M) -> Result<(), M> {
        let number = header.number.get();
        if !(self.theirs.arrived..self.reported.taken + WINDOW).contains(&number) {
            return Err(message);
        }
        let place = (number - self.theirs.taken) as usize;
        if place >= self.inbox.len() {
            self.inbox.resize_with(place + 1, || None);
        }
        if self.inbox[place].is_some() {
            return Err(message);
        }
        self.inbox[place] = Some(message);
        while let Some(Some(_)) = self.inbox.get((self.theirs.arrived - self.theirs.taken) as usize)
        {
            self.theirs.arrived += 1;
        }
        Ok(())
    }

    /// The next message in order.
    pub(super) fn take(&mut self) -> Option<M> {
        if !self.has_input() {
            return None;
        }
        self.theirs.taken += 1;
        self.inbox.pop_front()?
    }

    pub(super) fn into_messages(self) -> impl Iterator<Item = M> {
        self.inbox.into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(window: &mut Window<u64>) -> Header {
        let header = window.header(0);
        window.on_sent(true);
        header
    }

    #[test]
    fn a_window_that_comes_backwards_is_taken_in_order_and_returns_its_credits() {
        let (mut sender, mut receiver) = (Window::new(), Window::new());
        let headers: Vec<_> = (0..WINDOW).map(|_| send(&mut sender)).collect();
        assert_eq!(sender.credits(), 0);
        for header in headers.iter().rev() {
            assert!(!receiver.owes_acknowledgement() && receiver.take().is_none());
            receiver.on_message(header, header.number.get()).unwrap();
        }
        let earlier_report = receiver.header(0);
        for number in 0..WINDOW {
            assert_eq!(receiver.owes_credits(), number >= WINDOW / 2);
            assert_eq!(receiver.take(), Some(number));
        }
        for report in [receiver.header(0), earlier_report] {
            sender.on_report(&report).unwrap();
            assert_eq!((sender.acknowledged(), sender.credits()), (WINDOW, WINDOW));
        }
    }

    #[test]
    fn a_peer_that_breaks_the_rules_is_refused() {
        let (mut sender, mut receiver) = (Window::new(), Window::new());
        let [first, _, third] = [(); 3].map(|()| send(&mut sender));
        for header in [first, third] {
            assert_eq!(receiver.on_message(&header, 1), Ok(()));
            assert_eq!(receiver.on_message(&header, 2), Err(2));
        }
        for number in [WINDOW, u64::MAX] {
            assert_eq!(receiver.on_message(&Header { number: number.into(), ..first }, 3), Err(3));
        }
        assert_eq!(sender.on_report(&Header { arrived: 4.into(), ..first }), Err(Malformed));
        assert_eq!(sender.on_report(&Header { taken: 1.into(), ..first }), Err(Malformed));
    }
}
