//! The properties that the fuzz targets check. Each takes arbitrary bytes, and panics if its
//! property does not hold.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::connect::handshake::{Callee, Caller, Heard, Told};
use crate::connect::key::Key;
use crate::connect::message::{Attributes, Origin, Packet, Preamble, Request, kind};
use crate::link::endpoint::{Endpoint, admit};
use crate::link::farewell::Patience;
use crate::link::{End, Link};
use crate::os::fork::Fd;
use crate::os::mapping::{Mapping, memory_file};
use crate::os::poller::{Poller, Watched};
use crate::os::socket::Socket;
use crate::os::span::{Cursor, Span};
use crate::provider::{DescriptorAddress, Handle, MemAttributes};
use crate::transport::shm::ring::{Layout, Reader, Writer};
use crate::transport::tcp::TcpPipe;
use crate::via::descriptor::{ControlSegment, Segment, control};
use crate::via::pins::{Pins, TRUSTED};
use crate::via::region::{self, Backing, Region};
use crate::{Access, Reliability, Transport, ViAttributes, WorkQueue};

/// A network lies between two honest ends, and does what the input says: it delivers, alters, drops,
/// repeats and reflects packets. No end may accept what the other did not send, and an end with
/// another key gets nowhere.
pub fn handshake(input: &[u8]) {
    let Some((&setup, steps)) = input.split_first() else { return };
    let (same_key, attributes) = (setup % 4 != 0, ViAttributes::default());
    let from = Origin::new(SocketAddr::from((Ipv4Addr::LOCALHOST, 1)), b"caller");
    let request = Request {
        attributes: Attributes::new(&attributes),
        transports: 7,
        from,
        ..Request::new_zeroed()
    };
    let mut caller = Caller::new(request, Some((Key::from_secret(b"one"), Preamble::new_zeroed())));
    let (mut callee, mut seen) = (None::<Callee>, vec![Packet::bare(kind::GREETING)]);
    let (mut has_confirmed, mut has_accepted) = (false, false);
    for &[action, which, at, bits] in steps.as_chunks().0 {
        let mut packet = seen[seen.len() - 1 - usize::from(which) % seen.len()];
        if action & 2 != 0 {
            packet.as_mut_bytes()[usize::from(at)] ^= bits;
        }
        match (action & 1, &mut callee) {
            (0, _) => match caller.receive(&packet) {
                Heard::Send(packet) => seen.push(*packet),
                Heard::Accepted(transport, peer) => {
                    assert!(has_accepted && transport == Transport::Tcp && peer == attributes);
                    seen.push(caller.confirm());
                    has_confirmed = true;
                }
                _ => {}
            },
            (_, None) => {
                let (started, challenge) = Callee::remote(
                    &Key::from_secret(if same_key { b"one" } else { b"two" }),
                    &packet,
                    [setup; 32],
                );
                callee = Some(started);
                seen.push(challenge);
            }
            (_, Some(callee)) => match callee.receive(&packet) {
                Told::Requested(petition) => {
                    assert!(
                        same_key
                            && petition.attributes == attributes
                            && petition.from.discriminator() == b"caller"
                    );
                    seen.extend([callee.take(), callee.accept(Transport::Tcp, &attributes)]);
                    has_accepted = true;
                }
                Told::Confirmed => assert!(has_confirmed),
                _ => {}
            },
        }
    }
    // On one host nothing is signed, so the parser sees the bytes as they are.
    if let Ok((packet, _)) = Packet::read_from_prefix(steps) {
        Callee::local().receive(&packet);
    }
}

const GUARD: u8 = 0xA5;
const PART: usize = 512;

