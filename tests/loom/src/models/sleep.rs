//! Whoever arms, looks once more and sleeps is woken. loom reports a lost wake-up as a deadlock.

use std::sync::Arc;

use loom::sync::{Condvar, Mutex};
use loom::thread;

use super::{DOORBELLS, ends, records};
use crate::doorbell::{Doorbell, INPUT, ONE_SIDED, ROOM};
use crate::os::mapping::Mapping;

/// The producer's and the consumer's.
fn doorbells(memory: &Arc<Mapping>) -> (Doorbell, Doorbell) {
    (
        Doorbell::new(memory, DOORBELLS[0], DOORBELLS[1]),
        Doorbell::new(memory, DOORBELLS[1], DOORBELLS[0]),
    )
}

/// Stands for the socket that wakes a side.
#[derive(Default)]
struct Socket {
    is_readable: Mutex<bool>,
    changed: Condvar,
}

impl Socket {
    fn signal(&self, bell: &Doorbell, reasons: u8) {
        if bell.must_ring(reasons).is_some() {
            *self.is_readable.lock().unwrap() = true;
            self.changed.notify_one();
        }
    }

    /// Sleeps until `look` succeeds.
    fn wait(&self, bell: &Doorbell, reasons: u8, mut look: impl FnMut() -> bool) {
        loop {
            bell.arm(reasons);
            if look() {
                return;
            }
            let mut is_readable = self.is_readable.lock().unwrap();
            while !std::mem::take(&mut *is_readable) {
                is_readable = self.changed.wait(is_readable).unwrap();
            }
        }
    }
}

/// The consumer is polling at first, and so is armed for one-sided work alone.
fn consumer_is_woken(count: usize, reasons: u8) {
    let (mut producer, mut consumer) = ends(records(&vec![1; count]));
    let (producers, consumers) = doorbells(&consumer.memory);
    let socket = Arc::<Socket>::default();
    let far_end = socket.clone();
    consumers.arm(ONE_SIDED);
    thread::spawn(move || {
        while producer.send() {
            far_end.signal(&producers, reasons);
        }
    });
    for _ in 0..count {
        socket.wait(&consumers, INPUT, || consumer.receive().is_some());
    }
}

#[test]
fn input_wakes_the_consumer_each_time() {
    loom::model(|| consumer_is_woken(2, INPUT));
}

#[test]
fn a_ring_for_the_old_reason_does_not_swallow_the_new_one() {
    loom::model(|| consumer_is_woken(2, INPUT | ONE_SIDED));
}

#[test]
fn room_wakes_the_producer() {
    loom::model(|| {
        let (mut producer, mut consumer) = ends(records(&[2; 5]));
        while producer.send() {}
        let (producers, consumers) = doorbells(&consumer.memory);
        let socket = Arc::<Socket>::default();
        let far_end = socket.clone();
        thread::spawn(move || {
            for _ in 0..2 {
                if consumer.receive() == Some(true) {
                    far_end.signal(&consumers, ROOM);
                }
            }
        });
        socket.wait(&producers, INPUT | ROOM, || producer.send());
    });
}
