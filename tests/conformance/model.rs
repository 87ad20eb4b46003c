//! Random sequences of calls, held against a small model of a VI. `TEST_VIPL_SEED` picks them.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::connecting::request_peer;
use vipl_tests::ffi::*;

suite! {
    ALL => [random_calls_follow_the_model];
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Post(Queue),
    PostBadSend,
    Done(Queue),
    Connect,
    AskNobody,
    Disconnect,
    PeerSends,
    PeerDisconnects,
    Resize,
    Destroy,
}

const STEPS: [Step; 16] = {
    use Step::*;
    [
        Post(Send),
        Post(Recv),
        Post(Recv),
        PostBadSend,
        Done(Send),
        Done(Send),
        Done(Recv),
        Done(Recv),
        Connect,
        Connect,
        AskNobody,
        Disconnect,
        PeerSends,
        PeerDisconnects,
        Resize,
        Destroy,
    ]
};

/// What the second process does when told.
#[derive(Clone, Copy)]
enum Order {
    Accept,
    Send,
    Disconnect,
    Leave,
}

fn obey(peer: &Peer, level: u16) {
    let nic = Nic::beside(peer);
    let mut vi = nic.vi(level);
    loop {
        match [Order::Accept, Order::Send, Order::Disconnect, Order::Leave][peer.hear() as usize] {
            Order::Accept => {
                vi.destroy();
                vi = nic.vi(level);
                (0..64).for_each(|_| _ = vi.post(Recv, nic.descriptor(0, &[])));
                nic.accept(vi);
            }
            Order::Send => _ = vi.expect(Send, vi.post(Send, nic.descriptor(0, &[])), SENT),
            Order::Disconnect => vi.disconnect(),
            Order::Leave => return,
        }
        peer.meet();
    }
}

struct Model<'a> {
    nic: &'a Nic,
    peer: &'a Peer,
    level: u16,
    vi: Vi,
    state: VIP_VI_STATE,
    /// Each descriptor, with its status, which is 0 until it finishes.
    queues: [VecDeque<(Desc, u32)>; 2],
}

