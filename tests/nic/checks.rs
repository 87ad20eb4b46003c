//! What is tried between the two hosts. Both run each function, and the client's output is reported.

use std::time::{Duration, Instant};

use vipl_tests::ffi::*;
use vipl_tests::verbs::*;

use crate::perftest::Perftest;

pub struct Check {
    pub name: &'static str,
    pub level: u16,
    /// It is told whether this is the client.
    pub run: fn(&End, bool),
    pub perftest: Option<Perftest>,
}

const fn check(name: &'static str, level: u16, run: fn(&End, bool)) -> Check {
    Check { name, level, run, perftest: None }
}

const fn timed(name: &'static str, perftest: Perftest, run: fn(&End, bool)) -> Check {
    Check { name, level: DELIVERY, run, perftest: Some(perftest) }
}

/// What a stream consists of.
#[derive(Clone, Copy, PartialEq)]
enum Pattern {
    Sends,
    Writes,
    WritesWithImmediate,
    WritesThenSends,
    Reads,
}

const LARGE: usize = 64 * KIB;

/// On `ofi`, RDMA needs the target's processor.
pub fn for_this_transport() -> Vec<&'static Check> {
    let is_direct = vipl_tests::transport() == "verbs";
    CHECKS.iter().filter(|check| is_direct || !check.name.contains("stopped target")).collect()
}

const CHECKS: &[Check] = &[
    check("Sends, writes and reads of every size", RECEPTION, |end, _| {
        exercise(end, Nic::target, &SIZES)
    }),
    check("The same in memory from VipxAllocMem", DELIVERY, |end, _| {
        exercise(end, Nic::allocated, &SIZES)
    }),
    check("The last word of a write lands last", DELIVERY, the_last_word_lands_last),
    check("An RDMA read of a stopped target", RECEPTION, the_target_is_stopped),
    check("Memory is replaced under a live registration", RECEPTION, memory_is_replaced),
    check("Nothing lands after a deregistration", RECEPTION, |end, is_client| {
        withdraw_under_writes(end, is_client, |target| end.deregister(target))
    }),
    check("Nothing lands after a VI loses its rights", RECEPTION, |end, is_client| {
        withdraw_under_writes(end, is_client, |_| forbid_writes(end))
    }),
    check("Nothing lands after a disconnect", RECEPTION, |end, is_client| {
        withdraw_under_writes(end, is_client, |_| end.vi.disconnect())
    }),
    check("64 connections share one region", DELIVERY, many_connections),
    timed("Latency of an 8 B send, one way", ("ib_send_lat", 8), |end, is_client| {
        latency(end, is_client, 8)
    }),
    timed("The same for 64 KiB", ("ib_send_lat", LARGE), |end, is_client| {
        latency(end, is_client, LARGE)
    }),
    timed("Stream of 8 B sends", ("ib_send_bw", 8), |end, is_client| {
        stream(end, is_client, Pattern::Sends, 8)
    }),
    timed("Stream of 4 KiB sends", ("ib_send_bw", 4 * KIB), |end, is_client| {
        stream(end, is_client, Pattern::Sends, 4 * KIB)
    }),
    timed("Stream of 64 KiB sends", ("ib_send_bw", LARGE), |end, is_client| {
        stream(end, is_client, Pattern::Sends, LARGE)
    }),
    timed("Stream of 1 MiB sends", ("ib_send_bw", MIB), |end, is_client| {
        stream(end, is_client, Pattern::Sends, MIB)
    }),
    timed("Stream of 8 B writes", ("ib_write_bw", 8), |end, is_client| {
        stream(end, is_client, Pattern::Writes, 8)
    }),
    timed("Stream of 1 MiB writes", ("ib_write_bw", MIB), |end, is_client| {
        stream(end, is_client, Pattern::Writes, MIB)
    }),
    timed(
        "Stream of 64 KiB writes with immediate data",
        ("ib_write_bw", LARGE),
        |end, is_client| stream(end, is_client, Pattern::WritesWithImmediate, LARGE),
    ),
    timed(
        "Stream of 64 KiB writes that a send follows",
        ("ib_write_bw", LARGE),
        |end, is_client| stream(end, is_client, Pattern::WritesThenSends, LARGE),
    ),
    timed("Stream of 1 MiB reads", ("ib_read_bw", MIB), |end, is_client| {
        stream(end, is_client, Pattern::Reads, MIB)
    }),
];

/// Repeats a batch at both ends for a second of the client's, and gives the median time of one.
/// Each end's `prepare` comes before the other's `batch`.
fn repeat(
    end: &End,
    is_client: bool,
    mut prepare: impl FnMut(),
    mut batch: impl FnMut(),
) -> Duration {
    let (began, mut times) = (Instant::now(), Vec::new());
    loop {
        prepare();
        let goes_on = times.len() < 3 || began.elapsed() < Duration::from_secs(1);
        end.peer.tell(goes_on.into());
        let peer_goes_on = end.peer.hear() == 1;
        if !(if is_client { goes_on } else { peer_goes_on }) {
            times.sort();
            return times[times.len() / 2];
        }
        let start = Instant::now();
        batch();
        times.push(start.elapsed());
    }
}

