//! Two links in one thread. The inline path must give what the general path gives, faults included.

mod pulls;

use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::counters::Counters;
use super::endpoint::{Endpoint, Leniency};
use super::frame::{Header, flag, kind};
use super::{End, Link, Polled, ReadLimit, admit};
use crate::os::fork::Fd;
use crate::os::poller::{Poller, Watched};
use crate::os::socket::Socket;
use crate::os::span::Span;
use crate::transport::shm::{Rings, ShmPipe, Side};
use crate::transport::{AnyPipe, Failure, Flush};
use crate::via::attributes::{Access, MemAttributes, Reliability, ViAttributes, WorkQueue};
use crate::via::descriptor::{ControlSegment, DescriptorAddress, Segment, control};
use crate::via::error::ErrorCode;
use crate::via::handle::Handle;
use crate::via::path::Path;
use crate::via::region::{self, Backing, MemHandle, Region};
use crate::via::status::{Fault, Status};
use crate::via::tables::pins::Pins;

const MAX_TRANSFER: usize = 6000;
const DESCRIPTORS: usize = 64;
const SLOT: usize = 128;
/// The buffers follow the descriptors.
const DATA: usize = DESCRIPTORS * SLOT;
const LEN: usize = DATA + 4 * MAX_TRANSFER;

#[repr(C, align(64))]
struct Memory([u8; LEN]);

struct Host {
    memory: Span,
    region: MemHandle,
    endpoint: Endpoint,
    link: Link,
    posted: usize,
    /// The path that a post or a poll tries first, and how often that did it.
    first: Option<Path>,
    inline_hits: [usize; 2],
}

/// All that a program could see of one end.
#[derive(Debug, PartialEq)]
struct Seen {
    /// Each descriptor's status on the queue, and then its own length, immediate data and status.
    completions: Vec<(Status, [u32; 3])>,
    errors: Vec<ErrorCode>,
    counters: Counters,
    end: Option<End>,
    data: Vec<u8>,
}

fn pair(attributes: ViAttributes, leniency: Leniency, first: Option<Path>) -> [Host; 2] {
    let ((rings, file), poller) = (Rings::create().unwrap(), Poller::new().unwrap());
    let (a, b) = UnixDatagram::pair().unwrap();
    [(a, rings, Side::Acceptor), (b, Rings::open(&file).unwrap(), Side::Requester)].map(
        |(socket, rings, side)| {
            let socket = Fd::open(|| socket.set_nonblocking(true).map(|()| socket.into())).unwrap();
            let socket = Watched::new(Arc::new(Socket::from(socket)), &poller, 1).unwrap();
            let pipe = AnyPipe::Shm(Box::new(ShmPipe::new(rings, socket, side)));
            Host::new(pipe, attributes, leniency, first, side as u8)
        },
    )
}

fn register(span: Span, backing: Backing) -> MemHandle {
    let region = Region {
        nic: Handle::NULL,
        key: 0,
        span,
        attributes: MemAttributes { ptag: Handle::NULL, access: Access::READ_WRITE },
        backing,
        nic_has_several_tags: Default::default(),
        retired: false,
        pinned_by: Default::default(),
    };
    region::insert(region).unwrap()
}

impl Host {
    fn new(
        pipe: AnyPipe,
        attributes: ViAttributes,
        leniency: Leniency,
        first: Option<Path>,
        salt: u8,
    ) -> Self {
        let bytes = std::array::from_fn(|at| (at % 251) as u8 ^ salt);
        let memory = Span::of_mut(&mut Box::leak(Box::new(Memory(bytes))).0);
        let pins = Pins::new(Handle::NULL, Handle::NULL, Handle::NULL);
        let (endpoint, link) = (Endpoint::new(attributes, leniency, pins), Link::new(pipe));
        Self {
            memory,
            region: register(memory, Backing::Stable),
            endpoint,
            link,
            posted: 0,
            first,
            inline_hits: [0; 2],
        }
    }