/// The input is what a peer sends over TCP. Whatever it is, nothing outside the posted buffers and
/// the exposed region changes, and each descriptor finishes exactly once.
pub fn frames(input: &[u8]) {
    let Some((&setup, stream)) = input.split_first() else { return };
    // Odd parts are in use, and even parts guard them.
    let mut arena = vec![GUARD; 13 * PART];
    let (all, nic) = (Span::of_mut(&mut arena), Handle(1));
    let part = |index: usize| all.skip((2 * index + 1) * PART).take(PART);
    let register = |span, access| {
        let attributes = MemAttributes { ptag: Handle::NULL, access };
        region::insert(Region {
            nic,
            key: 0,
            span,
            attributes,
            backing: Backing::Stable,
            retired: false,
            pinned_by: Default::default(),
        })
        .expect("there is room")
    };
    let (private, exposed) = (register(all, Access::NONE), register(part(0), Access::READ_WRITE));
    let reliability = [Reliability::Unreliable, Reliability::Delivery, Reliability::Reception]
        [usize::from(setup % 3)];
    let attributes = ViAttributes {
        reliability,
        max_transfer_size: 4 * PART,
        access: Access::READ_WRITE,
        flow_control: setup & 8 != 0,
    };
    let mut endpoint =
        Endpoint::new(attributes, setup & 16 != 0, Pins::new(Handle(2), nic, Handle::NULL));

    let local = |index| Segment {
        address: part(index).address as u64,
        region: private,
        length: PART as u32,
    };
    let descriptor = |control, segments: [Segment; 2], segment_count| -> [u64; 8] {
        let head =
            ControlSegment { segment_count, control, length: PART as u32, ..Default::default() };
        FromBytes::read_from_bytes(&[head.as_bytes(), segments.as_bytes()].concat())
            .expect("it has 64 bytes")
    };
    let mut descriptors = [1, 2, 3, 4, 5].map(|index| match index {
        5 => descriptor(control::OP_RDMA_READ, [Segment::default(), local(index)], 2),
        _ => descriptor(control::OP_SENDRECV, [local(index); 2], 1),
    });
    for (index, descriptor) in descriptors.iter_mut().enumerate() {
        let queue = if index < 3 { WorkQueue::Recv } else { WorkQueue::Send };
        let posted = admit(
            &mut endpoint.pins,
            DescriptorAddress(descriptor.as_mut_ptr().expose_provenance()),
            TRUSTED,
            queue,
        );
        endpoint.queue(queue).push(posted.expect("it is trusted"));
    }

    let (ours, theirs) = std::os::unix::net::UnixStream::pair().expect("a socket pair");
    let [ours, theirs] = [ours, theirs].map(|end| {
        Socket::from(
            Fd::open(|| end.set_nonblocking(true).map(|()| end.into())).expect("it is open"),
        )
    });
    let socket = Watched::new(Arc::new(ours), &Poller::new().expect("an epoll instance"), 1)
        .expect("it can be watched");
    let mut link = Link::new(Box::new(TcpPipe::new(socket)));
    for piece in
        aim(stream, exposed, part(0).address).chunks(1 + usize::from(setup >> 5) * 37).take(4096)
    {
        link.progress(&mut endpoint, true);
        if link.end().is_some() || theirs.send(piece).is_err() {
            break;
        }
    }
    while link.end().is_none() && link.progress(&mut endpoint, true) {}
    let end = link.end().unwrap_or(End::Closed);
    drop(link.close(&mut endpoint, end, Patience::new()));
    endpoint.flush(WorkQueue::Recv);
    endpoint.pins.release_all();
    [private, exposed].into_iter().for_each(region::remove);

    assert_eq!(
        [WorkQueue::Send, WorkQueue::Recv]
            .map(|queue| std::iter::from_fn(|| endpoint.queue(queue).pop()).count()),
        [2, 3]
    );
    let unchanged = |index: usize| arena[index * PART..][..PART].iter().all(|&byte| byte == GUARD);
    assert!(
        (0..13).step_by(2).all(unchanged) && unchanged(9),
        "a guard or the send's buffer has changed"
    );
}

/// No input could guess a handle and an address. So where a header would have 0xFF for its handle,
/// that becomes the exposed region's, and its address becomes an offset from it.
fn aim(stream: &[u8], region: u32, base: usize) -> Vec<u8> {
    let mut stream = stream.to_vec();
    for at in 0..stream.len().saturating_sub(11) {
        if stream[at..at + 4] == [0xFF, 0, 0, 0] {
            let address = base
                .wrapping_add_signed(i16::from_le_bytes([stream[at + 4], stream[at + 5]]).into());
            stream[at..at + 12]
                .copy_from_slice(&[&region.to_le_bytes()[..], &address.to_le_bytes()].concat());
        }
    }
    stream
}

/// A writer and a reader use a ring, which the input may scribble on. Neither ever reaches outside
/// it, and until the first scribble, every record arrives whole and in order.
pub fn ring(input: &[u8]) {
    const LAYOUT: Layout = Layout {
        records: 256,
        lines: 16,
        lines_read: 0,
        bulk: 2048,
        bulk_len: 256,
        bulk_written: 64,
        bulk_read: 128,
    };
    let memory = Mapping::new(&memory_file(c"vipl-fuzz", 4096).expect("a memory file"), 4096)
        .expect("a mapping");
    let records = memory.span().skip(LAYOUT.records).take(LAYOUT.lines as usize * 64);
    let (mut writer, mut reader) = (Writer::new(LAYOUT), Reader::new(LAYOUT));
    let (mut expected, mut is_intact, mut private) =
        (std::collections::VecDeque::new(), true, [0; 256]);
    let mut steps = input;
    while let Some((&[action, size], rest)) = steps.split_first_chunk() {
        let (payload, mut bulk) =
            (&rest[..rest.len().min(usize::from(size)).min(248)], Cursor::default());
        bulk.push(Span::of_mut(&mut private[..=usize::from(size)]));
        steps = rest;
        // SAFETY: each span is checked to be within the mapping, and the rest is ours.
        unsafe {
            match action % 8 {
                0..=2 => {
                    if let Ok(Some(room)) = writer.reserve(&memory, payload.len()) {
                        assert!(records.contains(room));
                        writer.commit(&memory, room.copy_from(Span::of(payload)));
                        expected.push_back(payload);
                    }
                }
                3 | 4 => match reader.peek(&memory) {
                    Ok(Some(record)) => {
                        assert!(records.contains(record));
                        let len = Span::of_mut(&mut private).copy_from(record);
                        assert!(!is_intact || expected.pop_front() == Some(&private[..len]));
                        reader.consume(&memory);
                    }
                    other => assert!(!is_intact || (other.is_ok() && expected.is_empty())),
                },
                5 => assert!(writer.write_bulk(&memory, &mut bulk, 128).is_ok() || !is_intact),
                6 => assert!(reader.read_bulk(&memory, &mut bulk, 128).is_ok() || !is_intact),
                _ => {
                    memory
                        .span()
                        .skip(usize::from(action >> 3) * 64)
                        .take(8)
                        .copy_from(Span::of(payload));
                    is_intact = false;
                }
            }
        }
    }
    let mut beyond = [1; 1024];
    // SAFETY: the range is within the mapping.
    unsafe {
        Span::of_mut(&mut beyond)
            .copy_from(memory.span().skip(LAYOUT.bulk + LAYOUT.bulk_len as usize))
    };
    assert_eq!(beyond, [0; 1024]);
}