/// Spins, as programs that care about time do.
fn reap(end: &End, queue: Queue) {
    let code = std::iter::repeat_with(|| end.vi.done(queue).0).find(|&code| code != VIP_NOT_DONE);
    assert_eq!(code, Some(VIP_SUCCESS));
}

fn the_last_word_lands_last(end: &End, is_client: bool) {
    const LEN: usize = 20 * KIB;
    let (target, source) = (end.allocated(LEN).tell(end.peer), end.allocated(LEN));
    let (write, mut round) =
        (end.rdma(VIP_CONTROL_OP_RDMAWRITE, Segment::hear(end.peer), &[source]), 0u64);
    let volley = || {
        for _ in 0..50 {
            round += 1;
            let expected = round.to_ne_bytes().repeat(LEN / 8);
            for writes in [is_client, !is_client] {
                if writes {
                    source.set(&expected);
                    end.sent(end.vi.post(Send, write), WRITTEN);
                } else {
                    until("the last word", || (0..1000).any(|_| target.last_word() == round));
                    // Backwards, to look first where late bytes would be.
                    assert!(target.bytes().iter().rev().eq(expected.iter().rev()));
                }
            }
        }
    };
    repeat(end, is_client, || (), volley);
    println!("{round} rounds");
}

fn the_target_is_stopped(end: &End, is_client: bool) {
    end.allocated(MIB).fill(1).tell(end.peer);
    let remote = Segment::hear(end.peer);
    if is_client {
        end.sent(end.read(remote, &[end.memory(8)]), READ);
    }
    end.meet();
    if is_client {
        // The server's parent answers these two.
        end.meet();
        // A write's last word may need the target's processor, but a read never does.
        let sink = end.memory(MIB);
        end.sent(end.read(remote, &[sink]), READ);
        sink.assert_holds(1);
        end.meet();
    } else {
        call!(libc::raise(libc::SIGSTOP));
    }
}

fn memory_is_replaced(end: &End, _: bool) {
    let region = end.target(MIB);
    let buffers = Buffers::new(end, region);
    for round in 0..8 {
        buffers.exchange(end, end.vi, MIB / 4, round);
        match round {
            ..6 => map_at(region, libc::MAP_FIXED),
            _ => assert_eq!(call!(libc::madvise(region.pointer(), MIB, libc::MADV_DONTNEED)), 0),
        }
    }
}

fn many_connections(end: &End, _: bool) {
    let began = Instant::now();
    let vis = [(); 64].map(|()| end.join(end.nic.vi(DELIVERY)));
    let (each, buffers) = (began.elapsed() / 64, Buffers::new(end, end.target(MIB)));
    vis.into_iter().enumerate().for_each(|(round, vi)| buffers.exchange(end, vi, 4 * KIB, round));
    println!("{each:.1?} each, {} KiB pinned", pinned_bytes() / KIB);
}

fn latency(end: &End, is_client: bool, len: usize) {
    let rounds = (MIB / len).min(200);
    let [send, receive] = [(); 2].map(|()| end.descriptor(0, &[end.allocated(len)]));
    end.vi.post(Recv, receive);
    let volley = || {
        for sends in [is_client, !is_client].repeat(rounds) {
            if sends {
                end.vi.post(Send, send);
                reap(end, Send);
            } else {
                reap(end, Recv);
                end.vi.post(Recv, receive);
            }
        }
    };
    println!("{:.2?}", repeat(end, is_client, || (), volley) / (2 * rounds as u32));
}

fn stream(end: &End, is_client: bool, pattern: Pattern, len: usize) {
    let (memory, count) = (end.allocated(len).tell(end.peer), (8 * MIB / len).min(1000));
    let remote = Segment::hear(end.peer);
    let write = || end.rdma(VIP_CONTROL_OP_RDMAWRITE, remote, &[memory]);
    let descriptors = |_| match (pattern, is_client) {
        (Pattern::Sends, _) => vec![end.descriptor(0, &[memory])],
        (Pattern::Writes, true) => vec![write()],
        (Pattern::WritesWithImmediate, true) => vec![write().with_immediate(0)],
        (Pattern::WritesThenSends, true) => vec![write(), end.descriptor(0, &[])],
        (Pattern::Reads, true) => vec![end.rdma(VIP_CONTROL_OP_RDMAREAD, remote, &[memory])],
        (Pattern::WritesWithImmediate | Pattern::WritesThenSends, false) => {
            vec![end.descriptor(0, &[])]
        }
        (Pattern::Writes | Pattern::Reads, false) => Vec::new(),
    };
    let work: Vec<_> = (0..count).flat_map(descriptors).collect();
    let queue = if is_client { Send } else { Recv };
    let post_if = |is_due: bool| {
        for &descriptor in work.iter().filter(|_| is_due) {
            end.vi.post(queue, descriptor);
        }
    };
    let batch = || {
        post_if(is_client);
        for _ in &work {
            reap(end, queue);
        }
    };
    let rate = count as f64 / repeat(end, is_client, || post_if(!is_client), batch).as_secs_f64();
    println!("{rate:.0} a second, {:.0} MB/s", rate * len as f64 / 1e6);
}
