//! Client/server and peer-to-peer connections, and the table of states.

use vipl_tests::ffi::*;

suite! {
    ALL => [
        each_side_learns_the_others_attributes,
        a_vi_connects_again_and_again,
        peer_requests_pair_up,
        an_idle_vi_flushes_sends_and_keeps_receives,
    ];
    [
        a_rejected_vi_is_idle_and_keeps_its_receives,
        a_mismatch_leaves_the_request_open,
        discriminators_match_by_length_and_bytes,
        a_request_finds_no_match_and_a_wait_times_out,
        an_accept_after_the_client_gave_up_times_out,
        mismatched_peer_requests_fail_on_both_sides,
        a_lone_peer_request_times_out,
        a_peer_request_never_pairs_with_a_waiter,
        only_an_idle_vi_connects,
        attributes_change_as_the_state_allows,
        another_job_is_no_waiter,
    ]
}

/// Two processes with a NIC each. The second stays until the first is done.
fn apart(first: impl FnOnce(&Nic, &Peer), second: impl FnOnce(&Nic, &Peer)) {
    two(
        |peer| {
            first(&Nic::beside(peer), peer);
            peer.meet();
        },
        |peer| {
            second(&Nic::beside(peer), peer);
            peer.meet();
        },
    );
}

fn request(nic: &Nic, vi: Vi, to: &[u8], timeout: VIP_ULONG) -> VIP_RETURN {
    call!(VipConnectRequest(
        vi.0,
        nic.here("").raw(),
        nic.there(to).raw(),
        timeout,
        &mut Default::default()
    ))
}

pub fn request_peer(nic: &Nic, vi: Vi, [own, other]: [&str; 2], timeout: VIP_ULONG) {
    ok!(VipConnectPeerRequest(vi.0, nic.here(own).raw(), nic.there(other).raw(), timeout));
}

fn each_side_learns_the_others_attributes(level: u16) {
    let attributes = |write: bool| VIP_VI_ATTRIBUTES {
        ReliabilityLevel: level,
        MaxTransferSize: 40_000,
        EnableRdmaWrite: write.into(),
        ..Default::default()
    };
    let vi = |nic: &Nic, write| {
        nic.vi_with(VIP_VI_ATTRIBUTES { Ptag: nic.ptag, ..attributes(write) }, [null_mut(); 2])
    };
    apart(
        |nic, _| {
            let vi = vi(nic, false);
            assert_eq!(nic.ask(vi, b"rank\0 7", b"server"), (VIP_SUCCESS, attributes(true)));
            assert_eq!(vi.state(), VIP_STATE_CONNECTED);
        },
        |nic, _| {
            let ((conn, from, theirs), vi) = (nic.wait("server"), vi(nic, true));
            assert_eq!((from.host(), from.discriminator()), (&nic.peer_host[..], &b"rank\0 7"[..]));
            assert_eq!(theirs, attributes(false));
            ok!(VipConnectAccept(conn, vi.0));
            assert_eq!(vi.state(), VIP_STATE_CONNECTED);
            gives!(VIP_INVALID_PARAMETER, VipConnectReject(conn));
        },
    );
}

fn a_vi_connects_again_and_again(level: u16) {
    connected(
        level,
        |end| {
            for round in 0..4 {
                end.meet();
                end.sent(end.send(&[end.memory(100).fill(round)]), SENT);
                end.vi.disconnect();
                end.join(end.vi);
            }
            end.assert_no_error();
        },
        |end| {
            for round in 0..4 {
                let inbox = end.memory(100);
                let (filled, spare) = (end.recv(&[inbox]), end.recv(&[inbox]));
                end.meet();
                let error = end.expect_error(VIP_ERROR_CONN_LOST, end.vi);
                assert_eq!(
                    (error.ResourceCode, error.DescriptorPtr),
                    (VIP_RESOURCE_VI, null_mut())
                );
                assert_eq!(end.vi.state(), VIP_STATE_ERROR);
                end.received(filled, RECEIVED);
                inbox.assert_holds(round);
                end.received(spare, RECEIVED | FLUSHED);
                end.received(end.recv(&[]), RECEIVED | FLUSHED);
                end.sent(end.send(&[]), SENT | FLUSHED);
                end.vi.disconnect();
                end.join(end.vi);
            }
        },
    );
}

