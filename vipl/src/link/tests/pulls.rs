//! A send from a memory file, whose payload the receiver pulls. Here each step comes in a fixed order.

use super::*;
use crate::os::mapping::{Mapping, memory_file};

/// One poll pulls only a part of it.
const BYTES: usize = 3 << 19;

/// A region of a host's that is a memory file.
struct File {
    mapping: Mapping,
    region: MemHandle,
}

impl File {
    fn new() -> Self {
        let file = memory_file(c"vipl-test", BYTES).unwrap();
        let mapping = Mapping::new(&file, BYTES).unwrap();
        let region = register(mapping.span(), Backing::File(Arc::new(file)));
        Self { mapping, region }
    }

    fn fill(&self, byte: u8) {
        // SAFETY: the memory is ours.
        unsafe { self.mapping.span().pointer().write_bytes(byte, BYTES) };
    }

    fn count(&self, byte: u8) -> usize {
        // SAFETY: the memory is ours, and this is the only thread.
        let bytes = unsafe { std::slice::from_raw_parts(self.mapping.span().pointer(), BYTES) };
        bytes.chunks(4096).filter(|&page| page == [byte; 4096]).count() * 4096
    }

    fn post(&self, host: &mut Host, queue: WorkQueue) {
        let (address, length) = (self.mapping.span().address as u64, BYTES as u32);
        let head = ControlSegment { length, ..Default::default() };
        host.post(queue, head, &[Segment { address, region: self.region, length }]);
    }
}

/// Both have posted, for a message of ones. The receiver polls, and has been sent the file.
fn start(is_file_mapped: bool) -> ([Host; 2], [File; 2]) {
    let attributes = ViAttributes { max_transfer_size: BYTES, ..Default::default() };
    let (mut hosts, files) = (pair(attributes, Leniency::Strict, None), [File::new(), File::new()]);
    hosts[1].link.pipe().unwrap().disarm();
    for byte in [9, 1] {
        settle(&mut hosts);
        let [sender, receiver] = &mut hosts;
        sender.endpoint.send.pop();
        receiver.endpoint.recv.pop();
        if is_file_mapped {
            receiver.link.pipe().unwrap().on_event();
        }
        files[0].fill(byte);
        files[1].post(receiver, WorkQueue::Recv);
        files[0].post(sender, WorkQueue::Send);
    }
    (hosts, files)
}

fn has_succeeded(host: &mut Host, queue: WorkQueue) -> bool {
    host.endpoint.queue(queue).pop().is_some_and(|done| done.status.is_ok())
}

/// The bulk ring is shorter than the message.
#[test]
fn the_message_arrives_with_no_work_of_the_senders() {
    let ([mut sender, mut receiver], files) = start(true);
    while receiver.poll(ReadLimit::Drain) {}
    assert!(has_succeeded(&mut receiver, WorkQueue::Recv) && files[1].count(1) == BYTES);
    sender.poll(ReadLimit::Drain);
    assert!(has_succeeded(&mut sender, WorkQueue::Send));
}

#[test]
fn a_receiver_without_the_file_gets_the_message_through_the_ring() {
    let (mut hosts, files) = start(false);
    while hosts[1].poll(ReadLimit::Drain) {}
    assert_eq!(files[1].count(1), 0);
    settle(&mut hosts);
    assert!(has_succeeded(&mut hosts[1], WorkQueue::Recv) && files[1].count(1) == BYTES);
    assert!(has_succeeded(&mut hosts[0], WorkQueue::Send));
}

#[test]
fn the_rest_goes_through_the_ring_once_the_region_is_taken_away() {
    let (mut hosts, files) = start(true);
    let [sender, receiver] = &mut hosts;
    receiver.poll(ReadLimit::Drain);
    assert!((1..BYTES).contains(&files[1].count(1)));
    let region = files[0].region;
    sender.link.unpin(&mut sender.endpoint, Some(region), |endpoint| endpoint.pins.release(region));
    files[0].fill(2);
    receiver.poll(ReadLimit::Drain);
    assert_eq!(files[1].count(2), 0);
    settle(&mut hosts);
    assert!(has_succeeded(&mut hosts[1], WorkQueue::Recv) && files[1].count(1) == BYTES);
    assert!(has_succeeded(&mut hosts[0], WorkQueue::Send));
}

#[test]
fn the_send_succeeds_if_the_receiver_disconnects_before_the_sender_looks() {
    let ([mut sender, mut receiver], _files) = start(true);
    while receiver.poll(ReadLimit::Drain) {}
    let close = receiver.link.flow.last_frame(kind::CLOSE);
    assert!(close.put_with(&mut **receiver.link.pipe().unwrap(), &[]));
    sender.poll(ReadLimit::Drain);
    assert_eq!(sender.link.end(), Some(End::Closed));
    assert!(has_succeeded(&mut sender, WorkQueue::Send));
}

/// A peer that disconnects during its pause brings its last frames on the next pipe.
#[test]
fn a_half_written_frame_does_not_end_a_link_whose_peer_pauses_and_hangs_up() {
    let ([mut sender, mut receiver], _files) = start(false);
    receiver.link.pause(Duration::from_secs(60));
    receiver.link.give_output(&mut receiver.endpoint);
    sender.poll(ReadLimit::Drain);
    assert!(sender.link.sender.is_writing() && sender.link.has_pipe());
    // These sockets carry datagrams, and an empty one reads like a hang-up.
    receiver.link.pipe().unwrap().socket().unwrap().send(&[]).unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while let Some(pipe) = sender.link.pipe() {
        assert!(Instant::now() < deadline, "the hang-up was never noticed");
        pipe.on_event();
        sender.poll(ReadLimit::Drain);
    }
    assert!(sender.link.absence().is_some() && sender.link.end().is_none());
    assert_eq!(sender.endpoint.send.unfinished(), 1);
}
