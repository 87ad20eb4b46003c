//! Limits, timeouts and aborts, and what the error of a failed transfer tells.

use std::error::Error as _;

use vipl::limits::{MAX_SEGMENTS, MAX_TRANSFER_SIZE};
use vipl::{Access, Batch, CloseReason, Descriptor, Error, ErrorKind, Fault, ViState};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, transport, two};

use crate::batches::{MIB, describe, described, read_of};
use crate::rdma::open;

suite! {
    [
        what_is_over_a_limit_is_refused_and_the_connection_lives_on,
        a_transfer_that_times_out_goes_on,
        an_abort_gives_every_buffer_back_while_the_peer_is_stopped,
        an_abort_cuts_a_disconnect_short_and_the_vi_connects_again,
        an_abort_sends_nothing_to_a_suspended_peer,
        errors_name_the_peer_and_why_it_has_gone,
    ]
}

fn what_is_over_a_limit_is_refused_and_the_connection_lives_on() {
    pair_with(
        open,
        |peer, nic, vi| {
            let (vi, remote) = (vi.into_shared().unwrap(), described(peer).address());
            let read = |len| Descriptor::rdma_read(vec![0; len].into(), remote);
            let crowd =
                |first| (0..MAX_SEGMENTS).fold(first, |all: Descriptor, _| all.and(vec![0].into()));
            let halves = read(MAX_TRANSFER_SIZE / 2).and(vec![0; MAX_TRANSFER_SIZE / 2 + 1].into());
            for (transfer, limit) in [
                (vi.send(read(MAX_TRANSFER_SIZE + 1)), "16777216"),
                (vi.send(nic.buffer(MAX_TRANSFER_SIZE + 1).unwrap()), "16777216"),
                (vi.send(halves), "16777216"),
                (vi.send(crowd(read(1))), "252"),
                (vi.recv(crowd(vec![0].into())), "252"),
            ] {
                fails(transfer.wait(), ErrorKind::Descriptor, &format!("limit is {limit}"));
            }
            let srq = nic.srq().unwrap();
            fails(srq.post(crowd(vec![0].into())), ErrorKind::Descriptor, "limit is 252");
            // The limit is on the message, and a receive may have more room.
            let answer = vi.recv(vec![0; MAX_TRANSFER_SIZE + 1]);
            vi.send(read(8)).wait().unwrap();
            peer.meet();
            assert_eq!(answer.wait().unwrap().data(), b"alive");
        },
        |peer, nic, mut vi| {
            let region = nic.region(8, Access::READ).unwrap();
            describe(peer, &region);
            peer.meet();
            send(nic, &mut vi, b"alive");
        },
    );
}

fn a_transfer_that_times_out_goes_on() {
    pair(
        |peer, _, vi| {
            let vi = vi.into_shared().unwrap();
            let (late, error) = vi.recv(vec![0; 8]).wait_timeout(MOMENT).unwrap_err().into_parts();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::Timeout, vi.peer()));
            peer.meet();
            assert_eq!(late.wait_timeout(PATIENCE).unwrap().unwrap().data(), b"late");
        },
        |peer, nic, mut vi| {
            peer.meet();
            send(nic, &mut vi, b"late");
        },
    );
}

fn an_abort_gives_every_buffer_back_while_the_peer_is_stopped() {
    const LEN: usize = 10 * MIB;
    pair_with(
        open,
        |peer, nic, vi| {
            let (vi, remote, pool) =
                (vi.into_shared().unwrap(), described(peer), nic.pool(6, LEN).unwrap());
            let (buffer, address) = (|| pool.try_get().unwrap(), vi.peer());
            peer.stop();
            let mut write = Batch::new();
            write.write(buffer(), remote);
            let write = vi.send_batch(write).wait_timeout(MOMENT).unwrap_err().into_inner();
            eventually("the write to be posted", || vi.stats().sends_in_flight != 0);
            drop((vi.send_batch(read_of(remote, buffer())), vi.recv(buffer())));
            let transfers = [vi.send(buffer()), vi.recv(buffer()), vi.recv(buffer())];
            vi.abort();
            assert_eq!(vi.state(), ViState::Idle);
            let mut errors: Vec<Error> = transfers.map(|it| it.wait().unwrap_err().into()).into();
            errors.push(write.wait().unwrap_err().into());
            // A part of the write may yet land, so the batch must not claim to be flushed. On verbs
            // none has left, as the write still waits for the stopped peer's rkey.
            let fault = if transport() == "verbs" { Fault::Flushed } else { Fault::Transport };
            assert_eq!(errors[3].fault(), Some(fault));
            for error in errors {
                assert_eq!(
                    (error.close_reason(), error.peer()),
                    (Some(CloseReason::Disconnected), address.clone())
                );
            }
            eventually("the buffers", || pool.available() == 6);
            peer.resume();
            peer.meet();
        },
        |peer, nic, vi| {
            let region = nic.region(LEN, Access::READ_WRITE).unwrap();
            describe(peer, &region);
            vi.wait_closed(PATIENCE).unwrap();
            peer.meet();
        },
    );
}