fn peer_requests_pair_up(level: u16) {
    let run = |nic: &Nic, peer: &Peer, names: [[&str; 2]; 3], is_first: bool| {
        let vis = names.map(|_| nic.vi(level));
        let receives = vis.map(|vi| vi.post(Recv, nic.descriptor(0, &[])));
        if !is_first {
            peer.meet();
        }
        for (vi, names) in vis.into_iter().zip(names) {
            request_peer(nic, vi, names, PATIENCE);
            if is_first {
                assert_eq!(vi.state(), VIP_STATE_CONNECT_PENDING);
                gives!(VIP_NOT_DONE, VipConnectPeerDone(vi.0, &mut Default::default()));
            }
        }
        if is_first {
            peer.meet();
        }
        for (index, vi) in vis.into_iter().enumerate() {
            // The first side makes no call until it is connected.
            if is_first {
                vi.await_state(VIP_STATE_CONNECTED);
            }
            let theirs: VIP_VI_ATTRIBUTES = get!(VipConnectPeerWait(vi.0));
            assert_eq!(theirs, VIP_VI_ATTRIBUTES { Ptag: null_mut(), ..nic.vi_attributes(level) });
            vi.expect(
                Send,
                vi.post(Send, nic.descriptor(0, &[]).with_immediate(index as u32)),
                SENT,
            );
            vi.expect(Recv, receives[index], RECEIVED | VIP_STATUS_IMMEDIATE);
            assert_eq!(receives[index].control().ImmediateData, index as u32);
        }
    };
    apart(
        |nic, peer| run(nic, peer, [["a", "b"], ["a", "c"], ["same", "same"]], true),
        |nic, peer| run(nic, peer, [["b", "a"], ["c", "a"], ["same", "same"]], false),
    );
}

fn an_idle_vi_flushes_sends_and_keeps_receives(level: u16) {
    let nic = Nic::open();
    let vi = nic.vi(level);
    let receive = vi.post(Recv, nic.descriptor(0, &[]));
    for state in [VIP_STATE_IDLE, VIP_STATE_CONNECT_PENDING] {
        if state == VIP_STATE_CONNECT_PENDING {
            request_peer(&nic, vi, ["a", "b"], VIP_INFINITE);
        }
        vi.expect(Send, vi.post(Send, nic.descriptor(0, &[])), SENT | FLUSHED);
        assert_eq!((vi.state(), receive.status()), (state, 0));
    }
    vi.disconnect();
    assert_eq!(receive.status(), RECEIVED | FLUSHED);
    nic.assert_no_error();
}

fn a_rejected_vi_is_idle_and_keeps_its_receives() {
    apart(
        |nic, _| {
            let vi = nic.vi(DELIVERY);
            let receive = vi.post(Recv, nic.descriptor(0, &[]));
            assert_eq!(nic.ask(vi, b"", b"server").0, VIP_REJECT);
            assert_eq!((vi.state(), receive.status()), (VIP_STATE_IDLE, 0));
            nic.connect(vi);
            vi.expect(Recv, receive, RECEIVED);
        },
        |nic, _| {
            let ((conn, ..), vi) = (nic.wait("server"), nic.vi(DELIVERY));
            ok!(VipConnectReject(conn));
            gives!(VIP_INVALID_PARAMETER, VipConnectAccept(conn, vi.0));
            nic.accept(vi);
            vi.post(Send, nic.descriptor(0, &[]));
        },
    );
}

