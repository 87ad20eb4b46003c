//! What `vipl_ext.h` adds, at every reliability level.

use vipl_tests::ffi::*;

suite! {
    ALL => [
        an_event_descriptor_shows_each_completion,
        vis_draw_from_a_shared_queue_in_order,
        messages_of_every_size_cross_a_suspension,
    ];
}

fn is_readable(fd: i32, milliseconds: VIP_ULONG) -> bool {
    let mut watched = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    call!(libc::poll(&mut watched, 1, milliseconds as i32)) == 1
}

fn an_event_descriptor_shows_each_completion(level: u16) {
    let run = |end: &End, queue: Queue| {
        let event_fd = if queue == Send { VipxSendEventFd } else { VipxRecvEventFd };
        let fd = get!(event_fd(end.vi.0));
        for len in SIZES {
            let data = end.memory(len);
            let receive = (queue == Recv).then(|| end.recv(&[data]));
            assert_eq!(end.vi.done(queue).1, null_mut());
            assert!(!is_readable(fd, 0));
            end.meet();
            let posted = receive.unwrap_or_else(|| end.send(&[data.fill(len)]));
            assert!(is_readable(fd, PATIENCE));
            assert_eq!(end.vi.done(queue), (VIP_SUCCESS, posted.pointer));
            data.assert_holds(len);
        }
    };
    connected(level, |end| run(end, Send), |end| run(end, Recv));
}

fn vis_draw_from_a_shared_queue_in_order(level: u16) {
    connected(
        level,
        |end| {
            let srq = get!(VipxCreateSrq(end.handle, end.ptag));
            let (mut attributes, none) = (end.vi_attributes(level), null_mut());
            let vis = [(); 3].map(|()| {
                end.join(Vi(get!(VipxCreateViWithSrq(
                    end.handle,
                    &mut attributes,
                    none,
                    none,
                    srq
                ))))
            });
            let receives = SIZES.map(|len| {
                let data = end.memory(len);
                let receive = end.descriptor(0, &[data]);
                ok!(VipxPostSrqRecv(srq, receive.pointer, receive.handle));
                (receive, data)
            });
            for (number, (receive, data)) in receives.into_iter().enumerate() {
                let left: VIP_ULONG = get!(VipxQuerySrq(srq));
                assert_eq!(left as usize, SIZES.len() - number);
                end.meet();
                vis[number % 3].expect(Recv, receive, RECEIVED);
                data.assert_holds(number);
            }
            end.meet();
            gives!(VIP_ERROR_RESOURCE, VipxDestroySrq(srq));
            vis.into_iter().for_each(Vi::destroy);
            ok!(VipxDestroySrq(srq));
        },
        |end| {
            let vis = [(); 3].map(|()| end.join(end.vi(level)));
            for (number, len) in SIZES.into_iter().enumerate() {
                let (vi, send) =
                    (vis[number % 3], end.descriptor(0, &[end.memory(len).fill(number)]));
                end.meet();
                vi.expect(Send, vi.post(Send, send), SENT);
            }
            end.meet();
        },
    );
}

fn messages_of_every_size_cross_a_suspension(level: u16) {
    connected(
        level,
        |end| {
            let receives = SIZES.map(|len| end.memory(len)).map(|data| (end.recv(&[data]), data));
            end.meet();
            ok!(VipxSuspend(PATIENCE, 0));
            end.meet();
            end.meet();
            ok!(VipxResume());
            for (receive, data) in receives {
                end.received(receive, RECEIVED);
                data.assert_holds(data.len);
            }
            end.assert_no_error();
        },
        |end| {
            // Most are posted as the peer leaves, and the rest while it is away.
            let send = |len: &usize| end.send(&[end.memory(*len).fill(*len)]);
            let (early, late) = SIZES.split_at(SIZES.len() - 4);
            end.meet();
            let mut sends: Vec<_> = early.iter().map(send).collect();
            end.meet();
            sends.extend(late.iter().map(send));
            assert_eq!(end.vi.state(), VIP_STATE_CONNECTED);
            end.meet();
            sends.into_iter().for_each(|posted| _ = end.sent(posted, SENT));
        },
    );
}
