//! Done, Wait and Notify, on work queues and on completion queues.

use std::sync::mpsc::{Receiver, Sender, channel};

use vipl_tests::ffi::*;

suite! {
    ALL => [
        done_and_wait_look_only_at_the_head,
        each_notify_gets_one_completion_in_order,
        a_cq_has_one_entry_for_each_descriptor,
        a_cq_wakes_for_a_vi_that_had_gone_quiet,
    ];
    RECEPTION => [a_cq_lists_a_send_before_its_reply];
    DELIVERY => [cq_notify_takes_one_entry_each, a_cq_is_resized_under_traffic, a_cq_that_is_spun_on_misses_nothing];
    [wait_and_notify_are_refused_on_a_bound_queue, a_destroyed_vi_leaves_no_entries, threads_take_long_turns_on_one_queue]
}

/// What a handler was given: its context's number, a VI, and a descriptor or a queue.
pub type Call = (usize, usize, usize);

pub struct Calls(Sender<Call>, Receiver<Call>);

unsafe extern "C" fn on_descriptor(
    context: VIP_PVOID,
    _: VIP_PVOID,
    vi: VIP_PVOID,
    found: *mut VIP_DESCRIPTOR,
) {
    let (number, calls) = *call!(Box::from_raw(context.cast::<(usize, Sender<Call>)>()));
    calls.send((number, vi as usize, found as usize)).unwrap();
}

unsafe extern "C" fn on_entry(
    context: VIP_PVOID,
    nic: VIP_PVOID,
    vi: VIP_PVOID,
    is_recv: VIP_BOOLEAN,
) {
    call!(on_descriptor(context, nic, vi, is_recv as _));
}

impl Calls {
    pub fn new() -> Self {
        let (sender, receiver) = channel();
        Self(sender, receiver)
    }

    fn context(&self, number: usize) -> VIP_PVOID {
        Box::into_raw(Box::new((number, self.0.clone()))).cast()
    }

    pub fn notify(&self, vi: Vi, queue: Queue, number: usize) -> VIP_RETURN {
        let notify = if queue == Send { VipSendNotify } else { VipRecvNotify };
        call!(notify(vi.0, self.context(number), Some(on_descriptor)))
    }

    pub fn notify_cq(&self, cq: VIP_CQ_HANDLE, number: usize) {
        ok!(VipCQNotify(cq, self.context(number), Some(on_entry)));
    }

    #[track_caller]
    fn next(&self) -> Call {
        self.1.recv_timeout(vipl_tests::PATIENCE).expect("a handler runs")
    }

    pub fn assert_none(&self) {
        assert_eq!(self.1.try_recv().ok(), None);
    }
}

fn next_entry(cq: VIP_CQ_HANDLE) -> (Vi, Queue) {
    let mut vi = null_mut();
    let is_recv: VIP_BOOLEAN = get!(VipCQWait(cq, PATIENCE, &mut vi));
    (Vi(vi), [Send, Recv][is_recv as usize])
}

fn assert_no_entry(cq: VIP_CQ_HANDLE) {
    gives!(VIP_NOT_DONE, VipCQDone(cq, &mut null_mut(), &mut 0));
    gives!(VIP_TIMEOUT, VipCQWait(cq, 0, &mut null_mut(), &mut 0));
}

fn done_and_wait_look_only_at_the_head(level: u16) {
    connected(
        level,
        |end| {
            for queue in [Send, Recv] {
                assert_eq!(end.vi.done(queue), (VIP_DESCRIPTOR_ERROR, null_mut()));
                assert_eq!(end.vi.wait(queue, VIP_INFINITE), (VIP_DESCRIPTOR_ERROR, null_mut()));
            }
            let (first, second) = (end.recv(&[]), end.recv(&[]));
            assert_eq!(end.vi.done(Recv), (VIP_NOT_DONE, null_mut()));
            for timeout in [0, 20] {
                let began = std::time::Instant::now();
                assert_eq!(end.vi.wait(Recv, timeout), (VIP_TIMEOUT, null_mut()));
                assert!(began.elapsed().as_millis() >= timeout.into());
            }
            let vi = end.vi;
            let waiter = blocked(move || Shared::new(vi.wait(Recv, VIP_INFINITE)));
            assert_eq!(vi.done(Recv).0, VIP_NOT_DONE, "Done does not wait behind Wait");
            end.meet();
            assert_eq!(waiter.join().unwrap().get(), (VIP_SUCCESS, first.pointer));
            second.await_status();
            assert_eq!(
                vi.query().2,
                [VIP_TRUE, VIP_FALSE],
                "a finished descriptor is still queued"
            );
            assert_eq!(vi.done(Recv), (VIP_SUCCESS, second.pointer));
            assert_eq!(vi.query().2, [VIP_TRUE; 2]);
        },
        |end| {
            end.meet();
            (0..2).for_each(|_| _ = end.sent(end.send(&[]), SENT));
        },
    );
}

