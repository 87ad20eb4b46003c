//! Messages whose length the receiver does not know.

use std::time::Duration;

use futures_lite::future::{block_on, poll_fn, poll_once};
use vipl::{Access, Descriptor, ErrorKind, Fault, Operation};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, pattern};

suite! {
    [
        every_size_gets_a_buffer_that_fits,
        a_message_over_the_limit_stays,
        a_probe_says_why_it_has_no_length,
        a_dropped_future_loses_no_message,
        messages_outlive_their_sender,
    ]
}

const SIZES: [usize; 9] = [0, 1, 1000, 5000, 9000, 70_000, 3 << 20, 8, 0];

fn every_size_gets_a_buffer_that_fits() {
    pair(
        |peer, _, mut vi| {
            for way in 0..4 {
                for size in SIZES {
                    // In two of the ways, each message comes only once we wait for it.
                    (way % 2 == 0).then(|| peer.tell(0));
                    let probed = match way {
                        0 => vi.probe_recv(PATIENCE),
                        1 => block_on(vi.probe_recv_async()),
                        2 => block_on(poll_fn(|context| vi.poll_probe_recv(context))),
                        _ => Ok(size),
                    };
                    assert_eq!(probed.unwrap(), size);
                    let message = match way {
                        0 | 1 => vi.recv_up_to(size),
                        _ => block_on(vi.recv_up_to_async(usize::MAX)),
                    };
                    let buffer = message.unwrap().into_buffer();
                    assert!(buffer.capacity() == size && *buffer == pattern(way, size));
                }
            }
            peer.meet();
        },
        |peer, _, mut vi| {
            for way in 0..4 {
                for size in SIZES {
                    (way % 2 == 0).then(|| (peer.hear(), std::thread::sleep(MOMENT / 10)));
                    vi.send(pattern(way, size)).unwrap();
                }
            }
            peer.meet();
        },
    );
}

fn a_message_over_the_limit_stays() {
    pair(
        |_, nic, mut vi| {
            for _ in 0..2 {
                let error = vi.recv_up_to(99).unwrap_err();
                assert!(
                    error.fault() == Some(Fault::Length) && error.to_string().contains("100 bytes")
                );
            }
            assert!(vi.recv_up_to(100).unwrap().data() == pattern(1, 100));
            expect(nic, &mut vi, b"next");
        },
        |_, nic, mut vi| {
            [&pattern(1, 100)[..], b"next"].iter().for_each(|bytes| send(nic, &mut vi, bytes))
        },
    );
}

fn a_probe_says_why_it_has_no_length() {
    pair_with(
        |builder| builder.access(Access::WRITE),
        |peer, nic, mut vi| {
            let idle = nic.vi().create().unwrap();
            assert_eq!(idle.probe_recv(None).unwrap_err().fault(), Some(Fault::Flushed));
            let shared = nic.vi().srq(&nic.srq().unwrap()).create().unwrap();
            fails(shared.probe_recv(None), ErrorKind::InvalidState, "shared receive queue");
            fails(vi.probe_recv(Duration::ZERO), ErrorKind::Timeout, "message");
            fails(vi.probe_recv(MOMENT), ErrorKind::Timeout, "message");
            vi.post_recv(vec![0; 9]).unwrap();
            fails(vi.probe_recv(None), ErrorKind::InvalidState, "holds a descriptor");
            let region = nic.region(64, Access::WRITE).unwrap();
            offer(peer, &region);
            assert_eq!(vi.recv_up_to(0).unwrap().data(), b"posted");
            assert_eq!(vi.probe_recv(PATIENCE).unwrap(), 0);
            assert_eq!(vi.recv_up_to(0).unwrap().operation(), Operation::RemoteRdmaWrite);
            assert_eq!(contents(&region), [1; 64]);
            peer.meet();
            assert_eq!(vi.recv_up_to(9).unwrap_err().fault(), Some(Fault::Flushed));
        },
        |peer, nic, mut vi| {
            let remote = offered(peer);
            send(nic, &mut vi, b"posted");
            vi.send(Descriptor::rdma_write(vec![1; 64].into(), remote).immediate(1)).unwrap();
            peer.meet();
        },
    );
}

fn a_dropped_future_loses_no_message() {
    const COUNT: u64 = 40;
    let message = |count| pattern(count, count as usize * 40_000);
    pair(
        |peer, _, mut vi| {
            for count in 0..COUNT {
                let once = || block_on(poll_once(vi.recv_up_to_async(usize::MAX)));
                assert!(vipl_tests::until("a message", once).unwrap().data() == message(count));
            }
            peer.meet();
        },
        |peer, _, mut vi| {
            (0..COUNT).for_each(|count| _ = vi.send(message(count)).unwrap());
            peer.meet();
        },
    );
}

fn messages_outlive_their_sender() {
    pair(
        |peer, _, mut vi| {
            peer.await_exit();
            for size in [10, 100_000, 0] {
                assert!(vi.recv_up_to(size).unwrap().data() == pattern(1, size));
            }
            assert_eq!(vi.recv_up_to(1).unwrap_err().fault(), Some(Fault::Flushed));
        },
        |_, _, mut vi| {
            [10, 100_000, 0].into_iter().for_each(|size| _ = vi.send(pattern(1, size)).unwrap())
        },
    );
}
