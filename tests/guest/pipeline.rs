//! Payloads that the device moves ahead of earlier requests, and into receives that have been offered.
//! These cases also run on the ideal NIC, which gives an ended key out again as mlx5 does.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;

use crate::rig::*;

suite! {
    [
        overlapping_work_takes_effect_in_order,
        so_it_does_under_reliable_reception,
        so_it_does_on_an_unreliable_vi,
        no_write_passes_a_message_that_has_no_receive,
        no_write_passes_a_message_that_is_too_long,
        a_last_word_follows_the_status_of_an_earlier_message,
        a_long_send_delivers_immediate_data_without_the_flag,
        a_message_may_end_just_past_a_rails_part,
        a_message_arrives_though_its_sender_exits,
        a_send_succeeds_though_its_receiver_disconnects,
        an_offered_receive_ends_with_its_region,
        an_ended_handle_stays_ended,
        each_message_arrives_once_while_rights_change,
        no_write_lands_twice_while_rights_change,
        no_flushed_send_has_arrived_while_rights_change,
        a_source_is_deregistered_under_its_writes,
    ]
}

const LARGE: usize = 64 * KIB;
const HOLDS: u16 = VIP_SERVICE_DFC;

/// One large message each way, after which both ends offer their receives.
fn start_offers(end: &End) {
    let receive = end.recv(&[end.memory(LARGE)]);
    end.meet();
    end.sent(end.send(&[end.memory(LARGE)]), SENT);
    end.received(receive, RECEIVED);
    end.meet();
}

/// Leaves the peer with the key of `remote`, and with offers on their way.
fn prepare_writes(end: &End, remote: Option<Segment>) {
    if let Some(remote) = remote {
        end.sent(end.write(remote, &[end.memory(LARGE)]), WRITTEN);
    }
    start_offers(end);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Send,
    SendWithImmediate,
    Write,
    WriteWithImmediate,
    Read,
}

/// One descriptor. It moves `len` bytes between those offsets of the two ends' arenas.
#[derive(Clone, Copy, Debug)]
struct Work {
    kind: Kind,
    near: usize,
    far: usize,
    len: usize,
}

const ARENA: usize = 768 * KIB;
const LONGEST: usize = 96 * KIB;

/// The last is a send, by which the server knows that all has landed.
fn plan(rng: &mut Rng, has_reads: bool) -> Vec<Work> {
    use Kind::*;
    let kinds = [Send, Send, SendWithImmediate, Write, Write, WriteWithImmediate, Read];
    let work = |index| {
        let kind = if index == 15 { Send } else { kinds[rng.usize(..6 + usize::from(has_reads))] };
        let len = if rng.u8(..3) == 0 { rng.usize(1..300) } else { rng.usize(LARGE..LONGEST) };
        Work { kind, near: rng.usize(..ARENA - LONGEST), far: rng.usize(..ARENA - LONGEST), len }
    };
    (0..16).map(work).collect()
}