fn a_mismatch_leaves_the_request_open() {
    apart(
        |nic, _| nic.connect(nic.vi(DELIVERY)),
        |nic, _| {
            let (conn, ..) = nic.wait("server");
            let short =
                VIP_VI_ATTRIBUTES { MaxTransferSize: 32_768, ..nic.vi_attributes(DELIVERY) };
            let (other_level, short) = (nic.vi(RECEPTION), nic.vi_with(short, [null_mut(); 2]));
            gives!(VIP_INVALID_RELIABILITY_LEVEL, VipConnectAccept(conn, other_level.0));
            gives!(VIP_INVALID_MTU, VipConnectAccept(conn, short.0));
            assert_eq!([other_level.state(), short.state()], [VIP_STATE_IDLE; 2]);
            ok!(VipConnectAccept(conn, nic.vi(DELIVERY | VIP_SERVICE_DFC).0));
        },
    );
}

fn discriminators_match_by_length_and_bytes() {
    const NAMES: [&[u8]; 5] = [b"", b"\0", b"\0\0", b"\0\x01", &[0xFF; 64]];
    apart(
        |nic, _| {
            for name in NAMES.into_iter().rev() {
                assert_eq!(nic.ask(nic.vi(DELIVERY), name, name).0, VIP_SUCCESS);
            }
        },
        |nic, _| {
            let nic = Shared::new(nic);
            std::thread::scope(|scope| {
                for name in NAMES {
                    scope.spawn(move || {
                        let (conn, from, _) = nic.get().wait(name);
                        assert_eq!(from.discriminator(), name);
                        ok!(VipConnectAccept(conn, nic.get().vi(DELIVERY).0));
                    });
                }
            });
        },
    );
}

fn a_request_finds_no_match_and_a_wait_times_out() {
    apart(
        |nic, peer| {
            let vi = nic.vi(DELIVERY);
            assert_eq!(request(nic, vi, b"nobody", 0), VIP_INVALID_PARAMETER);
            // First the peer's host has no port open, and then it has.
            for _ in 0..2 {
                assert_eq!(request(nic, vi, b"nobody", PATIENCE), VIP_NO_MATCH);
                assert_eq!(vi.state(), VIP_STATE_IDLE);
                peer.meet();
                peer.meet();
            }
        },
        |nic, peer| {
            for timeout in [0, 30] {
                peer.meet();
                let (mut from, mut conn) = (nic.here(""), 5 as _);
                gives!(
                    VIP_TIMEOUT,
                    VipConnectWait(
                        nic.handle,
                        nic.here("other").raw(),
                        timeout,
                        from.raw(),
                        &mut Default::default(),
                        &mut conn
                    )
                );
                assert_eq!(conn as usize, 5);
                peer.meet();
            }
        },
    );
}

fn an_accept_after_the_client_gave_up_times_out() {
    apart(
        |nic, peer| {
            let vi = nic.vi(DELIVERY);
            until("a waiter", || (request(nic, vi, b"server", 1500) == VIP_TIMEOUT).then_some(()));
            assert_eq!(vi.state(), VIP_STATE_IDLE);
            peer.meet();
        },
        |nic, peer| {
            let ((conn, ..), vi) = (nic.wait("server"), nic.vi(DELIVERY));
            peer.meet();
            gives!(VIP_TIMEOUT, VipConnectAccept(conn, vi.0));
            assert_eq!(vi.state(), VIP_STATE_IDLE);
        },
    );
}

fn mismatched_peer_requests_fail_on_both_sides() {
    let run = |nic: &Nic, level, names| {
        let vi = nic.vi(level);
        request_peer(nic, vi, names, PATIENCE);
        gives!(VIP_INVALID_RELIABILITY_LEVEL, VipConnectPeerWait(vi.0, &mut Default::default()));
        assert_eq!(vi.state(), VIP_STATE_IDLE);
    };
    apart(|nic, _| run(nic, DELIVERY, ["a", "b"]), |nic, _| run(nic, RECEPTION, ["b", "a"]));
}

