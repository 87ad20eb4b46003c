//! The end of a connection: what was sent arrives, and the rest fails as the standard says.

use std::time::{Duration, Instant};

use vipl_tests::ffi::*;

suite! {
    ALL => [
        a_killed_peer_is_reported_once,
        posted_sends_outlive_a_disconnect,
        completed_sends_outlive_an_exit,
        closing_the_nic_is_a_loss_to_the_peer,
        a_disconnect_gives_up_on_a_stopped_peer,
    ];
    RELIABLE => [a_read_in_flight_fails_for_its_transport];
    RECEPTION => [
        unacknowledged_sends_fail_for_their_transport,
        work_that_a_disconnect_leaves_on_its_way_is_not_flushed,
        work_that_the_peer_never_took_is_flushed,
    ];
    DELIVERY => [a_message_cut_short_never_completes_well];
}

fn a_killed_peer_is_reported_once(level: u16) {
    connected(
        level,
        |end| {
            let receive = end.recv(&[]);
            end.peer.kill();
            assert_eq!(receive.await_status(), RECEIVED | FLUSHED);
            end.expect_error(VIP_ERROR_CONN_LOST, end.vi);
            assert_eq!(end.vi.state(), VIP_STATE_ERROR);
            end.sent(end.send(&[]), SENT | FLUSHED);
            end.assert_no_error();
            end.vi.destroy();
        },
        |_| {},
    );
}

const LAST_WORDS: [usize; 5] = [8, 200 * KIB, 2000, 50 * KIB, 8];

/// The server sends its last words and then does `leave`. The client must get them all.
fn last_words(level: u16, leave: impl FnOnce(&End, [Desc; 5]), after: impl FnOnce(&End)) {
    connected(
        level,
        |end| {
            let receives =
                LAST_WORDS.map(|len| end.memory(len)).map(|part| (end.recv(&[part]), part));
            let spare = end.recv(&[]);
            end.meet();
            // Input that the server never reads must not cost it its output.
            end.send(&[]);
            for (receive, part) in receives {
                end.received(receive, RECEIVED);
                part.assert_holds(part.len);
            }
            end.received(spare, RECEIVED | FLUSHED);
            end.expect_error(VIP_ERROR_CONN_LOST, end.vi);
            after(end);
        },
        |end| {
            end.recv(&[]);
            end.meet();
            leave(end, LAST_WORDS.map(|len| end.send(&[end.memory(len).fill(len)])));
        },
    );
}

fn posted_sends_outlive_a_disconnect(level: u16) {
    let leave = |end: &End, sends: [Desc; 5]| {
        end.vi.disconnect();
        assert_eq!(sends.map(Desc::status), [SENT; 5]);
        end.assert_no_error();
    };
    last_words(level, leave, |_| {});
}

fn completed_sends_outlive_an_exit(level: u16) {
    let leave = |end: &End, sends: [Desc; 5]| {
        sends.into_iter().for_each(|send| _ = end.sent(send, SENT));
        call!(libc::_exit(0));
    };
    last_words(level, leave, |end| end.peer.await_exit());
}

fn closing_the_nic_is_a_loss_to_the_peer(level: u16) {
    let leave = |end: &End, sends: [Desc; 5]| {
        sends.into_iter().for_each(|send| _ = end.sent(send, SENT));
        ok!(VipCloseNic(end.handle));
    };
    last_words(level, leave, |_| {});
}

fn a_disconnect_gives_up_on_a_stopped_peer(level: u16) {
    connected(
        level,
        |end| {
            let message = end.memory(4 * MIB);
            end.peer.stop();
            let (sends, began) = ([(); 4].map(|()| end.send(&[message])), Instant::now());
            end.vi.disconnect();
            assert!(began.elapsed() >= Duration::from_secs(1), "it first waits for progress");
            assert!(sends.iter().all(|send| send.status() != 0));
            assert_eq!(sends[3].status(), SENT | FLUSHED);
            end.vi.destroy();
            end.peer.kill();
        },
        |_| {},
    );
}