    fn read(&self, from: Span) -> Vec<u8> {
        let mut bytes = vec![0; from.len];
        assert!(self.memory.contains(from));
        // SAFETY: the memory is ours.
        unsafe { Span::of_mut(&mut bytes).copy_from(from) };
        bytes
    }

    fn segment(&self, offset: usize, length: usize) -> Segment {
        let address = (self.memory.address + DATA + offset) as u64;
        Segment { address, region: self.region, length: length as u32 }
    }

    fn post(&mut self, queue: WorkQueue, head: ControlSegment, segments: &[Segment]) {
        let head = ControlSegment { segment_count: segments.len() as u16, ..head };
        let slot = self.memory.skip(self.posted * SLOT).take(SLOT);
        // SAFETY: the memory is ours.
        unsafe { slot.copy_from(Span::of(&[head.as_bytes(), segments.as_bytes()].concat())) };
        self.posted += 1;
        let (endpoint, link, address) =
            (&mut self.endpoint, &mut self.link, DescriptorAddress(slot.address));
        let admitted =
            admit(&mut endpoint.pins, address, self.region.into(), queue, Path::General).unwrap();
        let path = self.first.filter(|_| queue == WorkQueue::Send);
        if path.is_some_and(|path| link.post_inline(endpoint, admitted, Flush::Now, path)) {
            self.inline_hits[0] += 1;
        } else {
            endpoint.queue(queue).make_room().unwrap();
            endpoint.queue(queue).push_in_room(admitted.0);
            link.push(endpoint, || Flush::Now);
        }
    }

    fn poll(&mut self, read: ReadLimit) -> bool {
        match self.first.map(|path| self.link.poll_inline(&mut self.endpoint, path)) {
            Some(Polled::Received) => self.inline_hits[1] += 1,
            _ => return self.link.progress(&mut self.endpoint, read),
        }
        true
    }

