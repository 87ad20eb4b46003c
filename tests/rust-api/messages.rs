//! Sends and receives, and the buffers that they take and give back.

use std::io::Write;

use vipl::limits::{MAX_SEGMENTS, MAX_TRANSFER_SIZE};
use vipl::{Descriptor, ErrorKind, Fault, Operation, Reliability, RemoteAddress, ViState};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, pattern};

suite! {
    "shm" => [
        a_buffer_is_written_like_a_cursor,
    ];
    [
        every_size_arrives_whole,
        the_same_buffer_comes_back_and_receives_to_its_capacity,
        gather_scatter_and_immediate,
        a_flushed_send_can_be_posted_again,
        a_receive_on_an_idle_vi_is_flushed,
        buffers_come_back_from_every_fault,
        buffers_come_back_in_order_when_the_peer_dies,
        messages_outlive_a_sender_that_has_exited,
        a_wait_says_why_nothing_came,
        halves_work_on_two_threads,
        one_half_keeps_the_connection_and_can_end_the_wait_of_the_other,
    ]
}

fn every_size_arrives_whole() {
    const SIZES: [usize; 10] = [0, 1, 7, 8, 63, 64, 4097, 65_537, 1_000_003, MAX_TRANSFER_SIZE];
    pair(
        |_, nic, mut vi| SIZES.iter().for_each(|&size| send(nic, &mut vi, &pattern(1, size))),
        |_, nic, mut vi| SIZES.iter().for_each(|&size| expect(nic, &mut vi, &pattern(1, size))),
    );
}

fn a_buffer_is_written_like_a_cursor() {
    let mut buffer = nic().buffer(8).unwrap();
    assert_eq!(*buffer, [0; 8]);
    buffer.clear();
    write!(buffer, "{}", 12345).unwrap();
    assert_eq!((&*buffer, buffer.capacity()), (&b"12345"[..], 8));
    assert_eq!(buffer.write_all(b"6789").unwrap_err().kind(), std::io::ErrorKind::WriteZero);
    buffer.set_len(2);
    buffer.set_len(8);
    assert_eq!(*buffer, *b"12345678");
}

fn the_same_buffer_comes_back_and_receives_to_its_capacity() {
    pair(
        |_, nic, mut vi| {
            let mut buffer = nic.buffer(100).unwrap();
            let place = buffer.as_ptr();
            for size in [3, 100, 0, 50] {
                let message = vi.recv(buffer).unwrap();
                assert_eq!(message.operation(), Operation::Receive);
                assert_eq!((message.transferred(), message.immediate()), (size, None));
                buffer = message.into_buffer();
                assert_eq!((buffer.as_ptr(), &*buffer), (place, &*pattern(2, size)));
            }
        },
        |_, nic, mut vi| [3, 100, 0, 50].iter().for_each(|&n| send(nic, &mut vi, &pattern(2, n))),
    );
}

fn gather_scatter_and_immediate() {
    pair(
        |_, nic, mut vi| {
            let [a, b, c] = ["abc", "", "defgh"].map(|s| nic.buffer_from(s.as_bytes()).unwrap());
            let sent = vi.send(Descriptor::new(a).and(b).and(c).immediate(77)).unwrap();
            assert_eq!((sent.operation(), sent.transferred()), (Operation::Send, 8));
            let [a, _, c] = sent.into_buffers().try_into().unwrap();
            // Neither the other buffers nor the word stay attached to the first.
            vi.send(Descriptor::new(c).and(a)).unwrap();
        },
        |_, nic, mut vi| {
            let mut buffers = [2, 10, 4].map(|len| nic.buffer(len).unwrap());
            for (parts, word) in [(["ab", "cdefgh", ""], Some(77)), (["de", "fghabc", ""], None)] {
                let [a, b, c] = buffers;
                let message = vi.recv(Descriptor::new(a).and(b).and(c)).unwrap();
                assert_eq!((message.transferred(), message.immediate()), (8, word));
                buffers = message.into_buffers().try_into().unwrap();
                assert_eq!(buffers.each_ref().map(|buffer| &**buffer), parts.map(str::as_bytes));
            }
        },
    );
}

