//! Numbered, checked messages in both directions, with some always in flight.

use std::time::{Duration, Instant};

use vipl::{Descriptor, ErrorKind, Nic, Vi};
use vipl_tests::{PATIENCE, pattern};

const WINDOW: u32 = 6;
const LONGEST: usize = 400_000;

fn message(number: u32) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(number.into());
    let limit = if rng.u8(..8) == 0 { LONGEST } else { 200 };
    pattern(number.into(), rng.usize(..limit))
}

/// One end of it. Both ends send `total` messages.
pub struct Traffic<'a> {
    nic: &'a Nic,
    vi: &'a Vi,
    total: u32,
    posted: u32,
    sent: u32,
    received: u32,
}

impl<'a> Traffic<'a> {
    pub fn new(nic: &'a Nic, vi: &'a Vi, total: u32) -> Self {
        // Fewer than the window, so that some messages are held for want of a receive.
        (0..WINDOW / 2).for_each(|_| vi.post_recv(nic.buffer(LONGEST).unwrap()).unwrap());
        Self { nic, vi, total, posted: 0, sent: 0, received: 0 }
    }

    fn fill_window(&mut self) {
        while let Some(sent) = self.vi.poll_send() {
            assert_eq!(sent.status(), Ok(()), "send {}", self.sent);
            self.sent += 1;
        }
        while self.posted < self.total.min(self.sent + WINDOW) {
            let buffer = self.nic.buffer_from(&message(self.posted)).unwrap();
            self.vi.post_send(Descriptor::new(buffer).immediate(self.posted)).unwrap();
            self.posted += 1;
        }
    }

    /// Carries on until that many have gone each way.
    pub fn advance_to(&mut self, count: u32) {
        let deadline = Instant::now() + PATIENCE;
        self.fill_window();
        while self.sent.min(self.received) < count {
            let (sent, received) = (self.sent, self.received);
            assert!(Instant::now() < deadline, "stuck at {sent} sent and {received} received");
            if received == self.total {
                self.vi.wait_send(PATIENCE).unwrap().check().unwrap();
                self.sent += 1;
            } else {
                self.receive();
            }
            self.fill_window();
        }
    }

    fn receive(&mut self) {
        match self.vi.wait_recv(Duration::from_millis(1)) {
            Ok(arrived) => {
                assert_eq!((arrived.status(), arrived.immediate()), (Ok(()), Some(self.received)));
                assert!(arrived.data() == message(self.received), "message {}", self.received);
                self.vi.post_recv(arrived.into_buffer()).unwrap();
                self.received += 1;
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Timeout),
        }
    }

    /// Like `advance_to`, for both sides together. It leaves the next messages in flight.
    pub fn exchange(&mut self, peer: &vipl_tests::Peer, count: u32) {
        let total = std::mem::replace(&mut self.total, count);
        self.advance_to(count);
        peer.meet();
        self.total = total;
        self.fill_window();
    }

    /// Carries on to the end, and checks that nothing more comes.
    pub fn finish(mut self, peer: &vipl_tests::Peer) {
        self.advance_to(self.total);
        peer.meet();
        assert!(self.vi.poll_recv().is_none() && self.vi.poll_send().is_none());
        peer.meet();
    }
}