fn each_notify_gets_one_completion_in_order(level: u16) {
    let run = |end: &End, queue: Queue| {
        let calls = Calls::new();
        let post = || end.vi.post(queue, end.descriptor(0, &[]));
        // The first handler comes before its descriptor, and the third after its completion.
        assert_eq!([0, 1].map(|number| calls.notify(end.vi, queue, number)), [VIP_SUCCESS; 2]);
        if queue == Send {
            end.meet();
        }
        let posted = [post(), post(), post(), post()];
        if queue == Recv {
            end.meet();
        }
        posted[3].await_status();
        assert_eq!(calls.notify(end.vi, queue, 2), VIP_SUCCESS);
        for (number, descriptor) in posted[..3].iter().enumerate() {
            assert_eq!(calls.next(), (number, end.vi.0 as usize, descriptor.pointer as usize));
        }
        assert_eq!(end.vi.done(queue), (VIP_SUCCESS, posted[3].pointer));

        end.meet();
        end.vi.disconnect();
        let flushed = post();
        assert_eq!(calls.notify(end.vi, queue, 3), VIP_SUCCESS);
        end.vi.disconnect();
        assert_eq!(calls.next(), (3, end.vi.0 as usize, flushed.pointer as usize));
        assert_ne!(flushed.status() & FLUSHED, 0);
    };
    connected(level, |end| run(end, Send), |end| run(end, Recv));
}

/// Connects `count` VIs whose queues all complete on `cq`.
fn on_one_cq(end: &End, cq: VIP_CQ_HANDLE, count: usize) -> Vec<Vi> {
    (0..count).map(|_| end.join(end.vi_with(end.vi_attributes(end.level), [cq; 2]))).collect()
}

fn a_cq_has_one_entry_for_each_descriptor(level: u16) {
    let run = |end: &End| {
        // It has room for 16 entries, and must grow.
        let cq = end.cq();
        let vis = on_one_cq(end, cq, 3);
        let post = |queue| -> Vec<std::collections::VecDeque<_>> {
            let fill = |vi: &Vi| (0..20).map(|_| vi.post(queue, end.descriptor(0, &[]))).collect();
            vis.iter().map(fill).collect()
        };
        let receives = post(Recv);
        assert_no_entry(cq);
        end.meet();
        let mut posted = [post(Send), receives];
        for _ in 0..2 * 3 * 20 {
            let (vi, queue) = next_entry(cq);
            let index = vis.iter().position(|known| known.0 == vi.0).expect("one of ours");
            let oldest = posted[queue as usize][index].pop_front().expect("no entry too many");
            assert_eq!(vi.done(queue), (VIP_SUCCESS, oldest.pointer));
        }
        assert_no_entry(cq);

        let flushed = vis[0].post(Recv, end.descriptor(0, &[]));
        end.meet();
        vis[0].disconnect();
        assert_eq!(next_entry(cq).1, Recv);
        assert_eq!(vis[0].done(Recv), (VIP_DESCRIPTOR_ERROR, flushed.pointer));
    };
    connected(level, run, run);
}