fn a_read_in_flight_fails_for_its_transport(level: u16) {
    connected(
        level,
        |end| {
            let (remote, memory) = (Segment::hear(end.peer), end.memory(64));
            end.peer.stop();
            let reads = [(); 2].map(|()| end.read(remote, &[memory]));
            end.peer.kill();
            end.sent(reads[0], READ | VIP_STATUS_TRANSPORT_ERROR);
            end.sent(reads[1], READ | FLUSHED);
            end.expect_error(VIP_ERROR_CONN_LOST, end.vi);
        },
        |end| _ = end.target(64).tell(end.peer),
    );
}

fn unacknowledged_sends_fail_for_their_transport(level: u16) {
    connected(
        level,
        |end| {
            end.peer.stop();
            let sends = [(); 3].map(|()| end.send(&[]));
            end.peer.kill();
            assert_eq!(sends.map(|send| end.vi.take(Send, send)), [SENT | IN_DOUBT; 3]);
        },
        |_| {},
    );
}

fn work_that_a_disconnect_leaves_on_its_way_is_not_flushed(level: u16) {
    connected(
        level,
        |end| {
            let (remote, data) = (Segment::hear(end.peer), end.memory(8).fill(1));
            let room = end.memory(64);
            // On verbs, the first use of a region waits for its key, and a write behind a send is copied.
            end.sent(end.read(remote, &[end.memory(8)]), READ);
            end.peer.stop();
            let (send, write) = (end.send(&[]), end.write(remote, &[data]));
            let freed = end.vi.post(Send, Desc::new(room, 0, &[]));
            end.deregister(room);
            end.vi.disconnect();
            end.sent(send, SENT | IN_DOUBT);
            end.sent(write, WRITTEN | IN_DOUBT);
            assert_eq!(end.vi.done(Send), (VIP_DESCRIPTOR_ERROR, freed.pointer));
            end.assert_no_error();
            end.peer.resume();
            end.meet();
        },
        |end| {
            let receives = [(); 2].map(|()| end.recv(&[]));
            end.target(8).tell(end.peer);
            end.meet();
            end.vi.await_state(VIP_STATE_ERROR);
            // A device may drop what it had not delivered when the sender's queue pair went.
            if end.vi.transport() != "verbs" {
                assert_eq!(receives.map(Desc::status), [RECEIVED; 2]);
            }
        },
    );
}

fn work_that_the_peer_never_took_is_flushed(level: u16) {
    let patient = |nic: &Nic| nic.vi(level | VIP_SERVICE_DFC);
    connected_with(
        level,
        patient,
        |end| {
            let sends = [(); 3].map(|()| end.send(&[]));
            end.meet();
            let statuses = sends.map(|send| end.vi.take(Send, send));
            assert_eq!(statuses, [SENT, SENT | FLUSHED, SENT | FLUSHED]);
        },
        |end| {
            end.meet();
            end.received(end.recv(&[]), RECEIVED);
            end.vi.disconnect();
        },
    );
}

fn a_message_cut_short_never_completes_well(level: u16) {
    connected(
        level,
        |end| {
            // Many segments, so that it goes through the pipe on every transport.
            let inbox = end.memory(16 * MIB);
            let receive = end.recv(&[inbox.part(0, 8), inbox.part(8, inbox.len - 8)]);
            end.meet();
            until("the first bytes", || (inbox.part(0, 8).last_byte() != 0).then_some(()));
            end.peer.kill();
            match end.vi.take(Recv, receive) {
                // On a busy machine, all of it may have left before the blow.
                RECEIVED => assert_eq!(inbox.last_byte(), 1),
                status => assert_eq!(status, RECEIVED | VIP_STATUS_PARTIAL_ERROR),
            }
        },
        |end| {
            let message = end.memory(16 * MIB).set(&vec![1; 16 * MIB]);
            end.meet();
            end.send(&[message]);
        },
    );
}