impl Model<'_> {
    fn order(&self, order: Order, meanwhile: impl FnOnce()) {
        self.peer.tell(order as u64);
        meanwhile();
        self.peer.meet();
    }

    fn enter(&mut self, state: VIP_VI_STATE) {
        self.state = state;
        let waiting = self.queues[Recv as usize].iter_mut().filter(|(_, status)| *status == 0);
        waiting.for_each(|(_, status)| *status = RECEIVED | FLUSHED);
    }

    fn post(&mut self, queue: Queue, segments: &[Segment], status: u32) {
        let descriptor = self.vi.post(queue, self.nic.descriptor(0, segments));
        self.queues[queue as usize].push_back((descriptor, status));
    }

    fn take(&mut self, step: Step) -> Result<(), TestCaseError> {
        let (nic, vi, state) = (self.nic, self.vi, self.state);
        let (is_idle, is_connected) = (state == VIP_STATE_IDLE, state == VIP_STATE_CONNECTED);
        match step {
            Step::Post(Send) => {
                self.post(Send, &[], if is_connected { SENT } else { SENT | FLUSHED })
            }
            Step::Post(Recv) => {
                self.post(Recv, &[], if state == VIP_STATE_ERROR { RECEIVED | FLUSHED } else { 0 })
            }
            Step::PostBadSend => {
                let fault = if is_connected { VIP_STATUS_PROTECTION_ERROR } else { FLUSHED };
                self.post(Send, &[Segment { address: 4096, len: 1, handle: 0 }], SENT | fault);
                if is_connected && self.level != UNRELIABLE {
                    self.enter(VIP_STATE_ERROR);
                }
            }
            Step::Done(queue) => {
                let expected = match self.queues[queue as usize].front() {
                    None => (VIP_DESCRIPTOR_ERROR, null_mut()),
                    Some((_, 0)) => (VIP_NOT_DONE, null_mut()),
                    Some((head, SENT | RECEIVED)) => (VIP_SUCCESS, head.pointer),
                    Some((head, _)) => (VIP_DESCRIPTOR_ERROR, head.pointer),
                };
                prop_assert_eq!(vi.done(queue), expected);
                if !expected.1.is_null() {
                    self.queues[queue as usize].pop_front();
                }
            }
            Step::Connect if is_idle => {
                self.order(Order::Accept, || nic.connect(vi));
                self.state = VIP_STATE_CONNECTED;
            }
            Step::AskNobody if is_idle => {
                request_peer(nic, vi, ["a", "nobody"], VIP_INFINITE);
                self.state = VIP_STATE_CONNECT_PENDING;
            }
            Step::Connect | Step::AskNobody => {
                prop_assert_eq!(nic.ask(vi, b"", b"server").0, VIP_INVALID_STATE)
            }
            Step::Disconnect => {
                vi.disconnect();
                self.enter(VIP_STATE_IDLE);
            }
            Step::PeerSends if is_connected => {
                if let Some((_, status)) =
                    self.queues[Recv as usize].iter_mut().find(|(_, status)| *status == 0)
                {
                    *status = RECEIVED;
                    self.order(Order::Send, || {});
                }
            }
            Step::PeerDisconnects if is_connected => {
                self.order(Order::Disconnect, || {});
                self.enter(VIP_STATE_ERROR);
            }
            Step::PeerSends | Step::PeerDisconnects => {}
            Step::Resize => {
                let mut attributes = VIP_VI_ATTRIBUTES { MaxTransferSize: 1000, ..vi.query().1 };
                let code = call!(VipSetViAttributes(vi.0, &mut attributes));
                prop_assert_eq!(code, if is_idle { VIP_SUCCESS } else { VIP_INVALID_STATE });
                ok!(VipSetViAttributes(vi.0, &mut nic.vi_attributes(self.level)));
            }
            Step::Destroy => {
                let expected = match state {
                    VIP_STATE_CONNECT_PENDING => VIP_ERROR_RESOURCE,
                    VIP_STATE_IDLE if self.queues.iter().all(VecDeque::is_empty) => VIP_SUCCESS,
                    _ => VIP_INVALID_STATE,
                };
                prop_assert_eq!(call!(VipDestroyVi(vi.0)), expected);
                if expected == VIP_SUCCESS {
                    self.vi = nic.vi(self.level);
                }
            }
        }
        self.compare()
    }

    /// Waits for all that the model says will happen, and checks that nothing else has.
    fn compare(&self) -> Result<(), TestCaseError> {
        self.vi.await_state(self.state);
        for &(descriptor, status) in self.queues.iter().flatten() {
            prop_assert_eq!(
                if status == 0 { descriptor.status() } else { descriptor.await_status() },
                status
            );
        }
        prop_assert_eq!(
            self.vi.query().2,
            self.queues.each_ref().map(|queue| VIP_BOOLEAN::from(queue.is_empty()))
        );
        Ok(())
    }
}

fn random_calls_follow_the_model(level: u16) {
    let seed = std::env::var("TEST_VIPL_SEED").map_or(level.into(), |seed| seed.parse().unwrap());
    let config = Config {
        cases: 24,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Config::default()
    };
    two(
        |peer| {
            let nic = &Nic::beside(peer);
            let steps = prop::collection::vec(prop::sample::select(&STEPS[..]), 1..60);
            let result = TestRunner::new(config).run(&steps, |steps| {
                eprintln!("seed {seed}: {steps:?}");
                let mut model = Model {
                    nic,
                    peer,
                    level,
                    vi: nic.vi(level),
                    state: VIP_STATE_IDLE,
                    queues: Default::default(),
                };
                let result = steps.into_iter().try_for_each(|step| model.take(step));
                model.vi.destroy();
                result
            });
            result.unwrap();
            peer.tell(Order::Leave as u64);
        },
        |peer| obey(peer, level),
    );
}
