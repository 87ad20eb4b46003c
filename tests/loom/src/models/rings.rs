//! Records and bulk bytes arrive whole, once and in order, and no copy races with another.
//!
//! Neither side waits, so that only the ring's own orderings join the two threads.

use std::collections::VecDeque;

use loom::sync::atomic::Ordering::Relaxed;
use loom::thread;

use super::{Consumer, LAYOUT, Producer, Record, ends, records};
use crate::os::span::Cursor;

/// The first `written` records are written and `read` are read beforehand, to reach the case.
fn race_with(
    send: fn(&mut Producer) -> bool,
    receive: fn(&mut Consumer) -> Option<bool>,
    all: VecDeque<Record>,
    written: usize,
    read: usize,
) {
    let (mut producer, mut consumer) = ends(all);
    (0..written).for_each(|_| assert!(producer.send()));
    (0..read).for_each(|_| assert!(receive(&mut consumer).is_some()));
    let producer = thread::spawn(move || {
        send(&mut producer);
        send(&mut producer);
        producer
    });
    for _ in 0..3 {
        receive(&mut consumer);
    }
    let mut producer = producer.join().unwrap();
    while receive(&mut consumer).is_some() | send(&mut producer) {}
    assert!(consumer.expected.is_empty(), "the ring is stuck");
}

fn race(all: VecDeque<Record>, written: usize, read: usize) {
    race_with(Producer::send, Consumer::receive, all, written, read);
}

#[test]
fn records_enter_an_empty_ring() {
    loom::model(|| race(records(&[1, 2]), 0, 0));
}

#[test]
fn a_full_ring_is_reused_only_once_read() {
    loom::model(|| race(records(&[2, 2, 2, 2, 2, 1]), 4, 0));
}

#[test]
fn a_record_skips_the_end_of_the_ring() {
    loom::model(|| race(records(&[2, 2, 2, 1, 2, 1]), 4, 3));
}

#[test]
fn erasing_spares_the_next_lap() {
    loom::model(|| {
        race_with(Producer::send, Consumer::receive_and_erase, records(&[2, 2, 2, 2, 2, 1]), 4, 0);
    });
}

#[test]
fn preparing_spares_what_is_unread() {
    let send = |producer: &mut Producer| {
        let is_sent = producer.send();
        producer.writer.prepare(64).unwrap();
        is_sent
    };
    loom::model(move || race_with(send, Consumer::receive, records(&[1, 2, 2, 2, 1]), 3, 1));
}

#[test]
fn old_payload_never_passes_for_a_record() {
    loom::model(|| {
        // Another ring shows what the second line starts with when a second lap's record is there.
        let (mut producer, mut consumer) = ends(records(&[1; 10]));
        while producer.send() && consumer.receive().is_some() {}
        let forgery = producer.memory.word(LAYOUT.records + 64).load(Relaxed);
        let mut all = records(&[2, 2, 2, 2, 1, 1]);
        all[0].fill(forgery);
        race(all, 4, 4);
    });
}

/// Three writes race with two reads, and then both finish. Each says whether it moved anything.
fn race_bulk(mut write: impl FnMut() -> bool + Send + 'static, mut read: impl FnMut() -> bool) {
    let writer = thread::spawn(move || {
        (0..3).for_each(|_| _ = write());
        write
    });
    (0..2).for_each(|_| _ = read());
    let mut write = writer.join().unwrap();
    while write() | read() {}
}

#[test]
fn bulk_bytes_wrap_around() {
    const CHUNK: usize = 64;
    loom::model(|| {
        let (mut producer, mut consumer) = ends(VecDeque::new());
        let message: Vec<u64> = (1..=LAYOUT.bulk_len / 8 + 8).collect();
        let mut from = Cursor::new(&producer.memory, message.clone());
        let mut into = Cursor::new(&consumer.memory, vec![0; message.len()]);
        let write = move || {
            // SAFETY: the model's cursors touch only the modelled memory.
            unsafe { producer.writer.write_bulk(&mut from, CHUNK) }.unwrap()
        };
        // SAFETY: likewise.
        let read = || unsafe { consumer.reader.read_bulk(&mut into, CHUNK) }.unwrap();
        race_bulk(write, read);
        assert_eq!(into.words, message);
    });
}

#[test]
fn bulk_bytes_that_are_taken_whole_have_all_come_and_stay_until_dropped() {
    const LEN: usize = 64;
    loom::model(|| {
        let (mut producer, mut consumer) = ends(VecDeque::new());
        let message: Vec<u64> = (1..=3 * LEN as u64 / 8).collect();
        let (mut from, mut got) = (Cursor::new(&producer.memory, message.clone()), Vec::new());
        // SAFETY: the model's cursors touch only the modelled memory.
        let write = move || unsafe { producer.writer.write_bulk(&mut from, LEN) }.unwrap();
        let read = || {
            let Some(whole) = consumer.reader.peek_bulk(LEN).unwrap() else { return false };
            got.extend(consumer.memory.read(whole));
            consumer.reader.consume_bulk(LEN);
            true
        };
        race_bulk(write, read);
        assert_eq!(got, message);
    });
}