fn a_cq_lists_a_send_before_its_reply(level: u16) {
    const ROUNDS: usize = 200;
    connected(
        level,
        |end| {
            let cq = end.cq();
            let vi = on_one_cq(end, cq, 1)[0];
            for _ in 0..ROUNDS {
                end.meet();
                vi.post(Recv, end.descriptor(0, &[]));
                vi.post(Send, end.descriptor(0, &[]));
                for queue in [Send, Recv] {
                    assert_eq!(next_entry(cq).1, queue);
                    assert_eq!(vi.done(queue).0, VIP_SUCCESS);
                }
            }
            end.meet();
        },
        |end| {
            let vi = on_one_cq(end, null_mut(), 1)[0];
            for _ in 0..ROUNDS {
                let request = vi.post(Recv, end.descriptor(0, &[]));
                end.meet();
                vi.expect(Recv, request, RECEIVED);
                vi.expect(Send, vi.post(Send, end.descriptor(0, &[])), SENT);
            }
            end.meet();
        },
    );
}

fn a_cq_wakes_for_a_vi_that_had_gone_quiet(level: u16) {
    // Enough traffic on the first VI for the CQ to stop visiting the others.
    let turns = || [1].into_iter().chain([0; 1200]).chain([1, 2, 0]);
    connected(
        level,
        |end| {
            let cq = end.cq();
            let vis = on_one_cq(end, cq, 3);
            turns().for_each(|turn| _ = vis[turn].post(Recv, end.descriptor(0, &[])));
            for (number, turn) in turns().enumerate() {
                if turn != 0 || number == 1 || number > 1200 {
                    end.meet();
                }
                let (mut vi, mut is_recv) = (null_mut(), 0);
                until("an entry", || {
                    (call!(VipCQDone(cq, &mut vi, &mut is_recv)) == VIP_SUCCESS).then_some(())
                });
                assert_eq!(
                    (vi, is_recv, vis[turn].done(Recv).0),
                    (vis[turn].0, VIP_TRUE, VIP_SUCCESS)
                );
            }
        },
        |end| {
            let vis = on_one_cq(end, null_mut(), 3);
            for (number, turn) in turns().enumerate() {
                if turn != 0 || number == 1 || number > 1200 {
                    end.meet();
                }
                vis[turn].post(Send, end.descriptor(0, &[]));
            }
        },
    );
}

/// Long polling by one thread takes the shortest way through the library.
fn a_cq_that_is_spun_on_misses_nothing(level: u16) {
    const COUNT: usize = 1000;
    const BURST: usize = 50;
    let length = |number: usize| [8, 8, 33, 8, 2000, 8, 8, 5000][number % 8];
    let spin = |cq| {
        let (began, mut vi, mut is_recv) = (std::time::Instant::now(), null_mut(), 0);
        while call!(VipCQDone(cq, &mut vi, &mut is_recv)) == VIP_NOT_DONE {
            assert!(began.elapsed() < vipl_tests::PATIENCE, "no entry came");
        }
        assert_eq!(is_recv, VIP_TRUE);
        Vi(vi)
    };
    connected(
        level,
        |end| {
            let (cq, room) = (end.cq(), end.memory(COUNT * 5000));
            let vis = on_one_cq(end, cq, 3);
            let mut posted = [(); 3].map(|()| std::collections::VecDeque::new());
            for number in 0..COUNT {
                let data = room.part(number * 5000, length(number));
                let receive = vis[number % 3].post(Recv, end.descriptor(0, &[data]));
                posted[number % 3].push_back((receive, data, number));
            }
            let spare = vis[0].post(Recv, end.descriptor(0, &[]));
            end.meet();
            for number in 0..COUNT {
                if number % BURST == 0 {
                    (0..5000)
                        .for_each(|_| gives!(VIP_NOT_DONE, VipCQDone(cq, &mut null_mut(), &mut 0)));
                    end.sent(end.send(&[]), SENT);
                }
                let vi = spin(cq);
                let index = vis.iter().position(|known| known.0 == vi.0).expect("one of ours");
                let (receive, data, number) = posted[index].pop_front().expect("no entry too many");
                assert_eq!(vi.done(Recv), (VIP_SUCCESS, receive.pointer));
                data.assert_holds(number);
            }
            assert_no_entry(cq);
            end.peer.kill();
            assert_eq!(spin(cq).done(Recv), (VIP_DESCRIPTOR_ERROR, spare.pointer));
        },
        |end| {
            let (vis, room) = (on_one_cq(end, null_mut(), 3), end.memory(COUNT * 5000));
            let requests = [(); COUNT / BURST].map(|()| end.recv(&[]));
            end.meet();
            for number in 0..COUNT {
                if number % BURST == 0 {
                    end.received(requests[number / BURST], RECEIVED);
                }
                let data = room.part(number * 5000, length(number)).fill(number);
                vis[number % 3].post(Send, end.descriptor(0, &[data]));
            }
        },
    );
}