/// Receives and the targets of RDMA all lie in one arena, which must end as if each descriptor had
/// waited for the one before.
fn takes_effect_in_order(level: u16) {
    zero_copy();
    let seed = vipl_tests::setting("TEST_VIPL_SEED").unwrap_or_else(|| fastrand::u32(..).into());
    let rounds = vipl_tests::setting("TEST_VIPL_ROUNDS").unwrap_or(6);
    println!("TEST_VIPL_SEED={seed}");
    let run = |end: &End, is_client: bool| {
        let (source, arena) = (end.memory(ARENA).fill(1), end.target(ARENA).tell(end.peer));
        let (remote, sinks) = (Segment::hear(end.peer), end.memory(16 * LONGEST));
        let (mut rng, mut model) = (Rng::with_seed(seed), vec![0; ARENA]);
        for round in 0..rounds {
            let works = plan(&mut rng, level != UNRELIABLE);
            // In every other round, the receives race with their messages.
            if round % 2 == 1 {
                end.meet();
            }
            let messages = works.iter().filter(|it| !matches!(it.kind, Kind::Write | Kind::Read));
            let post = |work: &Work| end.recv(&[arena.part(work.far, LONGEST)]);
            let receives: Vec<_> = messages.filter(|_| !is_client).map(post).collect();
            if round % 2 == 0 {
                end.meet();
            }
            let (mut posted, mut fence) = (Vec::new(), 0);
            for (index, &Work { kind, near, far, len }) in works.iter().enumerate() {
                let (from, to) = (source.part(near, len), remote.part(far, len));
                let (sink, halves) = (sinks.part(index * LONGEST, len), len / 2);
                let from_two = [from.part(0, halves), from.part(halves, len - halves)];
                let from = if index % 4 == 0 { &from_two[..] } else { &[from] };
                let expected = model[far..][..len].to_vec();
                if kind != Kind::Read {
                    model[far..][..len].copy_from_slice(&source.bytes()[near..][..len]);
                }
                let (descriptor, status) = match kind {
                    Kind::Send | Kind::SendWithImmediate => (end.descriptor(fence, from), SENT),
                    Kind::Read => (end.rdma(VIP_CONTROL_OP_RDMAREAD | fence, to, &[sink]), READ),
                    _ => (end.rdma(VIP_CONTROL_OP_RDMAWRITE | fence, to, from), WRITTEN),
                };
                if matches!(kind, Kind::SendWithImmediate | Kind::WriteWithImmediate) {
                    descriptor.with_immediate(7);
                }
                fence = if kind == Kind::Read { VIP_CONTROL_QFENCE } else { 0 };
                if is_client {
                    posted.push((end.vi.post(Send, descriptor), status, sink, expected));
                }
            }
            for (descriptor, status, sink, expected) in posted {
                end.sent(descriptor, status);
                if status == READ {
                    sink.assert_is(&expected);
                }
            }
            for receive in receives {
                assert_eq!(end.vi.take(Recv, receive) & VIP_STATUS_ERROR_MASK, 0);
            }
            if !is_client {
                arena.assert_is(&model);
            }
        }
        end.meet();
    };
    connected(level | HOLDS, |end| run(end, true), |end| run(end, false));
}

fn overlapping_work_takes_effect_in_order() {
    takes_effect_in_order(DELIVERY);
}

fn so_it_does_under_reliable_reception() {
    takes_effect_in_order(RECEPTION);
}

fn so_it_does_on_an_unreliable_vi() {
    takes_effect_in_order(UNRELIABLE);
}

fn no_write_passes_a_message_that_has_no_receive() {
    zero_copy();
    connected(
        DELIVERY | HOLDS,
        |end| {
            let remote = Segment::hear(end.peer);
            prepare_writes(end, Some(remote));
            let (send, write) = (end.send(&[]), end.write(remote, &[end.memory(LARGE).fill(1)]));
            end.sent(send, SENT);
            end.sent(write, WRITTEN);
            end.meet();
            end.meet();
        },
        |end| {
            let target = end.target(LARGE).tell(end.peer);
            prepare_writes(end, None);
            end.meet();
            target.assert_zero();
            end.received(end.recv(&[]), RECEIVED);
            until("the write", || target.last_word() != 0);
            target.assert_holds(1);
            end.meet();
        },
    );
}

fn no_write_passes_a_message_that_is_too_long() {
    zero_copy();
    connected(
        RECEPTION,
        |end| {
            let (remote, data) = (Segment::hear(end.peer), end.memory(LARGE).fill(1));
            prepare_writes(end, Some(remote));
            end.received(end.recv(&[]), RECEIVED);
            let (send, write) = (end.send(&[data.part(0, 9)]), end.write(remote, &[data]));
            end.sent(send, SENT | VIP_STATUS_REMOTE_DESC_ERROR);
            end.sent(write, WRITTEN | FLUSHED);
            end.meet();
        },
        |end| {
            let target = end.target(LARGE).tell(end.peer);
            prepare_writes(end, None);
            end.recv(&[end.memory(8)]);
            // The receive's offer goes before this.
            end.send(&[]);
            end.meet();
            target.assert_zero();
        },
    );
}