fn a_flushed_send_can_be_posted_again() {
    pair(
        |_, nic, mut vi| {
            let [a, b] = [b"one", b"two"].map(|bytes| nic.buffer_from(bytes).unwrap());
            let work = Descriptor::new(a).and(b).immediate(5);
            let (work, error) = nic.vi().create().unwrap().send(work).unwrap_err().into_parts();
            assert_eq!(error.kind(), ErrorKind::Descriptor);
            assert_eq!(error.fault(), Some(Fault::Flushed));
            vi.send(work).unwrap();
        },
        |_, nic, mut vi| {
            let message = vi.recv(nic.buffer(9).unwrap()).unwrap();
            assert_eq!((message.data(), message.immediate()), (&b"onetwo"[..], Some(5)));
        },
    );
}

fn a_receive_on_an_idle_vi_is_flushed() {
    let nic = nic();
    let mut vi = nic.vi().create().unwrap();
    let refused = vi.recv(nic.buffer(9).unwrap()).unwrap_err();
    assert_eq!(refused.error().fault(), Some(Fault::Flushed));
    let refused = futures_lite::future::block_on(vi.recv_async(refused.into_inner())).unwrap_err();
    assert_eq!(refused.error().fault(), Some(Fault::Flushed));
    assert_eq!(refused.into_inner().into_buffer().capacity(), 9);
    vi.destroy().unwrap();
}

fn buffers_come_back_from_every_fault() {
    pair_with(
        // On an unreliable VI, one connection outlasts them all.
        |vi| vi.reliability(Reliability::Unreliable).max_transfer_size(1000),
        |peer, nic, mut vi| {
            let bytes = |len| nic.buffer_from(&pattern(3, len)).unwrap();
            let crowd = (0..MAX_SEGMENTS).fold(Descriptor::new(bytes(1)), |d, _| d.and(bytes(1)));
            let other_tag = nic.ptag().unwrap().buffer_from(&pattern(3, 5)).unwrap();
            let other_nic = vipl_tests::safe::nic().buffer_from(&pattern(3, 6)).unwrap();
            let read = Descriptor::rdma_read(bytes(7), RemoteAddress::new(8, 1));
            for (work, fault, count, len) in [
                (bytes(1001).into(), Fault::Length, 1, 1001),
                (crowd, Fault::Format, MAX_SEGMENTS + 1, 1),
                (other_tag.into(), Fault::Protection, 1, 5),
                (other_nic.into(), Fault::Protection, 1, 6),
                (read, Fault::Format, 1, 7),
            ] {
                let (work, error) = vi.send(work).unwrap_err().into_parts();
                let buffers = work.into_buffers();
                assert_eq!((error.fault(), buffers.len()), (Some(fault), count));
                assert!(buffers.iter().all(|buffer| **buffer == pattern(3, len)));
            }
            send(nic, &mut vi, b"too long");
            send(nic, &mut vi, b"fits");
            peer.meet();
        },
        |peer, nic, mut vi| {
            let (work, error) = vi.recv(nic.buffer(4).unwrap()).unwrap_err().into_parts();
            assert_eq!(error.fault(), Some(Fault::Length));
            assert_eq!(vi.recv(work).unwrap().data(), b"fits");
            peer.meet();
        },
    );
}