fn an_abort_cuts_a_disconnect_short_and_the_vi_connects_again() {
    two(
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let mut vi = connect(&address, &nic.vi());
            peer.meet();
            peer.stop();
            vi.post_send(vec![0; MAX_TRANSFER_SIZE]).unwrap();
            let disconnect = futures_lite::future::poll_once(vi.disconnect_async());
            assert!(futures_lite::future::block_on(disconnect).is_none());
            vi.abort();
            assert_eq!(vi.state(), ViState::Idle);
            assert!(vi.poll_send().unwrap().status().is_err());
            vi.abort();
            peer.resume();
            vi.connect(&address, PATIENCE).unwrap();
            send(&nic, &mut vi, b"again");
        },
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            let _first = accept(&listener, &nic.vi());
            peer.meet();
            expect(&nic, &mut accept(&listener, &nic.vi()), b"again");
        },
    );
}

fn an_abort_sends_nothing_to_a_suspended_peer() {
    pair(
        |peer, _, vi| {
            peer.meet();
            peer.meet();
            vi.post_send(b"withdrawn".to_vec()).unwrap();
            vi.abort();
            assert_eq!(vi.poll_send().unwrap().status(), Err(Fault::Flushed));
            peer.meet();
            peer.meet();
        },
        |peer, _, mut vi| {
            peer.meet();
            vipl::suspend(PATIENCE, None).unwrap();
            peer.meet();
            peer.meet();
            vipl::resume().unwrap();
            assert_eq!(vi.recv_up_to(100).unwrap_err().fault(), Some(Fault::Flushed));
            peer.meet();
        },
    );
}

fn errors_name_the_peer_and_why_it_has_gone() {
    pair_with(
        open,
        |peer, nic, vi| {
            let (remote, address) = (described(peer), vi.peer().unwrap());
            let (sender, mut receiver) = vi.split();
            let sender = sender.into_shared().unwrap();
            peer.stop();
            let batch = sender.send_batch(read_of(remote, vec![0; MIB]));
            peer.kill();
            let (to_test, handled) = std::sync::mpsc::channel();
            receiver.post_recv(vec![0; 8]).unwrap();
            receiver.notify_recv(move |done| to_test.send(done.check()).unwrap()).unwrap();
            let errors: [Error; 5] = [
                handled.recv().unwrap().unwrap_err().into(),
                batch.wait().unwrap_err().into(),
                receiver.recv_up_to(8).unwrap_err(),
                receiver.recv(vec![0; 8]).unwrap_err().into(),
                sender.send(vec![0; 8]).wait().unwrap_err().into(),
            ];
            for error in errors {
                let (text, reason) = (error.to_string(), CloseReason::PeerDied);
                assert_eq!(
                    (error.close_reason(), error.peer()),
                    (Some(reason), Some(address.clone()))
                );
                assert_eq!(error.source().unwrap().downcast_ref(), Some(&reason));
                assert!(
                    text.contains(&address.to_string()) && text.contains(&reason.to_string()),
                    "{text}"
                );
            }
            let never: Error = nic.vi().create().unwrap().send(vec![0]).unwrap_err().into();
            assert_eq!(
                (never.fault(), never.close_reason(), never.peer()),
                (Some(Fault::Flushed), None, None)
            );
        },
        |peer, nic, _vi| {
            let region = nic.region(MIB, Access::READ).unwrap();
            describe(peer, &region);
            peer.hear();
        },
    );
}