fn a_last_word_follows_the_status_of_an_earlier_message() {
    zero_copy();
    const ROUNDS: usize = 20;
    connected(
        DELIVERY,
        |end| {
            let (remote, data) = (Segment::hear(end.peer), end.memory(LARGE).set(&[1; LARGE]));
            prepare_writes(end, Some(remote));
            for round in 0..ROUNDS {
                end.meet();
                let send = end.send(&[data.part(0, [8, LARGE][round % 2])]);
                let write = end.write(remote, &[data]);
                end.sent(send, SENT);
                end.sent(write, WRITTEN);
            }
            end.meet();
        },
        |end| {
            let (target, inbox) = (end.target(LARGE).tell(end.peer), end.memory(LARGE));
            prepare_writes(end, None);
            for receive in [(); ROUNDS].map(|()| end.recv(&[inbox])) {
                target.set(&[0; LARGE]);
                end.meet();
                until("the last word", || (0..1000).any(|_| target.last_word() != 0));
                assert_eq!(receive.status(), RECEIVED);
                target.assert_is(&[1; LARGE]);
                end.received(receive, RECEIVED);
            }
            end.meet();
        },
    );
}

fn a_long_send_delivers_immediate_data_without_the_flag() {
    zero_copy();
    both(DELIVERY, |end| {
        start_offers(end);
        let receive = end.recv(&[end.memory(LARGE)]);
        let send = end.descriptor(0, &[end.memory(LARGE)]);
        send.control().ImmediateData = 7;
        end.meet();
        end.sent(end.vi.post(Send, send), SENT);
        end.received(receive, RECEIVED);
        assert_eq!(receive.control().ImmediateData, 7);
        end.meet();
    });
}

/// With two rails, a message of 256 KiB has the next receives cut at a page, at or before 128 KiB. One of
/// the messages for them then ends 8 bytes past that cut.
fn a_message_may_end_just_past_a_rails_part() {
    zero_copy();
    const ROUNDS: usize = 3;
    let lengths: [usize; 16] = std::array::from_fn(|index| 128 * KIB - index * 4 * KIB + 8);
    connected(
        DELIVERY,
        |end| {
            let source = end.memory(256 * KIB);
            for round in 0..ROUNDS {
                let offered = end.recv(&[]);
                end.meet();
                end.sent(end.send(&[source]), SENT);
                end.received(offered, RECEIVED);
                for len in lengths {
                    end.sent(end.send(&[source.part(0, len).fill(round)]), SENT);
                }
            }
            end.meet();
        },
        |end| {
            let (whole, inboxes) = (end.memory(256 * KIB), lengths.map(|len| end.memory(len)));
            for round in 0..ROUNDS {
                let first = end.recv(&[whole]);
                end.meet();
                end.received(first, RECEIVED);
                let receives = inboxes.map(|inbox| end.recv(&[inbox]));
                // The receives' offers go before this.
                end.sent(end.send(&[]), SENT);
                for (receive, inbox) in receives.into_iter().zip(inboxes) {
                    end.received(receive, RECEIVED);
                    inbox.assert_holds(round);
                }
            }
            end.meet();
        },
    );
}

fn a_message_arrives_though_its_sender_exits() {
    zero_copy();
    connected(
        DELIVERY,
        |end| {
            let inboxes = [(); 4].map(|()| end.memory(LARGE));
            let receives = inboxes.map(|inbox| end.recv(&[inbox]));
            end.meet();
            end.peer.await_exit();
            for (seed, receive) in receives.into_iter().enumerate() {
                end.received(receive, RECEIVED);
                inboxes[seed].assert_holds(seed);
            }
        },
        |end| {
            end.meet();
            for send in [0, 1, 2, 3].map(|seed| end.send(&[end.memory(LARGE).fill(seed)])) {
                end.sent(send, SENT);
            }
            call!(libc::_exit(0));
        },
    );
}

