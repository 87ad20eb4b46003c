//! A future for each operation, and values that ride on descriptors.

use std::pin::pin;

use futures_lite::future::{block_on, poll_once};
use vipl::{Access, Descriptor, ErrorKind, Fault, SharedVi, Transfer};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, pattern};

use crate::rdma::{KINDS, open};

suite! {
    "shm" => [what_cannot_be_posted_comes_back];
    [
        each_of_many_tasks_gets_its_own_read,
        transfers_are_awaited_in_any_order,
        many_threads_answer_what_one_receives,
        an_unpolled_transfer_holds_up_no_other,
        abandoned_transfers_go_on_and_free_their_buffers,
        dropped_receives_lose_no_message_and_hold_one_buffer,
        the_message_of_a_dropped_receive_goes_to_one_that_waits,
        threads_that_keep_dropping_receives_get_each_message_once,
        the_end_of_the_connection_fails_every_transfer,
        user_data_comes_back_with_its_descriptor,
    ]
}

fn each_of_many_tasks_gets_its_own_read() {
    const LEN: usize = 200_000;
    pair_with(
        open,
        |peer, _, vi| {
            let (vi, expected) = (vi.into_shared().unwrap(), &pattern(1, LEN));
            for _ in KINDS {
                let remote = offered(peer);
                let read = |vi: SharedVi, seed| {
                    let mut rng = fastrand::Rng::with_seed(seed);
                    for round in 0..200 {
                        let start = rng.usize(..LEN);
                        let len = rng.usize(..=(LEN - start).min(8 << (round % 14)));
                        let work = Descriptor::rdma_read(vec![0; len].into(), remote.offset(start));
                        let done = if seed % 2 == 0 {
                            block_on(vi.send(work))
                        } else {
                            vi.send(work).wait()
                        };
                        assert!(done.unwrap().data() == &expected[start..][..len]);
                    }
                };
                std::thread::scope(|scope| {
                    for (seed, vi) in (0..6).zip(std::iter::repeat(vi.clone())) {
                        scope.spawn(move || read(vi, seed));
                    }
                });
                peer.meet();
            }
        },
        |peer, nic, _vi| {
            for make in KINDS {
                let region = make(nic, LEN, Access::READ).unwrap();
                region.write(0, &pattern(1, LEN));
                offer(peer, &region);
                peer.meet();
            }
        },
    );
}

fn transfers_are_awaited_in_any_order() {
    const COUNT: u64 = 1000;
    pair(
        |_, _, vi| {
            let vi = vi.into_shared().unwrap();
            let call =
                |count: u64| (count, vi.recv(vec![0; 8]), vi.send(count.to_le_bytes().to_vec()));
            let mut calls: Vec<_> = (0..COUNT).map(call).collect();
            // The transfers alone keep the VI.
            drop(vi);
            fastrand::Rng::with_seed(1).shuffle(&mut calls);
            for (count, answer, request) in calls {
                assert_eq!(number(&block_on(answer).unwrap()), count);
                assert_eq!(number(&block_on(request).unwrap()), count);
            }
        },
        |_, nic, mut vi| assert_eq!(echo(nic, &mut vi), COUNT),
    );
}

fn many_threads_answer_what_one_receives() {
    const COUNT: u32 = 50;
    pair(
        |_, _, vi| {
            vi.post_recv(vec![0; 1]).unwrap();
            let (sender, mut receiver) = vi.split();
            let sender = &sender.into_shared().unwrap();
            std::thread::scope(|scope| {
                while let Ok(request) = receiver.recv_up_to(usize::MAX) {
                    let answer = Descriptor::from(request.data().len().to_string());
                    scope.spawn(move || {
                        sender.send(answer.immediate(request.immediate().unwrap())).wait().unwrap()
                    });
                }
            });
        },
        |_, _, mut vi| {
            for count in 0..COUNT {
                vi.send(Descriptor::from(vec![0; count as usize * 1000]).immediate(count)).unwrap();
            }
            for _ in 0..COUNT {
                let answer = vi.recv_up_to(5).unwrap();
                assert_eq!(
                    answer.data(),
                    (answer.immediate().unwrap() * 1000).to_string().as_bytes()
                );
            }
        },
    );
}