fn cq_notify_takes_one_entry_each(level: u16) {
    connected(
        level,
        |end| {
            let (cq, calls) = (end.cq(), Calls::new());
            let vi = on_one_cq(end, cq, 1)[0];
            let receives = [(); 3].map(|()| vi.post(Recv, end.descriptor(0, &[])));
            calls.notify_cq(cq, 0);
            end.meet();
            assert_eq!(calls.next(), (0, vi.0 as usize, VIP_TRUE as usize));
            receives[2].await_status();
            calls.notify_cq(cq, 1);
            assert_eq!(calls.next(), (1, vi.0 as usize, VIP_TRUE as usize));
            assert_eq!(next_entry(cq).1, Recv);
            assert_no_entry(cq);
            calls.assert_none();
        },
        |end| {
            let vi = on_one_cq(end, null_mut(), 1)[0];
            end.meet();
            (0..3).for_each(|_| _ = vi.post(Send, end.descriptor(0, &[])));
        },
    );
}

fn a_cq_is_resized_under_traffic(level: u16) {
    connected(
        level,
        |end| {
            let cq = end.cq();
            let vi = on_one_cq(end, cq, 1)[0];
            let receives: Vec<_> =
                (0..500).map(|_| vi.post(Recv, end.descriptor(0, &[]))).collect();
            let waiter = blocked(move || (0..500).for_each(|_| assert_eq!(next_entry(cq).1, Recv)));
            end.meet();
            let mut sizes = [1, 5000, 2, 64].into_iter().cycle();
            until("all entries", || {
                ok!(VipResizeCQ(cq, sizes.next().unwrap()));
                waiter.is_finished().then_some(())
            });
            assert_no_entry(cq);
            for receive in receives {
                assert_eq!(vi.done(Recv), (VIP_SUCCESS, receive.pointer));
            }
        },
        |end| {
            let vi = on_one_cq(end, null_mut(), 1)[0];
            end.meet();
            (0..500).for_each(|_| _ = vi.post(Send, end.descriptor(0, &[])));
        },
    );
}

fn wait_and_notify_are_refused_on_a_bound_queue() {
    let (nic, calls) = (Nic::open(), Calls::new());
    let vi = nic.vi_with(nic.vi_attributes(DELIVERY), [null_mut(), nic.cq()]);
    assert_eq!(vi.wait(Recv, 0), (VIP_ERROR_RESOURCE, null_mut()));
    assert_eq!(calls.notify(vi, Recv, 0), VIP_ERROR_RESOURCE);
    vi.expect(Send, vi.post(Send, nic.descriptor(0, &[])), SENT | FLUSHED);
}

fn a_destroyed_vi_leaves_no_entries() {
    let nic = Nic::open();
    let cq = nic.cq();
    let [gone, kept] = [(); 2].map(|()| nic.vi_with(nic.vi_attributes(DELIVERY), [cq; 2]));
    for vi in [gone, kept, gone] {
        vi.post(Send, nic.descriptor(0, &[]));
    }
    gone.destroy();
    assert_eq!(next_entry(cq).0.0, kept.0);
    assert_no_entry(cq);
}

/// A thread that uses a VI alone for long gets a cheaper way to lock it, which the other takes away.
fn threads_take_long_turns_on_one_queue() {
    let nic = Nic::open();
    let (vi, descriptor) = (nic.vi(DELIVERY), nic.descriptor(0, &[]));
    let shared = Shared::new((vi, descriptor));
    let turn = move |count: usize| {
        let (vi, descriptor) = shared.get();
        (0..count).for_each(|_| _ = vi.post(Recv, descriptor));
    };
    let long = std::thread::spawn(move || turn(200_000));
    let mut short = 0;
    while !long.is_finished() {
        std::thread::sleep(std::time::Duration::from_micros(300));
        turn(10);
        short += 10;
    }
    vi.disconnect();
    let dequeued = std::iter::repeat_with(|| vi.done(Recv).1).take_while(|found| !found.is_null());
    assert_eq!(dequeued.count(), 200_000 + short);
}