/// The receiver has the message, and has gone, before its frame comes.
fn a_send_succeeds_though_its_receiver_disconnects() {
    zero_copy();
    let run = |end: &End, sends: bool| {
        let data = end.memory(LARGE);
        for _ in 0..5 {
            let vi = end.nic.vi(RECEPTION);
            let receive = vi.post(Recv, end.descriptor(0, &[data]));
            end.join(vi);
            if sends {
                vi.expect(Send, vi.post(Send, end.descriptor(0, &[data])), SENT);
            } else {
                vi.expect(Recv, receive, RECEIVED);
            }
            vi.disconnect();
        }
    };
    connected(RECEPTION, |end| run(end, true), |end| run(end, false));
}

/// The same bytes are registered again and used, so that the device has them under a new key.
fn an_offered_receive_ends_with_its_region() {
    zero_copy();
    connected(
        RECEPTION,
        |end| {
            start_offers(end);
            let (first, inbox) = (end.recv(&[]), end.memory(LARGE));
            end.meet();
            end.received(first, RECEIVED);
            end.sent(end.read(Segment::hear(end.peer), &[inbox]), READ);
            end.sent(end.send(&[inbox.fill(1)]), SENT | VIP_STATUS_REMOTE_DESC_ERROR);
            end.meet();
        },
        |end| {
            start_offers(end);
            let inbox = end.target(LARGE);
            let receive = end.recv(&[inbox]);
            end.meet();
            end.sent(end.send(&[]), SENT);
            end.deregister(inbox);
            end.register(inbox, end.ptag, true, true).tell(end.peer);
            end.received(receive, RECEIVED | VIP_STATUS_PROTECTION_ERROR);
            end.meet();
            inbox.assert_zero();
        },
    );
}

fn an_ended_handle_stays_ended() {
    zero_copy();
    connected(
        RECEPTION,
        |end| {
            let handles = [1, 2].map(|seed| {
                let remote = Segment::hear(end.peer);
                end.sent(end.write(remote, &[end.memory(8).fill(seed)]), WRITTEN);
                end.meet();
                remote
            });
            let late = end.write(handles[0], &[end.memory(8).fill(3)]);
            end.sent(late, WRITTEN | VIP_STATUS_RDMA_PROT_ERROR);
            end.meet();
        },
        |end| {
            let first = end.target(8).tell(end.peer);
            end.meet();
            end.deregister(first);
            let second = end.register(first, end.ptag, true, true).tell(end.peer);
            end.meet();
            end.meet();
            second.assert_holds(2);
        },
    );
}

/// Each change closes the QP on which the peer's transfers arrive.
fn allow_reads(end: &End, allowed: bool) {
    let mut attributes =
        VIP_VI_ATTRIBUTES { EnableRdmaRead: allowed.into(), ..end.vi_attributes(end.level) };
    ok!(VipSetViAttributes(end.vi.0, &mut attributes));
}

fn each_message_arrives_once_while_rights_change() {
    zero_copy();
    const COUNT: usize = 60;
    connected(
        DELIVERY,
        |end| {
            let sources: Vec<_> = (0..COUNT).map(|seed| end.memory(LARGE).fill(seed)).collect();
            end.meet();
            let sends: Vec<_> = sources.iter().map(|&source| end.send(&[source])).collect();
            for send in sends {
                end.sent(send, SENT);
            }
            end.meet();
        },
        |end| {
            let inboxes = [(); COUNT].map(|()| end.memory(LARGE));
            let receives = inboxes.map(|inbox| end.recv(&[inbox]));
            end.meet();
            for (seed, receive) in receives.into_iter().enumerate() {
                end.received(receive, RECEIVED);
                inboxes[seed].assert_holds(seed);
                allow_reads(end, seed / 3 % 2 == 1);
            }
            end.meet();
            assert_eq!(end.vi.state(), VIP_STATE_CONNECTED);
        },
    );
}

