//! A link, against a peer that sends any frames.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use crate::link::endpoint::{Endpoint, Leniency};
use crate::link::linger::DrainTimeout;
use crate::link::{End, Link, ReadLimit, admit};
use crate::os::fork::Fd;
use crate::os::poller::{Poller, Watched};
use crate::os::socket::Socket;
use crate::os::span::Span;
use crate::provider::{DescriptorAddress, Handle, MemAttributes, MemHandle};
use crate::transport::tcp::TcpPipe;
use crate::transport::{AnyPipe, Flush};
use crate::via::descriptor::{ControlSegment, Segment, control};
use crate::via::path::Path;
use crate::via::region::{self, Backing, Region};
use crate::via::tables::pins::{Pins, TRUSTED};
use crate::{Access, Reliability, ViAttributes, WorkQueue};

const GUARD: u8 = 0xA5;
const PART: usize = 512;
const DESCRIPTORS: usize = 12;

/// The memory of `frames`. Part 0 is exposed, each descriptor has one more, and guards lie between.
struct Arena {
    bytes: Vec<u8>,
    descriptors: Vec<[u64; 8]>,
    /// The parts that the link may write just now.
    is_open: [bool; 1 + DESCRIPTORS],
    /// The descriptors on each queue.
    posted: [VecDeque<usize>; 2],
    private: MemHandle,
    exposed: MemHandle,
}

impl Arena {
    const NIC: Handle = Handle(1);

    fn new() -> Self {
        let mut bytes = vec![GUARD; (2 * DESCRIPTORS + 3) * PART];
        let all = Span::of_mut(&mut bytes);
        let register = |span, access| {
            let region = Region {
                nic: Self::NIC,
                key: 0,
                span,
                attributes: MemAttributes { ptag: Handle::NULL, access },
                backing: Backing::Stable,
                nic_has_several_tags: Default::default(),
                retired: false,
                pinned_by: Default::default(),
            };
            region::insert(region).expect("there is room")
        };
        Self {
            bytes,
            descriptors: Vec::with_capacity(DESCRIPTORS),
            is_open: std::array::from_fn(|part| part == 0),
            posted: Default::default(),
            private: register(all, Access::NONE),
            exposed: register(all.skip(PART).take(PART), Access::READ_WRITE),
        }
    }

    fn address_of(&self, part: usize) -> u64 {
        (self.bytes.as_ptr().addr() + (2 * part + 1) * PART) as u64
    }

    fn post(&mut self, endpoint: &mut Endpoint, queue: WorkQueue, control: u16, len: usize) {
        let (index, is_rdma) = (self.descriptors.len(), control & control::OP_MASK != 0);
        if index == DESCRIPTORS {
            return;
        }
        let (segment_count, length) = (1 + u16::from(is_rdma), len.min(PART) as u32);
        let head = ControlSegment { segment_count, control, length, ..Default::default() };
        let local = Segment { address: self.address_of(1 + index), region: self.private, length };
        let bytes = [head.as_bytes(), local.as_bytes(), local.as_bytes()].concat();
        self.descriptors.push(FromBytes::read_from_bytes(&bytes).expect("it has 64 bytes"));
        let at = self.descriptors.as_mut_ptr().wrapping_add(index).expose_provenance();
        let posted =
            admit(&mut endpoint.pins, DescriptorAddress(at), TRUSTED, queue, Path::General);
        endpoint.queue(queue).make_room().expect("there is memory");
        endpoint.queue(queue).push_in_room(posted.expect("it is trusted").0);
        self.is_open[1 + index] =
            queue == WorkQueue::Recv || control & control::OP_MASK == control::OP_RDMA_READ;
        self.posted[queue as usize].push_back(index);
    }

    /// From now on, the part is one more guard.
    fn shut(&mut self, part: usize) {
        if std::mem::take(&mut self.is_open[part]) {
            // SAFETY: the part is within the arena.
            unsafe {
                Span::new(self.address_of(part) as usize, PART).copy_from(Span::of(&[GUARD; PART]))
            };
        }
    }

    /// Dequeues what has finished, and says how much of it succeeded.
    fn reap(&mut self, endpoint: &mut Endpoint) -> usize {
        let mut successes = 0;
        for queue in [WorkQueue::Send, WorkQueue::Recv] {
            while let Some(&done) = endpoint.queue(queue).pop() {
                let index = self.posted[queue as usize].pop_front().expect("it was posted");
                assert_eq!(done.address.0, self.descriptors.as_ptr().wrapping_add(index).addr());
                self.shut(1 + index);
                successes += usize::from(done.status.is_ok());
            }
        }
        successes
    }