fn buffers_come_back_in_order_when_the_peer_dies() {
    pair_with(
        |vi| vi.reliability(Reliability::Reception),
        |peer, nic, vi| {
            for len in 1..=20 {
                vi.post_recv(nic.buffer(len).unwrap()).unwrap();
                vi.post_send(nic.buffer_from(&pattern(4, len << 14)).unwrap()).unwrap();
            }
            peer.kill();
            for len in 1..=20 {
                let (received, sent) = (vi.wait_recv(PATIENCE), vi.wait_send(PATIENCE));
                let (received, sent) = (received.unwrap(), sent.unwrap());
                assert_eq!((received.status(), received.data()), (Err(Fault::Flushed), &[][..]));
                assert_eq!(received.into_buffer().capacity(), len);
                assert!(sent.status().is_err() && sent.data() == pattern(4, len << 14));
            }
            assert_eq!(vi.state(), ViState::Error);
        },
        |peer, _, _vi| _ = peer.hear(),
    );
}

fn messages_outlive_a_sender_that_has_exited() {
    pair(
        |peer, nic, mut vi| {
            peer.await_exit();
            // Longer than a message waits for a receive without flow control.
            std::thread::sleep(MOMENT * 10);
            (0..10).for_each(|seed| expect(nic, &mut vi, &pattern(seed, 100)));
            let end = vi.recv(nic.buffer(1).unwrap()).unwrap_err();
            assert_eq!(end.error().fault(), Some(Fault::Flushed));
        },
        |_, nic, vi| {
            for seed in 0..10 {
                vi.post_send(nic.buffer_from(&pattern(seed, 100)).unwrap()).unwrap();
            }
        },
    );
}

fn a_wait_says_why_nothing_came() {
    let nic = nic();
    let vi = nic.vi().create().unwrap();
    fails(vi.wait_recv(None), ErrorKind::Descriptor, "nothing is posted");
    vi.post_recv(nic.buffer(1).unwrap()).unwrap();
    fails(vi.wait_recv(MOMENT), ErrorKind::Timeout, "timed out");
    assert!(vi.poll_recv().is_none() && vi.poll_send().is_none());
}

fn halves_work_on_two_threads() {
    const COUNT: u64 = 500;
    let message = |seed| pattern(seed, (seed as usize * 131) % 20_000);
    pair(
        |_, nic, vi| {
            let id = vi.id();
            let (mut sender, mut receiver) = vi.split();
            assert_eq!((sender.id(), receiver.id()), (id, id));
            let own_nic = nic.clone();
            let sending = std::thread::spawn(move || {
                for seed in 0..COUNT {
                    sender.send(own_nic.buffer_from(&message(seed)).unwrap()).unwrap();
                }
                sender
            });
            for seed in 0..COUNT {
                let echoed = receiver.recv(nic.buffer(20_000).unwrap()).unwrap();
                assert!(echoed.data() == message(seed));
            }
            let (stranger, _) = nic.vi().create().unwrap().split();
            let (_, receiver) = stranger.reunite(receiver).unwrap_err().into_inner();
            let vi = sending.join().unwrap().reunite(receiver).unwrap();
            vi.disconnect().unwrap();
            vi.destroy().unwrap();
        },
        |_, nic, mut vi| assert_eq!(echo(nic, &mut vi), COUNT),
    );
}

fn one_half_keeps_the_connection_and_can_end_the_wait_of_the_other() {
    pair(
        |peer, nic, vi| {
            let (sender, mut receiver) = vi.split();
            let inbox = nic.buffer(8).unwrap();
            let waiting = std::thread::spawn(move || receiver.recv(inbox).unwrap_err());
            peer.meet();
            sender.disconnect().unwrap();
            assert_eq!(waiting.join().unwrap().error().fault(), Some(Fault::Flushed));
            assert_eq!((sender.state(), sender.peer()), (ViState::Idle, None));
        },
        |peer, nic, vi| {
            let (sender, mut receiver) = vi.split();
            drop(sender);
            assert_eq!(receiver.state(), ViState::Connected);
            peer.meet();
            let end = receiver.recv(nic.buffer(8).unwrap()).unwrap_err();
            assert_eq!(end.error().fault(), Some(Fault::Flushed));
        },
    );
}