/// The target clears each flag that it sees. A write that the change cuts off may end the connection.
fn no_write_lands_twice_while_rights_change() {
    zero_copy();
    const COUNT: usize = 400;
    connected(
        RECEPTION,
        |end| {
            let (remote, one) = (Segment::hear(end.peer), end.memory(8).set(&[1; 8]));
            let writes: Vec<_> =
                (0..COUNT).map(|at| end.write(remote.part(8 * at, 8), &[one])).collect();
            let statuses: Vec<_> =
                writes.into_iter().map(|write| end.vi.take(Send, write)).collect();
            end.meet();
            for (status, landings) in statuses.into_iter().zip(end.peer.hear_bytes()) {
                let allowed = match status ^ WRITTEN {
                    0 => 1..=1,
                    FLUSHED => 0..=0,
                    _ => 0..=1,
                };
                assert!(allowed.contains(&landings), "{status:#x} landed {landings} times");
            }
        },
        |end| {
            let target = end.target(8 * COUNT).tell(end.peer);
            // SAFETY: the memory is aligned, and is never unmapped.
            let flags =
                unsafe { std::slice::from_raw_parts(target.pointer().cast::<AtomicU64>(), COUNT) };
            let mut landings = vec![0; COUNT];
            let mut sweep = || {
                for (flag, count) in flags.iter().zip(&mut landings) {
                    *count += u8::from(flag.swap(0, SeqCst) != 0);
                }
            };
            until("the first write", || flags[0].load(SeqCst) != 0);
            allow_reads(end, false);
            sweep();
            end.meet();
            sweep();
            end.peer.tell_bytes(&landings);
        },
    );
}

/// A change may cut off a write, and so end the connection, after the send behind it has been delivered.
fn no_flushed_send_has_arrived_while_rights_change() {
    zero_copy();
    const COUNT: usize = 10;
    connected(
        RECEPTION,
        |end| {
            let (remote, data) = (Segment::hear(end.peer), end.memory(LARGE));
            end.meet();
            let mut statuses = Vec::new();
            for _ in 0..COUNT {
                let (write, send) = (end.write(remote, &[data]), end.send(&[data]));
                end.vi.take(Send, write);
                statuses.push(end.vi.take(Send, send));
            }
            for (status, arrivals) in statuses.into_iter().zip(end.peer.hear_bytes()) {
                let allowed = match status ^ SENT {
                    0 => 1..=1,
                    FLUSHED => 0..=0,
                    _ => 0..=1,
                };
                assert!(allowed.contains(&arrivals), "{status:#x} arrived {arrivals} times");
            }
            end.meet();
        },
        |end| {
            end.target(LARGE).tell(end.peer);
            let receives = [(); COUNT].map(|()| end.recv(&[end.memory(LARGE)]));
            end.meet();
            let mut arrivals = Vec::new();
            for (index, receive) in receives.into_iter().enumerate() {
                arrivals.push(u8::from(end.vi.take(Recv, receive) == RECEIVED));
                allow_reads(end, index % 2 == 1);
            }
            end.peer.tell_bytes(&arrivals);
            end.meet();
        },
    );
}

/// Once the deregistration has returned, the device reads nothing more of the source.
fn a_source_is_deregistered_under_its_writes() {
    zero_copy();
    connected(
        DELIVERY,
        |end| {
            let (remote, source) = (Segment::hear(end.peer), end.memory(LARGE).set(&[1; LARGE]));
            prepare_writes(end, Some(remote));
            let writes = [(); 8].map(|()| end.write(remote, &[source]));
            end.deregister(source);
            source.set(&[2; LARGE]);
            for write in writes {
                end.vi.take(Send, write);
            }
            end.meet();
        },
        |end| {
            let target = end.target(LARGE).tell(end.peer);
            prepare_writes(end, None);
            end.meet();
            assert!(!target.bytes().contains(&2));
        },
    );
}