    /// A frame as TCP carries it. Its fields are near to what is right, as random ones never are.
    fn frame(&self, kind: u8, [flags, choice, a, b, c]: [u8; 5], len: usize) -> Vec<u8> {
        let raw = u16::from_le_bytes([a, b]);
        let region =
            [self.exposed, self.exposed, self.private, raw.into()][usize::from(choice % 4)];
        let number = match (kind, choice & 0xF0) {
            (_, 0xF0) => u64::from(raw).wrapping_neg(),
            (2 | 3, _) => self.address_of(0) - 8 + u64::from(raw) % (PART as u64 + 16),
            _ => u64::from(a % 3),
        };
        let (flags, immediate) = (flags % 8, u32::from(c) << (a % 25));
        let has_payload = matches!((kind, flags & 4), (1 | 2, 0) | (5 | 6, _));
        let payload = vec![c; if has_payload { len } else { 0 }];
        if kind == 1 && choice & 8 != 0 {
            // A send with the short header.
            let words = [8 + len as u32, u32::from_le_bytes([13, flags, 0, 0]), immediate];
            return [words.map(u32::to_le_bytes).as_flattened(), &vec![c; len]].concat();
        }
        let record = 24 + if choice & 4 == 0 { payload.len() as u32 } else { 0 };
        let words =
            [record, u32::from_le_bytes([kind, flags, 0, 0]), len as u32, immediate, region];
        [words.map(u32::to_le_bytes).as_flattened(), &number.to_le_bytes(), &payload].concat()
    }
}

/// The input is what a peer sends over TCP, cut anywhere, and what the program does in between.
/// Nothing changes outside the buffers that are posted and the region while it is exposed, and each
/// descriptor finishes once and in order.
pub fn frames(input: &[u8]) -> usize {
    let Some((&setup, mut steps)) = input.split_first() else { return 0 };
    let levels = [Reliability::Unreliable, Reliability::Delivery, Reliability::Reception];
    let attributes = ViAttributes {
        reliability: levels[usize::from(setup % 3)],
        max_transfer_size: 4 * PART,
        access: Access::READ_WRITE,
        flow_control: setup & 8 != 0,
    };
    let lenient = Leniency::Lenient { rnr_timeout: Duration::from_millis(100) };
    let leniency = if setup & 16 != 0 { Leniency::Strict } else { lenient };
    let pins = Pins::new(Handle(2), Arena::NIC, Handle::NULL);
    let (mut arena, mut endpoint) = (Arena::new(), Endpoint::new(attributes, leniency, pins));
    let ends = std::os::unix::net::UnixStream::pair().expect("a socket pair");
    let [ours, theirs] = <[_; 2]>::from(ends).map(|end| {
        let end = Fd::open(|| end.set_nonblocking(true).map(|()| end.into()));
        Socket::from(end.expect("it is open"))
    });
    let poller = Poller::new().expect("an epoll instance");
    let socket = Watched::new(Arc::new(ours), &poller, 1).expect("it can be watched");
    let mut link = Link::new(AnyPipe::Network(Box::new(TcpPipe::new(socket, None))));

    let (mut unsent, mut now, mut successes) = (Vec::new(), Instant::now(), 0);
    while let Some((&[action, size, cut, ref fields @ ..], rest)) = steps.split_first_chunk::<8>()
        && link.end().is_none()
    {
        steps = rest;
        let size = usize::from(size);
        let len = [0, 100, 100, size, size, PART, 4 * size, 9 * size][size % 8];
        match action % 32 {
            kind @ 0..=14 => unsent.extend(arena.frame(kind, *fields, len)),
            kind @ 15..=19 => unsent.extend(arena.frame(1 + kind % 3, *fields, len)),
            20 => unsent.extend(steps.split_off(..size.min(steps.len())).unwrap_or_default()),
            21..=25 => arena.post(&mut endpoint, WorkQueue::Recv, 0, 2 * len),
            26..=28 => {
                arena.post(&mut endpoint, WorkQueue::Send, (fields[0] % 16).into(), len);
                link.push(
                    &mut endpoint,
                    || if cut & 2 != 0 { Flush::Deferred } else { Flush::Now },
                );
            }
            29 => {
                now += Duration::from_millis(60);
                link.handle_timeout(&endpoint, now);
            }
            30 => {
                let exposed = arena.exposed;
                region::with(exposed, |region| region.retired = size < 64 || region.retired);
                link.unpin(&mut endpoint, Some(exposed), |it| it.pins.release(exposed));
                if size < 64 {
                    arena.shut(0);
                }
            }
            _ if size < 16 => theirs.end_output(),
            _ if size < 48 => link.pause(Duration::from_secs(1)),
            _ => _ = link.arm(),
        }
        let piece = if cut < 96 { unsent.len().min(cut.into()) } else { unsent.len() };
        unsent.drain(..theirs.send(&unsent[..piece]).unwrap_or(0));
        if let Some(pipe) = link.pipe() {
            pipe.on_event();
        }
        link.progress(
            &mut endpoint,
            if cut & 1 != 0 { ReadLimit::Drain } else { ReadLimit::AtHand },
        );
        let _ = theirs.receive(&mut [0; 4096]);
        successes += arena.reap(&mut endpoint);
    }
    link.stop(&mut endpoint, End::Disconnected);
    if let Some(mut linger) = link.close(&mut endpoint, DrainTimeout::new()).linger {
        linger.advance();
    }
    endpoint.flush(WorkQueue::Recv);
    successes += arena.reap(&mut endpoint);
    endpoint.pins.release_all();
    [arena.private, arena.exposed].into_iter().for_each(region::remove);

    assert!(arena.posted.iter().all(VecDeque::is_empty), "a descriptor never finished");
    arena.shut(0);
    assert!(arena.bytes.chunks(PART).all(|part| part == [GUARD; PART]), "a guard has changed");
    successes
}