fn an_unpolled_transfer_holds_up_no_other() {
    pair(
        |peer, _, vi| {
            let vi = vi.into_shared().unwrap();
            for round in 0..20_u64 {
                let (mut first, mut second) = (vi.recv(vec![0; 8]), vi.recv(vec![0; 8]));
                let other = std::thread::spawn(move || block_on(&mut second).unwrap());
                // Its waker is the latest, and its task never comes back.
                assert!(block_on(poll_once(&mut first)).is_none());
                peer.tell(round);
                assert_eq!(number(&other.join().unwrap()), !round);
                assert_eq!(number(&first.wait().unwrap()), round);
            }
        },
        |peer, nic, mut vi| {
            for _ in 0..20 {
                let round = peer.hear();
                [round, !round].iter().for_each(|value| send(nic, &mut vi, &value.to_le_bytes()));
            }
        },
    );
}

fn abandoned_transfers_go_on_and_free_their_buffers() {
    const LEN: usize = 100_000;
    pair_with(
        open,
        |peer, nic, vi| {
            let (vi, pool) = (vi.into_shared().unwrap(), nic.pool(3, LEN).unwrap());
            for seed in 0..30 {
                let mut buffer = pool.get(PATIENCE).unwrap();
                buffer.copy_from_slice(&pattern(seed, LEN));
                let mut transfer = vi.send(buffer);
                match seed {
                    0 => std::mem::forget(transfer),
                    1..15 => drop(block_on(poll_once(&mut transfer))),
                    _ => drop(transfer),
                }
            }
            eventually("the buffers", || pool.available() == 2);
            peer.meet();
        },
        |peer, nic, mut vi| {
            (0..30).for_each(|seed| expect(nic, &mut vi, &pattern(seed, LEN)));
            peer.meet();
        },
    );
}

fn dropped_receives_lose_no_message_and_hold_one_buffer() {
    pair(
        |peer, nic, vi| {
            let (vi, pool) = (vi.into_shared().unwrap(), nic.pool(2, 8).unwrap());
            let recv = || vi.recv(pool.try_get().unwrap());
            for count in 0..30 {
                for _ in 0..5 {
                    assert!(block_on(poll_once(recv())).is_none());
                }
                // The message comes to a receive that is alive, to one that has gone, or in between.
                let mut late = Some(recv());
                if count % 3 == 0 {
                    drop(late.take());
                }
                peer.tell(count);
                if count % 2 == 0 {
                    peer.meet();
                    vi.send(Vec::new()).wait().unwrap();
                }
                drop(late);
                assert_eq!(number(&recv().wait().unwrap()), count);
            }
            // A receive that has taken over a dropped one also hears of the end.
            drop(recv());
            let last = recv();
            peer.tell(30);
            assert_eq!(last.wait().unwrap_err().error().fault(), Some(Fault::Flushed));
            assert_eq!(pool.available(), 2);
        },
        |peer, nic, mut vi| {
            while let count @ ..30 = peer.hear() {
                send(nic, &mut vi, &count.to_le_bytes());
                if count % 2 == 0 {
                    peer.meet();
                }
            }
        },
    );
}

fn the_message_of_a_dropped_receive_goes_to_one_that_waits() {
    pair(
        |peer, _, vi| {
            let vi = vi.into_shared().unwrap();
            let [dropped, second, finished, last] = [(); 4].map(|()| vi.recv(vec![0; 8]));
            drop(dropped);
            peer.meet();
            assert_eq!(number(&second.wait().unwrap()), 0);
            // Only two messages come, so the last receive depends on this one's.
            std::thread::sleep(MOMENT);
            let sleeper = std::thread::spawn(|| last.wait().unwrap());
            std::thread::sleep(MOMENT);
            drop(finished);
            assert_eq!(number(&sleeper.join().unwrap()), 1);
            peer.meet();
        },
        |peer, nic, mut vi| {
            peer.meet();
            (0..2_u64).for_each(|count| send(nic, &mut vi, &count.to_le_bytes()));
            peer.meet();
        },
    );
}