    fn seen(&mut self) -> Seen {
        let mut completions = Vec::new();
        for queue in [WorkQueue::Send, WorkQueue::Recv] {
            while let Some(&done) = self.endpoint.queue(queue).pop() {
                let head =
                    ControlSegment::read_from_bytes(&self.read(done.address.extent(0))).unwrap();
                completions.push((done.status, [head.length, head.immediate, head.status]));
            }
        }
        Seen {
            completions,
            errors: self.endpoint.errors.iter().map(|error| error.code).collect(),
            counters: self.endpoint.counters,
            end: self.link.end(),
            data: self.read(self.memory.skip(DATA)),
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.endpoint.pins.release_all();
        region::remove(self.region);
        // SAFETY: it is the box that `new` leaked, and nothing is pinned in it.
        drop(unsafe { Box::from_raw(self.memory.pointer().cast::<Memory>()) });
    }
}

fn settle(hosts: &mut [Host; 2]) {
    while hosts[0].poll(ReadLimit::Drain) | hosts[1].poll(ReadLimit::Drain) {}
    for host in hosts {
        host.link.handle_timeout(&host.endpoint, Instant::now());
    }
}

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Posts a descriptor that is sound, or now and then has one thing wrong.
fn post_any(random: &mut Random, host: &mut Host, peer: &Host) {
    let queue = random.pick(&[WorkQueue::Send, WorkQueue::Recv]);
    let lengths = [0, 8, 8, 8, 33, 48, 49, 65, 112, 113, 1056, 1057, 4192, 4193, MAX_TRANSFER];
    let length = if queue == WorkQueue::Recv { MAX_TRANSFER } else { random.pick(&lengths) };
    let mut head =
        ControlSegment { length: length as u32, immediate: random.0 as u32, ..Default::default() };
    let mut segments = vec![host.segment(random.below(3 * MAX_TRANSFER), length)];
    match random.below(40) {
        0 => segments[0].region = 0,
        1 => segments[0] = host.segment(4 * MAX_TRANSFER - 10, length),
        2 => segments[0] = host.segment(0, random.pick(&[9, MAX_TRANSFER + 1])),
        3 => head.length += 1,
        4 => head.control = random.pick(&[control::OP_MASK, 0x10]),
        5 => segments.clear(),
        6..10 => {
            segments = vec![host.segment(0, length / 2), host.segment(7000, length - length / 2)]
        }
        _ => {}
    }
    if queue == WorkQueue::Send {
        let operation = random.pick(&[
            0,
            0,
            control::OP_RDMA_WRITE,
            control::OP_RDMA_WRITE,
            control::OP_RDMA_READ,
        ]);
        head.control |= operation | random.pick(&[0, 0, control::IMMEDIATE, control::FENCE]);
        if operation != control::OP_SENDRECV {
            segments.insert(0, peer.segment(random.below(3 * MAX_TRANSFER + 100), 0));
        }
    }
    host.post(queue, head, &segments);
}

fn run(seed: u64, first: Option<Path>, hits: &mut [usize; 2]) -> [Seen; 2] {
    let mut random = Random(seed);
    let reliability =
        random.pick(&[Reliability::Unreliable, Reliability::Delivery, Reliability::Reception]);
    let (access, flow_control) = (Access::READ_WRITE, random.below(4) != 0);
    let attributes =
        ViAttributes { reliability, max_transfer_size: MAX_TRANSFER, access, flow_control };
    let leniency =
        random.pick(&[Leniency::Strict, Leniency::Lenient { rnr_timeout: Duration::MAX }]);
    let mut hosts = pair(attributes, leniency, first);
    for _ in 0..DESCRIPTORS {
        settle(&mut hosts);
        let [a, b] = &mut hosts;
        if random.below(2) == 0 { post_any(&mut random, a, b) } else { post_any(&mut random, b, a) }
    }
    settle(&mut hosts);
    (0..2).for_each(|kind| hits[kind] += hosts[0].inline_hits[kind] + hosts[1].inline_hits[kind]);
    hosts.each_mut().map(Host::seen)
}

#[test]
fn the_inline_path_gives_what_the_general_path_gives() {
    let (mut hits, mut faults) = ([[0; 2]; 3], Vec::new());
    for seed in 0..400 {
        let general = run(seed, None, &mut hits[0]);
        assert!(run(seed, Some(Path::Inline), &mut hits[1]) == general, "seed {seed}");
        assert!(run(seed, Some(Path::General), &mut hits[2]) == general, "seed {seed}");
        faults.extend(general.iter().flat_map(|seen| &seen.completions).map(|done| done.0.fault()));
    }
    assert!(hits[1..].as_flattened().iter().all(|&hits| hits > 300), "{hits:?}");
    for fault in [None, Some(Fault::Format), Some(Fault::Protection), Some(Fault::Length)] {
        assert!(faults.contains(&fault), "{fault:?} never came up");
    }
}

/// The reader is behind by up to a batch, over several laps of the bulk ring. Without the timer, the
/// pages would never be given back.
#[test]
fn a_stream_of_bulk_bytes_takes_the_inline_path_once_its_pages_are_timed() {
    for is_timed in [false, true] {
        let attributes = ViAttributes { max_transfer_size: MAX_TRANSFER, ..Default::default() };
        let mut hosts = pair(attributes, Leniency::Strict, Some(Path::Inline));
        let ([sender, receiver], mut random, mut count) = (&mut hosts, Random(1), 0);
        for _ in 0..100 {
            let batch: Vec<_> = (0..=random.below(DESCRIPTORS))
                .map(|_| sender.segment(random.below(2 * MAX_TRANSFER), 4193 + random.below(1800)))
                .collect();
            for &data in &batch {
                let head = ControlSegment { length: data.length, ..Default::default() };
                sender.post(WorkQueue::Send, head, &[data]);
            }
            for data in &batch {
                let room = receiver.segment(0, MAX_TRANSFER);
                receiver.post(WorkQueue::Recv, ControlSegment::default(), &[room]);
                // After a rewind, the ring may not have had room for the whole batch.
                sender.poll(ReadLimit::Drain);
                receiver.poll(ReadLimit::AtHand);
                assert!(receiver.endpoint.recv.pop().unwrap().status.is_ok());
                assert!(sender.endpoint.send.pop().unwrap().status.is_ok());
                let sent = sender.read(data.span());
                assert!(receiver.read(room.span().take(sent.len())) == sent);
            }
            if is_timed {
                sender.link.handle_timeout(&sender.endpoint, Instant::now());
            }
            (sender.posted, receiver.posted, count) = (0, 0, count + batch.len());
        }
        let [sent, received] = [sender.inline_hits[0], receiver.inline_hits[1]];
        assert!(count > 1000 && received > count * 3 / 4, "{received} of {count}");
        assert!(if is_timed { sent > count * 3 / 4 } else { sent == 0 }, "{sent} of {count}");
    }
}

/// Each message has its number as immediate data, and every fifth is too long for a short header.
#[test]
fn inline_polls_keep_the_order_of_a_stream_and_stop_at_the_last_receive() {
    let attributes = ViAttributes { max_transfer_size: MAX_TRANSFER, ..Default::default() };
    let [mut sender, mut receiver] = pair(attributes, Leniency::Strict, Some(Path::Inline));
    let data = |host: &Host, number: usize| host.segment(number * 200, 100 + number % 5 * 4);
    for number in 0..60 {
        let data = data(&sender, number);
        let head =
            ControlSegment { length: data.length, immediate: number as u32, ..Default::default() };
        sender.post(WorkQueue::Send, head, &[data]);
    }
    for number in 0..59 {
        receiver.post(WorkQueue::Recv, ControlSegment::default(), &[data(&receiver, number)]);
    }
    while receiver.link.poll_inline(&mut receiver.endpoint, Path::Inline) == Polled::Received {
        assert_eq!(receiver.endpoint.recv.take_completions(), 1);
    }
    let seen = receiver.seen();
    assert_eq!((seen.completions.len(), seen.end), (59, None));
    for (number, (status, [length, immediate, _])) in seen.completions.into_iter().enumerate() {
        let (sent, received) = (data(&sender, number), data(&receiver, number));
        assert!(status.is_ok() && (length, immediate) == (sent.length, number as u32));
        assert_eq!(receiver.read(received.span()), sender.read(sent.span()));
    }
}

/// Sends a frame that claims to have placed 8 bytes, and says how the target's link stands then.
fn claim_placed(kind: u8, after_a_true_write: bool) -> Option<End> {
    let attributes = ViAttributes { access: Access::WRITE, ..ViAttributes::default() };
    let mut hosts = pair(attributes, Leniency::Strict, None);
    let [initiator, target] = &mut hosts;
    let (local, remote) = (initiator.segment(0, 8), target.segment(0, 8));
    let head = ControlSegment { length: 8, ..Default::default() };
    target.post(WorkQueue::Recv, head, &[remote]);
    if after_a_true_write {
        let write = ControlSegment { control: control::OP_RDMA_WRITE, ..head };
        initiator.post(WorkQueue::Send, write, &[remote, local]);
    }
    let claim = Header {
        flags: flag::PLACED | flag::IMMEDIATE,
        length: 8.into(),
        region: remote.region.into(),
        number: remote.address.into(),
        ..Header::new(kind)
    };
    assert!(claim.put_with(&mut **initiator.link.state.pipe().unwrap(), &[]));
    while target.poll(ReadLimit::Drain) {}
    assert_eq!(target.endpoint.recv.has_finished(), target.link.end().is_none());
    target.link.end()
}

#[test]
fn a_frame_that_claims_placed_data_needs_a_grant() {
    let malformed = Some(End::Lost(Failure::Malformed));
    assert_eq!(claim_placed(kind::WRITE, true), None);
    assert_eq!(claim_placed(kind::WRITE, false), malformed);
    assert_eq!(claim_placed(kind::SEND, true), malformed);
}