fn a_lone_peer_request_times_out() {
    let nic = Nic::open();
    let (vi, mut attributes) = (nic.vi(DELIVERY), Default::default());
    gives!(VIP_INVALID_STATE, VipConnectPeerDone(vi.0, &mut attributes));
    gives!(
        VIP_INVALID_PARAMETER,
        VipConnectPeerRequest(vi.0, nic.here("a").raw(), nic.here("b").raw(), 0)
    );
    request_peer(&nic, vi, ["same", "same"], 100);
    gives!(VIP_TIMEOUT, VipConnectPeerWait(vi.0, &mut attributes));
    assert_eq!(vi.state(), VIP_STATE_IDLE);
    gives!(VIP_INVALID_STATE, VipConnectPeerWait(vi.0, &mut attributes));
}

fn a_peer_request_never_pairs_with_a_waiter() {
    apart(
        |nic, peer| {
            let vi = nic.vi(DELIVERY);
            peer.meet();
            request_peer(nic, vi, ["client", "server"], 500);
            gives!(VIP_TIMEOUT, VipConnectPeerWait(vi.0, &mut Default::default()));
            assert_eq!(nic.ask(vi, b"real", b"server").0, VIP_REJECT);
        },
        |nic, peer| {
            peer.meet();
            let (conn, from, _) = nic.wait("server");
            assert_eq!(from.discriminator(), b"real");
            ok!(VipConnectReject(conn));
        },
    );
}

fn only_an_idle_vi_connects() {
    connected(
        DELIVERY,
        |end| {
            assert_eq!(request(end, end.vi, b"server", PATIENCE), VIP_INVALID_STATE);
            gives!(
                VIP_INVALID_STATE,
                VipConnectPeerRequest(
                    end.vi.0,
                    end.here("a").raw(),
                    end.there("b").raw(),
                    PATIENCE
                )
            );
            assert_eq!(end.ask(end.nic.vi(DELIVERY), b"", b"server").0, VIP_REJECT);
            end.settle();
        },
        |end| {
            let (conn, ..) = end.wait("server");
            gives!(VIP_INVALID_STATE, VipConnectAccept(conn, end.vi.0));
            ok!(VipConnectReject(conn));
            end.settle();
        },
    );
}

fn attributes_change_as_the_state_allows() {
    let run = |end: &End| {
        let (before, tag) = (end.vi.query().1, get!(VipCreatePtag(end.handle)));
        let mut all = VIP_VI_ATTRIBUTES {
            ReliabilityLevel: RECEPTION,
            MaxTransferSize: 1000,
            Ptag: tag,
            ..Default::default()
        };
        gives!(VIP_INVALID_STATE, VipSetViAttributes(end.vi.0, &mut all));
        assert_eq!(end.vi.query().1, before);
        let mut some = VIP_VI_ATTRIBUTES { Ptag: tag, EnableRdmaRead: VIP_FALSE, ..before };
        ok!(VipSetViAttributes(end.vi.0, &mut some));
        assert_eq!(end.vi.query().1, some);
        end.meet();
        end.vi.disconnect();
        ok!(VipSetViAttributes(end.vi.0, &mut all));
        assert_eq!(end.join(end.vi).query().1, all);
    };
    connected(DELIVERY, run, run);
}

fn another_job_is_no_waiter() {
    two(
        |peer| {
            let nic = Nic::beside(peer);
            peer.meet();
            assert_eq!(request(&nic, nic.vi(DELIVERY), b"server", PATIENCE), VIP_NO_MATCH);
            peer.meet();
        },
        |peer| {
            vipl_tests::set("VIPL_JOB", format!("other-{}", std::process::id()));
            let nic = Nic::beside(peer);
            let listener = get!(VipxListen(nic.handle, nic.here("server").raw()));
            peer.meet();
            peer.meet();
            gives!(
                VIP_TIMEOUT,
                VipxListenerWait(
                    listener,
                    0,
                    nic.here("").raw(),
                    &mut Default::default(),
                    &mut null_mut()
                )
            );
        },
    );
}
