//! Futures of the safe API are dropped at random while their wake-ups are on the way, and
//! connections end under them. No message and no wake-up may be lost.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};

use fastrand::Rng;
use vipl::{Address, Completion, Cq, Listener, Nic, RecvQueue, Reliability, SendQueue, Vi};
use vipl_tests::{PATIENCE, Peer};

use crate::memory::{LONGEST, TEXT, any_length};
use crate::rounds::{Tally, play_in_two};

static MESSAGES: Tally = Tally::new("messages");
static WOKEN: Tally = Tally::new("wake-ups");
static DROPPED: Tally = Tally::new("dropped futures");
static CUTS: Tally = Tally::new("early endings");

const LANES: usize = 3;
const UNTIL_DONE: usize = usize::MAX;

struct ChannelWaker(Sender<()>);

impl Wake for ChannelWaker {
    fn wake(self: Arc<Self>) {
        // Nobody listens once the future has been dropped.
        let _ = self.0.send(());
    }
}

/// Drops the future straight after poll number `polls`. Each poll has a new waker. The second comes
/// unasked, as when a future moves to another task, and each later one needs the latest waker.
fn drive<T>(polls: usize, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    for count in 1..=polls {
        let (sender, rung) = channel();
        let waker = Waker::from(Arc::new(ChannelWaker(sender)));
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        if !DROPPED.add(count == polls) && count > 1 {
            rung.recv_timeout(PATIENCE).expect("a wake-up was lost");
            WOKEN.add(true);
        }
    }
    None
}

fn finish<T>(future: impl Future<Output = T>) -> T {
    drive(UNTIL_DONE, future).expect("it is never dropped")
}

/// Drops a few futures that have not finished, and stays with the last.
fn fidget<F: Future>(rng: &mut Rng, make: impl Fn() -> F) -> F::Output {
    (0..rng.usize(..4)).find_map(|_| drive(1, make())).unwrap_or_else(|| finish(make()))
}

enum Role {
    Listens(Listener),
    Dials(SocketAddr),
}

/// One connection. Both processes know the whole plan.
struct Lane {
    name: String,
    /// What each end sends.
    messages: [Vec<&'static [u8]>; 2],
    /// The end that disconnects early, and after how many receives.
    cut: Option<(usize, usize)>,
    has_cq: bool,
    rng: Rng,
}

impl Lane {
    fn new(index: usize, rng: &mut Rng) -> Self {
        let count = rng.usize(1..40);
        let mut message = || &TEXT[rng.usize(..LONGEST)..][..any_length(rng)];
        Self {
            name: format!("lane {index}"),
            messages: [(); 2].map(|()| (0..count).map(|_| message()).collect()),
            cut: rng.bool().then(|| (rng.usize(..2), rng.usize(..count))),
            has_cq: rng.bool(),
            rng: rng.fork(),
        }
    }

    fn connect(&self, vi: &Vi, role: Role, rng: &mut Rng) {
        let host = match role {
            Role::Listens(listener) => {
                let request = fidget(rng, || listener.wait_async()).expect("a request");
                return finish(request.accept_async(vi)).expect("an accept");
            }
            Role::Dials(host) => host,
        };
        let address = |name: &str| Address::new(host, name).unwrap();
        for _ in 0..rng.usize(..3) {
            let attempt = drive(1, vi.connect_async(&address("nobody"), None));
            assert!(!matches!(attempt, Some(Ok(_))));
        }
        finish(vi.connect_async(&address(&self.name), PATIENCE)).expect("a connection");
    }

    fn send(&self, me: usize, nic: &Nic, queue: &mut SendQueue, mut rng: Rng) {
        let messages = &self.messages[me];
        for (count, message) in (1..).zip(messages) {
            // The last one stands for all before it.
            let polls = if count == messages.len() || rng.bool() { UNTIL_DONE } else { 1 };
            let sent = drive(polls, queue.send_async(nic.buffer_from(message).unwrap()));
            if let Some(Err(refused)) = sent {
                return assert!(self.cut.is_some(), "{refused}");
            }
        }
    }

    fn receive(&self, me: usize, nic: &Nic, queue: &RecvQueue, cq: &Cq, mut rng: Rng) {
        for (count, message) in self.messages[1 - me].iter().enumerate() {
            queue.post_recv(nic.buffer(message.len()).unwrap()).unwrap();
            if CUTS.add(self.cut == Some((me, count))) {
                let polls = [1, UNTIL_DONE][rng.usize(..2)];
                return drive(polls, queue.disconnect_async()).unwrap_or(Ok(())).unwrap();
            }
            let received = self.next(queue, cq, &mut rng);
            if let Err(fault) = received.status() {
                return assert!(self.cut.is_some_and(|(end, _)| end != me), "{fault:?}");
            }
            assert!(received.data() == *message, "message {count} of {} differs", self.name);
            MESSAGES.add(true);
        }
    }

    fn next(&self, queue: &RecvQueue, cq: &Cq, rng: &mut Rng) -> Completion {
        if !self.has_cq {
            return fidget(rng, || queue.wait_recv_async()).unwrap();
        }
        assert_eq!(fidget(rng, || cq.wait_async()).unwrap().vi, queue.id());
        queue.poll_recv().expect("the CQ has announced it")
    }

    /// Ends by dropping everything, which leaves the teardown to the background.
    fn run(&self, me: usize, nic: &Nic, role: Role) {
        let (mut rng, cq) = (self.rng.clone(), nic.cq().unwrap());
        let builder = nic.vi().reliability(Reliability::Reception).flow_control(true);
        let vi = if self.has_cq { builder.recv_cq(&cq) } else { builder }.create().unwrap();
        self.connect(&vi, role, &mut rng);
        let ((mut sender, receiver), theirs) = (vi.split(), rng.fork());
        std::thread::scope(|scope| {
            scope.spawn(|| self.send(me, nic, &mut sender, theirs));
            self.receive(me, nic, &receiver, &cq, rng);
        });
    }
}

pub fn lose_nothing(seed: u64) {
    play_in_two(seed, &[&MESSAGES, &WOKEN, &DROPPED, &CUTS], round);
}

fn round(mut rng: Rng, peer: &Peer, me: usize) {
    let nic = &Nic::new().unwrap();
    let lanes: [_; LANES] = std::array::from_fn(|index| Lane::new(index, &mut rng));
    peer.tell_host(nic.host());
    let host = peer.hear_host();
    let roles = lanes.each_ref().map(|lane| match me {
        0 => Role::Listens(nic.listen(&lane.name).unwrap()),
        _ => Role::Dials(host),
    });
    peer.meet();
    std::thread::scope(|scope| {
        for (lane, role) in lanes.iter().zip(roles) {
            scope.spawn(move || lane.run(me, nic, role));
        }
    });
}