fn threads_that_keep_dropping_receives_get_each_message_once() {
    const COUNT: u64 = 5000;
    pair(
        |_, _, vi| {
            let vi = vi.into_shared().unwrap();
            let receive = |seed| {
                let (mut rng, mut numbers) = (fastrand::Rng::with_seed(seed), Vec::new());
                loop {
                    let transfer = vi.recv(vec![0; 8]);
                    let outcome = match rng.u8(..4) {
                        0 => Some(transfer.wait()),
                        1 => block_on(poll_once(transfer)),
                        _ => None,
                    };
                    match outcome {
                        Some(Ok(message)) => numbers.push(number(&message)),
                        Some(Err(_)) => return numbers,
                        None => {}
                    }
                }
            };
            let mut numbers: Vec<u64> = std::thread::scope(|scope| {
                let threads = [1, 2, 3].map(|seed| scope.spawn(move || receive(seed)));
                threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
            });
            numbers.sort();
            assert!(numbers.into_iter().eq(0..COUNT));
        },
        |_, nic, mut vi| (0..COUNT).for_each(|count| send(nic, &mut vi, &count.to_le_bytes())),
    );
}

fn the_end_of_the_connection_fails_every_transfer() {
    pair_with(
        open,
        |peer, _, vi| {
            let vi = vi.into_shared().unwrap();
            let both =
                |mark| [vi.send(vec![mark; 4]), vi.recv(vec![mark; 4])].map(|one| (mark, one));
            let mut transfers: Vec<(u8, Transfer)> = (0..50).flat_map(both).collect();
            let (_, last) = transfers.pop().unwrap();
            let mut last = pin!(last);
            assert!(block_on(poll_once(&mut last)).is_none());
            peer.kill();
            assert_eq!(block_on(last).unwrap_err().error().fault(), Some(Fault::Flushed));
            for (mark, transfer) in transfers.into_iter().chain(both(99)) {
                let buffer = block_on(transfer).unwrap_err().into_inner().into_buffer();
                assert_eq!(buffer.into_owner::<Vec<u8>>().unwrap(), [mark; 4]);
            }
        },
        |peer, _, _vi| peer.meet(),
    );
}

fn what_cannot_be_posted_comes_back() {
    let nic = nic();
    let vi = nic.vi().send_cq(&nic.cq().unwrap()).create().unwrap();
    vi.post_recv(vec![0; 1]).unwrap();
    let (vi, error) = vi.into_shared().unwrap_err().into_parts();
    assert!(error.to_string().contains("1 receives"));
    vi.disconnect().unwrap();
    vi.poll_recv().unwrap();
    let vi = vi.into_shared().unwrap();
    let (descriptor, error) = vi.send(vec![7]).wait().unwrap_err().into_parts();
    assert_eq!((error.kind(), descriptor.into_buffer()[0]), (ErrorKind::Resource, 7));
    assert_eq!(vi.recv(vec![0]).wait().unwrap_err().error().fault(), Some(Fault::Flushed));
}

fn user_data_comes_back_with_its_descriptor() {
    pair(
        |_, nic, mut vi| {
            let sent = vi.send(Descriptor::from(vec![1]).user_data(u64::MAX)).unwrap();
            assert_eq!(sent.user_data(), u64::MAX);
            assert_eq!(vi.send(sent.into_buffer()).unwrap().user_data(), 0);
            let flushed =
                vi.recv(Descriptor::new(nic.buffer(1).unwrap()).user_data(3)).unwrap_err();
            vi.post_recv(flushed.into_inner()).unwrap();
            assert_eq!(vi.wait_recv(PATIENCE).unwrap().user_data(), 3);
        },
        |_, _, vi| {
            for value in [1, 2] {
                let scatter = Descriptor::from(vec![0; 1]).and(vec![0; 1].into());
                vi.post_recv(scatter.user_data(value)).unwrap();
            }
            (1..=2)
                .for_each(|value| assert_eq!(vi.wait_recv(PATIENCE).unwrap().user_data(), value));
        },
    );
}
