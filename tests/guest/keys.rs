//! No key outlives the rights that it stands for, on a device that ignores a queue pair's own rights.

use crate::rig::*;

suite! {
    [
        nothing_lands_after_a_disconnect,
        nothing_lands_after_a_close,
        nothing_lands_after_a_deregistration,
        nothing_lands_after_a_region_loses_its_rights,
        nothing_lands_after_a_vi_loses_its_rights,
        nothing_lands_after_a_vi_changes_its_tag,
        nothing_lands_in_a_flushed_receive,
        reads_go_on_at_once_when_writes_are_withdrawn,
    ]
}

fn withdrawn_by(withdraw: fn(&End, Segment)) {
    set("FAKEHW", "bnxt_re");
    zero_copy();
    connected(
        RECEPTION,
        |end| withdraw_under_writes(end, true, drop),
        |end| withdraw_under_writes(end, false, |target| withdraw(end, target)),
    );
}

fn nothing_lands_after_a_disconnect() {
    withdrawn_by(|end, _| end.vi.disconnect());
}

fn nothing_lands_after_a_close() {
    withdrawn_by(|end, _| ok!(VipCloseNic(end.handle)));
}

fn nothing_lands_after_a_deregistration() {
    withdrawn_by(|end, target| end.deregister(target));
}

fn nothing_lands_after_a_region_loses_its_rights() {
    withdrawn_by(|end, target| {
        let mut attributes =
            VIP_MEM_ATTRIBUTES { Ptag: end.ptag, EnableRdmaWrite: 0, EnableRdmaRead: 1 };
        ok!(VipSetMemAttributes(end.handle, target.pointer(), target.handle, &mut attributes));
    });
}

fn nothing_lands_after_a_vi_loses_its_rights() {
    withdrawn_by(|end, _| forbid_writes(end));
}

fn nothing_lands_after_a_vi_changes_its_tag() {
    withdrawn_by(|end, _| {
        let mut attributes = VIP_VI_ATTRIBUTES {
            Ptag: get!(VipCreatePtag(end.handle)),
            ..end.vi_attributes(end.level)
        };
        ok!(VipSetViAttributes(end.vi.0, &mut attributes));
    });
}

/// The receiver disconnects as soon as it sees the first bytes of a large send.
fn nothing_lands_in_a_flushed_receive() {
    const LEN: usize = 8 * MIB;
    zero_copy();
    connected(
        RECEPTION,
        |end| {
            let ones = end.memory(LEN).set(&vec![1; LEN]);
            end.meet();
            end.vi.take(Send, end.send(&[ones]));
            end.meet();
        },
        |end| {
            let inbox = end.memory(LEN);
            let receive = end.recv(&[inbox]);
            end.meet();
            until("the first bytes", || inbox.part(0, 1).last_byte() == 1);
            end.vi.disconnect();
            inbox.set(&vec![0; LEN]);
            end.vi.take(Recv, receive);
            end.meet();
            inbox.assert_zero();
        },
    );
}

/// The initiator is told that its queue pair leads nowhere, and so does not find out by retrying.
fn reads_go_on_at_once_when_writes_are_withdrawn() {
    zero_copy();
    connected(
        RECEPTION,
        |end| {
            let (remote, sink) = (Segment::hear(end.peer), end.memory(KIB));
            end.sent(end.read(remote, &[sink]), READ);
            end.meet();
            end.settle();
            let before = counts().create_qp;
            end.sent(end.read(remote, &[sink.set(&[0; KIB])]), READ);
            sink.assert_holds(1);
            assert_eq!(counts().create_qp, before + 1, "the read did not get a new queue pair");
        },
        |end| {
            end.target(KIB).fill(1).tell(end.peer);
            end.meet();
            forbid_writes(end);
            end.settle();
        },
    );
}
